"""Tables of pandas, polars and pyarrow: columns of numbers, or one column of vectors."""

import numbers
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.formats import ndarray
from blockmm.formats.request import Request
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array


def open_object(table: Any, request: Request) -> Matrix:
    name, library = f"the {type(table).__name__}", type(table).__module__.partition(".")[0]
    table = table.to_pandas() if library == "pyarrow" else table
    rows = _labels(table.index) if hasattr(table, "index") else Labels()
    if not hasattr(table, "columns"):
        return ndarray.open_object(_values(table, name), request, name).labelled(rows, Labels())
    names, plain = list(table.columns), replace(request, key=None)
    if request.key is None and all(
        isinstance(kind, np.dtype) and kind.kind in "biufc" for kind in table.dtypes
    ):
        values = table.to_numpy(np.result_type(*table.dtypes) if names else float)
        return ndarray.open_object(values, plain, name).labelled(rows, _labels(table.columns))

    columns = [column for _, column in table.items()] if hasattr(table, "items") else table.get_columns()
    texts = [index for index, column in enumerate(columns) if isinstance(_first(column), str)]
    if texts and rows.values is None:
        rows = Labels.of(columns[texts[0]].to_numpy())
    vectors = {
        str(key): column for key, column in zip(names, columns, strict=True) if np.ndim(_first(column)) == 1
    }
    if vectors or request.key is not None:
        shapes = {str(key): (len(table),) for index, key in enumerate(names) if index not in texts}
        key = request.choose(
            name, shapes | {key: (len(table), len(_first(own))) for key, own in vectors.items()}
        )
        values = _values(columns[list(map(str, names)).index(key)], f"{quoted(key)} in {name}")
        return ndarray.open_object(values, plain, name).labelled(rows, Labels())
    # Only a first column of text can be the labels, and only of a table that has no others.
    first = (
        1
        if texts[:1] == [0] and not (hasattr(table, "index") and _labels(table.index).values is not None)
        else 0
    )
    parts = [
        _values(own, f"{quoted(str(key))} in {name}")
        for key, own in zip(names[first:], columns[first:], strict=True)
    ]
    values = np.stack(parts).T if parts else np.empty((len(table), 0))
    return ndarray.open_object(values, plain, name).labelled(rows, _labels(table.columns[first:]))


def _labels(index: Any) -> Labels:
    if isinstance(index, list):
        # polars names the columns of an array so.
        return Labels() if index == [f"column_{number}" for number in range(len(index))] else Labels.of(index)
    are_positions = index.dtype.kind == "i" and np.array_equal(index, np.arange(len(index)))
    return Labels(partial(np.asarray, index), are_positions=are_positions)


def _first(column: Any) -> Any:
    """Its first entry that is not null."""
    present = column.dropna() if hasattr(column, "dropna") else column.drop_nulls()
    return next(iter(present), None)


def _values(column: Any, name: str) -> Array:
    """Nulls become NaN."""
    values: Array = column.to_numpy()
    if values.dtype.kind in "Mm":
        raise InputError(f"{name} holds dates or times, which are no numbers: drop that column")
    if not values.dtype.hasobject:
        return values
    first = _first(column)
    if np.ndim(first) == 1:
        for row, vector in enumerate(values):
            if np.shape(vector) != np.shape(first):
                raise InputError(
                    f"{name} has no vector of {len(first):,} numbers in row {row:,}: drop that row"
                )
        return np.stack(list(values))
    is_null = np.asarray(column.isna() if hasattr(column, "isna") else column.is_null())
    for row in np.flatnonzero(~is_null).tolist():
        if not isinstance(values[row], numbers.Number | np.bool_):
            raise InputError(
                f"{name} holds {values[row]!r:.40} in row {row:,}, which is no number: drop that column"
            )
    numeric = np.array(np.where(is_null, np.nan, values).tolist())
    return numeric.astype(float) if numeric.dtype.hasobject else numeric
