"""A run neither destroys nor writes into what is not its own, and a chain holds its result as one run."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest
import zarr

import blockmm
from blockmm.errors import RefusalError
from blockmm.store.folder import Folder
from tests.support.helpers import Interruption, fail_on_call, integers, interrupt, saved, saved_pair, snapshot


def assert_refused(call, message):
    before = snapshot()
    with pytest.raises(RefusalError, match=message):
        call()
    assert snapshot() == before


def test_an_interrupted_overwrite_from_memory_keeps_the_old_result(monkeypatch):
    a = np.eye(8)
    blockmm.matmul(a, a, "c.zarr")
    fail_on_call(monkeypatch, Path, "rename", 2)
    with pytest.raises(Interruption):
        blockmm.matmul(2 * a, a, "c.zarr", overwrite=True)
    assert np.array_equal(zarr.load("c.zarr"), a)


@pytest.mark.parametrize("name", ["result/notes.txt", "journal", "lock", "aside/x"])
def test_a_users_own_partial_folder_is_left_alone(name):
    saved_pair(4, 4, 4)
    (path := Path("c.partial", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    assert_refused(lambda: blockmm.matmul("a.npy", "b.npy", "c", overwrite=True), "not blockmm's")


@pytest.mark.parametrize("trace", ["c.npy", "c.npy.partial", "a.npy", "notes.txt"])
def test_a_trace_replaces_nothing_but_a_trace(trace):
    saved_pair(4, 4, 4)
    Path("notes.txt").write_text("mine")
    assert_refused(lambda: blockmm.matmul("a.npy", "b.npy", "c.npy", trace=trace), "trace")


@pytest.mark.parametrize("operand", ["x", "x/*.npy", "x/**/*.npy"])
def test_out_may_not_become_a_shard_of_its_input(operand):
    os.mkdir("x")
    for index in range(2):
        saved(f"x/part{index}", integers((4, 4)))
    assert_refused(lambda: blockmm.matmul(operand, np.eye(4), "x/rotated.npy"), "input")


class Lazy:
    def __init__(self, array):
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, 2

    def __getitem__(self, key):
        return self.array[key]


@pytest.mark.parametrize(
    "wrap", [lambda x: [x[:100], x[100:]], Lazy, lambda x: dask.array.from_array(Lazy(x), 64, name=False)]
)
def test_out_that_aliases_a_wrapped_operand_is_right_or_refused(wrap):
    w, x = integers((200, 200), 1), integers((200, 200), 2)
    expected, before = w @ x, x.copy()
    try:
        blockmm.matmul(w, wrap(x), out=x, tile=(32, 32, 32), host_memory="700kB")
    except RefusalError:
        expected = before
    assert np.array_equal(x, expected)


def test_a_mount_point_is_refused_beforehand(monkeypatch):
    saved_pair(4, 4, 4)
    os.mkdir("volume")
    mounts = [SimpleNamespace(mountpoint=str(Path("volume").resolve()))]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    assert_refused(lambda: blockmm.matmul("a.npy", "b.npy", "volume"), "mount point")


def test_the_litter_of_file_managers_is_ignored():
    expected = saved_pair(64, 8, 64)
    interrupt(lambda: blockmm.matmul("a.npy", "b.npy", "c.zarr", tile=(16, 8, 16)))
    for name in (".DS_Store", "result/._c.0.0", "aside/.nfs0001"):
        Path("c.zarr.partial", name).touch()
    assert blockmm.matmul("a.npy", "b.npy", "c.zarr").stats.tiles_resumed == 5
    Path("c.zarr/Thumbs.db").touch()
    assert not blockmm.matmul("a.npy", "b.npy", "c.zarr").stats.tiles_computed
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", "c.zarr", overwrite=True), expected)


def test_a_file_url_is_a_path():
    expected = saved_pair(4, 4, 4)
    blockmm.matmul("a.npy", "b.npy", Path("my c.npy").resolve().as_uri())
    assert np.array_equal(np.load("my c.npy"), expected)


def test_an_object_store_loses_nothing_to_brackets_and_takes_an_empty_folder(s3):
    from s3fs import S3FileSystem

    expected = saved_pair(12, 12, 12)
    S3FileSystem().call_s3("put_object", Bucket=s3.url[5:], Key="c1.zarr/", Body=b"")
    neighbour = blockmm.matmul("a.npy", "b.npy", f"{s3.url}/c1.zarr", chunks=6)
    interrupt(lambda: blockmm.matmul(np.eye(12), "b.npy", f"{s3.url}/c[1].zarr", chunks=6), after=0)
    assert np.array_equal(neighbour, expected)
    with pytest.raises(RefusalError, match="whole bucket"):
        blockmm.matmul("a.npy", "b.npy", s3.url)


def test_a_delete_that_an_object_store_refuses_is_reported(s3, monkeypatch, notices):
    from s3fs import S3FileSystem

    expected = saved_pair(12, 12, 12)

    real = S3FileSystem._call_s3

    async def refuse_deletes(self, method, *arguments, **options):
        if method.startswith("delete"):
            raise PermissionError("Access Denied")
        return await real(self, method, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", refuse_deletes)
    assert np.array_equal(blockmm.matmul("a.npy", "b.npy", f"{s3.url}/c.zarr"), expected)
    assert "cannot clear" in notices()


@pytest.fixture
def factors():
    """Their first product does not fit a third of 3 MB, and so is stored."""
    arrays = [integers(shape, seed, float) for seed, shape in enumerate([(400, 500), (500, 400), (400, 500)])]
    return [saved(name, array) for name, array in zip("abc", arrays, strict=True)], np.linalg.multi_dot(
        arrays
    )


def test_a_chain_holds_one_lock_from_the_start(factors):
    (names, expected), refusals = factors, []

    def start_another(progress):
        with pytest.raises(FileExistsError, match="another run") as refusal:
            blockmm.chain(names[::-1], "out.zarr", host_memory="3MB", overwrite=True)
        refusals.append(refusal)

    assert np.array_equal(
        blockmm.chain(names, "out.zarr", host_memory="3MB", progress=start_another), expected
    )
    assert len(refusals) >= 4


@pytest.mark.parametrize("budget", ["3MB", "1GB"])
def test_a_chain_leaves_no_intermediate_however_it_is_resumed(factors, monkeypatch, budget):
    names, expected = factors
    with monkeypatch.context() as patch, suppress(Interruption):
        fail_on_call(patch, Folder, "publish", 2)
        blockmm.chain(names, "out.zarr", host_memory="3MB")
    assert sorted(os.listdir()) == [*names, "out.zarr.partial"]
    assert Path("out.zarr.partial/steps/AB").is_dir()
    assert np.array_equal(blockmm.chain(names, "out.zarr", host_memory=budget), expected)
    assert sorted(os.listdir()) == [*names, "out.zarr"]
    for each in ("3MB", "1GB"):
        assert not blockmm.chain(names, "out.zarr", host_memory=each).stats.tiles_computed


def test_a_chain_resolves_its_paths_once():
    home, a = Path.cwd(), integers((8, 8))
    saved("a", a), os.mkdir("other"), shutil.copy("a.npy", "other/c.npy")
    saved("d", a), saved("other/d", -a)
    elsewhere = {"overwrite": True, "progress": lambda _: os.chdir(home / "other")}
    blockmm.chain(["a.npy"] * 3, "c.npy", addend="d.npy", **elsewhere)
    assert np.array_equal(np.load(home / "c.npy"), a @ a @ a + a)
    assert np.array_equal(np.load(home / "other/c.npy"), a)
