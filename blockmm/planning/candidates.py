"""List the tilings that are worth timing for a tile of given sides.

A *tile* is a rectangle of C = A B that one *lane*, a pipeline on one device, sums in *steps* along the inner
dimension k. Each step multiplies two *panels*: the tile's rows of A and columns of B over that part of k. The
sums leave in *strips* of rows, which an *epilogue* turns into the *form* of result that was asked for. A form
`is_selective` if it keeps few entries, and `needs_vectors` if its epilogue reads panels that span all of k.

What is left to choose is how k is divided among tiles and into steps, whether an operand is *stationary*
(stays on the devices from tile to tile), whether a second accumulator hides each tile's download, and whether
the tile is *fused*: multiplied in one step, a strip at a time, just before that strip's epilogue.
"""

import math
from collections.abc import Iterator
from itertools import product

from blockmm.planning.cost import streaming_seconds
from blockmm.planning.estimate import MAX_TILE_SECONDS
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import MIN_SIDE, lane_memory, usable
from blockmm.planning.problem import MAX_STEP_DEPTH, Problem
from blockmm.planning.schedules import LaneShape, Tiling
from blockmm.planning.strips import chunks_and_strip_rows, even_strip_rows
from blockmm.planning.tile_sides import TENSOR_CORE_SIDE, forced_tile
from blockmm.util.geometry import Side, ceil_div, nearest_divisor, round_up

_MAX_PRODUCT_SECONDS = 1.0  # A product cannot be interrupted, and a run must be able to stop promptly.
# A kernel's step may be several products. A CPU can stop between them; a GPU finishes all that is queued.
_MAX_PRODUCTS_PER_STEP_ON_CPU = 24
_MAX_PRODUCTS_PER_STEP_ON_GPU = 3
_MAX_MAPPED_STEP_DEPTH = 1 << 19  # where one step over whole rows saves copying them
_MAX_STEP_DEPTHS_TO_TRY = 3
_MAX_HOST_SHARE_FOR_SUMS = 0.6  # where k is split


def tilings(problem: Problem, machine: Machine, tile_rows: int, tile_columns: int) -> Iterator[Tiling]:
    """Yield the tilings with these sides whose buffers fit the lane that has the most memory."""
    rows, depth, columns = problem.extents
    fused = _fused_tiling(problem, machine, tile_rows, tile_columns) if problem.may_be_fused else None
    if fused:
        yield fused
        # Holding a whole tile of sums pays only where it lets the panels be much thinner than all of k.
        # `preferred_depth` is the thinnest step that runs at the kernel's full rate.
        if depth <= 2 * problem.kernel.traits.preferred_depth:
            return
    sums_bytes = tile_rows * tile_columns * problem.accumulator_bytes
    if problem.form.needs_vectors or sums_bytes > machine.roomiest.memory:
        return

    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    chunks, strip_rows = chunks_and_strip_rows(problem, machine, tile_rows, tile_columns)
    for tile_depth in _tile_depths(problem, machine, tile_rows, tile_columns):
        # A second accumulator and a stationary operand help only a lane that has a next tile. A *wave* is
        # one tile for each lane.
        has_several_waves = down * across * ceil_div(depth, tile_depth) > len(machine.lanes)
        accumulator_counts = (1, 2) if has_several_waves else (1,)
        stationary_choices: list[Side | None] = [None]
        if has_several_waves and tile_depth == depth:
            stationary_choices += stationary_sides(problem, machine, down, across)
        for accumulators, stationary in product(accumulator_counts, stationary_choices):
            one_step = LaneShape(tile_rows, tile_depth, tile_columns, strip_rows, accumulators, stationary)
            shapes = list(_with_steps_that_fit(problem, machine, one_step))
            if one_step not in shapes and _can_map_in_one_step(problem, machine, one_step):
                shapes.insert(0, one_step)
            for shape in shapes:
                yield Tiling(shape, chunks, min(depth, round_up(tile_depth, shape.depth)))


def smallest_tiling(problem: Problem, machine: Machine) -> Tiling:
    """Return the tiling that needs the least memory, whether it fits or not."""
    rows, depth, columns = problem.extents
    if problem.forced_tile:
        tile_rows, step_depth, tile_columns = forced_tile(problem)
    else:
        row_unit, column_unit = problem.tile_grid
        tile_rows = min(rows, round_up(MIN_SIDE, row_unit))
        tile_columns = min(columns, round_up(MIN_SIDE, column_unit))
        step_depth = min(depth, MIN_SIDE)
    is_fused = problem.form.needs_vectors
    if is_fused:
        step_depth = depth
    chunks, strip_rows = chunks_and_strip_rows(problem, machine, tile_rows, tile_columns)
    shape = LaneShape(tile_rows, step_depth, tile_columns, strip_rows, accumulators=1, is_fused=is_fused)
    return Tiling(shape, chunks, depth)


def stationary_sides(problem: Problem, machine: Machine, down: int, across: int) -> list[Side]:
    """Return the operands that could stay on the devices, when C is `down` by `across` tiles.

    Such an operand is cut into *parts*: A into one for each row of tiles, and B into one for each column. In
    a *sweep*, each lane holds one part while the other operand streams past.
    """
    # No panel can stay if it is prepared anew for each partner (`inspects_pairs`). A run that resumes from
    # partial sums must split k. In a triangle of C, the parts would have unequal amounts of work.
    if problem.kernel.traits.inspects_pairs or problem.has_saved_sums or problem.coverage.is_triangular:
        return []
    if any(lane.traits.shares_host_memory for lane in machine.lanes):
        return []  # Such a lane uploads nothing, so it has nothing to gain.
    # An operand must be needed by several tiles, and its parts must go to the lanes evenly: either each part
    # to several lanes, or one part to each lane in several sweeps.
    lanes = len(machine.lanes)
    sides: list[Side] = []
    if across > 1 and (lanes % down == 0 or down % lanes == 0):
        sides.append("a")
    # With B stationary, several sweeps would leave every row of C unfinished until the last of them.
    allows_sweeps = not problem.form.needs_whole_rows
    if down > 1 and (lanes % across == 0 or (allows_sweeps and across % lanes == 0)):
        sides.append("b")
    return sides


def _fused_tiling(problem: Problem, machine: Machine, rows: int, columns: int) -> Tiling | None:
    """Return the fused tiling with the tallest strips that fit beside its panels, if any do.

    Taller strips are quicker, but their sums need more memory, and each is one product that cannot be
    interrupted. The thinnest strips are accepted whenever they fit, however long they take.
    """
    depth, lane = problem.extents[1], machine.roomiest
    chunks, strip_rows = chunks_and_strip_rows(problem, machine, rows, columns, is_fused=True)
    # A GPU loads the next tile while it finishes this one. A synchronous lane, a CPU, does one at a time.
    tiles_in_flight = 1 if any(each.traits.is_synchronous for each in machine.lanes) else 2
    # The host's cache must hold at least one tile's two panels.
    cached_bytes = depth * (rows * problem.a.item_bytes + columns * problem.b.item_bytes)
    # Unless the form is selective, strips are the result's chunks, so their height is fixed. Otherwise they
    # may shrink to a heuristic floor, below which a smaller tile does better.
    min_strip_rows = strip_rows
    if problem.form.is_selective:
        min_strip_rows = max(MIN_SIDE, min(TENSOR_CORE_SIDE, rows // 8))

    while True:
        shape = LaneShape(rows, depth, columns, strip_rows, tiles_in_flight, is_fused=True)
        memory = lane_memory(problem, shape, lane)
        host_bytes = len(machine.lanes) * memory.host_bytes + cached_bytes
        fits = memory.device_bytes <= usable(lane.memory) and host_bytes <= usable(machine.host_memory)
        if strip_rows <= min_strip_rows:
            return Tiling(shape, chunks, depth) if fits else None
        if fits and problem.kernel.step_seconds(strip_rows, depth, columns, lane) <= _MAX_PRODUCT_SECONDS:
            return Tiling(shape, chunks, depth)
        # Try strips that are thinner by about an eighth, and by at least one row.
        strip_rows = even_strip_rows(rows, strip_rows - 1 - strip_rows // 8)


def _tile_depths(problem: Problem, machine: Machine, rows: int, columns: int) -> set[int]:
    """Return the lengths of k that one tile might sum.

    All of k is always one. If C has too few tiles, splitting k gives every lane work, and bounds the work
    that a killed run loses.
    """
    all_rows, depth, all_columns = problem.extents
    lanes = len(machine.lanes)
    tiles = ceil_div(all_rows, rows) * ceil_div(all_columns, columns)
    # With so many ranges of k, every lane has a tile.
    splits_per_wave = ceil_div(lanes, tiles)
    # The host holds a copy of C for each range in flight, for one that waits, and for the sum so far.
    sums_bytes = problem.sums_bytes * (splits_per_wave + 2)
    if tiles > lanes or sums_bytes > machine.host_memory * _MAX_HOST_SHARE_FOR_SUMS:
        return {depth}

    # An unsplit tile lasts as long as its product, or as its reading while all the lanes share the disk.
    reading = streaming_seconds(problem.a, rows * depth * problem.a.item_bytes, machine)
    reading += streaming_seconds(problem.b, columns * depth * problem.b.item_bytes, machine)
    tile_seconds = max(problem.kernel.step_seconds(rows, depth, columns, machine.fastest), reading * lanes)
    # Aim at half of the longest time that a tile should take, as a margin for this rough estimate.
    min_splits = math.ceil(2 * tile_seconds / MAX_TILE_SECONDS)

    counts = {1, min_splits, round_up(min_splits, splits_per_wave)}
    if lanes > 1:
        # More waves let the other lanes make up for a slow one.
        counts |= {splits_per_wave * waves for waves in (1, 3, 10)}
    return {ceil_div(depth, count) for count in counts if count == 1 or depth // count >= MIN_SIDE}


def _with_steps_that_fit(problem: Problem, machine: Machine, one_step: LaneShape) -> Iterator[LaneShape]:
    """Yield copies of `one_step` that differ in the depth of a step and fit the memory, the deepest first.

    `one_step` has the tile's whole range of k as its depth. Deep steps multiply best, but their panels take
    host memory from reading ahead. So thinner ones follow, until one leaves plenty or a few have been tried.
    """
    lane, lanes = machine.roomiest, len(machine.lanes)
    host_bytes = usable(machine.host_memory)
    bytes_per_depth = one_step.rows * problem.a.item_bytes + one_step.columns * problem.b.item_bytes
    found = 0
    for depth in _step_depths(problem, lane, one_step):
        shape = one_step._replace(depth=depth)
        memory = lane_memory(problem, shape, lane)
        panel_bytes = depth * bytes_per_depth
        # The host's cache holds at least one step's panels for the tiles that all lanes work on together.
        # Those share the most if they form a square, which needs √lanes panels of each operand.
        spare_bytes = host_bytes - lanes * memory.host_bytes - panel_bytes * math.isqrt(lanes)
        if spare_bytes < 0 or memory.device_bytes > usable(lane.memory):
            continue
        yield shape
        found += 1
        # As a rule of thumb, room for four more steps of every lane is plenty.
        can_read_far_ahead = spare_bytes >= 4 * lanes * panel_bytes
        if can_read_far_ahead or found == _MAX_STEP_DEPTHS_TO_TRY:
            return


def _can_map_in_one_step(problem: Problem, machine: Machine, shape: LaneShape) -> bool:
    """Return whether a step over all of k is possible, and would map an operand instead of reading it.

    Such a step is worth trying even if it is deeper than the product needs, or leaves no room to cache that
    operand, since mapped rows are neither copied nor cached.
    """
    if problem.forced_tile or shape.depth > _MAX_MAPPED_STEP_DEPTH:
        return False
    operands = problem.a, problem.b
    if not any(operand.rows_follow_depth and operand.window_bytes(1, shape.depth) for operand in operands):
        return False
    lane = machine.roomiest
    if problem.kernel.step_seconds(shape.rows, shape.depth, shape.columns, lane) > _MAX_PRODUCT_SECONDS:
        return False
    memory = lane_memory(problem, shape, lane)
    fits_host = len(machine.lanes) * memory.host_bytes <= usable(machine.host_memory)
    return fits_host and memory.device_bytes <= usable(lane.memory)


def _step_depths(problem: Problem, lane: Processor, one_step: LaneShape) -> list[int]:
    """Return the depths of step to try, from the deepest useful one down by halves."""
    tile_depth = one_step.depth
    if problem.forced_tile:
        return [min(tile_depth, problem.forced_tile[1])]
    # Every step reads and writes all of the tile's sums, so a thin one spends its time on that. The
    # heuristic floor is a sixteenth of the tile's shorter side, but no more than 2048 / 16 = 128.
    min_depth = min(tile_depth, max(MIN_SIDE, min(one_step.rows, one_step.columns, 2048) // 16))
    depths = set()
    depth = min(tile_depth, _max_useful_depth(problem, lane, one_step))
    while depth >= min_depth:
        depths.add(depth if depth == tile_depth else min(tile_depth, _aligned_with_chunks(problem, depth)))
        depth //= 2
    return sorted(depths, reverse=True)


def _max_useful_depth(problem: Problem, lane: Processor, one_step: LaneShape) -> int:
    """Return the power of two beyond which a deeper step gains no speed, or would take too long to stop."""
    kernel, traits = problem.kernel, lane.traits
    streamed_bytes_per_depth = 0
    if one_step.stationary != "a":
        streamed_bytes_per_depth += one_step.rows * problem.a.panel_bytes
    if one_step.stationary != "b":
        streamed_bytes_per_depth += one_step.columns * problem.b.panel_bytes
    # A step should let the kernel reach its full rate, and load enough bytes to outweigh its overhead.
    wanted = max(kernel.traits.preferred_depth, traits.step_bytes // streamed_bytes_per_depth)
    depth = min(1 << (wanted.bit_length() - 1), MAX_STEP_DEPTH)

    max_products = _MAX_PRODUCTS_PER_STEP_ON_CPU if traits.is_synchronous else _MAX_PRODUCTS_PER_STEP_ON_GPU
    max_seconds = min(kernel.traits.products_per_step, max_products) * _MAX_PRODUCT_SECONDS
    # Halve a step that takes too long, but not below a heuristic floor.
    while depth > 256:
        if (
            kernel.step_seconds(one_step.rows, min(depth, one_step.depth), one_step.columns, lane)
            <= max_seconds
        ):
            break
        depth //= 2
    return depth


def _aligned_with_chunks(problem: Problem, depth: int) -> int:
    """Return a multiple or divisor of the depth of the operands' chunks that is within twofold of `depth`.

    Steps then share their edges with the chunks. If there is no such number, return `depth` itself.
    """
    chunk_depth = max(operand.stored(*operand.layout.chunk)[1] for operand in (problem.a, problem.b))
    if chunk_depth <= 2 * depth:
        return chunk_depth * max(1, depth // chunk_depth)
    divisor = nearest_divisor(chunk_depth, depth)
    return divisor if depth // 2 < divisor < 2 * depth else depth
