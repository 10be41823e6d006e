"""A result on an object store. Nothing can be renamed there, so chunks go in place and metadata last."""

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
from blockmm.util.remote import filesystem

_REQUESTS_AT_ONCE = 16
_OUR_KEY = re.compile(r"journal/\d{20}-[0-9a-f]{8}|aside/(sum|range|found)-[-0-9a-f]+|(steps|incoming)/.+")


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

    def read(self, key: str, part: slice = slice(None)) -> Array:
        with self._at("read") as (files, root):
            return np.frombuffer(
                bytearray(files.cat_file(f"{root}/{key}", start=part.start, end=part.stop)), np.uint8
            )

    def sizes(self, keys: list[str]) -> dict[str, int]:
        listed = self._listed()
        return {key: listed[key] for key in keys if key in listed}

    def has(self, key: str) -> bool:
        with self._at("read") as (files, root):
            return bool(files.isfile(f"{root}/{key}"))

    def names(self) -> list[str]:
        return sorted(self._listed())

    def _listed(self) -> dict[str, int]:
        with self._at("list") as (files, root), suppress(FileNotFoundError):
            found = files.find(root + "/", detail=True)
            sizes = {path[len(root) + 1 :]: facts["size"] for path, facts in found.items()}
            # A console's "folder" is an empty object whose name ends in a slash.
            return {
                key: size
                for key, size in sizes.items()
                if (name := key.rpartition("/")[2]) and not system.is_litter(name)
            }
        return {}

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


class Bucket(ResultStore):
    location: str
    result: _Objects
    scratch: _Objects

    def __init__(self, url: str) -> None:
        self.name = quoted(url)
        self.location = url.rstrip("/")
        self._is_root = "/" not in filesystem(url)[1].strip("/") and not url.startswith("memory:")
        self.result = self.published = _Objects(self.location)
        self._partial = _Objects(f"{self.location}.partial")
        self.scratch, self._records = self._within("aside"), self._within("journal")
        self.journal = _ObjectLog(self._records)

    def _within(self, folder: str) -> _Objects:
        return _Objects(f"{self._partial.url}/{folder}")

    def require_unrelated(self, inputs: Iterable[Path | str], patterns: Iterable[str] = ()) -> None:
        if self._is_root:
            raise InputError(
                f"{self.name} is a whole bucket, with no room beside it for a journal: name a path within it"
            )
        for url in (url.rstrip("/") + "/" for url in inputs if isinstance(url, str)):
            if any(
                url.startswith(ours) or ours.startswith(url)
                for ours in (self.location + "/", self._partial.url + "/")
            ):
                raise InputError(
                    f"{self.name} is the input {quoted(url)}, holds it or lies within it: choose another out"
                )

    def require_replaceable(self, overwrite: bool) -> None:
        if overwrite:
            raise InputError(
                f"overwrite cannot keep the old result safe on an object store: delete {self.name} and its "
                ".partial yourself, or choose another out"
            )
        if not self._is_partial_ours():
            raise ResultExistsError(
                f"{quoted(self._partial.url)} is in the way, and is not blockmm's: move it"
            )
        names = self.result.names()
        is_unfinished = all(
            is_chunk(name) or name.rpartition("/")[2] in (*ZARR_DOCUMENTS, LABELS_FILE) for name in names
        )
        if names and not (
            is_unfinished and self._records.names() and not {"zarr.json", ".zarray", ".zgroup"} & {*names}
        ):
            raise ResultExistsError(f"{self.name} already exists: delete it, or choose another out")

    def _is_partial_ours(self) -> bool:
        return all(map(_OUR_KEY.fullmatch, self._partial.names()))

    def provenance(self) -> Provenance | None:
        names = list(filter(self.result.has, ZARR_DOCUMENTS))
        is_published = bool({*names} - {".zattrs"})
        return zarr_provenance(bytes(self.result.read(name)) for name in names) if is_published else None

    def free_bytes(self) -> None:
        return None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """An object store has no lock that dies with its holder."""
        try:
            yield
        finally:
            with suppress(BlockmmError):
                self._within("incoming").clear()

    def inner(self, label: str, *, is_lasting: bool) -> str:
        return self._within(f"{'steps' if is_lasting else 'incoming'}/{label}").url

    def discard_steps(self) -> None:
        self._within("steps").clear()

    def discard_work(self) -> None:
        if self.provenance() is None:
            self.result.clear()
        self.scratch.clear()
        # The journal goes last, since it is what marks the chunks as ours.
        self._records.clear()

    def publish(self, overwrite: bool) -> None:
        self.tidy()

    def remove(self) -> None:
        self.result.clear()
        self.tidy()

    def tidy(self) -> None:
        """The result is whole by now, so what cannot be removed is only worth a notice."""
        try:
            if self._is_partial_ours():
                self._partial.clear()
        except StorageError as error:
            log.warning("%s", error)
