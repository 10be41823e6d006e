"""An array of three or more axes as a matrix, whose columns run over all axes but the first."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div


def read_flat(take: Callable[[tuple[slice, ...]], Any], shape: Sequence[int], box: Box) -> Array:
    """A box of that matrix, or of a vector as one row. `take` slices the array."""
    if len(shape) < 3:
        return np.atleast_2d(take(box.slices[-len(shape) :]))
    inner = math.prod(shape[2:])
    first = box.columns.start // inner
    values: Array = np.asanyarray(take((box.slices[0], slice(first, ceil_div(box.columns.stop, inner)))))
    start = box.columns.start - first * inner
    return values.reshape(len(values), -1)[:, start : start + len(box.columns)]


def flat_chunk(chunks: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """The box that is read whenever a chunk is."""
    rows, columns = (1, *chunks)[-2:] if len(shape) < 3 else (chunks[0], chunks[1] * math.prod(shape[2:]))
    return max(1, rows), max(1, columns)
