"""Open Parquet and Arrow files through pyarrow: one column of vectors, or all the columns of numbers.

Another column may label the rows, and `_choose_label_column` guesses which.
"""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, StorageError, log, optional_package, quoted, storage_errors
from blockmm.formats.files import MemberSource, digest
from blockmm.formats.request import Request, member_name
from blockmm.matrix.capabilities import Sequential
from blockmm.matrix.labels import IDENTIFIER, PIECE_LENGTH, Labels
from blockmm.matrix.matrix import Matrix
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import FLOAT64, Array, DType, is_exact, native_numeric
from blockmm.util.geometry import Box, ceil_div, cut, overlap, within

_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

_BATCH_ENTRIES = 1 << 18  # about so many are decoded at once
_MIN_BATCH_ROWS = 16
_MIN_BATCH_ROWS_OF_SCALARS = 1024  # more, since each batch costs Python some time for each column
# Parquet's decoder holds up to this many copies of a batch, and this much for the pages of each column.
_BATCH_COPIES = 8
_PAGE_BYTES = 4 << 20

# Longer text is taken for content, such as a caption, and not for a label.
_MAX_LABEL_LENGTH = 256
# So many rows are read to tell whether a column of ids, or of text, has distinct values.
_SAMPLED_IDS = 4096
_SAMPLED_TEXTS = 64
_UNNAMED_INDEX = "__index_level_0__"  # the column in which pandas stores an index that has no name


class TableFile:
    """Reads a Parquet file, an Arrow file or an Arrow stream in the same way, and keeps nothing open.

    Each is stored in groups of rows, which Parquet calls row groups and Arrow calls record batches.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with path.open("rb") as file:
            self._head = file.read(6)
        self.is_parquet = self._head.startswith(_PARQUET_MAGIC)

    @property
    def _pyarrow(self) -> Any:
        purpose = f"reading {quoted(self.path)}"
        optional_package("pyarrow.parquet", purpose=purpose, install="'blockmm[arrow]'")
        return optional_package("pyarrow", purpose=purpose, install="'blockmm[arrow]'")

    def _open_parquet(self) -> Any:
        """Open the file so that it is read through a small buffer, and not a whole group at a time."""
        return self._pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False)

    def schema(self) -> Any:
        if self.is_parquet:
            with self._open_parquet() as file:
                return file.schema_arrow
        with self._pyarrow.memory_map(str(self.path)) as file:
            return self._open_arrow(file).schema

    def _open_arrow(self, file: Any) -> Any:
        ipc = self._pyarrow.ipc
        return ipc.open_file(file) if self._head == _ARROW_FILE_MAGIC else ipc.open_stream(file)

    def count_rows(self) -> int:
        group_sizes, _ = self.inspect_groups([])
        return sum(group_sizes)

    def inspect_groups(self, names: list[str]) -> tuple[list[int], bool]:
        """Return the number of rows in each group, and whether these columns are known to hold nulls."""
        if not self.is_parquet:
            group_sizes = []
            has_nulls = False
            for batch in self.batches(names):
                group_sizes.append(len(batch))
                has_nulls = has_nulls or any(column.null_count for column in batch.columns)
            return group_sizes, has_nulls
        with self._open_parquet() as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            wanted = set(names)
            column_indices = [
                index
                for index in range(file.metadata.num_columns)
                if file.schema.column(index).path in wanted
            ]
            statistics = (group.column(index).statistics for group in groups for index in column_indices)
            has_nulls = any(each is not None and each.null_count for each in statistics)
            return [group.num_rows for group in groups], has_nulls

    def batches(
        self, names: list[str], groups: range | None = None, rows: int = 1 << 12
    ) -> Generator[Any, None, None]:
        """Yield the columns `names` of some or all groups, in batches.

        Parquet is decoded up to `rows` at a time. Arrow is mapped, and its groups come whole.
        """
        if self.is_parquet:
            with self._open_parquet() as file:
                for group in range(file.num_row_groups) if groups is None else groups:
                    yield from file.iter_batches(rows, [group], names, use_threads=False)
            return
        with self._pyarrow.memory_map(str(self.path)) as file:
            reader = self._open_arrow(file)
            chosen: Iterator[Any]
            if self._head == _ARROW_FILE_MAGIC:
                chosen = map(reader.get_batch, range(reader.num_record_batches) if groups is None else groups)
            else:
                chosen = reader if groups is None else islice(reader, groups.start, groups.stop)
            yield from (batch.select(names) for batch in chosen)


class TableSource(MemberSource, Sequential):
    """The columns `names` of a table, as a matrix.

    With a `vector_length` there is one column, whose vectors are the rows. With None, each column of the
    table is a column of the matrix.
    """

    def __init__(
        self, table: TableFile, name: str, names: list[str], vector_length: int | None, dtype: DType
    ) -> None:
        super().__init__(table.path, names[0] if len(names) == 1 else digest(names))
        self.name = name
        self._table = table
        self._names = names
        self._has_vectors = vector_length is not None
        group_sizes, has_nulls = table.inspect_groups(names)
        self._group_starts = list(accumulate(group_sizes, initial=0))  # and the end of the last group
        self.shape = self._group_starts[-1], len(names) if vector_length is None else vector_length
        if has_nulls and is_exact(dtype) and not self._has_vectors:
            self.dtype = FLOAT64  # so that nulls can be NaN
        else:
            self.dtype = native_numeric(dtype, name)
        chunk = max([1, *group_sizes]), max(1, self.shape[1])
        min_batch_rows = _MIN_BATCH_ROWS if self._has_vectors else _MIN_BATCH_ROWS_OF_SCALARS
        self._batch_rows = max(min_batch_rows, _BATCH_ENTRIES // chunk[1])
        self.layout = StorageLayout("chunks", chunk, self._scratch_per_entry(chunk))

    def _scratch_per_entry(self, chunk: tuple[int, int]) -> int:
        """Estimate the bytes that decoding takes, for each entry of the largest group.

        An Arrow file is mapped, so only its conversion to NumPy takes memory, for which three copies are
        allowed. Parquet's decoder holds copies of a batch, and pages of each column. The pages are allowed
        four times the column's size in the group, up to `_PAGE_BYTES`. These factors are allowances, not
        exact counts.
        """
        itemsize = self.dtype.itemsize
        if not self._table.is_parquet:
            return 3 * itemsize
        rows, width = chunk
        table_columns = len(self._names)
        batch_bytes = _BATCH_COPIES * min(self._batch_rows, rows) * width * itemsize
        page_bytes = table_columns * min(_PAGE_BYTES, 4 * rows * width // max(1, table_columns) * itemsize)
        return ceil_div(batch_bytes + page_bytes, rows * width)

    def read(self, box: Box, into: Array) -> None:
        for part, values in self.scan(0, box):
            into[part.within(box)] = values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield the box in parts of about `entries`, or if that is 0, a batch at a time.

        A group can be decoded only from its start, so any rows in it above the box are decoded and dropped.
        """
        rows, columns = box or Box.of(self.shape)
        groups = [
            index
            for index, bounds in enumerate(pairwise(self._group_starts))
            if overlap(range(*bounds), rows)
        ]
        if not groups or not columns:
            return
        names = self._names if self._has_vectors else self._names[columns.start : columns.stop]
        next_row = self._group_starts[groups[0]]
        batches = self._table.batches(names, range(groups[0], groups[-1] + 1), self._batch_rows)
        with storage_errors(f"read {self.name}"), closing(batches):
            try:
                for batch in batches:
                    batch_rows = range(next_row, next_row + len(batch))
                    next_row = batch_rows.stop
                    rows_per_part = max(1, entries // len(columns) if entries else len(batch))
                    for part in cut(overlap(batch_rows, rows), rows_per_part):
                        values = self._to_numpy(batch[within(part, batch_rows)], part.start, columns)
                        yield Box(part, columns), values
                    if next_row >= rows.stop:
                        break
            finally:
                self._require_unchanged()

    def _to_numpy(self, batch: Any, first_row: int, columns: range) -> Array:
        """Convert a batch to the matrix's `columns`. `first_row` is the batch's place, for messages."""
        if self._has_vectors:
            values = self._stack_vectors(batch, first_row)[:, columns.start : columns.stop]
        else:
            values = np.stack([column.to_numpy(zero_copy_only=False) for column in batch.columns], axis=1)
        # pyarrow gives floats for integers that have nulls.
        if is_exact(self.dtype) and not is_exact(values.dtype):
            raise StorageError(
                f"{self.name} has nulls among its integers, from row {first_row:,} on: store them as floats"
            )
        return values.astype(self.dtype, copy=False)

    def _stack_vectors(self, batch: Any, first_row: int) -> Array:
        """Return a batch's vectors as the rows of an array, after checking their lengths."""
        # An extension type, such as a tensor, keeps its lists in `storage`.
        vectors = getattr(batch.column(0), "storage", batch.column(0))
        lengths = vectors.value_lengths().fill_null(-1).to_numpy()
        bad_rows = np.flatnonzero(lengths != self.shape[1])
        if len(bad_rows):
            row = first_row + bad_rows[0]
            raise StorageError(
                f"{self.name} has no vector of {self.shape[1]:,} numbers in row {row:,}: drop it"
            )
        values: Array = vectors.flatten().to_numpy(zero_copy_only=False)
        return values.reshape(len(batch), -1)


def recognizes(path: Path, head: bytes) -> bool:
    # A stream's first bytes are too common to go by, so it needs its ending as well.
    return head.startswith((_PARQUET_MAGIC, _ARROW_FILE_MAGIC)) or (
        head.startswith(_ARROW_STREAM_MAGIC) and path.suffix.startswith(".arrow")
    )


def open_file(path: Path, request: Request) -> Matrix:
    """Open the column that `request` names, or else the column of vectors, or else all columns of numbers."""
    table = TableFile(path)
    name = quoted(path)
    schema = table.schema()
    types = {field.name: getattr(field.type, "storage_type", field.type) for field in schema}
    if len(types) < len(schema):
        raise InputError(f"{name} has two columns of one name: rename them")
    label_column = _choose_label_column(table, schema)
    not_values = {*_index_columns(schema), *_identifier_columns(schema)}
    scalar_dtypes = {
        key: dtype
        for key, arrow_type in types.items()
        if key not in not_values and (dtype := _numeric_dtype(arrow_type)) is not None
    }
    vector_dtypes = {
        key: dtype for key, arrow_type in types.items() if (dtype := _vector_dtype(arrow_type)) is not None
    }
    dtypes = scalar_dtypes | vector_dtypes

    # pandas cannot tell the type of a column of vectors that has no rows, so an empty file may have none.
    is_untyped = request.key not in dtypes if request.key else not dtypes
    if is_untyped and table.count_rows() == 0:
        return Matrix(TableSource(table, name, [], None, FLOAT64))

    if scalar_dtypes and not vector_dtypes and request.key is None:
        # The column of labels needs no notice, unless it holds numbers.
        left_out = [
            key
            for key in types
            if key not in scalar_dtypes and (key != label_column or _numeric_dtype(types[key]) is not None)
        ]
        if left_out:
            log.warning(
                "not taken as numbers of %s: the columns %s", name, ", ".join(map(quoted, left_out[:10]))
            )
        source = TableSource(table, name, list(scalar_dtypes), None, np.result_type(*scalar_dtypes.values()))
        column_labels = _column_labels(list(scalar_dtypes))
    else:
        # If a column of vectors was asked for, the others' lengths and the number of rows are not needed.
        is_chosen = request.key in vector_dtypes
        lengths = {
            key: getattr(types[key], "list_size", None) or _first_vector_length(table, key)
            for key in vector_dtypes
            if key == request.key or not is_chosen
        }
        height = 0 if is_chosen else table.count_rows()
        vector_shapes = {key: (height, length) for key, length in lengths.items()}
        key = request.choose(name, dict.fromkeys(scalar_dtypes, (height,)) | vector_shapes)
        source = TableSource(table, member_name(name, key), [key], lengths.get(key), dtypes[key])
        column_labels = Labels()
    row_labels = _row_labels(table, schema, label_column, source.shape[0])
    return Matrix(source).labelled(row_labels, column_labels)


def _numeric_dtype(arrow_type: Any) -> DType | None:
    """Return the NumPy type for an Arrow type of plain numbers, or None for any other."""
    arrow_name = str(arrow_type)
    name = {"halffloat": "float16", "float": "float32", "double": "float64"}.get(arrow_name, arrow_name)
    return np.dtype(name) if re.fullmatch(r"bool|(u?int|float)\d+", name) else None


def _vector_dtype(arrow_type: Any) -> DType | None:
    """Return the NumPy type of the entries if an Arrow type is a list of numbers, and otherwise None."""
    return _numeric_dtype(getattr(arrow_type, "value_type", None)) if "list" in str(arrow_type) else None


def _column_labels(names: list[str]) -> Labels:
    """Return the names as labels, unless they are "0", "1" and so on, as pandas numbers unnamed columns."""
    if names == [str(number) for number in range(len(names))]:
        return Labels(partial(np.arange, len(names)), are_positions=True)
    return Labels.of(names)


def _first_vector_length(table: TableFile, key: str) -> int:
    """Return the length of a column's first vector that is not null, or 0."""
    with closing(table.batches([key], rows=_MIN_BATCH_ROWS)) as batches:
        return next((len(vector) for batch in batches for vector in batch.column(0) if vector.is_valid), 0)


def _index_columns(schema: Any) -> list[str]:
    """Return the columns in which pandas stored the levels of its index."""
    return [key for key in (schema.pandas_metadata or {}).get("index_columns", ()) if key in schema.names]


def _range_index(schema: Any) -> dict[str, Any]:
    """Return pandas's description of an index of evenly spaced integers, which it does not store, or {}."""
    levels = (schema.pandas_metadata or {}).get("index_columns", ())
    return next((level for level in levels if isinstance(level, dict) and level["kind"] == "range"), {})


def _identifier_columns(schema: Any) -> list[str]:
    """Return the columns with names such as "user_id", except pandas's index, nested types and floats."""
    return [
        field.name
        for field in schema
        if IDENTIFIER.fullmatch(field.name)
        and field.name not in _index_columns(schema)
        and not field.type.num_fields
        and str(field.type) not in ("halffloat", "float", "double")
    ]


def _choose_label_column(table: TableFile, schema: Any) -> str | None:
    """Guess which column labels the rows. The rules are tried from the surest to the least sure."""
    index = next(iter(_index_columns(schema)), None)
    identifiers = _identifier_columns(schema)
    has_named_index = index not in (None, _UNNAMED_INDEX) or _range_index(schema).get("name") is not None
    if has_named_index:
        return index  # None for a range index, which has no column
    for key in identifiers:
        if key.lower() == "id":
            return key
    # An unnamed index of integers is mostly what a filter left of the rows' numbers. Any other was chosen.
    if index and not str(schema.field(index).type).startswith(("int", "uint")):
        return index
    for key in identifiers:
        ids = _first_values(table, key, _SAMPLED_IDS)
        if len(set(ids)) == len(ids):
            return key
    text_columns = [
        field.name for field in schema if not field.type.num_fields and "string" in str(field.type)
    ]
    for key in text_columns:
        texts = _first_values(table, key, _SAMPLED_TEXTS)
        if len(set(texts)) == len(texts) and all(text and len(text) <= _MAX_LABEL_LENGTH for text in texts):
            return str(key)
    return identifiers[0] if identifiers else index


def _first_values(table: TableFile, key: str, rows: int) -> list[Any]:
    """Return up to `rows` values of a column, from its first batch only."""
    with closing(table.batches([key], rows=rows)) as batches:
        return next((batch.column(0)[:rows].to_pylist() for batch in batches), [])


def _row_labels(table: TableFile, schema: Any, key: str | None, height: int) -> Labels:
    """Return the labels in the column `key`, or if that is None, those of pandas's range index."""
    if key:
        return Labels(partial(_read_column, table, key), column=key)
    index = _range_index(schema)
    if not index:
        return Labels()
    numbers = range(index["start"], index["stop"], index["step"])
    # The description outlives a filter or a slice by pyarrow, and pandas then ignores it too.
    if len(numbers) != height:
        return Labels()
    return Labels(
        partial(np.arange, numbers.start, numbers.stop, numbers.step),
        are_positions=index["name"] is None and numbers == range(height),
        column=str(index["name"] or _UNNAMED_INDEX),
    )


def _read_column(table: TableFile, key: str) -> Iterator[Array]:
    """Yield a column of labels in parts."""

    def to_numpy(column: Any) -> Array:
        # pyarrow cannot convert categories to NumPy if polars wrote them.
        if hasattr(column, "dictionary"):
            return np.array(column.to_pylist(), object)
        return np.array(column.to_numpy(zero_copy_only=False))

    with storage_errors(f"read {member_name(quoted(table.path), key)}"):
        for batch in table.batches([key]):
            for start in range(0, len(batch), PIECE_LENGTH):
                yield to_numpy(batch.column(0)[start : start + PIECE_LENGTH])
