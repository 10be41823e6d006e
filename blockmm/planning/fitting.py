"""Complete a schedule into a plan that fits the memory budgets, or say what budget would be enough.

This goes in two stages, so that the search can give up after the first: `fit_lanes` sizes and times the
lanes, and `with_best_reading` gives the host memory that is left to the cache.

A *lane* is a pipeline on one device, and its *shape* gives the sides of its buffers. A *tiling* says how C is
cut into tiles, and a *schedule* puts those in order. A *reading* says how A and B are read and cached. A CPU
lane may instead map a *window* of whole stored rows from a file.
"""

import math
from typing import NamedTuple

from blockmm.errors import BudgetError, HostBudgetError
from blockmm.planning.candidates import smallest_tiling
from blockmm.planning.cost import limiting_stage
from blockmm.planning.estimate import Estimate, estimate
from blockmm.planning.lane_time import LaneTimes, lane_times
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import (
    LaneMemory,
    Readers,
    budget_to_hold,
    lane_memory,
    plan_readers,
    smaller_shapes,
    usable,
)
from blockmm.planning.plan import LocalPlan
from blockmm.planning.problem import Problem
from blockmm.planning.reading import Reading, readings
from blockmm.planning.schedules import LaneShape, Schedule, Tiling, schedules
from blockmm.util.units import format_bytes, format_shape


class FittedLanes(NamedTuple):
    """The part of a plan that does not depend on how the operands are read."""

    shapes: tuple[LaneShape, ...]
    device_bytes: int  # of the lane that needs the most
    host_bytes: int  # of everything but the cache
    free_bytes: int  # of host memory, which the cache may fill
    readers: Readers
    times: LaneTimes


def fit_lanes(schedule: Schedule, machine: Machine) -> FittedLanes | None:
    """Size and time the lanes for a schedule. Return None if their buffers do not fit."""
    planned = schedule.tiling.shape
    # Lanes of the same model and memory are sized only once.
    largest: dict[tuple[str, int], tuple[LaneShape, LaneMemory]] = {}
    shapes, memories = [], []
    for lane in machine.lanes:
        kind = lane.model, lane.memory
        fitted = largest.get(kind) or _largest_shape(schedule, lane)
        if fitted is None:
            return None
        largest[kind] = fitted
        shapes.append(fitted[0])
        memories.append(fitted[1])
    # Some lanes may take tiles in parts. If all had to, a smaller tiling would do the same, and is tried
    # anyway. Nor may a lane lack the room for a stationary operand, which the schedule counts on staying on
    # its device.
    if planned not in shapes or any(shape.stationary != planned.stationary for shape in shapes):
        return None

    readers = plan_readers(schedule.problem, machine)
    lane_bytes = sum(memory.host_bytes for memory in memories)
    host_bytes = lane_bytes + schedule.host_bytes + readers.scratch_bytes
    free_bytes = usable(machine.host_memory) - host_bytes
    if free_bytes < 0:
        return None
    # New buffers cost page faults when they are first touched. Windows are in the page cache already.
    allocated_bytes = lane_bytes - sum(memory.windows for memory in memories)
    times = lane_times(schedule, machine, tuple(shapes), allocated_bytes)
    device_bytes = max(memory.device_bytes for memory in memories)
    return FittedLanes(tuple(shapes), device_bytes, host_bytes, free_bytes, readers, times)


def with_best_reading(
    schedule: Schedule, machine: Machine, lanes: FittedLanes, max_read_seconds: float = math.inf
) -> LocalPlan | None:
    """Complete a plan with the best way to read its operands. Return None if no cache fits.

    Ways that take `max_read_seconds` or more may be passed over.
    """
    timed = (
        (estimate(schedule, machine, lanes.times, reading), reading)
        for reading in readings(schedule, machine, lanes.free_bytes, max_read_seconds)
    )
    best = min(timed, key=lambda pair: pair[0].score, default=None)
    return _assemble(schedule, machine, lanes, *best) if best else None


def plan_for_schedule(schedule: Schedule, machine: Machine) -> LocalPlan | None:
    """Return the best plan with this schedule, if any fits."""
    lanes = fit_lanes(schedule, machine)
    return with_best_reading(schedule, machine, lanes) if lanes else None


def plan_for_tiling(problem: Problem, tiling: Tiling, *machines: Machine) -> LocalPlan | None:
    """Return the best plan with exactly this tiling, so that a run's bits repeat, if one fits any machine."""
    if problem.form.needs_vectors and not tiling.shape.is_fused:
        # The epilogue recomputes entries from whole rows of A and columns of B, so a tile must be one step.
        return None
    plans = [
        plan
        for machine in machines
        for schedule in schedules(problem, tiling, len(machine.lanes))
        if (plan := plan_for_schedule(schedule, machine))
    ]
    if plans:
        return min(plans, key=lambda plan: plan.estimate.score)
    # A window of which only a part is needed takes more memory than a copy of that part. Try without those.
    frugal = problem.without_partial_windows()
    return plan_for_tiling(frugal, tiling, *machines) if frugal != problem else None


def smallest_plan(problem: Problem, machine: Machine) -> LocalPlan | None:
    """Return the plan that needs the least memory, if even that fits."""
    tiling = smallest_tiling(problem, machine)
    if problem.has_saved_sums:
        # An earlier run summed a part of k, and only a schedule that splits k can add to that.
        return plan_for_tiling(problem, tiling, machine)
    # Each patch, a group of tiles that share what is read, is just 1 × 1, so that no lane waits for another
    # in what little memory there is. The tiles go along the rows of C.
    return plan_for_schedule(Schedule(problem, tiling, (1, 1), "a", len(machine.lanes)), machine)


def budget_error(problem: Problem, machine: Machine) -> BudgetError:
    """Return the error for a problem that no plan fits, which names the budget and the least that works."""
    hint = _why_so_much(problem, machine)
    shape = smallest_tiling(problem, machine).shape
    for lane in machine.lanes:
        needed = lane_memory(problem, shape, lane).device_bytes
        if machine.has_own_budget(lane) and needed > usable(lane.memory):
            return BudgetError(
                f"device_memory on {lane.name} is {format_bytes(lane.memory)}, which is too small{hint}: "
                f"the least that works is {format_bytes(budget_to_hold(needed), at_least=True)}"
            )

    # Strips and reads grow with the budget, so there is no formula for the least. Try steps of 3%.
    budget = max(1024, machine.host_memory)
    while True:
        budget += budget // 32
        if smallest_plan(problem, machine.with_host_memory(budget)):
            return HostBudgetError(budget, hint)


def _why_so_much(problem: Problem, machine: Machine) -> str:
    """Return the words for an error that say what keeps the buffers from being smaller, if anything does."""
    for name, operand in (("B", problem.b), ("A", problem.a)):
        # As a rule of thumb, a chunk is to blame if it takes over an eighth of the budget.
        if operand.layout.medium == "chunks" and 8 * operand.chunk_bytes > machine.host_memory:
            size = format_bytes(operand.chunk_bytes)
            return f", since one chunk of {name} is {size} and must be decoded whole"
    if problem.forced_tile:
        return " with this tile"
    # Fixed chunks matter only if they force the sides of a tile to be multiples of theirs.
    if problem.chunks and problem.tile_grid != (1, 1):
        return f" with result chunks of {format_shape(problem.chunks)}"
    return ""


def _largest_shape(schedule: Schedule, lane: Processor) -> tuple[LaneShape, LaneMemory] | None:
    """Return the largest buffers that a lane can hold for a schedule's tiles, with their sizes."""
    for shape in smaller_shapes(schedule.problem, schedule.tiling.shape, schedule.tiling.chunks):
        memory = lane_memory(schedule.problem, shape, lane, schedule.is_split_k)
        if memory.device_bytes <= usable(lane.memory):
            return shape, memory
    return None


def _assemble(
    schedule: Schedule, machine: Machine, lanes: FittedLanes, estimate: Estimate, reading: Reading
) -> LocalPlan:
    """Gather the chosen parts, and the figures that users see, into a plan."""
    problem, tiling = schedule.problem, schedule.tiling
    return LocalPlan(
        shape=problem.region.box.shape,
        tile=(tiling.shape.rows, tiling.shape.depth, tiling.shape.columns),
        tile_count=schedule.tile_count,
        chunks=tiling.chunks,
        devices=tuple(lane.name for lane in machine.lanes),
        host_bytes=machine.reserved_bytes + lanes.host_bytes + reading.cache_bytes,
        device_bytes=lanes.device_bytes,
        bytes_read=problem.preparing_bytes + reading.bytes_read,
        bytes_uploaded=estimate.bytes_uploaded,
        bytes_written=problem.result_bytes,
        seconds=estimate.seconds,
        limited_by=limiting_stage(estimate.stage_seconds),
        problem=problem,
        tiling=tiling,
        host_budget=machine.reserved_bytes + machine.host_memory,
        is_split_k=schedule.is_split_k,
        machine=machine,
        schedule=schedule,
        lanes=lanes.shapes,
        reading=reading,
        readers=lanes.readers,
        estimate=estimate,
    )
