"""Look through one piece of a scan: for the entries that reach their cutoffs, or for each line's leaders.

A *piece* is a rectangle of a scan's entries, none of which is NaN. It is seen from one side: its rows are the
*lines* that select, and its columns are their *partners*, so the columns of a triangle see it transposed. A
line's *cutoff* is the least entry that it still wants, and its *leaders* are its k highest entries, or nearly.

A pair of a line and a partner, both counted within their tile, is packed into one integer, its *key*.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blockmm.forms.base import Strip
from blockmm.forms.filter import GROUP_WIDTH, Capacity, Filter
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands
from blockmm.util.geometry import Box, round_up

_PARTNER_BITS = 32
_MARKS_PER_WORD = 8
_LEAST_BUFFER_ENTRIES = 16
SETS_PER_KEPT_ENTRY = 4  # If a line's entries are dealt into 4 k sets, few of its k best share one.


@dataclass(slots=True)
class Pairs:
    """Pairs of a line and a partner, each with a number: a scan's entry, or a rescored value."""

    keys: Tensor  # which sort by line, and then by partner
    numbers: Tensor

    def __len__(self) -> int:
        return self.keys.shape[0]

    @property
    def lines(self) -> Tensor:
        return self.keys >> _PARTNER_BITS

    @property
    def partners(self) -> Tensor:
        return self.keys & ((1 << _PARTNER_BITS) - 1)

    def at(self, positions: Tensor) -> "Pairs":
        return Pairs(self.keys.index_select(0, positions), self.numbers.index_select(0, positions))


def _first_key(box: Box) -> int:
    return (box.rows.start << _PARTNER_BITS) + box.columns.start


class PieceFilter(ABC):
    """Finds the entries of a piece that reach their lines' cutoffs. It may be launched again with others."""

    def __init__(self, entries: Tensor, box: Box, order: Order, capacity: Capacity) -> None:
        """`box` has the piece's lines and partners within the tile, and `order` takes entries as they are."""
        self.entries = entries
        self.box = box
        self._order = order
        self._capacity = capacity

    @staticmethod
    def over(entries: Tensor, box: Box, order: Order, capacity: Capacity) -> "PieceFilter":
        return (_MaskPieceFilter if entries.is_cpu else _GroupedPieceFilter)(entries, box, order, capacity)

    @abstractmethod
    def launch(self, cutoffs: Tensor) -> None:
        """Queue the pass, given the cutoffs of all the tile's lines. The host does not wait for it."""

    @abstractmethod
    def count(self) -> int:
        """Return about how many entries passed."""

    @abstractmethod
    def passed(self) -> Iterator[Pairs]:
        """Yield the pairs that passed, with their entries, in parts of at most `Capacity.downloaded`."""

    def leaders(self, k: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield batches of the tile's lines, with a matrix of k distinct partners whose entries are high.

        A line's entries are dealt in turn into sets, and the leaders are the best of the k best sets. That
        takes one vectorised pass. The piece must have more than k partners.
        """
        entries = self.entries
        height, width = entries.shape
        set_size = max(1, min(GROUP_WIDTH, width // (SETS_PER_KEPT_ENTRY * k)))
        set_count = width // set_size
        top, left = self.box.rows.start, self.box.columns.start
        for batch in bands(height, max(1, self._capacity.examined // max(set_count, k * set_size))):
            dealt = entries[batch, : set_size * set_count]
            sets = dealt.view(-1, set_size, set_count)
            # The entries are reduced as they are stored, which keeps that vectorised.
            is_transposed = entries.stride(1) != 1
            maxima = dealt.T.view(set_size, set_count, -1).amax(0).T if is_transposed else sets.amax(1)
            best_sets = maxima.topk(k, sorted=False).indices
            members = sets.gather(2, best_sets[:, None].expand(-1, set_size, -1))
            partners = torch.add(best_sets, members.max(1).indices, alpha=set_count).add_(left)
            yield slice(top + batch.start, top + batch.stop), partners


class _MaskPieceFilter(PieceFilter):
    """A CPU's pass, which marks each entry with a byte, and then looks at eight of those at a time."""

    def launch(self, cutoffs: Tensor) -> None:
        entries = self.entries.numpy()
        lines = self.box.rows
        # Rounding is monotonic, so an entry that reaches a cutoff also reaches it once that is rounded.
        own = cutoffs.numpy()[lines.start : lines.stop].astype(entries.dtype, copy=False)
        # Entries are compared in the order in which they are stored.
        self._is_transposed = not entries.flags.c_contiguous
        self._stored = stored = entries.T if self._is_transposed else entries
        marks = np.empty(round_up(stored.size, _MARKS_PER_WORD), bool)
        marks[stored.size :] = False
        with np.errstate():
            # With a buffer that holds several rows, NumPy would copy the cutoffs once for each entry.
            np.setbufsize(_LEAST_BUFFER_ENTRIES)
            stored_cutoffs = own if self._is_transposed else own[:, None]
            np.greater_equal(stored, stored_cutoffs, out=marks[: stored.size].reshape(stored.shape))
        words = marks.view(np.uint64)
        self._hits = (words != 0).nonzero()[0]
        self._marks_of_hits = words.take(self._hits).view(bool)
        self._count = int(np.count_nonzero(self._marks_of_hits))

    def count(self) -> int:
        return self._count

    def passed(self) -> Iterator[Pairs]:
        width = self._stored.shape[1]
        for part in bands(len(self._marks_of_hits), round_up(self._capacity.downloaded, _MARKS_PER_WORD)):
            marked = self._marks_of_hits[part].nonzero()[0] + part.start
            positions = (self._hits.take(marked >> 3) << 3) + (marked & 7)
            down = positions // width
            across = positions - down * width
            lines, partners = (across, down) if self._is_transposed else (down, across)
            keys = (lines << _PARTNER_BITS) + partners + _first_key(self.box)
            yield Pairs(torch.from_numpy(keys), torch.from_numpy(self._stored.take(positions)))


class _GroupedPieceFilter(PieceFilter):
    """A GPU's pass, which is that over any strip."""

    def __init__(self, entries: Tensor, box: Box, order: Order, capacity: Capacity) -> None:
        super().__init__(entries, box, order, capacity)
        self._filters = list(Filter.over(Strip(entries, box), order, capacity))

    def launch(self, cutoffs: Tensor) -> None:
        own = cutoffs[self.box.rows.start : self.box.rows.stop].to(self.entries.dtype)
        for strip_filter in self._filters:
            strip_filter.launch(own)

    def count(self) -> int:
        return sum(strip_filter.passed_count() for strip_filter in self._filters)

    def passed(self) -> Iterator[Pairs]:
        for strip_filter in self._filters:
            for lines, partners, entries, _ in strip_filter.passed():
                keys = torch.add(partners, lines, alpha=1 << _PARTNER_BITS)
                yield Pairs(keys.add_(_first_key(strip_filter.strip.box)), entries)
