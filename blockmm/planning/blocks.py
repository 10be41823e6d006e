"""List the shapes of block in which an operand is worth reading, each with its size and its speed.

C = A B is computed in rectangular *tiles*, each by one *lane* (a pipeline on one device), in *steps* along
the summed dimension k. A *line* is a row of A or a column of B, and a *panel* is a tile's lines over one
step's part of k. A *patch* is a group of adjacent tiles that are computed together and share what is read.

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
    """The three lengths along k that limit the depth of a block, from the shortest to the longest."""

    step: int  # that is multiplied at once. A block holds a whole number of steps.
    tile: int  # that one tile sums, and so the most that a block holds. It is all of k, unless k is split.
    whole: int  # all of k


class BlockShape(NamedTuple):
    """One way to cut an operand into blocks of `lines` by `depth` entries, with what that costs.

    An operand that is viewed in place or mapped needs no cache. It is one block, of no bytes and no time.
    """

    lines: int  # rows of A, or columns of B
    depth: int  # along k
    nbytes: int  # of one block in the cache; 0 if the operand needs no cache
    run_bytes: int  # of a block that are contiguous in the storage, and so are read together
    pass_seconds: float  # to read the whole operand once
    per_step: int  # how many blocks side by side cover a patch's lines, and so are needed for each step
    per_tile: int  # how many blocks one after another cover a tile's range of k
    is_mapped: bool = False  # whether each lane maps its panels from the page cache


@lru_cache(maxsize=2048)
def block_shapes(operand: Operand, axis: Axis, depths: Depths, best_rate: float) -> list[BlockShape]:
    """Return the useful shapes by rising need for memory, each of them quicker than all before it.

    `axis` has the numbers of this operand's lines in all (`extent`), in a tile and in a patch. `best_rate` is
    the bytes a second at which it is read in long runs.
    """
    whole_bytes = axis.extent * depths.whole * operand.item_bytes
    # `window_bytes` is what would be mapped from the file for one panel, or 0 if panels cannot be mapped.
    is_mapped = operand.window_bytes(axis.tile, depths.step) > 0
    if is_mapped or operand.layout.is_zero_copy:
        return [BlockShape(axis.extent, depths.whole, 0, whole_bytes, 0.0, 1, 1, is_mapped)]

    # `stored` converts (lines, depth) to the storage's (rows, columns), or back. Lines are rows if
    # `rows_follow_depth`, which says that stored rows run along k. Storage without chunks has them as 1 × 1.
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
    """Return the depths of block to try, in entries: multiples of a step, and a tile's whole range of k."""
    chunk_depth = operand.stored(*operand.layout.chunk)[1]
    # Unless more depth makes runs longer or covers more of each chunk, it saves only the cost per block.
    deeper_helps = operand.rows_follow_depth or chunk_depth > 1
    # So try a fine geometric series where depth helps, and otherwise just 1 and 8 steps. The numbers are
    # heuristics that keep the search short.
    growth = 1.5 if deeper_helps else 8
    max_count = 20 if deeper_helps else 2
    rising = [depths.step]
    while rising[-1] < depths.tile and len(rising) < max_count:
        rising.append(round_up(int(rising[-1] * growth), depths.step))

    # Shrink each depth to the least that covers the tile in as many blocks, which saves memory at no cost.
    # Also try each of those rounded up to whole chunks, so that no chunk is decoded for two blocks.
    block_counts = {ceil_div(depths.tile, depth) for depth in rising}
    even = {round_up(ceil_div(depths.tile, count), depths.step) for count in block_counts}
    aligned = {round_up(depth, math.lcm(depths.step, chunk_depth)) for depth in even}
    return {min(depth, depths.tile) for depth in (*even, *aligned, depths.tile)}


def _decoded_per_wanted(block_side: int, chunk_side: int, extent: int) -> float:
    """Return the entries that are decoded for each one that is wanted, along one side of a matrix.

    Wherever an edge between two blocks falls inside a chunk, that chunk is decoded for both.
    """
    edges = ceil_div(extent, block_side) - 1
    # Of the multiples of `block_side`, one in every chunk_side / gcd is also the edge of a chunk.
    share_inside_chunks = 1 - math.gcd(block_side, chunk_side) / chunk_side
    return 1 + edges * share_inside_chunks * min(chunk_side, extent) / extent
