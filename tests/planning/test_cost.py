"""The one function that turns traffic into seconds, against sums that can be done by hand."""

import re
from dataclasses import fields

import pytest

from blockmm.planning.cost import Read, Traffic, arithmetic_seconds, stage_seconds
from blockmm.planning.gpus import describe_machine
from blockmm.planning.machine import Machine
from tests.planning.jobs import GB, cpu_machines, in_page_cache, mixed_machine, problem_of
from tests.support.helpers import ROOT

PROBLEM = problem_of((20_000, 20_000, 20_000), "float64")


@pytest.mark.parametrize(("gpus", "link_rate", "copy_rate"), [(2, 24e9, 30e9), (10, 48e9, 30e9)])
def test_gpus_share_the_work_until_the_host_limits_them(gpus, link_rate, copy_rate):
    machine = describe_machine(f"{gpus}xRTX3080")
    traffic = Traffic(
        reads=(Read(PROBLEM.a, 6 * GB), Read(PROBLEM.b, 3 * GB)),
        copied_bytes=60 * GB,
        uploaded_bytes=48 * GB,
        multiply_seconds=100,
        downloaded_bytes=12 * GB,
        written_bytes=12 * GB,
    )
    seconds = stage_seconds(traffic, machine, machine.fastest)
    assert (seconds.read, seconds.write) == pytest.approx((3, 4))
    expected = {
        "stage": 60e9 / copy_rate,
        "upload": 48e9 / link_rate,
        "multiply": 100 / gpus,
        "download": 12e9 / link_rate,
    }
    assert seconds.lane == pytest.approx(expected)


def test_a_cpu_lane_does_its_work_in_turn_and_only_one_lane_runs_python():
    _, machine = cpu_machines(cores=4, host_memory=GB)

    def seconds(python_seconds):
        traffic = Traffic(copied_bytes=20 * GB, multiply_seconds=9, python_seconds=python_seconds)
        return stage_seconds(traffic, machine, machine.fastest).lane

    assert seconds(python_seconds=1) == pytest.approx({"multiply": (2 + 9 + 1) / 4})
    assert seconds(python_seconds=5) == pytest.approx({"multiply": 5})


@pytest.mark.parametrize("is_cached", [False, True])
def test_longer_runs_are_read_faster_up_to_the_best_rate(is_cached):
    machine = describe_machine("RTX3080")
    operand = (in_page_cache(PROBLEM, machine) if is_cached else PROBLEM).a
    times = [
        stage_seconds(Traffic((Read(operand, 30 * GB, run_bytes),)), machine, machine.fastest).read
        for run_bytes in (*(1 << shift for shift in range(8, 32)), None)
    ]
    assert times == sorted(times, reverse=True)
    assert times[0] > 10 * times[-1]
    assert times[-2:] == pytest.approx([3 if is_cached else 10] * 2, rel=1e-3)


def test_the_speeds_of_unlike_lanes_add_up():
    def speed(machine):
        return 1 / arithmetic_seconds(PROBLEM, machine)

    apart = speed(describe_machine("2xRTX3080")) + speed(describe_machine("A100"))
    assert speed(mixed_machine("2xRTX3080", "A100")) == pytest.approx(apart)


def test_no_other_part_of_the_planner_reads_a_machines_rates():
    rates = "|".join(field.name for field in fields(Machine) if field.name.endswith("_rate"))
    files = (ROOT / "blockmm" / "planning").glob("*.py")
    assert [path.name for path in files if re.search(rf"\.({rates})\b", path.read_text())] == ["cost.py"]
