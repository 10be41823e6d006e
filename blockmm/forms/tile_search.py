"""Select from a tile that is scanned: filter its pieces, and decide where the scan is of no use.

A *tile* is a rectangle of the product, and a *scan* fills one *piece* of it after another with entries that
are no lower than the exact ones. Those that reach their row's *cutoff* wait in a *shortlist*, and many of
them must in the end be *rescored* from their two vectors. That costs as much as dozens or hundreds of entries
of a product in full precision, so it does not pay for a *crowded* piece, which is multiplied again.

The full product is taken for a scan too, with a far tighter bound, so that all values come from rescoring. If
much of a tile is crowded even so, by ties or by a low threshold, the search gives up, and the tile's plain
sums become its values.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from blockmm.forms.base import Piece, TileScan, TileSearch
from blockmm.forms.filter import Candidates, Capacity
from blockmm.forms.order import Order
from blockmm.forms.pieces import PieceFilter
from blockmm.forms.shortlist import Shortlist
from blockmm.util.geometry import Box
from blockmm.util.tuning import TUNING

# A scan that works lets at most so many entries through for each value that is expected to reach its cutoff.
_MAX_PASSED_PER_EXPECTED = 6
# If so many times k entries of each line pass, it pays to raise the cutoffs from the piece itself.
_MIN_PASSED_TO_RAISE_CUTOFFS = 4
# Rescoring the crowds that remain in full precision may take this share of the time of the tile's product.
_MAX_SHARE_FOR_CROWDS = 1 / 16

_Side = tuple[Shortlist, PieceFilter]


class ShortlistSearch(TileSearch):
    """The search of `topk` and of `threshold`."""

    def __init__(
        self,
        scan: TileScan,
        order: Order,
        k: int | None = None,
        excluded_offset: int | None = None,
        columns_select: bool = False,
    ) -> None:
        """Keep the pairs that reach their cutoffs, or only the `k` best of each row.

        No entry (i, i + `excluded_offset`) is kept. If `columns_select`, the product is symmetric, and each
        column has a cutoff and keeps pairs as a row does.
        """
        self._scan = scan
        self._order = replace(order.after_scan(scan.slack), tally=scan.tally)
        self._entry_order = Order(order.sums._replace(nan_is_mask=False))  # Entries are scores already.
        self._k = k
        self._excluded_offset = excluded_offset
        self._columns_select = columns_select
        self._capacity = Capacity.of(*scan.strip_shape)
        # In a tile on the diagonal the rows and the columns are the same vectors, and share a shortlist.
        height, width = scan.piece_shape
        self._is_shared = columns_select and scan.box.rows == scan.box.columns and height == width
        self._shortlists: list[Shortlist] = []
        self._cost_left_for_crowds = _MAX_SHARE_FOR_CROWDS * scan.box.area

    def take_cutoffs(self, cutoffs: Tensor) -> None:
        scan = self._scan
        height = len(scan.box.rows)
        sides = [(scan.box, scan.vectors, cutoffs[:height])]
        if self._columns_select and not self._is_shared:
            sides.append((scan.box.T, scan.vectors.T, cutoffs[height:]))
        if self._shortlists:
            for shortlist, (_, _, own) in zip(self._shortlists, sides, strict=True):
                shortlist.raise_cutoffs(own)
            return
        self._shortlists = [
            Shortlist(box, vectors, self._order, self._k, scan.entry_dtype, self._capacity, own)
            for box, vectors, own in sides
        ]

    def take(self, piece: Piece) -> Iterator[Candidates]:
        sides = self._filtered(piece.entries, piece.box)
        excess = self._excess_cost(sides, piece)
        if excess > 0 and piece.refine:
            del sides  # The next filters need their memory.
            sides = self._filtered(piece.refine(), piece.box)
            excess = self._excess_cost(sides, piece)
        self._cost_left_for_crowds -= max(0, excess)
        self.has_given_up = self._cost_left_for_crowds < 0
        if self.has_given_up:
            self._shortlists = []
            return
        for shortlist, piece_filter in sides:
            yield from shortlist.take(piece_filter)

    def finish(self) -> Iterator[Candidates]:
        while self._shortlists:
            yield from self._shortlists.pop(0).finish()

    def _filtered(self, entries: Tensor, box: Box) -> list[_Side]:
        """Filter a piece for each side that selects, with higher cutoffs wherever those were far too low."""
        self._blank_excluded(entries, box)
        sides = [(self._shortlists[0], PieceFilter.over(entries, box, self._entry_order, self._capacity))]
        # A piece on the diagonal is its own transpose.
        if self._columns_select and not (self._is_shared and box.rows == box.columns):
            transposed = PieceFilter.over(entries.T, box.T, self._entry_order, self._capacity)
            sides.append((self._shortlists[-1], transposed))
        # Both passes are queued on the device before the host waits for either.
        for shortlist, piece_filter in sides:
            shortlist.launch(piece_filter)
        for shortlist, piece_filter in sides:
            # Most entries pass in a line's first piece, or in the one that holds its own cluster.
            lines = len(piece_filter.box.rows)
            if self._k and piece_filter.count() > _MIN_PASSED_TO_RAISE_CUTOFFS * self._k * lines:
                shortlist.raise_cutoffs_from(piece_filter)
                shortlist.launch(piece_filter)
        return sides

    def _blank_excluded(self, entries: Tensor, box: Box) -> None:
        if self._excluded_offset is None:
            return
        tile = self._scan.box
        offset = tile.rows[box.rows.start] + self._excluded_offset - tile.columns[box.columns.start]
        if -len(box.rows) < offset < len(box.columns):
            entries.diagonal(offset).fill_(self._entry_order.blank)

    def _excess_cost(self, sides: list[_Side], piece: Piece) -> float:
        """Return how much longer a piece's crowd takes to rescore than the piece to multiply, in entries."""
        crowd = sum(
            piece_filter.count() - _MAX_PASSED_PER_EXPECTED * shortlist.expected_count(piece_filter.box)
            for shortlist, piece_filter in sides
        )
        is_cpu = piece.entries.is_cpu
        pair_cost = TUNING.entries_per_rescored_pair_on_cpu if is_cpu else TUNING.entries_per_rescored_pair
        return crowd * pair_cost - piece.box.area
