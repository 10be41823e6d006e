"""Where a result is built and then published."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from blockmm.dtypes import Array

Provenance = dict[str, Any]
ZARR_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")


class Place(ABC):
    """Holds the result's own files by key, and beside them the journal and files of unfinished work.

    It keeps nothing open, and so can be sent to a worker.
    """

    name: str  # for messages, already quoted
    location: Path | str | None

    @abstractmethod
    def require_unrelated(self, inputs: Iterable[Path | str]) -> None:
        """Refuse a place that is an input, holds one or lies within one."""

    @abstractmethod
    def require_replaceable(self, overwrite: bool) -> None:
        """Refuse if publishing would destroy something that the user has not given up."""

    @abstractmethod
    def provenance(self) -> Provenance | None:
        """How the result that is already published here was made, if blockmm made it."""

    @abstractmethod
    def free_bytes(self) -> int | None: ...

    @abstractmethod
    def claimed(self) -> AbstractContextManager[None]:
        """Keep other runs out."""

    @abstractmethod
    def read_journal(self) -> bytes: ...

    @abstractmethod
    def append_to_journal(self, record: bytes) -> None:
        """Durable on return."""

    @abstractmethod
    def discard_work(self) -> None:
        """Forget the journal and all unpublished work."""

    def create_folders(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Prepare for keys under these prefixes, where folders exist."""

    @abstractmethod
    def write(self, key: str, data: Array, *, aside: bool = False) -> None:
        """Store bytes durably, whole or not at all; `aside` if they are no part of the result."""

    @abstractmethod
    def read(self, key: str, *, aside: bool = False) -> Array: ...

    @abstractmethod
    def asides(self) -> list[str]: ...

    @abstractmethod
    def remove_aside(self, key: str) -> None: ...

    @abstractmethod
    def publish(self, overwrite: bool) -> None: ...

    def tidy(self) -> None:  # noqa: B027
        """Remove what a run left behind that was killed just after it published."""

    @abstractmethod
    def store(self) -> Any:
        """The published result, as zarr opens it."""


def zarr_provenance(documents: Iterable[bytes]) -> Provenance | None:
    """Our attributes among the contents of "zarr.json" (format 3) and ".zattrs" (format 2)."""
    for document in documents:
        try:
            content = json.loads(document)
            found = content.get("attributes", content)["blockmm"]
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
        if isinstance(found, dict):
            return found
    return None


class MemoryPlace(Place):
    """For a result that is returned instead of stored. Nothing outlives the call, so nothing is recorded."""

    name = "the result in memory"
    location = None

    def __init__(self, room: int | None = None) -> None:
        self._room = room
        self._files: dict[bool, dict[str, Array]] = {False: {}, True: {}}

    def require_unrelated(self, inputs: Iterable[Path | str]) -> None:
        pass

    def require_replaceable(self, overwrite: bool) -> None:
        pass

    def provenance(self) -> None:
        return None

    def free_bytes(self) -> int | None:
        return self._room

    @contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    def read_journal(self) -> bytes:
        return b""

    def append_to_journal(self, record: bytes) -> None:
        pass

    def discard_work(self) -> None:
        self._files[True].clear()

    def write(self, key: str, data: Array, *, aside: bool = False) -> None:
        self._files[aside][key] = data.copy()

    def read(self, key: str, *, aside: bool = False) -> Array:
        return self._files[aside][key]

    def asides(self) -> list[str]:
        return list(self._files[True])

    def remove_aside(self, key: str) -> None:
        del self._files[True][key]

    def publish(self, overwrite: bool) -> None:
        self.discard_work()

    def store(self) -> Any:
        from zarr.core.buffer.cpu import Buffer

        files, self._files[False] = self._files[False], {}
        return {key: Buffer.from_bytes(files.pop(key).tobytes()) for key in list(files)}
