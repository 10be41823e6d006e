"""Time reading a mapped matrix into an array, against NumPy's evaluation of the same function on all of it.

Run it as `python -m benchmarks.analyses.maps`. The matrix is in memory, and both use one core.
"""

import statistics
import time

import numpy as np

import blockmm

SHAPE = 4096, 4096
ROUNDS = 5


def main() -> None:
    chance = np.random.default_rng(0)
    counts = chance.poisson(2, SHAPE).astype(np.int8)
    values = chance.random(SHAPE, np.float32)
    totals = counts.sum(1, dtype=np.float32, keepdims=True)
    jobs = {
        "normalise and log1p": (lambda v, total: np.log1p(v / total * 1e4), counts, totals),
        "subtract and weigh": (lambda v, mean, weight: (v - mean) * weight, values, values.mean(0), totals),
        "Gaussian": (lambda v: np.exp(-0.5 * v * v), values),
        "random mask": (lambda v: np.where(v > 0.5, v, 0), values),
    }
    for name, (function, matrix, *others) in jobs.items():
        ratios = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            found = np.asarray(blockmm.open_matrix(matrix).map(function, *others))
            middle = time.perf_counter()
            expected = function(matrix, *others)
            ratios.append((time.perf_counter() - middle) / (middle - start))
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        print(f"{name}: {statistics.median(ratios):.1f} times as fast as NumPy", flush=True)


if __name__ == "__main__":
    main()
