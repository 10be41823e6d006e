"""Treat an array of three or more axes as a matrix, whose columns run over all axes but the first."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div


def read_flat(take: Callable[[tuple[slice, ...]], Any], shape: Sequence[int], box: Box) -> Array:
    """Read a box of the flattened array, where a vector counts as one row. `take` slices the array."""
    if len(shape) < 3:
        return np.atleast_2d(take(box.slices[-len(shape) :]))
    # Each index along the second axis stands for a run of columns. Read whole runs, and then trim them.
    run_length = math.prod(shape[2:])
    runs = slice(box.columns.start // run_length, ceil_div(box.columns.stop, run_length))
    values: Array = np.asanyarray(take((box.slices[0], runs)))
    start = box.columns.start - runs.start * run_length
    return values.reshape(len(values), -1)[:, start : start + len(box.columns)]


def flat_chunk(chunks: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """Return the shape, in the flattened array, of the box that `read_flat` must read to get one chunk."""
    if len(shape) < 3:
        rows, columns = (1, *chunks)[-2:]  # a vector is one row
    else:
        rows, columns = chunks[0], chunks[1] * math.prod(shape[2:])
    return max(1, rows), max(1, columns)
