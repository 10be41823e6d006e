"""Plan repeated passes over one matrix: the height of its bands, and how many stay on each GPU and the host.

A solver multiplies the same matrix by many thin *blocks* of vectors, one *band* of whole rows at a time. So
whatever memory the buffers leave is used to keep bands from one pass to the next. The bands are shared among
*lanes*, each of which is a pipeline on one device. A band that stays on its lane's GPU is *resident*.

A problem's `extents` are here the matrix's rows, the length of a row, and the vectors expected in a block.
"""

from dataclasses import dataclass

from blockmm.errors import BudgetError, HostBudgetError
from blockmm.planning.cost import Traffic, short_run_slowdown, stage_seconds, streaming_seconds
from blockmm.planning.layout import Scratch
from blockmm.planning.machine import Machine
from blockmm.planning.memory import LaneMemory, Readers, plan_readers, usable
from blockmm.planning.pass_memory import band_lane_memory, sample_bytes
from blockmm.planning.problem import Problem
from blockmm.util.geometry import ceil_div, round_up
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

BLOCK_COPY_BYTES = 64  # A caller may spend so much host memory on each entry of one band's product.
_BANDS_IN_MEMORY = (8, 16, 32, 64, 256)  # The sizes of band to try are a lane's memory divided by these.
_COST_SLACK = 1.05  # Larger bands are preferred even if they cost 5% more than the best plan.
_READER_MEMORY_FACTOR_IF_NOTHING_IS_KEPT = 5  # Readers take a twelfth of what they are offered.
_USUAL_PASSES = 20  # a guess at the number of passes, which share the cost of the first reading
# The bytes in one row of a block: at least one complex128, and a multiple of that.
_MIN_BLOCK_BYTES = 16
_MAX_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class PassPlan:
    """The bands and buffers for passes. The problem's A is the matrix, and its B stands for the blocks."""

    problem: Problem
    machine: Machine
    band_rows: int
    block_bytes: int  # in a row of the widest block that one pass can take
    lanes: tuple[LaneMemory, ...]
    resident_bands: tuple[int, ...]  # how many each lane may keep on its device
    host_rows: int  # So many leading rows may be kept in host memory.
    readers: Readers
    scratch: Scratch | None = None  # where the rows that are not kept are staged, if they are

    @property
    def unkept_rows(self) -> int:
        """The number of rows that are read again in every pass."""
        return max(0, self._non_resident_rows - self.host_rows)

    @property
    def unkept_bytes(self) -> int:
        return self.unkept_rows * self.problem.extents[1] * self.problem.a.item_bytes

    @property
    def _non_resident_rows(self) -> int:
        return max(0, self.problem.extents[0] - self.band_rows * sum(self.resident_bands))

    @property
    def uploaded_bytes(self) -> int:
        """The bytes that go to the devices again in every pass."""
        return self._non_resident_rows * self.problem.extents[1] * self.problem.a.item_bytes

    @property
    def slowdown(self) -> float:
        """How many times longer it takes to read the matrix in these bands than in its stored order."""
        operand = self.problem.a
        if operand.layout.medium == "memory" or self.band_rows >= self.problem.extents[0]:
            return 1.0
        if operand.layout.medium == "chunks":
            # A chunk that is taller than a band is decoded for each band that it reaches into.
            chunk_rows, _ = operand.stored(*operand.layout.chunk)
            return max(1.0, chunk_rows / self.band_rows)
        if operand.rows_follow_depth:
            return 1.0
        # The file is stored by columns, so a band is one short run from each of them.
        return short_run_slowdown(self.band_rows * operand.item_bytes)

    def reads_for(self, columns: int) -> int:
        """Return how many passes so many vectors take: a block that is too wide for the buffers is cut up."""
        return ceil_div(columns * self.problem.accumulator_bytes, self.block_bytes)

    def reading_seconds(self, rows: float) -> float:
        """Predict the time to read so many rows in these bands, once any scratch file is written."""
        nbytes = rows * self.problem.extents[1] * self.problem.a.item_bytes
        if self.scratch:
            return nbytes / self.scratch.read_rate
        return streaming_seconds(self.problem.a, round(nbytes * self.slowdown), self.machine)

    @property
    def overhead_seconds(self) -> float:
        """The time that Python spends on the bands of one pass, whatever their size."""
        return ceil_div(self.problem.extents[0], self.band_rows) * self.machine.fastest.traits.tile_overhead

    def seconds(self, columns: int) -> float:
        """Predict the time of Aᴴ (A V) for so many vectors, once the bands that can be kept have been.

        It is the longer of the time to read the bands that are not kept, and the lanes' time to upload those
        that are not resident and to multiply them all.
        """
        problem, machine = self.problem, self.machine
        rows, length, _ = problem.extents
        passes = self.reads_for(columns)
        reading = self.reading_seconds(passes * self.unkept_rows)
        uploaded_bytes = passes * self.uploaded_bytes
        overhead = passes * self.overhead_seconds

        # Each lane is as quick as its busiest stage, and takes bands in proportion to its speed. So time
        # the work as if all lanes were of one kind, and average those speeds by each kind's share of lanes.
        speed = 0.0
        for lane, share in machine.lane_kinds:
            # Each band is multiplied twice: by V, and then as Aᴴ by the outcome.
            both_ways = 2 * problem.kernel.step_seconds(rows, length, columns, lane)
            traffic = Traffic(
                uploaded_bytes=uploaded_bytes, multiply_seconds=both_ways, python_seconds=overhead
            )
            stages = stage_seconds(traffic, machine, lane)
            speed += share / max(stages.lane.values())
        on_lanes = 1 / speed
        if machine.is_synchronous and (problem.a.access.is_cached or problem.a.layout.medium != "file"):
            # A CPU copies and decodes with the cores that multiply, so the two cannot overlap.
            return on_lanes + reading
        return max(on_lanes, reading)


def plan_passes(problem: Problem, machine: Machine, keeps: bool) -> PassPlan:
    """Of the plans whose passes cost within 5% of the least, return the one with the largest bands.

    Large bands have less overhead, but their buffers take memory from what could be kept, so small ones can
    save reading. `keeps` says whether more than one pass is expected, so that bands are worth keeping at all.
    Raise a `BudgetError` if no plan fits.
    """
    plans = _plans_that_fit(problem, machine, keeps)
    if not plans:
        raise _budget_error(problem, machine)

    def cost(plan: PassPlan) -> float:
        """Predict the time of an average pass, without the arithmetic, which is the same in every plan."""
        rows, _, columns = problem.extents
        per_read = plan.reading_seconds(plan.unkept_rows) + plan.overhead_seconds
        per_read += plan.uploaded_bytes / sum(lane.link_rate for lane in machine.lanes)
        return plan.reads_for(columns) * per_read + plan.reading_seconds(rows / _USUAL_PASSES)

    least = min(map(cost, plans))
    return next(plan for plan in plans if cost(plan) <= _COST_SLACK * least)


def _plans_that_fit(problem: Problem, machine: Machine, keeps: bool) -> list[PassPlan]:
    """Return the plans that fit for each size of band, the largest first.

    Each size is tried with buffers that take the expected block whole, and with ones that need not.
    """
    lane_bytes = min(machine.host_memory // len(machine.lanes), *(lane.memory for lane in machine.lanes))
    is_on_cpu = machine.fastest.traits.shares_host_memory
    max_bytes = TUNING.max_band_bytes_on_cpu if is_on_cpu else TUNING.max_band_bytes
    sizes = {min(max_bytes, lane_bytes // count) for count in _BANDS_IN_MEMORY}
    plans = (
        _plan_with_bands(problem, machine, nbytes, min_columns, keeps)
        for nbytes in sorted(sizes, reverse=True)
        for min_columns in dict.fromkeys((problem.extents[2], 1))
    )
    return [plan for plan in plans if plan]


def _band_rows(problem: Problem, machine: Machine, max_band_bytes: int) -> int:
    """Return the height of near-equal bands, of which every lane gets the same number."""
    rows, length, columns = problem.extents
    operand = problem.a
    max_rows = min(
        max_band_bytes // (length * max(operand.item_bytes, operand.panel_bytes)),
        # The caller's copies of a band's product may take an eighth of the host's memory.
        machine.host_memory // 8 // (columns * BLOCK_COPY_BYTES),
    )
    band_count = round_up(ceil_div(rows, max(1, max_rows)), len(machine.lanes))
    band_rows = ceil_div(rows, band_count)
    # Bands of whole chunks decode nothing twice.
    chunk_rows, _ = operand.stored(*operand.layout.chunk)
    if chunk_rows <= max_rows:
        return max(chunk_rows, band_rows - band_rows % chunk_rows)
    return band_rows


def _plan_with_bands(
    problem: Problem, machine: Machine, max_band_bytes: int, min_columns: int, keeps: bool
) -> PassPlan | None:
    """Plan for bands of up to `max_band_bytes` and blocks of `min_columns` or more, or return None.

    The working buffers come first. What they leave of each GPU holds resident bands, and what they leave of
    the host holds further bands.
    """
    rows, length, _ = problem.extents
    operand = problem.a
    band_rows = _band_rows(problem, machine, max_band_bytes)
    # Where no bands are kept there is memory to spare, and larger reads decode up to twice as fast.
    memory_for_readers = machine.host_memory * (1 if keeps else _READER_MEMORY_FACTOR_IF_NOTHING_IS_KEPT)
    readers = plan_readers(problem, machine.with_host_memory(memory_for_readers))
    # A lane has two buffers of `length` rows, for the block and for its sum over bands, and two of
    # `band_rows` rows, for products of a band. Each row has `block_bytes`, which is chosen so that the four
    # together are no larger than a band, unless the block needs more. The workspace gets the same allowance.
    block_bytes = min(_MAX_BLOCK_BYTES, max_band_bytes // (2 * (band_rows + length)))
    min_block_bytes = round_up(min_columns * problem.accumulator_bytes, _MIN_BLOCK_BYTES)
    block_bytes = max(min_block_bytes, block_bytes - block_bytes % _MIN_BLOCK_BYTES)

    memories, resident_bands = [], []
    for lane in machine.lanes:
        memory = band_lane_memory(problem, lane, band_rows, block_bytes, max_band_bytes, min_columns)
        free_on_device = usable(lane.memory) - memory.device_bytes
        if free_on_device < 0:
            return None
        keeps_on_device = keeps and not lane.traits.shares_host_memory
        memories.append(memory)
        # A resident band takes as much as one of the buffers ("slots") into which bands of A are uploaded.
        resident_bands.append(free_on_device // memory.slots["a"].nbytes if keeps_on_device else 0)

    # The host keeps a few rows and columns of each kept band, by which that band's products are checked.
    samples = sample_bytes(problem, band_rows)
    resident_samples = min(sum(resident_bands), ceil_div(rows, band_rows)) * samples
    lane_bytes = sum(memory.host_bytes for memory in memories)
    free_on_host = usable(machine.host_memory) - readers.scratch_bytes - resident_samples - lane_bytes
    if free_on_host < 0:
        return None

    host_rows = 0
    if operand.layout.is_zero_copy:
        host_rows = rows  # They are in memory already.
    elif keeps:
        kept_band_bytes = band_rows * length * operand.item_bytes + samples
        host_rows = min(rows, free_on_host // kept_band_bytes * band_rows)
    return PassPlan(
        problem, machine, band_rows, block_bytes, tuple(memories), tuple(resident_bands), host_rows, readers
    )


def _budget_error(problem: Problem, machine: Machine) -> BudgetError:
    """Return the error for a matrix whose rows are too long, which names the budget and one that works."""
    length = problem.extents[1]
    for lane in machine.lanes:
        one_row = band_lane_memory(problem, lane, 1, _MIN_BLOCK_BYTES, max_workspace=0, min_columns=1)
        needed = 5 * one_row.device_bytes // 4  # The smallest bands that are tried may need a little more.
        if machine.has_own_budget(lane) and needed > lane.memory:
            return BudgetError(
                f"device_memory on {lane.name} is {format_bytes(lane.memory)}, which is too small for "
                f"rows of {length:,} entries: give {format_bytes(needed + 1, at_least=True)} or more"
            )
    # No device is too small, so the host is. Raise its budget by a sixteenth at a time until a plan fits.
    budget = max(1024, machine.host_memory)
    while budget < 1 << 60:
        budget += budget // 16
        if _plans_that_fit(problem, machine.with_host_memory(budget), keeps=False):
            break
    return HostBudgetError(budget, f" for rows of {length:,} entries")
