"""What a check is to confirm, and how far rounding may have moved it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from blockmm.kernels.gemm import OPERAND_ERROR
from blockmm.kernels.normalising import deferred_magnitude
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import FLOAT64, Array, DType, double_of, is_exact, product_dtype, unit_roundoff
from blockmm.util.geometry import Box, ceil_div, cut

MARGIN = 2.5  # for chance
_ASSUMED_PANEL_DEPTH = 4096  # of another tool's product
# k is summed in this many parts, whose sizes show how large the partial sums grew before they cancelled.
_PARTS = 4
_MOST_ENTRIES = 1 << 20
_WORKING_COPIES = 5  # of a block in float64


class Rounding(NamedTuple):
    """How a result's sums were rounded."""

    summed: DType
    precision: str
    strassen: int
    longest_sum: int  # the most additions that any term went through

    @staticmethod
    def assumed_sum(depth: int) -> int:
        return min(depth, _ASSUMED_PANEL_DEPTH + depth // _ASSUMED_PANEL_DEPTH)

    @property
    def relative_error(self) -> float:
        """Of the size of a sum and its terms. Sums of like terms drift linearly; others, as a random walk."""
        roundings = self.longest_sum / 4 + 4 * math.sqrt(self.longest_sum) + 8
        sums = max(unit_roundoff(self.summed), 4 * unit_roundoff(FLOAT64)) * roundings
        # Two operands, and the product that a CPU's bf16 units round. Each level of Strassen triples it.
        return float((MARGIN * sums + 3 * OPERAND_ERROR[self.precision]) * 3**self.strassen)

    @property
    def limits(self) -> tuple[float, float]:
        """Below the first, values may be flushed to zero; above the second, sums may overflow."""
        limits = np.finfo(FLOAT64 if is_exact(self.summed) else self.summed)
        return float(limits.tiny), float(limits.max) / 4

    def subnormal_error(self, depth: int) -> float:
        """Of one line's peak times the other's norm: fp16 loses what lies far below a line's peak."""
        return 2.0**-17 * math.sqrt(depth) if self.precision == "fp16" else 0.0


class Sample(NamedTuple):
    """The entries of a result that are computed again: a stretch of columns in each of some rows."""

    rows: Array
    columns: range
    # A false alarm in a spot check would cost a whole run, so it allows for the worst case of rounding.
    is_spot_check: bool


class ScoreCheck(ABC):
    """How to verify a result whose entries are scores of two vectors other than their dot product."""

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
    """That a result is `alpha * a @ b + beta * addend`, or the scores that `score_check` knows."""

    a: Matrix
    b: Matrix
    rounding: Rounding
    alpha: complex = 1
    beta: complex = 1
    addend: Matrix | None = None
    score_check: ScoreCheck | None = None

    @property
    def T(self) -> "Claim":
        return self._replace(a=self.b.T, b=self.a.T, addend=self.addend and self.addend.T)

    @property
    def dtype(self) -> DType:
        """In which it is checked."""
        factors = np.result_type(self.alpha + self.beta, FLOAT64)
        return double_of(product_dtype(factors, *(m.dtype for m in (self.a, self.b, self.addend) if m)))

    @property
    def parts_of_k(self) -> Iterator[range]:
        return cut(range(self.a.sides[1]), ceil_div(max(1, self.a.sides[1]), _PARTS))

    @property
    def offsets(self) -> tuple[float, float]:
        """For A and B, the size of what a prologue may have subtracted only after multiplying."""
        if self.rounding.precision != "full" or self.rounding.strassen:
            return 0.0, 0.0
        return deferred_magnitude(self.a), deferred_magnitude(self.b)

    def stored_error(self, stored: DType) -> tuple[float, float]:
        """Relative and absolute, from scaling the sums, adding to them and storing them."""
        relative = max(
            unit_roundoff(stored), unit_roundoff(self.rounding.summed), 64 * unit_roundoff(FLOAT64)
        )
        return 2 * MARGIN * relative, 0.0 if is_exact(stored) else 2 * MARGIN * relative * float(
            np.finfo(stored).tiny
        )


class Reader:
    """Reads matrices in float64, a little at a time, within a quarter of `memory`."""

    def __init__(self, claim: Claim, memory: int, *others: Matrix) -> None:
        self.dtype = double_of(product_dtype(claim.dtype, *(matrix.dtype for matrix in others)))
        matrices = [m for m in (claim.a, claim.b, claim.addend, *others) if m]
        reading = [m.dtype.itemsize + m.view.layout.scratch_per_entry for m in matrices]
        per_entry = max(reading) + _WORKING_COPIES * self.dtype.itemsize
        self.entries = max(64, min(_MOST_ENTRIES, memory // 4 // per_entry))
        # A chunk is decoded whole, however little of it is wanted.
        self.chunk_bytes = max(
            math.prod(m.view.layout.chunk) * size for m, size in zip(matrices, reading, strict=True)
        )

    def blocks(self, matrix: Matrix, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        for stored_box, stored in matrix.scan(self.entries, box):
            width = min(len(stored_box.columns), self.entries)
            for lines in product(cut(stored_box.rows, self.entries // width), cut(stored_box.columns, width)):
                yield Box(*lines), stored[Box(*lines).within(stored_box)].astype(self.dtype)


def scaled_sizes(values: Array) -> tuple[Array, Array]:
    """Each row's peak, and its squared magnitudes in units of that, which neither overflow nor vanish."""
    sizes = np.abs(values)
    peaks = sizes.max(1)
    sizes /= np.where(peaks > 0, peaks, 1)[:, None]
    return peaks, np.square(sizes, out=sizes)


def name_lines(lines: tuple[int, ...]) -> str:
    """Such as "3, 128–255 and 7 more"."""
    runs = np.split(np.array(lines), np.flatnonzero(np.diff(lines) > 1) + 1) if lines else []
    names = [str(run[0]) if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs[:6]]
    more = sum(map(len, runs[6:]))
    return (", ".join(names) or "none") + (f" and {more:,} more" if more else "")
