"""The means and scales by which a matrix's lines are normalised."""

from typing import NamedTuple

import numpy as np

from blockmm.util.dtypes import Array, DType, is_exact

# Terms may be applied after a product, and not before, only to lines whose mean is within this many typical
# entries of zero. Rounding is then that of operands so much larger, which checks allow for.
LARGEST_DEFERRED_MEAN = 4


class MeanAndScale(NamedTuple):
    """An entry counts as `(x - mean) / scale`, or as `filler` if it is `missing`."""

    mean: Array  # float64, and shaped to broadcast: a column, or a row
    scale: Array  # infinite for a line that counts as all zeros
    missing: float | None
    typical: float  # the size of a normalised entry; 0 if the scale was given, and so that is unknown
    filler: float = 0.0  # for what is missing

    @property
    def T(self) -> "MeanAndScale":
        return self._replace(mean=self.mean.T, scale=self.scale.T)

    def within(self, part: tuple[slice, slice]) -> "MeanAndScale":
        own = broadcast_part(self.mean.shape, part)
        return self._replace(mean=self.mean[own], scale=self.scale[own])

    def apply(self, stored: Array, into: Array) -> Array:
        """In float64, whatever the type of `into`."""
        with np.errstate(all="ignore"):
            values = stored.astype(np.float64)
            values -= self.mean
            np.divide(values, self.scale, out=into, casting="same_kind")
        if self.missing is not None:
            into[is_missing(stored, self.missing)] = self.filler
        return into

    def mark(self, stored: DType) -> float | None:
        """The one value of this type that is missing, if there is one."""
        if self.missing is None:
            return None
        with np.errstate(all="ignore"):
            nearest = np.array([self.missing], np.float64).astype(stored)
            return float(nearest[0]) if is_missing(nearest, self.missing)[0] else None


def broadcast_part(shape: tuple[int, ...], part: tuple[slice, slice]) -> tuple[slice, ...]:
    """The index that picks, from an array that is broadcast over a matrix, what goes with a part of it."""
    return tuple(lines if side > 1 else slice(None) for side, lines in zip(shape, part, strict=True))


def is_missing(stored: Array, missing: float) -> Array:
    """The marker is rounded as the stored values were."""
    with np.errstate(all="ignore"):
        marker = missing if is_exact(stored.dtype) else stored.dtype.type(missing)
    found: Array = np.isnan(stored) if np.isnan(missing) else stored == marker
    return found
