"""Take the moments of each line of a matrix (each row, or each column) in one pass on all cores.

`describe` and `standardize` both get their numbers here. Each thread reads a block and takes its moments, and
the calling thread merges those in stored order.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from blockmm.matrix.moments import (
    PIECE_BYTES_PER_ENTRY,
    PIECE_ENTRIES,
    Accumulator,
    Moments,
    Wanted,
    bytes_per_line,
    moments_of,
)
from blockmm.matrix.queries import as_sparse, is_sequential, scan, zero_copy_view
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Source
from blockmm.matrix.sparse import MAX_STORED_AT_ONCE, Sparse
from blockmm.matrix.sparse_moments import BYTES_PER_STORED, moments_of_sparse
from blockmm.matrix.statistics_cache import MomentsCache
from blockmm.util.dtypes import FLOAT64, Array
from blockmm.util.geometry import Box, cut
from blockmm.util.host import usable_cores
from blockmm.util.threads import TASKS_PER_THREAD, map_in_order

# What a line is divided by: its standard deviation, its norm, or its norm once centred.
Kind = Literal["standard", "cosine", "correlation"]

_MAX_BLOCK_ENTRIES = 1 << 21
_SPARSE_BLOCKS_PER_TASK = 4
_TEMPORARY_BYTES_PER_LINE = 160  # while a line's moments are taken, merged, or turned into a scale


def take_moments(
    view: Source, wanted: Wanted, memory: int, report: Callable[[int], object] | None = None
) -> Moments:
    """Read a view once within `memory` bytes, and return its lines' moments.

    `report` is told the number of entries so far, on the calling thread.
    """
    accumulator = Accumulator(view.shape, view.dtype, wanted)
    spare = memory - bytes_per_line(view.dtype, wanted) * view.shape[1 - wanted.axis]
    entries_done = 0
    with closing(_moments_by_block(view, wanted, spare)) as blocks:
        for box, moments in blocks:
            accumulator.add(box, moments)
            entries_done += box.area
            if report:
                report(entries_done)
    return accumulator.moments


def _moments_by_block(
    view: Source, wanted: Wanted, memory: int
) -> Generator[tuple[Box, Moments], None, None]:
    """Yield the moments of each block of a view, in stored order."""
    whole = Box.of(view.shape)
    if not whole.area:
        return
    if sparse := as_sparse(view):
        yield from _moments_by_sparse_block(sparse, wanted, memory)
        return
    if is_sequential(view):
        # Such a source is decoded from its start, which takes far longer than the moments do.
        for box, values in scan(view, _block_entries(view, wanted, memory)):
            yield box, moments_of(values, wanted)
        return
    # A further thread is worth its memory only if each can still have a whole piece, or a whole chunk.
    threads_that_fit = memory // _bytes_per_thread(view, wanted, PIECE_ENTRIES)
    threads = max(1, min(usable_cores(), threads_that_fit, whole.area // PIECE_ENTRIES))
    boxes = view.layout.pieces(whole, _block_entries(view, wanted, memory // threads))
    yield from map_in_order(partial(_moments_of_box, view, wanted), boxes, threads)


def _moments_by_sparse_block(sparse: Sparse, wanted: Wanted, memory: int) -> Iterator[tuple[Box, Moments]]:
    """Yield the moments of each stretch of whole rows, which are taken from the stored entries alone."""
    height, width = sparse.shape

    def moments_of_rows(rows: range) -> tuple[Box, Moments]:
        accumulator = Accumulator((len(rows), width), sparse.dtype, wanted)
        for part, block in sparse.sparse_blocks(Selection(rows, range(width))):
            accumulator.add(Box(part, range(width)), moments_of_sparse(block, wanted))
        return Box(rows, range(width)), accumulator.moments

    line_bytes = (TASKS_PER_THREAD + 1) * bytes_per_line(sparse.dtype, wanted) + _TEMPORARY_BYTES_PER_LINE
    bytes_for_columns = width * line_bytes if wanted.axis == 0 else 0
    row_bytes = sparse.bytes_per_row + sparse.stored_per_row * BYTES_PER_STORED
    row_bytes += line_bytes if wanted.axis == 1 else 0
    threads_that_fit = memory // (bytes_for_columns + sparse.min_rows * row_bytes)
    threads = max(1, min(usable_cores(), threads_that_fit, height * sparse.stored_per_row // PIECE_ENTRIES))
    rows_that_fit = (memory // threads - bytes_for_columns) // row_bytes
    max_rows = _SPARSE_BLOCKS_PER_TASK * MAX_STORED_AT_ONCE // sparse.stored_per_row
    stretches = cut(range(height), max(sparse.min_rows, min(rows_that_fit, max_rows)))
    return map_in_order(moments_of_rows, stretches, threads)


def _moments_of_box(view: Source, wanted: Wanted, box: Box) -> tuple[Box, Moments]:
    """Read one box of a view, and return it with its moments."""
    if view.layout.is_zero_copy:
        with zero_copy_view(view, box) as values:
            return box, moments_of(values, wanted)
    values = np.empty(box.shape, view.dtype)
    view.read(box, values)
    return box, moments_of(values, wanted)


def _block_entries(view: Source, wanted: Wanted, memory: int) -> int:
    """Return the size of the largest blocks that one thread can handle within `memory` bytes."""
    entries = _MAX_BLOCK_ENTRIES
    while entries > 1 and _bytes_per_thread(view, wanted, entries) > memory:
        entries //= 2
    return entries


def _bytes_per_thread(view: Source, wanted: Wanted, entries: int) -> int:
    """Return the memory for a block of about `entries` entries, a piece of it, and its lines' moments."""
    block = next(view.layout.pieces(Box.of(view.shape), entries))
    decoded_entries = max(block.area, math.prod(view.layout.chunk))
    reading = block.area * view.dtype.itemsize + decoded_entries * view.layout.scratch_per_entry
    line_bytes = TASKS_PER_THREAD * bytes_per_line(view.dtype, wanted) + _TEMPORARY_BYTES_PER_LINE
    piece_bytes = min(block.area, PIECE_ENTRIES) * PIECE_BYTES_PER_ENTRY
    return reading + piece_bytes + block.shape[1 - wanted.axis] * line_bytes


class Measured(NamedTuple):
    mean: Array
    scale: Array  # which is 0 for a constant line, and NaN for one that overflows
    lines_out_of_range: int  # whose entries are finite, but whose scale is no normal float64
    count: Array  # type: ignore[assignment]  # of each line's entries that are not missing


def wanted_for(kind: Kind, axis: int, missing: float | None) -> Wanted:
    """Return the moments that are needed to normalise a matrix in this way."""
    return Wanted(axis, missing, is_centred=kind != "cosine")


def measure(view: Source, axis: int, missing: float | None, kind: Kind, memory: int) -> Measured:
    """Return each line's mean and scale along `axis`, within `memory` bytes.

    Nothing is read if `describe` has left the moments of these lines.
    """
    wanted = wanted_for(kind, axis, missing)
    recalled = MomentsCache(view, wanted).recall()
    moments = recalled.copy_for(wanted) if recalled else take_moments(view, wanted, memory)
    spare = memory - bytes_per_line(view.dtype, wanted) * len(moments.mean)
    lines_at_once = min(PIECE_ENTRIES, max(1, spare // _TEMPORARY_BYTES_PER_LINE))
    lines_out_of_range = 0
    for lines in cut(range(len(moments.mean)), lines_at_once):
        lines_out_of_range += _turn_into_scales(moments.take(slice(lines.start, lines.stop)), kind)
    return Measured(moments.mean, moments.squares, lines_out_of_range, moments.count)


@np.errstate(all="ignore")
def _turn_into_scales(moments: Moments, kind: Kind) -> int:
    """Overwrite the squares by the scales, to stay within the budget, and take the means out of their units.

    Return the number of lines whose scale is out of range.
    """
    unit = 1 if moments.unit is None else moments.unit
    deviation = np.sqrt(moments.squares / np.maximum(moments.count, 1))
    spread = deviation if kind == "standard" else np.sqrt(moments.squares)
    # The mean of a constant line is rounded, which leaves it a trace of spread. 64 is a margin.
    is_constant = deviation <= 64 * np.finfo(FLOAT64).eps * np.abs(moments.mean)
    scale = np.where(is_constant, 0, spread) * unit
    is_out_of_range = np.isinf(scale) | (scale < np.finfo(FLOAT64).tiny)
    # A norm that overflows must not turn its line into zeros.
    moments.squares[:] = np.where(np.isfinite(scale), scale, np.nan)
    moments.mean[:] *= unit
    return int(np.count_nonzero(is_out_of_range & ~is_constant))
