"""Turn what a user writes between a matrix's brackets into positions along each side.

Integers are always positions, and booleans are a mask. Strings and dates are labels.
"""

import numbers
from typing import Any

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.matrix.array_labels import labels_of_statistic
from blockmm.matrix.labels import Labels, as_text, check_alignment
from blockmm.matrix.selection import Positions, positions_of
from blockmm.util.dtypes import Array

_KINDS_OF_KEY = "a slice, a boolean mask, or a list or array of positions or of labels"


def keys_for_sides(key: Any, sides: int) -> tuple[Any, ...]:
    """Return one key for each of a matrix's two sides, or for a vector's one."""
    keys = key if isinstance(key, tuple) else (key,)
    if len(keys) > sides:
        what = "a vector takes one key" if sides == 1 else "a matrix takes one key for each side"
        raise InputError(f"{what}, not {len(keys)}: put several positions in a list, as in x[[1, 5, 7]]")
    return keys + (slice(None),) * (sides - len(keys))


def positions_for(key: Any, length: int, labels: Labels, side: str) -> Positions:
    """Return the positions that a key selects from a side of this length, which messages call `side`."""
    if isinstance(key, slice):
        return _positions_in_slice(key, length)
    values = _as_vector(key, side)
    if values.dtype.kind == "b":
        _check_mask(key, len(values), length, labels, side)
        return positions_of(np.flatnonzero(values))
    if not len(values):
        return range(0)
    if values.dtype.kind in "iu":
        return positions_of(_counted_from_start(values, length, side))
    if values.dtype.kind in "USTOM":
        return positions_of(_find_labels(values, labels, side))
    raise InputError(
        f"{side} cannot be selected by values of {values.dtype}: positions must be integers, and a mask must "
        "be boolean, with nothing missing"
    )


def _positions_in_slice(key: slice, length: int) -> Positions:
    if not all(isinstance(end, numbers.Integral | None) for end in (key.start, key.stop, key.step)):
        raise InputError(f"a slice takes integers, not {key!r:.60}: give labels as a list")
    if key.step == 0:
        raise InputError("the step of a slice cannot be 0")
    selected = range(length)[key]
    if selected.step == 1:
        return range(selected.start, max(selected.start, selected.stop))
    return positions_of(np.arange(selected.start, selected.stop, selected.step))


def _as_vector(key: Any, side: str) -> Array:
    """Convert a key to an array of one dimension, whose type says what kind of key it is."""
    if isinstance(key, str | bytes | numbers.Integral) and not isinstance(key, bool):
        example = quoted(key) if isinstance(key, str) else key
        raise InputError(
            f"a subset keeps both sides, so one of {side} is selected by a list: write [{example!s:.60}]"
        )
    if isinstance(key, np.ma.MaskedArray) and np.ma.is_masked(key):
        raise InputError(f"the key for {side} has masked entries: fill them, as with .filled(False)")
    # NumPy would turn a list that mixes numbers and strings into strings.
    values = np.fromiter(key, object, len(key)) if isinstance(key, list | tuple) else np.asarray(key)
    if values.ndim != 1:
        given = f"an array of shape {values.shape}" if values.ndim else f"{key!r:.60}"
        raise InputError(f"{side} are selected by {_KINDS_OF_KEY}, not by {given}")
    return _with_common_type(values, side) if values.dtype.kind == "O" else values


def _with_common_type(items: Array, side: str) -> Array:
    """Convert Python objects to booleans or to numbers if they all are. Labels stay as they are."""
    types = set(map(type, items))
    if types and all(issubclass(each, bool | np.bool_) for each in types):
        return items.astype(bool)
    if any(issubclass(each, list | np.ndarray) for each in types):
        raise InputError(f"{side} are selected by {_KINDS_OF_KEY}, not by a list of lists")
    # NumPy's durations count as integers by their class, but they are labels.
    if not any(issubclass(each, numbers.Number | np.bool_) for each in types - {np.timedelta64}):
        return items
    if types & {bool, np.timedelta64} or not all(issubclass(each, numbers.Integral) for each in types):
        listed = ", ".join(sorted(each.__name__ for each in types))
        raise InputError(
            f"the key for {side} holds values of type {listed}: give only integers, only booleans or only "
            "labels, with nothing missing"
        )
    try:
        return items.astype(np.intp)
    except OverflowError as error:
        raise InputError(f"the key for {side} holds a position that is far out of range") from error


def _check_mask(mask: Any, mask_length: int, length: int, labels: Labels, side: str) -> None:
    """Refuse a mask of another length than its side, or one whose own labels come in another order."""
    if mask_length != length:
        raise InputError(f"the mask has {mask_length:,} entries, and {side} number {length:,}")
    # A side without labels is numbered as its statistics are, so that a mask from sorted ones is refused.
    ours = labels if labels.load else Labels(lambda: range(length), labels.dimension, are_positions=True)
    theirs = labels_of_statistic(mask, length)
    if theirs.load:
        check_alignment(ours, theirs, (side, "the mask's entries"))


def _counted_from_start(positions: Array, length: int, side: str) -> Array:
    """Return a copy of some positions in which none is negative, after checking that all are in range."""
    for extreme in (int(positions.min()), int(positions.max())):
        if not -length <= extreme < length:
            raise InputError(
                f"position {extreme:,} is out of range, since {side} number {length:,}: integers are "
                "positions, and only strings are labels"
            )
    copy = positions.astype(np.intp)
    copy[copy < 0] += length
    return copy


def _find_labels(wanted: Array, labels: Labels, side: str) -> Array:
    """Return the position of each wanted label, going through the side's labels a piece at a time."""
    if not labels.has_values:
        raise InputError(
            f"{side} have no labels, so {quoted(str(wanted[0]))} cannot be found: give positions or a mask"
        )
    names: list[str] = []
    found: dict[str, int | None] = {}
    start = 0
    for piece in labels.pieces():
        # The first piece shows whether the labels are dates, which decides how the wanted ones are spelt.
        if not names:
            names = as_text(_comparable_with(piece, wanted, side))
            found = dict.fromkeys(names)
        for position, name in enumerate(as_text(piece), start):
            if name not in found:
                continue
            if found[name] is not None:
                raise InputError(
                    f"{quoted(name)} is the label of more than one of {side}: select by position, or by a "
                    "mask such as np.isin(labels, wanted)"
                )
            found[name] = position
        start += len(piece)
    absent = [name for name, position in found.items() if position is None] if names else as_text(wanted)
    if absent:
        others = f", nor are {len(absent) - 1:,} more of those given" if len(absent) > 1 else ""
        raise InputError(f"{quoted(absent[0])} is not among the labels of {side}{others}")
    return np.array([found[name] for name in names], np.intp)


def _comparable_with(labels: Array, wanted: Array, side: str) -> Array:
    """Return the wanted labels as dates if the side's are, so that "2020-01-31" finds that day."""
    if wanted.dtype.kind == "S":
        wanted = np.char.decode(wanted, "utf-8", "replace")
    if labels.dtype.kind != "M":
        return wanted
    try:
        return wanted.astype("datetime64[ns]")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{side} are labelled by dates, and the key holds something else: {error}"
        ) from error
