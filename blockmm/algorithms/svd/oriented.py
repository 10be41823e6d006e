"""Makes an SVD's passes over its matrix, or over the transpose, within the memory that the solver leaves.

A pass reads A once, a band of whole rows at a time, to multiply it by a block of vectors. With A made tall,
its left singular vectors are called the long ones. They need not fit in memory, and are handled in segments.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from blockmm.algorithms.pass_setup import open_passes, require_finite, warn_if_slow_to_read
from blockmm.algorithms.svd.accuracy import Accuracy
from blockmm.errors import BudgetError
from blockmm.kernels.band import Direction
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.standardized import CentreAndScale
from blockmm.options import Options
from blockmm.planning.pass_plan import BLOCK_COPY_BYTES
from blockmm.planning.svd import Eigenproblem
from blockmm.runtime.base import Heartbeat, Runtime
from blockmm.runtime.timeline import Timeline
from blockmm.store.destination import Destination
from blockmm.util.dtypes import Array, double_of
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

# A segment of the long vectors gets one part in so many of the host budget.
_BUDGET_PARTS = 8


@dataclass(eq=False)
class OrientedMatrix:
    """The matrix of an SVD or its transpose, whichever the passes run over.

    That is usually the tall one of the two, so that the eigenvectors are short and fit in memory. The passes
    are opened for Lanczos, and again for the last pass if the Gram product has needed their memory meanwhile.
    """

    original: Matrix  # as the user oriented it
    is_transposed: bool
    k: int
    accuracy: Accuracy
    destination: Destination
    runtime: Runtime
    options: Options
    timeline: Timeline
    passes_made: int = 0
    sum_of_squares: float | None = None  # of all the entries, once it is known
    _has_basis: bool = True  # whether Lanczos needs memory beside the passes

    def reading(self, copy: Matrix) -> "OrientedMatrix":
        """Return the same for a copy of the original, with no passes open yet."""
        return replace(self, original=copy)

    @property
    def matrix(self) -> Matrix:
        return self.original.T if self.is_transposed else self.original

    @property
    def eigenproblem(self) -> Eigenproblem:
        return self._eigenproblem(self.matrix.sides[1])

    def _eigenproblem(self, vector_length: int) -> Eigenproblem:
        item_bytes = double_of(self.accuracy.dtype).itemsize
        return Eigenproblem(vector_length, self.k, self.accuracy.tolerance, item_bytes)

    # Memory

    def reserve_memory(self) -> AbstractContextManager[None]:
        """Set aside what the solver and the factors need, so that the passes take only the rest."""
        budget = self.runtime.budget
        height, width = self.matrix.sides
        # Factors in memory count the long vectors twice: as scratch, and in their final form.
        factor_entries = (2 * height + width) * self.k
        factor_bytes = self.destination.held_bytes(factor_entries * self.accuracy.dtype.itemsize)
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
                f"k = {self.k:,}: give {enough} or more{remedy}"
            )
        return budget.reserve(needed)

    @property
    def segment_rows(self) -> int:
        """How many rows of the long vectors are handled, and stored as a chunk, at a time."""
        # BLOCK_COPY_BYTES allows for all the copies that are made of one entry of a pass's product.
        entries_in_budget = self.runtime.budget.total_bytes // _BUDGET_PARTS // BLOCK_COPY_BYTES
        entries_in_chunk = TUNING.svd_chunk_bytes // self.accuracy.dtype.itemsize
        max_rows = min(entries_in_budget, entries_in_chunk) // self.k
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
        can_transpose = 2 * least_bytes_if_transposed < self.runtime.budget.total_bytes
        if self._open(self.eigenproblem.min_block, keeps=True, may_transpose=may_transpose and can_transpose):
            # The solver needs another amount of memory that way, so the passes are planned again.
            self.is_transposed = not self.is_transposed
            self.open_for_lanczos(may_transpose=False)

    def open_for_last_pass(self) -> None:
        """Plan a single pass, which keeps none of the matrix and has the memory of the Lanczos basis too."""
        self._has_basis = False
        self._open(self.k, keeps=False, may_transpose=False)

    def _open(self, columns: int, keeps: bool, may_transpose: bool) -> bool:
        """Open the passes for blocks of so many columns, and tell whether they chose the transpose."""
        with self.reserve_memory():
            self.passes, prefers_transpose = open_passes(
                self.matrix,
                self.runtime,
                self.options,
                self.timeline,
                dtype=self.accuracy.dtype,
                columns=columns,
                keeps=keeps,
                destination=self.destination,
                may_transpose=may_transpose,
            )
        return prefers_transpose

    def warn_if_slow_to_read(self) -> None:
        warn_if_slow_to_read(self.original, self.passes.plan)

    def close(self) -> None:
        self.passes.close()

    def multiply(self, direction: Direction, block: Array, rows: range | None, heartbeat: Heartbeat) -> Array:
        """Do what `Passes.run` does, in the working type, and refuse a product that is not finite.

        The first pass, which may come in segments, also finds `sum_of_squares`. Standardising gives it for
        free, and otherwise the pass adds it up.
        """
        block = block.astype(self.accuracy.dtype, copy=False)
        is_wanted = self.sum_of_squares is None
        is_free = _standardizing_with_sum_of_squares(self.original) is not None
        product = self.passes.run(direction, block, rows, heartbeat, sums_squares=is_wanted and not is_free)
        self.require_finite(product)
        if is_wanted and (rows is None or rows.stop == self.matrix.sides[0]):
            measured = _standardizing_with_sum_of_squares(self.passes.matrix)
            self.sum_of_squares = measured.sum_of_squares if measured else self.timeline.tally.sum_of_squares
        return product

    def require_finite(self, products: Array) -> None:
        """If a product is not finite, blame an entry of the matrix that is not, or else an overflow."""
        if not np.isfinite(products).all():
            require_finite(self.original)
            raise self.accuracy.range_error(self.original.name)


def _standardizing_with_sum_of_squares(matrix: Matrix) -> CentreAndScale | None:
    """Return a matrix's last transform, if measuring that also gives the sum of the matrix's squares."""
    last = matrix.transforms[-1] if matrix.transforms else None
    if not isinstance(last, CentreAndScale) or not last.yields_sum_of_squares:
        return None
    return last if matrix.subsets[-1].is_all_of(last.domain.shape) else None
