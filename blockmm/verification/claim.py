"""State what a check must confirm about a result, and how far rounding may have moved that result.

The tolerances here are probabilistic. The rigorous bound, depth · u · |A|·|B|, grows so much faster with k
than the entries do that it would pass a lost chunk of a deep product.

There, k or the *depth* is the number of terms in a sum, and u is the unit roundoff. A *line* is a row of A or
a column of B, its *peak* is its largest magnitude, and a *panel* is the stretch of k that is multiplied at
once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blockmm.kernels.choice import deferred_magnitude
from blockmm.kernels.gemm import OPERAND_ERROR
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import FLOAT64, Array, DType, double_of, is_exact, product_dtype, unit_roundoff
from blockmm.util.geometry import ceil_div, cut

# Expected errors are multiplied by this, so that chance does not raise a false alarm.
SAFETY_FACTOR = 2.5
_ASSUMED_PANEL_DEPTH = 4096
_PARTS_OF_K = 4


class Rounding(NamedTuple):
    """The arithmetic in which a result's sums were taken."""

    sum_dtype: DType
    precision: str
    strassen_levels: int
    longest_sum: int  # the most additions that any term went through

    @staticmethod
    def assumed_sum(depth: int) -> int:
        """Guess `longest_sum` for another tool's product: it sums within panels, and then the panels."""
        return min(depth, _ASSUMED_PANEL_DEPTH + depth // _ASSUMED_PANEL_DEPTH)

    @property
    def relative_error(self) -> float:
        """The error that a sum may have, as a share of the size of its terms and partial sums."""
        # The roundings of a sum of like terms add up in one direction. Others add up as a random walk.
        # The coefficients of both terms, and the constant, are heuristic margins.
        roundings = self.longest_sum / 4 + 4 * math.sqrt(self.longest_sum) + 8
        # The check's own float64 sums are rounded too.
        sum_error = max(unit_roundoff(self.sum_dtype), 4 * unit_roundoff(FLOAT64)) * roundings
        # Both operands are rounded, and a CPU's bf16 units round the product too.
        operand_error = 3 * OPERAND_ERROR[self.precision]
        # In practice, each level of Strassen's algorithm nearly triples the error.
        return float((SAFETY_FACTOR * sum_error + operand_error) * 3**self.strassen_levels)

    @property
    def limits(self) -> tuple[float, float]:
        """The size below which values may be flushed to zero, and that above which sums may overflow."""
        limits = np.finfo(FLOAT64 if is_exact(self.sum_dtype) else self.sum_dtype)
        return float(limits.tiny), float(limits.max) / 4

    def subnormal_error(self, depth: int) -> float:
        """Return the error from entries so far below their line's peak that fp16 has few digits for them.

        It is a share of that peak times the norm of the other operand's line.
        """
        # A subnormal fp16 is off by up to 2⁻²⁵, and a line's peak is 2⁻⁸ or more, which gives the ratio. The
        # errors of a whole line have √depth times that norm.
        return 2.0**-17 * math.sqrt(depth) if self.precision == "fp16" else 0.0


class Sample(NamedTuple):
    """The entries of a result that are computed again: a stretch of columns in each of some rows."""

    rows: Array
    columns: range
    # A false alarm in a spot check would cost a whole run, so it allows for the worst case of rounding.
    is_spot_check: bool


class ScoreCheck(ABC):
    """How to verify a result whose entries are scores of two vectors other than their dot product."""

    has_product_form = True  # whether it has `as_product`. If not, only samples can be checked.

    @abstractmethod
    def recompute(self, claim: "Claim", sample: Sample, memory: int) -> tuple[Array, Array]:
        """Return the sample's scores in float64, and how far rounding may have moved each."""

    @abstractmethod
    def as_product(self, claim: "Claim", result: Matrix, memory: int) -> tuple["Claim", Matrix]:
        """Return a claim about a plain product, and its result, that holds only if this claim does."""

    @abstractmethod
    def held_bytes(self, claim: "Claim") -> int:
        """Return the memory that the matrices from `as_product` hold."""


class Claim(NamedTuple):
    """The claim that a result is `alpha * a @ b + beta * addend`, within what `rounding` explains.

    With a `score_check`, the claim is instead that the result holds that check's scores of the rows of `a`
    against the columns of `b`. A claim is all that the checks know of how a result was made.
    """

    a: Matrix
    b: Matrix
    rounding: Rounding
    alpha: complex = 1
    beta: complex = 1
    addend: Matrix | None = None
    score_check: ScoreCheck | None = None

    @property
    def T(self) -> "Claim":
        """The same claim about the transposed result."""
        return self._replace(a=self.b.T, b=self.a.T, addend=None if self.addend is None else self.addend.T)

    @property
    def has_product_form(self) -> bool:
        """Whether it can be restated as a plain product, all of whose entries Freivalds' method checks."""
        return self.score_check is None or self.score_check.has_product_form

    @property
    def inputs(self) -> list[Matrix]:
        return [self.a, self.b] if self.addend is None else [self.a, self.b, self.addend]

    @property
    def dtype(self) -> DType:
        """The type in which the claim is checked: complex128 if any part of it is complex, else float64."""
        factor_dtype = np.result_type(self.alpha + self.beta, FLOAT64)
        return double_of(product_dtype(factor_dtype, *(matrix.dtype for matrix in self.inputs)))

    @property
    def parts_of_k(self) -> Iterator[range]:
        """A few ranges that checks sum separately, to see how large the sums grew before they cancelled."""
        depth = self.a.sides[1]
        return cut(range(depth), ceil_div(max(1, depth), _PARTS_OF_K))

    @property
    def deferred_offsets(self) -> tuple[float, float]:
        """For A and for B, the largest mean that may have been subtracted only after multiplying.

        The sums were then rounded as those of operands that much larger. Only the plain product does this.
        """
        if self.rounding.precision != "full" or self.rounding.strassen_levels:
            return 0.0, 0.0
        return deferred_magnitude(self.a), deferred_magnitude(self.b)

    def stored_error(self, stored: DType) -> tuple[float, float]:
        """Return the relative and the absolute error of scaling the sums, adding to them and storing them."""
        # The last of these is a margin for the check's own arithmetic in float64.
        roundoff = max(
            unit_roundoff(stored), unit_roundoff(self.rounding.sum_dtype), 64 * unit_roundoff(FLOAT64)
        )
        relative = 2 * SAFETY_FACTOR * roundoff
        # Below the least normal number, the spacing of floats no longer shrinks.
        absolute = 0.0 if is_exact(stored) else relative * float(np.finfo(stored).tiny)
        return relative, absolute
