"""Read a sparse matrix in compressed rows (CSR) or columns (CSC), and make it dense a block at a time.

Such a matrix is three vectors. `data` holds the stored entries row after row, `indices` holds the column of
each, and row i's entries are those from `indptr[i]` up to `indptr[i + 1]`. CSC is the CSR of the transpose.
Each vector is a source in its own right, so any format that can hold a vector can hold a sparse matrix.

scipy's compiled code trusts the indices that it is given, so everything that is read is checked first.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from blockmm.errors import DamagedFileError, InputError, StorageError
from blockmm.formats.files import digest
from blockmm.formats.sparse_columns import BYTES_PER_COLUMN, ColumnPicker
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.gather import read_selection
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import Positions, Selection, as_array, positions_of
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.sparse import MAX_STORED_AT_ONCE, Sparse, SparseBlock
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import ceil_div

VECTORS = ("data", "indices", "indptr")
_REMEDY = "write or build it again"
_MAX_CHUNK_ENTRIES = 1 << 20  # of the dense rows that the planner is told to read together
_WORKING_BYTES_PER_STORED = 64  # about what reading, mapping and measuring an entry allocate in all
_MIN_GAP = 1 << 13  # Fewer stored entries between two selected rows are quicker to read than to skip.
_BYTES_TO_LOCATE_ROW = 320  # for where its entries start and stop, while those are read and sorted


def open_sparse(name: str, kind: str, shape: Sequence[Any], open_vector: Callable[[str], Matrix]) -> Matrix:
    """Open a matrix of the `kind` "csr" or "csc". `open_vector` opens each of `VECTORS` by its name."""
    if len(shape) != 2 or any(side != int(side) or side < 0 for side in shape):
        raise DamagedFileError(f"{name} is a sparse matrix whose shape is not two lengths: {_REMEDY}")
    vectors = {key: open_vector(key) for key in VECTORS}
    for key, vector in vectors.items():
        if not vector.is_vector or (key != "data" and vector.dtype.kind not in "iu"):
            expected = "a vector" if key == "data" else "a vector of integers"
            raise DamagedFileError(f"{name} is a sparse matrix whose {key} is not {expected}: {_REMEDY}")
    data, indices, indptr = (vector.view for vector in vectors.values())
    order = "F" if kind == "csc" else "C"
    return stored_array(
        name,
        (int(shape[0]), int(shape[1])),
        order,
        lambda sides: SparseSource(name, sides, data, indices, indptr),
    )


def missing_vector(name: str, key: str) -> InputError:
    """Return the error for a sparse matrix that lacks one of its `VECTORS`."""
    return DamagedFileError(f"{name} is a sparse matrix with no {key}: {_REMEDY}")


class SparseSource(Sparse):
    """A matrix in compressed rows. A row's indices may be in any order, and repeated entries are added up."""

    def __init__(
        self, name: str, shape: tuple[int, int], data: Source, indices: Source, indptr: Source
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = data.dtype
        self._data = data
        self._indices = indices
        self._indptr = indptr
        self._stored_count = data.shape[1]
        if self.dtype.kind not in "biuc" and self.dtype not in (np.float32, np.float64):
            raise InputError(
                f"{name} is a sparse matrix of {self.dtype}, which scipy lacks: store it as float32"
            )
        if indptr.shape[1] != shape[0] + 1:
            raise DamagedFileError(
                f"{name} is a sparse matrix whose indptr has {indptr.shape[1]:,} entries where its shape "
                f"needs {shape[0] + 1:,}: {_REMEDY}"
            )
        if indices.shape != data.shape:
            raise DamagedFileError(
                f"{name} is a sparse matrix with {indices.shape[1]:,} indices for {data.shape[1]:,} entries "
                f"of data: {_REMEDY}"
            )
        self._declare_memory()
        self.layout = self._layout_of_whole_rows()

    def _declare_memory(self) -> None:
        """Work out how many rows are worth reading together, and what a read holds for each of them."""
        rows, width = (max(side, 1) for side in self.shape)
        self.stored_per_row = max(1, ceil_div(self._stored_count, rows))
        # Any read may hold a row without zeros, and decodes a whole chunk of `data`. So it may as well take
        # as many average rows as have that many entries.
        height = ceil_div(max(width, self._data.layout.chunk[1]), self.stored_per_row)
        self.min_rows = max(1, min(height, _MAX_CHUNK_ENTRIES // width, rows))
        # A value and its index are held as read, and again once their columns are picked, which takes a
        # position (8 bytes), a new index (4) and a mask (1). The previous block's are the third copy.
        bytes_per_stored = 3 * (self.dtype.itemsize + max(self._indices.dtype.itemsize, 4)) + 8 + 4 + 1
        bytes_per_stored += max(vector.layout.scratch_per_entry for vector in self.children)
        least_bytes = max(self.min_rows * self.stored_per_row, width) * bytes_per_stored
        least_bytes += width * BYTES_PER_COLUMN
        # A read reaches into a further chunk of a vector at each end.
        least_bytes += 2 * max(each.layout.chunk[1] * each.layout.scratch_per_entry for each in self.children)
        self.bytes_per_row = ceil_div(least_bytes, self.min_rows) + _BYTES_TO_LOCATE_ROW

    @property
    def children(self) -> tuple[Source, ...]:
        return self._data, self._indices, self._indptr

    def sparse_blocks(self, selection: Selection) -> Iterator[tuple[range, SparseBlock]]:
        starts, stops = self._locate(selection.rows)
        # This is the indptr that the selected rows would have as a matrix of their own.
        pointers = np.concatenate([[0], np.cumsum(stops - starts)])
        # Where the rows are fuller than usual, fewer are taken at once, to keep within the declared memory.
        max_stored = min(MAX_STORED_AT_ONCE, max(len(starts), self.min_rows) * self.stored_per_row)
        # Blocks are of about equal size, so that no call is spent on a small remainder.
        block_count = max(1, ceil_div(int(pointers[-1]), max_stored))
        block_size = min(max_stored, int(pointers[-1]) // block_count + 2 * self.stored_per_row)
        system.reuse_freed_memory(max_stored * _WORKING_BYTES_PER_STORED)
        columns = ColumnPicker(selection.columns, self.shape[1])
        top = 0
        while top < len(starts):
            bottom = max(top + 1, int(np.searchsorted(pointers, pointers[top] + block_size, "right")) - 1)
            values, indices = self._read_entries(starts[top:bottom], stops[top:bottom], max_stored)
            indptr = pointers[top : bottom + 1] - pointers[top]
            if len(indices) and (indices.min() < 0 or indices.max() >= self.shape[1]):
                raise self._damage(f"it has indices outside 0 to {self.shape[1] - 1:,}")
            yield range(top, bottom), columns.pick(SparseBlock(values, indices, indptr, self.shape[1]))
            top = bottom

    def _locate(self, rows: Positions) -> tuple[Array, Array]:
        """Return where each of these rows starts among the stored entries, and where it stops."""
        positions = as_array(rows)
        if isinstance(rows, range):
            pointers = _read(self._indptr, range(rows.start, rows.stop + 1)).astype(np.int64)
            starts, stops = pointers[:-1], pointers[1:]
        else:
            both = positions_of(np.concatenate([positions, positions + 1]))
            starts, stops = _read(self._indptr, both).astype(np.int64).reshape(2, -1)
        if starts[positions == 0].any():
            raise self._damage("its indptr does not start at 0")
        if (starts < 0).any() or (stops < starts).any():
            raise self._damage("its indptr decreases")
        if (stops > self._stored_count).any():
            raise self._damage(f"its indptr reaches past the {self._stored_count:,} entries of its data")
        return starts, stops

    def _read_entries(self, starts: Array, stops: Array, max_stored: int) -> tuple[Array, Array]:
        """Return the values and the indices of the rows that lie at these places, one row after another."""
        # Rows that follow each other in the file are one stretch.
        breaks = np.flatnonzero(starts[1:] != stops[:-1])
        stretches = list(
            map(range, starts[np.append(0, breaks + 1)].tolist(), stops[np.append(breaks, -1)].tolist())
        )
        values = _read_stretches(self._data, stretches, max_stored)
        indices = _read_stretches(self._indices, stretches, max_stored)
        return values, indices

    def _damage(self, cause: str) -> StorageError:
        return StorageError(f"{self.name} is a damaged sparse matrix, since {cause}: {_REMEDY}")

    @property
    def identity(self) -> Hashable:
        return self.shape, *(vector.identity for vector in self.children)

    def fingerprint(self) -> Fingerprint | None:
        """Join the vectors' fingerprints key by key, so that a refusal to resume can say what has changed."""
        parts = [part for vector in self.children if (part := vector.fingerprint()) is not None]
        if len(parts) < len(VECTORS):
            return None
        keys = sorted({key for part in parts for key in part})
        return {key: digest([part.get(key) for part in parts]) for key in keys}


def _read(vector: Source, part: Positions) -> Array:
    """Read a part of a vector, which is stored as one row, into a new array."""
    values = np.empty(len(part), vector.dtype)
    read_selection(vector, Selection(range(1), part), values[None])
    return values


def _read_stretches(vector: Source, stretches: list[range], max_run: int) -> Array:
    """Join stretches of a vector, given in any order. Near ones are read in runs of up to `max_run`."""
    if len(stretches) == 1:
        return _read(vector, stretches[0])
    targets = list(accumulate(map(len, stretches), initial=0))
    joined = np.empty(targets[-1], vector.dtype)
    max_gap = max(_MIN_GAP, vector.layout.chunk[1])
    for run, numbers in _merge_into_runs(stretches, max_gap, max_run):
        values = _read(vector, run)
        for number in numbers:
            stretch = stretches[number]
            joined[targets[number] : targets[number + 1]] = values[
                stretch.start - run.start : stretch.stop - run.start
            ]
    return joined


def _merge_into_runs(stretches: list[range], max_gap: int, max_run: int) -> list[tuple[range, list[int]]]:
    """Return the runs that cover the stretches, in stored order, each with the numbers of those in it."""
    runs: list[tuple[range, list[int]]] = []
    for number in sorted(range(len(stretches)), key=lambda number: stretches[number].start):
        stretch = stretches[number]
        if (
            runs
            and stretch.start - runs[-1][0].stop <= max_gap
            and stretch.stop - runs[-1][0].start <= max_run
        ):
            run, numbers = runs.pop()
            numbers.append(number)
            runs.append((range(run.start, max(run.stop, stretch.stop)), numbers))
        else:
            runs.append((stretch, [number]))
    return runs
