"""Cut a product into tasks for a cluster. Each task is then tiled by the worker that runs it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from blockmm.geometry import Tile, ceil_div, cut, round_up
from blockmm.planning.cost import LONGEST_TILE_SECONDS
from blockmm.planning.machine import Machine
from blockmm.planning.memory import alignment
from blockmm.planning.plan import Plan
from blockmm.planning.problem import Problem
from blockmm.planning.tiler import make_plan
from blockmm.units import format_bytes, format_seconds, format_shape

_MOST_TASKS = 4096
_TASKS_PER_WORKER = 4  # so that unequal workers finish together
_SHORTEST_TASK_SECONDS = 5


@dataclass(frozen=True, repr=False)
class ClusterPlan(Plan):
    """The inherited fields describe one task on the smallest worker; the public properties, the whole."""

    whole: Problem
    task: tuple[int, int, int]  # rows, depth, columns
    workers: tuple[Machine, ...]

    def tasks(self) -> Iterator[Tile]:
        region = self.whole.region
        for depth in cut(region.depth, self.task[1]) if region.depth else [region.depth]:
            for rows in cut(region.rows, self.task[0]):
                for columns in cut(region.columns, self.task[2]):
                    if self.whole.work(tile := Tile(rows, columns, depth)):
                        yield tile

    @property
    def _tasks_worth(self) -> float:
        return self.whole.work(self.whole.region) / max(1, self.problem.work(self.problem.region))

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.region.box.shape

    @property
    def tile_count(self) -> int:
        return round(self._task_plan.tile_count * self._tasks_worth)

    @property
    def _task_plan(self) -> Plan:
        return Plan(**{name: getattr(self, name) for name in Plan.__dataclass_fields__})

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(lane.name for worker in self.workers for lane in worker.lanes)

    @property
    def bytes_read(self) -> int:
        return int(self.reading.bytes_read * self._tasks_worth)

    @property
    def bytes_uploaded(self) -> int:
        return int(self.estimate.bytes_uploaded * self._tasks_worth)

    @property
    def bytes_written(self) -> int:
        return self.whole.result_bytes

    @property
    def seconds(self) -> float:
        return self.estimate.seconds * math.ceil(self._tasks_worth / len(self.workers) - 0.1)

    def __repr__(self) -> str:
        tasks = f"{sum(1 for _ in self.tasks()):,} tasks of {format_shape(self.task)}"
        moves = f"reads {format_bytes(self.bytes_read)}, uploads {format_bytes(self.bytes_uploaded)}"
        time = format_seconds(self.seconds)
        return (
            f"cluster  {tasks} on {len(self.workers)} workers; {moves}, about {time}\n"
            f"Each task:\n{self._task_plan!r}"
        )


def plan_cluster(problem: Problem, workers: Sequence[Machine], may_split_depth: bool = True) -> ClusterPlan:
    smallest = min(workers, key=lambda worker: worker.host_memory)
    rows, depth, columns = problem.extents
    lane = smallest.lanes[0]
    seconds = problem.kernel.step_seconds(rows, depth, columns, lane) / len(smallest.lanes)
    count = min(_TASKS_PER_WORKER * len(workers), seconds / _SHORTEST_TASK_SECONDS)
    count = max(1, count / len(workers), 2 * seconds / LONGEST_TILE_SECONDS / len(workers))
    count = min(_MOST_TASKS, math.ceil(count) * len(workers))

    sums_bytes = rows * columns * problem.kernel.accumulator_bytes
    is_deep = depth >= 8 * max(rows, columns) and 8 * sums_bytes <= smallest.host_memory
    if may_split_depth and is_deep and problem.selection.is_dense:
        sides = rows, ceil_div(depth, count), columns
        smallest = replace(smallest, host_memory=smallest.host_memory - sums_bytes)
    elif problem.triangle:
        side = ceil_div(rows, math.ceil(math.sqrt(2 * count)))
        sides = side, depth, side
    else:
        heights = [down for down in range(1, count + 1) if count % down == 0]
        down = (
            count
            if problem.selection.merges_rows
            else min(heights, key=lambda d: rows / d + columns * d / count)
        )
        sides = ceil_div(rows, down), depth, ceil_div(columns, count // down)

    def plan_task(sides: tuple[int, int, int]) -> Plan:
        region = problem.region
        first = Tile(region.rows[: sides[0]], region.columns[: sides[2]], region.depth[: sides[1]])
        return make_plan(
            replace(problem, region=first, same_source=problem.same_source and problem.triangle), smallest
        )

    plan = plan_task(sides)
    # No two tasks may share a chunk.
    row_unit, column_unit = (
        alignment(problem, plan.chunks) if problem.selection.is_dense else (plan.chunks[0], 1)
    )
    task = round_up(sides[0], row_unit), sides[1], round_up(sides[2], column_unit)
    fields = {name: getattr(plan, name) for name in Plan.__dataclass_fields__}
    return ClusterPlan(**fields, whole=problem, task=task, workers=tuple(workers))
