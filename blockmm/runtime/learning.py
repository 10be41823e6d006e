"""Correct the record of hardware by what a run has shown."""

from collections import Counter

from blockmm import record
from blockmm.geometry import SIDES
from blockmm.kernels.calibration import processor_name
from blockmm.kernels.classical import Classical
from blockmm.kernels.engine import Engine
from blockmm.planning.machine import Processor
from blockmm.planning.plan import LocalPlan
from blockmm.planning.reading import best_rate
from blockmm.planning.timing import shares_disk
from blockmm.product import Product
from blockmm.runtime import volumes
from blockmm.stats import Tally

_LEAST_SECONDS = 0.2  # of a stage
_NOISE = 1.1  # a smaller change is not recorded, so that plans stay as they are
_LEAST_GAIN = 0.1  # so that one stalled run cannot make later plans absurd
_LIMITING_SHARE = 0.6  # of the run
_LEAST_SHARE_OF_READING = 0.25
_LEAST_SIDE = 256  # thinner products are bound by memory
_PROBED_WHEN_BUSY = 1.5
_SLOWER_WHILE_STARTING = 1.5


def card_name(uuid: str) -> str:
    return f"card {uuid}"


def learn_lanes(product: Product, plan: LocalPlan, tally: Tally, seconds: float) -> None:
    kernel = product.kernel
    # The time of other kernels and engines is partly that of their passes over memory.
    is_plain = isinstance(kernel, Classical) and type(kernel.engine(plan.machine.fastest)) is Engine
    # Lanes that share a device have other names, and say nothing about all of it.
    for lane in (lane for lane in plan.machine.lanes if lane.name in tally.tiles_by_lane):
        busy, unit, name = tally.busy[lane.name], kernel.unit(lane), _name_of(lane, plan)
        multiplying, uploading = busy.get("multiply", 0.0), busy.get("upload", 0.0)
        is_telling = is_plain and unit in lane.rates and min(plan.tile) >= _LEAST_SIDE
        if is_telling and _LEAST_SECONDS <= multiplying <= seconds:
            gain = tally.modelled[lane.name]["multiply"] / multiplying
            # On a CPU, decoding takes its cores from the product.
            decodes = any(plan.problem.operand(side).storage.medium == "chunks" for side in SIDES)
            is_undisturbed = not lane.traits.is_synchronous or (
                multiplying >= _LIMITING_SHARE * seconds and not decodes
            )
            _correct(name, unit, lane.rates[unit], gain, is_undisturbed)
            if lane.traits.is_synchronous and gain > _PROBED_WHEN_BUSY:
                record.remember(name, {"probed": None})
        if not lane.traits.shares_host_memory and _LEAST_SECONDS / 4 <= uploading <= seconds:
            _correct(name, "link", lane.link_rate, tally.modelled[lane.name]["upload"] / uploading, True)


def _name_of(lane: Processor, plan: LocalPlan) -> str:
    return card_name(lane.uuid) if lane.uuid else processor_name(plan.machine.threads_per_lane)


def learn_storage(product: Product, plan: LocalPlan, figures: Counter[str], seconds: float) -> None:
    problem, machine = plan.problem, plan.machine
    # By part and fact of the record: the rate that was planned with, and the time that it gave.
    reads: dict[tuple[str, str], tuple[float, float]] = {}
    done = figures["bytes_read"] / max(1, plan.reading.bytes_read)
    for side in SIDES:
        operand, name = problem.operand(side), volumes.reading_name(product.streamed(side).stored)
        if name and not operand.access.is_cached:
            passes = plan.reading.lines_read[side] / plan.schedule.axes[side].extent
            time = done * passes * plan.reading.blocks[side].cut.pass_seconds
            reads[name, "read"] = best_rate(operand, machine), time + reads.get((name, "read"), (0, 0))[1]
    writes = {}
    written = volumes.writing_name(product.form.destination)
    # Time that goes on adding up ranges of k, or on selecting, is not the disk's.
    if written and not plan.is_folded and figures["bytes_written"] >= volumes.LEAST_BYTES:
        done = figures["bytes_written"] / max(1, plan.bytes_written)
        if plan.bytes_written >= problem.sums_bytes / 4:
            writes[written] = machine.write_rate, done * plan.estimate.stage_seconds["write"]

    # On a disk that reads and writes at once, each took longer than it would have alone.
    is_shared = shares_disk(problem)
    alone = figures["disk"] / max(figures["read"] + figures["write"], _LEAST_SECONDS) if is_shared else 1
    # While cards start, the few that write leave the disk idle between their files.
    expected = sum(time for _, time in (*reads.values(), *writes.values()))
    is_starting = any(lane.startup_seconds for lane in machine.lanes)
    is_excused = is_starting and figures["disk"] < _SLOWER_WHILE_STARTING * expected
    for stage, planned in (("read", reads), ("write", writes)):
        total, measured = sum(time for _, time in planned.values()), alone * figures[stage]
        is_limiting = figures["disk" if is_shared else stage] >= _LIMITING_SHARE * seconds
        for (part, fact), (rate, time) in planned.items():
            if measured >= _LEAST_SECONDS and time >= _LEAST_SHARE_OF_READING * total > 0:
                _correct(part, fact, rate, total / measured, is_limiting and not is_excused)


def _correct(part: str, fact: str, rate: float, gain: float, is_undisturbed: bool) -> None:
    """A stage that may have been held up by others shows only how fast it is at least."""
    if gain > _NOISE or (is_undisturbed and 0 < gain < 1 / _NOISE):
        record.remember(part, {fact: rate * max(gain, _LEAST_GAIN)})
