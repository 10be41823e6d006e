"""Catch a device that computes wrongly, before its tile is stored.

The host recomputes a few entries of every tile in float64, from the panels as they were read, and compares
the device's sums with them. Only an error that rounding cannot explain is reported.

A *tile* is a rectangle of C, which is summed in *steps* along the inner dimension k. A *panel* is the part of
an operand that one step multiplies, here always as (lines × depth), and the *kernel* is the arithmetic that
does so.
"""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from blockmm.errors import RangeError, WrongTileError
from blockmm.kernels.base import Kernel
from blockmm.kernels.panels import PanelStatistics
from blockmm.kernels.scan import Scanning
from blockmm.planning.coverage import ALL_OF_C, Coverage
from blockmm.planning.memory import SAMPLES
from blockmm.util.dtypes import Array, double_of, is_exact
from blockmm.util.geometry import Tile

_MIN_LINES_PER_SAMPLE = 64  # so that checking a small tile costs little beside multiplying it


@lru_cache(maxsize=1024)  # An operator asks about the same bands in every pass.
def sampled_lines(lines: range) -> slice:
    """Choose a few evenly spaced rows or columns of a tile, counted from its first."""
    count = max(1, min(SAMPLES, len(lines) // _MIN_LINES_PER_SAMPLE))
    stride = len(lines) // count
    # A hash of the tile's position, so that different tiles have different places checked. It must mix the
    # bits, since positions are often multiples of the stride.
    first = zlib.crc32(lines.start.to_bytes(8)) % stride
    return slice(first, first + stride * (count - 1) + 1, stride)


class Sample(NamedTuple):
    """The sampled lines of one panel, in double precision. A line is a row of A or a column of B."""

    values: Array
    peaks: Array  # the kernel's bound on the magnitudes in each line
    # The amount by which the entries that the device multiplies may exceed `values`. It may leave the means
    # in a centred panel, and take them out only after the product.
    hidden_magnitude: float = 0.0
    line_offsets: Array | None = None  # that the kernel adds to every sum of each line

    @classmethod
    def of(cls, panel: Array, lines: range, statistics: PanelStatistics) -> "Sample":
        """Sample a panel as it was read, and centre or scale the sample if the device will do so.

        `lines` are the panel's positions in its operand, and `statistics` what the kernel found in it.
        """
        chosen = sampled_lines(lines)
        values = panel[chosen].astype(double_of(panel.dtype), order="C")
        peaks = statistics.peaks if isinstance(statistics.peaks, float) else statistics.peaks[chosen].numpy()
        line_peaks = np.full(len(values), peaks)
        if statistics.transform is None:
            return cls(values, line_peaks)
        transform, _parameter_columns = statistics.transform.of_lines(chosen)
        with np.errstate(all="ignore"):
            transform.apply(panel[chosen], values)
            offsets = transform.line_offsets(values)
        return cls(values, line_peaks, transform.hidden_magnitude, offsets)


class TileCheck:
    """The host's own sums for a tile's sampled rows and columns, and bounds on their rounding errors.

    Call `add_step` for each step along k, and then `compare` with the device's entries at `positions`.
    """

    def __init__(self, kernel: Kernel, tile: Tile, coverage: Coverage = ALL_OF_C) -> None:
        """`coverage` says which entries are computed at all: every one, or those of C's upper triangle."""
        self._kernel = kernel
        self._tile = tile
        self.positions = sampled_lines(tile.rows), sampled_lines(tile.columns)
        self.largest_error = 0.0  # relative to ‖row‖·‖column‖
        self._rows = np.array(tile.rows[self.positions[0]])
        self._columns = np.array(tile.columns[self.positions[1]])
        self._is_computed = np.array([self._columns >= coverage.first_column(row) for row in self._rows])
        shape = len(self._rows), len(self._columns)
        self._expected = np.zeros(shape, double_of(kernel.arithmetic.accumulator_dtype))
        self._magnitude = np.zeros(shape)  # the same entries of |A| @ |B|
        # Error that is bounded by the lines' largest entries, and not by the terms of the sum.
        self._normwise_error = np.zeros(shape)
        self._row_squares = np.zeros(len(self._rows))
        self._column_squares = np.zeros(len(self._columns))
        self._peak_products = 0.0  # summed over the steps
        dtype = kernel.arithmetic.accumulator_dtype
        self._limits = np.finfo(np.float64 if is_exact(dtype) else dtype)
        # Whether a tiny sum has a term that is not 0, which even its magnitude in float64 may fail to show.
        self._has_terms = np.zeros(shape, bool)

    def add_step(self, a: Sample, b: Sample) -> None:
        """Add one step's products. Raise a `RangeError` if exact sums might now overflow."""
        arithmetic = self._kernel.arithmetic
        error = self._kernel.error(a.values.shape[1])
        with np.errstate(all="ignore"):
            a_sizes = np.abs(a.values)
            b_sizes = np.abs(b.values)
            # These use einsum, since a call of the BLAS would queue behind the lane's own product.
            self._expected += np.einsum("ik,jk->ij", a.values, b.values)
            self._magnitude += np.einsum("ik,jk->ij", a_sizes, b_sizes)
            self._row_squares += np.einsum("ik,ik->i", a_sizes, a_sizes)
            self._column_squares += np.einsum("jk,jk->j", b_sizes, b_sizes)
            if a.line_offsets is not None and b.line_offsets is not None:
                added = np.add.outer(a.line_offsets, b.line_offsets)
                self._expected += added
                self._magnitude += np.abs(added)
            # Sums with offsets are distances, which are rescored if they are tiny.
            elif self._magnitude.min() < self._limits.tiny:
                self._has_terms |= np.einsum("ik,jk->ij", a_sizes > 0, b_sizes > 0)
            # Means that are left in make the terms larger, and so their rounding. Only full precision leaves
            # them.
            if arithmetic.precision == "full" and (a.hidden_magnitude or b.hidden_magnitude):
                self._magnitude += np.add.outer(
                    b.hidden_magnitude * a_sizes.sum(1), a.hidden_magnitude * b_sizes.sum(1)
                )
            if error.normwise:
                a_peaks = np.maximum(a.peaks, a_sizes.max(1))
                b_peaks = np.maximum(b.peaks, b_sizes.max(1))
                self._normwise_error += error.normwise * np.outer(a_peaks, b_peaks)
            # This serves only the integer kernel, which gives all of a panel's lines the same peak.
            # Exact sums are sure to fit while the steps' products of peaks add up to less than `largest_sum`.
            self._peak_products += a.peaks[0] * b.peaks[0]
        if self._peak_products >= error.largest_sum and is_exact(arithmetic.accumulator_dtype):
            raise RangeError(
                f"the exact product cannot be shown to fit int64 in C{self._tile.box}: "
                "pass dtype='float64' for a rounded one"
            )

    @property
    def has_underflow(self) -> bool:
        """Whether all the terms of a sampled sum, or a whole sampled line, lie below the sums' range."""
        tiny = float(self._limits.tiny)
        squares = [*self._row_squares.tolist(), *self._column_squares.tolist()]
        has_tiny_line = any(0 < each < tiny * tiny for each in squares)
        return has_tiny_line or bool(self._magnitude.min(where=self._has_terms, initial=tiny) < tiny)

    def compare(self, entries: Array, device: str, rows: slice = slice(None)) -> float:
        """Check a device's entries for some of the sampled rows, and return the largest error so far.

        `rows` says which of the sampled rows `entries` has. An entry beyond its bound raises
        `WrongTileError`.
        """
        with np.errstate(all="ignore"):
            error = np.abs(entries - self._expected[rows])
            relative_error = error / np.outer(np.sqrt(self._row_squares[rows]), np.sqrt(self._column_squares))
        is_counted = self._require_within_bounds(entries, error, device, rows) & np.isfinite(relative_error)
        self.largest_error = float(relative_error.max(initial=self.largest_error, where=is_counted))
        return self.largest_error

    def _require_within_bounds(self, entries: Array, error: Array, device: str, rows: slice) -> Array:
        """Raise a `WrongTileError` if rounding cannot explain an error. Return which could be judged."""
        with np.errstate(all="ignore"):
            row_norms = np.sqrt(self._row_squares)[:, None]
            bound, is_in_range = self._error_bounds(row_norms, np.sqrt(self._column_squares))
        is_judged: Array = (self._is_computed & is_in_range)[rows]
        is_wrong = is_judged & ~(error <= bound[rows])  # so that a NaN is wrong too
        if is_wrong.any():
            row, column = np.argwhere(is_wrong)[0]
            raise WrongTileError(
                f"{device} got the tile {self._tile} wrong: "
                f"entry [{self._rows[rows][row]}, {self._columns[column]}] is {entries[row, column]:.9g}, "
                f"not {self._expected[rows][row, column]:.9g}. The tile was not stored; leave that device out"
            )
        return is_judged

    def _error_bounds(self, row_norms: Array, column_norms: Array) -> tuple[Array, Array]:
        """Return each entry's largest rounding error, and whether it holds because nothing can overflow."""
        depth = len(self._tile.depth)
        limits = self._limits
        # Tiny products and tiny operands may be flushed to zero. The factors of 4 here are margins.
        # Each of the `depth` products may lose `tiny`. A flushed operand loses `tiny` times its partner, and
        # the magnitudes in a line add up to at most √depth times its norm.
        underflow = 4 * float(limits.tiny) * (depth + np.sqrt(depth) * (row_norms + column_norms))
        bound = self._kernel.error(depth).entrywise * self._magnitude + self._normwise_error + underflow
        largest = np.maximum(self._magnitude + bound, np.maximum(row_norms, column_norms))
        return bound, largest < float(limits.max) / 4


class ScanCheck(TileCheck):
    """Also checks a scan, which drops pairs by their entries. None may be lower than the host's own sum.

    The sampled pairs are spread over the tile, so nearly all of them are among those that were dropped.
    """

    _kernel: Scanning

    def compare(self, entries: Array, device: str, rows: slice = slice(None)) -> float:
        """Take a matrix of sums, or for a scanned tile two: the rescored sums, and the scan's entries."""
        if entries.ndim == 3:
            entries, optimistic = entries
            expected = self._expected[rows]
            with np.errstate(all="ignore"):
                shortfall = (np.abs(expected) if self._kernel.absolute else expected) - optimistic
            self._require_within_bounds(optimistic, shortfall, device, rows)
        return super().compare(entries, device, rows)
