"""A result on an object store. Nothing can be renamed there, so chunks go in place and metadata last."""

import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.dtypes import Array
from blockmm.errors import InputError, ResultExistsError, quoted, storage_errors
from blockmm.remote import filesystem
from blockmm.storage.place import ZARR_DOCUMENTS, Files, Log, Place, Provenance, zarr_provenance

_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class _Objects(Files):
    """The objects under a URL."""

    url: str

    @contextmanager
    def _at(self, action: str) -> Iterator[tuple[Any, str]]:
        with storage_errors(f"{action} {quoted(self.url)}"):
            yield filesystem(self.url)

    def write(self, key: str, data: Array) -> None:
        with self._at("write to") as (files, root):
            files.pipe_file(f"{root}/{key}", data.tobytes())

    def read(self, key: str) -> Array:
        with self._at("read") as (files, root):
            return np.frombuffer(bytearray(files.cat_file(f"{root}/{key}")), np.uint8)

    def has(self, key: str) -> bool:
        with self._at("read") as (files, root):
            return bool(files.isfile(f"{root}/{key}"))

    def names(self) -> list[str]:
        with self._at("list") as (files, root), suppress(FileNotFoundError):
            return sorted(path.removeprefix(root + "/") for path in files.find(root + "/"))
        return []

    def remove(self, key: str) -> None:
        # One by one: fsspec's bulk calls take brackets in a name for a pattern, and s3fs's hides refusals.
        with self._at("clear") as (files, root):
            files.rm_file(f"{root}/{key}")

    def clear(self) -> None:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            list(threads.map(self.remove, self.names()))


@dataclass(frozen=True)
class _ObjectLog(Log):
    """One object a record, named so that they sort by time."""

    records: _Objects

    def read(self) -> bytes:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return b"".join(map(bytes, threads.map(self.records.read, self.records.names())))

    def append(self, record: bytes) -> None:
        self.records.write(f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}", np.frombuffer(record, np.uint8))


class Bucket(Place):
    location: str
    result: _Objects

    def __init__(self, url: str) -> None:
        self.name = quoted(url)
        self.location = url.rstrip("/")
        filesystem(url)
        self.result, self._partial = _Objects(self.location), _Objects(f"{self.location}.partial")
        self.scratch = _Objects(f"{self.location}.partial/aside")
        self.journal = _ObjectLog(_Objects(f"{self.location}.partial/journal"))

    def require_unrelated(self, inputs: Iterable[Path | str]) -> None:
        ours = self.location + "/"
        for url in (url.rstrip("/") + "/" for url in inputs if isinstance(url, str)):
            if url.startswith(ours) or ours.startswith(url):
                raise InputError(
                    f"{self.name} is the input {quoted(url)}, holds it or lies within it: choose another out"
                )

    def require_replaceable(self, overwrite: bool) -> None:
        if overwrite:
            raise InputError(
                f"overwrite cannot keep the old result safe on an object store: delete {self.name} and its "
                ".partial yourself, or choose another out"
            )
        if self.result.names() and not self.journal.read():
            raise ResultExistsError(f"{self.name} already exists: delete it, or choose another out")

    def provenance(self) -> Provenance | None:
        names = list(filter(self.result.has, ZARR_DOCUMENTS))
        is_published = bool({*names} - {".zattrs"})
        return zarr_provenance(bytes(self.result.read(name)) for name in names) if is_published else None

    def free_bytes(self) -> None:
        return None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """An object store has no lock that dies with its holder."""
        yield

    def discard_work(self) -> None:
        if self.provenance() is None:
            self.result.clear()
        # The journal goes last, since it is what marks the chunks as ours.
        self._partial.clear()

    def publish(self, overwrite: bool) -> None:
        self.tidy()

    def tidy(self) -> None:
        self._partial.clear()
