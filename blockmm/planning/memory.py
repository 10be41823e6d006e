"""Give the size of every buffer that a run in tiles needs.

The planner budgets by these numbers and the lanes allocate by them, which is why budgets hold.

A *lane* is a pipeline on one device. It sums a *tile* of C = A B in *steps* along k. Each step multiplies two
*panels*, the tile's *lines* (rows of A, or columns of B) over that part of k, which lie in buffers called
*slots*. The sums leave in *strips* of rows, which an *epilogue* turns into the *form* of result that a writer
stores. A *fused* tile is one step, and holds the sums of only one strip at a time. A *stationary* operand
keeps its panels for all of k on the device. A CPU lane may map a panel's stored rows, as a *window*.

A device's `pitch` is the multiple of bytes to which it pads each row. The small multiples of `ALIGNMENT` are
margins for aligning the tensors within a buffer.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from blockmm.planning.machine import Machine, Processor
from blockmm.planning.problem import Chunks, Problem
from blockmm.planning.schedules import LaneShape
from blockmm.util.geometry import SIDES, Side, ceil_div, round_up
from blockmm.util.tuning import TUNING

ALIGNMENT = 512  # Every tensor within a buffer starts at a multiple of so many bytes.
MIN_SIDE = 16  # No tile or step is made smaller than this to save memory.
SAMPLES = 3  # So many rows and columns of each tile are recomputed on the host, as a spot check.
WAITING_PARTS = 2  # A fused strip may leave two parts for the writer: one for its rows, one for its columns.

_SAMPLE_BYTES = 32  # for each sampled entry of both panels: its value and its magnitude, in float64
_STATISTICS_BYTES_PER_LINE = 64  # a few float64 values, for a panel and for the one before it
_DOUBLE_BUFFERED = 2
_UPLOAD_BUFFERS = 3
# Each read waits for a core, so a few large ones are quicker than many small ones.
_MAX_READERS = 8
_READ_BYTES = 16 << 20
# Libraries take memory of their own: one part in so many of a budget, up to a limit.
_HEADROOM_DIVISOR = 14
_MAX_HEADROOM_BYTES = 96_000_000


class Buffers(NamedTuple):
    """Several buffers of the same size."""

    number: int
    nbytes: int  # of each

    @property
    def total_bytes(self) -> int:
        return self.number * self.nbytes


class TransferBuffers(NamedTuple):
    """The host's buffers for moving data to a GPU and back. `LaneMemory` describes each."""

    upload: Buffers
    download: Buffers
    assembly: int

    @property
    def total_bytes(self) -> int:
        return self.upload.total_bytes + self.download.total_bytes + self.assembly


NO_TRANSFER_BUFFERS = TransferBuffers(Buffers(0, 0), Buffers(0, 0), 0)  # of a lane in host memory


class LaneMemory(NamedTuple):
    """The buffers of one lane, in bytes."""

    accumulators: Buffers  # on the device, for the sums of a tile or of a fused strip
    workspace: int  # on the device, for the kernel
    slots: dict[Side, Buffers]  # on the device, for the panels of each operand
    upload_buffers: Buffers  # pinned, for pieces of panels
    download_buffers: Buffers  # pinned, for strips or pieces of them
    assembly: int  # not pinned, for a strip that is too large for one download buffer
    # The two totals. For a lane in host memory, each of them counts everything.
    device_bytes: int
    host_bytes: int
    side_input: int = 0  # pinned, and again on the device: what the form's epilogue needs for a strip
    scratch: int = 0  # on the device: the most that the epilogue allocates for a strip
    windows: int = 0  # the part of `host_bytes` that is mapped from cached files


class Readers(NamedTuple):
    """The threads that fill the host cache."""

    threads: int
    entries: int  # in one read
    scratch_bytes: int  # that all of them together hold while they decode


def lane_memory(problem: Problem, shape: LaneShape, lane: Processor, is_split_k: bool = False) -> LaneMemory:
    """Size a lane's buffers. With `is_split_k` it delivers partial sums, and the host applies the form."""
    kernel, form, traits = problem.kernel, problem.form, lane.traits
    if shape.is_fused:
        accumulators = Buffers(
            1, _matrix_bytes(shape.strip_rows, shape.columns, problem.accumulator_bytes, lane)
        )
    else:
        tile_bytes = _matrix_bytes(shape.rows, shape.columns, problem.accumulator_bytes, lane)
        accumulators = Buffers(shape.accumulators, tile_bytes)
    # Sides that are multiples of the pitch need no padding in any type.
    padded_columns = round_up(shape.columns, traits.pitch)
    workspace = kernel.workspace_bytes(
        round_up(shape.rows, traits.pitch), round_up(shape.depth, traits.pitch), padded_columns, lane
    )
    slots = {side: _slots(problem, side, shape, lane) for side in SIDES}
    windows = problem.a.window_bytes(shape.rows, shape.depth) + problem.b.window_bytes(
        shape.columns, shape.depth
    )

    scratch = writer_bytes = 0
    scan = form.scan_bytes(shape.rows, shape.strip_rows, shape.columns)
    if is_split_k:
        strip_bytes = shape.strip_rows * padded_columns * problem.accumulator_bytes
    else:
        strip_bytes = max(form.download_bytes(shape.strip_rows, padded_columns), scan.download)
        scratch = form.scratch_bytes(shape.strip_rows, shape.columns) + scan.held
        writer_bytes = form.writer_bytes(shape.rows, shape.strip_rows, shape.columns)
        if shape.is_fused:
            # A fused tile's parts are copied, and its last are stored while the next tile is drained.
            # For a fused shape, `accumulators` is just the number of tiles in flight.
            writer_bytes = shape.accumulators * (writer_bytes + WAITING_PARTS * strip_bytes)

    transfer = NO_TRANSFER_BUFFERS
    side_input = 0
    if not traits.shares_host_memory:
        transfer = transfer_buffers(max(slots["a"].nbytes, slots["b"].nbytes), strip_bytes + 3 * ALIGNMENT)
        if not is_split_k:
            side_input = max(form.side_input_bytes(shape.strip_rows, shape.columns), scan.side_input)

    # The samples of a stationary operand are kept for all of k, as its panels are.
    sampled_depth = problem.extents[1] if shape.stationary else shape.depth
    checking_bytes = _SAMPLE_BYTES * SAMPLES * sampled_depth
    if kernel.traits.inspection_passes:
        checking_bytes += _STATISTICS_BYTES_PER_LINE * (shape.rows + shape.columns)

    device_bytes = accumulators.total_bytes + slots["a"].total_bytes + slots["b"].total_bytes
    device_bytes += workspace + scratch + side_input + 2 * ALIGNMENT
    host_bytes = windows + checking_bytes + writer_bytes + side_input + transfer.total_bytes
    if traits.shares_host_memory:
        # It is all one memory, so each total counts everything.
        device_bytes = host_bytes = device_bytes + host_bytes
    return LaneMemory(
        accumulators, workspace, slots, *transfer, device_bytes, host_bytes, side_input, scratch, windows
    )


def _slots(problem: Problem, side: Side, shape: LaneShape, lane: Processor) -> Buffers:
    """Size a device's buffers for the panels of one operand."""
    operand = problem.operand(side)
    lines = shape.rows if side == "a" else shape.columns
    nbytes = 0
    # A CPU needs no room for entries that it can multiply where they lie.
    if not (lane.traits.shares_host_memory and operand.is_usable_in_place):
        rows, columns = operand.stored(lines, shape.depth)
        # A panel may come with a float64 scale for each line.
        nbytes += _matrix_bytes(rows, columns, operand.panel_bytes, lane) + 8 * lines
    if operand.parameter_rows:
        # Each row of parameters has a float64 for each line, or for each position along k.
        nbytes += _matrix_bytes(operand.parameter_rows, max(lines, shape.depth), 8, lane)
    if shape.stationary == side:
        return Buffers(ceil_div(problem.extents[1], shape.depth), nbytes)
    # A GPU uploads one panel while it multiplies another. A synchronous lane, a CPU, does one at a time.
    return Buffers(1 if lane.traits.is_synchronous else _DOUBLE_BUFFERED, nbytes)


def _matrix_bytes(rows: int, columns: int, item_bytes: int, lane: Processor) -> int:
    """Return the size of a matrix with padded rows, and of a few scales or sampled entries that follow it."""
    return rows * round_up(columns * item_bytes, lane.traits.pitch) + 2 * ALIGNMENT


def transfer_buffers(upload_bytes: int, download_bytes: int) -> TransferBuffers:
    """Size a GPU lane's buffers for such transfers. Large ones go in pieces, so that little is pinned."""
    upload = Buffers(_UPLOAD_BUFFERS, min(upload_bytes, TUNING.max_upload_buffer_bytes))
    download = Buffers(_DOUBLE_BUFFERED, min(download_bytes, TUNING.max_download_buffer_bytes))
    return TransferBuffers(upload, download, download_bytes if download_bytes > download.nbytes else 0)


def headroom(nbytes: int) -> int:
    """Return what libraries may take beside so many bytes: BLAS's packing, allocators' rounding, stacks."""
    return min(nbytes // _HEADROOM_DIVISOR, _MAX_HEADROOM_BYTES)


def usable(budget: int) -> int:
    """Return the part of a budget that buffers may fill."""
    return budget - headroom(budget)


def budget_to_hold(nbytes: int) -> int:
    """Return a budget of which so many bytes are usable."""
    # This inverts `usable` but ignores the cap on headroom, so a large budget is more than enough.
    return nbytes * _HEADROOM_DIVISOR // (_HEADROOM_DIVISOR - 1) + 1


def smaller_shapes(problem: Problem, shape: LaneShape, chunks: Chunks) -> Iterator[LaneShape]:
    """Yield `shape`, and then ever smaller ones in which a lane can work through the same tiles in parts."""
    smaller: LaneShape | None = shape
    while smaller:
        yield smaller
        smaller = _next_smaller(problem, smaller, chunks)


def _next_smaller(problem: Problem, shape: LaneShape, chunks: Chunks) -> LaneShape | None:
    """Give up whatever costs the least speed for the memory that it frees. Return None if nothing is left.

    The order of the choices, and the numbers at which one gives way to the next, are heuristics.
    """
    if shape.stationary:
        return shape._replace(stationary=None)
    # A selective form keeps few entries, so its strips are not tied to stored chunks and can be thinner.
    if problem.form.is_selective and shape.strip_rows > max(MIN_SIDE, shape.rows // 16):
        return shape._replace(strip_rows=ceil_div(shape.strip_rows, 2))
    with_thinner_steps = shape._replace(depth=ceil_div(shape.depth, 2))
    # Two slots for each panel hold 2 × depth × (rows + columns) entries. They dominate at half of the tile's.
    panels_dominate = 4 * shape.depth * (shape.rows + shape.columns) > shape.rows * shape.columns
    if panels_dominate and shape.depth > 256 and not shape.is_fused:
        return with_thinner_steps

    # Halve the tile's longer side, if its parts can still be whole chunks.
    row_unit, column_unit = problem.form.tile_grid(chunks)
    rows = round_up(max(ceil_div(shape.rows, 2), MIN_SIDE), row_unit)
    columns = round_up(max(ceil_div(shape.columns, 2), MIN_SIDE), column_unit)
    can_halve_columns = columns < shape.columns
    if rows < shape.rows and (shape.rows >= shape.columns or not can_halve_columns):
        return shape._replace(rows=rows, strip_rows=min(rows, shape.strip_rows))
    if can_halve_columns:
        return shape._replace(columns=columns)

    if shape.accumulators > 1:
        return shape._replace(accumulators=1)
    return with_thinner_steps if shape.depth > MIN_SIDE and not shape.is_fused else None


def max_readers(machine: Machine) -> int:
    """Return the number of reader threads where memory does not limit it."""
    return min(_MAX_READERS, 2 * machine.cores)


def plan_readers(problem: Problem, machine: Machine) -> Readers:
    """Choose the number and the size of reads. Several at once keep a disk's queue full."""
    operands = problem.a, problem.b
    if all(operand.layout.is_zero_copy for operand in operands):
        return Readers(threads=0, entries=1, scratch_bytes=0)
    if not any(operand.layout.scratch_per_entry for operand in operands):
        entries = _READ_BYTES // max(operand.item_bytes for operand in operands)
        return Readers(max_readers(machine), entries, scratch_bytes=0)

    # Reads that decode hold memory of their own. They are made smaller and fewer, to keep all of that within
    # about a twelfth of the budget, but a read is never less than one chunk.
    # The divisors 128 and 4 are heuristics for the size of a read. The count of threads enforces the limit.
    read_bytes = min(_READ_BYTES, max(machine.host_memory // 128, 1024))
    entry_bytes = max(operand.item_bytes + operand.layout.scratch_per_entry // 4 for operand in operands)
    entries = max(1, read_bytes // entry_bytes)
    scratch_bytes = max(
        max(entries, math.prod(operand.layout.chunk)) * operand.layout.scratch_per_entry
        for operand in operands
    )
    threads = max(1, min(max_readers(machine), machine.host_memory // 12 // scratch_bytes))
    return Readers(threads, entries, threads * scratch_bytes)
