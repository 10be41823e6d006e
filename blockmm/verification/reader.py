"""Read a check's matrices in small float64 blocks, and measure their rows without overflow or underflow."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, double_of, product_dtype
from blockmm.util.geometry import Box, cut
from blockmm.verification.claim import Claim

_MIN_BLOCK_ENTRIES = 64
_MAX_BLOCK_ENTRIES = 1 << 20
_WORKING_COPIES = 5  # of a block in float64, which a check may hold at once


class Reader:
    """Reads the inputs of a claim, and any `others`, a block at a time, within a quarter of `memory`."""

    def __init__(self, claim: Claim, memory: int, *others: Matrix) -> None:
        matrices = [*claim.inputs, *others]
        self.dtype = double_of(product_dtype(claim.dtype, *(matrix.dtype for matrix in others)))
        bytes_per_entry = max(map(_read_bytes_per_entry, matrices)) + _WORKING_COPIES * self.dtype.itemsize
        # The most entries in a block.
        self.entries = max(_MIN_BLOCK_ENTRIES, min(_MAX_BLOCK_ENTRIES, memory // 4 // bytes_per_entry))
        # A chunk is decoded whole, however little of it is wanted, so this memory comes on top.
        self.chunk_bytes = max(
            math.prod(matrix.view.layout.chunk) * _read_bytes_per_entry(matrix) for matrix in matrices
        )

    def blocks(self, matrix: Matrix, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield the place and the values of each block of a matrix, or of `box`. The values are copies."""
        for stored_box, stored in matrix.scan(self.entries, box):
            # What was read may be a whole chunk, which is converted only a block at a time.
            width = min(len(stored_box.columns), self.entries)
            height = self.entries // width
            for rows, columns in product(cut(stored_box.rows, height), cut(stored_box.columns, width)):
                block = Box(rows, columns)
                yield block, stored[block.within(stored_box)].astype(self.dtype)


def _read_bytes_per_entry(matrix: Matrix) -> int:
    """Return the bytes of an entry, with those of the temporaries that reading and decoding it takes."""
    return matrix.dtype.itemsize + matrix.view.layout.scratch_per_entry


class RowMagnitudes(NamedTuple):
    """The magnitudes in the rows of a block, scaled so that their squares neither overflow nor vanish."""

    peaks: Array  # each row's largest magnitude
    relative_squares: Array  # each entry's (magnitude / peak)²

    @classmethod
    def of(cls, values: Array) -> "RowMagnitudes":
        magnitudes = np.abs(values)
        peaks = magnitudes.max(1)
        magnitudes /= np.where(peaks > 0, peaks, 1)[:, None]
        return cls(peaks, np.square(magnitudes, out=magnitudes))

    @property
    def norms(self) -> Array:
        norms: Array = self.peaks * np.sqrt(self.relative_squares.sum(1))
        return norms


class LineSizes:
    """The largest magnitude and the norm of each of some rows or columns, gathered from blocks of them."""

    def __init__(self, count: int) -> None:
        self.peaks = np.zeros(count)
        self.norms = np.zeros(count)

    def add(self, block: RowMagnitudes, lines: slice = slice(None)) -> None:
        """Take in a block whose rows are further parts of these `lines`."""
        self.peaks[lines] = np.maximum(self.peaks[lines], block.peaks)
        self.norms[lines] = np.hypot(self.norms[lines], block.norms)


def row_norms(values: Array) -> Array:
    """Return the norm of each row, also where its squares would leave the range of float64."""
    return RowMagnitudes.of(values).norms
