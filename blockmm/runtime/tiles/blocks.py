"""Find the blocks that hold a tile's panels, and name them so that the tiles which share them agree.

A *block* is a rectangle of an operand that is read at once and kept in the host cache. Its *lines* are rows
of A or columns of B. It stays in the cache for one *scope*, which `planning/reading.py` has chosen: a *patch*
(the tiles that are in flight together), a *sweep* (the patches with the same lines of the outer operand), or
the whole run.

A *tile* is a rectangle of C, which is summed in *steps* along the inner dimension k, and a *panel* is its
lines of one operand over one step. The *outer* operand is the one whose lines a sweep holds on to while all
of the other goes past.
"""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from blockmm.kernels.panels import PanelTransform
from blockmm.matrix.queries import zero_copy_view
from blockmm.planning.plan import LocalPlan
from blockmm.product import Product
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Side, Tile, ceil_div, overlap


class Route:
    """The blocks of one operand that one tile passes through along k, by their `index` from 0 to `count`.

    Each block also has a *serial*, which is its place in the order in which the plan reads that operand.
    Routes with the same `scope` and lines share their blocks. A scope of None lasts for the whole run.
    """

    def __init__(self, product: Product, plan: LocalPlan, side: Side, tile: Tile) -> None:
        """Work out where the plan puts the blocks of operand `side` for this tile."""
        schedule = plan.schedule
        reading = plan.reading
        self.source = product.streamed(side)
        self.is_zero_copy = not reading.blocks[side].shape.nbytes  # and so has no blocks in the cache
        self.is_mapped = reading.blocks[side].shape.is_mapped
        self.prefetched = 0  # The blocks before this index have been asked for already.
        # Whether the source is stored as (lines × depth), and not as the transpose of that.
        self._rows_follow_depth = plan.problem.operand(side).rows_follow_depth
        self._transform_of = partial(product.panel_transform, side)
        self._lines = tile.lines(side)
        self._depth = tile.depth

        all_lines = plan.problem.region.lines(side)
        offset = self._lines.start - all_lines.start
        # The indices of its sweep, of its patch within that sweep, and of its range of k.
        sweep, patch, split = schedule.position(tile)
        lasts_whole_run = offset >= reading.blocks[side].kept_from
        # Where A and B are one matrix, the outer operand's blocks serve both on the diagonal.
        uses_outer_blocks = reading.is_shared and (lasts_whole_run or sweep == patch)
        self.owner: Side = schedule.outer if uses_outer_blocks else side  # whose pool holds its blocks
        blocks = reading.blocks[self.owner]
        self.block_shape = blocks.shape
        self.count = ceil_div(len(tile.depth), self.block_shape.depth)
        # Blocks lie on a grid from the operand's first line, so one may start before the tile does.
        first_line = self._lines.start - offset % self.block_shape.lines
        self._block_lines = overlap(range(first_line, first_line + self.block_shape.lines), all_lines)

        # Scopes are numbered in the plan's order. Each takes `per_tile` (blocks along k) times `per_step`
        # (blocks across a patch's lines) serials.
        patch_number = (sweep * schedule.sweep_length + patch) * schedule.splits + split
        scope = sweep if blocks.lasts_a_sweep else patch_number
        self.scope = None if lasts_whole_run else scope
        self._first_serial = scope * self.block_shape.per_tile * self.block_shape.per_step
        # A sweep's blocks can go only as its last patch passes them.
        self._frees_blocks_behind_it = not blocks.lasts_a_sweep or patch == schedule.sweep_length - 1

    def index(self, k: int) -> int:
        """Return the index of the block that holds the panel at `k`."""
        return (k - self._depth.start) // self.block_shape.depth

    def depth(self, index: int) -> range:
        """Return a block's range of k."""
        start = self._depth.start + index * self.block_shape.depth
        return range(start, min(start + self.block_shape.depth, self._depth.stop))

    def key(self, index: int) -> Hashable:
        """Return a block's name in the cache, which is the same for all the routes that share it."""
        return (
            self.owner,
            self.scope,
            self._block_lines.start,
            self._depth.start + index * self.block_shape.depth,
        )

    def box(self, index: int) -> Box:
        """Return a block's rectangle, in the source's own orientation."""
        return self._stored_box(self._block_lines, self.depth(index))

    def serial(self, index: int) -> int:
        """Return a block's serial. The blocks of one scope that have the same range of k share it."""
        return self._first_serial + index * self.block_shape.per_step

    def first_needed(self, k: int) -> int:
        """Return the first serial that its scope must keep because of this tile, which has come to `k`."""
        return self.serial(self.index(k) if self._frees_blocks_behind_it else 0)

    @contextmanager
    def panel(self, step: range, block: Array | None) -> Iterator[Array]:
        """Give a step's panel as (lines × depth): a view of its block, or without one, of the source."""
        box = self._stored_box(self._lines, step)
        viewing: AbstractContextManager[Array]
        if block is None:
            viewing = zero_copy_view(self.source, box)
        else:
            block_box = self.box(self.index(step.start))
            viewing = nullcontext(block[box.within(block_box)])
        with viewing as panel:
            yield panel if self._rows_follow_depth else panel.T

    def transform(self, step: range) -> PanelTransform | None:
        """Return the transform that the kernel is to apply to a step's panel, if there is one."""
        transform = self._transform_of(self._stored_box(self._lines, step))
        return transform.T if transform and not self._rows_follow_depth else transform

    def _stored_box(self, lines: range, depth: range) -> Box:
        return Box(lines, depth) if self._rows_follow_depth else Box(depth, lines)
