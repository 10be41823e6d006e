"""Makes an SVD's passes over its matrix, or over the transpose, within the memory that the solver leaves.

A pass reads A once, a band of whole rows at a time, to multiply it by a block of vectors. With A made tall,
its left singular vectors are called the long ones. They need not fit in memory, and are handled in segments.
"""

from contextlib import AbstractContextManager

import numpy as np

from blockmm.algorithms.pass_setup import open_passes, require_finite
from blockmm.algorithms.svd.accuracy import Accuracy
from blockmm.errors import BudgetError
from blockmm.kernels.band import Direction
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.pass_plan import BLOCK_COPY_BYTES
from blockmm.planning.svd import Eigenproblem
from blockmm.runtime.base import Heartbeat, Passes, Runtime
from blockmm.runtime.timeline import Timeline
from blockmm.store.destination import Destination
from blockmm.util.dtypes import Array, double_of
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

# A segment of the long vectors gets one part in so many of the host budget.
_BUDGET_PARTS = 8


class OrientedMatrix:
    """The matrix of an SVD or its transpose, whichever the passes run over.

    That is usually the tall one of the two, so that the eigenvectors are short and fit in memory. The passes
    are opened for Lanczos, and again for the last pass if the Gram product has needed their memory meanwhile.
    """

    passes: Passes

    def __init__(
        self,
        original: Matrix,
        k: int,
        accuracy: Accuracy,
        destination: Destination,
        runtime: Runtime,
        options: Options,
        timeline: Timeline,
    ) -> None:
        self.original = original
        self.is_transposed = original.sides[0] < original.sides[1]
        self.passes_made = 0
        self.sum_of_squares: float | None = None  # of all the entries, once it is known
        self._k = k
        self._accuracy = accuracy
        self._destination = destination
        self._runtime = runtime
        self._options = options
        self._timeline = timeline
        self._has_basis = True  # whether Lanczos needs memory beside the passes

    @property
    def matrix(self) -> Matrix:
        return self.original.T if self.is_transposed else self.original

    @property
    def eigenproblem(self) -> Eigenproblem:
        return self._eigenproblem(self.matrix.sides[1])

    def _eigenproblem(self, vector_length: int) -> Eigenproblem:
        item_bytes = double_of(self._accuracy.dtype).itemsize
        return Eigenproblem(vector_length, self._k, self._accuracy.tolerance, item_bytes)

    # Memory

    def reserve_memory(self) -> AbstractContextManager[None]:
        """Set aside what the solver and the factors need, so that the passes take only the rest."""
        budget = self._runtime.budget
        height, width = self.matrix.sides
        # Factors in memory count the long vectors twice: as scratch, and in their final form.
        factor_entries = (2 * height + width) * self._k
        factor_bytes = self._destination.held_bytes(factor_entries * self._accuracy.dtype.itemsize)
        problem = self.eigenproblem
        solver_bytes = problem.solver_bytes(budget.total_bytes) if self._has_basis else problem.pairs_bytes
        segment_bytes = budget.total_bytes // _BUDGET_PARTS
        needed = factor_bytes + solver_bytes + segment_bytes
        # The passes must be left at least as much as a segment gets.
        if _BUDGET_PARTS * (budget.total_bytes - needed) < budget.total_bytes:
            # With twice this, a segment and the passes' least share fit in the other half.
            enough = format_bytes(2 * (factor_bytes + solver_bytes), at_least=True)
            remedy = ", or an out path for the factors" if 2 * factor_bytes > needed else ""
            raise BudgetError(
                f"host_memory is {format_bytes(budget.total_bytes)}, which is too small for "
                f"k = {self._k:,}: give {enough} or more{remedy}"
            )
        return budget.reserve(needed)

    @property
    def segment_rows(self) -> int:
        """How many rows of the long vectors are handled, and stored as a chunk, at a time."""
        # BLOCK_COPY_BYTES allows for all the copies that are made of one entry of a pass's product.
        entries_in_budget = self._runtime.budget.total_bytes // _BUDGET_PARTS // BLOCK_COPY_BYTES
        entries_in_chunk = TUNING.svd_chunk_bytes // self._accuracy.dtype.itemsize
        max_rows = min(entries_in_budget, entries_in_chunk) // self._k
        # A pass multiplies whole bands only.
        band_rows = self.passes.plan.band_rows
        return max(1, max_rows // band_rows) * band_rows

    # Passes

    def open_for_lanczos(self, may_transpose: bool) -> None:
        """Plan passes that keep what fits of the matrix from one to the next.

        With `may_transpose`, the orientation flips if the storage is much quicker to read the other way.
        """
        height, _ = self.matrix.sides
        # Transposed, the eigenvectors have `height` entries. The smallest solver, which is what a budget of 0
        # gives, must then fit in half of the budget.
        least_bytes_if_transposed = self._eigenproblem(height).solver_bytes(0)
        can_transpose = 2 * least_bytes_if_transposed < self._runtime.budget.total_bytes
        if self._open(self.eigenproblem.min_block, keeps=True, may_transpose=may_transpose and can_transpose):
            # The solver needs another amount of memory that way, so the passes are planned again.
            self.is_transposed = not self.is_transposed
            self.open_for_lanczos(may_transpose=False)

    def open_for_last_pass(self) -> None:
        """Plan a single pass, which keeps none of the matrix and has the memory of the Lanczos basis too."""
        self._has_basis = False
        self._open(self._k, keeps=False, may_transpose=False)

    def _open(self, columns: int, keeps: bool, may_transpose: bool) -> bool:
        """Open the passes for blocks of so many columns, and tell whether they chose the transpose."""
        with self.reserve_memory():
            self.passes, prefers_transpose = open_passes(
                self.matrix,
                self._runtime,
                self._options,
                self._timeline,
                dtype=self._accuracy.dtype,
                columns=columns,
                keeps=keeps,
                destination=self._destination,
                may_transpose=may_transpose,
            )
        return prefers_transpose

    def close(self) -> None:
        self.passes.close()

    def multiply(self, direction: Direction, block: Array, rows: range | None, heartbeat: Heartbeat) -> Array:
        """Do what `Passes.run` does, in the working type, and refuse a product that is not finite.

        The first pass, which may come in segments, also sums the entries' squares unless that is known.
        """
        block = block.astype(self._accuracy.dtype, copy=False)
        sums_squares = self.sum_of_squares is None
        product = self.passes.run(direction, block, rows, heartbeat, sums_squares)
        self.require_finite(product)
        if sums_squares and (rows is None or rows.stop == self.matrix.sides[0]):
            self.sum_of_squares = self._timeline.tally.sum_of_squares
        return product

    def require_finite(self, products: Array) -> None:
        """If a product is not finite, blame an entry of the matrix that is not, or else an overflow."""
        if not np.isfinite(products).all():
            require_finite(self.original)
            raise self._accuracy.range_error(self.original.name)
