"""Parquet and Arrow files, through pyarrow: a column of vectors, or a table of numbers."""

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
from blockmm.matrix.labels import IDENTIFIER, Labels
from blockmm.matrix.matrix import Matrix
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import FLOAT64, Array, DType, is_exact, native_numeric
from blockmm.util.geometry import Box, ceil_div, cut, overlap, within

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_ENTRIES, _LEAST_BATCH_ROWS = 1 << 18, 16
_BATCH_COPIES, _PAGE_BYTES = 8, 4 << 20  # that Parquet's decoder holds: of a batch, and for a column's pages
_LONGEST_LABEL = 256
_SAMPLED_IDS, _SAMPLED_TEXTS = 4096, 64  # rows that tell whether a column's values are distinct
_UNNAMED_INDEX = "__index_level_0__"


class Table:
    """A file's groups of rows: Parquet's row groups, or Arrow's batches. Nothing stays open."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with path.open("rb") as file:
            self._head = file.read(6)
        self.is_parquet = self._head.startswith(_PARQUET)

    @property
    def _pyarrow(self) -> Any:
        purpose = f"reading {quoted(self.path)}"
        optional_package("pyarrow.parquet", purpose=purpose, install="'blockmm[arrow]'")
        return optional_package("pyarrow", purpose=purpose, install="'blockmm[arrow]'")

    def _parquet(self) -> Any:
        return self._pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False)

    def schema(self) -> Any:
        if self.is_parquet:
            with self._parquet() as file:
                return file.schema_arrow
        with self._pyarrow.memory_map(str(self.path)) as file:
            return self._reader(file).schema

    def _reader(self, file: Any) -> Any:
        ipc = self._pyarrow.ipc
        return (ipc.open_file if self._head == _ARROW_FILE else ipc.open_stream)(file)

    def survey(self, names: list[str]) -> tuple[list[int], bool]:
        """The rows of each group, and whether these columns may hold nulls."""
        if not self.is_parquet:
            counts = [
                (len(batch), sum(column.null_count for column in batch.columns))
                for batch in self.batches(names)
            ]
            return [rows for rows, _ in counts], any(nulls for _, nulls in counts)
        with self._parquet() as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            wanted = {*names}
            own = [
                index
                for index in range(file.metadata.num_columns)
                if file.schema.column(index).path in wanted
            ]
            figures = (group.column(index).statistics for group in groups for index in own)
            return [group.num_rows for group in groups], any(
                each is not None and each.null_count for each in figures
            )

    def batches(
        self, names: list[str], groups: range | None = None, rows: int = 1 << 12
    ) -> Generator[Any, None, None]:
        """Of these columns. Parquet's have `rows` at most."""
        if self.is_parquet:
            with self._parquet() as file:
                for group in range(file.num_row_groups) if groups is None else groups:
                    yield from file.iter_batches(rows, [group], names, use_threads=False)
            return
        with self._pyarrow.memory_map(str(self.path)) as file:
            reader = self._reader(file)
            chosen: Iterator[Any]
            if self._head == _ARROW_FILE:
                chosen = map(reader.get_batch, range(reader.num_record_batches) if groups is None else groups)
            else:
                chosen = reader if groups is None else islice(reader, groups.start, groups.stop)
            yield from (batch.select(names) for batch in chosen)


class TableSource(MemberSource, Sequential):
    def __init__(self, table: Table, name: str, names: list[str], width: int | None, dtype: DType) -> None:
        """`width` is that of a column of vectors."""
        super().__init__(table.path, names[0] if len(names) == 1 else digest(names))
        self.name, self._table, self._names, self._has_vectors = name, table, names, width is not None
        counts, has_nulls = table.survey(names)
        self._starts = list(accumulate(counts, initial=0))
        self.shape = self._starts[-1], len(names) if width is None else width
        self.dtype = (
            FLOAT64 if has_nulls and is_exact(dtype) and width is None else native_numeric(dtype, name)
        )
        chunk, item = (max([1, *counts]), max(1, self.shape[1])), self.dtype.itemsize
        # Each batch of a table costs Python some time for each column.
        self._batch_rows = max(_LEAST_BATCH_ROWS if self._has_vectors else 1024, _BATCH_ENTRIES // chunk[1])
        held = _BATCH_COPIES * min(self._batch_rows, chunk[0]) * chunk[1] * item
        pages = len(names) * min(_PAGE_BYTES, 4 * chunk[0] * chunk[1] // max(1, len(names)) * item)
        scratch = ceil_div(held + pages, chunk[0] * chunk[1]) if table.is_parquet else 3 * item
        self.layout = StorageLayout("chunks", chunk, scratch)

    def read(self, box: Box, into: Array) -> None:
        for part, values in self.scan(0, box):
            into[part.within(box)] = values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """A group is decoded from its start, a batch at a time. With `entries` of 0, batches come whole."""
        rows, columns = box or Box.of(self.shape)
        touched = [
            index for index, group in enumerate(pairwise(self._starts)) if overlap(range(*group), rows)
        ]
        if not touched or not columns:
            return
        names = self._names if self._has_vectors else self._names[columns.start : columns.stop]
        top = self._starts[touched[0]]
        batches = self._table.batches(names, range(touched[0], touched[-1] + 1), self._batch_rows)
        with storage_errors(f"read {self.name}"), closing(batches):
            try:
                for batch in batches:
                    own, top = range(top, top + len(batch)), top + len(batch)
                    for part in cut(
                        overlap(own, rows), max(1, entries // len(columns)) if entries else len(own) or 1
                    ):
                        yield Box(part, columns), self._values(batch[within(part, own)], part.start, columns)
                    if top >= rows.stop:
                        break
            finally:
                self._require_unchanged()

    def _values(self, batch: Any, top: int, columns: range) -> Array:
        if self._has_vectors:
            vectors = getattr(batch.column(0), "storage", batch.column(0))
            lengths = vectors.value_lengths().fill_null(-1).to_numpy()
            for row in np.flatnonzero(lengths != self.shape[1])[:1]:
                raise StorageError(
                    f"{self.name} has no vector of {self.shape[1]:,} numbers in row {top + row:,}: drop it"
                )
            values = (
                vectors.flatten()
                .to_numpy(zero_copy_only=False)
                .reshape(len(batch), -1)[:, columns.start : columns.stop]
            )
        else:
            values = np.stack([column.to_numpy(zero_copy_only=False) for column in batch.columns], axis=1)
        if is_exact(self.dtype) and not is_exact(values.dtype):
            raise StorageError(
                f"{self.name} has nulls among its integers, from row {top:,} on: store them as floats"
            )
        decoded: Array = values.astype(self.dtype, copy=False)
        return decoded


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith((_PARQUET, _ARROW_FILE)) or (
        head.startswith(_ARROW_STREAM) and path.suffix.startswith(".arrow")
    )


def open_file(path: Path, request: Request) -> Matrix:
    table, name = Table(path), quoted(path)
    schema = table.schema()
    kinds = {field.name: getattr(field.type, "storage_type", field.type) for field in schema}
    if len(kinds) < len(schema):
        raise InputError(f"{name} has two columns of one name: rename them")
    label, apart = _label_column(table, schema), {*_indexes(schema), *_identifiers(schema)}
    scalars = {
        key: dtype
        for key, kind in kinds.items()
        if key not in apart and (dtype := _number_type(kind)) is not None
    }
    lists = {
        key: dtype
        for key, kind in kinds.items()
        if (dtype := _number_type(getattr(kind, "value_type", None))) is not None and "list" in str(kind)
    }
    # pandas cannot tell the type of a column of vectors that has no rows.
    is_untyped = request.key not in scalars | lists if request.key else not (scalars or lists)
    if is_untyped and not sum(table.survey([])[0]):
        return Matrix(TableSource(table, name, [], None, FLOAT64))
    if not lists and request.key is None and scalars:
        if others := [
            key
            for key in kinds
            if key not in scalars and (key != label or _number_type(kinds[key]) is not None)
        ]:
            log.warning(
                "not taken as numbers of %s: the columns %s", name, ", ".join(map(quoted, others[:10]))
            )
        source = TableSource(table, name, [*scalars], None, np.result_type(*scalars.values()))
        is_numbered = [*scalars] == [str(number) for number in range(len(scalars))]
        columns = (
            Labels(partial(np.arange, len(scalars)), are_positions=True)
            if is_numbered
            else Labels.of([*scalars])
        )
        return Matrix(source).labelled(_row_labels(table, schema, label, source.shape[0]), columns)

    wanted = [key for key in lists if key == request.key] or [*lists]
    widths = {key: getattr(kinds[key], "list_size", None) or _first_length(table, key) for key in wanted}
    height = sum(table.survey([])[0]) if request.key not in lists else 0
    key = request.choose(
        name, dict.fromkeys(scalars, (height,)) | {key: (height, width) for key, width in widths.items()}
    )
    source = TableSource(table, member_name(name, key), [key], widths.get(key), (scalars | lists)[key])
    return Matrix(source).labelled(_row_labels(table, schema, label, source.shape[0]), Labels())


def _number_type(kind: Any) -> DType | None:
    name = {"halffloat": "float16", "float": "float32", "double": "float64"}.get(str(kind), str(kind))
    return np.dtype(name) if re.fullmatch(r"bool|(u?int|float)\d+", name) else None


def _first_length(table: Table, key: str) -> int:
    with closing(table.batches([key], rows=_LEAST_BATCH_ROWS)) as batches:
        return next((len(vector) for batch in batches for vector in batch.column(0) if vector.is_valid), 0)


def _indexes(schema: Any) -> list[str]:
    """The columns in which pandas kept the levels of its index."""
    return [key for key in (schema.pandas_metadata or {}).get("index_columns", ()) if key in schema.names]


def _range_index(schema: Any) -> dict[str, Any]:
    """An index of evenly spaced integers, which pandas describes in place of storing it."""
    levels = (schema.pandas_metadata or {}).get("index_columns", ())
    return next((level for level in levels if isinstance(level, dict) and level["kind"] == "range"), {})


def _identifiers(schema: Any) -> list[str]:
    """The columns that are named like labels, less pandas's index."""
    return [
        field.name
        for field in schema
        if IDENTIFIER.fullmatch(field.name)
        and field.name not in _indexes(schema)
        and not field.type.num_fields
        and str(field.type) not in ("halffloat", "float", "double")
    ]


def _label_column(table: Table, schema: Any) -> str | None:
    """A named index; `id`; a column of distinct values; one that is named like labels; an unnamed index."""
    index, named = next(iter(_indexes(schema)), None), _identifiers(schema)
    if index not in (None, _UNNAMED_INDEX) or _range_index(schema).get("name") is not None:
        return index
    for key in named:
        if key.lower() == "id":
            return key
    # Unnamed integers are mostly what a filter left of the rows' numbers. Anything else was put there.
    if index and not str(schema.field(index).type).startswith(("int", "uint")):
        return index
    for key in named:
        if len({*(values := _first_values(table, key, _SAMPLED_IDS))}) == len(values):
            return key
    for key in (field.name for field in schema if not field.type.num_fields and "string" in str(field.type)):
        texts = _first_values(table, key, _SAMPLED_TEXTS)
        if len({*texts}) == len(texts) and all(text and len(text) <= _LONGEST_LABEL for text in texts):
            return str(key)
    return named[0] if named else index


def _first_values(table: Table, key: str, rows: int) -> list[Any]:
    with closing(table.batches([key], rows=rows)) as batches:
        return next((batch.column(0)[:rows].to_pylist() for batch in batches), [])


def _row_labels(table: Table, schema: Any, key: str | None, height: int) -> Labels:
    if key:
        return Labels(partial(_column, table, key), column=key)
    index = _range_index(schema)
    # The description outlives a filter or a slice by pyarrow, and pandas then ignores it too.
    if not index or len(numbers := range(index["start"], index["stop"], index["step"])) != height:
        return Labels()
    return Labels(
        partial(np.arange, numbers.start, numbers.stop, numbers.step),
        are_positions=index["name"] is None and numbers == range(height),
        column=str(index["name"] or _UNNAMED_INDEX),
    )


def _column(table: Table, key: str) -> Array:
    def values(column: Any) -> Array:
        # pyarrow has no way to NumPy for categories as polars stores them.
        if hasattr(column, "dictionary"):
            return np.array(column.to_pylist(), object)
        return np.array(column.to_numpy(zero_copy_only=False))

    with storage_errors(f"read {member_name(quoted(table.path), key)}"):
        parts = [values(batch.column(0)) for batch in table.batches([key])]
    return np.concatenate(parts) if parts else np.empty(0, object)
