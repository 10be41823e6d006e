"""Read any selection of rows and columns from a source, which need only be able to read rectangles.

Each side's positions are sorted and merged into runs. Where a run of rows meets a run of columns, that
rectangle is read, and the wanted entries are picked out of it. A run goes on through a gap that is quicker to
read than to skip, but never through a chunk in which nothing is selected.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from blockmm.matrix.capabilities import Selective, ZeroCopy
from blockmm.matrix.selection import Positions, Selection, as_array, as_index, positions_of
from blockmm.matrix.source import Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div, cut_on_grid

# A rectangle of up to this size is still in the core's cache when its entries are picked.
_MAX_RECTANGLE_BYTES = 1 << 20
# Even the smallest selection may use a rectangle of this size, or its entries would be read one by one.
_MIN_RECTANGLE_BYTES = 1 << 14
# A call of `Source.read` takes about as long as copying the first of these, and each further part of a row
# that the call fetches from a file as copying the second.
_BYTES_PER_CALL = 1 << 17
_BYTES_PER_PARTIAL_ROW = 1 << 14
_SORTING_BYTES = 40  # for each selected row or column, while they are sorted into runs


class _Run(NamedTuple):
    """Some rows, or some columns, that are read together."""

    span: range  # what is read, in the source's positions
    wanted: Positions  # what is selected, counted from the start of the span
    targets: Positions  # where each of those belongs in the result


def layout_of_selection(source: Source, selection: Selection) -> StorageLayout:
    """Return the layout of a selection of a source, with the memory that `read_selection` holds."""
    layout = source.layout
    if selection.box:
        return layout
    # Three copies are held: the rectangle, what is picked along one of its sides, and then along both.
    copy_bytes = 3 * source.dtype.itemsize
    # The least that is read is one chunk, which at worst has as many rows or columns as entries.
    sorting_bytes = ceil_div(_SORTING_BYTES, min(layout.chunk))
    scratch = layout.scratch_per_entry + copy_bytes + sorting_bytes
    return replace(layout, scratch_per_entry=scratch, is_zero_copy=False)


def read_selection(source: Source, selection: Selection, into: Array) -> None:
    """Fill `into` with the selected entries of a source."""
    if box := selection.box:
        source.read(box, into)
    elif not selection.area:
        return
    elif isinstance(source, Selective):
        source.read_selection(selection, into)
    else:
        gather(source, selection, into)


def gather(source: Source, selection: Selection, into: Array) -> None:
    """Fill `into` with a selection that is not empty, by reading the rectangles that hold it."""
    layout = source.layout
    item_bytes = source.dtype.itemsize
    entries = max(selection.area, _MIN_RECTANGLE_BYTES // item_bytes)
    if layout.medium != "chunks":
        entries = min(entries, _MAX_RECTANGLE_BYTES // item_bytes)
    entries = max(entries, math.prod(layout.chunk))
    buffer = np.empty(0 if layout.is_zero_copy else entries, source.dtype)
    for columns in _runs_of_columns(source, selection.columns, entries):
        for rows in _runs_of_rows(source, selection.rows, len(columns.span), entries):
            box = Box(rows.span, columns.span)
            if layout.is_zero_copy:
                assert isinstance(source, ZeroCopy)
                with source.zero_copy_view(box) as values:
                    _place(values, rows, columns, into)
            else:
                values = buffer[: box.area].reshape(box.shape)
                source.read(box, values)
                _place(values, rows, columns, into)


def _runs_of_columns(source: Source, columns: Positions, entries: int) -> Iterator[_Run]:
    """Merge columns into runs, each so narrow that a rectangle one chunk tall has at most `entries`."""
    layout = source.layout
    height, width = layout.chunk
    max_gap = 0 if layout.medium == "chunks" else _BYTES_PER_PARTIAL_ROW // source.dtype.itemsize
    whole_row = range(source.shape[1])
    for run in _runs(columns, width, max_gap, entries // height):
        # The end of a row and the start of the next are one more gap, and whole rows of a file join up.
        is_nearly_whole = len(whole_row) - len(run.span) <= max_gap and len(whole_row) <= entries // height
        if layout.medium == "file" and is_nearly_whole:
            yield _Run(whole_row, _shifted(run.wanted, run.span.start), run.targets)
        else:
            yield run


def _runs_of_rows(source: Source, rows: Positions, width: int, entries: int) -> Iterator[_Run]:
    """Merge rows into runs, each so short that a rectangle of this `width` has at most `entries`."""
    layout = source.layout
    if layout.medium == "chunks":
        # Whole chunks are decoded, and a run of columns may begin and end within one.
        chunk_width = layout.chunk[1]
        max_span = entries // (ceil_div(width + chunk_width - 1, chunk_width) * chunk_width)
        return _runs(rows, layout.chunk[0], 0, max_span)
    row_bytes = width * source.dtype.itemsize
    if layout.medium == "file" and width < source.shape[1]:
        row_bytes += _BYTES_PER_PARTIAL_ROW
    return _runs(rows, layout.chunk[0], _BYTES_PER_CALL // row_bytes, entries // width)


def _runs(positions: Positions, chunk: int, max_gap: int, max_span: int) -> Iterator[_Run]:
    """Sort positions into runs that skip at most `max_gap` chunks of `chunk` positions each.

    No run crosses a multiple of `max_span`, which is first rounded to whole chunks, so that no chunk is split
    between two runs.
    """
    max_span = max(1, max_span // chunk) * chunk
    if isinstance(positions, range):
        for span in cut_on_grid(positions, max_span):
            yield _Run(span, range(len(span)), _shifted(span, -positions.start))
        return
    order = None if positions.is_sorted else np.argsort(positions.array, kind="stable")
    ascending = positions.array if order is None else positions.array[order]
    is_last = np.diff(ascending // chunk) > max_gap + 1
    is_last |= np.diff(ascending // max_span) > 0
    for start, stop in pairwise([0, *np.flatnonzero(is_last) + 1, len(ascending)]):
        own = ascending[start:stop]
        span = range(own[0], own[-1] + 1)
        targets = range(start, stop) if order is None else positions_of(order[start:stop])
        yield _Run(span, positions_of(own - span.start), targets)


def _shifted(positions: Positions, offset: int) -> Positions:
    if isinstance(positions, range):
        return range(positions.start + offset, positions.stop + offset)
    return positions_of(positions.array + offset)


def _place(values: Array, rows: _Run, columns: _Run, into: Array) -> None:
    """Copy the wanted entries of the rectangle where two runs meet to their places in `into`."""
    targets = Selection(rows.targets, columns.targets)
    wanted = Selection(rows.wanted, columns.wanted)
    if box := targets.box:
        _take(values, wanted, into[box.slices])
        return
    picked = np.empty(targets.shape, values.dtype)
    _take(values, wanted, picked)
    if isinstance(rows.targets, range) or isinstance(columns.targets, range):
        into[as_index(rows.targets), as_index(columns.targets)] = picked
    else:
        into[np.ix_(as_array(rows.targets), as_array(columns.targets))] = picked


def _take(values: Array, wanted: Selection, into: Array) -> None:
    """Copy a selection of an array, one side after the other, which is far quicker than both at once."""
    # The side that leaves less goes first. That also bounds the memory if the other side has many repeats.
    leaves_less_by_rows = len(wanted.rows) * values.shape[1] <= len(wanted.columns) * values.shape[0]
    first_axis = 0 if leaves_less_by_rows else 1
    # But a range goes first in any case, since it takes no copy.
    if isinstance(wanted[1 - first_axis], range):
        first_axis = 1 - first_axis
    first, second = wanted[first_axis], wanted[1 - first_axis]
    if isinstance(first, range):
        values = values[as_index(first)] if first_axis == 0 else values[:, as_index(first)]
    else:
        values = values.take(first.array, first_axis, mode="wrap")
    if isinstance(second, range):
        into[...] = values[:, as_index(second)] if first_axis == 0 else values[as_index(second)]
    else:
        # In its default mode, `take` would fill a copy of `into` first.
        values.take(second.array, 1 - first_axis, out=into, mode="wrap")
