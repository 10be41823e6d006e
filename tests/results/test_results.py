"""Labels, tables, reopening, slicing, `info` and `convert`."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import zarr
from bed_reader import to_bed
from click.testing import CliRunner

import blockmm
from blockmm.cli.commands import app
from blockmm.results.selections import TopK
from blockmm.util.tuning import TUNING
from tests.support.helpers import (
    ROOT,
    Interruption,
    fail_on_call,
    integers,
    interrupt,
    normal,
    product,
    run_python,
    saved,
    saved_pair,
)
from tests.support.inputs import FORMS

NAMES = [f"gene {letter}" for letter in "abcdefghijkl"]
FRAME = pd.DataFrame(normal((12, 6), dtype=float), NAMES, [*"uvwxyz"])
SCORES = FRAME @ FRAME.T


def command(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line))
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("out", [None, "c.zarr", "c.npy"])
def test_labels_travel_and_are_stored(out):
    weights = pd.DataFrame(integers((6, 3)), FRAME.columns, pd.date_range("2020", periods=3))
    result = blockmm.matmul(FRAME, weights, out)
    for each in [result, *([blockmm.open_result(out)] if out else [])]:
        pd.testing.assert_frame_equal(each.to_pandas(), FRAME @ weights, check_freq=False)
        assert each.to_xarray().sel(row="gene c")[1] == pytest.approx((FRAME @ weights).iloc[2, 1])
        assert (each.to_xarray().chunks is None) == (out is None)
        assert blockmm.open_matrix(each).T[:, 3:].column_labels.tolist() == NAMES[3:]
    assert np.allclose(np.load(out) if out == "c.npy" else result.array[...], FRAME @ weights)
    for vector in (
        blockmm.matmul(FRAME, weights.iloc[:, 0], out, overwrite=True),
        blockmm.chain([FRAME, weights, np.eye(3)[0]], out, overwrite=True),
    ):
        reopened = blockmm.open_result(out) if out else vector
        pd.testing.assert_series_equal(reopened.to_pandas(), FRAME @ weights.iloc[:, 0], check_names=False)


def test_the_shared_side_must_not_be_in_another_order(notices):
    weights = pd.Series(np.arange(6.0), [*"zyxwvu"])
    for a, b in ((FRAME, weights), (FRAME.set_axis(range(6), axis=1), weights.set_axis(range(5, -1, -1)))):
        with pytest.raises(ValueError, match="same labels in another order"):
            blockmm.matmul(a, b)
    with pytest.raises(ValueError, match="same labels in another order"):
        blockmm.chain([FRAME.T, FRAME, weights])
    blockmm.matmul(FRAME, weights.to_numpy()), blockmm.matmul(FRAME, weights.reset_index(drop=True))
    assert "labels" not in notices()
    assert np.allclose(
        blockmm.matmul(FRAME, weights.set_axis([*"abcdef"])), FRAME.to_numpy() @ weights.to_numpy()
    )
    assert "different labels (at position 0, 'u' meets 'a')" in notices()


def test_sides_that_cannot_be_confused_are_matched_by_position(notices):
    a = xr.DataArray(np.ones((3, 4)), dims=("x", "y"))
    for b in (xr.DataArray(np.ones((4, 5)), dims=("x", "z")), xr.DataArray(np.ones(4), dims="x")):
        assert len(blockmm.matmul(a, b)) == 3
    assert "'y' and B's rows are 'x'" in notices()
    assert "transpose" not in notices()
    # A square matrix may be symmetric, as a covariance is, so the names alone prove no mistake.
    assert np.array_equal(blockmm.matmul(blockmm.open_matrix(a)[:, :3], b[:3]), np.asarray(a)[:, :3].sum(1))
    assert "If that is not meant, transpose" in notices()
    gappy = FRAME.set_axis(pd.Index([None, *"vwxyz"], dtype="string"), axis=1)
    assert np.allclose(blockmm.matmul(gappy, gappy.T), SCORES)


def test_numbered_columns_and_addends_in_another_order_are_not_passed_over(notices):
    numbered, ones = pd.DataFrame(FRAME.to_numpy()), np.ones(6)
    numbered.to_parquet("x.parquet")
    with pytest.raises(ValueError, match="same labels in another order"):
        blockmm.matmul("x.parquet", numbered.T[::-1])
    for a, b, addend in (
        (FRAME, FRAME.T, SCORES[::-1]),
        (FRAME, FRAME.T, SCORES.iloc[:, ::-1]),
        (FRAME, ones, SCORES.iloc[::-1, 0]),
        (ones, FRAME.T, SCORES.iloc[::-1, 0]),
    ):
        blockmm.matmul(a, b, addend=addend)
    assert np.allclose(blockmm.matmul(FRAME, FRAME.T, addend=SCORES), 2 * SCORES)
    assert notices().count("same labels in another order") == 4


def test_a_result_keeps_its_labels_when_its_input_goes():
    FRAME.to_parquet("x.parquet")
    np.save("i.npy", np.eye(6))
    results = [blockmm.matmul("x.parquet", "i.npy", out) for out in (None, "c.npy", "c.npy")]
    results += [blockmm.topk("x.parquet", np.eye(6), k=1), blockmm.svd("x.parquet", k=1)]
    Path("x.parquet").unlink()
    assert all(result.row_labels.tolist() == NAMES for result in results)


def test_a_rerun_sees_corrected_labels(notices):
    to_bed("g.bed", np.eye(3))
    blockmm.matmul(before := blockmm.open_matrix("g.bed"), before.T, "g.npy")
    Path("g.fam").write_text("".join(f"0 {name} 0 0 0 0\n" for name in "cab"))
    with pytest.raises(FileExistsError):
        blockmm.matmul("g.bed", "g.bed", "g.npy", transpose_b=True)
    with pytest.raises(blockmm.BlockmmError, match="changed since it was opened"):
        blockmm.matmul(before, before.T)

    dataset = xr.Dataset({"v": (("t", "s"), np.eye(3))}, {"t": [5, 6, 7]})
    dataset.to_zarr("x.zarr", consolidated=False)
    for is_corrected in (False, False, True):
        zarr.open_array("x.zarr/t")[0] = 4 if is_corrected else 5
        blockmm.matmul("x.zarr", "x.zarr", "c.zarr", transpose_b=True)
        assert ("without the labels" in notices()) == is_corrected


@pytest.mark.parametrize("out", [None, "c.zarr", "c.csv", "c.tsv", "c.parquet"])
def test_selections_are_named_lists(out):
    FRAME.to_parquet("x.parquet")
    x = blockmm.open_matrix("x.parquet")
    best = SCORES.mask(np.eye(12, dtype=bool)).idxmax(axis=1)
    edges = SCORES.where(np.triu(SCORES >= 2, 1)).stack().dropna()
    for call, expected in (
        (lambda **more: blockmm.topk(x, x.T, out, k=1, exclude_self=True, **more), [*best.items()]),
        (lambda **more: blockmm.threshold(x, x.T, out, minimum=2, upper=True, **more), [*edges.index]),
        (lambda **more: blockmm.threshold(x, x.T, out, minimum=1e9, **more), []),
    ):
        results = [call(overwrite=True), *([call(), blockmm.open_result(out)] if out else [])]
        frames = [result.to_pandas() for result in results]
        if out and out != "c.zarr":
            frames.append(
                pd.read_parquet(out) if "parquet" in out else pd.read_csv(out, sep=None, engine="python")
            )
        for frame in frames:
            assert [*zip(frame["row"], frame["column"], strict=True)] == expected
            assert np.allclose(frame["value"].astype(float), [SCORES.loc[pair] for pair in expected])
        assert {(len(each), len(each.values), each.to_scipy().shape) for each in results} == {
            (len(expected), len(expected), (12, 12))
        }
        assert not out or not results[1].stats.tiles_computed
    assert sorted(path.name for path in Path().iterdir()) == sorted(filter(None, [out, "x.parquet"]))


def test_a_table_reopens_with_every_digit():
    a, b = np.random.default_rng(0).standard_normal((2, 20, 20)) / 30
    found = blockmm.topk(a, b, "top.csv", k=5)
    assert np.array_equal(found.values, blockmm.topk(a, b, k=5).values)
    assert np.array_equal(blockmm.open_result("top.csv").values, found.values)


def test_labels_stay_text(notices):
    labels = ["=1+1", "@cmd", "SEPT2", "007", "'quoted", "plain", 'a,"b"\nc', "NA", "<b>$x$"]
    frame = pd.DataFrame(np.eye(len(labels)), labels)
    result = blockmm.topk(frame, frame.T, "top.csv", k=1)
    with open("top.csv", newline="") as file:
        assert [row[0] for row in csv.reader(file)][1:] == [
            *("'" + label for label in labels[:5]),
            *labels[5:],
        ]
    assert "5 labels such as" in notices()
    assert blockmm.open_result("top.csv").row_labels.tolist() == labels
    assert "&lt;b&gt;" in result[8:]._repr_html_()


def test_a_table_is_published_whole_and_its_work_is_kept(monkeypatch):
    expected = saved_pair(128, 16, 64)
    Path("top.csv").write_text("old")

    def run(**options):
        return blockmm.topk("a.npy", "b.npy", "top.csv", k=2, tile=(32, 16, 32), **options)

    with pytest.raises(FileExistsError):
        run()
    interrupt(lambda: run(overwrite=True), after=2)
    assert "50% done" in command("info top.csv.partial").stdout
    with monkeypatch.context() as patch, pytest.raises(Interruption):  # noqa: PT012
        fail_on_call(patch, TopK, "with_labels", 1)  # while the table is being written
        run(overwrite=True)
    assert Path("top.csv").read_text() == "old"
    assert run(overwrite=True).stats.tiles_computed == 0
    assert np.array_equal(pd.read_csv("top.csv")["value"][::2], expected.max(1))


@pytest.mark.parametrize("out", [None, "c.zarr", "c.npy"])
def test_results_slice_alike_in_memory_and_on_disk(out):
    expected = saved_pair(9, 4, 7)
    result = blockmm.matmul("a.npy", "b.npy", out)
    assert len(result) == len(result.array) == len(list(result)) == 9
    for key in np.s_[
        2,
        -1,
        2:5,
        (3, 4),
        ::-2,
        (slice(1, 3), -2),
        [4, 0, 4],
        ([1, 2], [3, 0]),
        (..., 1),
        (2, slice(None, None, -1)),
        expected[:, 0] > 0,
        expected > 3,
    ]:
        assert np.array_equal(result[key], expected[key]), key
    assert result._repr_html_().count("<tr") == 7


@pytest.mark.parametrize("out", [None, "c.zarr"])
def test_selections_and_factors_slice_and_reopen(out):
    top = blockmm.topk(FRAME, FRAME.T, out, k=3)
    assert np.array_equal(top[4:7, :2].indices, top.indices[4:7, :2])
    assert top[5].to_pandas()["row"].tolist() == ["gene f"] * 3
    assert np.array_equal(top.to_xarray()["indices"].sel(row="gene f"), top.indices[5])
    if out:
        assert xr.open_zarr(out, consolidated=False)["values"].shape == (12, 3)
    edges = blockmm.threshold(FRAME, FRAME.T, out, minimum=1, overwrite=True)
    assert np.array_equal(edges[2:9, 5:].to_scipy().toarray(), edges.to_scipy().toarray()[2:9, 5:])
    assert edges[:4].to_pandas().equals(edges.to_pandas()[:4])
    factors = blockmm.svd(FRAME, out, k=2, overwrite=True)
    factors = blockmm.open_result(out) if out else factors
    assert np.allclose(factors.to_pandas(), FRAME @ factors.to_xarray()["vt"].to_pandas().T)
    assert factors.to_pandas().index.tolist() == NAMES


def test_what_is_no_result_is_not_reopened():
    zarr.create_array("other.zarr", data=np.eye(2))
    saved_pair(64, 8, 64)
    interrupt(lambda: blockmm.matmul("a.npy", "b.npy", "c.zarr", tile=(16, 8, 16)))
    for path, cause in (("other.zarr", "not a result"), ("c.zarr", "unfinished"), ("gone", "does not exist")):
        with pytest.raises(blockmm.BlockmmError, match=cause):
            blockmm.open_result(path)
    assert json.loads(command("info c.zarr --json").stdout)["unfinished"]["share"] == 5 / 16


def test_an_ending_that_promises_a_file_gets_a_notice(notices):
    blockmm.matmul(np.eye(2), np.eye(2), "c.bin")
    assert "will be a zarr folder" in notices()
    with pytest.raises(ValueError, match="only topk and threshold"):
        blockmm.matmul(np.eye(2), np.eye(2), "c.csv")


def test_info_shows_everything_without_torch(tmp_path):
    x, paths = np.arange(35, dtype=np.float32).reshape(7, 5) + 0.5, []
    for form in (
        "npy",
        "zarr 3",
        "hdf5, compressed",
        "pt",
        "parquet, vectors",
        "shards",
        "matlab 7",
        "safetensors",
    ):
        (folder := tmp_path / str(len(paths))).mkdir()
        paths.append(str(FORMS[form](x, folder)))
    pd.DataFrame(x, [*"abcdef", "g"]).rename({"a": "\x1b[2J"}).to_csv("x.csv")
    torch.save({"first": torch.ones(2, 2), "second": torch.ones(3, 3).bfloat16()}, "two.pt")
    (
        blockmm.matmul("x.csv", np.eye(5), "c.zarr"),
        blockmm.topk("x.csv", np.eye(5), "top.zarr", k=2, metric="cosine"),
    )
    script = (
        "import sys; from blockmm.cli import app\n"
        "for path in sys.argv[1:]: app(['info', path], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    finished = run_python("-c", script, *paths, "x.csv", "c.zarr", "two.pt", "top.zarr")
    assert finished.returncode == 0, finished.stderr
    *matrices, two, top = finished.stdout.split("path  ")[1:]
    assert all(re.search(r"7 × 5.*float.*25\.5 +26\.5", shown, re.DOTALL) for shown in matrices)
    assert "'second'  3 × 3" in two
    assert re.search("metric cosine.*k 2", top)
    assert "\x1b" not in finished.stdout


def test_info_gives_no_height_for_shards_that_it_did_not_count(monkeypatch):
    monkeypatch.setattr(TUNING, "text_head_characters", 100)
    FRAME.to_csv("0.csv"), FRAME.to_csv("1.csv")
    assert json.loads(command("info *.csv --json").stdout)["shape"] == [None, 6]


@pytest.mark.parametrize("out", ["y.npy", "y.zarr"])
@pytest.mark.parametrize("source", ["x.csv", "x.parquet", "f.npy"])
def test_convert(source, out):
    frame = pd.DataFrame(normal((300, 40), dtype=float)).add_prefix("g", axis=0)
    (
        frame.to_csv("x.csv"),
        frame.to_parquet("x.parquet", row_group_size=70),
        saved("f", np.asfortranarray(frame)),
    )
    command(f"convert {source} {out} --host-memory 100kB")
    converted = blockmm.open_matrix(out)
    assert np.array_equal(converted, frame)
    assert np.array_equal(converted.row_labels, None if source == "f.npy" else frame.index)
    assert "already exists" in command(f"convert {source} {out}", 2).stderr
    assert "is the input" in command(f"convert {out} {out} --overwrite", 2).stderr
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("name", app.commands)
def test_help_has_an_example_that_parses(name):
    text = command(f"{name} --help").stdout
    app.commands[name].make_context(name, shlex.split(text.partition(f"  blockmm {name} ")[2]))
    assert re.search(r"--json  ", text)


def test_the_recipes_for_the_shell():
    vectors, genes = normal((40, 16), 1), pd.DataFrame(normal((12, 30), 2), NAMES).add_prefix("s")
    vectors[9] = vectors[2] + 0.1 * vectors[5]
    pd.DataFrame({"id": [f"doc{row}" for row in range(40)], "embedding": list(vectors)}).to_parquet(
        "docs.parquet"
    )
    genes.iloc[7] = genes.iloc[3] * -2 + 5
    genes.to_csv("genes.csv")
    to_bed("cohort.bed", calls := np.random.default_rng(3).choice([0, 1, 2, np.nan], (30, 200)))
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL):
        for line in block.replace("\\\n", "").splitlines():
            command(line.removeprefix("blockmm "))

    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = (product(unit, unit.T) - 9 * np.eye(40)).argmax(1)
    assert pd.read_csv("neighbours.csv").query("rank == 0")["column"].tolist() == [
        f"doc{row}" for row in nearest
    ]
    assert pd.read_csv("duplicates.csv")[["row", "column"]].to_numpy().tolist() == [["doc2", "doc9"]]
    assert pd.read_csv("edges.csv")[["row", "column"]].to_numpy().tolist() == [["gene d", "gene h"]]
    z = np.nan_to_num((calls - np.nanmean(calls, 0)) / np.nanstd(calls, 0))
    assert np.allclose(
        np.abs(np.load("components.npy").T @ np.linalg.svd(z)[0][:, :10]), np.eye(10), atol=0.02
    )
    assert blockmm.open_matrix("components.npy").row_labels[0] == "iid1"
