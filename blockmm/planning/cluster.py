"""Cut a product into tasks for a cluster. Each task is then planned and tiled by the worker that runs it.

A task is a rectangle of C = A B over a range of the summed dimension k, whose length is its *depth*. If k is
*split*, each task is all of C over a part of k. A problem's `form` is the kind of result that is stored.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from blockmm.planning.cost import arithmetic_seconds
from blockmm.planning.estimate import MAX_TILE_SECONDS
from blockmm.planning.machine import Machine
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.planning.problem import Chunks, Problem
from blockmm.planning.schedules import cut_into_tiles
from blockmm.planning.search import make_plan
from blockmm.util.geometry import Tile, ceil_div, round_up
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_count, format_seconds, format_shape

_MAX_TASKS = 4096
_TASKS_PER_WORKER = 4  # so that unequal workers finish together
# k is split only if it is so many times as long as C's sides, and the memory holds so many copies of C.
_MIN_DEPTH_RATIO_TO_SPLIT = 8
_MIN_COPIES_TO_SPLIT = 8


@dataclass(frozen=True, repr=False)
class ClusterPlan(Plan):
    """A plan whose `tiles` are tasks. Its figures are the first task's, scaled to the whole product."""

    task: tuple[int, int, int]  # rows, depth and columns
    task_plan: LocalPlan  # for the first task, on the worker with the least memory
    workers: tuple[Machine, ...]

    def tiles(self) -> Iterator[Tile]:
        return cut_into_tiles(self.problem, self.problem.region, self.task)

    def __repr__(self) -> str:
        tasks = f"{format_count(sum(1 for _ in self.tiles()), 'task')} of {format_shape(self.task)}"
        workers = format_count(len(self.workers), "worker")
        lines = [
            *(f"operands {remark}" for remark in self.remarks),
            f"cluster  {tasks} on {workers}; {self.describe_traffic()}; about {format_seconds(self.seconds)}",
            "Each task:",
            repr(self.task_plan),
        ]
        if self.advice:
            lines.append(f"advice   {self.advice}")
        return "\n".join(lines)


def plan_cluster(problem: Problem, workers: Sequence[Machine], client_memory: int) -> ClusterPlan:
    """Plan a product for these workers. Where k is split, the client adds up the sums in `client_memory`."""
    smallest = min(workers, key=lambda worker: worker.host_memory)
    is_split_k = _should_split_k(problem, min(smallest.host_memory, client_memory))
    task_count = _task_count(arithmetic_seconds(problem, smallest), len(workers))
    rows, depth, columns = _task_sides(problem, task_count, is_split_k)

    region = problem.region
    first = Tile(region.rows[:rows], region.columns[:columns], region.depth[:depth])
    # The first task lies on the diagonal, where A and B can share blocks. In a full grid most tasks do
    # not, and this task's figures stand for them all.
    is_typical = problem.coverage.is_triangular or is_split_k
    same_source = problem.same_source and first.rows == first.columns and is_typical
    task = replace(problem, region=first, same_source=same_source, has_saved_sums=False, preparing_bytes=0)
    task_plan = make_plan(task, smallest)

    scale = problem.work(region) / max(1, problem.work(first))
    # Tasks at the edges are smaller, so a tenth of a round too much is not counted as another round.
    rounds = math.ceil(scale / len(workers) - 0.1)
    figures: dict[str, Any] = task_plan.as_dict() | {
        "shape": region.box.shape,
        "tile_count": round(task_plan.tile_count * scale),
        "devices": tuple(lane.name for worker in workers for lane in worker.lanes),
        "bytes_read": problem.preparing_bytes + int(task_plan.bytes_read * scale),
        "bytes_uploaded": int(task_plan.bytes_uploaded * scale),
        "bytes_written": problem.result_bytes,
        "seconds": task_plan.seconds * rounds,
    }
    row_unit, column_unit = _task_grid(problem, task_plan.chunks)
    return ClusterPlan(
        **figures,
        problem=problem,
        tiling=task_plan.tiling,
        host_budget=task_plan.host_budget,
        is_split_k=is_split_k,
        task=(round_up(rows, row_unit), depth, round_up(columns, column_unit)),
        task_plan=task_plan,
        workers=tuple(workers),
    )


def _should_split_k(problem: Problem, host_memory: int) -> bool:
    """Return whether each task should be all of C over a range of k, which reads every operand only once."""
    if problem.has_saved_sums:
        return True  # An earlier run split k, and this one adds to its sums.
    rows, depth, columns = problem.extents
    is_deep = depth >= _MIN_DEPTH_RATIO_TO_SPLIT * max(rows, columns)
    has_room = _MIN_COPIES_TO_SPLIT * problem.sums_bytes <= host_memory
    # A form that `needs_vectors` reads whole rows of A and columns of B, so each task must have all of k.
    return is_deep and has_room and not problem.form.needs_vectors


def _task_count(seconds: float, workers: int) -> int:
    """Return the number of tasks for arithmetic that would take one worker so many seconds."""
    seconds_per_worker = seconds / workers
    # Tasks should be long beside the scheduler's delay, but short enough that losing one costs little.
    wanted = min(_TASKS_PER_WORKER, seconds_per_worker / TUNING.min_task_seconds)
    # A task aims at half of the longest time that a tile should take, as a margin for this rough estimate.
    tasks_per_worker = max(1, wanted, 2 * seconds_per_worker / MAX_TILE_SECONDS)
    return min(_MAX_TASKS, math.ceil(tasks_per_worker) * workers)


def _task_sides(problem: Problem, task_count: int, is_split_k: bool) -> tuple[int, int, int]:
    """Return the (rows, depth, columns) that cut a product into about so many tasks."""
    rows, depth, columns = problem.extents
    if is_split_k:
        return rows, ceil_div(depth, task_count), columns
    if problem.coverage.is_triangular:
        # Only about `share` of an n × n grid lies in the computed triangle, so n² × share is the task count.
        side = ceil_div(rows, math.ceil(math.sqrt(task_count / problem.coverage.share)))
        return side, depth, side
    if problem.form.needs_whole_rows:
        return ceil_div(rows, task_count), depth, columns
    # A task reads in proportion to the sum of its sides, so take the grid whose tasks are nearest to square.
    divisors = [count for count in range(1, task_count + 1) if task_count % count == 0]
    down = min(divisors, key=lambda down: rows / down + columns * down / task_count)
    return ceil_div(rows, down), depth, ceil_div(columns, task_count // down)


def _task_grid(problem: Problem, chunks: Chunks) -> tuple[int, int]:
    """Return the numbers of which a task's sides must be multiples, so that no two tasks share a chunk."""
    row_unit, column_unit = problem.form.tile_grid(chunks)
    # Even if the form lets tiles start at any row, all the rows of a stored chunk must go to one task.
    row_unit = math.lcm(row_unit, chunks[0])
    if problem.coverage.is_triangular:
        column_unit = math.lcm(row_unit, column_unit)  # A task on the diagonal must be square.
    return row_unit, column_unit
