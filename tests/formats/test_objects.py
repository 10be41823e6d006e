"""Arrays of this process."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import dask
import dask.array
import numpy as np
import psutil
import pytest
import torch
import xarray

from blockmm.errors import StorageError
from blockmm.formats.dask import DaskSource
from blockmm.formats.opening import open_matrix
from blockmm.matrix.queries import locations_of
from tests.support.inputs import BackendArray, Sliceable, lazy_data_array, mapped
from tests.support.reading import assert_opens_as, contents, sample

X = sample((6, 6))
VIEWS = [np.s_[:], np.s_[1:, :3], np.s_[::2, ::3], np.s_[:1], np.s_[:, :1]]


@pytest.mark.parametrize("view", VIEWS, ids=str)
@pytest.mark.parametrize("kind", ["ndarray", "memmap", "tensor", "conjugate tensor"])
def test_an_array_and_its_transpose_share_a_source(tmp_path, kind, view):
    x = sample((6, 6), "complex64")
    array = {
        "ndarray": x,
        "memmap": mapped(x, tmp_path),
        "tensor": torch.tensor(x),
        "conjugate tensor": torch.tensor(x.conj()).conj(),
    }[kind][view]
    straight, turned = open_matrix(array), open_matrix(array.T)
    assert straight.view.identity == turned.view.identity
    assert straight.transposed != turned.transposed
    assert_opens_as(x[view], straight)
    assert_opens_as(x[view].T, turned)


def test_a_tensor_and_its_conjugate_are_different_matrices():
    tensor = torch.tensor(sample(dtype="complex64"))
    assert open_matrix(tensor).view.identity != open_matrix(tensor.conj()).view.identity


@pytest.mark.parametrize(
    "view", [np.s_[2:], np.s_[::-1, ::-2], np.s_[3], np.s_[:, 3], np.s_[4:5, 5:]], ids=str
)
def test_views_of_a_memmap(tmp_path, view):
    array = mapped(X.astype(">f4"), tmp_path)[view]
    assert locations_of(open_matrix(array).view) == (tmp_path / "x.npy",)
    assert_opens_as(X[view], array)


def test_repeated_rows_of_a_memmap(tmp_path):
    assert_opens_as(np.tile(X[1], (4, 1)), np.broadcast_to(mapped(X, tmp_path)[1], (4, 6)))


@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, 5:900:2]], ids=str)
def test_reading_a_memmap_does_not_make_it_resident(tmp_path, view):
    array = np.memmap(tmp_path / "x", "float32", "w+", shape=(2000, 10_000))
    assert not any(values.any() for _, values in open_matrix(array[view]).scan(1 << 18))
    (mapping,) = (each for each in psutil.Process().memory_maps() if each.path == str(tmp_path / "x"))
    assert mapping.rss == 0


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_unflushed_changes_to_a_memmap_are_seen(tmp_path, mode):
    array = mapped(X, tmp_path, mode)
    array += 1
    assert_opens_as(X + 1, array)


def test_a_memmap_whose_file_was_replaced_keeps_its_values(tmp_path):
    array = mapped(X, tmp_path)
    np.save(tmp_path / "new.npy", X + 1)
    (tmp_path / "new.npy").replace(tmp_path / "x.npy")
    assert_opens_as(X, array)


def test_a_tensor_that_requires_gradients_is_read_with_a_notice(caplog):
    assert_opens_as(X, torch.tensor(X))
    assert not caplog.text
    assert_opens_as(X, torch.nn.Parameter(torch.tensor(X)))
    assert "requires gradients" in caplog.text


@pytest.mark.parametrize(
    "wrap", [np.array, torch.tensor, dask.array.from_array, xarray.DataArray, Sliceable, list]
)
def test_vectors(wrap):
    assert_opens_as(X[0], wrap(X[0]))


def test_nested_lists():
    assert_opens_as(np.array([[1, 2], [3, 4]]), [[1, 2], (3, 4)])
    assert_opens_as(np.float32([[1, 2]]), [[1, 2]], dtype="float32")


def test_a_result_is_opened_as_what_it_names(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_opens_as(X, SimpleNamespace(as_operand=lambda: tmp_path / "x.npy"))


def test_a_dataset_gives_its_only_matrix_or_the_named_one():
    dataset = xarray.Dataset({"x": (("i", "j"), X), "v": ("i", X[0])})
    assert_opens_as(X, dataset)
    assert_opens_as(X[0], dataset, key="v")


def test_a_lazy_data_array_is_not_loaded_by_opening():
    backend = BackendArray(X)
    matrix = open_matrix(lazy_data_array(backend))
    assert backend.entries_read == 0
    assert_opens_as(X, matrix)


def test_dask_slices_are_computed_on_the_reading_thread():
    threads = set()

    def noted(block):
        threads.add(threading.current_thread())
        return block

    array = dask.array.from_array(X, chunks=((1, 5), (4, 2))).map_blocks(noted, meta=X[:0, :0])
    source = open_matrix(array).view
    assert isinstance(source, DaskSource)
    assert source.array is array
    with dask.config.set(scheduler="threads"):
        assert_opens_as(X, array)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.ma.masked_less(X, X.max()), "masked entries"), (X[:1], r"gave shape \(1, 6\)")],
)
def test_a_foreign_slice_is_neither_unmasked_nor_broadcast(values, message):
    array = Sliceable(X)
    matrix = open_matrix(array)
    array.array = values
    with pytest.raises(StorageError, match=message):
        contents(matrix)


def test_plain_inputs_import_no_heavy_library(tmp_path):
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys; from blockmm.formats.opening import open_matrix;"
        "open_matrix(sys.argv[1]); open_matrix([[1]]);"
        "print({'torch', 'zarr', 'h5py', 'dask', 'scipy', 'fsspec'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "x.npy"], text=True) == "set()\n"
