"""Provide what the formats that live in a single file share: opening a raw array, and noticing changes.

A source's `identity` tells whether two operands are the same stored matrix. Its fingerprint is a few JSON
values that change with its content, by which a resumed run knows that its input is the same.
"""

import hashlib
import json
from collections.abc import Hashable
from pathlib import Path

from blockmm.errors import StorageError, storage_errors
from blockmm.formats.raw import RawSource, file_fingerprint
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.capabilities import Located
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint
from blockmm.util import system
from blockmm.util.dtypes import DType, native_numeric


def digest(values: object) -> str:
    """Return a hash of some JSON values, for a fingerprint. Anything that is not JSON counts as its `str`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def open_raw(
    path: Path, name: str, shape: tuple[int, ...], dtype: DType, offset: int, order: str = "C"
) -> Matrix:
    """Open an array that lies uncompressed from byte `offset` of a file. Messages call it `name`."""
    native_numeric(dtype, name)
    # `sides` is the shape as rows and columns in the file: flattened to two axes, and swapped for order "F".
    matrix = stored_array(name, shape, order, lambda sides: RawSource(path, sides, dtype, offset))
    matrix.source.name = name
    return matrix


class MemberSource(Located):
    """The base for an array, named `key` within a file, that must be decoded and not just read at an offset.

    It provides the identity, the fingerprint and the location. A subclass sets the name, shape, type and
    layout, and calls `_require_unchanged` when it reads.
    """

    def __init__(self, path: Path, key: str) -> None:
        self._path = path.absolute()
        self._key = key
        status = path.stat()
        self._file = system.file_identity(path)
        self._version = status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        """Raise if the file's size or modification time has changed since it was opened."""
        status = self._path.stat()
        if (status.st_size, status.st_mtime_ns) != self._version:
            raise StorageError(f"{self.name} was changed or shortened since it was opened")

    @property
    def identity(self) -> Hashable:
        return self._file, self._key

    def fingerprint(self) -> Fingerprint | None:
        content = file_fingerprint(self._path)
        with storage_errors(f"read {self.name}"):
            self._require_unchanged()
        return content | {"array": self._key}

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return (self._path,)
