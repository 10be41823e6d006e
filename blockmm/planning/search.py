"""Find the plan with the best score, in a small fraction of the time that the run will take.

A plan's *score* is its predicted time plus penalties. C is cut into *tiles*, for *lanes* that are each a
pipeline on one device. A *tiling* adds how the summed dimension is cut, and a *schedule* orders the tiles.

The search is branch and bound over three choices, each of which is looked into only if it could still win:

1. The sides of a tile (`tile_sides.py`), taken in the order of a lower bound on their score (`bound.py`).
2. A tiling with those sides (`candidates.py`), and its schedules (`schedules.py`).
3. A way to read the operands for such a schedule (`reading.py`).

`fitting.py` sizes the buffers of each choice, and `estimate.py` gives its score. The number of schedules that
are tried is limited by the length of the run, so a short run may get a plan that is only nearly the best.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from blockmm.planning.bound import Bounds, max_read_seconds
from blockmm.planning.candidates import tilings
from blockmm.planning.fitting import budget_error, fit_lanes, smallest_plan, with_best_reading
from blockmm.planning.machine import Machine
from blockmm.planning.plan import LocalPlan
from blockmm.planning.problem import Problem
from blockmm.planning.schedules import OperandStationary, Schedule, SplitK, schedules
from blockmm.planning.strips import result_chunks
from blockmm.planning.tile_sides import tile_sides
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_seconds

# A plan replaces the best so far only if it lowers the score by this share, so that near ties are skipped.
MIN_GAIN = 0.002
# A tile loses its turn if its bound rises by this share. Smaller corrections would only reorder near ties.
_MIN_RISE_TO_POSTPONE = 0.03
# Each machine gets so many tries even if the others, whose bounds may be looser, have used up the rest.
_MIN_SCHEDULES_PER_MACHINE = 8
# For each second that the run will take, so many more schedules may be tried, at about 0.1 ms each. The bound
# for a CPU is tighter, so that fewer are needed there.
_SCHEDULES_PER_SECOND_ON_GPU = 150
_SCHEDULES_PER_SECOND_ON_CPU = 60


def make_plan(problem: Problem, *machines: Machine) -> LocalPlan:
    """Return the best plan on any of `machines`, or raise a `BudgetError` that says what would be enough.

    The machines are ways to divide the same hardware into lanes. The first needs the least memory.
    """
    plan = _search(problem, machines) or smallest_plan(problem, machines[0])
    if plan:
        return plan
    # Mapping whole stored rows for a part of each takes more memory than copying that part. Try without it.
    frugal = problem.without_partial_windows()
    if frugal != problem:
        return make_plan(frugal, *machines)
    raise budget_error(problem, machines[0])


def runners_up(plan: LocalPlan) -> Iterator[str]:
    """Describe the best other tiles for each kind of schedule, and the term on which they lose most."""
    rows, _, columns = plan.tile
    for kind in (Schedule, OperandStationary, SplitK):

        def is_rival(schedule: Schedule, kind: type = kind) -> bool:
            """Accept schedules of this kind with other tiles. The default binds the loop's present `kind`."""
            shape = schedule.tiling.shape
            return type(schedule) is kind and (shape.rows, shape.columns) != (rows, columns)

        if rival := _search(plan.problem, [plan.machine], is_rival):
            losses = {term: value - plan.estimate.terms[term] for term, value in rival.estimate.terms.items()}
            term = max(losses, key=losses.__getitem__)
            yield (
                f"{rival.describe_tiles()}. It would take {format_seconds(rival.seconds)} "
                f"(it {rival.describe_traffic()}): "
                f"it loses {format_seconds(max(0, losses[term]))} on {term}"
            )


class _Sides(NamedTuple):
    """The sides of a tile on one of the machines, as they wait in the search's queue."""

    rank: float  # a lower bound on the score of any plan with these sides, by which the queue is ordered
    machine_index: int
    rows: int
    columns: int
    knows_chunks: bool = False  # whether that bound counts the result's real chunks


def _search(
    problem: Problem,
    machines: Sequence[Machine],
    is_wanted: Callable[[Schedule], bool] = lambda schedule: True,
) -> LocalPlan | None:
    """Return the best plan whose schedule `is_wanted`, or None if no such plan fits the budgets."""
    bounds_by_machine = [Bounds(problem, machine) for machine in machines]
    queue = [
        _Sides(bounds_by_machine[index].min_score(rows, columns), index, rows, columns)
        for index, machine in enumerate(machines)
        for rows, columns in tile_sides(problem, machine)
    ]
    heapq.heapify(queue)

    best = None
    to_beat = math.inf
    tried = [0] * len(machines)  # the number of schedules for each
    while queue and queue[0].rank < to_beat:
        sides = heapq.heappop(queue)
        is_out_of_tries = best and sum(tried) > _max_schedules(machines[0], to_beat)
        if is_out_of_tries and tried[sides.machine_index] >= _MIN_SCHEDULES_PER_MACHINE:
            continue
        machine, bounds = machines[sides.machine_index], bounds_by_machine[sides.machine_index]

        if not sides.knows_chunks:
            # The first bound supposed one chunk for each tile. A large tile is stored in many, each with its
            # cost. Without this correction, such tiles would use up all the tries of a short run.
            chunks = result_chunks(problem, machine, sides.rows, sides.columns)
            if chunks != (problem.chunks or (sides.rows, sides.columns)):
                min_score = bounds.min_score(sides.rows, sides.columns, chunks)
                if min_score >= to_beat or min_score > sides.rank * (1 + _MIN_RISE_TO_POSTPONE):
                    heapq.heappush(queue, sides._replace(rank=min_score, knows_chunks=True))
                    continue

        for tiling in tilings(problem, machine, sides.rows, sides.columns):
            wanted = list(filter(is_wanted, schedules(problem, tiling, len(machine.lanes))))
            tried[sides.machine_index] += len(wanted)
            if plan := _best_of_tiling(wanted, machine, bounds, to_beat):
                best = plan
                to_beat = plan.estimate.score * (1 - MIN_GAIN)
    return best


def _max_schedules(machine: Machine, run_seconds: float) -> float:
    """Return how many schedules are worth trying for a run of this length."""
    per_second = _SCHEDULES_PER_SECOND_ON_CPU if machine.is_synchronous else _SCHEDULES_PER_SECOND_ON_GPU
    return min(TUNING.max_schedules, TUNING.min_schedules + per_second * run_seconds)


def _best_of_tiling(
    candidates: list[Schedule], machine: Machine, bounds: Bounds, to_beat: float
) -> LocalPlan | None:
    """Return the best plan among the schedules of one tiling, if any has a score under `to_beat`."""
    # The schedules differ only in what they read, so they share the lanes' part of the plan.
    lanes = fit_lanes(candidates[0], machine) if candidates else None
    if lanes is None:
        return None
    best = None
    # This is the operand that stays on the devices, or None. A schedule can win only if it reads for less
    # than `max_seconds`, so those whose bound is higher are skipped.
    stationary = [candidates[0].tiling.shape.stationary]
    max_seconds = max_read_seconds(candidates[0], lanes.times, to_beat)
    for schedule in candidates:
        patch_rows, patch_columns = schedule.axes["a"].patch, schedule.axes["b"].patch
        if bounds.min_read_seconds(patch_rows, patch_columns, lanes.free_bytes, stationary) >= max_seconds:
            continue
        plan = with_best_reading(schedule, machine, lanes, max_seconds)
        if plan and plan.estimate.score < to_beat:
            best = plan
            to_beat = plan.estimate.score * (1 - MIN_GAIN)
            max_seconds = max_read_seconds(schedule, lanes.times, to_beat)
    return best
