"""Say where a product pairs a vector with itself, and which of its pairs lie above that diagonal.

Where A's rows and B's columns are vectors of one stored matrix, each is known by its position there. So a
subset has the diagonal of the whole matrix's product, wherever that falls in its own.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import Indices, Positions, as_array
from blockmm.util.dtypes import Array


@dataclass(frozen=True)
class Diagonal:
    """The positions, in the matrix that they come from, of the vectors of a product's rows and columns."""

    rows: Positions
    columns: Positions

    @classmethod
    def main(cls, sides: tuple[int, int]) -> "Diagonal":
        """Return the diagonal that pairs row i with column i."""
        return cls(range(sides[0]), range(sides[1]))

    @cached_property
    def offset(self) -> int | None:
        """The d for which row i has its own vector in column i + d and in no other, or None if none serves.

        With such an offset, the pairs above the diagonal are those to the right of that column.
        """
        if isinstance(self.rows, range) and isinstance(self.columns, range):
            return self.rows.start - self.columns.start
        is_main = self.rows == self.columns and bool((np.diff(as_array(self.rows)) > 0).all())
        return 0 if is_main else None

    @cached_property
    def most_own_columns(self) -> int:
        """The most columns that hold any one row's own vector, or 1 if there is an offset."""
        if self.offset is not None:
            return 1
        positions, counts = np.unique(as_array(self.columns), return_counts=True)
        return int(counts[np.isin(positions, as_array(self.rows))].max(initial=0))

    @property
    def description(self) -> int | list[str]:
        """The JSON value by which a resumed run knows that its diagonal is the same."""
        if self.offset is not None:
            return self.offset
        return [side.digest if isinstance(side, Indices) else str(side) for side in (self.rows, self.columns)]

    def is_on(self, rows: Array | int, columns: Array) -> Array:
        """Return a mask of the entries of the product that pair a vector with itself."""
        return np.equal(_at(self.columns, columns), _at(self.rows, rows))

    def is_above(self, rows: Array | int, columns: Array) -> Array:
        """Return a mask of the entries that are above the diagonal: those whose column's vector is later."""
        return np.greater(_at(self.columns, columns), _at(self.rows, rows))


def _at(positions: Positions, index: Array | int) -> Array:
    """Return `positions[index]`, without making an array of a range."""
    return np.add(index, positions.start) if isinstance(positions, range) else positions.array[index]


def rows_in_common_source(matrix: Matrix, other: Matrix) -> tuple[Positions, Positions] | None:
    """Return where a matrix's rows lie in the stored matrix, and where those of `other` do.

    Return None unless both are rows of one stored matrix, with the same columns.
    """
    if matrix.source.identity != other.source.identity or matrix.transposed != other.transposed:
        return None
    ours, theirs = (each.selection.T if each.transposed else each.selection for each in (matrix, other))
    return (ours.rows, theirs.rows) if ours.columns == theirs.columns else None
