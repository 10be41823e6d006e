"""A result as a .npy file. Its header stays blank until it is sealed, so that NumPy refuses it unfinished."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from blockmm.errors import log, storage_errors
from blockmm.formats.npy import LABELS_MARK
from blockmm.formats.raw import file_fingerprint
from blockmm.matrix.labels import Sides, encoded, outline
from blockmm.store.destination import WHOLE, ArraySpec, Destination, StoredArray
from blockmm.store.folder import Folder
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.store.result_store import Files, Provenance
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut_on_grid, within


def _header(spec: ArraySpec) -> bytes:
    header = io.BytesIO()
    fields = {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape.shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _key(spec: ArraySpec, box: Box) -> str:
    """A box as the offset of its first run, and the number, length and spacing of its runs."""
    item, width = spec.dtype.itemsize, spec.shape.sides[1]
    start = len(_header(spec)) + (box.rows.start * width + box.columns.start) * item
    if len(box.columns) == width:
        return f"{start} 1 {box.area * item} 0"
    return f"{start} {len(box.rows)} {len(box.columns) * item} {width * item}"


class _Boxes(Files):
    """The unfinished file, whose boxes stand for files."""

    def __init__(self, result_store: Folder, is_shared: bool = False) -> None:
        self._result_store, self._is_shared = result_store, is_shared

    @contextmanager
    def opened(self) -> Iterator[FileIO]:
        # NFS extends each write to whole pages, so hosts take turns. Taking the lock also drops stale pages.
        with (
            storage_errors(f"write to {self._result_store.name}"),
            FileIO(self._result_store.work, "r+") as file,
            system.locked(file, wait=True) if self._is_shared else nullcontext(),
        ):
            yield file
            system.flush(file.fileno())

    def write(self, key: str, data: Array) -> None:
        start, count, _, spacing = map(int, key.split())
        with self.opened() as file:
            for index, run in enumerate(data.reshape(count, -1)):
                system.write_at(file, start + index * spacing, run)

    def read(self, key: str, part: slice = slice(None)) -> Array:
        start, count, length, spacing = map(int, key.split())
        wanted = range(count * length)[part]
        data = np.empty(len(wanted), np.uint8)
        with storage_errors(f"read {self._result_store.name}"), FileIO(self._result_store.work) as file:
            for run in cut_on_grid(wanted, max(1, length)):
                system.read_at(
                    file,
                    start + run.start // length * spacing + run.start % length,
                    data[within(run, wanted)],
                )
        return data

    def sizes(self, keys: list[str]) -> dict[str, int]:
        end = self._result_store.work.stat().st_size if self._result_store.work.is_file() else 0
        boxes = {key: [*map(int, key.split())] for key in keys}
        return {
            key: count * length
            for key, (start, count, length, spacing) in boxes.items()
            if start + (count - 1) * spacing + length <= end
        }

    def names(self) -> list[str]:
        return []

    def remove(self, key: str) -> None:
        pass


class NpyArray(StoredArray):
    def __init__(self, spec: ArraySpec, result_store: Folder) -> None:
        super().__init__(spec)
        self.boxes = _Boxes(result_store, spec.is_shared)
        size = len(_header(spec)) + Box.of(spec.shape.sides).area * spec.dtype.itemsize
        with storage_errors(f"write to {result_store.name}"), FileIO(result_store.work, "a") as file:
            if file.tell() != size:
                file.truncate(size)
            with system.locked(file, wait=True) if spec.is_shared else nullcontext(True) as has_locks:
                if not has_locks:
                    log.warning(
                        "%s is written by several workers without locks: on NFS, store it as zarr",
                        result_store.name,
                    )

    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        key, data = (
            _key(self.spec, box),
            np.ascontiguousarray(values, self.spec.dtype).reshape(-1).view(np.uint8),
        )
        self.boxes.write(key, data)
        return [manifest_entry_for(key, data, self.spec.checksums)]

    def read(self, box: Box) -> Array:
        return self.boxes.read(_key(self.spec, box)).view(self.spec.dtype).reshape(box.shape)


def attach_provenance(path: Path, provenance: Provenance) -> None:
    # The note must be small, so it leaves out what the inputs noted. It belongs to the inode, and so
    # outlives np.save onto the same name: the fingerprint tells.
    note = {key: value for key, value in provenance.items() if key != "inputs"} | {
        "stored": file_fingerprint(path)
    }
    system.attach_note(path, json.dumps({"blockmm": note}).encode())


class NpyDestination(Destination):
    result_store: Folder
    scratch_copies = 1

    def __init__(self, result_store: Folder) -> None:
        self.name, self.result_store, self.scratch = result_store.name, result_store, result_store.scratch

    @property
    def options(self) -> dict[str, Any]:
        return {"format": "npy"}

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        return NpyArray(spec, self.result_store)

    @property
    def written(self) -> Files:
        return _Boxes(self.result_store)

    def expected(self, name: str, spec: ArraySpec, box: Box) -> list[ManifestEntry]:
        return [ManifestEntry(_key(spec, box), False, box.area * spec.dtype.itemsize)]

    def finalize(
        self,
        arrays: dict[str, StoredArray],
        provenance: Provenance,
        manifest: list[ManifestEntry],
        labels: Sides,
    ) -> None:
        spec = arrays[WHOLE].spec
        with _Boxes(self.result_store, spec.is_shared).opened() as file:
            if content := encoded(labels):
                note = json.dumps({"sides": outline(labels), "kept": spec.shape.kept}).encode()
                trailer = np.frombuffer(LABELS_MARK + note + b"\n" + content, np.uint8)
                system.write_at(file, file.seek(0, io.SEEK_END), trailer)
                file.seek(0)
            file.write(_header(spec))
        attach_provenance(self.result_store.work, provenance)

    def is_intact(self, provenance: Provenance) -> bool:
        return bool(provenance["stored"] == file_fingerprint(self.result_store.location))

    def open(self, arrays: dict[str, StoredArray]) -> dict[str, Any]:
        return {WHOLE: np.load(self.result_store.location, mmap_mode="r")}
