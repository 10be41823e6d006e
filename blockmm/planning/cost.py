"""How long a schedule's traffic and arithmetic take, and what else counts against it."""

from collections import Counter, defaultdict
from typing import NamedTuple

from blockmm.planning.machine import Machine, Processor
from blockmm.planning.problem import Operand, Problem
from blockmm.planning.reading import Reading, best_rate, is_read_between_steps
from blockmm.planning.schedules import LaneShape, Schedule
from blockmm.util.geometry import SIDES, ceil_div

LONGEST_TILE_SECONDS = 240  # what a kill may cost
_PAGE_FAULT_RATE = 4e9  # bytes a second at which a thread touches new memory
MAPPING_RATE = 60e9  # bytes a second: 10 to 20 GB/s with small pages, and over 100 with large ones
_STATISTICS_RATE = 1.5e9  # bytes a second, on one core
_PARALLEL_FAULTS = 4  # threads beyond these queue for the kernel's locks
_PARALLEL_COPIES = 2  # beyond these, reader threads queue for Python's lock
_DIAGONAL_SHARE = 0.56  # of a tile's arithmetic, for one that the diagonal cuts
_COPYING_SHARE = 0.3  # of the time of a read from a disk, during which it occupies a core
_THREADING_LOSS = 0.04  # of a product's time on several threads, which wait for each other at every block
_CORE_SECONDS_PER_CHUNK = 3e-3  # to create, journal and check its file
_LONGEST_QUEUE = 10  # for Python's lock, in turns
CONTENTION = 0.04  # of every stage's time, since stages never overlap perfectly
_SMALL_CHUNK_BYTES, _FEW_CHUNKS = 25_000_000, 100  # many smaller chunks than this are slow to list and read
_SMALL_CHUNK_PENALTY = 0.1  # of the time


class LaneTimes(NamedTuple):
    """The lanes' side of a schedule, in seconds, if blocks were always at hand."""

    stages: dict[str, float]
    bytes_uploaded: int
    before: float  # the first step
    busy: float
    after: float  # the last step
    step_latency: float  # for one step to pass through every stage
    slow_lane: float  # what one would cost


class Estimate(NamedTuple):
    seconds: float
    stage_seconds: dict[str, float]
    bytes_uploaded: int
    # Plans are compared by the sum of these: the time without start-up, and penalties in seconds.
    terms: dict[str, float]

    @property
    def score(self) -> float:
        return sum(self.terms.values())


def _tile_stages(
    schedule: Schedule, machine: Machine, shape: LaneShape, lane: Processor
) -> tuple[dict[str, float], float]:
    """The seconds in each stage for an average tile on one lane, and the bytes that it uploads."""
    problem, planned, traits = schedule.problem, schedule.tiling.shape, lane.traits
    kernel, lanes = problem.kernel, len(machine.lanes)
    rows, columns = (schedule.axes[side].extent / schedule.axes[side].tiles for side in SIDES)
    depth = problem.extents[1] / schedule.splits
    # A lane that is too small for a tile takes it in parts.
    down, across = ceil_div(planned.rows, shape.rows), ceil_div(planned.columns, shape.columns)
    steps = down * across * ceil_div(int(depth), shape.depth)
    step = [max(1, round(side)) for side in (rows / down, depth * down * across / steps, columns / across)]
    multiply = steps * kernel.step_seconds(step[0], step[1], step[2], lane)
    strips = ceil_div(step[0], shape.strip_rows)
    if shape.is_fused:
        multiply *= (step[0] + strips * traits.edge) / (step[0] + traits.edge)
    elif problem.form.is_selective and traits.is_synchronous:
        # The sums are written out of the cache, and read back.
        multiply += (
            3 * rows * columns * problem.accumulator_bytes * lanes / traits.memory_rate / schedule.splits
        )
    selecting = problem.form.epilogue_seconds(ceil_div(step[0], strips), step[2], lane)
    multiply += down * across * strips * selecting / schedule.splits
    if problem.coverage.is_triangular:
        diagonal_share = (1 + 1 / strips) / 2 if shape.is_fused else _DIAGONAL_SHARE
        multiply *= 1 - (1 - diagonal_share) * 2 / (schedule.axes["a"].tiles + 1)

    line_entries = len(problem.region.depth) / schedule.tile_count
    loaded = {
        side: schedule.lines_uploaded(side)
        * line_entries
        * problem.operand(side).panel_bytes
        * (across if side == "a" else down)
        for side in SIDES
    }
    total = sum(loaded.values())
    python = steps * traits.step_overhead * (0.5 if shape.stationary else 1) + traits.tile_overhead
    if traits.is_synchronous:
        staged = sum(loaded[side] for side in SIDES if not problem.operand(side).is_usable_in_place)
        copying = (staged + total * kernel.traits.inspection_passes) / machine.copy_rate
        for side in SIDES:
            window = problem.operand(side).window_bytes(schedule.axes[side].tile, planned.depth)
            copying += window * depth / planned.depth / MAPPING_RATE
        chunks = _chunk_count(schedule) / schedule.tile_count
        return {"multiply": cpu_tile_seconds(machine, multiply + copying, python, chunks)}, 0
    # A card is idle between a strip's selection and the next product, and for longer the busier Python is.
    between = down * across * strips * problem.form.epilogue_seconds(0, 0, lane)
    python += between
    multiply += between * min(_LONGEST_QUEUE, 1 / max(1e-9, 1 - python * (lanes - 1) / multiply) - 1)
    stored = problem.result_bytes / schedule.tile_count * schedule.splits
    # A result in memory is copied by the same threads and buses as the panels.
    copied = total * (1 + kernel.traits.inspection_passes) + (0 if problem.form.on_disk else stored)
    link_rate = min(lane.link_rate, machine.total_link_rate / lanes)
    return {
        # Lanes take turns at Python, but not at copying.
        "stage": max(copied / machine.lane_copy_rate + python, python * lanes),
        "upload": total / link_rate,
        "multiply": multiply,
        "download": stored / link_rate,
    }, total


def cpu_tile_seconds(machine: Machine, working: float, python: float, chunks: float) -> float:
    """Return a tile's time on a CPU lane, whose own cores also run its Python and store its chunks."""
    if machine.threads_per_lane > 1:
        working *= 1 + _THREADING_LOSS
    python += chunks * _CORE_SECONDS_PER_CHUNK
    # Only one lane runs Python at a time.
    return max(working + python, python * len(machine.lanes))


def touching_seconds(machine: Machine, nbytes: int) -> float:
    """Return the time that the lanes take to touch so many bytes of new buffers for the first time."""
    return nbytes / _PAGE_FAULT_RATE / min(len(machine.lanes), _PARALLEL_FAULTS)


def write_seconds(problem: Problem, machine: Machine, chunk_count: int = 0) -> float:
    """Return the time to store the result in so many files, of which each lane makes its own."""
    rate = machine.write_rate if problem.form.on_disk else machine.total_copy_rate
    return problem.result_bytes / rate + chunk_count * machine.fastest.traits.chunk_seconds / len(
        machine.lanes
    )


def small_chunk_penalty(problem: Problem, chunk_count: int) -> float:
    """Return the share of a plan's time that is held against it for leaving its reader many small files."""
    is_too_many = chunk_count > max(_FEW_CHUNKS, problem.result_bytes / _SMALL_CHUNK_BYTES)
    return _SMALL_CHUNK_PENALTY if is_too_many else 0.0


def shares_disk(problem: Problem) -> bool:
    """Whether reading the inputs takes time from writing the result."""
    return not all(o.access.is_cached or o.layout.is_zero_copy for o in (problem.a, problem.b))


def disk_seconds(problem: Problem, read: float, write: float) -> float:
    return read + write if shares_disk(problem) else max(read, write)


def preparing_seconds(problem: Problem, machine: Machine) -> float:
    slowest = min(_STATISTICS_RATE, *(best_rate(operand, machine) for operand in (problem.a, problem.b)))
    return problem.preparing_bytes / slowest


def lane_times(
    schedule: Schedule, machine: Machine, shapes: tuple[LaneShape, ...], new_bytes: int
) -> LaneTimes:
    """Time the lanes, which must first touch the `new_bytes` of host memory that they allocate."""
    problem, planned, lanes, waves = schedule.problem, schedule.tiling.shape, len(shapes), schedule.waves
    write = write_seconds(problem, machine, _chunk_count(schedule))
    # After its last step a tile is written; or copied, and added to the sum of the ranges before it.
    fold = 2 * schedule.splits * problem.sums_bytes / machine.copy_rate
    drain = (fold if schedule.is_split_k else write) / waves

    # Lanes share the tiles in proportion to their speeds.
    kinds = [(shape, lane.pace) for shape, lane in zip(shapes, machine.lanes, strict=True)]
    alike, counts = dict(zip(kinds, machine.lanes, strict=True)), Counter(kinds)
    tiles_a_second = uploaded = slowest = latency = 0.0
    stages: dict[str, float] = defaultdict(float)
    for (shape, pace), lane in alike.items():
        own, tile_bytes = _tile_stages(schedule, machine, shape, lane)
        drain = max(drain, own.get("download", 0))
        seconds = max(own.values())
        if waves > 1:
            seconds = max(seconds, drain) if shape.accumulators > 1 else seconds + drain
        rate = counts[shape, pace] / seconds
        tiles_a_second += rate
        uploaded += rate * tile_bytes
        slowest = max(slowest, seconds * shape.rows * shape.columns / (planned.rows * planned.columns))
        passage = sum(own.values()) - (own["multiply"] if shape.is_fused else 0)
        latency = max(latency, passage / ceil_div(schedule.tiling.tile_depth, planned.depth))
        for stage, stage_seconds in own.items():
            stages[stage] += rate * stage_seconds
    seconds_a_lane = schedule.tile_count / tiles_a_second
    busy = waves * slowest if len(alike) == 1 else seconds_a_lane + slowest / 2
    if planned.accumulators == 1 and waves > 1:
        busy -= drain  # the last one is counted apart
    stages = {stage: total * seconds_a_lane / lanes for stage, total in stages.items()} | {"write": write}

    loss = machine.fastest.traits.slow_lane_loss
    slow_lane = loss * (busy if schedule.binds_lanes else stages["multiply"] / waves)
    return LaneTimes(
        stages,
        round(uploaded * seconds_a_lane),
        before=touching_seconds(machine, new_bytes),
        busy=busy,
        after=drain
        + (write if schedule.is_split_k else 0)
        + (0 if machine.fastest.traits.is_synchronous else latency),
        step_latency=latency,
        slow_lane=slow_lane if lanes > 1 else 0.0,
    )


def _share_of_cores(operand: Operand, machine: Machine) -> float:
    """Return the share of the machine's cores that are taken from the product while an operand is read."""
    if operand.layout.medium == "chunks":
        return 1  # Every core decodes.
    return (1 if operand.access.is_cached else _COPYING_SHARE) / machine.cores


def _chunk_count(schedule: Schedule) -> int:
    return schedule.problem.form.chunk_count(*schedule.problem.region.box.shape, schedule.tiling.chunks)


def _drawbacks(schedule: Schedule, seconds: float) -> dict[str, float]:
    return {
        "idle lanes": seconds * max(0.0, 1 - schedule.tile_count / schedule.lanes),
        "small chunks": seconds * small_chunk_penalty(schedule.problem, _chunk_count(schedule)),
        "long tiles": seconds * max(0.0, seconds / schedule.waves / LONGEST_TILE_SECONDS - 1),
    }


def most_read_seconds(schedule: Schedule, lanes: LaneTimes, score: float) -> float:
    """A reading that takes this long cannot beat `score`."""
    on_lanes = lanes.before + lanes.busy + lanes.after
    left = score - CONTENTION * sum(lanes.stages.values()) - sum(_drawbacks(schedule, on_lanes).values())
    on_disk = lanes.step_latency + (lanes.stages["write"] if shares_disk(schedule.problem) else 0)
    return min((left - on_lanes - lanes.slow_lane) / CONTENTION, (left - on_disk) / (1 + CONTENTION))


def estimate(schedule: Schedule, machine: Machine, lanes: LaneTimes, reading: Reading) -> Estimate:
    """The longer of two paths: the lanes' with their waits for blocks, and the disk's."""
    problem, outer, inner = schedule.problem, schedule.outer, schedule.inner
    step, patch, stalls = {}, {}, 0.0
    overlapped = {}  # the reading of each operand that goes on beside the product
    for side, blocks in reading.blocks.items():
        axis, cut = schedule.axes[side], blocks.cut
        seconds = cut.pass_seconds * reading.lines_read[side] / axis.extent
        patch[side] = min(seconds, cut.pass_seconds * max(axis.patch, cut.lines) / axis.extent)
        step[side] = (
            patch[side] * cut.depth / problem.extents[1] * (1 if blocks.lasts_a_sweep else blocks.scopes)
        )
        overlapped[side] = seconds
        if is_read_between_steps(schedule, machine, side):
            stalls += max(0.0, seconds - step[side]) / min(machine.cores, _PARALLEL_COPIES)
            overlapped[side] = 0.0
        elif blocks.buffers:
            # Without buffers for the next step, lanes stand still while it is read.
            spare = blocks.buffers - blocks.scopes * cut.across
            stalled = max(0.0, 1 - spare / cut.across) * max(0.0, seconds - step[side])
            stalls += stalled
            overlapped[side] -= stalled
    # Lanes cannot finish a step, a patch or a sweep before it has been read.
    first_step = sum(step.values())
    first_patch = sum(patch.values()) - lanes.busy * schedule.splits / schedule.patch_count
    first_sweep = patch[outer] + reading.blocks[inner].cut.pass_seconds - lanes.busy / schedule.sweeps
    waiting = max(lanes.before, first_step, max(first_patch, first_sweep) + lanes.step_latency)

    on_lanes = waiting + stalls + lanes.busy + lanes.after
    if machine.fastest.traits.is_synchronous:
        on_lanes += sum(overlapped[side] * _share_of_cores(problem.operand(side), machine) for side in SIDES)
        on_lanes += reading.cache_bytes / _PAGE_FAULT_RATE
    on_disk = disk_seconds(problem, reading.seconds, lanes.stages["write"]) + lanes.step_latency
    if machine.fastest.traits.is_synchronous and not schedule.is_split_k:
        # Nothing can be written until the first tile is complete.
        first_tile = waiting + lanes.stages["multiply"] / schedule.waves
        on_disk = max(on_disk, first_tile + lanes.stages["write"])
    seconds, stages = max(on_lanes, on_disk), {"read": reading.seconds} | lanes.stages
    terms = {
        "time": seconds,
        "the risk of a slow lane": max(on_lanes + lanes.slow_lane, on_disk) - seconds,
        "traffic": CONTENTION * (sum(stages.values()) + first_step),
    }

    # Start-up is left out of the terms, so that a first call and a second get the same tiling and bits.
    startup = sum(lane.startup_seconds for lane in machine.lanes)
    # Cards start one at a time. Where tiles are many and free, the early ones make up for half of that.
    lanes_lose = startup / 2 if schedule.waves > 2 and not schedule.binds_lanes else startup
    read_meanwhile = reading.seconds * reading.cache_bytes / max(1, reading.bytes_read)
    seconds_in_all = max(
        on_lanes + max(0.0, lanes_lose - waiting), on_disk + max(0.0, startup - read_meanwhile)
    )
    seconds_in_all += preparing_seconds(problem, machine)
    return Estimate(seconds_in_all, stages, lanes.bytes_uploaded, terms | _drawbacks(schedule, seconds))


def limiting_stage(seconds: dict[str, float]) -> str:
    """The busiest stage. Reading and writing share a disk, so they count together."""
    disk = seconds.get("read", 0) + seconds.get("write", 0)
    busiest = max(seconds, key=seconds.__getitem__, default="multiply")
    if disk <= seconds.get(busiest, 0):
        return busiest
    return "read" if seconds["read"] >= seconds["write"] else "write"
