"""No budget is much slower than it needs to be, and one that costs time says so."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import blockmm
from blockmm.errors import BudgetError
from blockmm.kernels.calibration import Calibration
from blockmm.matrix.described import described
from blockmm.planning.layout import Access, StorageLayout
from blockmm.planning.reading import readings
from blockmm.runtime.hardware import discovery
from blockmm.util.tuning import TUNING
from tests.support.helpers import integers, interrupt, product, relative_error


@pytest.fixture(autouse=True)
def _one_processor(monkeypatch):
    found = Calibration("torch", "torch", {"float32": 2e11, "float64": 1e11})
    monkeypatch.setattr(discovery, "calibrate", lambda cores: found)


LAYOUTS = {
    "by row": (StorageLayout("file"), False),
    "by column": (StorageLayout("file"), True),
    "cached": (StorageLayout("file"), False),
    "in memory": (StorageLayout("memory", is_zero_copy=True), False),
    "square chunks": (StorageLayout("chunks", (1024, 1024), 8), False),
    "row chunks": (StorageLayout("chunks", (8, 12_000), 8), False),
    "column chunks": (StorageLayout("chunks", (12_000, 8), 8), False),
    "large chunks": (StorageLayout("chunks", (4000, 1000), 16), False),
}


@pytest.mark.parametrize("hardware", [{"devices": "cpu"}, {"machine": "4xRTX3080"}], ids=["cpu", "GPUs"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_memory_is_never_predicted_to_be_slower(monkeypatch, layout, hardware):
    monkeypatch.setattr(TUNING, "larger_budget_factors", ())
    if layout == "cached":
        cached = Access(is_cached=True, can_be_mapped="devices" in hardware)
        monkeypatch.setattr(
            discovery.Hardware, "_access", lambda *given, is_reread: {"a": cached, "b": cached}
        )
    (storage, is_transposed), operands = LAYOUTS[layout], [described("12000x12000") for _ in "ab"]
    for operand in operands:
        operand.view.layout = storage
    seconds = []
    # The largest budget holds both operands whole.
    for budget in np.geomspace(20e6, 1.65e9, 6).astype(int):
        try:
            plan = blockmm.plan(*operands, transpose_a=is_transposed, host_memory=budget, **hardware)
        except BudgetError:
            assert not seconds
        else:
            seconds.append(plan.seconds)
            assert plan.seconds <= 1.05 * min(seconds), seconds
    assert len(seconds) >= 4


@pytest.mark.parametrize("is_gram", [False, True])
@pytest.mark.parametrize("layout", ["by row", "row chunks", "column chunks"])
def test_the_search_rules_out_no_reading_that_is_quick_enough(layout, is_gram):
    a, b = (described("12000x12000") for _ in "ab")
    a.view.layout = b.view.layout = LAYOUTS[layout][0]
    plan = blockmm.plan(a, a.T if is_gram else b, tile=(2000, 500, 2000), devices="cpu", host_memory="2GB")
    for room in (100_000_000, 400_000_000, 700_000_000, 1_300_000_000):
        ways = list(readings(plan.schedule, plan.machine, room, np.inf))
        assert ways
        for way in ways:
            assert way in readings(plan.schedule, plan.machine, room, way.seconds * (1 + 1e-9))


def test_chunks_that_nearly_fill_the_budget_cost_no_hours():
    # Those that netCDF4 chooses for a compressed variable of this shape.
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("v", (40_000, 768), "f4", chunks=(13_334, 256), compression="gzip")
    x = blockmm.open_matrix("d.h5")
    tight, roomy = (blockmm.plan(x.T, x, host_memory=size, storage_rate="500MB") for size in ("64MB", "1GB"))
    assert tight.seconds < 10 * roomy.seconds
    assert "decoded once" in repr(tight)
    assert "decoded once" not in repr(roomy)
    assert [*Path().iterdir()] == [Path("d.h5")]


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_chunks_are_decoded_once_beside_the_result(metric):
    x = integers((1500, 300))
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("v", data=x, chunks=(1500, 100), compression="gzip")
    unit = x / np.linalg.norm(x.astype(np.float64), axis=0) if metric == "cosine" else x
    options = {"host_memory": "3.2MB", "storage_rate": "1MB", "metric": metric, "transpose_a": True}

    def run():
        return blockmm.matmul("d.h5", "d.h5", "c.zarr", tile=(100, 100, 100), **options)

    interrupt(run, after=2)
    result = run()
    assert result.plan.decoded_bytes == x.nbytes
    assert result.stats.tiles_resumed == 2
    assert relative_error(result, product(unit.T, unit)) < 1e-6
    assert sorted(path.name for path in Path().iterdir()) == ["c.zarr", "d.h5"]
    assert run().stats.tiles_computed == 0


def test_the_plan_and_the_run_say_how_much_memory_would_be_far_faster(notices):
    x = integers((600, 600))
    zarr.create_array("x.zarr", data=x, chunks=(600, 100))
    options = {"storage_rate": "10MB", "out": np.empty((600, 600), np.float32)}
    plan = blockmm.plan("x.zarr", "x.zarr", host_memory="1MB", **options)
    advised = plan.advice.split("host_memory of ")[1].split(",")[0]
    assert plan.advice in repr(plan)
    assert 2 * blockmm.plan("x.zarr", "x.zarr", host_memory=advised, **options).seconds <= plan.seconds
    assert np.array_equal(blockmm.matmul("x.zarr", "x.zarr", host_memory="1MB", **options), x @ x)
    assert plan.advice in notices()
    assert not blockmm.plan("x.zarr", "x.zarr", **options).advice


@pytest.mark.parametrize(("shape", "chunks"), [((2, 2), (2, 2)), ((100, 20), (1, 20))])
def test_tiny_chunks_need_little_memory(shape, chunks):
    x = integers(shape, dtype=np.int8)
    zarr.create_array("x.zarr", data=x, chunks=chunks)
    for budget in ("5MB", "1GB"):
        assert np.array_equal(blockmm.matmul("x.zarr", x.T, host_memory=budget), product(x, x.T))


def test_statistics_that_exceed_the_budget_are_refused_before_they_are_measured(monkeypatch):
    monkeypatch.setattr("blockmm.matrix.standardized.measure", lambda *given: pytest.fail("it measured"))
    lines = 2_000_000
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (lines, 4))
    with_means = blockmm.open_matrix("x.npy").standardize(1, mean=np.zeros(lines))
    for x, metric, line_bytes in (("x.npy", "cosine", 16), (with_means, "dot", 24)):
        arguments = {"a": x, "b": np.ones(4, np.float32), "out": "c.zarr", "metric": metric}
        with pytest.raises(BudgetError, match="the least that works") as refusal:
            blockmm.matmul(**arguments, host_memory="16MB")
        least = str(refusal.value).rpartition(" is ")[2]
        assert blockmm.plan(**arguments, host_memory=least).host_bytes > lines * line_bytes
