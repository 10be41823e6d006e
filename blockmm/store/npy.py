"""Stores a result as one .npy file.

Threads and hosts write their rectangles straight into the file. Its header stays blank until the end, so
that NumPy refuses to open it unfinished.

A manifest lists the written files with their sizes and checksums, so that a resumed run can check them. A
provenance is the record of how a result was made.
"""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import FileIO
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib import format as npy_format

from blockmm.errors import log, storage_errors
from blockmm.formats.npy import LABELS_MARK
from blockmm.formats.raw import file_fingerprint
from blockmm.matrix.labels import Sides
from blockmm.matrix.stored_labels import describe_labels, encode_labels, outline_labels
from blockmm.store.destination import WHOLE, ArraySpec, Destination, StoredArray
from blockmm.store.folder import Folder
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.store.result_store import Files, Provenance
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut_on_grid, within


def _header(spec: ArraySpec) -> bytes:
    """Return the .npy header of an array. The data begins right after it."""
    header = io.BytesIO()
    fields = {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape.shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


class _Extent(NamedTuple):
    """Where a rectangle lies in the file: in evenly spaced runs of bytes, one for each of its rows."""

    offset: int  # of the first run
    run_count: int
    run_bytes: int
    pitch: int  # from the start of one run to the start of the next

    @classmethod
    def of(cls, spec: ArraySpec, box: Box) -> Self:
        item_bytes = spec.dtype.itemsize
        width = spec.shape.sides[1]
        offset = len(_header(spec)) + (box.rows.start * width + box.columns.start) * item_bytes
        if len(box.columns) == width:
            # Whole rows follow each other without a gap.
            return cls(offset, 1, box.area * item_bytes, 0)
        return cls(offset, len(box.rows), len(box.columns) * item_bytes, width * item_bytes)

    @classmethod
    def parse(cls, key: str) -> Self:
        return cls(*map(int, key.split()))

    @property
    def key(self) -> str:
        """The name under which journals list this extent, and so part of the stored format."""
        return f"{self.offset} {self.run_count} {self.run_bytes} {self.pitch}"

    @property
    def nbytes(self) -> int:
        return self.run_count * self.run_bytes

    @property
    def end(self) -> int:
        return self.offset + (self.run_count - 1) * self.pitch + self.run_bytes


class _ExtentFiles(Files):
    """Presents each extent of the unpublished file as a file of its own, so that a manifest can check it."""

    def __init__(self, folder: Folder, is_shared: bool = False) -> None:
        self._folder = folder
        # A shared file is one that other hosts write to as well.
        self._is_shared = is_shared

    @contextmanager
    def opened_for_writing(self) -> Iterator[FileIO]:
        """Open the whole file, and make what was written durable afterwards."""
        # NFS extends each write to whole pages, so hosts take turns. Taking the lock also drops stale pages.
        with (
            storage_errors(f"write to {self._folder.name}"),
            FileIO(self._folder.unpublished_path, "r+") as file,
            system.locked(file, wait=True) if self._is_shared else nullcontext(),
        ):
            yield file
            system.flush(file.fileno())

    def write(self, key: str, data: Array) -> None:
        extent = _Extent.parse(key)
        with self.opened_for_writing() as file:
            for index, run in enumerate(data.reshape(extent.run_count, -1)):
                system.write_at(file, extent.offset + index * extent.pitch, run)

    def read(self, key: str, part: slice = slice(None)) -> Array:
        extent = _Extent.parse(key)
        wanted = range(extent.nbytes)[part]
        data = np.empty(len(wanted), np.uint8)
        with storage_errors(f"read {self._folder.name}"), FileIO(self._folder.unpublished_path) as file:
            for piece in cut_on_grid(wanted, max(1, extent.run_bytes)):
                run, offset_in_run = divmod(piece.start, extent.run_bytes)
                offset = extent.offset + run * extent.pitch + offset_in_run
                system.read_at(file, offset, data[within(piece, wanted)])
        return data

    def sizes(self, keys: list[str]) -> dict[str, int]:
        """Count an extent as missing if the file ends before it does."""
        path = self._folder.unpublished_path
        file_size = path.stat().st_size if path.is_file() else 0
        extents = {key: _Extent.parse(key) for key in keys}
        return {key: extent.nbytes for key, extent in extents.items() if extent.end <= file_size}

    def names(self) -> list[str]:
        """Return nothing, since the file does not show which extents have been written."""
        return []

    def remove(self, key: str) -> None:
        """Do nothing, since an extent is simply written over."""


class NpyArray(StoredArray):
    """The one array of a .npy result. Creating it gives the file its full size."""

    def __init__(self, spec: ArraySpec, folder: Folder) -> None:
        super().__init__(spec)
        self._extents = _ExtentFiles(folder, spec.is_shared)
        size = len(_header(spec)) + Box.of(spec.shape.sides).area * spec.dtype.itemsize
        with storage_errors(f"write to {folder.name}"), FileIO(folder.unpublished_path, "a") as file:
            if file.tell() != size:
                file.truncate(size)
            if spec.is_shared and not _can_be_locked(file):
                log.warning(
                    "%s is written by several workers without locks: on NFS, store it as zarr", folder.name
                )

    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        key = _Extent.of(self.spec, box).key
        data = np.ascontiguousarray(values, self.spec.dtype).reshape(-1).view(np.uint8)
        self._extents.write(key, data)
        return [manifest_entry_for(key, data, self.spec.checksums)]

    def read(self, box: Box) -> Array:
        data = self._extents.read(_Extent.of(self.spec, box).key)
        return data.view(self.spec.dtype).reshape(box.shape)


def _can_be_locked(file: FileIO) -> bool:
    with system.locked(file, wait=True) as has_lock:
        return has_lock


def attach_provenance(path: Path, provenance: Provenance) -> None:
    """Record how a single file was made in an extended attribute, where the file system has those."""
    # An attribute must be small, so it leaves out the notes on the inputs.
    note = {key: value for key, value in provenance.items() if key != "inputs"}
    # It belongs to the inode, and so outlives an np.save onto the same name. The fingerprint reveals that.
    note["stored"] = file_fingerprint(path)
    system.attach_note(path, json.dumps({"blockmm": note}).encode())


class NpyDestination(Destination):
    """Lays a result's one array out as a .npy file. Labels follow the data, where NumPy ignores them."""

    result_store: Folder
    scratch_copies = 1  # a rectangle may be copied once, to make it contiguous for writing

    def __init__(self, result_store: Folder) -> None:
        self.name = result_store.name
        self.result_store = result_store
        self.scratch = result_store.scratch

    @property
    def options(self) -> dict[str, Any]:
        return {"format": "npy"}

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        return NpyArray(spec, self.result_store)

    @property
    def array_files(self) -> Files:
        return _ExtentFiles(self.result_store)

    def expected_files(self, name: str, spec: ArraySpec, box: Box) -> list[ManifestEntry]:
        extent = _Extent.of(spec, box)
        return [ManifestEntry(extent.key, is_scratch=False, size=extent.nbytes)]

    def finalize(
        self,
        arrays: dict[str, StoredArray],
        provenance: Provenance,
        manifest: list[ManifestEntry],
        labels: Sides,
    ) -> None:
        """Append any labels, write the header that lets the file open, and attach the provenance."""
        spec = arrays[WHOLE].spec
        with _ExtentFiles(self.result_store, spec.is_shared).opened_for_writing() as file:
            description = describe_labels(labels)
            if provenance.get("nan_is_missing"):
                # This must survive a plain copy, which the provenance does not.
                description = (description or {"sides": outline_labels(labels)}) | {"nan_is_missing": True}
            if description:
                # The summary tells which sides have labels, so that a reader need not load them to know.
                summary = json.dumps(description | {"kept": spec.shape.kept}).encode()
                for piece in chain([LABELS_MARK + summary + b"\n"], encode_labels(labels)):
                    system.write_at(file, file.seek(0, io.SEEK_END), np.frombuffer(piece, np.uint8))
                file.seek(0)
            file.write(_header(spec))
        attach_provenance(self.result_store.unpublished_path, provenance)

    def is_intact(self, provenance: Provenance) -> bool:
        """Tell whether the file still has the fingerprint that `attach_provenance` recorded."""
        return bool(provenance["stored"] == file_fingerprint(self.result_store.location))

    def open(self, arrays: dict[str, StoredArray]) -> dict[str, Any]:
        return {WHOLE: np.load(self.result_store.location, mmap_mode="r")}
