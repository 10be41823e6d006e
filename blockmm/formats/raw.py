"""Read or map a matrix that lies uncompressed in one contiguous range of a file, and notice if it changes.

A fingerprint is a few JSON values that change with the content, by which a resumed run knows that its input
is the same.
"""

import hashlib
import os
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm.errors import DamagedFileError, StorageError, quoted, storage_errors
from blockmm.matrix.capabilities import FileAligned, Located, QuicklyChecked, ZeroCopy
from blockmm.matrix.source import Fingerprint
from blockmm.planning.layout import StorageLayout
from blockmm.util import page_cache, system
from blockmm.util.dtypes import Array, DType, native_numeric
from blockmm.util.geometry import Box
from blockmm.util.units import format_shape

_SAMPLES = 16
_SAMPLE_BYTES = 4096


def file_fingerprint(path: Path, offset: int = 0) -> Fingerprint:
    """Return a file's size, its modification time, and a digest of samples of it from `offset` on.

    The samples are spread evenly, and their number and size are part of the stored format.
    """
    digest = hashlib.sha256()
    with storage_errors(f"read {quoted(path)}"), FileIO(path) as file:
        status = os.fstat(file.fileno())
        last_start = max(0, status.st_size - offset - _SAMPLE_BYTES)
        for start in sorted({last_start * index // (_SAMPLES - 1) for index in range(_SAMPLES)}):
            file.seek(offset + start)
            digest.update(file.read(_SAMPLE_BYTES))
    return {"size": status.st_size, "modification time": status.st_mtime_ns, "content": digest.hexdigest()}


class RawSource(Located, FileAligned, ZeroCopy, QuicklyChecked):
    """A row-major matrix whose first entry is at byte `offset` of a file, in either byte order.

    This serves .npy files, and every other format that leaves an array uncompressed. The file is opened anew
    for each read, and a read fails if the file's size or modification time has changed since it was opened.
    """

    layout = StorageLayout("file")

    def __init__(self, path: Path, shape: tuple[int, int], dtype: DType, offset: int = 0) -> None:
        self.name = quoted(path)
        self.shape = shape
        self.dtype = native_numeric(dtype, self.name)
        self._path = path.absolute()
        self._offset = offset
        self._is_byte_swapped = not dtype.isnative
        status = path.stat()
        self._file_identity = system.file_identity(path)
        self._size_and_time = status.st_size, status.st_mtime_ns
        needed = offset + shape[0] * shape[1] * dtype.itemsize
        if status.st_size < needed:
            raise DamagedFileError(
                f"{self.name} is truncated: {format_shape(shape)} {self.dtype} needs {needed:,} bytes, but "
                f"the file has {status.st_size:,}; copy or write it again"
            )

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        start = self.file_offset(box)
        row_bytes = self.shape[1] * self.dtype.itemsize
        # Each row of the box is one run of bytes, but whole rows join up into a single run.
        runs = into.view(np.uint8)
        if len(box.columns) == self.shape[1] and runs.flags.c_contiguous:
            runs = runs.reshape(1, -1)
        with storage_errors(f"read {self.name}"), FileIO(self._path) as file:
            try:
                for index, run in enumerate(runs):
                    system.read_run(self._path, file, start + index * row_bytes, run)
            finally:
                # This explains a short read, and catches a change that was made during the read.
                self._require_unchanged(os.fstat(file.fileno()))
        if self._is_byte_swapped:
            into.byteswap(inplace=True)

    def can_be_mapped(self) -> bool:
        """Tell whether the entries are native and aligned, and a trial mapping of one byte is granted.

        `page_cache.window` gives None unless it can keep others from truncating the file while it is mapped.
        """
        if self._is_byte_swapped or self._offset % self.dtype.itemsize:
            return False
        with (
            storage_errors(f"read {self.name}"),
            FileIO(self._path) as file,
            page_cache.window(file, self._offset, 1) as pages,
        ):
            return pages is not None

    @contextmanager
    def zero_copy_view(self, box: Box) -> Iterator[Array]:
        """Map the box's whole rows. If that has ceased to be safe, read the box into new memory instead."""
        rows = Box(box.rows, range(self.shape[1]))
        with ExitStack() as held:
            with storage_errors(f"read {self.name}"):
                file = held.enter_context(FileIO(self._path))
                nbytes = rows.area * self.dtype.itemsize
                pages = held.enter_context(page_cache.window(file, self.file_offset(rows), nbytes))
                self._require_unchanged(os.fstat(file.fileno()))
            if pages is None:
                values = system.allocate_matrix(box.shape, self.dtype)
                self.read(box, values)
                yield values
            else:
                yield system.shaped(pages, rows.shape, self.dtype)[box.within(rows)]

    def file_offset(self, box: Box) -> int:
        return self._offset + (box.rows.start * self.shape[1] + box.columns.start) * self.dtype.itemsize

    def _require_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != self._size_and_time:
            raise StorageError(f"{self.name} was changed or shortened since it was opened")

    @property
    def identity(self) -> Hashable:
        return self._file_identity, self._offset, self.shape, self.dtype, self._is_byte_swapped

    def fingerprint(self) -> Fingerprint:
        layout = {"offset": self._offset, "byte order": "swapped" if self._is_byte_swapped else "native"}
        content = file_fingerprint(self._path, self._offset)
        self.check_unchanged()
        return content | layout

    def check_unchanged(self) -> None:
        with storage_errors(f"read {self.name}"):
            self._require_unchanged(self._path.stat())

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return (self._path,)
