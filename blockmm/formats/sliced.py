"""Read from an array of any library, given only that it has a shape and a type and can be sliced."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from blockmm.errors import StorageError, storage_errors
from blockmm.formats.conventions import FILLS, count_nan_as_missing
from blockmm.formats.flattening import flat_chunk, read_flat
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.capabilities import Foreign
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, as_dtype, native_numeric
from blockmm.util.geometry import Box
from blockmm.util.turns import callers_code


def copy_slice(values: Any, into: Array, name: str) -> None:
    """Copy a slice that another library's array gave, and refuse to broadcast it or to drop its mask."""
    if np.ma.is_masked(values):
        raise StorageError(f"{name} has masked entries: fill them first, with 0 or NaN")
    values = np.asarray(values)
    if values.shape != into.shape:
        raise StorageError(f"{name} gave shape {values.shape} for a slice of shape {into.shape}")
    np.copyto(into, values, casting="same_kind")


def layout_of_sliced(chunks: object, shape: Sequence[int], item_bytes: int) -> StorageLayout:
    """Return the layout of an array that makes each slice afresh.

    `chunks` is the array's attribute of that name. Libraries use it for many things, so it is believed only
    if it holds one positive integer for each axis.
    """
    chunk_sides: Sequence[int] = (1,) * len(shape)
    if (
        isinstance(chunks, tuple | list)
        and len(chunks) == len(shape)
        and all(isinstance(side, int) and side > 0 for side in chunks)
    ):
        chunk_sides = chunks
    chunk = flat_chunk(chunk_sides, shape)
    # The memory that a read holds is an allowance, as the library is unknown: two copies of the slice, and a
    # third if it is decoded from chunks. The medium "file" means that any part can be read by itself.
    if chunk == (1, 1):
        return StorageLayout("file", scratch_per_entry=2 * item_bytes)
    return StorageLayout("chunks", chunk, scratch_per_entry=3 * item_bytes)


def _numpy_dtype_of(array: Any) -> DType:
    # tensorstore and pandas have types of their own, which name NumPy's.
    return as_dtype(getattr(array.dtype, "numpy_dtype", array.dtype))


class SlicedSource(Foreign):
    """Another library's array, read one slice at a time. Any axes after the first are flattened."""

    def __init__(
        self,
        array: Any,
        name: str,
        shape: tuple[int, int],
        dtype: DType,
        layout: StorageLayout,
        identity: Hashable,
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(dtype, name)
        self.layout = layout
        self._array = array
        self._identity = identity
        # Nothing says that a foreign object can be sliced from several threads.
        self._lock = threading.Lock()

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        # The array's code may itself call blockmm, and `callers_code` keeps that nested run from waiting for
        # this one. It also covers the wait for the lock, whose holder may be waiting for such a run.
        with storage_errors(f"read {self.name}"), callers_code(), self._lock:
            values = read_flat(self._array.__getitem__, self._array.shape, box)
            copy_slice(self._fill_masked(values), into, self.name)

    def _fill_masked(self, values: Array) -> Array:
        """Return a slice as it is to be copied. Here any mask stays, and so is refused."""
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
        """Leave out the lock, which cannot be pickled."""
        return self.__dict__ | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())


class MaskingSource(SlicedSource):
    """An array that masks its missing values, as a NetCDF variable does. They are read as NaN."""

    def _fill_masked(self, values: Array) -> Array:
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
    """Open a sliceable array as a source of the class `kind`, without reading any of it.

    A caller who knows the library may give the `layout`, `identity` and `dtype`. Otherwise they are taken
    from the array.
    """
    shape = tuple(int(side) for side in array.shape)
    source_dtype = dtype or _numpy_dtype_of(array)
    chunks = None if layout else getattr(array, "chunks", None)
    source_layout = layout or layout_of_sliced(chunks, shape or (1,), source_dtype.itemsize)

    def make_source(sides: tuple[int, int]) -> SlicedSource:
        return kind(array, name, sides, source_dtype, source_layout, identity or id(array))

    return stored_array(name, shape, "C", make_source)


def open_foreign(array: Any, name: str) -> Matrix:
    """Open an array of a library that blockmm does not know, and try it by reading its first entry.

    That refuses a useless object at once. It also shows the type of the slices, which may be wider than the
    type that the array declares, and whether they are masked.
    """
    matrix = open_sliced(array, name)
    corner = Box.of(matrix.sides).overlap(Box.of((1, 1)))
    if not corner.area:
        return matrix
    with storage_errors(f"read {name}"):
        first = read_flat(array.__getitem__, array.shape, corner)
    declares_fill = any(hasattr(array, key) for key in FILLS)
    if isinstance(first, np.ma.MaskedArray) and (declares_fill or first.dtype.kind == "f"):
        dtype = np.result_type(first.dtype, np.float32)
        return count_nan_as_missing(open_sliced(array, name, dtype=dtype, kind=MaskingSource))
    # Slices that are narrower than declared lose nothing in the declared type.
    if not np.can_cast(first.dtype, matrix.dtype):
        matrix = open_sliced(array, name, dtype=first.dtype)
    matrix.read(corner)
    return matrix
