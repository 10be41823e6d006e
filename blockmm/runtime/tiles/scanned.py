"""Compute a tile by a scan, one rectangular *piece* at a time, for as long as that pays.

A *tile* is a rectangle of C, which one *lane* multiplies from two *panels* of whole vectors. A *scan* does
that in a narrow arithmetic, and leaves *optimistic* entries, which are no lower than the exact ones. The form
then *rescores* the few pairs that pass, which is to compute them in full precision from their two vectors, or
finds a piece *crowded* and has it multiplied again.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.devices.bursts import out_of_turn
from blockmm.forms.base import Piece, TileScan
from blockmm.kernels.engine import Hooks
from blockmm.kernels.panels import Panel, PanelPair, PanelStatistics
from blockmm.kernels.scan import Scan, Scanning
from blockmm.kernels.switches import without_tf32
from blockmm.kernels.tensors import Arena
from blockmm.planning.schedules import LaneShape
from blockmm.runtime.tile_check import ScanCheck
from blockmm.runtime.tiles.piece_grid import PieceGrid, piece_shape
from blockmm.runtime.tiles.sums import Fused, Multiplier, SampledEntries
from blockmm.util.geometry import Box, Tile

_LONGEST_PAUSE = 64  # pieces, after which one more scan that fails wastes under 1% of the time
_PIECES_PER_REPORT = 64  # of progress


class Scanner:
    """Makes a lane's scanned tiles, and pauses the scan while it keeps failing.

    Each further failure in a row doubles the pause. Scanning is never given up for good, since cutoffs rise,
    and since crowds often lie in one block of the data.
    """

    def __init__(self, kernel: Scanning, multiplier: Multiplier, shape: LaneShape, hooks: Hooks) -> None:
        self.kernel = kernel
        self.engine = kernel.coding.product_kernel.engine(multiplier.lane.processor, hooks)
        self.strip_shape = shape.strip_rows, shape.columns
        self._next_pause = 0
        self._pieces_to_skip = 0
        self._has_failed = False  # whether the latest scan was crowded

    def tile(self, tile: Tile, multiplier: Multiplier, buffer: Buffer) -> "Scanned":
        return Scanned(tile, multiplier, buffer, self)

    def takes_next_piece(self) -> bool:
        """Tell whether the next piece is to be scanned, or falls into a pause."""
        if self._pieces_to_skip:
            self._pieces_to_skip -= 1
            return False
        # Only failures are reported, so a scan with no report has succeeded, and that ends the doubling.
        if not self._has_failed:
            self._next_pause = 0
        self._has_failed = False
        return True

    def note_failure(self) -> None:
        self._has_failed = True
        self._pieces_to_skip = self._next_pause
        self._next_pause = min(_LONGEST_PAUSE, max(1, 2 * self._next_pause))


class Scanned(Fused):
    """A tile that can be scanned: call `start_scan`, and then go through its `pieces`.

    If it cannot, or the form gives up, it is asked for its strips as any tile of one step is.
    """

    check: ScanCheck

    def __init__(self, tile: Tile, multiplier: Multiplier, buffer: Buffer, scanner: Scanner) -> None:
        super().__init__(tile, multiplier, buffer)
        self.check = ScanCheck(scanner.kernel, tile, multiplier.problem.coverage)
        self._scanner = scanner
        self._piece_shape = piece_shape(tile.box.shape, scanner.strip_shape, self._lane.processor)
        # These are the rows and the columns that the host checks, counted within the tile.
        rows, columns = self.check.positions
        self._sampled_lines = Box(range(len(tile.rows))[rows], range(len(tile.columns))[columns])

    def start_scan(self) -> TileScan | None:
        """Prepare and round the panels. Return None if they hold values that a scan cannot take."""
        kernel = self._scanner.kernel
        with self._multiplying(kernel), self.burst():
            a, b, scratch = self._prepared = self._prepare_panels()
            self._vectors = [kernel.vectors(panel, scratch) for panel in (a, b)]
            self._start_samples(scratch)
            depth = len(self.tile.depth)
            scan = kernel.encode(self._vectors[0], self._vectors[1], depth, self._lane.processor, scratch)
        if scan is None:
            return None
        self._scan: Scan = scan
        return TileScan(
            self.tile.box,
            self._rescored_vectors(),
            scan.slack,
            self._dtype,
            self._scanner.strip_shape,
            self._piece_shape,
            self._multiplier.problem.coverage,
            self._lane.timeline.count,
        )

    def pieces(self) -> Iterator[Piece]:
        """Queue the scan of one piece after another, each over the last one's entries."""
        coding = self._scanner.kernel.coding
        space = self._lane.arena(self.buffer)
        grid = PieceGrid(self.tile.box.shape, self._piece_shape)
        # A CPU has many pieces, for which it would take too long to make these views anew.
        row_codes = {rows: self._scan.a.of_lines(rows) for rows in grid.rows}
        column_codes = {columns: self._scan.b.of_lines(columns) for columns in grid.columns}
        shapes = product({*map(len, grid.rows)}, {*map(len, grid.columns)})
        # The scan's entries lie where the sums would, and take half of the room if those are in float64.
        views = {shape: space.rest().take(shape, torch.float32) for shape in shapes}
        for done, box in enumerate(grid):
            if not done % _PIECES_PER_REPORT:
                self._report_rows(len(self.tile.rows) * done // len(grid))
            if not self._is_covered(box):
                continue
            if not self._scanner.takes_next_piece():
                with self._multiplying(self._kernel):
                    entries = self._full_entries(box)
                yield Piece(entries, box, None)
                continue
            entries = views[box.shape]
            with self._multiplying(coding.product_kernel), self.burst():
                codes = row_codes[box.rows], column_codes[box.columns]
                coding.multiply(entries, *codes, self._scanner.engine, self._scratch.rest())
                if self._scanner.kernel.absolute:
                    entries.abs_().add_(self._scan.magnitude_error)
                self._copy_sampled(entries, box)
            yield Piece(entries, box, partial(self._multiply_again, box))
        self._report_rows(len(self.tile.rows))

    def scan_samples(self) -> SampledEntries:
        """Return two matrices of the tile's sampled entries: the rescored ones, and the scan's so far.

        The host checks that the first are right, and that the second are no lower than its own sums.
        """
        return SampledEntries(slice(None), self._sampled)

    def _start_samples(self, scratch: Arena) -> None:
        """Rescore the sampled pairs. Their scanned entries are infinite until their pieces come."""
        a, b = (vectors[lines] for vectors, lines in zip(self._vectors, self.check.positions, strict=True))
        self._sampled = scratch.dense((2, len(a), len(b)), self._dtype).fill_(math.inf)
        terms = scratch.rest().dense((len(a), *b.shape), self._dtype)
        torch.sum(torch.mul(a[:, None], b, out=terms), 2, out=self._sampled[0])

    @property
    def _scratch(self) -> Arena:
        """The workspace that the prepared panels and their codes have left free."""
        assert self._prepared
        return self._prepared[2]

    def _report_rows(self, count: int) -> None:
        """Report a share of the scan as the work on so many of the tile's first rows."""
        self._record_rows_before(self.tile.rows.start + count, len(self.tile.columns))

    def _is_covered(self, box: Box) -> bool:
        """Tell whether a piece is needed, which it is not below the diagonal if one triangle is computed."""
        first_column = self._multiplier.problem.coverage.first_column(self.tile.rows[box.rows.start])
        return first_column <= self.tile.columns[box.columns.stop - 1]

    def _full_entries(self, box: Box) -> Tensor:
        """Queue a piece's product in full precision."""
        assert self._prepared
        a, b = (
            panel.lines(slice(lines.start, lines.stop))
            for panel, lines in zip(self._prepared[:2], box, strict=True)
        )
        sums = self._lane.arena(self.buffer).take(box.shape, self._dtype)
        self._kernel.step(sums, a, b, False, self._multiplier.engine, self._scratch.rest())
        if self._scanner.kernel.absolute:
            sums.abs_()
        self._copy_sampled(sums, box)
        return sums

    def _multiply_again(self, box: Box) -> Tensor:
        """Replace a crowded piece's entries. The form calls this, so it queues on the form's stream."""
        self._scanner.note_failure()
        self._lane.timeline.count("strips_redone")
        # The switch for tf32 is global, and a scan may have turned it on and be waiting for its burst.
        with out_of_turn(), without_tf32(self._sampled):
            return self._full_entries(box)

    def _rescored_vectors(self) -> PanelPair:
        """Return the panels from which pairs are rescored, which are usually the prepared ones.

        Panels that were *lifted*, by two further columns, have lost digits by being centred. Then the
        uploaded ones are taken instead.
        """
        if self._vectors[0].shape[1] > len(self.tile.depth):
            return PanelPair(self._a.panel, self._b.panel)
        return PanelPair(*(Panel(values, None, PanelStatistics()) for values in self._vectors))

    def _copy_sampled(self, entries: Tensor, box: Box) -> None:
        """Keep those of a piece's entries that the host will check."""
        sampled = self._sampled_lines
        for (down, row), (across, column) in product(enumerate(sampled.rows), enumerate(sampled.columns)):
            if row in box.rows and column in box.columns:
                self._sampled[1, down, across].copy_(
                    entries[row - box.rows.start, column - box.columns.start]
                )
