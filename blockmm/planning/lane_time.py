"""Predict how long the lanes take for a schedule, supposing that they never wait for a block to be read.

This counts the schedule's traffic, has `cost.py` price it, and then follows the tiles through the lanes. A
*lane* is one device's pipeline, whose stages overlap. A *wave* is one tile for each lane, and it moves at the
pace of its slowest stage. A tile is multiplied in *steps* along k, and leaves its device in *strips* of rows.
A *fused* tile is one step, whose strips are each multiplied just before they leave.
"""

import heapq
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from blockmm.planning.cost import Traffic, page_fault_seconds, stage_seconds
from blockmm.planning.coverage import UPPER_TRIANGLE
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.schedules import LaneShape, Schedule
from blockmm.util.geometry import SIDES, ceil_div

# The share of a tile's arithmetic that is done if the diagonal crosses it, and it is cut into bands.
# With n bands that is (1 + 1/n) / 2, and kernels take 4 to 12.
_DIAGONAL_SHARE = 0.56
# Sums that leave a CPU's cache before their epilogue cost about so many passes over memory.
_PASSES_OVER_UNCACHED_SUMS = 3
_MAX_TILES_TO_FOLLOW = 1000  # With more, it hardly matters which lane gets which.


class LaneTimes(NamedTuple):
    """The lanes' part of a run, in seconds."""

    stages: dict[str, float]  # the busy time of each stage but reading
    bytes_uploaded: int
    before: float  # until the first step can start
    busy: float  # from the first step to the last
    after: float  # from the last step until its tile is stored
    step_latency: float  # for one step to pass through every stage of a lane
    slow_lane: float  # that would be lost if one lane fell behind the others


class _KindTimes(NamedTuple):
    """The seconds that lanes of one kind would take, if all the machine's lanes were like them."""

    stages: dict[str, float]  # the busy time of each of a lane's own stages, over the whole run
    write: float  # of the whole result
    bytes_uploaded: float
    tile: float  # from the start of one tile to the start of the next
    part: float  # the same for one part of a tile, if the lane is too small to take it whole
    drain: float  # from a tile's last step until it is stored
    step_latency: float


def lane_times(
    schedule: Schedule, machine: Machine, shapes: tuple[LaneShape, ...], new_bytes: int
) -> LaneTimes:
    """Time lanes with these buffers. They must first touch the `new_bytes` of host memory that they take."""
    waves = schedule.waves
    # Lanes with the same buffers and rates are of one kind, which is timed once.
    keys = [(shape, lane.pace) for shape, lane in zip(shapes, machine.lanes, strict=True)]
    lane_of_kind = dict(zip(keys, machine.lanes, strict=True))
    kinds = [_time_kind(schedule, machine, shape, lane) for (shape, _), lane in lane_of_kind.items()]

    # Lanes take tiles as they become free, so each kind counts in proportion to the tiles that it finishes.
    tile_rates = [count / kind.tile for kind, count in zip(kinds, Counter(keys).values(), strict=True)]
    total_tile_rate = sum(tile_rates)
    stages: dict[str, float] = {}
    bytes_uploaded = 0.0
    for kind, tile_rate in zip(kinds, tile_rates, strict=True):
        share = tile_rate / total_tile_rate
        bytes_uploaded += share * kind.bytes_uploaded
        for stage, seconds in kind.stages.items():
            stages[stage] = stages.get(stage, 0.0) + share * seconds
    stages["write"] = max(kind.write for kind in kinds)
    drain = max(kind.drain for kind in kinds)
    step_latency = max(kind.step_latency for kind in kinds)

    if len(kinds) == 1:
        busy = waves * kinds[0].tile  # Equal lanes all hold whole tiles, and keep in step.
        if schedule.problem.form.is_scanned and schedule.problem.coverage.is_triangular:
            # A scan favours a few large tiles, of which those on the diagonal put the lanes out of step.
            busy = _tile_times_for_triangle(schedule.axes["a"].tiles, len(machine.lanes)) * kinds[0].tile
    else:
        # There are no waves. On average, the slowest lane has half of its part left when the tiles run out.
        busy = schedule.tile_count / total_tile_rate + max(kind.part for kind in kinds) / 2
    if schedule.tiling.shape.accumulators == 1 and waves > 1:
        busy -= drain  # Each tile's time includes its drain, and the last one is counted in `after`.

    after = drain
    if schedule.is_split_k:
        after += stages["write"]  # Nothing is final until all of k has been added up.
    if not machine.is_synchronous:
        after += step_latency

    # A slow lane delays only its last tile, unless the others cannot take over its work.
    at_risk = busy if schedule.binds_lanes else stages["multiply"] / waves
    return LaneTimes(
        stages,
        bytes_uploaded=round(bytes_uploaded),
        before=page_fault_seconds(new_bytes, len(shapes)),
        busy=busy,
        after=after,
        step_latency=step_latency,
        slow_lane=machine.fastest.traits.slow_lane_loss * at_risk if len(shapes) > 1 else 0.0,
    )


@lru_cache(maxsize=256)
def _tile_times_for_triangle(down: int, lanes: int) -> float:
    """Return how many times an average tile's time equal lanes take for a triangle, row by row."""
    tile_count = UPPER_TRIANGLE.cell_count(down, down)
    if tile_count > _MAX_TILES_TO_FOLLOW:
        return ceil_div(tile_count, lanes)
    free_at = [0.0] * lanes
    for row in range(down):
        for column in range(row, down):
            heapq.heapreplace(free_at, free_at[0] + (_DIAGONAL_SHARE if row == column else 1))
    return max(free_at) / UPPER_TRIANGLE.mean_tile_share(down, _DIAGONAL_SHARE)


def _time_kind(schedule: Schedule, machine: Machine, shape: LaneShape, lane: Processor) -> _KindTimes:
    """Follow an average tile through one lane with these buffers."""
    planned = schedule.tiling.shape
    traffic = _traffic(schedule, machine, shape, lane)
    seconds = stage_seconds(traffic, machine, lane)
    tiles_per_lane = schedule.tile_count / len(machine.lanes)
    per_tile = {stage: total / tiles_per_lane for stage, total in seconds.lane.items()}

    # After its last step a tile drains: it is downloaded, and then written or added to the sum over k.
    storing = (seconds.reduce if schedule.is_split_k else seconds.write) / schedule.waves
    drain = max(storing, per_tile.get("download", 0))
    tile = max(per_tile.values())
    if schedule.waves > 1:
        # With a second accumulator, the next tile is multiplied while this one drains.
        tile = max(tile, drain) if shape.accumulators > 1 else tile + drain
    part = tile * shape.rows * shape.columns / (planned.rows * planned.columns)

    # A fused tile is multiplied strip by strip as it drains, so its product is not a delay in between.
    passage = sum(per_tile.values()) - (per_tile["multiply"] if shape.is_fused else 0)
    step_latency = passage / ceil_div(schedule.tiling.tile_depth, planned.depth)
    return _KindTimes(seconds.lane, seconds.write, traffic.uploaded_bytes, tile, part, drain, step_latency)


def _traffic(schedule: Schedule, machine: Machine, shape: LaneShape, lane: Processor) -> Traffic:
    """Count all of a schedule's traffic but its reads, as if every lane were `lane` with these buffers."""
    problem, planned, traits = schedule.problem, schedule.tiling.shape, lane.traits
    tile = _average_tile(schedule, shape)

    # Each part of a tile loads its own panels, so lines are loaded again for every part that needs them.
    loaded_bytes = {}
    for side in SIDES:
        parts = tile.parts_across if side == "a" else tile.parts_down
        line_bytes = len(problem.region.depth) * problem.operand(side).panel_bytes
        loaded_bytes[side] = schedule.lines_uploaded(side) * parts * line_bytes
    all_loaded_bytes = loaded_bytes["a"] + loaded_bytes["b"]

    copied_bytes = all_loaded_bytes * problem.kernel.traits.inspection_passes
    mapped_bytes = round_trip_seconds = 0.0
    if traits.is_synchronous:
        for side in SIDES:
            operand = problem.operand(side)
            if not operand.is_usable_in_place:
                copied_bytes += loaded_bytes[side]
            window_bytes = operand.window_bytes(schedule.axes[side].tile, planned.depth)
            mapped_bytes += schedule.tile_count * window_bytes * tile.depth / planned.depth
    else:
        copied_bytes += all_loaded_bytes  # into pinned memory
        if not problem.form.on_disk:
            # A result in memory is copied by the same threads and buses as the panels.
            copied_bytes += problem.result_bytes * schedule.splits
        # An epilogue's time for an empty strip is the part that it spends in Python and in waits.
        round_trip_seconds = schedule.tile_count * tile.strips * problem.form.epilogue_seconds(0, 0, lane)

    # With a stationary operand, a step loads one panel instead of two.
    step_overhead = traits.step_overhead / 2 if shape.stationary else traits.step_overhead
    return Traffic(
        copied_bytes=copied_bytes,
        mapped_bytes=mapped_bytes,
        uploaded_bytes=0 if traits.is_synchronous else all_loaded_bytes,
        multiply_seconds=schedule.tile_count * _multiply_seconds(schedule, tile, machine, shape, lane),
        python_seconds=schedule.tile_count * (tile.steps * step_overhead + traits.tile_overhead),
        round_trip_seconds=round_trip_seconds,
        downloaded_bytes=problem.result_bytes * schedule.splits,
        reduced_bytes=problem.sums_bytes * schedule.splits if schedule.is_split_k else 0,
        written_bytes=problem.result_bytes,
        is_written_to_disk=problem.form.on_disk,
        chunk_count=schedule.chunk_count,
    )


class _AverageTile(NamedTuple):
    """A tile of average size, as one lane works through it. A lane that is too small takes it in parts."""

    entries: float
    depth: float  # the length of its range of k
    parts_down: int
    parts_across: int
    steps: int  # of all its parts together
    step_sides: tuple[int, int, int]  # rows, depth and columns
    strips_per_part: int

    @property
    def strips(self) -> int:
        return self.parts_down * self.parts_across * self.strips_per_part


def _average_tile(schedule: Schedule, shape: LaneShape) -> _AverageTile:
    planned = schedule.tiling.shape
    rows = schedule.axes["a"].extent / schedule.axes["a"].tiles
    columns = schedule.axes["b"].extent / schedule.axes["b"].tiles
    depth = schedule.problem.extents[1] / schedule.splits
    parts_down = ceil_div(planned.rows, shape.rows)
    parts_across = ceil_div(planned.columns, shape.columns)
    steps_per_part = ceil_div(int(depth), shape.depth)
    step_rows = max(1, round(rows / parts_down))
    step_depth = max(1, round(depth / steps_per_part))
    step_columns = max(1, round(columns / parts_across))
    return _AverageTile(
        entries=rows * columns,
        depth=depth,
        parts_down=parts_down,
        parts_across=parts_across,
        steps=parts_down * parts_across * steps_per_part,
        step_sides=(step_rows, step_depth, step_columns),
        strips_per_part=ceil_div(step_rows, shape.strip_rows),
    )


def _multiply_seconds(
    schedule: Schedule, tile: _AverageTile, machine: Machine, shape: LaneShape, lane: Processor
) -> float:
    """Return the time that a lane's device spends on the products and the epilogue of an average tile."""
    problem, traits = schedule.problem, lane.traits
    rows, depth, columns = tile.step_sides
    strips = tile.strips_per_part

    seconds = tile.steps * problem.kernel.step_seconds(rows, depth, columns, lane)
    if shape.is_fused:
        # Each strip is a product of its own. A thin one takes as long as if it had `edge` more rows.
        seconds *= (rows + strips * traits.extra_side) / (rows + traits.extra_side)
    elif problem.form.is_selective and traits.is_synchronous:
        # A CPU selects from whole tiles here. So the sums are written out of its cache and read back, while
        # all the lanes share the memory's rate.
        moved_bytes = _PASSES_OVER_UNCACHED_SUMS * tile.entries * problem.accumulator_bytes
        seconds += moved_bytes * len(machine.lanes) / traits.memory_rate / schedule.splits

    # The epilogue runs once for all the ranges of k, so each of their tiles bears a share of it.
    strip_seconds = problem.form.epilogue_seconds(ceil_div(rows, strips), columns, lane)
    seconds += tile.strips * strip_seconds / schedule.splits

    # On the diagonal, each strip of a fused tile starts at its own first row: a staircase of `strips` steps.
    # That matters only where one triangle of a symmetric product is computed.
    diagonal_share = (1 + 1 / strips) / 2 if shape.is_fused else _DIAGONAL_SHARE
    return seconds * problem.coverage.mean_tile_share(schedule.axes["a"].tiles, diagonal_share)
