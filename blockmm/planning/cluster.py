"""Cut a product into tasks for a cluster. Each task is then tiled by the worker that runs it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from blockmm.planning.cost import LONGEST_TILE_SECONDS
from blockmm.planning.machine import Machine
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.planning.problem import Problem
from blockmm.planning.search import make_plan
from blockmm.util.geometry import Tile, ceil_div, cut, round_up
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes, format_seconds, format_shape

_MOST_TASKS = 4096
_TASKS_PER_WORKER = 4  # so that unequal workers finish together
_DEEP = 8  # k is split only if it is this many times C's sides, and C this many times smaller than memory


@dataclass(frozen=True, repr=False)
class ClusterPlan(Plan):
    task: tuple[int, int, int]  # rows, depth, columns
    task_plan: LocalPlan  # on the smallest worker
    workers: tuple[Machine, ...]

    def tiles(self) -> Iterator[Tile]:
        region = self.problem.region
        for depth in cut(region.depth, self.task[1]) if region.depth else [region.depth]:
            for rows in cut(region.rows, self.task[0]):
                for columns in cut(region.columns, self.task[2]):
                    if self.problem.work(tile := Tile(rows, columns, depth)):
                        yield tile

    def __repr__(self) -> str:
        tasks = f"{sum(1 for _ in self.tiles()):,} tasks of {format_shape(self.task)}"
        moves = f"reads {format_bytes(self.bytes_read)}, uploads {format_bytes(self.bytes_uploaded)}"
        return (
            f"cluster  {tasks} on {len(self.workers)} workers; {moves}, "
            f"about {format_seconds(self.seconds)}\nEach task:\n{self.task_plan!r}"
        ) + (self.advice and f"\nadvice   {self.advice}")


def plan_cluster(problem: Problem, workers: Sequence[Machine], client_memory: int) -> ClusterPlan:
    """Where k is split, the client adds up the tasks' sums."""
    smallest = min(workers, key=lambda worker: worker.host_memory)
    rows, depth, columns = problem.extents
    seconds = problem.kernel.step_seconds(rows, depth, columns, smallest.fastest) / len(smallest.lanes)
    count = min(_TASKS_PER_WORKER * len(workers), seconds / TUNING.min_task_seconds)
    count = max(1, count / len(workers), 2 * seconds / LONGEST_TILE_SECONDS / len(workers))
    count = min(_MOST_TASKS, math.ceil(count) * len(workers))

    has_room = _DEEP * problem.sums_bytes <= min(smallest.host_memory, client_memory)
    is_split_k = problem.has_saved_sums or (
        has_room and depth >= _DEEP * max(rows, columns) and not problem.form.needs_vectors
    )
    if is_split_k:
        sides = rows, ceil_div(depth, count), columns
    elif problem.coverage.is_triangular:
        side = ceil_div(rows, math.ceil(math.sqrt(2 * count)))
        sides = side, depth, side
    else:
        heights = (
            [count] if problem.form.needs_whole_rows else [n for n in range(1, count + 1) if count % n == 0]
        )
        down = min(heights, key=lambda down: rows / down + columns * down / count)
        sides = ceil_div(rows, down), depth, ceil_div(columns, count // down)

    region = problem.region
    first = Tile(region.rows[: sides[0]], region.columns[: sides[2]], region.depth[: sides[1]])
    same_source = (
        problem.same_source and first.rows == first.columns and (problem.coverage.is_triangular or is_split_k)
    )
    task = replace(problem, region=first, same_source=same_source, has_saved_sums=False, preparing_bytes=0)
    plan = make_plan(task, smallest)
    # No two tasks may share a chunk.
    row_unit, column_unit = problem.form.tile_grid(plan.chunks)
    row_unit = math.lcm(row_unit, plan.chunks[0])
    # A task on the diagonal must be square.
    column_unit = math.lcm(row_unit, column_unit) if problem.coverage.is_triangular else column_unit
    tasks = problem.work(region) / max(1, problem.work(first))
    figures: dict[str, Any] = plan.as_dict() | {
        "shape": region.box.shape,
        "tile_count": round(plan.tile_count * tasks),
        "devices": tuple(lane.name for worker in workers for lane in worker.lanes),
        "bytes_read": problem.preparing_bytes + int(plan.bytes_read * tasks),
        "bytes_uploaded": int(plan.bytes_uploaded * tasks),
        "bytes_written": problem.result_bytes,
        # Edge tasks are smaller, so that a tenth of a round over is not another round.
        "seconds": plan.seconds * math.ceil(tasks / len(workers) - 0.1),
    }
    return ClusterPlan(
        **figures,
        problem=problem,
        tiling=plan.tiling,
        host_budget=plan.host_budget,
        is_split_k=is_split_k,
        task=(
            round_up(sides[0], row_unit),
            sides[1],
            round_up(sides[2], column_unit),
        ),
        task_plan=plan,
        workers=tuple(workers),
    )
