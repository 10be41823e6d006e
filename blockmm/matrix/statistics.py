"""Measure the mean and scale of each line of a matrix (each row, or each column), in float64 and one pass."""

from typing import Any, Literal, NamedTuple

import numpy as np

from blockmm.matrix.mean_and_scale import is_missing
from blockmm.matrix.queries import scan
from blockmm.matrix.source import Source
from blockmm.util.dtypes import FLOAT64, Array, DType
from blockmm.util.geometry import Box, cut

# What a line is divided by: its standard deviation, its norm, or its norm once centred.
Kind = Literal["standard", "cosine", "correlation"]
_MAX_ENTRIES_AT_ONCE = 1 << 18
_TEMPORARY_BYTES_PER_ENTRY = 160  # the worst case, in which every entry of a block is in a line of its own


def bytes_per_line(dtype: DType, missing: float | None) -> int:
    """Return the memory for a line's mean and scale, and for any count and unit while they are measured.

    Each is a float64. A count is needed only if entries may be missing, and a unit, the power of two by which
    a line is divided to keep its squares in range, only for float64 entries.
    """
    return 16 + (0 if missing is None else 8) + (8 if dtype == FLOAT64 else 0)


class Measured(NamedTuple):
    mean: Array
    scale: Array  # which is 0 for a constant line, and NaN for one that overflows
    lines_out_of_range: int  # whose entries are finite, but whose scale is no normal float64


def measure(source: Source, axis: int, missing: float | None, kind: Kind, memory: int) -> Measured:
    """Return each line's mean and scale along `axis`, within `memory` bytes."""
    spare = memory - bytes_per_line(source.dtype, missing) * source.shape[1 - axis]
    entries = min(_MAX_ENTRIES_AT_ONCE, max(1, spare // _TEMPORARY_BYTES_PER_ENTRY))
    moments = _Moments(source, axis, missing, kind)
    with np.errstate(all="ignore"):
        for box, stored in scan(source, entries):
            moments.add(box, stored)
        return moments.finish(entries)


class _Moments:
    """The running mean of each line, and the sum of its squared deviations from that mean.

    Blocks are merged by Chan's update, which a large mean cannot spoil. Within a line, they must come in
    order.
    """

    def __init__(self, source: Source, axis: int, missing: float | None, kind: Kind) -> None:
        line_count = source.shape[1 - axis]
        self._line_length = source.shape[axis]
        self._axis = axis
        self._missing = missing
        self._kind = kind
        self._mean = np.zeros(line_count)
        self._squares = np.zeros(line_count)
        self._counts = None if missing is None else np.zeros(line_count)  # of entries that are not missing
        # float64 values are measured in units of a power of two, or their squares could overflow or vanish.
        self._units = np.full(line_count, np.finfo(FLOAT64).tiny) if source.dtype == FLOAT64 else None

    def add(self, box: Box, stored: Array) -> None:
        """Merge one block of the matrix into the moments of its lines."""
        axis = self._axis
        lines = box.slices[1 - axis]
        values = stored.astype(FLOAT64)
        # Blocks come in order, so a block's start is the number of entries that its lines have had so far.
        earlier_count: Any = box[axis].start
        block_count: Any = box.shape[axis]
        absent = None
        if self._missing is not None:
            assert self._counts is not None
            absent = is_missing(stored, self._missing)
            values[absent] = 0
            earlier_count = self._counts[lines].copy()
            block_count = block_count - absent.sum(axis)
            self._counts[lines] += block_count
        self._convert_to_units(values, lines)

        block_mean = np.zeros(box.shape[1 - axis])
        # For the cosine, lines are not centred: the means stay 0, and the squares add up to the squared norm.
        if self._kind != "cosine":
            block_mean = values.sum(axis) / np.maximum(block_count, 1)
            values -= np.expand_dims(block_mean, axis)
            if absent is not None:
                values[absent] = 0
        # Chan's update: merging m new entries into n, whose means differ by `shift`, moves the mean by shift
        # * m / (n + m), and adds shift**2 * n * m / (n + m) to the two sums of squared deviations.
        shift = block_mean - self._mean[lines]
        share = block_count / np.maximum(earlier_count + block_count, 1)
        block_squares = np.square(values, out=values).sum(axis)
        self._squares[lines] += block_squares + shift * share * earlier_count * shift
        self._mean[lines] += shift * share

    def _convert_to_units(self, values: Array, lines: slice) -> None:
        """Raise each line's unit to suit its largest value so far, and divide `values` by it in place."""
        if self._units is None:
            return
        units = self._units[lines]
        # `ldexp(0.5, exponent)` is the largest power of two that is at most the number given to `frexp`. Half
        # a unit is added because `frexp` gives 0 the exponent 0, which would raise a tiny unit to 0.5.
        _, exponents = np.frexp(np.abs(values).max(self._axis) + units / 2)
        new_units = np.maximum(units, np.ldexp(0.5, exponents))
        ratio = units / new_units
        self._units[lines] = new_units
        self._mean[lines] *= ratio
        self._squares[lines] *= ratio * ratio
        values /= np.expand_dims(new_units, self._axis)

    def finish(self, lines_at_once: int) -> Measured:
        """Return the means and the scales. To stay within the budget, they take the moments' own arrays."""
        mean, squares = self._mean, self._squares
        lines_out_of_range = 0
        for part in cut(range(len(mean)), lines_at_once):
            lines = slice(part.start, part.stop)
            count = self._line_length if self._counts is None else self._counts[lines]
            unit = 1 if self._units is None else self._units[lines]
            deviation = np.sqrt(squares[lines] / np.maximum(count, 1))
            spread = deviation if self._kind == "standard" else np.sqrt(squares[lines])
            # The mean of a constant line is rounded, which leaves it a trace of spread. 64 is a margin.
            is_constant = deviation <= 64 * np.finfo(FLOAT64).eps * np.abs(mean[lines])
            scale = np.where(is_constant, 0, spread) * unit
            is_out_of_range = np.isinf(scale) | (scale < np.finfo(FLOAT64).tiny)
            lines_out_of_range += int(np.count_nonzero(is_out_of_range & ~is_constant))
            # A norm that overflows must not turn its line into zeros.
            squares[lines] = np.where(np.isfinite(scale), scale, np.nan)
            mean[lines] *= unit
        return Measured(mean, squares, lines_out_of_range)
