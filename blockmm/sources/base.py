"""What every input format provides."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from blockmm.dtypes import Array, DType
from blockmm.geometry import Box
from blockmm.planning.storage import Storage

Fingerprint = dict[str, Any]


class Source(ABC):
    """A matrix as it is stored, row by row. A column-major file is the source of its transpose.

    A source keeps nothing open between reads, may be read from several threads at once, and can be
    pickled.
    """

    name: str  # for messages, already quoted
    shape: tuple[int, int]
    dtype: DType  # in native byte order
    storage: Storage

    @abstractmethod
    def read(self, box: Box, into: Array) -> None:
        """Fill `into`, which has the box's shape and this type. Its rows are dense but may lie apart."""

    def lend(self) -> Array:
        """The whole matrix where it lies, if `storage.is_lent`."""
        raise NotImplementedError

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Equal for two sources only if they are the same stored matrix."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint | None:
        """A few JSON values, looked up afresh, that change when the content does but not with the path.

        None where that cannot be told, as for memory; a run on such a source never resumes.
        """

    @property
    def locations(self) -> tuple[Path | str, ...]:
        """The files, folders and URLs that hold it. Empty if only this process can reach it."""
        return ()

    @property
    def notes(self) -> dict[str, Any]:
        """JSON values that are worth recording with a result."""
        return {}

    @property
    def resident_bytes(self) -> int:
        """What it keeps in memory once prepared, which comes out of the host budget."""
        return 0

    def file_offset(self, box: Box) -> int:
        """Where a box begins in its file. Reading is quickest into memory that is aligned alike."""
        return 0

    def overlaps(self, other: "Source") -> bool:
        """Whether writing to `other` could change this source."""
        return self.identity == other.identity or bool({*self.locations} & {*other.locations})

    def prepare(self, memory: int) -> int:
        """Do what must precede the first read, within `memory` bytes. Returns the bytes that it read."""
        return 0
