"""Read some columns and rows of a Parquet file, an Arrow file or an Arrow stream, all in the same way.

Each is stored in groups of rows, which Parquet calls row groups and Arrow calls record batches. No file stays
open between reads, yet a read costs nothing for the groups that it does not touch.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from blockmm.errors import optional_package, quoted

PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

_PARQUET_BUFFER_BYTES = 1 << 16
# A parsed footer may take many megabytes, so thousands of shards cannot each keep their own.
_FOOTERS_KEPT = 8
_PARSED_BYTES_PER_COLUMN_CHUNK = 1000  # of a footer, for each column of each group, as measured

Batches = Generator[Any, None, None]  # of pyarrow's RecordBatch


class Survey(NamedTuple):
    """What must be known about some columns of a file before they are read."""

    group_sizes: list[int]  # in rows
    has_nulls: bool  # as far as the file says
    is_mapped: bool  # whether the values lie uncompressed in the file, so that any rows can be read alone
    footer_bytes: int = 0  # the memory that the parsed description of all groups takes during any read


class TableFile(ABC):
    """A file that pyarrow reads. It can be pickled, and read from several threads at once."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @property
    def _pyarrow(self) -> Any:
        purpose = f"reading {quoted(self.path)}"
        optional_package("pyarrow.parquet", purpose=purpose, install="'blockmm[arrow]'")
        return optional_package("pyarrow", purpose=purpose, install="'blockmm[arrow]'")

    @abstractmethod
    def schema(self) -> Any:
        """Return the names and types of the columns, as pyarrow's Schema."""

    @property
    @abstractmethod
    def height(self) -> int:
        """The number of rows."""

    @abstractmethod
    def survey(self, names: list[str], count_nulls: bool) -> Survey:
        """Look over the columns `names`. Nulls are looked for only if `count_nulls` is true."""

    @abstractmethod
    def batches(self, names: list[str], rows: int, groups: range | None = None) -> Batches:
        """Yield some or all groups of the columns `names`, which are in the file's order.

        Parquet is decoded up to `rows` at a time. Arrow's groups come whole. Only a read of all groups may
        ask for a column of categories.
        """


class ParquetFile(TableFile):
    """A Parquet file, whose footer lists the groups. Each group can be decoded only from its start."""

    def _open(self) -> Any:
        """Open the file so that it is read through a small buffer, and not a whole group at a time."""
        return self._pyarrow.parquet.ParquetFile(
            self.path, metadata=_footer(self), buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False
        )

    def read_footer(self) -> Any:
        return self._pyarrow.parquet.read_metadata(self.path)

    def schema(self) -> Any:
        with self._open() as file:
            return file.schema_arrow

    @property
    def height(self) -> int:
        return sum(self.survey([], count_nulls=False).group_sizes)

    def survey(self, names: list[str], count_nulls: bool) -> Survey:
        footer = _footer(self)
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        has_nulls = False
        if count_nulls:
            wanted = set(names)
            leaves = [leaf for leaf in range(footer.num_columns) if footer.schema.column(leaf).path in wanted]
            statistics = (group.column(leaf).statistics for group in groups for leaf in leaves)
            has_nulls = any(each is not None and each.null_count for each in statistics)
        footer_bytes = _PARSED_BYTES_PER_COLUMN_CHUNK * len(groups) * footer.num_columns
        return Survey(
            [group.num_rows for group in groups], has_nulls, is_mapped=False, footer_bytes=footer_bytes
        )

    def batches(self, names: list[str], rows: int, groups: range | None = None) -> Batches:
        with self._open() as file:
            for group in range(file.num_row_groups) if groups is None else groups:
                for batch in file.iter_batches(rows, [group], names, use_threads=False):
                    # pyarrow takes a name such as "a.b" for a field of the record "a" as well.
                    yield batch if batch.num_columns == len(names) else batch.select(names)


@lru_cache(_FOOTERS_KEPT)
def _footer(file: ParquetFile) -> Any:
    """Parse a footer once for many reads. It describes every group, so each parse takes as long as all do."""
    return file.read_footer()


class ArrowFile(TableFile):
    """An Arrow file, also called Feather, which is mapped. Its footer says where each group lies."""

    def _map(self) -> Any:
        return self._pyarrow.memory_map(str(self.path))

    def _reader(self, file: Any, options: Any = None) -> Any:
        return self._pyarrow.ipc.open_file(file, options=options)

    def _groups(self, file: Any, reader: Any, groups: range | None) -> Iterator[Any]:
        """Return the record batches with the numbers `groups`, or all of them for None."""
        return map(reader.get_batch, range(reader.num_record_batches) if groups is None else groups)

    @cached_property
    def _is_compressed(self) -> bool:
        """Whether the first batch lies outside the mapped file, which is the only sign of compression."""
        with self._map() as file:
            whole = file.read_buffer()
            addresses = range(whole.address, whole.address + whole.size)
            file.seek(0)
            first = next(
                (batch for batch in self._groups(file, self._reader(file), None) if len(batch)), None
            )
            buffers = [] if first is None else [each for column in first.columns for each in column.buffers()]
            return any(buffer.address not in addresses for buffer in buffers if buffer)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.schema().names)}

    def schema(self) -> Any:
        with self._map() as file:
            return self._reader(file).schema

    @cached_property
    def height(self) -> int:
        # Counting may take decompressing a column, so prefer one that holds no lists.
        fields = sorted(self.schema(), key=lambda field: field.type.num_fields)
        return sum(self.survey([field.name for field in fields[:1]], count_nulls=False).group_sizes)

    def survey(self, names: list[str], count_nulls: bool) -> Survey:
        group_sizes = []
        has_nulls = False
        for batch in self.batches(names, rows=0):
            group_sizes.append(len(batch))
            has_nulls = has_nulls or (count_nulls and any(column.null_count for column in batch.columns))
        return Survey(group_sizes, has_nulls, is_mapped=not self._is_compressed)

    def batches(self, names: list[str], rows: int, groups: range | None = None) -> Batches:
        fields = [self._positions[name] for name in names]
        # Naming the columns spares decompressing the others. But it makes pyarrow copy what it could map.
        is_named = self._is_compressed and bool(fields)
        options = self._pyarrow.ipc.IpcReadOptions(
            included_fields=fields if is_named else [], use_threads=False
        )
        with self._map() as file:
            for batch in self._groups(file, self._reader(file, options), groups):
                yield batch if is_named else batch.select(fields)


class ArrowStream(ArrowFile):
    """An Arrow stream, as Hugging Face writes. It has no footer, so a survey notes where each group ends."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._group_ends: list[int] = []  # in bytes

    def _reader(self, file: Any, options: Any = None) -> Any:
        return self._pyarrow.ipc.open_stream(file, options=options)

    def _groups(self, file: Any, reader: Any, groups: range | None) -> Iterator[Any]:
        """Yield all groups and note their ends, or seek to some by the ends that such a pass has noted."""
        if groups is None:
            group_ends = []
            for batch in reader:
                group_ends.append(file.tell())
                yield batch
            self._group_ends = group_ends
            return
        if groups.start:
            # The reader insists on the dictionaries that precede the first group before it reads any other.
            reader.read_next_batch()
            file.seek(self._group_ends[groups.start - 1])
        yield from islice(reader, len(groups))


def open_table_file(path: Path) -> TableFile:
    """Return the reader that the file's first bytes call for."""
    with path.open("rb") as file:
        head = file.read(len(ARROW_FILE_MAGIC))
    if head.startswith(PARQUET_MAGIC):
        return ParquetFile(path)
    return ArrowFile(path) if head == ARROW_FILE_MAGIC else ArrowStream(path)
