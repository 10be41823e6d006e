"""What the rows or the columns of a matrix are called."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from blockmm.dtypes import Array
from blockmm.errors import InputError, log, quoted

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

    def __getitem__(self, part: Any) -> "Labels":
        return replace(self, load=self.load and partial(_part_of, self, part))


Sides = tuple[Labels, Labels]
UNLABELLED: Sides = Labels(), Labels()


def _part_of(labels: Labels, part: Any) -> Array:
    found: Array = labels._array()[part]
    return found


def joined(parts: list[Labels]) -> Labels:
    """Of shards, which have labels only if all of them have."""
    is_labelled = all(part.load and not part.are_positions for part in parts)
    return Labels(partial(_concatenated, parts) if is_labelled else None, parts[0].dimension)


def _concatenated(parts: list[Labels]) -> Array:
    return np.concatenate([part._array() for part in parts])


def require_aligned(a: Sides, b: Sides, what: tuple[str, str] = ("A's columns", "B's rows")) -> None:
    """A product goes by position. Refuse where pandas or xarray would match the shared side otherwise."""
    ours, theirs = a[1], b[0]
    if ours.name and theirs.name and ours.name != theirs.name:
        names = f"{what[0]} are {quoted(ours.name)} and {what[1]} are {quoted(theirs.name)}"
        if (b[1].name == ours.name) != (a[0].name == theirs.name):
            raise InputError(f"{names}, but one has the other's name on its other side: transpose that one")
        log.warning("%s; they are multiplied by position", names)
        return
    if ours is theirs or not (ours.load and theirs.load) or np.array_equal(ours._array(), theirs._array()):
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
