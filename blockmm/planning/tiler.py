"""Pick the tiling and the reading with the least predicted time."""

import math
from dataclasses import replace
from typing import NamedTuple

from blockmm.errors import BudgetError
from blockmm.geometry import ceil_div
from blockmm.planning import cost
from blockmm.planning.candidates import smallest_tiling, tile_sides, tilings
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import lane_memory, plan_readers, smaller_shapes, usable
from blockmm.planning.plan import LaneShape, Plan, Readers, Tiling
from blockmm.planning.problem import Problem
from blockmm.planning.reading import least_read_seconds, readings
from blockmm.planning.rough import rough_score
from blockmm.units import format_bytes, format_shape

# These bound the time that planning takes.
_MOST_TILINGS = 600
_NOT_WORTH_FINDING = 0.002


class _Fit(NamedTuple):
    """A tiling, laid onto the machine's lanes."""

    tiling: Tiling
    shapes: tuple[LaneShape, ...]
    lane_cost: cost.LaneCost
    device_bytes: int
    fixed_host_bytes: int  # everything but the cache
    open_spans: int


def make_plan(problem: Problem, machine: Machine) -> Plan:
    """Branch and bound: a tile's sides, then its tilings, then their readings, each only if it could win."""
    readers = plan_readers(problem, machine)
    best: Plan | None = None
    to_beat = math.inf
    ranked = sorted((rough_score(problem, machine, *sides), sides) for sides in tile_sides(problem, machine))
    fitted = 0
    for bound, sides in ranked:
        if bound >= to_beat * (1 - _NOT_WORTH_FINDING) or (best and fitted > _MOST_TILINGS):
            break
        for tiling in tilings(problem, machine, *sides):
            fitted += 1
            if plan := _best_plan(problem, machine, tiling, readers, to_beat):
                best, to_beat = plan, plan.estimate.score
    best = best or _best_plan(problem, machine, smallest_tiling(problem, machine), readers)
    if best is None:
        raise _too_small(problem, machine)
    return best


def repeat_plan(problem: Problem, machine: Machine, tiling: Tiling) -> Plan | None:
    """A plan with the given tiling, so that its bits repeat, if that fits the machine."""
    return _best_plan(problem, machine, tiling, plan_readers(problem, machine))


def _best_plan(
    problem: Problem, machine: Machine, tiling: Tiling, readers: Readers, to_beat: float = math.inf
) -> Plan | None:
    fit = _fit(problem, machine, tiling, readers)
    if not fit or (cache := usable(machine.host_memory) - fit.fixed_host_bytes) <= 0:
        return None
    patch = tiling.shape.rows * tiling.patch[0], tiling.shape.columns * tiling.patch[1]
    room = cache + fit.device_bytes * len(machine.lanes) * bool(tiling.shape.resident)
    if cost.least_score(fit.lane_cost, least_read_seconds(problem, machine, patch, room)) >= to_beat:
        return None
    ways = readings(problem, machine, tiling, cache)
    costed = [(cost.estimate(problem, machine, tiling, fit.lane_cost, reading), reading) for reading in ways]
    if not costed:
        return None
    estimate, reading = min(costed, key=lambda pair: pair[0].score)
    if estimate.score >= to_beat:
        return None
    return Plan(
        problem=problem,
        machine=machine,
        tiling=fit.tiling,
        lanes=fit.shapes,
        reading=reading,
        readers=readers,
        estimate=estimate,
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
