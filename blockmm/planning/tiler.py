"""Pick the tiling and the reading with the least predicted time."""

import math
from dataclasses import replace
from typing import NamedTuple

from blockmm.errors import BudgetError
from blockmm.geometry import ceil_div
from blockmm.planning import cost
from blockmm.planning.candidates import smallest_tiling, tilings
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import lane_memory, plan_readers, smaller_shapes, usable
from blockmm.planning.plan import LaneShape, Plan, Readers, Reading, Tiling
from blockmm.planning.problem import Problem
from blockmm.planning.reading import least_read_seconds, readings
from blockmm.units import format_bytes, format_shape

_MOST_TILINGS_READ = 400  # bounds the time to plan


class _Fit(NamedTuple):
    """A tiling, laid onto the machine's lanes."""

    tiling: Tiling
    shapes: tuple[LaneShape, ...]
    lane_cost: cost.LaneCost
    device_bytes: int
    fixed_host_bytes: int  # everything but the cache
    open_spans: int


def make_plan(problem: Problem, machine: Machine) -> Plan:
    """Branch and bound: readings, which are many, are tried only for tilings that could still win."""
    readers = plan_readers(problem, machine)
    bounded = []
    for tiling in [*tilings(problem, machine), smallest_tiling(problem, machine)]:
        fit = _fit(problem, machine, tiling, readers)
        if fit and (cache := usable(machine.host_memory) - fit.fixed_host_bytes) > 0:
            read_seconds = least_read_seconds(problem, machine, tiling, cache)
            bounded.append((cost.least_score(fit.lane_cost, read_seconds), cache, fit))
    bounded.sort(key=lambda entry: entry[0])

    best: Plan | None = None
    best_score = math.inf
    for tried, (bound, cache, fit) in enumerate(bounded):
        if bound >= best_score or (best and tried > _MOST_TILINGS_READ):
            break
        for reading in readings(problem, machine, fit.tiling, cache):
            estimate = cost.estimate(problem, machine, fit.tiling, fit.lane_cost, reading)
            if estimate.seconds + estimate.penalty < best_score:
                best_score = estimate.seconds + estimate.penalty
                best = _plan(problem, machine, fit, reading, readers)
    if best is None:
        raise _too_small(problem, machine)
    return best


def repeat_plan(problem: Problem, machine: Machine, tiling: Tiling) -> Plan | None:
    """A plan with the given tiling, so that its bits repeat, if that fits the machine."""
    readers = plan_readers(problem, machine)
    if not (fit := _fit(problem, machine, tiling, readers)):
        return None
    ways = readings(problem, machine, tiling, usable(machine.host_memory) - fit.fixed_host_bytes)
    plans = (_plan(problem, machine, fit, reading, readers) for reading in ways)
    return min(plans, key=lambda plan: plan.seconds + plan.estimate.penalty, default=None)


def _plan(problem: Problem, machine: Machine, fit: _Fit, reading: Reading, readers: Readers) -> Plan:
    return Plan(
        problem=problem,
        machine=machine,
        tiling=fit.tiling,
        lanes=fit.shapes,
        reading=reading,
        readers=readers,
        estimate=cost.estimate(problem, machine, fit.tiling, fit.lane_cost, reading),
        host_bytes=machine.reserved_bytes + fit.fixed_host_bytes + reading.cache_bytes,
        device_bytes=fit.device_bytes,
        open_spans=fit.open_spans,
    )


def _fit(problem: Problem, machine: Machine, tiling: Tiling, readers: Readers) -> _Fit | None:
    fitted: dict[tuple[str, int], tuple[LaneShape, int, int]] = {}
    for lane in machine.lanes:
        if (lane.model, lane.memory) not in fitted:
            if not (largest := _largest_shape(problem, tiling, lane)):
                return None
            fitted[lane.model, lane.memory] = largest
    shapes, device_bytes, host_bytes = zip(
        *(fitted[lane.model, lane.memory] for lane in machine.lanes), strict=True
    )
    if tiling.shape not in shapes or any(shape.resident != tiling.shape.resident for shape in shapes):
        return None

    rows, depth, columns = problem.extents
    spans = ceil_div(depth, tiling.span)
    open_spans = min(spans, ceil_div(len(shapes), math.prod(tiling.patch)) + 1)
    sums = (open_spans + 1) * rows * columns * problem.kernel.accumulator_bytes if spans > 1 else 0
    lane_cost = cost.lane_cost(problem, machine, tiling, shapes, sum(host_bytes))
    fixed_bytes = sum(host_bytes) + sums + readers.scratch_bytes
    return _Fit(tiling, shapes, lane_cost, max(device_bytes), fixed_bytes, open_spans)


def _largest_shape(problem: Problem, tiling: Tiling, lane: Processor) -> tuple[LaneShape, int, int] | None:
    for shape in smaller_shapes(problem, tiling.shape, tiling.chunks):
        memory = lane_memory(problem, shape, lane)
        if memory.device_bytes <= usable(lane.memory):
            return shape, memory.device_bytes, memory.host_bytes
    return None


def _too_small(problem: Problem, machine: Machine) -> BudgetError:
    """Name the budget that is too small, and the least that works."""
    tiling = smallest_tiling(problem, machine)
    hint = ""
    if problem.forced_tile:
        hint = " with this tile"
    elif problem.output.chunks and problem.selection.is_dense:
        hint = f" with result chunks of {format_shape(problem.output.chunks)}"
    for name, operand in (("A", problem.a), ("B", problem.b)):
        chunk_bytes = math.prod(operand.storage.chunk) * operand.item_bytes
        if operand.storage.medium == "chunks" and chunk_bytes * 8 > machine.host_memory:
            hint = f", since one chunk of {name} is {format_bytes(chunk_bytes)} and must be decoded whole"

    def refusal(option: str, given: int, least: int) -> BudgetError:
        return BudgetError(
            f"{option} is {format_bytes(given)}, which is too small{hint}: "
            f"the least that works is {format_bytes(least, at_least=True)}"
        )

    for lane in machine.lanes:
        needed = lane_memory(problem, tiling.shape, lane).device_bytes
        if needed > usable(lane.memory) and not (lane.on_host and lane.memory >= machine.host_memory):
            return refusal(f"device_memory on {lane.name}", lane.memory, needed * 14 // 13 + 1)

    least = max(1024, machine.host_memory)
    while True:
        least += least // 32
        lanes = tuple(replace(lane, memory=least) if lane.on_host else lane for lane in machine.lanes)
        larger = replace(machine, host_memory=least, lanes=lanes)
        if repeat_plan(problem, larger, smallest_tiling(problem, larger)):
            return refusal(
                "host_memory", machine.host_memory + machine.reserved_bytes, least + machine.reserved_bytes
            )
