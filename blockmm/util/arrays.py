"""NumPy arrays as tensors, and the bulk moves that torch spreads over a lane's threads."""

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

_MOST_REFERENCES = 200_000


@cache
def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def as_tensor(array: Array) -> Tensor:
    if is_bfloat16(array.dtype):
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    # from_numpy warns of a read-only array, although nothing here writes to one.
    return torch.from_numpy(array) if array.flags.writeable else from_dlpack(array)


def copy_into(into: Array, values: Array) -> None:
    if has_dense_rows(into) and has_dense_rows(values):
        as_tensor(into).copy_(as_tensor(values))
    else:
        into[...] = values


def add_into(total: Array, more: Array) -> None:
    """`total += more`, except that integers never wrap."""
    if is_exact(total.dtype) and total.size:
        require_int64(largest_magnitude(total) + largest_magnitude(more))
    as_tensor(total).add_(as_tensor(more))


def largest_magnitude(integers: Array) -> int:
    return max(-int(integers.min()), int(integers.max()))


def require_int64(bound: int) -> None:
    if bound >= 2**63:
        raise RangeError(
            "the exact result cannot be shown to fit int64: pass dtype='float64' for a rounded one"
        )


def refers_to(objects: list[object], target: Any) -> bool:
    """Whether any array that can be reached from `objects` may share memory with an array or tensor."""

    def memory_of(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        storage = item.untyped_storage() if item.is_cpu else None
        return np.empty(0) if storage is None else torch.empty(0, dtype=torch.uint8).set_(storage).numpy()

    seen: set[int] = set()
    queue, memory = list(objects), memory_of(target) if objects else None
    while queue and len(seen) < _MOST_REFERENCES:
        if id(item := queue.pop()) in seen or isinstance(item, type | ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray | Tensor):
            if item is target or np.may_share_memory(memory_of(item), memory):
                return True
        else:
            queue += item.__closure__ or () if isinstance(item, FunctionType) else gc.get_referents(item)
    return False
