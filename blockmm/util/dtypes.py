"""Which types are accepted, and which type a product has."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmm.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT64: DType = np.dtype(np.int64)

_INEXACT = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}


def bfloat16() -> DType:
    """Imported only on demand, since ml_dtypes 0.7 takes 0.6 s over that."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType | None) -> bool:
    return dtype is not None and dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


def as_dtype(description: object) -> DType:
    """A NumPy type from a name, a NumPy type or a torch type. Its byte order is kept."""
    if type(description).__module__ == "torch":
        description = str(description).removeprefix("torch.")
    if isinstance(description, str) and description == "bfloat16":
        return bfloat16()
    try:
        dtype: DType = np.dtype(description)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError) as error:
        raise InputError(f"{description!r} is not a type: give one such as 'float32'") from error
    return dtype


def is_exact(dtype: DType) -> bool:
    return dtype.kind in "biu"


def native_numeric(dtype: DType, holder: str) -> DType:
    """`dtype` in this machine's byte order, if it can be multiplied."""
    if is_exact(dtype) or dtype.name in _INEXACT:
        # By name, since np.longlong equals int64 but is another class, which zarr does not know.
        return np.dtype(dtype.name)
    if dtype.hasobject:
        remedy = "those are pickled Python objects, which are never loaded; convert with .astype('float32')"
    elif dtype.names:
        remedy = "convert the structured array with numpy.lib.recfunctions.structured_to_unstructured"
    elif dtype.kind == "V" and dtype.itemsize == 2:
        remedy = (
            "NumPy saves bfloat16 so; name the type with open_matrix(dtype='bfloat16') or --a-dtype/--b-dtype"
        )
    else:
        remedy = "convert it to a bool, integer, float or complex type of at most 64 bits a part"
    raise InputError(f"{holder} has type {dtype}: {remedy}")


def widened(dtype: DType) -> DType:
    """The type that sums of `dtype` are kept in."""
    return INT64 if is_exact(dtype) else FLOAT32 if is_half(dtype) else dtype


def product_dtype(*dtypes: DType) -> DType:
    """NumPy's promotion, except that halves give float32, and integers give int64."""
    if all(is_exact(dtype) for dtype in dtypes):
        return INT64
    return np.result_type(*(FLOAT32 if is_half(dtype) else dtype for dtype in dtypes))


def has_dense_rows(array: Array) -> bool:
    """Whether torch and BLAS can take a matrix where it lies."""
    if array.ndim != 2 or not array.dtype.isnative or array.ctypes.data % array.itemsize:
        return False
    pitch, step = array.strides
    return step == array.itemsize and pitch % step == 0 and pitch >= step * array.shape[1]


def double_of(dtype: DType) -> DType:
    return np.dtype(np.complex128) if dtype.kind == "c" else FLOAT64


def unit_roundoff(dtype: DType) -> float:
    return 0.0 if is_exact(dtype) else 2.0**-8 if is_bfloat16(dtype) else float(np.finfo(dtype).eps) / 2
