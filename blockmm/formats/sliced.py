"""Any object with a shape, a type and slicing."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from blockmm.errors import StorageError, storage_errors
from blockmm.formats.conventions import FILLS, decoded_already
from blockmm.formats.flattening import flat_chunk, read_flat
from blockmm.matrix.capabilities import Foreign
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, as_dtype, native_numeric
from blockmm.util.geometry import Box
from blockmm.util.turns import callers_code


def copy_slice(values: Any, into: Array, name: str) -> None:
    """Copy what a foreign object gave, without broadcasting it or dropping its mask."""
    if np.ma.is_masked(values):
        raise StorageError(f"{name} has masked entries: fill them first, with 0 or NaN")
    values = np.asarray(values)
    if values.shape != into.shape:
        raise StorageError(f"{name} gave shape {values.shape} for a slice of shape {into.shape}")
    np.copyto(into, values, casting="same_kind")


def chunked_storage(chunks: object, shape: Sequence[int], item_bytes: int) -> StorageLayout:
    """For an object that makes each slice afresh. `chunks` counts only if it is the sides of a chunk."""
    is_grid = isinstance(chunks, tuple | list) and all(isinstance(side, int) and side > 0 for side in chunks)
    sides: Any = chunks if is_grid and len(chunks) == len(shape) else (1,) * len(shape)  # type: ignore[arg-type]
    if (chunk := flat_chunk(sides, shape)) != (1, 1):
        return StorageLayout("chunks", chunk, 3 * item_bytes)
    return StorageLayout("file", scratch_per_entry=2 * item_bytes)


def _type_of(array: Any) -> DType:
    # tensorstore and pandas have types of their own, which name NumPy's.
    return as_dtype(getattr(array.dtype, "numpy_dtype", array.dtype))


class SlicedSource(Foreign):
    def __init__(
        self,
        array: Any,
        name: str,
        shape: tuple[int, int],
        dtype: DType,
        storage: StorageLayout,
        identity: Hashable,
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(dtype, name)
        self.layout = storage
        self._array = array
        self._identity = identity
        # Nothing says that a foreign object can be sliced from several threads.
        self._lock = threading.Lock()

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        with storage_errors(f"read {self.name}"), self._lock, callers_code():
            copy_slice(
                self._filled(read_flat(self._array.__getitem__, self._array.shape, box)), into, self.name
            )

    def _filled(self, values: Array) -> Array:
        return values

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


class MaskingSource(SlicedSource):
    """Its slices are masked where it declares values missing, as those of a NetCDF variable are."""

    def _filled(self, values: Array) -> Array:
        filled: Array = np.ma.filled(values.astype(self.dtype), np.nan)
        return filled


def open_sliced(
    array: Any,
    name: str,
    layout: StorageLayout | None = None,
    identity: Hashable = None,
    dtype: DType | None = None,
    kind: type[SlicedSource] = SlicedSource,
) -> Matrix:
    shape, own = tuple(int(side) for side in array.shape), dtype or _type_of(array)
    how = layout or chunked_storage(getattr(array, "chunks", None), shape or (1,), own.itemsize)
    return Matrix.stored(
        name, shape, "C", lambda sides: kind(array, name, sides, own, how, identity or id(array))
    )


def open_foreign(array: Any, name: str) -> Matrix:
    """Its type is that of its slices, whatever it declares. One that is of no use is found out at once."""
    matrix = open_sliced(array, name)
    if not (corner := Box.of(matrix.sides).overlap(Box.of((1, 1)))).area:
        return matrix
    with storage_errors(f"read {name}"), callers_code():
        first = read_flat(array.__getitem__, array.shape, corner)
    fills = {key: getattr(array, key) for key in FILLS if hasattr(array, key)}
    if isinstance(first, np.ma.MaskedArray) and (fills or first.dtype.kind == "f"):
        dtype = np.result_type(first.dtype, np.float32)
        return decoded_already(open_sliced(array, name, dtype=dtype, kind=MaskingSource))
    # Slices that are narrower than declared lose nothing in the declared type.
    if not np.can_cast(first.dtype, matrix.dtype):
        matrix = open_sliced(array, name, dtype=first.dtype)
    matrix.read(corner)
    return matrix
