"""Present an array of any rank and order as a matrix over a row-major source."""

import math
from collections.abc import Callable

from blockmm.errors import InputError
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.reordered import ReorderedSource
from blockmm.matrix.source import Source


def stored_array(
    name: str, shape: tuple[int, ...], order: str, make: Callable[[tuple[int, int]], Source]
) -> Matrix:
    """Return an array of `shape` that is stored in "C" or "F" order, with any further axes flattened.

    `make` is given the shape of the row-major source, and returns that source.
    """
    if not shape:
        raise InputError(f"{name} has 0 dimensions, and only matrices and vectors are multiplied")
    if len(shape) == 1:
        return Matrix(make((1, shape[0])), is_vector=True)
    rows, columns = shape[0], math.prod(shape[1:])
    axes = shape if len(shape) > 2 else None
    if order != "F":
        return Matrix(make((rows, columns)), axes=axes)
    source = make((columns, rows))
    # Column-major storage runs through the flattened axes in another order than `reshape` does.
    if sum(side > 1 for side in shape[1:]) > 1:
        source = ReorderedSource(source, shape[1:])
    return Matrix(source, transposed=True, axes=axes)
