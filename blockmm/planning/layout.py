"""Describe how a matrix is stored and how quickly it can be read, as far as the planner needs to know."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from blockmm.util.geometry import Box, round_up


class Access(NamedTuple):
    """How quickly a machine can read a stored matrix at present."""

    # Bytes a second, read in long runs from a file or decoded from chunks. None means the machine's disk.
    rate: float | None = None
    # Whether the matrix is in the page cache, so that reading is a copy in memory and leaves the disk free.
    is_cached: bool = False
    # Whether a CPU could map whole stored rows into memory, and multiply them without a copy.
    can_be_mapped: bool = False
    # Whole rows may also be mapped for a product that needs only a part of each, up to so many bytes in all.
    max_partial_window: int = 0


class Scratch(NamedTuple):
    """A folder that could hold a decoded copy, with its disk's room and rates in bytes a second."""

    folder: Path
    free_bytes: int
    read_rate: float
    write_rate: float


@dataclass(frozen=True)
class StorageLayout:
    """The units in which a matrix can be read. All sides are those of the stored, row-major matrix."""

    # From a "file", any run of a row can be read. "chunks" must each be fetched and decoded whole.
    medium: Literal["memory", "file", "chunks"]
    chunk: tuple[int, int] = (1, 1)
    # What one read holds beside its destination, in bytes for each entry of the chunks that it touches.
    scratch_per_entry: int = 0
    # Whether products take their pieces as views of the matrix, so that nothing is read or cached.
    is_zero_copy: bool = False

    def pieces(self, block: Box, entries: int) -> Iterator[Box]:
        """Cut a block along the chunks' edges into reads of about `entries` entries, or of one chunk."""
        height, width = self.chunk
        chunks_per_read = max(1, entries // (height * width))
        chunks_across = math.ceil(block.columns.stop / width) - block.columns.start // width
        # A read is a part of one row of chunks if such a row is too large, and otherwise several whole rows.
        if chunks_across > chunks_per_read:
            return block.cut_on_grid((height, chunks_per_read * width))
        chunks_down = chunks_per_read // max(chunks_across, 1)
        return block.cut_on_grid((chunks_down * height, max(block.columns.stop, 1)))

    def whole_chunks(self, box: Box, shape: tuple[int, int]) -> Box:
        """Return the rectangle that is decoded to read `box` from a matrix of this shape."""
        if self.medium != "chunks":
            return box
        rows, columns = (
            range(lines.start - lines.start % side, min(end, round_up(lines.stop, side)))
            for lines, side, end in zip(box, self.chunk, shape, strict=True)
        )
        return Box(rows, columns)
