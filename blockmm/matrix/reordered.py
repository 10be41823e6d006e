"""Flatten a column-major array of three or more axes into the matrix that NumPy's `reshape` would give."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.transforms import with_view_step
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box


class ReorderedSource(Source):
    """Rows that run over `axes` in C order, read from a source whose rows run over them in Fortran order."""

    def __init__(self, stored: Source, axes: tuple[int, ...]) -> None:
        self.name = stored.name
        self.shape = stored.shape
        self.dtype = stored.dtype
        # Reading row by row is slower than the disk. Declaring scratch memory, even one byte, marks a source
        # that is not a plain file, so that its speed of reading is measured by itself.
        scratch = max(1, stored.layout.scratch_per_entry)
        self.layout = replace(stored.layout, scratch_per_entry=scratch, is_zero_copy=False)
        self.description = f"axes {axes}"  # part of stored fingerprints
        self._stored = stored
        self._axes = axes

    @property
    def children(self) -> tuple[Source, ...]:
        return (self._stored,)

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        # Turn each row's number into an index along each axis in C order, and back into a number in F order.
        stored_rows = np.ravel_multi_index(np.unravel_index(box.rows, self._axes), self._axes, order="F")
        for index, row in enumerate(stored_rows.tolist()):
            self._stored.read(Box(range(row, row + 1), box.columns), into[index : index + 1])

    @property
    def identity(self) -> Hashable:
        return self._stored.identity, self.description

    def fingerprint(self) -> Fingerprint | None:
        content = self._stored.fingerprint()
        return None if content is None else with_view_step(content, self.description)
