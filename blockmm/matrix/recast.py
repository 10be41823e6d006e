"""Lazy views that give a stored matrix's bits another meaning, or its lines another order."""

from dataclasses import replace

import numpy as np

from blockmm.matrix.source import Source
from blockmm.matrix.view import View
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box


class _Copying(View):
    def _storage(self) -> StorageLayout:
        return replace(self.inner.layout, is_zero_copy=False)


class ConjugateSource(_Copying):
    recipe = "conjugate"

    def read(self, box: Box, into: Array) -> None:
        self.inner.read(box, into)
        np.conjugate(into, out=into)


class ReinterpretedSource(_Copying):
    """Such as bfloat16, in a format that has only uint16 for it."""

    def __init__(self, inner: Source, dtype: DType) -> None:
        super().__init__(inner, inner.shape)
        self.dtype, self.recipe = dtype, f"bits of {dtype}"

    def read(self, box: Box, into: Array) -> None:
        self.inner.read(box, into.view(self.inner.dtype))


class ReorderedSource(_Copying):
    """The stored rows run over `axes` in Fortran order, and those of the view in C order."""

    def __init__(self, inner: Source, axes: tuple[int, ...]) -> None:
        super().__init__(inner, inner.shape)
        self._axes, self.recipe = axes, f"axes {axes}"

    def read(self, box: Box, into: Array) -> None:
        if box.area:
            rows = np.ravel_multi_index(np.unravel_index(box.rows, self._axes), self._axes, order="F")
            for index, row in enumerate(rows.tolist()):
                self.inner.read(Box(range(row, row + 1), box.columns), into[index : index + 1])
