"""Deal tiles to lanes as they become free, and take them back from lanes that fail."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from blockmm.errors import NoDeviceLeftError, log
from blockmm.geometry import Tile, cut
from blockmm.planning.plan import LaneShape, Plan
from blockmm.scheduler.monitor import Monitor

_LOOKAHEAD = 32  # tiles for each lane


class Demand(NamedTuple):
    """The part of a tile's depth for which blocks are still needed."""

    tile: Tile
    depth: range
    has_resident_panels: bool


class Seat:
    """The dealer's view of one lane."""

    def __init__(self, name: str, shape: LaneShape) -> None:
        self.name = name
        self.shape = shape
        self.unfinished: list[Tile] = []
        self.reserved: Tile | None = None
        self.demand: Demand | None = None  # kept current by the lane
        self.resident_part: range | None = None
        self.has_started = False


class Dealer:
    def __init__(self, plan: Plan, tiles: Iterable[Tile], names: list[str], monitor: Monitor) -> None:
        self.seats = [Seat(name, shape) for name, shape in zip(names, plan.lanes, strict=True)]
        self._plan = plan
        self._tiles = iter(tiles)
        self._pending: deque[Tile] = deque()
        self._monitor = monitor
        self._changed = monitor.condition()
        self._faults: dict[str, str] = {}
        self._refill()
        # Reading can start, and every lane gets work, however long some take to allocate.
        with monitor.lock:
            for seat in self.seats:
                seat.reserved = self._deal(seat)

    @property
    def is_finished(self) -> bool:
        with self._monitor.lock:
            return not self._pending and not any(seat.unfinished for seat in self.seats)

    def start(self, seat: Seat) -> None:
        """A lane is ready. Where the plan asks for it, this waits for the others."""
        with self._monitor.lock:
            seat.has_started = True
            self._changed.notify_all()
            if self._plan.starts_together:
                self._monitor.wait_for(self._changed, lambda: all(s.has_started for s in self.seats) or None)

    def take_now(self, seat: Seat) -> Tile | None:
        with self._monitor.lock:
            self._monitor.check()
            if reserved := seat.reserved:
                # The lane may have had to settle for smaller buffers since.
                seat.reserved = seat.resident_part = None
                seat.unfinished.remove(reserved)
                return self._assign(seat, reserved)
            return self._deal(seat)

    def take(self, seat: Seat) -> Tile:
        """Wait for a tile. One may yet come back from another lane, so this ends only with the run."""
        return self._monitor.wait_for(self._changed, lambda: self.take_now(seat))

    def finish(self, seat: Seat, tile: Tile) -> None:
        with self._monitor.lock:
            seat.unfinished.remove(tile)
            if self.is_finished:
                self._monitor.stop()
            self._changed.notify_all()

    def retire(self, seat: Seat, reason: str) -> None:
        with self._monitor.lock:
            self.seats.remove(seat)
            self._pending.extendleft(reversed(seat.unfinished))
            self._faults[seat.name] = reason
            self._changed.notify_all()
            if not self.seats:
                raise NoDeviceLeftError(self._faults)
        log.warning("%s is left out, and the others take its tiles: %s", seat.name, reason)

    def outlook(self) -> Iterator[list[Demand]]:
        """The work in flight, and then the waves of tiles that will probably follow. Needs the lock."""
        yield [seat.demand for seat in self.seats if seat.demand]
        loaded = {seat.resident_part for seat in self.seats}
        pending = iter(self._pending)
        while wave := list(islice(pending, max(1, len(self.seats)))):
            parts = [self._resident_part(tile) for tile in wave]
            yield [
                Demand(t, t.depth, bool(part) and part in loaded) for t, part in zip(wave, parts, strict=True)
            ]
            loaded.update(parts)

    def _refill(self) -> None:
        self._pending += islice(self._tiles, max(0, _LOOKAHEAD * len(self._plan.lanes) - len(self._pending)))

    def _resident_part(self, tile: Tile) -> range | None:
        return {"a": tile.rows, "b": tile.columns, None: None}[self._plan.tiling.shape.resident]

    def _deal(self, seat: Seat) -> Tile | None:
        tile = self._next_for(seat)
        if tile is None:
            return None
        self._pending.remove(tile)
        self._refill()
        return self._assign(seat, tile)

    def _next_for(self, seat: Seat) -> Tile | None:
        if not self._pending:
            return None
        if self._plan.splits_depth:
            # Ranges are folded in order, and only so many can wait for their turn.
            unfinished = (tile for other in self.seats for tile in other.unfinished)
            first = min(self._pending, key=lambda tile: tile.depth.start)
            oldest = min(tile.depth.start for tile in (first, *unfinished))
            return (
                first if first.depth.start < oldest + self._plan.open_spans * self._plan.tiling.span else None
            )
        if not (resident := self._plan.tiling.shape.resident):
            return self._pending[0]
        # A lane keeps to the panels that it holds, and otherwise takes a part that too few others hold.
        holders = Counter(other.resident_part for other in self.seats)
        sharers = self._plan.tiling.patch[resident == "a"]
        own = (tile for tile in self._pending if self._resident_part(tile) == seat.resident_part)
        free = (tile for tile in self._pending if holders[self._resident_part(tile)] < sharers)
        return next(own, None) or next(free, None)

    def _assign(self, seat: Seat, tile: Tile) -> Tile:
        """Give a lane as much of a tile as its buffers hold, and put the rest back."""
        parts = [
            part
            for rows in cut(tile.rows, seat.shape.rows)
            for columns in cut(tile.columns, seat.shape.columns)
            if self._plan.problem.work(part := Tile(rows, columns, tile.depth))
        ]
        self._pending.extendleft(reversed(parts[1:]))
        self._changed.notify_all()
        resident = self._resident_part(parts[0])
        seat.demand = Demand(parts[0], tile.depth, bool(resident) and resident == seat.resident_part)
        seat.resident_part = resident
        seat.unfinished.append(parts[0])
        return parts[0]
