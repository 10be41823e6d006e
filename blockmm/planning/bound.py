"""Give quick lower bounds on times and scores, so that the search can skip most plans without timing them.

Each bound counts the least traffic that a family of plans can have, and has `cost.py` price it. A bound that
was too high would hide the best plan, so the tests compare each with the estimates that it stands for.

A plan's *score* is its time plus penalties. C = A B is cut into `down` by `across` *tiles*, each computed by
a *lane*, a pipeline on one device. A *wave* is one tile for each lane. A *line* is a row of A or a column of
B. A *patch* is a group of tiles that share what is read. In a *sweep* of patches, the *outer* operand's lines
stay the same while all of the *inner* one's go by. A *window* is the whole stored rows that a CPU lane maps
from a file in place of reading them. `coverage.share` is the part of C that is computed: all, or a half.
"""

import math
from collections.abc import Container
from typing import NamedTuple

from blockmm.planning.candidates import stationary_sides
from blockmm.planning.cost import (
    Traffic,
    arithmetic_seconds,
    disk_seconds,
    page_fault_seconds,
    preparing_seconds,
    stage_seconds,
    streaming_seconds,
)
from blockmm.planning.estimate import CONTENTION, MAX_PARALLEL_COPIES, penalties, small_chunk_penalty
from blockmm.planning.lane_time import LaneTimes
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import usable
from blockmm.planning.problem import Chunks, Problem
from blockmm.planning.schedules import Schedule, patches
from blockmm.util.geometry import Side, ceil_div

_UNLIMITED_BYTES = 1 << 62


def floor_seconds(problem: Problem, machine: Machine) -> float:
    """Return the time that a product would take with unlimited memory and no overheads."""
    rows, _, columns = problem.extents
    multiply = arithmetic_seconds(problem, machine) * problem.coverage.share
    unlimited = Bounds(problem, machine.with_host_memory(_UNLIMITED_BYTES))
    read = unlimited.min_read_seconds(rows, columns, _UNLIMITED_BYTES)
    result = Traffic(written_bytes=problem.result_bytes, is_written_to_disk=problem.form.on_disk)
    write = stage_seconds(result, machine, machine.fastest).write
    return max(multiply, disk_seconds(problem, read, write)) + preparing_seconds(problem, machine)


def max_read_seconds(schedule: Schedule, lanes: LaneTimes, score: float) -> float:
    """Return the time for reading at which a schedule can no longer get under `score`.

    This solves the score of `estimate` for the time of reading, on each of its two paths, supposing that the
    lanes never wait for a block.
    """
    on_lanes = lanes.before + lanes.busy + lanes.after
    # With r seconds of reading, the score is at least the longer path, plus CONTENTION × (r + the other
    # stages), plus the penalties. `left` is what remains of it for the path and for CONTENTION × r.
    left = score - CONTENTION * sum(lanes.stages.values()) - sum(penalties(schedule, on_lanes).values())
    # On the lanes' path, reading counts only as contention. On the disk's path it also counts in full.
    by_lanes = (left - on_lanes - lanes.slow_lane) / CONTENTION
    # Beside r, that path has one step's way through a lane, and the writes if they share the disk.
    on_disk = lanes.step_latency + (lanes.stages["write"] if schedule.problem.reads_from_disk else 0)
    by_disk = (left - on_disk) / (1 + CONTENTION)
    return min(by_lanes, by_disk)


class _OnePass(NamedTuple):
    """Reading an operand once at its best rate."""

    side: Side
    lines: int
    patch_lines: int
    patches: int  # into which its lines are cut
    nbytes: int  # 0 if lanes might take zero-copy views of it
    seconds: float


class _Fetching(NamedTuple):
    """How CPU lanes can fetch an operand from the page cache: copy it once, or map it for each use."""

    copied_bytes: float
    mapped_bytes_per_use: float = 0
    break_even_uses: float = 0  # Mapping is the quicker way for fewer uses than this.


class Bounds:
    """The lower bounds for one problem on one machine.

    The search asks about hundreds of tiles that combine a few dozen heights and widths. So whatever depends
    on one side alone is remembered.
    """

    def __init__(self, problem: Problem, machine: Machine) -> None:
        self._problem = problem
        self._machine = machine
        self._is_all_cpu = all(lane.traits.is_synchronous for lane in machine.lanes)
        self._passes: dict[tuple[Side, int], _OnePass] = {}
        self._fetchings: dict[tuple[Side, int], _Fetching] = {}

    def min_score(self, tile_rows: int, tile_columns: int, chunks: Chunks | None = None) -> float:
        """Return a score that no plan with such tiles gets under, with the best patch, depth and reading.

        Without the result's `chunks`, this supposes the fewest possible: one for each tile.
        """
        problem, machine = self._problem, self._machine
        rows, _, columns = problem.extents
        lanes = len(machine.lanes)
        down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
        waves = problem.coverage.share * down * across / lanes
        chunks = chunks or problem.chunks or (tile_rows, tile_columns)
        chunk_count = problem.form.chunk_count(rows, columns, chunks)
        uploaded_bytes, stationary = self._min_upload(down, across)

        # Each kind of lane is at best as quick as its busiest stage, and their speeds add up.
        speed = write = 0.0
        multiply = all_lane_stages = math.inf
        for lane, share in machine.lane_kinds:
            traffic = self._min_traffic(lane, down, across, uploaded_bytes, chunk_count)
            seconds = stage_seconds(traffic, machine, lane)
            speed += share / max(seconds.lane.values())
            multiply = min(multiply, seconds.lane["multiply"])
            all_lane_stages = min(all_lane_stages, sum(seconds.lane.values()))
            write = seconds.write
        on_lanes = 1 / speed
        read = math.inf
        for height, width in patches(problem.coverage, lanes, down, across):
            patch = tile_rows * height, tile_columns * width
            read = min(read, self.min_read_seconds(*patch, machine.host_memory, stationary))
        on_disk = disk_seconds(problem, read, write)

        if waves > 1:
            # The last wave is written after its steps, and a slow lane may hold up a part of that wave.
            slow_lane = multiply * machine.fastest.traits.slow_lane_loss if lanes > 1 else 0
            # `waves` is a fraction here, so dividing by waves + 1 errs on the low side.
            on_lanes += (write + slow_lane) / (waves + 1)
            holds_whole_tiles = not (problem.form.is_selective or problem.form.needs_vectors)
            if self._is_all_cpu and holds_whole_tiles:
                # The first touch of new memory costs page faults.
                # Each lane touches the sums of one tile. It then touches a second, or waits for every write.
                sums_bytes = lanes * tile_rows * tile_columns * problem.accumulator_bytes
                touching = page_fault_seconds(sums_bytes, lanes)
                on_lanes += touching + min(touching, write * (waves - 1) / (waves + 1))
                # Nothing can be written until the first tile is complete.
                on_disk = max(on_disk, touching + multiply / math.ceil(waves) + write)

        contention = CONTENTION * (read + all_lane_stages + write)
        return max(on_lanes, on_disk) * (1 + small_chunk_penalty(problem, chunk_count)) + contention

    def min_read_seconds(
        self, patch_rows: int, patch_columns: int, cache_bytes: int, stationary: Container[Side | None] = ()
    ) -> float:
        """Return a time that no reading gets under, for such patches and with a cache of this size.

        `stationary` has the operands that might stay on the devices.
        """
        problem = self._problem
        a, b = self._one_pass("a", patch_rows), self._one_pass("b", patch_columns)
        if not (a.seconds or b.seconds):
            return 0.0
        # Either operand could be the outer one, so take the better order.
        least = math.inf
        for outer, inner in ((a, b), (b, a)):
            # Each operand is supposed to have the whole cache. The inner one keeps its last lines there.
            seconds = self._seconds_keeping(inner, cache_bytes, outer.patches)
            if outer.side in stationary or outer.nbytes / outer.patches <= cache_bytes:
                seconds += outer.seconds  # Its lines can stay for their sweep, so each is read once.
            else:
                # It can keep lines only in blocks that it shares with the inner operand.
                seconds += self._seconds_keeping(
                    outer, cache_bytes if problem.same_source else 0, inner.patches
                )
            least = min(least, seconds)
        # Where blocks serve as both A and B, the inner operand finds each line once among the outer one's.
        return least - min(a.seconds, b.seconds) if problem.same_source else least

    def _seconds_keeping(self, one_pass: _OnePass, kept_bytes: int, partner_patches: int) -> float:
        """Return the time to read an operand's last `kept_bytes` once, and the rest for each patch.

        The other operand's lines are cut into `partner_patches`, each of which meets this one's lines anew.
        """
        side, lines, patch_lines, _, nbytes, seconds = one_pass
        if nbytes <= kept_bytes:
            return seconds
        unkept_lines = lines * (nbytes - kept_bytes) // nbytes
        uses = self._problem.coverage.line_uses(side, unkept_lines, patch_lines, partner_patches)
        return seconds * (lines - unkept_lines + uses) / lines

    def _one_pass(self, side: Side, patch_lines: int) -> _OnePass:
        """Return `_least_for_one_pass`, which is computed once for each side and size of patch."""
        if (side, patch_lines) not in self._passes:
            self._passes[side, patch_lines] = _least_for_one_pass(
                self._problem, self._machine, side, patch_lines
            )
        return self._passes[side, patch_lines]

    def _min_upload(self, down: int, across: int) -> tuple[float, list[Side]]:
        """Return the least bytes that GPUs upload for so many tiles, and the operands that could stay."""
        problem, machine = self._problem, self._machine
        if self._is_all_cpu:
            return 0, []
        rows, depth, columns = problem.extents
        a_bytes = rows * depth * problem.a.panel_bytes
        b_bytes = columns * depth * problem.b.panel_bytes
        # If nothing stays, A is uploaded once for each column of tiles, and B once for each row.
        uploaded_bytes = problem.coverage.share * (a_bytes * across + b_bytes * down)
        stationary = []
        for side in stationary_sides(problem, machine, down, across):
            staying_bytes, streamed_bytes = (a_bytes, b_bytes) if side == "a" else (b_bytes, a_bytes)
            parts = down if side == "a" else across
            if staying_bytes / parts < machine.roomiest.memory:
                # Each part goes once to every lane that holds it, and the other operand passes every part.
                copies = ceil_div(len(machine.lanes), parts)
                uploaded_bytes = min(uploaded_bytes, staying_bytes * copies + streamed_bytes * parts)
                stationary.append(side)
        return uploaded_bytes, stationary

    def _min_traffic(
        self, lane: Processor, down: int, across: int, uploaded_bytes: float, chunk_count: int
    ) -> Traffic:
        """Return the least traffic of lanes like `lane`, which is that of tiles that are one step each."""
        problem, traits = self._problem, lane.traits
        rows, depth, columns = problem.extents
        tiles = problem.coverage.share * down * across
        python_seconds = traits.tile_overhead
        copied_bytes = mapped_bytes = 0.0
        if traits.is_synchronous:
            # A CPU uploads nothing. It fetches each cached operand in the cheaper of two ways.
            python_seconds += traits.step_overhead
            if self._is_all_cpu and not problem.same_source:
                for fetching, uses in (
                    (self._fetching("a", down), across),
                    (self._fetching("b", across), down),
                ):
                    if uses < fetching.break_even_uses:
                        mapped_bytes += uses * fetching.mapped_bytes_per_use
                    else:
                        copied_bytes += fetching.copied_bytes
        else:
            # What a GPU uploads is first copied to pinned memory. Inspecting it counts as further copies.
            copied_bytes = uploaded_bytes * (1 + problem.kernel.traits.inspection_passes)
        return Traffic(
            copied_bytes=copied_bytes,
            mapped_bytes=mapped_bytes,
            uploaded_bytes=uploaded_bytes,
            multiply_seconds=tiles
            * problem.kernel.step_seconds(rows // down, depth, columns // across, lane),
            python_seconds=tiles * python_seconds,
            written_bytes=problem.result_bytes,
            is_written_to_disk=problem.form.on_disk,
            chunk_count=chunk_count,
        )

    def _fetching(self, side: Side, parts: int) -> _Fetching:
        """Return `_ways_to_fetch`, which is computed once for each side and number of parts."""
        if (side, parts) not in self._fetchings:
            self._fetchings[side, parts] = _ways_to_fetch(self._problem, self._machine, side, parts)
        return self._fetchings[side, parts]


def _least_for_one_pass(problem: Problem, machine: Machine, side: Side, patch_lines: int) -> _OnePass:
    """Count and time the least that must be read of an operand, if a patch has so many of its lines."""
    operand, lines, depth = problem.operand(side), problem.lines(side), problem.extents[1]
    # Find the smallest window that could serve such a patch, or 0 if it cannot be mapped. If stored rows run
    # along k, that has one lane's share of the lines. Otherwise it is one stored row.
    if operand.rows_follow_depth:
        window_bytes = operand.window_bytes(ceil_div(patch_lines, len(machine.lanes)), depth)
    else:
        window_bytes = operand.window_bytes(patch_lines, 1)
    may_be_viewed = operand.layout.is_zero_copy or 0 < window_bytes <= usable(machine.host_memory)
    nbytes = 0 if may_be_viewed else lines * depth * operand.item_bytes
    seconds = streaming_seconds(operand, nbytes, machine)
    return _OnePass(side, lines, patch_lines, ceil_div(lines, patch_lines), nbytes, seconds)


def _ways_to_fetch(problem: Problem, machine: Machine, side: Side, parts: int) -> _Fetching:
    """Count what CPU lanes must copy or map of an operand whose lines are cut into so many parts."""
    operand, lines, depth = problem.operand(side), problem.lines(side), problem.extents[1]
    if not operand.access.is_cached:
        return _Fetching(copied_bytes=0)
    nbytes = problem.coverage.share * lines * depth * operand.item_bytes
    # Several threads copy at once, though only a few of them gain anything on a single lane.
    threads = min(machine.cores, MAX_PARALLEL_COPIES) if len(machine.lanes) == 1 else machine.threads_per_lane
    copied_bytes = nbytes / threads
    # One stored row of a panel is enough to tell, unless the rows run along k.
    window_bytes = operand.window_bytes(ceil_div(lines, parts), depth if operand.rows_follow_depth else 1)
    if not 0 < window_bytes * len(machine.lanes) <= usable(machine.host_memory):
        return _Fetching(copied_bytes)
    # Windows hold whole stored rows. If those run across the parts, every part maps all of the operand.
    mapped_bytes = nbytes * (1 if operand.rows_follow_depth else parts)
    copying = stage_seconds(Traffic(copied_bytes=copied_bytes), machine, machine.fastest)
    mapping = stage_seconds(Traffic(mapped_bytes=mapped_bytes), machine, machine.fastest)
    # All of a CPU lane's time is under "multiply". One copy costs as much as this ratio of mappings.
    return _Fetching(copied_bytes, mapped_bytes, copying.lane["multiply"] / mapping.lane["multiply"])
