"""On the device: the entries of a strip that may be among their rows' k best."""

import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from blockmm.devices.base import read_back, true_positions
from blockmm.forms.base import Strip
from blockmm.forms.filter import Found, Room, Sieve
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands

_CROWDED_SHARE = 0.9  # of a row's places


def contenders(strip: Strip, bars: Tensor, k: int, order: Order, room: Room) -> Iterator[Found]:
    """`bars` has the score of each row's k-th best so far. The pass over the strip is queued at once."""
    bars = order.entry_bars(bars, strip.sums.dtype)
    return _thinned([sieve.shake(bars) for sieve in Sieve.over(strip, order, room)], bars, k)


def _thinned(sieves: list[Sieve], bars: Tensor, k: int) -> Iterator[Found]:
    while sieves:
        sieve = sieves.pop(0)
        (hits, places), (rows, width) = sieve.hits(), sieve.strip.box.shape
        # So it is at first, and always if the entries grow from strip to strip.
        is_crowded = hits >= rows * min(2 * k, _CROWDED_SHARE * places)
        if is_crowded and k < width:
            sieve.shake((yield from _raise_bars(sieve, bars.clone(), k)))
        yield from sieve.passing()


def _raise_bars(sieve: Sieve, bars: Tensor, k: int) -> Generator[Found, None, Tensor]:
    """By the strip's own k best. Unless they are to be recomputed, they are all that a row needs of it."""
    order, sums = sieve.order, sieve.strip.sums
    witness = sieve.peak
    by_groups = 2 * k < sieve.maxima.shape[1] and not math.isnan(*read_back(witness[0]))
    width = k * sieve.group if by_groups else sums.shape[1]
    for batch in bands(len(sums), max(1, sieve.room.examined // 2 // width)):
        rows = torch.arange(batch.start, batch.stop, device=sums.device)[:, None]
        if by_groups:
            # The best entries lie in the groups with the best maxima.
            groups = _best(order.as_ranked(sieve.maxima[batch]), k)
            scores = order.entry_scores(sieve.groups[rows, groups].view(len(rows), -1))
            places = _best(order.as_ranked(scores), k)
            columns = groups.gather(1, places // sieve.group) * sieve.group + places % sieve.group
        else:
            scores = order.entry_scores(sums[batch])
            columns = _best(order.as_ranked(scores).masked_fill(scores.isnan(), order.blank), k)
        entries = sums[rows, columns]
        # Otherwise it may have taken a blank or a NaN for an entry that ties with them.
        is_full = order.entry_scores(entries).amin(1) > order.blank
        flat = rows.expand(-1, k).reshape(-1), columns.view(-1), entries.view(-1)
        if order.recomputed:
            worst = order.scores(sieve.values(*flat)).view(-1, k).amin(1)
            raised = torch.fmax(bars[batch], order.entry_bars(worst, bars.dtype))
            bars[batch].copy_(torch.where(is_full, raised, bars[batch]))
        else:
            bars[batch].masked_fill_(is_full, order.highest)
            for part in bands(len(flat[0]), sieve.room.part):
                yield sieve.found(flat[0][part], flat[1][part], flat[2][part], witness)
    return bars


def _best(scores: Tensor, count: int) -> Tensor:
    """Ascending positions of each row's `count` best scores, none of which is NaN. Ties go to the first."""
    values, positions = scores.topk(count + 1)
    positions = positions[:, :count]
    # topk breaks ties at will. Only rows where that matters are sorted in full.
    if len(tied := true_positions(values[:, count - 1] == values[:, count])[:, 0]):
        ranked = scores.index_select(0, tied).argsort(dim=1, descending=True, stable=True)
        positions.index_copy_(0, tied, ranked[:, :count])
    return positions.sort(dim=1).values
