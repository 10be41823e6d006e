"""Says what a folder and a bucket must both offer, so that a result can be built in either and published.

Nothing here keeps a file or a connection open, so that all of it can be pickled for a cluster's workers.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.util.dtypes import Array

# How a result was made: its job key's digest, its options and its checksums. It is stored with the result.
Provenance = dict[str, Any]

ZARR_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
LABELS_FILE = "labels.json"
TABLE_ENDINGS = (".csv", ".tsv", ".parquet")


class Files(ABC):
    """A set of files, each of which is an array of bytes under a key such as "values/c.0.0"."""

    @abstractmethod
    def write(self, key: str, data: Array) -> None:
        """Write a file durably, and either whole or not at all."""

    def write_pieces(self, key: str, pieces: Iterable[bytes]) -> None:
        """Write a file as `write` does. Folders and buckets do so without holding all of it in memory."""
        self.write(key, np.frombuffer(b"".join(pieces), np.uint8))

    @abstractmethod
    def read(self, key: str, part: slice = slice(None)) -> Array:
        """Return a file's bytes, or a range of them."""

    @abstractmethod
    def sizes(self, keys: list[str]) -> dict[str, int]:
        """Return the size of each of these files that exists."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return all keys, except those of files that file managers leave behind."""

    @abstractmethod
    def remove(self, key: str) -> None: ...


class Log(ABC):
    """A sequence of bytes that can only be appended to."""

    @abstractmethod
    def read(self) -> bytes:
        """Return all that was appended, which is nothing if the log does not exist."""

    @abstractmethod
    def append(self, record: bytes) -> None:
        """Add bytes at the end, and return once they are durable."""


class ResultStore(ABC):
    """The folder or bucket in which one result is built and then published.

    The result ends up at `location`. Until then, its unfinished work lies in `<location>.partial`: the
    journal, scratch files and the results of a job's steps. A store knows where all these are and how to
    publish safely, but nothing about arrays or jobs. A `ResultWriter` calls its methods in the right order.
    """

    name: str  # for messages, already quoted
    location: Path | str
    unpublished: Files  # the result's files while it is being built
    published: Files  # the files of the result that is at `location` now
    scratch: Files  # unfinished work that is no part of the result
    journal: Log

    @abstractmethod
    def require_unrelated(self, inputs: Iterable[Path | str], patterns: Iterable[str] = ()) -> None:
        """Refuse a location that is an input, holds one, lies within one or matches an input's glob."""

    @abstractmethod
    def require_replaceable(self, overwrite: bool) -> None:
        """Refuse if publishing would destroy something that the user has not given up."""

    @abstractmethod
    def provenance(self) -> Provenance | None:
        """Return how the published result was made, or None if there is none that blockmm made."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Return the room that is left for the result, or None if there is no known limit."""

    @abstractmethod
    def claimed(self) -> AbstractContextManager[None]:
        """Keep other runs away from the result. The run that holds the claim may take it again."""

    @abstractmethod
    def step_location(self, label: str) -> Path | str:
        """Return where to store the result of one step of a job, such as a chain's intermediate product.

        It is kept until the job is published.
        """

    @abstractmethod
    def temporary_location(self, label: str) -> Path | str:
        """Return where to store something that is removed when this run's claim ends."""

    @abstractmethod
    def discard_steps(self) -> None:
        """Remove everything at any `step_location`."""

    @abstractmethod
    def discard_work(self) -> None:
        """Remove the journal, the scratch files and the unpublished result, but keep the steps."""

    @abstractmethod
    def publish(self, overwrite: bool) -> None:
        """Make the finalized result the one at `location`, and let go of all unfinished work."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the published result and all unfinished work."""

    @abstractmethod
    def tidy(self) -> None:
        """Remove what a run left behind if it was killed just after it published."""


def is_chunk(key: str) -> bool:
    """Tell whether a key is named like a chunk: "c.0.1" in zarr format 3, or "0.1" in format 2."""
    return re.fullmatch(r"c|(c\.)?\d+(\.\d+)*", key.rpartition("/")[2]) is not None


def zarr_provenance(documents: Iterable[bytes]) -> Provenance | None:
    """Find blockmm's attribute in the contents of "zarr.json" (format 3) or ".zattrs" (format 2)."""
    for document in documents:
        try:
            content = json.loads(document)
            provenance = content.get("attributes", content)["blockmm"]
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
        if isinstance(provenance, dict):
            return provenance
    return None
