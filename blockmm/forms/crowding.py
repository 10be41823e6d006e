"""Decide whether a selection goes on from a strip's scan, or has the strip multiplied in full precision.

A *strip* is a rectangle of the product on a device. A *scan* has filled it cheaply with entries that are no
lower than the exact ones, and each that reaches its row's *cutoff* must be *rescored* from its two vectors.
That costs as much as dozens of entries of a product, so it does not pay for a *crowded* strip.

A product in full precision is first taken for a scan too, with a far tighter bound, so that a value's last
digits do not depend on the way to it. Only if that is crowded as well are its entries taken as the values.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from blockmm.devices.base import read_back
from blockmm.forms.base import Strip
from blockmm.forms.filter import Capacity
from blockmm.forms.order import Order
from blockmm.util.geometry import ceil_div, within
from blockmm.util.tuning import TUNING

# A crowd that so many sampled rows all miss costs little more to rescore than the strip does to multiply.
_SAMPLED_ROWS = 32


def settled(
    strip: Strip, order: Order, cutoffs: Sequence[Tensor], k: int | None = None
) -> tuple[Strip, Order]:
    """Return a strip that is worth filtering, and its entries' order. Call this before changing them.

    A crowded strip is multiplied again, so changes to its entries would be lost. The `Order` tells how to
    compare the entries, and whether to rescore them.

    `cutoffs` has those of the rows, and then those of the columns if they select too. With `k`, each row or
    column keeps only so many entries, and so will raise a cutoff that is too low.
    """
    order = replace(order, tally=strip.tally)
    while strip.scan:
        scan_order = order.after_scan(strip.scan.slack)
        if not _is_crowded(strip, scan_order, cutoffs, k):
            return strip, scan_order
        sums, scan = strip.scan.refine()
        strip = strip._replace(sums=sums, scan=scan)
    return strip, order


def _is_crowded(strip: Strip, order: Order, cutoffs: Sequence[Tensor], k: int | None) -> bool:
    """Estimate from a few rows, and columns, whether rescoring would take longer than a full product."""
    # To rescore one pair takes as long as to multiply so many entries.
    pair_cost = (
        TUNING.entries_per_rescored_pair_on_cpu if strip.sums.is_cpu else TUNING.entries_per_rescored_pair
    )
    # If only C's upper triangle is computed, the columns before the diagonal hold nothing of use.
    computed = strip.from_column(strip.coverage.first_column(strip.box.rows.start))
    if not computed.box.area:
        return False
    samples = [_Sample(computed, cutoffs[0], order)]
    if len(cutoffs) > 1:
        samples.append(
            _Sample(computed.T, cutoffs[1][within(computed.box.columns, strip.box.columns)], order)
        )

    def excess_shares() -> list[float]:
        """Return the share of each sample that passes, beyond the k a row that are rescored in any case."""
        counts = read_back(*(sample.count_passing() for sample in samples))
        return [
            max(0, count - (k or 0) * len(sample.scores)) / sample.scores.numel()
            for count, sample in zip(counts, samples, strict=True)
        ]

    shares = excess_shares()
    # Cutoffs start low, so many entries may pass only until this strip's own k best have raised them.
    if k is not None and sum(shares) * pair_cost > 1:
        for sample, share in zip(samples, shares, strict=True):
            if share:
                sample.raise_cutoffs(k)
        shares = excess_shares()
    return sum(shares) * pair_cost > 1


class _Sample:
    """A few evenly spaced rows of a strip, with their cutoffs."""

    def __init__(self, strip: Strip, cutoffs: Tensor, order: Order) -> None:
        height, width = strip.box.shape
        self._strip = strip
        self._order = order
        self._max_entries = Capacity.of(height, width).examined
        # The sample takes at most half of the entries that a filter has memory for, but at least one row.
        self._step = ceil_div(height, max(1, min(_SAMPLED_ROWS, self._max_entries // (2 * width))))
        self._entries = strip.sums[:: self._step]
        self._cutoffs = order.entry_cutoffs(cutoffs[:: self._step], strip.sums.dtype)
        self.scores = order.entry_scores(self._entries)

    def count_passing(self) -> Tensor:
        return (self.scores >= self._cutoffs[:, None]).count_nonzero()

    def raise_cutoffs(self, k: int) -> None:
        """Raise each cutoff to the worst exact score among the row's k best entries.

        Those k pairs all reach that score, so no pair under it is needed. Only the sample's cutoffs change.
        """
        order = self._order
        columns = self.scores.topk(k, sorted=False).indices
        rows = torch.arange(0, len(self._strip.sums), self._step, device=columns.device)[:, None].expand(
            -1, k
        )
        entries = self._entries.gather(1, columns).reshape(-1)
        values = order.values(
            entries, rows.reshape(-1), columns.reshape(-1), self._strip.vectors, self._max_entries
        )
        worst = order.scores(values).view(-1, k).amin(1)
        self._cutoffs = torch.maximum(self._cutoffs, order.entry_cutoffs(worst, self._cutoffs.dtype))
