"""Time a Gaussian kernel times 16 columns, from files in 512 MB, against peers that have all in memory.

Run it as `python -m benchmarks.analyses.gaussian_kernel`. NumPy's bare product is the kernel's inner products
alone, which are not kept. The peers' time is linear in the rows, so `--share` times them on a part of those.
"""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

import blockmm
from benchmarks.inputs import temporary_folder

DEPTH = 384
WIDTH = 16
GAMMA = 1 / DEPTH
CHUNK_ROWS = 2000
# pykeops compiles its formula on the first call, which is not timed.
_KEOPS = f"""
import sys, time
import numpy as np
from pykeops.numpy import LazyTensor
x, y, weights = (np.load(path) for path in sys.argv[1:4])
def run(rows):
    squares = LazyTensor(x[:rows, None, :]).sqdist(LazyTensor(y[None, :, :]))
    return (-{GAMMA} * squares).exp() @ weights
run(2)
start = time.perf_counter()
run(int(sys.argv[4]))
print(time.perf_counter() - start)
"""


def bare_product(x: np.ndarray, y: np.ndarray) -> None:
    chunk = np.empty((CHUNK_ROWS, len(y)), np.float32)
    for top in range(0, len(x), CHUNK_ROWS):
        rows = x[top : top + CHUNK_ROWS]
        np.matmul(rows, y.T, out=chunk[: len(rows)])


def scikit_learn(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    chunks = (x[top : top + CHUNK_ROWS] for top in range(0, len(x), CHUNK_ROWS))
    return np.vstack([rbf_kernel(rows, y, gamma=GAMMA) @ weights for rows in chunks])


def ours(x: Path, y: Path, weights: Path) -> np.ndarray:
    kernel = blockmm.open_matrix(x).pairwise(y).map(lambda d: np.exp(-GAMMA * d * d))
    return np.asarray(blockmm.matmul(kernel, weights, host_memory="512MB", devices="cpu", progress=False))


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1.0, help="of the rows on which the peers are timed")
    parser.add_argument("--keops", help="a Python that has pykeops, which is timed on a tenth of that share")
    arguments = parser.parse_args()
    chance = np.random.default_rng(0)
    x, y = chance.standard_normal((2, arguments.rows, DEPTH), np.float32)
    weights = chance.standard_normal((arguments.rows, WIDTH), np.float32)
    part = x[: round(arguments.share * len(x))]

    with temporary_folder(Path()) as folder:
        x_file, y_file, weights_file = paths = [folder / f"{name}.npy" for name in ("x", "y", "weights")]
        for path, values in zip(paths, (x, y, weights), strict=True):
            np.save(path, values)
        results = {}

        def time_ours(name: str, other: Path) -> float:
            start = time.perf_counter()
            results[name] = ours(x_file, other, weights_file)
            return time.perf_counter() - start

        def time_keops() -> float:
            rows = len(part) // 10
            command = [arguments.keops, "-c", _KEOPS, *paths, str(rows)]
            return float(subprocess.check_output(command, text=True).split()[-1]) * len(x) / rows

        jobs = {
            "blockmm, against itself": lambda: time_ours("itself", x_file),
            "NumPy's bare product": lambda: seconds_of(bare_product, part, y) * len(x) / len(part),
            "blockmm, distinct rows": lambda: time_ours("distinct", y_file),
            "scikit-learn": lambda: seconds_of(scikit_learn, part, y, weights) * len(x) / len(part),
        } | ({"pykeops": time_keops} if arguments.keops else {})
        blockmm.matmul(blockmm.open_matrix(x[:2000]).pairwise(), weights[:2000], devices="cpu")  # imports
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(arguments.rounds):
            for name, job in jobs.items():
                times[name].append(job())
                print(f"  {name}: {times[name][-1]:.1f} s", flush=True)

    for name, other in (("itself", x), ("distinct", y)):
        np.testing.assert_allclose(results[name][-50:], scikit_learn(x[-50:], other, weights), atol=2e-3)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    bare = medians["NumPy's bare product"]
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.1f} s, {seconds / bare:.2f} of the bare product's time")


if __name__ == "__main__":
    main()
