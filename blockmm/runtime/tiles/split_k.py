"""Add up the sums of a product whose k is split into ranges, and deliver the total.

A small C with a huge k is split so, to give every lane work. The sum so far is saved now and then, so that
an interrupted run can go on from it.

k is the inner dimension. A *lane* is one device's pipeline, and computes *tiles*: rectangles of C, each over
one range of k, its `depth`. The *epilogue* turns *strips* of rows of the total into what is stored.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from blockmm.errors import StorageError
from blockmm.forms.base import Strip, Writer
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.runtime.tiles.delivery import Delivery, Receiver
from blockmm.runtime.tiles.remainder import Remainder
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint
from blockmm.util import system
from blockmm.util.arrays import add_into, as_tensor, copy_into
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Tile, cut
from blockmm.util.tuning import TUNING

# The cost of a save is estimated for a slow disk, from its bytes a second and its time to flush.
_SAVE_RATE = 0.5e9
_FLUSH_SECONDS = 2e-3
_LONGEST_UNSAVED_SECONDS = 60


class SplitKReduction(Receiver):
    """Collects each range's sums, and adds the ranges in the order of k, so that results are reproducible."""

    def __init__(self, product: Product, plan: Plan, delivery: Delivery, checkpoint: Checkpoint) -> None:
        self._plan = plan
        self._delivery = delivery
        delivery.expect_overflow()  # No lane sees all the terms of a sum.
        self._checkpoint = checkpoint
        self._whole = plan.problem.region.box
        self._dtype = product.kernel.arithmetic.accumulator_dtype
        tiles = list(Remainder(checkpoint.history.finished).tiles(plan.tiles(), plan.problem))
        self._boxes = [tile.box for tile in tiles if tile.depth == tiles[0].depth]  # that each range covers
        self._entries_per_range = sum(map(self._entry_count, self._boxes))
        self._ranges_to_add = deque(dict.fromkeys(tile.depth for tile in tiles))
        saved = checkpoint.saved_sums()
        self._total = None if saved is None else system.shaped(saved, self._whole.shape, self._dtype)
        self._partial_sums: dict[range, Array] = {}
        self._spare_arrays: list[Array] = []
        self._committed_entries: Counter[range] = Counter()
        self._committed_tiles: Counter[range] = Counter()
        self._unsaved_tiles = 0
        self._saved_at = time.monotonic()
        self._spoilt_by: BaseException | None = None  # an error that left the total half added to
        self._allocating = threading.Lock()
        self._adding = threading.RLock()

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        """Copy a strip's raw sums into the array for its range of k."""
        with self._allocating:
            if depth not in self._partial_sums:
                self._partial_sums[depth] = self._free_array()
        copy_into(self._partial_sums[depth][box.within(self._whole)], parts[0])

    def _free_array(self) -> Array:
        """Return an array of C's shape with any contents: that of a range which was added, or a new one."""
        if self._spare_arrays:
            return self._spare_arrays.pop()
        return system.allocate_matrix(self._whole.shape, self._dtype)

    def _entry_count(self, box: Box) -> int:
        """Count the entries of a rectangle that are computed."""
        return self._plan.problem.work(Tile(*box, range(1)))

    def commit(self, tile: Tile) -> None:
        """Count a tile, add every range that is whole and next in order, and deliver or save the total.

        Entries are counted rather than tiles, since a lane may take a tile in parts.
        """
        with self._adding:
            self._committed_entries[tile.depth] += self._entry_count(tile.box)
            self._committed_tiles[tile.depth] += 1
            ranges = self._ranges_to_add
            while ranges and self._committed_entries[ranges[0]] == self._entries_per_range:
                self._add_next_range()
            if self._total is None:
                return
            if not ranges:
                self._deliver(self._total)
            elif self._is_time_to_save(self._total):
                self.save()

    def _add_next_range(self) -> None:
        """Add the earliest range's sums to the total. If there is no total yet, they become it."""
        if self._spoilt_by:
            raise self._spoilt_by
        depth = self._ranges_to_add[0]
        try:
            if self._total is None:
                self._total = self._partial_sums.pop(depth)
            else:
                add_into(self._total, self._partial_sums[depth])
                self._spare_arrays.append(self._partial_sums.pop(depth))
            self._ranges_to_add.popleft()
            self._unsaved_tiles += self._committed_tiles.pop(depth)
        except BaseException as error:
            # The total matches no range of k, and must be neither saved nor added to.
            self._spoilt_by = error
            raise

    def _is_time_to_save(self, total: Array) -> bool:
        """Tell whether a save would cost only a small share of the time since the last, or is overdue."""
        save_seconds = _FLUSH_SECONDS + total.nbytes / _SAVE_RATE
        interval = min(_LONGEST_UNSAVED_SECONDS, TUNING.work_per_save * save_seconds)
        return time.monotonic() - self._saved_at > interval

    def save(self) -> None:
        """Store the total and the k up to which it is summed, if it has grown since it was last stored."""
        if self._total is None or not self._unsaved_tiles or self._spoilt_by:
            return
        ranges = self._ranges_to_add
        summed_depth = ranges[0].start if ranges else self._plan.problem.region.depth.stop
        self._checkpoint.save_sums(self._total, summed_depth, self._unsaved_tiles)
        self._unsaved_tiles = 0
        self._saved_at = time.monotonic()

    def _deliver(self, total: Array) -> None:
        """Run the epilogue on the host, and store what it yields, as a lane does with its tiles."""
        depth = self._plan.problem.region.depth
        for box in self._boxes:
            for rows in cut(box.rows, self._plan.tiling.shape.strip_rows):
                strip_box = Box(rows, box.columns)
                side_input = self._delivery.side_input(strip_box)
                # The epilogue may overwrite its sums, and the total may yet have to be saved.
                sums = as_tensor(total[strip_box.within(self._whole)].copy())
                strip = Strip(sums, strip_box, None if side_input is None else as_tensor(side_input))
                for parts in self._delivery.epilogue(strip):
                    self._delivery.put(strip_box, depth, tuple(part.numpy() for part in parts))
            self._delivery.commit(Tile(*box, depth))
        self._unsaved_tiles = 0


@contextmanager
def delivering(
    product: Product, plan: Plan, writer: Writer, checkpoint: Checkpoint, timeline: Timeline
) -> Iterator[Receiver]:
    """Give the receiver for a plan's tiles. If k is split and the run fails, the sum so far is saved."""
    delivery = Delivery(product, writer, checkpoint, timeline)
    if not plan.is_split_k:
        yield delivery
        return
    reduction = SplitKReduction(product, plan, delivery, checkpoint)
    try:
        yield reduction
    except BaseException:
        with suppress(StorageError):
            reduction.save()
        raise
