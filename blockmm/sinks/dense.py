"""The whole product: as a zarr array, a .npy file, or an array in memory."""

import io
import json
import math
import os
from io import FileIO
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.lib import format as npy_format

from blockmm import system
from blockmm.arrays import await_caller, copy_into
from blockmm.dtypes import Array, DType
from blockmm.errors import storage_errors
from blockmm.geometry import Box, round_up
from blockmm.planning.problem import Output
from blockmm.sinks.base import DenseSink
from blockmm.sinks.folder import Folder
from blockmm.sinks.place import MemoryPlace, Place, Provenance
from blockmm.sinks.zarr_array import Encoding, ZarrArray

T = TypeVar("T")


class ResultShape(NamedTuple):
    """The sides of C, and which of them the result keeps: a vector operand's side is dropped."""

    sides: tuple[int, int]
    kept: tuple[bool, bool] = (True, True)

    def squeeze(self, pair: tuple[T, T]) -> tuple[T, ...]:
        return tuple(item for item, is_kept in zip(pair, self.kept, strict=True) if is_kept)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.squeeze(self.sides)


class ZarrSink(DenseSink):
    def __init__(
        self,
        place: Place,
        shape: ResultShape,
        dtype: DType,
        encoding: Encoding,
        chunks: tuple[int, int] | None,
    ) -> None:
        self.place, self.dtype = place, dtype
        self._shape, self._encoding, self._asked_chunks = shape, encoding, chunks
        if chunks:
            encoding.require_chunk_fits(math.prod(chunks) * dtype.itemsize)

    @property
    def output(self) -> Output:
        copies = self._encoding.scratch_copies + (not isinstance(self.place, Folder))
        return Output(self.dtype.itemsize, True, copies * self.dtype.itemsize, self._asked_chunks)

    @property
    def form(self) -> dict[str, Any]:
        chunks = self._asked_chunks and list(self._asked_chunks)
        return {"format": "zarr", "chunks": chunks, **self._encoding.form}

    def stored_bytes(self, chunks: tuple[int, int]) -> int:
        return math.prod(map(round_up, self._shape.sides, chunks)) * self.dtype.itemsize

    def start(self, chunks: tuple[int, int]) -> None:
        super().start(chunks)
        self._array = ZarrArray(self.place, "", self.dtype, self._shape.squeeze(chunks), self._encoding)
        self.place.create_folders([""])

    def _index(self, chunk: Box) -> tuple[int, ...]:
        return self._shape.squeeze(
            (chunk.rows.start // self.chunks[0], chunk.columns.start // self.chunks[1])
        )

    def put(self, box: Box, parts: tuple[Array, ...]) -> None:
        for chunk in box.cut_on_grid(self.chunks):
            values = parts[0][chunk.within(box)]
            self._array.write_chunk(self._index(chunk), values.reshape(self._shape.squeeze(chunk.shape)))

    def read(self, box: Box) -> Array:
        values = self._array.read_chunk(self._index(box)).reshape(self.chunks)
        top, left = box.rows.start % self.chunks[0], box.columns.start % self.chunks[1]
        return values[top : top + len(box.rows), left : left + len(box.columns)]

    def seal(self, provenance: Provenance) -> None:
        dimensions = self._shape.squeeze(("row", "column"))
        self._array.write_metadata(self._shape.shape, dimensions, {"blockmm": provenance})

    def open(self) -> Any:
        import zarr

        return zarr.open_array(self.place.store(), mode="r", zarr_format=self._encoding.zarr_format)  # type: ignore[arg-type]


class NpySink(DenseSink):
    """Its header stays blank until it is sealed, so that NumPy refuses the unfinished file."""

    place: Folder

    def __init__(self, place: Folder, shape: ResultShape, dtype: DType) -> None:
        self.place, self.dtype, self._shape = place, dtype, shape
        header = io.BytesIO()
        npy_format.write_array_header_1_0(
            header, {"descr": dtype.str, "fortran_order": False, "shape": shape.shape}
        )
        self._header = header.getvalue()

    @property
    def output(self) -> Output:
        return Output(self.dtype.itemsize, True, self.dtype.itemsize)

    @property
    def form(self) -> dict[str, Any]:
        return {"format": "npy"}

    def stored_bytes(self, chunks: tuple[int, int]) -> int:
        return self._offset(self._shape.sides[0], 0)

    def _offset(self, row: int, column: int) -> int:
        return len(self._header) + (row * self._shape.sides[1] + column) * self.dtype.itemsize

    def start(self, chunks: tuple[int, int]) -> None:
        super().start(chunks)
        with storage_errors(f"write to {self.place.name}"), FileIO(self.place.work, "a") as file:
            file.truncate(self.stored_bytes(chunks))

    def put(self, box: Box, parts: tuple[Array, ...]) -> None:
        runs = np.ascontiguousarray(parts[0], self.dtype).view(np.uint8)
        with storage_errors(f"write to {self.place.name}"), FileIO(self.place.work, "r+") as file:
            for row, run in enumerate(runs.reshape(1, -1) if box.shape[1] == self._shape.sides[1] else runs):
                system.write_at(file, self._offset(box.rows.start + row, box.columns.start), run)
            os.fsync(file.fileno())

    def read(self, box: Box) -> Array:
        values = np.empty(box.shape, self.dtype)
        with storage_errors(f"read {self.place.name}"), FileIO(self.place.work) as file:
            for row, run in zip(box.rows, values.view(np.uint8), strict=True):
                system.read_at(file, self._offset(row, box.columns.start), run)
        return values

    def seal(self, provenance: Provenance) -> None:
        # The note must be small, so it leaves out what the inputs noted.
        note = {"blockmm": {key: value for key, value in provenance.items() if key != "inputs"}}
        system.attach_note(self.place.work, json.dumps(note).encode())
        with storage_errors(f"write to {self.place.name}"), FileIO(self.place.work, "r+") as file:
            file.write(self._header)
            os.fsync(file.fileno())

    def open(self) -> Any:
        return np.load(self.place.location, mmap_mode="r")


class ArraySink(DenseSink):
    """The caller's array or tensor, or else a new array."""

    def __init__(self, shape: ResultShape, dtype: DType, target: Any = None) -> None:
        self.place, self.dtype = MemoryPlace(), dtype
        self._shape, self._target = shape, target
        self._new_bytes = math.prod(shape.sides) * dtype.itemsize if target is None else 0

    @property
    def output(self) -> Output:
        is_tensor = self._target is not None and not isinstance(self._target, np.ndarray)
        return Output(self.dtype.itemsize, False, self.dtype.itemsize * is_tensor)

    @property
    def reserved_bytes(self) -> int:
        return self._new_bytes

    def stored_bytes(self, chunks: tuple[int, int]) -> int:
        return 0

    def start(self, chunks: tuple[int, int]) -> None:
        super().start(chunks)
        if self._target is None:
            self._target = np.empty(self._shape.shape, self.dtype)
        elif isinstance(self._target, torch.Tensor):
            await_caller(self._target)

    def _part(self, box: Box) -> Any:
        return self._target[(*self._shape.squeeze(box.slices), ...)]

    def put(self, box: Box, parts: tuple[Array, ...]) -> None:
        values = parts[0].reshape(self._shape.squeeze(box.shape))
        if isinstance(self._target, np.ndarray):
            copy_into(self._part(box), values)
        else:
            # A caller in inference mode may have made the tensor, and this is another thread.
            with torch.inference_mode(self._target.is_inference()), storage_errors("write to out"):
                self._part(box).copy_(torch.from_numpy(values))

    def read(self, box: Box) -> Array:
        part = self._part(box)
        return np.asarray(part if isinstance(part, np.ndarray) else part.cpu()).reshape(box.shape)

    def open(self) -> Any:
        return self._target
