"""Work out the shapes and types of the results of operations that the paced mode skips.

torch's own rules run in Python and take up to a millisecond, which is a hundred launches. Caching them is not
enough for a search, whose tensors have another length in each strip. So its operations have rules here.
"""

from typing import NamedTuple

import numpy as np
import torch

from virtual_cuda.tensors import map_tensors, meta_results

aten = torch.ops.aten
_pointwise_dtypes = {}


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def invent_results(func, args, kwargs, invent):
    """Return what `invent` makes of the shape and the type of each of an operation's results."""
    if result := _quick_result(func, args, kwargs):
        return invent(*result)
    return map_tensors(lambda like: invent(tuple(like.shape), like.dtype), meta_results(func, args, kwargs))


def _quick_result(func, args, kwargs):
    """Return the one result of an operation that has a rule here, and otherwise None."""
    source = args[0]
    if func is aten.index_select.default:
        _, axis, index = args
        return Result((*source.shape[:axis], index.numel(), *source.shape[axis + 1 :]), source.dtype)
    if func is aten.index.Tensor and all(each is not None and each.dtype == torch.int64 for each in args[1]):
        return Result((*_broadcast(args[1]), *source.shape[len(args[1]) :]), source.dtype)
    if func is aten.nonzero_static.default:
        return Result((kwargs["size"], source.dim()), torch.int64)
    if torch.Tag.pointwise in func.tags and len(func._schema.returns) == 1:
        # The type of the result depends on those of the arguments, and on which of them are scalars.
        kinds = ((each.dtype, not each.dim()) if torch.is_tensor(each) else type(each) for each in args)
        key = func, *kinds, *map(str, kwargs.items())
        if key not in _pointwise_dtypes:
            _pointwise_dtypes[key] = meta_results(func, args, kwargs).dtype
        return Result(_broadcast(filter(torch.is_tensor, args)), _pointwise_dtypes[key])
    return None


def _broadcast(tensors):
    return np.broadcast_shapes(*(tensor.shape for tensor in tensors))
