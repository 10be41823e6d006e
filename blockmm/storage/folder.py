"""A result on a file system: built under `<out>.partial`, and published by renaming."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm import system
from blockmm.dtypes import Array
from blockmm.errors import BlockmmError, InputError, ResultExistsError, quoted, storage_errors
from blockmm.storage.place import ZARR_DOCUMENTS, Files, Log, Place, Provenance, zarr_provenance

_OUR_NAMES = {"lock", "journal", "result", "aside", "incoming", "replaced"}
_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")
_VERSION_1_ARRAYS = {"indices", "values", "rows", "columns"}


@dataclass(frozen=True)
class _FolderFiles(Files):
    root: Path

    def write(self, key: str, data: Array) -> None:
        incoming, path = self.root.with_name("incoming") / uuid.uuid4().hex, self.root / key
        with storage_errors(f"write to {quoted(self.root.parent)}"):
            try:
                system.write_durably(incoming, data)
                path.parent.mkdir(exist_ok=True)
                incoming.replace(path)
            finally:
                incoming.unlink(missing_ok=True)
            system.sync_folder(path.parent)

    def read(self, key: str) -> Array:
        with storage_errors(f"read {quoted(self.root / key)}"):
            return np.fromfile(self.root / key, np.uint8)

    def names(self) -> list[str]:
        return os.listdir(self.root)

    def remove(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)


@dataclass(frozen=True)
class _FileLog(Log):
    path: Path

    def read(self) -> bytes:
        # A journal speaks of the work beside it. With that published, it is void.
        is_valid = self.path.with_name("result").exists() and self.path.exists()
        with storage_errors(f"read {quoted(self.path)}"):
            return self.path.read_bytes() if is_valid else b""

    def append(self, record: bytes) -> None:
        with storage_errors(f"write to {quoted(self.path)}"):
            with self.path.open("ab") as file:
                is_new = not file.tell()
                file.write(record)
                file.flush()
                os.fsync(file.fileno())
            if is_new:
                system.sync_folder(self.path.parent)
                system.sync_folder(self.path.parent.parent)


class Folder(Place):
    location: Path

    def __init__(self, out: Path) -> None:
        self.name = quoted(out)
        self.location = out.expanduser().resolve()
        if not self.location.name:
            raise InputError(f"{self.name} cannot hold a result: name a new file or folder")
        self.partial = self.location.with_name(self.location.name + ".partial")
        self.work = self.partial / "result"
        self.result, self.scratch = _FolderFiles(self.work), _FolderFiles(self.partial / "aside")
        self.journal = _FileLog(self.partial / "journal")

    def require_unrelated(self, inputs: Iterable[Path | str]) -> None:
        for path in (path.resolve() for path in inputs if isinstance(path, Path)):
            is_same_file = path.exists() and self.location.exists() and path.samefile(self.location)
            for ours in (self.location, self.partial):
                if is_same_file or path.is_relative_to(ours) or ours.is_relative_to(path):
                    raise InputError(
                        f"{self.name} is the input {quoted(path)}, holds it or lies within it: "
                        "choose another out"
                    )

    def require_replaceable(self, overwrite: bool) -> None:
        parent = self._existing_parent()
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise InputError(f"{self.name} cannot be created: {quoted(parent)} is not a writable folder")
        if self.partial.exists() and (self.partial.is_file() or {*os.listdir(self.partial)} - _OUR_NAMES):
            raise ResultExistsError(f"{quoted(self.partial)} is in the way, and is not blockmm's: move it")
        out = self.location
        if not out.exists() or (out.is_dir() and not os.listdir(out)):
            return
        if not self._holds_only_an_array():
            raise ResultExistsError(
                f"{self.name} holds something other than one array, which overwrite never replaces: "
                "choose another out"
            )
        if not overwrite:
            raise ResultExistsError(f"{self.name} already exists: pass overwrite (--overwrite) to replace it")

    def _holds_only_an_array(self) -> bool:
        out = self.location
        if not out.is_dir():
            with suppress(OSError):
                if out.is_file():
                    with out.open("rb") as file:
                        return file.read(6) == b"\x93NUMPY"
            return False
        names = {*os.listdir(out)} - {*ZARR_DOCUMENTS}
        is_array = (out / ".zarray").exists()
        with suppress(OSError, ValueError, AttributeError):
            is_array = json.loads((out / "zarr.json").read_bytes()).get("node_type") == "array"
        if is_array:
            return all(map(_CHUNK_NAME.fullmatch, names))
        made = self.provenance()
        return made is not None and names <= {*made.get("arrays", _VERSION_1_ARRAYS)}

    def provenance(self) -> Provenance | None:
        if self.location.is_file():
            return zarr_provenance([system.attached_note(self.location) or b""])
        paths = (self.location / name for name in ("zarr.json", ".zattrs"))
        return zarr_provenance(path.read_bytes() for path in paths if path.is_file())

    def _existing_parent(self) -> Path:
        return next(parent for parent in self.location.parents if parent.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._existing_parent()).free

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._lock():
            with storage_errors(f"write to {quoted(self.partial)}"):
                _remove(self.partial / "incoming")
                if not self.work.exists():
                    self.discard_work()
                for name in ("incoming", "aside"):
                    (self.partial / name).mkdir(exist_ok=True)
            try:
                yield
            finally:
                if not self.work.exists():
                    shutil.rmtree(self.partial, ignore_errors=True)

    def _lock(self) -> FileIO:
        while True:
            with storage_errors(f"create {quoted(self.partial)}"):
                self.partial.mkdir(parents=True, exist_ok=True)
                lock = FileIO(self.partial / "lock", "a")
            if not system.try_lock(lock):
                lock.close()
                raise ResultExistsError(
                    f"another run is writing {self.name}: wait for it, or choose another out"
                )
            # The holder before us may have finished and removed the file that we locked.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock.fileno()), (self.partial / "lock").stat()):
                    return lock
            lock.close()

    def discard_work(self) -> None:
        with storage_errors(f"clear {quoted(self.partial)}"):
            if (self.partial / "journal").exists():
                (self.partial / "journal").unlink()
                system.sync_folder(self.partial)
            for path in (self.work, *(self.partial / "aside").glob("*")):
                _remove(path)

    def publish(self, overwrite: bool) -> None:
        """An old result is moved aside only now that the new one is whole, and deleted afterwards."""
        # Hours may have passed, in which someone may have put something there.
        self.require_replaceable(overwrite)
        with storage_errors(f"publish {self.name}"):
            if self.location.exists():
                _remove(self.partial / "replaced")
                self.location.rename(self.partial / "replaced")
            self.work.rename(self.location)
            system.sync_folder(self.location.parent)

    def tidy(self) -> None:
        if self.partial.is_dir() and not self.work.exists() and {*os.listdir(self.partial)} <= _OUR_NAMES:
            with suppress(BlockmmError), self.claimed():
                pass


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
