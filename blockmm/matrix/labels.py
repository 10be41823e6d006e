"""Carry the names of a matrix's rows and columns, and check that two operands agree on them."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.util.dtypes import Array

# The names that blockmm, xarray and NetCDF give to a dimension that the user did not name.
_GENERIC_DIMENSION = re.compile(r"row|column|(phony_)?dim_\d+")
# The name of a table's column that identifies the rows, and so is not data.
IDENTIFIER = re.compile(r"(?i)(.*[_ .])?id|index|unnamed: 0|__index_level_0__")


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of one side of a matrix: of its rows, or of its columns.

    There may be millions, so they are loaded only when they are first asked for. `Labels()` stands for a side
    that has none.
    """

    load: Callable[[], Any] | None = None  # returns the labels, and can be pickled
    dimension: str | None = None  # the name of the side itself, as xarray has it
    # Whether they are only the numbers that pandas gives to a side without labels. These are never shown,
    # but they are checked for alignment, because pandas would match by them.
    are_positions: bool = False
    column: str | None = None  # the table's column from which the labels were taken
    length: int | None = None  # the length of the side, which is set once the labels belong to a matrix
    _loaded: list[Array] = field(default_factory=list, init=False, repr=False)  # empty, or the one array

    @classmethod
    def of(cls, values: Any, dimension: str | None = None) -> "Labels":
        """Return labels that are in memory already."""
        return cls(partial(np.asarray, values), dimension)

    @property
    def values(self) -> Array | None:
        """The labels as users see them, or None if the side has none."""
        return None if self.load is None or self.are_positions else self._array()

    def _array(self) -> Array:
        """Load the labels once, even if they are only positions. Bytes are decoded as UTF-8."""
        assert self.load
        if not self._loaded:
            values = self.load()
            # The items of a list stay as they are, even if they are tuples or of mixed types.
            is_list = isinstance(values, list)
            array = np.fromiter(values, object, len(values)) if is_list else np.asarray(values)
            if array.dtype.kind == "S":
                array = np.char.decode(array, "utf-8", "replace")
            self._loaded.append(array)
        return self._loaded[0]

    @property
    def name(self) -> str | None:
        """The side's dimension, unless that is a library's default, which says nothing about the side."""
        if self.dimension is None or _GENERIC_DIMENSION.fullmatch(self.dimension):
            return None
        return self.dimension

    def __getitem__(self, part: slice) -> "Labels":
        """Return the labels of a slice of the side, without loading any."""
        load = None if self.load is None else partial(_load_slice, self, part)
        length = None if self.length is None else len(range(self.length)[part])
        return replace(self, load=load, length=length)


Sides = tuple[Labels, Labels]  # the labels of the rows, and those of the columns
UNLABELLED: Sides = Labels(), Labels()


def _load_slice(labels: Labels, part: slice) -> Array:
    selected: Array = labels._array()[part]
    return selected


def concatenate_labels(name: str, parts: list[Labels]) -> Labels:
    """Return the row labels of the stacked matrix `name`, given those of each shard.

    It has labels only if all the shards have them, and all from a column of the same name.
    """
    are_labelled = [part.load is not None and not part.are_positions for part in parts]
    columns = dict.fromkeys(part.column for part in parts)
    if len(columns) > 1 and any(are_labelled):
        listed = ", ".join("none" if column is None else quoted(column) for column in columns)
        log.warning(
            "the shards of %s have their labels in different columns (%s), so its rows are numbered instead: "
            "name the one that is meant 'id'",
            name,
            listed,
        )
    is_labelled = all(are_labelled) and len(columns) == 1
    load = partial(_load_concatenated, parts) if is_labelled else None
    return Labels(load, parts[0].dimension, column=parts[0].column)


def _load_concatenated(parts: list[Labels]) -> Array:
    return np.concatenate([part._array() for part in parts])


def require_aligned(a: Sides, b: Sides, what: tuple[str, str] = ("A's columns", "B's rows")) -> None:
    """Check the labels of the side that `a @ b` sums over. Messages call the two sets of labels `what`.

    blockmm matches entries by position, whereas pandas and xarray match them by label. So this refuses where
    those would give another answer, and gives a notice where the labels merely differ.
    """
    # An operand's inner side is the one that is summed over, and its outer side is the other.
    a_inner, b_inner = a[1], b[0]
    if a_inner.name and b_inner.name and a_inner.name != b_inner.name:
        names = f"{what[0]} are {quoted(a_inner.name)} and {what[1]} are {quoted(b_inner.name)}"
        if _one_needs_transposing(a, b):
            raise InputError(f"{names}, but one has the other's name on its other side: transpose that one")
        log.warning("%s; they are matched by position", names)
    elif a_inner is not b_inner and a_inner.load and b_inner.load:
        _require_same_order(a_inner, b_inner, what)


def _one_needs_transposing(a: Sides, b: Sides) -> bool:
    """Tell whether exactly one operand has, as its outer side, the dimension that the other sums over."""
    (a_outer, a_inner), (b_inner, b_outer) = a, b
    pairs = (a_inner, b_outer), (b_inner, a_outer)
    same_named = [outer for inner, outer in pairs if outer.name == inner.name]
    # Two sides of one name but different lengths cannot be the same dimension.
    return len(same_named) == 1 and same_named[0].length == a_inner.length


def _require_same_order(ours: Labels, theirs: Labels, what: tuple[str, str]) -> None:
    """Refuse labels that are a permutation of each other, and give a notice of any other difference."""
    with suppress(TypeError):  # pandas's NA is neither equal nor unequal, so it is compared as text.
        if np.array_equal(ours._array(), theirs._array()):
            return
    left, right = _as_text(ours._array()), _as_text(theirs._array())
    if np.array_equal(left, right):
        return
    first = int(np.argmax(left != right))
    example = f"at position {first:,}, {quoted(str(left[first]))} meets {quoted(str(right[first]))}"
    if np.array_equal(np.sort(left), np.sort(right)):
        raise InputError(
            f"{what[0]} and {what[1]} have the same labels in another order ({example}): "
            "reindex one by the other, or give plain arrays to match them by position"
        )
    if not (ours.are_positions or theirs.are_positions):
        log.warning("%s and %s have different labels (%s), and are matched by position", *what, example)


def _as_text(values: Array) -> Array:
    """Convert labels to strings, so that those of any two types can be compared and sorted."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[ns]")  # Equal dates must be spelt alike, whatever their unit.
    items = values.tolist() if values.dtype.kind == "O" else values
    return np.array([str(item) for item in items], object)
