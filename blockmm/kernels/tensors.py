"""Tensors over memory that someone else owns."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from blockmm.geometry import ceil_div, round_up
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT


def is_row_major(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 and (matrix.stride(0) >= matrix.shape[1] or matrix.shape[0] == 1)


def bands(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def even_bands(length: int, most: int, granule: int = 1) -> Iterator[slice]:
    """As few as `bands` gives, and near-equal. They start at multiples of `granule`, a divisor of `most`."""
    return bands(length, round_up(ceil_div(length, ceil_div(length, most)), granule))


def piece_entries(rows: int, columns: int, lane: Processor) -> int:
    return min(rows, lane.traits.piece) * min(columns, lane.traits.piece)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The entries from a tensor's first to its last, the padding of its rows included."""
    return (
        sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True)) + 1 if all(shape) else 0
    )


def footprint(tensor: Tensor) -> Tensor:
    """Those entries, as a vector."""
    return tensor.as_strided((reach(tensor.shape, tensor.stride()),), (1,))


class Arena:
    """Hands out consecutive tensors from a buffer of bytes, with rows padded to a multiple of `pitch`."""

    def __init__(self, memory: Tensor, pitch: int = 1, used: int = 0) -> None:
        self._memory = memory
        self._pitch = pitch
        self._used = used

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if len(shape) == 1:
            return self.flat(shape[0], dtype)
        pitch = round_up(shape[1] * dtype.itemsize, self._pitch) // dtype.itemsize
        return self.flat(shape[0] * pitch, dtype).as_strided(shape, (pitch, 1))

    def take_like(self, model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor in `model`'s order, so that a copy between the two never transposes."""
        if model.dim() == 2 and not is_row_major(model):
            return self.take((model.shape[1], model.shape[0]), dtype or model.dtype).T
        return self.take(tuple(model.shape), dtype or model.dtype)

    def rest(self) -> "Arena":
        """The space not yet handed out, for temporaries: taking from it leaves this arena as it is."""
        return Arena(self._memory, self._pitch, self._used)

    def flat(self, entries: int, dtype: torch.dtype) -> Tensor:
        start, stop = self._used, self._used + entries * dtype.itemsize
        if stop > self._memory.shape[0]:
            raise MemoryError("a buffer was planned too small, which is a bug in blockmm")
        self._used = round_up(stop, ALIGNMENT)
        return self._memory[start:stop].view(dtype)
