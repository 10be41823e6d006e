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
from unittest import mock

import numpy as np
import torch

from blockmm.forms import candidates
from blockmm.forms.base import Strip
from blockmm.forms.crowding import _Sample
from blockmm.forms.filter import GROUP_WIDTH, Filter, _GroupFilter
from blockmm.forms.topk import TopKWriter
from blockmm.util.geometry import Box, within
from virtual_cuda import PacedCuda

# A scan in int8 lets this many entries through for each that reaches its cutoff, on Gaussian vectors.
SCAN_OPTIMISM = 3.1
# A row's k best optimistic entries miss about so many of its k best values.
_MISSED_BY_SCAN = 2
_RANDOM_NUMBERS = 1 << 22  # that are drawn beforehand, since drawing is no part of a search


@dataclass
class _Stage:
    """The entries that one step of a search downloads for a rectangle, in the order of their rows."""

    box: Box
    shares: np.ndarray  # of each row's entries that are good enough
    total: float
    is_even: bool  # whether all rows have equally many
    taken: int = 0

    def take_rows(self, count: int) -> range:
        """Return the rows, counted from the rectangle's first, in which the next `count` entries lie."""
        height = len(self.box.rows)
        first = min(height - 1, int(height * self.taken / max(1, self.total)))
        self.taken += count
        return range(first, max(first + 1, min(height, int(height * self.taken / max(1, self.total)))))


class _ThreadState(threading.local):
    """What a thread knows of the strip that it drains."""

    def __init__(self) -> None:
        self.counts = deque()  # the answers to its next counts
        self.parts = deque()  # the stage and the rows of each part that is on its way to the host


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
            (_Sample, "count_passing", self._count_passing),
            (_GroupFilter, "launch", self._launch),
            (candidates, "_best_entries", self._best_entries),
            (candidates, "_above_ceilings", self._above_ceilings),
            (candidates, "_up_to_ceilings", self._up_to_ceilings),
            (candidates, "_rescored", self._rescored),
            (candidates, "_reaching", self._reaching),
            (Filter, "values", self._values),
            (Filter, "in_product", self._in_product),
            (TopKWriter, "put", self._put),
        ]
        with super().installed(), ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                stack.enter_context(mock.patch.object(owner, name, _wrapping(getattr(owner, name), wrapper)))
            yield self

    # Each of the following is given the real function, which it calls, so all of the work is charged.

    def _side_input(self, real, writer: TopKWriter, box: Box) -> np.ndarray:
        self._state.box = box
        self._state.cutoffs = real(writer, box)
        return self._state.cutoffs

    def _passing_shares(self, strip: Strip) -> np.ndarray:
        """Return the share of entries that reach the host's cutoff, for each of a strip's rows."""
        box, cutoffs = self._state.box, self._state.cutoffs
        rows = strip.box.rows
        if strip.sums.stride(1) == 1:
            return np.minimum(-cutoffs[within(rows, box.rows)], 1)
        return np.minimum(-cutoffs[len(box.rows) :][within(rows, box.columns)], 1)

    def _count_passing(self, real, sample: _Sample) -> torch.Tensor:
        shares = self._passing_shares(sample._strip)
        if hasattr(sample, "was_counted"):
            # A sample is counted again once its cutoffs have been raised to its own k-th best.
            shares = np.minimum(shares, (self._k + _MISSED_BY_SCAN) / sample.scores.shape[1])
        sample.was_counted = True
        self._state.counts.append(round(sample.scores.numel() * min(1, SCAN_OPTIMISM * float(shares.mean()))))
        return real(sample)

    def _launch(self, real, strip_filter: _GroupFilter, cutoffs: torch.Tensor) -> Filter:
        box = strip_filter.strip.box
        height, width = box.shape
        is_scanned = strip_filter.order.rescoring is not None
        shares = self._passing_shares(strip_filter.strip)
        is_relaunch = hasattr(strip_filter, "stage")
        if is_relaunch:
            # The cutoffs were raised to the strip's own k-th best, or out of reach if nothing is rescored.
            shares = np.minimum(shares, (self._k + _MISSED_BY_SCAN) / width if is_scanned else 0)
        reaching = width * float(shares.sum())
        hits = round(reaching * (SCAN_OPTIMISM if is_scanned else 1))
        if not is_relaunch:
            hits = min(hits, box.area // strip_filter.group_width)
        # All but the last of a row's k best have been downloaded before a second launch.
        known = min(reaching, (self._k - 1) * height) if is_relaunch else 0
        self._state.known_share = known / max(1, hits)
        strip_filter.reaching_share = (reaching - known) / max(1, hits - known)
        strip_filter.stage = _Stage(box, shares, reaching - known, is_even=is_relaunch)
        examined_groups = max(1, strip_filter.capacity.examined // strip_filter.group_width)
        self._state.counts += [hits, min(hits, examined_groups)]
        return real(strip_filter, cutoffs)

    def _best_entries(self, real, strip_filter: Filter, k: int) -> Iterator:
        height, width = strip_filter.strip.box.shape
        per_row = k - 1 if strip_filter.order.rescoring else k
        shares = np.full(height, (k + 1) / width, np.float32)
        strip_filter.stage = _Stage(strip_filter.strip.box, shares, per_row * height, is_even=True)
        return real(strip_filter, k)

    def _above_ceilings(self, real, order, rows: torch.Tensor, *rest) -> torch.Tensor:
        self._state.counts.append(len(rows) // self._k * (self._k - 1))
        return real(order, rows, *rest)

    def _up_to_ceilings(self, real, order, rows: torch.Tensor, *rest) -> torch.Tensor:
        self._state.counts.append(round(len(rows) * (1 - self._state.known_share)))
        return real(order, rows, *rest)

    def _rescored(self, real, strip_filter: Filter, passed, cutoffs: torch.Tensor):
        self._state.reaching = min(len(passed.rows), round(len(passed.rows) * strip_filter.reaching_share))
        return real(strip_filter, passed, cutoffs)

    def _reaching(self, real, scores: torch.Tensor, cutoffs: torch.Tensor) -> torch.Tensor:
        self._state.counts.append(self._state.reaching)
        return real(scores, cutoffs)

    def _values(self, real, strip_filter: Filter, rows: torch.Tensor, *rest) -> torch.Tensor:
        if strip_filter.order.rescoring:
            self._rescored_counts.append(len(rows))
        return real(strip_filter, rows, *rest)

    def _in_product(self, real, strip_filter: Filter, rows: torch.Tensor, *rest):
        self._state.parts.append((strip_filter.stage, strip_filter.stage.take_rows(len(rows))))
        return real(strip_filter, rows, *rest)

    def _put(self, real, writer: TopKWriter, box: Box, parts: tuple[np.ndarray, ...]) -> int:
        entries = self._invent_entries(*self._state.parts.popleft(), count=len(parts[0]))
        start = time.thread_time()
        nbytes = real(writer, box, (*entries, parts[3]))
        self._merging_seconds.append(time.thread_time() - start)
        self._downloaded_counts.append(len(parts[0]))
        return nbytes

    def _invent_entries(self, stage: _Stage, span: range, count: int) -> tuple[np.ndarray, ...]:
        """Return the ascending rows, the columns and the values of entries that are good enough."""
        first, second = self._random.integers(_RANDOM_NUMBERS - count - 1, size=2)
        if stage.is_even:
            rows = np.arange(count) * len(span) // max(1, count)
        else:
            # Scaled arrival times are sorted uniform numbers.
            times = self._arrivals[first : first + count + 1] - self._arrivals[first]
            rows = (times[:-1] * (len(span) / (times[-1] + 1))).astype(np.int64)
        rows += span.start
        values = -stage.shares.take(rows) * self._uniform[first : first + count]
        columns = (self._uniform[second : second + count] * (len(stage.box.columns) - 1)).astype(np.int64)
        rows += stage.box.rows.start
        columns += stage.box.columns.start
        return rows, columns, values


def _wrapping(real: Callable, wrapper: Callable) -> Callable:
    """Return a function, which can stand for a method too, that calls `wrapper` with `real` first."""
    return lambda *arguments: wrapper(real, *arguments)
