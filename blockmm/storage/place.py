"""Where a stored result is built and then published. Nothing here stays open, so all can go to a worker."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from blockmm.dtypes import Array

Provenance = dict[str, Any]
ZARR_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")


class Files(ABC):
    """Bytes by key."""

    @abstractmethod
    def write(self, key: str, data: Array) -> None:
        """Durably, and whole or not at all."""

    @abstractmethod
    def read(self, key: str) -> Array: ...

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def remove(self, key: str) -> None: ...


class Log(ABC):
    """Bytes that only grow."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def append(self, record: bytes) -> None:
        """Durable on return."""


class Place(ABC):
    name: str  # for messages, already quoted
    location: Path | str
    result: Files  # before it is published
    scratch: Files  # unfinished work that is no part of the result
    journal: Log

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
    def discard_work(self) -> None:
        """Forget the journal and all unpublished work."""

    @abstractmethod
    def publish(self, overwrite: bool) -> None: ...

    @abstractmethod
    def tidy(self) -> None:
        """Remove what a run left behind that was killed just after it published."""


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
