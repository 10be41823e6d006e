"""A view with any strides of values that lie uncompressed in a file."""

import math
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided

from blockmm.errors import InputError
from blockmm.formats.files import open_stretch
from blockmm.formats.raw import RawSource
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, native_numeric
from blockmm.util.geometry import Box, cut

_LONGEST_STRETCH = 1 << 18  # in entries
# Reading through a gap of up to this many bytes costs less than another call.
_SHORT_GAP = 1 << 15


def order_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
    """The order in which lines are densest. The transpose gets the other one, unless it is the same view."""
    if len(shape) != 2:
        return "C"
    if 1 in shape or abs(strides[0]) == abs(strides[1]):
        return "F" if (shape[0], strides[1]) > (shape[1], strides[0]) else "C"
    return "F" if abs(strides[0]) < abs(strides[1]) else "C"


def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> range:
    """The positions from the lowest to the highest entry of a view, counted from its first."""
    ends = [(side - 1) * stride for side, stride in zip(shape, strides, strict=True)]
    return range(sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1)


class StridedSource(Source):
    """Reads the stretch that a few rows span, and picks the entries out of it."""

    def __init__(self, stretch: RawSource, name: str, shape: tuple[int, int], strides: tuple[int, int]):
        self.name = name
        self.shape = shape
        self.dtype = stretch.dtype
        self.layout = StorageLayout("file", scratch_per_entry=2 * self.dtype.itemsize)
        self._stretch = stretch
        self._strides = strides
        self._first = -reach(shape, strides).start

    def read(self, box: Box, into: Array) -> None:
        limit = min(box.area, _LONGEST_STRETCH)
        down, across = (max(1, abs(stride)) for stride in self._strides)
        gap = (down - across * len(box.columns)) * self.dtype.itemsize
        height = max(1, limit // down) if gap <= _SHORT_GAP else 1
        for rows in cut(box.rows, height):
            for columns in cut(box.columns, max(1, limit // across)):
                into[Box(rows, columns).within(box)] = self._view(Box(rows, columns))

    def _view(self, box: Box) -> Array:
        span = reach(box.shape, self._strides)
        corner = self._first + box.rows.start * self._strides[0] + box.columns.start * self._strides[1]
        values = np.empty((1, len(span)), self.dtype)
        self._stretch.read(Box(range(1), range(corner + span.start, corner + span.stop)), values)
        # NumPy's array interface has no name for bfloat16.
        bits = values[0, -span.start :].view(f"V{self.dtype.itemsize}")
        steps = [stride * self.dtype.itemsize for stride in self._strides]
        return as_strided(bits, box.shape, steps).view(self.dtype)

    @property
    def identity(self) -> Hashable:
        return self._stretch.identity, self.shape, self._strides

    def fingerprint(self) -> Fingerprint:
        return self._stretch.fingerprint() | {"strides": list(self._strides)}

    @property
    def children(self) -> tuple[Source, ...]:
        return (self._stretch,)


def open_strided(
    path: Path, name: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, offset: int
) -> Matrix:
    """`strides` count entries. The first entry is at byte `offset`."""
    native_numeric(dtype, name)
    if len(shape) > 2:
        axes = [(side, stride) for side, stride in zip(shape[1:], strides[1:], strict=True) if side > 1] or [
            (1, 1)
        ]
        if any(outer != side * inner for (_, outer), (side, inner) in pairwise(axes)):
            raise InputError(
                f"{name} has {len(shape)} dimensions that are stored out of order: save it contiguous"
            )
        sides, steps = (shape[0], math.prod(shape[1:])), (strides[0], axes[-1][1])
        return replace(open_strided(path, name, sides, steps, dtype, offset), axes=shape)
    order = order_of(shape, strides)

    def make(sides: tuple[int, int]) -> Source:
        down, across = (0, *(strides[::-1] if order == "F" else strides))[-2:]
        if 0 in sides or ((sides[0] == 1 or down == sides[1]) and (sides[1] == 1 or across == 1)):
            return open_stretch(path, name, sides, dtype, offset).source
        span = reach(sides, (down, across))
        stretch = RawSource(path, (1, len(span)), dtype, offset + span.start * dtype.itemsize)
        return StridedSource(stretch, name, sides, (down, across))

    return Matrix.stored(name, shape, order, make)
