"""The tilings that are worth costing."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from blockmm.planning.cost import LONGEST_TILE_SECONDS
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import LEAST_SIDE, lane_memory, usable
from blockmm.planning.problem import Chunks, Problem
from blockmm.planning.reading import best_rate
from blockmm.planning.schedules import LaneShape, Tiling
from blockmm.util.geometry import Side, ceil_div, nearest_divisor, round_up

_TENSOR_CORE_SIDE = 128
# Rounding a side up leaves the last tile short, and a CPU's lanes then finish at different times.
_MAX_FINE_SIDE_ON_CPU = 8192
_STRIP_BYTES = 50_000_000  # also a good size for a chunk
_STRIPS_IN_BUDGET = 12  # for each lane, so that strips and their copies leave most of the memory to the rest
_LONGEST_PRODUCT_SECONDS = 1.0  # so that a run can stop promptly
_PRODUCTS_A_STEP, _PRODUCTS_QUEUED = 24, 3
_DEEPEST_STEP = 1 << 16  # rounding errors grow with it
_DEEPEST_MAPPED_STEP = 1 << 19  # where one step over whole rows saves copying them
_LARGEST_SHARE_FOR_SUMS = 0.6  # of the host's memory, where k is split


def tilings(problem: Problem, machine: Machine, tile_rows: int, tile_columns: int) -> Iterator[Tiling]:
    """The tilings with these sides whose buffers fit the roomiest lane."""
    roomiest = max(machine.lanes, key=lambda lane: lane.memory)
    rows, depth, columns = problem.extents
    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    fused = _fused_tiling(problem, machine, roomiest, tile_rows, tile_columns) if _may_fuse(problem) else None
    if fused:
        yield fused
    # Whole sums pay only where they let panels be thinner than all of k.
    is_shallow = fused is not None and depth <= 2 * problem.kernel.traits.preferred_depth
    sums_bytes = tile_rows * tile_columns * problem.accumulator_bytes
    if problem.form.needs_vectors or is_shallow or sums_bytes > roomiest.memory:
        return
    chunks, strip_rows = _layout(problem, machine, tile_rows, tile_columns)
    for tile_depth in _tile_depths(problem, machine, tile_rows, tile_columns):
        has_waves = down * across * ceil_div(depth, tile_depth) > len(machine.lanes)
        staying = (
            stationary_sides(problem, machine, down, across) if tile_depth == depth and has_waves else []
        )
        for accumulators, stationary in product((1, 2) if has_waves else (1,), [None, *staying]):
            shape = LaneShape(tile_rows, tile_depth, tile_columns, strip_rows, accumulators, stationary)
            for fitted in _with_depths(problem, machine, roomiest, shape):
                yield Tiling(fitted, chunks, min(depth, round_up(tile_depth, fitted.depth)))


def _may_fuse(problem: Problem) -> bool:
    depth = len(problem.region.depth)
    deepest = min(_DEEPEST_STEP, problem.forced_tile[1] if problem.forced_tile else depth)
    return problem.form.needs_vectors or (
        problem.form.is_selective and 0 < depth <= deepest and not problem.has_saved_sums
    )


def _fused_tiling(
    problem: Problem, machine: Machine, lane: Processor, rows: int, columns: int
) -> Tiling | None:
    """With the tallest strips that fit beside the panels."""
    depth, lanes = problem.extents[1], len(machine.lanes)
    chunks, strip_rows = _layout(problem, machine, rows, columns, is_fused=True)
    in_flight = 1 if any(each.traits.is_synchronous for each in machine.lanes) else 2
    shape = LaneShape(rows, depth, columns, strip_rows, in_flight, is_fused=True)
    # Where strips would have to be thinner, a smaller tile does better.
    least = max(LEAST_SIDE, min(_TENSOR_CORE_SIDE, rows // 8)) if problem.form.is_selective else strip_rows
    while True:
        memory = lane_memory(problem, shape, lane)
        host_bytes = lanes * memory.host_bytes + depth * (
            rows * problem.a.item_bytes + columns * problem.b.item_bytes
        )
        fits = memory.device_bytes <= usable(lane.memory) and host_bytes <= usable(machine.host_memory)
        seconds = problem.kernel.step_seconds(shape.strip_rows, depth, columns, lane)
        if shape.strip_rows <= least or (fits and seconds <= _LONGEST_PRODUCT_SECONDS):
            return Tiling(shape, chunks, depth) if fits else None
        shape = shape._replace(strip_rows=_even_strips(rows, shape.strip_rows - 1 - shape.strip_rows // 8))


def _even_strips(rows: int, most: int) -> int:
    """A height of `most` or less, in whole groups of a sieve where it can be."""
    granule = _TENSOR_CORE_SIDE if most >= _TENSOR_CORE_SIDE else LEAST_SIDE if most >= LEAST_SIDE else 1
    if most >= rows:
        return rows
    return round_up(ceil_div(rows, ceil_div(rows, max(1, most // granule * granule))), granule)


def smallest_tiling(problem: Problem, machine: Machine) -> Tiling:
    rows, depth, columns = problem.extents
    row_unit, column_unit = _units(problem)
    if problem.forced_tile:
        tile_rows, step, tile_columns = _forced_tile(problem)
    else:
        tile_rows, step = min(rows, round_up(LEAST_SIDE, row_unit)), min(depth, LEAST_SIDE)
        tile_columns = min(columns, round_up(LEAST_SIDE, column_unit))
    chunks, strip_rows = _layout(problem, machine, tile_rows, tile_columns)
    is_fused = problem.form.needs_vectors
    shape = LaneShape(tile_rows, depth if is_fused else step, tile_columns, strip_rows, 1, is_fused=is_fused)
    return Tiling(shape, chunks, depth)


def _units(problem: Problem) -> Chunks:
    return problem.form.tile_grid(problem.chunks) if problem.chunks else (1, 1)


def _forced_tile(problem: Problem) -> tuple[int, int, int]:
    assert problem.forced_tile
    rows, depth, columns = (min(*sides) for sides in zip(problem.forced_tile, problem.extents, strict=True))
    if problem.coverage.is_triangular:
        rows = columns = min(rows, columns)
    row_unit, column_unit = _units(problem)
    rows, columns = round_up(rows, row_unit), round_up(columns, column_unit)
    return min(rows, problem.extents[0]), depth, min(columns, problem.extents[2])


@lru_cache(maxsize=64)
def _even_sides(extent: int, unit: int, lanes: int, max_fine_side: int) -> tuple[int, ...]:
    """Return sides that cut `extent` into near-equal parts, about seven to a doubling at first and then two.

    They are multiples of `unit` if that is over 1. Otherwise they are multiples of 16 up to
    `max_fine_side`, and of 128 beyond it.
    """
    counts = {*range(1, 9), 10, 12, 15, lanes, 2 * lanes, 3 * lanes, 4 * lanes}
    counts |= {base << shift for base in (16, 20) for shift in range(extent.bit_length())}
    sides = set()
    for count in counts:
        side = ceil_div(extent, count)
        if side >= min(extent, LEAST_SIDE):
            granule = unit if unit > 1 else _TENSOR_CORE_SIDE if side > max_fine_side else LEAST_SIDE
            sides.add(min(extent, round_up(side, granule)))
    return tuple(sorted(sides, reverse=True))


def tile_sides(problem: Problem, machine: Machine) -> list[tuple[int, int]]:
    if problem.forced_tile:
        return [_forced_tile(problem)[::2]]
    rows, _, columns = problem.extents
    row_unit, column_unit = _units(problem)
    lanes = len(machine.lanes)
    is_dense_on_cpu = machine.fastest.traits.is_synchronous and not problem.form.is_selective
    max_fine_side = _MAX_FINE_SIDE_ON_CPU if is_dense_on_cpu and lanes > 1 else 4 * _TENSOR_CORE_SIDE
    heights = _even_sides(rows, row_unit, lanes, max_fine_side)
    widths = _even_sides(columns, column_unit, lanes, max_fine_side)
    lane = max(machine.lanes, key=lambda lane: lane.memory)
    room = min(lane.memory, machine.host_memory // lanes) if lane.traits.shares_host_memory else lane.memory
    largest = min(room // problem.accumulator_bytes, ceil_div(rows * columns, lanes) * 2)
    # Far smaller tiles help only where host memory, not the device's, is scarce.
    least = min(largest, machine.host_memory // (8 * lanes), 400_000_000) // 256
    if _may_fuse(problem):
        largest = ceil_div(rows * columns, lanes) * 2

    def is_sensible(height: int, width: int) -> bool:
        if problem.coverage.is_triangular:
            return height == width
        # A long thin tile makes sense only as a strip across an operand that stays.
        return max(height / width, width / height) <= 4 or height * lanes >= rows or width * lanes >= columns

    return [
        (height, width)
        for height, width in product(heights, widths)
        if (least <= height * width <= largest or (height, width) == (rows, columns))
        and is_sensible(height, width)
    ]


def _layout(
    problem: Problem, machine: Machine, rows: int, columns: int, is_fused: bool = False
) -> tuple[Chunks, int]:
    form, nbytes = problem.form, max(1, machine.host_memory // (_STRIPS_IN_BUDGET * len(machine.lanes)))
    lane = max(machine.lanes, key=lambda lane: lane.memory)
    # A chunk's strip is also on the device, several times, if it is made there.
    chunk_bytes = min(_STRIP_BYTES, nbytes, lane.memory // 32 if form.needs_vectors else nbytes)
    chunks, height = form.chunks_and_strip_rows(rows, columns, problem.chunks, chunk_bytes)
    if not form.is_selective:
        return chunks, height
    height = _even_strips(rows, max(lane.traits.strip_entries // columns, _TENSOR_CORE_SIDE))
    while (
        not is_fused
        and height > 1
        and (
            form.writer_bytes(1, height, columns) > nbytes
            or form.scratch_bytes(height, columns) > lane.memory // 8
        )
    ):
        height = _even_strips(rows, height // 2)
    return chunks, height


def _tile_depths(problem: Problem, machine: Machine, rows: int, columns: int) -> set[int]:
    """All of k; and, where C is small, ranges of it that occupy every lane and bound a kill's cost."""
    total_rows, depth, total_columns = problem.extents
    lanes = len(machine.lanes)
    tiles = ceil_div(total_rows, rows) * ceil_div(total_columns, columns)
    per_wave = ceil_div(lanes, tiles)
    if tiles > lanes or problem.sums_bytes * (per_wave + 2) > machine.host_memory * _LARGEST_SHARE_FOR_SUMS:
        return {depth}
    seconds = problem.kernel.step_seconds(rows, depth, columns, machine.fastest)
    reading = sum(
        lines * depth * operand.item_bytes / best_rate(operand, machine)
        for lines, operand in ((rows, problem.a), (columns, problem.b))
    )
    seconds = max(seconds, reading * lanes)
    least = math.ceil(2 * seconds / LONGEST_TILE_SECONDS)
    counts = {1, least, round_up(least, per_wave)}
    if lanes > 1:
        counts |= {per_wave * waves for waves in (1, 3, 10)}
    return {ceil_div(depth, count) for count in counts if count == 1 or depth // count >= LEAST_SIDE}


def stationary_sides(problem: Problem, machine: Machine, down: int, across: int) -> list[Side]:
    """The operands that could stay on the devices, with every lane holding a part."""
    gains_nothing = any(lane.traits.shares_host_memory for lane in machine.lanes)
    if (
        problem.kernel.traits.inspects_pairs
        or problem.coverage.is_triangular
        or problem.has_saved_sums
        or gains_nothing
    ):
        return []
    lanes = len(machine.lanes)
    sides: list[Side] = []
    if across > 1 and (lanes % down == 0 or down % lanes == 0):
        sides.append("a")
    if down > 1 and (lanes % across == 0 or (across % lanes == 0 and not problem.form.needs_whole_rows)):
        sides.append("b")
    return sides


def _with_depths(
    problem: Problem, machine: Machine, lane: Processor, shape: LaneShape
) -> Iterator[LaneShape]:
    """`shape` with the deepest useful panels that fit; and, if those crowd the cache, with thinner ones."""
    lanes, host = len(machine.lanes), usable(machine.host_memory)
    line_bytes = shape.rows * problem.a.item_bytes + shape.columns * problem.b.item_bytes
    tried, depths = 0, _depths(problem, lane, shape)
    if shape.depth not in depths and _maps_in_one_step(problem, lane, shape):
        yield shape
    for depth in depths:
        shape = shape._replace(depth=depth)
        memory = lane_memory(problem, shape, lane)
        step_bytes = lanes * memory.host_bytes + depth * line_bytes * math.isqrt(lanes)
        if memory.device_bytes <= usable(lane.memory) and step_bytes <= host:
            yield shape
            tried += 1
            if tried == 3 or 4 * depth * line_bytes * lanes <= host - step_bytes:
                return


def _maps_in_one_step(problem: Problem, lane: Processor, shape: LaneShape) -> bool:
    """Whether a step over all of k, though deeper than the product needs, would save reading an operand."""
    if problem.forced_tile or shape.depth > _DEEPEST_MAPPED_STEP:
        return False
    return (
        any(o.rows_follow_depth and o.window_bytes(1, shape.depth) for o in (problem.a, problem.b))
        and problem.kernel.step_seconds(*shape[:3], lane) <= _LONGEST_PRODUCT_SECONDS
        and lane_memory(problem, shape, lane).device_bytes <= usable(lane.memory)
    )


def _depths(problem: Problem, lane: Processor, shape: LaneShape) -> list[int]:
    """From the deepest useful panels down, by halves."""
    tile_depth = shape.depth
    if problem.forced_tile:
        return [min(tile_depth, problem.forced_tile[1])]
    deepest = min(tile_depth, _useful_depth(problem, lane, shape))
    least = min(tile_depth, max(LEAST_SIDE, min(shape.rows, shape.columns, 2048) // 16))
    halves = (deepest >> shift for shift in range((deepest // least).bit_length()))
    depths = {
        tile_depth if half == tile_depth else min(tile_depth, _following_chunks(problem, half))
        for half in halves
    }
    return sorted(depths, reverse=True)


def _useful_depth(problem: Problem, lane: Processor, shape: LaneShape) -> int:
    kernel = problem.kernel
    a_bytes, b_bytes = shape.rows * problem.a.panel_bytes, shape.columns * problem.b.panel_bytes
    streamed = {"a": b_bytes, "b": a_bytes, None: a_bytes + b_bytes}[shape.stationary]
    depth = max(kernel.traits.preferred_depth, lane.traits.step_bytes // streamed)
    depth = min(1 << depth.bit_length() - 1, _DEEPEST_STEP)
    # A kernel's step may be several products. A CPU can stop between them; a card works off what is queued.
    products = min(
        kernel.traits.products_per_step, _PRODUCTS_A_STEP if lane.traits.is_synchronous else _PRODUCTS_QUEUED
    )
    while depth > 256 and (
        kernel.step_seconds(shape.rows, min(depth, shape.depth), shape.columns, lane)
        > products * _LONGEST_PRODUCT_SECONDS
    ):
        depth //= 2
    return depth


def _following_chunks(problem: Problem, depth: int) -> int:
    """A depth near `depth` whose multiples fall on the edges of the inputs' chunks."""
    chunk = max(operand.stored(*operand.layout.chunk)[1] for operand in (problem.a, problem.b))
    if chunk <= 2 * depth:
        return chunk * max(1, depth // chunk)
    part = nearest_divisor(chunk, depth)
    return part if depth // 2 < part < 2 * depth else depth
