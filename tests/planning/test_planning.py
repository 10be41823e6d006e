"""What holds for every plan, and what is expected of the plans for some typical jobs."""

import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import blockmm
from blockmm.errors import BudgetError
from blockmm.forms.dense import DenseForm
from blockmm.matrix.described import described
from blockmm.options import Options
from blockmm.planning.cluster import plan_cluster
from blockmm.planning.gpus import describe_machine, known_gpu
from blockmm.planning.layout import StorageLayout
from blockmm.planning.memory import lane_memory
from blockmm.planning.search import make_plan
from blockmm.product import Product
from blockmm.runtime.tiles.blocks import Route
from blockmm.runtime.tiles.remainder import Remainder
from blockmm.store.journal import History
from blockmm.util.geometry import Box
from tests.support.helpers import integers

GB, TB = 10**9, 10**12


def product_of(rows, depth, columns, chunks=None, strassen=0, triangle=False, a_chunk=None):
    a, b = described(f"{rows}x{depth}"), described(f"{depth}x{columns}")
    if a_chunk:
        a.view.layout = StorageLayout("chunks", a_chunk, 8)
    form = lambda sums, destination: DenseForm(sums, destination, asked_chunks=chunks)  # noqa: E731
    product = Product.of(a, a.T if triangle else b, "c.zarr", Options(strassen=strassen), form)
    return product.on_triangle() or product


@settings(max_examples=100)
@given(
    sides=st.tuples(
        st.integers(1, 400), st.integers(1, 400) | st.integers(5000, 50_000), st.integers(1, 400)
    ),
    memories=st.lists(st.integers(30_000, 2_000_000), min_size=1, max_size=5),
    host_memory=st.integers(200_000, 20_000_000),
    chunks=st.none() | st.tuples(st.integers(1, 40), st.integers(1, 40)),
    a_chunk=st.none() | st.tuples(st.integers(1, 50), st.integers(1, 50)),
    strassen=st.sampled_from([0, 0, 1]),
    triangle=st.booleans(),
)
def test_a_plan_fits_its_budgets_and_covers_the_product_once(
    sides, memories, host_memory, chunks, a_chunk, strassen, triangle
):
    rows, depth, columns = sides[0], sides[1], sides[0 if triangle else 2]
    product = product_of(rows, depth, columns, chunks, strassen, triangle, a_chunk)
    problem = product.problem(History())
    machine = describe_machine(f"{len(memories)}xRTX3080")
    lanes = tuple(replace(lane, memory=memory) for lane, memory in zip(machine.lanes, memories, strict=True))
    try:
        plan = make_plan(problem, replace(machine, lanes=lanes, host_memory=host_memory))
    except BudgetError:
        reject()

    assert plan.host_bytes <= host_memory
    for shape, lane in zip(plan.lanes, lanes, strict=True):
        assert lane_memory(problem, shape, lane, plan.is_split_k).device_bytes <= lane.memory
        assert shape.strip_rows % plan.chunks[0] == 0 or shape.strip_rows >= rows
    assert plan.chunks == (chunks or plan.chunks)

    summed_to = np.zeros((rows, columns), int)
    tiles = list(plan.tiles())
    assert len(tiles) == plan.tile_count
    for tile in tiles:
        assert (summed_to[tile.box.slices] == tile.depth.start).all()
        summed_to[tile.box.slices] = tile.depth.stop
        for lines, chunk, extent in zip(tile.box, plan.chunks, (rows, columns), strict=True):
            assert lines.start % chunk == 0
            assert lines.stop % chunk == 0 or lines.stop == extent
    assert (summed_to[np.triu_indices(rows) if triangle else ...] == depth).all()

    for tile in (tiles[0], tiles[-1]):
        steps = list(plan.schedule.steps(tile, min(shape.depth for shape in plan.lanes)))
        assert [k for step in steps for k in step] == list(tile.depth)
        for step in steps:
            sizes = {}
            for side in "ab":
                route = Route(product, plan, side, tile)
                block = np.empty(route.box(route.index(step.start)).shape, np.float32)
                with route.panel(step, block) as panel:
                    assert panel.shape == (len(tile.lines(side)), len(step))
                sizes[route.key(route.index(step.start))] = block.nbytes
            assert sum(sizes.values()) <= plan.reading.cache_bytes


boxes = st.builds(
    lambda top, height, left, width: Box(range(top, top + height), range(left, left + width)),
    *[st.integers(0, 10)] * 4,
)


@given(st.lists(boxes, max_size=8), boxes)
def test_the_remainder_covers_exactly_what_is_unfinished(finished, wanted):
    expected, found = np.zeros((2, 20, 20), int)
    expected[wanted.slices] = 1
    assert wanted.upper_area == np.triu(expected).sum()
    for box in finished:
        expected[box.slices] = 0
    for box in Remainder(finished).of(wanted):
        found[box.slices] += 1
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("host_memory", ["64GB", "8GB"])
def test_the_reference_job_reads_each_input_once(host_memory):
    plan = blockmm.plan(
        "70711x70711:float32", "70711x70711:float32", machine="10xRTX3080", host_memory=host_memory
    )
    assert plan.bytes_read == 2 * 4 * 70_711**2
    assert plan.bytes_uploaded <= 150 * GB
    assert plan.device_bytes <= 10 * GB
    assert plan.limited_by in ("read", "write")
    assert 25e6 <= plan.chunks[0] * plan.chunks[1] * 4 <= 100e6
    assert list(Path().iterdir()) == []


def test_terabyte_matrices():
    plan = blockmm.plan("500000x500000", "500000x500000", machine="10xRTX3080")
    assert plan.bytes_read <= 8.5 * TB
    assert min(blocks.shape.run_bytes for blocks in plan.reading.blocks.values()) >= 256 << 10
    assert plan.bytes_uploaded <= 30 * TB


def test_sides_of_ten_million_are_planned_lazily():
    plan = blockmm.plan("10000000x10000000", "10000000x10000000", machine="10xRTX3080")
    assert plan.tile_count > 10_000
    assert next(plan.tiles()).rows.start == 0


@pytest.mark.parametrize("options", [{"machine": "10xRTX3080"}, {"host_memory": "2GB"}])
@pytest.mark.parametrize("depth", [64, 158_114])
def test_a_100_gb_result_has_at_most_4096_files(options, depth):
    plan = blockmm.plan(f"158114x{depth}", f"{depth}x158114", **options)
    assert -(-158_114 // plan.chunks[0]) * -(-158_114 // plan.chunks[1]) < 4096


@pytest.mark.parametrize(
    ("a", "b"), [("2048x200000000", "200000000x2048"), ("300000x300000", "300000x300000")]
)
def test_no_tile_takes_much_over_five_minutes(a, b):
    plan = blockmm.plan(f"{a}:float64", f"{b}:float64", machine="RTX3080")
    assert plan.seconds > 3600
    assert plan.seconds / plan.tile_count < 300


def test_a_petabyte_product_is_thousands_of_tasks():
    plan = plan_cluster(
        product_of(*[16_000_000] * 3).problem(History()), [describe_machine("8xH100")] * 50, GB
    )
    tasks = list(plan.tiles())
    assert 1000 < len(tasks) <= 4096
    assert sum(task.box.area for task in tasks) == 16_000_000**2


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("NVIDIA GeForce RTX 3080", "RTX3080"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H200 NVL", "H200"),
        ("NVIDIA H20", None),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("NVIDIA RTX A1000", None),
        ("Tesla T4", None),
    ],
)
def test_gpus_are_known_by_their_marketing_names(model, name):
    assert known_gpu(model) == name


def test_an_h200_is_an_h100_with_more_memory():
    h100, h200 = (describe_machine(f"2x{name}").fastest for name in ("H100", "H200"))
    assert h200.pace == h100.pace
    assert h100.memory < 80 * GB < 130 * GB < h200.memory < 141 * GB


def test_planning_and_the_command_line_import_no_heavy_library():
    code = (
        "import sys, blockmm.planning.search, blockmm.cli; print({'torch', 'zarr', 'dask'} & {*sys.modules})"
    )
    assert (
        subprocess.check_output(
            [sys.executable, "-c", code], text=True, cwd=Path(blockmm.__file__).parents[1]
        )
        == "set()\n"
    )


def test_the_order_of_a_gpu_and_the_cpu_does_not_change_the_plan(virtual):
    virtual(1)
    first, second = (
        blockmm.plan("9000x9000", "9000x9000", devices=names, host_memory="1GB")
        for names in ("0,cpu", "cpu,0")
    )
    assert repr(first) == repr(second)


def test_a_verbose_plan_says_why_the_others_lost(caplog):
    caplog.set_level(logging.INFO, "blockmm")
    blockmm.plan("70711x70711", "70711x70711", machine="10xRTX3080", host_memory="8GB")
    rival = next(line for line in caplog.messages if "runner-up" in line and "is kept" not in line)
    assert "loses" in rival
    assert rival.endswith("on time")


def test_a_chain_reads_the_budgets_once():
    with mock.patch("blockmm.util.host.usable_memory", return_value=10**9) as asked:
        blockmm.chain([integers((8, 8))] * 4)
    assert asked.call_count == 1


def test_a_gram_product_whose_triangle_cannot_fit_is_computed_in_full():
    x = integers((500, 8))
    # A square tile of whole chunks would be all of C, which is 1 MB.
    result = blockmm.matmul(x, x.T, "c.zarr", chunks=(101, 103), host_memory="700kB")
    assert not result.plan.problem.coverage.is_triangular
    assert np.array_equal(result, x @ x.T)


@pytest.mark.xfail(
    strict=True, reason="the estimate counts the first patch's reading as a wait and as a stall"
)
def test_a_gram_product_whose_result_fits_reads_slow_storage_once():
    np.save("x.npy", np.ones((3600, 500), np.float32))
    x = blockmm.open_matrix("x.npy")
    gram = blockmm.matmul(x.T, x, devices="cpu", host_memory="6MB", storage_rate="2MB")
    assert gram.plan.bytes_read == 3600 * 500 * 4
