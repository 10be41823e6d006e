"""Read a sparse matrix in compressed rows (CSR) or columns (CSC), and make it dense a block at a time.

Such a matrix is three vectors. `data` holds the stored entries row after row, `indices` holds the column of
each, and row i's entries are those from `indptr[i]` up to `indptr[i + 1]`. CSC is the CSR of the transpose.
Each vector is a source in its own right, so any format that can hold a vector can hold a sparse matrix.

scipy's compiled code trusts the indices that it is given, so everything that is read is checked first.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from blockmm.errors import DamagedFileError, InputError, StorageError
from blockmm.formats.files import digest
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div

VECTORS = ("data", "indices", "indptr")
_REMEDY = "write or build it again"
# So many stored entries are decoded at once: enough to hide the cost of the calls, yet few enough to stay in
# the processor's cache.
_MAX_STORED_AT_ONCE = 1 << 18
_MAX_CHUNK_ENTRIES = 1 << 20  # of the dense rows that the planner is told to read together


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
    return Matrix.stored(
        name,
        (int(shape[0]), int(shape[1])),
        order,
        lambda sides: SparseSource(name, sides, data, indices, indptr),
    )


def missing_vector(name: str, key: str) -> InputError:
    """Return the error for a sparse matrix that lacks one of its `VECTORS`."""
    return DamagedFileError(f"{name} is a sparse matrix with no {key}: {_REMEDY}")


class SparseSource(Source):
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
        # A stored entry and its index are each held as read, and again once selected or sorted.
        self._bytes_per_stored = 2 * (data.dtype.itemsize + 8) + sum(
            vector.layout.scratch_per_entry for vector in (data, indices)
        )
        self.layout = self._layout()

    def _layout(self) -> StorageLayout:
        """Describe the matrix as chunks of whole rows, since a part of a row costs as much as all of it."""
        rows, width = (max(side, 1) for side in self.shape)
        stored_per_row = max(1, ceil_div(self._stored_count, rows))
        # Rows that share a chunk of `data` are best read together.
        height = min(ceil_div(self._data.layout.chunk[1], stored_per_row), _MAX_CHUNK_ENTRIES // width, rows)
        height = max(height, 1)
        # A read may reach into a chunk of each vector at both ends, and a single row may be full.
        edge_bytes = 2 * max(each.layout.chunk[1] * each.layout.scratch_per_entry for each in self.children)
        stored_bytes = max(height * stored_per_row, width) * self._bytes_per_stored
        pointer_bytes = height * (3 * 8 + self._indptr.layout.scratch_per_entry)
        # The dense rows are made apart if the destination's rows are not adjacent.
        scratch = self.dtype.itemsize + ceil_div(edge_bytes + stored_bytes + pointer_bytes, height * width)
        return StorageLayout("chunks", (height, width), scratch)

    @property
    def children(self) -> tuple[Source, ...]:
        return self._data, self._indices, self._indptr

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        for rows, block in self._blocks(box.rows):
            if len(box.columns) < self.shape[1]:
                block = block[:, box.slices[1]]
            if into[rows].flags.c_contiguous:
                block.toarray(out=into[rows])
            else:
                into[rows] = block.toarray()

    def _blocks(self, rows: range) -> Iterator[tuple[slice, Any]]:
        """Yield whole rows as scipy's CSR arrays, each with its place among `rows`."""
        from scipy.sparse import csr_array

        pointers = self._read_pointers(rows)
        # Where the rows are fuller than usual, fewer are taken at once, to keep within the declared memory.
        stored_per_row = ceil_div(self._stored_count, self.shape[0])
        max_stored = min(_MAX_STORED_AT_ONCE, max(len(rows) * stored_per_row, self.shape[1]))
        start = 0
        while start < len(rows):
            stop = max(start + 1, int(np.searchsorted(pointers, pointers[start] + max_stored, "right")) - 1)
            stored = range(pointers[start], pointers[stop])
            vectors = (
                _read(self._data, stored),
                self._read_indices(stored),
                pointers[start : stop + 1] - stored.start,
            )
            yield slice(start, stop), csr_array(vectors, shape=(stop - start, self.shape[1]))
            start = stop

    def _read_pointers(self, rows: range) -> Array:
        """Return where each of these rows starts among the stored entries, and where the last one ends."""
        pointers = _read(self._indptr, range(rows.start, rows.stop + 1)).astype(np.int64)
        if rows.start == 0 and pointers[0] != 0:
            raise self._damage("its indptr does not start at 0")
        if pointers[0] < 0 or (pointers[1:] < pointers[:-1]).any():
            raise self._damage("its indptr decreases")
        if pointers[-1] > self._stored_count:
            raise self._damage(f"its indptr reaches past the {self._stored_count:,} entries of its data")
        return pointers

    def _read_indices(self, stored: range) -> Array:
        indices = _read(self._indices, stored)
        if len(indices) and (indices.min() < 0 or indices.max() >= self.shape[1]):
            raise self._damage(f"it has indices outside 0 to {self.shape[1] - 1:,}")
        return indices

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


def _read(vector: Source, part: range) -> Array:
    """Read a part of a vector, which is stored as one row, into a new array."""
    values = np.empty(len(part), vector.dtype)
    vector.read(Box(range(1), part), values[None])
    return values
