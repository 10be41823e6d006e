"""Decode a compressed or text matrix once into a plain scratch file, and read it from there afterwards.

That pays when a run would decode the same chunks many times, or when a text is too large to be loaded.
"""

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

_MAX_PIECE_BYTES = 256 << 20
# A chunk is decoded only about this many times, even if the larger parts then exceed the memory given.
_MAX_PARTS_PER_CHUNK = 16


class DecodedSource(Copy, Located, FileAligned, Preparable):
    """An uncompressed, row-major copy of `original` at `path`. It is written when it is prepared."""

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
        """Write the copy within `memory` bytes unless it exists, and return the bytes that were decoded."""
        if self._copy:
            return 0
        row_bytes = self.shape[1] * self.dtype.itemsize
        with storage_errors(f"write to {quoted(self._path.parent)}"), FileIO(self._path, "w") as file:
            for box, values in self._decode_in_pieces(memory):
                # Each row of the box is one run of bytes, but whole rows join up into a single run.
                runs = np.ascontiguousarray(values).view(np.uint8)
                if len(box.columns) == self.shape[1]:
                    runs = runs.reshape(1, -1)
                start = self.file_offset(box)
                for index, run in enumerate(runs):
                    system.write_at(file, start + index * row_bytes, run)
        self._copy = RawSource(self._path, self.shape, self.dtype)
        return self.nbytes

    def _decode_in_pieces(self, memory: int) -> Iterator[tuple[Box, Array]]:
        """Yield all of the original within `memory` bytes. An array is valid until the next is asked for.

        A sequential source, such as text, is streamed from its start. Any other is read along its chunks. The
        quarter and the seven eighths of `memory` that these use are margins, which leave room for
        temporaries.
        """
        layout = self.original.layout
        item_bytes = self.dtype.itemsize
        if is_sequential(self.original):
            piece_bytes = min(memory // 4, _MAX_PIECE_BYTES)
            yield from scan(self.original, max(1, piece_bytes // item_bytes))
            return
        usable_bytes = memory * 7 // 8
        entries_that_fit = usable_bytes // (item_bytes + layout.scratch_per_entry)
        piece_entries = max(1, min(entries_that_fit, _MAX_PIECE_BYTES // item_bytes))
        chunk_entries = math.prod(layout.chunk)
        buffer_entries = piece_entries
        if piece_entries < chunk_entries:
            # A chunk does not fit beside its decoder's memory, so it is decoded anew for each of a few parts.
            spare_bytes = usable_bytes - chunk_entries * layout.scratch_per_entry
            buffer_entries = max(chunk_entries // _MAX_PARTS_PER_CHUNK, spare_bytes // item_bytes, 1)
        buffer = system.allocate(buffer_entries * item_bytes)
        for piece in layout.pieces(Box.of(self.shape), piece_entries):
            for columns in cut(piece.columns, buffer_entries):
                for rows in cut(piece.rows, buffer_entries // len(columns)):
                    box = Box(rows, columns)
                    values = system.shaped(buffer, box.shape, self.dtype)
                    self.original.read(box, values)
                    yield box, values

    @property
    def locations(self) -> tuple[Path | str, ...]:
        """The copy's own file, since that is what is read, and whose disk sets the rate."""
        return (self._path,)


def spilling(folder: object, budget: int) -> Callable[[Source], Source]:
    """Return a function that swaps a source for a decoded copy in `folder`, if it is too large to load.

    That is a source which would be loaded whole, would take over half of `budget`, and can be streamed in
    little memory. Other sources are returned as they are, and so are all if `folder` is not a local path.
    """
    copies: dict[Source, Source] = {}

    def spill(source: Source) -> Source:
        if not isinstance(folder, Path) or not is_sequential(source) or 2 * resident_bytes(source) <= budget:
            return source
        if source not in copies:
            copies[source] = DecodedSource(source, folder / f"parsed-{len(copies)}")
        return copies[source]

    return spill
