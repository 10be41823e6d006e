"""xarray's DataArrays, Variables and Datasets."""

from typing import Any

from blockmm.errors import quoted
from blockmm.sources import dask, ndarray
from blockmm.sources.matrix import Matrix
from blockmm.sources.request import Request, sparse_refusal
from blockmm.sources.sliced import chunked_storage, open_sliced


def open_object(labelled: Any, request: Request) -> Matrix:
    if hasattr(labelled, "data_vars"):
        arrays = {str(key): array for key, array in labelled.data_vars.items()}
        labelled = arrays[request.choose("the Dataset", {key: array.shape for key, array in arrays.items()})]
        request = Request(dtype=request.dtype)
    label = getattr(labelled, "name", None)
    name = "the DataArray" if label is None else f"the DataArray {quoted(str(label))}"
    request.require_no_key(name)
    variable = getattr(labelled, "variable", labelled)
    if variable.__dask_graph__() is not None:
        return dask.open_object(variable.data, request)
    # Asking a variable that is still on disk for its data would load all of it.
    if getattr(variable, "_in_memory", False):
        return ndarray.open_object(variable.values, request, name)
    if hasattr(variable._data, "nnz"):
        raise sparse_refusal(name)
    preferred = variable.encoding.get("preferred_chunks", {})
    chunks = [preferred.get(dimension) for dimension in variable.dims]
    return open_sliced(variable, name, chunked_storage(chunks, variable.dtype.itemsize))
