"""The host cache: blocks shared by all lanes, read ahead and evicted by when they will be needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from blockmm import system
from blockmm.dtypes import Array
from blockmm.geometry import Box
from blockmm.planning.plan import Plan
from blockmm.scheduler.blocks import Block
from blockmm.scheduler.monitor import Monitor
from blockmm.scheduler.timeline import Timeline

_HORIZON = 1500  # uses of blocks; bounds the time that a forecast takes
_USES_PER_MOVE = 16  # a long forecast stays good for many moves, and lanes wait while it is made


class _Entry:
    def __init__(self, block: Block, memory: Array, values: Array, unread: Iterable[Box]) -> None:
        self.block = block
        self.memory = memory
        self.values = values
        self.unread = deque(unread)
        self.readers = 0
        self.holders = 0

    @classmethod
    def empty(cls, block: Block, memory: Array, entries_per_read: int) -> "_Entry":
        offset, dtype = block.source.file_offset(block.box), block.source.dtype
        # Entries must stay aligned, which those of a file need not be.
        in_step = system.in_step_with(memory, offset - offset % dtype.itemsize)
        values = system.shaped(in_step, block.box.shape, dtype)
        return cls(block, memory, values, block.source.storage.pieces(block.box, entries_per_read))

    @property
    def is_ready(self) -> bool:
        return not self.unread and not self.readers


class HostCache:
    """Reading once is a goal, never a condition: any block not in use may go, and is then read again."""

    def __init__(
        self, plan: Plan, forecast: Callable[[], Iterator[Block]], monitor: Monitor, timeline: Timeline
    ) -> None:
        self._capacity = plan.reading.cache_bytes
        self._entries_per_read = plan.readers.entries
        self._forecast = forecast
        self._monitor = monitor
        self._timeline = timeline
        self._for_lanes, self._for_readers = monitor.condition(), monitor.condition()
        self._entries: dict[Block, _Entry] = {}  # the least recently held first
        self._incomplete: list[_Entry] = []
        self._used = 0
        self._wanted: dict[Block, int] | None = None
        self._moves = self._moves_allowed = 0  # since the forecast, and before it is too old to read ahead by
        self._lanes_without_room = 0

    @contextmanager
    def hold(self, blocks: Sequence[Block]) -> Iterator[list[Array]]:
        """The values of all of a step's blocks. Taking them together means that lanes cannot deadlock."""
        with self._monitor.lock:
            self._lanes_without_room += 1
            try:
                entries = self._monitor.wait_for(self._for_lanes, lambda: self._claim(blocks))
            finally:
                self._lanes_without_room -= 1
        try:
            self._monitor.wait_for(self._for_lanes, lambda: all(entry.is_ready for entry in entries) or None)
            yield [entry.values for entry in entries]
        finally:
            with self._monitor.lock:
                for entry in entries:
                    entry.holders -= 1
                if self._lanes_without_room:
                    self._for_lanes.notify_all()

    def look_again(self) -> None:
        """A lane has moved on, so the forecast has changed."""
        with self._monitor.lock:
            self._moves += 1
            if self._moves > self._moves_allowed:
                self._wanted = None
                self._for_readers.notify()

    def serve(self, track: str) -> None:
        """The life of one reader thread."""
        while True:
            entry, piece = self._monitor.wait_for(self._for_readers, self._next_read)
            into = entry.values[piece.within(entry.block.box)]
            with self._timeline.host_span("read", track):
                entry.block.source.read(piece, into)
            self._timeline.count("bytes_read", into.nbytes)
            with self._monitor.lock:
                entry.readers -= 1
                if entry.is_ready or self._lanes_without_room:
                    self._for_lanes.notify_all()
            # Or an evicted block would stay in memory while this thread waits.
            del entry, into

    def clear(self) -> None:
        self._entries.clear()
        self._incomplete.clear()

    def _claim(self, blocks: Sequence[Block]) -> list[_Entry] | None:
        missing = {block for block in blocks if block not in self._entries}
        if missing:
            if self._moves and self._excess(missing) > 0:
                self._wanted = None
            if not self._admit(missing, spare=lambda block: block not in blocks):
                return None
            self._for_readers.notify_all()
        entries = [self._entries[block] for block in blocks]
        for entry in entries:
            entry.holders += 1
            self._entries[entry.block] = self._entries.pop(entry.block)
            if entry.unread:
                self._for_readers.notify_all()
        return entries

    def _next_read(self) -> tuple[_Entry, Box] | None:
        """A piece that a lane is waiting for; failing that, one that it will need."""
        entry = next((entry for entry in self._incomplete if entry.holders), None)
        if entry is None and not self._lanes_without_room:
            entry = self._incomplete[0] if self._incomplete else self._start_prefetch()
        if entry is None:
            return None
        piece = entry.unread.popleft()
        entry.readers += 1
        if not entry.unread:
            self._incomplete.remove(entry)
        self._for_readers.notify()
        return entry, piece

    def _start_prefetch(self) -> _Entry | None:
        wanted = self._ranks()
        block = next((block for block in wanted if block not in self._entries), None)
        if block is None or not self._admit({block}, spare=lambda block: block not in wanted):
            return None
        return self._entries[block]

    def _ranks(self) -> dict[Block, int]:
        """The blocks that are needed soonest, as many as fit."""
        if self._wanted is None:
            self._wanted, total, uses = {}, 0, 0
            for block in islice(self._forecast(), _HORIZON):
                if block not in self._wanted:
                    if (total := total + block.nbytes) > self._capacity:
                        break
                    self._wanted[block] = len(self._wanted)
                uses += 1
            self._moves, self._moves_allowed = 0, uses // _USES_PER_MOVE
        return self._wanted

    def _excess(self, blocks: set[Block]) -> int:
        return self._used + sum(block.nbytes for block in blocks) - self._capacity

    def _admit(self, blocks: set[Block], spare: Callable[[Block], bool]) -> bool:
        """Make entries for `blocks`, if evicting spare ones, those needed last first, gives room."""
        excess = self._excess(blocks)
        victims = []
        if excess > 0:
            ranks = self._ranks()
            idle = [e for e in self._entries.values() if not e.holders and not e.readers and spare(e.block)]
            idle = [entry for entry in idle if entry.block.nbytes]
            sizes = {block.nbytes for block in blocks}
            # Among the unwanted, one of the right size saves mapping new memory.
            idle.sort(
                key=lambda entry: (-ranks.get(entry.block, len(ranks)), entry.block.nbytes not in sizes)
            )
            for entry in idle:
                if excess > 0:
                    victims.append(entry)
                    excess -= entry.block.nbytes
            if excess > 0:
                return False

        reusable = {}
        for entry in victims:
            del self._entries[entry.block]
            if entry.unread:
                self._incomplete.remove(entry)
            self._used -= entry.block.nbytes
            reusable[entry.block.nbytes] = entry.memory
        for block in blocks:
            if block.source.storage.is_lent:
                values = block.source.lend()
                self._entries[block] = _Entry(block, values, values, ())
                self._timeline.count("bytes_read", values.nbytes)
                continue
            if block.nbytes not in reusable:
                reusable[block.nbytes] = system.allocate_for_reading(block.nbytes)
            self._entries[block] = _Entry.empty(block, reusable.pop(block.nbytes), self._entries_per_read)
            self._incomplete.append(self._entries[block])
            self._used += block.nbytes
        return True
