"""Tell what kind of thing an operand is, such as a path, a list of shards or an array, and open it lazily.

A shard is a matrix that holds some consecutive rows of a larger one.
"""

import array
import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.formats import ndarray, paths
from blockmm.formats.keywords import request_for
from blockmm.formats.request import Request, opening_errors, sparse_refusal
from blockmm.formats.sliced import open_foreign
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.transforms import Reinterpret
from blockmm.util.dtypes import Array, bfloat16, is_bfloat16, is_exact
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
    ("scipy.sparse", ("sparray", "spmatrix"), "sparse_objects"),
    ("anndata", ("AnnData",), "sparse_objects"),
    ("anndata.abc", ("CSRDataset", "CSCDataset"), "sparse_objects"),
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
    row_labels: str | int | Sequence[object] | Array | Literal[False] | None = None,
    column_labels: Sequence[object] | Array | Literal[False] | None = None,
    header: int | Literal[False] | None = None,
    encoding: str | None = None,
) -> Matrix:
    """Open a matrix or vector lazily, without loading its entries.

    Every function opens its operands this way. Call it yourself to say how a file is to be read, or to
    select, transform or describe a matrix before it is used.

    Parameters
    ----------
    source : path, list or array
        A path or URL, "path:name", or a folder, glob or list of files that each hold some of the rows. Or an
        array of NumPy, torch, zarr, h5py, dask, xarray, pandas, polars or any library whose arrays can be
        sliced or shared. scipy's sparse arrays and AnnData, in memory or in files, are made dense a block at
        a time.
    key : str, optional
        The name of one array in a file or group that has several.
    shape : int or tuple of int, optional
        The shape of a headerless file, in which one side may be -1. For an array of three or more axes, it
        flattens all but the first. Any other source must agree with it.
    dtype : dtype, optional
        The type of a headerless file's entries. Any other source must agree with it.
    offset : int, default 0
        The number of bytes before a headerless file's first entry.
    order : {"C", "F"}, default "C"
        Whether a headerless file is stored row by row, or column by column.
    row_labels : sequence, str, int or False, optional
        Labels that replace the source's own, or False for none. For a table it may also be the name or
        number of the column that holds them, and False makes data of every column of numbers.
    column_labels : sequence or False, optional
        Labels that replace the source's own, or False for none.
    header : int or False, optional
        The line of a text file that has the columns' names, counted from 0, or False if there is none.
    encoding : str, optional
        The encoding of a text file that is not UTF-8, such as "cp1252".

    Returns
    -------
    Matrix
        A lazy matrix, which every function takes. `np.asarray` loads it, if it fits in memory.

    Examples
    --------
    >>> import blockmm
    >>> np.save("x.npy", np.arange(6.0).reshape(3, 2))
    >>> x = blockmm.open_matrix("x.npy", column_labels=["age", "pay"])
    >>> np.asarray(x[1:, ["pay"]])
    array([[3.],
           [5.]])

    A file without a header needs its shape and type:

    >>> np.arange(6, dtype="float32").tofile("x.bin")
    >>> blockmm.open_matrix("x.bin", shape=(-1, 2), dtype="float32").shape
    (3, 2)
    """
    request = request_for(key, shape, dtype, offset, order, row_labels, column_labels, header, encoding)
    matrix = open_as_asked(source, request)
    # `axes` is the original shape of an array that was flattened to a matrix. The user must ask for that.
    if matrix.axes and request.shape is None:
        raise InputError(
            f"{matrix.name} has {len(matrix.axes)} dimensions (shape {matrix.axes}): to reshape it "
            f"to a matrix, give shape={matrix.shape} (--a-shape)"
        )
    _require_agreement(matrix, request)
    return replace(matrix, axes=None) if matrix.axes else matrix


def open_as_asked(source: object, request: Request) -> Matrix:
    """Open an operand as `open_matrix` does, but do not hold it to the requested shape and type."""
    matrix = _open(source, request)
    _require_table_options_used(matrix.name, request)
    matrix = _with_given_labels(matrix, request)
    # Most formats have no bfloat16, so it is often stored as 16-bit integers.
    if is_bfloat16(request.dtype) and matrix.dtype in (np.uint16, np.int16):
        return matrix.with_transform(Reinterpret(matrix.selection, bfloat16()))
    return matrix


def _require_table_options_used(name: str, request: Request) -> None:
    """Refuse an option for text or for tables if the operand turned out to be neither."""
    if request.reading.header is None:
        for option, value in (("header", request.header), ("encoding", request.encoding)):
            if value is not None:
                raise InputError(f"{name} is not a text file, so {option}= does not apply: leave it out")
    column = request.label_column
    if column is not None and column is not False and not request.reading.is_table:
        shown = quoted(column) if isinstance(column, str) else column
        raise InputError(
            f"{name} is not a table, so it has no column {shown} to take labels from: "
            "give row_labels= as a sequence"
        )


def _with_given_labels(matrix: Matrix, request: Request) -> Matrix:
    """Replace the matrix's labels with any that the user gave. A vector's entries count as its rows."""
    if request.row_labels is None and request.column_labels is None:
        return matrix
    if matrix.is_vector and request.column_labels is not None and request.column_labels.length is not None:
        raise InputError(f"{matrix.name} is a vector, which has no columns: give its labels as row_labels=")
    axes = list(matrix.labels[1:] if matrix.is_vector else matrix.labels)
    given = {"row": request.row_labels, "column": request.column_labels}
    for axis, ((side, labels), length) in enumerate(zip(given.items(), matrix.shape, strict=False)):
        if labels is None:
            continue
        if labels.length not in (None, length):
            raise InputError(
                f"{matrix.name} has {length:,} {side}s, and {side}_labels has {labels.length:,} labels: "
                f"give one for each {side}"
            )
        axes[axis] = replace(labels, dimension=axes[axis].dimension)
    # `labelled` would drop the column labels of a flattened array, taking them for those of one axis.
    return replace(replace(matrix, axes=None).labelled(*axes), axes=matrix.axes)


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
        with np.errstate(all="ignore"):
            values = np.array(rows, request.dtype)
    except OverflowError as error:
        raise InputError(
            f"{name} has a number that {request.dtype} cannot hold: give a wider dtype"
        ) from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a matrix: its rows must be numbers, equally many in each") from error
    if request.dtype is not None and _loses_values(np.array(rows), values):
        log.warning(
            "%s has numbers that %s cannot hold, which are changed: give a wider dtype", name, values.dtype
        )
    return values


def _loses_values(given: Array, cast: Array) -> bool:
    """Tell whether a cast did more than round floats: it changed an integer, or made a 0 or an infinity."""
    if given.dtype.kind not in "biufc":
        return False
    if is_exact(cast.dtype):
        return not np.array_equal(given, cast)
    return bool(np.any((np.isinf(cast) != np.isinf(given)) | ((cast == 0) != (given == 0))))
