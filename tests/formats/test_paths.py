"""Paths, names within files, shards and URLs."""

import pickle

import numpy as np
import pytest
import zarr

from blockmm.errors import BudgetError, InputError, MissingFileError
from blockmm.formats.opening import open_matrix
from blockmm.matrix.queries import locations_of, notes_of, prepare_sources
from blockmm.util import remote
from tests.support.inputs import FORMS, write_npy_shards, write_zarr, write_zarr_group
from tests.support.reading import assert_opens_as, sample

X = sample()


@pytest.mark.parametrize("form", ["npy", "zarr, in a group", "hdf5, compressed", "pt", "shards", "memmap"])
def test_awkward_and_read_only_folders(tmp_path, form):
    folder = tmp_path / "矩阵 [1] a:b::c #%20"
    folder.mkdir()
    operand = FORMS[form](X, folder)
    before = sorted(folder.rglob("*"))
    for path in [*before, folder]:
        path.chmod(0o555)
    try:
        assert_opens_as(X, operand)
        assert open_matrix(operand).fingerprint()
        assert sorted(folder.rglob("*")) == before
    finally:
        for path in [folder, *before]:
            path.chmod(0o755)


@pytest.mark.parametrize("form", ["npy", "zarr 3", "hdf5, compressed"])
def test_home_links_file_urls_and_relative_paths(tmp_path, monkeypatch, form):
    path = FORMS[form](X, tmp_path)
    (tmp_path / "a link").symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    matrices = [
        open_matrix(text) for text in (f"~/{path.name}", "a link", (tmp_path / "a link").as_uri(), path.name)
    ]
    monkeypatch.chdir(tmp_path.parent)
    assert len({matrix.view.identity for matrix in matrices}) == 1
    for matrix in matrices:
        assert_opens_as(X, matrix)


def test_an_existing_path_wins_over_a_name_and_over_a_glob(tmp_path):
    np.savez(tmp_path / "x.npz", **{"a.npy": X, "b:c": X + 1})
    np.save(tmp_path / "x1.npy", X)
    assert_opens_as(X, f"{tmp_path}/x.npz:a.npy")
    assert_opens_as(X + 1, f"{tmp_path}/x.npz:b:c")
    assert_opens_as(X, f"{tmp_path}/x[1].npy")
    for name in ("x.npz:a.npy", "x[1].npy"):
        np.save(tmp_path / name, X + 2)
        assert_opens_as(X + 2, tmp_path / name)


@pytest.mark.parametrize("form", ["npz", "zarr, in a group"])
def test_a_missing_or_wrong_name_lists_the_arrays(tmp_path, form):
    path = FORMS[form](X, tmp_path).rpartition(":")[0]
    with pytest.raises(InputError, match=r"several arrays.*x' \(7 × 5\)"):
        open_matrix(path)
    with pytest.raises(InputError, match=r"no numeric array 'y'.*x' \(7 × 5\)"):
        open_matrix(path, key="y")


def test_an_array_in_a_zarr_group_is_the_same_however_it_is_reached(tmp_path):
    write_zarr_group(tmp_path / "g", X)
    ways = [
        f"{tmp_path}/g:layers/x",
        tmp_path / "g/layers/x",
        tmp_path / "g/layers",
        zarr.open(tmp_path / "g")["layers"],
    ]
    assert len({open_matrix(way).view.identity for way in ways}) == 1


def test_shards_are_in_numeric_order_and_recorded(tmp_path, caplog):
    x = sample((144, 3))
    write_npy_shards(tmp_path / "parts", x)
    (tmp_path / "parts/_SUCCESS").touch()
    matrix = open_matrix(tmp_path / "parts")
    assert_opens_as(x, matrix)
    names, offsets = [f"part_{index}.npy" for index in range(12)], [index**2 for index in range(12)]
    assert notes_of(matrix.view) == {"shards": names, "row_offsets": offsets}
    assert not caplog.text


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["v2_0.npy", "v2_2.npy", "v2_7.npy"], "skip 1, 3–6"),
        (["x-1-of-3.npy", "x-2-of-3.npy"], "2 of 3 shards"),
        (["day1/x.npy", "day3/x.npy"], "skip 2"),
    ],
)
def test_gaps_in_the_numbering_are_warned_of(tmp_path, caplog, names, warning):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, X)
    assert notes_of(open_matrix(tmp_path / "**/*.npy").view)["shards"] == names
    assert warning in caplog.text


def test_a_list_keeps_its_order_and_warns_if_that_is_not_numeric(tmp_path, caplog):
    np.save(tmp_path / "9.npy", X)
    np.save(tmp_path / "10.npy", X[0])
    assert_opens_as(np.vstack([X[0], X]), sorted(tmp_path.iterdir()))
    assert "not in numeric order" in caplog.text


def test_stray_files_are_passed_over_but_damaged_shards_are_not(tmp_path, caplog):
    np.save(tmp_path / "0.npy", X)
    (tmp_path / "README.md").write_text("Shards.")
    assert_opens_as(X, tmp_path)
    assert "README.md" in caplog.text
    (tmp_path / "1.npy").touch()
    with pytest.raises(InputError, match=r"1\.npy' is empty"):
        open_matrix(tmp_path)


def test_a_name_or_a_shape_applies_to_every_shard(tmp_path):
    for index, rows in enumerate([X[:2], X[2:]]):
        np.savez(tmp_path / f"{index}.npz", x=rows, y=rows + 1)
        rows.tofile(tmp_path / f"{index}.bin")
    assert_opens_as(X + 1, f"{tmp_path}/*.npz:y")
    assert_opens_as(X, tmp_path / "*.bin", shape=(7, 5), dtype="float32")
    with pytest.raises(InputError, match="is 7 × 5, not 8 × 5"):
        open_matrix(tmp_path / "*.bin", shape=(8, 5), dtype="float32")


def test_shards_that_do_not_match_are_named(tmp_path):
    np.save(tmp_path / "0.npy", X)
    np.save(tmp_path / "1.npy", X[:, :4])
    with pytest.raises(InputError, match=r"differ in width.*0\.npy.*1\.npy"):
        open_matrix(tmp_path)


def test_compressed_shards_must_fit_the_budget_together(tmp_path):
    for index in range(3):
        np.savez_compressed(tmp_path / f"{index}.npz", X)
    source = open_matrix(tmp_path).view
    with pytest.raises(BudgetError, match="loading its shards takes 420 B"):
        prepare_sources([source], 2 * X.nbytes)
    assert prepare_sources([source], 3 * X.nbytes) == 3 * X.nbytes


@pytest.mark.parametrize(
    "name", ["c.zarr", "c.zarr:x", "c.zarr.partial", "c.zarr.partial/result", "*.zarr", "."]
)
def test_an_unfinished_result_is_refused(tmp_path, name):
    write_zarr(tmp_path / "c.zarr.partial/result", X)
    (tmp_path / "c.zarr.partial/journal").touch()
    with pytest.raises(InputError, match="unfinished blockmm result: rerun"):
        open_matrix(tmp_path / name)


def test_a_result_that_is_being_replaced_opens_only_if_it_is_an_array(tmp_path):
    (tmp_path / "c.zarr.partial").mkdir()
    (tmp_path / "c.zarr").mkdir()
    with pytest.raises(InputError, match="unfinished"):
        open_matrix(tmp_path / "c.zarr")
    write_zarr(tmp_path / "c.zarr", X)
    assert_opens_as(X, tmp_path / "c.zarr")


def upload(folder, url):
    files, root = remote.filesystem(url)
    for path in folder.rglob("*"):
        if path.is_file():
            files.pipe_file(f"{root}/{path.relative_to(folder)}", path.read_bytes())
    return files, root


@pytest.mark.parametrize("form", ["zarr 2, Fortran order", "zarr, sharded", "zarr, in a group"])
def test_zarr_on_an_object_store(tmp_path, s3, form):
    url = str(FORMS[form](X, tmp_path)).replace(str(tmp_path), s3.url)
    upload(tmp_path, s3.url)
    matrix = pickle.loads(pickle.dumps(open_matrix(url)))
    assert locations_of(matrix.view) == (url.replace(":layers", "/layers"),)
    assert matrix.view.identity == open_matrix(url).view.identity
    assert_opens_as(X, matrix)


def test_an_object_store_may_fail_once_and_its_changes_are_seen(tmp_path, s3):
    write_zarr(tmp_path / "x", X)
    files, root = upload(tmp_path, s3.url)
    matrix = open_matrix(f"{s3.url}/x/")
    s3.fail_once("GET")
    assert_opens_as(X, matrix)
    assert s3.failures == 1
    before = matrix.fingerprint()
    assert matrix.fingerprint() == before
    files.copy(f"{root}/x/c/0/0", f"{root}/x/c/0/1")
    assert matrix.fingerprint()["content"] != before["content"]


def test_urls_that_hold_no_zarr_array(s3):
    files, root = remote.filesystem(s3.url)
    files.pipe({f"{root}/{key}": b"1" for key in ("c/c/0/0", "c.partial/journal", "x.npy")})
    for name, error, message in [
        ("c", InputError, "unfinished"),
        ("c.partial", InputError, "unfinished"),
        ("x.npy", InputError, "only zarr is read by URL"),
        ("absent", MissingFileError, "does not exist"),
    ]:
        with pytest.raises(error, match=message):
            open_matrix(f"{s3.url}/{name}")
