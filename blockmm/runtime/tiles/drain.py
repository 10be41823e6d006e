"""From a tile's sums to the receiver: check, select, download and store, strip by strip."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from blockmm.errors import LaneFault
from blockmm.forms.base import Strip
from blockmm.planning.memory import WAITING_PARTS
from blockmm.runtime.link import Arrival, Link, nothing
from blockmm.runtime.monitor import Monitor
from blockmm.runtime.tiles.scheduler import LaneState, Scheduler
from blockmm.runtime.tiles.split_k import Receiver
from blockmm.runtime.tiles.sums import TileSums
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Tile, cut


@dataclass
class Drain:
    state: LaneState
    link: Link
    scheduler: Scheduler
    receiver: Receiver
    monitor: Monitor
    timeline: Timeline
    _device_turn: threading.Lock = field(default_factory=threading.Lock)

    def run(self, sums: TileSums) -> None:
        """Parts are stored while the device is at the next strip, even if that is another tile's."""
        tile, name, is_fused = sums.tile, self.state.name, self.state.shape.is_fused
        waiting: list[tuple[Box, tuple[Array, ...]]] = []
        with ExitStack() as turn:
            turn.enter_context(self._device_turn)
            downloads = turn.enter_context(closing(self._downloads(sums)))
            following: tuple[Box, Arrival] | None = next(downloads)
            while following:
                self.monitor.check()
                (strip, arrival), following = following, None
                try:
                    if parts := arrival():
                        waiting.append((strip, tuple(part.copy() for part in parts) if is_fused else parts))
                    del arrival  # it may hold a selection on the device
                    following = next(downloads, None)
                except LaneFault:
                    self._hand_back(tile, (waiting[0][0] if waiting else strip).rows.start)
                    raise
                if following and following[1] is not nothing and is_fused and len(waiting) < WAITING_PARTS:
                    continue
                if not following:
                    turn.close()
                with self.timeline.host_span("write", f"{name} write"):
                    while waiting:
                        self.receiver.put(waiting[0][0], tile.depth, waiting.pop(0)[1])
                    if not following:
                        self.receiver.commit(tile)
        self.timeline.tile_done(name, sums.check.largest_error)
        self.scheduler.finish(self.state, tile)

    def _downloads(self, sums: TileSums) -> Generator[tuple[Box, Arrival], None, None]:
        for rows in cut(sums.tile.rows, self.state.shape.strip_rows):
            strip = sums.strip(box := Box(rows, sums.tile.columns))
            if self.state.shape.is_fused or self.receiver.is_selective:
                # Selecting makes the host wait, so what has arrived is stored first.
                yield box, nothing
            side_input = self.receiver.side_input(box)
            yield from self._parts(
                sums, strip if side_input is None else strip._replace(side_input=self.link.send(side_input))
            )

    def _parts(self, sums: TileSums, strip: Strip) -> Iterator[tuple[Box, Arrival]]:
        samples, parts = sums.samples(strip), self.receiver.epilogue(strip)
        entries = samples[1:] if samples else ()
        sampled = self.link.download(lambda: entries, sums.buffer) if samples else nothing
        while True:
            arrival = self.link.download(lambda: next(parts, ()), sums.buffer)
            if samples:
                sums.check.compare(sampled()[0], self.state.name, samples[0])
                samples = None
            if arrival is nothing:
                sums.buffer.for_host()
                return
            yield strip.box, arrival
            del arrival

    def _hand_back(self, tile: Tile, row: int) -> None:
        """Only the rows from this one on, so that the work on the others is kept."""
        if delivered := range(tile.rows.start, row):
            self.receiver.commit(tile._replace(rows=delivered))
            self.scheduler.finish(self.state, tile, tile._replace(rows=range(row, tile.rows.stop)))
