"""Multiply seeded odd shapes in odd budgets, from cached files to zarr, and compare with NumPy in RAM.

The fixed cases of `cases.py` are few enough to tune to. These are drawn afresh for each seed, so that their
mean says what a user can expect of a shape that nobody has tried.
"""

import argparse
import math
import os
import random
import shutil
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import blockmm
from benchmarks import inputs
from benchmarks.comparisons import peers
from benchmarks.comparisons.runner import describe_setup, in_fair_order
from benchmarks.trial import Trial

_SIDE_RANGE = 24, 500_000
_MIN_SECONDS = 0.5
_MAX_SECONDS = 10
_BUDGET_RANGE_IN_MB = 200, 2000
_SHARE_WITH_DEFAULT_BUDGET = 0.2
_MAX_BYTES = 3e9  # of the three matrices together
_CONTENDERS = "blockmm", "NumPy", "write", "both"
_MEAN_TARGET = 0.95
_WORST_TARGET = 0.80
# OpenBLAS's threads spin for a while after a product, which would slow whoever runs next.
_PAUSE_SECONDS = 0.2


class Job(NamedTuple):
    sides: tuple[int, int, int]  # rows, depth, columns
    host_memory: str | None

    def __str__(self) -> str:
        return f"{' × '.join(f'{side:,}' for side in self.sides):<26}{self.host_memory or 'default':>8}"


FIXED_JOBS = [
    Job((1900, 90_001, 1700), "300MB"),
    Job((9001, 7003, 8005), "400MB"),
    Job((400_003, 777, 45), "300MB"),
    Job((60, 5003, 100_001), "300MB"),
    Job((4000, 4000, 4000), None),
]


def _nominal_seconds(rows: int, depth: int, columns: int) -> float:
    """Estimate the baseline on two ordinary cores by a formula, so that a seed always draws the same jobs."""
    multiplying = 2 * (rows + 32) * (depth + 32) * (columns + 32) / 140e9
    return max(multiplying, 4 * rows * columns / 1e9)


def draw_jobs(seed: int, count: int) -> list[Job]:
    """Draw sides and budgets log-uniformly, and keep the jobs whose time and size are within the limits."""
    chance = random.Random(seed)

    def log_uniform(low: float, high: float) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))))

    jobs = []
    while len(jobs) < count:
        # Every side is odd, so that none suits a library's blocking by luck.
        rows, depth, columns = (log_uniform(*_SIDE_RANGE) | 1 for _ in range(3))
        has_default_budget = chance.random() < _SHARE_WITH_DEFAULT_BUDGET
        budget = None if has_default_budget else f"{log_uniform(*_BUDGET_RANGE_IN_MB)}MB"
        nbytes = 4 * (rows * depth + depth * columns + rows * columns)
        if nbytes <= _MAX_BYTES and _MIN_SECONDS <= _nominal_seconds(rows, depth, columns) <= _MAX_SECONDS:
            jobs.append(Job((rows, depth, columns), budget))
    return jobs


def time_job(job: Job, rounds: int, folder: Path) -> dict[str, float]:
    """Return the median seconds of blockmm, NumPy in RAM, a bare flushed write of C, and those two at once.

    The last is no baseline. It shows what the machine allows, where writing takes time from the cores.
    """
    inputs.write_inputs(folder, job.sides)
    inputs.set_page_cache(folder, is_cold=False)
    a, b = np.load(folder / "a.npy"), np.load(folder / "b.npy")
    c = np.ones(job.sides[::2], np.float32)

    def ours(trial: Trial) -> None:
        with trial.timed():
            result = blockmm.matmul(
                trial.a, trial.b, trial.out / "c.zarr", devices="cpu", host_memory=job.host_memory
            )
        trial.check(result.array)

    def numpy_in_ram(trial: Trial) -> None:
        with trial.timed(flushes=False):
            np.matmul(a, b, out=c)

    def bare_write(trial: Trial) -> None:
        peers.just_the_disk(trial, reads=False)

    def both_at_once(trial: Trial) -> None:
        start = time.perf_counter()
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(bare_write, trial)
            np.matmul(a, b, out=c)
            writing.result()
        trial.figures["seconds"] = time.perf_counter() - start

    contenders = dict(zip(_CONTENDERS, (ours, numpy_in_ram, bare_write, both_at_once), strict=True))
    seconds = defaultdict(list)
    for round_number in range(rounds):
        for name in in_fair_order(list(contenders), round_number):
            trial = Trial(folder, job.sides, job.host_memory)
            time.sleep(_PAUSE_SECONDS)
            contenders[name](trial)
            seconds[name].append(trial.figures["seconds"])
            shutil.rmtree(trial.out)
            os.sync()
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20, help="how many jobs to draw")
    parser.add_argument("--fixed", action="store_true", help="run five fixed odd shapes instead")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(), help="where the temporary matrices go")
    arguments = parser.parse_args()

    print(f"{describe_setup()['processor']}, {peers.CORES} cores")
    titles = "".join(f"{name + ' s':>11}" for name in _CONTENDERS)
    print(f"{'rows × k × columns':<26}{'budget':>8}{titles}{'speed':>7}")
    speeds = []
    attainable_speeds = []
    with inputs.temporary_folder(arguments.folder) as folder:
        # Calls are warm: this one imports the libraries, and measures the processor if it is new.
        time_job(Job((256, 256, 256), None), 1, folder)
        for job in FIXED_JOBS if arguments.fixed else draw_jobs(arguments.seed, arguments.count):
            seconds = time_job(job, arguments.rounds, folder)
            baseline = max(seconds["NumPy"], seconds["write"])
            speeds.append(baseline / seconds["blockmm"])
            attainable_speeds.append(baseline / seconds["both"])
            times = "".join(f"{seconds[name]:11.2f}" for name in _CONTENDERS)
            print(f"{job}{times}{speeds[-1]:7.2f}", flush=True)
    for name, speed, target in (
        ("geometric mean", statistics.geometric_mean(speeds), _MEAN_TARGET),
        ("worst", min(speeds), _WORST_TARGET),
    ):
        print(f"{name} {speed:.2f}: target {target:.2f}, {'met' if speed >= target else 'MISSED'}")
    print(f"NumPy beside a bare write has a mean of {statistics.geometric_mean(attainable_speeds):.2f}")


if __name__ == "__main__":
    main()
