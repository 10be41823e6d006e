"""A rectangle of a matrix, as a lazy view."""

from contextlib import AbstractContextManager

from blockmm.dtypes import Array
from blockmm.geometry import Box
from blockmm.planning.storage import Storage
from blockmm.sources.base import Source
from blockmm.sources.view import View


class WindowSource(View):
    def __init__(self, inner: Source, box: Box) -> None:
        if isinstance(inner, WindowSource):
            box = inner.moved(box)
            inner = inner.inner
        self.box, self.recipe = box, f"{box} of {inner.shape}"
        super().__init__(inner, box.shape)

    def _storage(self) -> Storage:
        return self.inner.storage

    def moved(self, box: Box) -> Box:
        return Box(*(own[part] for own, part in zip(self.box, box.slices, strict=True)))

    def read(self, box: Box, into: Array) -> None:
        # The chunks do not start where the window does, so the caller's cut does not bound what is touched.
        moved = self.moved(box)
        for piece in self.storage.pieces(moved, box.area) if self.storage.medium == "chunks" else [moved]:
            self.inner.read(piece, into[piece.within(moved)])

    def lend(self, box: Box) -> AbstractContextManager[Array]:
        return self.inner.lend(self.moved(box))

    def file_offset(self, box: Box) -> int:
        return self.inner.file_offset(self.moved(box))
