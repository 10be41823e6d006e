"""Carry out those methods of `Matrix` that run something, as api.py does for the public functions.

`Matrix` lies in a layer below the code that runs things, and reaches this module through `_methods` in
matrix/matrix.py. Each function takes the matrix first, and the method's keywords as a mapping.
"""

from collections.abc import Mapping
from typing import Any

from blockmm.algorithms import describe as describing
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options


def describe(matrix: Matrix, axis: int, keywords: Mapping[str, Any]) -> Any:
    """Return a DataFrame of the statistics along an axis."""
    return describing.describe(matrix, axis, Options.parse(keywords))
