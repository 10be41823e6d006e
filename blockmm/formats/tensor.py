"""Open a torch tensor on any device. One in host memory is opened as a NumPy array, without a copy.

A lazy conjugate or negative is a tensor whose memory holds the original values, with a flag that torch
applies on use.
"""

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from blockmm.devices.cuda import wait_for_current_stream
from blockmm.errors import InputError, log, storage_errors
from blockmm.formats import ndarray
from blockmm.formats.request import Request, sparse_refusal
from blockmm.formats.stored_array import stored_array
from blockmm.formats.strided import order_of
from blockmm.matrix.capabilities import SharesMemory
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, as_dtype, bfloat16, native_numeric
from blockmm.util.geometry import Box

_NAME = "the tensor"


def dense_type(tensor: torch.Tensor, name: str) -> DType:
    """Return a tensor's type as NumPy names it, and refuse a tensor that is not plain, dense numbers."""
    if tensor.layout != torch.strided and "sparse" in str(tensor.layout):
        raise sparse_refusal(name)
    if tensor.is_quantized:
        raise InputError(f"{name} is quantized: call .dequantize() on it first")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise InputError(f"{name} is not a plain dense tensor: convert it with .to_dense() or torch.stack")
    try:
        dtype = as_dtype(tensor.dtype)
    except InputError as error:
        raise InputError(f"{name} has type {tensor.dtype}: convert it with .to() to a wider type") from error
    return native_numeric(dtype, name)


def _as_array(tensor: torch.Tensor) -> Array:
    """Return a NumPy view of a tensor in host memory. torch cannot convert bfloat16 by itself."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16())
    return tensor.numpy()


def _as_addresses(tensor: torch.Tensor) -> Array:
    """Return an array with a tensor's address and strides. It may point at a GPU, so never read it."""
    interface = {
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
        "data": (tensor.data_ptr() or 1, True),  # An empty tensor's address is 0, which NumPy refuses.
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class TensorSource(SharesMemory):
    """A tensor that NumPy cannot view: it is on a device, or is a lazy conjugate or negative."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.name = f"a tensor on {tensor.device}"
        self.shape = (tensor.shape[0], tensor.shape[1])
        self.dtype = dense_type(tensor, self.name)
        # A read may hold two copies of the box: one on the host, and one with the lazy flags applied.
        self.layout = StorageLayout("memory", scratch_per_entry=2 * self.dtype.itemsize)
        self._tensor = tensor
        # Reader threads use other streams than the one on which the caller may still be computing it.
        wait_for_current_stream(tensor)

    def read(self, box: Box, into: Array) -> None:
        with storage_errors(f"read {self.name}"):
            into[...] = _as_array(self._tensor[box.slices].cpu().resolve_conj().resolve_neg())

    @property
    def identity(self) -> Hashable:
        tensor = self._tensor
        lazy_flags = tensor.is_conj(), tensor.is_neg()
        return tensor.device, tensor.data_ptr(), tensor.stride(), self.shape, self.dtype, lazy_flags

    def shares_memory_with(self, other: Source) -> bool:
        if not isinstance(other, TensorSource) or self._tensor.device != other._tensor.device:
            return False
        # NumPy's test is exact, so it tells interleaved views apart. It looks only at addresses.
        return np.shares_memory(_as_addresses(self._tensor), _as_addresses(other._tensor))

    def fingerprint(self) -> Fingerprint | None:
        return None


def open_object(tensor: Any, request: Request) -> Matrix:
    """Open a tensor without copying it, or moving it from its device."""
    request.require_no_key(_NAME)
    dense_type(tensor, _NAME)
    if tensor.is_meta:
        raise InputError(f"{_NAME} is on the meta device, and has no values")
    if tensor.requires_grad:
        log.warning("a tensor requires gradients, but none flow through blockmm; .detach() it to say so")
    tensor = tensor.detach()
    if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
        return ndarray.open_object(_as_array(tensor), request, _NAME)
    shape = tuple(tensor.shape)
    order = order_of(shape, tensor.stride())
    if order == "F":
        rows = tensor.T
    elif tensor.ndim > 1:
        rows = tensor.flatten(1)
    else:
        rows = tensor[None]
    return stored_array(_NAME, shape, order, lambda _: TensorSource(rows))
