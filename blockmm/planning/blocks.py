"""List the shapes of block in which an operand is worth reading, each with its size and its speed.

A *block* is what is read at once and kept in the host cache. It holds whole panels. Larger blocks have
longer contiguous runs and decode fewer chunks twice, but they leave room for fewer others.
"""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from blockmm.planning.cost import Read, read_seconds
from blockmm.planning.problem import Operand
from blockmm.planning.schedules import Axis
from blockmm.util.geometry import ceil_div, round_up

_MIN_GAIN = 0.003  # A larger block is worth trying only if it saves this share of the time for reading.


class Depths(NamedTuple):
    """Lengths along k."""

    step: int
    tile: int
    whole: int


class BlockShape(NamedTuple):
    """One way to cut an operand into blocks."""

    lines: int  # rows of A, or columns of B
    depth: int  # along k
    nbytes: int  # in the cache; 0 if lanes take zero-copy views of the operand
    run_bytes: int  # that are contiguous in the storage
    pass_seconds: float  # to read the whole operand once
    per_step: int  # the blocks that one step of a patch needs
    per_tile: int  # the blocks along a tile's range of k
    is_mapped: bool = False  # whether each lane maps its panels from the page cache


@lru_cache(maxsize=2048)
def block_shapes(operand: Operand, axis: Axis, depths: Depths, best_rate: float) -> list[BlockShape]:
    """Return the useful shapes by rising need for memory, each of them quicker than all before it."""
    whole_bytes = axis.extent * depths.whole * operand.item_bytes
    is_mapped = operand.window_bytes(axis.tile, depths.step) > 0
    if is_mapped or operand.layout.is_zero_copy:
        return [BlockShape(axis.extent, depths.whole, 0, whole_bytes, 0.0, 1, 1, is_mapped)]

    chunk_lines, chunk_depth = operand.stored(*operand.layout.chunk)
    # More lines help only if they make runs longer, or cover more of each chunk.
    wider_helps = not operand.rows_follow_depth or chunk_lines > 1
    widths = {axis.tile, axis.patch, axis.extent} if wider_helps else {axis.tile}
    shapes = []
    for lines, depth in product(widths, _block_depths(operand, depths)):
        nbytes = lines * depth * operand.item_bytes
        read_bytes: float = whole_bytes
        if operand.layout.medium == "chunks":
            run_bytes = operand.chunk_bytes
            read_bytes *= _decoded_per_wanted(lines, chunk_lines, axis.extent)
            read_bytes *= _decoded_per_wanted(depth, chunk_depth, depths.whole)
        else:
            # Whole stored rows follow each other in one run.
            rows, columns = operand.stored(lines, depth)
            run_bytes = operand.item_bytes * columns * (rows if columns >= operand.row_length else 1)
        seconds = read_seconds(Read(operand, read_bytes, run_bytes, nbytes), best_rate)
        per_step = ceil_div(axis.patch, lines)
        per_tile = ceil_div(depths.tile, depth)
        shapes.append(BlockShape(lines, depth, nbytes, run_bytes, seconds, per_step, per_tile))

    useful: list[BlockShape] = []
    for shape in sorted(shapes, key=lambda shape: (shape.per_step * shape.nbytes, shape.pass_seconds)):
        if not useful or shape.pass_seconds < (1 - _MIN_GAIN) * useful[-1].pass_seconds:
            useful.append(shape)
    return useful


def _block_depths(operand: Operand, depths: Depths) -> set[int]:
    """Return the depths to try, from one step to a tile's whole range of k. Each is a number of steps."""
    chunk_depth = operand.stored(*operand.layout.chunk)[1]
    # Unless more depth makes runs longer or covers more of each chunk, it saves only the cost per block.
    deeper_helps = operand.rows_follow_depth or chunk_depth > 1
    growth = 1.5 if deeper_helps else 8
    max_count = 20 if deeper_helps else 2
    rising = [depths.step]
    while rising[-1] < depths.tile and len(rising) < max_count:
        rising.append(round_up(int(rising[-1] * growth), depths.step))

    # The least depths that give the same numbers of blocks, and the next ones that end on a chunk's edge.
    block_counts = {ceil_div(depths.tile, depth) for depth in rising}
    even = {round_up(ceil_div(depths.tile, count), depths.step) for count in block_counts}
    aligned = {round_up(depth, math.lcm(depths.step, chunk_depth)) for depth in even}
    return {min(depth, depths.tile) for depth in (*even, *aligned, depths.tile)}


def _decoded_per_wanted(block_side: int, chunk_side: int, extent: int) -> float:
    """Return the entries that are decoded for each one that is wanted, along one side of a matrix.

    Wherever an edge between two blocks falls inside a chunk, that chunk is decoded for both.
    """
    edges = ceil_div(extent, block_side) - 1
    share_inside_chunks = 1 - math.gcd(block_side, chunk_side) / chunk_side
    return 1 + edges * share_inside_chunks * min(chunk_side, extent) / extent
