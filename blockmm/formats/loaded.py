"""Hold in memory, within the budget, an array whose file can only be decoded from start to end."""

import threading
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import BudgetError, storage_errors
from blockmm.formats.files import MemberSource
from blockmm.matrix.capabilities import Preparable, ZeroCopy
from blockmm.planning.layout import StorageLayout
from blockmm.util import system
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, cut
from blockmm.util.units import format_bytes

_STEP_BYTES = 1 << 18
# Deflate cannot shrink data further, so a header that implies more is wrong.
MAX_DEFLATE_RATIO = 1032


def fill_from_stream(into: Array, stored: DType, read: Callable[[int], bytes]) -> None:
    """Fill the vector `into` from a stream of values of type `stored`, in steps that need little memory."""
    for part in cut(range(len(into)), _STEP_BYTES // stored.itemsize):
        data = read(len(part) * stored.itemsize)
        if len(data) < len(part) * stored.itemsize:
            raise EOFError("the data ends early")
        into[part.start : part.stop] = np.frombuffer(data, stored)


class LoadedSource(MemberSource, Preparable, ZeroCopy):
    """The base for an array that cannot be read in parts, such as one in a compressed .npz.

    It is loaded whole when it is prepared or first read, and stays for as long as the source does. A pickled
    copy leaves the entries behind and loads them anew. A subclass provides `_decode` and `remedy`.
    """

    layout = StorageLayout("memory", is_zero_copy=True)
    remedy: str  # what to tell a user whose budget is too small: how to store it so that it streams

    def __init__(self, path: Path, key: str, name: str, shape: tuple[int, int], dtype: DType) -> None:
        super().__init__(path, key)
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self._array: Array | None = None
        self._lock = threading.Lock()

    @abstractmethod
    def _decode(self, into: Array) -> None:
        """Fill a vector with all entries in stored order."""

    @property
    def resident_bytes(self) -> int:
        return self.nbytes

    @property
    def preparing_bytes(self) -> int:
        return self.resident_bytes if self._array is None else 0

    def prepare(self, memory: int) -> int:
        """Load the array unless it is loaded, and return the bytes read. Refuse if it exceeds `memory`."""
        if self.resident_bytes > memory:
            raise BudgetError(
                f"{self.name} cannot be read in parts, and loading it takes "
                f"{format_bytes(self.resident_bytes, at_least=True)} where the budget leaves "
                f"{format_bytes(max(memory, 0))}: raise host_memory, or {self.remedy}"
            )
        bytes_read = self.preparing_bytes
        with storage_errors(f"read {self.name}"):
            self._require_unchanged()
        self._load_once()
        return bytes_read

    def read(self, box: Box, into: Array) -> None:
        into[...] = self._load_once()[box.slices]

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        return nullcontext(self._load_once()[box.slices])

    def _load_once(self) -> Array:
        """Return all the entries, decoding them if no thread has yet done so."""
        with self._lock:
            if self._array is None:
                array = system.allocate_matrix(self.shape, self.dtype)
                with storage_errors(f"read {self.name}"):
                    try:
                        self._decode(array.reshape(-1))
                    finally:
                        # A change to the file is the better explanation of any error in decoding it.
                        self._require_unchanged()
                self._array = array
            return self._array

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_array": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())
