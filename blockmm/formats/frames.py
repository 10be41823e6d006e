"""Open the tables of pandas, polars and pyarrow: columns of numbers, or one column of vectors.

The libraries are told apart by their methods, so that none has to be imported. Only pandas has an `index`.
"""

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
    """Open a table or a single column, with the labels of its rows and columns."""
    name = f"the {type(table).__name__}"
    if type(table).__module__.partition(".")[0] == "pyarrow":
        table = table.to_pandas()
    row_labels = _labels(table.index) if hasattr(table, "index") else Labels()
    if not hasattr(table, "columns"):
        return ndarray.open_object(_values(table, name), request, name).labelled(row_labels, Labels())

    def open_values(values: Array, row_labels: Labels, column_labels: Labels) -> Matrix:
        matrix = ndarray.open_object(values, replace(request, key=None), name)
        return matrix.labelled(row_labels, column_labels)

    column_names = list(table.columns)
    if request.key is None and all(map(_is_numpy_number, table.dtypes)):
        # pandas can often give such a table's values without a copy.
        values = table.to_numpy(np.result_type(*table.dtypes) if column_names else float)
        return open_values(values, row_labels, _labels(table.columns))

    columns = [column for _, column in table.items()] if hasattr(table, "items") else table.get_columns()
    text_columns = [index for index, column in enumerate(columns) if isinstance(_first_value(column), str)]
    label_column = None
    if text_columns and row_labels.values is None:
        label_column = text_columns[0]
        row_labels = Labels.of(columns[label_column].to_numpy())

    keys = [str(column_name) for column_name in column_names]
    vector_shapes = {
        key: (len(table), len(first))
        for key, column in zip(keys, columns, strict=True)
        if np.ndim(first := _first_value(column)) == 1
    }
    if vector_shapes or request.key is not None:
        # One column is meant: the one that was asked for, or else the only one of vectors.
        scalar_shapes = {key: (len(table),) for index, key in enumerate(keys) if index not in text_columns}
        key = request.choose(name, scalar_shapes | vector_shapes)
        values = _values(columns[keys.index(key)], f"{quoted(key)} in {name}")
        return open_values(values, row_labels, Labels())

    # All columns are meant. Text is left out only if it is the first column and serves as the labels.
    start = 1 if label_column == 0 else 0
    parts = [
        _values(column, f"{quoted(key)} in {name}")
        for key, column in zip(keys[start:], columns[start:], strict=True)
    ]
    values = np.stack(parts).T if parts else np.empty((len(table), 0))
    return open_values(values, row_labels, _labels(table.columns[start:]))


def _is_numpy_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufc"


def _labels(index: Any) -> Labels:
    """Return the labels in a pandas index, or in polars's list of column names."""
    if isinstance(index, list):
        # polars makes up these names for the columns of an array.
        is_made_up = index == [f"column_{number}" for number in range(len(index))]
        return Labels() if is_made_up else Labels.of(index)
    are_positions = index.dtype.kind == "i" and np.array_equal(index, np.arange(len(index)))
    return Labels(partial(np.asarray, index), are_positions=are_positions)


def _first_value(column: Any) -> Any:
    """Return a column's first entry that is not null, or None."""
    present = column.dropna() if hasattr(column, "dropna") else column.drop_nulls()
    return next(iter(present), None)


def _values(column: Any, name: str) -> Array:
    """Return a column of numbers as a vector with NaN for its nulls, or a column of vectors as a matrix."""
    values: Array = column.to_numpy()
    if values.dtype.kind in "Mm":
        raise InputError(f"{name} holds dates or times, which are no numbers: drop that column")
    if not values.dtype.hasobject:
        return values
    first = _first_value(column)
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
    # Numbers such as Decimals are still objects.
    return numeric.astype(float) if numeric.dtype.hasobject else numeric
