"""A chunked or sequential matrix that is decoded once, to a plain file, and read from there."""

import math
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm.errors import quoted, storage_errors
from blockmm.formats.raw import RawSource
from blockmm.matrix.capabilities import Copy, FileAligned, Located, Preparable
from blockmm.matrix.queries import is_sequential, resident_bytes, scan
from blockmm.matrix.source import Source
from blockmm.planning.layout import StorageLayout
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut

_LARGEST_PIECE_BYTES = 256 << 20


class DecodedSource(Copy, Located, FileAligned, Preparable):
    layout = StorageLayout("file")

    def __init__(self, original: Source, path: Path) -> None:
        super().__init__(original)
        self._path = path
        self._copy: RawSource | None = None

    def read(self, box: Box, into: Array) -> None:
        assert self._copy
        self._copy.read(box, into)

    def file_offset(self, box: Box) -> int:
        return (box.rows.start * self.shape[1] + box.columns.start) * self.dtype.itemsize

    @property
    def resident_bytes(self) -> int:
        return 0

    @property
    def preparing_bytes(self) -> int:
        return 0 if self._copy else self.nbytes

    def prepare(self, memory: int) -> int:
        if self._copy:
            return 0
        with storage_errors(f"write to {quoted(self._path.parent)}"), FileIO(self._path, "w") as file:
            for box, values in self._pieces(memory):
                runs, start = np.ascontiguousarray(values).view(np.uint8), self.file_offset(box)
                for index, run in enumerate(
                    runs.reshape(1, -1) if len(box.columns) == self.shape[1] else runs
                ):
                    system.write_at(file, start + index * self.shape[1] * self.dtype.itemsize, run)
        self._copy = RawSource(self._path, self.shape, self.dtype)
        return self.nbytes

    def _pieces(self, memory: int) -> Iterator[tuple[Box, Array]]:
        storage, item = self.original.layout, self.dtype.itemsize
        if is_sequential(self.original):
            yield from scan(self.original, max(1, min(memory // 4, _LARGEST_PIECE_BYTES) // item))
            return
        chunk, room = math.prod(storage.chunk), memory * 7 // 8
        entries = max(1, min(room // (item + storage.scratch_per_entry), _LARGEST_PIECE_BYTES // item))
        # Where a chunk does not fit beside its decoder's memory, it is decoded for each of a few parts.
        held = (
            entries
            if entries >= chunk
            else max(chunk // 16, (room - chunk * storage.scratch_per_entry) // item, 1)
        )
        buffer = system.allocate(held * item)
        for piece in storage.pieces(Box.of(self.shape), entries):
            for columns in cut(piece.columns, held):
                for rows in cut(piece.rows, held // len(columns)):
                    box = Box(rows, columns)
                    self.original.read(box, values := system.shaped(buffer, box.shape, self.dtype))
                    yield box, values

    @property
    def locations(self) -> tuple[Path | str, ...]:
        """The copy's own file, since that is what is read, and whose disk sets the rate."""
        return (self._path,)


def spilling(folder: object, budget: int) -> Callable[[Source], Source]:
    """Sends to `folder` what would have to be loaded whole, and would take most of the budget."""
    copies: dict[Source, Source] = {}

    def change(source: Source) -> Source:
        if not isinstance(folder, Path) or not is_sequential(source) or 2 * resident_bytes(source) <= budget:
            return source
        return copies.setdefault(source, DecodedSource(source, folder / f"parsed-{len(copies)}"))

    return change
