"""What the planner knows about how a matrix is stored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from blockmm.util.geometry import Box


class Access(NamedTuple):
    """How quickly a machine can get at a stored matrix just now."""

    # Bytes a second: in long runs from a file, or decoded from chunks. None for the machine's usual disk.
    rate: float | None = None
    is_cached: bool = False  # so that reading is a copy, and leaves the disk free
    can_be_mapped: bool = False  # so that lanes could multiply whole stored rows where they lie
    # Bytes. Up to this size, whole rows may also be mapped for a panel that needs only a part of each.
    max_partial_window: int = 0


@dataclass(frozen=True)
class StorageLayout:
    """Sides are those of the stored, row-major matrix."""

    # "file": any run of a row can be read. "chunks": whole chunks must be fetched and decoded.
    medium: Literal["memory", "file", "chunks"]
    chunk: tuple[int, int] = (1, 1)
    # What one read holds beside its destination, in bytes for each entry of the chunks that it touches.
    scratch_per_entry: int = 0
    is_zero_copy: bool = False  # whether lanes take panels from where it lies, and nothing is read or cached

    def pieces(self, block: Box, entries: int) -> Iterator[Box]:
        """Cut a block, on chunk lines, into reads that touch about `entries` entries or one chunk."""
        height, width = self.chunk
        chunks = max(1, entries // (height * width))
        across = math.ceil(block.columns.stop / width) - block.columns.start // width
        if across <= chunks:
            return block.cut_on_grid((chunks // max(across, 1) * height, max(block.columns.stop, 1)))
        return block.cut_on_grid((height, chunks * width))
