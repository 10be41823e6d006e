"""How a selection compares entries. A higher *score* is better, and NaN has none."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from blockmm.forms.base import Sums
from blockmm.kernels.pairs import Pairs
from blockmm.util.dtypes import Array, is_exact

Values = TypeVar("Values", Array, Tensor)


@dataclass(frozen=True)
class Order:
    """A strip holds *entries*, and a result their *values*. They differ where values are `recomputed`."""

    sums: Sums
    absolute: bool = False
    recomputed: bool = False

    @property
    def lowest(self) -> float:
        """A score that every number reaches."""
        return int(np.iinfo(np.int64).min) if is_exact(self.sums.dtype) else -math.inf

    @property
    def highest(self) -> float:
        return int(np.iinfo(np.int64).max) if is_exact(self.sums.dtype) else math.inf

    @property
    def blank(self) -> float:
        """The entry with the least score."""
        return 0 if self.absolute else self.lowest

    @property
    def _value_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.sums.dtype.name)
        return dtype

    def scores(self, values: Values) -> Values:
        return -values if self.sums.is_distance else self.entry_scores(values)

    def entry_scores(self, entries: Values) -> Values:
        return abs(entries) if self.absolute else entries

    def as_ranked(self, scores: Tensor) -> Tensor:
        """Entries that rounding has put above 1 have the same value, and so must tie."""
        return scores.clamp(max=1) if self.sums.is_bounded else scores

    def maxima(self, entries: Tensor, dimension: int) -> Tensor:
        """The best scores along a dimension, from passes that write nothing of the strip's size."""
        highest = entries.amax(dimension)
        return torch.maximum(highest, entries.amin(dimension).neg_()) if self.absolute else highest

    def entry_bars(self, bars: Tensor, dtype: torch.dtype) -> Tensor:
        """What an entry scores at least, if its value's score reaches the bar."""
        if not self.recomputed:
            return bars
        if not self.sums.is_distance:
            return bars - self.sums.error
        # A bar was rounded to the values' type, and is now rounded to the entries'.
        limits = max(map(torch.finfo, (dtype, self._value_dtype)), key=lambda each: each.eps)
        halved_squares = bars.double().square().mul_(0.5 + 8 * limits.eps).add_(limits.tiny / limits.eps)
        return halved_squares.neg_().to(dtype).masked_fill_(bars > 0, math.inf)

    def values(
        self, entries: Tensor, rows: Tensor, columns: Tensor, pairs: Pairs | None, room: int
    ) -> Tensor:
        """Of entries at these positions of a strip. `room` bounds the numbers that are worked on at once."""
        if not self.recomputed:
            return entries.clamp(-1, 1) if self.sums.is_bounded else entries
        assert pairs
        if self.sums.is_distance:
            digits = torch.promote_types(entries.dtype, self._value_dtype)
            return pairs.distances(rows, columns, room, digits).to(self._value_dtype)
        signs = entries.sign()
        gaps = pairs.distances(rows, columns, room, torch.float64, signs)
        return (1 - gaps.square_() / 2).to(entries.dtype).mul_(signs)
