"""A rough score from a tile's sides alone, by which most tilings are ruled out without being costed."""

from blockmm.geometry import ceil_div
from blockmm.planning.candidates import patches, residents
from blockmm.planning.cost import CONTENTION, SECONDS_PER_TILE, write_seconds
from blockmm.planning.machine import Machine
from blockmm.planning.problem import Problem
from blockmm.planning.reading import least_read_seconds


def rough_score(problem: Problem, machine: Machine, tile_rows: int, tile_columns: int) -> float:
    """Optimistic: it supposes the best patch and depth, long runs, and no waiting."""
    rows, depth, columns = problem.extents
    kernel, lanes = problem.kernel, len(machine.lanes)
    lane = max(machine.lanes, key=lambda lane: lane.rates["float32"])
    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    tiles = down * down / 2 if problem.triangle else down * across
    waves = tiles / lanes
    multiply = waves * kernel.step_seconds(rows // down, depth, columns // across, lane)

    a_bytes, b_bytes = (side * depth * kernel.panel_bytes for side in (rows, columns))
    uploaded, room = a_bytes * across + b_bytes * down, machine.host_memory
    for side in residents(problem, machine, down, across):
        if side == "a" and a_bytes / down < lane.memory:
            uploaded, room = (
                min(uploaded, a_bytes * ceil_div(lanes, down) + b_bytes * down),
                max(room, lanes * lane.memory),
            )
        if side == "b" and b_bytes / across < lane.memory:
            uploaded, room = (
                min(uploaded, b_bytes * ceil_div(lanes, across) + a_bytes * across),
                max(room, lanes * lane.memory),
            )
    uploaded = 0 if lane.on_host else uploaded // (1 + problem.triangle)
    copied = uploaded * (1 + kernel.survey_passes)
    stage = copied / (lanes * machine.lane_copy_rate) + tiles * SECONDS_PER_TILE
    upload = uploaded / min(machine.total_link_rate, lanes * lane.link_rate)

    sides = (
        (tile_rows * height, tile_columns * width) for height, width in patches(lanes, down, across, None)
    )
    read = min(least_read_seconds(problem, machine, patch, room) for patch in sides)
    write = write_seconds(problem, machine)
    on_lanes = max(multiply, stage, upload)
    if waves > 1:
        on_lanes += (write + multiply / 2 * (lanes > 1)) / (waves + 1)
    return max(on_lanes, read + write) + CONTENTION * (read + stage + upload + multiply + write)
