"""A chunked matrix that is decoded once, to a plain file, and read from there."""

import math
from collections.abc import Hashable
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from blockmm import system
from blockmm.dtypes import Array, DType
from blockmm.errors import quoted, storage_errors
from blockmm.geometry import Box, cut
from blockmm.planning.storage import Storage
from blockmm.sources.base import Fingerprint, Source
from blockmm.sources.raw import RawSource

_LARGEST_PIECE_BYTES = 256 << 20


class DecodedSource(Source):
    storage = Storage("file")

    def __init__(self, chunked: Source, path: Path) -> None:
        self.name, self.shape, self.dtype = chunked.name, chunked.shape, chunked.dtype
        self._chunked, self._path = chunked, path
        self._copy: RawSource | None = None

    def read(self, box: Box, into: Array) -> None:
        assert self._copy
        self._copy.read(box, into)

    def file_offset(self, box: Box) -> int:
        return (box.rows.start * self.shape[1] + box.columns.start) * self.dtype.itemsize

    @property
    def preparing_bytes(self) -> int:
        return 0 if self._copy else self.nbytes

    def prepare(self, memory: int) -> int:
        if self._copy:
            return 0
        storage, item = self._chunked.storage, self.dtype.itemsize
        chunk, room = math.prod(storage.chunk), memory * 7 // 8
        entries = max(1, min(room // (item + storage.scratch_per_entry), _LARGEST_PIECE_BYTES // item))
        # Where a chunk does not fit beside its decoder's memory, it is decoded for each of a few parts.
        held = (
            entries
            if entries >= chunk
            else max(chunk // 16, (room - chunk * storage.scratch_per_entry) // item, 1)
        )
        buffer = system.allocate(held * item)
        with storage_errors(f"write to {quoted(self._path.parent)}"), FileIO(self._path, "w") as file:
            for piece in storage.pieces(Box.of(self.shape), entries):
                for columns in cut(piece.columns, held):
                    for rows in cut(piece.rows, held // len(columns)):
                        self._decode(Box(rows, columns), buffer, file)
        self._copy = RawSource(self._path, self.shape, self.dtype)
        return self.nbytes

    def _decode(self, box: Box, buffer: Array, file: FileIO) -> None:
        self._chunked.read(box, values := system.shaped(buffer, box.shape, self.dtype))
        runs, start = values.view(np.uint8), self.file_offset(box)
        for index, run in enumerate(runs.reshape(1, -1) if len(box.columns) == self.shape[1] else runs):
            system.write_at(file, start + index * self.shape[1] * self.dtype.itemsize, run)

    @property
    def identity(self) -> Hashable:
        return self._chunked.identity

    def fingerprint(self) -> Fingerprint | None:
        return self._chunked.fingerprint()

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return (self._path,)

    @property
    def notes(self) -> dict[str, Any]:
        return self._chunked.notes

    @property
    def recorded_dtype(self) -> DType:
        return self._chunked.recorded_dtype
