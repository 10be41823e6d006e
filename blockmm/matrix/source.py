"""What every input format provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from blockmm.planning.layout import StorageLayout
from blockmm.util import system
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box

Fingerprint = dict[str, Any]


class Source(ABC):
    """A matrix as it is stored, row by row. A column-major file is the source of its transpose.

    A source keeps nothing open between reads, may be read from several threads at once, and can be
    pickled.
    """

    name: str  # for messages, already quoted
    shape: tuple[int, int]
    dtype: DType  # in native byte order
    layout: StorageLayout
    # Absolute glob patterns. A file that is created under one would be part of it when next opened.
    patterns: tuple[str, ...] = ()
    streams = False  # whether a `scan` of all of it needs little memory, however much a `read` does
    is_only_a_start = False  # of a long text whose rows were not counted, for one who only looks

    @abstractmethod
    def read(self, box: Box, into: Array) -> None:
        """Fill `into`, which has the box's shape and this type. Its rows are dense but may lie apart."""

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """The matrix or a box of it in stored order, about `entries` at a time, all in one buffer."""
        memory = system.allocate(max(entries, math.prod(self.layout.chunk)) * self.dtype.itemsize)
        for piece in self.layout.pieces(box or Box.of(self.shape), entries):
            values = system.shaped(memory, piece.shape, self.dtype)
            self.read(piece, values)
            yield piece, values

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        """A box where it lies, if `storage.is_lent` or `can_be_mapped`. It must not be kept."""
        raise NotImplementedError

    def can_be_mapped(self) -> bool:
        """Whether it could lend stretches of its rows from a file now."""
        return False

    def beneath_views(self, change: Callable[["Source"], "Source"]) -> "Source":
        """The same view, if this is one, of `change` of what is stored."""
        return change(self)

    def marking(self, missing: float | None) -> tuple["Source", float | None]:
        """What to standardise, and its one missing value, so that declared fill values are missing too."""
        return self, missing

    @property
    def stored(self) -> "Source":
        """What lies beneath any views."""
        return self

    @property
    def original(self) -> "Source":
        """The source that this is a copy of, or else itself."""
        return self

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Equal for two sources only if they are the same stored matrix."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint | None:
        """A few JSON values, looked up afresh, that change when the content does but not with the path.

        None where that cannot be told, as for memory; a run on such a source never resumes. Raises if what
        was learnt on opening no longer holds.
        """

    def version(self) -> object:
        """Equal for as long as the content is, within this process. None where that cannot be told."""
        return self.fingerprint()

    def glance(self) -> bool:
        """Raise if it has plainly changed. False if only `fingerprint` can tell that."""
        return False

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

    @property
    def preparing_bytes(self) -> int:
        """What `prepare` would read now."""
        return 0

    def file_offset(self, box: Box) -> int:
        """Where a box begins in its file. Reading is quickest into memory that is aligned alike."""
        return 0

    def array_in(self, memory: Array, box: Box) -> Array:
        """An array to read a box into, within bytes from `system.allocate_for_reading`."""
        offset = self.file_offset(box)
        # Entries must stay aligned, which those of a file need not be.
        start = system.in_step_with(memory, offset - offset % self.dtype.itemsize)
        return system.shaped(start, box.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def overlaps(self, other: "Source") -> bool:
        """Whether writing to `other` could change this source."""
        ours, theirs = (
            {system.file_identity(p) for p in s.locations if isinstance(p, Path)} for s in (self, other)
        )
        return self.identity == other.identity or bool(ours & theirs)

    @property
    def foreign_objects(self) -> list[object]:
        """The caller's objects whose code it runs to read, and whose memory it cannot tell."""
        return []

    @property
    def recorded_dtype(self) -> DType:
        """The type that its fingerprint names."""
        return self.dtype

    def prepare(self, memory: int) -> int:
        """Do what must precede the first read, within `memory` bytes. Returns the bytes that it read."""
        return 0
