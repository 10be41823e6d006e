"""How a selection compares the entries of a strip.

A *selection* is a result that keeps only some entries, and a *strip* is a rectangle of the product on a
device. A *rescoring* computes values again from the `vectors`, which are the strip's rows of A and columns of
B.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from blockmm.forms.base import Sums, no_tally
from blockmm.kernels.panels import PanelPair
from blockmm.kernels.tensors import bands
from blockmm.metrics.base import Rescoring
from blockmm.util.dtypes import Array, is_exact

Values = TypeVar("Values", Array, Tensor)
NAN_FREE_ENTRIES = 1 << 22  # that are copied at a time, to find their maxima without NaN


@dataclass(frozen=True)
class Order:
    """Gives entries and values a *score*, of which a higher one is better. NaN has none.

    A strip holds *entries*, which are the kernel's sums, and a result holds their *values*. The two are the
    same, but for clamping, unless there is a `rescoring`.
    """

    sums: Sums
    absolute: bool = False  # whether only magnitudes count
    rescoring: Rescoring | None = None
    slack: float = 0.0  # by which an entry's score may be lower than the rescoring assumes
    tally: Callable[[str, int], None] = no_tally

    def after_scan(self, slack: float = 0.0) -> Self:
        """Return this order for the entries of a scan, which are only upper bounds on the sums."""
        sums = self.sums
        rescoring = sums.metric.rescoring_after_scan(sums.dtype, sums.error, self.rescoring)
        return replace(self, rescoring=rescoring, slack=slack)

    @property
    def lowest(self) -> float:
        """The score that every number reaches."""
        return int(np.iinfo(np.int64).min) if is_exact(self.sums.dtype) else -math.inf

    @property
    def highest(self) -> float:
        """The score that no number exceeds."""
        return int(np.iinfo(np.int64).max) if is_exact(self.sums.dtype) else math.inf

    @property
    def blank(self) -> float:
        """The entry with the least score, which is written over those that must not be selected."""
        return 0 if self.absolute else self.lowest

    def scores(self, values: Values) -> Values:
        """Return the scores of a result's values.

        Values for which lower is better, such as distances, are negated. Their entries are negated already.
        """
        return -values if self.sums.metric.lower_is_better else self.entry_scores(values)

    def entry_scores(self, entries: Values) -> Values:
        """Return the scores of a strip's entries."""
        return abs(entries) if self.absolute else entries

    def clamped(self, scores: Tensor) -> Tensor:
        """Make the scores tie that rounding has put above the metric's limit, as their values will."""
        limit = self.sums.metric.limit
        return scores.clamp(max=limit) if limit < math.inf else scores

    def maxima(self, entries: Tensor, dimension: int) -> Tensor:
        """Return the best scores along a dimension other than the first, in little memory.

        A NaN hides the others, unless it is a mask.
        """
        if not self.sums.nan_is_mask or not entries.is_floating_point():
            return self._maxima(entries, dimension)
        height = max(1, NAN_FREE_ENTRIES // math.prod(entries.shape[1:]))
        parts = (entries[rows] for rows in bands(len(entries), height))
        return torch.cat(
            [self._maxima(part.nan_to_num(self.blank, math.inf, -math.inf), dimension) for part in parts]
        )

    def _maxima(self, entries: Tensor, dimension: int) -> Tensor:
        highest = entries.amax(dimension)
        return torch.maximum(highest, entries.amin(dimension).neg_()) if self.absolute else highest

    def entry_cutoffs(self, cutoffs: Tensor, entry_dtype: torch.dtype) -> Tensor:
        """Return the least score of an entry whose value's score reaches each cutoff."""
        if not self.rescoring:
            return cutoffs
        entry_cutoffs = self.rescoring.entry_cutoffs(cutoffs, entry_dtype)
        # Rounding is monotonic, so an entry that reaches a cutoff also reaches it once it is rounded.
        return (entry_cutoffs - self.slack if self.slack else entry_cutoffs).to(entry_dtype)

    def values(
        self, entries: Tensor, rows: Tensor, columns: Tensor, vectors: PanelPair | None, max_entries: int
    ) -> Tensor:
        """Return the values of the entries at these positions of a strip.

        Rescoring works on at most `max_entries` numbers at a time.
        """
        if self.rescoring:
            assert vectors
            self.tally("pairs_rescored", len(rows))
            entries = self.rescoring.values(entries, rows, columns, vectors, max_entries)
        limit = self.sums.metric.limit
        return entries.clamp(-limit, limit) if limit < math.inf else entries
