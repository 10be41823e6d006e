"""What makes the CPU fast on odd shapes: a lane for each core, partly used windows, and thin products."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import blockmm
from benchmarks.comparisons import sweep
from blockmm.kernels import onednn
from blockmm.kernels.calibration import Calibration
from blockmm.planning.fitting import plan_for_tiling
from blockmm.planning.layout import Access
from blockmm.runtime.hardware import discovery, disks
from tests.support.helpers import integers, interrupt, normal, product, relative_error, saved_pair


def use_processor(monkeypatch, cores, rate=140e9, max_thin_columns=0):
    found = Calibration("torch", "torch", {"float32": rate, "float64": rate / 2}, max_thin_columns)
    monkeypatch.setattr(discovery, "calibrate", lambda cores: found)
    monkeypatch.setattr("blockmm.util.host.usable_cores", lambda: cores)


@pytest.fixture
def plan_from_cache(monkeypatch):
    """Plans a job of the sweep for two cores, as if its inputs were cached files."""
    use_processor(monkeypatch, cores=2)

    def cached(source, machine, **permissions):
        return Access(is_cached=True, can_be_mapped=True, max_partial_window=machine.host_memory // 4)

    def plan(job, **options):
        rows, depth, columns = job.sides
        operands = f"{rows}x{depth}:float32", f"{depth}x{columns}:float32"
        return blockmm.plan(
            *operands, "c.zarr", devices="cpu", host_memory=job.host_memory or "4GB", **options
        )

    monkeypatch.setattr(disks, "access", cached)
    return plan


def test_the_planner_chooses_between_one_lane_and_a_lane_for_each_core(plan_from_cache):
    tall, flat = sweep.Job((400_003, 777, 45), "300MB"), sweep.Job((60, 5003, 100_001), "300MB")
    assert plan_from_cache(tall).devices == ("cpu", "cpu")
    # Two lanes would each need half of every row of B, which they could only copy.
    assert plan_from_cache(flat).devices == ("cpu",)
    assert plan_from_cache(tall, tile=(1000, 777, 45)).devices == ("cpu",)
    assert plan_from_cache(tall, device_memory="100MB").devices == ("cpu",)


def test_long_rows_are_mapped_in_one_step_instead_of_copied(plan_from_cache):
    plan = plan_from_cache(sweep.Job((757, 139_825, 383), None))
    assert plan.reading.cache_bytes == 0


def test_a_run_on_a_lane_for_each_core_resumes_with_the_same_bits(monkeypatch):
    use_processor(monkeypatch, cores=2, rate=1e8)
    expected = saved_pair(40_001, 51, 103, normal)
    whole = blockmm.matmul("a.npy", "b.npy", "whole.zarr", devices="cpu")
    assert whole.plan.devices == ("cpu", "cpu")
    interrupt(lambda: blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="cpu"), after=1)
    resumed = blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="cpu")
    assert resumed.stats.tiles_resumed
    assert resumed.plan.devices == ("cpu", "cpu")
    assert np.array_equal(resumed, whole)
    assert relative_error(whole, expected) < 1e-6


def test_the_padding_of_a_chunk_holds_nothing_of_the_chunk_before():
    a, b = np.ones((10, 3), np.float32), np.ones((3, 10), np.float32)
    blockmm.matmul(a, b, "c.zarr", devices="cpu", chunks=8, tile=(8, 3, 8))
    corner = np.fromfile("c.zarr/c.1.1", np.float32).reshape(8, 8)
    assert np.array_equal(corner, np.pad(np.full((2, 2), 3), (0, 6)))


@pytest.fixture
def thin_calls(monkeypatch):
    """Counts the products that go to oneDNN, on a processor of one core where it is the faster."""
    if not onednn.passes_self_test():
        pytest.skip("this torch has no oneDNN")
    use_processor(monkeypatch, cores=1, max_thin_columns=64)
    calls, multiply = [], onednn.multiply
    monkeypatch.setattr(
        onednn, "multiply", lambda *given, **gemm: calls.append(1) or multiply(*given, **gemm)
    )
    return calls


@pytest.mark.parametrize("b_order", "CF")
@pytest.mark.parametrize(
    ("sides", "is_thin"),
    [((6200, 77, 45), True), ((1024, 1, 2), True), ((1100, 77, 65), False), ((1100, 1024, 8), False)],
    ids=str,
)
def test_thin_products_are_exact_through_onednn(thin_calls, sides, is_thin, b_order):
    a, b = integers(sides[:2], 1), np.asarray(integers(sides[1:], 2), order=b_order)
    a[5, 0], a[6, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = product(a, b)
    assert np.array_equal(blockmm.matmul(a, b, devices="cpu", tile=sides), expected, equal_nan=True)
    assert bool(thin_calls) == is_thin


def test_onednn_adds_each_step_to_the_sums(thin_calls):
    sums, a, b = (torch.from_numpy(integers(shape)) for shape in ((1100, 20), (1100, 50), (50, 20)))
    exact = sums + a @ b
    onednn.multiply(sums, a, b, True)
    assert torch.equal(sums, exact)


def test_onednn_sees_few_shapes_and_no_tile_that_has_no_memory_for_it(thin_calls, monkeypatch):
    heights, linear = set(), torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda a, *rest: heights.add(len(a)) or linear(a, *rest)
    )
    a, b = integers((6000, 50), 1), integers((50, 108), 2)
    blockmm.matmul(a, b, devices="cpu", tile=(6000, 50, 100))
    assert not thin_calls
    for rows in (1025, 3333, 5999):
        blockmm.matmul(a[:rows], b[:, :8].copy(), devices="cpu", tile=(rows, 50, 8))
    assert heights == {1024, 4096}


def test_a_forced_tile_that_fits_only_without_partial_windows_is_read(plan_from_cache):
    plans = [
        plan_from_cache(sweep.Job((4000, 4000, 16_000), f"{budget}MB"), tile=(2000, 500, 8000))
        for budget in range(100, 200, 10)
    ]
    assert {plan.reading.blocks["b"].shape.is_mapped for plan in plans} == {False, True}
    for plan in plans:
        mapped = plans[-1].problem
        assert plan_for_tiling(mapped, plan.tiling, plan.machine).tiling == plan.tiling


def rounding_to_bfloat16(a, b, *rest):
    return (a.bfloat16() @ b.bfloat16().T).float()


@pytest.mark.parametrize(
    "operators",
    [object(), SimpleNamespace(_linear_pointwise=rounding_to_bfloat16)],
    ids=["gone", "imprecise"],
)
def test_onednn_is_left_out_if_it_fails_its_self_test(monkeypatch, request, operators):
    use_processor(monkeypatch, cores=1, max_thin_columns=64)
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    onednn.passes_self_test.cache_clear()
    request.addfinalizer(onednn.passes_self_test.cache_clear)
    a, b = np.full((1100, 50), 1 + 2**-12, np.float32), np.ones((50, 9), np.float32)
    assert (blockmm.matmul(a, b, devices="cpu", tile=(1100, 50, 9)).array == 50 * (1 + 2**-12)).all()
    assert onednn.passes_self_test.cache_info().misses == 1


def test_the_sweep_draws_the_same_odd_jobs_for_a_seed_and_times_them(tmp_path, monkeypatch):
    jobs = sweep.draw_jobs(seed=0, count=20)
    assert jobs[0] == sweep.Job((1347, 58_245, 491), "766MB")
    assert all(side % 2 for job in jobs for side in job.sides)
    assert not {*jobs} & {*sweep.draw_jobs(seed=1, count=20)}
    monkeypatch.setattr(sweep, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr("os.sync", lambda: None)
    seconds = sweep.time_job(sweep.Job((65, 67, 69), "200MB"), 1, tmp_path)
    assert seconds.keys() == {"blockmm", "NumPy", "write", "both"}
