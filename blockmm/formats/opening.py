"""Tell what kind of thing an operand is, such as a path, a list of shards or an array, and open it lazily.

A shard is a matrix that holds some consecutive rows of a larger one.
"""

import array
import importlib
import operator
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from blockmm.errors import InputError
from blockmm.formats import ndarray, paths
from blockmm.formats.request import Request, opening_errors, sparse_refusal
from blockmm.formats.sliced import open_foreign
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.transforms import Reinterpret
from blockmm.util.dtypes import as_dtype, bfloat16, is_bfloat16
from blockmm.util.units import format_shape

# Each entry names a library, its array classes, and the module of this package whose `open_object` takes
# them. No object can come from a library that has not been imported, so none is imported just to ask.
_LIBRARIES = (
    ("numpy", ("ndarray",), "ndarray"),
    ("torch", ("Tensor",), "tensor"),
    ("zarr", ("Array", "Group"), "zarr"),
    ("h5py", ("Dataset", "Group"), "hdf5"),
    ("dask.array", ("Array",), "dask"),
    ("xarray", ("DataArray", "Variable", "Dataset"), "xarray"),
    ("pandas", ("DataFrame", "Series"), "frames"),
    ("polars", ("DataFrame", "Series"), "frames"),
    ("pyarrow", ("Table", "RecordBatch", "ChunkedArray", "Array"), "frames"),
)


def open_matrix(
    source: object,
    *,
    key: str | None = None,
    shape: int | Sequence[int] | None = None,
    dtype: object = None,
    offset: int = 0,
    order: str = "C",
) -> Matrix:
    """Open a matrix or vector lazily. Only headers are read.

    `source` is a path or URL, "path:name", a folder, glob or list of row shards, or an array of NumPy,
    torch, zarr, h5py, dask, xarray, pandas, polars or any library whose arrays can be sliced or shared.
    `key` picks one array of a file or group. `shape`, `dtype`, `offset` (in bytes) and `order` ("C" or
    "F") describe a headerless file; one side of `shape` may be -1. For an array of three or more
    axes, `shape` flattens all but the first. Any other source must agree with a `shape` or `dtype`.
    """
    request = request_for(key, shape, dtype, offset, order)
    matrix = open_as_asked(source, request)
    # `axes` is the original shape of an array that was flattened to a matrix. The user must ask for that.
    if matrix.axes and request.shape is None:
        raise InputError(
            f"{matrix.name} has {len(matrix.axes)} dimensions (shape {matrix.axes}): to reshape it "
            f"to a matrix, give shape={matrix.shape} (--a-shape)"
        )
    _require_agreement(matrix, request)
    return replace(matrix, axes=None) if matrix.axes else matrix


def request_for(
    key: Any = None, shape: Any = None, dtype: Any = None, offset: Any = 0, order: Any = "C"
) -> Request:
    """Check the options of `open_matrix`, and gather them in a request."""
    if key is not None and not isinstance(key, str):
        raise InputError(f"key is {key!r}: give the array's name as text")
    if not isinstance(offset, int | np.integer) or offset < 0:
        raise InputError(f"offset is {offset!r}: give a count of bytes, 0 or more")
    if order not in ("C", "F"):
        raise InputError(f"order is {order!r}: give 'C' for row by row, or 'F' for column by column")
    sides = _parse_shape(shape)
    return Request(key, sides, None if dtype is None else as_dtype(dtype), int(offset), order)


def open_as_asked(source: object, request: Request) -> Matrix:
    """Open an operand as `open_matrix` does, but do not hold it to the requested shape and type."""
    matrix = _open(source, request)
    # Most formats have no bfloat16, so it is often stored as 16-bit integers.
    if is_bfloat16(request.dtype) and matrix.dtype in (np.uint16, np.int16):
        return matrix.with_transform(Reinterpret(matrix.selection, bfloat16()))
    return matrix


def _parse_shape(shape: Any) -> tuple[int, ...] | None:
    """Check a shape that the user gave as one integer or as several, of which one may be -1."""
    if shape is None:
        return None
    try:
        sides = tuple(map(operator.index, [shape] if isinstance(shape, int | np.integer) else shape))
    except TypeError:
        sides = ()
    if not sides or min(sides) < -1 or sides.count(-1) > 1:
        raise InputError(f"shape is {shape!r}: give (rows, columns) as integers, of which one may be -1")
    return sides


def _require_agreement(matrix: Matrix, request: Request) -> None:
    """Refuse a matrix whose type or shape is not the one that the user gave."""
    name = matrix.name
    dtype = request.dtype
    if dtype is not None and dtype.name != matrix.dtype.name:
        raise InputError(
            f"{name} holds {matrix.dtype}, not {dtype}: dtype says what is stored, and does not convert it"
        )
    shape = request.shape
    if shape is None:
        return
    fits = len(shape) == len(matrix.shape) and all(
        side in (-1, actual) for side, actual in zip(shape, matrix.shape, strict=True)
    )
    if not fits:
        raise InputError(
            f"{name} is {format_shape(matrix.shape)}, not {format_shape(shape)}: check the shape"
        )


def _open(source: Any, request: Request) -> Matrix:
    """Open an operand or one of its shards: a result, an operator, a path, a list of shards or an array."""
    # blockmm's own results and linear operators give what to open in their place.
    if hasattr(source, "as_operand"):
        return _open(source.as_operand(), request)
    if isinstance(source, str | os.PathLike):
        return paths.open_path_or_url(os.fsdecode(source), request)
    if isinstance(source, list | tuple) and source and _is_shard(source[0]):
        return paths.open_shards("the list", source, request, _open)
    name = f"the {type(source).__name__}"
    if request.offset or request.order != "C":
        raise InputError(f"{name} is not a headerless file, so it takes no offset or order")
    with opening_errors(name):
        return _open_object(source, name, request)


def _is_shard(item: object) -> bool:
    """Tell whether an item of a list is a matrix in its own right, and not a number or a row of numbers."""
    is_array = len(getattr(item, "shape", ())) > 1
    return is_array or isinstance(item, str | os.PathLike | Matrix) or hasattr(item, "as_operand")


def _module_for(source: object) -> str | None:
    """Return the module of this package that opens an array, if the array's library is a known one."""
    for library, class_names, module in _LIBRARIES:
        imported = sys.modules.get(library)
        classes = tuple(getattr(imported, class_name, ()) for class_name in class_names)
        if isinstance(source, classes):
            return f"blockmm.formats.{module}"
    return None


def _open_object(source: Any, name: str, request: Request) -> Matrix:
    """Open an object in memory: by its library if that is known, and otherwise by the protocols it offers."""
    if module := _module_for(source):
        matrix: Matrix = importlib.import_module(module).open_object(source, request)
        return matrix
    request.require_no_key(name)
    if isinstance(source, Matrix):
        return source
    # Sparse matrices count their nonzeros in `nnz`.
    if hasattr(source, "nnz"):
        raise sparse_refusal(name)
    if isinstance(source, list | tuple):
        values = _array_from_lists(source, name, request)
        return ndarray.open_object(values, replace(request, dtype=None), name)
    if all(hasattr(source, each) for each in ("shape", "dtype", "__getitem__")):
        return open_foreign(source, name)
    if hasattr(source, "__dlpack__") and not hasattr(source, "__array__"):
        from torch.utils.dlpack import from_dlpack

        return _open_object(from_dlpack(source), name, request)
    is_buffer = isinstance(source, memoryview | array.array)
    if is_buffer or hasattr(source, "__array__") or hasattr(source, "__array_interface__"):
        return ndarray.open_object(np.asanyarray(source), request, name)
    raise InputError(
        f"{name} is not a matrix: give a path, a list of shards, or an array with shape, dtype and slicing"
    )


def _array_from_lists(rows: Sequence[Any], name: str, request: Request) -> Any:
    """Copy a list of numbers, or of rows of numbers, into an array of the requested type."""
    if any(isinstance(row, np.ma.MaskedArray) for row in rows):
        raise InputError(f"{name} holds masked arrays: fill them first, with 0 or NaN")
    try:
        return np.array(rows, request.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{name} is not a matrix: its rows must be numbers, equally many in each") from error
