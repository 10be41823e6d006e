"""Hand the sums that lanes finish to the form and its writer, and journal what has become durable.

A *lane* is one device's pipeline. It sums a *tile* of C over a range of the inner dimension k, and sends it
off in *strips* of rows. The *form* decides what is kept of the sums: its *epilogue* runs on the device, and
turns a strip into the *parts* that are downloaded, such as all of its sums or only the best of each row.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor

from blockmm.forms.base import SearchForm, Strip, TileScan, TileSearch, Writer
from blockmm.kernels.libraries import threads_for
from blockmm.product import Product
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Tile


class Receiver(ABC):
    """Takes what lanes finish, from several threads at once. By default it wants all of the raw sums.

    For each strip, a lane asks for the `side_input`, runs the `epilogue` on its device, and calls `put` with
    each part that this yields. After a tile's last strip it calls `commit`.
    """

    is_selective = False  # whether the epilogue makes the host wait, to learn how much it has selected

    def side_input(self, box: Box) -> Array | None:
        """Return a vector that the epilogue needs on the device for a strip, if it needs one."""
        return None

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Yield the parts that are to be downloaded for a strip. This runs on the lane's device."""
        yield (strip.sums,)

    def tile_search(self, scan: TileScan) -> TileSearch:
        """Return what selects from a scanned tile. Only a form that accepts a scan is given such tiles."""
        raise NotImplementedError

    def expect_overflow(self) -> None:  # noqa: B027
        """Note that the sums which are put from now on may have overflowed."""

    @abstractmethod
    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        """Take a part of a strip that was summed over `depth`. The arrays are valid only during the call."""

    @abstractmethod
    def commit(self, tile: Tile) -> None:
        """Note that all of a tile's strips have been put."""


class Delivery(Receiver):
    """Takes sums over all of k, for the product's form and its writer."""

    def __init__(self, product: Product, writer: Writer, checkpoint: Checkpoint, timeline: Timeline) -> None:
        self._product = product
        self._writer = writer
        self._checkpoint = checkpoint
        self._timeline = timeline
        self.is_selective = product.needs.is_selective

    def side_input(self, box: Box) -> Array | None:
        return self._writer.side_input(box)

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Run the form's epilogue, and tell it whether all of C or only one triangle is computed."""
        parts = self._product.form.epilogue(strip._replace(coverage=self._product.coverage))

        def next_part() -> tuple[Tensor, ...]:
            # The number of threads is set for each part, since the caller does other work in between.
            with threads_for(strip.sums):
                return next(parts, ())

        return iter(next_part, ())

    def tile_search(self, scan: TileScan) -> TileSearch:
        form = self._product.form
        assert isinstance(form, SearchForm)
        return form.tile_search(scan)

    def expect_overflow(self) -> None:
        self._writer.expects_overflow = True

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        self._timeline.count("bytes_written", self._writer.put(box, parts))

    def commit(self, tile: Tile) -> None:
        """Journal whatever the writer has now made durable, and pass on the anomalies that it has met."""
        for finished in self._writer.commit(tile.box):
            self._checkpoint.record_finished(finished)
        for anomaly in self._writer.anomalies.copy():
            self._timeline.count(anomaly)
