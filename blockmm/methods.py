"""Carry out those methods of `Matrix` that run something, as api/ does for the public functions.

`Matrix` lies in a layer below the code that runs things, and reaches this module through `_methods` in
matrix/matrix.py. Each function takes the matrix first, and any options as a mapping.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from blockmm.algorithms import at_operator
from blockmm.algorithms import describe as describing
from blockmm.algorithms.convert import convert
from blockmm.algorithms.one_matrix import product_of_one
from blockmm.api import products
from blockmm.api.running import run
from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.forms.dense import DenseForm
from blockmm.lazy.factored import factored
from blockmm.lazy.source import lazy_product
from blockmm.matrix.matrix import Matrix
from blockmm.metrics.naming import METRICS
from blockmm.options import Options
from blockmm.results.opening import open_result


def describe(matrix: Matrix, axis: int, keywords: Mapping[str, Any]) -> Any:
    """Return a DataFrame of the statistics along an axis."""
    return describing.describe(matrix, axis, Options.parse(keywords))


def save(matrix: Matrix, out: object, keywords: Mapping[str, Any]) -> Any:
    """Store a matrix, and return the `Result` that reads it back."""
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out is {out!r:.60}: give a path or a URL, or load the matrix with np.asarray")
    options = Options.parse(keywords)
    if factored(matrix) and not matrix.is_vector:
        form = partial(DenseForm.of, options=options)
        return run(product_of_one(matrix, out, options, form, is_selection=False), options)
    convert(matrix, os.fsdecode(out), options)
    return open_result(out)


def product(left: Matrix, right: Matrix) -> Any:
    """Return `left @ right` as a lazy matrix, or as a number if both are vectors."""
    lazy = lazy_product(left, right)
    return np.asarray(lazy)[0] if left.is_vector and right.is_vector else lazy


def pairwise(matrix: Matrix, other: object, metric: str) -> Matrix:
    """Return the lazy matrix of the scores of one matrix's rows against another's."""
    right = matrix if other is None else open_matrix(other)
    if matrix.shape[-1] != right.shape[-1]:
        raise InputError(
            f"the rows of {matrix.name} have {matrix.shape[-1]:,} entries, and those of {right.name} have "
            f"{right.shape[-1]:,}: pairwise needs rows of one length"
        )
    return lazy_product(matrix, right.T, METRICS[Options.parse({"metric": metric}).metric])


def matmul(matrix: Matrix, other: object, *, matrix_is_left: bool) -> Any:
    """Return `matrix @ other` or `other @ matrix`, or NotImplemented."""
    return at_operator.multiply(matrix, other, products.matmul, matrix_is_left=matrix_is_left)
