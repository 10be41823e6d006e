"""Any object with a shape, a type and slicing."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from blockmm.dtypes import Array, DType, as_dtype, native_numeric
from blockmm.errors import StorageError, storage_errors
from blockmm.geometry import Box
from blockmm.planning.storage import Storage
from blockmm.sources.base import Fingerprint, Source
from blockmm.sources.matrix import Matrix
from blockmm.turns import callers_code


def copy_slice(values: Any, into: Array, name: str) -> None:
    """Copy what a foreign object gave, without broadcasting it or dropping its mask."""
    if np.ma.is_masked(values):
        raise StorageError(f"{name} has masked entries: fill them first, with 0 or NaN")
    values = np.asarray(values)
    if values.shape != into.shape:
        raise StorageError(f"{name} gave shape {values.shape} for a slice of shape {into.shape}")
    np.copyto(into, values, casting="same_kind")


def chunked_storage(chunks: object, item_bytes: int) -> Storage:
    """For an object that makes each slice afresh. `chunks` counts only if it is the sides of a chunk."""
    if isinstance(chunks, tuple | list) and all(isinstance(side, int) and side > 0 for side in chunks):
        rows, columns = (1, 1, *chunks)[-2:]
        if rows * columns > 1:
            return Storage("chunks", (rows, columns), 3 * item_bytes)
    return Storage("file", scratch_per_entry=2 * item_bytes)


def _type_of(array: Any) -> DType:
    # tensorstore and pandas have types of their own, which name NumPy's.
    return as_dtype(getattr(array.dtype, "numpy_dtype", array.dtype))


class SlicedSource(Source):
    def __init__(
        self, array: Any, name: str, shape: tuple[int, int], storage: Storage, identity: Hashable
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(_type_of(array), name)
        self.storage = storage
        self._array = array
        self._identity = identity
        # Nothing says that a foreign object can be sliced from several threads.
        self._lock = threading.Lock()

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        with storage_errors(f"read {self.name}"), self._lock, callers_code():
            if len(self._array.shape) == 1:
                copy_slice(self._array[box.slices[1]], into[0], self.name)
            else:
                copy_slice(self._array[box.slices], into, self.name)

    @property
    def identity(self) -> Hashable:
        return self._identity

    @property
    def foreign_objects(self) -> list[object]:
        return [self._array]

    def fingerprint(self) -> Fingerprint | None:
        return None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())


def open_sliced(array: Any, name: str, storage: Storage | None = None, identity: Hashable = None) -> Matrix:
    how = storage or chunked_storage(getattr(array, "chunks", None), _type_of(array).itemsize)
    shape = tuple(int(side) for side in array.shape)
    return Matrix.stored(
        name, shape, "C", lambda sides: SlicedSource(array, name, sides, how, identity or id(array))
    )
