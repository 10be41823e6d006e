"""NumPy arrays as tensors, and the bulk moves that torch spreads over a lane's threads."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from blockmm.dtypes import BFLOAT16, Array, DType, has_dense_rows


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def as_tensor(array: Array) -> Tensor:
    if array.dtype == BFLOAT16:
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    # from_numpy warns of a read-only array, although nothing here writes to one.
    return torch.from_numpy(array) if array.flags.writeable else from_dlpack(array)


def copy_into(into: Array, values: Array) -> None:
    if has_dense_rows(into) and has_dense_rows(values):
        as_tensor(into).copy_(as_tensor(values))
    else:
        into[...] = values


def await_caller(tensor: Tensor) -> None:
    """Wait for what this thread has queued on a tensor, since our threads use other streams."""
    tensor[(slice(1),) * tensor.ndim].cpu()
