"""Time searches for ten neighbours on the CPU, as ratios to NumPy's bare full product of the same vectors.

Run it as `python -m benchmarks.analyses.searches`. The vectors are in memory, and the token tables of BERT
base and DistilGPT-2 (both Apache 2.0) come from the Hugging Face hub.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.comparisons.neighbours import NEIGHBOURS, product_in_bands, scores_of, token_table
from benchmarks.comparisons.ours import warm_blockmm
from benchmarks.inputs import sampled_lines

_DEPTH = 384
_SMALL_ROWS = 10_000
_WARMING_ROWS = 2000
_PAUSE_SECONDS = 0.15  # The threads of NumPy's BLAS spin for about so long after a product.


class Job(NamedTuple):
    corpus: Callable[[int], np.ndarray]  # makes at most so many vectors
    metric: str = "cosine"
    has_distinct_queries: bool = False


def gaussian(rows: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, _DEPTH), np.float32)


def two_tight_clusters(rows: int) -> np.ndarray:
    """Return vectors of which a scan can tell only the cluster, and which centring does not help.

    Within a cluster, the cosines differ by far less than a narrow type's rounding, but more than float32's.
    """
    signs = np.random.default_rng(1).choice(np.float32([-1, 1]), (rows, 1))
    return signs * gaussian(1, seed=2) + gaussian(rows) / 32


JOBS = {
    "cosine": Job(gaussian),
    "euclidean": Job(gaussian, "euclidean"),
    "queries": Job(gaussian, has_distinct_queries=True),
    "bert": Job(partial(token_table, "bert")),
    "distilgpt2": Job(partial(token_table, "distilgpt2")),
    "small": Job(lambda rows: gaussian(min(rows, _SMALL_ROWS))),
    "clusters": Job(two_tight_clusters),
}


def seconds_of_bare_product(queries: np.ndarray, corpus: np.ndarray) -> float:
    multiply = product_in_bands(queries, corpus)
    start = time.perf_counter()
    multiply()
    seconds = time.perf_counter() - start
    time.sleep(_PAUSE_SECONDS)
    return seconds


def require_right(found, queries: np.ndarray, corpus: np.ndarray, metric: str) -> None:
    """Check the neighbours of some rows against float64."""
    scores = scores_of(queries, corpus, metric)
    chosen = np.take_along_axis(scores, found.indices[sampled_lines(len(queries))], 1)
    if not np.allclose(chosen, -np.sort(-scores)[:, :NEIGHBOURS], rtol=2e-6, atol=1e-6):
        raise SystemExit(f"the {metric} neighbours differ from those in float64")


def measure(blockmm, job: Job, rows: int, rounds: int) -> dict[str, str]:
    """Run a job and the bare product in turns, and return its row of the table. No rounds means no times."""
    corpus = job.corpus(rows)
    queries = gaussian(len(corpus), seed=1) if job.has_distinct_queries else corpus
    search = partial(blockmm.topk, k=NEIGHBOURS, metric=job.metric, devices="cpu")
    cells = {"Vectors": f"{len(corpus):,} × {corpus.shape[1]}"}
    if rounds:
        search(queries[:_WARMING_ROWS], corpus[:_WARMING_ROWS].T)
        bare_seconds = []
        search_seconds = []
        for _ in range(rounds):
            bare_seconds.append(seconds_of_bare_product(queries, corpus))
            start = time.perf_counter()
            found = search(queries, corpus.T)
            search_seconds.append(time.perf_counter() - start)
        bare, ours = map(statistics.median, (bare_seconds, search_seconds))
        cells |= {"NumPy, s": f"{bare:.2f}", "blockmm, s": f"{ours:.2f}", "Ratio": f"{ours / bare:.2f}"}
    else:
        found = search(queries, corpus.T)
    require_right(found, queries, corpus, job.metric)

    scan = re.search(r"scan in (\w+)", str(found.plan))
    return cells | {
        "Scan": scan[1] if scan else "none",
        "Pairs rescored a row": f"{found.stats.pairs_rescored / len(queries):.0f}",
        "Strips redone": str(found.stats.strips_redone),
    }


def multiply_int8_in_float32() -> None:
    """Replace torch's int8 product, which is a plain loop without VNNI, by one that gives the same sums.

    The sums of these jobs stay under 2²⁴, so float32 holds them exactly.
    """
    import torch

    torch._int_mm = lambda a, b, out: out.copy_(a.float() @ b.float())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rows", type=int, default=100_000, help="the most vectors in any job")
    parser.add_argument("--rounds", type=int, default=3, help="0 gives the counts alone")
    parser.add_argument("--scan", choices=["int8", "bf16"], help="use this scan, even where it is slower")
    arguments = parser.parse_args()
    blockmm = warm_blockmm()
    from blockmm.kernels.calibration import usable_narrow_units
    from blockmm.util.tuning import TUNING

    TUNING.forced_scan = arguments.scan
    units = usable_narrow_units()
    print(f"Fast int8 (VNNI or its like): {'int8' in units}. Fast bf16: {'bf16' in units}.\n")
    if arguments.scan == "int8" and "int8" not in units and not arguments.rounds:
        multiply_int8_in_float32()
    for index, name in enumerate(arguments.jobs):
        cells = {"Job": name} | measure(blockmm, JOBS[name], arguments.rows, arguments.rounds)
        if index == 0:
            print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
        print(f"| {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
