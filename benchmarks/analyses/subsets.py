"""Time products of a random 90% of a .npy file's rows and half of its columns, against those of a copy.

Run it as `python -m benchmarks.analyses.subsets FOLDER`. Both files are in the page cache, so that the disk
hides none of the cost of selecting. The peer is what a NumPy user would do: index a memmap, and multiply.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import blockmm

# Each job has the file's rows and columns, and the columns of the other operand, or None for X.T @ X.
JOBS = {
    "gram": (30_000, 6_000, None),
    "square": (10_000, 8_000, 2_000),
    "narrow": (1_000_000, 200, None),
    "wide": (2_000, 100_000, 1_000),
    "thin": (50_000, 4_000, 32),
}


def contenders(folder: Path, rows: int, columns: int, width: int | None) -> dict[str, Callable[[], object]]:
    """Write the file and the copy of its subset, and return each way of getting the product."""
    chance = np.random.default_rng(0)
    whole = chance.random((rows, columns), np.float32)
    row_mask = chance.random(rows) < 0.9
    column_mask = chance.random(columns) < 0.5
    np.save(folder / "whole.npy", whole)
    np.save(folder / "copy.npy", whole[row_mask][:, column_mask])
    os.sync()  # Writing the files back would take a core from the first rounds.
    other = chance.random((column_mask.sum(), width), np.float32) if width else None

    def multiply(x, matmul):
        return matmul(x.T, x) if other is None else matmul(x, other)

    def from_copy():
        return multiply(blockmm.open_matrix(folder / "copy.npy"), blockmm.matmul)

    def from_subset():
        return multiply(blockmm.open_matrix(folder / "whole.npy")[row_mask, column_mask], blockmm.matmul)

    def with_numpy():
        mapped = np.load(folder / "whole.npy", mmap_mode="r")
        return multiply(mapped[row_mask].compress(column_mask, axis=1), np.matmul)

    return {"copy": from_copy, "subset": from_subset, "numpy": with_numpy}


def median_seconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Check that the calls agree, which also warms them up, and then time them in interleaved rounds."""
    expected = calls["numpy"]()
    for call in calls.values():
        np.testing.assert_allclose(np.asarray(call())[::97], expected[::97], rtol=1e-3)
    seconds = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write up to 1.2 GB of temporary files")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            seconds = median_seconds(contenders(Path(folder), *JOBS[job]), arguments.rounds)
        times = ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items())
        print(f"{job}: {times}; subset / copy {seconds['subset'] / seconds['copy']:.2f}", flush=True)


if __name__ == "__main__":
    main()
