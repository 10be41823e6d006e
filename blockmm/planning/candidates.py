"""The tilings that are worth costing."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from blockmm.geometry import ceil_div, round_up
from blockmm.planning.cost import LONGEST_TILE_SECONDS
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import alignment, lane_memory, usable
from blockmm.planning.plan import LaneShape, Side, Tiling
from blockmm.planning.problem import Problem

_LEAST_SIDE = 16
_TENSOR_CORE_SIDE = 128
_CHUNK_BYTES = 50_000_000
_HOST_STEP_BYTES, _CARD_STEP_BYTES = 128 << 20, 256 << 20  # thinner steps drown in overhead
_LONGEST_PRODUCT_SECONDS = 1.0  # so that a run can stop promptly


def tilings(problem: Problem, machine: Machine, tile_rows: int, tile_columns: int) -> Iterator[Tiling]:
    """The tilings with these sides whose buffers fit the roomiest lane."""
    roomiest = max(machine.lanes, key=lambda lane: lane.memory)
    rows, depth, columns = problem.extents
    lanes = len(machine.lanes)
    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    chunks, strip_rows = _chunks(problem, machine, tile_rows, tile_columns)
    for span in _spans(problem, machine, tile_rows, tile_columns):
        waves = ceil_div(down * across * ceil_div(depth, span), lanes)
        staying = residents(problem, machine, down, across) if span == depth and waves > 1 else []
        for accumulators, resident in product((1, 2) if waves > 1 else (1,), [None, *staying]):
            shape = LaneShape(tile_rows, span, tile_columns, strip_rows, accumulators, resident)
            shapes = [(down, across)] if span < depth else patches(lanes, down, across, resident)
            for fitted, patch in product(_with_depths(problem, machine, roomiest, shape), shapes):
                yield Tiling(fitted, chunks, patch, min(depth, round_up(span, fitted.depth)))


def smallest_tiling(problem: Problem, machine: Machine) -> Tiling:
    rows, depth, columns = problem.extents
    row_unit, column_unit = _units(problem)
    if problem.forced_tile:
        tile_rows, step, tile_columns = _forced_tile(problem)
    else:
        tile_rows, step = min(rows, round_up(_LEAST_SIDE, row_unit)), min(depth, _LEAST_SIDE)
        tile_columns = min(columns, round_up(_LEAST_SIDE, column_unit))
    chunks, strip_rows = _chunks(problem, machine, tile_rows, tile_columns)
    return Tiling(LaneShape(tile_rows, step, tile_columns, strip_rows, 1), chunks, (1, 1), depth)


def _units(problem: Problem) -> tuple[int, int]:
    return alignment(problem, problem.output.chunks) if problem.output.chunks else (1, 1)


def _forced_tile(problem: Problem) -> tuple[int, int, int]:
    assert problem.forced_tile
    rows, depth, columns = (min(*sides) for sides in zip(problem.forced_tile, problem.extents, strict=True))
    if problem.triangle:
        rows = columns = min(rows, columns)
    row_unit, column_unit = _units(problem)
    rows, columns = round_up(rows, row_unit), round_up(columns, column_unit)
    return min(rows, problem.extents[0]), depth, min(columns, problem.extents[2])


@lru_cache(maxsize=64)
def _even_sides(extent: int, unit: int, lanes: int) -> tuple[int, ...]:
    """Sides that cut `extent` into near-equal parts, about seven to a doubling at first and then two."""
    counts = {*range(1, 9), 10, 12, 15, lanes, 2 * lanes, 3 * lanes, 4 * lanes}
    counts |= {base << shift for base in (16, 20) for shift in range(extent.bit_length())}
    sides = set()
    for count in counts:
        side = ceil_div(extent, count)
        if side >= min(extent, _LEAST_SIDE):
            granule = unit if unit > 1 else _TENSOR_CORE_SIDE if side > 4 * _TENSOR_CORE_SIDE else _LEAST_SIDE
            sides.add(min(extent, round_up(side, granule)))
    return tuple(sorted(sides, reverse=True))


def tile_sides(problem: Problem, machine: Machine) -> list[tuple[int, int]]:
    if problem.forced_tile:
        return [_forced_tile(problem)[::2]]
    rows, _, columns = problem.extents
    row_unit, column_unit = _units(problem)
    lanes = len(machine.lanes)
    heights, widths = _even_sides(rows, row_unit, lanes), _even_sides(columns, column_unit, lanes)
    lane = max(machine.lanes, key=lambda lane: lane.memory)
    room = min(lane.memory, machine.host_memory // lanes) if lane.on_host else lane.memory
    largest = min(room // problem.kernel.accumulator_bytes, ceil_div(rows * columns, lanes) * 2)
    # Far smaller tiles help only where host memory, not the device's, is scarce.
    least = min(largest, machine.host_memory // (8 * lanes), 400_000_000) // 256

    def is_sensible(height: int, width: int) -> bool:
        if problem.triangle:
            return height == width
        # A long thin tile makes sense only as a strip across an operand that stays.
        return max(height / width, width / height) <= 4 or height * lanes >= rows or width * lanes >= columns

    return [
        (height, width)
        for height, width in product(heights, widths)
        if (least <= height * width <= largest or (height, width) == (rows, columns))
        and is_sensible(height, width)
    ]


def _chunks(problem: Problem, machine: Machine, rows: int, columns: int) -> tuple[tuple[int, int], int]:
    """The result's chunks, and the height of the strips in which a tile leaves its device."""
    target = min(_CHUNK_BYTES, max(1, machine.host_memory // (12 * len(machine.lanes))))
    if not problem.selection.is_dense:
        per_row = columns * problem.kernel.accumulator_bytes + 8 * problem.selection.selected_bytes(
            1, columns
        )
        return problem.output.chunks or (rows, columns), max(1, min(rows, target // per_row))
    if chunks := problem.output.chunks:
        return chunks, min(rows, alignment(problem, chunks)[0])
    entries = max(1, target // problem.output.item_bytes)
    is_whole = rows == problem.extents[0]
    if problem.triangle:
        side = _even_part(rows, math.isqrt(entries), is_whole)
        return (side, side), side
    height = _even_part(rows, max(1, entries // columns), is_whole)
    return (height, columns), height


@lru_cache(maxsize=4096)
def _even_part(side: int, wanted: int, is_whole: bool) -> int:
    """A length near `wanted` that divides `side`; or nearly so, if no other tile lies beyond it."""
    if is_whole or wanted >= side:
        return ceil_div(side, max(1, round(side / wanted)))
    small = [divisor for divisor in range(1, math.isqrt(side) + 1) if side % divisor == 0]
    divisors = [*small, *(side // divisor for divisor in small)]
    return min(divisors, key=lambda divisor: abs(math.log(divisor / wanted)))


def _spans(problem: Problem, machine: Machine, rows: int, columns: int) -> set[int]:
    """All of k; and, where C is small, ranges of it that occupy every lane and bound a kill's cost."""
    total_rows, depth, total_columns = problem.extents
    lanes = len(machine.lanes)
    tiles = ceil_div(total_rows, rows) * ceil_div(total_columns, columns)
    sums = total_rows * total_columns * problem.kernel.accumulator_bytes * (ceil_div(lanes, tiles) + 2)
    if not problem.selection.is_dense or tiles > lanes or sums > machine.host_memory * 0.6:
        return {depth}
    seconds = problem.kernel.step_seconds(rows, depth, columns, machine.lanes[0])
    seconds = max(seconds, (rows + columns) * depth * problem.a.item_bytes * lanes / machine.disk_rate)
    least = math.ceil(2 * seconds / LONGEST_TILE_SECONDS)
    per_tile = ceil_div(lanes, tiles)
    counts = {1, least, per_tile * ceil_div(least, per_tile)}
    if lanes > 1:
        counts |= {per_tile * waves for waves in (1, 3, 10)}
    return {ceil_div(depth, count) for count in counts if count == 1 or depth // count >= _LEAST_SIDE}


def residents(problem: Problem, machine: Machine, down: int, across: int) -> list[Side]:
    if problem.kernel.stages_in_pairs or problem.triangle or any(lane.on_host for lane in machine.lanes):
        return []
    lanes = len(machine.lanes)
    sides: list[Side] = []
    if across > 1 and (lanes % down == 0 or down % lanes == 0):
        sides.append("a")
    if down > 1 and (lanes % across == 0 or (across % lanes == 0 and not problem.selection.merges_rows)):
        sides.append("b")
    return sides


@lru_cache(maxsize=4096)
def patches(lanes: int, down: int, across: int, resident: Side | None) -> set[tuple[int, int]]:
    if resident == "a":
        return {(min(lanes, down), min(across, ceil_div(lanes, down)))}
    if resident == "b":
        return {(min(down, ceil_div(lanes, across)), min(lanes, across))}
    heights = {height for height in range(1, lanes + 1) if lanes % height == 0} | {math.isqrt(lanes)}
    widths = {min(across, ceil_div(lanes, min(height, down))) for height in heights}
    return {(min(down, ceil_div(lanes, width)), width) for width in widths}


def _with_depths(
    problem: Problem, machine: Machine, lane: Processor, shape: LaneShape
) -> Iterator[LaneShape]:
    """`shape` with the deepest useful panels that fit; and, if those crowd the cache, with thinner ones."""
    lanes, host = len(machine.lanes), usable(machine.host_memory)
    line_bytes = shape.rows * problem.a.item_bytes + shape.columns * problem.b.item_bytes
    tried = 0
    for depth in _depths(problem, lane, shape):
        shape = shape._replace(depth=depth)
        memory = lane_memory(problem, shape, lane)
        step_bytes = lanes * memory.host_bytes + depth * line_bytes * math.isqrt(lanes)
        if memory.device_bytes <= usable(lane.memory) and step_bytes <= host:
            yield shape
            tried += 1
            if tried == 3 or 4 * depth * line_bytes * lanes <= host - step_bytes:
                return


def _depths(problem: Problem, lane: Processor, shape: LaneShape) -> list[int]:
    """From the deepest useful panels down, by halves."""
    span = shape.depth
    if problem.forced_tile:
        return [min(span, problem.forced_tile[1])]
    deepest = min(span, _useful_depth(problem, lane, shape))
    least = min(span, max(_LEAST_SIDE, min(shape.rows, shape.columns, 2048) // 16))
    halves = (deepest >> shift for shift in range((deepest // least).bit_length()))
    depths = {span if half == span else min(span, _following_chunks(problem, half)) for half in halves}
    return sorted(depths, reverse=True)


def _useful_depth(problem: Problem, lane: Processor, shape: LaneShape) -> int:
    kernel = problem.kernel
    streamed = shape.rows * (shape.resident != "a") + shape.columns * (shape.resident != "b")
    step_bytes = _HOST_STEP_BYTES if lane.on_host else _CARD_STEP_BYTES
    depth = max(kernel.preferred_depth, step_bytes // (streamed * kernel.panel_bytes))
    depth = min(1 << depth.bit_length() - 1, 1 << 16)
    products = 7**kernel.strassen_levels
    while depth > 256 and (
        kernel.step_seconds(shape.rows, min(depth, shape.depth), shape.columns, lane)
        > products * _LONGEST_PRODUCT_SECONDS
    ):
        depth //= 2
    return depth


def _following_chunks(problem: Problem, depth: int) -> int:
    """A depth near `depth` whose multiples fall on the edges of the inputs' chunks."""
    chunk = max(operand.stored(*operand.storage.chunk)[1] for operand in (problem.a, problem.b))
    if chunk <= 2 * depth:
        return chunk * max(1, depth // chunk)
    part = _even_part(chunk, depth, is_whole=False)
    return part if depth // 2 < part < 2 * depth else depth
