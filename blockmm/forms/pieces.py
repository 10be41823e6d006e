"""Look through one piece of a scan: for the entries that reach their cutoffs, or for each line's highest.

A *piece* is a rectangle of a scan's entries, none of which is NaN. It is seen from one side: its rows are the
*lines* that select, and its columns are their *partners*. The columns of a triangle see it transposed. The
*cutoffs* here are those of entries: the least that each line still wants.

A pair of a line and a partner, both counted within their tile, is packed into one integer, its *key*.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import read_back, true_positions
from blockmm.forms.base import Strip
from blockmm.forms.filter import GROUP_WIDTH, Capacity, Filter
from blockmm.forms.marks import Marks, rows_and_columns
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands
from blockmm.util.geometry import Box, round_up

_PARTNER_BITS = 32
# A piece's entries need no scores and no mask of NaNs, so the memory for a strip's holds so many times more.
_EXAMINED_IN_PIECE = 4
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


def max_passed_at_once(capacity: Capacity) -> int:
    """Return the most pairs that a filter yields together."""
    return round_up(capacity.examined // 8, GROUP_WIDTH) or GROUP_WIDTH


def max_entries_on_cpu(capacity: Capacity) -> int:
    """Return the area of the largest piece whose marks fit the memory that was planned for a filter."""
    return 8 * capacity.examined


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
        return (_MaskPieceFilter if entries.is_cpu else _GroupPieceFilter)(entries, box, order, capacity)

    @abstractmethod
    def launch(self, cutoffs: Tensor) -> None:
        """Queue the pass, given the cutoffs of all the tile's lines. The host does not wait for it.

        They are rounded to the entries' type. That is monotonic, so whatever reaches a cutoff still does.
        """

    @abstractmethod
    def count(self) -> int:
        """Return about how many entries passed."""

    @abstractmethod
    def passed(self) -> Iterator[Pairs]:
        """Yield the pairs that passed, with their entries, in parts of at most `max_passed_at_once`."""

    def high_partners(self, k: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield batches of the tile's lines, with a matrix of k distinct partners whose entries are high.

        A line's entries are dealt in turn into sets, and the best of each of the k best sets is chosen. That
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
    """A CPU's pass, which compares all of a piece at once, in the order in which it is stored."""

    def launch(self, cutoffs: Tensor) -> None:
        entries = self.entries.numpy()
        lines = self.box.rows
        own = cutoffs.numpy()[lines.start : lines.stop].astype(entries.dtype, copy=False)
        self._is_transposed = not entries.flags.c_contiguous
        self._stored = entries.T if self._is_transposed else entries
        self._marks = Marks(self._stored, own if self._is_transposed else own[:, None])

    def count(self) -> int:
        return self._marks.count

    def passed(self) -> Iterator[Pairs]:
        for positions in self._marks.positions(max_passed_at_once(self._capacity)):
            down, across = rows_and_columns(positions, self._stored.shape[1])
            lines, partners = (across, down) if self._is_transposed else (down, across)
            keys = (lines << _PARTNER_BITS) + partners + _first_key(self.box)
            yield Pairs(torch.from_numpy(keys), torch.from_numpy(self._stored.take(positions)))


class _Examined(NamedTuple):
    """The entries of some groups, and which of them pass."""

    hits: Tensor  # the line and the number of each group
    entries: Tensor
    passes: Tensor
    passed_count: int


class _GroupPieceFilter(PieceFilter):
    """A GPU's pass, which only reads: it takes the maximum of each group of a line's neighbouring entries.

    The groups that *hit*, which is to reach their cutoffs, are examined in batches. Unlike a strip's filter
    it waits for each count, since its results' sizes vary a thousandfold, and exact sizes take the fewest
    calls.
    """

    def __init__(self, entries: Tensor, box: Box, order: Order, capacity: Capacity) -> None:
        super().__init__(entries, box, order, capacity)
        # There are the whole groups, and perhaps one narrow group of the partners that are left.
        self._parts = list(Filter.over(Strip(entries, box), order, capacity))
        self._max_hits = max(1, _EXAMINED_IN_PIECE * capacity.examined // GROUP_WIDTH)

    def launch(self, cutoffs: Tensor) -> None:
        self._cutoffs = cutoffs[self.box.rows.start : self.box.rows.stop, None].to(self.entries.dtype)
        self._is_hit = [part.group_maxima >= self._cutoffs for part in self._parts]
        self._hit_counts_on_device = [is_hit.count_nonzero() for is_hit in self._is_hit]
        self._first_batch: list[_Examined] = []
        self._count: int | None = None

    def count(self) -> int:
        """Examine one batch of the hits, and suppose that the others have as many entries that pass."""
        if self._count is None:
            self._hit_counts = read_back(*self._hit_counts_on_device)
            self._count = sum(self._hit_counts)
            if first_count := min(self._hit_counts[0], self._max_hits):
                first = self._examine(self._parts[0], self._is_hit[0].nonzero_static(size=first_count))
                self._first_batch = [first]
                self._count = self._count * first.passed_count // first_count
        return self._count

    def passed(self) -> Iterator[Pairs]:
        self.count()
        for part, is_hit, hit_count in zip(self._parts, self._is_hit, self._hit_counts, strict=True):
            done = 0
            if self._first_batch:
                done = len(self._first_batch[0].hits)
                yield from self._pairs(part, self._first_batch.pop())
            if done < hit_count:
                hits = is_hit.nonzero_static(size=hit_count)[done:]
                for batch in bands(len(hits), self._max_hits):
                    yield from self._pairs(part, self._examine(part, hits[batch]))

    def _examine(self, part: Filter, hits: Tensor) -> _Examined:
        lines = hits[:, 0]
        entries = part.groups[lines, hits[:, 1]]
        passes = entries >= self._cutoffs.index_select(0, lines)
        return _Examined(hits, entries, passes, *read_back(passes.count_nonzero()))

    def _pairs(self, part: Filter, examined: _Examined) -> Iterator[Pairs]:
        """Yield the entries that passed among some groups."""
        hits, entries, passes, passed_count = examined
        # These are the keys of the groups' first entries, divided by the width of a group.
        groups = torch.add(hits[:, 1], hits[:, 0], alpha=(1 << _PARTNER_BITS) // GROUP_WIDTH)
        most = max_passed_at_once(self._capacity)
        for batch in bands(len(hits), len(hits) if passed_count <= most else max(1, most // GROUP_WIDTH)):
            own = passes[batch]
            places = own.nonzero_static(size=passed_count) if passed_count <= most else true_positions(own)
            hit, position = places[:, 0], places[:, 1]
            keys = torch.add(position, groups[batch].index_select(0, hit), alpha=GROUP_WIDTH)
            yield Pairs(keys.add_(_first_key(part.strip.box)), entries[batch][hit, position])
