"""Cut and intersect the ranges, rectangles and tiles in which a product C = A @ B is worked on.

Every range here has a step of 1.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Side = Literal["a", "b"]  # which operand: the left or the right
SIDES: tuple[Side, Side] = ("a", "b")


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


@lru_cache(maxsize=4096)
def nearest_divisor(number: int, wanted: int) -> int:
    """Return the divisor of `number` whose ratio to `wanted` is closest to 1."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    divisors = [*small, *(number // divisor for divisor in small)]
    return min(divisors, key=lambda divisor: abs(math.log(divisor / wanted)))


def cut(whole: range, size: int) -> Iterator[range]:
    """Cut `whole` into consecutive parts of `size`, from its start. The last part may be shorter."""
    for start in range(whole.start, whole.stop, size):
        yield range(start, min(start + size, whole.stop))


def cut_on_grid(whole: range, size: int, origin: int = 0) -> Iterator[range]:
    """Cut `whole` at grid lines that are `size` apart, one of which is at `origin`."""
    if not whole:
        return
    first_grid_line = whole.start - (whole.start - origin) % size
    for cell in cut(range(first_grid_line, whole.stop), size):
        yield overlap(cell, whole)


def overlap(first: range, second: range) -> range:
    """Return the intersection of two ranges, which may be empty."""
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def within(part: range, whole: range) -> slice:
    """Return the slice that selects `part` from an array that holds the positions `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)


class Box(NamedTuple):
    """A rectangle of a matrix."""

    rows: range
    columns: range

    @classmethod
    def of(cls, shape: tuple[int, int]) -> "Box":
        """Return the box that covers a whole matrix of this shape."""
        return cls(range(shape[0]), range(shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def area(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def upper_area(self) -> int:
        """The number of entries on or above the matrix's diagonal."""

        def count_before(row: int, column: int) -> int:
            """Count the entries of [:row, :column] that are on or above the diagonal."""
            # Row i has column − i such entries, for each i below `diagonal`. This sums that series.
            diagonal = min(row, column)
            return diagonal * column - diagonal * (diagonal - 1) // 2

        top, bottom = self.rows.start, self.rows.stop
        left, right = self.columns.start, self.columns.stop
        return (
            count_before(bottom, right)
            - count_before(top, right)
            - count_before(bottom, left)
            + count_before(top, left)
        )

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)

    @property
    def T(self) -> "Box":
        return Box(self.columns, self.rows)

    def within(self, whole: "Box") -> tuple[slice, slice]:
        """Return the slices that select this box from an array that holds the box `whole`."""
        return within(self.rows, whole.rows), within(self.columns, whole.columns)

    def overlap(self, other: "Box") -> "Box":
        return Box(overlap(self.rows, other.rows), overlap(self.columns, other.columns))

    def cut_on_grid(self, shape: tuple[int, int]) -> Iterator["Box"]:
        """Cut this box along a grid of cells of `shape`, which starts at the matrix's first entry."""
        for rows in cut_on_grid(self.rows, shape[0]):
            for columns in cut_on_grid(self.columns, shape[1]):
                yield Box(rows, columns)

    def without(self, other: "Box") -> list["Box"]:
        """Return up to four disjoint boxes that cover the part of this one that is outside `other`."""
        hole = self.overlap(other)
        if not hole.area:
            return [self]
        above = Box(range(self.rows.start, hole.rows.start), self.columns)
        left = Box(hole.rows, range(self.columns.start, hole.columns.start))
        right = Box(hole.rows, range(hole.columns.stop, self.columns.stop))
        below = Box(range(hole.rows.stop, self.rows.stop), self.columns)
        return [part for part in (above, left, right, below) if part.area]

    def __str__(self) -> str:
        return f"[{self.rows.start}:{self.rows.stop}, {self.columns.start}:{self.columns.stop}]"


class Tile(NamedTuple):
    """A unit of work: a rectangle of C, summed over the range `depth` of the inner dimension k."""

    rows: range
    columns: range
    depth: range

    @property
    def box(self) -> Box:
        return Box(self.rows, self.columns)

    def lines(self, side: Side) -> range:
        """Return the rows of A, or the columns of B, that this tile needs."""
        return self.rows if side == "a" else self.columns

    def __str__(self) -> str:
        return f"C{self.box}, k {self.depth.start}:{self.depth.stop}"


class ResultShape(NamedTuple):
    """A result's numbers of rows and columns, and which of those two axes its array has.

    As in NumPy, the product of a matrix and a vector has one axis, and that of two vectors has none.
    """

    sides: tuple[int, int]
    kept: tuple[bool, bool] = (True, True)

    def squeeze(self, pair: tuple[T, T]) -> tuple[T, ...]:
        """Given a value for the rows and one for the columns, return those of the axes that are kept."""
        return tuple(item for item, is_kept in zip(pair, self.kept, strict=True) if is_kept)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.squeeze(self.sides)
