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
from blockmm.forms.base import Form, Strip
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.util.dtypes import Array

GROUP = 64
_ENOUGH_EXAMINED, _ENOUGH_IN_A_PART = 1 << 19, 1 << 17  # for the calls' overhead not to matter
_CACHED = 1 << 18  # numbers at a time on a CPU
_WRITER_BYTES = 160  # for each entry of a part, while a writer sorts it


class Room(NamedTuple):
    """In entries, for a strip."""

    examined: int  # at a time
    part: int  # that leave the device together, which is the size of an outbox

    @classmethod
    def of(cls, rows: int, columns: int) -> "Room":
        area = rows * columns
        examined = max(area // GROUP, min(area // 4, _ENOUGH_EXAMINED), rows, columns)
        return cls(examined, max(1, min(examined // 4, max(_ENOUGH_IN_A_PART, examined // GROUP))))

    def scratch_bytes(self, rows: int, columns: int, order: Order) -> int:
        item, vectors = order.sums.dtype.itemsize, 24 * _few_vectors(order) if order.recomputed else 0
        groups = rows * columns // GROUP + 2 * (rows + columns)
        return groups * (2 * item + 36) + self.examined * (4 * item + 32) + self.part * 192 + vectors + 16_384


def _few_vectors(order: Order) -> int:
    """The numbers that are recomputed at once, even for a small strip."""
    return min(8 * order.sums.depth, _CACHED)


class Found(NamedTuple):
    """Sorted by row. Positions are the result's."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    witness: Tensor  # one value, which is NaN if an entry was left out for being so


@dataclass
class Sieve(ABC):
    """For a strip whose width is a multiple of `GROUP`, or is less."""

    strip: Strip
    order: Order
    room: Room
    _maxima: Tensor | None = None

    @staticmethod
    def over(strip: Strip, order: Order, room: Room) -> Iterator["Sieve"]:
        width, kind = len(strip.box.columns), _ByMask if strip.sums.is_cpu else _ByGroups
        for columns in (slice(0, width - width % GROUP), slice(width - width % GROUP, width)):
            if columns.start < columns.stop:
                yield kind(strip.part(slice(None), columns), order, room)

    @abstractmethod
    def shake(self, bars: Tensor) -> Self:
        """Queue the pass. The host does not wait for it."""

    @abstractmethod
    def hits(self) -> tuple[int, int]:
        """About how many places may hold an entry that reaches its bar, and how many a row has."""

    @abstractmethod
    def passing(self) -> Iterator[Found]:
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
        room = min(self.room.examined, _CACHED) if entries.is_cpu else self.room.examined
        return self.order.values(
            entries, rows, columns, self.strip.pairs, max(room, _few_vectors(self.order))
        )

    def found(self, rows: Tensor, columns: Tensor, entries: Tensor, witness: Tensor) -> Found:
        top, left = (lines.start for lines in self.strip.box)
        return Found(rows + top, columns + left, self.values(rows, columns, entries), witness)


class _ByGroups(Sieve):
    """A card's pass only reads: it takes the groups' maxima, and looks into those that reach the bar.

    It gives each step a fixed room, so that the host waits only once, and starts again if that overflows.
    """

    def shake(self, bars: Tensor) -> Self:
        # A NaN hides its group's maximum, so that group is looked into too.
        with burst():
            self._bars, self._is_hit = bars, (self.maxima < bars[:, None]).logical_not_()
            self._most_hits = max(1, self.room.examined // self.group)
            hits = self._is_hit.nonzero_static(size=self._most_hits)
            entries, passes = self._look_into(hits)
            passes.logical_and_(hits[:, :1] >= 0)
            self._first = self._located(hits, entries, passes.nonzero_static(size=self.room.part))
            self._counts_on_device = self._is_hit.count_nonzero(), passes.count_nonzero()
            self._counts: list[int] = []
            self._witness = self.peak
        return self

    def _read_counts(self) -> list[int]:
        """Return how many groups were hit, and how many entries passed among those that were looked into."""
        if not self._counts:
            self._counts = read_back(*self._counts_on_device)
        return self._counts

    def hits(self) -> tuple[int, int]:
        return self._read_counts()[0], self.maxima.shape[1]

    def passing(self) -> Iterator[Found]:
        hit_count, count = self._read_counts()
        if hit_count <= self._most_hits and count <= self.room.part:
            if hit_count:
                rows, columns, entries = (part[:count] for part in self._first)
                yield self.found(rows, columns, entries, self._witness)
            return
        hits = self._is_hit.nonzero_static(size=hit_count)
        for batch in bands(hit_count, self._most_hits):
            entries, passes = self._look_into(hits[batch])
            passed = true_positions(passes)
            for part in bands(max(1, len(passed)), self.room.part):
                yield self.found(*self._located(hits[batch], entries, passed[part]), self._witness)

    def _look_into(self, hits: Tensor) -> tuple[Tensor, Tensor]:
        entries = self.groups[(rows := hits[:, 0]), hits[:, 1]]
        return entries, self.order.entry_scores(entries) >= self._bars[rows][:, None]

    def _located(self, hits: Tensor, entries: Tensor, passed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hit, member = passed[:, 0], passed[:, 1]
        return hits[:, 0][hit], torch.add(member, hits[:, 1][hit], alpha=self.group), entries[hit, member]


class _ByMask(Sieve):
    """On a CPU, NumPy compares every entry in less time than torch takes to gather a few groups."""

    def shake(self, bars: Tensor) -> Self:
        sums, limits = self.strip.sums.numpy(), bars.numpy()[:, None]
        self._is_turned = sums.strides[1] != sums.itemsize
        self._stored, limits = (sums.T, limits.T) if self._is_turned else (sums, limits)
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
        for rows in bands(height, max(1, min(self.room.examined, _CACHED) // width)):
            is_below = np.less(self._stored[rows], limits[rows], order="C")
            if self.order.absolute:
                is_below &= -self._stored[rows] < limits[rows]
            found.append(np.logical_not(is_below, out=is_below).ravel().nonzero()[0] + rows.start * width)
            count += len(found[-1])
            if count >= self.room.part or rows.stop == height:
                yield np.concatenate(found), rows.stop
                found, count = [], 0

    def passing(self) -> Iterator[Found]:
        for passed in self._passed:
            for part in bands(len(passed), self.room.part):
                down, across = np.divmod(passed[part], self._stored.shape[1])
                entries = self._stored[down, across]
                witness = entries.max(keepdims=True)
                kept = across.argsort() if self._is_turned else np.arange(len(down))
                kept = kept[~np.isnan(entries[kept])] if has_nan(witness) else kept
                rows, columns = (across, down) if self._is_turned else (down, across)
                yield self.found(*map(torch.from_numpy, (rows[kept], columns[kept], entries[kept], witness)))


def above_diagonal(strip: Strip, blank: float, room: Room) -> Strip:
    """Its columns from the diagonal on, with blanks below the diagonal."""
    strip = strip.from_diagonal()
    rows, columns = strip.box
    # Row i keeps the columns from i + shift on.
    shift = rows.start - columns.start
    for band in bands(len(rows), math.isqrt(4 * room.examined)):
        left, right = (max(0, min(len(columns), row + shift)) for row in (band.start, band.stop - 1))
        if left:
            strip.sums[band, :left].fill_(blank)
        if left < right:
            corner = strip.sums[band, left:right]
            is_below = torch.ones(corner.shape, dtype=torch.bool, device=corner.device)
            corner.masked_fill_(is_below.tril_(band.start + shift - left - 1), blank)
    return strip


def has_nan(witness: Array) -> bool:
    return bool(witness[0] != witness[0])


@dataclass(frozen=True)
class Selection(Form, ABC):
    """What the forms that sieve their strips need."""

    sieves = True

    @property
    @abstractmethod
    def order(self) -> Order: ...

    @property
    def needs_vectors(self) -> bool:
        return self.order.recomputed

    @property
    def passes(self) -> int:
        """Over each strip."""
        return 2 if self.order.absolute else 1

    def selected_bytes(self, rows: int, columns: int) -> int:
        return Room.of(rows, columns).part * (16 + self.sums.dtype.itemsize) + 1024

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return Room.of(rows, columns).scratch_bytes(rows, columns, self.order)

    def writer_bytes(self, rows: int, strip_rows: int, columns: int) -> int:
        return Room.of(strip_rows, columns).part * _WRITER_BYTES + 32 * (strip_rows + columns)

    def select_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return self.passes * (rows * columns / lane.traits.scan_rate + lane.traits.sieve_overhead)

    def layout(self, rows: int, columns: int, chunks: Chunks | None, nbytes: int) -> tuple[Chunks, int]:
        return chunks or (rows, columns), rows
