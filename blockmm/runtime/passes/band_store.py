"""Where a pass finds its bands on the host: kept in memory, in the source's own memory, or read ahead.

A *pass* multiplies the matrix by a few vectors, one *band* of whole rows at a time. A *lane* is the pipeline
of one device, and has its own share of the bands. A *zero-copy* source is in memory already, so its bands are
only viewed.
"""

import uuid
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from blockmm.kernels.panels import PanelTransform
from blockmm.matrix.kept import KeptSource
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import array_for_reading, stored_source, zero_copy_view
from blockmm.planning.pass_memory import READS_AHEAD
from blockmm.planning.pass_plan import PassPlan
from blockmm.product import Product
from blockmm.runtime.passes.band_file import BandFile
from blockmm.runtime.timeline import Timeline
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut


class _Read(NamedTuple):
    """The reading of one band, which is under way."""

    buffer: Array  # that the lane gave for it, and can use again afterwards
    values: Array  # in that buffer, or among the kept rows
    pieces: list[Future[None]]
    is_kept: bool


class BandStore:
    """The host's part of a matrix that is passed over many times, and the threads that read the rest.

    It keeps the same leading rows for good. Passes go through the rows in a cycle, so a cache that evicted
    old bands would never have the one that is needed.
    """

    def __init__(self, product: Product, plan: PassPlan, timeline: Timeline) -> None:
        self._product = product
        self._plan = plan
        self._timeline = timeline
        self._source = product.streamed("a")
        self._kept_rows = product.region.rows[: plan.host_rows]
        self._kept_box = self._box(self._kept_rows)
        self._kept_values = self._allocate(0)
        if not self._source.layout.is_zero_copy:
            memory = self._allocate(len(self._kept_rows))
            self._kept_values = array_for_reading(self._source, memory, self._kept_box)
        self._loaded: set[range] = set()  # the bands among the kept rows that have been read
        self._file = BandFile(plan.scratch.folder) if plan.scratch else None
        self._bands_for_file: set[range] = set()  # those that are being read, and will be kept nowhere else
        self._readers = ThreadPoolExecutor(max(1, plan.readers.threads), "blockmm reader")
        self._name = uuid.uuid4().hex  # marks this store as the owner of what `as_matrix` gives

    def _box(self, rows: range) -> Box:
        """Return the rectangle of some rows, in the source's own orientation."""
        box = Box(rows, self._product.region.depth)
        return box.T if self._product.a.transposed else box

    def _allocate(self, rows: int) -> Array:
        row_bytes = len(self._product.region.depth) * self._source.dtype.itemsize
        return system.allocate_for_reading(rows * row_bytes)

    def new_buffers(self) -> list[Array]:
        """Allocate the buffers into which one lane's bands are read ahead."""
        return [self._allocate(self._plan.band_rows) for _ in range(READS_AHEAD)]

    def transform(self, band: range) -> PanelTransform | None:
        """Return the transform that the kernel is to apply to a band, if there is one.

        That is a centring or scaling which is left for the device, so bands are read and kept without it.
        """
        transform = self._product.panel_transform("a", self._box(band))
        return transform.T if transform and self._product.a.transposed else transform

    def holds(self, band: range) -> bool:
        """Tell whether a band has been read, and stays in memory."""
        return band in self._loaded

    def needs_reading(self, band: range) -> bool:
        """Tell whether a band must be copied from the source, since it cannot be viewed where it lies."""
        return not (self._source.layout.is_zero_copy or self.holds(band) or self._is_mapped(band))

    def _is_to_be_kept(self, band: range) -> bool:
        """Tell whether a band is among the leading rows of which the store keeps a copy."""
        return band.start in self._kept_rows and not self._source.layout.is_zero_copy

    def _is_mapped(self, band: range) -> bool:
        """Tell whether a band is mapped from the page cache, which takes whole stored rows."""
        has_whole_rows = self._box(band).shape[1] == self._source.shape[1]
        return self._plan.problem.a.access.can_be_mapped and has_whole_rows and not self._is_to_be_kept(band)

    @contextmanager
    def reading(
        self, bands: Iterable[range], buffers: list[Array], on_device: Container[range] = ()
    ) -> Iterator["BandReader"]:
        """Start to read some bands, which must then be taken in this order.

        Those that will stay `on_device` are not kept here as well. Ctrl-C could leave a read unaccounted for,
        so any band that needs reading must be asked for from a lane's thread.
        """
        unread = deque(
            (band, self._is_to_be_kept(band) and band not in on_device)
            for band in bands
            if self.needs_reading(band)
        )
        if self._file:
            unkept = (band for band, is_kept in unread if not is_kept and band not in on_device)
            self._bands_for_file.update(band for band in unkept if band not in self._file)
        reader = BandReader(self, unread)
        try:
            for buffer in buffers:
                reader.read_next(buffer)
            yield reader
        finally:
            reader.abandon()

    def start_reading(self, band: range, buffer: Array, is_kept: bool) -> _Read:
        """Have the reader threads read a band, into its place among the kept rows or else into `buffer`."""
        box = self._box(band)
        values = self._kept_view(box) if is_kept else array_for_reading(self._source, buffer, box)
        if self._file and band in self._file and not is_kept:
            return _Read(buffer, values, [self._readers.submit(self._read_from_file, band, values)], is_kept)
        pieces = [
            self._readers.submit(self._read_piece, piece, values[piece.within(box)])
            for piece in self._source.layout.pieces(box, self._plan.readers.entries)
        ]
        return _Read(buffer, values, pieces, is_kept)

    def _kept_view(self, box: Box) -> Array:
        return self._kept_values[box.within(self._kept_box)]

    def _read_from_file(self, band: range, into: Array) -> None:
        assert self._file
        with self._timeline.host_span("read", "readers"):
            self._file.read(band, into)
        self._timeline.count("bytes_read", into.nbytes)

    def _read_piece(self, piece: Box, into: Array) -> None:
        with self._timeline.host_span("read", "readers"):
            self._source.read(piece, into)
        # A chunk is decoded whole, however little of it the band needs.
        decoded = self._source.layout.whole_chunks(piece, self._source.shape)
        self._timeline.count("bytes_read", decoded.area * into.itemsize)

    @contextmanager
    def view(self, band: range, read: _Read | None) -> Iterator[Array]:
        """Give a band as (rows × length), whichever way it is stored, once any `read` of it has finished."""
        box = self._box(band)
        holding: AbstractContextManager[Array]
        if read:
            for piece in read.pieces:
                piece.result()
            if read.is_kept:
                self._loaded.add(band)
            elif self._file and band in self._bands_for_file:
                self._bands_for_file.remove(band)
                self._file.write(band, read.values)
            holding = nullcontext(read.values)
        elif self.holds(band):
            holding = nullcontext(self._kept_view(box))
        else:
            holding = zero_copy_view(self._source, box)
        with holding as values:
            if not read and self._is_mapped(band):
                self._timeline.count("bytes_read", values.nbytes)
            yield values.T if self._product.a.transposed else values

    def unread_kept_bands(self) -> list[range]:
        """Return the bands that must be loaded before `as_matrix` is called."""
        if not self._can_serve_as_matrix:
            return []
        return [band for band in cut(self._kept_rows, self._plan.band_rows) if self.needs_reading(band)]

    def load(self, bands: list[range], raise_if_stopped: Callable[[], None]) -> None:
        """Read some of the bands that are to be kept."""
        # They go straight to their places, so the buffers only say how many are read at once.
        with self.reading(bands, [self._kept_values] * READS_AHEAD) as reader:
            for band in bands:
                with reader.take(band):
                    raise_if_stopped()

    @property
    def _can_serve_as_matrix(self) -> bool:
        """Whether it keeps any rows, and keeps them as they are stored."""
        return self._source is stored_source(self._source) and self._kept_box.area > 0

    def as_matrix(self) -> Matrix:
        """Return the matrix as an operand that takes the kept rows from memory."""
        matrix = self._product.a
        source = self._source
        if not self._can_serve_as_matrix:
            return matrix
        if source.layout.is_zero_copy:
            with zero_copy_view(source, self._kept_box) as values:
                return matrix.with_source(KeptSource(source, self._kept_box, values, self._name))
        return matrix.with_source(KeptSource(source, self._kept_box, self._kept_values, self._name))

    def close(self) -> None:
        self._readers.shutdown(wait=False)
        if self._file:
            self._file.close()
        self._kept_values = self._allocate(0)
        self._loaded.clear()


class BandReader:
    """Reads one lane's bands ahead of it, in one pass."""

    def __init__(self, store: BandStore, unread: deque[tuple[range, bool]]) -> None:
        """`unread` has the bands to read, in order, each with whether the store is to keep it."""
        self._store = store
        self._unread = unread
        self._reads: dict[range, _Read] = {}

    def read_next(self, buffer: Array) -> None:
        """Start to read the next band, if one is left, with a buffer that has become free."""
        if self._unread:
            band, is_kept = self._unread.popleft()
            self._reads[band] = self._store.start_reading(band, buffer, is_kept)

    @contextmanager
    def take(self, band: range) -> Iterator[Array]:
        """Give a band's values. When the context ends, its buffer is used for the next read."""
        with self._store.view(band, self._reads.get(band)) as values:
            yield values
        if read := self._reads.pop(band, None):
            self.read_next(read.buffer)

    def abandon(self) -> None:
        """Cancel the reads that have not begun, and wait for the others, so that the buffers are free."""
        pieces = [piece for read in self._reads.values() for piece in read.pieces]
        wait([piece for piece in pieces if not piece.cancel()])
