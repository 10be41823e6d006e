"""The final sort of a threshold's entries."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

from blockmm.forms import segments
from blockmm.store.memory import MemoryDestination

RECORD = np.dtype([("rows", np.int64), ("columns", np.int64), ("values", np.float32)])
WIDTH = 100_000


def scratch_with(positions, segment_length):
    entries = np.empty(len(positions), RECORD)
    entries["rows"], entries["columns"] = np.divmod(positions, WIDTH)
    entries["values"] = positions
    scratch = MemoryDestination().scratch
    for start in range(0, len(entries), segment_length):
        segment = entries[start : start + segment_length]
        scratch.write(segments.segment_key(segment), segment.view(np.uint8))
    return scratch


@pytest.mark.parametrize("count", [0, 1, 64, 65, 250, 3000])
@pytest.mark.parametrize("earlier_length", [5, 700])
def test_every_entry_comes_once_and_in_order(count, earlier_length, monkeypatch):
    monkeypatch.setattr(segments, "_FAN_IN", 4)
    positions = np.random.default_rng(0).integers(2000, size=count) * 997
    scratch = scratch_with(positions, earlier_length)
    before = scratch.names()
    chunks = [chunk.copy() for chunk in segments.SegmentSorter(scratch, RECORD, WIDTH, 16).sorted_chunks(7)]
    entries = np.concatenate([np.empty(0, RECORD), *chunks])
    assert np.array_equal(entries["rows"] * WIDTH + entries["columns"], np.unique(positions))
    assert np.array_equal(entries["values"], np.unique(positions))
    assert all(len(chunk) == 7 for chunk in chunks[:-1])
    assert scratch.names() == before


def test_a_few_long_rows_are_read_twice_within_a_share_of_the_budget(monkeypatch):
    length = 2000
    scratch = scratch_with(np.random.default_rng(0).permutation(3 * WIDTH), length)
    read, moved = scratch.read, Counter()

    def counted_read(key, part):
        moved["bytes"] += len(data := read(key, part))
        return data

    monkeypatch.setattr(scratch, "read", counted_read)
    nbytes = 3 * WIDTH * RECORD.itemsize
    tracemalloc.start()
    try:
        chunks = segments.SegmentSorter(scratch, RECORD, WIDTH, length).sorted_chunks(length)
        assert sum(map(len, chunks)) == 3 * WIDTH
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert moved["bytes"] == 2 * nbytes
    # The sorted files are in memory here, and a segment is a 64th of the budget.
    assert peak - nbytes < 32 * length * RECORD.itemsize
