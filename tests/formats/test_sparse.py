"""Sparse matrices: AnnData's files and objects, scipy's, and those that are untidy or damaged."""

import pickle
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import blockmm
from blockmm import open_matrix
from blockmm.errors import BlockmmError, BudgetError, InputError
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
