"""Where a stored result is built and then published. Nothing here stays open, so all can go to a worker."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from blockmm.util.dtypes import Array

Provenance = dict[str, Any]
ZARR_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
LABELS_FILE = "labels.json"
TABLE_ENDINGS = (".csv", ".tsv", ".parquet")


class Files(ABC):
    """Bytes by key."""

    @abstractmethod
    def write(self, key: str, data: Array) -> None:
        """Durably, and whole or not at all."""

    @abstractmethod
    def read(self, key: str, part: slice = slice(None)) -> Array: ...

    @abstractmethod
    def sizes(self, keys: list[str]) -> dict[str, int]:
        """Of those that exist."""

    @abstractmethod
    def names(self) -> list[str]:
        """All keys, less the litter of file managers."""

    @abstractmethod
    def remove(self, key: str) -> None: ...


class Log(ABC):
    """Bytes that only grow."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def append(self, record: bytes) -> None:
        """Durable on return."""


class ResultStore(ABC):
    name: str  # for messages, already quoted
    location: Path | str
    result: Files  # before it is published
    published: Files
    scratch: Files  # unfinished work that is no part of the result
    journal: Log

    @abstractmethod
    def require_unrelated(self, inputs: Iterable[Path | str], patterns: Iterable[str] = ()) -> None:
        """Refuse a place that is an input, holds one, lies within one or would pass for its shard."""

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
        """Keep other runs out. It may be entered again by the run that holds it."""

    @abstractmethod
    def inner(self, label: str, *, is_lasting: bool) -> Path | str:
        """A location among the unfinished work. It goes with the run, or if lasting, with the publishing."""

    @abstractmethod
    def discard_steps(self) -> None: ...

    @abstractmethod
    def discard_work(self) -> None:
        """Forget the journal and all unpublished work."""

    @abstractmethod
    def publish(self, overwrite: bool) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """The result, and all unfinished work."""

    @abstractmethod
    def tidy(self) -> None:
        """Remove what a run left behind that was killed just after it published."""


def is_chunk(key: str) -> bool:
    return re.fullmatch(r"c|(c\.)?\d+(\.\d+)*", key.rpartition("/")[2]) is not None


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
