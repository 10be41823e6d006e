"""Find, on the device, the entries of a strip that may be among their rows' k best.

A *strip* is a rectangle of the product on a device. A filter passes the entries whose score, of which a
higher one is better, reaches their row's *cutoff*. It knows the maximum of each *group* of neighbouring
entries in a row. To *rescore* an entry is to compute it again more precisely. The *blank* is the lowest
scoring entry, which was written over those that must not be selected.
"""

import math
from collections.abc import Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import read_back, true_positions
from blockmm.forms.base import Strip
from blockmm.forms.filter import GROUP_WIDTH, Candidates, Capacity, Filter
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands

_CROWDED_SHARE = 0.9  # A filter that lets this share of a row through is of no use.


def top_k_candidates(
    strip: Strip, cutoffs: Tensor, k: int, order: Order, capacity: Capacity
) -> Iterator[Candidates]:
    """Return the entries that reach `cutoffs`, which hold the score of each row's k-th best so far.

    The pass over the strip is queued by this call, and the host waits only when it iterates.
    """
    cutoffs = order.entry_cutoffs(cutoffs, strip.sums.dtype)
    filters = [strip_filter.launch(cutoffs) for strip_filter in Filter.over(strip, order, capacity)]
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
        if _is_crowded(strip_filter, k) and k < len(strip_filter.strip.box.columns):
            raised_cutoffs = yield from _raise_cutoffs(strip_filter, cutoffs.clone(), k)
            strip_filter.launch(raised_cutoffs)
        yield from strip_filter.candidates()


def _is_crowded(strip_filter: Filter, k: int) -> bool:
    """Tell whether far too many entries passed, as in a row's first strip, or if scores keep rising."""
    # A place is a group on a GPU and an entry on a CPU, and a hit is a place that passed.
    hits, places_per_row = strip_filter.hit_counts()
    return hits >= len(strip_filter.strip.box.rows) * min(2 * k, _CROWDED_SHARE * places_per_row)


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


def _raise_cutoffs(strip_filter: Filter, cutoffs: Tensor, k: int) -> Generator[Candidates, None, Tensor]:
    """Find each row's k best entries within the strip, and return the cutoffs that follow from them.

    Without rescoring, those k are all that a row needs of the strip. So they are yielded at once, and the
    row's cutoff is set out of reach. With rescoring, others may yet beat them, and the worst of their exact
    scores becomes the cutoff.
    """
    order = strip_filter.order
    sums = strip_filter.strip.sums
    nan_flag = strip_filter.nan_flag
    # A NaN hides its group's maximum, so groups are no guide where there is one.
    by_groups = 2 * k < strip_filter.group_maxima.shape[1] and not math.isnan(*read_back(nan_flag[0]))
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
        entries = sums[rows, columns]
        # A row whose k best include the blank's score may have taken a blank or a NaN for a real entry that
        # ties with it. Such a row keeps its old cutoff.
        has_k_entries = order.entry_scores(entries).amin(1) > order.blank
        best_rows, best_columns, best = rows.expand(-1, k).reshape(-1), columns.view(-1), entries.view(-1)
        if order.rescoring:
            worst = order.scores(strip_filter.values(best_rows, best_columns, best)).view(-1, k).amin(1)
            raised = torch.fmax(cutoffs[batch], order.entry_cutoffs(worst, cutoffs.dtype))
            cutoffs[batch].copy_(torch.where(has_k_entries, raised, cutoffs[batch]))
        else:
            cutoffs[batch].masked_fill_(has_k_entries, order.highest)
            for part in bands(len(best), strip_filter.capacity.downloaded):
                yield strip_filter.as_candidates(best_rows[part], best_columns[part], best[part], nan_flag)
    return cutoffs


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
