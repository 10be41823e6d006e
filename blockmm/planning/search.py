"""Pick the tiling, schedule and reading with the best score."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from blockmm.errors import BudgetError, HostBudgetError
from blockmm.planning import cost
from blockmm.planning.bound import score_bound
from blockmm.planning.candidates import smallest_tiling, tile_sides, tilings
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import LaneMemory, Readers, lane_memory, plan_readers, smaller_shapes, usable
from blockmm.planning.plan import LocalPlan
from blockmm.planning.problem import Problem
from blockmm.planning.reading import least_read_seconds, readings
from blockmm.planning.schedules import LaneShape, OperandStationary, Schedule, SplitK, Tiling, schedules
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes, format_seconds, format_shape

# More are weighed for each second of the run, at about 0.1 ms each. A CPU's tighter bound needs fewer.
_SCHEDULES_A_SECOND, _SCHEDULES_A_SECOND_ON_CPU = 150, 60
_NOT_WORTH_FINDING = 0.002  # of the score


def make_plan(problem: Problem, *machines: Machine) -> LocalPlan:
    """Return the best plan on any of `machines`, which are ways to divide the same hardware into lanes.

    The first of them is the one that needs the least memory.
    """
    if plan := _search(problem, machines) or _least_plan(problem, machines[0]):
        return plan
    if (frugal := problem.without_partial_windows()) != problem:
        return make_plan(frugal, *machines)
    raise _too_small(problem, machines[0])


def repeat_plan(problem: Problem, tiling: Tiling, *machines: Machine) -> LocalPlan | None:
    """Return a plan with the given tiling, so that its bits repeat, if that fits one of `machines`."""
    if problem.form.needs_vectors and not tiling.shape.is_fused:
        return None
    plans = (
        _best_plan(schedule, machine)
        for machine in machines
        for schedule in schedules(problem, tiling, len(machine.lanes))
    )
    best = min(filter(None, plans), key=lambda plan: plan.estimate.score, default=None)
    if best is None and (frugal := problem.without_partial_windows()) != problem:
        return repeat_plan(frugal, tiling, *machines)
    return best


def runners_up(plan: LocalPlan) -> Iterator[str]:
    """The best other plan with each schedule, and the term in which it lost most."""
    for kind in (Schedule, OperandStationary, SplitK):

        def is_rival(schedule: Schedule, kind: type = kind) -> bool:
            return type(schedule) is kind and schedule.tiling.shape[:3:2] != plan.tile[::2]

        if rival := _search(plan.problem, [plan.machine], is_rival):
            losses = {term: value - plan.estimate.terms[term] for term, value in rival.estimate.terms.items()}
            term = max(losses, key=losses.__getitem__)
            yield (
                f"{rival.describe_tiles()}. It would take {format_seconds(rival.seconds)}, read "
                f"{format_bytes(rival.bytes_read)} and upload {format_bytes(rival.bytes_uploaded)}: "
                f"it loses {format_seconds(max(0, losses[term]))} on {term}"
            )


def _search(
    problem: Problem,
    machines: Sequence[Machine],
    is_wanted: Callable[[Schedule], bool] = lambda schedule: True,
) -> LocalPlan | None:
    """Branch and bound: a tile's sides, its schedules, and their readings, each only if it could win."""
    best, to_beat, tried = None, math.inf, 0
    a_second = (
        _SCHEDULES_A_SECOND_ON_CPU if machines[0].fastest.traits.is_synchronous else _SCHEDULES_A_SECOND
    )
    ranked = sorted(
        (score_bound(problem, machine, *sides), index, sides)
        for index, machine in enumerate(machines)
        for sides in tile_sides(problem, machine)
    )
    for bound, index, sides in ranked:
        machine = machines[index]
        if bound >= to_beat or (
            best and tried > min(TUNING.max_schedules, TUNING.min_schedules + a_second * to_beat)
        ):
            break
        for tiling in tilings(problem, machine, *sides):
            wanted = list(filter(is_wanted, schedules(problem, tiling, len(machine.lanes))))
            tried += len(wanted)
            # A tiling's schedules differ only in what they read, so they share the lanes' part of the plan.
            lanes = _fit_lanes(wanted[0], machine) if wanted else None
            if lanes is None or cost.most_read_seconds(wanted[0], lanes.times, to_beat) <= 0:
                continue
            for schedule in wanted:
                if plan := _with_best_reading(schedule, machine, lanes, to_beat):
                    best, to_beat = plan, plan.estimate.score * (1 - _NOT_WORTH_FINDING)
    return best


def _least_plan(problem: Problem, machine: Machine) -> LocalPlan | None:
    """With patches of one tile, so that no lane waits for another in what little memory there is."""
    tiling, lanes = smallest_tiling(problem, machine), len(machine.lanes)
    if problem.has_saved_sums:
        return repeat_plan(problem, tiling, machine)
    return _best_plan(Schedule(problem, tiling, (1, 1), "a", lanes), machine)


class _Lanes(NamedTuple):
    """The part of a plan that does not depend on how the operands are read."""

    shapes: tuple[LaneShape, ...]
    device_bytes: int  # of the lane that needs most
    host_bytes: int  # of everything but the cache
    readers: Readers
    times: cost.LaneTimes


def _best_plan(schedule: Schedule, machine: Machine) -> LocalPlan | None:
    lanes = _fit_lanes(schedule, machine)
    return lanes and _with_best_reading(schedule, machine, lanes, math.inf)


def _fit_lanes(schedule: Schedule, machine: Machine) -> _Lanes | None:
    """Size and time the lanes for a schedule. Returns None if their buffers do not fit."""
    problem, tiling = schedule.problem, schedule.tiling
    kinds = {(lane.model, lane.memory): lane for lane in machine.lanes}
    fitted = {kind: _largest_shape(schedule, lane) for kind, lane in kinds.items()}
    lanes = [fit for lane in machine.lanes if (fit := fitted[lane.model, lane.memory])]
    shapes = tuple(shape for shape, _ in lanes)
    if len(lanes) < len(machine.lanes) or tiling.shape not in shapes:
        return None
    if any(shape.stationary != tiling.shape.stationary for shape in shapes):
        return None

    readers = plan_readers(problem, machine)
    lane_bytes = sum(memory.host_bytes for _, memory in lanes)
    host_bytes = lane_bytes + schedule.host_bytes + readers.scratch_bytes
    if host_bytes > usable(machine.host_memory):
        return None
    mapped_bytes = sum(memory.windows for _, memory in lanes)
    times = cost.lane_times(schedule, machine, shapes, lane_bytes - mapped_bytes)
    return _Lanes(shapes, max(memory.device_bytes for _, memory in lanes), host_bytes, readers, times)


def _with_best_reading(
    schedule: Schedule, machine: Machine, lanes: _Lanes, to_beat: float
) -> LocalPlan | None:
    """Complete a plan with the best way to read its operands, if any gives a score under `to_beat`."""
    problem, tiling = schedule.problem, schedule.tiling
    shapes, device_bytes, fixed_bytes, readers, times = lanes
    room = usable(machine.host_memory) - fixed_bytes
    patch = schedule.axes["a"].patch, schedule.axes["b"].patch
    held = room + (device_bytes * len(shapes) if tiling.shape.stationary else 0)
    most_seconds = cost.most_read_seconds(schedule, times, to_beat)
    if least_read_seconds(problem, machine, patch, held) >= most_seconds:
        return None
    timed = (
        (cost.estimate(schedule, machine, times, way), way)
        for way in readings(schedule, machine, room, most_seconds)
    )
    best = min(timed, key=lambda pair: pair[0].score, default=None)
    if best is None or best[0].score >= to_beat:
        return None
    estimate, reading = best
    return LocalPlan(
        shape=problem.region.box.shape,
        tile=tiling.shape[:3],
        tile_count=schedule.tile_count,
        chunks=tiling.chunks,
        devices=tuple(lane.name for lane in machine.lanes),
        host_bytes=machine.reserved_bytes + fixed_bytes + reading.cache_bytes,
        device_bytes=device_bytes,
        bytes_read=problem.preparing_bytes + reading.bytes_read,
        bytes_uploaded=estimate.bytes_uploaded,
        bytes_written=problem.result_bytes,
        seconds=estimate.seconds,
        limited_by=cost.limiting_stage(estimate.stage_seconds),
        problem=problem,
        tiling=tiling,
        host_budget=machine.reserved_bytes + machine.host_memory,
        is_split_k=schedule.is_split_k,
        machine=machine,
        schedule=schedule,
        lanes=shapes,
        reading=reading,
        readers=readers,
        estimate=estimate,
    )


def _largest_shape(schedule: Schedule, lane: Processor) -> tuple[LaneShape, LaneMemory] | None:
    for shape in smaller_shapes(schedule.problem, schedule.tiling.shape, schedule.tiling.chunks):
        memory = lane_memory(schedule.problem, shape, lane, schedule.is_split_k)
        if memory.device_bytes <= usable(lane.memory):
            return shape, memory
    return None


def _too_small(problem: Problem, machine: Machine) -> BudgetError:
    """Which budget is too small, and the least that works."""
    tiling = smallest_tiling(problem, machine)
    hint = ""
    if problem.forced_tile:
        hint = " with this tile"
    elif problem.chunks and problem.form.tile_grid(problem.chunks) != (1, 1):
        hint = f" with result chunks of {format_shape(problem.chunks)}"
    for name, operand in (("A", problem.a), ("B", problem.b)):
        chunk_bytes = math.prod(operand.layout.chunk) * operand.item_bytes
        if operand.layout.medium == "chunks" and chunk_bytes * 8 > machine.host_memory:
            hint = f", since one chunk of {name} is {format_bytes(chunk_bytes)} and must be decoded whole"

    for lane in machine.lanes:
        needed = lane_memory(problem, tiling.shape, lane).device_bytes
        has_own_budget = not lane.traits.shares_host_memory or lane.memory < machine.host_memory
        if has_own_budget and needed > usable(lane.memory):
            return BudgetError(
                f"device_memory on {lane.name} is {format_bytes(lane.memory)}, which is too small{hint}: "
                f"the least that works is {format_bytes(needed * 14 // 13 + 1, at_least=True)}"
            )

    least = max(1024, machine.host_memory)
    while True:
        least += least // 32
        lanes = (
            replace(lane, memory=least) if lane.traits.shares_host_memory else lane for lane in machine.lanes
        )
        if _least_plan(problem, replace(machine, host_memory=least, lanes=tuple(lanes))):
            return HostBudgetError(least, hint)
