"""Passes over a matrix in bands of whole rows: the bands' height, every buffer, and what is kept where."""

import math
from dataclasses import dataclass, replace

from blockmm.errors import BudgetError, HostBudgetError
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import (
    ALIGNMENT,
    SAMPLES,
    Buffers,
    LaneMemory,
    Readers,
    plan_readers,
    usable,
)
from blockmm.planning.problem import KernelNeeds, Problem
from blockmm.planning.reading import best_rate, run_rate
from blockmm.util.geometry import ceil_div, round_up
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

READS_AHEAD = 2  # bands, for each lane
BLOCK_COPY_BYTES = 64  # that a caller may spend on each entry of one band's product
_BAND_SHARES = (8, 16, 32, 64, 256)  # of a lane's memory
_READING_SLACK = 1.05  # larger bands are worth reading this much more
_USUAL_PASSES = 20  # over which the first reading is spread
_WIDEST_ENTRY, _WIDEST_BLOCK = 16, 4096  # bytes: of a complex128, and of a block's row
_WINDOW_EDGES = 4 << 20


@dataclass(frozen=True)
class PassPlan:
    """The problem's A is the matrix, and its B stands for the blocks."""

    problem: Problem
    machine: Machine
    band_rows: int
    block_bytes: int  # in a row of the widest block that one pass takes
    lanes: tuple[LaneMemory, ...]
    resident_bands: tuple[int, ...]  # that each lane may keep on its device
    host_rows: int  # the leading ones, which may be kept in host memory
    readers: Readers

    @property
    def unkept_rows(self) -> int:
        return max(0, self.problem.extents[0] - self.host_rows - self.band_rows * sum(self.resident_bands))

    @property
    def slowdown(self) -> float:
        """Of reading in these bands, against reading in stored order."""
        operand = self.problem.a
        if operand.layout.medium == "memory" or self.band_rows >= self.problem.extents[0]:
            return 1.0
        if operand.layout.medium == "chunks":
            return max(1.0, operand.stored(*operand.layout.chunk)[0] / self.band_rows)
        if operand.rows_follow_depth:
            return 1.0
        return Machine.disk_rate / run_rate(self.band_rows * operand.item_bytes, Machine.disk_rate)

    def seconds(self, columns: int) -> float:
        """Of a fused pass, once what can be kept has been."""
        problem, machine = self.problem, self.machine
        rows, length, _ = problem.extents
        row_bytes = length * problem.a.item_bytes
        rate = sum(1 / problem.kernel.step_seconds(rows, length, columns, lane) for lane in machine.lanes)
        links = min(machine.total_link_rate, sum(lane.link_rate for lane in machine.lanes))
        uploaded = max(0, rows - self.band_rows * sum(self.resident_bands)) * row_bytes
        read = self.unkept_rows * row_bytes * self.slowdown / best_rate(problem.a, machine)
        rounds = ceil_div(columns * problem.accumulator_bytes, self.block_bytes)
        if machine.fastest.traits.is_synchronous and problem.a.access.is_cached:
            return 2 / rate + rounds * read  # mapping and copying take the product's cores
        return max(2 / rate, rounds * uploaded / links, rounds * read)


def workspace_bytes(
    kernel: KernelNeeds, sum_bytes: int, widens: bool, rows: int, length: int, columns: int, lane: Processor
) -> int:
    """To multiply so many rows, or their transpose, by a block. `widens` if they must be converted first."""
    rows, length, columns = (round_up(side, lane.traits.pitch) for side in (rows, length, columns))
    steps = (kernel.workspace_bytes(*sides, columns, lane) for sides in ((rows, length), (length, rows)))
    widened = rows * length if widens else 0
    return max(steps) + (widened + (2 * rows + length + 4) * columns) * sum_bytes + 8 * ALIGNMENT


def plan_passes(problem: Problem, machine: Machine, keeps: bool) -> PassPlan:
    """Buffers take room from what could be kept, so bands are small only where that saves reading."""
    plans = _plans(problem, machine, keeps)
    if not plans:
        raise _too_small(problem, machine)

    def reading(plan: PassPlan) -> float:
        return (plan.unkept_rows + problem.extents[0] / _USUAL_PASSES) * plan.slowdown

    return next(plan for plan in plans if reading(plan) <= _READING_SLACK * min(map(reading, plans)))


def _plans(problem: Problem, machine: Machine, keeps: bool) -> list[PassPlan]:
    memory = min(machine.host_memory // len(machine.lanes), *(lane.memory for lane in machine.lanes))
    largest = (
        TUNING.max_band_bytes_on_cpu if machine.fastest.traits.shares_host_memory else TUNING.max_band_bytes
    )
    sizes = dict.fromkeys(min(largest, memory // share) for share in _BAND_SHARES)
    return [plan for nbytes in sizes if (plan := _with_bands(problem, machine, nbytes, keeps))]


def _band_rows(problem: Problem, machine: Machine, nbytes: int) -> int:
    (height, length, columns), operand = problem.extents, problem.a
    most = min(
        nbytes // (length * max(operand.item_bytes, operand.panel_bytes)),
        machine.host_memory // 8 // (columns * BLOCK_COPY_BYTES),
    )
    rows = ceil_div(height, round_up(ceil_div(height, max(1, most)), len(machine.lanes)))
    chunk = operand.stored(*operand.layout.chunk)[0]
    return max(chunk, rows - rows % chunk) if chunk <= most else rows


def _with_bands(problem: Problem, machine: Machine, nbytes: int, keeps: bool) -> PassPlan | None:
    (height, length, _), operand = problem.extents, problem.a
    rows, readers = _band_rows(problem, machine, nbytes), plan_readers(problem, machine)
    block_bytes = min(_WIDEST_BLOCK, nbytes // (2 * (rows + length)))
    block_bytes = max(_WIDEST_ENTRY, block_bytes - block_bytes % _WIDEST_ENTRY)
    lanes = tuple(_lane_memory(problem, lane, rows, block_bytes, nbytes) for lane in machine.lanes)
    rooms = [usable(lane.memory) - own.device_bytes for lane, own in zip(machine.lanes, lanes, strict=True)]
    resident = tuple(
        room // own.slots["a"].nbytes if keeps and not lane.traits.shares_host_memory else 0
        for lane, own, room in zip(machine.lanes, lanes, rooms, strict=True)
    )
    # The host keeps a few lines of each resident band, by which its products are checked.
    sampled = min(sum(resident), ceil_div(height, rows)) * _sample_bytes(problem, rows)
    room = (
        usable(machine.host_memory) - readers.scratch_bytes - sampled - sum(own.host_bytes for own in lanes)
    )
    if min(room, *rooms) < 0:
        return None
    band_bytes = rows * length * operand.item_bytes + _sample_bytes(problem, rows)
    host_rows = room // band_bytes * rows if keeps else 0
    host_rows = height if operand.layout.is_zero_copy else min(height, host_rows)
    return PassPlan(problem, machine, rows, block_bytes, lanes, resident, host_rows, readers)


def _sample_bytes(problem: Problem, rows: int) -> int:
    length = problem.extents[1]
    entries = sum(
        min(SAMPLES, ceil_div(count, 64)) * size for count, size in ((rows, length), (length, rows))
    )
    return entries * max(8, 2 * problem.accumulator_bytes)


def _lane_memory(problem: Problem, lane: Processor, rows: int, block_bytes: int, nbytes: int) -> LaneMemory:
    """The accumulators hold a block and the sums over all bands; the slots of B, one band's product."""
    operand, length, traits = problem.a, problem.extents[1], lane.traits
    down, across = operand.stored(rows, length)
    is_borrowed = traits.shares_host_memory and operand.is_usable_in_place
    band = 0 if is_borrowed else down * round_up(across * operand.panel_bytes, traits.pitch) + 8 * rows
    band += 4 * ALIGNMENT + (16 * max(rows, length) if operand.has_parameters else 0)
    slots = {
        "a": Buffers(1 if traits.is_synchronous else 2, band),
        "b": Buffers(2, rows * block_bytes + ALIGNMENT),
    }
    accumulators = Buffers(2, length * block_bytes + ALIGNMENT)
    # A block in float64 doubles what the kernel needs.
    least, most = (
        2 * workspace_bytes(problem.kernel, problem.accumulator_bytes, True, count, length, columns, lane)
        for count, columns in ((1, 1), (rows, block_bytes // 4))
    )
    workspace = max(least, min(most, nbytes))
    on_device = workspace + sum(math.prod(each) for each in (accumulators, *slots.values()))

    on_host = 4 * _sample_bytes(problem, rows)
    if not operand.layout.is_zero_copy:
        on_host += READS_AHEAD * rows * length * operand.item_bytes
        on_host += _WINDOW_EDGES if operand.access.can_be_mapped else 0
    upload_buffers, download_buffers, assembly = Buffers(0, 0), Buffers(0, 0), 0
    if traits.shares_host_memory:
        on_device = on_host = on_device + on_host
    else:
        block = max(rows, length) * block_bytes + 3 * ALIGNMENT
        upload_buffers = Buffers(3, min(TUNING.max_upload_buffer_bytes, max(band, block)))
        download_buffers = Buffers(2, min(TUNING.max_download_buffer_bytes, block))
        assembly = block if block > TUNING.max_download_buffer_bytes else 0
        on_host += assembly + math.prod(upload_buffers) + math.prod(download_buffers)
    return LaneMemory(
        accumulators,
        workspace,
        {"a": slots["a"], "b": slots["b"]},
        upload_buffers,
        download_buffers,
        assembly,
        on_device,
        on_host,
    )


def _too_small(problem: Problem, machine: Machine) -> BudgetError:
    for lane in machine.lanes:
        needed = _lane_memory(problem, lane, 1, _WIDEST_ENTRY, 0).device_bytes
        has_own_budget = not lane.traits.shares_host_memory or lane.memory < machine.host_memory
        if has_own_budget and 5 * needed // 4 > lane.memory:
            return BudgetError(
                f"device_memory on {lane.name} is {format_bytes(lane.memory)}, which is too small for "
                f"rows of {problem.extents[1]:,} entries: "
                f"give {format_bytes(5 * needed // 4 + 1, at_least=True)} or more"
            )
    least = max(1024, machine.host_memory)
    while least < 1 << 60:
        least += least // 16
        lanes = (
            replace(lane, memory=least) if lane.traits.shares_host_memory else lane for lane in machine.lanes
        )
        if _plans(problem, replace(machine, host_memory=least, lanes=tuple(lanes)), keeps=False):
            break
    return HostBudgetError(least, f" for rows of {problem.extents[1]:,} entries")
