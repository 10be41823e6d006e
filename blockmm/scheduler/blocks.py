"""Which blocks hold a tile's panels, and in which order they will be needed."""

import heapq
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from blockmm.dtypes import Array
from blockmm.geometry import Box, Tile
from blockmm.planning.plan import SIDES, Plan, Side
from blockmm.scheduler.dealer import Demand
from blockmm.scheduler.job import Job
from blockmm.sources.base import Source


class Block(NamedTuple):
    source: Source
    box: Box  # in the source's own orientation
    nbytes: int  # of a full block, also at an edge, so that buffers can be reused


class BlockMap:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._job = job
        self._plan = plan
        # One source for both sides lets them share blocks.
        self._sources = {"a": job.a.source, "b": job.a.source if job.is_gram else job.b.source}
        sizes = {"a": plan.reading.a_block, "b": plan.reading.b_block}
        self._nbytes = {
            side: sizes[side][0] * sizes[side][1] * self._sources[side].dtype.itemsize for side in SIDES
        }

    def _stored(self, side: Side, outer: range, depth: range) -> Box:
        return Box(outer, depth) if self._job.rows_follow_depth(side) else Box(depth, outer)

    def _blocks(self, side: Side, tile: Tile, depth: range) -> Iterator[tuple[int, Block]]:
        """Each block, with how far along k it is first needed."""
        source = self._sources[side]
        if source.storage.is_lent:
            yield 0, Block(source, Box.of(source.shape), 0)
            return
        for outer, block_depth in self._plan.blocks(side, tile, depth):
            block = Block(source, self._stored(side, outer, block_depth), self._nbytes[side])
            yield max(0, block_depth.start - depth.start), block

    def block(self, side: Side, tile: Tile, step: range) -> Block:
        return next(self._blocks(side, tile, step))[1]

    def panel(self, side: Side, tile: Tile, step: range, block: Block, values: Array) -> Array:
        """A view of a block's values as (lines × depth)."""
        box = self._stored(side, tile.rows if side == "a" else tile.columns, step)
        panel: Array = values[box.within(block.box)]
        return panel if self._job.rows_follow_depth(side) else panel.T

    def forecast(self, waves: Iterable[list[Demand]]) -> Iterator[Block]:
        """Every use of a block, soonest first, supposing that the lanes of a wave keep pace."""
        for wave in waves:
            uses = [
                self._blocks(side, demand.tile, demand.depth)
                for demand in wave
                for side in SIDES
                if demand.depth
                and not (demand.has_resident_panels and side == self._plan.tiling.shape.resident)
            ]
            yield from (block for _, block in heapq.merge(*uses, key=itemgetter(0)) if block.nbytes)
