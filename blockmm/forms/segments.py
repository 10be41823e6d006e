"""Sort more entries of C than fit in memory, by row and column, with an external merge sort.

The entries lie in *segments*, which are scratch files of (row, column, value) records in any order. They are
sorted a batch at a time into *runs*, and the runs are merged. So a record is read twice, and once more each
time that the number of runs grows by a factor of `_FAN_IN`.

The segments are finished work, and stay as they are. No journal names a run's files, so a resumed product
removes them and sorts again.
"""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from blockmm.store.result_store import Files
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import ceil_div

_SEGMENT_PREFIX = "found-"
_RUN_PREFIX = "sorted-"
_SEGMENTS_PER_BATCH = 4  # A segment is a 64th of the memory, and sorting a batch takes five times its size.
_FAN_IN = 64  # the most runs that are merged at once

_Run = list[str]  # the keys of files whose records, one file after another, are in order


def segment_key(entries: Array) -> str:
    """Return a new name for a segment of these entries."""
    return f"{_SEGMENT_PREFIX}{entries['rows'].min()}-{entries['rows'].max()}-{uuid.uuid4().hex}"


class SegmentSorter:
    """Sorts all the segments among some scratch files. A *position* counts C's entries row by row."""

    def __init__(self, scratch: Files, record: DType, width: int, segment_length: int) -> None:
        """List the segments. `width` is C's, and `segment_length` is the most records in a new file."""
        self._scratch = scratch
        self._record = record
        self._width = width
        self._segment_length = segment_length
        self._batch_length = _SEGMENTS_PER_BATCH * segment_length
        self._sizes = scratch.sizes([key for key in scratch.names() if key.startswith(_SEGMENT_PREFIX)])
        self.record_count = sum(self._sizes.values()) // record.itemsize  # which includes any repeats

    def sorted_chunks(self, length: int) -> Iterator[Array]:
        """Yield every entry once, in order, in arrays of this length. The last may be shorter."""
        # An earlier run may have had more memory and longer segments, so a segment is read in parts.
        parts = (
            part for key, size in self._sizes.items() for part in self._read(key, size, self._segment_length)
        )
        batches = map(self._sorted, self._regrouped(parts, min(self._batch_length, self.record_count)))
        if self.record_count <= self._batch_length:
            return self._regrouped(batches, length)

        runs = deque(self._store([batch]) for batch in batches)
        while len(runs) > _FAN_IN:
            # No more runs are merged beforehand than it takes to leave `_FAN_IN` of them.
            count = min(_FAN_IN, len(runs) - _FAN_IN + 1)
            runs.append(self._store(self._merged([runs.popleft() for _ in range(count)])))
        return self._regrouped(self._merged(list(runs)), length)

    def _positions(self, entries: Array) -> Array:
        positions: Array = entries["rows"] * self._width + entries["columns"]
        return positions

    def _sorted(self, entries: Array) -> Array:
        """Return a sorted copy without repeats, which come from tiles that a lost lane left unfinished."""
        positions = self._positions(entries)
        # The stable sort is quick on stretches that are in order already, as most are.
        order = positions.argsort(stable=True)
        positions = positions[order]
        is_first = np.concatenate([[True], positions[1:] != positions[:-1]])
        return entries.take(order if is_first.all() else order[is_first])

    def _merged(self, runs: list[_Run]) -> Iterator[Array]:
        """Yield the entries of some runs in order, holding one batch of them in all."""
        block_length = ceil_div(self._batch_length, len(runs))
        readers = [self._consume(run, block_length) for run in runs]
        blocks = {reader: next(reader) for reader in readers}
        positions = {reader: self._positions(block) for reader, block in blocks.items()}
        while blocks:
            # Whatever is still unread lies beyond this position.
            last_known = min(each[-1] for each in positions.values())
            ready = []
            for reader in [reader for reader in blocks if positions[reader][0] <= last_known]:
                count = positions[reader].searchsorted(last_known, "right")
                ready.append(blocks[reader][:count])
                if count < len(blocks[reader]):
                    blocks[reader] = blocks[reader][count:]
                    positions[reader] = positions[reader][count:]
                elif (block := next(reader, None)) is not None:
                    blocks[reader] = block
                    positions[reader] = self._positions(block)
                else:
                    del blocks[reader], positions[reader]
            yield self._sorted(np.concatenate([_as_bytes(part) for part in ready]).view(self._record))

    def _store(self, sorted_parts: Iterable[Array]) -> _Run:
        """Write entries that come in order as a new run."""
        run = []
        for entries in self._regrouped(sorted_parts, self._segment_length):
            run.append(f"{_RUN_PREFIX}{uuid.uuid4().hex}")
            self._scratch.write(run[-1], _as_bytes(entries))
        return run

    def _consume(self, run: _Run, length: int) -> Iterator[Array]:
        """Yield a run in blocks, and remove each file once it is read, to make room for what is merged."""
        sizes = self._scratch.sizes(run)
        for key in run:
            yield from self._read(key, sizes[key], length)
            self._scratch.remove(key)

    def _read(self, key: str, size: int, length: int) -> Iterator[Array]:
        """Yield the records of a file of `size` bytes, up to `length` at a time."""
        step = length * self._record.itemsize
        for start in range(0, size, step):
            yield self._scratch.read(key, slice(start, min(size, start + step))).view(self._record)

    def _regrouped(self, parts: Iterable[Array], length: int) -> Iterator[Array]:
        """Yield the same records in arrays of `length`, but for the last. Each lasts until the next."""
        group = np.empty(length, self._record)
        filled = 0
        for part in parts:
            while len(part):
                count = min(length - filled, len(part))
                _as_bytes(group[filled : filled + count])[:] = _as_bytes(part[:count])
                part = part[count:]
                filled += count
                if filled == length:
                    yield group
                    filled = 0
        if filled:
            yield group[:filled]


def _as_bytes(entries: Array) -> Array:
    """View records as bytes, which NumPy copies several times as fast as it does field by field."""
    return entries.view(np.uint8)
