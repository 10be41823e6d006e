"""Find the few entries of a strip that reach their row's bar, in one pass over it."""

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
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands
from blockmm.util.dtypes import Array

GROUP = 64
_ENOUGH_EXAMINED, _ENOUGH_IN_A_PART = 1 << 19, 1 << 17  # for the calls' overhead not to matter
_CACHED = 1 << 18  # numbers at a time on a CPU
_WRITER_BYTES = 160  # for each entry of a part, while a writer sorts it


class Capacity(NamedTuple):
    """In entries, for a strip."""

    examined: int  # at a time
    downloaded: int  # that leave the device together, which is the size of a download buffer

    @classmethod
    def of(cls, rows: int, columns: int) -> "Capacity":
        area = rows * columns
        examined = max(area // GROUP, min(area // 4, _ENOUGH_EXAMINED), rows, columns)
        return cls(examined, max(1, min(examined // 4, max(_ENOUGH_IN_A_PART, examined // GROUP))))

    def scratch_bytes(self, rows: int, columns: int, order: Order) -> int:
        item, vectors = order.sums.dtype.itemsize, 24 * _few_vectors(order) if order.rescoring else 0
        groups = rows * columns // GROUP + 2 * (rows + columns)
        return (
            groups * (2 * item + 36)
            + self.examined * (4 * item + 32)
            + self.downloaded * 192
            + vectors
            + 16_384
        )


def _few_vectors(order: Order) -> int:
    """The numbers that are recomputed at once, even for a small strip."""
    return min(8 * order.sums.depth, _CACHED)


class Candidates(NamedTuple):
    """Sorted by row. Positions are the result's."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    nan_flag: Tensor  # a single value, which is NaN if any score in the strip was NaN


@dataclass
class Filter(ABC):
    """For a strip whose width is a multiple of `GROUP`, or is less."""

    strip: Strip
    order: Order
    capacity: Capacity
    _maxima: Tensor | None = None

    @staticmethod
    def over(strip: Strip, order: Order, capacity: Capacity) -> Iterator["Filter"]:
        width, kind = len(strip.box.columns), _ByMask if strip.sums.is_cpu else _ByGroups
        for columns in (slice(0, width - width % GROUP), slice(width - width % GROUP, width)):
            if columns.start < columns.stop:
                yield kind(strip.part(slice(None), columns), order, capacity)

    @abstractmethod
    def launch(self, cutoffs: Tensor) -> Self:
        """Queue the pass. The host does not wait for it."""

    @abstractmethod
    def hits(self) -> tuple[int, int]:
        """About how many places may hold an entry that reaches its bar, and how many a row has."""

    @abstractmethod
    def candidates(self) -> Iterator[Candidates]:
        """What the last shake let through."""

    @property
    def group(self) -> int:
        return min(GROUP, len(self.strip.box.columns))

    @property
    def groups(self) -> Tensor:
        return self.strip.sums.view(len(self.strip.box.rows), -1, self.group)

    @property
    def maxima(self) -> Tensor:
        """Of the groups' scores. They are reduced as they are stored, which keeps the pass vectorised."""
        # Before Python 3.12, a cached_property would make all lanes share one lock.
        if self._maxima is None:
            sums = self.strip.sums
            if sums.stride(1) == 1:
                self._maxima = self.order.maxima(self.groups, 2)
            else:
                self._maxima = self.order.maxima(sums.T.view(-1, self.group, len(sums)), 1).T
        return self._maxima

    @property
    def peak(self) -> Tensor:
        return self.maxima.amax().view(1)

    def values(self, rows: Tensor, columns: Tensor, entries: Tensor) -> Tensor:
        max_entries = min(self.capacity.examined, _CACHED) if entries.is_cpu else self.capacity.examined
        return self.order.values(
            entries, rows, columns, self.strip.vectors, max(max_entries, _few_vectors(self.order))
        )

    def found(self, rows: Tensor, columns: Tensor, entries: Tensor, nan_flag: Tensor) -> Candidates:
        top, left = (lines.start for lines in self.strip.box)
        return Candidates(rows + top, columns + left, self.values(rows, columns, entries), nan_flag)


class _ByGroups(Filter):
    """A card's pass only reads: it takes the groups' maxima, and looks into those that reach the bar.

    It gives each step a fixed room, so that the host waits only once, and starts again if that overflows.
    """

    def launch(self, cutoffs: Tensor) -> Self:
        # A NaN hides its group's maximum, so that group is looked into too.
        with burst():
            self._cutoffs, self._is_hit = cutoffs, (self.maxima < cutoffs[:, None]).logical_not_()
            self._most_hits = max(1, self.capacity.examined // self.group)
            hits = self._is_hit.nonzero_static(size=self._most_hits)
            entries, passes = self._look_into(hits)
            passes.logical_and_(hits[:, :1] >= 0)
            self._first = self._located(hits, entries, passes.nonzero_static(size=self.capacity.downloaded))
            self._counts_on_device = self._is_hit.count_nonzero(), passes.count_nonzero()
            self._counts: list[int] = []
            self._nan_flag = self.peak
        return self

    def _read_counts(self) -> list[int]:
        """Return how many groups were hit, and how many entries passed among those that were looked into."""
        if not self._counts:
            self._counts = read_back(*self._counts_on_device)
        return self._counts

    def hits(self) -> tuple[int, int]:
        return self._read_counts()[0], self.maxima.shape[1]

    def candidates(self) -> Iterator[Candidates]:
        hit_count, count = self._read_counts()
        if hit_count <= self._most_hits and count <= self.capacity.downloaded:
            if hit_count:
                rows, columns, entries = (part[:count] for part in self._first)
                yield self.found(rows, columns, entries, self._nan_flag)
            return
        hits = self._is_hit.nonzero_static(size=hit_count)
        for batch in bands(hit_count, self._most_hits):
            entries, passes = self._look_into(hits[batch])
            passed = true_positions(passes)
            for part in bands(max(1, len(passed)), self.capacity.downloaded):
                yield self.found(*self._located(hits[batch], entries, passed[part]), self._nan_flag)

    def _look_into(self, hits: Tensor) -> tuple[Tensor, Tensor]:
        entries = self.groups[(rows := hits[:, 0]), hits[:, 1]]
        return entries, self.order.entry_scores(entries) >= self._cutoffs[rows][:, None]

    def _located(self, hits: Tensor, entries: Tensor, passed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hit, member = passed[:, 0], passed[:, 1]
        return hits[:, 0][hit], torch.add(member, hits[:, 1][hit], alpha=self.group), entries[hit, member]


class _ByMask(Filter):
    """On a CPU, NumPy compares every entry in less time than torch takes to gather a few groups."""

    def launch(self, cutoffs: Tensor) -> Self:
        sums, limits = self.strip.sums.numpy(), cutoffs.numpy()[:, None]
        self._is_transposed = sums.strides[1] != sums.itemsize
        self._stored, limits = (sums.T, limits.T) if self._is_transposed else (sums, limits)
        batches = self._batches(np.broadcast_to(limits, self._stored.shape))
        first, rows_seen = next(batches)
        self._passed = chain([first], (passed for passed, _ in batches))
        self._hits = len(first) * len(self._stored) // rows_seen
        return self

    def hits(self) -> tuple[int, int]:
        return self._hits, len(self.strip.box.columns)

    def _batches(self, limits: Array) -> Iterator[tuple[Array, int]]:
        """The flat positions of entries that are not below their bar, and the stored rows seen so far."""
        (height, width), found, count = self._stored.shape, [], 0
        for rows in bands(height, max(1, min(self.capacity.examined, _CACHED) // width)):
            is_below = np.less(self._stored[rows], limits[rows], order="C")
            if self.order.absolute:
                is_below &= -self._stored[rows] < limits[rows]
            found.append(np.logical_not(is_below, out=is_below).ravel().nonzero()[0] + rows.start * width)
            count += len(found[-1])
            if count >= self.capacity.downloaded or rows.stop == height:
                yield np.concatenate(found), rows.stop
                found, count = [], 0

    def candidates(self) -> Iterator[Candidates]:
        for passed in self._passed:
            for part in bands(len(passed), self.capacity.downloaded):
                down, across = np.divmod(passed[part], self._stored.shape[1])
                entries = self._stored[down, across]
                nan_flag = entries.max(keepdims=True)
                kept = across.argsort() if self._is_transposed else np.arange(len(down))
                kept = kept[~np.isnan(entries[kept])] if has_nan(nan_flag) else kept
                rows, columns = (across, down) if self._is_transposed else (down, across)
                yield self.found(*map(torch.from_numpy, (rows[kept], columns[kept], entries[kept], nan_flag)))


def above_diagonal(strip: Strip, blank: float, capacity: Capacity) -> Strip:
    """Its columns from the diagonal on, with blanks below the diagonal."""
    strip = strip.from_column(strip.box.rows.start)
    rows, columns = strip.box
    # Row i keeps the columns from i + shift on.
    shift = rows.start - columns.start
    for band in bands(len(rows), math.isqrt(4 * capacity.examined)):
        left, right = (max(0, min(len(columns), row + shift)) for row in (band.start, band.stop - 1))
        if left:
            strip.sums[band, :left].fill_(blank)
        if left < right:
            corner = strip.sums[band, left:right]
            is_below = torch.ones(corner.shape, dtype=torch.bool, device=corner.device)
            corner.masked_fill_(is_below.tril_(band.start + shift - left - 1), blank)
    return strip


def has_nan(nan_flag: Array) -> bool:
    return bool(nan_flag[0] != nan_flag[0])
