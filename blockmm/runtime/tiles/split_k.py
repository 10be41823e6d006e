"""The way from finished sums to a writer. Where k is split, its ranges are added up on the way."""

import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from blockmm.errors import StorageError
from blockmm.forms.base import Strip, Writer
from blockmm.kernels.libraries import threads_for
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.runtime.tiles.remainder import Remainder
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint
from blockmm.util import system
from blockmm.util.arrays import add_into, as_tensor, copy_into
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Tile, cut
from blockmm.util.tuning import TUNING

_SAVE_RATE, _SAVE_SECONDS = 0.5e9, 2e-3  # bytes a second on a slow disk, and the time to flush
_LONGEST_UNSAVED_SECONDS = 60


class Receiver(ABC):
    """Takes what lanes finish, from several threads, as a `Form` and its `Writer` do."""

    is_selective = False

    def side_input(self, box: Box) -> Array | None:
        return None

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """What it wants of a strip. Runs on the lane's device."""
        yield (strip.sums,)

    @abstractmethod
    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        """The arrays are valid only during the call."""

    @abstractmethod
    def commit(self, tile: Tile) -> None:
        """All of a tile's strips have been put."""


class Delivery(Receiver):
    """Takes sums over all of k."""

    def __init__(self, product: Product, writer: Writer, checkpoint: Checkpoint, timeline: Timeline) -> None:
        self._product = product
        self._writer = writer
        self._checkpoint = checkpoint
        self._timeline = timeline
        self.is_selective = product.needs.is_selective

    def side_input(self, box: Box) -> Array | None:
        return self._writer.side_input(box)

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        parts = self._product.form.epilogue(strip._replace(coverage=self._product.coverage))

        def next_part() -> tuple[Tensor, ...]:
            with threads_for(strip.sums):
                return next(parts, ())

        return iter(next_part, ())

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        self._timeline.count("bytes_written", self._writer.put(box, parts))

    def commit(self, tile: Tile) -> None:
        for finished in self._writer.commit(tile.box):
            self._checkpoint.record_finished(finished)
        if self._writer.saw_nan:
            self._timeline.count("tiles_after_nan")


class SplitKReduction(Receiver):
    """Adds ranges of k in index order, so that bits repeat, and delivers the total after the last."""

    def __init__(self, product: Product, plan: Plan, delivery: Delivery, checkpoint: Checkpoint) -> None:
        self._plan, self._delivery, self._checkpoint = plan, delivery, checkpoint
        self._whole, self._dtype = plan.problem.region.box, product.kernel.arithmetic.accumulator_dtype
        tiles = list(Remainder(checkpoint.history.finished).tiles(plan.tiles(), plan.problem))
        self._unfolded = deque(dict.fromkeys(tile.depth for tile in tiles))
        self._boxes = [tile.box for tile in tiles if tile.depth == tiles[0].depth]
        saved = checkpoint.saved_sums()
        self._total = None if saved is None else system.shaped(saved, self._whole.shape, self._dtype)
        self._partial_sums: dict[range, Array] = {}
        self._spare: list[Array] = []
        self._committed: Counter[range] = Counter()
        self._tiles: Counter[range] = Counter()
        self._unsaved_tiles, self._saved_at = 0, time.monotonic()
        self._spoilt_by: BaseException | None = None  # an error that left the total half added to
        self._opening, self._folding = threading.Lock(), threading.RLock()

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        with self._opening:
            if depth not in self._partial_sums:
                self._partial_sums[depth] = (
                    self._spare.pop()
                    if self._spare
                    else system.allocate_matrix(self._whole.shape, self._dtype)
                )
        copy_into(self._partial_sums[depth][box.within(self._whole)], parts[0])

    def _entry_count(self, box: Box) -> int:
        return self._plan.problem.work(Tile(*box, range(1)))

    def commit(self, tile: Tile) -> None:
        with self._folding:
            self._committed[tile.depth] += self._entry_count(tile.box)
            self._tiles[tile.depth] += 1
            while self._unfolded and self._committed[self._unfolded[0]] == sum(
                map(self._entry_count, self._boxes)
            ):
                self._add_next_range()
            if self._total is None:
                return
            interval = TUNING.work_per_save * (_SAVE_SECONDS + self._total.nbytes / _SAVE_RATE)
            if not self._unfolded:
                self._deliver(self._total)
            elif time.monotonic() - self._saved_at > min(_LONGEST_UNSAVED_SECONDS, interval):
                self.save()

    def _add_next_range(self) -> None:
        depth = self._unfolded[0]
        if self._spoilt_by:
            raise self._spoilt_by
        try:
            if self._total is None:
                self._total = self._partial_sums.pop(depth)
            else:
                add_into(self._total, self._partial_sums[depth])
                self._spare.append(self._partial_sums.pop(depth))
            self._unfolded.popleft()
            self._unsaved_tiles += self._tiles.pop(depth)
        except BaseException as error:
            # The total matches no range of k, and must be neither saved nor added to.
            self._spoilt_by = error
            raise

    def save(self) -> None:
        if self._total is not None and self._unsaved_tiles and not self._spoilt_by:
            depth = self._unfolded[0].start if self._unfolded else self._plan.problem.region.depth.stop
            self._checkpoint.save_sums(self._total, depth, self._unsaved_tiles)
            self._unsaved_tiles, self._saved_at = 0, time.monotonic()

    def _deliver(self, total: Array) -> None:
        depth = self._plan.problem.region.depth
        for box in self._boxes:
            for rows in cut(box.rows, self._plan.tiling.shape.strip_rows):
                strip = Box(rows, box.columns)
                side_input = self._delivery.side_input(strip)
                sums = as_tensor(total[strip.within(self._whole)])
                for parts in self._delivery.epilogue(
                    Strip(sums, strip, None if side_input is None else as_tensor(side_input))
                ):
                    self._delivery.put(strip, depth, tuple(part.numpy() for part in parts))
            self._delivery.commit(Tile(*box, depth))
        self._unsaved_tiles = 0


@contextmanager
def delivering(
    product: Product, plan: Plan, writer: Writer, checkpoint: Checkpoint, timeline: Timeline
) -> Iterator[Receiver]:
    delivery = Delivery(product, writer, checkpoint, timeline)
    if not plan.is_split_k:
        yield delivery
        return
    fold = SplitKReduction(product, plan, delivery, checkpoint)
    try:
        yield fold
    except BaseException:
        with suppress(StorageError):
            fold.save()
        raise
