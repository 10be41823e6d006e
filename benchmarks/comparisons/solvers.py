"""Run the contenders at the SVD, at repeated products, and at repeated queries.

In the SVD's cases, the third of the sides is the number of singular values.
"""

from pathlib import Path

import numpy as np

from benchmarks.comparisons.neighbours import NEIGHBOURS, unit_rows
from benchmarks.comparisons.peers import LazyFile
from benchmarks.trial import Trial

_BLOCKS = 100


def _spectrum(count: int) -> np.ndarray:
    """Return the largest singular values of the matrix that `write_known_spectrum` makes."""
    return np.arange(1, count + 1) ** -0.5


def write_known_spectrum(folder: Path) -> None:
    """Replace A by a matrix whose singular values are known.

    It is a stack of copies of one small matrix, each with its rows shuffled and their signs changed. That
    scales the small matrix's singular values, and needs no factorisation of the full size.
    """
    random = np.random.default_rng(0)
    a = np.load(folder / "a.npy", mmap_mode="r+")
    rows, columns = a.shape
    blocks = _BLOCKS if rows % _BLOCKS == 0 and rows // _BLOCKS >= columns else 1
    left, right = (
        np.linalg.qr(random.standard_normal((side, columns))).Q for side in (rows // blocks, columns)
    )
    block = (left * _spectrum(columns) @ right.T / blocks**0.5).astype(np.float32)
    for part in np.split(a, blocks):
        shuffled = random.permutation(block)
        signs = random.choice(np.float32([-1, 1]), (len(block), 1))
        part[...] = shuffled * signs
    a.flush()


def _check_singular_values(trial: Trial, values: np.ndarray, tolerance: float = 0.1) -> None:
    """Record the relative error of the worst value, and end the benchmark if it exceeds `tolerance`."""
    if trial.is_miniature:
        return  # Its matrix is random, so its spectrum is not known.
    error = float(np.abs(np.sort(values)[::-1] / _spectrum(len(values)) - 1).max())
    trial.figures["error"] = error
    if not error <= tolerance:
        raise SystemExit(f"a singular value is wrong by {error:.1e}")


def blockmm_svd(trial: Trial) -> None:
    import blockmm

    with trial.timed():
        factors = blockmm.svd(trial.a, k=trial.sides[2], host_memory=trial.host_memory)
    trial.figures |= {
        "bytes_read": factors.stats.bytes_read,
        "passes": factors.passes,
        "plan": repr(factors.plan),
    }
    _check_singular_values(trial, factors.s, 1e-5)


def _run_peer_svd(trial: Trial, solve) -> None:
    """Time `solve(a, k)`, which returns U, the singular values and Vᴴ, on the mapped file."""
    with trial.timed():
        values = solve(np.load(trial.a, mmap_mode="r"), trial.sides[2])[1]
    _check_singular_values(trial, values)


def randomized_svd(trial: Trial) -> None:
    from sklearn.utils.extmath import randomized_svd

    _run_peer_svd(trial, lambda a, k: randomized_svd(a, k, random_state=0))


def scipy_svds(trial: Trial) -> None:
    from scipy.sparse.linalg import aslinearoperator, svds

    _run_peer_svd(trial, lambda a, k: svds(aslinearoperator(a), k, random_state=0))


def dask_svd_compressed(trial: Trial) -> None:
    import dask.array
    from threadpoolctl import threadpool_limits

    def solve(_: np.ndarray, k: int) -> tuple:
        a = dask.array.from_array(
            LazyFile(trial.a), (12_500, -1), name=False, meta=np.empty((0, 0), np.float32)
        )
        return dask.compute(*dask.array.linalg.svd_compressed(a, k, n_power_iter=4, seed=0))

    with threadpool_limits(1):
        _run_peer_svd(trial, solve)


def times_vector(trial: Trial, is_operator: bool) -> None:
    """Time repeated products with a vector: of a blockmm operator, or of an array in RAM."""
    import blockmm

    a = blockmm.operator(trial.a) if is_operator else np.load(trial.a)
    v = np.load(trial.b)[:, 0].copy()
    trial.check(trial.repeated(lambda _: a @ v, 201, flushes=False)[:, None])


def _check_queries(trial: Trial, values: np.ndarray) -> None:
    """Check each query's best cosines against those in float64."""
    queries = unit_rows(np.load(trial.a).astype(np.float64))
    corpus = unit_rows(np.load(trial.folder / "corpus.npy").astype(np.float64))
    trial.require_close(values, -np.sort(-queries @ corpus.T)[:, :NEIGHBOURS], 1e-5)


def write_corpus(folder: Path) -> None:
    """Write the columns of B as the rows of corpus.npy. The rows of A are the queries."""
    np.save(folder / "corpus.npy", np.ascontiguousarray(np.load(folder / "b.npy").T))


def blockmm_queries(trial: Trial) -> None:
    """Time repeated searches of a corpus that an operator keeps in memory."""
    import blockmm

    queries = np.load(trial.a)
    with blockmm.operator(trial.folder / "corpus.npy") as corpus:
        found = trial.repeated(
            lambda _: blockmm.topk(queries, corpus.T, k=NEIGHBOURS, metric="cosine"), 41, flushes=False
        )
    _check_queries(trial, found.values)


def numpy_queries(trial: Trial) -> None:
    """Time the same searches in NumPy, on a corpus that is normalised beforehand."""
    queries = np.load(trial.a)
    corpus = unit_rows(np.load(trial.folder / "corpus.npy"))

    def search(_: int) -> np.ndarray:
        scores = unit_rows(queries) @ corpus.T
        best = np.argpartition(scores, -NEIGHBOURS)[:, -NEIGHBOURS:]
        return -np.sort(-np.take_along_axis(scores, best, 1))

    _check_queries(trial, trial.repeated(search, 41, flushes=False))
