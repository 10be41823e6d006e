"""Compute `x @ v` and `v @ x` for a lazy matrix and an array, with the result that NumPy would give.

Large floating-point products go to `matmul`. Everything else is multiplied by NumPy itself, a piece of the
matrix at a time, so that integers wrap and stacks of matrices broadcast as they do there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas
import torch

from blockmm.errors import InputError
from blockmm.formats.frames import labels_in_index
from blockmm.formats.opening import open_matrix
from blockmm.matrix.labels import UNLABELLED, check_alignment
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import FLOAT32, Array

_ENTRIES_AT_ONCE = 1 << 20
_SUMMED_SIDES = "A's columns", "B's rows"
Matmul = Callable[..., Any]


def multiply(matrix: Matrix, other: object, matmul: Matmul, *, matrix_is_left: bool) -> Any:
    """Return the product in the kind of object that `other` is, or NotImplemented for another kind.

    Python then asks `other` itself, so masked arrays and sparse matrices keep their own rules.
    """
    if isinstance(other, torch.Tensor):
        operands = (matrix, other) if matrix_is_left else (other, matrix)
        return matmul(*operands).to_torch().to(other.device)
    is_pandas = isinstance(other, pandas.Series | pandas.DataFrame)
    if not is_pandas and type(other) not in (np.ndarray, np.memmap, list, tuple):
        return NotImplemented
    array = np.asarray(other)
    if matrix_is_left:
        values = _matrix_times_array(matrix, array, matmul)
        if isinstance(other, pandas.Series | pandas.DataFrame):
            # pandas would match by label, and so give another answer if the orders differ.
            check_alignment(matrix.labels[1], labels_in_index(other.index), _SUMMED_SIDES, refuses=False)
    else:
        # v @ x is (xᵀ vᵀ)ᵀ, where a transpose swaps the last two axes and leaves a vector as it is.
        values = _matrix_times_array(matrix.T, array.mT if array.ndim > 1 else array, matmul)
        if array.ndim > 1 and not matrix.is_vector:
            values = np.ascontiguousarray(values.mT)
    if isinstance(other, pandas.DataFrame):
        if matrix.is_vector:
            return pandas.Series(values, other.columns)
        return pandas.DataFrame(values, columns=other.columns)
    return values[()]  # The product of two vectors is a scalar.


def _matrix_times_array(matrix: Matrix, array: Array, matmul: Matmul) -> Array:
    """Return `matrix @ array`, where the array is a vector, a matrix or a stack of matrices."""
    if not array.ndim or array.shape[max(0, array.ndim - 2)] != matrix.shape[-1]:
        raise InputError(
            f"{matrix.name} has {matrix.shape[-1]:,} entries along the side that @ sums over, which an array "
            f"of shape {array.shape} does not match"
        )
    # An empty product has NumPy choose the type, and refuse any that it cannot multiply.
    dtype = (np.empty((0, 0), matrix.dtype) @ np.empty((0, 0), array.dtype)).dtype
    rows, depth = matrix.sides
    block = array[:, None] if array.ndim == 1 else array
    shape = *block.shape[:-2], rows, block.shape[-1]
    if dtype.char in "fdFD" and block.ndim == 2 and rows * depth > _ENTRIES_AT_ONCE:
        product = np.empty(shape, dtype)
        # An array is matched by position, so labels that blockmm remembers of it can only give a notice.
        right = open_matrix(block.astype(dtype, copy=False))
        check_alignment(matrix.labels[1], right.labels[0], _SUMMED_SIDES, refuses=False)
        matmul(matrix.two_dimensional(), replace(right, source_labels=UNLABELLED), product)
    else:
        # NumPy sums half-precision products in float32.
        sum_dtype = FLOAT32 if dtype.kind == "f" and dtype.itemsize == 2 else dtype
        block = block.astype(sum_dtype, copy=False)
        sums = np.zeros(shape, sum_dtype)
        for box, values in matrix.scan(_ENTRIES_AT_ONCE):
            own_rows, own_columns = box.slices
            sums[..., own_rows, :] += values.astype(sum_dtype, copy=False) @ block[..., own_columns, :]
        product = sums.astype(dtype, copy=False)
    # A vector was multiplied as one row or one column, and the result loses that axis.
    lost_axes = (-2,) * matrix.is_vector + (-1,) * (array.ndim == 1)
    return product.squeeze(lost_axes)
