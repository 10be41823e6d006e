"""Say which rows and columns of a matrix are selected, in which order and how often.

Positions that are consecutive are always held as a range, however they were given. So a subset that happens
to be a slice is read, compared and fingerprinted as that slice.
"""

import hashlib
from functools import cached_property
from typing import NamedTuple

import numpy as np

from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box


class Indices:
    """Positions that are not consecutive. They may come in any order and repeat, and they never change.

    Like a range, they have a length, compare by value, and convert to an array with `np.asarray`.
    """

    def __init__(self, array: Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Indices) and np.array_equal(self.array, other.array))

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def is_sorted(self) -> bool:
        """Whether no position is lower than the one before it."""
        return bool((self.array[1:] >= self.array[:-1]).all())

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the positions as little-endian int64. Stored fingerprints contain it."""
        return hashlib.sha256(np.ascontiguousarray(self.array, "<i8").data).hexdigest()


Positions = range | Indices  # A range here has a step of 1.


def positions_of(array: Array) -> Positions:
    """Return the positions in an array of integers, which the caller must leave unchanged from then on."""
    if not len(array):
        return range(0)
    first, last = int(array[0]), int(array[-1])
    if last - first == len(array) - 1 and (array[1:] > array[:-1]).all():
        return range(first, last + 1)
    return Indices(array)


def as_array(positions: Positions) -> Array:
    """Return positions as an array, which must not be written to."""
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions.array


def as_index(positions: Positions) -> slice | Array:
    """Return what selects these positions from an array: a slice if possible, since that copies nothing."""
    return slice(positions.start, positions.stop) if isinstance(positions, range) else positions.array


def pick(positions: Positions, part: Positions) -> Positions:
    """Return `positions[part]`."""
    if part == range(len(positions)):
        return positions
    if isinstance(positions, Indices):
        return positions_of(positions.array[as_index(part)])
    if isinstance(part, range):
        return range(positions.start + part.start, positions.start + part.stop)
    return Indices(part.array + positions.start) if positions.start else part


class Selection(NamedTuple):
    """The entries where some rows meet some columns, as `np.ix_` selects them."""

    rows: Positions
    columns: Positions

    @classmethod
    def of(cls, shape: tuple[int, int]) -> "Selection":
        """Return the selection of a whole matrix of this shape."""
        return cls(range(shape[0]), range(shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def area(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def T(self) -> "Selection":
        return Selection(self.columns, self.rows)

    @property
    def box(self) -> Box | None:
        """The same entries as a rectangle, or None if either side is not consecutive."""
        if isinstance(self.rows, range) and isinstance(self.columns, range):
            return Box(self.rows, self.columns)
        return None

    def is_all_of(self, shape: tuple[int, int]) -> bool:
        """Tell whether this selects a whole matrix of that shape, in its own order."""
        return self == Selection.of(shape)

    def pick(self, part: "Selection | Box") -> "Selection":
        """Return a part of this selection. `part` counts from the first selected row and column."""
        return Selection(pick(self.rows, part.rows), pick(self.columns, part.columns))

    def take_broadcast(self, array: Array) -> Array:
        """Return what goes with the selected entries, from a 2-D array that broadcasts over their matrix.

        A side of length 1 is broadcast, and so is taken whole. The result is a view if it can be.
        """
        if array.shape[0] > 1:
            array = array[as_index(self.rows)]
        return array[:, as_index(self.columns)] if array.shape[1] > 1 else array
