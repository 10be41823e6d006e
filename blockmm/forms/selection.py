"""What the forms that keep only some entries, top-k and threshold, have in common.

The product is computed in rectangles called *tiles*, which leave their device in *strips* of rows. A filter
there lets only the entries through that reach their row's *cutoff*, and downloads a bounded number at a time.
"""

import numpy as np

from blockmm.errors import InputError
from blockmm.forms.anomalies import Anomaly
from blockmm.forms.base import Sums
from blockmm.forms.filter import Capacity, has_nan
from blockmm.forms.needs import Needs
from blockmm.forms.order import Order
from blockmm.forms.shortlist import ShortlistSize
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks, ScanBytes
from blockmm.store.destination import Destination
from blockmm.util.dtypes import Array

_SORTING_BYTES = 160  # for each entry of a downloaded part, while a writer sorts it


def require_selectable(sums: Sums, destination: Destination, absolute: bool) -> None:
    """Refuse sums that cannot be ranked as asked, and a destination that cannot hold several arrays."""
    if absolute and sums.metric.lower_is_better:
        raise InputError("a distance has no sign: leave absolute out")
    if sums.dtype.kind == "c":
        raise InputError("complex entries have no order, so none can be selected")
    if sums.result_dtype != sums.dtype:
        raise InputError(f"entries are selected in {sums.dtype}, so dtype cannot be {sums.result_dtype}")
    destination.require_group()


def anomalies_among(values: Array, nan_flag: Array, sums: Sums) -> set[Anomaly]:
    """Return what there is to report of the values that a download adds, and of its filter's NaN flag."""
    if sums.nan_is_mask:
        return {Anomaly.NOT_FINITE} if np.isinf(values).any() else set()
    anomalies = {Anomaly.SKIPPED_NAN} if has_nan(nan_flag) else set()
    return anomalies if np.isfinite(values).all() else anomalies | {Anomaly.NOT_FINITE}


class SelectionNeeds(Needs):
    """The needs of a form that filters each strip by a cutoff for each row."""

    needs_whole_rows = False
    is_selective = True
    accepts_scan = True

    def __init__(
        self, order: Order, destination: Destination, k: int | None = None, columns_select: bool = False
    ) -> None:
        """With `k`, a row keeps at most so many entries. If `columns_select`, so does each column."""
        super().__init__(order.sums.shape.sides, order.sums.dtype, destination)
        self.is_scanned = order.sums.is_scanned
        if self.is_scanned:
            order = order.after_scan()
        self.absolute = order.absolute
        self.needs_vectors = order.rescoring is not None
        self._order = order
        self._filtered_count = k
        self._columns_select = columns_select
        # The largest magnitude takes one pass for the maximum, and another for the minimum.
        self._passes_over_strip = 2 if order.absolute else 1

    def download_bytes(self, rows: int, columns: int) -> int:
        return self._part_bytes(Capacity.of(rows, columns).downloaded)

    def _part_bytes(self, entries: int) -> int:
        # Each entry comes with its row and its column, in int64. The rest is a margin.
        return entries * (16 + self.item_bytes) + 1024

    def side_input_bytes(self, rows: int, columns: int) -> int:
        # There is a cutoff of up to 8 bytes for each row, and for each column if those select too.
        return 8 * (rows + columns)

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return Capacity.of(rows, columns).scratch_bytes(rows, columns, self._order)

    def scan_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> ScanBytes:
        if not self.is_scanned:
            return ScanBytes()
        capacity = Capacity.of(strip_rows, columns)
        sides = [tile_rows, columns] if self._columns_select else [tile_rows]
        sizes = [ShortlistSize.of(lines, self._filtered_count, capacity) for lines in sides]
        largest = max(sizes)
        held = sum(size.held_bytes(self.item_bytes, capacity) for size in sizes)
        # Each line has its cutoff in two forms, and temporaries for raising it.
        held += largest.temporary_bytes(self.item_bytes, capacity) + 64 * sum(sides)
        return ScanBytes(
            held, self._part_bytes(largest.downloaded), self.side_input_bytes(tile_rows, columns)
        )

    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        # A pass reads every entry, and has a fixed overhead in Python and in waits.
        one_pass = rows * columns / lane.traits.scan_rate + lane.traits.filter_overhead
        return self._passes_over_strip * one_pass

    def writer_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> int:
        # The second term is an allowance for the cutoffs, and the temporaries that make them.
        return Capacity.of(strip_rows, columns).downloaded * _SORTING_BYTES + 32 * (strip_rows + columns)

    def chunks_and_strip_rows(
        self, tile_rows: int, tile_columns: int, chunks: Chunks | None, strip_bytes: int
    ) -> tuple[Chunks, int]:
        """Make a whole tile one strip, whatever `strip_bytes` is, since so little of it leaves the device."""
        return chunks or (tile_rows, tile_columns), tile_rows
