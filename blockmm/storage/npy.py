"""A result as a .npy file. Its header stays blank until it is sealed, so that NumPy refuses it unfinished."""

import io
import json
import os
from io import FileIO
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from blockmm import system
from blockmm.dtypes import Array
from blockmm.errors import storage_errors
from blockmm.geometry import Box
from blockmm.storage.destination import WHOLE, ArraySpec, Destination, StoredArray
from blockmm.storage.folder import Folder
from blockmm.storage.place import Provenance


def _header(spec: ArraySpec) -> bytes:
    header = io.BytesIO()
    fields = {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape.shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


class NpyArray(StoredArray):
    def __init__(self, spec: ArraySpec, place: Folder) -> None:
        super().__init__(spec)
        self._place, self._start = place, len(_header(spec))
        with storage_errors(f"write to {place.name}"), FileIO(place.work, "a") as file:
            file.truncate(self._offset(spec.shape.sides[0], 0))

    def _offset(self, row: int, column: int) -> int:
        return self._start + (row * self.spec.shape.sides[1] + column) * self.spec.dtype.itemsize

    def write(self, box: Box, values: Array) -> None:
        runs = np.ascontiguousarray(values, self.spec.dtype).view(np.uint8)
        with storage_errors(f"write to {self._place.name}"), FileIO(self._place.work, "r+") as file:
            for row, run in enumerate(
                runs.reshape(1, -1) if box.shape[1] == self.spec.shape.sides[1] else runs
            ):
                system.write_at(file, self._offset(box.rows.start + row, box.columns.start), run)
            os.fsync(file.fileno())

    def read(self, box: Box) -> Array:
        values = np.empty(box.shape, self.spec.dtype)
        with storage_errors(f"read {self._place.name}"), FileIO(self._place.work) as file:
            for row, run in zip(box.rows, values.view(np.uint8), strict=True):
                system.read_at(file, self._offset(row, box.columns.start), run)
        return values


class NpyDestination(Destination):
    place: Folder
    scratch_copies = 1

    def __init__(self, place: Folder) -> None:
        self.name, self.place, self.scratch = place.name, place, place.scratch

    @property
    def options(self) -> dict[str, Any]:
        return {"format": "npy"}

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        return NpyArray(spec, self.place)

    def seal(self, arrays: dict[str, StoredArray], provenance: Provenance) -> None:
        # The note must be small, so it leaves out what the inputs noted.
        note = {"blockmm": {key: value for key, value in provenance.items() if key != "inputs"}}
        system.attach_note(self.place.work, json.dumps(note).encode())
        with storage_errors(f"write to {self.name}"), FileIO(self.place.work, "r+") as file:
            file.write(_header(arrays[WHOLE].spec))
            os.fsync(file.fileno())

    def open(self, arrays: dict[str, StoredArray]) -> dict[str, Any]:
        return {WHOLE: np.load(self.place.location, mmap_mode="r")}
