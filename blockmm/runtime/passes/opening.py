"""Choose the passes that suit a matrix on this machine: over what is stored, or over a lazy product.

A *pass* multiplies the matrix by a thin *block* of vectors.
"""

from dataclasses import dataclass, replace

from blockmm.errors import BudgetError
from blockmm.lazy.factored import Factored, factored
from blockmm.lazy.source import rows_of
from blockmm.matrix.matrix import Matrix
from blockmm.planning.problem import MAX_STEP_DEPTH
from blockmm.product import Product, product_with_block
from blockmm.runtime.base import Passes
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.passes.chained import ChainedPasses, Factor
from blockmm.runtime.passes.fused import FusedPasses
from blockmm.runtime.passes.lane_passes import Prepare
from blockmm.runtime.passes.local import LocalPasses
from blockmm.runtime.timeline import Timeline


def parts_for_passes(matrix: Matrix) -> Factored | None:
    """Take a lazy product apart, unless passes must read it through the host like any other matrix."""
    parts = factored(matrix)
    if not parts or not all(matrix.sides) or not parts.a.sides[1]:
        return None
    # A tile is summed in one step, whose rounding errors would grow with longer vectors.
    return parts if parts.is_plain or parts.a.sides[1] <= MAX_STEP_DEPTH else None


@dataclass(frozen=True)
class PassOpener:
    """What all the passes of one call have in common."""

    hardware: Hardware
    reserved_bytes: int  # of the host budget
    prepare: Prepare
    timeline: Timeline
    keeps: bool  # whether any of a stored matrix is to stay in memory between passes

    def open(self, product: Product) -> Passes:
        """Open passes over the rows of the product's A that are in its region, for blocks like its B."""
        matrix = rows_of(product.a, product.region.rows)
        parts = parts_for_passes(matrix)
        if parts is None:
            fitted = self.hardware.fitted(product)
            return LocalPasses(
                fitted, self.hardware, self.reserved_bytes, self.prepare, self.timeline, self.keeps
            )
        if parts.is_plain:
            return self._chained(matrix, parts, product)
        return FusedPasses(
            _with_matrix(product, matrix),
            parts,
            self.hardware,
            self.reserved_bytes,
            self.prepare,
            self.timeline,
        )

    def _chained(self, matrix: Matrix, parts: Factored, model: Product) -> ChainedPasses:
        """Open passes over each of two factors, in half of the memory, unless they are one matrix."""
        a, b = parts.a, parts.b.sharing_view_of(parts.a)
        if a.view is b.view:
            left = self._factor(a, model)
            return ChainedPasses(
                matrix, left, left if a.transposed == b.transposed else left.T, self.timeline
            )
        free_bytes = self.hardware.host_budget - self.reserved_bytes
        half = replace(
            self,
            hardware=self.hardware.with_half_of_each_gpu(),
            reserved_bytes=self.reserved_bytes + free_bytes // 2,
        )
        return ChainedPasses(matrix, half._factor(a, model), half._factor(b, model), self.timeline)

    def _factor(self, factor: Matrix, model: Product) -> Factor:
        """Open passes over a factor's rows as they are stored, or the other way if those are too long."""
        stored = factor.T if factor.transposed else factor
        try:
            return Factor(self.open(_with_matrix(model, stored)), factor.transposed)
        except BudgetError:
            return Factor(self.open(_with_matrix(model, stored.T)), not factor.transposed)


def _with_matrix(model: Product, matrix: Matrix) -> Product:
    """Return the product of another matrix with a block that is as wide, in the same arithmetic."""
    arithmetic = model.kernel.arithmetic
    return product_with_block(matrix, model.b.sides[1], arithmetic.accumulator_dtype, arithmetic.precision)
