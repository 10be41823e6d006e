"""Check a whole product in O(n²): compare C·X with A·(B·X) for a few random vectors X, in float64.

With random signs, the residual of a row has about the norm of that row's errors. It is set against the
norm of the errors that rounding could have made there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from blockmm.dtypes import FLOAT64, Array, DType, double_of, product_dtype, unit_roundoff
from blockmm.errors import BudgetError, VerificationError
from blockmm.geometry import Box, cut
from blockmm.kernels.classical import OPERAND_ERROR
from blockmm.sources.matrix import Matrix
from blockmm.units import format_bytes

_MOST_VECTORS, _FEWEST_VECTORS = 8, 3
_MARGIN = 2.5  # for chance, in a residual's size
_ASSUMED_PANEL_DEPTH = 4096  # of another tool's product


class Rounding(NamedTuple):
    """How a result's sums were rounded, which decides its tolerance."""

    summed: DType
    precision: str
    strassen: int
    longest_sum: int  # the most additions that any term went through

    @staticmethod
    def assumed_sum(depth: int) -> int:
        return min(depth, _ASSUMED_PANEL_DEPTH + depth // _ASSUMED_PANEL_DEPTH)

    @property
    def relative_error(self) -> float:
        """Relative to ‖row‖·‖column‖. Sums of like terms drift linearly; others, as a random walk."""
        roundings = self.longest_sum / 4 + 4 * math.sqrt(self.longest_sum) + 8
        sums = max(unit_roundoff(self.summed), 4 * unit_roundoff(FLOAT64)) * roundings
        return float((_MARGIN * sums + 3 * OPERAND_ERROR[self.precision]) * 3**self.strassen)


class Claim(NamedTuple):
    """That a result is `alpha * a @ b + beta * addend`."""

    a: Matrix
    b: Matrix
    rounding: Rounding
    alpha: complex = 1
    beta: complex = 1
    addend: Matrix | None = None


@dataclass(frozen=True, repr=False)
class Verification:
    """A check that passed. In a typical row, one entry that was off by `sensitivity` would fail it."""

    sensitivity: float
    masked_rows: tuple[int, ...] = ()
    masked_columns: tuple[int, ...] = ()
    vectors: int = field(default=0, compare=False)

    def __repr__(self) -> str:
        text = f"The result is right: an entry that was off by {self.sensitivity:.2g} would have been seen."
        if self.masked_rows or self.masked_columns:
            text += (
                "\nNot checked, since their inputs or sums are not finite: rows "
                f"{name_lines(self.masked_rows)}; "
                f"columns {name_lines(self.masked_columns)}."
            )
        return text


def name_lines(lines: tuple[int, ...]) -> str:
    """Such as "3, 128–255 and 7 more"."""
    runs = np.split(np.array(lines), np.flatnonzero(np.diff(lines) > 1) + 1) if lines else []
    names = [str(run[0]) if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs[:6]]
    more = sum(map(len, runs[6:]))
    return (", ".join(names) or "none") + (f" and {more:,} more" if more else "")


def _random_vectors(length: int, count: int) -> Array:
    """Sizes vary, so that two equal errors cannot cancel. Rows have one norm, so every error shows alike."""
    random = np.random.default_rng()
    vectors: Array = random.choice([-1, 1], (length, count)) * random.uniform(0.7, 1.3, (length, count))
    vectors *= math.sqrt(count) / np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


class _Sweep(NamedTuple):
    """What one pass over a matrix M gives. Entries that are not finite count as 0."""

    products: tuple[Array, Array]  # M @ X, and M.T @ Y
    norms: tuple[Array, Array]  # of rows, and of columns
    spoiled: tuple[Array, Array]  # rows, and columns, with an entry that is not finite


class _Checker:
    def __init__(self, claim: Claim, c: Matrix, memory: int) -> None:
        a, b = claim.a, claim.b
        self._claim, self._c = claim, c
        self._dtype = double_of(product_dtype(a.dtype, b.dtype, c.dtype))
        matrices = [a, b, c, *filter(None, [claim.addend])]
        reading = max(m.dtype.itemsize + m.source.storage.scratch_per_entry for m in matrices)
        widening = 3 * self._dtype.itemsize
        chunk = max(math.prod(matrix.source.storage.chunk) for matrix in matrices)
        self._entries = max(64, min(1 << 20, memory // 8 // (reading + widening)))
        lines = 5 * sum(c.sides) + 2 * a.sides[1]
        room = memory - max(self._entries, chunk) * reading - self._entries * widening - 20 * lines
        self.vectors = min(_MOST_VECTORS, room // max(1, lines * self._dtype.itemsize))
        if self.vectors < _FEWEST_VECTORS:
            least = (memory - room + _FEWEST_VECTORS * lines * self._dtype.itemsize) * 8 // 7
            raise BudgetError(f"verifying needs a host_memory of {format_bytes(least, at_least=True)}")

    def _blocks(self, matrix: Matrix) -> Iterator[tuple[Box, Array]]:
        for box, stored in matrix.scan(self._entries):
            # A stored chunk may be far more than there is room to widen.
            width = min(len(box.columns), self._entries)
            parts = product(cut(box.rows, self._entries // width), cut(box.columns, width))
            for part in starmap(Box, parts):
                yield part, stored[part.within(box)].astype(self._dtype)

    def _sweep(
        self, matrix: Matrix, right: Array | None, left: Array | None, skip: tuple[Array, Array] | None = None
    ) -> _Sweep:
        """`skip` marks rows and columns to be taken as zeros."""
        products = [
            np.zeros((side, 0 if other is None else self.vectors), self._dtype)
            for side, other in zip(matrix.sides, (right, left), strict=True)
        ]
        norms = np.zeros(matrix.sides[0]), np.zeros(matrix.sides[1])
        spoiled = np.zeros(matrix.sides[0], bool), np.zeros(matrix.sides[1], bool)
        for box, values in self._blocks(matrix):
            rows, columns = box.slices
            if skip:
                values[skip[0][rows]] = 0
                values[:, skip[1][columns]] = 0
            sizes = np.abs(values)
            if not np.isfinite(top := sizes.max()):
                is_bad = ~np.isfinite(sizes)
                spoiled[0][rows] |= is_bad.any(1)
                spoiled[1][columns] |= is_bad.any(0)
                values[is_bad] = sizes[is_bad] = 0
                top = sizes.max()
            # Scaled, so that squares neither overflow nor vanish.
            sizes /= top or 1
            norms[0][rows] = np.hypot(norms[0][rows], top * np.sqrt(np.einsum("ij,ij->i", sizes, sizes)))
            norms[1][columns] = np.hypot(
                norms[1][columns], top * np.sqrt(np.einsum("ij,ij->j", sizes, sizes))
            )
            if right is not None:
                products[0][rows] += values @ right[columns]
            if left is not None:
                products[1][columns] += values.T @ left[rows]
        return _Sweep((products[0], products[1]), norms, spoiled)

    def check(self) -> Verification:
        a, b, c, claim = self._claim.a, self._claim.b, self._c, self._claim
        y, x = (_random_vectors(side, self.vectors) for side in c.sides)
        of_b = self._sweep(b, x, None)
        bad_columns = of_b.spoiled[1]
        if bad_columns.any():
            x[bad_columns] = 0
            of_b = self._sweep(b, x, None)
        of_a = self._sweep(a, of_b.products[0], y)
        skip = of_a.spoiled[0].copy(), bad_columns
        norms = np.where(skip[0], 0, of_a.norms[0]), np.where(skip[1], 0, of_b.norms[1])
        of_c = self._sweep(c, x, y, skip)
        of_addend = self._sweep(claim.addend, x, y, skip) if claim.addend else None
        if of_addend:
            skip = skip[0] | of_addend.spoiled[0], skip[1] | of_addend.spoiled[1]

        if self._claim.rounding.summed.kind in "fc":
            # A line whose sums may rightly have overflowed says nothing.
            limit = float(np.finfo(self._claim.rounding.summed).max) / 4 / max(1, abs(claim.alpha))
            for side in (0, 1):
                skip[side][of_c.spoiled[side] & (norms[side] * norms[1 - side].max(initial=0) > limit)] = True

        def wrong_lines(side: int, expected: Array) -> tuple[tuple[int, ...], Array]:
            """And, for each line that was checked, the least further error that would surely show."""
            residual = of_c.products[side] - claim.alpha * expected
            sizes = of_c.norms[side].copy()
            if of_addend:
                residual -= claim.beta * of_addend.products[side]
                sizes += abs(claim.beta) * of_addend.norms[side]
            tolerance = self._tolerance(norms[side], norms[1 - side], sizes)
            errors = np.hypot.reduce(np.abs(residual), axis=1) / math.sqrt(self.vectors)
            wrong = np.flatnonzero(((errors > tolerance) | of_c.spoiled[side]) & ~skip[side])
            return tuple(map(int, wrong)), (tolerance + errors)[~skip[side]]

        rows, visible = wrong_lines(0, of_a.products[0])
        if rows:
            # Only now are the columns worth a second pass.
            y[of_a.spoiled[0]] = 0
            left = self._sweep(a, None, y).products[1] if of_a.spoiled[0].any() else of_a.products[1]
            columns, _ = wrong_lines(1, self._sweep(b, None, left).products[1])
            where = f" and columns {name_lines(columns)}" if columns else ""
            raise VerificationError(
                f"{c.source.name} is not the product: it is wrong in rows {name_lines(rows)}{where}",
                rows,
                columns,
            )
        masked_rows, masked_columns = (tuple(map(int, np.flatnonzero(lines))) for lines in skip)
        sensitivity = float(np.median(visible)) if len(visible) else 0.0
        return Verification(sensitivity, masked_rows, masked_columns, self.vectors)

    def _tolerance(self, norms: Array, other_norms: Array, sizes: Array) -> Array:
        """The norm of the errors that rounding could leave in each line of C, whose own norms are `sizes`."""
        rounding, depth, length = self._claim.rounding, self._claim.a.sides[1], math.sqrt(len(other_norms))
        other = float(np.hypot.reduce(other_norms, initial=0))
        summed_tiny, stored_tiny = (
            float(np.finfo(dtype).tiny) if dtype.kind in "fc" else 0.0
            for dtype in (rounding.summed, self._c.dtype)
        )
        # Tiny products and tiny operands may be flushed to zero.
        flushed = summed_tiny * (depth * length + math.sqrt(depth) * (norms * length + other))
        summing = abs(self._claim.alpha) * (rounding.relative_error * norms * other + _MARGIN * flushed)
        roundoff = max(
            unit_roundoff(self._c.dtype), unit_roundoff(rounding.summed), 64 * unit_roundoff(FLOAT64)
        )
        tolerance: Array = summing + 2 * _MARGIN * roundoff * (sizes + stored_tiny * length)
        return tolerance


def check_product(claim: Claim, c: Matrix, memory: int) -> Verification:
    with np.errstate(all="ignore"):
        return _Checker(claim, c, memory).check()
