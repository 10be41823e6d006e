"""Where a pass finds its bands on the host: kept in memory, lent by the source, or read ahead."""

import uuid
from collections import deque
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from blockmm.kernels.panels import PanelTransform
from blockmm.matrix.kept import KeptSource
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import array_for_reading, stored_source, zero_copy_view
from blockmm.planning.pass_plan import READS_AHEAD, PassPlan
from blockmm.product import Product
from blockmm.runtime.timeline import Timeline
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut


class _Read(NamedTuple):
    buffer: Array
    values: Array
    pieces: list[Future[None]]
    is_kept: bool


class BandStore:
    """The same leading rows stay for good. Under any rule of eviction, a cyclic pass would find nothing."""

    def __init__(self, product: Product, plan: PassPlan, timeline: Timeline) -> None:
        self._product, self._plan, self._timeline = product, plan, timeline
        self._source = product.streamed("a")
        self._kept_rows = product.region.rows[: plan.host_rows]
        self._kept_box, self._kept = self._box(self._kept_rows), self._allocate(0)
        self._loaded: set[range] = set()
        self._readers = ThreadPoolExecutor(max(1, plan.readers.threads), "blockmm reader")
        self._name = uuid.uuid4().hex
        if not self._source.layout.is_zero_copy:
            self._kept = array_for_reading(self._source, self._allocate(len(self._kept_rows)), self._kept_box)

    def _box(self, rows: range) -> Box:
        """In the source's own orientation."""
        box = Box(rows, self._product.region.depth)
        return box.T if self._product.a.transposed else box

    def _allocate(self, rows: int) -> Array:
        return system.allocate_for_reading(
            rows * len(self._product.region.depth) * self._source.dtype.itemsize
        )

    def new_buffers(self) -> list[Array]:
        return [self._allocate(self._plan.band_rows) for _ in range(READS_AHEAD)]

    def transform(self, band: range) -> PanelTransform | None:
        """Return the transform that the kernel is to apply to a band, if there is one."""
        transform = self._product.panel_transform("a", self._box(band))
        return transform.T if transform and self._product.a.transposed else transform

    def _is_kept(self, band: range) -> bool:
        return band.start in self._kept_rows and not self._source.layout.is_zero_copy

    def holds(self, band: range) -> bool:
        return band in self._loaded

    def _is_mapped(self, band: range) -> bool:
        is_whole = self._box(band).shape[1] == self._source.shape[1]
        return self._plan.problem.a.access.can_be_mapped and is_whole and not self._is_kept(band)

    @contextmanager
    def reading(
        self, bands: Iterable[range], buffers: list[Array], on_device: Container[range] = ()
    ) -> Iterator["Bands"]:
        """Starts at once. The bands must be taken in this order. Those `on_device` are not kept here too."""
        is_zero_copy = self._source.layout.is_zero_copy
        unread = (
            band for band in bands if not (is_zero_copy or band in self._loaded or self._is_mapped(band))
        )
        ahead = Bands(self, deque((band, self._is_kept(band) and band not in on_device) for band in unread))
        try:
            for buffer in buffers:
                ahead.read_next(buffer)
            yield ahead
        finally:
            ahead.abandon()

    def start_reading(self, band: range, buffer: Array, is_kept: bool) -> _Read:
        box, source = self._box(band), self._source
        values = self._kept[box.within(self._kept_box)] if is_kept else array_for_reading(source, buffer, box)
        pieces = [
            self._readers.submit(self._read, piece, values[piece.within(box)])
            for piece in source.layout.pieces(box, self._plan.readers.entries)
        ]
        return _Read(buffer, values, pieces, is_kept)

    def _read(self, piece: Box, into: Array) -> None:
        with self._timeline.host_span("read", "readers"):
            self._source.read(piece, into)
        self._timeline.count("bytes_read", into.nbytes)

    @contextmanager
    def view(self, band: range, read: _Read | None) -> Iterator[Array]:
        """As (rows × length), whichever way it is stored."""
        box = self._box(band)
        holding: AbstractContextManager[Array]
        if read:
            for piece in read.pieces:
                piece.result()
            if read.is_kept:
                self._loaded.add(band)
            holding = nullcontext(read.values)
        elif band in self._loaded:
            holding = nullcontext(self._kept[box.within(self._kept_box)])
        else:
            holding = zero_copy_view(self._source, box)
        with holding as values:
            if not read and self._is_mapped(band):
                self._timeline.count("bytes_read", values.nbytes)
            yield values.T if self._product.a.transposed else values

    def as_matrix(self) -> Matrix:
        """The matrix as an operand that takes the kept rows from memory."""
        matrix, source = self._product.a, self._source
        if source is not stored_source(source) or not self._kept_box.area:
            return matrix
        if source.layout.is_zero_copy:
            with zero_copy_view(source, self._kept_box) as values:
                kept = KeptSource(source, self._kept_box, values, self._name)
        else:
            missing = [
                band for band in cut(self._kept_rows, self._plan.band_rows) if band not in self._loaded
            ]
            with self.reading(missing, [self._kept] * READS_AHEAD) as bands:
                for band in missing:
                    with bands.take(band):
                        pass
            kept = KeptSource(source, self._kept_box, self._kept, self._name)
        return matrix.with_source(kept)

    def close(self) -> None:
        self._readers.shutdown(wait=False)
        self._kept = self._allocate(0)
        self._loaded.clear()


class Bands:
    """One lane's bands in one pass."""

    def __init__(self, store: BandStore, unread: deque[tuple[range, bool]]) -> None:
        self._store, self._unread = store, unread
        self._reads: dict[range, _Read] = {}

    def read_next(self, buffer: Array) -> None:
        if self._unread:
            band, is_kept = self._unread.popleft()
            self._reads[band] = self._store.start_reading(band, buffer, is_kept)

    @contextmanager
    def take(self, band: range) -> Iterator[Array]:
        with self._store.view(band, self._reads.get(band)) as values:
            yield values
        if read := self._reads.pop(band, None):
            self.read_next(read.buffer)

    def abandon(self) -> None:
        """The buffers are free once this returns."""
        wait([piece for read in self._reads.values() for piece in read.pieces if not piece.cancel()])
