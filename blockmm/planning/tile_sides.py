"""List the heights and widths of tile that the search should try.

A *tile* is a rectangle of C = A B that one *lane*, a pipeline on one device, sums over the inner dimension k.
A problem's `tile_grid` has the numbers of which a tile's sides must be multiples, to suit the stored chunks.
"""

from functools import lru_cache
from itertools import product

from blockmm.planning.machine import Machine
from blockmm.planning.memory import MIN_SIDE
from blockmm.planning.problem import Problem
from blockmm.util.geometry import ceil_div, round_up

TENSOR_CORE_SIDE = 128  # Products run best if their sides are multiples of this.
# Rounding a side up leaves the last tile short, and a CPU's lanes then finish at different times. So on
# several CPU lanes, sides are rounded finely up to a greater length.
_MAX_FINE_SIDE = 4 * TENSOR_CORE_SIDE
_MAX_FINE_SIDE_ON_CPU_LANES = 8192
_MAX_ASPECT_RATIO = 4


def tile_sides(problem: Problem, machine: Machine) -> list[tuple[int, int]]:
    """Return the (rows, columns) of every tile that is worth trying."""
    if problem.forced_tile:
        rows, _, columns = forced_tile(problem)
        return [(rows, columns)]
    rows, _, columns = problem.extents
    row_unit, column_unit = problem.tile_grid
    lanes = len(machine.lanes)
    # A synchronous machine is a CPU. A selective form is a result that keeps only a few of C's entries.
    needs_even_tiles = machine.is_synchronous and lanes > 1 and not problem.form.is_selective
    max_fine_side = _MAX_FINE_SIDE_ON_CPU_LANES if needs_even_tiles else _MAX_FINE_SIDE
    heights = _even_sides(rows, row_unit, lanes, max_fine_side)
    widths = _even_sides(columns, column_unit, lanes, max_fine_side)
    min_entries, max_entries = _range_of_entries(problem, machine)

    def is_worth_trying(height: int, width: int) -> bool:
        # All of C is always tried, since splitting k can still give every lane work.
        if not min_entries <= height * width <= max_entries and (height, width) != (rows, columns):
            return False
        if problem.coverage.is_triangular:
            return height == width
        # A long thin tile has much traffic for its area, unless its long side is an operand that can stay
        # on the devices, each of which then holds a part.
        is_compact = max(height, width) <= _MAX_ASPECT_RATIO * min(height, width)
        return is_compact or height * lanes >= rows or width * lanes >= columns

    return [(height, width) for height, width in product(heights, widths) if is_worth_trying(height, width)]


def forced_tile(problem: Problem) -> tuple[int, int, int]:
    """Return the (rows, depth, columns) that the user forced, fitted to the product and to its chunks."""
    assert problem.forced_tile
    rows, depth, columns = map(min, problem.forced_tile, problem.extents)
    if problem.coverage.is_triangular:
        rows = columns = min(rows, columns)
    row_unit, column_unit = problem.tile_grid
    all_rows, _, all_columns = problem.extents
    return min(round_up(rows, row_unit), all_rows), depth, min(round_up(columns, column_unit), all_columns)


def _range_of_entries(problem: Problem, machine: Machine) -> tuple[int, int]:
    """Return the least and the greatest number of entries that a tile may have."""
    rows, _, columns = problem.extents
    lanes = len(machine.lanes)
    lane = machine.roomiest
    lane_bytes = lane.memory
    if lane.traits.shares_host_memory:
        lane_bytes = min(lane_bytes, machine.host_memory // lanes)
    # With larger tiles than this, over half of the lanes would have no work.
    max_for_sharing = 2 * ceil_div(rows * columns, lanes)
    max_for_sums = min(max_for_sharing, lane_bytes // problem.accumulator_bytes)
    # Tiles of under 1/256 of the largest help only where host memory, and not the device's, is scarce.
    # So the floor falls with a lane's share of the host. Its numbers are heuristics that shorten the search.
    min_entries = min(max_for_sums, machine.host_memory // (8 * lanes), 400_000_000) // 256
    # A fused tile holds the sums of only a few rows at a time, so it may be larger than the memory.
    return min_entries, max_for_sharing if problem.may_be_fused else max_for_sums


@lru_cache(maxsize=64)
def _even_sides(extent: int, unit: int, lanes: int, max_fine_side: int) -> tuple[int, ...]:
    """Return sides that cut `extent` into near-equal parts, longest first.

    The numbers of parts are nearly all those up to 15, small multiples of `lanes`, and then two for each
    doubling. Sides are multiples of `unit` if that is over 1. Otherwise they are multiples of 16 up to
    `max_fine_side`, and of 128 beyond it.
    """
    counts = {*range(1, 9), 10, 12, 15, lanes, 2 * lanes, 3 * lanes, 4 * lanes}
    counts |= {base << shift for base in (16, 20) for shift in range(extent.bit_length())}
    sides = set()
    for count in counts:
        side = ceil_div(extent, count)
        if side < min(extent, MIN_SIDE):
            continue
        usual_granule = TENSOR_CORE_SIDE if side > max_fine_side else MIN_SIDE
        sides.add(min(extent, round_up(side, unit if unit > 1 else usual_granule)))
    return tuple(sorted(sides, reverse=True))
