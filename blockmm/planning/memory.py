"""Every buffer's size. The planner budgets by these numbers, and lanes allocate by them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from blockmm.geometry import ceil_div, round_up
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.plan import SIDES, LaneShape, Readers, Side
from blockmm.planning.problem import Problem

ALIGNMENT = 512  # of every tensor within a buffer
SAMPLES = 3  # rows, and columns, of each tile that are recomputed on the host
_DOUBLE_BUFFERED = 2
# A lane pins at most 3 × 48 + 2 × 76 = 296 MB. An inbox is large enough that its transfer outlasts the calls
# that queue it, and an outbox holds a usual strip whole, which is then stored with no further copy.
_INBOXES = 3
LARGEST_INBOX, LARGEST_OUTBOX = 48_000_000, 76_000_000
_LEAST_SIDE = 16


class Buffers(NamedTuple):
    number: int
    nbytes: int


class LaneMemory(NamedTuple):
    accumulators: Buffers
    workspace: int
    slots: dict[Side, Buffers]  # panels on the device
    inboxes: Buffers  # pinned, for pieces of panels
    outboxes: Buffers  # pinned, for strips or pieces of them
    assembly: int  # not pinned, for a strip that no outbox holds
    device_bytes: int
    host_bytes: int


def matrix_bytes(rows: int, columns: int, item_bytes: int, lane: Processor) -> int:
    """With each row padded to the lane's pitch."""
    return rows * round_up(columns * item_bytes, lane.pitch)


def lane_memory(problem: Problem, shape: LaneShape, lane: Processor) -> LaneMemory:
    kernel, selection = problem.kernel, problem.selection
    # The sampled entries follow the sums.
    sums = matrix_bytes(shape.rows, shape.columns, kernel.accumulator_bytes, lane) + 2 * ALIGNMENT
    accumulators = Buffers(shape.accumulators, sums)
    # Sides that are multiples of the pitch need no padding in any type.
    rows, depth, columns = (round_up(side, lane.pitch) for side in shape[:3])
    workspace = kernel.workspace_bytes(rows, depth, columns, lane)
    slots = {}
    checked_depth = shape.depth
    for side, operand, outer in zip(SIDES, (problem.a, problem.b), (shape.rows, shape.columns), strict=True):
        panel = matrix_bytes(*operand.stored(outer, shape.depth), kernel.panel_bytes, lane)
        # A panel may carry a scale for each of its lines.
        panel += 8 * outer + 2 * ALIGNMENT
        if lane.on_host:
            slots[side] = Buffers(1, 0 if operand.borrowable else panel)
        elif shape.resident == side:
            checked_depth = problem.extents[1]
            slots[side] = Buffers(ceil_div(checked_depth, shape.depth), panel)
        else:
            slots[side] = Buffers(_DOUBLE_BUFFERED, panel)

    inboxes = outboxes = Buffers(0, 0)
    assembly = 0
    if not lane.on_host:
        inboxes = Buffers(_INBOXES, min(LARGEST_INBOX, max(slot.nbytes for slot in slots.values())))
        strip = selection.selected_bytes(shape.strip_rows, columns) + 3 * ALIGNMENT
        outboxes = Buffers(_DOUBLE_BUFFERED, min(strip, LARGEST_OUTBOX))
        assembly = strip if strip > LARGEST_OUTBOX else 0

    on_device = workspace + selection.scratch_bytes(shape.strip_rows, shape.columns) + 2 * ALIGNMENT
    on_device += sum(count * size for count, size in (accumulators, *slots.values()))
    on_host = assembly + sum(count * size for count, size in (inboxes, outboxes))
    on_host += 32 * SAMPLES * checked_depth
    if selection.is_dense:
        on_host += shape.strip_rows * shape.columns * problem.output.scratch_per_entry
    else:
        on_host += 6 * selection.selected_bytes(
            shape.rows if selection.merges_rows else shape.strip_rows, shape.columns
        )
    if lane.on_host:
        on_device = on_host = on_device + on_host
    return LaneMemory(accumulators, workspace, slots, inboxes, outboxes, assembly, on_device, on_host)


def usable(budget: int) -> int:
    """A budget less what libraries take behind our back: BLAS's packing, allocators' rounding, stacks."""
    return budget - min(budget // 14, 96_000_000)


def alignment(problem: Problem, chunks: tuple[int, int]) -> tuple[int, int]:
    """The lines on which a tile may be cut, so that no two writers share a chunk."""
    if not problem.selection.is_dense:
        return 1, 1
    if problem.mirrors:
        # The mirror image of a strip must be whole chunks too.
        return math.lcm(*chunks), math.lcm(*chunks)
    return chunks


def smaller_shapes(problem: Problem, shape: LaneShape, chunks: tuple[int, int]) -> Iterator[LaneShape]:
    """`shape`, then ever smaller ones in which a lane can work through the same tiles part by part."""
    yield shape
    row_unit, column_unit = alignment(problem, chunks)
    while True:
        rows = min(shape.rows, round_up(max(ceil_div(shape.rows, 2), _LEAST_SIDE), row_unit))
        columns = min(shape.columns, round_up(max(ceil_div(shape.columns, 2), _LEAST_SIDE), column_unit))
        panels_dominate = 4 * shape.depth * (shape.rows + shape.columns) > shape.rows * shape.columns
        if shape.resident:
            shape = shape._replace(resident=None)
        elif panels_dominate and shape.depth > 256:
            shape = shape._replace(depth=ceil_div(shape.depth, 2))
        elif rows < shape.rows and (shape.rows >= shape.columns or columns == shape.columns):
            shape = shape._replace(rows=rows, strip_rows=min(rows, shape.strip_rows))
        elif columns < shape.columns:
            shape = shape._replace(columns=columns)
        elif shape.accumulators > 1:
            shape = shape._replace(accumulators=1)
        elif shape.depth > _LEAST_SIDE:
            shape = shape._replace(depth=ceil_div(shape.depth, 2))
        else:
            return
        yield shape


def plan_readers(problem: Problem, machine: Machine) -> Readers:
    """Several reads at once keep a disk's queue full; decoding ones are bounded by cores and memory."""
    operands = (problem.a, problem.b)
    if all(operand.storage.is_lent for operand in operands):
        return Readers(0, 1, 0)
    piece_bytes = min(16 << 20, max(machine.host_memory // 128, 1024))
    entries = max(1, piece_bytes // max(operand.item_bytes for operand in operands))
    scratch = max(
        max(entries, math.prod(operand.storage.chunk)) * operand.storage.scratch_per_entry
        for operand in operands
    )
    count = min(8, 2 * machine.cores)
    if scratch:
        count = max(1, min(count, machine.host_memory // 12 // scratch))
    return Readers(count, entries, count * scratch)
