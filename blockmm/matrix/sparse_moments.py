"""Take the moments of a sparse block's lines (its rows, or its columns) from its stored entries alone.

The results are those of `moments.moments_of` for the dense block. A line's zeros are all alike, so they enter
each sum as one term, which is weighted by their number.
"""

import numpy as np

from blockmm.matrix.mean_and_scale import is_missing
from blockmm.matrix.moments import Moments, Tallies, Wanted, unit_for
from blockmm.matrix.sparse import SparseBlock
from blockmm.util.dtypes import FLOAT64, Array

# For each stored entry: its float64 copy, its line, its line's mean, masks, and what is left once any are
# left out.
BYTES_PER_STORED = 3 * 8 + 3 + 16


class _Rows:
    """Reduces values by row. Each row's values are adjacent, and `stored` counts them."""

    def __init__(self, indptr: Array) -> None:
        self._indptr = indptr
        self.stored = np.diff(indptr)

    def reduce(self, operation: np.ufunc, values: Array, if_empty: float) -> Array:
        """Combine each line's values by `operation`. A line without values gets `if_empty`."""
        results = np.full(len(self.stored), if_empty)
        has_values = self.stored > 0
        results[has_values] = operation.reduceat(values, self._indptr[:-1][has_values])
        return results

    def spread(self, per_line: Array) -> Array:
        """Return, for each stored value, the number that `per_line` has for its line."""
        return np.repeat(per_line, self.stored)

    def only(self, mask: Array) -> "_Rows":
        """Return the same rows with only the values for which `mask` is true."""
        return _Rows(np.searchsorted(np.flatnonzero(mask), self._indptr))


class _Columns:
    """Reduces values by column, given each value's. `stored` counts the values in each."""

    def __init__(self, indices: Array, width: int) -> None:
        self._indices = indices.astype(np.intp, copy=False)  # NumPy would convert them for every call.
        self.stored = np.bincount(self._indices, minlength=width)

    def reduce(self, operation: np.ufunc, values: Array, if_empty: float) -> Array:
        """Combine each line's values by `operation`. A line without values gets `if_empty`."""
        results = np.full(len(self.stored), if_empty)
        operation.at(results, self._indices, values)
        return results

    def spread(self, per_line: Array) -> Array:
        """Return, for each stored value, the number that `per_line` has for its line."""
        return per_line.take(self._indices, mode="wrap")

    def only(self, mask: Array) -> "_Columns":
        """Return the same columns with only the values for which `mask` is true."""
        return _Columns(self._indices[mask], len(self.stored))


@np.errstate(all="ignore")
def moments_of_sparse(block: SparseBlock, wanted: Wanted) -> Moments:
    """Return the moments of a block's lines: first the means, and then the deviations from them."""
    stored = block.values
    dtype = stored.dtype
    lines = _Rows(block.indptr) if wanted.axis == 1 else _Columns(block.indices, block.width)
    zeros = (block.shape[wanted.axis] - lines.stored).astype(FLOAT64)
    nans = np.zeros_like(zeros)
    if wanted.missing is not None:
        if is_missing(np.zeros(1, dtype), wanted.missing)[0]:
            zeros[:] = 0
        if (absent := is_missing(stored, wanted.missing)).any():
            lines, stored = lines.only(~absent), stored[~absent]
    if wanted.has_tallies and (absent := np.isnan(stored)).any():
        nans += lines.only(absent).stored
        lines, stored = lines.only(~absent), stored[~absent]
    count = zeros + lines.stored
    values = stored.astype(FLOAT64)

    if wanted.has_tallies or dtype == FLOAT64:
        minimum = np.minimum(lines.reduce(np.minimum, values, np.inf), np.where(zeros > 0, 0, np.inf))
        maximum = np.maximum(lines.reduce(np.maximum, values, -np.inf), np.where(zeros > 0, 0, -np.inf))
        minimum[count == 0] = maximum[count == 0] = np.nan
    unit = None
    if dtype == FLOAT64:
        unit = unit_for(minimum, maximum)
        values *= lines.spread(1 / unit)
    total = lines.reduce(np.add, values, 0.0)
    mean = np.zeros_like(count)
    if wanted.is_centred:
        mean = total / np.maximum(count, 1)
        values -= lines.spread(mean)
        # As for dense blocks, a second round removes the error that entries of 8 bytes leave in the mean.
        if dtype.itemsize == FLOAT64.itemsize:
            error = (lines.reduce(np.add, values, 0.0) - zeros * mean) / np.maximum(count, 1)
            values -= lines.spread(error)
            mean += error
    squares = lines.reduce(np.add, np.square(values, out=values), 0.0) + zeros * mean * mean
    if not wanted.has_tallies:
        return Moments(count, mean, squares, unit)

    nonzero = lines.stored.astype(FLOAT64)
    if (is_zero := stored == 0).any():
        nonzero -= lines.only(is_zero).stored
    total = total if unit is None else total * unit
    return Moments(count, mean, squares, unit, Tallies(nonzero, nans, total, minimum, maximum))
