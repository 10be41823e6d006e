"""Sort more entries of C than fit in memory, by row and column.

The entries lie in *segments*, which are scratch files of (row, column, value) records in any order. A
segment's name has its first and last row, so that most need not be read for a given stretch of C.
"""

import uuid
from collections.abc import Iterator

import numpy as np

from blockmm.store.result_store import Files
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import ceil_div, cut

_PREFIX = "found-"
_SEGMENTS_PER_BATCH = 6  # A segment is a 64th of the memory, and sorting a batch takes five times its size.
_HISTOGRAM_BINS = 4096


def segment_key(entries: Array) -> str:
    """Return a new name for a segment of these entries."""
    return f"{_PREFIX}{entries['rows'].min()}-{entries['rows'].max()}-{uuid.uuid4().hex}"


class SegmentSorter:
    """Reads all the segments among some scratch files. A *position* counts C's entries row by row."""

    def __init__(self, scratch: Files, record: DType, sides: tuple[int, int], segment_length: int) -> None:
        """List the segments. `sides` are C's, and `segment_length` is the most records in a new one."""
        self._scratch = scratch
        self._record = record
        self._height, self._width = sides
        self._segment_length = segment_length
        self._sizes = scratch.sizes([key for key in scratch.names() if key.startswith(_PREFIX)])
        self.record_count = sum(self._sizes.values()) // record.itemsize  # which includes any repeats

    def sorted_chunks(self, length: int) -> Iterator[Array]:
        """Yield every entry once, in order, in arrays of this length. The last may be shorter."""
        waiting = np.empty(0, self._record)
        for batch in self._sorted_batches(range(self._height * self._width), self.record_count):
            waiting = np.concatenate([waiting, batch])
            while len(waiting) >= length:
                yield waiting[:length]
                waiting = waiting[length:]
        if len(waiting):
            yield waiting

    def _sorted_batches(self, positions: range, record_count: int) -> Iterator[Array]:
        """Yield the entries at these positions, which have so many records, in batches that fit in memory."""
        max_records = _SEGMENTS_PER_BATCH * self._segment_length
        if record_count <= max_records or len(positions) == 1:
            if record_count:
                entries, offsets = map(np.concatenate, zip(*self._entries_at(positions), strict=True))
                # A tile that a killed run or a lost worker left unfinished has its entries here twice.
                yield entries[np.unique(offsets, return_index=True)[1]]
            return

        # A histogram shows where to cut the positions into stretches that fit.
        bins = list(cut(positions, ceil_div(len(positions), _HISTOGRAM_BINS)))
        counts = np.zeros(len(bins), np.int64)
        for _, offsets in self._entries_at(positions):
            counts += np.bincount(offsets // len(bins[0]), minlength=len(bins))
        start = positions.start
        count_since_start = 0
        for part, count in zip(bins, counts.tolist(), strict=True):
            if count_since_start + count > max_records:
                yield from self._sorted_batches(range(start, part.start), count_since_start)
                start = part.start
                count_since_start = 0
            count_since_start += count
        yield from self._sorted_batches(range(start, positions.stop), count_since_start)

    def _entries_at(self, positions: range) -> Iterator[tuple[Array, Array]]:
        """Yield the entries at these positions, unsorted, with their offsets from the first position."""
        # An earlier run may have had more memory and longer segments, so a segment is read in parts.
        part_bytes = self._segment_length * self._record.itemsize
        for key, size in self._sizes.items():
            # The name is "found-<first row>-<last row>-<unique id>".
            first_row, last_row = map(int, key.split("-")[1:3])
            if first_row * self._width >= positions.stop or (last_row + 1) * self._width <= positions.start:
                continue
            for start in range(0, size, part_bytes):
                entries = self._scratch.read(key, slice(start, start + part_bytes)).view(self._record)
                offsets = entries["rows"] * self._width + entries["columns"] - positions.start
                is_within = (offsets >= 0) & (offsets < len(positions))
                yield entries[is_within], offsets[is_within]
