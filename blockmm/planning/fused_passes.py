"""Plan repeated passes over a product that is never stored, but computed again on the devices in each.

A *pass* multiplies the product by a thin *block* of vectors. The product is cut into square *tiles*, each of
which comes from two *panels*: some whole rows of A, and some whole columns of B. A tile is computed a *strip*
of rows at a time, and each strip is at once multiplied by the block. A *band* is a row of tiles. The bands
are shared among *lanes*, each a pipeline on one device, and panels stay in whatever memory is left.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from blockmm.errors import BudgetError, HostBudgetError
from blockmm.planning.cost import streaming_seconds
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import (
    ALIGNMENT,
    MIN_SIDE,
    SAMPLES,
    LaneMemory,
    budget_to_hold,
    lane_memory,
    plan_readers,
    transfer_buffers,
    usable,
)
from blockmm.planning.pass_plan import PassPlan
from blockmm.planning.problem import Problem
from blockmm.planning.schedules import LaneShape
from blockmm.util.geometry import SIDES, ceil_div, round_up
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

_STRIP_ENTRIES = 1 << 26
_STRIP_ENTRIES_ON_CPU = 1 << 20  # So many are still in the cache when the block is multiplied.
_WIDEST_ITEM_BYTES = 16  # of a block's entries
_USUAL_BLOCK_BYTES = 512  # in a row of the block, if that takes little of the memory
_PIECE_ENTRIES = 1 << 22  # of a strip, that are converted to the block's type at once
_PIECE_ENTRIES_ON_CPU = 1 << 16


@dataclass(frozen=True, kw_only=True)
class FusedPassPlan(PassPlan):
    """The tiles and buffers for such passes. The problem is that of the product itself.

    A tile's side is `band_rows`. `resident_bands` and `host_rows` count the panels of both operands, and
    their lines. A lane's accumulators hold a strip, and its other buffers are those of `ThinBuffers`.
    """

    shape: LaneShape
    is_symmetric: bool  # whether a tile also serves as its mirror image
    thin: "ThinBuffers"

    @property
    def panel_count(self) -> int:
        return _panel_count(self.problem, self.band_rows)

    @property
    def tile_count(self) -> int:
        down, across = (ceil_div(extent, self.band_rows) for extent in self.problem.extents[::2])
        return down * (down + 1) // 2 if self.is_symmetric else down * across

    @property
    def unkept_rows(self) -> int:
        """None of the product's own rows is ever read."""
        return 0

    @property
    def slowdown(self) -> float:
        """The product is never read, so the shape of its bands cannot make reading slower."""
        return 1.0

    def reading_seconds(self, rows: float) -> float:
        return 0.0

    def seconds(self, columns: int) -> float:
        """Predict the time of Aᴴ (A V) for so many vectors, which computes the product twice."""
        return 2 * self.product_seconds(columns)

    def product_seconds(self, columns: int) -> float:
        """Predict the time of A V, once the panels that can be kept have been."""
        problem, machine, shape = self.problem, self.machine, self.shape
        # Each tile brings in one panel, unless that has been kept.
        panel_bytes = self.tile_count * _panel_bytes(problem, self.band_rows)
        share_absent = max(0.0, 1 - min(self.resident_bands) / self.panel_count)
        share_unread = max(0.0, share_absent - self.host_rows / self.band_rows / self.panel_count)
        reading = streaming_seconds(problem.b, round(share_unread * panel_bytes), machine)
        strips = self.tile_count * ceil_div(shape.rows, shape.strip_rows)
        speed = 0.0
        for lane in machine.lanes:
            # The kernel prepares its panels once for all of a tile's strips, so wide tiles are quicker.
            tile = problem.kernel.step_seconds(shape.rows, shape.depth, shape.columns, lane)
            tile += problem.form.epilogue_seconds(shape.rows, shape.columns, lane)
            entries = (1 + self.is_symmetric) * shape.rows * shape.columns
            width = min(columns, self._max_columns) + lane.traits.extra_side
            tile += 2 * entries * width / lane.rate("float32")
            python = strips * lane.traits.step_overhead + self.tile_count * lane.traits.tile_overhead
            uploading = share_absent * panel_bytes / lane.link_rate
            stages = self.tile_count * tile, python, uploading
            speed += 1 / (sum(stages) if lane.traits.is_synchronous else max(stages))
        # Lanes without a band, or with one fewer than the others, are idle for a while.
        bands = ceil_div(problem.extents[0], self.band_rows)
        imbalance = round_up(bands, len(machine.lanes)) / bands
        return self.reads_for(columns) * (imbalance / speed + reading)

    @property
    def _max_columns(self) -> int:
        return self.block_bytes // self.problem.accumulator_bytes


@dataclass(frozen=True)
class ThinBuffers:
    """The sizes of a lane's buffers for the product with the block."""

    block: int
    sums: int
    workspace: int

    @property
    def total_bytes(self) -> int:
        return self.block + self.sums + self.workspace


def plan_fused_passes(problem: Problem, machine: Machine, columns: int, is_symmetric: bool) -> FusedPassPlan:
    """Return the quickest plan for blocks of so many `columns`, or raise a `BudgetError` if none fits."""
    plans = [
        _plan_with_tiles(problem, machine, side, block_bytes, is_symmetric)
        for side in _sides_to_try(problem, machine)
        for block_bytes in _block_bytes_to_try(problem, machine, columns)
    ]
    if fitting := [plan for plan in plans if _fits(plan)]:
        return min(fitting, key=lambda plan: plan.product_seconds(columns))
    smallest = plans[-1]
    for lane, memory in zip(machine.lanes, smallest.lanes, strict=True):
        if machine.has_own_budget(lane) and memory.device_bytes > usable(lane.memory):
            enough = format_bytes(budget_to_hold(memory.device_bytes), at_least=True)
            raise BudgetError(
                f"device_memory on {lane.name} is {format_bytes(lane.memory)}, which is too small to "
                f"multiply this product by a vector: give {enough} or more"
            )
    raise HostBudgetError(budget_to_hold(_host_bytes(smallest)), " to multiply this product by a vector")


def _sides_to_try(problem: Problem, machine: Machine) -> Iterator[int]:
    """Yield ever smaller sides of tiles, each of which cuts the rows into near-equal bands."""
    rows, _, columns = problem.extents
    side = min(
        max(rows, columns), TUNING.max_fused_side_on_cpu if machine.is_synchronous else TUNING.max_fused_side
    )
    while side > MIN_SIDE:
        yield round_up(ceil_div(rows, ceil_div(rows, side)) if rows > side else side, MIN_SIDE)
        side //= 2
    yield MIN_SIDE


def _block_bytes_to_try(problem: Problem, machine: Machine, columns: int) -> list[int]:
    """Return sizes for a row of the block: a roomy one, the expected one, and the least.

    A block that is wider than its buffer takes several passes, each of which computes the product again.
    """
    lane_bytes = min(machine.host_memory // len(machine.lanes), *(lane.memory for lane in machine.lanes))
    roomy = min(_USUAL_BLOCK_BYTES, lane_bytes // 16 // max(problem.extents[::2]))
    expected = columns * problem.accumulator_bytes
    sizes = {round_up(size, _WIDEST_ITEM_BYTES) for size in (max(roomy, expected), expected, 1)}
    return sorted(sizes, reverse=True)


def _panel_count(problem: Problem, side: int) -> int:
    down, across = (ceil_div(extent, side) for extent in problem.extents[::2])
    return down if problem.same_source else down + across


def _panel_bytes(problem: Problem, side: int) -> int:
    return side * problem.extents[1] * max(problem.a.item_bytes, problem.b.item_bytes)


def _plan_with_tiles(
    problem: Problem, machine: Machine, side: int, block_bytes: int, is_symmetric: bool
) -> FusedPassPlan:
    """Size the buffers for such tiles, and give what they leave of each memory to panels. It may not fit."""
    rows, depth, columns = problem.extents
    is_cpu = machine.is_synchronous
    tile_rows, tile_columns = min(side, rows), min(side, columns)
    strip_rows = round_up(ceil_div(_STRIP_ENTRIES_ON_CPU if is_cpu else _STRIP_ENTRIES, side), MIN_SIDE)
    shape = LaneShape(tile_rows, depth, tile_columns, min(tile_rows, strip_rows), 1, is_fused=True)

    # The block and the sums swap their heights in a backward pass.
    vectors_bytes = max(rows, columns) * block_bytes + ALIGNMENT
    piece_entries = min(shape.strip_rows * side, _PIECE_ENTRIES_ON_CPU if is_cpu else _PIECE_ENTRIES)
    # A piece has at least a few whole rows. A library's thin product may need a copy of its two vectors.
    workspace = (piece_entries + MIN_SIDE * side) * _WIDEST_ITEM_BYTES + 4 * side * block_bytes
    thin = ThinBuffers(vectors_bytes, vectors_bytes, workspace + 16 * ALIGNMENT)
    memories = tuple(_lane_memory(problem, shape, lane, thin) for lane in machine.lanes)

    panel_count = _panel_count(problem, side)
    resident = tuple(
        0
        if lane.traits.shares_host_memory
        else max(0, min(panel_count, (usable(lane.memory) - memory.device_bytes) // slot_bytes(memory)))
        for lane, memory in zip(machine.lanes, memories, strict=True)
    )

    def plan_keeping(host_rows: int) -> FusedPassPlan:
        readers = plan_readers(problem, machine)
        return FusedPassPlan(
            *(problem, machine, side, block_bytes, memories, resident, host_rows, readers),
            shape=shape,
            is_symmetric=is_symmetric,
            thin=thin,
        )

    if all(problem.operand(each).layout.is_zero_copy for each in SIDES):
        return plan_keeping(panel_count * side)
    # Even a single pass uses each panel many times, so they are kept whatever the caller expects.
    free_on_host = usable(machine.host_memory) - _host_bytes(plan_keeping(0))
    return plan_keeping(side * max(0, min(panel_count, free_on_host // _panel_bytes(problem, side))))


def slot_bytes(memory: LaneMemory) -> int:
    """Return the size of a device's buffer that can keep a panel of either operand."""
    # The extra byte keeps the size above 0, since the planner divides by it.
    return round_up(max(memory.slots[side].nbytes for side in SIDES) + 1, ALIGNMENT)


def _lane_memory(problem: Problem, shape: LaneShape, lane: Processor, thin: ThinBuffers) -> LaneMemory:
    """Return the buffers of a lane that computes such tiles, with totals that count all else it holds."""
    memory = lane_memory(problem, shape, lane)
    # Panels that are kept nowhere are read into new arrays. The last two may still be in use.
    reading = 0
    if not all(problem.operand(side).layout.is_zero_copy for side in SIDES):
        reading = 3 * _panel_bytes(problem, max(shape.rows, shape.columns))
    if lane.traits.shares_host_memory:
        total = memory.device_bytes + thin.total_bytes + reading
        return memory._replace(device_bytes=total, host_bytes=total)
    transfer = transfer_buffers(max(slot_bytes(memory), thin.block), thin.sums + 3 * ALIGNMENT)
    return memory._replace(
        upload_buffers=transfer.upload,
        download_buffers=transfer.download,
        assembly=transfer.assembly,
        device_bytes=memory.device_bytes + thin.total_bytes,
        host_bytes=memory.host_bytes + transfer.total_bytes + reading,
    )


def _host_bytes(plan: FusedPassPlan) -> int:
    """Return the host memory of a plan, but for the panels that are kept there."""
    # Each lane has a few lines of every panel in float64, by which it checks its tiles.
    samples = plan.panel_count * SAMPLES * plan.problem.extents[1] * 8
    decoding = plan.readers.scratch_bytes // max(1, plan.readers.threads)
    return sum(memory.host_bytes + samples + decoding for memory in plan.lanes)


def _fits(plan: FusedPassPlan) -> bool:
    lanes = zip(plan.machine.lanes, plan.lanes, strict=True)
    fits_devices = all(memory.device_bytes <= usable(lane.memory) for lane, memory in lanes)
    return fits_devices and _host_bytes(plan) <= usable(plan.machine.host_memory)


@dataclass(frozen=True, kw_only=True)
class ChainedPassPlan(PassPlan):
    """The plan of the passes over A, in a plain product A B that is applied as A (B v)."""

    inner: PassPlan  # of the passes over B

    @classmethod
    def of(cls, outer: PassPlan, inner: PassPlan) -> "ChainedPassPlan":
        return cls(**{field.name: getattr(outer, field.name) for field in fields(PassPlan)}, inner=inner)

    def seconds(self, columns: int) -> float:
        return super().seconds(columns) + self.inner.seconds(columns)
