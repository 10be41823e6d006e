"""Correct the rates in the calibration cache by what a run has shown.

Each stage's busy time is set against the time that the plan's rates gave for the same work. The ratio of the
two, the *gain*, is over 1 if the stage was faster than planned.

The calibration cache keeps measured rates between runs. A *stage* is reading, uploading, multiplying or
writing. A *lane* is one pipeline of work on one device, and a *unit* is a kind of arithmetic, such as "bf16".
A `Tally` has each lane's seconds in each stage: `busy` as measured, and `modelled` as the plan's rates give
them. The limits below are heuristics.
"""

from collections import Counter
from typing import NamedTuple

from blockmm.devices import calibration_cache
from blockmm.kernels.calibration import processor_name
from blockmm.matrix.queries import stored_source
from blockmm.planning.cost import best_rate
from blockmm.planning.machine import CPU, Processor
from blockmm.planning.plan import LocalPlan
from blockmm.product import Product
from blockmm.results.stats import Tally
from blockmm.runtime.hardware import disks
from blockmm.util import host
from blockmm.util.geometry import SIDES
from blockmm.util.tuning import TUNING

_NOISE = 1.1  # A smaller change is not recorded, so that plans stay as they are.
_MIN_GAIN = 0.1  # so that one stalled run cannot make later plans absurd
_LIMITING_SHARE = 0.6  # A stage that was busy for this share of the run is taken to have limited it.
_MIN_SHARE_OF_STAGE = 0.25  # A source with less of the reading time says too little about its own rate.
_MIN_TILE_SIDE = 256  # Thinner products are bound by memory, and do not show the rate of arithmetic.
_SLOWDOWN_WHILE_STARTING = 1.5  # of the disk, which GPUs that were still starting can explain


class _Planned(NamedTuple):
    """A rate that the plan used, and the time that it gave for the bytes which the run really moved."""

    rate: float
    seconds: float


# By a key of the calibration cache, and the name of a rate under it.
_PlannedRates = dict[tuple[str, str], _Planned]


def gpu_cache_key(uuid: str) -> str:
    """Return the key under which the calibration cache has a GPU's rates.

    Return the key under which the calibration cache keeps a GPU's rates.
    """
    return f"card {uuid}"


def update_device_rates(
    product: Product, plan: LocalPlan, tally: Tally, seconds: float, cpu_seconds: float
) -> None:
    """Correct the rates of the devices after a run of `seconds`, in which this process used `cpu_seconds`."""
    if all(lane.traits == CPU for lane in plan.machine.lanes):
        _update_cpu_rate(product, plan, tally, seconds, cpu_seconds)
        return
    for lane in plan.machine.lanes:
        # Lanes that share a GPU have other names in the tally, and say nothing about all of it.
        if lane.uuid and lane.name in tally.tiles_by_lane:
            _update_gpu_rates(lane, _measurable_unit(product, plan, lane), tally, seconds)


def _update_gpu_rates(lane: Processor, unit: str | None, tally: Tally, seconds: float) -> None:
    """Correct a GPU's rate of arithmetic, if `unit` is given, and that of its link to the host.

    A stage counts only if it was busy for long enough to be measured, and for no longer than the run. A GPU
    that another program was using can only have its rates raised.
    """
    key = gpu_cache_key(lane.uuid)
    modelled = tally.modelled[lane.name]
    multiplying = tally.busy[lane.name].get("multiply", 0.0)
    uploading = tally.busy[lane.name].get("upload", 0.0)
    if unit and TUNING.min_seconds_to_measure <= multiplying <= seconds:
        correct_rate(key, unit, lane.rates[unit], modelled["multiply"] / multiplying, not lane.is_busy)
    if TUNING.min_seconds_to_measure / 4 <= uploading <= seconds:
        correct_rate(key, "link", lane.link_rate, modelled["upload"] / uploading, not lane.is_busy)


def _update_cpu_rate(
    product: Product, plan: LocalPlan, tally: Tally, seconds: float, cpu_seconds: float
) -> None:
    """Correct the CPU's rate, from all of its lanes together."""
    machine = plan.machine
    names = list(tally.tiles_by_lane)
    unit = _measurable_unit(product, plan, machine.fastest)
    multiplying = sum(tally.busy[name].get("multiply", 0.0) for name in names) / len(machine.lanes)
    if not unit or not TUNING.min_seconds_to_measure <= multiplying <= seconds:
        return
    modelled = sum(tally.modelled[name]["multiply"] for name in names) / len(machine.lanes)
    # Decoding takes its cores from the product, and so do other programs.
    decodes = any(plan.problem.operand(side).layout.medium == "chunks" for side in SIDES)
    had_cores = host.had_cores(cpu_seconds, machine.cores * multiplying)
    is_undisturbed = multiplying >= _LIMITING_SHARE * seconds and had_cores and not decodes
    rate = sum(lane.rates[unit] for lane in machine.lanes)
    correct_rate(processor_name(machine.cores), unit, rate, modelled / multiplying, is_undisturbed)


def _measurable_unit(product: Product, plan: LocalPlan, lane: Processor) -> str | None:
    """Return the lane's unit whose rate the run shows, if its time went on plain, large products."""
    unit = product.kernel.unit(lane)
    is_plain_and_large = product.kernel.traits.shows_rate and min(plan.tile) >= _MIN_TILE_SIDE
    return unit if is_plain_and_large and unit in lane.rates else None


def update_storage_rates(product: Product, plan: LocalPlan, figures: Counter[str], seconds: float) -> None:
    """Correct the rates of reading and writing, from the `Tally.host_figures` of a run of `seconds`.

    "read" and "write" are the seconds in which any thread did so, and "disk" those in which any did either.
    """
    reads = _planned_reads(product, plan, figures["bytes_read"])
    writes = _planned_writes(product, plan, figures["bytes_written"])
    is_shared = plan.problem.reads_from_disk
    share_alone = 1.0
    if is_shared:
        # On a disk that reads and writes at once, each took longer than it would have alone.
        both = max(figures["read"] + figures["write"], TUNING.min_seconds_to_measure)
        share_alone = figures["disk"] / both
    # While GPUs start, the few that write leave the disk idle between their files.
    expected = sum(planned.seconds for planned in (*reads.values(), *writes.values()))
    had_to_start = plan.machine.startup_seconds > 0
    # A small slowdown in a run that had to start GPUs is not held against the disk.
    is_excused = had_to_start and figures["disk"] < _SLOWDOWN_WHILE_STARTING * expected
    for stage, rates in (("read", reads), ("write", writes)):
        is_limiting = figures["disk" if is_shared else stage] >= _LIMITING_SHARE * seconds
        _correct_stage(rates, share_alone * figures[stage], is_limiting and not is_excused)


def _planned_reads(product: Product, plan: LocalPlan, bytes_read: int) -> _PlannedRates:
    """Return each uncached input's planned rate, and its planned time, scaled to the bytes really read."""
    share_done = bytes_read / max(1, plan.reading.bytes_read)
    reads: _PlannedRates = {}
    for side in SIDES:
        operand = plan.problem.operand(side)
        key = disks.reading_key(stored_source(product.streamed(side)))
        if not key or operand.access.is_cached:
            continue
        # The number of times that the plan reads the whole operand, each of which takes `pass_seconds`.
        passes = plan.reading.lines_read[side] / plan.schedule.axes[side].extent
        seconds = share_done * passes * plan.reading.blocks[side].shape.pass_seconds
        if (key, "read") in reads:  # Both operands are on one disk.
            seconds += reads[key, "read"].seconds
        reads[key, "read"] = _Planned(best_rate(operand, plan.machine), seconds)
    return reads


def _planned_writes(product: Product, plan: LocalPlan, bytes_written: int) -> _PlannedRates:
    """Return the planned rate and time of writing, or nothing if this run says little about the disk."""
    key_and_name = disks.writing_key(product.form.destination)
    # Time that goes on adding up ranges of k, or on selecting, is not the disk's.
    stores_most_sums = not plan.is_split_k and plan.bytes_written >= plan.problem.sums_bytes / 4
    if not key_and_name or not stores_most_sums or bytes_written < TUNING.min_bytes_to_measure:
        return {}
    share_done = bytes_written / max(1, plan.bytes_written)
    return {
        key_and_name: _Planned(plan.machine.write_rate, share_done * plan.estimate.stage_seconds["write"])
    }


def _correct_stage(rates: _PlannedRates, measured_seconds: float, is_undisturbed: bool) -> None:
    """Correct the rates of one stage by the same gain, since only their joint time was measured."""
    total = sum(planned.seconds for planned in rates.values())
    if total <= 0 or measured_seconds < TUNING.min_seconds_to_measure:
        return
    for (key, name), planned in rates.items():
        if planned.seconds >= _MIN_SHARE_OF_STAGE * total:
            correct_rate(key, name, planned.rate, total / measured_seconds, is_undisturbed)


def correct_rate(key: str, name: str, rate: float, gain: float, is_undisturbed: bool) -> None:
    """Store a corrected rate. A stage that others may have held up shows only how fast it is at least."""
    if gain > _NOISE or (is_undisturbed and 0 < gain < 1 / _NOISE):
        calibration_cache.remember(key, {name: rate * max(gain, _MIN_GAIN)})
