"""Finds the leading eigenpairs of Aᵀ A by computing all of it, on one triangle, and handing it to LAPACK.

This takes one read of A whatever its spectrum, but suits only a real A whose width squared fits in memory.
"""

import math

import numpy as np

from blockmm.algorithms.svd.krylov import Eigenpairs
from blockmm.algorithms.svd.oriented import OrientedMatrix
from blockmm.errors import BudgetError
from blockmm.execute import execute_step
from blockmm.forms.dense import DenseForm
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import resident_bytes
from blockmm.options import Options
from blockmm.planning.cost import preparing_seconds
from blockmm.product import Product
from blockmm.runtime.passes.opening import parts_for_passes
from blockmm.runtime.progress import ProgressOption
from blockmm.runtime.strategy import choose_plan
from blockmm.store.journal import History
from blockmm.util.dtypes import FLOAT64, Array, DType


def gram_product(matrix: Matrix, out: object, dtype: DType, options: Options) -> Product:
    """Return Aᵀ A. Only the precision is taken from `options`, whose others describe the SVD's result."""
    return Product.of(matrix.T, matrix, out, Options(precision=options.precision, dtype=dtype), DenseForm)


class GramMethod:
    """The Gram product of an oriented matrix. If the SVD is stored, so is this, as a step that resumes."""

    def __init__(self, oriented: OrientedMatrix) -> None:
        result_store = oriented.destination.result_store
        self._oriented = oriented
        self._dtype = oriented.accuracy.dtype
        self._location = result_store.step_location("gram") if result_store else None
        self._runtime = oriented.runtime
        self._options = oriented.options

    def _product(self) -> Product:
        return gram_product(self._oriented.matrix, self._location, self._dtype, self._options)

    def seconds(self) -> float:
        """Predict the time of the product, which is infinite if it cannot be used.

        Measuring any statistics and starting the GPUs are left out, since Lanczos needs them just as much.
        """
        free_bytes = self._runtime.budget.free_bytes - resident_bytes(self._oriented.matrix.view)
        if self._oriented.eigenproblem.gram_bytes >= free_bytes:
            return math.inf
        # Passes spare a lazy product from being read, which this method would have to do.
        if parts_for_passes(self._oriented.matrix):
            return math.inf
        # A product cannot conjugate an operand.
        if self._dtype.kind == "c":
            return math.inf
        # A cluster's workers need somewhere to store it.
        if not self._location and not self._runtime.shares_callers_memory:
            return math.inf
        try:
            _, plan = choose_plan(self._product(), self._runtime, History(), verify=False)
        except BudgetError:
            return math.inf
        passes = self._oriented.passes.plan
        shared_seconds = preparing_seconds(passes.problem, passes.machine) + passes.machine.startup_seconds
        return max(0.0, plan.seconds - shared_seconds)

    def leading_pairs(self, progress: ProgressOption) -> Eigenpairs:
        """Compute the product, whose trace is also the sum of the squares of the matrix's entries."""
        gram = self._compute(progress)
        self._oriented.require_finite(gram)
        self._oriented.sum_of_squares = float(np.trace(gram))
        self._oriented.passes_made += 1
        return _leading_pairs_in_place(gram, self._oriented.k)

    def _compute(self, progress: ProgressOption) -> Array:
        # A Gram product that another job left is of no use to anyone, so it is always overwritten.
        options = Options(overwrite=True, progress=progress, trace=self._options.trace)
        result = execute_step(self._product(), self._runtime, options)
        timeline, tally = self._oriented.timeline, result.stats._tally
        timeline.tally.absorb(tally)
        # A product reports the bytes that it used, while passes count the chunks that they decode in full.
        timeline.count("bytes_read", tally.counts["bytes_decoded_in_vain"])
        return np.asarray(result, FLOAT64)


def _leading_pairs_in_place(symmetric: Array, count: int) -> Eigenpairs:
    """Return the leading eigenpairs of a symmetric matrix, which is overwritten to spare a copy of it."""
    from scipy.linalg import blas, eigh

    # The transpose is the same matrix in the Fortran order that LAPACK needs.
    matrix = np.asfortranarray(symmetric.T)
    diagonal = matrix.diagonal().copy()
    wanted = len(matrix) - count, len(matrix) - 1
    values, vectors = eigh(matrix, lower=True, subset_by_index=wanted, overwrite_a=True, check_finite=False)
    vectors = vectors[:, ::-1]
    # LAPACK has destroyed only the lower triangle and the diagonal, so the upper one still gives the images.
    np.fill_diagonal(matrix, diagonal)
    return Eigenpairs(values[::-1], vectors, blas.dsymm(1.0, matrix, vectors, lower=False))
