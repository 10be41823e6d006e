"""Present some columns of a Parquet or Arrow file as a matrix, decoding a batch of rows at a time."""

import bisect
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np

from blockmm.errors import StorageError, log, storage_errors
from blockmm.formats.arrow_files import ParquetFile, TableFile
from blockmm.formats.files import MemberSource, digest
from blockmm.formats.rounding import notify_of_rounding, would_be_rounded
from blockmm.matrix.capabilities import Sequential
from blockmm.matrix.matrix import Matrix
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import FLOAT64, Array, DType, is_exact, native_numeric
from blockmm.util.geometry import Box, ceil_div, cut, overlap, within

_BATCH_ENTRIES = 1 << 18  # about so many are decoded at once
MIN_BATCH_ROWS = 16
_MIN_BATCH_ROWS_OF_SCALARS = 1024  # more, since each batch costs Python some time for each column
# Parquet's decoder holds up to this many copies of a batch, and this much for the pages of each column.
_BATCH_COPIES = 8
_PAGE_BYTES = 4 << 20
# A smaller footer is within those allowances. Counting it would cut reads into more pieces for nothing.
_MIN_FOOTER_BYTES_TO_COUNT = 4 << 20


class TableSource(MemberSource, Sequential):
    """The columns `names` of a table, as a matrix. The names are part of its identity and its fingerprint.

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
        self._has_told_of_rounding = False
        survey = table.survey(names, count_nulls=is_exact(dtype) and not self._has_vectors)
        self._is_mapped = survey.is_mapped
        self._group_starts = list(accumulate(survey.group_sizes, initial=0))  # and the end of the last group
        self.shape = self._group_starts[-1], len(names) if vector_length is None else vector_length
        self.dtype = FLOAT64 if survey.has_nulls else native_numeric(dtype, name)  # Nulls become NaN.
        min_batch_rows = MIN_BATCH_ROWS if self._has_vectors else _MIN_BATCH_ROWS_OF_SCALARS
        self._batch_rows = max(min_batch_rows, _BATCH_ENTRIES // max(1, self.shape[1]))
        self.layout = self._layout(max([1, *survey.group_sizes]), survey.footer_bytes)

    def _layout(self, largest_group: int, footer_bytes: int) -> StorageLayout:
        """Say in what units the file is read, and allow for the memory that decoding one takes.

        The factors are allowances, not exact counts.
        """
        width = max(1, self.shape[1])
        itemsize = self.dtype.itemsize
        batch_rows = min(self._batch_rows, largest_group)
        batch_bytes = batch_rows * width * itemsize
        if self._is_mapped:
            # The groups do not matter. A batch takes its mapped pages, and two copies on the way to NumPy.
            return StorageLayout("chunks", (batch_rows, width), 3 * itemsize)
        group_bytes = largest_group * width * itemsize
        if isinstance(self._table, ParquetFile):
            # The pages of each column are allowed four times its size in the group, up to a limit.
            page_bytes = min(len(self._names) * _PAGE_BYTES, 4 * group_bytes)
            scratch_bytes = _BATCH_COPIES * batch_bytes + page_bytes
            if footer_bytes > _MIN_FOOTER_BYTES_TO_COUNT:
                scratch_bytes += footer_bytes
        else:
            # A compressed group is mapped and decompressed whole, and converted a batch at a time.
            scratch_bytes = 2 * group_bytes + batch_bytes
        return StorageLayout("chunks", (largest_group, width), ceil_div(scratch_bytes, largest_group * width))

    def read(self, box: Box, into: Array) -> None:
        for part, values in self.scan(0, box):
            into[part.within(box)] = values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield the box in parts of about `entries` or a batch, whichever is less. 0 stands for a batch."""
        rows, columns = box or Box.of(self.shape)
        if not rows or not columns:
            return
        names = self._names if self._has_vectors else self._names[columns.start : columns.stop]
        rows_per_part = self._batch_rows
        if entries:
            rows_per_part = min(rows_per_part, max(1, entries // len(columns)))
        # Mapped pages count as our memory until the file is closed, so it is opened anew for each batch.
        stretches = cut(rows, self._batch_rows) if self._is_mapped else [rows]
        with storage_errors(f"read {self.name}"):
            try:
                for stretch in stretches:
                    for part, batch in self._parts(names, stretch, rows_per_part):
                        yield Box(part, columns), self._to_numpy(batch, part.start, columns)
            finally:
                self._require_unchanged()

    def _parts(self, names: list[str], rows: range, rows_per_part: int) -> Iterator[tuple[range, Any]]:
        """Yield these rows as pyarrow's batches, each with its range of rows.

        A group can be decoded only from its start, so any rows in it above `rows` are decoded and dropped.
        """
        first_group = bisect.bisect_right(self._group_starts, rows.start) - 1
        groups = range(first_group, bisect.bisect_left(self._group_starts, rows.stop))
        next_row = self._group_starts[first_group]
        with closing(self._table.batches(names, self._batch_rows, groups)) as batches:
            for batch in batches:
                batch_rows = range(next_row, next_row + len(batch))
                next_row = batch_rows.stop
                for part in cut(overlap(batch_rows, rows), rows_per_part):
                    yield part, batch[within(part, batch_rows)]
                if next_row >= rows.stop:
                    return
        raise StorageError(f"{self.name} ends at row {next_row:,}, before its stated end: write it again")

    def _to_numpy(self, batch: Any, first_row: int, columns: range) -> Array:
        """Convert a batch to the matrix's `columns`. `first_row` is the batch's place, for messages."""
        if self._has_vectors:
            values = self._stack_vectors(batch, first_row)[:, columns.start : columns.stop]
        else:
            values = self._stack_columns(batch)
        # pyarrow gives floats for integers that have nulls.
        if is_exact(self.dtype) and not is_exact(values.dtype):
            raise StorageError(
                f"{self.name} has nulls among its integers, from row {first_row:,} on: store them as floats"
            )
        return values.astype(self.dtype, copy=False)

    def _stack_columns(self, batch: Any) -> Array:
        """Return a batch's columns side by side, with a notice if integers among floats lose digits."""
        columns = batch.columns
        arrays = [column.to_numpy(zero_copy_only=False) for column in columns]
        if not is_exact(self.dtype) and not self._has_told_of_rounding:
            for index, (column, values) in enumerate(zip(columns, arrays, strict=True)):
                # Integers that have nulls are floats by now.
                holds_integers = "int" in str(column.type) if column.null_count else is_exact(values.dtype)
                if holds_integers and values.itemsize == 8 and would_be_rounded(values):
                    self._has_told_of_rounding = True
                    notify_of_rounding(self.name, batch.schema[index].name)
                    break
        return np.stack(arrays, axis=1)

    def _stack_vectors(self, batch: Any, first_row: int) -> Array:
        """Return a batch's vectors as the rows of an array, after checking their lengths."""
        vectors = lists_in(batch.column(0))
        lengths = vectors.value_lengths().fill_null(-1).to_numpy()
        bad_rows = np.flatnonzero(lengths != self.shape[1])
        if len(bad_rows):
            row = first_row + bad_rows[0]
            raise StorageError(
                f"{self.name} has no vector of {self.shape[1]:,} numbers in row {row:,}: drop it"
            )
        values: Array = vectors.flatten().to_numpy(zero_copy_only=False)
        return values.reshape(len(batch), -1)


def lists_in(column: Any) -> Any:
    """Return a column of vectors as plain lists. An extension type, such as a tensor, wraps those."""
    return getattr(column, "storage", column)


def in_logical_order(matrix: Matrix, arrow_type: Any) -> Matrix:
    """Reorder the columns of flattened tensors as `reshape` would give them. Any other type is left alone.

    Arrow stores a transposed tensor as it lay in memory, and notes the `permutation` of its axes in the type.
    """
    permutation = getattr(arrow_type, "permutation", None)
    if not permutation:
        return matrix
    if list(np.argsort(permutation)) != list(permutation):
        log.warning(
            "%s has tensors whose axes are permuted by %s, and is read as Arrow's specification says, though "
            "pyarrow may have written the inverse: to be sure, store np.ascontiguousarray(tensors)",
            matrix.view.name,
            permutation,
        )
    stored_columns = np.arange(matrix.shape[1]).reshape(arrow_type.shape)
    return matrix[:, stored_columns.transpose(permutation).ravel()]
