"""On the device: the entries of a strip that may be among their rows' k best."""

import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from blockmm.devices.base import read_back, true_positions
from blockmm.forms.base import Strip
from blockmm.forms.filter import Candidates, Capacity, Filter
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands

_CROWDED_SHARE = 0.9  # of a row's places


def top_k_candidates(
    strip: Strip, cutoffs: Tensor, k: int, order: Order, capacity: Capacity
) -> Iterator[Candidates]:
    """`cutoffs` has the score of each row's k-th best so far. The pass over the strip is queued at once."""
    cutoffs = order.entry_cutoffs(cutoffs, strip.sums.dtype)
    return _thinned(
        [strip_filter.launch(cutoffs) for strip_filter in Filter.over(strip, order, capacity)], cutoffs, k
    )


def _thinned(filters: list[Filter], cutoffs: Tensor, k: int) -> Iterator[Candidates]:
    while filters:
        strip_filter = filters.pop(0)
        (hits, places), (rows, width) = strip_filter.hits(), strip_filter.strip.box.shape
        # So it is at first, and always if the entries grow from strip to strip.
        is_crowded = hits >= rows * min(2 * k, _CROWDED_SHARE * places)
        if is_crowded and k < width:
            strip_filter.launch((yield from _raise_cutoffs(strip_filter, cutoffs.clone(), k)))
        yield from strip_filter.candidates()


def _raise_cutoffs(strip_filter: Filter, cutoffs: Tensor, k: int) -> Generator[Candidates, None, Tensor]:
    """By the strip's own k best. Unless they are to be recomputed, they are all that a row needs of it."""
    order, sums = strip_filter.order, strip_filter.strip.sums
    nan_flag = strip_filter.peak
    by_groups = 2 * k < strip_filter.maxima.shape[1] and not math.isnan(*read_back(nan_flag[0]))
    width = k * strip_filter.group if by_groups else sums.shape[1]
    for batch in bands(len(sums), max(1, strip_filter.capacity.examined // 2 // width)):
        rows = torch.arange(batch.start, batch.stop, device=sums.device)[:, None]
        if by_groups:
            # The best entries lie in the groups with the best maxima.
            groups = _best(order.clamped(strip_filter.maxima[batch]), k)
            scores = order.entry_scores(strip_filter.groups[rows, groups].view(len(rows), -1))
            places = _best(order.clamped(scores), k)
            columns = (
                groups.gather(1, places // strip_filter.group) * strip_filter.group
                + places % strip_filter.group
            )
        else:
            scores = order.entry_scores(sums[batch])
            columns = _best(order.clamped(scores).masked_fill(scores.isnan(), order.blank), k)
        entries = sums[rows, columns]
        # Otherwise it may have taken a blank or a NaN for an entry that ties with them.
        is_full = order.entry_scores(entries).amin(1) > order.blank
        flat = rows.expand(-1, k).reshape(-1), columns.view(-1), entries.view(-1)
        if order.rescoring:
            worst = order.scores(strip_filter.values(*flat)).view(-1, k).amin(1)
            raised = torch.fmax(cutoffs[batch], order.entry_cutoffs(worst, cutoffs.dtype))
            cutoffs[batch].copy_(torch.where(is_full, raised, cutoffs[batch]))
        else:
            cutoffs[batch].masked_fill_(is_full, order.highest)
            for part in bands(len(flat[0]), strip_filter.capacity.downloaded):
                yield strip_filter.found(flat[0][part], flat[1][part], flat[2][part], nan_flag)
    return cutoffs


def _best(scores: Tensor, count: int) -> Tensor:
    """Ascending positions of each row's `count` best scores, none of which is NaN. Ties go to the first."""
    values, positions = scores.topk(count + 1)
    positions = positions[:, :count]
    # topk breaks ties at will. Only rows where that matters are sorted in full.
    if len(tied := true_positions(values[:, count - 1] == values[:, count])[:, 0]):
        ranked = scores.index_select(0, tied).argsort(dim=1, descending=True, stable=True)
        positions.index_copy_(0, tied, ranked[:, :count])
    return positions.sort(dim=1).values
