"""Predict how long a tiling takes. docs/architecture.md explains the model."""

from collections import defaultdict
from typing import NamedTuple

from blockmm.geometry import ceil_div
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.plan import Estimate, LaneShape, Reading, Tiling
from blockmm.planning.problem import Problem

LONGEST_TILE_SECONDS = 240  # what a kill may cost
# In Python, so that lanes take turns at it. A card's step also stages, uploads and records events.
_SECONDS_PER_HOST_STEP, _SECONDS_PER_CARD_STEP = 1.5e-3, 3e-3
SECONDS_PER_TILE = 3e-3
_SECONDS_PER_CHUNK = 1e-3
_PAGE_FAULT_RATE = 4e9  # bytes a second at which new memory is touched or pinned
# Stages never overlap perfectly, and among plans of equal time the one that moves less should win.
CONTENTION = 0.04


class LaneCost(NamedTuple):
    """The lanes' side of a tiling, if blocks were always at hand."""

    stage_seconds: dict[str, float]
    bytes_uploaded: int
    tiles: int
    waves: float  # tiles for each lane
    first_seconds: float  # before the first step
    busy_seconds: float
    last_seconds: float  # after the last step
    gap_seconds: float  # from the last read to the first write of a tile
    risk_seconds: float  # what a lane that is slower than it should be would cost
    handicap: float  # a factor for drawbacks that are not time

    @property
    def least_seconds(self) -> float:
        return self.first_seconds + self.busy_seconds + self.last_seconds


def _tile_stages(
    problem: Problem, machine: Machine, tiling: Tiling, shape: LaneShape, lane: Processor, waves: float
) -> tuple[dict[str, float], float]:
    """The seconds in each stage for one average tile on one lane, and the bytes that it uploads."""
    sizes = tiling.shape.rows, tiling.span, tiling.shape.columns
    rows, depth, columns = (
        whole / ceil_div(whole, size) for whole, size in zip(problem.extents, sizes, strict=True)
    )
    down, across = ceil_div(tiling.shape.rows, shape.rows), ceil_div(tiling.shape.columns, shape.columns)
    steps = down * across * ceil_div(int(depth), shape.depth)
    step = (max(1, round(rows / down)), max(1, round(depth * down * across / steps)))
    step_seconds = problem.kernel.step_seconds(*step, max(1, round(columns / across)), lane)
    multiply = steps * step_seconds + problem.selection.seconds(int(rows), int(columns), lane)
    if problem.triangle:
        sides = ceil_div(problem.extents[0], tiling.shape.rows)
        multiply *= 1 - 0.88 / (sides + 1)

    reloads = min(1.0, ceil_div(problem.extents[0], tiling.shape.rows * tiling.patch[0]) / waves)
    a_bytes = rows * across * depth * problem.kernel.panel_bytes * (reloads if shape.resident == "a" else 1)
    reloads = min(1.0, ceil_div(problem.extents[2], tiling.shape.columns * tiling.patch[1]) / waves)
    b_bytes = columns * down * depth * problem.kernel.panel_bytes * (reloads if shape.resident == "b" else 1)
    lanes = len(machine.lanes)
    copy_rate = machine.copy_rate if lane.on_host else machine.lane_copy_rate
    per_step = _SECONDS_PER_HOST_STEP if lane.on_host else _SECONDS_PER_CARD_STEP
    if shape.resident:
        per_step /= 2  # only one of its panels is loaded
    overhead = (steps * per_step + SECONDS_PER_TILE) * lanes
    surveyed = (a_bytes + b_bytes) * problem.kernel.survey_passes
    if lane.on_host:
        staged = a_bytes * (not problem.a.borrowable) + b_bytes * (not problem.b.borrowable)
        return {"multiply": multiply + (surveyed + staged) / copy_rate + overhead}, 0
    link_rate = min(lane.link_rate, machine.total_link_rate / lanes)
    selected = problem.result_bytes * rows * columns / max(1, problem.region.box.area)
    stages = {
        "stage": (surveyed + a_bytes + b_bytes) / copy_rate + overhead,
        "upload": (a_bytes + b_bytes) / link_rate,
        "multiply": multiply,
        "download": selected / link_rate,
    }
    return stages, a_bytes + b_bytes


def lane_cost(
    problem: Problem, machine: Machine, tiling: Tiling, shapes: tuple[LaneShape, ...], lane_bytes: int
) -> LaneCost:
    rows, depth, columns = problem.extents
    shape, lanes = tiling.shape, len(shapes)
    down, across = ceil_div(rows, shape.rows), ceil_div(columns, shape.columns)
    spans = ceil_div(depth, tiling.span)
    tiles = spans * (down * (down + 1) // 2 if problem.triangle else down * across)
    waves = ceil_div(tiles, lanes)
    chunks = ceil_div(rows, tiling.chunks[0]) * ceil_div(columns, tiling.chunks[1])
    write = write_seconds(problem, machine) + chunks * _SECONDS_PER_CHUNK / lanes * problem.output.on_disk
    # After its last step, each tile of a wave is written, or added to the sum of the ranges before it.
    fold = spans * problem.result_bytes * 2 / machine.copy_rate if spans > 1 else 0.0
    drain = (fold or write) / waves

    kinds: dict[tuple[LaneShape, str], list[Processor]] = defaultdict(list)
    for own, lane in zip(shapes, machine.lanes, strict=True):
        kinds[own, lane.model].append(lane)
    rate = uploaded = slowest = gap = 0.0
    stage_seconds: dict[str, float] = defaultdict(float)
    for (own, _), alike in kinds.items():
        count = len(alike)
        stages, tile_bytes = _tile_stages(problem, machine, tiling, own, alike[0], waves)
        drain = max(drain, stages.get("download", 0))
        busy = max(stages.values())
        seconds = max(busy, drain) if shape.accumulators > 1 and waves > 1 else busy + drain * (waves > 1)
        rate += count / seconds
        uploaded += count / seconds * tile_bytes
        slowest = max(slowest, seconds * own.rows * own.columns / (shape.rows * shape.columns))
        gap = max(gap, sum(stages.values()) / ceil_div(tiling.span, shape.depth))
        for stage, stage_time in stages.items():
            stage_seconds[stage] += count / seconds * stage_time
    busy = waves * slowest if len(kinds) == 1 and shapes[0] == shape else tiles / rate + slowest / 2
    if shape.accumulators == 1 and waves > 1:
        busy -= drain
    averaged = {stage: total / rate * tiles / lanes for stage, total in stage_seconds.items()}

    # Lanes that are bound to their part of a resident operand cannot take over from a slow one.
    bound = shape.resident is not None and (down if shape.resident == "a" else across) > 1
    risk = 0.0 if lanes == 1 else busy / 2 if bound else averaged["multiply"] / waves / 2
    handicap = 1.0
    if tiles < lanes:
        handicap *= 1 + (lanes - tiles) / lanes
    chunk_bytes = tiling.chunks[0] * tiling.chunks[1] * problem.output.item_bytes
    if problem.selection.is_dense and chunk_bytes < min(25_000_000, problem.result_bytes // 100):
        handicap *= 1.1
    return LaneCost(
        stage_seconds=averaged | {"write": write},
        bytes_uploaded=int(uploaded / rate * tiles),
        tiles=tiles,
        waves=waves,
        first_seconds=lane_bytes / _PAGE_FAULT_RATE / min(lanes, 4),
        busy_seconds=busy,
        last_seconds=drain + (write if spans > 1 else 0) + gap * (not machine.lanes[0].on_host),
        gap_seconds=gap,
        risk_seconds=risk,
        handicap=handicap,
    )


def least_score(lanes: LaneCost, read_seconds: float) -> float:
    """A bound below the score of any reading that takes `read_seconds` or more."""
    stages = lanes.stage_seconds
    disk = read_seconds + stages["write"] + lanes.gap_seconds
    seconds = max(lanes.least_seconds + lanes.risk_seconds, disk)
    return (seconds + CONTENTION * (read_seconds + sum(stages.values()))) * lanes.handicap


def write_seconds(problem: Problem, machine: Machine) -> float:
    return problem.result_bytes / (machine.disk_rate if problem.output.on_disk else machine.total_copy_rate)


def estimate(
    problem: Problem, machine: Machine, tiling: Tiling, lanes: LaneCost, reading: Reading
) -> Estimate:
    """The longer of two paths: the lanes' with their waits for blocks, and the disk's."""
    first_step, first_patch, first_line = reading.lead_seconds
    rows, _, columns = problem.extents
    down = ceil_div(rows, tiling.shape.rows * tiling.patch[0])
    across = ceil_div(columns, tiling.shape.columns * tiling.patch[1])
    lines = down if reading.outer == "a" else across
    waiting = max(
        first_step,
        lanes.first_seconds,
        first_patch - lanes.busy_seconds / (down * across) + lanes.gap_seconds,
        first_line - lanes.busy_seconds / lines + lanes.gap_seconds,
    )
    on_lanes = waiting + reading.stall_seconds + lanes.busy_seconds + lanes.last_seconds
    if machine.lanes[0].on_host:
        # Reading takes the product's cores: a little to copy, all of its time to decode.
        decodes = "chunks" in (problem.a.storage.medium, problem.b.storage.medium)
        on_lanes += (reading.seconds - reading.stall_seconds) * (1 if decodes else 0.3 / machine.cores)
        on_lanes += reading.cache_bytes / _PAGE_FAULT_RATE / machine.cores
    on_disk = reading.seconds + lanes.stage_seconds["write"] + lanes.gap_seconds
    seconds = max(on_lanes, on_disk)
    # Start-up is left out of the score, so that a first call and a second get the same plan and bits.
    startup = sum(lane.startup_seconds for lane in machine.lanes)
    is_shared_out = lanes.waves > 2 and not tiling.shape.resident
    read_meanwhile = reading.seconds * reading.cache_bytes / max(1, reading.bytes_read)
    predicted = max(
        on_lanes + max(0.0, startup * (0.5 if is_shared_out else 1) - waiting),
        on_disk + max(0.0, startup - read_meanwhile),
    )

    stages = {"read": reading.seconds} | lanes.stage_seconds
    score = max(on_lanes + lanes.risk_seconds, on_disk) + CONTENTION * (sum(stages.values()) + first_step)
    score *= lanes.handicap * max(1.0, seconds / lanes.waves / LONGEST_TILE_SECONDS)
    return Estimate(predicted, stages, lanes.bytes_uploaded, score)
