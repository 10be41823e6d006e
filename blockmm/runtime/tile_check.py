"""Recompute a few entries of every tile on the host, in float64, from the blocks as they were read."""

from typing import NamedTuple

import numpy as np

from blockmm.errors import RangeError, WrongTileError
from blockmm.kernels.base import Kernel
from blockmm.kernels.panels import PanelStatistics
from blockmm.planning.coverage import ALL_OF_C, Coverage
from blockmm.planning.memory import SAMPLES
from blockmm.util.dtypes import Array, double_of, is_exact
from blockmm.util.geometry import Tile


def sampled_lines(lines: range) -> slice:
    """Evenly spaced lines of a tile's side; fewer of a short side, where they would cost too much."""
    count = max(1, min(SAMPLES, len(lines) // 64))
    stride = len(lines) // count
    first = (lines.start * 2654435761 + 40503) % stride
    return slice(first, first + stride * (count - 1) + 1, stride)


class Sample(NamedTuple):
    """The sampled lines of one panel."""

    values: Array
    peaks: Array
    hidden_magnitude: float = 0.0  # by which the values that were multiplied may have been larger
    line_offsets: Array | None = None  # that the kernel adds to every sum of each line

    @classmethod
    def of(cls, panel: Array, lines: range, statistics: PanelStatistics) -> "Sample":
        chosen = sampled_lines(lines)
        values = panel[chosen].astype(double_of(panel.dtype), order="C")
        peaks = statistics.peaks if isinstance(statistics.peaks, float) else statistics.peaks[chosen].numpy()
        if statistics.transform is None:
            return cls(values, np.full(len(values), peaks))
        transform, _ = statistics.transform.of_lines(chosen)
        with np.errstate(all="ignore"):
            transform.apply(panel[chosen], values)
            offsets = transform.line_offsets(values)
        return cls(values, np.full(len(values), peaks), transform.hidden_magnitude, offsets)


class TileCheck:
    def __init__(self, kernel: Kernel, tile: Tile, coverage: Coverage = ALL_OF_C) -> None:
        self._kernel = kernel
        self._tile = tile
        self.positions = sampled_lines(tile.rows), sampled_lines(tile.columns)
        self._rows = np.array(tile.rows[self.positions[0]])
        self._columns = np.array(tile.columns[self.positions[1]])
        shape = len(self._rows), len(self._columns)
        self._is_computed = np.array([self._columns >= coverage.first_column(row) for row in self._rows])
        self._expected = np.zeros(shape, double_of(kernel.arithmetic.accumulator_dtype))
        self._magnitude, self._normwise, self._peak_sum = np.zeros(shape), np.zeros(shape), 0.0
        self._row_squares, self._column_squares = np.zeros(shape[0]), np.zeros(shape[1])
        self.largest_error = 0.0  # relative to ‖row‖·‖column‖

    def add_step(self, a: Sample, b: Sample) -> None:
        error = self._kernel.error(a.values.shape[1])
        with np.errstate(all="ignore"):
            # einsum, since a BLAS call would queue behind the lane's own product.
            a_sizes, b_sizes = np.abs(a.values), np.abs(b.values)
            self._expected += np.einsum("ik,jk->ij", a.values, b.values)
            self._magnitude += np.einsum("ik,jk->ij", a_sizes, b_sizes)
            if a.line_offsets is not None and b.line_offsets is not None:
                added = np.add.outer(a.line_offsets, b.line_offsets)
                self._expected += added
                self._magnitude += np.abs(added)
            if self._kernel.arithmetic.precision == "full" and (a.hidden_magnitude or b.hidden_magnitude):
                self._magnitude += np.add.outer(
                    b.hidden_magnitude * a_sizes.sum(1), a.hidden_magnitude * b_sizes.sum(1)
                )
            self._row_squares += np.einsum("ik,ik->i", a_sizes, a_sizes)
            self._column_squares += np.einsum("jk,jk->j", b_sizes, b_sizes)
            if error.normwise:
                peaks = np.maximum(a.peaks, a_sizes.max(1)), np.maximum(b.peaks, b_sizes.max(1))
                self._normwise += error.normwise * np.outer(*peaks)
            self._peak_sum += a.peaks[0] * b.peaks[0]
        if self._peak_sum >= error.largest_sum and is_exact(self._kernel.arithmetic.accumulator_dtype):
            raise RangeError(
                f"the exact product cannot be shown to fit int64 in C{self._tile.box}: "
                "pass dtype='float64' for a rounded one"
            )

    def compare(self, entries: Array, device: str, rows: slice = slice(None)) -> float:
        """Those of some of the sampled rows. Returns the largest error so far.

        Raises only on an error that rounding cannot explain.
        """
        found, is_given = np.zeros(self._expected.shape, entries.dtype), np.zeros(self._expected.shape, bool)
        found[rows], is_given[rows] = entries, True
        depth, dtype = len(self._tile.depth), self._kernel.arithmetic.accumulator_dtype
        limits = np.finfo(np.float64 if is_exact(dtype) else dtype)
        with np.errstate(all="ignore"):
            row_norms, column_norms = np.sqrt(self._row_squares)[:, None], np.sqrt(self._column_squares)
            # Tiny products and tiny operands may be flushed to zero.
            underflow = 4 * float(limits.tiny) * (depth + np.sqrt(depth) * (row_norms + column_norms))
            bound = self._kernel.error(depth).entrywise * self._magnitude + self._normwise + underflow
            largest = np.maximum(self._magnitude + bound, np.maximum(row_norms, column_norms))
            is_judged = is_given & self._is_computed & (largest < float(limits.max) / 4)
            error = np.abs(found - self._expected)
            relative = error / (row_norms * column_norms)
        for row, column in np.argwhere(is_judged & ~(error <= bound)):
            raise WrongTileError(
                f"{device} got the tile {self._tile} wrong: "
                f"entry [{self._rows[row]}, {self._columns[column]}] is {found[row, column]:.9g}, "
                f"not {self._expected[row, column]:.9g}. The tile was not stored; leave that device out"
            )
        self.largest_error = float(
            relative.max(initial=self.largest_error, where=is_judged & np.isfinite(relative))
        )
        return self.largest_error
