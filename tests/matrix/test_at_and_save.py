"""`@` against NumPy and pandas, and `save` against what is read back."""

import threading
import tracemalloc

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
import xarray

import blockmm
from blockmm.errors import InputError, ResultExistsError
from blockmm.formats.raw import RawSource


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(found, expected)


def small_integers(shape, dtype):
    return np.random.default_rng(0).integers(0, 12, shape).astype(dtype)


@pytest.fixture(params=[40, 1 << 20])
def in_pieces_or_whole(request, monkeypatch):
    monkeypatch.setattr("blockmm.algorithms.at_operator._ENTRIES_AT_ONCE", request.param)


@pytest.mark.usefixtures("in_pieces_or_whole")
@pytest.mark.parametrize(
    "types", ["f4 f4", "f4 f8", "f8 i8", "i4 f4", "i1 i1", "? ?", "f2 f2", "c8 f8", "f4 c8"]
)
def test_an_array_on_either_side_gives_what_numpy_does(types):
    ours, theirs = types.split()
    for shape in ((7, 50), (50,)):
        values = small_integers(shape, ours)
        np.save("x.npy", values)
        x = blockmm.open_matrix("x.npy")
        for other_shape in ((50,), (50, 3), (2, 50, 1)):
            v = small_integers(other_shape, theirs)
            assert_same(x @ v, values @ v)
            v = v.mT if v.ndim > 1 else v
            assert_same(v @ x.T, v @ values.T)


@pytest.mark.usefixtures("in_pieces_or_whole")
def test_other_kinds_of_array_keep_their_kind():
    values, v = small_integers((9, 9), float), small_integers((9, 2), float)
    x = blockmm.open_matrix(pandas.DataFrame(values, list("abcdefghi")))
    frame = pandas.DataFrame(v, columns=["p", "q"])
    pandas.testing.assert_frame_equal(x @ frame, values @ frame)
    pandas.testing.assert_frame_equal(frame.T @ x, frame.T @ values)
    pandas.testing.assert_series_equal(blockmm.open_matrix(values[0]) @ frame, values[0] @ frame)
    assert_same(x @ frame["p"], values @ v[:, 0])
    assert_same(x @ v.tolist(), values @ v)
    assert_same(v.T.tolist() @ x, v.T @ values)
    assert_same(x @ torch.tensor(v), torch.tensor(values @ v))
    assert_same(torch.tensor(v).T @ x, torch.tensor(v.T @ values))
    assert_same(x @ np.ma.array(values), values @ np.ma.array(values))
    assert_same(x @ scipy.sparse.csr_array(v), values @ v)
    with pytest.raises(ValueError, match="does not match"):
        x @ v.T


def test_numpys_other_functions_still_load_the_matrix():
    values = small_integers((3, 3), float)
    x = blockmm.open_matrix(values.copy())
    assert_same(np.sqrt(x), np.sqrt(values))
    assert_same(np.sum(x, 0), values.sum(0))
    assert_same(values == x, np.ones((3, 3), bool))
    assert_same(np.matmul(x, x), values @ values)
    assert_same(xarray.DataArray(values) + x, xarray.DataArray(2 * values))
    total = values.copy()
    alias = total
    total += x
    assert_same(alias, 2 * values)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_the_matrix_is_not_loaded(dtype):
    np.lib.format.open_memmap("x.npy", "w+", dtype, (8000, 1000)).flush()
    x = blockmm.open_matrix("x.npy")
    x[:1100] @ np.ones(1000, dtype)  # imports
    tracemalloc.start()
    shapes = (x @ np.ones(1000, dtype)).shape, (np.ones(8000, dtype) @ x).shape
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shapes == ((8000,), (1000,))
    assert peak < 16e6


@pytest.mark.parametrize("out", ["y.zarr", "y.npy"])
def test_save_stores_a_view_with_its_labels(tmp_path, out):
    frame = pandas.DataFrame(small_integers((6, 4), float), list("abcdef"), list("pqrs"))
    y = blockmm.open_matrix(frame)[[4, 0, 2]].map(np.sqrt).T
    result = y.save(tmp_path / out)
    np.testing.assert_array_equal(result, np.sqrt(frame.iloc[[4, 0, 2]].T))
    if out == "y.zarr":
        assert (list(result.row_labels), list(result.column_labels)) == (list("pqrs"), list("eac"))
    with pytest.raises(ResultExistsError):
        y.save(tmp_path / out)
    assert y[:2].save(tmp_path / out, overwrite=True).shape == (2, 3)
    with pytest.raises(InputError, match="give a path"):
        y.save(None)


def test_save_reads_on_every_core(monkeypatch):
    values = small_integers((40, 30), "f4")
    np.save("x.npy", values)
    monkeypatch.setattr("blockmm.algorithms.convert.usable_cores", lambda: 2)
    both_are_reading, read = threading.Barrier(2, timeout=20), RawSource.read

    def read_together(self, box, into):
        both_are_reading.wait()
        read(self, box, into)

    monkeypatch.setattr(RawSource, "read", read_together)
    told = []
    result = blockmm.open_matrix("x.npy").save(
        "y.zarr", chunks=(10, 30), compressor="zstd", progress=told.append
    )
    np.testing.assert_array_equal(result, values)
    assert told[-1] == (1200, 1200)


@pytest.mark.parametrize("kind", [pandas.Series, pandas.DataFrame])
def test_pandas_labels_in_another_order_get_a_notice(notices, kind):
    values, vector = small_integers((5, 3), float), np.arange(3.0)
    x = blockmm.open_matrix(pandas.DataFrame(values, columns=list("abc")))
    for index in (list("abc"), None):
        x @ kind(vector, index)
    assert "position" not in notices()
    np.testing.assert_array_equal(np.ravel(x @ kind(vector, list("cba"))), values @ vector)
    assert notices().count("same labels in another order") == 1
