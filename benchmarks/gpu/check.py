"""What scripts/gpu_check.sh runs. Each part has a fresh CUDA and a time limit, and prints as it goes."""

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
from benchmarks.comparisons.cases import CASES, take_turn
from benchmarks.gpu import arithmetic, facts, timings
from benchmarks.gpu.forks import ForkError, in_fork
from blockmm.cli.inventory import describe_inventory, take_inventory

_REHEARSAL_SHRINK = 256


def show_devices(arguments: argparse.Namespace) -> None:
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}")
    print(describe_inventory(take_inventory()))


def run_tests(arguments: argparse.Namespace) -> None:
    # GPU images come with plug-ins of their own, whose warnings would be errors here.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    # The ignored tests import libraries that a GPU image may lack, and use no card.
    options = "-p xdist.plugin -p pytest_timeout -p no:cacheprovider -m gpu --quiet --tb short"
    options += " --ignore tests/formats --ignore tests/store --ignore tests/results"
    options += " --ignore tests/contracts/test_sources.py"
    # Workers would not inherit the virtual CUDA.
    options += " -n 0 -k tensors_on_a_card" if arguments.rehearse else " -n 4"
    if code := pytest.main(options.split()):
        sys.exit(int(code))


def compare_file_to_file(arguments: argparse.Namespace) -> None:
    def launch(*trial: object) -> dict:
        return in_fork(partial(take_turn, *trial))

    print(report.table("gpu", runner.run_case("gpu", list(CASES["gpu"].contenders), arguments, launch)))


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="where the temporary matrices go")
    parser.set_defaults(brief=False)
    parser.add_argument("--rehearse", action="store_true", help="on the virtual CUDA, at small sizes")
    arguments = parser.parse_args()
    arguments.shrink, arguments.rounds = (_REHEARSAL_SHRINK, 1) if arguments.rehearse else (1, 2)
    cuda = nullcontext()
    if arguments.rehearse:
        from virtual_cuda import AdversarialCuda, VirtualCard

        print("REHEARSAL on the virtual CUDA: no figure below means anything.")
        cuda = AdversarialCuda([VirtualCard()]).installed()

    failures = 0
    with cuda:
        if not in_fork(torch.cuda.is_available):
            print(f"{sys.executable} has no torch that sees a GPU")
            sys.exit(2)
        for title, (part, seconds) in PARTS.items():
            print(f"\n== {title}", flush=True)
            start = time.monotonic()
            try:
                in_fork(partial(part, arguments), seconds)
                print(f"-- passed in {time.monotonic() - start:.0f} s", flush=True)
            except ForkError as error:
                print(f"-- FAILED: {error}", flush=True)
                failures += 1
    sys.exit(1 if failures else 0)
