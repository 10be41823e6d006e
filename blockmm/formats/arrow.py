"""Open Parquet and Arrow files through pyarrow: one column of vectors, or all the columns of numbers.

This module describes a file's columns to `columns.py`, which gives them their roles, and reads the labels.
`arrow_source.py` reads the numbers.
"""

import re
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, quoted, storage_errors
from blockmm.formats.arrow_files import (
    ARROW_FILE_MAGIC,
    ARROW_STREAM_MAGIC,
    PARQUET_MAGIC,
    TableFile,
    open_table_file,
)
from blockmm.formats.arrow_source import MIN_BATCH_ROWS, TableSource, in_logical_order, lists_in
from blockmm.formats.columns import (
    IDENTIFIER,
    SAMPLED_ROWS,
    UNNAMED_INDEX,
    Column,
    Kind,
    means_one_column,
    no_data_refusal,
    pick_column,
    sort_columns,
)
from blockmm.formats.request import Request, member_name
from blockmm.matrix.labels import PIECE_LENGTH, Labels
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import FLOAT64, Array, DType


def recognizes(path: Path, head: bytes) -> bool:
    # A stream's first bytes are too common to go by, so it needs its ending as well.
    return head.startswith((PARQUET_MAGIC, ARROW_FILE_MAGIC)) or (
        head.startswith(ARROW_STREAM_MAGIC) and path.suffix.startswith(".arrow")
    )


def open_file(path: Path, request: Request) -> Matrix:
    """Open the column that `request` names, or else the column of vectors, or else all columns of numbers."""
    table = open_table_file(path)
    name = quoted(path)
    schema = table.schema()
    keys: list[str] = schema.names
    if len(set(keys)) < len(keys):
        raise InputError(f"{name} has two columns of one name: rename them")
    # An extension type, such as a tensor, is read as the type that it wraps.
    types = [getattr(field.type, "storage_type", field.type) for field in schema]
    index_levels = (schema.pandas_metadata or {}).get("index_columns", ())
    columns = _describe_columns(table, keys, types, index_levels)
    if _lacks_types(columns, request) and table.height == 0:
        return Matrix(TableSource(table, name, [], None, FLOAT64))
    range_labels = _range_labels(table, index_levels)
    if range_labels.column not in (None, UNNAMED_INDEX):
        columns.append(Column(range_labels.column, Kind.INTEGER, list, is_index=True))

    @cache
    def vector_length(position: int) -> int | None:
        if columns[position].kind is not Kind.VECTOR:
            return None
        return getattr(types[position], "list_size", None) or _first_vector_length(table, keys[position])

    def shape_of(position: int) -> tuple[int, ...]:
        length = vector_length(position)
        return (table.height,) if length is None else (table.height, length)

    if means_one_column(columns, request):
        label, (position,), _ = pick_column(name, columns, request, shape_of)
        key = keys[position]
        dtype = _numeric_dtype(getattr(types[position], "value_type", types[position]))
        assert dtype is not None
        source = TableSource(table, member_name(name, key), [key], vector_length(position), dtype)
        matrix = in_logical_order(Matrix(source), schema.field(position).type)
        column_labels = Labels()
    else:
        label, data, _ = sort_columns(name, columns, request)
        if not data:
            raise no_data_refusal(name, columns)
        dtype = np.result_type(*{_numeric_dtype(types[position]) for position in data})
        data_keys = [keys[position] for position in data]
        matrix = Matrix(TableSource(table, name, data_keys, None, dtype))
        column_labels = _column_labels(data_keys)

    row_labels = range_labels
    if label is not None and label < len(keys):
        row_labels = Labels(partial(_read_column, table, keys[label]), column=keys[label])
    return matrix.labelled(row_labels, column_labels)


def _describe_columns(table: TableFile, keys: list[str], types: list[Any], index_levels: Any) -> list[Column]:
    """Describe the stored columns. `index_levels` names those in which pandas stored its index."""
    stored_levels = {level for level in index_levels if isinstance(level, str)}
    # A wide table has few types, and a sample is asked for several times.
    kind_of = cache(_kind_of)
    first_values = cache(partial(_first_values, table))
    return [
        Column(
            key, kind_of(arrow_type), partial(first_values, key), is_index=key in stored_levels, is_typed=True
        )
        for key, arrow_type in zip(keys, types, strict=True)
    ]


def _kind_of(arrow_type: Any) -> Kind:
    type_name = str(arrow_type)
    if (dtype := _numeric_dtype(arrow_type)) is not None:
        return Kind.of(dtype)
    if arrow_type.num_fields:
        is_vector = (
            "list" in type_name and _numeric_dtype(getattr(arrow_type, "value_type", None)) is not None
        )
        return Kind.VECTOR if is_vector else Kind.NESTED
    if "string" in type_name:  # which includes categories of text
        return Kind.TEXT
    return Kind.DATE if type_name.startswith(("date", "time", "duration")) else Kind.OTHER


def _numeric_dtype(arrow_type: Any) -> DType | None:
    """Return the NumPy type for an Arrow type of plain numbers, or None for any other."""
    arrow_name = str(arrow_type)
    name = {"halffloat": "float16", "float": "float32", "double": "float64"}.get(arrow_name, arrow_name)
    return np.dtype(name) if re.fullmatch(r"bool|(u?int|float)\d+", name) else None


def _lacks_types(columns: list[Column], request: Request) -> bool:
    """Tell whether no column has the type of the data, as when pandas saves vectors without any rows."""
    typed = [
        column.name or ""
        for column in columns
        if (column.holds_numbers or column.kind is Kind.VECTOR) and not column.is_index
    ]
    return request.key not in typed if request.key else all(map(IDENTIFIER.fullmatch, typed))


def _first_values(table: TableFile, key: str) -> list[Any]:
    """Return the first values of a column, from its first batch only."""
    with closing(table.batches([key], SAMPLED_ROWS)) as batches:
        return next((batch.column(0)[:SAMPLED_ROWS].to_pylist() for batch in batches), [])


def _first_vector_length(table: TableFile, key: str) -> int:
    """Return the length of a column's first vector that is neither null nor empty, or 0 if it has none.

    An empty one must not set the width, since a matrix without columns is never read, and so never checked.
    """
    with closing(table.batches([key], MIN_BATCH_ROWS)) as batches:
        vectors = (vector for batch in batches for vector in lists_in(batch.column(0)))
        return next((len(vector) for vector in vectors if vector.is_valid and len(vector)), 0)


def _column_labels(names: list[str]) -> Labels:
    """Return the names as labels, unless they are "0", "1" and so on, as pandas numbers unnamed columns."""
    if names == [str(number) for number in range(len(names))]:
        return Labels(partial(np.arange, len(names)), are_positions=True)
    return Labels.of(names)


def _range_labels(table: TableFile, index_levels: Any) -> Labels:
    """Return the labels of an index of evenly spaced integers, which pandas describes and does not store."""
    index = next((each for each in index_levels if isinstance(each, dict) and each["kind"] == "range"), None)
    if index is None:
        return Labels()
    numbers = range(index["start"], index["stop"], index["step"])
    # The description outlives a filter or a slice by pyarrow, and pandas then ignores it too.
    if len(numbers) != table.height:
        return Labels()
    return Labels(
        partial(range, numbers.start, numbers.stop, numbers.step),
        are_positions=index["name"] is None and numbers == range(table.height),
        column=str(index["name"] or UNNAMED_INDEX),
    )


def _read_column(table: TableFile, key: str) -> Iterator[Array]:
    """Yield a column of labels in parts."""

    def to_numpy(column: Any) -> Array:
        # pyarrow cannot convert categories to NumPy if polars wrote them.
        if hasattr(column, "dictionary"):
            return np.array(column.to_pylist(), object)
        return np.array(column.to_numpy(zero_copy_only=False))

    with storage_errors(f"read {member_name(quoted(table.path), key)}"):
        for batch in table.batches([key], PIECE_LENGTH):
            for start in range(0, len(batch), PIECE_LENGTH):
                yield to_numpy(batch.column(0)[start : start + PIECE_LENGTH])
