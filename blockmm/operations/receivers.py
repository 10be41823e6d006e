"""The way from a lane to a sink: add up ranges of k, mirror a triangle, finish the sums, store, record."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from blockmm import system
from blockmm.arrays import copy_into
from blockmm.dtypes import Array
from blockmm.geometry import Box, Tile, cut
from blockmm.operations.order import Order, add_sums
from blockmm.planning.memory import alignment
from blockmm.planning.plan import Plan
from blockmm.scheduler.job import Receiver
from blockmm.scheduler.timeline import Timeline

_SAVE_RATE = 0.5e9
_WORK_PER_SAVE = 50  # so saving costs about 2%
_LONGEST_UNSAVED_SECONDS = 60
_MIRROR_ROWS = 256


class Delivery:
    """Takes complete sums. `on_durable` is told each rectangle that need never be computed again."""

    def __init__(
        self, order: Order, plan: Plan, timeline: Timeline, on_durable: Callable[[Box], None]
    ) -> None:
        self._order = order
        self._timeline = timeline
        self._on_durable = on_durable
        self._square = alignment(plan.problem, plan.chunks)

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        order = self._order
        if not order.job.selection.is_dense:
            order.sink.put(box, parts)
            self._timeline.count("bytes_written", sum(part.nbytes for part in parts))
            return
        for piece, sums in self._both_triangles(box, parts[0]) if order.job.triangle else [(box, parts[0])]:
            values = order.epilogue.apply(piece, sums)
            order.sink.put(piece, (values,))
            self._timeline.count("bytes_written", values.nbytes)

    def _both_triangles(self, box: Box, sums: Array) -> Iterator[tuple[Box, Array]]:
        for square in box.cut_on_grid(self._square):
            values = sums[square.within(box)]
            if square.rows == square.columns:
                _mirror_upper(values)
                yield square, values
            elif square.rows.start < square.columns.start:
                yield from ((square, values), (square.T, values.T))

    def commit(self, tile: Tile) -> None:
        for box in self._order.sink.commit(tile.box):
            self._on_durable(box)


def _mirror_upper(square: Array) -> None:
    for band in cut(range(len(square)), _MIRROR_ROWS):
        rows, below = slice(band.start, band.stop), slice(band.stop, None)
        corner = square[rows, rows]
        corner[...] = np.where(np.tri(len(band), dtype=bool), corner.T, corner)
        square[below, rows] = square[rows, below].T


class OnTopOf:
    """Adds the sums that an earlier run saved."""

    def __init__(self, saved: Array, region: Box, receiver: Receiver) -> None:
        self._saved, self._region, self._receiver = saved, region, receiver

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        add_sums(parts[0], self._saved[box.within(self._region)])
        self._receiver.put(box, depth, parts)

    def commit(self, tile: Tile) -> None:
        self._receiver.commit(tile)


class Fold:
    """Adds ranges of k in index order, so that bits repeat, and passes the total on after the last.

    `boxes` are the parts of the region that are being computed. `save` is given the sum so far, the k up
    to which it goes, and the number of tiles folded since it was last called.
    """

    def __init__(
        self,
        plan: Plan,
        boxes: list[Box],
        saved: Array | None,
        receiver: Receiver,
        save: Callable[[Array, int, int], None] | None,
    ) -> None:
        self._plan, self._boxes, self._receiver, self._save = plan, boxes, receiver, save
        self._region = plan.problem.region
        self._total = saved
        self._next = self._region.depth.start
        self._open: dict[int, Array] = {}
        self._spare: list[Array] = []
        self._work: Counter[int] = Counter()
        self._tiles: Counter[int] = Counter()
        self._unsaved_tiles = 0
        self._saved_at = time.monotonic()
        self._opening, self._folding = threading.Lock(), threading.RLock()

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        with self._opening:
            if depth.start not in self._open:
                shape, dtype = self._region.box.shape, parts[0].dtype
                self._open[depth.start] = (
                    self._spare.pop() if self._spare else system.allocate_matrix(shape, dtype)
                )
        copy_into(self._open[depth.start][box.within(self._region.box)], parts[0])

    def _area(self, box: Box) -> int:
        return self._plan.problem.work(Tile(*box, range(1)))

    def commit(self, tile: Tile) -> None:
        with self._folding:
            self._work[tile.depth.start] += self._area(tile.box)
            self._tiles[tile.depth.start] += 1
            while self._work[self._next] == sum(map(self._area, self._boxes)):
                self._fold_next()
            if self._total is None:
                return
            if self._next >= self._region.depth.stop:
                self._pass_on(self._total)
            elif time.monotonic() - self._saved_at > min(
                _LONGEST_UNSAVED_SECONDS, _WORK_PER_SAVE * (0.002 + self._total.nbytes / _SAVE_RATE)
            ):
                self.save()

    def _fold_next(self) -> None:
        if self._total is None:
            self._total = self._open.pop(self._next)
        else:
            add_sums(self._total, self._open[self._next])
            self._spare.append(self._open.pop(self._next))
        self._unsaved_tiles += self._tiles.pop(self._next)
        self._next = min(self._next + self._plan.tiling.span, self._region.depth.stop)

    def save(self) -> None:
        if self._save and self._total is not None and self._unsaved_tiles:
            self._save(self._total, self._next, self._unsaved_tiles)
            self._unsaved_tiles, self._saved_at = 0, time.monotonic()

    def _pass_on(self, total: Array) -> None:
        for box in self._boxes:
            for rows in cut(box.rows, self._plan.tiling.shape.strip_rows):
                strip = Box(rows, box.columns)
                self._receiver.put(strip, self._region.depth, (total[strip.within(self._region.box)],))
            self._receiver.commit(Tile(*box, self._region.depth))
        self._unsaved_tiles = 0
