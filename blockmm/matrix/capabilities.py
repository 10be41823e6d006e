"""Declare what only some sources can do. A source opts in to a capability by inheriting from it.

Each capability describes the source itself, and not its children: the functions in `queries.py` look through
those. They are base classes rather than `typing.Protocol`s because `isinstance` is asked for every block that
is read, and is many times slower for a `Protocol`.

A source is a stored matrix from which a box, a rectangle of rows and columns, can be read. Its children are
the sources that it wraps. Its fingerprint is a few JSON values that change when its content does.
"""

from abc import abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Fingerprint, Source
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box


class Located(Source):
    """A source that knows where it is stored."""

    @property
    @abstractmethod
    def locations(self) -> tuple[Path | str, ...]:
        """The files, folders and URLs that hold the source. Empty if only this process can reach it."""


class FileAligned(Source):
    """A source whose entries are read straight from a file into the caller's array."""

    @abstractmethod
    def file_offset(self, box: Box) -> int:
        """Return where a box begins in the file. Reading is quickest into memory that is aligned alike."""


class ZeroCopy(Source):
    """A source that can give its entries where they lie: in memory, or in a mapped file."""

    @abstractmethod
    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        """Give a box without copying it, if `layout.is_zero_copy` or `can_be_mapped`. It must not be kept."""

    def can_be_mapped(self) -> bool:
        """Tell whether stretches of the source's rows could be mapped from a file now."""
        return False


class Selective(Source):
    """A source that reads scattered rows and columns more quickly by itself than as rectangles."""

    @abstractmethod
    def read_selection(self, selection: Selection, into: Array) -> None:
        """Fill `into` as `read` does, with rows and columns that may come in any order and repeat."""


class SharesMemory(Source):
    """A source whose entries lie in the caller's memory, where writing a result could overwrite them."""

    @abstractmethod
    def shares_memory_with(self, other: Source) -> bool:
        """Tell whether the two sources have any entry at the same address."""


class Foreign(Source):
    """A source that reads by running the code of the caller's objects, whose memory it cannot tell."""

    @property
    @abstractmethod
    def foreign_objects(self) -> list[object]:
        """The caller's objects whose code a read runs."""


class QuicklyChecked(Source):
    """A source that can notice a change far more cheaply than by taking its fingerprint."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise if the source has plainly changed since it was opened."""


class Sequential(Source):
    """A source that is decoded from its start, so that one scan is far cheaper than many reads."""

    is_sequential = True  # whether a scan of all of it needs little memory, however much a read does
    row_count_is_partial = False  # True if only the head of a long text was opened, as `info` does

    @abstractmethod
    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield the matrix, or a box of it, in stored order and about `entries` entries at a time."""


class Preparable(Source):
    """A source with work to do before its first read, such as loading a file or measuring statistics."""

    @property
    @abstractmethod
    def resident_bytes(self) -> int:
        """The memory that the source keeps once it is prepared, which comes out of the host budget."""

    @property
    @abstractmethod
    def preparing_bytes(self) -> int:
        """The bytes that `prepare` would read now."""

    @abstractmethod
    def prepare(self, memory: int) -> int:
        """Do the work within `memory` bytes, once the children are prepared. Return the bytes read."""


class Stacked(Source):
    """A source whose children are shards: the consecutive rows of one matrix."""

    # The absolute glob patterns under which a new file would be a further shard when next opened.
    patterns: tuple[str, ...] = ()

    @property
    @abstractmethod
    def notes(self) -> dict[str, Any]:
        """The JSON values about the shards that are worth recording with a result."""

    @abstractmethod
    def for_standardizing(self, missing: float | None) -> tuple[Source, float | None]:
        """Return this stack with each shard's missing values turned into one marker, and that marker.

        Shards may each declare their own fill value, and statistics must skip them all. `missing` is the
        marker that the user gave, if any.
        """


class Copy(Source):
    """A source that stands in for another, because it has the same entries and is quicker to read.

    It has the identity and the fingerprint of its original. Preparing the original, if that is needed at
    all, is left to whoever makes the copy, and comes out of that budget.
    """

    def __init__(self, original: Source) -> None:
        self.name = original.name
        self.shape = original.shape
        self.dtype = original.dtype
        self.original = original

    @property
    def children(self) -> tuple[Source, ...]:
        return (self.original,)

    @property
    def identity(self) -> Hashable:
        return self.original.identity

    def fingerprint(self) -> Fingerprint | None:
        return self.original.fingerprint()
