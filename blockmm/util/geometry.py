"""Ranges, rectangles and tiles."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Side = Literal["a", "b"]
SIDES: tuple[Side, Side] = ("a", "b")


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


@lru_cache(maxsize=4096)
def nearest_divisor(number: int, wanted: int) -> int:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    divisors = [*small, *(number // divisor for divisor in small)]
    return min(divisors, key=lambda divisor: abs(math.log(divisor / wanted)))


def cut(whole: range, size: int) -> Iterator[range]:
    """Consecutive parts of `size`, counted from the start of `whole`."""
    for start in range(whole.start, whole.stop, size):
        yield range(start, min(start + size, whole.stop))


def cut_on_grid(whole: range, size: int, origin: int = 0) -> Iterator[range]:
    """The parts into which grid lines `size` apart, one of them at `origin`, divide `whole`."""
    first = whole.start - (whole.start - origin) % size
    for part in cut(range(first, whole.stop), size) if whole else ():
        yield overlap(part, whole)


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def within(part: range, whole: range) -> slice:
    """Where `part` lies in an array that holds `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start)


class Box(NamedTuple):
    """A rectangle of a matrix."""

    rows: range
    columns: range

    @classmethod
    def of(cls, shape: tuple[int, int]) -> "Box":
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

        def corner(row: int, column: int) -> int:
            side = min(row, column)
            return side * column - side * (side - 1) // 2

        top, bottom, left, right = self.rows.start, self.rows.stop, self.columns.start, self.columns.stop
        return corner(bottom, right) - corner(top, right) - corner(bottom, left) + corner(top, left)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)

    @property
    def T(self) -> "Box":
        return Box(self.columns, self.rows)

    def within(self, whole: "Box") -> tuple[slice, slice]:
        return within(self.rows, whole.rows), within(self.columns, whole.columns)

    def overlap(self, other: "Box") -> "Box":
        return Box(overlap(self.rows, other.rows), overlap(self.columns, other.columns))

    def cut_on_grid(self, shape: tuple[int, int]) -> Iterator["Box"]:
        for rows in cut_on_grid(self.rows, shape[0]):
            for columns in cut_on_grid(self.columns, shape[1]):
                yield Box(rows, columns)

    def without(self, other: "Box") -> list["Box"]:
        """Disjoint rectangles that cover what `other` leaves of this one."""
        hole = self.overlap(other)
        if not hole.area:
            return [self]
        around = (
            Box(range(self.rows.start, hole.rows.start), self.columns),
            Box(hole.rows, range(self.columns.start, hole.columns.start)),
            Box(hole.rows, range(hole.columns.stop, self.columns.stop)),
            Box(range(hole.rows.stop, self.rows.stop), self.columns),
        )
        return [part for part in around if part.area]

    def __str__(self) -> str:
        return f"[{self.rows.start}:{self.rows.stop}, {self.columns.start}:{self.columns.stop}]"


class Tile(NamedTuple):
    """A rectangle of C, summed over a range of k."""

    rows: range
    columns: range
    depth: range

    @property
    def box(self) -> Box:
        return Box(self.rows, self.columns)

    def lines(self, side: Side) -> range:
        """The rows of A, or the columns of B, that it needs."""
        return self.rows if side == "a" else self.columns

    def __str__(self) -> str:
        return f"C{self.box}, k {self.depth.start}:{self.depth.stop}"


class ResultShape(NamedTuple):
    """The sides of a matrix, and which of them its array keeps: a vector operand's side is dropped."""

    sides: tuple[int, int]
    kept: tuple[bool, bool] = (True, True)

    def squeeze(self, pair: tuple[T, T]) -> tuple[T, ...]:
        return tuple(item for item, is_kept in zip(pair, self.kept, strict=True) if is_kept)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.squeeze(self.sides)
