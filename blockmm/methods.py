"""Carry out those methods of `Matrix` that run something, as api.py does for the public functions.

`Matrix` lies in a layer below the code that runs things, and reaches this module through `_methods` in
matrix/matrix.py. Each function takes the matrix first, and any options as a mapping.
"""

import os
from collections.abc import Mapping
from typing import Any

from blockmm import api
from blockmm.algorithms import at_operator
from blockmm.algorithms import describe as describing
from blockmm.algorithms.convert import convert
from blockmm.errors import InputError
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.results.opening import open_result


def describe(matrix: Matrix, axis: int, keywords: Mapping[str, Any]) -> Any:
    """Return a DataFrame of the statistics along an axis."""
    return describing.describe(matrix, axis, Options.parse(keywords))


def save(matrix: Matrix, out: object, keywords: Mapping[str, Any]) -> Any:
    """Store a matrix, and return the `Result` that reads it back."""
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out is {out!r:.60}: give a path or a URL, or load the matrix with np.asarray")
    convert(matrix, os.fsdecode(out), Options.parse(keywords))
    return open_result(out)


def matmul(matrix: Matrix, other: object, *, matrix_is_left: bool) -> Any:
    """Return `matrix @ other` or `other @ matrix`, or NotImplemented."""
    return at_operator.multiply(matrix, other, api.matmul, matrix_is_left=matrix_is_left)
