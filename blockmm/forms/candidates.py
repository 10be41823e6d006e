"""Find, on the device, the entries of a strip that may be among their rows' k best.

A *strip* is a rectangle of the product on a device. A filter passes the entries whose score, of which a
higher one is better, reaches their row's *cutoff*. It knows the maximum of each *group* of neighbouring
entries in a row. To *rescore* an entry is to compute it again more precisely. The *blank* is the lowest
scoring entry, which was written over those that must not be selected.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import read_back, true_positions
from blockmm.forms.base import Strip
from blockmm.forms.filter import GROUP_WIDTH, Candidates, Capacity, Filter, Passed
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands

_CROWDED_SHARE = 0.9  # A filter that lets this share of a row through is of no use.


def top_k_candidates(
    strip: Strip, cutoffs: Tensor, k: int, order: Order, capacity: Capacity
) -> Iterator[Candidates]:
    """Return the entries that reach `cutoffs`, which hold the score of each row's k-th best so far.

    The pass over the strip is queued by this call, and the host waits only when it iterates.
    """
    entry_cutoffs = order.entry_cutoffs(cutoffs, strip.sums.dtype)
    filters = [strip_filter.launch(entry_cutoffs) for strip_filter in Filter.over(strip, order, capacity)]
    return _candidates_of(filters, cutoffs, k)


def _candidates_of(filters: list[Filter], cutoffs: Tensor, k: int) -> Iterator[Candidates]:
    """Yield the candidates of launched filters, with higher cutoffs wherever too many entries passed."""
    while filters:
        strip_filter = filters.pop(0)  # A filter that is done must let go of its memory.
        if _is_crowded(strip_filter, k) and _has_cheap_cutoffs(strip_filter, k):
            # These hold for the strip's other columns too.
            cutoffs = torch.fmax(cutoffs, _cheap_cutoffs(strip_filter, k))
            filters = [other.launch(cutoffs) for other in filters]
            strip_filter.launch(cutoffs)
        is_rescored = strip_filter.order.rescoring is not None
        if _is_crowded(strip_filter, k):
            best_first = _rescored_best_first if is_rescored else _best_only
            yield from best_first(strip_filter, cutoffs, k)
        elif is_rescored:
            for passed in strip_filter.passed():
                yield _rescored(strip_filter, passed, cutoffs)
        else:
            yield from strip_filter.candidates()


def _is_crowded(strip_filter: Filter, k: int) -> bool:
    """Tell whether so many entries passed that it pays to find each row's k best within the strip.

    Most entries pass while the cutoff is low: in a row's first strip, or if scores keep rising.
    """
    # A place is a group on a GPU and an entry on a CPU, and a hit is a place that passed.
    hits, places_per_row = strip_filter.hit_counts()
    rows, width = strip_filter.strip.box.shape
    # Entries that will be rescored are optimistic, so several times k of them pass even the best cutoff.
    most_per_row = (4 if strip_filter.order.rescoring else 2) * k
    return k < width and hits >= rows * min(most_per_row, _CROWDED_SHARE * places_per_row)


def _has_cheap_cutoffs(strip_filter: Filter, k: int) -> bool:
    """Tell whether `_cheap_cutoffs` applies: to a wide strip on a CPU, whose entries are final."""
    sums = strip_filter.strip.sums
    return sums.is_cpu and not strip_filter.order.rescoring and sums.shape[1] >= 2 * _set_count(k)


def _set_count(k: int) -> int:
    """Return into how many sets to deal a row's entries, so that few of its k best share one."""
    return max(GROUP_WIDTH, 4 * k)


def _cheap_cutoffs(strip_filter: Filter, k: int) -> Tensor:
    """Return a score for each row that k of its entries reach, and few more unless they tie.

    The row's entries are dealt in turn into sets, and the score is the k-th best of the sets' maxima. That
    takes one vectorised pass however the strip is stored, and a quarter of the time of finding the k best.
    """
    order = strip_filter.order
    sums = strip_filter.strip.sums.numpy()
    set_count = _set_count(k)
    width = sums.shape[1] - sums.shape[1] % set_count
    cutoffs = np.empty(len(sums), sums.dtype)
    for batch in bands(len(sums), max(1, strip_filter.capacity.examined // width)):
        scores = order.entry_scores(sums[batch, :width])
        # fmax passes over NaN, which has no score.
        maxima = np.fmax.reduce(scores.reshape(len(scores), -1, set_count), 1, initial=order.lowest)
        cutoffs[batch] = np.partition(maxima, -k)[:, -k]
    return order.clamped(torch.from_numpy(cutoffs))


def _best_only(strip_filter: Filter, cutoffs: Tensor, k: int) -> Iterator[Candidates]:
    """Yield each row's k best entries, which are all that it needs of a strip that is not rescored."""
    order = strip_filter.order
    nan_flag = strip_filter.nan_flag
    cutoffs = cutoffs.clone()
    for best in _best_entries(strip_filter, k):
        cutoffs[best.batch].masked_fill_(best.least_scores > order.blank, order.highest)
        for part in bands(len(best.entries), strip_filter.capacity.downloaded):
            passed = Passed(best.rows[part], best.columns[part], best.entries[part], nan_flag)
            yield strip_filter.as_candidates(passed)
    # The rows whose best are in doubt have kept their cutoffs, and those of the others are out of reach.
    yield from strip_filter.launch(cutoffs).candidates()


def _rescored_best_first(strip_filter: Filter, cutoffs: Tensor, k: int) -> Iterator[Candidates]:
    """Rescore each row's k best entries, and then only those others that may beat the worst of them."""
    order = strip_filter.order
    sums = strip_filter.strip.sums
    nan_flag = strip_filter.nan_flag
    # A row's entries above its *ceiling* are surely among its k best, and so are not rescored a second time.
    ceilings = torch.full((len(sums),), order.highest, dtype=sums.dtype, device=sums.device)
    # These only filter the entries. A row's k-th pair is rescored again, which need not give the same bits.
    raised = cutoffs.clone()
    for best in _best_entries(strip_filter, k):
        is_in_doubt = (best.least_scores > order.blank).logical_not_()
        values = strip_filter.values(best.rows, best.columns, best.entries)
        worst = order.scores(values).view(-1, k).amin(1).masked_fill_(is_in_doubt, order.lowest)
        raised[best.batch].copy_(torch.fmax(cutoffs[best.batch], worst))
        ceilings[best.batch].copy_(order.clamped(best.least_scores)).masked_fill_(is_in_doubt, order.highest)
        above = _above_ceilings(order, best.rows, best.entries, ceilings)
        for part in bands(len(above), strip_filter.capacity.downloaded):
            rows, columns, found = (each[above[part]] for each in (best.rows, best.columns, values))
            yield strip_filter.in_product(rows, columns, found, nan_flag)

    for passed in strip_filter.launch(order.entry_cutoffs(raised, sums.dtype)).passed():
        others = _up_to_ceilings(order, passed.rows, passed.entries, ceilings)
        rows, columns, entries = (each[others] for each in passed[:3])
        yield _rescored(strip_filter, Passed(rows, columns, entries, passed.nan_flag), cutoffs)


def _above_ceilings(order: Order, rows: Tensor, entries: Tensor, ceilings: Tensor) -> Tensor:
    """Return the positions of the entries that score more than their row's ceiling."""
    return true_positions(order.clamped(order.entry_scores(entries)) > ceilings[rows])[:, 0]


def _up_to_ceilings(order: Order, rows: Tensor, entries: Tensor, ceilings: Tensor) -> Tensor:
    """Return the positions of the entries that score no more than their row's ceiling."""
    return true_positions(order.clamped(order.entry_scores(entries)) <= ceilings[rows])[:, 0]


def _rescored(strip_filter: Filter, passed: Passed, cutoffs: Tensor) -> Candidates:
    """Rescore some entries. On a GPU, drop those whose values miss their cutoffs, which most of them do."""
    rows, columns, entries, nan_flag = passed
    values = strip_filter.values(rows, columns, entries)
    if not values.is_cpu:
        reaching = _reaching(strip_filter.order.scores(values), cutoffs[rows])
        rows, columns, values = rows[reaching], columns[reaching], values[reaching]
    return strip_filter.in_product(rows, columns, values, nan_flag)


def _reaching(scores: Tensor, cutoffs: Tensor) -> Tensor:
    """Return the positions of the scores that reach their cutoffs, and of NaNs, which must be reported."""
    return true_positions((scores < cutoffs).logical_not_())[:, 0]


class _Best(NamedTuple):
    """The k best entries of each of a batch of a strip's rows, one row after another."""

    batch: slice
    rows: Tensor
    columns: Tensor
    entries: Tensor
    # The score of each row's k-th. Unless it beats the blank's, that row's best are in doubt: they may have a
    # blank or a NaN in place of a real entry that ties with it.
    least_scores: Tensor


def _best_entries(strip_filter: Filter, k: int) -> Iterator[_Best]:
    """Find each row's k best entries within the strip."""
    order = strip_filter.order
    sums = strip_filter.strip.sums
    # A NaN hides its group's maximum, so groups are no guide where there is one.
    has_many_groups = 2 * k < strip_filter.group_maxima.shape[1]
    by_groups = has_many_groups and not math.isnan(*read_back(strip_filter.nan_flag[0]))
    # The rows go in batches, so that their copied scores stay within the filter's memory.
    examined_per_row = k * strip_filter.group_width if by_groups else sums.shape[1]
    for batch in bands(len(sums), max(1, strip_filter.capacity.examined // 2 // examined_per_row)):
        rows = torch.arange(batch.start, batch.stop, device=sums.device)[:, None]
        if by_groups:
            # The best entries lie in the groups with the best maxima.
            width = strip_filter.group_width
            groups = _best_positions(order.clamped(strip_filter.group_maxima[batch]), k)
            scores = order.entry_scores(strip_filter.groups[rows, groups].view(len(rows), -1))
            positions = _best_positions(order.clamped(scores).masked_fill(scores.isnan(), order.blank), k)
            columns = groups.gather(1, positions // width) * width + positions % width
        else:
            scores = order.entry_scores(sums[batch])
            columns = _best_positions(order.clamped(scores).masked_fill(scores.isnan(), order.blank), k)
        del scores  # Rescoring needs its memory.
        entries = sums[rows, columns]
        least_scores = order.entry_scores(entries).amin(1)
        yield _Best(batch, rows.expand(-1, k).reshape(-1), columns.view(-1), entries.view(-1), least_scores)


def _best_positions(scores: Tensor, count: int) -> Tensor:
    """Return the ascending positions of each row's `count` best scores. Ties go to the first.

    No score may be NaN.
    """
    values, positions = scores.topk(count + 1)
    positions = positions[:, :count]
    # topk breaks ties at will. Only the rows with a tie at the last place are sorted in full.
    tied_rows = true_positions(values[:, count - 1] == values[:, count])[:, 0]
    if len(tied_rows):
        ranked = scores.index_select(0, tied_rows).argsort(dim=1, descending=True, stable=True)
        positions.index_copy_(0, tied_rows, ranked[:, :count])
    return positions.sort(dim=1).values
