"""Correct the record of hardware by what a run has shown."""

from collections import Counter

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

_NOISE = 1.1  # a smaller change is not recorded, so that plans stay as they are
_LEAST_GAIN = 0.1  # so that one stalled run cannot make later plans absurd
_LIMITING_SHARE = 0.6  # of the run
_LEAST_SHARE_OF_READING = 0.25
_LEAST_SIDE = 256  # thinner products are bound by memory
_SLOWER_WHILE_STARTING = 1.5


def card_name(uuid: str) -> str:
    return f"card {uuid}"


def learn_lanes(product: Product, plan: LocalPlan, tally: Tally, seconds: float, cpu_seconds: float) -> None:
    """Correct the rates of the devices after a run, in which this process ran for `cpu_seconds`."""
    lanes = plan.machine.lanes
    if all(lane.traits == CPU for lane in lanes):
        _learn_processor(product, plan, tally, seconds, cpu_seconds)
        return
    # Lanes that share a GPU have other names, and say nothing about all of it.
    for lane in (lane for lane in lanes if lane.uuid and lane.name in tally.tiles_by_lane):
        busy, modelled, name = tally.busy[lane.name], tally.modelled[lane.name], card_name(lane.uuid)
        multiplying, uploading = busy.get("multiply", 0.0), busy.get("upload", 0.0)
        if (
            unit := _unit_shown(product, plan, lane)
        ) and TUNING.min_seconds_to_measure <= multiplying <= seconds:
            _correct(name, unit, lane.rates[unit], modelled["multiply"] / multiplying, not lane.is_busy)
        if TUNING.min_seconds_to_measure / 4 <= uploading <= seconds:
            _correct(name, "link", lane.link_rate, modelled["upload"] / uploading, not lane.is_busy)


def _learn_processor(
    product: Product, plan: LocalPlan, tally: Tally, seconds: float, cpu_seconds: float
) -> None:
    """Correct the CPU's rate, from all of its lanes together."""
    machine, names = plan.machine, list(tally.tiles_by_lane)
    unit = _unit_shown(product, plan, machine.fastest)
    multiplying = sum(tally.busy[name].get("multiply", 0.0) for name in names) / len(machine.lanes)
    if not unit or not TUNING.min_seconds_to_measure <= multiplying <= seconds:
        return
    gain = sum(tally.modelled[name]["multiply"] for name in names) / len(machine.lanes) / multiplying
    # Decoding takes its cores from the product, and so do other programs.
    decodes = any(plan.problem.operand(side).layout.medium == "chunks" for side in SIDES)
    had_cores = host.had_cores(cpu_seconds, machine.cores * multiplying)
    is_undisturbed = multiplying >= _LIMITING_SHARE * seconds and had_cores and not decodes
    rate = sum(lane.rates[unit] for lane in machine.lanes)
    _correct(processor_name(machine.cores), unit, rate, gain, is_undisturbed)


def _unit_shown(product: Product, plan: LocalPlan, lane: Processor) -> str | None:
    """Return the lane's unit whose rate the run shows, if its time went on plain, large products."""
    kernel, unit = product.kernel, product.kernel.unit(lane)
    return unit if kernel.traits.shows_rate and unit in lane.rates and min(plan.tile) >= _LEAST_SIDE else None


def learn_storage(product: Product, plan: LocalPlan, figures: Counter[str], seconds: float) -> None:
    problem, machine = plan.problem, plan.machine
    # By part and fact of the record: the rate that was planned with, and the time that it gave.
    reads: dict[tuple[str, str], tuple[float, float]] = {}
    done = figures["bytes_read"] / max(1, plan.reading.bytes_read)
    for side in SIDES:
        operand, name = problem.operand(side), disks.reading_name(stored_source(product.streamed(side)))
        if name and not operand.access.is_cached:
            passes = plan.reading.lines_read[side] / plan.schedule.axes[side].extent
            time = done * passes * plan.reading.blocks[side].cut.pass_seconds
            reads[name, "read"] = best_rate(operand, machine), time + reads.get((name, "read"), (0, 0))[1]
    writes = {}
    written = disks.writing_name(product.form.destination)
    # Time that goes on adding up ranges of k, or on selecting, is not the disk's.
    if written and not plan.is_split_k and figures["bytes_written"] >= TUNING.min_bytes_to_measure:
        done = figures["bytes_written"] / max(1, plan.bytes_written)
        if plan.bytes_written >= problem.sums_bytes / 4:
            writes[written] = machine.write_rate, done * plan.estimate.stage_seconds["write"]

    # On a disk that reads and writes at once, each took longer than it would have alone.
    is_shared = problem.reads_from_disk
    alone = (
        figures["disk"] / max(figures["read"] + figures["write"], TUNING.min_seconds_to_measure)
        if is_shared
        else 1
    )
    # While cards start, the few that write leave the disk idle between their files.
    expected = sum(time for _, time in (*reads.values(), *writes.values()))
    is_starting = any(lane.startup_seconds for lane in machine.lanes)
    is_excused = is_starting and figures["disk"] < _SLOWER_WHILE_STARTING * expected
    for stage, planned in (("read", reads), ("write", writes)):
        total, measured = sum(time for _, time in planned.values()), alone * figures[stage]
        is_limiting = figures["disk" if is_shared else stage] >= _LIMITING_SHARE * seconds
        for (part, fact), (rate, time) in planned.items():
            if measured >= TUNING.min_seconds_to_measure and time >= _LEAST_SHARE_OF_READING * total > 0:
                _correct(part, fact, rate, total / measured, is_limiting and not is_excused)


def _correct(part: str, fact: str, rate: float, gain: float, is_undisturbed: bool) -> None:
    """A stage that may have been held up by others shows only how fast it is at least."""
    if gain > _NOISE or (is_undisturbed and 0 < gain < 1 / _NOISE):
        calibration_cache.remember(part, {fact: rate * max(gain, _LEAST_GAIN)})
