"""Give the size of every buffer that passes need, as `memory.py` does for tiles.

A pass multiplies a matrix, one *band* of whole rows at a time, by a thin *block* of vectors. It may go
forwards (A v), backwards (Aᴴ u), or both ways in one reading (Aᴴ A v). The bands are shared among
*lanes*, each a pipeline on one device, whose *slots* are buffers that are filled in turn.

A device's `pitch` is the multiple of bytes to which it pads each row. The small multiples of `ALIGNMENT` are
margins for aligning the tensors within a buffer.
"""

from blockmm.planning.machine import Processor
from blockmm.planning.memory import (
    ALIGNMENT,
    NO_TRANSFER_BUFFERS,
    SAMPLES,
    Buffers,
    LaneMemory,
    transfer_buffers,
)
from blockmm.planning.problem import WINDOW_EDGE_BYTES, KernelNeeds, Problem
from blockmm.util.geometry import Side, ceil_div, round_up

READS_AHEAD = 2  # So many bands are read ahead for each lane.
_LINES_PER_SAMPLE = 64  # A small band has fewer samples, so that checking it stays cheap.
_SAMPLED_BANDS_IN_FLIGHT = 4


def workspace_bytes(
    kernel: KernelNeeds, sum_bytes: int, widens: bool, rows: int, length: int, columns: int, lane: Processor
) -> int:
    """Return the workspace to multiply `rows` by `length` entries, or their transpose, by `columns` vectors.

    `widens` says that the rows must first be converted to the type of the sums, which have `sum_bytes` each.
    """
    rows, length, columns = (round_up(side, lane.traits.pitch) for side in (rows, length, columns))
    forwards = kernel.workspace_bytes(rows, length, columns, lane)
    backwards = kernel.workspace_bytes(length, rows, columns, lane)
    widened_entries = rows * length if widens else 0
    # These are copies of the block and of the band's product, and a few values for each vector.
    vector_entries = (2 * rows + length + 4) * columns
    return max(forwards, backwards) + (widened_entries + vector_entries) * sum_bytes + 8 * ALIGNMENT


def sample_bytes(problem: Problem, band_rows: int) -> int:
    """Return the size of the few rows and columns of a band by which its products are checked on the host."""
    length = problem.extents[1]
    sampled_rows = min(SAMPLES, ceil_div(band_rows, _LINES_PER_SAMPLE))
    sampled_columns = min(SAMPLES, ceil_div(length, _LINES_PER_SAMPLE))
    # Samples are widened to float64 or complex128. Twice the size of a sum is enough for either.
    double_precision_bytes = max(8, 2 * problem.accumulator_bytes)
    return (sampled_rows * length + sampled_columns * band_rows) * double_precision_bytes


def band_lane_memory(
    problem: Problem, lane: Processor, band_rows: int, block_bytes: int, max_workspace: int, min_columns: int
) -> LaneMemory:
    """Size a lane's buffers for such bands, and for a block with `block_bytes` in each of its rows.

    The slots of A hold bands, and those of B one band's product. One accumulator holds the block, and the
    other the sum over all the lane's bands. The workspace exceeds `max_workspace` only if a block of
    `min_columns` needs that.
    """
    operand, length, traits = problem.a, problem.extents[1], lane.traits
    band_bytes = _band_slot_bytes(problem, lane, band_rows)
    # A GPU uploads one band while it multiplies another. A synchronous lane, a CPU, does one at a time.
    slots: dict[Side, Buffers] = {
        "a": Buffers(1 if traits.is_synchronous else 2, band_bytes),
        "b": Buffers(2, band_rows * block_bytes + ALIGNMENT),
    }
    accumulators = Buffers(2, length * block_bytes + ALIGNMENT)

    def workspace_for(rows: int, columns: int) -> int:
        # The plan may be for float32, but a later block in float64 doubles what the kernel needs.
        return 2 * workspace_bytes(
            problem.kernel, problem.accumulator_bytes, True, rows, length, columns, lane
        )

    # With too little workspace for a whole band, the kernel takes it in parts, down to a single row.
    # A block has the most vectors if its entries are the smallest, of 4 bytes.
    for_whole_band = workspace_for(band_rows, block_bytes // 4)
    workspace = max(workspace_for(1, min_columns), min(for_whole_band, max_workspace))
    device_bytes = workspace + accumulators.total_bytes + slots["a"].total_bytes + slots["b"].total_bytes

    host_bytes = _SAMPLED_BANDS_IN_FLIGHT * sample_bytes(problem, band_rows)
    if not operand.layout.is_zero_copy:
        host_bytes += READS_AHEAD * band_rows * length * operand.item_bytes
        # Mapping a band from its file may bring in a huge page at each end.
        host_bytes += WINDOW_EDGE_BYTES if operand.access.can_be_mapped else 0

    if traits.shares_host_memory:
        transfer = NO_TRANSFER_BUFFERS
        # It is all one memory, so each total counts everything.
        device_bytes = host_bytes = device_bytes + host_bytes
    else:
        vectors_bytes = max(band_rows, length) * block_bytes + 3 * ALIGNMENT
        transfer = transfer_buffers(max(band_bytes, vectors_bytes), vectors_bytes)
        host_bytes += transfer.total_bytes
    return LaneMemory(accumulators, workspace, slots, *transfer, device_bytes, host_bytes)


def _band_slot_bytes(problem: Problem, lane: Processor, band_rows: int) -> int:
    """Return the size of a device's buffer for one band. A CPU may need no copy of the band's entries."""
    operand, length = problem.a, problem.extents[1]
    nbytes = 4 * ALIGNMENT
    if not (lane.traits.shares_host_memory and operand.is_usable_in_place):
        rows, columns = operand.stored(band_rows, length)
        # A band may come with a float64 scale for each of its rows.
        nbytes += rows * round_up(columns * operand.panel_bytes, lane.traits.pitch) + 8 * band_rows
    # Each row of parameters has a float64 for each row of the band, or for each column.
    nbytes += operand.parameter_rows * round_up(8 * max(band_rows, length), lane.traits.pitch)
    return nbytes
