"""Define the small contract that every file format, every array and every view meets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box

Fingerprint = dict[str, Any]


class Source(ABC):
    """A matrix as it is stored, row by row, from which any rectangle can be read.

    A column-major file is the source of its transpose. A source keeps nothing open between reads, may be
    read from several threads at once, and can be pickled.

    What only some sources can do, such as being mapped, is in `capabilities.py`. Callers do not ask a source
    for those things, but use the functions in `queries.py`, which look through `children`. So a source that
    wraps others has only to name them.
    """

    name: str  # the name for messages, already quoted
    shape: tuple[int, int]
    dtype: DType  # the entries' type, in native byte order
    layout: StorageLayout

    @property
    def nbytes(self) -> int:
        """The size of all the entries, uncompressed."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def children(self) -> tuple["Source", ...]:
        """The sources from which this one takes its entries."""
        return ()

    @abstractmethod
    def read(self, box: Box, into: Array) -> None:
        """Fill `into`, which has the box's shape and this type. Its rows are dense but may lie apart."""

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """A value that is equal for two sources only if they are the same stored matrix."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint | None:
        """Look up a few JSON values that change when the content does, but not with the path.

        Return None where changes cannot be seen, as in memory; a run on such a source never resumes. Raise
        if what was learnt on opening the source has ceased to hold.
        """
