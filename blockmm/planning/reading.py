"""Choose the blocks in which A and B are read, and how long each stays in the host cache.

A block is read once for each *scope* in which it is needed: a patch, a sweep, or the whole run. The cache
keeps to that, so what is read is an exact formula.
"""

import bisect
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from blockmm.planning.machine import Machine
from blockmm.planning.memory import usable
from blockmm.planning.problem import Operand, Problem
from blockmm.planning.schedules import Axis, Schedule
from blockmm.util.geometry import SIDES, Side, ceil_div, round_up

# Cold reads from an NVMe disk by eight threads: bytes in a run, and bytes a second.
_RUN_LENGTHS = (4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20)
_RUN_RATES = (0.4e9, 0.9e9, 1.1e9, 2.7e9, 3.5e9)
_SECONDS_PER_CHUNK = 2e-4  # to find, open and decode one, whatever its size
_BLOCK_OVERHEAD_BYTES = 30_000  # handing a block over takes as long as reading this much
_RUN_OVERHEAD_BYTES = 256  # and starting a row of a copy in memory, as long as copying this much
_CALL_OVERHEAD_BYTES = 60_000  # and asking the page cache for a run
_READ_AHEAD_BYTES = 128_000_000  # for each lane; rides out a disk's hiccups
_LEAST_GAIN = 0.003  # of reading time, for which larger blocks are worth trying


class Cut(NamedTuple):
    """One way to cut an operand into blocks."""

    lines: int
    depth: int
    nbytes: int  # in the cache; 0 if the operand is lent
    run_bytes: int
    pass_seconds: float  # to read the whole operand once
    across: int  # blocks that one step of a patch needs
    deep: int  # blocks along a tile's range of k
    is_mapped: bool = False  # whether each lane borrows its panels from the page cache


class Blocks(NamedTuple):
    """How one operand is read."""

    cut: Cut
    kept_from: int  # the blocks from this line on stay for the whole run
    lasts_a_sweep: bool  # or else the other blocks last a patch
    scopes: int  # in progress at once
    needed: int  # the buffers with which one of them can always go on
    buffers: int  # for all the blocks that do not stay


class Reading(NamedTuple):
    blocks: dict[Side, Blocks]
    is_shared: bool  # whether A and B, being one matrix, use each other's blocks
    lines_read: dict[Side, int]
    cache_bytes: int
    bytes_read: int
    seconds: float


def run_rate(run_bytes: int, disk_rate: float) -> float:
    """The rate of reads in runs of this length. A faster disk than the table's is taken to be several."""
    index = bisect.bisect(_RUN_LENGTHS, run_bytes)
    if index == 0:
        rate = _RUN_RATES[0] * run_bytes / _RUN_LENGTHS[0]
    elif index == len(_RUN_LENGTHS):
        rate = _RUN_RATES[-1]
    else:
        share = math.log(run_bytes / _RUN_LENGTHS[index - 1], _RUN_LENGTHS[index] / _RUN_LENGTHS[index - 1])
        rate = _RUN_RATES[index - 1] + share * (_RUN_RATES[index] - _RUN_RATES[index - 1])
    return min(disk_rate, rate * max(1, disk_rate / _RUN_RATES[-1]))


def best_rate(operand: Operand, machine: Machine) -> float:
    """At which an operand is read in long runs or whole chunks."""
    if operand.layout.medium == "memory" or operand.access.is_cached:
        return machine.copy_rate
    if operand.access.rate:
        return operand.access.rate
    if operand.layout.medium == "file":
        return machine.disk_rate
    chunk_bytes = math.prod(operand.layout.chunk) * operand.item_bytes
    return 1 / (
        1 / min(machine.disk_rate, machine.decode_rate * machine.cores) + _SECONDS_PER_CHUNK / chunk_bytes
    )


def _decoded_share(size: int, chunk: int, extent: int) -> float:
    """Entries decoded for each entry wanted, when a side is cut into `size` and stored in `chunk`."""
    cuts_within_chunks = (ceil_div(extent, size) - 1) * (1 - math.gcd(size, chunk) / chunk)
    return 1 + cuts_within_chunks * min(chunk, extent) / extent


@lru_cache(maxsize=2048)
def _cuts(operand: Operand, axis: Axis, depths: tuple[int, int, int], rate: float) -> list[Cut]:
    """By rising need for memory. `depths` are those of a step, a tile and the product."""
    step, tile_depth, whole_depth = depths
    whole_bytes = axis.extent * whole_depth * operand.item_bytes
    if (is_mapped := operand.window_bytes(axis.tile, step) > 0) or operand.layout.is_zero_copy:
        return [Cut(axis.extent, whole_depth, 0, whole_bytes, 0.0, 1, 1, is_mapped)]
    chunk_lines, chunk_depth = operand.stored(*operand.layout.chunk)
    wider_helps = not operand.rows_follow_depth or chunk_lines > 1
    deeper_helps = operand.rows_follow_depth or chunk_depth > 1
    rising = [step]
    while rising[-1] < tile_depth and len(rising) < (20 if deeper_helps else 2):
        rising.append(round_up(rising[-1] * (3 if deeper_helps else 16) // 2, step))
    even = {round_up(ceil_div(tile_depth, ceil_div(tile_depth, depth)), step) for depth in rising}
    aligned = {round_up(depth, math.lcm(step, chunk_depth)) for depth in even}

    cuts = []
    for lines, depth in product(
        {axis.tile, axis.patch, axis.extent} if wider_helps else [axis.tile],
        {min(depth, tile_depth) for depth in (*even, *aligned, tile_depth)},
    ):
        nbytes = lines * depth * operand.item_bytes
        rows, columns = operand.stored(lines, depth)
        run = operand.item_bytes * columns * (rows if columns >= operand.row_length else 1)
        if operand.layout.medium == "chunks":
            run = chunk_lines * chunk_depth * operand.item_bytes
            share = _decoded_share(lines, chunk_lines, axis.extent) * _decoded_share(
                depth, chunk_depth, whole_depth
            )
            seconds_per_byte = share / rate
        elif operand.access.is_cached:
            seconds_per_byte = (1 + _CALL_OVERHEAD_BYTES / run) / rate
        elif operand.layout.medium == "file":
            seconds_per_byte = 1 / run_rate(run, rate)
        else:
            seconds_per_byte = (1 + _RUN_OVERHEAD_BYTES / run) / rate
        seconds = whole_bytes * seconds_per_byte * (1 + _BLOCK_OVERHEAD_BYTES / nbytes)
        cuts.append(
            Cut(lines, depth, nbytes, run, seconds, ceil_div(axis.patch, lines), ceil_div(tile_depth, depth))
        )

    worthwhile: list[Cut] = []
    for cut in sorted(cuts, key=lambda cut: (cut.across * cut.nbytes, cut.pass_seconds)):
        if all(cut.pass_seconds < (1 - _LEAST_GAIN) * smaller.pass_seconds for smaller in worthwhile):
            worthwhile.append(cut)
    return worthwhile


def readings(schedule: Schedule, machine: Machine, room: int, most_seconds: float) -> Iterator[Reading]:
    """The ways to read for a schedule that fit a cache of `room` bytes, and might be quick enough."""
    problem, tiling, outer, inner = schedule.problem, schedule.tiling, schedule.outer, schedule.inner
    depths = tiling.shape.depth, tiling.tile_depth, problem.extents[1]
    rates = {side: best_rate(problem.operand(side), machine) for side in SIDES}
    outer_cuts, inner_cuts = (
        [
            cut
            for cut in _cuts(problem.operand(side), schedule.axes[side], depths, rates[side])
            if cut.nbytes <= room
        ]
        for side in (outer, inner)
    )
    pairs = list(product(outer_cuts, inner_cuts))
    is_mapped = any(cut.is_mapped for cut in (*outer_cuts, *inner_cuts))
    if problem.same_source and schedule.axes[outer] != schedule.axes[inner] and not is_mapped:
        # Unlike tiles can share only blocks that reach across the whole matrix.
        extent = schedule.axes[outer].extent
        pairs += [
            (cut, cut)
            for cut in _cuts(problem.a, Axis(extent, extent, extent), depths, rates["a"])
            if not cut.is_mapped
        ]
    is_outer_reread = schedule.lines_needed(outer, 1) > 1
    outer_passes = schedule.lines_needed(outer, schedule.axes[outer].extent) / schedule.axes[outer].extent
    inner_passes = _least_inner_passes(schedule, room)
    for first, second in pairs:
        seconds_left = most_seconds - second.pass_seconds * inner_passes
        if first.pass_seconds < seconds_left:
            # Where the outer blocks can last a sweep and leave room to spare, nothing else is better.
            lasting = _reading(schedule, machine, room, first, second, True) if is_outer_reread else None
            if lasting:
                yield lasting
            may_stay = problem.same_source or first.lines > schedule.axes[outer].patch
            passes = 1 if may_stay else outer_passes
            if (
                (not lasting or lasting.cache_bytes > room / 2)
                and first.pass_seconds * passes < seconds_left
                and (passing := _reading(schedule, machine, room, first, second, False))
            ):
                yield passing


def _least_inner_passes(schedule: Schedule, room: int) -> float:
    """How many times the inner operand must be read, even if it had the whole cache."""
    problem, side = schedule.problem, schedule.inner
    if problem.same_source:
        return 0  # the outer operand's blocks may serve for it
    extent = schedule.axes[side].extent
    kept = min(extent, room // max(1, problem.extents[1] * problem.operand(side).item_bytes))
    return (kept + schedule.lines_needed(side, extent - kept)) / extent


def _reading(
    schedule: Schedule, machine: Machine, room: int, outer_cut: Cut, inner_cut: Cut, lasts_a_sweep: bool
) -> Reading | None:
    problem, axes, outer, inner = schedule.problem, schedule.axes, schedule.outer, schedule.inner
    is_shared = problem.same_source and outer_cut[:2] == inner_cut[:2]
    is_shared = is_shared and not outer_cut.is_mapped and not inner_cut.is_mapped

    def kept_bytes(side: Side, cut: Cut, start: int) -> int:
        return ceil_div(axes[side].extent - start, cut.lines) * cut.deep * schedule.splits * cut.nbytes

    def blocks_of(side: Side, cut: Cut, kept_from: int) -> Blocks:
        is_lasting = lasts_a_sweep and side == outer
        scopes = schedule.sweeps if is_lasting else schedule.patch_count
        at_once = min(scopes, ceil_div(schedule.lanes * scopes, schedule.tile_count))
        needed = cut.across * (cut.deep if is_lasting else 1)
        return Blocks(cut, kept_from, is_lasting, at_once, needed, needed * at_once if kept_from else 0)

    def least_bytes(blocks: dict[Side, Blocks]) -> int:
        kept = [kept_bytes(side, of.cut, of.kept_from) for side, of in blocks.items()]
        return (max(kept) if is_shared else sum(kept)) + sum(
            of.buffers * of.cut.nbytes for of in blocks.values()
        )

    def keeping(inner_from: int) -> dict[Side, Blocks]:
        # A block that is lent, or reaches beyond its patch, has to stay.
        outer_from = 0 if outer_cut.lines > axes[outer].patch or not outer_cut.nbytes else axes[outer].extent
        outer_from = inner_from if is_shared else outer_from
        return {
            outer: blocks_of(outer, outer_cut, outer_from),
            inner: blocks_of(inner, inner_cut, inner_from),
        }

    # Keep all of the inner operand if it is needed again and fits; or else as many of its last patches as
    # leave room to read a step ahead.
    axis = axes[inner]
    must_keep = inner_cut.lines > axis.patch or not inner_cut.nbytes or (is_shared and axes[outer] != axis)
    blocks = keeping(0)
    if not must_keep and (schedule.sweeps == 1 or least_bytes(blocks) > room):
        blocks = keeping(axis.extent)
        spare = room - least_bytes(blocks) - sum(of.cut.across * of.cut.nbytes for of in blocks.values())
        count = min(axis.patches - 1, spare // (inner_cut.across * inner_cut.deep * inner_cut.nbytes))
        if schedule.sweeps > 1 and count > 0:
            blocks = keeping((axis.patches - count) * axis.patch)
    if (nbytes := least_bytes(blocks)) > room:
        return None

    lines = {}
    for side, of in blocks.items():
        others = of.kept_from if of.lasts_a_sweep else schedule.lines_needed(side, of.kept_from)
        lines[side] = (
            schedule.lines_uploaded(side) if of.cut.is_mapped else others + axes[side].extent - of.kept_from
        )
    if is_shared:
        # Each line is the outer operand's own once: on the diagonal, or where it is kept.
        lines[inner] -= axis.extent
    nbytes += _add_read_ahead(blocks, schedule, machine, room - nbytes)
    return Reading(
        blocks,
        is_shared,
        lines,
        nbytes,
        sum(lines[side] * len(problem.region.depth) * problem.operand(side).item_bytes for side in SIDES),
        sum(lines[side] / axes[side].extent * blocks[side].cut.pass_seconds for side in SIDES),
    )


def is_read_between_steps(schedule: Schedule, machine: Machine, side: Side) -> bool:
    """A copy beside the product would hold up one of its threads, and so all of them."""
    is_one_cpu = len(machine.lanes) == 1 and machine.fastest.traits.is_synchronous
    return is_one_cpu and schedule.problem.operand(side).access.is_cached


def _add_read_ahead(blocks: dict[Side, Blocks], schedule: Schedule, machine: Machine, spare: int) -> int:
    """Give out spare buffers in rounds, so that neither operand goes short. Returns the bytes given."""
    # The disk goes on while cards start.
    rate = min(best_rate(schedule.problem.operand(side), machine) for side in SIDES)
    ahead = sum(_READ_AHEAD_BYTES + int(lane.startup_seconds * rate) for lane in machine.lanes)
    given = 0
    pooled = {
        side: of
        for side, of in blocks.items()
        if of.buffers and not is_read_between_steps(schedule, machine, side)
    }
    buffers = {side: of.buffers for side, of in pooled.items()}
    # The first patch is what is read meanwhile.
    patch_bytes = {side: of.cut.across * of.cut.deep * of.cut.nbytes for side, of in pooled.items()}
    for turn in range(3):
        for side, of in pooled.items():
            cut = of.cut
            share = ahead * patch_bytes[side] // sum(patch_bytes.values())
            wanted = (cut.across, cut.across * of.scopes, share // cut.nbytes)[turn]
            every = ceil_div(of.kept_from, cut.lines) * cut.deep * schedule.splits
            more = max(0, min(wanted, (spare - given) // cut.nbytes, every + cut.across - buffers[side]))
            buffers[side] += more
            given += more * cut.nbytes
    blocks |= {side: of._replace(buffers=buffers[side]) for side, of in pooled.items()}
    return given


def least_read_seconds(problem: Problem, machine: Machine, patch: tuple[int, int], room: int) -> float:
    """A quick bound below the time of any reading, for patches of these sides and this much memory."""
    rows, depth, columns = problem.extents

    def once(operand: Operand, lines: int, in_patch: int) -> tuple[int, float]:
        in_tile = ceil_div(in_patch, len(machine.lanes))
        window = operand.window_bytes(*((in_tile, depth) if operand.rows_follow_depth else (in_patch, 1)))
        is_free = operand.layout.is_zero_copy or 0 < window <= usable(machine.host_memory)
        nbytes = 0 if is_free else lines * depth * operand.item_bytes
        return nbytes, nbytes / best_rate(operand, machine)

    a, b = (
        (*once(problem.a, rows, patch[0]), ceil_div(rows, patch[0])),
        (*once(problem.b, columns, patch[1]), ceil_div(columns, patch[1])),
    )
    bounds = []
    for (outer_bytes, outer_seconds, sweeps), (inner_bytes, inner_seconds, length) in ((a, b), (b, a)):
        unkept = max(0.0, 1 - room / max(1, inner_bytes))
        outer_passes = 1 if outer_bytes / sweeps <= room else length
        bounds.append(outer_seconds * outer_passes + inner_seconds * (1 + unkept * (sweeps - 1)))
    return min(bounds) / (2 if problem.same_source or problem.coverage.is_triangular else 1)
