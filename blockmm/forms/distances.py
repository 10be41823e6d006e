"""On the device: all the distances of a strip."""

import torch
from torch import Tensor

from blockmm.forms.base import Strip, Sums
from blockmm.forms.filter import Room, Sieve
from blockmm.forms.order import Order

# A square under this share of its row's own, about the tile's centre, has lost too many bits.
# Sums with a large error, as from rounded operands, have only one to spare.
_CANCELLED, _CANCELLED_IF_COARSE, _COARSE_ERROR = 1 / 16, 1 / 2, 2**-10


def distances(strip: Strip, sums: Sums, is_triangle: bool) -> Tensor:
    """From the product where that is accurate, and else from differences."""
    assert strip.pairs
    result = (
        strip.sums.to(getattr(torch, sums.dtype.name), copy=True, memory_format=torch.contiguous_format)
        .mul_(-2)
        .sqrt_()
    )
    (top, left), room = (lines.start for lines in strip.box), Room.of(*strip.box.shape)
    limits = torch.finfo(strip.sums.dtype)
    squares = strip.pairs.squares_about_centre(max(room.examined, min(sums.depth, 1 << 18)))
    share = max(_CANCELLED_IF_COARSE if sums.error > _COARSE_ERROR else _CANCELLED, 8 * sums.error)
    bars = squares.mul_(-share / 2).sub_(limits.tiny / limits.eps).to(strip.sums.dtype)
    for sieve in Sieve.over(
        strip.from_diagonal() if is_triangle else strip, Order(sums, recomputed=True), room
    ):
        for rows, columns, values, _ in sieve.shake(bars).passing():
            result.view(-1).index_copy_(0, (rows - top) * result.shape[1] + columns - left, values)
    return result
