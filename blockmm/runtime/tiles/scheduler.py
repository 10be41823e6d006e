"""Deal tiles to lanes as they become free, and take them back from lanes that fail."""

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from blockmm.planning.plan import LocalPlan
from blockmm.planning.schedules import LaneShape
from blockmm.runtime.monitor import Monitor
from blockmm.util.geometry import SIDES, Side, Tile, cut

_LOOKAHEAD = 8  # tiles for each lane


class Demand(NamedTuple):
    """A tile still needs blocks of these operands, from this k on."""

    tile: Tile
    sides: tuple[Side, ...]
    start: int


class LaneState:
    """What the dealer knows of one lane."""

    def __init__(self, name: str, shape: LaneShape) -> None:
        self.name = name
        self.shape = shape
        self.unfinished: list[Tile] = []
        self.reserved: Tile | None = None
        self.demand: Demand | None = None  # kept current by the lane
        self.stationary_lines: range | None = None


class Scheduler:
    def __init__(self, plan: LocalPlan, tiles: Iterable[Tile], names: list[str], monitor: Monitor) -> None:
        self.lanes = [LaneState(name, shape) for name, shape in zip(names, plan.lanes, strict=True)]
        self._schedule = plan.schedule
        self._tiles = iter(tiles)
        self._pending: deque[Tile] = deque()
        self._monitor = monitor
        self._changed = monitor.condition()
        self._refill()
        # Reading can start, and every lane gets work, however long some take to start.
        with monitor.lock:
            for lane in self.lanes:
                lane.reserved = self._deal(lane)

    @property
    def is_finished(self) -> bool:
        with self._monitor.lock:
            return not self._pending and not any(lane.unfinished for lane in self.lanes)

    def take_now(self, lane: LaneState) -> Tile | None:
        with self._monitor.lock:
            self._monitor.check()
            if reserved := lane.reserved:
                # The lane may have had to settle for smaller buffers since.
                lane.reserved = lane.stationary_lines = None
                lane.unfinished.remove(reserved)
                return self._assign(lane, reserved)
            return self._deal(lane)

    def take(self, lane: LaneState) -> Tile:
        """Wait for a tile. One may yet come back from another lane, so this ends only with the run."""
        return self._monitor.wait_for(self._changed, lambda: self.take_now(lane))

    def finish(self, lane: LaneState, tile: Tile, rest: Tile | None = None) -> None:
        """`rest` is the part that the lane could not deliver."""
        with self._monitor.lock:
            lane.unfinished.remove(tile)
            if rest and self._schedule.problem.work(rest):
                lane.unfinished.insert(0, rest)
            if self.is_finished:
                self._monitor.stop()
            self._changed.notify_all()

    def retire(self, lane: LaneState) -> None:
        """Take back the unfinished tiles of a lane that is lost, so that the others get them next."""
        with self._monitor.lock:
            self.lanes.remove(lane)
            self._pending.extendleft(reversed(lane.unfinished))
            self._changed.notify_all()

    def demands(self) -> list[list[Demand]]:
        """The work in flight, and then the waves of tiles that will follow. Needs the lock."""
        pending = [
            Demand(tile, self._schedule.sides_loaded(tile), tile.depth.start) for tile in self._pending
        ]
        size = max(1, len(self.lanes))
        waves = [pending[start : start + size] for start in range(0, len(pending), size)]
        return [[lane.demand for lane in self.lanes if lane.demand], *waves]

    def lanes_with_work(self) -> int:
        """Those that have steps left, or would be dealt a tile. Needs the lock."""
        return sum(1 for lane in self.lanes if lane.demand or self._next_for(lane))

    def _refill(self) -> None:
        self._pending += islice(self._tiles, max(0, _LOOKAHEAD * self._schedule.lanes - len(self._pending)))

    def _next_for(self, lane: LaneState) -> Tile | None:
        if not self._pending:
            return None
        unfinished = [tile for other in self.lanes for tile in other.unfinished]
        held = [other.stationary_lines for other in (lane, *self.lanes)]
        return self._schedule.deal(self._pending, unfinished, held)

    def _deal(self, lane: LaneState) -> Tile | None:
        if (tile := self._next_for(lane)) is None:
            return None
        self._pending.remove(tile)
        self._refill()
        return self._assign(lane, tile)

    def _assign(self, lane: LaneState, whole: Tile) -> Tile:
        """Give a lane as much of a tile as its buffers hold, and put the rest back."""
        tile, *others = (
            part
            for rows in cut(whole.rows, lane.shape.rows)
            for columns in cut(whole.columns, lane.shape.columns)
            if self._schedule.problem.work(part := Tile(rows, columns, whole.depth))
        )
        self._pending.extendleft(reversed(others))
        self._changed.notify_all()
        lines = lane.shape.stationary and tile.lines(lane.shape.stationary)
        sides = self._schedule.sides_loaded(tile) if lines and lines == lane.stationary_lines else SIDES
        lane.demand, lane.stationary_lines = Demand(tile, sides, tile.depth.start), lines
        lane.unfinished.append(tile)
        return tile
