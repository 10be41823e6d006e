"""The three ways through a product. Each gives its tiles, its traffic exactly, and its rule for dealing.

Tiles come in *patches*, whose tiles are in flight together and share what is read. Patches come in *sweeps*:
the `outer` operand's lines stay the same for a sweep, while those of the inner operand go by.

        B's columns                 outer = "a", patches of 2 × 2 tiles
      +-----+-----+-----+
    A | 0 0 | 1 1 | 2 2 |  sweep 0
      | 0 0 | 1 1 | 2 2 |
      +-----+-----+-----+
      | 3 3 | 4 4 | 5 5 |  sweep 1
      +-----+-----+-----+
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blockmm.planning.problem import Chunks, Problem
from blockmm.util.geometry import SIDES, Side, Tile, ceil_div, cut


class LaneShape(NamedTuple):
    """The buffers of one lane."""

    rows: int
    depth: int  # of a step
    columns: int
    strip_rows: int  # a tile leaves the device in strips of this height
    accumulators: int  # and so the tiles in flight
    stationary: Side | None = None  # the operand whose panels stay on the device for all of k
    is_fused: bool = False  # one step covers k, and each strip is multiplied only as it is selected from


class Tiling(NamedTuple):
    """What decides a result's bits. A journal keeps it."""

    shape: LaneShape
    chunks: Chunks
    tile_depth: int  # the range of k that one tile sums; under k only if k is split


class Axis(NamedTuple):
    """One side of C, in lines."""

    extent: int
    tile: int
    patch: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.extent, self.tile)

    @property
    def patches(self) -> int:
        return ceil_div(self.extent, self.patch)


class Schedule:
    """C is stationary: a tile stays on its device for all of k, and thin panels stream past."""

    name = "C stays on the devices"
    is_split_k = False  # whether lanes deliver raw sums, which are added up on the host

    def __init__(self, problem: Problem, tiling: Tiling, patch: tuple[int, int], outer: Side, lanes: int):
        rows, depth, columns = problem.extents
        shape = tiling.shape
        self.problem, self.tiling, self.patch, self.lanes = problem, tiling, patch, lanes
        self.outer: Side = outer
        self.inner: Side = "b" if outer == "a" else "a"
        self.axes: dict[Side, Axis] = {
            "a": Axis(rows, shape.rows, min(rows, shape.rows * patch[0])),
            "b": Axis(columns, shape.columns, min(columns, shape.columns * patch[1])),
        }
        self.splits = ceil_div(depth, tiling.tile_depth)
        self.sweeps, self.sweep_length = self.axes[outer].patches, self.axes[self.inner].patches
        self.tile_count = self.splits * problem.coverage.cell_count(
            self.axes["a"].tiles, self.axes["b"].tiles
        )
        self.patch_count = self.splits * problem.coverage.cell_count(self.sweeps, self.sweep_length)
        self.waves = ceil_div(self.tile_count, lanes)

    def tiles(self) -> Iterator[Tile]:
        """Every tile once, patch by patch."""
        region, axes = self.problem.region, self.axes
        for outer in cut(region.lines(self.outer), axes[self.outer].patch):
            for inner in cut(region.lines(self.inner), axes[self.inner].patch):
                patch = {self.outer: outer, self.inner: inner}
                for depth in cut(region.depth, self.tiling.tile_depth) if region.depth else [region.depth]:
                    for rows in cut(patch["a"], axes["a"].tile):
                        for columns in cut(patch["b"], axes["b"].tile):
                            if self.problem.work(tile := Tile(rows, columns, depth)):
                                yield tile

    def steps(self, tile: Tile, lane_depth: int) -> Iterator[range]:
        """The ranges of k of a tile's panels. None crosses a block's edge."""
        for planned in cut(tile.depth, self.tiling.shape.depth):
            yield from cut(planned, lane_depth)

    def position(self, tile: Tile) -> tuple[int, int, int]:
        """A tile's sweep, its patch within that sweep, and its range of k."""
        region = self.problem.region
        sweep, patch = (
            (tile.lines(side).start - region.lines(side).start) // self.axes[side].patch
            for side in (self.outer, self.inner)
        )
        return sweep, patch, (tile.depth.start - region.depth.start) // self.tiling.tile_depth

    def lines_uploaded(self, side: Side) -> int:
        """Each line of an operand goes up once for every tile that needs it."""
        axis, other = self.axes[side], self.axes["b" if side == "a" else "a"]
        return self.problem.coverage.line_uses(side, axis.extent, axis.tile, other.tiles)

    def lines_needed(self, side: Side, stop: int) -> int:
        """Of an operand's lines before `stop`, each counted once for every patch that needs it."""
        partner_patches = self.sweep_length if side == self.outer else self.sweeps
        return self.problem.coverage.line_uses(side, stop, self.axes[side].patch, partner_patches)

    @property
    def host_bytes(self) -> int:
        """What it needs beside the lanes' buffers and the cache."""
        return 0

    @property
    def binds_lanes(self) -> bool:
        """Whether a lane cannot take over from a slow one."""
        return False

    def sides_loaded(self, tile: Tile) -> tuple[Side, ...]:
        """The operands whose panels are uploaded for a tile."""
        return SIDES

    def deal(
        self, pending: Sequence[Tile], unfinished: Sequence[Tile], held: list[range | None]
    ) -> Tile | None:
        """The tile for a free lane. `held` has each lane's stationary lines, this lane's first."""
        return pending[0]


class OperandStationary(Schedule):
    """The outer operand stays on the devices for a sweep, and the inner one streams past."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.outer.upper()} stays on the devices"

    def lines_uploaded(self, side: Side) -> int:
        if side == self.inner:
            return super().lines_uploaded(side)
        inner = self.axes[self.inner]
        return self.axes[side].extent * ceil_div(inner.patch, inner.tile)

    def lines_needed(self, side: Side, stop: int) -> int:
        return stop if side == self.outer else super().lines_needed(side, stop)

    @property
    def binds_lanes(self) -> bool:
        return self.axes[self.outer].tiles > 1

    def sides_loaded(self, tile: Tile) -> tuple[Side, ...]:
        return SIDES if self.position(tile)[1] == 0 else (self.inner,)

    def deal(
        self, pending: Sequence[Tile], unfinished: Sequence[Tile], held: list[range | None]
    ) -> Tile | None:
        """One for the lines that the lane holds; or else one that loads new lines, or whose lane was lost."""
        streaming = [tile for tile in pending if self.position(tile)[1]]
        own = (tile for tile in streaming if tile.lines(self.outer) == held[0])
        free = (tile for tile in pending if tile.lines(self.outer) not in held or not self.position(tile)[1])
        return next(own, None) or next(free, None)


class SplitK(Schedule):
    """C is one patch. Its ranges of k go to different lanes, and are added in index order."""

    name = "k is split"
    is_split_k = True

    @property
    def open_splits(self) -> int:
        """How many ranges may be in flight or wait for their turn."""
        return min(self.splits, ceil_div(self.lanes * self.splits, self.tile_count) + 1)

    @property
    def host_bytes(self) -> int:
        form, shape = self.problem.form, self.tiling.shape
        strip = shape.strip_rows, shape.columns
        finishing = form.scratch_bytes(*strip) + form.writer_bytes(shape.rows, *strip)
        return (self.open_splits + 1) * self.problem.sums_bytes + finishing

    def deal(
        self, pending: Sequence[Tile], unfinished: Sequence[Tile], held: list[range | None]
    ) -> Tile | None:
        first = min(pending, key=lambda tile: tile.depth.start)
        oldest = min(tile.depth.start for tile in (first, *unfinished))
        return first if first.depth.start < oldest + self.open_splits * self.tiling.tile_depth else None


def schedules(problem: Problem, tiling: Tiling, lanes: int) -> Iterator[Schedule]:
    """Every patch and order that suits a tiling."""
    rows, depth, columns = problem.extents
    down, across = ceil_div(rows, tiling.shape.rows), ceil_div(columns, tiling.shape.columns)
    if tiling.tile_depth < depth or problem.has_saved_sums:
        yield SplitK(problem, tiling, (down, across), "a", lanes)
    elif side := tiling.shape.stationary:
        parts = min(lanes, down if side == "a" else across)
        patch = (parts, lanes // parts) if side == "a" else (lanes // parts, parts)
        yield OperandStationary(problem, tiling, patch, side, lanes)
    else:
        for patch in patches(problem, lanes, down, across):
            is_by_rows = (
                problem.coverage.is_triangular or problem.form.needs_whole_rows or patch == (down, across)
            )
            for outer in SIDES[:1] if is_by_rows else SIDES:
                yield Schedule(problem, tiling, patch, outer, lanes)


def patches(problem: Problem, lanes: int, down: int, across: int) -> set[tuple[int, int]]:
    """None has more tiles than there are lanes."""
    if problem.coverage.is_triangular:
        side = min(down, math.isqrt(lanes))
        return {(down, down) if down * (down + 1) // 2 <= lanes else (side, side)}
    heights = {height for height in range(1, lanes + 1) if lanes % height == 0} | {math.isqrt(lanes)}
    widths = {min(across, lanes // min(height, down)) for height in heights}
    return {(min(down, lanes // width), width) for width in widths}
