"""The cosine and the correlation, which are dot products of vectors that were scaled to length 1."""

from typing import cast

import torch
from torch import Tensor

from blockmm.kernels.base import Kernel
from blockmm.kernels.panels import PanelPair
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.mean_and_scale import LARGEST_DEFERRED_MEAN
from blockmm.matrix.statistics import Kind
from blockmm.metrics.base import Rescoring
from blockmm.metrics.dot import DotProduct
from blockmm.metrics.rescoring import pair_distances
from blockmm.util.dtypes import FLOAT64, DType

_NEARLY_ONE = 1 - 1e-5  # a minimum from here up is taken for a search for duplicates


class Cosine(DotProduct):
    limit = 1  # no cosine has a larger magnitude

    def transformed(self, a: Matrix, b: Matrix, least_dtype: DType) -> tuple[Matrix, Matrix]:
        """Normalise A's rows and B's columns, in the way that the metric's name says."""
        kind = cast(Kind, self.name)
        return a.normalised(1, kind, least_dtype), b.normalised(0, kind, least_dtype)

    def _for_sums_in(self, summed: DType, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
        """Normalise in float64 if the sums are, and let operands that are one matrix still share its view."""
        if summed != FLOAT64:
            return a, b
        a = a.in_float64()
        return a, b.in_float64().sharing_view_of(a)

    def rescoring_for_minimum(self, dtype: DType, error: float, minimum: float) -> Rescoring | None:
        """Have the entries that pass computed again more precisely, if the minimum is very near to 1."""
        # Rounding leaves half of all duplicates just under 1.
        return DuplicateRescoring(dtype, error) if minimum >= _NEARLY_ONE else None


class Correlation(Cosine):
    """The cosine of vectors from which their own means were subtracted."""

    def _error_growth(self, kernel: Kernel) -> float:
        # In full precision, the means may be taken out only after the product. Each operand then counts as
        # larger by twice the largest mean for which that is allowed: for its entries, and for the correction.
        return (1 + 2 * LARGEST_DEFERRED_MEAN) ** 2 if kernel.arithmetic.precision == "full" else 1


class DuplicateRescoring(Rescoring):
    """Gets a cosine near ±1 from the gap between two unit vectors, so that duplicates give exactly 1."""

    is_optional = True

    def entry_cutoffs(self, cutoffs: Tensor, entry_dtype: torch.dtype) -> Tensor:
        """Lower the cutoffs by the bound on rounding, so that no pair that should pass is missed."""
        return cutoffs - self.error

    def values(
        self, entries: Tensor, rows: Tensor, columns: Tensor, vectors: PanelPair, max_entries: int
    ) -> Tensor:
        """Use cos = s · (1 − ‖a − s·b‖²/2), which holds for unit vectors and either sign s."""
        signs = entries.sign()
        gaps = pair_distances(vectors, rows, columns, max_entries, torch.float64, signs)
        return (1 - gaps.square_() / 2).to(entries.dtype).mul_(signs)
