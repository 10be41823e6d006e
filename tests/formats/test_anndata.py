"""The names in files that anndata itself wrote."""

import pickle

import anndata
import h5py
import pandas as pd
import pytest
import zarr

import blockmm
from tests.support.helpers import integers

# anndata warns of its own coming changes, and of those of pandas and zarr.
pytestmark = pytest.mark.filterwarnings("ignore")

CELLS = ["AAAC-1", "célula", "AAAG-1", "TTTG-2"]
GENES = ["MS4A1", "CD4", "CD8A"]


def written(path, cells=None):
    """Write a file in which the last gene has been filtered out, except from `raw`."""
    data = anndata.AnnData(integers((4, 3)))
    data.obs.index = pd.Index(CELLS, dtype=object) if cells is None else cells
    data.var.index = pd.Index(GENES, dtype=object, name="symbol")
    data.varm["loadings"] = integers((3, 4))
    data.raw = data
    data = anndata.AnnData(data.X[:, :2], data.obs, data.var[:2], raw=data.raw)
    data.layers["counts"] = data.X
    data.obs["total"] = data.X.sum(1)
    data.obsm["X_pca"] = integers((4, 2))
    data.obsp["distances"] = integers((4, 4))
    data.varm["PCs"] = integers((2, 4))
    data.uns["other"] = integers((4, 2))
    with anndata.settings.override(allow_write_nullable_strings=True):
        (data.write_h5ad if path.endswith(".h5ad") else data.write_zarr)(path)


def names(source):
    matrix = pickle.loads(pickle.dumps(blockmm.open_matrix(source)))
    return [None if side is None else side.tolist() for side in (matrix.row_labels, matrix.column_labels)]


@pytest.mark.parametrize("path", ["d.h5ad", "d.zarr"])
def test_each_array_has_the_names_of_its_place(path):
    written(path)
    expected = {
        "X": [CELLS, GENES[:2]],
        "layers/counts": [CELLS, GENES[:2]],
        "obs/total": [CELLS, None],
        "obsm/X_pca": [CELLS, None],
        "obsp/distances": [CELLS, CELLS],
        "varm/PCs": [GENES[:2], None],
        "raw/X": [CELLS, GENES],
        "raw/varm/loadings": [GENES, None],
        "uns/other": [None, None],
    }
    assert {key: names(f"{path}:{key}") for key in expected} == expected
    if path == "d.zarr":
        assert names("d.zarr/X") == names(zarr.open(path)["X"]) == expected["X"]
    else:
        with h5py.File(path) as file:
            assert names(file["X"]) == expected["X"]
    x = blockmm.open_matrix(f"{path}:X")
    assert blockmm.matmul(x.T, x, "c.npy", devices="cpu").row_labels.tolist() == GENES[:2]


@pytest.mark.parametrize("path", ["d.h5ad", "d.zarr"])
@pytest.mark.parametrize("dtype", ["string[python]", "category"])
def test_nullable_and_categorical_names(path, dtype):
    cells = [*CELLS[:3], None]
    written(path, pd.Index(cells, dtype=object).astype(dtype))
    assert names(f"{path}:X")[0] == cells


def test_a_table_of_another_length_gives_no_names():
    written("d.h5ad")
    with h5py.File("d.h5ad", "r+") as file:
        file["layers/short"] = integers((3, 2))
    assert names("d.h5ad:layers/short") == [None, GENES[:2]]
