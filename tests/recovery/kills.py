"""Kill real runs at seeded random moments, and check what each leaves. scripts/kills.sh runs this."""

import logging
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import zarr

import blockmm
from tests.support.helpers import normal, saved

# Each has fixed budgets, so that its bits must repeat.
JOBS = [
    {"a": "a.npy", "b": "b.npy", "out": "c.zarr", "devices": "cpu,cpu", "host_memory": "1MB"},
    {"a": "a.npy", "b": "b.npy", "out": "c.npy", "devices": "cpu", "host_memory": "700kB"},
    {
        "a": "a.npy",
        "b": "a.npy",
        "out": "c.zarr",
        "devices": "cpu,cpu",
        "host_memory": "1MB",
        "transpose_b": True,
    },
    {"a": "wide.npy", "b": "tall.npy", "out": "c.zarr", "devices": "cpu,cpu,cpu", "host_memory": "500kB"},
    {
        "a": "points.npy",
        "b": "points.npy",
        "transpose_b": True,
        "out": "c.zarr",
        "devices": "cpu,cpu",
        "k": 5,
        "metric": "euclidean",
        "tile": (128, 16, 128),
    },
]


def compute(job, **options):
    return (blockmm.topk if "k" in job else blockmm.matmul)(**job, **options)


def load(out):
    """Return a stored result as one array, whatever its form."""
    stored = np.load(out) if out.endswith(".npy") else zarr.open(out, mode="r")
    return np.hstack([stored["indices"], stored["values"]]) if isinstance(stored, zarr.Group) else stored[...]


def child(job, folder, started):
    """Run a job in a child process. Planning first keeps imports out of the time in which a kill lands."""
    logging.disable()
    with chdir(folder):
        blockmm.plan(**job)
        started.set()
        compute(job, overwrite=True)


def run_until(job, seconds):
    """Run a job in a process that is killed after `seconds`. Return its time, or None if it was killed."""
    processes = multiprocessing.get_context("forkserver")
    started = processes.Event()
    process = processes.Process(target=child, args=(job, Path.cwd(), started))
    process.start()
    assert started.wait(100)
    start = time.perf_counter()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    return None if process.exitcode else time.perf_counter() - start


def remove(out):
    if Path(out).is_dir():
        shutil.rmtree(out)
    else:
        Path(out).unlink()


def main(count):
    logging.disable()
    multiprocessing.set_forkserver_preload(["blockmm.api", "zarr"])
    saved("a", normal((700, 500), 1)), saved("b", normal((500, 600), 2))
    saved("wide", normal((24, 200_000), 3)), saved("tall", normal((200_000, 24), 4))
    saved("points", normal((1000, 16), 5) + 1e4)
    references = []
    for job in JOBS:
        seconds = run_until(job, None)
        references.append((seconds, load(job["out"]), blockmm.plan(**job).tile_count))
        remove(job["out"])

    kills = resumed = 0
    for seed in range(10 * count):
        chance = random.Random(seed)
        job = JOBS[seed % len(JOBS)]
        seconds, bits, tiles = references[seed % len(JOBS)]
        out = job["out"]
        old = None  # a result that is there already, and must survive
        if chance.random() < 0.3:
            old = np.array(blockmm.matmul(bits[:2, :2], bits[:2, :2], out))
        kills += run_until(job, chance.uniform(0, seconds)) is None

        is_published = Path(out).exists() and np.array_equal(load(out), bits)
        if not is_published and old is None:
            assert not Path(out).exists(), f"seed {seed}: an unfinished result is at out"
        elif not is_published and Path(out).exists():
            assert np.array_equal(load(out), old), f"seed {seed}: the old result was damaged"
        journal = Path(f"{out}.partial/journal")
        journalled = (
            journal.read_bytes().count(b'{"finished"') if journal.exists() and not is_published else 0
        )
        stats = compute(job, overwrite=not is_published).stats
        assert np.array_equal(load(out), bits), f"seed {seed}: the bits differ"
        assert stats.tiles_computed <= tiles - journalled, (
            f"seed {seed}: journalled tiles were computed again"
        )
        assert not Path(f"{out}.partial").exists(), f"seed {seed}: unfinished work was left"
        resumed += bool(stats.tiles_resumed and stats.tiles_computed)
        remove(out)
        if kills == count:
            break
    assert resumed >= count // 5, "too few kills landed in the middle of a run"
    print(f"{kills} kills, of which {resumed} left work to resume: every rerun gave the uninterrupted bits")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="blockmm-kills-", dir=".") as folder, chdir(folder):
        main(int(sys.argv[1]) if sys.argv[1:] else 200)
