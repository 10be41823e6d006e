"""Choose the blocks in which A and B are read, for a given tiling and cache."""

import bisect
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from blockmm.geometry import ceil_div, round_up
from blockmm.planning.machine import Machine
from blockmm.planning.plan import Reading, Side, Tiling
from blockmm.planning.problem import Operand, Problem

# Cold reads from an NVMe disk by eight threads: bytes in a run, and bytes a second.
_RUN_LENGTHS = (4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20)
_RUN_RATES = (0.4e9, 0.9e9, 1.1e9, 2.7e9, 3.5e9)
_STRADDLING = 1.35  # more is read when the tiles in flight lie in two patches
_SECONDS_PER_BLOCK = 3e-4
_SECONDS_PER_CHUNK = 2e-4
_READ_AHEAD_BYTES = 128_000_000  # for each lane


def run_rate(run_bytes: int, disk_rate: float) -> float:
    """The rate of reads in runs of this length, interpolated over the logarithm of the length."""
    index = bisect.bisect(_RUN_LENGTHS, run_bytes)
    if index == 0:
        return min(disk_rate, _RUN_RATES[0] * run_bytes / _RUN_LENGTHS[0])
    if index == len(_RUN_LENGTHS):
        return min(disk_rate, _RUN_RATES[-1])
    share = math.log(run_bytes / _RUN_LENGTHS[index - 1], _RUN_LENGTHS[index] / _RUN_LENGTHS[index - 1])
    return min(disk_rate, _RUN_RATES[index - 1] + share * (_RUN_RATES[index] - _RUN_RATES[index - 1]))


class _Use(NamedTuple):
    """How a tiling uses one operand."""

    operand: Operand
    extent: int  # of its outer side
    tile_side: int
    patch_side: int
    total_depth: int
    span: int
    step: int
    spans_at_once: int


class _Blocks(NamedTuple):
    """One way to cut an operand into blocks."""

    shape: tuple[int, int]
    run: int
    pass_bytes: int  # fetched in going over the whole operand once
    pass_seconds: float
    # Cache bytes for one block, for one step of a patch, for all its steps, and for the whole operand.
    block_bytes: int
    step_bytes: int
    patch_bytes: int
    whole_bytes: int
    patches: int  # along its outer side
    overhangs: bool  # whether a block reaches beyond its patch


def _touched(size: int, chunk: int, extent: int) -> float:
    """Entries decoded for each entry wanted, when a side is cut into `size` and stored in `chunk`."""
    cuts_within_chunks = (ceil_div(extent, size) - 1) * (1 - math.gcd(size, chunk) / chunk)
    return 1 + cuts_within_chunks * min(chunk, extent) / extent


@lru_cache(maxsize=2048)
def _ways_to_cut(use: _Use, rates: tuple[float, float, float]) -> tuple[_Blocks, ...]:
    operand, (disk_rate, copy_rate, decode_rate) = use.operand, rates
    if operand.storage.is_lent:
        nbytes = use.extent * use.total_depth * operand.item_bytes
        patches = ceil_div(use.extent, use.patch_side)
        return (_Blocks((use.extent, use.total_depth), nbytes, nbytes, 0.0, 0, 0, 0, 0, patches, False),)
    chunk_outer, chunk_depth = operand.stored(*operand.storage.chunk)
    wider_helps = not operand.rows_follow_depth or chunk_outer > 1
    deeper_helps = operand.rows_follow_depth or chunk_depth > 1
    ways = []
    for outer in sorted({use.tile_side, use.patch_side, use.extent}) if wider_helps else [use.tile_side]:
        depths = [use.step]
        while depths[-1] < use.span and len(depths) < (20 if deeper_helps else 2):
            depths.append(round_up(depths[-1] * (3 if deeper_helps else 16) // 2, use.step))
        even = {round_up(ceil_div(use.span, ceil_div(use.span, depth)), use.step) for depth in depths}
        aligned = {round_up(depth, math.lcm(use.step, chunk_depth)) for depth in even}
        for depth in sorted({min(depth, use.span) for depth in (*even, *aligned, use.span)}):
            size = outer * depth * operand.item_bytes
            rows, columns = operand.stored(outer, depth)
            run = operand.item_bytes * columns * (rows if columns >= operand.row_length else 1)
            fetched = float(use.extent * use.total_depth * operand.item_bytes)
            if operand.storage.medium == "chunks":
                fetched *= _touched(outer, chunk_outer, use.extent)
                fetched *= _touched(depth, chunk_depth, use.total_depth)
                run = chunk_outer * chunk_depth * operand.item_bytes
                seconds = fetched / min(disk_rate, decode_rate) + fetched / run * _SECONDS_PER_CHUNK
            elif operand.storage.medium == "file":
                seconds = fetched / run_rate(run, disk_rate)
            else:
                seconds = fetched / copy_rate * (1 + 256 / run)
            deep = ceil_div(use.span, depth) * ceil_div(use.total_depth, use.span)
            count = ceil_div(use.extent, outer) * deep
            line = ceil_div(use.patch_side, outer) * size
            ways.append(
                _Blocks(
                    shape=(outer, depth),
                    run=run,
                    pass_bytes=int(fetched),
                    pass_seconds=seconds * (1 + _SECONDS_PER_BLOCK * 1e8 / size),
                    block_bytes=size,
                    step_bytes=line * use.spans_at_once,
                    patch_bytes=line * deep,
                    whole_bytes=count * size,
                    patches=ceil_div(use.extent, use.patch_side),
                    overhangs=outer > use.patch_side,
                )
            )
    return tuple(ways)


def readings(problem: Problem, machine: Machine, tiling: Tiling, cache: int) -> Iterator[Reading]:
    """The ways to read for a tiling that fit a cache of `cache` bytes."""
    rows, depth, columns = problem.extents
    shape, (down, across) = tiling.shape, tiling.patch
    at_once = min(ceil_div(depth, tiling.span), ceil_div(len(machine.lanes), down * across))
    rates = machine.disk_rate, machine.copy_rate, machine.decode_rate * machine.cores

    def ways(operand: Operand, extent: int, side: int, tiles: int) -> list[_Blocks]:
        use = _Use(operand, extent, side, min(extent, side * tiles), depth, tiling.span, shape.depth, at_once)
        return _undominated([way for way in _ways_to_cut(use, rates) if way.step_bytes <= cache])

    a_ways, b_ways = ways(problem.a, rows, shape.rows, down), ways(problem.b, columns, shape.columns, across)
    if shape.resident:
        outers: tuple[Side, ...] = (shape.resident,)
    else:
        outers = ("a",) if problem.selection.merges_rows or problem.triangle else ("a", "b")
    for a, b, outer in product(a_ways, b_ways, outers):
        if reading := _read(problem, machine, tiling, cache, a, b, outer):
            yield reading


def least_read_seconds(problem: Problem, machine: Machine, patch: tuple[int, int], room: int) -> float:
    """A quick bound below the time of any reading, for patches of these sides and this much memory."""
    rows, depth, columns = problem.extents
    a_patches, b_patches = ceil_div(rows, patch[0]), ceil_div(columns, patch[1])
    a_bytes, b_bytes = rows * depth * problem.a.item_bytes, columns * depth * problem.b.item_bytes
    a_bytes, b_bytes = (
        0 if problem.a.storage.is_lent else a_bytes,
        0 if problem.b.storage.is_lent else b_bytes,
    )
    a_seconds = a_bytes / (machine.copy_rate if problem.a.storage.medium == "memory" else machine.disk_rate)
    b_seconds = b_bytes / (machine.copy_rate if problem.b.storage.medium == "memory" else machine.disk_rate)
    if min(a_bytes, b_bytes) <= room:
        return a_seconds + (0 if problem.same_source else b_seconds)
    seconds = min(
        a_seconds * (1 if a_bytes / a_patches <= room else b_patches) + b_seconds * a_patches,
        b_seconds * (1 if b_bytes / b_patches <= room else a_patches) + a_seconds * b_patches,
    )
    return seconds / 2 if problem.same_source else seconds


def _undominated(ways: list[_Blocks]) -> list[_Blocks]:
    """Larger blocks are worth trying only if they are read faster, or if they span k and so stay."""
    kept: list[_Blocks] = []
    for way in sorted(ways, key=lambda way: way.step_bytes):
        if way.step_bytes == way.patch_bytes or all(way.pass_seconds < 0.997 * k.pass_seconds for k in kept):
            kept.append(way)
    return kept


def _waves_are_patches(problem: Problem, tiling: Tiling, lanes: int) -> bool:
    rows, _, columns = problem.extents
    down, across = ceil_div(rows, tiling.shape.rows), ceil_div(columns, tiling.shape.columns)
    is_regular = down % tiling.patch[0] == across % tiling.patch[1] == 0 and not problem.triangle
    return lanes == 1 or (is_regular and math.prod(tiling.patch) == lanes)


def _read(
    problem: Problem, machine: Machine, tiling: Tiling, cache: int, a: _Blocks, b: _Blocks, side: Side
) -> Reading | None:
    outer, inner = (a, b) if side == "a" else (b, a)
    shared = problem.same_source and a.shape == b.shape
    step = outer.step_bytes + inner.step_bytes
    if step > cache:
        return None

    # The cache holds whatever is needed next, so a block survives if all that precedes its reuse fits.
    outer_stays = outer.step_bytes == outer.patch_bytes or tiling.shape.resident is not None
    all_of_inner = inner.whole_bytes + (0 if shared else min(2 * outer.patch_bytes, outer.whole_bytes))
    if outer.patches == 1 and (outer_stays or inner.patches == 1) and not (inner.overhangs or shared):
        outer_passes, inner_passes, kept = 1, 1, step
    elif all_of_inner <= cache:
        outer_passes, inner_passes, kept = 0 if shared else 1, 1, all_of_inner
    elif outer.overhangs or inner.overhangs:
        return None
    elif outer_stays or inner.patches == 1:
        outer_passes, inner_passes, kept = 1, outer.patches, step
    elif outer.patch_bytes + 2 * inner.patch_bytes <= cache:
        outer_passes, inner_passes, kept = 1, outer.patches, outer.patch_bytes + 2 * inner.patch_bytes
    else:
        outer_passes, inner_passes, kept = inner.patches, outer.patches, step

    in_step = _waves_are_patches(problem, tiling, len(machine.lanes))

    def fetches(passes: int) -> float:
        if passes <= 1:
            return passes
        return ((passes + 1) / 2 if problem.triangle else passes) * (1 if in_step else _STRADDLING)

    def seconds_for(blocks: _Blocks, cache_bytes: int) -> float:
        return blocks.pass_seconds * cache_bytes / max(1, blocks.whole_bytes)

    outer_seconds = fetches(outer_passes) * outer.pass_seconds
    inner_seconds = fetches(inner_passes) * inner.pass_seconds
    first_outer = seconds_for(outer, outer.patch_bytes) if outer_passes else 0.0
    spare = cache - step

    def stall(blocks: _Blocks, seconds: float) -> float:
        """A CPU lane holds its blocks until their last product ends, so it needs more room to read ahead."""
        later = max(0.0, seconds - seconds_for(blocks, blocks.step_bytes))
        half = blocks.block_bytes / 2 if machine.lanes[0].on_host else 0
        return later * min(1.0, max(0.0, blocks.step_bytes + half - spare) / max(1, blocks.step_bytes - half))

    everything = outer.whole_bytes + inner.whole_bytes
    # The disk goes on while cards start.
    ahead = sum(_READ_AHEAD_BYTES + int(lane.startup_seconds * machine.disk_rate) for lane in machine.lanes)
    return Reading(
        a_block=a.shape,
        b_block=b.shape,
        outer=side,
        cache_bytes=min(cache, everything, kept + 2 * step + ahead),
        bytes_read=int(
            sum(
                blocks.pass_bytes * (fetches(passes) if blocks.whole_bytes else min(1, passes))
                for blocks, passes in ((outer, outer_passes), (inner, inner_passes))
            )
        ),
        seconds=outer_seconds + inner_seconds,
        shortest_run=min(a.run, b.run),
        lead_seconds=(
            seconds_for(outer, outer.step_bytes) + seconds_for(inner, inner.step_bytes),
            first_outer + seconds_for(inner, inner.patch_bytes),
            first_outer + inner.pass_seconds,
        ),
        stall_seconds=stall(outer, outer_seconds) + stall(inner, inner_seconds),
    )
