"""What the rows or the columns of a matrix are called."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.util.dtypes import Array

_GENERIC_NAME = re.compile(r"row|column|(phony_)?dim_\d+")
IDENTIFIER = re.compile(
    r"(?i)(.*[_ .])?id|index|unnamed: 0|__index_level_0__"
)  # a column that names the rows


@dataclass(frozen=True, eq=False)
class Labels:
    """Of one side. They are loaded only when they are asked for, and `load` can be pickled."""

    load: Callable[[], Any] | None = None
    dimension: str | None = None  # the side's own name, as xarray has it
    are_positions: bool = False  # as pandas numbers a side that has no labels, and then matches it
    column: str | None = None  # of the table that they were picked from
    length: int | None = None  # of the side, once they are a matrix's
    _loaded: list[Array] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def of(cls, values: Any, dimension: str | None = None) -> "Labels":
        return cls(partial(np.asarray, values), dimension)

    @property
    def values(self) -> Array | None:
        return None if self.load is None or self.are_positions else self._array()

    def _array(self) -> Array:
        assert self.load
        if not self._loaded:
            values = self.load()
            array = (
                np.fromiter(values, object, len(values)) if isinstance(values, list) else np.asarray(values)
            )
            self._loaded.append(
                np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
            )
        return self._loaded[0]

    @property
    def name(self) -> str | None:
        return None if self.dimension is None or _GENERIC_NAME.fullmatch(self.dimension) else self.dimension

    def __getitem__(self, part: slice) -> "Labels":
        length = self.length and len(range(self.length)[part])
        return replace(self, load=self.load and partial(_part_of, self, part), length=length)


Sides = tuple[Labels, Labels]
UNLABELLED: Sides = Labels(), Labels()


def _part_of(labels: Labels, part: slice) -> Array:
    found: Array = labels._array()[part]
    return found


def joined(name: str, parts: list[Labels]) -> Labels:
    """Of shards, which have labels only if all of them have, and from the same column."""
    are_labelled = [bool(part.load) and not part.are_positions for part in parts]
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
    return Labels(
        partial(_concatenated, parts) if is_labelled else None,
        parts[0].dimension,
        column=parts[0].column,
    )


def _concatenated(parts: list[Labels]) -> Array:
    return np.concatenate([part._array() for part in parts])


def require_aligned(a: Sides, b: Sides, what: tuple[str, str] = ("A's columns", "B's rows")) -> None:
    """A product goes by position. Refuse where pandas or xarray would match the shared side otherwise."""
    ours, theirs = a[1], b[0]
    if ours.name and theirs.name and ours.name != theirs.name:
        names = f"{what[0]} are {quoted(ours.name)} and {what[1]} are {quoted(theirs.name)}"
        namesakes = [other for own, other in ((ours, b[1]), (theirs, a[0])) if other.name == own.name]
        # Sides of one name and two lengths cannot be the same side.
        if len(namesakes) == 1 and namesakes[0].length == ours.length:
            raise InputError(f"{names}, but one has the other's name on its other side: transpose that one")
        log.warning("%s; they are matched by position", names)
        return
    if ours is theirs or not (ours.load and theirs.load):
        return
    with suppress(TypeError):  # pandas's NA is neither equal nor unequal, so it is compared as text
        if np.array_equal(ours._array(), theirs._array()):
            return
    left, right = (_as_text(side._array()) for side in (ours, theirs))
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
    values = values.astype("datetime64[ns]") if values.dtype.kind == "M" else values
    return np.array(list(map(str, values.tolist() if values.dtype.kind == "O" else values)), object)


def encoded(sides: Sides) -> bytes | None:
    """As JSON; None if there is nothing to keep."""

    def entry(labels: Labels) -> dict[str, Any]:
        if (values := labels.values) is None:
            return {"dimension": labels.name}
        kind = values.dtype.kind
        listed = values.astype(str) if kind in "Mfc" else values.view(np.int64) if kind == "m" else values
        return {"dimension": labels.name, "type": values.dtype.str, "values": listed.tolist()}

    entries = [entry(labels) for labels in sides]
    if all(each == {"dimension": None} for each in entries):
        return None
    return json.dumps(
        entries, default=lambda value: value.item() if isinstance(value, np.number) else str(value)
    ).encode()


def outline(sides: Sides) -> list[list[Any]]:
    """Each side's name, and whether it has labels, so that a stored result opens without reading them."""
    return [[labels.name, labels.values is not None] for labels in sides]


def decoded(outlined: list[list[Any]], read: Callable[[], bytes]) -> Sides:
    rows, columns = (
        Labels(partial(_decoded_side, read, side) if has_values else None, name)
        for side, (name, has_values) in enumerate(outlined)
    )
    return rows, columns


def _decoded_side(read: Callable[[], bytes], side: int) -> Any:
    entry = json.loads(read())[side]
    if np.dtype(entry["type"]).hasobject:
        return [tuple(value) if isinstance(value, list) else value for value in entry["values"]]
    return np.array(entry["values"]).astype(entry["type"])
