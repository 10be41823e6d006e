"""Open xarray's DataArrays, Variables and Datasets, without loading those that are lazy."""

from dataclasses import replace
from typing import Any

import numpy as np

from blockmm.errors import quoted
from blockmm.formats import conventions, dask, ndarray
from blockmm.formats.request import Request, sparse_refusal
from blockmm.formats.sliced import layout_of_sliced, open_sliced
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix


def open_object(labelled: Any, request: Request) -> Matrix:
    """Open an xarray object, with its coordinates as labels. Of a Dataset, `request` picks one variable."""
    if hasattr(labelled, "data_vars"):
        arrays = {str(key): array for key, array in labelled.data_vars.items()}
        chosen = request.choose("the Dataset", {key: array.shape for key, array in arrays.items()})
        labelled = arrays[chosen]
        request = Request(dtype=request.dtype)
    own_name = getattr(labelled, "name", None)
    name = "the DataArray" if own_name is None else f"the DataArray {quoted(str(own_name))}"
    request.require_no_key(name)
    # A Variable is a DataArray's values and dimensions, without its name and its indexes.
    variable = getattr(labelled, "variable", labelled)
    indexes = getattr(labelled, "indexes", {})
    axis_labels = [_axis_labels(indexes.get(dimension), str(dimension)) for dimension in variable.dims]
    matrix = _open_variable(variable, name, request).labelled(*axis_labels)
    if _declares_fill_values(variable) and matrix.dtype.kind == "f":
        return conventions.count_nan_as_missing(matrix)
    return matrix


def _axis_labels(index: Any, dimension: str) -> Labels:
    """Return the labels in a pandas index. That of a stacked dimension has a level for each original one."""
    if index is None:
        return Labels(None, dimension)
    levels = tuple((str(level.name), str(level.dtype)) for level in getattr(index, "levels", ()))
    return replace(Labels.of(index, dimension), levels=levels)


def _declares_fill_values(variable: Any) -> bool:
    """Tell whether the variable's file declared a fill value other than NaN, which xarray has made NaN."""
    fills = (variable.encoding.get(key) for key in conventions.FILLS)
    # Only NaN is unequal to itself.
    return any(fill is not None and np.all(fill == fill) for fill in fills)


def _open_variable(variable: Any, name: str, request: Request) -> Matrix:
    """Open a variable according to where its data is: in a dask graph, in memory or still in a file."""
    if variable.__dask_graph__() is not None:
        return dask.open_object(variable.data, request)
    # Asking a variable that is still on disk for its data would load all of it.
    if getattr(variable, "_in_memory", False):
        return ndarray.open_object(variable.values, request, name)
    # Sparse arrays count their nonzeros in `nnz`.
    if hasattr(variable._data, "nnz"):
        raise sparse_refusal(name)
    preferred = variable.encoding.get("preferred_chunks", {})
    chunks = [preferred.get(dimension) for dimension in variable.dims]
    layout = layout_of_sliced(chunks, variable.shape or (1,), variable.dtype.itemsize)
    return open_sliced(variable, name, layout)
