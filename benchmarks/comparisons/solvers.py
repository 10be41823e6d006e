"""Contenders at the SVD, at repeated products, and at repeated queries."""

from pathlib import Path

import numpy as np

from benchmarks.comparisons.peers import LazyFile
from benchmarks.trial import Trial

NEIGHBOURS = 10
_BLOCKS = 100


def _spectrum(count: int) -> np.ndarray:
    return np.arange(1, count + 1) ** -0.5


def write_known_spectrum(folder: Path) -> None:
    """Replace A by blocks that are each one matrix with its rows shuffled, so that the values are known."""
    random, a = np.random.default_rng(0), np.load(folder / "a.npy", mmap_mode="r+")
    rows, columns = a.shape
    blocks = _BLOCKS if rows % _BLOCKS == 0 and rows // _BLOCKS >= columns else 1
    left, right = (
        np.linalg.qr(random.standard_normal((side, columns))).Q for side in (rows // blocks, columns)
    )
    block = (left * _spectrum(columns) @ right.T / blocks**0.5).astype(np.float32)
    for part in np.split(a, blocks):
        part[...] = random.permutation(block) * random.choice(np.float32([-1, 1]), (len(block), 1))
    a.flush()


def _judge(trial: Trial, values: np.ndarray, tolerance: float = 0.1) -> None:
    """The error is that of the worst value."""
    error = trial.figures["error"] = float(np.abs(np.sort(values)[::-1] / _spectrum(len(values)) - 1).max())
    if not error <= tolerance:
        raise SystemExit(f"a singular value is wrong by {error:.1e}")


def _is_miniature(trial: Trial) -> bool:
    return trial.folder.name == "miniature"


def blockmm_svd(trial: Trial) -> None:
    import blockmm

    with trial.timed():
        factors = blockmm.svd(trial.a, k=trial.sides[2], host_memory=trial.host_memory)
    trial.figures |= {
        "bytes_read": factors.stats.bytes_read,
        "passes": factors.passes,
        "plan": repr(factors.plan),
    }
    if not _is_miniature(trial):
        _judge(trial, factors.s, 1e-5)


def _peer(trial: Trial, solve) -> None:
    with trial.timed():
        values = solve(np.load(trial.a, mmap_mode="r"), trial.sides[2])[1]
    if not _is_miniature(trial):
        _judge(trial, values)


def randomized_svd(trial: Trial) -> None:
    from sklearn.utils.extmath import randomized_svd

    _peer(trial, lambda a, k: randomized_svd(a, k, random_state=0))


def scipy_svds(trial: Trial) -> None:
    from scipy.sparse.linalg import aslinearoperator, svds

    _peer(trial, lambda a, k: svds(aslinearoperator(a), k, random_state=0))


def dask_svd_compressed(trial: Trial) -> None:
    import dask.array
    from threadpoolctl import threadpool_limits

    def solve(_: np.ndarray, k: int) -> tuple:
        a = dask.array.from_array(
            LazyFile(trial.a), (12_500, -1), name=False, meta=np.empty((0, 0), np.float32)
        )
        return dask.compute(*dask.array.linalg.svd_compressed(a, k, n_power_iter=4, seed=0))

    with threadpool_limits(1):
        _peer(trial, solve)


def times_vector(trial: Trial, is_operator: bool) -> None:
    import blockmm

    a, v = blockmm.operator(trial.a) if is_operator else np.load(trial.a), np.load(trial.b)[:, 0].copy()
    trial.check(trial.repeated(lambda _: a @ v, 201, flushes=False)[:, None])


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _check_queries(trial: Trial, values: np.ndarray) -> None:
    queries, corpus = (
        _unit(np.load(path).astype(np.float64)) for path in (trial.a, trial.folder / "corpus.npy")
    )
    trial.require_close(values, -np.sort(-queries @ corpus.T)[:, :NEIGHBOURS], 1e-5)


def write_corpus(folder: Path) -> None:
    np.save(folder / "corpus.npy", np.ascontiguousarray(np.load(folder / "b.npy").T))


def blockmm_queries(trial: Trial) -> None:
    import blockmm

    queries = np.load(trial.a)
    with blockmm.operator(trial.folder / "corpus.npy") as corpus:
        found = trial.repeated(
            lambda _: blockmm.topk(queries, corpus.T, k=NEIGHBOURS, metric="cosine"), 41, flushes=False
        )
    _check_queries(trial, found.values)


def numpy_queries(trial: Trial) -> None:
    """The corpus is normalised beforehand."""
    queries, corpus = np.load(trial.a), _unit(np.load(trial.folder / "corpus.npy"))

    def search(_: int) -> np.ndarray:
        scores = _unit(queries) @ corpus.T
        best = np.argpartition(scores, -NEIGHBOURS)[:, -NEIGHBOURS:]
        return -np.sort(-np.take_along_axis(scores, best, 1))

    _check_queries(trial, trial.repeated(search, 41, flushes=False))
