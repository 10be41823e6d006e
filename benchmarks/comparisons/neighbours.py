"""Search the rows of a.npy for exact neighbours: with blockmm, faiss and scikit-learn."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.comparisons.ours import run_blockmm
from benchmarks.inputs import sampled_lines
from benchmarks.trial import Trial

NEIGHBOURS = 10
_BAND_ROWS = 4096
# Each model's repository and tensor. Both are under Apache 2.0, by Devlin et al. and by Hugging Face.
_TOKEN_TABLES = {
    "bert": ("google-bert/bert-base-uncased", "bert.embeddings.word_embeddings.weight"),
    "distilgpt2": ("distilbert/distilgpt2", "transformer.wte.weight"),
}


def write_queries(folder: Path) -> None:
    """Write a query near each row of the corpus, and the cosine that ten other rows reach on average."""
    x = np.load(folder / "a.npy")
    random = np.random.default_rng(1)
    shuffled = random.permutation(x)
    noise = x.std() * random.standard_normal(x.shape, "f4") / 2
    np.save(folder / "queries.npy", shuffled + noise)
    unit = unit_rows(x)
    cosines = unit[random.choice(len(x), min(len(x), 500), replace=False)] @ unit.T
    np.save(folder / "minimum.npy", np.quantile(cosines, 1 - (NEIGHBOURS + 1) / len(x)))


def token_table(model: str, rows: int) -> np.ndarray:
    """Fetch the first rows of a language model's token embeddings."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    repository, tensor = _TOKEN_TABLES[model]
    with safe_open(hf_hub_download(repository, "model.safetensors"), "np") as weights:
        return weights.get_tensor(tensor)[:rows]


def write_token_table(folder: Path) -> None:
    """Replace A by BERT base's word embeddings, cut to the case's sides."""
    rows, depth = np.load(folder / "a.npy", mmap_mode="r").shape
    np.save(folder / "a.npy", token_table("bert", rows)[:, :depth])
    write_queries(folder)


def unit_rows(x: np.ndarray) -> np.ndarray:
    """Divide each row by its norm."""
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def scores_of(queries: np.ndarray, corpus: np.ndarray, metric: str) -> np.ndarray:
    """Return the sampled queries' scores in float64: cosines or negated distances, so higher is better."""
    rows = queries[sampled_lines(len(queries))].astype(np.float64)
    corpus = corpus.astype(np.float64)
    if metric == "cosine":
        return unit_rows(rows) @ unit_rows(corpus).T
    return -np.array([np.linalg.norm(corpus - row, axis=1) for row in rows])


def check_best(trial: Trial, indices: np.ndarray, scores: np.ndarray) -> None:
    """Check that the neighbours found for the sampled queries have the best of their `scores`."""
    chosen = np.take_along_axis(scores, indices[sampled_lines(len(indices))], 1)
    trial.require_close(chosen, -np.sort(-scores)[:, :NEIGHBOURS], 1e-6)


def _minimum(trial: Trial) -> float:
    """Return the cosine that the searches by threshold ask for."""
    return float(np.load(trial.folder / "minimum.npy"))


def _check_counts(trial: Trial, counts: np.ndarray) -> None:
    """Check how many pairs reach the minimum in each sampled row. Rounding may move a few across it."""
    x = np.load(trial.a)
    expected = (scores_of(x, x, "cosine") >= _minimum(trial)).sum(1)
    trial.require_close(counts[sampled_lines(len(x))], expected, 0.02)


def topk(trial: Trial, metric: str = "cosine", queries: str = "a.npy", share: float = 1) -> None:
    """Search with blockmm for the neighbours of the file `queries`, in the first `share` of the rows."""
    import blockmm

    rows = round(share * trial.sides[0])
    a, b = (blockmm.open_matrix(path)[:rows] for path in (trial.folder / queries, trial.a))
    found = run_blockmm(trial, "topk", a, b.T, k=NEIGHBOURS, metric=metric)
    scores = scores_of(np.load(trial.folder / queries)[:rows], np.load(trial.a)[:rows], metric)
    check_best(trial, found.indices[...], scores)


def threshold(trial: Trial) -> None:
    """Search with blockmm for all the pairs whose cosine reaches the minimum."""
    minimum = _minimum(trial)
    found = run_blockmm(
        trial, "threshold", trial.a, trial.a, transpose_b=True, minimum=minimum, metric="cosine"
    )
    _check_counts(trial, np.bincount(found.rows[...], minlength=trial.sides[0]))


def product_in_bands(queries: np.ndarray, corpus: np.ndarray) -> Callable[[], np.ndarray]:
    """Return a function that multiplies a band at a time into one touched buffer, and gives the last band."""
    columns = corpus.copy().T  # With the same array on both sides, NumPy could use its symmetric product.
    band = np.ones((_BAND_ROWS, len(corpus)), np.float32)

    def multiply() -> np.ndarray:
        for top in range(0, len(queries), _BAND_ROWS):
            last = np.matmul(queries[top : top + _BAND_ROWS], columns, out=band[: len(queries) - top])
        return last

    return multiply


def numpy_product(trial: Trial) -> None:
    """Time the full product alone. Nothing is selected."""
    x = np.load(trial.a)
    multiply = product_in_bands(x, x)
    with trial.timed():
        last = multiply()
    trial.require_close(last[-1], x.astype(np.float64) @ x[-1], 1e-5)


def _import_faiss():
    # The old OpenBLAS in faiss's wheel does not know new processors, and would use kernels a fifth as fast.
    for library in threadpool_info():
        if library["internal_api"] == "openblas":
            os.environ["OPENBLAS_CORETYPE"] = library["architecture"]
    import faiss

    return faiss


def _faiss_index(faiss, trial: Trial, metric: str):
    """Load the corpus, and return it with faiss's exact index of it."""
    x = np.load(trial.a)
    if metric == "cosine":
        faiss.normalize_L2(x)
    index = (faiss.IndexFlatIP if metric == "cosine" else faiss.IndexFlatL2)(x.shape[1])
    index.add(x)
    return x, index


def faiss_search(trial: Trial, metric: str = "cosine") -> None:
    faiss = _import_faiss()
    with trial.timed():
        x, index = _faiss_index(faiss, trial, metric)
        values, indices = index.search(x, NEIGHBOURS)
        np.savez(trial.out / "c.npz", values=values, indices=indices)
    check_best(trial, indices, scores_of(x, x, metric))


def faiss_range_search(trial: Trial) -> None:
    faiss = _import_faiss()
    minimum = _minimum(trial)
    with trial.timed():
        x, index = _faiss_index(faiss, trial, "cosine")
        row_starts, values, indices = index.range_search(x, minimum)
        np.savez(trial.out / "c.npz", row_starts, values, indices)
    _check_counts(trial, np.diff(row_starts.astype(np.int64)))


def scikit_learn(trial: Trial) -> None:
    """Search with scikit-learn by Euclidean distance, which is its quick path."""
    from sklearn.neighbors import NearestNeighbors

    with trial.timed():
        x = np.load(trial.a)
        values, indices = NearestNeighbors(n_neighbors=NEIGHBOURS, algorithm="brute").fit(x).kneighbors(x)
        np.savez(trial.out / "c.npz", values=values, indices=indices)
    check_best(trial, indices, scores_of(x, x, "euclidean"))
