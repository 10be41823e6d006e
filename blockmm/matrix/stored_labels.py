"""Store a result's labels as JSON, and read them back only when they are asked for.

A result holds two things: a short outline among its metadata, and the labels themselves, which may be long.
Both are part of the stored format.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from blockmm.matrix.labels import Labels, Sides


def outline_labels(sides: Sides) -> list[list[Any]]:
    """Return each side's name and whether it has labels, so that a result opens without reading them."""
    return [[labels.name, labels.values is not None] for labels in sides]


def encode_labels(sides: Sides) -> bytes | None:
    """Return the labels of both sides as JSON, or None if neither side has labels or a name."""
    entries = [_encode_side(labels) for labels in sides]
    if all(entry == {"dimension": None} for entry in entries):
        return None
    return json.dumps(entries, default=_as_json_value).encode()


def _encode_side(labels: Labels) -> dict[str, Any]:
    values = labels.values
    if values is None:
        return {"dimension": labels.name}
    if values.dtype.kind in "Mfc":
        plain = values.astype(str)  # JSON has no dates, no complex numbers and no NaN.
    elif values.dtype.kind == "m":
        plain = values.view(np.int64)  # A duration's unit is recorded in its type.
    else:
        plain = values
    return {"dimension": labels.name, "type": values.dtype.str, "values": plain.tolist()}


def _as_json_value(label: object) -> object:
    """Convert an item of an object array that the json module does not know."""
    return label.item() if isinstance(label, np.number) else str(label)


def decode_labels(outline: list[list[Any]], read: Callable[[], bytes]) -> Sides:
    """Return lazy labels, given their outline and a function that reads what `encode_labels` gave."""
    rows, columns = (
        Labels(partial(_decode_side, read, side) if has_values else None, name)
        for side, (name, has_values) in enumerate(outline)
    )
    return rows, columns


def _decode_side(read: Callable[[], bytes], side: int) -> Any:
    entry = json.loads(read())[side]
    if np.dtype(entry["type"]).hasobject:
        # JSON turned the tuples of a pandas MultiIndex into lists.
        return [tuple(value) if isinstance(value, list) else value for value in entry["values"]]
    return np.array(entry["values"]).astype(entry["type"])
