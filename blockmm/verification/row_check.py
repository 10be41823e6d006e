"""Judge each row of a product C by comparing C·X with A·(B·X) in float64, for a few random vectors X.

The rows of X have random signs and the norm 1. So a row of the *residual*, the difference between the two
sides, has about the norm of that row's errors in C. It is compared with a probabilistic tolerance: a share
of the size of the row's terms and partial sums, which does not outgrow the entries as k grows.

The columns of B and C are first multiplied by *weights* that make them alike in size, so that damage in a
small column shows as well as in a large one. All sizes here are those of the weighted matrices.

A *line* is a row or a column, and its *peak* is its largest magnitude. A *band* is some consecutive rows.
Strassen's algorithm *mixes* lines: it adds them together before it multiplies, so that they share their
errors.
"""

import math
from typing import NamedTuple

import numpy as np

from blockmm.kernels.strassen import MAX_PEAK_RATIO
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut, overlap, within
from blockmm.verification.claim import SAFETY_FACTOR, Claim
from blockmm.verification.reader import LineSizes, Reader, RowMagnitudes, row_norms
from blockmm.verification.report import Verification

MIN_VECTORS = 3
_MAX_VECTORS = 8
_BYTES_PER_LINE = 72  # for the figures of a row or a column, beside its share of the vectors
_RANDOM_ROWS_AT_ONCE = 4096


def vector_bytes(claim: Claim, vectors: int) -> int:
    """Return the memory that a check holds throughout: X, B·X, and a few figures for each line."""
    rows, depth = claim.a.sides
    columns = claim.b.sides[1]
    # The check of the transposes has a row of X for each row of C.
    line_bytes = max(rows, columns) * (8 * vectors + _BYTES_PER_LINE)
    return line_bytes + depth * (claim.dtype.itemsize * vectors + 8)


class Findings(NamedTuple):
    wrong_rows: tuple[int, ...]
    report: Verification  # for the user, if no row is wrong
    columns_with_zeros: Array  # a mask of those in which a lost chunk could lie


class _RowFigures(NamedTuple):
    """What was measured of some rows. Each field has one value for each of them."""

    residuals: Array  # the norm of the row's residual, or Inf if the row of C is not finite
    rounded_sizes: Array  # the size of the values that were rounded while the row was summed
    a_peaks: Array  # the largest magnitude in the row of A
    other_tolerances: Array  # for every error but the rounding of sums: underflow, scaling and storing
    c_norms: Array
    is_masked: Array  # whether the row cannot be judged, since its inputs or sums are not finite


class _ExpectedRows(NamedTuple):
    """Some rows of A·(B·X), and what was found out about them on the way."""

    products: Array
    rounded_sizes: Array
    a_rows: LineSizes
    is_not_finite: Array


class _StoredRows(NamedTuple):
    """Some rows of C or of the addend, weighted."""

    products: Array  # with X
    norms: Array
    is_not_finite: Array


class RowCheck:
    """One check of all the rows of C, over all its columns or only those in the mask `only_columns`.

    Making the check reads B twice: for the weights, and for B·X. `run` then reads the other matrices once,
    a band of rows at a time. Half of `memory` goes to the vectors, a quarter to a band and a quarter to
    reading.
    """

    def __init__(self, claim: Claim, c: Matrix, memory: int, only_columns: Array | None = None) -> None:
        self._claim = claim
        self._c = c
        self._reader = Reader(claim, memory, c)
        self._vector_count = _most_vectors(claim, memory // 2 - self._reader.chunk_bytes)
        # This allows for eight arrays with a value for each vector, and for the row's other figures.
        bytes_per_band_row = 8 * self._vector_count * claim.dtype.itemsize + 128
        self._band_height = max(1, memory // 4 // bytes_per_band_row)

        width = c.sides[1]
        self._x = _random_vectors(width, self._vector_count)
        self._columns_with_zeros = np.zeros(width, bool)
        self._is_masked_column = np.zeros(width, bool)
        column_peaks = self._find_column_peaks()
        self._b_peak = float(column_peaks.max(initial=0))
        self._weights = self._weights_from(column_peaks, only_columns)
        self._weights_norm = float(row_norms(self._weights[None])[0]) if width else 0.0
        self._bx, self._b_row_squares = self._multiply_b()
        self._b_norm = math.sqrt(self._b_row_squares.sum())  # Frobenius's

    def _find_column_peaks(self) -> Array:
        """Return the largest finite magnitude in each column of B, and mask the columns that hold others."""
        peaks = np.zeros(self._c.sides[1])
        for block, values in self._reader.blocks(self._claim.b):
            columns = block.slices[1]
            finite = _zero_non_finite(values.T, self._is_masked_column[columns])
            peaks[columns] = np.maximum(peaks[columns], np.abs(finite).max(1))
        return peaks

    def _weights_from(self, peaks: Array, only_columns: Array | None) -> Array:
        """Turn the columns' peaks into their weights, in place. A column that is left out gets 0."""
        rounding = self._claim.rounding
        if rounding.strassen_levels:
            # A column shares the errors of those that it was added to, whose peaks may be higher.
            np.minimum(self._b_peak, MAX_PEAK_RATIO * peaks, out=peaks)
        # A column of zeros has no size of its own, and so takes that of the largest.
        if self._claim.addend is None:
            peaks[peaks == 0] = self._b_peak or 1
        else:
            # An addend has a size of its own, which the weight of a tiny column of B must not blow up.
            peaks[:] = self._b_peak or 1
        tiny, _ = rounding.limits
        # This floor keeps the weights, and their squares, finite.
        np.maximum(peaks, math.sqrt(tiny), out=peaks)
        weights: Array = np.divide(1, peaks, out=peaks)
        weights[self._is_masked_column] = 0
        if only_columns is not None:
            weights[~only_columns] = 0
        return weights

    def _multiply_b(self) -> tuple[Array, Array]:
        """Return B·X, and the squared norm of each row of B."""
        depth = self._claim.b.sides[0]
        bx = np.zeros((depth, self._vector_count), self._reader.dtype)
        row_squares = np.zeros(depth)
        for block, values in self._reader.blocks(self._claim.b):
            rows, columns = block.slices
            weighted = self._apply_weights(values, columns)
            bx[rows] += weighted @ self._x[columns]
            row_squares[rows] += np.square(np.abs(weighted)).sum(1)
        return bx, row_squares

    def _apply_weights(self, values: Array, columns: slice) -> Array:
        """Weight a block in place. The weight 0 gives zeros, even for entries that are not finite."""
        values[:, self._weights[columns] == 0] = 0
        values *= self._weights[columns]
        return values

    def run(self) -> Findings:
        """Measure every row, and compare its residual with its tolerance."""
        rounding = self._claim.rounding
        rows = self._measure_all_rows()
        if rounding.strassen_levels:
            rows = rows._replace(rounded_sizes=_sizes_shared_by_strassen(rows))
        tolerances = abs(self._claim.alpha) * rounding.relative_error * rows.rounded_sizes
        tolerances += rows.other_tolerances
        is_judged = ~rows.is_masked & np.isfinite(tolerances)
        # Written so, a residual that is NaN counts as wrong.
        is_wrong = is_judged & ~(rows.residuals <= tolerances)
        report = self._report(rows, tolerances, is_judged)
        return Findings(_indices(is_wrong), report, self._columns_with_zeros)

    def _report(self, rows: _RowFigures, tolerances: Array, is_judged: Array) -> Verification:
        """Say how small a fault the check would have seen in a typical row and column."""
        masked_rows = _indices(~is_judged)
        masked_columns = _indices(self._is_masked_column)
        weights = self._weights[self._weights > 0]
        if not is_judged.any() or not len(weights):
            return Verification(0.0, masked_rows, masked_columns, is_conclusive=0 in self._c.sides)

        # This undoes a typical column's weight, so that the report is in the units of C.
        column_scale = 1 / np.median(weights)
        # A fault shows for certain only if it outweighs the tolerance and the residual that is there already.
        sensitivity = np.median((tolerances + rows.residuals)[is_judged]) * column_scale
        typical_entry = np.median(rows.c_norms[is_judged]) / math.sqrt(len(weights)) * column_scale
        # A lost row would be seen only if its tolerance is well under its norm. A row of zeros is beyond
        # doubt only if it has no terms that could have cancelled.
        has_terms = abs(self._claim.alpha) * rows.rounded_sizes > 0
        doubts = np.where(rows.c_norms > 0, tolerances / rows.c_norms, has_terms)
        is_conclusive = bool(np.median(doubts[is_judged]) < 0.5)
        return Verification(
            float(sensitivity), masked_rows, masked_columns, float(typical_entry), is_conclusive
        )

    def _measure_all_rows(self) -> _RowFigures:
        height = self._c.sides[0]
        # The five fields of numbers come first, and the mask last.
        figures = _RowFigures._make([*np.zeros((5, height)), np.zeros(height, bool)])
        for band in cut(range(height), self._band_height):
            for of_all_rows, of_band in zip(figures, self._measure_band(band), strict=True):
                of_all_rows[band.start : band.stop] = of_band
        return figures

    def _measure_band(self, band: range) -> _RowFigures:
        """Compute both sides of the comparison for a band of rows."""
        claim = self._claim
        expected = self._multiply_a(band)
        found = self._multiply_stored(self._c, band, self._columns_with_zeros)
        residuals = found.products - claim.alpha * expected.products
        stored_norms = found.norms
        # A row of C that is not finite is wrong, unless its operands or sums may rightly have overflowed.
        is_masked = expected.is_not_finite | (found.is_not_finite & self._may_overflow(expected.a_rows))
        if claim.addend is not None:
            added = self._multiply_stored(claim.addend, band)
            residuals = residuals - claim.beta * added.products
            stored_norms = stored_norms + abs(claim.beta) * added.norms
            is_masked |= added.is_not_finite

        relative, absolute = claim.stored_error(self._c.dtype)
        underflow = abs(claim.alpha) * self._underflow_error(expected.a_rows)
        return _RowFigures(
            residuals=np.where(found.is_not_finite, np.inf, row_norms(residuals)),
            rounded_sizes=expected.rounded_sizes,
            a_peaks=expected.a_rows.peaks,
            other_tolerances=underflow + relative * stored_norms + absolute * self._weights_norm,
            c_norms=found.norms,
            is_masked=is_masked,
        )

    def _multiply_a(self, band: range) -> _ExpectedRows:
        """Multiply a band of A by B·X, and estimate the size of what the product's own sums rounded."""
        claim = self._claim
        depth = claim.a.sides[1]
        height = len(band)
        products = np.zeros((height, self._vector_count), self._reader.dtype)
        products_by_part = {part: np.zeros_like(products) for part in claim.parts_of_k}
        a_rows = LineSizes(height)
        term_norms = np.zeros(height)  # over the terms of all the row's entries in C
        is_not_finite = np.zeros(height, bool)
        for block, values in self._reader.blocks(claim.a, Box(band, range(depth))):
            rows = within(block.rows, band)
            magnitudes = RowMagnitudes.of(_zero_non_finite(values, is_not_finite[rows]))
            a_rows.add(magnitudes, rows)
            term_squares = magnitudes.relative_squares @ self._b_row_squares[block.slices[1]]
            term_norms[rows] = np.hypot(term_norms[rows], magnitudes.peaks * np.sqrt(term_squares))
            for part, total in products_by_part.items():
                if along := overlap(part, block.columns):
                    bx = self._bx[along.start : along.stop]
                    total[rows] += values[:, within(along, block.columns)] @ bx

        part_norms = np.zeros(height)
        for total in products_by_part.values():
            products += total
            part_norms = np.hypot(part_norms, row_norms(total))
        # Independent roundings add up as the terms' squares do, and like ones as the partial sums do.
        sizes = np.hypot(term_norms, np.maximum(part_norms, row_norms(products)))
        a_offset, b_offset = claim.deferred_offsets
        # Means of up to these sizes may have been subtracted only after the product, and were rounded in it.
        if a_offset or b_offset:
            sizes = np.hypot(sizes, a_offset * self._b_norm + b_offset * self._weights_norm * a_rows.norms)
        if claim.rounding.strassen_levels:
            # Strassen's sums make entries meet that the plain product never pairs, so count the average pair.
            sizes = np.maximum(sizes, a_rows.norms * self._b_norm / math.sqrt(max(1, depth)))
        return _ExpectedRows(products, sizes, a_rows, is_not_finite)

    def _multiply_stored(
        self, matrix: Matrix, band: range, columns_with_zeros: Array | None = None
    ) -> _StoredRows:
        """Multiply a band of C or of the addend by X, and mark the columns that hold zeros if asked to."""
        products = np.zeros((len(band), self._vector_count), self._reader.dtype)
        norms = np.zeros(len(band))
        is_not_finite = np.zeros(len(band), bool)
        for block, values in self._reader.blocks(matrix, Box(band, range(matrix.sides[1]))):
            rows = within(block.rows, band)
            columns = block.slices[1]
            if columns_with_zeros is not None:
                # Chance zeros are common in low precision, but seldom two in one column of a block.
                columns_with_zeros[columns] |= np.count_nonzero(values == 0, axis=0) >= min(2, len(values))
            weighted = _zero_non_finite(self._apply_weights(values, columns), is_not_finite[rows])
            norms[rows] = np.hypot(norms[rows], row_norms(weighted))
            products[rows] += weighted @ self._x[columns]
        return _StoredRows(products, norms, is_not_finite)

    def _may_overflow(self, a_rows: LineSizes) -> Array:
        """Mark the rows whose operands or sums may have been too large for the type of the sums."""
        claim = self._claim
        # By the Cauchy–Schwarz inequality, with √depth times B's peak as a bound on a column's norm.
        max_sums = a_rows.norms * self._b_peak * math.sqrt(claim.a.sides[1]) * max(1, abs(claim.alpha))
        max_operands = np.maximum(a_rows.peaks, self._b_peak)
        _, largest = claim.rounding.limits
        may_overflow: Array = np.maximum(max_sums, max_operands) > largest
        return may_overflow

    def _underflow_error(self, a_rows: LineSizes) -> Array:
        """Return what each row of the sums may have lost through values too small for their type."""
        rounding = self._claim.rounding
        depth = self._claim.a.sides[1]
        tiny, _ = rounding.limits
        # Each term may be flushed to zero, and so may each entry of an operand, which meets the other's line.
        flushed_terms = depth * self._weights_norm
        flushed_entries = math.sqrt(depth) * (a_rows.norms * self._weights_norm + self._b_norm)
        # Every weighted column of B has a peak of at most 1.
        b_peaks_norm = math.sqrt(np.count_nonzero(self._weights))
        subnormal = rounding.subnormal_error(depth) * (
            a_rows.peaks * self._b_norm + a_rows.norms * b_peaks_norm
        )
        error: Array = SAFETY_FACTOR * tiny * (flushed_terms + flushed_entries) + subnormal
        return error


def _most_vectors(claim: Claim, free_bytes: int) -> int:
    """Return the most random vectors that fit in `free_bytes`, but no fewer than the minimum."""
    count = _MAX_VECTORS
    while count > MIN_VECTORS and vector_bytes(claim, count) > free_bytes:
        count -= 1
    return count


def _random_vectors(length: int, count: int) -> Array:
    """Return X, with `count` columns.

    Its magnitudes vary, so that two equal errors cannot cancel. Its rows have the norm 1, so that an error
    shows alike in every column of C.
    """
    random = np.random.default_rng()
    vectors = np.empty((length, count))
    for rows in cut(range(length), _RANDOM_ROWS_AT_ONCE):
        shape = len(rows), count
        signs = random.choice([-1, 1], shape)
        values = signs * random.uniform(0.7, 1.3, shape)
        vectors[rows.start : rows.stop] = values / np.linalg.norm(values, axis=1, keepdims=True)
    return vectors


def _sizes_shared_by_strassen(rows: _RowFigures) -> Array:
    """Return the rounded sizes, given that each row shares the errors of any rows that it was added to.

    Rows are mixed only once their peaks are alike. So the worst size for a given peak applies to every row,
    at the highest peak that it can have been mixed with.
    """
    is_judged = ~rows.is_masked
    size_per_peak = np.max(rows.rounded_sizes / rows.a_peaks, where=(rows.a_peaks > 0) & is_judged, initial=0)
    highest_peak = np.max(rows.a_peaks, where=is_judged, initial=0)
    sizes: Array = size_per_peak * np.minimum(highest_peak, MAX_PEAK_RATIO * rows.a_peaks)
    return sizes


def _zero_non_finite(values: Array, is_not_finite: Array) -> Array:
    """Set the entries that are not finite to zero in place, and mark their rows in `is_not_finite`."""
    is_finite = np.isfinite(values)
    if not is_finite.all():
        is_not_finite |= ~is_finite.all(1)
        values[~is_finite] = 0
    return values


def _indices(mask: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())
