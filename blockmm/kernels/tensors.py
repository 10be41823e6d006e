"""Tensors over memory that someone else owns."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from blockmm.dtypes import BFLOAT16, Array, DType
from blockmm.geometry import round_up
from blockmm.planning.memory import ALIGNMENT

# Work that needs temporaries goes through a tile in squares of this side: large enough for full speed,
# small enough to cost little memory.
PIECE = 2048


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def as_tensor(array: Array) -> Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_row_major(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 and (matrix.stride(0) >= matrix.shape[1] or matrix.shape[0] == 1)


def bands(length: int, size: int = PIECE) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def piece_entries(rows: int, columns: int) -> int:
    return min(rows, PIECE) * min(columns, PIECE)


class Arena:
    """Hands out consecutive dense tensors from a buffer of bytes. Nothing is allocated."""

    def __init__(self, memory: Tensor, used: int = 0) -> None:
        self._memory = memory
        self._used = used

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, nbytes = self._used, math.prod(shape) * dtype.itemsize
        self._used = round_up(start + nbytes, ALIGNMENT)
        return self._memory[start : start + nbytes].view(dtype).view(shape)

    def take_like(self, model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor in `model`'s order, so that a copy between the two never transposes."""
        if model.dim() == 2 and not is_row_major(model):
            return self.take((model.shape[1], model.shape[0]), dtype or model.dtype).T
        return self.take(tuple(model.shape), dtype or model.dtype)

    def rest(self) -> "Arena":
        """The space not yet handed out, for temporaries: taking from it leaves this arena as it is."""
        return Arena(self._memory, self._used)
