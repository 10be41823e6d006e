"""A result on a file system: built under `<out>.partial`, and published by renaming."""

import fnmatch
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
import psutil

from blockmm.errors import BlockmmError, InputError, ResultExistsError, path_errors, quoted, storage_errors
from blockmm.store import old_formats
from blockmm.store.result_store import (
    LABELS_FILE,
    TABLE_ENDINGS,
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

_OUR_NAMES = {"lock", "journal", "result", "aside", "incoming", "replaced", "steps"}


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

    def read(self, key: str, part: slice = slice(None)) -> Array:
        start = part.start or 0
        with storage_errors(f"read {quoted(self.root / key)}"):
            return np.fromfile(
                self.root / key, np.uint8, -1 if part.stop is None else part.stop - start, offset=start
            )

    def sizes(self, keys: list[str]) -> dict[str, int]:
        with storage_errors(f"read {quoted(self.root)}"):
            return {key: path.stat().st_size for key in keys if (path := self.root / key).is_file()}

    def names(self) -> list[str]:
        found = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        return [path.relative_to(self.root).as_posix() for path in found if not system.is_litter(path.name)]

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
                system.flush(file.fileno())
            if is_new:
                system.sync_folder(self.path.parent)
                system.sync_folder(self.path.parent.parent)


class Folder(ResultStore):
    location: Path

    def __init__(self, out: Path) -> None:
        self.name = quoted(out)
        with path_errors(out, "out"):
            self.location = out.expanduser().resolve()
            if not self.location.name:
                raise InputError(f"{self.name} cannot hold a result: name a new file or folder")
            self.partial = self.location.with_name(self.location.name + ".partial")
            for path in (self.location, self.partial):
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.stat()
        self.work, self._replaced = self.partial / "result", self.partial / "replaced"
        self.result, self.scratch = _FolderFiles(self.work), _FolderFiles(self.partial / "aside")
        self.published, self.journal = _FolderFiles(self.location), _FileLog(self.partial / "journal")
        self._is_claimed = False

    def require_unrelated(self, inputs: Iterable[Path | str], patterns: Iterable[str] = ()) -> None:
        identity = self.location.exists() and system.file_identity(self.location)
        for path in (path.resolve() for path in inputs if isinstance(path, Path)):
            is_same_file = path.exists() and system.file_identity(path) == identity
            for ours in (self.location, self.partial):
                if is_same_file or path.is_relative_to(ours) or ours.is_relative_to(path):
                    raise InputError(
                        f"{self.name} is the input {quoted(path)}, holds it or lies within it: "
                        "choose another out"
                    )
        if any(_would_match(self.location, pattern) for pattern in patterns):
            raise InputError(
                f"{self.name} would be taken for a further shard of an input: choose another out"
            )

    def require_replaceable(self, overwrite: bool) -> None:
        parent, out = self._existing_parent(), self.location
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise InputError(f"{self.name} cannot be created: {quoted(parent)} is not a writable folder")
        if self.partial.exists() and not self._is_partial_ours():
            raise ResultExistsError(f"{quoted(self.partial)} is in the way, and is not blockmm's: move it")
        if out.exists() and str(out) in {mount.mountpoint for mount in psutil.disk_partitions(all=True)}:
            raise InputError(f"{self.name} is a mount point, which cannot be replaced: name a path within it")
        if out.is_dir() and not _entries(out):
            return
        if out.exists() and not self._holds_only_an_array():
            raise ResultExistsError(
                f"{self.name} holds something other than one array, which overwrite never replaces: "
                "choose another out"
            )
        if not overwrite and (out.exists() or self._is_between_renames):
            raise ResultExistsError(f"{self.name} already exists: pass overwrite (--overwrite) to replace it")

    @property
    def _is_between_renames(self) -> bool:
        return self._replaced.exists() and self.work.exists() and not self.location.exists()

    def _is_partial_ours(self) -> bool:
        """The lock, which stays empty, is the first thing in it and the last to go."""
        if not self.partial.is_dir() or not (names := _entries(self.partial)) <= _OUR_NAMES:
            return False
        lock, journal = self.partial / "lock", self.partial / "journal"
        has_lock = lock.is_file() and not lock.stat().st_size
        return not names or has_lock or (journal.is_file() and b'{"version":' in journal.read_bytes()[:32])

    def _holds_only_an_array(self) -> bool:
        out = self.location
        if not out.is_dir():
            with suppress(OSError):
                if out.is_file():
                    with out.open("rb") as file:
                        return file.read(6) == b"\x93NUMPY" or out.suffix.lower() in TABLE_ENDINGS
            return False
        names = _entries(out) - {*ZARR_DOCUMENTS, LABELS_FILE}
        is_array = (out / ".zarray").exists()
        with suppress(OSError, ValueError, AttributeError):
            is_array = json.loads((out / "zarr.json").read_bytes()).get("node_type") == "array"
        if is_array:
            return all(map(is_chunk, names))
        made = self.provenance()
        return made is not None and names <= {*made.get("arrays", old_formats.GROUP_MEMBERS)}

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
        if self._is_claimed:
            yield
            return
        with self._lock():
            with storage_errors(f"write to {quoted(self.partial)}"):
                self._put_back_the_old_result()
                _remove(self.partial / "incoming")
                if not self.work.exists():
                    self.discard_work()
                for name in ("incoming", "aside"):
                    (self.partial / name).mkdir(exist_ok=True)
            self._is_claimed = True
            try:
                yield
            finally:
                self._is_claimed = False
                self._clear_up()

    def _put_back_the_old_result(self) -> None:
        if self._is_between_renames:
            self._replaced.rename(self.location)

    def _clear_up(self) -> None:
        steps = self.partial / "steps"
        with suppress(OSError):
            _remove(self.partial / "incoming")
            if not self.work.exists() and not (steps.exists() and _entries(steps)):
                for path in sorted(self.partial.iterdir(), key=lambda path: path.name == "lock"):
                    _remove(path)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        path = self.partial / "lock"
        with ExitStack() as held:
            while True:
                with storage_errors(f"create {quoted(self.partial)}"):
                    self.partial.mkdir(parents=True, exist_ok=True)
                    lock = held.enter_context(FileIO(path, "a"))
                try:
                    held.enter_context(system.locked(lock, wait=False))
                except BlockingIOError:
                    raise ResultExistsError(
                        f"another run is writing {self.name}: wait for it, or choose another out"
                    ) from None
                # The holder before us may have finished and removed the file that we locked.
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                        break
                held.close()
            try:
                yield
            finally:
                # NFS keeps a file while it is open, so the folder can go only after the lock is closed.
                held.close()
                with suppress(OSError):
                    self.partial.rmdir()

    def inner(self, label: str, *, is_lasting: bool) -> Path:
        return self.partial / ("steps" if is_lasting else "incoming") / label

    def discard_steps(self) -> None:
        shutil.rmtree(self.partial / "steps", ignore_errors=True)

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
            try:
                if self.location.exists():
                    _remove(self._replaced)
                    self.location.rename(self._replaced)
                self.work.rename(self.location)
            finally:
                self._put_back_the_old_result()
            system.sync_folder(self.location.parent)
        self.discard_steps()

    def remove(self) -> None:
        for path in (self.location, self.partial):
            shutil.rmtree(path, ignore_errors=True)

    def tidy(self) -> None:
        if not self.work.exists() and self._is_partial_ours():
            with suppress(BlockmmError), self.claimed():
                self.discard_steps()


def _entries(folder: Path) -> set[str]:
    return {name for name in os.listdir(folder) if not system.is_litter(name)}


def _would_match(path: Path, pattern: str) -> bool:
    """Whether `glob` would find `path`, if that existed."""
    if path.name.startswith("."):
        return False
    if "**" in pattern:
        root, _, rest = pattern.partition("**")
        is_beneath = any(map(path.is_relative_to, map(os.path.realpath, glob.glob(root))))
        return is_beneath and fnmatch.fnmatchcase(path.name, os.path.basename(rest) or "*")
    folders, name = os.path.split(pattern)
    return fnmatch.fnmatchcase(path.name, name) and str(path.parent) in map(
        os.path.realpath, glob.glob(folders)
    )


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
