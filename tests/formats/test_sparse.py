"""Sparse matrices: AnnData's files and objects, scipy's, and those that are untidy or damaged."""

import pickle
import tracemalloc
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import blockmm
from blockmm import open_matrix
from blockmm.errors import BlockmmError, BudgetError, InputError
from blockmm.matrix.mapped import Map
from blockmm.matrix.sparse import SparseBlock
from blockmm.util.geometry import Box
from tests.support.helpers import integers, interrupt, product
from tests.support.inputs import write_sparse_hdf5, write_sparse_zarr
from tests.support.reading import assert_opens_as

X = np.random.default_rng(0).poisson(0.3, (40, 9)).astype(np.float32)
X[[0, 17, 39]] = 0
CELLS = [f"cell {number}" for number in range(40)]
GENES = [f"gene {number}" for number in range(9)]


def annotated(kind):
    """Return six of the genes, with a layer, and with all nine in `raw`."""
    obs, var = (pd.DataFrame(index=pd.Index(names, dtype=object)) for names in (CELLS, GENES))
    whole = anndata.AnnData(scipy.sparse.coo_matrix(X).asformat(kind), obs=obs, var=var)
    adata = anndata.AnnData(whole.X[:, :6], obs=obs, var=var[:6], layers={"twice": 2 * whole.X[:, :6]})
    adata.raw = whole
    return adata


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize("place", ["h5ad", "zarr", "memory", "backed"])
def test_anndata_gives_x_layers_and_raw_with_their_names(kind, place, tmp_path):
    source = annotated(kind)
    if place != "memory":
        path = tmp_path / "cells"
        with warnings.catch_warnings(action="ignore"):
            source.write_zarr(path) if place == "zarr" else source.write_h5ad(path)
        source = anndata.read_h5ad(path, backed="r") if place == "backed" else path
    for key, expected in {"X": X[:, :6], "layers/twice": 2 * X[:, :6], "raw/X": X}.items():
        matrix = open_matrix(source, key=key)
        assert_opens_as(expected, matrix)
        assert list(matrix.row_labels) == CELLS
        assert list(matrix.column_labels) == GENES[: expected.shape[1]]
    if place == "backed":
        with pytest.raises(InputError, match="view of a file"):
            open_matrix(source[:5])
        matrices = [open_matrix(source), open_matrix(source.X)]
        source.file.close()
        for matrix in matrices:
            assert matrix.fingerprint() == open_matrix(path, key="X").fingerprint()
            assert_opens_as(X[:, :6], pickle.loads(pickle.dumps(matrix)))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_every_format_of_scipy(kind):
    assert_opens_as(X, scipy.sparse.coo_array(X).asformat(kind))
    assert_opens_as(X, scipy.sparse.coo_matrix(X).asformat(kind))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float64", "complex64"])
def test_types_vectors_and_matrices_with_nothing_stored(dtype, tmp_path):
    for x in (X.astype(dtype), np.zeros((3, 4), dtype), np.zeros((0, 4), dtype)):
        assert_opens_as(x, scipy.sparse.csr_array(x))
        assert_opens_as(x, write_sparse_hdf5(tmp_path / "x.h5ad", x))
    assert_opens_as(X[1].astype(dtype), scipy.sparse.coo_array(X[1].astype(dtype)))


@pytest.mark.parametrize("kind", ["csr", "csc"])
def test_a_compressed_npz_is_loaded_as_stored_and_within_the_budget(kind, tmp_path):
    x = scipy.sparse.random_array((2000, 2000), density=0.1, format=kind, dtype=np.float32)
    scipy.sparse.save_npz(tmp_path / "x.npz", x)
    vector = np.ones(2000, np.float32)
    product = blockmm.matmul(tmp_path / "x.npz", vector, devices="cpu", host_memory="12MB")
    assert np.allclose(product, x @ vector, rtol=1e-4)
    with pytest.raises(BudgetError):
        blockmm.matmul(tmp_path / "x.npz", vector, devices="cpu", host_memory="2MB")


def untidy():
    """Return X with each entry split in two, and each row's entries shuffled."""
    entries = scipy.sparse.coo_array(X)
    rows, columns = np.tile(entries.coords, 2)
    data = np.concatenate([entries.data + 1, -np.ones_like(entries.data)])
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), rows))
    pointers = np.searchsorted(rows[order], np.arange(len(X) + 1))
    return scipy.sparse.csr_array((data[order], columns[order], pointers), shape=X.shape)


def test_unsorted_and_repeated_indices_are_added_up_and_left_as_they_are(tmp_path):
    x = untidy()
    for source in (x, write_sparse_hdf5(tmp_path / "x.h5ad", x)):
        assert_opens_as(X, source)
        assert_opens_as(X[3:30, 2:7], open_matrix(source)[3:30, 2:7])
    assert np.array_equal(x.indices, untidy().indices)
    assert np.array_equal(x.data, untidy().data)


def changed(vector, position, value):
    vector = vector.astype(np.int64)
    vector[position] = value
    return vector


DAMAGE = {
    "index too large": ("indices", lambda indices: changed(indices, 5, 9), "indices outside 0 to 8"),
    "index that wraps": ("indices", lambda indices: changed(indices, 5, 2**32), "indices outside"),
    "negative index": ("indices", lambda indices: changed(indices, 5, -1), "indices outside"),
    "fractional indices": ("indices", lambda indices: indices / 2, "not a vector of integers"),
    "decreasing indptr": ("indptr", lambda indptr: changed(indptr, 20, 1), "indptr decreases"),
    "late indptr": ("indptr", lambda indptr: np.maximum(indptr, 1), "does not start at 0"),
    "long indptr": ("indptr", lambda indptr: changed(indptr, -1, 10**12), "reaches past"),
    "short indptr": ("indptr", lambda indptr: indptr[:-1], "needs 41"),
    "short data": ("data", lambda data: data[:-1], "indices for"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_clear_error(damage, tmp_path):
    key, change, message = DAMAGE[damage]
    x = scipy.sparse.csr_array(X)
    setattr(x, key, change(getattr(x, key)))
    for source in (x, write_sparse_hdf5(tmp_path / "x.h5ad", x), write_sparse_zarr(tmp_path / "x.zarr", x)):
        with pytest.raises(BlockmmError, match=message):
            blockmm.matmul(source, X.T, devices="cpu")


def test_damaged_coordinates_never_reach_scipys_conversion():
    x = scipy.sparse.coo_array(X)
    x.coords[0][3] = 10**9
    with pytest.raises(InputError, match="exceeds"):
        open_matrix(x)


# Work on the stored entries


def awkward(dtype, seed):
    """Return a sparse matrix and its dense equal, with empty and full lines, stored zeros and odd values."""
    random = np.random.default_rng(seed)
    dense = (random.poisson(0.4, (60, 11)) * random.choice([-1, 1, 3], (60, 11))).astype(dtype)
    dense[7] = dense[:, 3] = 3
    dense[9] = dense[:, 4] = 0
    if dense.dtype.kind == "f":
        dense[:, 5] += 1e6
        dense[random.integers(0, 60, 3), 6] = np.nan
    is_stored = (dense != 0) | (random.random(dense.shape) < 0.1)
    rows, columns = np.nonzero(is_stored)
    return scipy.sparse.coo_array((dense[is_stored], (rows, columns)), shape=dense.shape), dense


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(SparseBlock, "make_dense", lambda *_: pytest.fail("a block was made dense"))


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize("dtype", ["bool", "int16", "int64", "float32", "float64"])
def test_statistics_of_subsets_and_maps_need_only_the_stored_entries(kind, dtype, never_dense, monkeypatch):
    monkeypatch.setattr("blockmm.formats.sparse.MAX_STORED_AT_ONCE", 50)
    entries, dense = awkward(dtype, seed=1)
    random = np.random.default_rng(0)
    rows, columns = random.integers(0, 60, 70), random.permutation(11)[:9]
    by_row, by_column, by_entry = (1 + random.random(shape) for shape in [(70, 1), 11, (70, 11)])

    def scaled(v, by_row, by_column, by_entry):
        return np.tanh(v / by_row) * by_column * by_entry

    x = open_matrix(entries.asformat(kind))
    mapped = x[rows].map(scaled, by_row, by_column, by_entry)[5:, columns]
    mapped_dense = scaled(dense[rows], by_row, by_column, by_entry)[5:, columns]
    for matrix, values in [(x, dense), (mapped, mapped_dense)]:
        for axis in (0, 1):
            frame = pd.DataFrame(values.T if axis else values, dtype=float)
            expected = [frame.count(), (frame.fillna(0) != 0).sum(), frame.sum(), frame.mean()]
            expected += [frame.var(ddof=0), frame.min(), frame.max()]
            np.testing.assert_allclose(matrix.describe(axis).T, expected, rtol=1e-9, atol=1e-12)
    for missing in (None, 0, 3, np.nan):
        z, expected = (each.standardize(missing=missing) for each in (x, open_matrix(dense)))
        np.testing.assert_allclose([z.mean, z.scale], [expected.mean, expected.scale], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("chunks", [None, (7,)])
def test_subsets_in_any_order_and_maps_are_as_in_numpy(chunks, tmp_path, monkeypatch):
    monkeypatch.setattr("blockmm.formats.sparse._MIN_GAP", 4)
    x = open_matrix(write_sparse_hdf5(tmp_path / "x.h5ad", untidy(), chunks=chunks))
    totals = X.sum(1, keepdims=True)
    functions = [
        lambda v, total: v / (total + 1),
        lambda v, total: (v * v).astype(np.float16),
        lambda v, total: v > total / 4,
        lambda v, total: v + total,
        lambda v, total: v / total,  # Some totals are 0, and there the zeros become NaN.
    ]
    random = np.random.default_rng(0)
    for function in functions:
        with np.errstate(invalid="ignore"):
            expected = function(X, totals)
        for rows in (np.arange(40), random.integers(0, 40, 50), np.flatnonzero(random.random(40) < 0.3)):
            columns = random.integers(0, 9, 12)
            assert_opens_as(expected[np.ix_(rows, columns)], x.map(function, totals)[rows][:, columns])
    with np.errstate(divide="ignore"):
        assert_opens_as(1 / -X, x.map(np.negative).map(lambda v: 1 / v))


def test_a_map_that_keeps_zeros_sees_only_the_stored_entries_of_the_subset(monkeypatch):
    sizes = []
    evaluate = Map.evaluate
    monkeypatch.setattr(Map, "evaluate", lambda *args: (sizes.append(args[-1].size), evaluate(*args)))
    z = open_matrix(scipy.sparse.csr_array(X)).map(np.log1p)[:, [7, 2]].standardize(mean=1, scale=2)
    np.testing.assert_allclose(z, (np.log1p(X[:, [7, 2]]) - 1) / 2, rtol=1e-6)
    assert sum(sizes) == np.count_nonzero(X[:, [7, 2]])


def test_full_rows_among_empty_ones_are_read_within_the_declared_memory(tmp_path):
    dense = np.zeros((4000, 500), np.float32)
    dense[:200] = 1
    x = open_matrix(write_sparse_hdf5(tmp_path / "x.h5ad", dense, chunks=True))
    view = x.map(np.log1p)[::-1, ::10].view
    into = np.empty((400, 50), np.float32)
    view.read(Box(range(400), range(50)), into)
    tracemalloc.start()
    view.read(Box(range(3600, 4000), range(50)), into)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(into, np.log1p(dense[:400, ::10])[::-1])
    assert peak <= into.size * view.layout.scratch_per_entry


def test_a_run_over_a_sparse_file_resumes(tmp_path):
    x = np.maximum(integers((200, 20)), 0)
    path = write_sparse_hdf5(tmp_path / "x.h5ad", x)

    def run():
        return blockmm.matmul(path, path, "c.zarr", transpose_b=True, tile=(16, 20, 16), devices="cpu")

    interrupt(run)
    result = run()
    assert result.stats.tiles_resumed > 0
    assert np.array_equal(result, product(x, x.T))
