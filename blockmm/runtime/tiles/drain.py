"""Take a finished tile off its device: check it, run the epilogue, download it and store it.

A tile leaves in *strips* of rows, and the epilogue may yield several *parts* for each. The host stores one
part while the device works on the next. A *fused* tile is not finished beforehand: each strip is multiplied
only as it is drained. A *scanned* tile is multiplied in pieces of its own, and its parts usually leave at the
end.

A *tile* is a rectangle of C, and a *lane* is the pipeline that computes tiles on one device. The *epilogue*
is the receiver's work on the device, which decides what is downloaded: all of the sums, or a *selection*. Its
*side input* is a vector that it needs from the host, such as a cutoff for each row.
"""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field

from torch import Tensor

from blockmm.errors import LaneFault
from blockmm.forms.anomalies import Anomaly
from blockmm.forms.base import TileSearch
from blockmm.planning.memory import WAITING_PARTS
from blockmm.runtime.link import Arrival, Link, nothing
from blockmm.runtime.monitor import Monitor
from blockmm.runtime.tiles.delivery import Receiver
from blockmm.runtime.tiles.scanned import Scanned
from blockmm.runtime.tiles.scheduler import LaneState, Scheduler
from blockmm.runtime.tiles.sums import SampledEntries, TileSums
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Tile, cut

# A strip's rectangle, and a function that waits for the download of one of its parts. The function `nothing`
# stands for a download of no data, and marks a good moment to store what has arrived.
_Download = tuple[Box, Arrival]
_Arrived = deque[tuple[Box, tuple[Array, ...]]]


@dataclass
class Drain:
    """Drains one lane's tiles. Threads may run it for several tiles, and then take turns at the device."""

    state: LaneState
    link: Link
    scheduler: Scheduler
    receiver: Receiver
    monitor: Monitor
    timeline: Timeline
    _device_turn: threading.Lock = field(default_factory=threading.Lock)

    def run(self, sums: TileSums) -> None:
        """Deliver all of a tile to the receiver, and tell the scheduler that it is finished.

        The loop stays one download ahead: it waits for a part, queues the next, and only then stores the
        first. The link has two download buffers, so a part's arrays stay valid for just that long.
        """
        tile = sums.tile
        is_fused = self.state.shape.is_fused
        if sums.may_overflow:
            self.receiver.expect_overflow()
        arrived: _Arrived = deque()
        with ExitStack() as turn:
            turn.enter_context(self._device_turn)
            downloads = turn.enter_context(closing(self._downloads(sums)))
            queued: _Download | None = next(downloads)
            while queued:
                self.monitor.check()
                strip, arrival = queued
                queued = None
                try:
                    if parts := arrival():
                        # A fused tile's parts may wait for longer than the download's buffer is theirs.
                        arrived.append((strip, tuple(part.copy() for part in parts) if is_fused else parts))
                    del arrival  # It may hold a selection on the device.
                    queued = next(downloads, None)
                except LaneFault:
                    first_unstored = arrived[0][0] if arrived else strip
                    self._hand_back(tile, first_unstored.rows.start)
                    raise
                if not queued:
                    turn.close()  # so that the next tile has the device while the last parts are stored
                # A fused tile's parts are best stored once the next strip's product has been queued, since
                # the device is then busy meanwhile. Only a few may wait for that.
                strip_has_more_parts = queued is not None and queued[1] is not nothing
                can_wait = is_fused and strip_has_more_parts and len(arrived) < WAITING_PARTS
                if not can_wait:
                    self._store(tile, arrived, is_last=not queued)
        if sums.check.has_underflow:
            self.timeline.count(Anomaly.TINY_SUMS)
        self.timeline.tile_done(self.state.name, sums.check.largest_error)
        self.scheduler.finish(self.state, tile)

    def _store(self, tile: Tile, arrived: _Arrived, is_last: bool) -> None:
        """Give the receiver every part that has arrived, and commit the tile after its last."""
        with self.timeline.host_span("write", f"{self.state.name} write"):
            while arrived:
                strip, parts = arrived.popleft()
                self.receiver.put(strip, tile.depth, parts)
            if is_last:
                self.receiver.commit(tile)

    def _downloads(self, sums: TileSums) -> Generator[_Download, None, None]:
        """Queue the work on each strip, one download at a time, as the caller asks for the next."""
        if isinstance(sums, Scanned) and (yield from self._scan_downloads(sums)):
            return
        for rows in cut(sums.tile.rows, self.state.shape.strip_rows):
            box = Box(rows, sums.tile.columns)
            strip = sums.strip(box)
            if self.state.shape.is_fused or self.receiver.is_selective:
                # A fused strip's product has just been queued, and a selection is about to make the host
                # wait. In both cases, now is the time to store what has arrived.
                yield box, nothing
            side_input = self.receiver.side_input(box)
            if side_input is not None:
                strip = strip._replace(side_input=self.link.send(side_input))
            yield from self._part_downloads(sums, box, self.receiver.epilogue(strip), sums.samples(strip))

    def _scan_downloads(self, sums: Scanned) -> Generator[_Download, None, bool]:
        """Queue a scan of the whole tile, and tell whether that has made its strips unnecessary."""
        tile = sums.tile
        # The parts have entries of any rows. They count as the first strip's, so that a lane which is lost
        # hands back all of the tile.
        first_strip = Box(tile.rows[: self.state.shape.strip_rows], tile.columns)
        yield first_strip, nothing
        scan = sums.start_scan()
        if scan is None:
            return False
        # Parts may leave before the tile ends, so rescoring is checked at once, and the scan at the end.
        yield from self._part_downloads(sums, first_strip, iter(()), sums.scan_samples())
        search = self.receiver.tile_search(scan)
        self._send_cutoffs(search, sums)
        for piece in sums.pieces():
            yield from self._part_downloads(sums, first_strip, search.take(piece))
            if search.has_given_up:
                return False
        # Other lanes may have raised the cutoffs meanwhile, which saves rescoring and merging.
        self._send_cutoffs(search, sums)
        yield from self._part_downloads(sums, first_strip, search.finish(), sums.scan_samples())
        return True

    def _send_cutoffs(self, search: TileSearch, sums: TileSums) -> None:
        cutoffs = self.receiver.side_input(sums.tile.box)
        assert cutoffs is not None
        on_device = self.link.send(cutoffs)

        def take_cutoffs() -> tuple[Tensor, ...]:
            search.take_cutoffs(on_device)
            return ()

        # The search works on the stream of the downloads, although here there is nothing to download.
        with sums.burst():
            self.link.download(take_cutoffs, sums.buffer)

    def _part_downloads(
        self,
        sums: TileSums,
        box: Box,
        parts: Iterator[tuple[Tensor, ...]],
        unchecked: SampledEntries | None = None,
    ) -> Iterator[_Download]:
        """Queue the work that gives each of a strip's parts, and its download. Check before yielding any.

        The check compares a few sampled entries with the host's own sums. They are downloaded first, and
        compared once the first part has been queued.
        """
        samples_arrival: Arrival = nothing
        if unchecked:
            entries = unchecked.entries
            samples_arrival = self.link.download(lambda: (entries,), sums.buffer)
        while True:
            with sums.burst() if self.receiver.is_selective else nullcontext():
                arrival = self.link.download(lambda: next(parts, ()), sums.buffer)
            if unchecked:
                (found,) = samples_arrival()
                sums.check.compare(found, self.state.name, unchecked.rows)
                unchecked = None
            if arrival is nothing:
                # The epilogue has no more parts. Wait for its last work, so that the buffer may be used
                # again.
                sums.buffer.for_host()
                return
            yield box, arrival
            del arrival  # It may hold a selection on the device.

    def _hand_back(self, tile: Tile, first_row: int) -> None:
        """Commit a failing lane's rows before `first_row`, so that only the others are computed again."""
        if delivered := range(tile.rows.start, first_row):
            self.receiver.commit(tile._replace(rows=delivered))
            self.scheduler.finish(self.state, tile, rest=tile._replace(rows=range(first_row, tile.rows.stop)))
