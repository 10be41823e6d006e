"""Hold the means and scales of a matrix's lines (its rows, or its columns), and apply them on the host."""

from typing import NamedTuple

import numpy as np

from blockmm.util.dtypes import Array, DType, is_exact
from blockmm.util.ranges import float_flags

# A kernel may take the means out after a product instead of before it, but only for lines whose mean is
# within this many typical entries of zero. The product then rounds as if its operands were that much larger,
# which the checks allow for.
LARGEST_DEFERRED_MEAN = 4


class MeanAndScale(NamedTuple):
    """The numbers by which a stored entry `x` counts as `(x - mean) / scale`, or as `filler` if missing."""

    mean: Array  # in float64, as one column or one row, so that it broadcasts over the matrix
    scale: Array  # shaped like `mean`, and infinite for a line that counts as all zeros
    missing: float | None  # the stored value that marks a missing entry, which may be NaN
    typical: float  # the usual magnitude of an entry once it is scaled, or 0 if that is unknown
    filler: float = 0.0  # the result for a missing entry

    @property
    def T(self) -> "MeanAndScale":
        """The means and scales of the transposed matrix."""
        return self._replace(mean=self.mean.T, scale=self.scale.T)

    def within(self, part: tuple[slice, slice]) -> "MeanAndScale":
        """Return the means and scales for a rectangle of the matrix."""
        index = broadcast_part(self.mean.shape, part)
        return self._replace(mean=self.mean[index], scale=self.scale[index])

    def apply(self, stored: Array, into: Array) -> bool:
        """Centre and scale `stored` in float64, and round the results into `into`.

        Return whether that has made a finite entry infinite, or a nonzero one 0.
        """
        with float_flags() as flags:
            values = stored.astype(np.float64)
            values -= self.mean
            np.divide(values, self.scale, out=into, casting="same_kind")
        # Finding the entries that raised a flag takes several passes, since missing ones may have done so.
        has_left_range = bool(flags) and self._has_left_range(stored, values, into)
        if self.missing is not None:
            into[is_missing(stored, self.missing)] = self.filler
        return has_left_range

    def _has_left_range(self, stored: Array, centred: Array, results: Array) -> bool:
        is_lost = np.isinf(results) & np.isfinite(stored)
        is_lost |= (results == 0) & (centred != 0) & np.isfinite(self.scale)
        if self.missing is not None:
            is_lost &= ~is_missing(stored, self.missing)
        return bool(is_lost.any())


def missing_marker(missing: float | None, stored: DType) -> float | None:
    """Return the value of the `stored` type that counts as `missing`, or None if no value of it does.

    For example, no int8 equals a marker of 0.5 or of NaN.
    """
    if missing is None:
        return None
    with np.errstate(all="ignore"):
        nearest = np.array([missing], np.float64).astype(stored)
        return float(nearest[0]) if is_missing(nearest, missing)[0] else None


def broadcast_part(shape: tuple[int, ...], part: tuple[slice, slice]) -> tuple[slice, ...]:
    """Return the index of what goes with a matrix's `part`, in an array of `shape` that is broadcast over it.

    A side of length 1 is broadcast, and so is taken whole.
    """
    return tuple(lines if side > 1 else slice(None) for side, lines in zip(shape, part, strict=True))


def is_missing(stored: Array, missing: float) -> Array:
    """Return a mask of the entries that equal the marker `missing`, once it is rounded as they were."""
    with np.errstate(all="ignore"):
        marker = missing if is_exact(stored.dtype) else stored.dtype.type(missing)
    mask: Array = np.isnan(stored) if np.isnan(missing) else stored == marker
    return mask
