"""Find the few entries of a strip that reach their row's cutoff, in one pass over the strip.

Selections drop nearly every entry, so this pass decides their speed. A GPU and a CPU each have their own way.

A *strip* is a rectangle of the product C on a device. A row's *cutoff* is the least score that is still
wanted in it, and a group of entries is a *hit* if its best score reaches that. To *rescore* an entry is to
compute it again, more precisely, from its row of A and its column of B.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import read_back, true_positions
from blockmm.devices.bursts import burst
from blockmm.forms.base import Strip
from blockmm.forms.marks import Marks, rows_and_columns
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands
from blockmm.util.dtypes import Array

GROUP_WIDTH = 64  # A *group* is this many neighbouring entries of a row, which their maximum stands for.
# With these many entries at a time, the overhead of the calls no longer matters.
_AMPLE_EXAMINED = 1 << 19
_AMPLE_DOWNLOADED = 1 << 17
_CPU_CACHE_ENTRIES = 1 << 18
_CPU_CORNER_SIDE = 256  # A CPU fills a rectangle many times as fast as it fills through a mask.


class Capacity(NamedTuple):
    """How many of a strip's entries a filter handles at once, which bounds its memory whatever the data."""

    examined: int  # that are compared one by one
    downloaded: int  # that leave the device together, which is the size of a download buffer

    @classmethod
    def of(cls, rows: int, columns: int) -> "Capacity":
        """Return the capacity for a strip of this shape.

        The shares are heuristics. A filter examines a quarter of a small strip, and of a large one as many
        entries as it has groups, but always a whole row or column. It downloads at most a quarter of those.
        """
        area = rows * columns
        examined = max(area // GROUP_WIDTH, min(area // 4, _AMPLE_EXAMINED), rows, columns)
        downloaded = min(examined // 4, max(_AMPLE_DOWNLOADED, examined // GROUP_WIDTH))
        return cls(examined, max(1, downloaded))

    def scratch_bytes(self, rows: int, columns: int, order: Order) -> int:
        """Return the most that filtering a strip allocates on the device.

        The bytes for each item are allowances for its temporaries, and the last term is a margin.
        """
        item_bytes = order.sums.dtype.itemsize
        group_count = rows * columns // GROUP_WIDTH + 2 * (rows + columns)
        # Groups and entries have copies of their values, masks, and positions in int64.
        group_bytes = group_count * (2 * item_bytes + 36)
        examined_bytes = self.examined * (4 * item_bytes + 32)
        downloaded_bytes = self.downloaded * 192
        rescoring_bytes = 24 * _min_rescored_numbers(order) if order.rescoring else 0
        return group_bytes + examined_bytes + downloaded_bytes + rescoring_bytes + 16_384

    def rescored_numbers(self, order: Order, is_cpu: bool) -> int:
        """Return how many numbers of A and B may be copied at once for rescoring."""
        most = min(self.examined, _CPU_CACHE_ENTRIES) if is_cpu else self.examined
        return max(most, _min_rescored_numbers(order))


def _min_rescored_numbers(order: Order) -> int:
    """Return how many numbers rescoring works on at once even for a small strip: a few whole vectors."""
    return min(8 * order.sums.depth, _CPU_CACHE_ENTRIES)


class Candidates(NamedTuple):
    """Entries that reached their cutoffs, sorted by row. The rows and columns are positions in C."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    nan_flag: Tensor  # a single value, which is NaN if any score in the strip was NaN


class Passed(NamedTuple):
    """Entries that reached their cutoffs and have no values yet, at their positions in the strip."""

    rows: Tensor
    columns: Tensor
    entries: Tensor
    nan_flag: Tensor


@dataclass
class Filter(ABC):
    """The pass over a strip whose width is a multiple of `GROUP_WIDTH`, or is less than that.

    Use it as `filter.launch(cutoffs).candidates()`. It may be launched again with higher cutoffs.
    """

    strip: Strip
    order: Order
    capacity: Capacity
    _group_maxima: Tensor | None = None

    @staticmethod
    def over(strip: Strip, order: Order, capacity: Capacity) -> Iterator["Filter"]:
        """Yield a filter for the whole groups of a strip, and another for any columns that are left."""
        filter_class = _MaskFilter if strip.sums.is_cpu else _GroupFilter
        width = len(strip.box.columns)
        grouped_width = width - width % GROUP_WIDTH
        for columns in (slice(0, grouped_width), slice(grouped_width, width)):
            if columns.start < columns.stop:
                yield filter_class(strip.part(slice(None), columns), order, capacity)

    @abstractmethod
    def launch(self, cutoffs: Tensor) -> Self:
        """Queue the pass with a cutoff for each row. The host does not wait for it."""

    @abstractmethod
    def hit_counts(self) -> tuple[int, int]:
        """Estimate how many places reached their cutoff, and return that with the places in one row.

        A place is a group on a GPU, and an entry on a CPU.
        """

    @abstractmethod
    def passed(self) -> Iterator[Passed]:
        """Yield the entries that passed the last launch, by row, in parts that fit a download buffer."""

    def candidates(self) -> Iterator[Candidates]:
        """Yield all that passed the last launch, with their values."""
        return map(self.as_candidates, self.passed())

    @property
    def group_width(self) -> int:
        return min(GROUP_WIDTH, len(self.strip.box.columns))

    @property
    def groups(self) -> Tensor:
        """The strip's entries, indexed by row, group and position within the group."""
        return self.strip.sums.view(len(self.strip.box.rows), -1, self.group_width)

    @property
    def group_maxima(self) -> Tensor:
        """The best score in each group. The strip is reduced as it is stored, which keeps that vectorised."""
        # Before Python 3.12, a cached_property would make all lanes share one lock.
        if self._group_maxima is None:
            sums = self.strip.sums
            if sums.stride(1) == 1:
                self._group_maxima = self.order.maxima(self.groups, 2)
            else:
                self._group_maxima = self.order.maxima(sums.T.view(-1, self.group_width, len(sums)), 1).T
        return self._group_maxima

    @property
    def nan_flag(self) -> Tensor:
        """The strip's best score, which is NaN if any score is."""
        return self.group_maxima.amax().view(1)

    def values(self, rows: Tensor, columns: Tensor, entries: Tensor) -> Tensor:
        """Return the final values of the entries at these positions of the strip, rescored if need be."""
        max_numbers = self.capacity.rescored_numbers(self.order, entries.is_cpu)
        return self.order.values(entries, rows, columns, self.strip.vectors, max_numbers)

    def as_candidates(self, passed: Passed) -> Candidates:
        """Give some of the strip's entries their values and their positions in C."""
        rows, columns, entries, nan_flag = passed
        return self.in_product(rows, columns, self.values(rows, columns, entries), nan_flag)

    def in_product(self, rows: Tensor, columns: Tensor, values: Tensor, nan_flag: Tensor) -> Candidates:
        """Give the values at these positions of the strip their positions in C."""
        # These are the strip's first row and column in C.
        top, left = (lines.start for lines in self.strip.box)
        return Candidates(rows + top, columns + left, values, nan_flag)


class _GroupFilter(Filter):
    """A GPU's pass, which only reads: it takes each group's maximum, and examines the groups that hit.

    Each step gets a result of a fixed size, so that the host need not wait to learn a size. The host waits
    once, for the counts. If they overflowed the capacity, the hits are examined again in batches.
    """

    def launch(self, cutoffs: Tensor) -> Self:
        self._cutoffs = cutoffs
        self._max_hits = max(1, self.capacity.examined // self.group_width)
        self._counts: list[int] = []
        with burst():
            # A NaN hides its group's maximum, so such a group counts as a hit too.
            self._is_hit = (self.group_maxima < cutoffs[:, None]).logical_not_()
            hits = self._is_hit.nonzero_static(size=self._max_hits)
            entries, passes = self._examine(hits)
            passes.logical_and_(hits[:, :1] >= 0)  # The unused places of `hits` hold -1.
            passed = passes.nonzero_static(size=self.capacity.downloaded)
            self._first_batch = self._locate(hits, entries, passed)
            self._counts_on_device = self._is_hit.count_nonzero(), passes.count_nonzero()
            self._nan_flag = self.nan_flag
        return self

    def _read_counts(self) -> list[int]:
        """Return how many groups were hit, and how many entries passed in those that were examined."""
        if not self._counts:
            self._counts = read_back(*self._counts_on_device)
        return self._counts

    def hit_counts(self) -> tuple[int, int]:
        return self._read_counts()[0], self.group_maxima.shape[1]

    def passed(self) -> Iterator[Passed]:
        hit_count, passed_count = self._read_counts()
        if hit_count <= self._max_hits and passed_count <= self.capacity.downloaded:
            if hit_count:
                rows, columns, entries = (part[:passed_count] for part in self._first_batch)
                yield Passed(rows, columns, entries, self._nan_flag)
            return
        hits = self._is_hit.nonzero_static(size=hit_count)
        for batch in bands(hit_count, self._max_hits):
            entries, passes = self._examine(hits[batch])
            passed = true_positions(passes)
            # Even a batch in which nothing passed yields a part, which carries the NaN flag.
            for part in bands(max(1, len(passed)), self.capacity.downloaded):
                yield Passed(*self._locate(hits[batch], entries, passed[part]), self._nan_flag)

    def _examine(self, hits: Tensor) -> tuple[Tensor, Tensor]:
        """Gather the entries of the groups at these (row, group) pairs, and tell which reach their cutoff."""
        rows = hits[:, 0]
        entries = self.groups[rows, hits[:, 1]]
        return entries, self.order.entry_scores(entries) >= self._cutoffs[rows][:, None]

    def _locate(self, hits: Tensor, entries: Tensor, passed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turn (hit, position in its group) pairs into the strip's rows, columns and entries."""
        hit, position = passed[:, 0], passed[:, 1]
        rows = hits[:, 0][hit]
        columns = torch.add(position, hits[:, 1][hit], alpha=self.group_width)
        return rows, columns, entries[hit, position]


class _MaskFilter(Filter):
    """A CPU's pass. NumPy compares every entry in less time than torch takes to gather a few groups."""

    def launch(self, cutoffs: Tensor) -> Self:
        sums = self.strip.sums.numpy()
        row_cutoffs = cutoffs.numpy()[:, None]
        # Entries are compared in the order in which they are stored.
        self._is_transposed = sums.strides[1] != sums.itemsize
        self._stored = sums.T if self._is_transposed else sums
        stored_cutoffs = row_cutoffs.T if self._is_transposed else row_cutoffs
        batches = self._marked_batches(np.broadcast_to(stored_cutoffs, self._stored.shape))
        # Only the first batch is compared now. It tells well enough whether the cutoffs are too low.
        first_batch = next(batches)
        self._batches = chain([first_batch], batches)
        rows_seen = first_batch[-1][0].stop
        self._estimated_hits = sum(marks.count for _, marks in first_batch) * len(self._stored) // rows_seen
        return self

    def hit_counts(self) -> tuple[int, int]:
        return self._estimated_hits, len(self.strip.box.columns)

    def _marked_batches(self, cutoffs: Array) -> Iterator[list[tuple[slice, Marks]]]:
        """Compare bands of the stored rows, and yield them in batches in which about one download passes."""
        height, width = self._stored.shape
        # A NaN passes unless it is a mask, so that it is noticed.
        nan_passes = not self.order.sums.nan_is_mask
        batch = []
        count = 0
        for rows in bands(height, max(1, min(self.capacity.examined, _AMPLE_EXAMINED) // width)):
            marks = Marks(self.order.entry_scores(self._stored[rows]), cutoffs[rows], nan_passes)
            batch.append((rows, marks))
            count += marks.count
            if count >= self.capacity.downloaded or rows.stop == height:
                yield batch
                batch = []
                count = 0

    def passed(self) -> Iterator[Passed]:
        width = self._stored.shape[1]
        for batch in self._batches:
            found = [
                each + rows.start * width for rows, marks in batch for each in marks.positions(marks.count)
            ]
            if not found:
                continue
            passed = np.concatenate(found)
            for part in bands(len(passed), self.capacity.downloaded):
                down, across = rows_and_columns(passed[part], width)
                entries = self._stored[down, across]
                # Every NaN passes the comparison, so the maximum of what passed is NaN if there is one.
                nan_flag = entries.max(keepdims=True)
                rows, columns = (across, down) if self._is_transposed else (down, across)
                # Candidates must be sorted by row, which those of a transposed strip are not yet.
                kept = rows.argsort() if self._is_transposed else np.arange(len(rows))
                if has_nan(nan_flag):
                    kept = kept[~np.isnan(entries[kept])]
                arrays = rows[kept], columns[kept], entries[kept], nan_flag
                yield Passed(*map(torch.from_numpy, arrays))


def above_diagonal(strip: Strip, blank: float, capacity: Capacity) -> Strip:
    """Return a strip's columns from C's diagonal on, after overwriting what lies below it with `blank`."""
    strip = strip.from_column(strip.box.rows.start)
    rows, columns = strip.box
    shift = rows.start - columns.start  # Row i of the strip keeps the columns from i + shift on.
    # The bands are low enough for the mask of a band's corner to fit the filter's memory.
    height = math.isqrt(4 * capacity.examined)
    if strip.sums.is_cpu:
        height = min(height, _CPU_CORNER_SIDE)
    for band in bands(len(rows), height):
        # The columns before `left` lie below the diagonal in all these rows, and the diagonal crosses the
        # corner from `left` to `right`.
        left, right = (max(0, min(len(columns), row + shift)) for row in (band.start, band.stop - 1))
        if left:
            strip.sums[band, :left].fill_(blank)
        if left < right:
            corner = strip.sums[band, left:right]
            is_below = torch.ones(corner.shape, dtype=torch.bool, device=corner.device)
            corner.masked_fill_(is_below.tril_(band.start + shift - left - 1), blank)
    return strip


def has_nan(nan_flag: Array) -> bool:
    """Read the `nan_flag` of some `Candidates`, which may be of an integer type."""
    return bool(nan_flag[0] != nan_flag[0])
