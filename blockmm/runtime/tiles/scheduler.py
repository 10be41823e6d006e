"""Give tiles to lanes as they become free, and take them back from lanes that fail.

A *tile* is a rectangle of C with a range of the inner dimension k, and a *lane* is the pipeline that computes
tiles on one device. A *panel* is a piece of A or B that is uploaded at once. In some plans one operand is
*stationary*: its *lines* (rows of A or columns of B) stay on a device from tile to tile.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from blockmm.planning.plan import LocalPlan
from blockmm.planning.schedules import LaneShape
from blockmm.runtime.monitor import Monitor
from blockmm.util.geometry import SIDES, Side, Tile, cut

_LOOKAHEAD = 8  # tiles for each lane that are drawn from the plan in advance


class Demand(NamedTuple):
    """What a tile still needs from the host cache: panels of these operands, from k = `start` on."""

    tile: Tile
    sides: tuple[Side, ...]
    start: int


class LaneState:
    """What the scheduler knows of one lane."""

    def __init__(self, name: str, shape: LaneShape) -> None:
        self.name = name
        self.shape = shape  # of the largest tile that its buffers hold
        self.unfinished: list[Tile] = []
        self.reserved: Tile | None = None  # its first tile, until it has started
        self.demand: Demand | None = None  # which the lane keeps up to date
        self.stationary_lines: range | None = None  # of the operand that stays on its device


class Scheduler:
    """Hands out a plan's tiles to whichever lane asks next, so that unequal devices finish together.

    The plan's schedule chooses among the next few tiles. A lane whose buffers are too small for a tile gets
    a part of it. When the last tile is finished, the scheduler stops the monitor, and with it the run.
    """

    def __init__(self, plan: LocalPlan, tiles: Iterable[Tile], names: list[str], monitor: Monitor) -> None:
        self.lanes = [LaneState(name, shape) for name, shape in zip(names, plan.lanes, strict=True)]
        self._schedule = plan.schedule
        self._tiles = iter(tiles)
        self._pending: deque[Tile] = deque()
        self._monitor = monitor
        self._changed = monitor.condition()
        self._refill()
        # Each lane has a tile reserved, so that reading can begin, and one that starts late has work.
        with monitor.lock:
            for lane in self.lanes:
                lane.reserved = self._assign_next(lane)

    @property
    def is_finished(self) -> bool:
        with self._monitor.lock:
            return not self._pending and not any(lane.unfinished for lane in self.lanes)

    def take_now(self, lane: LaneState) -> Tile | None:
        """Return a lane's next tile, or None if it cannot have one yet."""
        with self._monitor.lock:
            self._monitor.check()
            if reserved := lane.reserved:
                # It is assigned again, because the lane may have had to settle for smaller buffers since.
                lane.reserved = None
                lane.stationary_lines = None
                lane.unfinished.remove(reserved)
                return self._assign(lane, reserved)
            return self._assign_next(lane)

    def take(self, lane: LaneState) -> Tile:
        """Wait for a tile. One may yet come back from another lane, so the wait ends only with the run."""
        return self._monitor.wait_for(self._changed, lambda: self.take_now(lane))

    def finish(self, lane: LaneState, tile: Tile, rest: Tile | None = None) -> None:
        """Note that a lane has delivered a tile, or all of it but `rest`."""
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
        """Return the demands of the tiles in flight, and then of each later wave of one tile for each lane.

        The caller must hold the monitor's lock.
        """
        in_flight = [lane.demand for lane in self.lanes if lane.demand]
        pending = [
            Demand(tile, self._schedule.sides_loaded(tile), tile.depth.start) for tile in self._pending
        ]
        size = max(1, len(self.lanes))
        waves = [pending[start : start + size] for start in range(0, len(pending), size)]
        return [in_flight, *waves]

    def lanes_with_work(self) -> int:
        """Count the lanes that have steps left, or would get a tile. The caller must hold the lock."""
        return sum(1 for lane in self.lanes if lane.demand or self._next_for(lane))

    def _refill(self) -> None:
        """Draw tiles from the plan, which makes them lazily, until enough are pending."""
        missing = _LOOKAHEAD * self._schedule.lanes - len(self._pending)
        self._pending += islice(self._tiles, max(0, missing))

    def _next_for(self, lane: LaneState) -> Tile | None:
        """Return the pending tile that the schedule would give this lane now, if any."""
        if not self._pending:
            return None
        unfinished = [tile for other in self.lanes for tile in other.unfinished]
        # The schedule expects the asking lane's lines first, and then those of every lane.
        stationary_lines = [other.stationary_lines for other in (lane, *self.lanes)]
        return self._schedule.next_tile(self._pending, unfinished, stationary_lines)

    def _assign_next(self, lane: LaneState) -> Tile | None:
        """Give a lane the pending tile that the schedule chooses, if it chooses one."""
        tile = self._next_for(lane)
        if tile is None:
            return None
        self._pending.remove(tile)
        self._refill()
        return self._assign(lane, tile)

    def _assign(self, lane: LaneState, whole: Tile) -> Tile:
        """Give a lane as much of a tile as its buffers hold, and put the rest back."""
        parts = (
            Tile(rows, columns, whole.depth)
            for rows in cut(whole.rows, lane.shape.rows)
            for columns in cut(whole.columns, lane.shape.columns)
        )
        # Where only a triangle of C is computed, parts below the diagonal have no work.
        tile, *others = filter(self._schedule.problem.work, parts)
        self._pending.extendleft(reversed(others))
        self._changed.notify_all()
        stationary_lines = tile.lines(lane.shape.stationary) if lane.shape.stationary else None
        has_them_already = stationary_lines and stationary_lines == lane.stationary_lines
        # The schedule may skip the stationary operand only if this lane really holds those lines.
        sides = self._schedule.sides_loaded(tile) if has_them_already else SIDES
        lane.demand = Demand(tile, sides, tile.depth.start)
        lane.stationary_lines = stationary_lines
        lane.unfinished.append(tile)
        return tile
