"""Define the three orders in which a product's tiles can be computed, with the exact traffic of each.

- `Schedule`: a tile of C stays on its device while panels of A and B stream past. It suits most products.
- `OperandStationary`: A or B stays on the devices while the other streams past.
- `SplitK`: C is small and k is long, so the lanes take different ranges of k.

A *tile* is a rectangle of C = A B that one *lane*, a pipeline on one device, sums in *steps* along k. A
*line* is a row of A or a column of B, and a *panel* is a tile's lines over one step. The sums leave in
*strips* of rows, which an *epilogue* turns into the *form* of result that is stored.

Tiles come in *patches*, whose tiles are in flight together and share what is read. Patches come in *sweeps*:
the lines of the *outer* operand stay the same for a sweep, while those of the *inner* operand go by.

        B's columns                 outer = "a", patches of 2 × 2 tiles
      +-----+-----+-----+
    A | 0 0 | 1 1 | 2 2 |  sweep 0
      | 0 0 | 1 1 | 2 2 |
      +-----+-----+-----+
      | 3 3 | 4 4 | 5 5 |  sweep 1
      +-----+-----+-----+

Where the problem's `Coverage` is a triangle, the tiles below the diagonal are left out.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from blockmm.planning.coverage import Coverage
from blockmm.planning.problem import Chunks, Problem
from blockmm.util.geometry import SIDES, Side, Tile, ceil_div, cut


class LaneShape(NamedTuple):
    """The sides and numbers of one lane's buffers."""

    rows: int
    depth: int  # of a step
    columns: int
    strip_rows: int  # A tile leaves the device in strips of this height.
    accumulators: int  # the number of tiles that the lane has in flight
    stationary: Side | None = None  # the operand whose panels stay on the device for all of k
    is_fused: bool = False  # whether one step covers k, and each strip is multiplied just before its epilogue


class Tiling(NamedTuple):
    """All that decides the order of a result's additions. The journal keeps it, so that bits can repeat."""

    shape: LaneShape
    chunks: Chunks
    tile_depth: int  # the length of k that one tile sums, which is all of it unless k is split


class Axis(NamedTuple):
    """One side of C, with the sides of a tile and of a patch along it, all in lines."""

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
    """C is stationary: a tile stays on its device for all of k, and thin panels stream past.

    A schedule serves both the planner and the run. It tells the planner how often each line is uploaded and
    needed, and it gives the run its tiles and the rule for assigning them to lanes. That is why a run moves
    exactly the bytes that its plan says. The other two schedules override only what differs.
    """

    is_split_k = False  # whether lanes deliver partial sums, which are added up on the host

    def __init__(self, problem: Problem, tiling: Tiling, patch: tuple[int, int], outer: Side, lanes: int):
        """`patch` is the number of tiles down and across that make a patch."""
        rows, depth, columns = problem.extents
        shape = tiling.shape
        self.problem = problem
        self.tiling = tiling
        self.patch = patch
        self.lanes = lanes
        self.outer: Side = outer
        self.inner: Side = _other(outer)
        self.axes: dict[Side, Axis] = {
            "a": Axis(rows, shape.rows, min(rows, shape.rows * patch[0])),
            "b": Axis(columns, shape.columns, min(columns, shape.columns * patch[1])),
        }
        self.splits = ceil_div(depth, tiling.tile_depth)  # the number of ranges of k
        self.sweeps = self.axes[outer].patches
        self.sweep_length = self.axes[self.inner].patches  # the patches in a sweep
        tiles_per_split = problem.coverage.cell_count(self.axes["a"].tiles, self.axes["b"].tiles)
        self.tile_count = self.splits * tiles_per_split
        self.patch_count = self.splits * problem.coverage.cell_count(self.sweeps, self.sweep_length)
        self.waves = ceil_div(self.tile_count, lanes)  # A wave is one tile for each lane.

    @property
    def chunk_count(self) -> int:
        """The number of files in which the result is stored."""
        region = self.problem.region
        return self.problem.form.chunk_count(len(region.rows), len(region.columns), self.tiling.chunks)

    @property
    def host_bytes(self) -> int:
        """The host memory that the schedule needs beside the lanes' buffers and the cache."""
        return 0

    @property
    def binds_lanes(self) -> bool:
        """Whether tiles are tied to lanes, so that no lane can take over from a slow one."""
        return False

    def tiles(self) -> Iterator[Tile]:
        """Yield every tile once, patch by patch. They are made lazily, since there may be millions."""
        region = self.problem.region
        for outer_lines in cut(region.lines(self.outer), self.axes[self.outer].patch):
            for inner_lines in cut(region.lines(self.inner), self.axes[self.inner].patch):
                lines = {self.outer: outer_lines, self.inner: inner_lines}
                patch = Tile(lines["a"], lines["b"], region.depth)
                sides = self.axes["a"].tile, self.tiling.tile_depth, self.axes["b"].tile
                yield from cut_into_tiles(self.problem, patch, sides)

    def steps(self, tile: Tile, lane_depth: int) -> Iterator[range]:
        """Yield the ranges of k of a tile's steps, for a lane whose buffers are `lane_depth` deep.

        A small lane subdivides the planned steps, so that none of its own crosses the edge of a cached block.
        """
        for planned in cut(tile.depth, self.tiling.shape.depth):
            yield from cut(planned, lane_depth)

    def position(self, tile: Tile) -> tuple[int, int, int]:
        """Return the indices of a tile's sweep, of its patch within that sweep, and of its range of k."""
        region = self.problem.region

        def patch_index(side: Side) -> int:
            return (tile.lines(side).start - region.lines(side).start) // self.axes[side].patch

        split = (tile.depth.start - region.depth.start) // self.tiling.tile_depth
        return patch_index(self.outer), patch_index(self.inner), split

    def lines_uploaded(self, side: Side) -> int:
        """Count an operand's lines, each as often as it is uploaded: once for every tile that needs it."""
        axis = self.axes[side]
        return self.problem.coverage.line_uses(side, axis.extent, axis.tile, self.axes[_other(side)].tiles)

    def lines_needed(self, side: Side, stop: int) -> int:
        """Count an operand's lines before `stop`, each once for every patch that takes it from the host."""
        partner_patches = self.sweep_length if side == self.outer else self.sweeps
        return self.problem.coverage.line_uses(side, stop, self.axes[side].patch, partner_patches)

    def sides_loaded(self, tile: Tile) -> tuple[Side, ...]:
        """Return the operands whose panels are uploaded for a tile."""
        return SIDES

    def next_tile(
        self, pending: Sequence[Tile], unfinished: Sequence[Tile], held: list[range | None]
    ) -> Tile | None:
        """Choose the next tile for a free lane, or return None if it has to wait.

        `pending` are the next tiles that no lane has, and `unfinished` those in flight. `held` has the
        stationary lines that are on each lane's device, those of the free lane first. Here any lane can take
        any tile, so only the other schedules look at the last two.
        """
        return pending[0]


class OperandStationary(Schedule):
    """The outer operand stays on the devices for a sweep, and the inner one streams past.

    This suits a huge matrix times a small one, or a host with little memory, since the streamed operand is
    read in whole rows and the other needs no cache.
    """

    @property
    def binds_lanes(self) -> bool:
        # If the stationary operand has several parts, a tile can go only to a lane that holds its part.
        return self.axes[self.outer].tiles > 1

    def lines_uploaded(self, side: Side) -> int:
        if side == self.inner:
            return super().lines_uploaded(side)
        # A stationary line is uploaded once to each of the lanes that work side by side on it.
        inner = self.axes[self.inner]
        return self.axes[side].extent * ceil_div(inner.patch, inner.tile)

    def lines_needed(self, side: Side, stop: int) -> int:
        # Only the first patch of a sweep takes the stationary lines from the host.
        return stop if side == self.outer else super().lines_needed(side, stop)

    def sides_loaded(self, tile: Tile) -> tuple[Side, ...]:
        return SIDES if self._starts_sweep(tile) else (self.inner,)

    def next_tile(
        self, pending: Sequence[Tile], unfinished: Sequence[Tile], held: list[range | None]
    ) -> Tile | None:
        """Prefer a tile for the lines that the lane holds, so that nothing is uploaded twice."""
        for tile in pending:
            if tile.lines(self.outer) == held[0] and not self._starts_sweep(tile):
                return tile
        # Otherwise take one that loads new lines anyway, or one whose lane was lost.
        for tile in pending:
            if self._starts_sweep(tile) or tile.lines(self.outer) not in held:
                return tile
        return None

    def _starts_sweep(self, tile: Tile) -> bool:
        """Return whether a tile lies in its sweep's first patch, in which the stationary lines are loaded."""
        _, patch, _ = self.position(tile)
        return patch == 0


class SplitK(Schedule):
    """C is one patch. Its ranges of k go to different lanes, and the host adds their sums in index order."""

    is_split_k = True

    @property
    def open_splits(self) -> int:
        """How many ranges may be unfinished at once: enough for the lanes, and one that waits its turn."""
        # A range has tile_count / splits tiles, so the quotient is the ranges that give every lane a tile.
        return min(self.splits, ceil_div(self.lanes * self.splits, self.tile_count) + 1)

    @property
    def host_bytes(self) -> int:
        # The host holds each open range and the sum so far. It also runs the epilogue, a strip at a time.
        form, shape = self.problem.form, self.tiling.shape
        epilogue_bytes = form.scratch_bytes(shape.strip_rows, shape.columns)
        writer_bytes = form.writer_bytes(shape.rows, shape.strip_rows, shape.columns)
        return (self.open_splits + 1) * self.problem.sums_bytes + epilogue_bytes + writer_bytes

    def next_tile(
        self, pending: Sequence[Tile], unfinished: Sequence[Tile], held: list[range | None]
    ) -> Tile | None:
        """Take the earliest range of k, unless the host has no room for it until an older one is finished."""
        first = min(pending, key=lambda tile: tile.depth.start)
        oldest_start = min(tile.depth.start for tile in (first, *unfinished))
        is_open = first.depth.start < oldest_start + self.open_splits * self.tiling.tile_depth
        return first if is_open else None


def schedules(problem: Problem, tiling: Tiling, lanes: int) -> Iterator[Schedule]:
    """Yield every schedule that suits a tiling, with each shape of patch and each choice of outer operand."""
    rows, depth, columns = problem.extents
    down, across = ceil_div(rows, tiling.shape.rows), ceil_div(columns, tiling.shape.columns)
    # Sums that an earlier run saved are on the host, so what is left of k must be added to them there.
    if tiling.tile_depth < depth or problem.has_saved_sums:
        yield SplitK(problem, tiling, (down, across), "a", lanes)
    elif side := tiling.shape.stationary:
        # A patch has one tile for each lane. Lanes hold different parts of the stationary operand as far as
        # there are parts, and beyond that several hold the same part.
        parts = min(lanes, down if side == "a" else across)
        lanes_per_part = lanes // parts
        patch = (parts, lanes_per_part) if side == "a" else (lanes_per_part, parts)
        yield OperandStationary(problem, tiling, patch, side, lanes)
    else:
        # With A as the outer operand, each sweep finishes some rows of C. If C is one patch, order is moot.
        must_go_by_rows = problem.coverage.is_triangular or problem.form.needs_whole_rows
        for patch in patches(problem.coverage, lanes, down, across):
            yield Schedule(problem, tiling, patch, "a", lanes)
            if not must_go_by_rows and patch != (down, across):
                yield Schedule(problem, tiling, patch, "b", lanes)


@lru_cache(maxsize=1024)
def patches(coverage: Coverage, lanes: int, down: int, across: int) -> tuple[tuple[int, int], ...]:
    """Return the shapes of patch to try, in tiles, if C is `down` by `across` tiles.

    Each has as many tiles as it can, but no more than there are lanes.
    """
    if coverage.is_triangular:
        side = down if coverage.cell_count(down, across) <= lanes else min(down, math.isqrt(lanes))
        return ((side, side),)
    # Try the divisors of `lanes` and a square. Clip each to C, and let the other side take up the slack.
    heights = {height for height in range(1, lanes + 1) if lanes % height == 0} | {math.isqrt(lanes)}
    widths = {min(across, lanes // min(height, down)) for height in heights}
    return tuple({(min(down, lanes // width), width) for width in widths})


def cut_into_tiles(problem: Problem, whole: Tile, sides: tuple[int, int, int]) -> Iterator[Tile]:
    """Cut a part of a product into tiles of (rows, depth, columns), and yield those that have work."""
    # With an empty range of k there is still a result of zeros to store.
    depths = cut(whole.depth, sides[1]) if whole.depth else [whole.depth]
    for depth in depths:
        for rows in cut(whole.rows, sides[0]):
            for columns in cut(whole.columns, sides[2]):
                tile = Tile(rows, columns, depth)
                if problem.work(tile):
                    yield tile


def _other(side: Side) -> Side:
    return "b" if side == "a" else "a"
