"""A result on an object store. Nothing can be renamed there, so chunks go in place and metadata last."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.dtypes import Array
from blockmm.errors import InputError, ResultExistsError, quoted, storage_errors
from blockmm.remote import filesystem
from blockmm.sinks.place import ZARR_DOCUMENTS, Place, Provenance, zarr_provenance


class Bucket(Place):
    location: str

    def __init__(self, url: str) -> None:
        self.name = quoted(url)
        self.location = url.rstrip("/")
        self._root = filesystem(url)[1]
        self._partial = self._root + ".partial"

    @contextmanager
    def _files(self, action: str) -> Iterator[Any]:
        with storage_errors(f"{action} {self.name}"):
            yield filesystem(self.location)[0]

    def _list(self, prefix: str) -> list[str]:
        with self._files("list") as files, suppress(FileNotFoundError):
            return sorted(files.find(prefix + "/"))
        return []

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
        if self._list(self._root) and not self.read_journal():
            raise ResultExistsError(f"{self.name} already exists: delete it, or choose another out")

    def provenance(self) -> Provenance | None:
        with self._files("read") as files:
            paths = [
                f"{self._root}/{name}" for name in ZARR_DOCUMENTS if files.isfile(f"{self._root}/{name}")
            ]
            is_published = any(not path.endswith(".zattrs") for path in paths)
            return zarr_provenance(map(files.cat_file, paths)) if is_published else None

    def free_bytes(self) -> None:
        return None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """An object store has no lock that dies with its holder."""
        yield

    def read_journal(self) -> bytes:
        paths = self._list(f"{self._partial}/journal")
        with self._files("read the journal of") as files:
            records = files.cat(paths) if paths else {}
        return b"".join(records[path] for path in paths)

    def append_to_journal(self, record: bytes) -> None:
        """One object a record, named so that they sort by time."""
        with self._files("write the journal of") as files:
            files.pipe_file(f"{self._partial}/journal/{time.time_ns():020d}-{uuid.uuid4().hex[:8]}", record)

    def discard_work(self) -> None:
        # The journal goes last, since it is what marks the chunks as ours.
        for prefix in (self._root, self._partial) if self.provenance() is None else (self._partial,):
            self._remove(prefix)

    def _remove(self, prefix: str) -> None:
        if paths := self._list(prefix):
            with self._files("clear") as files:
                files.rm(paths)

    def _path(self, key: str, aside: bool) -> str:
        return f"{self._partial}/aside/{key}" if aside else f"{self._root}/{key}"

    def write(self, key: str, data: Array, *, aside: bool = False) -> None:
        with self._files("write to") as files:
            files.pipe_file(self._path(key, aside), data.tobytes())

    def read(self, key: str, *, aside: bool = False) -> Array:
        with self._files("read") as files:
            return np.frombuffer(bytearray(files.cat_file(self._path(key, aside))), np.uint8)

    def asides(self) -> list[str]:
        return [path.rpartition("/")[2] for path in self._list(f"{self._partial}/aside")]

    def remove_aside(self, key: str) -> None:
        with self._files("clear") as files:
            files.rm_file(self._path(key, aside=True))

    def publish(self, overwrite: bool) -> None:
        self.tidy()

    def tidy(self) -> None:
        self._remove(self._partial)

    def store(self) -> str:
        return self.location
