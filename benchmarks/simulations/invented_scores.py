"""Give a simulated top-k search the candidates that independent, random scores would.

The simulated GPUs have no data. So wherever the search counts what has passed a test, it is told the expected
number, and what it downloads is replaced by that many invented entries. The host ranks those with its real
code, and the cutoffs that it finds decide how many pass later. A slow merge thus costs further candidates.

A score here is minus the share of all entries that beat it, so a cutoff says how many entries pass it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from blockmm.forms.filter import GROUP_WIDTH
from blockmm.forms.pieces import Pairs, PieceFilter
from blockmm.forms.shortlist import Shortlist
from blockmm.forms.tile_search import ShortlistSearch
from blockmm.forms.topk import TopKWriter
from blockmm.util.geometry import Box
from virtual_cuda import PacedCuda

# The first two are what real searches of Gaussian vectors show.
SCAN_OPTIMISM = 3.1  # A scan in int8 lets this many entries through for each that reaches its cutoff.
_MISSED_BY_SCAN = 2  # A row's k best optimistic entries miss about so many of its k best values.
_REACHING_SET_MAXIMA = 1.15  # So many times k values, 4 ln(4/3), reach the k-th highest of 4 k sets' maxima.
_RANDOM_NUMBERS = 1 << 24  # that are drawn beforehand, since drawing is no part of a search


@dataclass
class _Expected:
    """What a shortlist would hold, if there were data."""

    box: Box
    shares: np.ndarray  # of each line's entries that reach its cutoff
    entries: int = 0  # that it has been through
    entries_at_leaders: int = 0  # when it last rescored its leaders
    kept: int = 0  # of the pairs that it has rescored
    is_final: bool = False  # whether it has rescored all that waited
    is_even: bool = False  # whether its own values have set its cutoffs, so that each line keeps about k

    @property
    def partners(self) -> float:
        """How many partners an average line has met."""
        return self.entries / len(self.shares)

    @property
    def reaching(self) -> float:
        """How many of the pairs so far have values that reach the cutoffs."""
        return self.partners * float(self.shares.sum())

    def lower_shares(self, shares: np.ndarray | float, lines: slice = slice(None)) -> None:
        np.minimum(self.shares[lines], shares, out=self.shares[lines])


class _Part(NamedTuple):
    """A download that is on its way to the host."""

    expected: _Expected
    lines: range


class _ThreadState(threading.local):
    """What a thread knows of the tile that it drains."""

    def __init__(self) -> None:
        self.counts = deque()  # the answers to its next counts
        self.parts = deque()


class SearchedCuda(PacedCuda):
    """Simulated GPUs on which a search for each row's `k` best meets random scores."""

    def __init__(self, cards, hardware, k: int) -> None:
        super().__init__(cards, hardware)
        self._merging_seconds: list[float] = []  # of CPU time, for each download
        self._downloaded_counts: list[int] = []  # the entries in each download
        self._rescored_counts: list[int] = []  # the pairs in each batch
        self._k = k
        self._state = _ThreadState()
        self._random = np.random.default_rng(0)
        self._uniform = self._random.random(_RANDOM_NUMBERS, np.float32)
        self._arrivals = self._random.exponential(size=_RANDOM_NUMBERS).cumsum()

    def describe_candidates(self, rows: int) -> str:
        rescored, downloaded = sum(self._rescored_counts) / rows, sum(self._downloaded_counts) / rows
        return (
            f"each row had {rescored:.0f} pairs rescored and {downloaded:.0f} downloaded, "
            f"and the host's merge took {sum(self._merging_seconds):.1f} core-seconds"
        )

    def invent_count(self, mask):
        if self._state.counts:
            return self._state.counts.popleft()
        # Each group that was hit holds one candidate. Any other count is of ties or of faults.
        return len(mask) if mask.shape[1:] == (GROUP_WIDTH,) else 0

    @contextmanager
    def installed(self) -> Iterator["SearchedCuda"]:
        wrappers = [
            (TopKWriter, "side_input", self._side_input),
            (ShortlistSearch, "take_cutoffs", self._take_cutoffs),
            (Shortlist, "launch", self._launch),
            (Shortlist, "raise_cutoffs_from", self._raise_cutoffs_from),
            (Shortlist, "take", self._take),
            (Shortlist, "_still_wanted", self._still_wanted),
            (Shortlist, "_split_off_leaders", self._split_off_leaders),
            (Shortlist, "_raise_cutoffs_by", self._raise_cutoffs_by),
            (Shortlist, "_still_kept", self._still_kept),
            (Shortlist, "_values", self._values),
            (Shortlist, "_emptied", self._emptied),
            (TopKWriter, "put", self._put),
        ]
        with super().installed(), ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                stack.enter_context(mock.patch.object(owner, name, _wrapping(getattr(owner, name), wrapper)))
            yield self

    # Each of the following is given the real function, which it calls, so all of the work is charged.

    def _side_input(self, real, writer: TopKWriter, box: Box) -> np.ndarray:
        self._state.cutoffs = real(writer, box)
        return self._state.cutoffs

    def _take_cutoffs(self, real, search: ShortlistSearch, cutoffs: torch.Tensor) -> None:
        real(search, cutoffs)
        shares = -self._state.cutoffs
        for shortlist in search._shortlists:
            box = shortlist._box
            if not hasattr(shortlist, "expected"):
                shortlist.expected = _Expected(box, np.ones(len(box.rows), np.float32))
            shortlist.expected.lower_shares(shares[: len(box.rows)])
            shares = shares[len(box.rows) :]

    def _launch(self, real, shortlist: Shortlist, piece_filter: PieceFilter) -> None:
        """Give each entry that passes a group of its own, for as long as there are groups."""
        lines = piece_filter.box.rows
        share = SCAN_OPTIMISM * float(shortlist.expected.shares[lines.start : lines.stop].mean())
        for part in piece_filter._parts:
            self._state.counts.append(round(part.strip.box.area * min(share, 1 / part.group_width)))
        real(shortlist, piece_filter)

    def _raise_cutoffs_from(self, real, shortlist: Shortlist, piece_filter: PieceFilter) -> None:
        lines, partners = piece_filter.box
        share = (self._k + _MISSED_BY_SCAN) / len(partners)
        shortlist.expected.lower_shares(share, slice(lines.start, lines.stop))
        real(shortlist, piece_filter)

    def _take(self, real, shortlist: Shortlist, piece_filter: PieceFilter) -> Iterator:
        shortlist.expected.entries += piece_filter.box.area
        return real(shortlist, piece_filter)

    def _still_wanted(self, real, shortlist: Shortlist, waiting: Pairs) -> Pairs:
        expected = shortlist.expected
        wanted = round(SCAN_OPTIMISM * expected.reaching) - expected.kept
        self._state.counts.append(max(0, min(len(waiting), wanted)))
        return real(shortlist, waiting)

    def _split_off_leaders(self, real, shortlist: Shortlist, waiting: Pairs, *rest) -> tuple[Pairs, Pairs]:
        expected = shortlist.expected
        per_line = _REACHING_SET_MAXIMA * self._k
        # The leaders among the earlier partners have been rescored already.
        new_share = 1 - expected.entries_at_leaders / expected.entries
        leaders = min(len(waiting), round(per_line * len(expected.shares) * new_share))
        self._state.counts += [leaders, len(waiting) - leaders]
        expected.entries_at_leaders = expected.entries
        return real(shortlist, waiting, *rest)

    def _raise_cutoffs_by(self, real, shortlist: Shortlist, rescored: Pairs) -> None:
        expected = shortlist.expected
        per_line = _REACHING_SET_MAXIMA * self._k + (0 if expected.is_final else _MISSED_BY_SCAN)
        expected.lower_shares(per_line / expected.partners)
        expected.is_even = True
        real(shortlist, rescored)

    def _still_kept(self, real, shortlist: Shortlist, rescored: Pairs) -> Pairs:
        expected = shortlist.expected
        expected.kept = min(len(rescored), round(expected.reaching))
        self._state.counts.append(expected.kept)
        return real(shortlist, rescored)

    def _values(
        self, real, shortlist: Shortlist, lines: torch.Tensor, partners: torch.Tensor
    ) -> torch.Tensor:
        self._rescored_counts.append(len(lines))
        return real(shortlist, lines, partners)

    def _emptied(self, real, shortlist: Shortlist) -> Iterator:
        expected = shortlist.expected
        expected.is_final = True
        height = len(expected.shares)
        sent = 0
        for candidates in real(shortlist):
            first = height * sent // expected.kept
            sent += len(candidates.rows)
            lines = range(first, max(first + 1, height * sent // expected.kept))
            self._state.parts.append(_Part(expected, lines))
            yield candidates

    def _put(self, real, writer: TopKWriter, box: Box, parts: tuple[np.ndarray, ...]) -> int:
        entries = self._invent_entries(*self._state.parts.popleft(), count=len(parts[0]))
        start = time.thread_time()
        nbytes = real(writer, box, (*entries, parts[3]))
        self._merging_seconds.append(time.thread_time() - start)
        self._downloaded_counts.append(len(parts[0]))
        return nbytes

    def _invent_entries(self, expected: _Expected, lines: range, count: int) -> tuple[np.ndarray, ...]:
        """Return the ascending rows, the columns and the values of entries that are good enough."""
        first, second = self._random.integers(_RANDOM_NUMBERS - count - 1, size=2)
        if expected.is_even:
            rows = (np.arange(count) * (len(lines) / max(1, count))).astype(np.int64)
        else:
            # Scaled arrival times are sorted uniform numbers.
            times = self._arrivals[first : first + count + 1] - self._arrivals[first]
            rows = (times[:-1] * (len(lines) / (times[-1] + 1))).astype(np.int64)
        rows += lines.start
        values = -expected.shares.take(rows) * self._uniform[first : first + count]
        columns = (self._uniform[second : second + count] * (len(expected.box.columns) - 1)).astype(np.int64)
        rows += expected.box.rows.start
        columns += expected.box.columns.start
        return rows, columns, values


def _wrapping(real: Callable, wrapper: Callable) -> Callable:
    """Return a function, which can stand for a method too, that calls `wrapper` with `real` first."""
    return lambda *arguments: wrapper(real, *arguments)
