"""The host cache: blocks of A and B that all lanes share, which are read ahead, and once in each scope.

A *lane* is one device's pipeline. It sums a *tile* of C in *steps* along the inner dimension k. A *block* is
a rectangle of an operand that is cached as one, and a *route* lists those that a tile needs of one operand. A
block's *scope* numbers the group of tiles for which it stays, or is None for the whole run. Its *serial* is
its place in the plan's order of reading. A *wave* is one tile for each lane.

Each operand has a fixed pool of buffers. While the cache is *strict*, the tile that is furthest behind can
always have the blocks that it needs, and a lane that runs ahead waits for a free buffer. So nothing is read
twice, and the plan's traffic is exact. If the lanes are unlike, or one is lost or slow, the cache stops being
strict: lanes then evict whatever is in their way.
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

# Each lane waits for a slow one for this long in all, plus this share of the run, before it starts to evict.
_PATIENCE_SECONDS = 2.0
_PATIENCE_SHARE = 0.03


class _Entry:
    """A block in the cache. Several threads may read its pieces at once."""

    def __init__(self, route: Route, index: int, memory: Array, entries_per_read: int) -> None:
        self.source = route.source
        self.box = route.box(index)
        self.key = route.key(index)
        self.scope = route.scope
        self.serial = route.serial(index)
        self.memory = memory
        self.values = array_for_reading(self.source, memory, self.box)
        self.unread = deque(self.source.layout.pieces(self.box, entries_per_read))
        self.readers = 0  # threads that are reading a piece of it
        self.holders = 0  # lanes that use it, or wait until it has been read

    @property
    def is_ready(self) -> bool:
        return not self.unread and not self.readers

    @property
    def is_idle(self) -> bool:
        return not self.holders and not self.readers


class HostCache:
    """Lanes `hold` blocks and report their progress with `note_progress`, while reader threads `serve` them.

    All of its private methods run under the monitor's lock.
    """

    def __init__(
        self, product: Product, plan: LocalPlan, scheduler: Scheduler, monitor: Monitor, timeline: Timeline
    ) -> None:
        # `route(side, tile)` gives a tile's route. Those of the present and the coming tiles are remembered.
        self.route = lru_cache(64 * len(plan.lanes))(partial(Route, product, plan))
        self._plan = plan
        self._scheduler = scheduler
        self._monitor = monitor
        self._timeline = timeline
        self._for_lanes = monitor.condition()
        self._for_readers = monitor.condition()
        self._entries: dict[Hashable, _Entry] = {}
        self._pools: dict[Side, list[_Entry]] = {side: [] for side in SIDES}  # those that may be evicted
        self._unread_entries: list[_Entry] = []  # those with a piece that no reader has taken yet
        self._waiting: list[Request] = []  # for a free buffer
        have_one_shape = len(set(plan.lanes)) == 1
        have_one_pace = len({lane.pace for lane in plan.machine.lanes}) == 1
        self._is_strict = have_one_shape and have_one_pace
        self._patience_seconds = _patience_seconds(plan)
        self._may_prefetch = True
        # The next two are made from the scheduler's demands, and are stale after any progress.
        self._is_forecast_stale = True
        self._waves: list[list[tuple[Route, int]]] = []  # for each wave of tiles, its routes with their k
        self._first_needed: dict[Side, dict[int, list[int]]] = {}  # for each scope, a serial for each tile

    @contextmanager
    def hold(self, request: Request) -> Iterator[list[Array | None]]:
        """Give a step's blocks once they have been read, and None for an operand that is used where it lies.

        A lane claims both blocks at once, since two lanes that each held one could deadlock.
        """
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
            self._patience_seconds -= time.perf_counter() - start
            if self._unread_entries or self._may_prefetch:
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

    def note_progress(self) -> None:
        """Wake those who wait for a buffer, because a lane has finished a step or has got other tiles."""
        with self._monitor.lock:
            self._is_forecast_stale = True
            self._may_prefetch = True
            self._for_readers.notify()
            if self._waiting:
                self._for_lanes.notify_all()

    def serve(self, track: str) -> None:
        """Read pieces of blocks until the run stops. `track` names this thread in the trace."""
        while True:
            entry, piece = self._monitor.wait_for(self._for_readers, self._next_read)
            into = entry.values[piece.within(entry.box)]
            with self._timeline.host_span("read", track):
                entry.source.read(piece, into)
            self._timeline.count("bytes_read", into.nbytes)
            decoded = entry.source.layout.whole_chunks(piece, entry.source.shape)
            self._timeline.count("bytes_decoded_in_vain", (decoded.area - piece.area) * into.itemsize)
            with self._monitor.lock:
                entry.readers -= 1
                if entry.is_ready or self._waiting:
                    self._for_lanes.notify_all()

    def clear(self) -> None:
        """Free all blocks, which an error's traceback could otherwise keep alive."""
        self._entries.clear()
        self._pools.clear()
        self._unread_entries.clear()

    def _claim(self, request: Request, waiting_since: float) -> list[_Entry] | None:
        """Hold the entries of a step's blocks, or return None if the lane must go on waiting for buffers.

        A lane that has run out of patience, or is deadlocked, ends the cache's strictness and tries again.
        """
        if not self._try_to_add_all(request):
            has_patience = time.perf_counter() - waiting_since < self._patience_seconds
            if has_patience and not self._is_deadlocked():
                return None
            self._allow_eviction()
            if not self._try_to_add_all(request):
                return None
        entries = [self._entries[route.key(index)] for route, index in request]
        for entry in entries:
            entry.holders += 1
        return entries

    def _try_to_add_all(self, request: Request) -> bool:
        """Make the entries that a step lacks, as far as there are buffers. Tell whether it now has all."""
        keys = [route.key(index) for route, index in request]
        for key, (route, index) in zip(keys, request, strict=True):
            if key not in self._entries and not self._try_to_add(route, index, keys):
                return False
        return True

    def _is_deadlocked(self) -> bool:
        """Tell whether every lane waits for a buffer that only a tile without a lane could free."""
        if not self._is_strict or len(self._waiting) < self._scheduler.lanes_with_work():
            return False
        if any(map(self._try_to_add_all, self._waiting)):
            self._for_lanes.notify_all()
            return False
        # A block that is being read cannot be evicted, but may be in a moment.
        return not any(entry.readers for pool in self._pools.values() for entry in pool)

    def _allow_eviction(self) -> None:
        """Stop being strict, for the rest of the run."""
        if self._is_strict:
            log.info("one GPU or core has fallen behind, so some of the input will be read again")
            self._is_strict = False
            self.note_progress()

    def _next_read(self) -> tuple[_Entry, Box] | None:
        """Take a piece that a lane is waiting for, or failing that, one that a lane will need."""
        if not self._unread_entries and self._may_prefetch:
            # Lanes that wait for buffers come first.
            self._may_prefetch = all(map(self._try_to_add_all, self._waiting)) and self._prefetch()
        if not self._unread_entries:
            return None
        awaited = (entry for entry in self._unread_entries if entry.holders)
        entry = next(awaited, self._unread_entries[0])
        piece = entry.unread.popleft()
        entry.readers += 1
        if not entry.unread:
            self._unread_entries.remove(entry)
        self._for_readers.notify()
        return entry, piece

    def _prefetch(self) -> bool:
        """Add the block that is needed soonest if the lanes keep pace. Tell whether any could be added."""
        self._update_forecast()
        for wave in self._waves:
            candidates = []
            for route, k in wave:
                index = self._first_missing(route, k)
                if index < route.count and self._is_within_reach(route, index, k):
                    k_ahead = route.depth(index).start - k
                    candidates.append((k_ahead, route, index))
            for _, route, index in sorted(candidates, key=lambda candidate: candidate[0]):
                if self._try_to_add(route, index):
                    return True
        return False

    def _first_missing(self, route: Route, k: int) -> int:
        """Return the index of a route's first block from `k` on that has no entry, or else its count."""
        index = max(route.prefetched, route.index(k))
        while index < route.count and route.key(index) in self._entries:
            index += 1
        route.prefetched = index
        return index

    def _is_within_reach(self, route: Route, index: int, k: int) -> bool:
        """Tell whether a block is near enough to a tile that has come to `k` to be read ahead for it."""
        return route.scope is None or route.serial(index) < route.first_needed(k) + self._reach(route.owner)

    def _reach(self, side: Side) -> int:
        """Return how many blocks a tile may have ahead of it, so that a stalled lane leaves others theirs.

        That is an equal share of the pool, but at least the `buffers_per_scope` with which a scope can go on.
        `open_scopes` is the number of scopes that are in progress at once.
        """
        blocks = self._plan.reading.blocks[side]
        sharers = blocks.open_scopes if self._is_strict else len(self._plan.lanes)
        return max(blocks.buffers_per_scope, blocks.buffers // sharers)

    def _update_forecast(self) -> None:
        """Work out which blocks the present and the coming tiles need, unless nothing has changed."""
        if not self._is_forecast_stale:
            return
        self._is_forecast_stale = False
        self._waves = []
        self._first_needed = {side: defaultdict(list) for side in SIDES}
        for demands in self._scheduler.demands():
            uses = [(self.route(side, tile), k) for tile, sides, k in demands for side in sides]
            wave = [(route, k) for route, k in uses if not route.is_zero_copy]
            self._waves.append(wave)
            for route, k in wave:
                if route.scope is not None:
                    self._first_needed[route.owner][route.scope].append(route.first_needed(k))

    def _try_to_add(self, route: Route, index: int, step_keys: Sequence[Hashable] = ()) -> bool:
        """Make a block's entry, if there is a buffer for it. `step_keys` are those of a step that waits."""
        if route.scope is None:
            # The plan has memory for the blocks that stay for the whole run, beside the pools.
            memory: Array | None = system.allocate_for_reading(route.block_shape.nbytes)
        else:
            memory = self._take_buffer(route.owner, route.serial(index), step_keys)
        if memory is None:
            return False
        entry = _Entry(route, index, memory, self._plan.readers.entries)
        self._entries[entry.key] = entry
        self._unread_entries.append(entry)
        if route.scope is not None:
            self._pools[route.owner].append(entry)
        self._for_readers.notify()
        return True

    def _take_buffer(self, side: Side, serial: int, step_keys: Sequence[Hashable]) -> Array | None:
        """Find memory for a block: that of a block which no tile needs any more, or else a new buffer.

        Failing both, a step that waits evicts the block that is furthest ahead, unless the cache is strict.
        """
        self._update_forecast()
        blocks = self._plan.reading.blocks[side]
        pool = self._pools[side]
        evictable = self._spent_entries(side)
        if self._is_strict and self._would_starve_hindmost_tile(side, serial, evictable):
            return None
        if not evictable and len(pool) < blocks.buffers:
            return system.allocate_for_reading(blocks.shape.nbytes)
        if not evictable and step_keys and not self._is_strict:
            evictable = sorted((entry for entry in pool if entry.is_idle), key=lambda entry: -entry.serial)
        victim = next((entry for entry in evictable if entry.key not in step_keys), None)
        if victim is None:
            return None
        pool.remove(victim)
        del self._entries[victim.key]
        if victim.unread:
            self._unread_entries.remove(victim)
        return victim.memory

    def _spent_entries(self, side: Side) -> list[_Entry]:
        """Return the idle entries that every tile of their scope has passed, or that none can reach."""
        reach = math.inf if self._is_strict else self._reach(side)
        first_needed = self._first_needed[side]

        def is_needed(entry: _Entry) -> bool:
            return any(0 <= entry.serial - first < reach for first in first_needed.get(entry.scope or 0, ()))

        return [entry for entry in self._pools[side] if entry.is_idle and not is_needed(entry)]

    def _would_starve_hindmost_tile(self, side: Side, serial: int, spent: list[_Entry]) -> bool:
        """Tell whether a block would take one of the buffers that the tile furthest behind must have."""
        first_needed = self._first_needed[side]
        if not first_needed:
            return False
        blocks = self._plan.reading.blocks[side]
        # The hindmost tile needs the `buffers_per_scope` serials from its first on. Blocks beyond those may
        # have only the rest of the pool.
        first_ahead = min(map(min, first_needed.values())) + blocks.buffers_per_scope
        ahead = sum(1 for entry in self._pools[side] if entry.serial >= first_ahead and entry not in spent)
        return serial >= first_ahead and ahead >= blocks.buffers - blocks.buffers_per_scope


def _patience_seconds(plan: LocalPlan) -> float:
    """Return how long all lanes together may wait for buffers before the cache stops being strict."""
    if plan.limited_by in ("read", "write"):
        return math.inf  # The disk sets the pace, so reading anything again would only slow the run down.
    return len(plan.lanes) * (
        _PATIENCE_SECONDS + plan.machine.startup_seconds + _PATIENCE_SHARE * plan.seconds
    )
