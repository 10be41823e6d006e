"""Check a whole product in O(n²): compare C·X with A·(B·X) for a few random vectors X, in float64.

With random signs, the residual of a row has about the norm of that row's errors. It is set against a
probabilistic bound: a share of the size of the row's terms and partial sums, which does not outgrow the
entries as k grows. B's columns are scaled alike first, so that small ones count as much as large ones.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from blockmm.errors import BudgetError, VerificationError
from blockmm.kernels.strassen import SPREAD
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut, overlap, within
from blockmm.util.units import format_bytes
from blockmm.verification.claim import MARGIN, Claim, Reader, name_lines, scaled_sizes

_MOST_VECTORS, _FEWEST_VECTORS = 8, 3
_BYTES_PER_LINE = 72  # beside its share of the vectors


@dataclass(frozen=True, repr=False)
class Verification:
    """A check that passed. In a typical row, one entry that was off by `sensitivity` would fail it."""

    sensitivity: float
    masked_rows: tuple[int, ...] = ()
    masked_columns: tuple[int, ...] = ()
    typical_entry: float = field(default=0.0, compare=False)
    is_conclusive: bool = field(default=True, compare=False)  # whether a row of zeros would have failed it

    def __repr__(self) -> str:
        shown = (
            f"an entry off by {self.sensitivity:.2g} would have been seen, "
            f"where a typical one is {self.typical_entry:.2g}."
        )
        text = f"The result is right within rounding: {shown}"
        if not self.is_conclusive:
            text = f"Inconclusive: no damage was found, but rounding could hide lost rows. Only {shown}"
        if self.masked_rows or self.masked_columns:
            text += (
                "\nNot checked, since their inputs or sums are not finite: "
                f"rows {name_lines(self.masked_rows)}; columns {name_lines(self.masked_columns)}."
            )
        return text


class _Findings(NamedTuple):
    wrong_rows: tuple[int, ...]
    passed: Verification
    columns_with_zeros: Array


def least_memory(claim: Claim, c: Matrix) -> int:
    least = (_vector_bytes(claim, _FEWEST_VECTORS) + Reader(claim, 0, c).chunk_bytes + 8192) * 2
    return least + least // 2 + claim.score_check.held_bytes(claim) if claim.score_check else least


def _vector_bytes(claim: Claim, vectors: int) -> int:
    (rows, depth), columns = claim.a.sides, claim.b.sides[1]
    return max(rows, columns) * (8 * vectors + _BYTES_PER_LINE) + depth * (claim.dtype.itemsize * vectors + 8)


def check_product(claim: Claim, c: Matrix, memory: int) -> Verification:
    if memory < (least := least_memory(claim, c)):
        raise BudgetError(
            "host_memory is too small to verify: "
            f"the least that works is {format_bytes(least, at_least=True)}"
        )
    with np.errstate(all="ignore"):
        if claim.score_check:
            memory -= claim.score_check.held_bytes(claim)
            claim, c = claim.score_check.as_product(claim, c, memory)
        findings = _RowCheck(claim, c, memory).run()
        rows, suspects = findings.wrong_rows, findings.columns_with_zeros
        if not rows and 0 < np.count_nonzero(suspects) <= len(suspects) // 2:
            # A lost chunk reads as zeros. In a wide row it could hide in the rounding of all the rest.
            rows = _RowCheck(claim, c, memory, only=suspects).run().wrong_rows
        if not rows:
            return findings.passed
        only = np.zeros(c.sides[0], bool)
        only[list(rows)] = True
        columns = _RowCheck(claim.T, c.T, memory, only).run().wrong_rows
    where = f" and columns {name_lines(columns)}" if columns else ""
    raise VerificationError(
        f"{c.name} is not the product: it is wrong in rows {name_lines(rows)}{where}", rows, columns
    )


def _random_vectors(length: int, count: int) -> Array:
    """Sizes vary, so that two equal errors cannot cancel. Rows have one norm, so every error shows alike."""
    random, vectors = np.random.default_rng(), np.empty((length, count))
    for part in cut(range(length), 4096):
        values = random.choice([-1, 1], (len(part), count)) * random.uniform(0.7, 1.3, (len(part), count))
        vectors[part.start : part.stop] = values / np.linalg.norm(values, axis=1, keepdims=True)
    return vectors


def _row_norms(values: Array) -> Array:
    peaks, squares = scaled_sizes(values)
    norms: Array = peaks * np.sqrt(squares.sum(1))
    return norms


def _finite(values: Array, spoiled: Array) -> Array:
    """With zeros for what is not finite, whose rows are marked in `spoiled`."""
    if not (is_finite := np.isfinite(values)).all():
        spoiled |= ~is_finite.all(1)
        values[~is_finite] = 0
    return values


class _RowCheck:
    """Judges C's rows, over all its columns or `only` some. Sizes are in the units of the scaled columns."""

    def __init__(self, claim: Claim, c: Matrix, memory: int, only: Array | None = None) -> None:
        self._claim, self._c, self._reader = claim, c, Reader(claim, memory, c)
        counts = range(_MOST_VECTORS, _FEWEST_VECTORS, -1)
        room = memory // 2 - self._reader.chunk_bytes
        self._count = next(
            (count for count in counts if _vector_bytes(claim, count) <= room), _FEWEST_VECTORS
        )
        self._band_rows = max(1, memory // 4 // (8 * self._count * claim.dtype.itemsize + 128))
        self._x = _random_vectors(c.sides[1], self._count)
        self._zeros = np.zeros(c.sides[1], bool)
        self._scale_columns(only)
        self._multiply_b()

    def _scale_columns(self, only: Array | None) -> None:
        claim, width = self._claim, self._c.sides[1]
        peaks, self._masked_columns = np.zeros(width), np.zeros(width, bool)
        for box, values in self._reader.blocks(claim.b):
            columns = box.slices[1]
            peaks[columns] = np.maximum(
                peaks[columns], np.abs(_finite(values.T, self._masked_columns[columns])).max(1)
            )
        self._top = float(peaks.max(initial=0))
        if claim.rounding.strassen:
            np.minimum(self._top, SPREAD * peaks, out=peaks)
        # An addend has a scale of its own, which a tiny column of B must not blow up.
        peaks[peaks == 0 if claim.addend is None else ...] = self._top or 1
        self._weights = 1 / np.maximum(peaks, math.sqrt(claim.rounding.limits[0]), out=peaks)
        self._weights[self._masked_columns if only is None else self._masked_columns | ~only] = 0

    def _multiply_b(self) -> None:
        depth = self._claim.b.sides[0]
        self._bx, self._b_squares = np.zeros((depth, self._count), self._reader.dtype), np.zeros(depth)
        for box, values in self._reader.blocks(self._claim.b):
            rows, columns = box.slices
            scaled = self._weighted(values, columns)
            self._bx[rows] += scaled @ self._x[columns]
            self._b_squares[rows] += np.square(np.abs(scaled)).sum(1)

    def _weighted(self, values: Array, columns: slice) -> Array:
        values[:, self._weights[columns] == 0] = 0
        values *= self._weights[columns]
        return values

    def run(self) -> _Findings:
        claim, rounding, height = self._claim, self._claim.rounding, self._c.sides[0]
        errors, terms, peaks, rest, sizes = np.zeros((5, height))
        masked = np.zeros(height, bool)
        for band in cut(range(height), self._band_rows):
            rows = slice(band.start, band.stop)
            errors[rows], terms[rows], peaks[rows], rest[rows], sizes[rows], masked[rows] = self._measure(
                band
            )
        if rounding.strassen:
            # A row shares the errors of whichever others it was summed with, after scaling by peaks.
            level = np.max(terms / peaks, where=(peaks > 0) & ~masked, initial=0)
            terms = level * np.minimum(np.max(peaks, where=~masked, initial=0), SPREAD * peaks)
        tolerance = abs(claim.alpha) * rounding.relative_error * terms + rest
        masked |= ~np.isfinite(tolerance)

        def numbers(lines: Array) -> tuple[int, ...]:
            return tuple(np.flatnonzero(lines).tolist())

        weights, judged = self._weights[self._weights > 0], ~masked
        passed = Verification(0.0, numbers(masked), numbers(self._masked_columns), 0.0, 0 in self._c.sides)
        if judged.any() and len(weights):
            unit, visible = 1 / np.median(weights), np.median((tolerance + errors)[judged])
            typical = np.median(sizes[judged])
            # A row of zeros is beyond doubt only if it has no terms that could have cancelled.
            doubt = np.where(sizes > 0, tolerance / sizes, abs(claim.alpha) * terms > 0)
            is_conclusive = bool(np.median(doubt[judged]) < 0.5)
            figures = float(visible * unit), passed.masked_rows, passed.masked_columns
            passed = Verification(*figures, float(typical / math.sqrt(len(weights)) * unit), is_conclusive)
        return _Findings(numbers(~(errors <= tolerance) & judged), passed, self._zeros)

    def _measure(self, band: range) -> tuple[Array, ...]:
        """For each row: its error, the size of its terms, its peak in A, the tolerance for all but the
        rounding of sums, its size in C, and whether it cannot be judged."""
        claim, rounding, depth = self._claim, self._claim.rounding, self._claim.a.sides[1]
        sums = np.zeros((len(band), self._count), self._reader.dtype)
        terms, parts, peaks, norms = np.zeros((4, len(band)))
        masked = np.zeros(len(band), bool)
        partial = {part: np.zeros_like(sums) for part in claim.parts_of_k}
        for box, values in self._reader.blocks(claim.a, Box(band, range(depth))):
            rows = within(box.rows, band)
            block_peaks, squares = scaled_sizes(_finite(values, masked[rows]))
            peaks[rows] = np.maximum(peaks[rows], block_peaks)
            norms[rows] = np.hypot(norms[rows], block_peaks * np.sqrt(squares.sum(1)))
            terms[rows] = np.hypot(
                terms[rows], block_peaks * np.sqrt(squares @ self._b_squares[box.slices[1]])
            )
            for part, total in partial.items():
                if ks := overlap(part, box.columns):
                    total[rows] += values[:, within(ks, box.columns)] @ self._bx[ks.start : ks.stop]
        for total in partial.values():
            sums += total
            parts = np.hypot(parts, _row_norms(total))
        b_norm, w_norm = (
            math.sqrt(self._b_squares.sum()),
            float(_row_norms(self._weights[None])[0]) if len(self._weights) else 0.0,
        )
        # Independent roundings add up as the terms' squares do, and like ones as the partial sums do.
        terms = np.hypot(terms, np.maximum(parts, _row_norms(sums)))
        if any(offsets := claim.offsets):
            terms = np.hypot(terms, offsets[0] * b_norm + offsets[1] * w_norm * norms)
        if rounding.strassen:
            terms = np.maximum(terms, norms * b_norm / math.sqrt(max(1, depth)))

        found, sizes, spoiled = self._times_x(self._c, band, self._zeros)
        residual, stored = found - claim.alpha * sums, sizes.copy()
        if claim.addend:
            added, added_sizes, added_spoiled = self._times_x(claim.addend, band, np.zeros_like(self._zeros))
            residual, stored, masked = (
                residual - claim.beta * added,
                stored + abs(claim.beta) * added_sizes,
                masked | added_spoiled,
            )
        tiny, largest = rounding.limits
        # A row whose operands or sums may rightly have overflowed says nothing.
        reach = np.maximum(
            norms * self._top * math.sqrt(depth) * max(1, abs(claim.alpha)), np.maximum(peaks, self._top)
        )
        masked |= spoiled & (reach > largest)
        flushed = MARGIN * tiny * (depth * w_norm + math.sqrt(depth) * (norms * w_norm + b_norm))
        flushed += rounding.subnormal_error(depth) * (
            peaks * b_norm + norms * math.sqrt(np.count_nonzero(self._weights))
        )
        relative, absolute = claim.stored_error(self._c.dtype)
        rest = abs(claim.alpha) * flushed + relative * stored + absolute * w_norm
        return np.where(spoiled, np.inf, _row_norms(residual)), terms, peaks, rest, sizes, masked

    def _times_x(self, matrix: Matrix, band: range, zeros: Array) -> tuple[Array, Array, Array]:
        """For a band of a matrix like C: its product with X, its rows' norms, and which are not finite."""
        total = np.zeros((len(band), self._count), self._reader.dtype)
        norms, spoiled = np.zeros(len(band)), np.zeros(len(band), bool)
        for box, values in self._reader.blocks(matrix, Box(band, range(matrix.sides[1]))):
            rows, columns = within(box.rows, band), box.slices[1]
            # Chance zeros are common in low precision, but seldom two in one column of a block.
            zeros[columns] |= np.count_nonzero(values == 0, axis=0) >= min(2, len(values))
            scaled = _finite(self._weighted(values, columns), spoiled[rows])
            norms[rows] = np.hypot(norms[rows], _row_norms(scaled))
            total[rows] += scaled @ self._x[columns]
        return total, norms, spoiled
