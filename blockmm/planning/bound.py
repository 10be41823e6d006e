"""A bound on the score from a tile's sides alone, by which most tilings are ruled out without being timed."""

from blockmm.geometry import ceil_div
from blockmm.planning.candidates import stationary_sides
from blockmm.planning.machine import Machine
from blockmm.planning.problem import Problem
from blockmm.planning.reading import least_read_seconds
from blockmm.planning.schedules import patches
from blockmm.planning.timing import (
    CONTENTION,
    disk_seconds,
    preparing_seconds,
    write_seconds,
)


def floor_seconds(problem: Problem, machine: Machine) -> float:
    """With any amount of memory."""
    rows, depth, columns = problem.extents
    multiply = problem.kernel.step_seconds(rows, depth, columns, machine.fastest) / len(machine.lanes)
    read = least_read_seconds(problem, machine, (rows, columns), 1 << 62)
    disk = disk_seconds(problem, read, write_seconds(problem, machine))
    return max(multiply / (2 if problem.triangle else 1), disk) + preparing_seconds(problem, machine)


def score_bound(problem: Problem, machine: Machine, tile_rows: int, tile_columns: int) -> float:
    """Optimistic: it supposes the best patch and depth, long runs, and no waiting."""
    rows, depth, columns = problem.extents
    kernel, lane, lanes = problem.kernel, machine.fastest, len(machine.lanes)
    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    share = 0.5 if problem.triangle else 1
    waves = share * down * across / lanes
    multiply = waves * kernel.step_seconds(rows // down, depth, columns // across, lane)

    a_bytes, b_bytes = rows * depth * problem.a.panel_bytes, columns * depth * problem.b.panel_bytes
    uploaded, room = share * (a_bytes * across + b_bytes * down), machine.host_memory
    for side in stationary_sides(problem, machine, down, across):
        stays, streams, parts = (a_bytes, b_bytes, down) if side == "a" else (b_bytes, a_bytes, across)
        if stays / parts < lane.memory:
            uploaded = min(uploaded, stays * ceil_div(lanes, parts) + streams * parts)
            room = max(room, lanes * lane.memory)
    if lane.traits.shares_host_memory:
        uploaded = 0
    stage = (
        uploaded * (1 + kernel.survey_passes) / (lanes * machine.lane_copy_rate)
        + waves * lane.traits.tile_overhead
    )
    stage = max(stage, waves * lanes * lane.traits.tile_overhead)
    upload = uploaded / min(machine.total_link_rate, lanes * lane.link_rate)

    sides = (
        (tile_rows * height, tile_columns * width) for height, width in patches(problem, lanes, down, across)
    )
    read = min(least_read_seconds(problem, machine, patch, room) for patch in sides)
    write = write_seconds(problem, machine)
    on_lanes = max(multiply, stage, upload)
    if waves > 1:
        # The last wave's write, and half of a wave that a slow lane may hold up.
        on_lanes += (write + (multiply / 2 if lanes > 1 else 0)) / (waves + 1)
    return max(on_lanes, disk_seconds(problem, read, write)) + CONTENTION * (
        read + stage + upload + multiply + write
    )
