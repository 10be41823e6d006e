"""Predict a whole run's time from its lanes and its reading, and give the score by which plans compare.

A run takes as long as the longer of two paths:

- The lanes' path: the wait for the first blocks, the tiles with their stalls, and storing the last tile.
- The disk's path: all the reads and writes, one after another.

The score is that time plus penalties, in seconds, for what makes a plan fragile or awkward.

A *lane* is a pipeline on one device. It computes *tiles* of C = A B, each in *steps* along k, and a *wave* is
one tile for each lane. A *patch* is a group of tiles that share the *blocks* that are read into the host's
cache. In a *sweep* of patches, the *outer* operand's *lines* (rows of A, or columns of B) stay the same while
all of the *inner* one's go by. A block stays in the cache for a *scope*: a patch, a sweep or the whole run.
"""

from typing import NamedTuple

from blockmm.planning.cost import disk_seconds, page_fault_seconds, preparing_seconds
from blockmm.planning.lane_time import LaneTimes
from blockmm.planning.machine import Machine
from blockmm.planning.problem import Operand, Problem
from blockmm.planning.reading import Reading, is_read_between_steps
from blockmm.planning.schedules import Schedule
from blockmm.util.geometry import Side

# A run that is killed loses its unfinished tiles, so none should take much longer than this.
MAX_TILE_SECONDS = 240
# Stages never overlap perfectly, so this share of every stage's time counts against a plan.
CONTENTION = 0.04

MAX_PARALLEL_COPIES = 2  # Further reader threads queue for Python's lock.
_CORE_SHARE_OF_DISK_READ = 0.3  # A read from a disk occupies a core for this share of its time.
# A result is slow to list and to read if its chunks are both smaller and more than this.
_SMALL_CHUNK_BYTES = 25_000_000
_FEW_CHUNKS = 100
_SMALL_CHUNK_PENALTY = 0.1  # of the run's time


class Estimate(NamedTuple):
    seconds: float  # of the whole run, with start-up and preparation
    stage_seconds: dict[str, float]
    bytes_uploaded: int
    terms: dict[str, float]  # the time without start-up, and each penalty by the name that users see

    @property
    def score(self) -> float:
        """The figure that the search minimises."""
        return sum(self.terms.values())


def estimate(schedule: Schedule, machine: Machine, lanes: LaneTimes, reading: Reading) -> Estimate:
    """Predict the time and the score of a schedule whose operands are read in this way."""
    problem = schedule.problem
    write = lanes.stages["write"]
    outer = _read_timing(schedule, machine, reading, schedule.outer)
    inner = _read_timing(schedule, machine, reading, schedule.inner)

    # The lanes cannot finish the first step, patch or sweep before it has been read. They work while a
    # patch or a sweep is read, so they wait only for as long as reading it takes more than computing it.
    first_step = outer.first_step + inner.first_step
    # `first_patch` covers all of k, but `patch_count` counts a patch once for each of k's `splits`.
    patch_wait = outer.first_patch + inner.first_patch - lanes.busy * schedule.splits / schedule.patch_count
    inner_pass = reading.blocks[schedule.inner].shape.pass_seconds
    sweep_wait = outer.first_patch + inner_pass - lanes.busy / schedule.sweeps
    # `before` is the lanes' own setting up. `step_latency` is the time for one step to pass through a lane.
    waiting = max(lanes.before, first_step, max(patch_wait, sweep_wait) + lanes.step_latency)

    on_lanes = waiting + (outer.stalls + inner.stalls) + lanes.busy + lanes.after
    on_disk = disk_seconds(problem, reading.seconds, write) + lanes.step_latency
    if machine.is_synchronous:
        # The readers take their cores from the product, also to touch the cache's buffers.
        on_lanes += outer.taken_from_cores + inner.taken_from_cores
        on_lanes += page_fault_seconds(reading.cache_bytes, threads=1)
        if not schedule.is_split_k:
            # Nothing can be written until the first tile is complete.
            first_tile = waiting + lanes.stages["multiply"] / schedule.waves
            on_disk = max(on_disk, first_tile + write)

    seconds = max(on_lanes, on_disk)
    stages = {"read": reading.seconds} | lanes.stages
    terms = {
        "time": seconds,
        "the risk that one GPU or core falls behind": max(on_lanes + lanes.slow_lane, on_disk) - seconds,
        # Counting the first step's reading again favours plans that start sooner.
        "traffic": CONTENTION * (sum(stages.values()) + first_step),
    } | penalties(schedule, seconds)

    # Start-up is left out of the terms, so that a first call and a second get the same tiling and bits.
    # GPUs start one at a time. If tiles are many and can go to any lane, the early GPUs make up for half.
    startup = machine.startup_seconds
    lost_by_lanes = startup / 2 if schedule.waves > 2 and not schedule.binds_lanes else startup
    # Meanwhile the disk goes on until the cache is full.
    filling_cache = reading.seconds * reading.cache_bytes / max(1, reading.bytes_read)
    with_startup = max(
        on_lanes + max(0.0, lost_by_lanes - waiting), on_disk + max(0.0, startup - filling_cache)
    )
    return Estimate(with_startup + preparing_seconds(problem, machine), stages, lanes.bytes_uploaded, terms)


class _ReadTiming(NamedTuple):
    """How reading one operand holds up the lanes, in seconds."""

    first_step: float  # to read the blocks with which every lane can start
    first_patch: float  # to read all that the first patch needs
    stalls: float  # for which the lanes stand still later on
    taken_from_cores: float  # from each core, by reading that goes on beside the product


def _read_timing(schedule: Schedule, machine: Machine, reading: Reading, side: Side) -> _ReadTiming:
    """Divide the time for reading one operand into the ways in which it delays the lanes."""
    axis, blocks = schedule.axes[side], reading.blocks[side]
    shape = blocks.shape
    # `pass_seconds` reads all `axis.extent` lines once over all of k. The other times are shares of that.
    total = shape.pass_seconds * reading.lines_read[side] / axis.extent
    first_patch = min(total, shape.pass_seconds * max(axis.patch, shape.lines) / axis.extent)
    # If there are more lanes than a patch has tiles, they start on several patches at once.
    first_patches = 1 if blocks.lasts_a_sweep else blocks.open_scopes
    # The first step needs only the first block along k, whose whole length is `extents[1]`.
    first_step = first_patch * shape.depth / schedule.problem.extents[1] * first_patches
    later = max(0.0, total - first_step)

    if is_read_between_steps(schedule, machine, side):
        # The product stands still for all the later reading, which a few threads share.
        return _ReadTiming(first_step, first_patch, later / min(machine.cores, MAX_PARALLEL_COPIES), 0.0)
    stalls = 0.0
    if blocks.buffers:
        # The lanes stand still while those blocks of the next step are read that have no spare buffer.
        # Each scope that is in progress occupies `per_step` buffers with its present step.
        spare_buffers = blocks.buffers - blocks.open_scopes * shape.per_step
        stalls = max(0.0, 1 - spare_buffers / shape.per_step) * later
    share_of_cores = _share_of_cores(schedule.problem.operand(side), machine)
    return _ReadTiming(first_step, first_patch, stalls, (total - stalls) * share_of_cores)


def _share_of_cores(operand: Operand, machine: Machine) -> float:
    """Return the share of the machine's cores that are taken from the product while an operand is read."""
    if operand.layout.medium == "chunks":
        return 1  # Every core decodes.
    return (1 if operand.access.is_cached else _CORE_SHARE_OF_DISK_READ) / machine.cores


def penalties(schedule: Schedule, seconds: float) -> dict[str, float]:
    """Return what is held against a schedule that takes `seconds`, for faults that its time does not show."""
    idle_share = max(0.0, 1 - schedule.tile_count / schedule.lanes)
    tile_seconds = seconds / schedule.waves
    return {
        "idle hardware": seconds * idle_share,
        "small chunks": seconds * small_chunk_penalty(schedule.problem, schedule.chunk_count),
        # The run's time is held against it again, times the share by which a tile overruns the limit.
        "long tiles": seconds * max(0.0, tile_seconds / MAX_TILE_SECONDS - 1),
    }


def small_chunk_penalty(problem: Problem, chunk_count: int) -> float:
    """Return the share of a plan's time that is held against it for leaving its reader many small files."""
    is_too_many = chunk_count > max(_FEW_CHUNKS, problem.result_bytes / _SMALL_CHUNK_BYTES)
    return _SMALL_CHUNK_PENALTY if is_too_many else 0.0
