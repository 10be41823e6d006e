"""The contract of a metric, which turns the score of two vectors into a matrix product and back.

A *kernel* multiplies on a device, and a *strip* is a rectangle of its sums there. A *form* is a kind of
result, and a *selection* is a form that keeps only the best scores.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from blockmm.kernels.base import Kernel
from blockmm.kernels.panels import PanelPair
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.util.dtypes import Array, DType, product_dtype
from blockmm.verification.claim import ScoreCheck


class Computation(NamedTuple):
    """How a metric's scores are computed for a pair of operands."""

    a: Matrix
    b: Matrix
    kernel: Kernel
    selecting_kernel: Kernel  # for a form that keeps few entries, and so may rescore them all
    delivered_dtype: DType  # of the values that leave the device
    result_dtype: DType  # that the user expects


@dataclass(frozen=True)
class Rescoring(ABC):
    """Computes the few values that a selection keeps again from their vectors, where sums are too rough.

    A strip holds *entries*, which are the kernel's sums, and a result holds *values*.
    """

    dtype: DType  # of the values
    error: float  # the bound from `Metric.entry_error`

    is_optional = False  # whether the entries are good values too, but for their last digits

    @abstractmethod
    def entry_cutoffs(self, cutoffs: Tensor, entry_dtype: torch.dtype) -> Tensor:
        """Return the least entry of a pair whose exact score reaches each cutoff."""

    @abstractmethod
    def values(
        self, entries: Tensor, rows: Tensor, columns: Tensor, vectors: PanelPair, max_entries: int
    ) -> Tensor:
        """Compute the values at these positions of a strip, working on `max_entries` numbers at a time."""


class DenseRescoring(Rescoring):
    """The rescoring of a metric whose entries are never values, which a dense result needs too."""

    square_factor: ClassVar[float]  # by which an entry is multiplied to give the square of its value

    @abstractmethod
    def estimates(self, entries: Tensor) -> Tensor:
        """Return a new, contiguous matrix of the values that follow from a strip's entries."""

    @abstractmethod
    def doubt_cutoffs(self, vectors: PanelPair, entry_dtype: torch.dtype, max_entries: int) -> Tensor:
        """Return, for each row, the entry from which on the estimate has lost too many digits."""


@dataclass(frozen=True)
class Metric(ABC):
    """A score of a row of A and a column of B.

    It says how the operands are transformed, which kernel multiplies them, how far an entry may be off, and
    how a pair is rescored. The planner, the lanes, the forms and the verifier know metrics only through this.
    """

    name: str

    lower_is_better = False
    # The magnitude that no exact score exceeds. Rounding may overstep it, so values are clamped.
    limit = math.inf

    def transformed(self, a: Matrix, b: Matrix, least_dtype: DType) -> tuple[Matrix, Matrix]:
        """Return the operands as they are multiplied, with transforms in `least_dtype` or a wider type."""
        return a, b

    @abstractmethod
    def computation(self, a: Matrix, b: Matrix, asked_dtype: DType | None, options: Options) -> Computation:
        """Choose the types and the kernel for operands from `transformed`, or refuse the options."""

    def score_dtype(self, a: Matrix, b: Matrix) -> DType:
        """Return the type of the scores of operands from `transformed`, if no option says otherwise."""
        return product_dtype(a.dtype, b.dtype)

    @abstractmethod
    def score_on_host(self, pieces: Iterable[tuple[Array, Array]], into: Array) -> None:
        """Fill `into` with scores, given the transformed operands over one stretch of k after another."""

    def entry_error(self, kernel: Kernel, depth: int) -> float:
        """Bound an entry's error for vectors of length 1. Strassen has no such bound, so that is infinite.

        It is the kernel's bound relative to |a|·|b|, which is at most 1 here, plus an allowance for its bound
        relative to the vectors' largest entries. It is capped at 0.5, and infinite too for vectors with no
        entries.
        """
        if kernel.arithmetic.strassen_levels or not depth:
            return math.inf
        bound = kernel.error(depth)
        return min(0.5, self._error_growth(kernel) * bound.entrywise + 4 * bound.normwise)

    def _error_growth(self, kernel: Kernel) -> float:
        """Return the factor by which the terms that are summed may exceed those of the exact score."""
        return 1

    def rescoring(self, dtype: DType, error: float) -> DenseRescoring | None:
        """Return the rescoring that every form needs, if entries are not values."""
        return None

    def rescoring_for_minimum(self, dtype: DType, error: float, minimum: float) -> Rescoring | None:
        """Return the rescoring that a selection of the scores from `minimum` up needs."""
        return self.rescoring(dtype, error)

    @abstractmethod
    def rescoring_after_scan(self, dtype: DType, error: float, usual: Rescoring | None) -> Rescoring:
        """Return the rescoring for entries that are only upper bounds, in a selection that has `usual`."""

    @property
    def check(self) -> ScoreCheck | None:
        """How a result is verified, if it is not the plain product of the transformed operands."""
        return None
