"""Decode a matrix or a view of one once into a plain scratch file, and read it from there afterwards.

That pays when a run would decode the same entries many times, or when a text is too large to be loaded.
"""

import math
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm.errors import StorageError, quoted, storage_errors
from blockmm.formats.raw import RawSource
from blockmm.matrix.capabilities import Copy, FileAligned, Located, Preparable
from blockmm.matrix.queries import is_sequential, prepare_sources, resident_bytes, scan
from blockmm.matrix.source import Source
from blockmm.planning.layout import StorageLayout
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut
from blockmm.util.host import usable_cores
from blockmm.util.threads import map_in_order

_MAX_PIECE_BYTES = 256 << 20
_THREAD_PIECE_BYTES = 4 << 20  # where the budget lets each core decode pieces of its own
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
        """What a view keeps, such as a map's operands. Text is streamed, and so is never loaded."""
        return 0 if is_sequential(self.original) else resident_bytes(self.original)

    @property
    def preparing_bytes(self) -> int:
        return 0 if self._copy else self.nbytes

    def prepare(self, memory: int) -> int:
        """Write the copy within `memory` bytes unless it exists, and return the bytes that were decoded."""
        if self._copy:
            return 0
        bytes_read = 0 if is_sequential(self.original) else prepare_sources([self.original], memory)
        memory -= self.resident_bytes
        fingerprint = self.fingerprint()
        layout = self.original.layout
        entries = max(_THREAD_PIECE_BYTES // self.dtype.itemsize, math.prod(layout.chunk))
        threads = min(
            usable_cores(), memory // 2 // (entries * (self.dtype.itemsize + layout.scratch_per_entry))
        )
        with storage_errors(f"write to {quoted(self._path.parent)}"):
            self._path.write_bytes(b"")
            if threads > 1 and not is_sequential(self.original):
                for _ in map_in_order(self._copy_piece, layout.pieces(Box.of(self.shape), entries), threads):
                    pass
            else:
                for box, values in self._decode_in_pieces(memory):
                    self._write(box, values)
        # Statistics that are taken from the copy are cached as the original's, so it must be a true one.
        if self.fingerprint() != fingerprint:
            raise StorageError(f"{self.name} was changed while it was read")
        self._copy = RawSource(self._path, self.shape, self.dtype)
        return bytes_read + self.nbytes

    def _copy_piece(self, box: Box) -> None:
        values = np.empty(box.shape, self.dtype)
        self.original.read(box, values)
        self._write(box, values)

    def _write(self, box: Box, values: Array) -> None:
        """Write a box into its place. The file is opened anew, so that threads do not share its position."""
        # Each row of the box is one run of bytes, but whole rows join up into a single run.
        runs = np.ascontiguousarray(values).view(np.uint8)
        if len(box.columns) == self.shape[1]:
            runs = runs.reshape(1, -1)
        start = self.file_offset(box)
        row_bytes = self.shape[1] * self.dtype.itemsize
        with FileIO(self._path, "r+") as file:
            for index, run in enumerate(runs):
                system.write_at(file, start + index * row_bytes, run)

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
