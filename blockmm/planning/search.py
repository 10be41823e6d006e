"""Find the plan with the best score, in a small fraction of the time that the run will take.

The search is branch and bound over three choices, each of which is looked into only if it could still win:

1. The sides of a tile (`tile_sides.py`), taken in the order of a lower bound on their score (`bound.py`).
2. A tiling with those sides (`candidates.py`), and its schedules (`schedules.py`).
3. A way to read the operands for such a schedule (`reading.py`).

`fitting.py` sizes the buffers of each choice, and `estimate.py` gives its score.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from blockmm.planning.bound import Bounds, max_read_seconds
from blockmm.planning.candidates import tilings
from blockmm.planning.fitting import budget_error, fit_lanes, smallest_plan, with_best_reading
from blockmm.planning.machine import Machine
from blockmm.planning.plan import LocalPlan
from blockmm.planning.problem import Problem
from blockmm.planning.schedules import OperandStationary, Schedule, SplitK, schedules
from blockmm.planning.tile_sides import tile_sides
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes, format_seconds

# A plan replaces the best so far only if it lowers the score by this share, so that near ties are skipped.
MIN_GAIN = 0.002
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
    frugal = problem.without_partial_windows()
    if frugal != problem:
        return make_plan(frugal, *machines)
    raise budget_error(problem, machines[0])


def runners_up(plan: LocalPlan) -> Iterator[str]:
    """Describe the best other tiles for each kind of schedule, and the term on which they lose most."""
    rows, _, columns = plan.tile
    for kind in (Schedule, OperandStationary, SplitK):

        def is_rival(schedule: Schedule, kind: type = kind) -> bool:
            shape = schedule.tiling.shape
            return type(schedule) is kind and (shape.rows, shape.columns) != (rows, columns)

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
    """Return the best plan whose schedule `is_wanted`, or None if no such plan fits the budgets."""
    bounds = [Bounds(problem, machine) for machine in machines]
    ranked = sorted(
        (bounds[index].min_score(*sides), index, sides)
        for index, machine in enumerate(machines)
        for sides in tile_sides(problem, machine)
    )
    best = None
    to_beat = math.inf
    tried = 0
    for min_score, index, sides in ranked:
        machine = machines[index]
        if min_score >= to_beat:
            break
        if best and tried > _max_schedules(machine, to_beat):
            break
        for tiling in tilings(problem, machine, *sides):
            wanted = list(filter(is_wanted, schedules(problem, tiling, len(machine.lanes))))
            tried += len(wanted)
            if plan := _best_of_tiling(wanted, machine, bounds[index], to_beat):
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
    max_seconds = max_read_seconds(candidates[0], lanes.times, to_beat)
    for schedule in candidates:
        patch_rows, patch_columns = schedule.axes["a"].patch, schedule.axes["b"].patch
        if bounds.min_read_seconds(patch_rows, patch_columns, lanes.max_kept_bytes) >= max_seconds:
            continue
        plan = with_best_reading(schedule, machine, lanes, max_seconds)
        if plan and plan.estimate.score < to_beat:
            best = plan
            to_beat = plan.estimate.score * (1 - MIN_GAIN)
            max_seconds = max_read_seconds(schedule, lanes.times, to_beat)
    return best
