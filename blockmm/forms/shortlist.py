"""Hold, on the device, the pairs of a tile that its rows or its columns may keep, and rescore few of them.

A *tile* is a rectangle of the product. The rows or columns that select are its *lines*, and the others their
*partners*. A scan gives each pair an *entry* that is no lower than the exact one. To *rescore* a pair is to
compute its *value* from its two vectors, which costs far more than an entry. A line's *cutoff* is the score
that a value needs: a threshold, or a score that k of the line's pairs are known to reach. Its *entry cutoff*
is the least entry of a pair that may have such a score.

Pairs whose entries reach their cutoffs *wait*. When there are many, only each line's k highest, its
*leaders*, are rescored. That raises the cutoffs, and most of the others then drop out without ever being
rescored.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import read_back, true_positions
from blockmm.forms.filter import Candidates, Capacity
from blockmm.forms.order import Order
from blockmm.forms.pieces import SETS_PER_KEPT_ENTRY, Pairs, PieceFilter, max_passed_at_once
from blockmm.kernels.panels import PanelPair
from blockmm.kernels.tensors import bands
from blockmm.util.geometry import Box

# These are counts of pairs, as multiples of the k that each line keeps.
_MAX_WAITING = 8
_MIN_WAITING_TO_PRUNE = 3  # About so many reach even the final cutoff after a scan in int8.
_ROOM_IN_DOWNLOAD = 1.25  # A cutoff is a little under the k-th best score.

# An entry of minus infinity marks a pair that must not be selected, so every cutoff lies above that.
_LEAST_CUTOFF = float(np.finfo(np.float32).min)


class ShortlistSize(NamedTuple):
    """The counts of pairs that bound a shortlist's memory, whatever the data."""

    waiting: int  # beyond which it must be pruned
    downloaded: int  # that leave the device together
    set_maxima: int  # in each of two tables, of the entries and of the values

    @classmethod
    def of(cls, lines: int, k: int | None, capacity: Capacity) -> "ShortlistSize":
        kept = lines * (k or 0)
        waiting = max(_MAX_WAITING * kept, capacity.downloaded)
        downloaded = max(int(_ROOM_IN_DOWNLOAD * kept), capacity.downloaded)
        return cls(waiting, downloaded, SETS_PER_KEPT_ENTRY * kept)

    def held_bytes(self, item_bytes: int, capacity: Capacity) -> int:
        """Return the size of the tables, of the waiting pairs, and of half as many rescored ones."""
        pairs = self.waiting * 3 // 2 + max_passed_at_once(capacity)
        return pairs * (8 + item_bytes) + 2 * self.set_maxima * item_bytes

    def temporary_bytes(self, item_bytes: int, capacity: Capacity) -> int:
        """Return an allowance for selecting, rescoring and sorting the pairs: copies, positions and masks."""
        return (self.waiting + max_passed_at_once(capacity)) * (64 + 4 * item_bytes)


class Shortlist:
    """The pairs that one side of a tile may keep. With `k`, each line keeps only so many."""

    def __init__(
        self,
        box: Box,
        vectors: PanelPair,
        order: Order,
        k: int | None,
        entry_dtype: torch.dtype,
        capacity: Capacity,
        cutoffs: Tensor,
    ) -> None:
        """The rows of `box` are the lines' positions in the product, and its columns are the partners'."""
        self._box = box
        self._vectors = vectors
        self._order = order
        self._k = k
        self._entry_dtype = entry_dtype
        self._capacity = capacity
        self._size = ShortlistSize.of(len(box.rows), k, capacity)

        self._cutoffs = cutoffs.clone()
        self._entry_cutoffs = self._as_entry_cutoffs(self._cutoffs)  # the least entries that are wanted
        self._waiting: list[Pairs] = []  # with their entries
        self._waiting_count = 0
        self._rescored: list[Pairs] = []  # with their values
        self._best_entries: _MaximaOfSets | None = None  # of all the pairs that have waited

        # A line that has a cutoff has usually been through another tile of this size.
        is_warm = k is not None and read_back(cutoffs.amin())[0] > order.lowest
        # This counts the partners among whose pairs an average cutoff was chosen.
        self._partners_seen = len(box.columns) if is_warm else 0
        self._entries_since_pruning = 0

    def raise_cutoffs(self, cutoffs: Tensor) -> None:
        """Take the higher of each line's cutoff and the one given, which the host or held values have set."""
        torch.maximum(self._cutoffs, cutoffs, out=self._cutoffs)
        self._raise_entry_cutoffs(cutoffs, slice(None))

    def _raise_entry_cutoffs(self, cutoffs: Tensor, lines: slice) -> None:
        own = self._entry_cutoffs[lines]
        torch.maximum(own, self._as_entry_cutoffs(cutoffs), out=own)

    def _as_entry_cutoffs(self, cutoffs: Tensor) -> Tensor:
        return self._order.entry_cutoffs(cutoffs, self._entry_dtype).clamp(min=_LEAST_CUTOFF)

    def launch(self, piece_filter: PieceFilter) -> None:
        """Queue a pass over a piece with the entry cutoffs as they are now."""
        piece_filter.launch(self._entry_cutoffs)

    def expected_count(self, piece: Box) -> float:
        """Return how many of a piece's values would reach their cutoffs if partners came in no special order.

        That is k for each time that the piece has as many partners as the cutoffs were chosen from.
        """
        return (self._k or 0) * piece.area / max(len(piece.columns), self._partners_seen)

    def raise_cutoffs_from(self, piece_filter: PieceFilter) -> None:
        """Raise the entry cutoffs of a piece's lines, by the worst score among k of their highest entries.

        Those pairs then pass, and are rescored again. That need not give the same bits, so the cutoffs of the
        values stay as they are.
        """
        assert self._k
        for lines, partners in piece_filter.high_partners(self._k):
            numbers = torch.arange(lines.start, lines.stop, device=partners.device)
            values = self._values(numbers[:, None].expand_as(partners).reshape(-1), partners.reshape(-1))
            self._raise_entry_cutoffs(self._order.scores(values).view(-1, self._k).amin(1), lines)

    def take(self, piece_filter: PieceFilter) -> Iterator[Candidates]:
        """Let the pairs that passed a filter wait. If too many remain after pruning, yield the best early."""
        self._entries_since_pruning += piece_filter.box.area
        for pairs in piece_filter.passed():
            if pairs.numbers.dtype != self._entry_dtype:
                pairs.numbers = pairs.numbers.to(self._entry_dtype)
            self._waiting.append(pairs)
            self._waiting_count += len(pairs)
            if self._waiting_count <= self._size.waiting:
                continue
            if self._k:
                self._prune()
            # Pruning leaves many where the scan is rough or scores tie, and a threshold cannot prune at all.
            if self._waiting_count + sum(map(len, self._rescored)) > self._size.waiting * 3 // 4:
                yield from self._emptied()

    def finish(self) -> Iterator[Candidates]:
        """Yield the pairs that are to be kept, with their positions in the product, in the order of lines."""
        if self._k and self._waiting:
            self._prune()
        yield from self._emptied()

    def _prune(self) -> None:
        """Rescore each line's highest entries, and drop the waiting pairs that cannot beat those."""
        assert self._k
        lines = len(self._box.rows)
        waiting = self._still_wanted(_joined(self._waiting))
        if len(waiting) > _MIN_WAITING_TO_PRUNE * self._k * lines:
            self._best_entries = self._best_entries or _MaximaOfSets(self._entry_cutoffs, self._k)
            leaders, waiting = self._split_off_leaders(waiting, self._best_entries.add(waiting))
            self._rescore(leaders)
            waiting = self._still_wanted(waiting)
            self._partners_seen += self._entries_since_pruning // lines
            self._entries_since_pruning = 0
        self._waiting = [waiting]
        self._waiting_count = len(waiting)

    def _still_wanted(self, waiting: Pairs) -> Pairs:
        """Return the waiting pairs whose entries reach their cutoffs as those are now."""
        return _where(waiting, waiting.numbers >= self._entry_cutoffs.index_select(0, waiting.lines))

    def _split_off_leaders(self, waiting: Pairs, least_entries: Tensor) -> tuple[Pairs, Pairs]:
        """Return the pairs whose entries reach their line's `least_entries`, and the others."""
        is_leader = waiting.numbers >= least_entries.index_select(0, waiting.lines)
        return _where(waiting, is_leader), _where(waiting, ~is_leader)

    def _rescore(self, pairs: Pairs) -> None:
        """Give some pairs their values, raise the cutoffs by those, and hold the pairs that reach them."""
        # In the order of their lines, neighbouring pairs share a vector, which a CPU then finds in its cache.
        if pairs.keys.is_cpu:
            pairs.keys.numpy().sort()
        pairs.numbers = self._values(pairs.lines, pairs.partners)
        self._rescored.append(pairs)
        kept = self._still_kept(_joined(self._rescored))
        if self._k and len(kept) > self._k * len(self._box.rows):
            self._raise_cutoffs_by(kept)
            kept = self._still_kept(kept)
        self._rescored = [kept]

    def _raise_cutoffs_by(self, rescored: Pairs) -> None:
        assert self._k
        scores = Pairs(rescored.keys, self._order.scores(rescored.numbers))
        self.raise_cutoffs(_MaximaOfSets(self._cutoffs, self._k).add(scores))

    def _still_kept(self, rescored: Pairs) -> Pairs:
        """Return the rescored pairs whose values reach their cutoffs as those are now."""
        scores = self._order.scores(rescored.numbers)
        return _where(rescored, scores >= self._cutoffs.index_select(0, rescored.lines))

    def _values(self, lines: Tensor, partners: Tensor) -> Tensor:
        # The rescoring after a scan takes nothing from the entries but their type and their device.
        entries = self._entry_cutoffs[:1].expand(len(lines))
        max_numbers = self._capacity.rescored_numbers(self._order, entries.is_cpu)
        return self._order.values(entries, lines, partners, self._vectors, max_numbers)

    def _emptied(self) -> Iterator[Candidates]:
        """Rescore all that waits, and hand over every pair that reaches its cutoff."""
        if self._waiting_count:
            self._rescore(_joined(self._waiting))
        self._waiting = []
        self._waiting_count = 0
        if not self._rescored:
            return
        kept = _sorted(_joined(self._rescored))
        no_nan = torch.zeros(1, dtype=kept.numbers.dtype, device=kept.numbers.device)
        for part in bands(len(kept), self._size.downloaded):
            pairs = Pairs(kept.keys[part], kept.numbers[part])
            rows, columns = (
                pairs.lines.add_(self._box.rows.start),
                pairs.partners.add_(self._box.columns.start),
            )
            yield Candidates(rows, columns, pairs.numbers, no_nan)


class _MaximaOfSets:
    """Finds a number that k distinct pairs of each line reach, without sorting the pairs.

    The partners are dealt in turn into sets, and the answer is the k-th highest of the sets' maxima. A pair
    that is added twice falls into the same set, and so counts once.
    """

    def __init__(self, like: Tensor, k: int) -> None:
        """`like` has a number for each line, of the type and on the device of those that will be added."""
        self._k = k
        self._set_count = SETS_PER_KEPT_ENTRY * k
        self._maxima = torch.full((len(like), self._set_count), -np.inf, dtype=like.dtype, device=like.device)

    def add(self, pairs: Pairs) -> Tensor:
        """Take in some pairs, and return each line's number, which is minus infinity until it has enough."""
        places = pairs.partners.remainder_(self._set_count).add_(pairs.lines, alpha=self._set_count)
        self._maxima.view(-1).scatter_reduce_(0, places, pairs.numbers, "amax")
        if self._maxima.is_cpu:
            # NumPy's vectorised sort is several times as fast as torch's selection.
            return torch.from_numpy(np.sort(self._maxima.numpy())[:, -self._k].copy())
        return self._maxima.topk(self._k, sorted=False).values.amin(1)


def _joined(parts: list[Pairs]) -> Pairs:
    """Return some parts as one, and empty the list, so that their memory is freed."""
    if len(parts) == 1:
        return parts.pop()
    joined = Pairs(torch.cat([part.keys for part in parts]), torch.cat([part.numbers for part in parts]))
    parts.clear()
    return joined


def _where(pairs: Pairs, mask: Tensor) -> Pairs:
    return pairs.at(true_positions(mask)[:, 0])


def _sorted(pairs: Pairs) -> Pairs:
    keys = pairs.keys
    return pairs.at(torch.from_numpy(keys.numpy().argsort()) if keys.is_cpu else keys.argsort())
