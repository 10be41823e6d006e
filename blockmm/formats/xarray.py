"""xarray's DataArrays, Variables and Datasets."""

from typing import Any

import numpy as np

from blockmm.errors import quoted
from blockmm.formats import conventions, dask, ndarray
from blockmm.formats.request import Request, sparse_refusal
from blockmm.formats.sliced import chunked_storage, open_sliced
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix


def open_object(labelled: Any, request: Request) -> Matrix:
    if hasattr(labelled, "data_vars"):
        arrays = {str(key): array for key, array in labelled.data_vars.items()}
        labelled = arrays[request.choose("the Dataset", {key: array.shape for key, array in arrays.items()})]
        request = Request(dtype=request.dtype)
    label = getattr(labelled, "name", None)
    name = "the DataArray" if label is None else f"the DataArray {quoted(str(label))}"
    request.require_no_key(name)
    variable, indexes = getattr(labelled, "variable", labelled), getattr(labelled, "indexes", {})
    matrix = _open_variable(variable, name, request).labelled(
        *(
            Labels.of(indexes[axis], str(axis)) if axis in indexes else Labels(None, str(axis))
            for axis in variable.dims
        )
    )
    fills = (variable.encoding.get(key) for key in conventions.FILLS)
    has_fills = any(fill is not None and np.all(fill == fill) for fill in fills)
    return conventions.decoded_already(matrix) if has_fills and matrix.dtype.kind == "f" else matrix


def _open_variable(variable: Any, name: str, request: Request) -> Matrix:
    if variable.__dask_graph__() is not None:
        return dask.open_object(variable.data, request)
    # Asking a variable that is still on disk for its data would load all of it.
    if getattr(variable, "_in_memory", False):
        return ndarray.open_object(variable.values, request, name)
    if hasattr(variable._data, "nnz"):
        raise sparse_refusal(name)
    preferred = variable.encoding.get("preferred_chunks", {})
    chunks = [preferred.get(dimension) for dimension in variable.dims]
    return open_sliced(
        variable, name, chunked_storage(chunks, variable.shape or (1,), variable.dtype.itemsize)
    )
