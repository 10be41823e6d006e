"""Choose the blocks in which A and B are read for a schedule, and how long each stays in the host cache.

A *lane*, a pipeline on one device, computes *tiles* of C = A B in *steps* along k. A *line* is a row of A or
a column of B, and a *block* is some lines over a part of k. A *patch* is a group of tiles that are computed
together. In a *sweep* of patches, the *outer* operand's lines stay the same while all of the *inner* one's go
by. An operand's `Axis` counts its lines in all (`extent`), in a tile and in a patch. A *pass* reads them all
once. A step of a patch needs `per_step` blocks side by side, and a tile's range of k is `per_tile` deep.

A block stays for one *scope*: a patch, a sweep, or the whole run. It is read once in each scope that needs
it. The cache keeps to that rule, so the bytes read are an exact formula.

Spare memory goes first to keeping the outer operand's blocks for a sweep, then to keeping the inner operand
for the whole run, or as much of it as fits, and last to reading ahead.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from blockmm.planning.blocks import BlockShape, Depths, block_shapes
from blockmm.planning.cost import best_rate
from blockmm.planning.machine import Machine
from blockmm.planning.schedules import Axis, Schedule
from blockmm.util.geometry import SIDES, Side, ceil_div

_READ_AHEAD_BYTES = 128_000_000  # for each lane, which is enough to ride out a disk's pauses


class OperandReading(NamedTuple):
    """How one operand is read and cached."""

    shape: BlockShape
    kept_from: int  # The blocks from this line on stay for the whole run: all if 0, none if it is the extent.
    lasts_a_sweep: bool  # whether the other blocks stay for a sweep, or else for a patch
    open_scopes: int  # how many such sweeps or patches are in progress at once
    buffers_per_scope: int  # the number of buffers with which one scope can always go on
    buffers: int  # the size of the pool for all the blocks that do not stay for the whole run


class Reading(NamedTuple):
    """How both operands are read and cached, and what that costs."""

    blocks: dict[Side, OperandReading]
    is_shared: bool  # whether A and B, being one matrix, use each other's blocks
    lines_read: dict[Side, int]  # counting each line as often as it is read
    cache_bytes: int
    bytes_read: int
    seconds: float


def readings(schedule: Schedule, machine: Machine, free_bytes: int, max_seconds: float) -> Iterator[Reading]:
    """Yield the ways to read for a schedule whose cache fits `free_bytes`.

    Those that would certainly take `max_seconds` or more may be left out.
    """
    outer_axis = schedule.axes[schedule.outer]
    # `lines_needed(side, n)` counts the first n lines, each once for every patch that needs it.
    is_outer_needed_again = schedule.lines_needed(schedule.outer, 1) > 1
    passes_if_read_per_patch = schedule.lines_needed(schedule.outer, outer_axis.extent) / outer_axis.extent
    min_inner_passes = _min_inner_passes(schedule, free_bytes)

    for outer, inner in _pairs_of_shapes(schedule, machine, free_bytes):
        seconds_for_outer = max_seconds - inner.pass_seconds * min_inner_passes
        if outer.pass_seconds >= seconds_for_outer:
            continue
        # Try keeping the outer blocks for a sweep, and then for only a patch, which leaves the inner more.
        if is_outer_needed_again:
            per_sweep = _reading(schedule, machine, free_bytes, outer, inner, outer_lasts_a_sweep=True)
            if per_sweep:
                yield per_sweep
                if per_sweep.cache_bytes <= free_bytes / 2:
                    continue  # With so much memory to spare, reading the outer blocks again gains nothing.
        # Shared blocks, and those wider than a patch, may still stay for the whole run and be read once.
        may_be_kept = schedule.problem.same_source or outer.lines > outer_axis.patch
        min_outer_passes = 1 if may_be_kept else passes_if_read_per_patch
        if outer.pass_seconds * min_outer_passes < seconds_for_outer:
            per_patch = _reading(schedule, machine, free_bytes, outer, inner, outer_lasts_a_sweep=False)
            if per_patch:
                yield per_patch


def is_read_between_steps(schedule: Schedule, machine: Machine, side: Side) -> bool:
    """Return whether an operand is copied from the page cache only while the product stands still.

    On a single CPU lane, a copy beside the product would hold up one of its threads, and so all of them.
    """
    is_one_cpu_lane = len(machine.lanes) == 1 and machine.is_synchronous
    return is_one_cpu_lane and schedule.problem.operand(side).access.is_cached


def _pairs_of_shapes(
    schedule: Schedule, machine: Machine, free_bytes: int
) -> list[tuple[BlockShape, BlockShape]]:
    """Return the shapes of block to try, for the outer operand and for the inner one."""
    problem, axes = schedule.problem, schedule.axes
    depths = Depths(schedule.tiling.shape.depth, schedule.tiling.tile_depth, problem.extents[1])

    def shapes_that_fit(side: Side) -> list[BlockShape]:
        operand = problem.operand(side)
        shapes = block_shapes(operand, axes[side], depths, best_rate(operand, machine))
        return [shape for shape in shapes if shape.nbytes <= free_bytes]

    outer_shapes = shapes_that_fit(schedule.outer)
    inner_shapes = shapes_that_fit(schedule.inner)
    pairs = list(product(outer_shapes, inner_shapes))
    if problem.same_source and axes["a"] != axes["b"]:
        # One matrix that is tiled differently as A and as B can share only blocks with all of its lines.
        is_mapped = any(shape.is_mapped for shape in (*outer_shapes, *inner_shapes))
        if not is_mapped:
            extent = axes["a"].extent
            whole = block_shapes(
                problem.a, Axis(extent, extent, extent), depths, best_rate(problem.a, machine)
            )
            pairs += [(shape, shape) for shape in whole if not shape.is_mapped]
    return pairs


def _min_inner_passes(schedule: Schedule, free_bytes: int) -> float:
    """Return how many times the inner operand must be read, even if it has the whole cache to itself."""
    problem, side = schedule.problem, schedule.inner
    if problem.same_source:
        return 0  # The outer operand's blocks may serve for it.
    extent = schedule.axes[side].extent
    line_bytes = max(1, problem.extents[1] * problem.operand(side).item_bytes)
    kept_lines = min(extent, free_bytes // line_bytes)
    return (kept_lines + schedule.lines_needed(side, extent - kept_lines)) / extent


def _reading(
    schedule: Schedule,
    machine: Machine,
    free_bytes: int,
    outer: BlockShape,
    inner: BlockShape,
    outer_lasts_a_sweep: bool,
) -> Reading | None:
    """Return the reading with these blocks that keeps the most, or None if none fits `free_bytes`."""
    problem, axes = schedule.problem, schedule.axes
    are_alike = (outer.lines, outer.depth) == (inner.lines, inner.depth)
    is_shared = problem.same_source and are_alike and not outer.is_mapped and not inner.is_mapped

    blocks = _keep_what_fits(schedule, free_bytes, outer, inner, outer_lasts_a_sweep, is_shared)
    cache_bytes = _min_cache_bytes(schedule, blocks, is_shared)
    if cache_bytes > free_bytes:
        return None
    cache_bytes += _add_read_ahead(blocks, schedule, machine, free_bytes - cache_bytes)

    lines_read = {side: _lines_read(schedule, side, of_side) for side, of_side in blocks.items()}
    if is_shared:
        # The inner operand finds each line once among the outer one's: on the diagonal, or where it is kept.
        lines_read[schedule.inner] -= axes[schedule.inner].extent
    bytes_read = 0
    seconds = 0.0
    for side in SIDES:
        bytes_read += lines_read[side] * len(problem.region.depth) * problem.operand(side).item_bytes
        seconds += lines_read[side] / axes[side].extent * blocks[side].shape.pass_seconds
    return Reading(blocks, is_shared, lines_read, cache_bytes, bytes_read, seconds)


def _keep_what_fits(
    schedule: Schedule,
    free_bytes: int,
    outer: BlockShape,
    inner: BlockShape,
    outer_lasts_a_sweep: bool,
    is_shared: bool,
) -> dict[Side, OperandReading]:
    """Decide which blocks stay for the whole run. Every sweep needs the inner operand, so it comes first."""
    outer_axis, inner_axis = schedule.axes[schedule.outer], schedule.axes[schedule.inner]
    # Unless the two share blocks, the outer operand is kept whole if it must be, and otherwise not at all.
    outer_line_if_apart = 0 if _must_be_kept(outer, outer_axis) else outer_axis.extent

    def keeping_inner_from(line: int) -> dict[Side, OperandReading]:
        """Keep the inner operand's lines from `line` on. Shared blocks keep the outer one's with them."""
        outer_line = line if is_shared else outer_line_if_apart
        return {
            schedule.outer: _with_fewest_buffers(schedule, outer, outer_line, outer_lasts_a_sweep),
            schedule.inner: _with_fewest_buffers(schedule, inner, line, lasts_a_sweep=False),
        }

    # Blocks that are shared between different tilings have all of the lines, so they too must be kept.
    if _must_be_kept(inner, inner_axis) or (is_shared and outer_axis != inner_axis):
        return keeping_inner_from(0)
    if schedule.sweeps == 1:
        return keeping_inner_from(inner_axis.extent)  # No later sweep would use what was kept.
    keeping_all = keeping_inner_from(0)
    if _min_cache_bytes(schedule, keeping_all, is_shared) <= free_bytes:
        return keeping_all

    # Keep the lines of as many of the last patches as leave room to read one step ahead.
    keeping_none = keeping_inner_from(inner_axis.extent)
    step_bytes = outer.per_step * outer.nbytes + inner.per_step * inner.nbytes
    spare_bytes = free_bytes - _min_cache_bytes(schedule, keeping_none, is_shared) - step_bytes
    patch_bytes = inner.per_step * inner.per_tile * inner.nbytes
    kept_patches = min(inner_axis.patches - 1, spare_bytes // patch_bytes)
    if kept_patches <= 0:
        return keeping_none
    return keeping_inner_from((inner_axis.patches - kept_patches) * inner_axis.patch)


def _must_be_kept(shape: BlockShape, axis: Axis) -> bool:
    """Return whether blocks have no shorter scope: they are zero-copy views, or reach beyond one patch."""
    return not shape.nbytes or shape.lines > axis.patch


def _with_fewest_buffers(
    schedule: Schedule, shape: BlockShape, kept_from: int, lasts_a_sweep: bool
) -> OperandReading:
    """Size an operand's pool of buffers so that every lane can work, but nothing can be read ahead."""
    all_scopes = schedule.sweeps if lasts_a_sweep else schedule.patch_count
    # A scope has tile_count / all_scopes tiles on average, so it takes this many to give every lane one.
    open_scopes = min(all_scopes, ceil_div(schedule.lanes * all_scopes, schedule.tile_count))
    # A patch holds the blocks of one step at a time. A sweep holds all of k, for its later patches.
    per_scope = shape.per_step * (shape.per_tile if lasts_a_sweep else 1)
    buffers = per_scope * open_scopes if kept_from else 0  # If every block is kept, no pool is needed.
    return OperandReading(shape, kept_from, lasts_a_sweep, open_scopes, per_scope, buffers)


def _block_count(schedule: Schedule, shape: BlockShape, lines: int) -> int:
    """Count the blocks that hold so many lines, over all of k."""
    return ceil_div(lines, shape.lines) * shape.per_tile * schedule.splits


def _min_cache_bytes(schedule: Schedule, blocks: dict[Side, OperandReading], is_shared: bool) -> int:
    """Return the size of the blocks that stay for the whole run, and of both pools."""
    kept_bytes = []
    pool_bytes = 0
    for side, of_side in blocks.items():
        kept_lines = schedule.axes[side].extent - of_side.kept_from
        kept_bytes.append(_block_count(schedule, of_side.shape, kept_lines) * of_side.shape.nbytes)
        pool_bytes += of_side.buffers * of_side.shape.nbytes
    # Kept blocks that serve both operands are held only once.
    return pool_bytes + (max(kept_bytes) if is_shared else sum(kept_bytes))


def _lines_read(schedule: Schedule, side: Side, blocks: OperandReading) -> int:
    """Count an operand's lines, each as often as it is read."""
    if blocks.shape.is_mapped:
        return schedule.lines_uploaded(side)  # Every tile maps its own.
    extent = schedule.axes[side].extent
    if blocks.lasts_a_sweep:
        return extent
    # The lines before `kept_from` are read for every patch that needs them, and the rest once.
    return schedule.lines_needed(side, blocks.kept_from) + extent - blocks.kept_from


def _add_read_ahead(
    blocks: dict[Side, OperandReading], schedule: Schedule, machine: Machine, spare_bytes: int
) -> int:
    """Enlarge the pools in `blocks` with buffers for reading ahead, and return the bytes that these take."""
    pooled = {
        side: of_side
        for side, of_side in blocks.items()
        if of_side.buffers and not is_read_between_steps(schedule, machine, side)
    }
    if not pooled:
        return 0

    # The disk goes on while GPUs start. It reads the first patch then, so that sets each operand's share.
    problem = schedule.problem
    rate = min(best_rate(problem.a, machine), best_rate(problem.b, machine))
    ahead_bytes = sum(_READ_AHEAD_BYTES + int(lane.startup_seconds * rate) for lane in machine.lanes)
    patch_bytes = {
        side: each.shape.per_step * each.shape.per_tile * each.shape.nbytes for side, each in pooled.items()
    }

    # Each operand asks for one step, then for a step of every open scope, and then for its share of the rest.
    requests, max_buffers = {}, {}
    for side, of_side in pooled.items():
        shape = of_side.shape
        share_bytes = ahead_bytes * patch_bytes[side] // sum(patch_bytes.values())
        requests[side] = shape.per_step, shape.per_step * of_side.open_scopes, share_bytes // shape.nbytes
        # There is no use for more buffers than all the blocks that are not kept, and one step's beside them.
        max_buffers[side] = _block_count(schedule, shape, of_side.kept_from) + shape.per_step

    # The requests are granted in rounds, so that neither operand goes short.
    buffers = {side: of_side.buffers for side, of_side in pooled.items()}
    given_bytes = 0
    for turn in range(3):
        for side, of_side in pooled.items():
            affordable = (spare_bytes - given_bytes) // of_side.shape.nbytes
            granted = max(0, min(requests[side][turn], affordable, max_buffers[side] - buffers[side]))
            buffers[side] += granted
            given_bytes += granted * of_side.shape.nbytes
    for side, of_side in pooled.items():
        blocks[side] = of_side._replace(buffers=buffers[side])
    return given_bytes
