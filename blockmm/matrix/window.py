"""A rectangle of a matrix, as a lazy view."""

from contextlib import AbstractContextManager

from blockmm.matrix.source import Source
from blockmm.matrix.view import View
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box


class WindowSource(View):
    def __init__(self, inner: Source, box: Box) -> None:
        if isinstance(inner, WindowSource):
            box = inner.moved(box)
            inner = inner.inner
        self.box, self.recipe = box, f"{box} of {inner.shape}"
        super().__init__(inner, box.shape)

    def _storage(self) -> StorageLayout:
        return self.inner.layout

    def moved(self, box: Box) -> Box:
        return Box(*(own[part] for own, part in zip(self.box, box.slices, strict=True)))

    def read(self, box: Box, into: Array) -> None:
        # The chunks do not start where the window does, so the caller's cut does not bound what is touched.
        moved = self.moved(box)
        for piece in self.layout.pieces(moved, box.area) if self.layout.medium == "chunks" else [moved]:
            self.inner.read(piece, into[piece.within(moved)])

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        return self.inner.zero_copy_view(self.moved(box))

    def file_offset(self, box: Box) -> int:
        return self.inner.file_offset(self.moved(box))
