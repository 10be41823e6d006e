"""Exact search: blockmm, the bare product, faiss and scikit-learn. Each searches the rows of a.npy."""

import os
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.comparisons.ours import run
from benchmarks.inputs import sampled
from benchmarks.trial import Trial

NEIGHBOURS = 10
_BAND = 4096


def write_queries(folder: Path) -> None:
    """One near each row of the corpus; and a cosine that ten other rows reach, on average."""
    x, random = np.load(folder / "a.npy"), np.random.default_rng(1)
    np.save(
        folder / "queries.npy", random.permutation(x) + x.std() * random.standard_normal(x.shape, "f4") / 2
    )
    unit = _unit(x)
    cosines = unit[random.choice(len(x), min(len(x), 500), replace=False)] @ unit.T
    np.save(folder / "minimum.npy", np.quantile(cosines, 1 - (NEIGHBOURS + 1) / len(x)))


def write_token_table(folder: Path) -> None:
    """The word embeddings of BERT base (Devlin et al., Apache 2.0), cut to the case's sides."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    rows, depth = np.load(folder / "a.npy", mmap_mode="r").shape
    with safe_open(hf_hub_download("google-bert/bert-base-uncased", "model.safetensors"), "np") as model:
        np.save(folder / "a.npy", model.get_tensor("bert.embeddings.word_embeddings.weight")[:rows, :depth])
    write_queries(folder)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def scores_of(queries: np.ndarray, corpus: np.ndarray, metric: str) -> np.ndarray:
    """In float64, for the sampled queries."""
    rows, corpus = queries[sampled(len(queries))].astype(np.float64), corpus.astype(np.float64)
    if metric == "cosine":
        return _unit(rows) @ _unit(corpus).T
    return -np.array([np.linalg.norm(corpus - row, axis=1) for row in rows])


def check_best(trial: Trial, indices: np.ndarray, scores: np.ndarray) -> None:
    chosen = np.take_along_axis(scores, indices[sampled(len(indices))], 1)
    trial.require_close(chosen, -np.sort(-scores)[:, :NEIGHBOURS], 1e-6)


def _check_counts(trial: Trial, counts: np.ndarray) -> None:
    x, minimum = np.load(trial.a), np.load(trial.folder / "minimum.npy")
    trial.require_close(counts[sampled(len(x))], (scores_of(x, x, "cosine") >= minimum).sum(1), 0.02)


def topk(trial: Trial, metric: str = "cosine", queries: str = "a.npy", share: float = 1) -> None:
    import blockmm

    rows = round(share * trial.sides[0])
    a, b = (blockmm.open_matrix(path)[:rows] for path in (trial.folder / queries, trial.a))
    found = run(trial, "topk", a, b.T, k=NEIGHBOURS, metric=metric)
    scores = scores_of(np.load(trial.folder / queries)[:rows], np.load(trial.a)[:rows], metric)
    check_best(trial, found.indices[...], scores)


def threshold(trial: Trial) -> None:
    minimum = float(np.load(trial.folder / "minimum.npy"))
    found = run(trial, "threshold", trial.a, trial.a, transpose_b=True, minimum=minimum, metric="cosine")
    _check_counts(trial, np.bincount(found.rows[...], minlength=trial.sides[0]))


def numpy_product(trial: Trial) -> None:
    """The full product alone, a band at a time into one touched buffer. Nothing is selected."""
    x = np.load(trial.a)
    corpus, band = x.copy().T, np.ones((_BAND, len(x)), np.float32)
    with trial.timed():
        for top in range(0, len(x), _BAND):
            last = np.matmul(x[top : top + _BAND], corpus, out=band[: len(x) - top])
    trial.require_close(last[-1], x.astype(np.float64) @ x[-1], 1e-5)


def _faiss():
    # The old OpenBLAS in faiss's wheel does not know new processors, and would use kernels a fifth as fast.
    for library in threadpool_info():
        if library["internal_api"] == "openblas":
            os.environ["OPENBLAS_CORETYPE"] = library["architecture"]
    import faiss

    return faiss


def _faiss_index(faiss, trial: Trial, metric: str):
    x = np.load(trial.a)
    if metric == "cosine":
        faiss.normalize_L2(x)
    index = (faiss.IndexFlatIP if metric == "cosine" else faiss.IndexFlatL2)(x.shape[1])
    index.add(x)
    return x, index


def faiss_search(trial: Trial, metric: str = "cosine") -> None:
    faiss = _faiss()
    with trial.timed():
        x, index = _faiss_index(faiss, trial, metric)
        values, indices = index.search(x, NEIGHBOURS)
        np.savez(trial.out / "c.npz", values=values, indices=indices)
    check_best(trial, indices, scores_of(x, x, metric))


def faiss_range_search(trial: Trial) -> None:
    faiss, minimum = _faiss(), float(np.load(trial.folder / "minimum.npy"))
    with trial.timed():
        x, index = _faiss_index(faiss, trial, "cosine")
        np.savez(trial.out / "c.npz", *(found := index.range_search(x, minimum)))
    _check_counts(trial, np.diff(found[0].astype(np.int64)))


def scikit_learn(trial: Trial) -> None:
    """Euclidean, which is its quick path."""
    from sklearn.neighbors import NearestNeighbors

    with trial.timed():
        x = np.load(trial.a)
        values, indices = NearestNeighbors(n_neighbors=NEIGHBOURS, algorithm="brute").fit(x).kneighbors(x)
        np.savez(trial.out / "c.npz", values=values, indices=indices)
    check_best(trial, indices, scores_of(x, x, "euclidean"))
