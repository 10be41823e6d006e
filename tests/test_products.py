"""Gram products, chains, selections, metrics and standardised views, against NumPy's brute force."""

import re
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import blockmm
from blockmm.errors import StorageError
from tests.support.helpers import (
    ROOT,
    integers,
    interrupt,
    normal,
    product,
    relative_error,
    saved,
    saved_pair,
)


@pytest.mark.parametrize(
    "options",
    [{}, {"tile": (48, 32, 48)}, {"chunks": (20, 30), "device_memory": "200kB"}, {"strassen": 1}],
    ids=str,
)
def test_gram_is_exactly_symmetric_and_reads_its_file_once(devices, options):
    x = normal((130, 70))
    result = blockmm.matmul(saved("x", x), "x.npy", "c.zarr", transpose_b=True, devices=devices, **options)
    assert result.plan.problem.coverage.is_triangular
    assert np.array_equal(result, np.asarray(result).T)
    assert relative_error(result, product(x, x.T)) < 2e-6
    assert result.stats.bytes_read == x.nbytes


def test_gram_does_little_more_than_half_the_arithmetic(virtual):
    cuda, x, entries = virtual(1), integers((3072, 4)), []
    blockmm.matmul(x[:4], x[:4])
    cuda.after_product = lambda card, out: entries.append(out.numel())
    assert np.array_equal(blockmm.matmul(x, x.T, tile=(3072, 4, 3072)), x @ x.T)
    assert sum(entries) < 0.55 * 3072**2


def test_gram_of_a_tall_matrix_with_an_addend(devices):
    x, addend = integers((30_000, 20), dtype=np.int8), integers((20, 20), dtype=np.int8)
    assert np.array_equal(blockmm.matmul(x.T, x, devices=devices, addend=addend), product(x.T, x) + addend)


def test_a_matrix_times_itself_is_no_gram_product():
    x = integers((20, 20))
    assert np.array_equal(blockmm.matmul(saved("x", x), "x.npy"), x @ x)


def best(scores, k, exclude_self=False):
    order = np.argsort(-scores, stable=True)
    if exclude_self:
        order = np.array([row[row != index][:k] for index, row in enumerate(order)])
    return order[:, :k], np.take_along_axis(scores, order[:, :k], 1)


@pytest.mark.parametrize(
    ("k", "tile", "exclude_self"),
    [(1, (32, 8, 32), True), (5, (32, 8, 32), False), (40, (50, 16, 50), False), (149, None, True)],
)
def test_topk_with_duplicates_and_pairs_across_tile_edges(devices, k, tile, exclude_self):
    x = integers((150, 12))
    x[31] = x[32] = x[149] = 4
    x[64:70] = x[:6]
    found = blockmm.topk(x, x.T, k=k, exclude_self=exclude_self, devices=devices, tile=tile)
    indices, values = best(product(x, x.T), k, exclude_self)
    assert np.array_equal(found.indices, indices)
    assert np.array_equal(found.values, values)


@settings(max_examples=25)
@given(
    k=st.integers(1, 6),
    width=st.integers(1500, 4000),
    spread=st.sampled_from([2, 1000]),
    dtype=st.sampled_from(["f4", "i4"]),
    seed=st.integers(0, 99),
)
def test_topk_of_wide_rows(device, k, width, spread, dtype, seed):
    scores = np.random.default_rng(seed).integers(-spread, spread, (9, width)).astype(dtype)
    found = blockmm.topk(np.eye(9, dtype=dtype), scores, k=k, devices=device, tile=(9, 9, width))
    assert np.array_equal(found.indices, best(scores, k)[0])


@pytest.mark.parametrize("width", [6, 3000])
def test_topk_never_chooses_nan_before_a_number(device, width):
    b = np.full((1, width), np.nan, np.float32)
    b[0, [2, 4, width - 1]] = -np.inf, 1, 3
    found = blockmm.topk(np.ones((2, 1), np.float32), b, k=5, devices=device)
    assert found.indices.tolist() == [[width - 1, 4, 2, 0, 1]] * 2


@pytest.mark.parametrize(("k", "exclude_self"), [(0, False), (9, False), (8, True), (2.0, False)])
def test_an_impossible_k_is_refused(k, exclude_self):
    with pytest.raises(ValueError, match="entries to choose from"):
        blockmm.topk(np.eye(8), np.eye(8), k=k, exclude_self=exclude_self)


def test_topk_streams_to_a_zarr_group():
    expected = saved_pair(3000, 8, 400)
    with pytest.raises(ValueError, match="give an out path"):
        blockmm.topk("a.npy", "b.npy", k=100, host_memory="3MB")
    blockmm.topk("a.npy", "b.npy", "top.zarr", k=100, host_memory="3MB", compressor="zstd")
    assert np.array_equal(zarr.open_group("top.zarr")["indices"], best(expected, 100)[0])
    assert blockmm.topk("a.npy", "b.npy", "top.zarr", k=1, overwrite=True).values.shape == (3000, 1)


@pytest.mark.parametrize("is_gram", [False, True])
@pytest.mark.parametrize(("absolute", "upper"), [(False, False), (True, False), (False, True)])
def test_threshold(devices, is_gram, absolute, upper):
    x = integers((110, 12))
    x[31] = x[32] = x[109] = 4
    scores = product(x, x.T)
    passes = np.triu((np.abs(scores) if absolute else scores) >= 30, 1 if upper else -110)
    options = {"absolute": absolute, "upper": upper, "devices": devices, "tile": (32, 8, 32)}
    found = blockmm.threshold(x, x.T if is_gram else x.T.copy(), minimum=30, **options)
    assert np.array_equal((found.rows, found.columns), np.nonzero(passes))
    assert np.array_equal(found.values, scores[passes])
    assert np.array_equal(found.to_scipy().toarray(), scores * passes)


@pytest.mark.parametrize("minimum", [-1e9, 1e9])
def test_threshold_of_everything_and_of_nothing_in_little_memory(minimum):
    expected = saved_pair(400, 8, 300)
    found = blockmm.threshold("a.npy", "b.npy", "over.zarr", minimum=minimum, host_memory="1MB")
    assert np.array_equal(found.values[...], expected[expected >= minimum])


def test_threshold_of_integers_is_exact():
    found = blockmm.threshold(np.array([[1]]), np.array([[2**40, 2**40 + 1]]), minimum=2**40 + 0.5)
    assert found.columns.tolist() == [1]


def test_threshold_stops_early_when_far_too_much_passes(monkeypatch):
    saved_pair(2000, 8, 2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**7))
    with pytest.raises(StorageError, match=r"too many entries pass: about [6-8][0-9.]+ MB"):
        blockmm.threshold("a.npy", "b.npy", "over.zarr", minimum=-1e9, tile=(64, 8, 64))
    assert sum(path.stat().st_size for path in Path().glob("over.zarr.partial/aside/*")) < 10**6


def test_plans_of_selections():
    operands = "1000000x384", "384x1000000"
    assert blockmm.plan(*operands, k=10).bytes_written == 10**6 * 10 * 12
    assert "depends on the data" in repr(blockmm.plan(*operands, minimum=0.9))


def test_correlation_of_data_far_from_zero(devices):
    x = normal((60, 500)) + np.float32(1e4)
    result = blockmm.matmul(saved("x", x), "x.npy", transpose_b=True, metric="correlation", devices=devices)
    assert result.plan.problem.coverage.is_triangular
    assert result.dtype == np.float32
    assert np.abs(np.asarray(result) - np.corrcoef(x.astype(np.float64))).max() < 1e-5


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float64])
def test_cosine_normalises_rows_of_a_and_columns_of_b(dtype):
    a, b = integers((30, 50), 1, dtype), np.asfortranarray(integers((50, 20), 2, dtype))
    expected = product(a, b) / np.outer(
        np.linalg.norm(a.astype(float), axis=1), np.linalg.norm(b.astype(float), axis=0)
    )
    assert np.allclose(blockmm.matmul(a, b, metric="cosine", host_memory="200kB"), expected, atol=1e-6)
    assert np.allclose(blockmm.topk(a, b, k=1, metric="cosine").values[:, 0], expected.max(1), atol=1e-6)


@pytest.mark.parametrize(
    ("metric", "value", "word"), [("cosine", 0, "zero"), ("correlation", 0.1, "constant")]
)
def test_a_flat_vector_scores_zero(notices, metric, value, word):
    x = normal((5, 777), dtype=np.float64)
    x[2] = value
    result = np.asarray(blockmm.matmul(x, x.T, metric=metric))
    assert not result[2].any()
    assert np.allclose(np.diag(result), [1, 1, 0, 1, 1])
    assert f"1 {word} vector" in notices()


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("missing", "dtype"), [(-1, np.int8), (np.nan, np.float32)])
@pytest.mark.parametrize("order", "CF")
def test_standardize(axis, missing, dtype, order):
    values = np.random.default_rng(0).integers(-1, 3, (40, 300)).astype(float)
    values[values < 0] = np.nan
    stored = saved("x", np.asarray(np.where(np.isnan(values), missing, values), dtype, order))
    z = np.nan_to_num(
        (values - np.nanmean(values, axis, keepdims=True)) / np.nanstd(values, axis, keepdims=True)
    )
    view = blockmm.open_matrix(stored).standardize(axis=axis, missing=missing)
    result = blockmm.matmul(view, view.T, host_memory="150kB")
    assert result.plan.problem.coverage.is_triangular
    assert relative_error(result, z @ z.T) < 1e-6


def test_standardize_with_given_statistics_resumes_and_notices_a_change():
    x, mean = integers((100, 30), dtype=np.int8), np.arange(30)
    saved("x", x)

    def gram(scale):
        a, b = (blockmm.open_matrix("x.npy").standardize(mean=mean, scale=scale) for _ in range(2))
        return blockmm.matmul(a, b.T, "c.zarr", tile=(32, 32, 32))

    interrupt(lambda: gram(2), after=3)
    with pytest.raises(FileExistsError, match="normalisation"):
        gram(4)
    result = gram(2)
    assert (result.stats.tiles_resumed, result.stats.tiles_computed) == (3, 7)
    assert np.array_equal(result, (x - mean) @ (x - mean).T / 4)


def test_a_chain_takes_the_cheap_order_and_reads_each_matrix_once():
    expected, x = saved_pair(200, 300, 250), integers((250,), 3)
    result = blockmm.chain(["a.npy", "b.npy", saved("x", x)])
    assert result.plan.order == "A (B C)"
    assert np.array_equal(result, expected @ x)
    assert result.stats.bytes_read == 4 * (200 * 300 + 300 * 250 + 250 + 300)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 30), min_size=3, max_size=7))
def test_any_chain(sides):
    factors = [integers(shape, index, np.int8) for index, shape in enumerate(pairwise(sides))]
    result = blockmm.chain(factors, alpha=2)
    assert np.array_equal(result, 2 * np.linalg.multi_dot([factor.astype(np.int64) for factor in factors]))
    path = np.einsum_path(
        *(part for i, factor in enumerate(factors) for part in (factor, [i, i + 1])),
        optimize=("optimal", 10**9),
    )
    cheapest = float(re.search(r"Optimized FLOP count: +(\S+)", path[1])[1])
    assert sum(2 * step.problem.work(step.problem.region) for step in result.plan.steps) <= cheapest * 1.001


def test_large_intermediates_go_beside_the_result_resume_and_are_removed():
    factors = [integers((200, 200), seed) for seed in range(3)]
    paths = [saved(name, factor) for name, factor in zip("abx", factors, strict=True)]
    options = {"host_memory": "400kB", "tile": (100, 50, 100)}
    with pytest.raises(ValueError, match="give an out path"):
        blockmm.chain(paths, **options)
    interrupt(lambda: blockmm.chain(paths, "c.zarr", **options), after=6)
    assert Path("c.zarr.partial/steps/AB").exists()
    result = blockmm.chain(paths, "c.zarr", **options)
    assert (result.stats.tiles_resumed, result.stats.tiles_computed) == (2, 2)
    assert np.array_equal(result, np.linalg.multi_dot(factors))
    assert [path.name for path in Path().glob("c.*")] == ["c.zarr"]
    assert blockmm.chain(paths, "c.zarr", **options).stats.tiles_computed == 0


def test_a_chain_is_refused_before_its_first_product():
    saved_pair(8, 8, 8)
    with pytest.raises(ValueError, match="matrix 2 is 8 × 8 and matrix 3 is 7 × 8"):
        blockmm.chain(["a.npy", "b.npy", np.ones((7, 8))])
    with pytest.raises(ValueError, match="is the input"):
        blockmm.chain(["a.npy", "b.npy", "b.npy"], "a.npy", overwrite=True)


def write_sea_surface_temperatures():
    """Write three modes and some noise on a grid with an island, and return the values and the latitudes."""
    import xarray as xr

    modes = normal((40, 3), 5) * [3, 2, 1] @ normal((3, 6 * 8), 6) + 0.1 * normal((40, 6 * 8), 7)
    values = (288 + modes).reshape(40, 6, 8).astype(np.float32)
    values[:, 2:4, 3:6] = np.nan
    latitudes = np.linspace(-75, 60, 6)
    xr.Dataset({"sst": (("time", "lat", "lon"), values)}, {"lat": latitudes}).to_netcdf("sst.nc")
    return values, latitudes


def write_study():
    """Write three populations' genotypes, some of which fail a filter. Return the others' relationships."""
    from bed_reader import to_bed

    random = np.random.default_rng(5)
    frequencies = np.repeat(random.uniform(0.1, 0.9, (3, 300)), [35, 20, 9], axis=0)
    calls = random.binomial(2, frequencies).astype(float)
    calls[:, :5] = np.eye(64, 5, -10)  # rare
    calls[20:30, 5:9] = calls[:2, 100:200] = calls[40, 9:20] = np.nan
    to_bed("study.bed", calls)
    kept = calls[2:, 9:]
    p = np.nanmean(kept, 0) / 2
    z = np.nan_to_num((kept - 2 * p) / np.sqrt(2 * p * (1 - p)))
    return z @ z.T / z.shape[1]


def write_cells():
    """Write counts for 2,100 genes in 80 cells, of which the first has none and the second too few."""
    import anndata
    import pandas as pd
    import scipy.sparse

    random = np.random.default_rng(5)
    counts = random.poisson(random.lognormal(-1, 1, 2100), (80, 2100)).astype(np.float32)
    counts[0] = counts[1, 100:] = 0
    obs, var = (pd.DataFrame(index=pd.Index([f"n{i}" for i in range(n)], dtype=object)) for n in counts.shape)
    anndata.AnnData(scipy.sparse.csr_matrix(counts), obs=obs, var=var).write_h5ad("cells.h5ad")
    return counts[2:].astype(float)


def write_measurements():
    """Write a table with an incomplete row, a constant column and a gap. Return what should be kept."""
    table = pandas.DataFrame(normal((60, 21), 13, float)).add_prefix("feature").add_prefix("sample", axis=0)
    table["feature4"] = 1.5
    table.iloc[2, :9] = table.iloc[5, 7] = np.nan
    table.to_csv("measurements.csv")
    return table.drop(index="sample2", columns="feature4")


def write_documents():
    """Write vectors with ids, in one file and in two. Row 50 repeats row 3, and row 120 is close to row 7."""
    vectors, ids = normal((200, 32), 14), [f"doc{row}" for row in range(200)]
    vectors[50] = vectors[3]
    vectors[120] = vectors[7] + 0.05 * vectors[8]
    pandas.DataFrame({"id": ids, "embedding": list(vectors)}).to_parquet("documents.parquet")
    pandas.DataFrame({"id": ids}).to_csv("ids.csv", index=False)
    saved("vectors", vectors)
    return vectors


def test_the_recipes_in_the_docs():
    from sklearn.cluster import KMeans
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.neighbors import KernelDensity, NearestNeighbors

    embeddings, expression = normal((300, 32), 1), normal((200, 40), 2)
    expression[7] = expression[3] * -2 + 5
    genotypes = np.random.default_rng(3).integers(-1, 3, (50, 400)).astype(np.int8)
    for name, values in {"embeddings": embeddings, "expression": expression, "genotypes": genotypes}.items():
        saved(name, values)
    saved("new_rows", embeddings[:20]), saved("targets", targets := normal(300, 4, float))
    temperatures, latitudes = write_sea_surface_temperatures()
    study = write_study()
    saved("classes", classes := np.arange(300) % 7)
    saved("assays", assays := np.where(normal((40, 25), 11) > 0.5, np.nan, normal((40, 25), 12)))
    counts = write_cells()
    measurements = write_measurements()
    documents = write_documents()
    found = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL):
        exec(code, found)

    u, s, vt = np.linalg.svd(((measurements - measurements.mean()) / measurements.std(ddof=0)).fillna(0))
    scores = pandas.read_csv("scores.csv", index_col=0)
    assert list(scores.index) == list(measurements.index)
    assert list(found["loadings"].index) == list(measurements.columns)
    assert (
        relative_error(scores.to_numpy() @ found["loadings"].to_numpy().T, u[:, :3] * s[:3] @ vt[:3]) < 1e-6
    )
    assert np.allclose(found["explained"], s[:3] ** 2 / (s**2).sum())
    for table in found["duplicates"], pandas.read_csv("duplicates.csv"), pandas.read_parquet("close.parquet"):
        assert table[["row", "column"]].to_numpy().tolist() == [["doc3", "doc50"], ["doc7", "doc120"]]
    assert np.array_equal(np.load("deduplicated.npy"), np.delete(documents, [50, 120], axis=0))
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    assert np.array_equal(found["neighbours"].indices, best(product(unit, unit.T), 10, exclude_self=True)[0])
    from_graph = NearestNeighbors(n_neighbors=10, metric="precomputed").fit(found["graph"]).kneighbors()[1]
    assert np.array_equal(from_graph, NearestNeighbors(n_neighbors=10).fit(embeddings).kneighbors()[1])
    assert list(zip(*found["network"].nonzero(), strict=True)) == [(3, 7)]
    cosines = np.where(classes[:, None] == classes, -np.inf, product(unit, unit.T))
    assert np.array_equal(found["negatives"].indices, best(cosines, 10)[0])
    complete = pandas.DataFrame(assays.T).corr(min_periods=3).to_numpy()
    assert np.allclose(
        found["strong"].to_scipy().toarray(), np.triu(np.where(abs(complete) >= 0.5, complete, 0), 1)
    )
    assert len(found["strong"])
    assert len(found["related"])
    assert np.allclose(found["related"]["value"], study[np.triu(study >= 0.1, 1)], 1e-5)
    called = np.where(genotypes < 0, np.nan, genotypes)
    z = np.nan_to_num((called - np.nanmean(called, 0)) / np.nanstd(called, 0))
    assert relative_error(found["relationships"], z @ z.T / 400) < 1e-6
    assert relative_error(found["grm"], study) < 1e-6
    leading = np.linalg.eigh(study)[1][:, :-3:-1]
    cosines = leading.T @ (found["ancestry"] / np.linalg.norm(found["ancestry"], axis=0))
    assert np.allclose(np.abs(cosines), np.eye(2), atol=1e-3)
    assert relative_error(np.load("projected.npy"), product(embeddings, found["basis"])) < 1e-6
    assert relative_error(found["scores"], product(embeddings, embeddings.T) @ found["weights"]) < 1e-5
    assert np.allclose(found["variances"] * 299 / 300, np.linalg.eigvalsh(np.corrcoef(embeddings.T))[:-6:-1])
    assert relative_error(found["new_scores"], found["first_scores"][:20]) < 1e-5
    ridge = np.linalg.solve(product(embeddings.T, embeddings) + 10 * np.eye(32), embeddings.T @ targets)
    assert relative_error(found["coefficients"], ridge) < 1e-12
    ridge = KernelRidge(alpha=0.5, kernel="rbf", gamma=0.02).fit(embeddings.astype(float), targets)
    assert relative_error(found["predictions"], ridge.predict(embeddings[:20])) < 1e-4
    density = KernelDensity(bandwidth=2.0).fit(embeddings).score_samples(embeddings[:20])
    assert np.allclose(found["log_density"], density, rtol=0, atol=1e-4)
    clusters = KMeans(8, init=embeddings[:8], n_init=1, max_iter=10, tol=0).fit(embeddings)
    assert relative_error(found["centres"], clusters.cluster_centers_) < 1e-5
    assert np.allclose(found["shares"], found["variances"] * 299 / 300 / 32)
    logged = np.log1p(counts / counts.sum(1, keepdims=True) * 1e4)
    variable = logged[:, np.argsort(logged.var(0))[-2000:]]
    u, s, _ = np.linalg.svd((variable - variable.mean(0)) / variable.std(0), full_matrices=False)
    assert np.allclose(found["cell_pca"].s, s[:50], 1e-5)
    nearest_cells = NearestNeighbors(n_neighbors=15).fit(u[:, :50] * s[:50]).kneighbors()[1]
    assert np.mean(np.asarray(found["similar_cells"].indices) == nearest_cells) > 0.99
    anomalies = (temperatures - temperatures.mean(0, float)) * np.sqrt(np.cos(np.deg2rad(latitudes)))[:, None]
    u, s, vt = np.linalg.svd(np.nan_to_num(anomalies).reshape(40, -1), full_matrices=False)
    patterns = found["patterns"].reshape(3, -1)
    assert np.array_equal(np.isnan(patterns[0]), np.isnan(temperatures[0]).ravel())
    assert relative_error(found["time_series"] @ np.nan_to_num(patterns), u[:, :3] * s[:3] @ vt[:3]) < 1e-4
    assert np.allclose(found["eofs"].explained_variance_ratio, s[:3] ** 2 / (s**2).sum(), 1e-4)
    assert np.array_equal(np.vstack([answer.indices for answer in found["answers"]])[:, 0], range(20))
