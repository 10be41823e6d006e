"""The two ways in which a lane computes a tile's sums: step by step along k, or strip by strip.

A *lane* is one device's pipeline, and a *tile* is a rectangle of C. Each *step* multiplies a *panel* of A by
one of B, over a range of the inner dimension k. A panel lies in a *slot* on the device. A *strip* is some
rows of the tile, on which the *epilogue* then runs to decide what is downloaded. A device's *pitch* is the
multiple to which it wants rows padded and aligned. The *coverage* is all of C, or only its upper triangle.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.forms.base import Strip
from blockmm.kernels.base import Kernel, add_to_parts
from blockmm.kernels.engine import Engine
from blockmm.kernels.panels import Panel, PanelPair, Part
from blockmm.kernels.tensors import Arena, bands
from blockmm.planning.coverage import Coverage
from blockmm.planning.problem import Problem
from blockmm.runtime.device_lane import DeviceLane
from blockmm.runtime.tile_check import TileCheck
from blockmm.runtime.tiles.loader import Loaded
from blockmm.util.arrays import torch_dtype
from blockmm.util.geometry import Box, Tile, ceil_div, round_up, within

_MIN_DIAGONAL_BAND_ROWS = 256  # Thinner products would run more slowly than they save.


@dataclass
class Multiplier:
    """What one lane multiplies all of its tiles with."""

    lane: DeviceLane
    kernel: Kernel
    problem: Problem
    engine: Engine
    workspace: Buffer

    def record(self, part: Tile, shapes: list[tuple[int, int]]) -> None:
        """Count the work on a part of a tile, and the predicted time of the products with these `shapes`."""
        timeline = self.lane.timeline
        timeline.count("work", self.problem.work(part))
        for rows, columns in shapes:
            seconds = self.kernel.step_seconds(rows, len(part.depth), columns, self.lane.processor)
            timeline.model(self.lane.name, "multiply", seconds)


class SampledEntries(NamedTuple):
    """Entries on the device that the host is to check."""

    rows: slice  # of the check's sampled rows
    entries: Tensor


class TileSums(ABC):
    """One tile on a device. It is given the panels of each step, and then asked for its strips in order."""

    def __init__(self, tile: Tile, multiplier: Multiplier, buffer: Buffer) -> None:
        self.tile = tile
        self.buffer = buffer  # that holds the sums
        self.check = TileCheck(multiplier.kernel, tile, multiplier.problem.coverage)
        self._multiplier = multiplier
        self._lane = multiplier.lane
        self._kernel = multiplier.kernel
        self._dtype = torch_dtype(multiplier.kernel.arithmetic.accumulator_dtype)
        self._largest_sum = 0.0  # a bound on the magnitudes of the sums and of the operands

    @property
    def may_overflow(self) -> bool:
        """Whether the panels' peaks leave it open that a sum is Inf or NaN. The half is for rounding."""
        return self._dtype.is_complex or (
            self._dtype.is_floating_point and not self._largest_sum < torch.finfo(self._dtype).max / 2
        )

    def burst(self) -> AbstractContextManager[None]:
        """Enclose many short calls to the device, which other GPUs' lanes should not interrupt."""
        return self._multiplier.engine.burst()

    def add_step(self, step: range, a: Loaded, b: Loaded) -> None:
        """Take the panels for one range of k."""
        self.check.add_step(a.sample, b.sample)
        self._largest_sum += (1 + a.peak) * (1 + b.peak) * len(step)
        # The statistics count classical steps and Strassen's. A kernel with several products a step uses
        # Strassen's method where the data allows, so it counts its steps itself.
        if self._kernel.traits.products_per_step == 1:
            self._lane.timeline.count("classical_steps")

    def end_steps(self) -> None:  # noqa: B027
        """Note that the last step has been added."""

    @abstractmethod
    def strip(self, box: Box) -> Strip:
        """Queue what it takes to finish some rows. The epilogue must have run on the strip before them."""

    @abstractmethod
    def samples(self, strip: Strip) -> SampledEntries | None:
        """Return any entries that are to be checked before this strip is stored."""


class Accumulated(TileSums):
    """A tile that is on the device as a whole, and to which each step adds its product."""

    def __init__(self, tile: Tile, multiplier: Multiplier, buffer: Buffer) -> None:
        super().__init__(tile, multiplier, buffer)
        self._space = self._lane.arena(buffer)
        self._sums = self._space.take(tile.box.shape, self._dtype)
        # A tile that crosses the diagonal is multiplied in bands of rows, to skip most of what lies below it.
        band_count = self._kernel.traits.diagonal_bands
        pitch = self._lane.processor.traits.pitch
        self._bands = _diagonal_bands(tile, multiplier.problem.coverage, band_count, pitch)
        # Bands only add, and an empty k has no step. Otherwise the first step overwrites all of the sums.
        if self._bands or not tile.depth:
            with self._lane.device.compute.using(buffer):
                self._sums.zero_()

    def add_step(self, step: range, a: Loaded, b: Loaded) -> None:
        super().add_step(step, a, b)
        tile = self.tile
        engine = self._multiplier.engine
        scratch = self._lane.arena(self._multiplier.workspace)
        with self._lane.multiplying(self._kernel, a.slot, b.slot, self.buffer):
            if self._bands:
                add_to_parts(self._kernel, self._sums, a.panel, b.panel, self._bands, engine, scratch)
            else:
                accumulate = step.start > tile.depth.start
                self._kernel.step(self._sums, a.panel, b.panel, accumulate, engine, scratch)
        shapes = [(len(tile.rows[rows]), len(tile.columns[columns])) for rows, columns in self._bands]
        self._multiplier.record(tile._replace(depth=step), shapes or [tile.box.shape])

    def end_steps(self) -> None:
        """Copy the entries that the host will check into a small dense matrix beside the sums."""
        sampled = self._sums[self.check.positions]
        # Gathering takes a GPU kernel. Queued later on the download stream, that could not start before the
        # next tile's product had ended, so it is queued here, right behind this tile's.
        with self._lane.device.compute.using(self.buffer):
            self._samples = self._space.take(sampled.shape, sampled.dtype).copy_(sampled)

    def strip(self, box: Box) -> Strip:
        return Strip(self._sums[within(box.rows, self.tile.rows)], box)

    def samples(self, strip: Strip) -> SampledEntries | None:
        """Give all of the tile's sampled entries with its first strip, so that no strip is stored before."""
        is_first = strip.box.rows.start == self.tile.rows.start
        return SampledEntries(slice(None), self._samples) if is_first else None


class Fused(TileSums):
    """A tile of one step, each of whose strips is multiplied just before its epilogue, so only one is held.

    The panels stay in their slots meanwhile, since a lane has no more tiles in flight than it has slots.
    """

    _prepared: tuple[Panel, Panel, Arena] | None = None  # both panels, and what they left of the workspace
    _recorded_rows = 0

    def add_step(self, step: range, a: Loaded, b: Loaded) -> None:
        """Sample the panels for the check, and remember them for `strip`, which multiplies them."""
        super().add_step(step, a, b)
        self._a = a
        self._b = b

    def strip(self, box: Box) -> Strip:
        """Queue the product of these rows, over the last strip's sums. The epilogue also gets the panels."""
        rows = within(box.rows, self.tile.rows)
        skipped = self._skipped_columns(box)
        self._space = self._lane.arena(self.buffer)
        sums = self._space.take(box.shape, self._dtype)
        if column_count := len(box.columns[skipped:]):
            with self._multiplying(self._kernel):
                self._multiply(sums, rows, skipped)
            self._record_rows_before(box.rows.stop, column_count)
        vectors = PanelPair(self._a.panel.lines(rows), self._b.panel)
        return Strip(sums, box, vectors=vectors, tally=self._lane.timeline.count)

    def _record_rows_before(self, stop: int, column_count: int) -> None:
        """Count the work on the rows of C up to `stop`, of which none counts twice if it is done again."""
        if rows := range(self.tile.rows.start + self._recorded_rows, stop):
            self._recorded_rows += len(rows)
            self._multiplier.record(self.tile._replace(rows=rows), [(len(rows), column_count)])

    def _multiplying(self, kernel: Kernel) -> AbstractContextManager[None]:
        """Queue the enclosed work on the panels and the sums, in a kernel's precision."""
        return self._lane.multiplying(kernel, self._a.slot, self._b.slot, self.buffer)

    def _skipped_columns(self, box: Box) -> int:
        """Count a strip's first columns that need not be computed, as far as the pitch of the rest allows."""
        skipped = max(0, self._multiplier.problem.coverage.first_column(box.rows.start) - box.columns.start)
        return skipped - skipped % self._lane.processor.traits.pitch

    def _multiply(self, sums: Tensor, rows: slice, skipped: int) -> None:
        """Queue the product of some of the tile's rows with all but its first `skipped` columns."""
        self._prepared = self._prepared or self._prepare_panels()
        a, b, scratch = self._prepared
        b = b.lines(slice(skipped, None))
        self._kernel.step(sums[:, skipped:], a.lines(rows), b, False, self._multiplier.engine, scratch.rest())

    def _prepare_panels(self) -> tuple[Panel, Panel, Arena]:
        """Do once the work on the two panels that every strip would otherwise repeat."""
        processor = self._lane.processor
        scratch = self._lane.arena(self._multiplier.workspace)
        a = self._kernel.prepare(self._a.panel, "a", processor, scratch, len(self.tile.columns))
        b = self._kernel.prepare(self._b.panel, "b", processor, scratch, len(self.tile.rows))
        return a, b, scratch

    def samples(self, strip: Strip) -> SampledEntries | None:
        """Gather the sampled entries whose rows lie in this strip, since no other strip is on the device."""
        in_strip, rows = self._sampled_rows(strip)
        if not strip.box.rows[rows]:
            return None
        entries = strip.sums[rows, self.check.positions[1]]
        with self._lane.device.compute.using(self.buffer):
            return SampledEntries(in_strip, self._space.take(entries.shape, entries.dtype).copy_(entries))

    def _sampled_rows(self, strip: Strip) -> tuple[slice, slice]:
        """Return which of the check's sampled rows lie in a strip, and which of the strip's rows they are."""
        sampled_rows = self.tile.rows[self.check.positions[0]]
        strip_rows = strip.box.rows

        def samples_before(row: int) -> int:
            """Count the sampled rows above a row of C. Past the last, it may overshoot, as a slice may."""
            return max(0, ceil_div(row - sampled_rows.start, sampled_rows.step))

        in_strip = slice(samples_before(strip_rows.start), samples_before(strip_rows.stop))
        rows = sampled_rows[in_strip]
        if not rows:
            return in_strip, slice(0)
        return in_strip, slice(rows.start - strip_rows.start, rows[-1] + 1 - strip_rows.start, rows.step)


def _diagonal_bands(tile: Tile, coverage: Coverage, count: int, granule: int) -> list[Part]:
    """Cover the part of a tile on and above C's diagonal with about `count` bands of rows.

    Their edges are multiples of `granule`. There are none if all of the tile is to be computed.
    """
    if coverage.first_column(tile.rows.stop - 1) <= tile.columns.start:
        return []
    height = len(tile.rows)
    band_rows = max(ceil_div(height, count), min(_MIN_DIAGONAL_BAND_ROWS, height // 2))
    parts = []
    for rows in bands(height, round_up(band_rows, granule)):
        diagonal = tile.rows.start + rows.start - tile.columns.start  # as a column of the tile
        if diagonal < len(tile.columns):
            parts.append((rows, slice(max(0, diagonal) // granule * granule, None)))
    return parts
