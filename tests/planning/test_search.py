"""The search prunes by lower bounds and stops early. Neither may cost it the best plan."""

import math
import os
import random
from dataclasses import replace

import pytest

from blockmm.planning.bound import Bounds, floor_seconds, max_read_seconds
from blockmm.planning.candidates import tilings
from blockmm.planning.fitting import fit_lanes, plan_for_tiling, with_best_reading
from blockmm.planning.gpus import describe_machine
from blockmm.planning.layout import StorageLayout
from blockmm.planning.reading import readings
from blockmm.planning.schedules import schedules
from blockmm.planning.search import MIN_GAIN, make_plan
from blockmm.planning.strips import result_chunks
from blockmm.planning.tile_sides import tile_sides
from blockmm.util.tuning import TUNING
from tests.planning.jobs import GB, MB, cpu_machines, draw_job, in_page_cache, mixed_machine, problem_of

CASES = int(os.environ.get("BLOCKMM_TEST_CASES", "30"))
ROUNDING = 1 + 1e-9


def every_plan(problem, machine, sides):
    """Yield the best plan of every schedule with these tiles, found with no bound, and its lanes."""
    for rows, columns in sides:
        for tiling in tilings(problem, machine, rows, columns):
            of_tiling = list(schedules(problem, tiling, len(machine.lanes)))
            lanes = fit_lanes(of_tiling[0], machine)
            for schedule in of_tiling if lanes else []:
                if plan := with_best_reading(schedule, machine, lanes):
                    yield plan, lanes


def exhaustive_score(problem, machines):
    return min(
        plan.estimate.score
        for machine in machines
        for plan, _ in every_plan(problem, machine, tile_sides(problem, machine))
    )


def assert_bounds_hold(problem, machine, sides):
    bounds, floor = Bounds(problem, machine), floor_seconds(problem, machine)
    plans = list(every_plan(problem, machine, sides))
    for plan, lanes in plans:
        schedule, score, reading = plan.schedule, plan.estimate.score, plan.reading
        rows, _, columns = plan.tile
        assert plan.chunks == result_chunks(problem, machine, rows, columns)
        assert bounds.min_score(rows, columns) <= bounds.min_score(rows, columns, plan.chunks) * ROUNDING
        assert bounds.min_score(rows, columns, plan.chunks) <= score * ROUNDING, plan

        patch = schedule.axes["a"].patch, schedule.axes["b"].patch
        least = bounds.min_read_seconds(*patch, lanes.free_bytes, [plan.tiling.shape.stationary])
        assert least <= reading.seconds * ROUNDING, plan
        assert reading.seconds < max_read_seconds(schedule, lanes.times, score * ROUNDING), plan
        assert reading in readings(schedule, machine, lanes.free_bytes, reading.seconds * ROUNDING + 1e-12)
        # A kernel may have a slightly quicker method for a thin tile than for all of C.
        assert floor <= plan.seconds * 1.01, plan
    return len(plans)


@pytest.mark.parametrize("seed", range(CASES))
def test_every_bound_is_a_lower_bound(seed):
    problem, machines = draw_job(seed)
    checked = 0
    for machine in machines:
        sides = tile_sides(problem, machine)
        some = random.Random(seed).sample(sides, min(3, len(sides)))
        # A bound is nearest to the truth for the tiles that win.
        winner = make_plan(problem, machine).tile[::2]
        checked += assert_bounds_hold(problem, machine, [winner, *some])
    assert checked


HARD_CASES = {
    # The last lines of a triangle are needed by the most patches, and those are the ones that are kept.
    "a triangle that is partly kept": (
        {"sides": (80_000, 40_000, 80_000), "is_symmetric": True},
        replace(describe_machine("2xRTX3080"), host_memory=12 * GB),
        (2048, 2048),
    ),
    # A device holds twice as many entries of it as the host could in the same memory.
    "a stationary operand in bf16": (
        {"sides": (466_487, 515_152, 101), "precision": "bf16"},
        replace(describe_machine("4xRTX3080"), host_memory=8 * GB),
        (5888, 32),
    ),
    # The RTX 3080 has the higher float32 rate, and a fortieth of the A100's float64 rate.
    "unlike GPUs in float64": (
        {"sides": (40_000, 40_000, 40_000), "dtype": "float64"},
        mixed_machine("RTX3080", "A100"),
        (5120, 5120),
    ),
}


@pytest.mark.parametrize("name", HARD_CASES)
def test_the_bounds_hold_in_cases_that_few_drawn_jobs_reach(name):
    description, machine, sides = HARD_CASES[name]
    assert assert_bounds_hold(problem_of(**description), machine, [sides])


def test_the_floor_lets_long_cached_rows_be_mapped_though_all_of_them_exceed_the_budget():
    machine, _ = cpu_machines(cores=8, host_memory=8 * GB, rate=560e9)
    problem = in_page_cache(problem_of((5929, 286_913, 24), "float64"), machine)
    assert floor_seconds(problem, machine) <= make_plan(problem, machine).seconds


@pytest.mark.parametrize("cores", [1, 2, 8])
def test_a_cached_matrix_times_a_vector_is_mapped_in_a_small_budget(cores):
    machine, _ = cpu_machines(cores, 40 * MB, rate=100e9)
    problem = problem_of((50_000, 1024, 1))
    vector = replace(problem.b, layout=StorageLayout("memory", is_zero_copy=True))
    plan = make_plan(replace(in_page_cache(problem, machine), b=vector), machine)
    assert plan.reading.blocks["a"].shape.is_mapped


def has_few_tiles(seed):
    """Return whether a job is quick to search exhaustively."""
    problem, machines = draw_job(seed)
    size = sum(len(tile_sides(problem, machine)) * len(machine.lanes) for machine in machines)
    return size < 8 * CASES


@pytest.mark.parametrize("first_seed", range(0, 10 * CASES, 25))
def test_with_unlimited_tries_the_pruned_search_finds_the_best_plan(monkeypatch, first_seed):
    monkeypatch.setattr(TUNING, "min_schedules", math.inf)
    monkeypatch.setattr(TUNING, "max_schedules", math.inf)
    problem, machines = draw_job(next(filter(has_few_tiles, range(first_seed, first_seed + 100))))
    best = exhaustive_score(problem, machines)
    assert best / ROUNDING <= make_plan(problem, *machines).estimate.score <= best / (1 - MIN_GAIN)


@pytest.mark.parametrize(
    ("sides", "host_memory"),
    [
        ((7447, 27, 39_717), 4 * GB),
        ((20_601, 801, 27_125), 210 * MB),
        ((591, 663, 95_513), 500 * MB),
        ((6887, 29_041, 197), GB),
    ],
    ids=str,
)
@pytest.mark.parametrize("write_rate", [0.3 * GB, GB, 2 * GB, 3 * GB, 4 * GB, 8 * GB], ids="{:.1e}".format)
def test_the_few_tries_of_a_short_run_find_nearly_the_best_plan(monkeypatch, sides, host_memory, write_rate):
    machines = cpu_machines(2, host_memory, write_rate=write_rate)
    problem = in_page_cache(problem_of(sides), machines[0])
    quick = make_plan(problem, *machines)
    monkeypatch.setattr(TUNING, "min_schedules", math.inf)
    monkeypatch.setattr(TUNING, "max_schedules", math.inf)
    assert quick.estimate.score <= 1.03 * make_plan(problem, *machines).estimate.score


@pytest.mark.parametrize("seed", range(6))
def test_a_tiling_is_planned_again_as_it_was_found(seed):
    problem, machines = draw_job(seed)
    found = make_plan(problem, *machines)
    repeated = plan_for_tiling(problem, found.tiling, *machines)
    assert repeated.tiling == found.tiling
    assert repeated.estimate.score <= found.estimate.score * ROUNDING


def test_the_order_of_unlike_lanes_does_not_change_the_prediction():
    machine = replace(describe_machine("2xRTX3080"), write_rate=1e12)
    fast = machine.lanes[0]
    slow = replace(machine.lanes[1], link_rate=fast.link_rate / 20)
    problem = problem_of((40_000, 512, 40_000))
    forwards, backwards = (
        make_plan(problem, replace(machine, lanes=lanes)) for lanes in ((fast, slow), (slow, fast))
    )
    assert forwards.seconds == pytest.approx(backwards.seconds, rel=1e-9)
