"""Every buffer's size. The planner budgets by these numbers, and lanes allocate by them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from blockmm.planning.machine import Machine, Processor
from blockmm.planning.problem import Chunks, Problem
from blockmm.planning.schedules import LaneShape
from blockmm.util.geometry import SIDES, Side, ceil_div, round_up
from blockmm.util.tuning import TUNING

ALIGNMENT = 512  # of every tensor within a buffer
SAMPLES = 3  # rows, and columns, of each tile that are recomputed on the host
_SAMPLE_BYTES = 32  # for each sampled entry of both panels: its value and its magnitude in float64
_SURVEY_BYTES = 64
_DOUBLE_BUFFERED = 2
_UPLOAD_BUFFERS = 3
_READERS, _READ_BYTES = 8, 16 << 20  # each call waits for a core, so few large ones beat many small
LEAST_SIDE = 16
WAITING_PARTS = 2  # of a fused strip: one for each of its sides


class Buffers(NamedTuple):
    number: int
    nbytes: int


class Readers(NamedTuple):
    threads: int
    entries: int  # in one read
    scratch_bytes: int  # of all together


class LaneMemory(NamedTuple):
    accumulators: Buffers
    workspace: int
    slots: dict[Side, Buffers]  # panels on the device
    upload_buffers: Buffers  # pinned, for pieces of panels
    download_buffers: Buffers  # pinned, for strips or pieces of them
    assembly: int  # not pinned, for a strip that no outbox holds
    device_bytes: int
    host_bytes: int
    side_input: int = 0  # pinned, and again on the device: what the form's epilogue needs for a strip
    scratch: int = 0  # on the device: the most that the form allocates as it selects from a strip
    windows: int = 0  # the part of `host_bytes` that is mapped from cached files


def lane_memory(problem: Problem, shape: LaneShape, lane: Processor, is_split_k: bool = False) -> LaneMemory:
    """`is_split_k`: the lane delivers raw sums, and the form is applied later, on the host."""
    kernel, form, traits = problem.kernel, problem.form, lane.traits

    def matrix_bytes(rows: int, columns: int, item_bytes: int) -> int:
        # Its rows are padded, and a few scales or sampled entries may follow it.
        return rows * round_up(columns * item_bytes, traits.pitch) + 2 * ALIGNMENT

    number, height = (1, shape.strip_rows) if shape.is_fused else (shape.accumulators, shape.rows)
    accumulators = Buffers(number, matrix_bytes(height, shape.columns, problem.accumulator_bytes))
    # Sides that are multiples of the pitch need no padding in any type.
    rows, depth, columns = (round_up(side, traits.pitch) for side in shape[:3])
    workspace = kernel.workspace_bytes(rows, depth, columns, lane)
    slots, windows = {}, 0
    for side, lines in zip(SIDES, (shape.rows, shape.columns), strict=True):
        operand = problem.operand(side)
        panel = matrix_bytes(*operand.stored(lines, shape.depth), operand.panel_bytes) + 8 * lines
        if traits.shares_host_memory and operand.is_usable_in_place:
            panel = 0
        if operand.has_parameters:
            panel += matrix_bytes(2, max(lines, shape.depth), 8)
        windows += operand.window_bytes(lines, shape.depth)
        if shape.stationary == side:
            number = ceil_div(problem.extents[1], shape.depth)
        else:
            number = 1 if traits.is_synchronous else _DOUBLE_BUFFERED
        slots[side] = Buffers(number, panel)

    if is_split_k:
        strip, scratch, writing = shape.strip_rows * columns * problem.accumulator_bytes, 0, 0
    else:
        strip = form.download_bytes(shape.strip_rows, columns)
        scratch = form.scratch_bytes(shape.strip_rows, shape.columns)
        writing = form.writer_bytes(shape.rows, shape.strip_rows, shape.columns)
        # A fused tile's parts are copied, and the last are stored while the next tile is drained.
        writing = shape.accumulators * (writing + WAITING_PARTS * strip) if shape.is_fused else writing
    upload_buffers, download_buffers, assembly, side_input = Buffers(0, 0), Buffers(0, 0), 0, 0
    if not traits.shares_host_memory:
        strip += 3 * ALIGNMENT
        upload_buffers = Buffers(
            _UPLOAD_BUFFERS, min(TUNING.max_upload_buffer_bytes, max(slot.nbytes for slot in slots.values()))
        )
        download_buffers = Buffers(_DOUBLE_BUFFERED, min(strip, TUNING.max_download_buffer_bytes))
        assembly = strip if strip > TUNING.max_download_buffer_bytes else 0
        side_input = 0 if is_split_k else form.side_input_bytes(shape.strip_rows, shape.columns)

    samples = _SAMPLE_BYTES * SAMPLES * (problem.extents[1] if shape.stationary else shape.depth)
    # A survey keeps a few float64 values for each line, and so does the panel that came before.
    samples += _SURVEY_BYTES * (shape.rows + shape.columns) if kernel.traits.inspection_passes else 0
    on_device = workspace + scratch + side_input + 2 * ALIGNMENT + _total(accumulators, *slots.values())
    on_host = windows + assembly + samples + writing + side_input + _total(upload_buffers, download_buffers)
    if traits.shares_host_memory:
        on_device = on_host = on_device + on_host
    return LaneMemory(
        accumulators,
        workspace,
        slots,
        upload_buffers,
        download_buffers,
        assembly,
        on_device,
        on_host,
        side_input,
        scratch,
        windows,
    )


def _total(*kinds: Buffers) -> int:
    return sum(number * nbytes for number, nbytes in kinds)


def headroom(nbytes: int) -> int:
    """Return what libraries may take beside so many bytes: BLAS's packing, allocators' rounding, stacks."""
    return min(nbytes // 14, 96_000_000)


def usable(budget: int) -> int:
    """Return the part of a budget that buffers may fill."""
    return budget - headroom(budget)


def smaller_shapes(problem: Problem, shape: LaneShape, chunks: Chunks) -> Iterator[LaneShape]:
    """`shape`, then ever smaller ones in which a lane can work through the same tiles part by part."""
    yield shape
    row_unit, column_unit = problem.form.tile_grid(chunks)
    while True:
        rows = min(shape.rows, round_up(max(ceil_div(shape.rows, 2), LEAST_SIDE), row_unit))
        columns = min(shape.columns, round_up(max(ceil_div(shape.columns, 2), LEAST_SIDE), column_unit))
        panels_dominate = 4 * shape.depth * (shape.rows + shape.columns) > shape.rows * shape.columns
        if shape.stationary:
            shape = shape._replace(stationary=None)
        elif problem.form.is_selective and shape.strip_rows > max(LEAST_SIDE, shape.rows // 16):
            shape = shape._replace(strip_rows=ceil_div(shape.strip_rows, 2))
        elif panels_dominate and shape.depth > 256 and not shape.is_fused:
            shape = shape._replace(depth=ceil_div(shape.depth, 2))
        elif rows < shape.rows and (shape.rows >= shape.columns or columns == shape.columns):
            shape = shape._replace(rows=rows, strip_rows=min(rows, shape.strip_rows))
        elif columns < shape.columns:
            shape = shape._replace(columns=columns)
        elif shape.accumulators > 1:
            shape = shape._replace(accumulators=1)
        elif shape.depth > LEAST_SIDE and not shape.is_fused:
            shape = shape._replace(depth=ceil_div(shape.depth, 2))
        else:
            return
        yield shape


def most_readers(machine: Machine) -> int:
    return min(_READERS, 2 * machine.cores)


def plan_readers(problem: Problem, machine: Machine) -> Readers:
    """Several reads at once keep a disk's queue full; decoding ones are bounded by cores and memory."""
    operands = (problem.a, problem.b)
    if all(operand.layout.is_zero_copy for operand in operands):
        return Readers(0, 1, 0)
    piece_bytes = _READ_BYTES
    if any(operand.layout.scratch_per_entry for operand in operands):
        piece_bytes = min(_READ_BYTES, max(machine.host_memory // 128, 1024))
    entries = max(1, piece_bytes // max(o.item_bytes + o.layout.scratch_per_entry // 4 for o in operands))
    scratch = max(
        max(entries, math.prod(operand.layout.chunk)) * operand.layout.scratch_per_entry
        for operand in operands
    )
    count = most_readers(machine)
    if scratch:
        count = max(1, min(count, machine.host_memory // 12 // scratch))
    return Readers(count, entries, count * scratch)
