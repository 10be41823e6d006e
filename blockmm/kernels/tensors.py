"""Tensors over memory that someone else owns."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.geometry import ceil_div, round_up

# On a GPU, torch shares a reduction across 1,024 stored rows or more between blocks of threads. For their
# partial results it allocates a temporary that no budget knows of, which can exceed 100 MB.
_MAX_STORED_ROWS_REDUCED = 512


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


def reduce_rows(reduction: Callable[..., Tensor], matrix: Tensor, out: Tensor | None = None) -> Tensor:
    """Reduce each row to one value with `torch.amax`, `torch.amin` or `torch.sum`, in little memory.

    The long rows of a column-major matrix on a GPU are reduced in stages, each of which leaves a 512th.
    """
    stage = _MAX_STORED_ROWS_REDUCED
    while not matrix.is_cpu and not is_row_major(matrix) and matrix.shape[1] > stage:
        stored = matrix.T
        whole_groups, leftover = divmod(len(stored), stage)
        shape = ceil_div(len(stored), stage), len(matrix)
        partial = torch.empty(shape, dtype=matrix.dtype, device=matrix.device)
        groups = stored[: whole_groups * stage].view(whole_groups, stage, len(matrix))
        reduction(groups, 1, out=partial[:whole_groups])
        if leftover:
            reduction(stored[-leftover:], 0, out=partial[-1])
        matrix = partial.T
    return reduction(matrix, 1) if out is None else reduction(matrix, 1, out=out)


class Arena:
    """Hands out consecutive tensors from a buffer of bytes, with rows padded to a multiple of `pitch`."""

    def __init__(self, memory: Tensor, pitch: int = 1) -> None:
        self._memory, self._pitch, self._used = memory, pitch, 0
        # Every call into torch gives up Python's lock, so a tensor is cut from one of these in a single call.
        self._as_types: dict[torch.dtype, Tensor] = {}

    @property
    def free_bytes(self) -> int:
        return self._memory.shape[0] - self._used

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if len(shape) == 1:
            return self.flat(shape[0], dtype)
        pitch = round_up(shape[1] * dtype.itemsize, self._pitch) // dtype.itemsize
        return self._cut(shape, (pitch, 1), dtype)

    def dense(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """With no padding."""
        return self._cut(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    def take_like(self, model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor in `model`'s order, so that a copy between the two never transposes."""
        if model.dim() == 2 and not is_row_major(model):
            return self.take((model.shape[1], model.shape[0]), dtype or model.dtype).T
        return self.take(tuple(model.shape), dtype or model.dtype)

    def rest(self) -> "Arena":
        """The space not yet handed out, for temporaries: taking from it leaves this arena as it is."""
        other = Arena(self._memory, self._pitch)
        other._used, other._as_types = self._used, self._as_types
        return other

    def flat(self, entries: int, dtype: torch.dtype) -> Tensor:
        return self._cut((entries,), (1,), dtype)

    def _cut(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, stop, item = self._used, self._used + shape[0] * strides[0] * dtype.itemsize, dtype.itemsize
        if stop > self._memory.shape[0]:
            raise MemoryError("a buffer was planned too small, which is a bug in blockmm")
        self._used = round_up(stop, ALIGNMENT)
        if (whole := self._as_types.get(dtype)) is None:
            whole = self._as_types[dtype] = self._memory[: self._memory.shape[0] // item * item].view(dtype)
        return whole.as_strided(shape, strides, whole.storage_offset() + start // item)
