"""Read a matrix with any strides from an uncompressed file, as a sliced memmap or a saved tensor needs."""

import math
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided

from blockmm.errors import InputError
from blockmm.formats.files import open_raw
from blockmm.formats.raw import RawSource
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, native_numeric
from blockmm.util.geometry import Box, cut

_MAX_ENTRIES_PER_READ = 1 << 18
# Reading through a gap of up to this many bytes costs less than another system call.
_MAX_GAP_BYTES = 1 << 15


def order_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
    """Return "C" if an array's entries lie closer together along its rows, and "F" if along its columns.

    A tie is broken so that the transpose gets the other order, unless it is the same view. That gives an
    array and its transpose the same source.
    """
    if len(shape) != 2:
        return "C"
    if 1 in shape or abs(strides[0]) == abs(strides[1]):
        # Transposing swaps these two tuples, and so reverses the comparison unless they are equal.
        return "F" if (shape[0], strides[1]) > (shape[1], strides[0]) else "C"
    return "F" if abs(strides[0]) < abs(strides[1]) else "C"


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> range:
    """Return the positions from an array's lowest entry to its highest, in the unit of `strides`.

    The first entry is at position 0, so the range starts below 0 if a stride is negative.
    """
    last_steps = [(side - 1) * stride for side, stride in zip(shape, strides, strict=True)]
    lowest = sum(min(step, 0) for step in last_steps)
    highest = sum(max(step, 0) for step in last_steps)
    return range(lowest, highest + 1)


class StridedSource(Source):
    """A matrix that is read by fetching all that a few rows span, and picking their entries out of that.

    `span` holds everything from the matrix's lowest entry to its highest, as one row. `strides` count
    entries, and may be negative or zero.
    """

    def __init__(self, span: RawSource, name: str, shape: tuple[int, int], strides: tuple[int, int]):
        self.name = name
        self.shape = shape
        self.dtype = span.dtype
        self.layout = StorageLayout("file", scratch_per_entry=2 * self.dtype.itemsize)
        self._span = span
        self._strides = strides
        self._first_entry = -span_of(shape, strides).start  # where entry [0, 0] lies in the span

    def read(self, box: Box, into: Array) -> None:
        """Read a box in pieces that each span a limited part of the file, gaps included.

        Several rows are read together only if the gap between one row's end and the next one's start is
        small.
        """
        max_entries = min(box.area, _MAX_ENTRIES_PER_READ)
        row_step, column_step = (max(1, abs(stride)) for stride in self._strides)
        gap_bytes = (row_step - column_step * len(box.columns)) * self.dtype.itemsize
        height = max(1, max_entries // row_step) if gap_bytes <= _MAX_GAP_BYTES else 1
        width = max(1, max_entries // column_step)
        for rows in cut(box.rows, height):
            for columns in cut(box.columns, width):
                piece = Box(rows, columns)
                into[piece.within(box)] = self._read_piece(piece)

    def _read_piece(self, box: Box) -> Array:
        """Read all that a box spans, gaps included, and return a strided view of the box's entries."""
        row_stride, column_stride = self._strides
        positions = span_of(box.shape, self._strides)
        corner = self._first_entry + box.rows.start * row_stride + box.columns.start * column_stride
        values = np.empty((1, len(positions)), self.dtype)
        self._span.read(Box(range(1), range(corner + positions.start, corner + positions.stop)), values)
        # `as_strided` goes through NumPy's array interface, which has no name for bfloat16.
        bits = values[0, -positions.start :].view(f"V{self.dtype.itemsize}")
        byte_strides = [stride * self.dtype.itemsize for stride in self._strides]
        return as_strided(bits, box.shape, byte_strides).view(self.dtype)

    @property
    def identity(self) -> Hashable:
        return self._span.identity, self.shape, self._strides

    def fingerprint(self) -> Fingerprint:
        return self._span.fingerprint() | {"strides": list(self._strides)}

    @property
    def children(self) -> tuple[Source, ...]:
        return (self._span,)


def open_strided(
    path: Path, name: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, offset: int
) -> Matrix:
    """Open an array whose first entry is at byte `offset` of a file. `strides` count entries."""
    native_numeric(dtype, name)
    if len(shape) > 2:
        flat_shape = shape[0], math.prod(shape[1:])
        flat_strides = strides[0], _flattened_stride(name, shape, strides)
        return replace(open_strided(path, name, flat_shape, flat_strides, dtype, offset), axes=shape)
    order = order_of(shape, strides)

    def make_source(sides: tuple[int, int]) -> Source:
        stored_strides = strides[::-1] if order == "F" else strides
        row_stride = stored_strides[0] if len(stored_strides) == 2 else 0  # A vector is one row.
        column_stride = stored_strides[-1]
        rows_are_adjacent = sides[0] == 1 or row_stride == sides[1]
        rows_are_dense = sides[1] == 1 or column_stride == 1
        if 0 in sides or (rows_are_adjacent and rows_are_dense):
            return open_raw(path, name, sides, dtype, offset).source
        positions = span_of(sides, (row_stride, column_stride))
        span = RawSource(path, (1, len(positions)), dtype, offset + positions.start * dtype.itemsize)
        return StridedSource(span, name, sides, (row_stride, column_stride))

    return stored_array(name, shape, order, make_source)


def _flattened_stride(name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return the one stride that steps through all the axes after the first. Refuse if there is none."""
    axes = [(side, stride) for side, stride in zip(shape[1:], strides[1:], strict=True) if side > 1]
    if any(outer != side * inner for (_, outer), (side, inner) in pairwise(axes)):
        raise InputError(
            f"{name} has {len(shape)} dimensions that are stored out of order: save it contiguous"
        )
    return axes[-1][1] if axes else 1
