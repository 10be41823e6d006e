"""Decide which element types can be multiplied, and which type their product has."""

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

_FLOATING_POINT_NAMES = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}


def bfloat16() -> DType:
    """Return the bfloat16 type. Its package is imported only now, since ml_dtypes 0.7 takes 0.6 s to load."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType | None) -> bool:
    return dtype is not None and dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Tell whether `dtype` is one of the two 16-bit float types."""
    return dtype == FLOAT16 or is_bfloat16(dtype)


def as_dtype(description: object) -> DType:
    """Return the NumPy type for a name, a NumPy type or a torch type, keeping its byte order."""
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
    """Tell whether `dtype` is a bool or an integer type, whose products have no rounding error."""
    return dtype.kind in "biu"


def native_numeric(dtype: DType, holder: str) -> DType:
    """Return `dtype` in this machine's byte order, or raise `InputError` if it cannot be multiplied.

    `holder` names the matrix or the option that has this type, for the message.
    """
    if is_exact(dtype) or dtype.name in _FLOATING_POINT_NAMES:
        # Look it up by name, since np.longlong equals int64 but is another class, which zarr does not know.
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
    """Return the type in which sums of `dtype` are accumulated."""
    if is_exact(dtype):
        return INT64
    return FLOAT32 if is_half(dtype) else dtype


def product_dtype(*dtypes: DType) -> DType:
    """Promote types as NumPy does, except that 16-bit floats give float32 and integers give int64."""
    if all(is_exact(dtype) for dtype in dtypes):
        return INT64
    return np.result_type(*(FLOAT32 if is_half(dtype) else dtype for dtype in dtypes))


def has_dense_rows(array: Array) -> bool:
    """Tell whether torch and BLAS can use a matrix without a copy.

    They need aligned entries in native byte order, and contiguous rows. There may be gaps between the rows.
    """
    if array.ndim != 2 or not array.dtype.isnative or array.ctypes.data % array.itemsize:
        return False
    row_stride, column_stride = array.strides
    return (
        column_stride == array.itemsize
        and row_stride % column_stride == 0
        and row_stride >= column_stride * array.shape[1]
    )


def double_of(dtype: DType) -> DType:
    """Return the double-precision type that can hold `dtype`: complex128 or float64."""
    return np.dtype(np.complex128) if dtype.kind == "c" else FLOAT64


def unit_roundoff(dtype: DType) -> float:
    """Return the largest relative error of rounding a number to `dtype`, which is 0 for integers."""
    if is_exact(dtype):
        return 0.0
    if is_bfloat16(dtype):
        return 2.0**-8  # It has 8 significant bits, and `np.finfo` does not know it.
    return float(np.finfo(dtype).eps) / 2
