"""Open the tables of pandas, polars and pyarrow: columns of numbers, or one column of vectors.

The libraries are told apart by their methods, so that none has to be imported. Only pandas has an `index`.
"""

import datetime
import numbers
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from blockmm.errors import InputError, log
from blockmm.formats import ndarray
from blockmm.formats.arrow_source import in_logical_order
from blockmm.formats.columns import (
    SAMPLED_ROWS,
    Column,
    Kind,
    means_one_column,
    no_data_refusal,
    pick_column,
    sort_columns,
)
from blockmm.formats.request import Request, member_name
from blockmm.formats.rounding import notify_of_rounding, would_be_rounded
from blockmm.matrix.labels import PIECE_LENGTH, Labels
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, is_exact

_DATE_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def open_object(table: Any, request: Request) -> Matrix:
    """Open a table or a single column, with the labels of its rows and columns."""
    name = f"the {type(table).__name__}"
    # pandas forgets how a tensor's axes are ordered, so Arrow's types are noted first.
    arrow_type = None  # of the column that holds the matrix
    arrow_types = {}  # of a table's columns, by name
    if type(table).__module__.partition(".")[0] == "pyarrow":
        if hasattr(table, "schema"):
            arrow_types = {field.name: field.type for field in table.schema}
        else:
            arrow_type = table.type
        table = table.to_pandas()
    row_labels = labels_in_index(table.index) if hasattr(table, "index") else Labels()
    if not hasattr(table, "columns"):
        matrix = ndarray.open_object(_values(table, name), request, name)
        return in_logical_order(matrix, arrow_type).labelled(row_labels, Labels())

    columns = _describe_columns(table)
    width = len(columns)
    # The index comes last, so that the columns have the numbers that pandas gives them.
    if hasattr(table, "index") and (not row_labels.are_positions or table.index.name is not None):
        index_name = "" if table.index.name is None else str(table.index.name)
        columns.append(Column(index_name, Kind.OTHER, list, is_index=True))
        row_labels = replace(row_labels, are_positions=False)

    if means_one_column(columns, request):
        label, (position,), _ = pick_column(name, columns, request, partial(_shape_of, table, columns))
        if label is None and request.label_column is None:
            # Text that is long or repeats is not worth loading from a file, but here it is at hand.
            label = next((place for place, column in enumerate(columns) if column.kind is Kind.TEXT), None)
        values = _values(_column(table, position), member_name(name, columns[position].name or ""))
        arrow_type = arrow_types.get(columns[position].name)
        column_labels = Labels()
    else:
        label, data, _ = sort_columns(name, columns, request)
        if width and not data:
            raise no_data_refusal(name, columns)
        numeric = table if len(data) == width else _select(table, data)
        values = _side_by_side(numeric, [columns[position] for position in data], name)
        column_labels = labels_in_index(numeric.columns)

    if label is not None and label < width:
        row_labels = _column_as_labels(_column(table, label))
    matrix = ndarray.open_object(values, replace(request, key=None), name)
    return in_logical_order(matrix, arrow_type).labelled(row_labels, column_labels)


def _select(table: Any, positions: list[int]) -> Any:
    return table.iloc[:, positions] if hasattr(table, "iloc") else table[:, positions]


def _column(table: Any, position: int) -> Any:
    return table.iloc[:, position] if hasattr(table, "iloc") else table.to_series(position)


def _describe_columns(table: Any) -> list[Column]:
    return [
        Column(
            str(key), _kind_of(table, position, dtype), partial(_first_values, table, position), is_typed=True
        )
        for position, (key, dtype) in enumerate(zip(table.columns, table.dtypes, strict=True))
    ]


def _kind_of(table: Any, position: int, dtype: Any) -> Kind:
    """Tell a column's kind by its type if that is NumPy's, and otherwise by its first value."""
    if _is_numpy_number(dtype):
        return Kind.of(dtype)
    first = _first_value(_column(table, position))
    if first is None:
        return Kind.TEXT if str(dtype).lower() in ("str", "string") else Kind.FLOAT
    if isinstance(first, str):
        return Kind.TEXT
    if isinstance(first, _DATE_TYPES):
        return Kind.DATE
    if isinstance(first, bool | np.bool_):
        return Kind.BOOLEAN
    if isinstance(first, numbers.Integral):
        return Kind.INTEGER
    if isinstance(first, numbers.Number):
        return Kind.FLOAT
    if isinstance(first, bytes) or not hasattr(first, "__len__"):
        return Kind.OTHER
    holds_numbers = all(np.ndim(item) == 0 and not isinstance(item, str | dict) for item in islice(first, 1))
    return Kind.VECTOR if holds_numbers else Kind.NESTED


def _first_values(table: Any, position: int) -> list[Any]:
    head = _column(table, position).head(SAMPLED_ROWS)
    return [None if is_null else value for value, is_null in zip(head.to_list(), _is_null(head), strict=True)]


def _shape_of(table: Any, columns: list[Column], position: int) -> tuple[int, ...]:
    if columns[position].kind is Kind.VECTOR:
        return len(table), len(_first_value(_column(table, position)))
    return (len(table),)


def _is_numpy_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufc"


def labels_in_index(index: Any) -> Labels:
    """Return the labels in a pandas index, or in polars's list of column names."""
    if isinstance(index, list):
        # polars makes up these names for the columns of an array.
        is_made_up = index == [f"column_{number}" for number in range(len(index))]
        return Labels() if is_made_up else Labels.of(index)
    are_positions = index.dtype.kind == "i" and np.array_equal(index, np.arange(len(index)))
    return replace(Labels.of(index), are_positions=are_positions)


def _column_as_labels(column: Any) -> Labels:
    """Return a column as labels, without making a Python object of each until it is needed."""
    return Labels.of(column.array) if hasattr(column, "iloc") else Labels(partial(_polars_pieces, column))


def _polars_pieces(column: Any) -> Iterator[Array]:
    for start in range(0, len(column), PIECE_LENGTH):
        yield column.slice(start, PIECE_LENGTH).to_numpy()


def _first_value(column: Any) -> Any:
    """Return a column's first entry that is not null, or None."""
    present = column.dropna() if hasattr(column, "dropna") else column.drop_nulls()
    return next(iter(present), None)


def _is_null(column: Any) -> Array:
    return np.asarray(column.isna() if hasattr(column, "isna") else column.is_null())


def _side_by_side(table: Any, columns: list[Column], name: str) -> Array:
    """Return a table of numbers as a matrix, in a type that suits all its `columns`."""
    dtypes = set(table.dtypes)
    values: Array
    if all(map(_is_numpy_number, dtypes)):
        # pandas can often give such a table's values without a copy.
        values = table.to_numpy(np.result_type(*dtypes)) if dtypes else np.empty((len(table), 0))
    else:
        parts = [
            _values(_column(table, position), member_name(name, column.name or ""))
            for position, column in enumerate(columns)
        ]
        values = np.stack(parts).T
    if not is_exact(values.dtype):
        for position, column in enumerate(columns):
            if column.kind is Kind.INTEGER and would_be_rounded(values[:, position].real):
                notify_of_rounding(name, column.name or "")
                break
    return values


def _values(column: Any, name: str) -> Array:
    """Return a column of numbers as a vector with NaN for its nulls, or a column of vectors as a matrix."""
    values: Array = column.to_numpy()
    if values.dtype.kind in "Mm":
        raise InputError(f"{name} holds dates or times, which are not numbers: drop that column")
    if not values.dtype.hasobject:
        return values
    first = _first_value(column)
    if np.ndim(first) == 1:
        return _stack_vectors(values, name)
    is_null = _is_null(column)
    for row in np.flatnonzero(~is_null).tolist():
        if not isinstance(values[row], numbers.Number | np.bool_):
            raise InputError(
                f"{name} holds {values[row]!r:.40} in row {row:,}, which is not a number: "
                "correct it, or drop that column"
            )
    numeric = np.array(np.where(is_null, np.nan, values).tolist())
    if not numeric.dtype.hasobject:
        return numeric
    # Numbers such as Decimals are still objects.
    floats = numeric.astype(float)
    at_limits = np.isinf(floats) | (floats == 0)
    if any(float(number) != number for number in numeric[at_limits]):
        log.warning("%s has numbers beyond the range of float64, which become 0 or infinite", name)
    return floats


def _stack_vectors(vectors: Array, name: str) -> Array:
    """Return a column's vectors as the rows of a matrix, after checking their lengths."""
    length = next((len(vector) for vector in vectors if np.ndim(vector) == 1 and len(vector)), 0)
    for row, vector in enumerate(vectors):
        if np.shape(vector) != (length,):
            raise InputError(f"{name} has no vector of {length:,} numbers in row {row:,}: drop that row")
    return np.stack(list(vectors))
