"""Stores a result on an object store, so that it opens only once it is whole.

Objects cannot be renamed, so chunks are written straight to `out`, and the metadata that lets them open is
written last. The other unfinished work lies under `<out>.partial/`, with the same names as in a folder.

There, "journal/" has the records of finished work, "aside/" the scratch files, "steps/" the results of a
job's steps, and "incoming/" the temporary files of one run.
"""

import posixpath
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import (
    BlockmmError,
    InputError,
    ResultExistsError,
    StorageError,
    log,
    quoted,
    storage_errors,
)
from blockmm.store.result_store import (
    LABELS_FILE,
    ZARR_DOCUMENTS,
    Files,
    Log,
    Provenance,
    ResultStore,
    is_chunk,
    zarr_provenance,
)
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.remote import STREAM_BLOCK_BYTES, filesystem

_REQUESTS_AT_ONCE = 16
# zarr opens a result as soon as one of these is at its root.
_OPENING_DOCUMENTS = {"zarr.json", ".zarray", ".zgroup"}
# Keys within `<out>.partial/`.
_RECORD_KEY = re.compile(r"journal/\d{20}-[0-9a-f]{8}")  # nanoseconds, and a random suffix
_USUAL_WORK_KEY = re.compile(r"aside/[a-z]+-[-0-9a-f]+|(steps|incoming)/.+")


@dataclass(frozen=True)
class _Objects(Files):
    """The objects under a URL."""

    url: str

    @contextmanager
    def _connected(self, action: str) -> Iterator[tuple[Any, str]]:
        """Give the fsspec file system and this URL's path in it. Errors read "cannot <action> <url>"."""
        with storage_errors(f"{action} {quoted(self.url)}"):
            yield filesystem(self.url)

    def write(self, key: str, data: Array) -> None:
        with self._connected("write to") as (files, root):
            files.pipe_file(f"{root}/{key}", data.tobytes())

    def write_pieces(self, key: str, pieces: Iterable[bytes]) -> None:
        with self._connected("write to") as (files, root):
            try:
                with files.open(f"{root}/{key}", "wb", block_size=STREAM_BLOCK_BYTES) as file:
                    for piece in pieces:
                        file.write(piece)
            except BaseException:
                # Closing the file has uploaded whatever was written so far.
                with suppress(OSError):
                    files.rm_file(f"{root}/{key}")
                raise

    def read(self, key: str, part: slice = slice(None)) -> Array:
        with self._connected("read") as (files, root):
            content = files.cat_file(f"{root}/{key}", start=part.start, end=part.stop)
            return np.frombuffer(bytearray(content), np.uint8)

    def sizes(self, keys: list[str]) -> dict[str, int]:
        all_sizes = self._all_sizes()
        return {key: all_sizes[key] for key in keys if key in all_sizes}

    def has(self, key: str) -> bool:
        with self._connected("read") as (files, root):
            return bool(files.isfile(f"{root}/{key}"))

    def names(self) -> list[str]:
        return sorted(self._all_sizes())

    def _all_sizes(self) -> dict[str, int]:
        sizes = {}
        with self._connected("list") as (files, root), suppress(FileNotFoundError):
            for path, details in files.find(root + "/", detail=True).items():
                key = path[len(root) + 1 :]
                # A web console makes a "folder" as an empty object whose key ends in a slash.
                name = posixpath.basename(key)
                if name and not system.is_litter(name):
                    sizes[key] = details["size"]
        return sizes

    def remove(self, key: str) -> None:
        with self._connected("clear") as (files, root):
            files.rm_file(f"{root}/{key}")

    def remove_all(self, keys: Iterable[str]) -> None:
        # Each gets its own request: fsspec's bulk calls take brackets in a name for a pattern, and those of
        # s3fs hide refusals.
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            list(threads.map(self.remove, keys))

    def clear(self) -> None:
        self.remove_all(self.names())


@dataclass(frozen=True)
class _JournalObjects(Log):
    """The journal as one object for each append. Their names sort by time."""

    records: _Objects

    def read(self) -> bytes:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return b"".join(map(bytes, threads.map(self.records.read, self.records.names())))

    def append(self, record: bytes) -> None:
        key = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"
        self.records.write(key, np.frombuffer(record, np.uint8))


class Bucket(ResultStore):
    """A result store under a URL. It has no lock, and never replaces a published result."""

    location: str
    unpublished: _Objects
    published: _Objects
    scratch: _Objects

    def __init__(self, url: str) -> None:
        self.name = quoted(url)
        self.location = url.rstrip("/")
        _, path = filesystem(url)
        # fsspec's in-memory file system has no buckets, so a name at its root will do.
        self._is_whole_bucket = "/" not in path.strip("/") and not url.startswith("memory:")
        self.unpublished = self.published = _Objects(self.location)
        self._partial = _Objects(f"{self.location}.partial")
        self.scratch = self._within_partial("aside")
        self._records = self._within_partial("journal")
        self.journal = _JournalObjects(self._records)

    def _within_partial(self, folder: str) -> _Objects:
        return _Objects(f"{self._partial.url}/{folder}")

    def require_unrelated(self, inputs: Iterable[Path | str], patterns: Iterable[str] = ()) -> None:
        """Refuse a whole bucket, or a URL that is an input, holds one or lies within one.

        Unlike a folder, it does not look at the inputs' glob `patterns`.
        """
        if self._is_whole_bucket:
            raise InputError(
                f"{self.name} is a whole bucket, with no room beside it for a journal: name a path within it"
            )
        own_urls = (self.location + "/", self._partial.url + "/")
        input_urls = [location.rstrip("/") + "/" for location in inputs if isinstance(location, str)]
        for url in input_urls:
            if any(url.startswith(own) or own.startswith(url) for own in own_urls):
                raise InputError(
                    f"{self.name} is the input {quoted(url)}, holds it or lies within it: choose another out"
                )

    def require_replaceable(self, overwrite: bool) -> None:
        """Refuse all at `out` but an unfinished result, even with `overwrite`, and a foreign .partial."""
        keys = self.published.names()
        if keys and not self._is_unfinished_result(keys):
            if overwrite:
                raise InputError(
                    f"overwrite cannot keep the old result safe on an object store: delete {self.name} and "
                    "its .partial yourself, or choose another out"
                )
            raise ResultExistsError(f"{self.name} already exists: delete it, or choose another out")
        if not _is_our_work(self._partial.names()):
            raise ResultExistsError(
                f"{quoted(self._partial.url)} is in the way, and is not blockmm's: move it"
            )

    def _is_unfinished_result(self, keys: list[str]) -> bool:
        """Tell whether the objects at `out` are part of a result that a run began and never published."""
        metadata_names = (*ZARR_DOCUMENTS, LABELS_FILE)
        is_zarr = all(is_chunk(key) or posixpath.basename(key) in metadata_names for key in keys)
        return is_zarr and _OPENING_DOCUMENTS.isdisjoint(keys) and bool(self._records.names())

    def provenance(self) -> Provenance | None:
        names = [name for name in ZARR_DOCUMENTS if self.published.has(name)]
        if _OPENING_DOCUMENTS.isdisjoint(names):
            return None
        return zarr_provenance(bytes(self.published.read(name)) for name in names)

    def free_bytes(self) -> None:
        return None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Only remove the temporary files afterwards: an object store has no lock that dies with its run."""
        try:
            yield
        finally:
            with suppress(BlockmmError):
                self._within_partial("incoming").clear()

    def step_location(self, label: str) -> str:
        return self._within_partial(f"steps/{label}").url

    def temporary_location(self, label: str) -> str:
        return self._within_partial(f"incoming/{label}").url

    def discard_steps(self) -> None:
        self._within_partial("steps").clear()

    def discard_work(self) -> None:
        # The unpublished and the published objects are the same, so a published result must be spared.
        if self.provenance() is None:
            self.unpublished.clear()
        self.scratch.clear()
        # The journal goes last, since it is what marks the other objects as blockmm's.
        self._records.clear()

    def publish(self, overwrite: bool) -> None:
        """Only tidy up, since writing its metadata has published the result already."""
        self.tidy()

    def remove(self) -> None:
        self.published.clear()
        self.tidy()

    def tidy(self) -> None:
        try:
            keys = self._partial.names()
            if _is_our_work(keys):
                # The journal goes last, as in `discard_work`.
                self._partial.remove_all(key for key in keys if not _RECORD_KEY.fullmatch(key))
                self._partial.remove_all(key for key in keys if _RECORD_KEY.fullmatch(key))
        except StorageError as error:
            # The result is whole by now, so what cannot be removed is only worth a notice.
            log.warning("%s", error)


def _is_our_work(keys: list[str]) -> bool:
    """Tell whether blockmm wrote all these objects within `<out>.partial/`.

    Beside a journal, a scratch file may have any name, since each form names its own. A cluster's worker may
    still write one after the journal is gone, and then only the usual kind of name shows whose it is.
    """
    other_keys = [key for key in keys if not _RECORD_KEY.fullmatch(key)]
    has_journal = len(other_keys) < len(keys)
    return all(
        _USUAL_WORK_KEY.fullmatch(key) or (has_journal and key.startswith("aside/")) for key in other_keys
    )
