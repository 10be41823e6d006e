"""Read a long HDF5 vector that is chunked but not compressed straight from its file.

That is how anndata writes a sparse matrix. h5py would copy each chunk twice, on one thread at a time.
"""

import sys
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import storage_errors
from blockmm.formats.files import MemberSource
from blockmm.formats.hdf5_source import key_in_own_file
from blockmm.planning.layout import StorageLayout
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div, cut_on_grid

_MAX_CHUNKS = 1 << 20  # Listing more would make opening slow.


class ChunkedVector(MemberSource):
    """A vector, as one row, whose chunks lie in the file as NumPy would hold them, from these `offsets`."""

    layout = StorageLayout("file")

    def __init__(self, dataset: Any, name: str, offsets: Array) -> None:
        super().__init__(Path(dataset.file.filename), key_in_own_file(dataset))
        self.name = name
        self.shape = 1, len(dataset)
        self.dtype = np.dtype(dataset.dtype.str)
        (self._chunk_length,) = dataset.chunks
        self._offsets = offsets

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        with storage_errors(f"read {self.name}"), FileIO(self._path) as file:
            try:
                for part in cut_on_grid(box.columns, self._chunk_length):
                    chunk, skipped = divmod(part.start, self._chunk_length)
                    offset = int(self._offsets[chunk]) + skipped * self.dtype.itemsize
                    start = part.start - box.columns.start
                    system.read_at(file, offset, into[0, start : start + len(part)].view(np.uint8))
            finally:
                self._require_unchanged()


def plain_chunk_offsets(dataset: Any) -> Array | None:
    """Return where each chunk of a vector begins, if all were written and hold plain native numbers."""
    if dataset.ndim != 1 or not dataset.chunks or dataset.id.get_create_plist().get_nfilters():
        return None
    if dataset.dtype.kind not in "iuf" or not dataset.dtype.isnative:
        return None
    # An unusual HDF5 type, such as a 12-bit integer, has a NumPy type whose bytes differ from its own.
    if dataset.id.get_type() != sys.modules["h5py"].h5t.py_create(dataset.dtype, logical=True):
        return None
    (chunk_length,) = dataset.chunks
    count = ceil_div(len(dataset), chunk_length)
    # HDF5's releases disagree on whether these offsets count a user block, and old ones cannot list them.
    if count > _MAX_CHUNKS or dataset.file.userblock_size or not hasattr(dataset.id, "chunk_iter"):
        return None
    offsets = np.zeros(count, np.int64)

    def note(chunk: Any) -> None:
        offsets[chunk.chunk_offset[0] // chunk_length] = chunk.byte_offset

    dataset.id.chunk_iter(note)
    # A chunk that was never written keeps the offset 0, and only HDF5 knows its fill value.
    return offsets if offsets.all() else None
