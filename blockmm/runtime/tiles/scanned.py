"""Compute a tile's strips by a scan, for as long as that pays.

A *tile* is a rectangle of C, which one *lane* multiplies a *strip* of rows at a time, from two *panels* of
whole vectors. A *scan* does that in a narrow arithmetic, and leaves *optimistic* entries, which are no lower
than the exact ones. The form's *epilogue* then rescores the few that pass, or finds the strip *crowded* and
has it multiplied again.

To *rescore* a pair is to compute it in full precision from its two vectors. A scan's *slack* is how far its
entries may be too low after all. A *fused* tile holds only one strip at a time.
"""

from functools import partial

import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.forms.base import Strip, StripScan
from blockmm.kernels.engine import Hooks
from blockmm.kernels.panels import Panel, PanelPair, PanelStatistics
from blockmm.kernels.scan import Scan, Scanning
from blockmm.kernels.switches import without_tf32
from blockmm.kernels.tensors import Arena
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
        self._has_failed = False  # whether the latest scan was crowded, or could not take its values

    def tile(self, tile: Tile, multiplier: Multiplier, buffer: Buffer) -> "Scanned":
        return Scanned(tile, multiplier, buffer, self)

    def takes_next_strip(self) -> bool:
        """Tell whether the next strip is to be scanned, or falls into a pause."""
        if self._strips_to_skip:
            self._strips_to_skip -= 1
            return False
        # Only failures are reported, so a scan with no report has succeeded, and that ends the doubling.
        if not self._has_failed:
            self._next_pause = 0
        self._has_failed = False
        return True

    def note_failure(self) -> None:
        self._has_failed = True
        self._strips_to_skip = self._next_pause
        self._next_pause = min(_LONGEST_PAUSE, max(1, 2 * self._next_pause))


class Scanned(Fused):
    """A fused tile whose strips are scanned, unless the lane's scan is paused or cannot take its values.

    The work that its strips share is done when the first of them needs it.
    """

    check: ScanCheck

    def __init__(self, tile: Tile, multiplier: Multiplier, buffer: Buffer, scanner: Scanner) -> None:
        super().__init__(tile, multiplier, buffer)
        self.check = ScanCheck(scanner.kernel, tile, multiplier.problem.coverage)
        self._scanner = scanner
        self._vectors: list[Tensor] = []  # the two prepared panels, as they are scanned and rescored
        self._is_encoded = False
        self._scan: Scan | None = None  # which stays None for values that a scan cannot take
        self._is_bounded = False
        self._full_slack: float | None = None  # of a product in full precision, and None for the same values
        self._is_narrow = False  # whether the latest strip was scanned

    def strip(self, box: Box) -> Strip:
        """Queue the scan of these rows, or else their product in full precision."""
        rows = within(box.rows, self.tile.rows)
        skipped = self._skipped_columns(box)
        self._is_narrow = False
        # Of a symmetric product only the upper triangle is computed, and this strip may lie wholly below it.
        if skipped >= len(box.columns):
            return super().strip(box)
        with self._multiplying(self._kernel):
            self._prepare_vectors()
            scan = self._scan_for_next_strip()
            full_scan = None if scan else self._full_scan(box)
        vectors = self._rescored_vectors().within(rows, slice(None))
        if scan is None:
            return super().strip(box)._replace(vectors=vectors, scan=full_scan)

        self._is_narrow = True
        coding = self._scanner.kernel.coding
        self._space = self._lane.arena(self.buffer)
        # The scan's entries lie where the sums would, and take half of the room if those are in float64.
        entries = self._space.rest().take(box.shape, torch.float32)
        self._space.take(box.shape, self._dtype)
        with self._multiplying(coding.product_kernel):
            a, b = scan.a.from_line(rows.start), scan.b.from_line(skipped)
            coding.multiply(entries[:, skipped:], a, b, self._scanner.engine, self._scratch.rest())
        self._multiplier.record(Tile(*box, self.tile.depth), [(len(box.rows), len(box.columns) - skipped)])
        narrow_scan = StripScan(scan.slack, partial(self._multiply_again, box))
        return Strip(entries, box, vectors=vectors, scan=narrow_scan, tally=self._lane.timeline.count)

    @property
    def _scratch(self) -> Arena:
        """The workspace that the prepared panels have left free."""
        assert self._prepared
        return self._prepared[2]

    @property
    def _is_lifted(self) -> bool:
        """Whether the prepared vectors have further columns, which add a term for each line."""
        return self._vectors[0].shape[1] > len(self.tile.depth)

    def _prepare_vectors(self) -> None:
        if not self._vectors:
            a, b, scratch = self._prepared = self._prepared or self._prepare_panels()
            self._vectors = [self._scanner.kernel.vectors(panel, scratch) for panel in (a, b)]

    def _scan_for_next_strip(self) -> Scan | None:
        """Return the encoded panels, if the strip is to be scanned."""
        scanner = self._scanner
        if not scanner.takes_next_strip():
            return None
        if not self._is_encoded:
            self._is_encoded = True
            a, b = self._vectors
            self._scan = scanner.kernel.encode(
                a, b, len(self.tile.depth), self._lane.processor, self._scratch
            )
        if self._scan is None:
            scanner.note_failure()
        return self._scan

    def _full_scan(self, box: Box) -> StripScan | None:
        """Describe a strip in full precision as a scan with a tiny slack, so that it is rescored too.

        Then a value's last digits are the same whether or not its strip was scanned. Lifted vectors need no
        such scan, since their entries are always upper bounds that get rescored.
        """
        if self._is_lifted:
            return None
        if not self._is_bounded:
            self._is_bounded = True
            a, b = self._vectors
            self._full_slack = self._scanner.kernel.slack_of_step(a, b, self._scratch.rest())
        slack = self._full_slack
        # If this is crowded too, there is nothing tighter, so the same sums are taken as the values.
        return None if slack is None else StripScan(slack, lambda: (self._sums_of(box), None))

    def _sums_of(self, box: Box) -> Tensor:
        """Return a view of the strip's sums in full precision, which start the tile's buffer."""
        return self._lane.arena(self.buffer).take(box.shape, self._dtype)

    def _multiply_again(self, box: Box) -> tuple[Tensor, StripScan | None]:
        """Replace a crowded strip's entries. This runs within the epilogue, and so queues on its stream."""
        self._scanner.note_failure()
        self._lane.timeline.count("strips_redone")
        sums = self._sums_of(box)
        # The switch for tf32 is global, and a scan may have turned it on.
        with without_tf32(sums):
            self._multiply(sums, within(box.rows, self.tile.rows), self._skipped_columns(box))
        return sums, self._full_scan(box)

    def _rescored_vectors(self) -> PanelPair:
        """Return the panels from which pairs are rescored, which are usually the prepared ones.

        Lifted panels have lost digits by being centred, so the uploaded ones are taken instead.
        """
        if self._is_lifted:
            return PanelPair(self._a.panel, self._b.panel)
        return PanelPair(*(Panel(values, None, PanelStatistics()) for values in self._vectors))

    def samples(self, strip: Strip) -> SampledEntries | None:
        """Gather two matrices of a scanned strip's sampled entries: the rescored ones, and the scan's own.

        The host checks that the first are right, and that the second are no lower than its own sums.
        """
        if not self._is_narrow:
            return super().samples(strip)
        in_strip, rows = self._sampled_rows(strip)
        if not strip.box.rows[rows]:
            return None
        assert strip.scan
        columns = self.check.positions[1]
        a = self._vectors[0][within(strip.box.rows, self.tile.rows)][rows]
        b = self._vectors[1][columns]
        scratch = self._scratch.rest()
        with self._lane.device.compute.using(self._a.slot, self._b.slot, self.buffer):
            both = self._space.dense((2, len(a), len(b)), self._dtype)
            exact, optimistic = both[0], both[1]
            terms = torch.mul(a[:, None], b, out=scratch.dense((len(a), *b.shape), self._dtype))
            torch.sum(terms, 2, out=exact)
            optimistic.copy_(strip.sums[rows, columns])
            if self._scanner.kernel.absolute:
                optimistic.abs_().add_(strip.scan.slack)
        return SampledEntries(in_strip, both)
