"""Time the search for each row's ten nearest rows with another label, against the plain search.

Run it as `python -m benchmarks.analyses.hard_negatives FOLDER`. The file is in the page cache.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.comparisons.ours import warm_blockmm

K = 10
_CHECKED_ROWS = 20


def with_another_label(x, labels, metric: str):
    """Return the lazy scores, of which the highest are the nearest, with NaN for pairs of one label."""
    sign = np.negative if metric == "euclidean" else lambda score: score
    return x.pairwise(metric=metric).map(
        lambda score, row, column: np.where(row == column, np.nan, sign(score)), labels[:, None], labels
    )


def require_right(found, rows, labels, metric: str) -> None:
    distances = cdist(rows[:_CHECKED_ROWS], rows, metric)
    distances[labels[:_CHECKED_ROWS, None] == labels] = np.inf
    chosen = np.take_along_axis(distances, found.indices[:_CHECKED_ROWS], 1)
    if not np.allclose(chosen, np.sort(distances)[:, :K], rtol=1e-5):
        raise SystemExit(f"the {metric} neighbours differ from scipy's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--columns", type=int, default=384)
    parser.add_argument("--labels", type=int, default=10)
    parser.add_argument("--metrics", nargs="+", default=["cosine", "euclidean"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    blockmm = warm_blockmm()
    random = np.random.default_rng(0)
    rows = random.standard_normal((arguments.rows, arguments.columns), np.float32)
    labels = random.integers(arguments.labels, size=len(rows))

    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        np.save(Path(name) / "x.npy", rows)
        x = blockmm.open_matrix(Path(name) / "x.npy")
        for metric in arguments.metrics:
            contenders = {
                "plain": partial(blockmm.topk, x, x.T, k=K, metric=metric, exclude_self=True),
                "masked": partial(blockmm.topk, with_another_label(x, labels, metric), k=K),
            }
            seconds = {name: [] for name in contenders}
            results = {}
            for _ in range(arguments.rounds):
                for contender, run in contenders.items():
                    start = time.perf_counter()
                    results[contender] = run()
                    seconds[contender].append(time.perf_counter() - start)
            require_right(results["masked"], rows, labels, metric)
            plain, masked = map(statistics.median, seconds.values())
            print(f"{metric}: plain {plain:.2f} s, another label {masked:.2f} s, ratio {masked / plain:.2f}")


if __name__ == "__main__":
    main()
