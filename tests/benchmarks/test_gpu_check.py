"""The tools that judge the CUDA path: the check for real GPUs, rehearsed, and the simulator."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.check import PARTS
from benchmarks.gpu.forks import ForkError, in_fork
from benchmarks.simulations.job import Case
from benchmarks.simulations.matmul import simulate
from tests.support.helpers import ROOT, child_environment
from virtual_cuda import PacedCuda, VirtualCard
from virtual_cuda.hardware import Hardware


def test_the_rehearsal_passes_beside_a_hostile_pytest_plugin():
    Path("hostile-1.dist-info").mkdir()
    Path("hostile-1.dist-info/METADATA").write_text("Name: hostile\nVersion: 1\n")
    Path("hostile-1.dist-info/entry_points.txt").write_text("[pytest11]\nhostile = hostile\n")
    Path("hostile.py").write_text("raise SystemError('a foreign plug-in was loaded')")
    environment = child_environment(
        PYTHON=sys.executable, PYTHONPATH=str(Path.cwd()), PYTEST_ADDOPTS="--foreign"
    )
    command = [ROOT / "scripts/gpu_check.sh", "report.txt", ".", "--rehearse"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    report = Path("report.txt").read_text()
    assert finished.returncode == 0, report
    assert report.count("-- passed") == len(PARTS)
    for topic in (
        "1 passed",
        "context on",
        "pinning",
        "upload",
        "bf16",
        "int8",
        "float64",
        "strassen=2",
        "fp64-emulated",
        "CUBLAS_EMULATE",
        "topk",
        "threshold",
    ):
        assert topic in report


def test_the_parts_fit_eight_minutes_and_one_that_hangs_is_ended():
    assert sum(seconds + 4 for _, seconds in PARTS.values()) < 8 * 60
    with pytest.raises(ForkError, match="took over"):
        in_fork(lambda: time.sleep(100), 0.2)


@pytest.mark.parametrize(("dtype", "on_disk"), [("float32", True), ("bfloat16", False), ("int8", False)])
def test_the_simulator_runs_matmul_and_charges_its_start(dtype, on_disk):
    hardware = replace(Hardware(), context_seconds=0.2)
    found = simulate(Case((1001, 3001, 1001), dtype, on_disk=on_disk, gpus=2, hardware=hardware))
    assert found["floor_seconds"] < found["wall_seconds"]
    assert (0.4 if on_disk else 0) < found["startup_seconds"] < found["wall_seconds"]
    assert 0 < found["pinned_bytes"] <= 2 * 300e6
    assert found["odd_products"] == 0


def test_the_simulator_slows_odd_pitches_and_lets_no_kernel_overtake():
    def seconds_until_a_small_kernel_ends(side, pitch):
        with PacedCuda([VirtualCard()], replace(Hardware(), context_seconds=0)).installed():
            a, out = (
                torch.empty(side, pitch, dtype=t, device="cuda:0")[:, :side]
                for t in (torch.bfloat16, torch.float32)
            )
            start, other, end = time.perf_counter(), torch.cuda.Stream("cuda:0"), torch.cuda.Event()
            torch.addmm(out, a, a, out_dtype=torch.float32, out=out)
            torch.cuda.set_stream(other)
            out[:1, :1].zero_()
            end.record(other)
            return end.time - start

    # These are times that the simulator has booked, and nothing waits for them.
    attainable = 2 * 40_000**3 / (0.75 * 59.5e12)
    assert seconds_until_a_small_kernel_ends(40_000, 40_000) == pytest.approx(attainable, rel=0.2)
    for side, pitch in ((40_000, 40_001), (40_001, 40_008)):
        assert seconds_until_a_small_kernel_ends(side, pitch) == pytest.approx(2.5 * attainable, rel=0.2)
