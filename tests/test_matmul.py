"""The main job, on every back end."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib import format as npy_format

import blockmm
from tests.support.helpers import integers, normal, product, relative_error, saved, saved_pair
from virtual_cuda import AdversarialCuda, VirtualCard


def test_files_to_zarr(devices):
    expected = saved_pair(211, 307, 193)
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr", devices=devices, device_memory="100kB")
    assert result.stats.tiles_computed > 3
    assert len(result.stats.devices) == len(result.plan.devices)
    assert zarr.open_array("c.zarr").dtype == np.float32
    assert np.array_equal(zarr.open_array("c.zarr")[...], expected)
    assert sorted(path.name for path in Path().iterdir()) == ["a.npy", "b.npy", "c.zarr"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 2e-15)])
def test_error_is_that_of_the_type(devices, dtype, tolerance):
    a, b = normal((130, 1009), 1, dtype), normal((1009, 97), 2, dtype)
    result = blockmm.matmul(a, b, devices=devices, tile=(48, 200, 40))
    assert result.dtype == dtype
    assert relative_error(result, a.astype(np.longdouble) @ b) < tolerance
    assert 0 < result.stats.sampled_error < tolerance


sides = st.sampled_from([0, 1, 2, 17, 64, 97, 211]) | st.integers(1, 260)
layouts = st.tuples(st.sampled_from(["<f4", ">f4", "<f8", ">f8"]), st.sampled_from("CF"), st.booleans())


@settings(max_examples=25)
@given(
    shape=st.tuples(sides, sides | st.integers(1000, 4000), sides),
    layouts=st.tuples(layouts, layouts),
    host_memory=st.integers(500_000, 3_000_000),
    device_memory=st.integers(100_000, 600_000),
    lanes=st.integers(1, 4),
    on_cards=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_shape_layout_and_budget(shape, layouts, host_memory, device_memory, lanes, on_cards, seed):
    a, b = integers(shape[:2], seed), integers(shape[1:], seed + 1)
    for name, values, (dtype, order, transposed) in zip("ab", (a, b), layouts, strict=True):
        saved(name, np.asarray(values.T if transposed else values, dtype, order))
    cuda = AdversarialCuda([VirtualCard() for _ in range(lanes)], seed)
    options = {"transpose_a": layouts[0][2], "transpose_b": layouts[1][2], "overwrite": True}
    options |= {"devices": "all" if on_cards else ["cpu"] * lanes, "host_memory": host_memory}
    with cuda.installed() if on_cards else nullcontext():
        result = blockmm.matmul("a.npy", "b.npy", "c.zarr", device_memory=device_memory, **options)
    assert np.array_equal(np.asarray(result), product(a, b))
    assert result.dtype == np.result_type(layouts[0][0], layouts[1][0])
    assert cuda.synchronous_copies == 0
    cuda.assert_clean()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_header_versions(version):
    a = integers((5, 7))
    with open("a.npy", "wb") as file:
        npy_format.write_array(file, a, version)
    assert np.array_equal(blockmm.matmul("a.npy", a.T.copy()), a @ a.T)


def test_markers_on_both_sides_of_two_to_the_31_entries():
    rows, depth = 65_537, 32_768
    a = npy_format.open_memmap("a.npy", "w+", np.int8, (rows, depth))
    markers = {2**31 - 1: 3, 2**31: 5, rows * depth - 1: 7}
    for position, value in markers.items():
        a.reshape(-1)[position] = value
    del a
    expected = np.zeros(rows)
    for position, value in markers.items():
        expected[position // depth] += value * (position % depth + 1)
    result = blockmm.matmul("a.npy", np.arange(1, depth + 1, dtype=np.float32), host_memory="200MB")
    assert np.array_equal(result, expected)


def test_small_result_with_deep_k_uses_every_lane_and_repeats_its_bits(devices):
    a, b = normal((16, 60_000), 1), normal((60_000, 16), 2)
    first, second = (blockmm.matmul(a, b, devices=devices, host_memory="8MB") for _ in range(2))
    assert len(first.stats.devices) == len(first.plan.devices)
    assert first.plan.is_split_k == (len(first.plan.devices) > 1)
    assert relative_error(first, product(a, b)) < 2e-6
    assert np.array_equal(first, second)


def test_chunks_that_do_not_divide_the_tile(devices):
    expected = saved_pair(150, 40, 170)
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr", devices=devices, tile=(50, 16, 50), chunks=(33, 21))
    assert result.array.chunks == (33, 21)
    assert np.array_equal(result, expected)


def test_nan_and_inf_reach_the_entries_that_they_reach_in_numpy(device):
    a, b = integers((70, 90), 1), integers((90, 80), 2)
    a[3, 5], a[40, 88], b[7, 9] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = a @ b
    assert np.array_equal(blockmm.matmul(a, b, devices=device, tile=(32, 32, 32)), expected, equal_nan=True)


def test_the_least_budget_that_is_stated_works(devices):
    expected = saved_pair(70, 90, 50)
    for option in ("host_memory", "device_memory"):
        with pytest.raises(blockmm.BlockmmError, match=f"{option}.* too small") as refusal:
            blockmm.matmul("a.npy", "b.npy", "c.zarr", devices=devices, **{option: "1kB"})
        least = re.search(r"least that works is (.*)", str(refusal.value))[1]
        assert np.array_equal(
            blockmm.matmul("a.npy", "b.npy", f"{option}.zarr", devices=devices, **{option: least}), expected
        )


def test_inputs_that_fit_are_read_once_by_all_lanes(devices):
    saved_pair(300, 200, 300)
    stats = blockmm.matmul("a.npy", "b.npy", "c.zarr", devices=devices, tile=(64, 64, 64)).stats
    assert (stats.bytes_read, stats.bytes_written) == (2 * 300 * 200 * 4, 300 * 300 * 4)


@pytest.mark.parametrize("host_memory", [600_000, 1_000_000, 2_000_000])
def test_no_more_is_read_than_was_planned(host_memory):
    saved_pair(640, 512, 640)
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr", host_memory=host_memory)
    assert result.plan.bytes_read > 2 * 640 * 512 * 4 or host_memory == 2_000_000
    assert result.stats.bytes_read <= result.plan.bytes_read * 1.05


def test_progress_rises_to_the_total():
    saved_pair(100, 100, 100)
    seen = []
    blockmm.matmul("a.npy", "b.npy", progress=seen.append, tile=(32, 32, 32))
    assert [event.done for event in seen] == sorted(event.done for event in seen)
    assert (seen[0].done, seen[-1].done, seen[-1].total) == (0, 100**3, 100**3)


def test_trace_holds_every_stage(virtual):
    virtual(2)
    saved_pair(100, 100, 100)
    stats = blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="all", tile=(50, 25, 50), trace="t.json").stats
    spans = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {span["name"] for span in spans} == {"read", "stage", "upload", "multiply", "download", "write"}
    assert stats.classical_steps == 16
    # Each tile ends with one more, which gathers its sampled entries.
    assert sum(span["name"] == "multiply" for span in spans) == 16 + stats.tiles_computed


def test_printing_a_result_loads_nothing():
    saved_pair(20, 20, 20)
    result = blockmm.matmul("a.npy", "b.npy", "c.zarr")
    Path("c.zarr/c.0.0").write_bytes(b"unreadable")
    assert "20 × 20 float32" in repr(result)
