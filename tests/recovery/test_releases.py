"""What each release stored, finished or not, opens and resumes. `samples.py` made the archives."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import blockmm
from blockmm.store import records
from blockmm.util.tuning import TUNING
from tests.recovery import samples
from tests.support.helpers import product

ARCHIVES = Path(__file__).parent / "stored"
EVERYTHING = [*samples.SAMPLES, *samples.COMPLETE]
# d358126 wrote format version 1. It had neither tables nor an SVD, and searched both triangles.
RELEASES = {
    "0c20f08": EVERYTHING,
    "d358126": [out for out in EVERYTHING if not any(word in out for word in ("svd", "table", "symmetric"))],
}


def unpack(name):
    shutil.unpack_archive(ARCHIVES / f"{name}.tar.gz", filter="data")
    samples.set_modification_times()


def product_of(*names):
    return np.linalg.multi_dot([np.load(f"{name}.npy").astype(float) for name in names])


def gram_of_a():
    return product(np.load("a.npy"), np.load("a.npy").T)


def assert_is_right(out, result):
    match out.partition(".")[0]:
        case "dense":
            assert np.array_equal(result, product_of("a", "b"))
        case "triangle":
            assert np.array_equal(result, gram_of_a())
        case "split-k":
            assert np.array_equal(result, product_of("wide", "tall"))
        case "chain-in-first-step" | "chain-in-last-step":
            assert np.array_equal(result, product_of("p", "q", "p"))
        case "topk" | "symmetric-topk" as kind:
            scores = product_of("a", "b") if kind == "topk" else gram_of_a()
            assert np.array_equal(result.indices, np.argsort(-scores, stable=True)[:, :3])
        case "threshold" | "table":
            scores = product_of("a", "b")
            assert np.array_equal(result.to_scipy().toarray(), np.where(scores >= 20, scores, 0))
        case "svd" | "svd-by-gram" as kind:
            values = np.linalg.svd(np.load("z.npy" if kind == "svd" else "tall.npy"), compute_uv=False)
            np.testing.assert_allclose(result.s, values[:2], rtol=1e-5)
            # Factors that a release completed have no shares, while its unfinished runs get them.
            if result.explained_variance_ratio is not None or result.plan:
                shares = values[:2] ** 2 / (values**2).sum()
                np.testing.assert_allclose(result.explained_variance_ratio, shares, rtol=1e-5)
        case _:
            pytest.fail(f"{out} has no reference")


@pytest.mark.parametrize(
    ("release", "out"),
    [(release, out) for release, outs in RELEASES.items() for out in outs if out in samples.SAMPLES],
)
def test_unfinished_work_is_resumed(release, out, notices):
    unpack(release)
    result = samples.SAMPLES[out].run(out)
    assert "resuming" in notices()
    assert "damaged" not in notices()
    assert_is_right(out, result)
    assert not list(Path().glob(f"{out}.partial*"))


@pytest.mark.parametrize(
    ("release", "out"),
    [(release, out) for release, outs in RELEASES.items() for out in outs if out in samples.COMPLETE],
)
def test_a_result_opens_and_counts_as_complete(release, out, notices):
    unpack(release)
    kind = samples.COMPLETE[out]
    assert_is_right(kind, blockmm.open_result(out))
    assert_is_right(kind, samples.SAMPLES[kind].run(out))
    assert "already complete" in notices()


@pytest.mark.parametrize(
    ("release", "out"),
    [
        (release, out)
        for release, outs in RELEASES.items()
        for out in ("topk.zarr", "symmetric-topk.zarr", "threshold.zarr")
        if out in outs
    ],
)
def test_an_unfinished_search_is_resumed_by_a_scan(release, out, monkeypatch):
    unpack(release)
    monkeypatch.setattr(TUNING, "forced_scan", "int8")
    monkeypatch.setattr(TUNING, "entries_per_rescored_pair_on_cpu", 0)
    result = samples.SAMPLES[out].run(out)
    assert result.stats.tiles_resumed
    assert result.stats.pairs_rescored
    assert_is_right(out, result)


def test_the_journal_is_written_as_it_was_released():
    unpack("0c20f08")
    kinds = set()
    for journal in Path().rglob("journal"):
        stored = journal.read_bytes()
        decoded = list(records.decode(stored, "the sample"))
        assert [json.loads(line[9:]) for line in records.encode(decoded).split(b"\n")[1:]] == [
            json.loads(line[9:]) for line in stored.split(b"\n")[1:]
        ]
        kinds |= {type(record) for record in decoded}
    assert kinds == {records.TilesBegun, records.PassesBegun, records.BoxFinished, records.SumsSaved}


def test_a_result_of_version_1_that_lost_a_chunk_is_computed_again(notices):
    unpack("d358126")
    os.remove("complete.zarr/c.1.1")
    assert_is_right("dense.zarr", samples.SAMPLES["dense.zarr"].run("complete.zarr"))
    assert "damaged" in notices()
