"""A bound on the score from a tile's sides alone, by which most tilings are ruled out without being timed."""

import math

from blockmm.planning.candidates import stationary_sides
from blockmm.planning.cost import (
    CONTENTION,
    MAPPING_RATE,
    cpu_tile_seconds,
    disk_seconds,
    preparing_seconds,
    small_chunk_penalty,
    touching_seconds,
    write_seconds,
)
from blockmm.planning.machine import Machine
from blockmm.planning.memory import usable
from blockmm.planning.problem import Problem
from blockmm.planning.reading import least_read_seconds
from blockmm.planning.schedules import patches
from blockmm.util.geometry import ceil_div


def floor_seconds(problem: Problem, machine: Machine) -> float:
    """With any amount of memory."""
    rows, depth, columns = problem.extents
    multiply = problem.kernel.step_seconds(rows, depth, columns, machine.fastest) / len(machine.lanes)
    read = least_read_seconds(problem, machine, (rows, columns), 1 << 62)
    disk = disk_seconds(problem, read, write_seconds(problem, machine))
    return max(multiply * problem.coverage.share, disk) + preparing_seconds(problem, machine)


def score_bound(problem: Problem, machine: Machine, tile_rows: int, tile_columns: int) -> float:
    """Return a score that no plan with such tiles beats: the best patch and depth, long runs, no waiting."""
    rows, _, columns = problem.extents
    lanes = len(machine.lanes)
    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    waves = problem.coverage.share * down * across / lanes
    # Unless its size is fixed, no chunk is larger than a tile.
    chunk_count = problem.form.chunk_count(rows, columns, problem.chunks or (tile_rows, tile_columns))

    if machine.fastest.traits.is_synchronous:
        stages, room = _cpu_stages(problem, machine, down, across, waves, chunk_count), machine.host_memory
    else:
        stages, room = _card_stages(problem, machine, down, across, waves)
    patch_sides = (
        (tile_rows * height, tile_columns * width) for height, width in patches(problem, lanes, down, across)
    )
    read = min(least_read_seconds(problem, machine, patch, room) for patch in patch_sides)
    write = write_seconds(problem, machine, chunk_count)

    on_lanes = max(stages.values())
    if waves > 1:
        # The last wave's write, and the part of a wave that a slow lane may hold up.
        slow_lane = stages["multiply"] * machine.fastest.traits.slow_lane_loss if lanes > 1 else 0
        on_lanes += (write + slow_lane) / (waves + 1)
    on_disk = disk_seconds(problem, read, write)
    holds_whole_tiles = not (problem.form.is_selective or problem.form.needs_vectors)
    if machine.fastest.traits.is_synchronous and holds_whole_tiles and waves > 1:
        # Each lane touches the sums of one tile. It then touches a second, or waits for every write.
        tile_bytes = tile_rows * tile_columns * problem.accumulator_bytes
        touching = touching_seconds(machine, lanes * tile_bytes)
        on_lanes += touching + min(touching, write * (waves - 1) / (waves + 1))
        on_disk = max(on_disk, touching + stages["multiply"] / math.ceil(waves) + write)
    seconds = max(on_lanes, on_disk)
    traffic = CONTENTION * (read + sum(stages.values()) + write)
    return seconds * (1 + small_chunk_penalty(problem, chunk_count)) + traffic


def _multiply_seconds(problem: Problem, machine: Machine, down: int, across: int) -> float:
    """Return the arithmetic of an average tile, when C has `down` by `across` of them."""
    rows, depth, columns = problem.extents
    return problem.kernel.step_seconds(rows // down, depth, columns // across, machine.fastest)


def _cpu_stages(
    problem: Problem, machine: Machine, down: int, across: int, waves: float, chunk_count: int
) -> dict[str, float]:
    """Return the least time of a CPU lane, all of whose work counts as its one stage."""
    (rows, depth, columns), traits = problem.extents, machine.fastest.traits
    loading = 0.0
    for operand, lines, parts, uses in ((problem.a, rows, down, across), (problem.b, columns, across, down)):
        if operand.access.is_cached and not problem.same_source:
            # A cached operand is either mapped for every tile that uses it, or copied once at least.
            nbytes = lines * depth * operand.item_bytes
            copying = nbytes / machine.copy_rate / machine.threads_per_lane
            # One stored row of a panel is enough to tell, unless the rows run along k.
            window = operand.window_bytes(ceil_div(lines, parts), depth if operand.rows_follow_depth else 1)
            if 0 < window * len(machine.lanes) <= usable(machine.host_memory):
                mapped_bytes = uses * nbytes * (1 if operand.rows_follow_depth else parts)
                loading += min(copying, mapped_bytes / MAPPING_RATE)
            else:
                loading += copying
    tiles = waves * len(machine.lanes)
    working = _multiply_seconds(problem, machine, down, across) + loading / (down * across)
    python = traits.tile_overhead + traits.step_overhead
    return {"multiply": waves * cpu_tile_seconds(machine, working, python, chunk_count / tiles)}


def _card_stages(
    problem: Problem, machine: Machine, down: int, across: int, waves: float
) -> tuple[dict[str, float], int]:
    """Return the least time of each stage of a GPU lane, and the most memory that could hold an operand."""
    rows, depth, columns = problem.extents
    lane, lanes = machine.fastest, len(machine.lanes)
    a_bytes, b_bytes = rows * depth * problem.a.panel_bytes, columns * depth * problem.b.panel_bytes
    uploaded = problem.coverage.share * (a_bytes * across + b_bytes * down)
    room = machine.host_memory
    for side in stationary_sides(problem, machine, down, across):
        stays, streams, parts = (a_bytes, b_bytes, down) if side == "a" else (b_bytes, a_bytes, across)
        if stays / parts < lane.memory:
            uploaded = min(uploaded, stays * ceil_div(lanes, parts) + streams * parts)
            room = max(room, lanes * lane.memory)
    copying = uploaded * (1 + problem.kernel.traits.inspection_passes) / (lanes * machine.lane_copy_rate)
    python = waves * lane.traits.tile_overhead
    stages = {
        "stage": max(copying + python, python * lanes),
        "upload": uploaded / min(machine.total_link_rate, lanes * lane.link_rate),
        "multiply": waves * _multiply_seconds(problem, machine, down, across),
    }
    return stages, room
