"""The host cache: blocks shared by all lanes, read ahead, and each read once in its scope.

Each operand has a fixed pool of buffers, of which the tile that is furthest behind can always have what it
needs. A lane that runs ahead waits for room, so nothing is read twice and the plan's traffic is exact.
If the lanes are unlike, or one is lost or slow, the cache *loosens*: lanes then evict what is in their way.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

from blockmm.errors import log
from blockmm.matrix.queries import array_for_reading
from blockmm.planning.plan import LocalPlan
from blockmm.product import Product
from blockmm.runtime.monitor import Monitor
from blockmm.runtime.tiles.blocks import Route
from blockmm.runtime.tiles.scheduler import Scheduler
from blockmm.runtime.timeline import Timeline
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import SIDES, Box, Side

Request = Sequence[tuple[Route, int]]  # the blocks of one step, each by its route and its index there

# Unless the disk sets the pace anyway, lanes wait for a slow one for this long, and this share of the run.
_PATIENCE_SECONDS, _PATIENCE_SHARE = 2.0, 0.03


class _Entry:
    def __init__(self, route: Route, index: int, memory: Array, entries_per_read: int) -> None:
        self.source, self.box, self.memory = route.source, route.box(index), memory
        self.key, self.scope, self.serial = route.key(index), route.scope, route.serial(index)
        self.values = array_for_reading(self.source, memory, self.box)
        self.unread = deque(self.source.layout.pieces(self.box, entries_per_read))
        self.readers = self.holders = 0

    @property
    def is_ready(self) -> bool:
        return not self.unread and not self.readers

    @property
    def is_idle(self) -> bool:
        return not self.holders and not self.readers


class HostCache:
    def __init__(
        self, product: Product, plan: LocalPlan, scheduler: Scheduler, monitor: Monitor, timeline: Timeline
    ) -> None:
        self.route = lru_cache(64 * len(plan.lanes))(partial(Route, product, plan))
        self._plan, self._scheduler, self._monitor, self._timeline = plan, scheduler, monitor, timeline
        self._for_lanes, self._for_readers = monitor.condition(), monitor.condition()
        self._entries: dict[Hashable, _Entry] = {}
        self._pools: dict[Side, list[_Entry]] = {side: [] for side in SIDES}
        self._incomplete: list[_Entry] = []
        self._waiting: list[Request] = []  # for room
        self._is_strict = len(set(plan.lanes)) == len({lane.pace for lane in plan.machine.lanes}) == 1
        startup = sum(lane.startup_seconds for lane in plan.machine.lanes)
        is_disk_bound = plan.limited_by in ("read", "write")
        self._patience = (
            math.inf
            if is_disk_bound
            else len(plan.lanes) * (_PATIENCE_SECONDS + startup + _PATIENCE_SHARE * plan.seconds)
        )
        # As of the last move: by wave, each route and its k; and by scope, its tiles' fronts.
        self._waves: list[list[tuple[Route, int]]] = []
        self._fronts: dict[Side, dict[int, list[int]]] = {}
        self._has_moved = self._may_prefetch = True

    @contextmanager
    def hold(self, request: Request) -> Iterator[list[Array | None]]:
        """A step's blocks, or None for one that is lent. Lanes take both at once, so as not to deadlock."""
        cached = [(route, index) for route, index in request if not route.is_zero_copy]
        with self._monitor.lock:
            start = time.perf_counter()
            self._waiting.append(cached)
            try:
                entries = self._monitor.wait_for(
                    self._for_lanes, lambda: self._claim(cached, start), _PATIENCE_SECONDS
                )
            finally:
                self._waiting.remove(cached)
            self._patience -= time.perf_counter() - start
            if self._incomplete or self._may_prefetch:
                self._for_readers.notify()
        try:
            self._monitor.wait_for(self._for_lanes, lambda: all(entry.is_ready for entry in entries) or None)
            yield [
                None if route.is_zero_copy else self._entries[route.key(index)].values
                for route, index in request
            ]
        finally:
            with self._monitor.lock:
                for entry in entries:
                    entry.holders -= 1

    def moved(self) -> None:
        """A lane has left a block, or the tiles have been dealt anew."""
        with self._monitor.lock:
            self._has_moved = self._may_prefetch = True
            self._for_readers.notify()
            if self._waiting:
                self._for_lanes.notify_all()

    def serve(self, track: str) -> None:
        """The life of one reader thread."""
        while True:
            entry, piece = self._monitor.wait_for(self._for_readers, self._next_read)
            into = entry.values[piece.within(entry.box)]
            with self._timeline.host_span("read", track):
                entry.source.read(piece, into)
            self._timeline.count("bytes_read", into.nbytes)
            with self._monitor.lock:
                entry.readers -= 1
                if entry.is_ready or self._waiting:
                    self._for_lanes.notify_all()

    def clear(self) -> None:
        for holder in (self._entries, self._pools, self._incomplete):
            holder.clear()

    def _claim(self, request: Request, since: float) -> list[_Entry] | None:
        if not self._admit_all(request):
            if time.perf_counter() - since < self._patience and not self._is_stuck():
                return None
            self._loosen()
            if not self._admit_all(request):
                return None
        entries = [self._entries[route.key(index)] for route, index in request]
        for entry in entries:
            entry.holders += 1
        return entries

    def _admit_all(self, request: Request) -> bool:
        keys = [route.key(index) for route, index in request]
        return all(
            key in self._entries or self._admit(*block, keys)
            for key, block in zip(keys, request, strict=True)
        )

    def _is_stuck(self) -> bool:
        """Whether every lane waits for room that only a tile without a lane could free."""
        if not self._is_strict or len(self._waiting) < self._scheduler.lanes_with_work():
            return False
        if any(map(self._admit_all, self._waiting)):
            self._for_lanes.notify_all()
            return False
        return not any(entry.readers for pool in self._pools.values() for entry in pool)

    def _loosen(self) -> None:
        if self._is_strict:
            log.info("the lanes are out of step, so some blocks will be read again")
            self._is_strict = False
            self.moved()

    def _next_read(self) -> tuple[_Entry, Box] | None:
        """A piece that a lane is waiting for; failing that, one that it will need."""
        if not self._incomplete and self._may_prefetch:
            # Lanes that wait for room come first.
            self._may_prefetch = all(map(self._admit_all, self._waiting)) and self._prefetch()
        if not self._incomplete:
            return None
        entry = next((entry for entry in self._incomplete if entry.holders), self._incomplete[0])
        piece = entry.unread.popleft()
        entry.readers += 1
        if not entry.unread:
            self._incomplete.remove(entry)
        self._for_readers.notify()
        return entry, piece

    def _prefetch(self) -> bool:
        """Admit the block that is needed soonest, supposing that the lanes keep pace."""
        self._look_at_demands()
        for wave in self._waves:
            candidates = []
            for route, k in wave:
                index = max(route.prefetched, route.index(k))
                while index < route.count and route.key(index) in self._entries:
                    index += 1
                route.prefetched = index
                is_near = route.scope is None or route.serial(index) < route.front(k) + self._reach(
                    route.owner
                )
                if index < route.count and is_near:
                    candidates.append((route.depth(index).start - k, route, index))
            if any(
                self._admit(route, index) for _, route, index in sorted(candidates, key=lambda each: each[0])
            ):
                return True
        return False

    def _look_at_demands(self) -> None:
        if not self._has_moved:
            return
        self._has_moved, self._fronts = False, {side: defaultdict(list) for side in SIDES}
        self._waves = [
            [
                (route, start)
                for tile, sides, start in wave
                for side in sides
                if not (route := self.route(side, tile)).is_zero_copy
            ]
            for wave in self._scheduler.demands()
        ]
        for route, k in (use for wave in self._waves for use in wave):
            if route.scope is not None:
                self._fronts[route.owner][route.scope].append(route.front(k))

    def _reach(self, side: Side) -> int:
        """How many blocks a tile may have ahead of it, so that a stalled lane leaves the others theirs."""
        blocks = self._plan.reading.blocks[side]
        return max(
            blocks.needed, blocks.buffers // (blocks.scopes if self._is_strict else len(self._plan.lanes))
        )

    def _admit(self, route: Route, index: int, wanted: Sequence[Hashable] = ()) -> bool:
        """Make an entry, if there is room. `wanted` has the keys of the step that waits for it."""
        if route.scope is None:
            memory: Array | None = system.allocate_for_reading(route.cut.nbytes)
        else:
            memory = self._take_buffer(route.owner, route.serial(index), wanted)
        if memory is None:
            return False
        entry = self._entries[route.key(index)] = _Entry(route, index, memory, self._plan.readers.entries)
        self._incomplete.append(entry)
        if route.scope is not None:
            self._pools[route.owner].append(entry)
        self._for_readers.notify()
        return True

    def _take_buffer(self, side: Side, serial: int, wanted: Sequence[Hashable]) -> Array | None:
        self._look_at_demands()
        blocks, pool, fronts = self._plan.reading.blocks[side], self._pools[side], self._fronts[side]
        reach = math.inf if self._is_strict else self._reach(side)

        def is_needed(entry: _Entry) -> bool:
            return any(0 <= entry.serial - front < reach for front in fronts.get(entry.scope or 0, ()))

        spent = [entry for entry in pool if entry.is_idle and not is_needed(entry)]
        if self._is_strict and fronts:
            # Only what the hindmost tile does not need may go to blocks that are further ahead.
            limit = min(map(min, fronts.values())) + blocks.needed
            ahead = sum(1 for entry in pool if entry.serial >= limit and entry not in spent)
            if serial >= limit and ahead >= blocks.buffers - blocks.needed:
                return None
        if not spent and len(pool) < blocks.buffers:
            return system.allocate_for_reading(blocks.cut.nbytes)
        if not spent and wanted and not self._is_strict:
            spent = sorted((entry for entry in pool if entry.is_idle), key=lambda entry: -entry.serial)
        if (victim := next((entry for entry in spent if entry.key not in wanted), None)) is None:
            return None
        pool.remove(victim)
        del self._entries[victim.key]
        if victim.unread:
            self._incomplete.remove(victim)
        return victim.memory
