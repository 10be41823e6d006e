"""Stores a result on a file system, so that a crash at any moment leaves `out` whole or absent.

The result is built under `<out>.partial`, and published by renaming it. That folder holds:

    lock       empty, and locked while a run lives
    journal    the record of finished work
    result     the unpublished result
    aside/     scratch files
    incoming/  files that are being written, and a run's temporary files
    steps/     the results of a job's steps
    replaced   the old result, while the new one takes its place

`ResultStore`, `Files` and `Log` state the contract of each method. A run *claims* the result by taking the
lock. A job's *steps* are its intermediate products, and *provenance* is a result's record of how it was made.
"""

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

_NAMES_IN_PARTIAL = {"lock", "journal", "result", "aside", "incoming", "replaced", "steps"}
_NPY_MAGIC = b"\x93NUMPY"


@dataclass(frozen=True)
class _FolderFiles(Files):
    """The files under one folder. Each is written in `incoming/` first, and renamed once it is durable."""

    root: Path

    def write(self, key: str, data: Array) -> None:
        with self._incoming(key) as path:
            system.write_durably(path, data)

    def write_pieces(self, key: str, pieces: Iterable[bytes]) -> None:
        with self._incoming(key) as path, path.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            system.flush(file.fileno())

    @contextmanager
    def _incoming(self, key: str) -> Iterator[Path]:
        """Give a temporary path to write, and rename it to `key` afterwards."""
        incoming = self.root.with_name("incoming") / uuid.uuid4().hex
        path = self.root / key
        with storage_errors(f"write to {quoted(self.root.parent)}"):
            try:
                yield incoming
                path.parent.mkdir(exist_ok=True)
                incoming.replace(path)
            finally:
                incoming.unlink(missing_ok=True)
            system.sync_folder(path.parent)

    def read(self, key: str, part: slice = slice(None)) -> Array:
        start = part.start or 0
        count = -1 if part.stop is None else part.stop - start
        with storage_errors(f"read {quoted(self.root / key)}"):
            return np.fromfile(self.root / key, np.uint8, count, offset=start)

    def sizes(self, keys: list[str]) -> dict[str, int]:
        with storage_errors(f"read {quoted(self.root)}"):
            return {key: path.stat().st_size for key in keys if (path := self.root / key).is_file()}

    def names(self) -> list[str]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        return [path.relative_to(self.root).as_posix() for path in paths if not system.is_litter(path.name)]

    def remove(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)


@dataclass(frozen=True)
class _JournalFile(Log):
    """The journal as one file, which lies beside the unpublished result."""

    path: Path

    def read(self) -> bytes:
        # The journal describes the unpublished result. Once that has been renamed to `out`, it is void.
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
                # The names of the journal and of `<out>.partial` must be durable too.
                system.sync_folder(self.path.parent)
                system.sync_folder(self.path.parent.parent)


class Folder(ResultStore):
    """A result store on a file system. The result itself may be a zarr folder or a single file."""

    location: Path

    def __init__(self, out: Path) -> None:
        self.name = quoted(out)
        with path_errors(out, "out"):
            self.location = out.expanduser().resolve()
            if not self.location.name:
                raise InputError(f"{self.name} cannot hold a result: name a new file or folder")
            self._partial = self.location.with_name(self.location.name + ".partial")
            # Looking both paths up now turns a name that is too long, or a loop of links, into a refusal.
            for path in (self.location, self._partial):
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.stat()
        self.unpublished_path = self._partial / "result"
        self.unpublished = _FolderFiles(self.unpublished_path)
        self.published = _FolderFiles(self.location)
        self.scratch = _FolderFiles(self._partial / "aside")
        self.journal = _JournalFile(self._partial / "journal")
        self._replaced = self._partial / "replaced"
        self._is_claimed = False

    def require_unrelated(self, inputs: Iterable[Path | str], patterns: Iterable[str] = ()) -> None:
        """Refuse an `out` that is an input, holds one, lies within one, or would match an input's glob."""
        own_identity = self.location.exists() and system.file_identity(self.location)
        input_paths = [location.resolve() for location in inputs if isinstance(location, Path)]
        for path in input_paths:
            is_same_file = path.exists() and system.file_identity(path) == own_identity
            is_nested = any(
                path.is_relative_to(own) or own.is_relative_to(path) for own in (self.location, self._partial)
            )
            if is_same_file or is_nested:
                raise InputError(
                    f"{self.name} is the input {quoted(path)}, holds it or lies within it: choose another out"
                )
        if any(_would_match(self.location, pattern) for pattern in patterns):
            raise InputError(
                f"{self.name} would be taken for a further shard of an input: choose another out"
            )

    def require_replaceable(self, overwrite: bool) -> None:
        """Refuse an `out` that cannot be written, or that holds something which must not be lost.

        An empty folder may always be replaced, a lone result only with `overwrite`, and anything else never.
        """
        out = self.location
        parent = self._nearest_existing_parent()
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise InputError(f"{self.name} cannot be created: {quoted(parent)} is not a writable folder")
        if self._partial.exists() and not self._is_partial_ours():
            raise ResultExistsError(f"{quoted(self._partial)} is in the way, and is not blockmm's: move it")
        if out.exists() and str(out) in {mount.mountpoint for mount in psutil.disk_partitions(all=True)}:
            raise InputError(f"{self.name} is a mount point, which cannot be replaced: name a path within it")
        if out.is_dir() and not _entries(out):
            return
        if out.exists() and not self._holds_only_a_result():
            raise ResultExistsError(
                f"{self.name} holds something other than one array, which overwrite never replaces: "
                "choose another out"
            )
        if not overwrite and (out.exists() or self._is_between_renames()):
            raise ResultExistsError(
                f"{self.name} already exists, and is not known to come from these inputs and options: "
                "pass overwrite=True (--overwrite) to replace it"
            )

    def _is_between_renames(self) -> bool:
        """Tell whether `publish` has moved the old result away, and not yet put the new one in its place."""
        return self._replaced.exists() and self.unpublished_path.exists() and not self.location.exists()

    def _is_partial_ours(self) -> bool:
        """Tell whether blockmm made `<out>.partial`, as opposed to a user who chose the same name.

        The empty lock file marks it, since that is the first thing to be created and the last to be removed.
        """
        if not self._partial.is_dir():
            return False
        names = _entries(self._partial)
        if not names <= _NAMES_IN_PARTIAL:
            return False
        lock = self._partial / "lock"
        if not names or (lock.is_file() and not lock.stat().st_size):
            return True
        journal = self._partial / "journal"
        # Without the lock file, a journal that begins as blockmm's do is proof enough.
        return journal.is_file() and b'{"version":' in journal.read_bytes()[:32]

    def _holds_only_a_result(self) -> bool:
        """Tell whether `out` is one array, one table or a group of blockmm's, with nothing else in it."""
        out = self.location
        if not out.is_dir():
            return _is_npy_or_table(out)
        names = _entries(out) - {*ZARR_DOCUMENTS, LABELS_FILE}
        if _is_zarr_array(out):
            return all(map(is_chunk, names))
        provenance = self.provenance()
        return provenance is not None and names <= set(provenance.get("arrays", old_formats.GROUP_MEMBERS))

    def provenance(self) -> Provenance | None:
        """Read it from a zarr result's attributes, or from a single file's extended attribute."""
        if self.location.is_file():
            return zarr_provenance([system.attached_note(self.location) or b""])
        paths = (self.location / name for name in ("zarr.json", ".zattrs"))
        return zarr_provenance(path.read_bytes() for path in paths if path.is_file())

    def _nearest_existing_parent(self) -> Path:
        return next(parent for parent in self.location.parents if parent.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_existing_parent()).free

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the lock, with `<out>.partial` ready for work. A claim within a claim does nothing."""
        if self._is_claimed:
            yield
            return
        with self._locked():
            self._prepare_partial()
            self._is_claimed = True
            try:
                yield
            finally:
                self._is_claimed = False
                self._clear_partial_unless_needed()

    def _prepare_partial(self) -> None:
        """Undo what a killed run left half done, and create the folders that a run writes to."""
        with storage_errors(f"write to {quoted(self._partial)}"):
            self._put_back_old_result()
            _remove(self._partial / "incoming")
            if not self.unpublished_path.exists():
                self.discard_work()
            for name in ("incoming", "aside"):
                (self._partial / name).mkdir(exist_ok=True)

    def _put_back_old_result(self) -> None:
        """Return the old result to `out`, if `publish` was interrupted between its two renames."""
        if self._is_between_renames():
            self._replaced.rename(self.location)

    def _clear_partial_unless_needed(self) -> None:
        """Remove the temporary files, and everything else too if there is no work to resume."""
        steps = self._partial / "steps"
        with suppress(OSError):
            _remove(self._partial / "incoming")
            has_steps = steps.exists() and _entries(steps)
            if has_steps or self.unpublished_path.exists():
                return
            # The lock goes last, since it marks the folder as blockmm's.
            for path in sorted(self._partial.iterdir(), key=lambda path: path.name == "lock"):
                _remove(path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock in `<out>.partial`, and afterwards remove that folder if it is empty."""
        with ExitStack() as held:
            while not self._take_lock(held):
                held.close()
            try:
                yield
            finally:
                # NFS keeps a file while it is open, so the folder can go only after the lock is closed.
                held.close()
                with suppress(OSError):
                    self._partial.rmdir()

    def _take_lock(self, held: ExitStack) -> bool:
        """Lock the lock file until `held` is closed, and tell whether that file still has its name.

        It has not if the previous holder finished and removed it meanwhile. Then the lock excludes nobody.
        """
        path = self._partial / "lock"
        with storage_errors(f"create {quoted(self._partial)}"):
            self._partial.mkdir(parents=True, exist_ok=True)
            try:
                lock = held.enter_context(FileIO(path, "a"))
            except FileNotFoundError:
                return False  # The previous holder has just removed the folder.
        try:
            held.enter_context(system.locked(lock, wait=False))
        except BlockingIOError:
            raise ResultExistsError(
                f"another run is writing {self.name}: wait for it, or choose another out"
            ) from None
        try:
            return os.path.samestat(os.fstat(lock.fileno()), path.stat())
        except FileNotFoundError:
            return False

    def step_location(self, label: str) -> Path:
        return self._partial / "steps" / label

    def temporary_location(self, label: str) -> Path:
        return self._partial / "incoming" / label

    def discard_steps(self) -> None:
        shutil.rmtree(self._partial / "steps", ignore_errors=True)

    def discard_work(self) -> None:
        """Remove the journal, the unpublished result and the scratch files. The steps' results stay."""
        journal = self._partial / "journal"
        with storage_errors(f"clear {quoted(self._partial)}"):
            # The journal goes first, so that no record outlives its files.
            if journal.exists():
                journal.unlink()
                system.sync_folder(self._partial)
            for path in (self.unpublished_path, *(self._partial / "aside").glob("*")):
                _remove(path)

    def publish(self, overwrite: bool) -> None:
        """Rename the new result to `out`. An old one is moved away only now, and deleted with the claim."""
        # Hours may have passed since the first check, in which someone may have put something at `out`.
        self.require_replaceable(overwrite)
        with storage_errors(f"publish {self.name}"):
            try:
                if self.location.exists():
                    _remove(self._replaced)
                    self.location.rename(self._replaced)
                self.unpublished_path.rename(self.location)
            finally:
                self._put_back_old_result()
            system.sync_folder(self.location.parent)
        self.discard_steps()

    def remove(self) -> None:
        for path in (self.location, self._partial):
            shutil.rmtree(path, ignore_errors=True)

    def tidy(self) -> None:
        """Remove an `<out>.partial` with no unpublished result, as a kill just after publishing leaves."""
        if not self.unpublished_path.exists() and self._is_partial_ours():
            # Releasing the claim removes the rest. If another run holds it, that run tidies up.
            with suppress(BlockmmError), self.claimed():
                self.discard_steps()


def _entries(folder: Path) -> set[str]:
    """Return the names in a folder, except those that file managers leave behind."""
    return {name for name in os.listdir(folder) if not system.is_litter(name)}


def _is_npy_or_table(path: Path) -> bool:
    """Tell whether a path is a .npy file, by its first bytes, or a table, by its name."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_NPY_MAGIC)) == _NPY_MAGIC or path.suffix.lower() in TABLE_ENDINGS
    except OSError:
        return False


def _is_zarr_array(folder: Path) -> bool:
    """Tell whether a folder is a zarr array of format 3, or else of format 2, and not a group."""
    try:
        return bool(json.loads((folder / "zarr.json").read_bytes()).get("node_type") == "array")
    except (OSError, ValueError, AttributeError):
        return (folder / ".zarray").exists()


def _would_match(path: Path, pattern: str) -> bool:
    """Tell whether a glob pattern would find `path`, if that existed."""
    if path.name.startswith("."):  # Wildcards pass over hidden files.
        return False
    if "**" in pattern:
        # "**" stands for any folders, so only what precedes it and the last name are compared.
        root_pattern, _, rest = pattern.partition("**")
        name_pattern = os.path.basename(rest) or "*"
        is_in_folder = any(path.is_relative_to(root) for root in _real_matches(root_pattern))
    else:
        folder_pattern, name_pattern = os.path.split(pattern)
        is_in_folder = str(path.parent) in _real_matches(folder_pattern)
    return is_in_folder and fnmatch.fnmatchcase(path.name, name_pattern)


def _real_matches(pattern: str) -> list[str]:
    return [os.path.realpath(match) for match in glob.glob(pattern)]


def _remove(path: Path) -> None:
    """Remove a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
