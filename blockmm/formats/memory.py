"""Serve a NumPy array of this process as a source, without copying it."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from blockmm.matrix.capabilities import SharesMemory, ZeroCopy
from blockmm.matrix.source import Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, has_dense_rows, native_numeric
from blockmm.util.geometry import Box


class MemorySource(ZeroCopy, SharesMemory):
    """A two-dimensional array with any strides. If its rows are dense, it is multiplied where it lies."""

    def __init__(self, array: Array) -> None:
        self.name = "an array in memory"
        self.shape = (array.shape[0], array.shape[1])
        self.dtype = native_numeric(array.dtype, self.name)
        self.layout = StorageLayout("memory", is_zero_copy=has_dense_rows(array))
        self._array = array

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        return nullcontext(self._array[box.slices])

    def read(self, box: Box, into: Array) -> None:
        into[...] = self._array[box.slices]

    @property
    def identity(self) -> Hashable:
        # The address is used, and not the object, so that `x` and `x.T` are seen to be one matrix.
        return self._array.ctypes.data, self._array.strides, self.shape, self._array.dtype

    def fingerprint(self) -> None:
        return None

    def shares_memory_with(self, other: Source) -> bool:
        return isinstance(other, MemorySource) and np.shares_memory(self._array, other._array)
