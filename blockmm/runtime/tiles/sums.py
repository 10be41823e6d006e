"""How a lane comes by a tile's sums: step by step along k, or strip by strip from whole vectors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.forms.base import Strip
from blockmm.kernels.base import Kernel, add_to_parts
from blockmm.kernels.engine import Engine
from blockmm.kernels.panels import Panel, PanelPair
from blockmm.kernels.tensors import Arena, bands
from blockmm.planning.coverage import Coverage
from blockmm.planning.problem import Problem
from blockmm.runtime.device_lane import DeviceLane
from blockmm.runtime.tile_check import TileCheck
from blockmm.runtime.tiles.loader import Loaded
from blockmm.util.arrays import torch_dtype
from blockmm.util.geometry import Box, Tile, ceil_div, round_up, within


@dataclass
class Multiplier:
    """What a lane multiplies with."""

    lane: DeviceLane
    kernel: Kernel
    problem: Problem
    engine: Engine
    workspace: Buffer

    def count(self, part: Tile, shapes: list[tuple[int, int]]) -> None:
        """`shapes` are those of the products that were queued for it."""
        self.lane.timeline.count("work", self.problem.work(part))
        for rows, columns in shapes:
            seconds = self.kernel.step_seconds(rows, len(part.depth), columns, self.engine.lane)
            self.lane.timeline.model(self.lane.name, "multiply", seconds)


class TileSums(ABC):
    def __init__(self, tile: Tile, multiplier: Multiplier, buffer: Buffer) -> None:
        self.tile, self.buffer, self._multiplier = tile, buffer, multiplier
        self.check = TileCheck(multiplier.kernel, tile, multiplier.problem.coverage)

    def add_step(self, step: range, a: Loaded, b: Loaded) -> None:
        self.check.add_step(a.sample, b.sample)
        # An engine that may split a step counts for itself, as it chooses.
        if self._multiplier.kernel.traits.products_per_step == 1:
            self._multiplier.lane.timeline.count("classical_steps")

    def end_steps(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def strip(self, box: Box) -> Strip:
        """Queues whatever it takes. The strip before it must have been selected from."""

    @abstractmethod
    def samples(self, strip: Strip) -> tuple[slice, Tensor] | None:
        """Entries to check before this strip is stored: which of the check's rows, and their values."""


class Accumulated(TileSums):
    """All of the tile is on the device, and each step adds to it."""

    def __init__(self, tile: Tile, multiplier: Multiplier, buffer: Buffer) -> None:
        super().__init__(tile, multiplier, buffer)
        self._space = multiplier.lane.arena(buffer)
        self._sums = self._space.take(
            tile.box.shape, torch_dtype(multiplier.kernel.arithmetic.accumulator_dtype)
        )
        pitch = multiplier.engine.lane.traits.pitch
        self._bands = _diagonal_bands(
            tile, multiplier.problem.coverage, multiplier.kernel.traits.diagonal_bands, pitch
        )
        if self._bands or not tile.depth:
            with multiplier.lane.device.compute.using(buffer):
                self._sums.zero_()

    def add_step(self, step: range, a: Loaded, b: Loaded) -> None:
        super().add_step(step, a, b)
        multiplier, tile = self._multiplier, self.tile
        kernel, engine, scratch = (
            multiplier.kernel,
            multiplier.engine,
            multiplier.lane.arena(multiplier.workspace),
        )
        with multiplier.lane.multiplying(kernel, a.slot, b.slot, self.buffer):
            if self._bands:
                add_to_parts(kernel, self._sums, a.panel, b.panel, self._bands, engine, scratch)
            else:
                kernel.step(self._sums, a.panel, b.panel, step.start > tile.depth.start, engine, scratch)
        shapes = [(len(tile.rows[rows]), len(tile.columns[columns])) for rows, columns in self._bands]
        multiplier.count(tile._replace(depth=step), shapes or [tile.box.shape])

    def end_steps(self) -> None:
        sampled = self._sums[self.check.positions]
        # Gathered here: on the drain's stream, this kernel would wait for the next tile's product.
        with self._multiplier.lane.device.compute.using(self.buffer):
            self._samples = self._space.take(sampled.shape, sampled.dtype).copy_(sampled)

    def strip(self, box: Box) -> Strip:
        return Strip(self._sums[within(box.rows, self.tile.rows)], box)

    def samples(self, strip: Strip) -> tuple[slice, Tensor] | None:
        return (slice(None), self._samples) if strip.box.rows.start == self.tile.rows.start else None


class Fused(TileSums):
    """Its one step is taken a strip at a time, as they are selected from, so that only one strip is held.

    The panels stay in their slots meanwhile: a lane has no more tiles in flight than it has slots.
    """

    _prepared: tuple[Panel, Panel, Arena] | None = None

    def add_step(self, step: range, a: Loaded, b: Loaded) -> None:
        super().add_step(step, a, b)
        self._a, self._b = a, b

    def strip(self, box: Box) -> Strip:
        multiplier, a, b = self._multiplier, self._a, self._b
        kernel, engine = multiplier.kernel, multiplier.engine
        rows = within(box.rows, self.tile.rows)
        first = max(0, multiplier.problem.coverage.first_column(box.rows.start) - box.columns.start)
        first -= first % engine.lane.traits.pitch
        self._space = multiplier.lane.arena(self.buffer)
        sums = self._space.take(box.shape, torch_dtype(kernel.arithmetic.accumulator_dtype))
        if columns := len(box.columns[first:]):
            with multiplier.lane.multiplying(kernel, a.slot, b.slot, self.buffer):
                if self._prepared is None:
                    scratch = multiplier.lane.arena(multiplier.workspace)
                    left = kernel.prepare(a.panel, "a", engine.lane, scratch, len(self.tile.columns))
                    right = kernel.prepare(b.panel, "b", engine.lane, scratch, len(self.tile.rows))
                    self._prepared = left, right, scratch
                left, right, scratch = self._prepared
                right = right.lines(slice(first, None))
                kernel.step(sums[:, first:], left.lines(rows), right, False, engine, scratch.rest())
            multiplier.count(Tile(*box, self.tile.depth), [(len(box.rows), columns)])
        return Strip(sums, box, vectors=PanelPair(a.panel.lines(rows), b.panel))

    def samples(self, strip: Strip) -> tuple[slice, Tensor] | None:
        rows, columns = self.check.positions
        sampled, own = self.tile.rows[rows], strip.box.rows
        first, last = (max(0, ceil_div(row - sampled.start, sampled.step)) for row in (own.start, own.stop))
        if not (sampled := sampled[first:last]):
            return None
        entries = strip.sums[sampled.start - own.start :: sampled.step, columns][: len(sampled)]
        with self._multiplier.lane.device.compute.using(self.buffer):
            return slice(first, last), self._space.take(entries.shape, entries.dtype).copy_(entries)


def _diagonal_bands(tile: Tile, coverage: Coverage, count: int, granule: int) -> list[tuple[slice, slice]]:
    """Bands of rows that each start at the diagonal. There are none if all of the tile is computed."""
    height, offset = len(tile.rows), tile.rows.start - tile.columns.start
    if coverage.first_column(tile.rows.stop - 1) <= tile.columns.start:
        return []
    rows = bands(height, round_up(max(ceil_div(height, count), min(256, height // 2)), granule))
    return [
        (band, slice(max(0, offset + band.start) // granule * granule, None))
        for band in rows
        if offset + band.start < len(tile.columns)
    ]
