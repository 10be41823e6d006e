"""Run each job at two sizes, each time in a process of its own, and print how its costs grew."""

import argparse
import io
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.growth.jobs import COLUMNS, HOST_MEMORY, JOBS
from benchmarks.inputs import temporary_folder
from benchmarks.trial import resident_bytes
from blockmm.errors import BudgetError

_GROWTH = 10
_WARM_UP_ROWS = 2000
# Growth beyond this is marked. It allows for noise, and for a second read once the input outgrows memory.
_MAX_GROWTH = 2.5 * _GROWTH


class Cost(NamedTuple):
    """What one call took. Its peak memory is counted above that of the idle process."""

    cpu_seconds: float
    bytes_read: float
    peak_bytes: float


def _bytes_read_by_system_calls() -> int:
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def _call_quietly(name: str, x: Path):
    with (
        tempfile.TemporaryDirectory(dir=x.parent) as out,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        return JOBS[name].call(x, Path(out))


def _measure(name: str, warm_up: Path, x: Path) -> Cost:
    """Run a job on the file `x`, after a first run on a tiny file has loaded its libraries."""
    _call_quietly(name, warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of resident memory.
    idle_bytes = resident_bytes("VmRSS")
    read_before = _bytes_read_by_system_calls()
    started = time.process_time()
    result = _call_quietly(name, x)
    cpu_seconds = time.process_time() - started
    # The system does not count what is read through a mapping, and blockmm does not count its scratch files.
    bytes_read = max(_bytes_read_by_system_calls() - read_before, result.stats.bytes_read if result else 0)
    return Cost(cpu_seconds, bytes_read, resident_bytes() - idle_bytes)


def _write_input(name: str, folder: Path, rows: int) -> Path:
    """Write a job's input. Its columns shrink in scale, so that its singular values are distinct."""
    values = np.random.default_rng(0).standard_normal((rows, COLUMNS), np.float32)
    values *= np.geomspace(2, 0.2, COLUMNS, dtype=np.float32)
    return JOBS[name].write(Path(tempfile.mkdtemp(dir=folder)), values)


def _costs(name: str, rows: int, rounds: int, parent: Path) -> tuple[Cost, Cost]:
    """Return a job's median costs for `rows` rows, and for ten times as many."""
    # Each process is forked from a server that has imported the libraries, which saves seconds each time.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.growth.runner", "blockmm.api"])
    with (
        temporary_folder(parent) as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes,
    ):
        warm_up, small, large = (
            _write_input(name, folder, height) for height in (_WARM_UP_ROWS, rows, _GROWTH * rows)
        )
        costs: dict[Path, list[Cost]] = {small: [], large: []}
        for _ in range(rounds):
            for x, measured in costs.items():
                measured.append(processes.submit(_measure, name, warm_up, x).result())
    return _median(costs[small]), _median(costs[large])


def _median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def _report(name: str, small: Cost, large: Cost) -> str:
    """Return a line of the table, which ends with anything that grew too much."""
    time_growth = large.cpu_seconds / small.cpu_seconds
    read_growth = large.bytes_read / max(1, small.bytes_read)
    faults = {
        "time": time_growth > _MAX_GROWTH,
        "reads": read_growth > _MAX_GROWTH,
        "memory": large.peak_bytes > HOST_MEMORY,
    }
    return (
        f"{name:<20}{large.cpu_seconds:>7.2f}{time_growth:>7.1f}×{large.bytes_read / 1e6:>10.0f}"
        f"{read_growth:>7.1f}×{small.peak_bytes / 1e6:>10.0f}{large.peak_bytes / 1e6:>7.0f}  "
        + ", ".join(f"too much {what}" for what, is_fault in faults.items() if is_fault)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Show how costs grow when the input grows tenfold.")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--rows", type=int, default=50_000, help="the smaller input's rows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(), help="where the inputs are written")
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")

    print(f"{given.rows:,} and {_GROWTH * given.rows:,} rows of {COLUMNS}, in {HOST_MEMORY / 1e6:.0f} MB\n")
    print(f"{'':<20}{'CPU s':>7}{'growth':>8}{'MB read':>10}{'growth':>8}{'peak MB, 1×':>13}{'10×':>4}")
    for name in given.jobs or JOBS:
        try:
            line = _report(name, *_costs(name, given.rows, given.rounds, given.folder))
        except BudgetError as refusal:
            line = f"{name:<20}refused: {refusal}"
        print(line, flush=True)
