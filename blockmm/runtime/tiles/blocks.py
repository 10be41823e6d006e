"""Which blocks hold a tile's panels, and which other tiles share them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from blockmm.kernels.panels import PanelTransform
from blockmm.matrix.queries import zero_copy_view
from blockmm.planning.plan import LocalPlan
from blockmm.product import Product
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Side, Tile, ceil_div, overlap


class Route:
    """The blocks of one operand that one tile passes through along k.

    Each has a *serial*, its place in the order in which the plan reads that operand. Blocks with the same
    `scope` and lines are shared; a scope of None lasts for the whole run.
    """

    def __init__(self, product: Product, plan: LocalPlan, side: Side, tile: Tile) -> None:
        schedule, reading, lines = plan.schedule, plan.reading, tile.lines(side)
        self._rows_follow_depth = plan.problem.operand(side).rows_follow_depth
        self.source = product.streamed(side)
        self._transform_of = partial(product.panel_transform, side)
        self.is_zero_copy = not reading.blocks[side].cut.nbytes
        self.is_mapped = reading.blocks[side].cut.is_mapped
        self._lines, self._depth = lines, tile.depth
        self.prefetched = 0  # blocks before this one have been asked for already

        first = plan.problem.region.lines(side).start
        sweep, patch, split = schedule.position(tile)
        is_kept = lines.start - first >= reading.blocks[side].kept_from
        # Where A and B are one matrix, the outer operand's blocks serve both on the diagonal.
        self.owner: Side = schedule.outer if reading.is_shared and (is_kept or sweep == patch) else side
        blocks = reading.blocks[self.owner]
        self.cut = cut = blocks.cut
        start = lines.start - (lines.start - first) % cut.lines
        self._block_lines = overlap(range(start, start + cut.lines), plan.problem.region.lines(side))
        self.count = ceil_div(len(tile.depth), cut.depth)

        scope = (
            sweep
            if blocks.lasts_a_sweep
            else (sweep * schedule.sweep_length + patch) * schedule.splits + split
        )
        self.scope = None if is_kept else scope
        self._first_serial = scope * cut.deep * cut.across
        # A sweep's blocks can go only as its last patch passes them.
        self._releases = not blocks.lasts_a_sweep or patch == schedule.sweep_length - 1

    def index(self, k: int) -> int:
        return (k - self._depth.start) // self.cut.depth

    def depth(self, index: int) -> range:
        start = self._depth.start + index * self.cut.depth
        return range(start, min(start + self.cut.depth, self._depth.stop))

    def key(self, index: int) -> Hashable:
        return self.owner, self.scope, self._block_lines.start, self._depth.start + index * self.cut.depth

    def box(self, index: int) -> Box:
        """In the source's own orientation."""
        return self._stored(self._block_lines, self.depth(index))

    def serial(self, index: int) -> int:
        return self._first_serial + index * self.cut.across

    def front(self, k: int) -> int:
        """The first serial that its scope still needs on account of this tile, which has come to `k`."""
        return self.serial(self.index(k) if self._releases else 0)

    @contextmanager
    def panel(self, step: range, block: Array | None) -> Iterator[Array]:
        """A view as (lines × depth), within its block or where the source lends it."""
        box = self._stored(self._lines, step)
        with (
            zero_copy_view(self.source, box)
            if block is None
            else nullcontext(block[box.within(self.box(self.index(step.start)))])
        ) as panel:
            yield panel if self._rows_follow_depth else panel.T

    def transform(self, step: range) -> PanelTransform | None:
        """Return the transform that the kernel is to apply to a step's panel, if there is one."""
        transform = self._transform_of(self._stored(self._lines, step))
        return transform.T if transform and not self._rows_follow_depth else transform

    def _stored(self, lines: range, depth: range) -> Box:
        return Box(lines, depth) if self._rows_follow_depth else Box(depth, lines)
