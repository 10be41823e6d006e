"""Test and measure blockmm on real GPUs, in one report.

Each part runs in a fork, with a fresh CUDA and a time limit, and prints as it goes. So a part that hangs or
breaks its CUDA context costs only its own results.
"""

import argparse
import os
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.comparisons import report, runner
from benchmarks.comparisons.cases import CASES
from benchmarks.comparisons.one_trial import run_trial
from benchmarks.gpu import arithmetic, facts, timings
from benchmarks.gpu.forks import ForkError, in_fork
from blockmm.cli.inventory import describe_inventory, take_inventory

_REHEARSAL_SHRINK = 256


def show_devices(arguments: argparse.Namespace) -> None:
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}")
    print(describe_inventory(take_inventory()))


def run_tests(arguments: argparse.Namespace) -> None:
    """Run the tests that are marked for real GPUs, or in a rehearsal just one of them."""
    # GPU images come with plug-ins of their own, whose warnings would be errors here.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    # The ignored tests import libraries that a GPU image may lack, and use no GPU.
    options = "-p xdist.plugin -p pytest_timeout -p no:cacheprovider -m gpu --quiet --tb short"
    options += " --ignore tests/formats --ignore tests/store --ignore tests/results"
    options += " --ignore tests/matrix --ignore tests/contracts/test_sources.py"
    options += " --ignore tests/contracts/test_views.py"
    # Workers would not inherit the virtual CUDA.
    options += " -n 0 tests/devices/test_cuda.py -k tensors_on_a_card" if arguments.rehearse else " -n 4"
    if code := pytest.main(options.split()):
        sys.exit(int(code))


def compare_file_to_file(arguments: argparse.Namespace) -> None:
    """Run the comparison "gpu", with each trial in a fork, which saves importing torch again."""

    def launch(*trial: object) -> dict:
        return in_fork(partial(run_trial, *trial))

    summary = runner.run_case("gpu", list(CASES["gpu"].contenders), arguments, launch)
    print(report.table("gpu", summary))


# Each part's function and its time limit in seconds.
# The limits, and 4 s of grace for each, add up to under eight minutes. On a disk of 0.5 GB/s, the last
# part's 8.6 GB of inputs and eight results of 4.3 GB take 90 s.
PARTS = {
    "Devices": (show_devices, 15),
    "Assumptions about CUDA": (lambda arguments: facts.confirm(), 45),
    "Timings": (lambda arguments: timings.measure(arguments.shrink), 70),
    "Arithmetic": (lambda arguments: arithmetic.measure(arguments.shrink), 45),
    "Tests": (run_tests, 115),
    "File to file": (compare_file_to_file, 165),
}


def run_part(title: str, arguments: argparse.Namespace) -> bool:
    """Run one of the `PARTS` in a fork, and tell whether it passed within its time."""
    function, seconds = PARTS[title]
    print(f"\n== {title}", flush=True)
    start = time.monotonic()
    try:
        in_fork(partial(function, arguments), seconds)
    except ForkError as error:
        print(f"-- FAILED: {error}", flush=True)
        return False
    print(f"-- passed in {time.monotonic() - start:.0f} s", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="where the temporary matrices go")
    parser.set_defaults(brief=False)
    parser.add_argument("--rehearse", action="store_true", help="on the virtual CUDA, at small sizes")
    arguments = parser.parse_args()
    arguments.shrink = _REHEARSAL_SHRINK if arguments.rehearse else 1
    arguments.rounds = 1 if arguments.rehearse else 2
    cuda = nullcontext()
    if arguments.rehearse:
        from virtual_cuda import AdversarialCuda, VirtualCard

        print("REHEARSAL on the virtual CUDA: no figure below means anything.")
        cuda = AdversarialCuda([VirtualCard()]).installed()

    with cuda:
        if not in_fork(torch.cuda.is_available):
            print(f"{sys.executable} has no torch that sees a GPU")
            sys.exit(2)
        passed = [run_part(title, arguments) for title in PARTS]
    sys.exit(0 if all(passed) else 1)
