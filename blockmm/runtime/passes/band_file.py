"""Keep decoded bands in a scratch file, where they do not fit in memory and decoding them again is slow.

A *band* is the whole rows of a matrix that a pass multiplies together. Each is written when it is first read,
so the copy costs no pass of its own. The file has no name, so it goes with the process however that ends.
"""

import os
import tempfile
import threading
from contextlib import nullcontext
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm.errors import log, quoted, storage_errors
from blockmm.util import system
from blockmm.util.dtypes import Array


class BandFile:
    """The bands that have been written to a file in `folder`. It is created for the first of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: FileIO | None = None
        self._offsets: dict[range, int] = {}
        self._size = 0
        self._takes_more = True
        self._lock = threading.Lock()  # Threads share the file's position.

    def __contains__(self, band: range) -> bool:
        return band in self._offsets

    def write(self, band: range, values: Array) -> None:
        """Append a band's contiguous values. If the disk refuses, later bands are decoded each time."""
        with self._lock:
            if not self._takes_more:
                return
            try:
                self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                system.write_at(self._file, self._size, _bytes_of(values))
            except OSError as error:
                self._takes_more = False
                log.warning("the scratch file in %s takes no more (%s)", quoted(self._folder), error.strerror)
                return
            self._offsets[band] = self._size
            self._size += values.nbytes

    def read(self, band: range, into: Array) -> None:
        """Fill a contiguous array with a band that was written."""
        assert self._file
        # Where a read can name its offset, reads run side by side.
        exclusion = nullcontext() if hasattr(os, "preadv") else self._lock
        with exclusion, storage_errors(f"read the scratch file in {quoted(self._folder)}"):
            system.read_at(self._file, self._offsets[band], _bytes_of(into))

    def close(self) -> None:
        self._takes_more = False
        self._offsets = {}
        if self._file:
            self._file.close()


def _bytes_of(values: Array) -> Array:
    assert values.flags.c_contiguous
    return values.reshape(-1).view(np.uint8)
