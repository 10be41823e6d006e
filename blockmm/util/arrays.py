"""View NumPy arrays as tensors, so that torch can spread bulk copies and sums over several threads."""

import gc
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from blockmm.errors import RangeError
from blockmm.util.dtypes import Array, DType, has_dense_rows, is_bfloat16, is_exact

# The search for arrays that an object refers to gives up after visiting this many objects.
_MAX_OBJECTS_VISITED = 200_000


@cache
def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def as_tensor(array: Array) -> Tensor:
    """Return a tensor that shares the array's memory."""
    if is_bfloat16(array.dtype):
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.flags.c_contiguous and min(array.strides, default=0) < 0:
        # A reversed axis of length 1 counts as contiguous, but torch refuses its negative stride.
        array = np.lib.stride_tricks.as_strided(array, strides=tuple(map(abs, array.strides)))
    # from_numpy warns of a read-only array, although nothing here writes to one.
    return torch.from_numpy(array) if array.flags.writeable else from_dlpack(array)


def copy_into(into: Array, values: Array) -> None:
    """Copy and convert `values`, on torch's threads if torch can address both arrays."""
    if has_dense_rows(into) and has_dense_rows(values):
        as_tensor(into).copy_(as_tensor(values))
    else:
        into[...] = values


def add_into(total: Array, more: Array) -> None:
    """Add `more` to `total` in place. Raises `RangeError` if integers might wrap around.

    The test is on the two largest magnitudes, so it may refuse sums that would have fitted.
    """
    if is_exact(total.dtype) and total.size:
        require_int64(largest_magnitude(total) + largest_magnitude(more))
    as_tensor(total).add_(as_tensor(more))


def largest_magnitude(integers: Array) -> int:
    """Return the largest absolute value. `np.abs` would overflow on the type's most negative integer."""
    return max(-int(integers.min()), int(integers.max()))


def require_int64(bound: int) -> None:
    """Raise `RangeError` unless every integer with a magnitude of at most `bound` fits int64."""
    if bound >= 2**63:
        raise RangeError(
            "the exact result cannot be shown to fit int64: pass dtype='float64' for a rounded one"
        )


def refers_to(objects: list[object], target: Any) -> bool:
    """Tell whether any array that `objects` refer to, however indirectly, may share memory with `target`.

    `target` is an array or a tensor. This finds out whether writing to it could change a lazy operand.
    A search that gives up answers False.
    """
    if not objects:
        return False
    target_memory = _host_memory_of(target)
    visited: set[int] = set()
    pending = list(objects)
    while pending and len(visited) < _MAX_OBJECTS_VISITED:
        item = pending.pop()
        # Classes and modules, like a function's globals, would lead to everything in the process.
        if id(item) in visited or isinstance(item, type | ModuleType):
            continue
        visited.add(id(item))
        if isinstance(item, np.ndarray | Tensor):
            if item is target or np.may_share_memory(_host_memory_of(item), target_memory):
                return True
        elif isinstance(item, FunctionType):
            pending += item.__closure__ or ()
        else:
            pending += gc.get_referents(item)
    return False


def _host_memory_of(array: Any) -> Any:
    """Return a NumPy array over the host memory of an array or a tensor. A tensor on a GPU has none."""
    if not isinstance(array, Tensor):
        return array
    if not array.is_cpu:
        return np.empty(0)
    return torch.empty(0, dtype=torch.uint8).set_(array.untyped_storage()).numpy()
