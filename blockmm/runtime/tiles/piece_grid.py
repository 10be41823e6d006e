"""Cut a scanned tile into pieces, and put those in order.

A *tile* is a rectangle of C, and a *scan* estimates its entries one *piece* at a time. On a GPU a piece fills
the buffer that was planned for a *strip* of the tile's rows. On a CPU it stays in the cache until it has been
filtered. Pieces are square where they can be, since both their rows and their columns may have to be
filtered.
"""

import math
from collections.abc import Iterator

import numpy as np

from blockmm.forms.filter import GROUP_WIDTH, Capacity
from blockmm.forms.pieces import max_entries_on_cpu
from blockmm.planning.machine import Processor
from blockmm.util import host
from blockmm.util.geometry import Box, ceil_div, cut, round_up

# Smaller pieces would stay in a core's own cache, but lose more than that gains by their many calls.
_CACHED_PIECE_ENTRIES = 1024**2
# Those calls hold Python's lock, so pieces grow with every so many cores.
_CORES_FOR_CACHED_PIECES = 8


def piece_shape(tile: tuple[int, int], strip: tuple[int, int], lane: Processor) -> tuple[int, int]:
    """Return the sides of all but a tile's last pieces, given the sides of the planned strips."""
    entries = math.prod(strip)
    if lane.traits.is_synchronous:
        growth = ceil_div(host.usable_cores(), _CORES_FOR_CACHED_PIECES)
        entries = min(entries, growth * _CACHED_PIECE_ENTRIES, max_entries_on_cpu(Capacity.of(*strip)))
    # Sides are counted in a filter's groups, whose width also suits the int8 units and the padding of rows.
    squares = entries // GROUP_WIDTH**2
    if not squares:
        return strip
    rows, columns = (ceil_div(side, GROUP_WIDTH) for side in tile)
    short = long = math.isqrt(squares)
    if min(rows, columns) < short:
        # The pieces of a thin tile make up for that in length.
        short = min(rows, columns)
        long = squares // short
    height, width = (short, long) if rows <= columns else (long, short)
    return _even_side(tile[0], height * GROUP_WIDTH), _even_side(tile[1], width * GROUP_WIDTH)


def _even_side(length: int, max_side: int) -> int:
    """Return a side up to `max_side` that cuts a length into near-equal parts of whole groups."""
    return round_up(ceil_div(length, ceil_div(length, max_side)), GROUP_WIDTH)


class PieceGrid:
    """The pieces of a tile, counted within it, from its diagonal outwards.

    The diagonals wrap round. So all rows and columns meet their partners at the same pace, and their cutoffs
    can be raised together. In a search of vectors among themselves, the nearest in position come first.
    """

    def __init__(self, tile: tuple[int, int], piece: tuple[int, int]) -> None:
        self.rows = list(cut(range(tile[0]), piece[0]))  # of each band of pieces
        self.columns = list(cut(range(tile[1]), piece[1]))

    def __len__(self) -> int:
        return len(self.rows) * len(self.columns)

    def __iter__(self) -> Iterator[Box]:
        height, width = len(self.rows), len(self.columns)
        ahead = (np.arange(width) * height - np.arange(height)[:, None] * width) % len(self)
        for place in np.minimum(ahead, len(self) - ahead).argsort(None, stable=True):
            yield Box(self.rows[place // width], self.columns[place % width])
