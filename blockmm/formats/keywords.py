"""Check the keywords of `open_matrix`, before any source is touched."""

import io
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from blockmm.errors import InputError
from blockmm.formats.request import Request
from blockmm.matrix.labels import Labels
from blockmm.util.dtypes import as_dtype


def request_for(
    key: Any = None,
    shape: Any = None,
    dtype: Any = None,
    offset: Any = 0,
    order: Any = "C",
    row_labels: Any = None,
    column_labels: Any = None,
    header: Any = None,
    encoding: Any = None,
) -> Request:
    """Check the options of `open_matrix`, and gather them in a request."""
    if key is not None and not isinstance(key, str):
        raise InputError(f"key is {key!r}: give the array's name as text")
    if not isinstance(offset, int | np.integer) or offset < 0:
        raise InputError(f"offset is {offset!r}: give a count of bytes, 0 or more")
    if order not in ("C", "F"):
        raise InputError(f"order is {order!r}: give 'C' for row by row, or 'F' for column by column")
    label_column = _parse_label_column(row_labels)
    names_a_column = label_column is not None and label_column is not False
    return Request(
        key=key,
        shape=_parse_shape(shape),
        dtype=None if dtype is None else as_dtype(dtype),
        offset=int(offset),
        order=order,
        header=_parse_header(header),
        encoding=_parse_encoding(encoding),
        label_column=label_column,
        row_labels=None if names_a_column else _parse_labels("row_labels", row_labels),
        column_labels=_parse_labels("column_labels", column_labels),
    )


def _parse_shape(shape: Any) -> tuple[int, ...] | None:
    """Check a shape that the user gave as one integer or as several, of which one may be -1."""
    if shape is None:
        return None
    try:
        sides = tuple(map(operator.index, [shape] if isinstance(shape, int | np.integer) else shape))
    except TypeError:
        sides = ()
    if not sides or min(sides) < -1 or sides.count(-1) > 1:
        raise InputError(f"shape is {shape!r}: give (rows, columns) as integers, of which one may be -1")
    return sides


def _is_count(value: object) -> bool:
    """Tell whether a value is an integer of 0 or more, and no bool."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 0


def _parse_header(header: Any) -> int | Literal[False] | None:
    if header is None or header is False:
        return header
    if not _is_count(header):
        raise InputError(
            f"header is {header!r:.60}: give the number of the line with the columns' names, from 0, or False"
        )
    return int(header)


def _parse_encoding(encoding: Any) -> str | None:
    if encoding is None:
        return None
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"encoding is {encoding!r:.60}: give one that Python knows, such as 'cp1252' or 'utf-16'"
        ) from error
    return str(encoding)


def _parse_label_column(row_labels: Any) -> str | int | Literal[False] | None:
    """Return the column that `row_labels` names, False if it rules one out, and None if it does neither."""
    if row_labels is False or isinstance(row_labels, str):
        return row_labels
    return int(row_labels) if _is_count(row_labels) else None


def _parse_labels(option: str, labels: Any) -> Labels | None:
    """Copy the labels that the user gave as a sequence. False means that the side has no labels."""
    if labels is None:
        return None
    if labels is False:
        return Labels()
    values = None
    if hasattr(labels, "__array__") or isinstance(labels, range):
        values = np.asarray(labels).copy()
    elif isinstance(labels, Sequence) and not isinstance(labels, str | bytes):
        values = np.fromiter(labels, object, len(labels))  # Tuples and mixed types stay as they are.
    if values is None or values.ndim != 1:
        column = " a column's name or number from 0," if option == "row_labels" else ""
        raise InputError(f"{option} is {labels!r:.60}: give a sequence of labels,{column} or False")
    return replace(Labels.of(values), length=len(values))
