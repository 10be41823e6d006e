"""Cut tensors into parts, and out of buffers that were allocated beforehand, so that budgets hold."""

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
    """Tell whether each row's entries are adjacent in memory. There may be padding between the rows."""
    return matrix.stride(1) == 1 and (matrix.stride(0) >= matrix.shape[1] or matrix.shape[0] == 1)


def bands(length: int, size: int) -> Iterator[slice]:
    """Cut `range(length)` into consecutive slices of `size`, of which the last may be shorter."""
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def even_bands(length: int, max_size: int, granule: int = 1) -> Iterator[slice]:
    """Cut `range(length)` into as few slices as `bands` does, but of nearly equal sizes.

    Each slice starts at a multiple of `granule`, which must divide `max_size`.
    """
    count = ceil_div(length, max_size)
    return bands(length, round_up(ceil_div(length, count), granule))


def piece_entries(rows: int, columns: int, lane: Processor) -> int:
    """Return how many entries of a rows × columns output go through temporaries at once on a device.

    Such work is cut into square *pieces*, whose side depends on the kind of device.
    """
    return min(rows, lane.traits.piece_side) * min(columns, lane.traits.piece_side)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the entries of memory from a tensor's first to its last, with the padding between its rows."""
    if not all(shape):
        return 0
    last_offset = sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    return last_offset + 1


def footprint(tensor: Tensor) -> Tensor:
    """Return the memory from a tensor's first entry to its last, padding included, as one vector."""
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
    """A bump allocator, which hands out consecutive tensors from one buffer of bytes.

    Kernels take their temporaries from an arena and not from torch, so they cannot use more memory than was
    planned. Nothing is freed. For temporaries that should not outlive a loop or a call, take them from
    `rest()`: the next use of the arena then gets the same memory again. New tensors are not initialised.
    The rows of a matrix are padded to a multiple of `pitch` bytes.
    """

    def __init__(self, memory: Tensor, pitch: int = 1) -> None:
        self._memory = memory
        self._pitch = pitch
        self._used_bytes = 0
        # The whole buffer in each type that was asked for. Every call into torch gives up Python's lock,
        # and with these views a tensor is cut in a single call.
        self._typed_views: dict[torch.dtype, Tensor] = {}

    @property
    def free_bytes(self) -> int:
        return self._memory.shape[0] - self._used_bytes

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a vector, or a row-major matrix whose rows are padded to the arena's pitch."""
        if len(shape) == 1:
            return self.flat(shape[0], dtype)
        row_stride = round_up(shape[1] * dtype.itemsize, self._pitch) // dtype.itemsize
        return self._cut(shape, (row_stride, 1), dtype)

    def take_like(self, model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a tensor with the shape and the order of `model`, so that copying it never transposes."""
        if model.dim() == 2 and not is_row_major(model):
            return self.take((model.shape[1], model.shape[0]), dtype or model.dtype).T
        return self.take(tuple(model.shape), dtype or model.dtype)

    def dense(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a contiguous tensor of any rank, with no padding."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return self._cut(shape, strides, dtype)

    def flat(self, entries: int, dtype: torch.dtype) -> Tensor:
        """Return a vector."""
        return self._cut((entries,), (1,), dtype)

    def rest(self) -> "Arena":
        """Return an arena over the memory not yet handed out. Taking from it leaves this one as it is."""
        other = Arena(self._memory, self._pitch)
        other._used_bytes = self._used_bytes
        other._typed_views = self._typed_views
        return other

    def _cut(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Hand out the next bytes as a tensor, and move on to the next aligned offset."""
        item_bytes = dtype.itemsize
        total_bytes = self._memory.shape[0]
        start = self._used_bytes
        stop = start + shape[0] * strides[0] * item_bytes
        if stop > total_bytes:
            raise MemoryError("a buffer was planned too small, which is a bug in blockmm")
        self._used_bytes = round_up(stop, ALIGNMENT)
        whole = self._typed_views.get(dtype)
        if whole is None:
            whole = self._memory[: total_bytes // item_bytes * item_bytes].view(dtype)
            self._typed_views[dtype] = whole
        return whole.as_strided(shape, strides, whole.storage_offset() + start // item_bytes)
