"""Keep the selected columns of sparse rows as they were read, and add up any entries that repeat."""

from typing import Any

import numpy as np

from blockmm.matrix.selection import Positions, as_array, as_index
from blockmm.matrix.sparse import SparseBlock
from blockmm.util.dtypes import Array

BYTES_PER_COLUMN = 24  # for the table of where each column goes, while it is built, or for scipy's own


class ColumnPicker:
    """Picks the same `columns`, in any order and with repeats, from one block after another."""

    def __init__(self, columns: Positions, width: int) -> None:
        self._columns = columns
        self._keeps_all = columns == range(width)
        # Where each stored column goes, or -1. Such a table cannot send one column to several places.
        self._targets: Array | None = None
        if not self._keeps_all:
            dtype = np.int32 if len(columns) <= np.iinfo(np.int32).max else np.int64
            targets: Array = np.full(width, -1, dtype)
            targets[as_index(columns)] = np.arange(len(columns))
            if np.count_nonzero(targets >= 0) == len(columns):
                self._targets = targets

    def pick(self, block: SparseBlock) -> SparseBlock:
        """Return the selected columns of a block whose indices are in range, but may repeat within a row."""
        # Rising indices cannot repeat. Picking may spoil their order, so that is checked first.
        has_rising_indices = block.as_scipy().has_canonical_format
        if self._targets is not None:
            # This has no branch for each entry, and so is about twice as quick as scipy.
            indices = self._targets.take(block.indices, mode="wrap")
            kept = np.flatnonzero(indices >= 0)
            indptr = np.searchsorted(kept, block.indptr)
            block = SparseBlock(block.values[kept], indices[kept], indptr, len(self._columns))
        elif not self._keeps_all:
            block = _from_scipy(block.as_scipy()[:, as_array(self._columns)])
        if has_rising_indices:
            return block
        array = block.as_scipy()
        array.sum_duplicates()
        return _from_scipy(array)


def _from_scipy(array: Any) -> SparseBlock:
    return SparseBlock(array.data, array.indices, array.indptr, array.shape[1])
