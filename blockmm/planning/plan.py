"""What the tiler decides, and the order of work that follows from it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from blockmm.geometry import Box, Tile, ceil_div, cut, cut_on_grid, overlap
from blockmm.planning.machine import Machine
from blockmm.planning.problem import Problem

Side = Literal["a", "b"]
SIDES: tuple[Side, Side] = ("a", "b")


class LaneShape(NamedTuple):
    """The buffers of one lane."""

    rows: int
    depth: int
    columns: int
    strip_rows: int  # a tile leaves the device in strips of this height
    accumulators: int
    resident: Side | None = None  # the operand whose panels stay on the device for all of k


class Tiling(NamedTuple):
    """How C is cut, and in which order it is visited."""

    shape: LaneShape
    chunks: tuple[int, int]
    patch: tuple[int, int]  # tiles in flight together, down and across
    span: int  # the range of k that one tile sums; under k only if k is split


class Reading(NamedTuple):
    """How A and B are read. Blocks are (outer, depth)."""

    a_block: tuple[int, int]
    b_block: tuple[int, int]
    outer: Side  # the operand whose part changes least often from patch to patch
    cache_bytes: int
    bytes_read: int
    seconds: float
    shortest_run: int
    # Reading that must precede the first step, the end of the first patch, and that of the first line of
    # patches; and reading during which lanes stand still because the cache has no room to read ahead.
    lead_seconds: tuple[float, float, float]
    stall_seconds: float


class Estimate(NamedTuple):
    seconds: float
    stage_seconds: dict[str, float]
    bytes_uploaded: int
    score: float  # by which plans are compared: the time, with penalties for risks and drawbacks


class Readers(NamedTuple):
    threads: int
    entries: int  # in one read
    scratch_bytes: int  # of all together


@dataclass(frozen=True, repr=False)
class Plan:
    """What was decided. The properties that `as_dict` lists are public."""

    problem: Problem
    machine: Machine
    tiling: Tiling
    lanes: tuple[LaneShape, ...]
    reading: Reading
    readers: Readers
    estimate: Estimate
    host_bytes: int
    device_bytes: int
    open_spans: int  # how many ranges of k may be unfolded at once

    def tiles(self) -> Iterator[Tile]:
        """Every tile once, patch by patch."""
        region, shape = self.problem.region, self.tiling.shape
        for patch in self._patches():
            for depth in cut(region.depth, self.tiling.span) if region.depth else [region.depth]:
                for rows in cut(patch.rows, shape.rows):
                    for columns in cut(patch.columns, shape.columns):
                        if self.problem.work(tile := Tile(rows, columns, depth)):
                            yield tile

    def _patches(self) -> Iterator[Box]:
        region, shape = self.problem.region, self.tiling.shape
        down = list(cut(region.rows, shape.rows * self.tiling.patch[0]))
        across = list(cut(region.columns, shape.columns * self.tiling.patch[1]))
        if self.reading.outer == "a":
            return (Box(rows, columns) for rows in down for columns in across)
        return (Box(rows, columns) for columns in across for rows in down)

    def steps(self, tile: Tile, lane_depth: int) -> Iterator[range]:
        """The ranges of k of a tile's panels. None crosses a block's edge."""
        for planned in cut(tile.depth, self.tiling.shape.depth):
            yield from cut(planned, lane_depth)

    def blocks(self, side: Side, tile: Tile, depth: range) -> Iterator[tuple[range, range]]:
        """The outer and k ranges of the blocks that hold a tile's panels over `depth`."""
        region = self.problem.region
        whole, part = (region.rows, tile.rows) if side == "a" else (region.columns, tile.columns)
        outer_size, depth_size = self.reading.a_block if side == "a" else self.reading.b_block
        start = part.start - (part.start - whole.start) % outer_size
        outer = overlap(range(start, start + outer_size), whole)
        first = depth.start - (depth.start - tile.depth.start) % depth_size
        for block_depth in cut_on_grid(range(first, depth.stop), depth_size, tile.depth.start):
            yield outer, overlap(range(block_depth.start, block_depth.start + depth_size), tile.depth)

    @property
    def splits_depth(self) -> bool:
        return self.tiling.span < len(self.problem.region.depth)

    @property
    def starts_together(self) -> bool:
        """A card that ran ahead of those still starting would have their blocks evicted and read again."""
        return self.limited_by in ("read", "write") and self.reading.cache_bytes < self.reading.bytes_read

    @property
    def shape(self) -> tuple[int, int]:
        return self.problem.region.box.shape

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.tiling.shape[:3]

    @property
    def tile_count(self) -> int:
        rows, columns = self.shape
        down, across = ceil_div(rows, self.tile[0]), ceil_div(columns, self.tile[2])
        spans = ceil_div(self.problem.extents[1], self.tiling.span)
        return spans * (down * (down + 1) // 2 if self.problem.triangle else down * across)

    @property
    def chunks(self) -> tuple[int, int]:
        return self.tiling.chunks

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(lane.name for lane in self.machine.lanes)

    @property
    def bytes_read(self) -> int:
        return self.reading.bytes_read

    @property
    def bytes_uploaded(self) -> int:
        return self.estimate.bytes_uploaded

    @property
    def bytes_written(self) -> int:
        return self.problem.result_bytes

    @property
    def seconds(self) -> float:
        return self.estimate.seconds

    @property
    def limited_by(self) -> str:
        return limiting_stage(self.estimate.stage_seconds)

    def as_dict(self) -> dict[str, Any]:
        fields = (
            "shape tile tile_count chunks devices host_bytes device_bytes "
            "bytes_read bytes_uploaded bytes_written seconds limited_by"
        )
        return {name: getattr(self, name) for name in fields.split()}

    def __repr__(self) -> str:
        from blockmm.planning.report import describe_plan

        return describe_plan(self)


def limiting_stage(seconds: dict[str, float]) -> str:
    """The busiest stage. Reading and writing share a disk, so they count together."""
    disk = seconds.get("read", 0) + seconds.get("write", 0)
    busiest = max(seconds, key=seconds.__getitem__, default="multiply")
    if disk <= seconds.get(busiest, 0):
        return busiest
    return "read" if seconds["read"] >= seconds["write"] else "write"
