"""Compute a tile's strips by a scan, for as long as that pays.

A *tile* is a rectangle of C, which one *lane* multiplies a *strip* of rows at a time, from two *panels* of
whole vectors. A *scan* does that in a narrow arithmetic, and leaves *optimistic* entries, which are no lower
than the exact ones. The form's *epilogue* then rescores the few that pass, or finds the strip *crowded* and
has it multiplied again.
"""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.forms.base import Strip, StripScan
from blockmm.kernels.engine import Hooks
from blockmm.kernels.panels import Panel, PanelPair, PanelStatistics
from blockmm.kernels.scan import Scan, Scanning
from blockmm.kernels.switches import tf32_setting
from blockmm.runtime.tile_check import ScanCheck
from blockmm.runtime.tiles.sums import Fused, Multiplier, SampledEntries
from blockmm.util.geometry import Box, Tile, within

_LONGEST_PAUSE = 64  # strips, after which one more scan that fails wastes under 1% of the time


class Scanner:
    """Makes a lane's scanned tiles, and pauses the scan while it keeps failing.

    Each further failure in a row doubles the pause. Scanning is never given up for good, since cutoffs rise,
    and since crowds often lie in one block of the data.
    """

    def __init__(self, kernel: Scanning, multiplier: Multiplier, hooks: Hooks) -> None:
        self.kernel = kernel
        self.engine = kernel.coding.product_kernel.engine(multiplier.lane.processor, hooks)
        self._next_pause = 0
        self._strips_to_skip = 0

    def tile(self, tile: Tile, multiplier: Multiplier, buffer: Buffer) -> "Scanned":
        return Scanned(tile, multiplier, buffer, self)

    def takes_next_strip(self) -> bool:
        self._strips_to_skip -= 1
        return self._strips_to_skip < 0

    def note(self, has_paid: bool) -> None:
        """Record how a scan turned out."""
        if has_paid:
            self._next_pause = 0
        else:
            self._strips_to_skip = self._next_pause
            self._next_pause = min(_LONGEST_PAUSE, max(1, 2 * self._next_pause))


class Scanned(Fused):
    """A fused tile whose strips are scanned, unless the lane's scan is paused or cannot take its values."""

    check: ScanCheck

    def __init__(self, tile: Tile, multiplier: Multiplier, buffer: Buffer, scanner: Scanner) -> None:
        super().__init__(tile, multiplier, buffer)
        self.check = ScanCheck(scanner.kernel, tile, multiplier.problem.coverage)
        self._scanner = scanner
        self._vectors: tuple[Tensor, Tensor] | None = None  # the prepared panels, once they are encoded
        self._scan: Scan | None = None

    def strip(self, box: Box) -> Strip:
        """Queue the scan of these rows, or else their product in full precision."""
        scanner = self._scanner
        skipped = self._skipped_columns(box)
        if skipped >= len(box.columns) or not scanner.takes_next_strip():
            return super().strip(box)
        if self._vectors is None:
            self._encode()
        if self._scan is None:
            scanner.note(has_paid=False)
            return super().strip(box)

        assert self._prepared
        rows = within(box.rows, self.tile.rows)
        coding = scanner.kernel.coding
        self._space = self._lane.arena(self.buffer)
        # Both lie in the same memory, of which the scan needs only half if the sums are in float64.
        entries = self._space.rest().take(box.shape, torch.float32)
        sums = self._space.take(box.shape, self._dtype)
        with self._lane.multiplying(coding.product_kernel, self._a.slot, self._b.slot, self.buffer):
            a, b = self._scan.a.from_line(rows.start), self._scan.b.from_line(skipped)
            coding.multiply(entries[:, skipped:], a, b, scanner.engine, self._prepared[2].rest())
        self._multiplier.record(Tile(*box, self.tile.depth), [(len(box.rows), len(box.columns) - skipped)])
        scan = StripScan(self._scan.slack, partial(self._conclude, entries, sums, rows, skipped))
        vectors = self._rescored_vectors().within(rows, slice(None))
        return Strip(entries, box, vectors=vectors, scan=scan, tally=self._lane.timeline.count)

    def _encode(self) -> None:
        """Round both panels for all of the tile's strips."""
        kernel = self._scanner.kernel
        with self._lane.multiplying(kernel, self._a.slot, self._b.slot, self.buffer):
            self._prepared = self._prepared or self._prepare_panels()
            a, b, scratch = self._prepared
            self._vectors = kernel.vectors(a, scratch), kernel.vectors(b, scratch)
            self._scan = kernel.encode(*self._vectors, len(self.tile.depth), self._lane.processor, scratch)

    def _rescored_vectors(self) -> PanelPair:
        """Return the prepared panels, unless they are lifted, as for distances, and so have lost digits."""
        assert self._vectors
        if self._vectors[0].shape[1] > len(self.tile.depth):
            return PanelPair(self._a.panel, self._b.panel)
        return PanelPair(*(Panel(values, None, PanelStatistics()) for values in self._vectors))

    def _conclude(self, entries: Tensor, sums: Tensor, rows: slice, skipped: int, is_crowded: bool) -> Tensor:
        """Return what the epilogue is to filter. This runs within it, and so queues on its stream."""
        self._scanner.note(has_paid=not is_crowded)
        if not is_crowded:
            return entries
        self._lane.timeline.count("strips_redone")
        with nullcontext() if sums.is_cpu else tf32_setting(False):
            self._multiply(sums, rows, skipped)
        return sums

    def samples(self, strip: Strip) -> SampledEntries | None:
        """Gather the sampled entries of a scanned strip as rescoring gives them, and then as it has them."""
        if strip.scan is None:
            return super().samples(strip)
        in_strip, rows = self._sampled_rows(strip)
        if not strip.box.rows[rows]:
            return None
        assert self._vectors
        assert self._prepared
        columns = self.check.positions[1]
        a = self._vectors[0][within(strip.box.rows, self.tile.rows)][rows]
        b = self._vectors[1][columns]
        scratch = self._prepared[2].rest()
        with self._lane.device.compute.using(self._a.slot, self._b.slot, self.buffer):
            both = self._space.dense((2, len(a), len(b)), self._dtype)
            exact, optimistic = both[0], both[1]
            terms = torch.mul(a[:, None], b, out=scratch.dense((len(a), *b.shape), self._dtype))
            torch.sum(terms, 2, out=exact)
            optimistic.copy_(strip.sums[rows, columns])
            if self._scanner.kernel.absolute:
                optimistic.abs_().add_(strip.scan.slack)
        return SampledEntries(in_strip, both)
