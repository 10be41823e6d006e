"""Provide tensors that claim to be on a GPU, and hand every operation on them to a virtual runtime."""

import torch

aten = torch.ops.aten
_known_results = {}


class VirtualTensor(torch.Tensor):
    """A wrapper around the host tensor `inner`, which stands for the memory `allocation` on a virtual GPU.

    A CPU build of torch cannot make a tensor that is on "cuda", so only Python code is told that this one is.
    Views are made at once, and every other operation goes to the runtime's `dispatch`. Without an allocation,
    it is a host tensor whose operations the runtime wants to see.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, runtime, inner, allocation):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device="cpu", **layout)
        tensor.runtime = runtime
        tensor.inner = inner
        tensor.allocation = allocation
        return tensor

    @property
    def device(self):
        if self.allocation is None:
            return torch.device("cpu")
        return torch.device("cuda", self.runtime.cards.index(self.allocation.card))

    @property
    def is_cpu(self):
        return self.allocation is None

    def cpu(self):
        return self if self.is_cpu else torch.empty(self.shape, dtype=self.dtype).copy_(self)

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return self.allocation

    def _view(self, inner):
        return type(self)(self.runtime, inner, self.allocation)

    # The commonest calls skip torch's Python dispatch, which takes ten times as long as the real ones.
    def __getitem__(self, key):
        # Indexing by a tensor gathers, and is a real operation.
        is_view = next(tensors_in([key], {}), None) is None
        return self._view(self.inner[key]) if is_view else super().__getitem__(key)

    def view(self, *layout):
        return self._view(self.inner.view(*layout))

    def unbind(self):
        return tuple(map(self._view, self.inner.unbind()))

    def as_strided(self, *layout):
        return self._view(self.inner.as_strided(*layout))

    @property
    def T(self):
        return self._view(self.inner.T)

    def copy_(self, source, non_blocking=False):
        args = (self, source, True) if non_blocking else (self, source)
        return self.runtime.dispatch(aten.copy_.default, args, {})

    def __repr__(self):
        return f"VirtualTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        first = next(tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, cls))
        if func.is_view:
            return first._view(func(first.inner, *args[1:], **kwargs))
        return first.runtime.dispatch(func, args, kwargs)


def card_of(tensor):
    """Return the virtual GPU that a tensor is on, or None for a tensor on the host."""
    return tensor.allocation.card if isinstance(tensor, VirtualTensor) and tensor.allocation else None


def unwrapped(tensor):
    """Return the host tensor that holds a tensor's values."""
    return tensor.inner if isinstance(tensor, VirtualTensor) else tensor


def is_transfer(func, tensors):
    """Tell whether an operation that involves a GPU is a copy between it and the host."""
    return func is aten.copy_.default and None in map(card_of, tensors)


def tensors_in(args, kwargs):
    """Yield the tensors among an operation's arguments, with those in lists."""
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, torch.Tensor):
                yield item


def map_tensors(function, value):
    """Apply a function to a tensor, or to each tensor in nested lists and tuples. Other values are kept."""
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def map_arguments(function, args, kwargs):
    """Return an operation's arguments with a function applied to each tensor."""
    mapped_kwargs = {name: map_tensors(function, value) for name, value in kwargs.items()}
    return map_tensors(function, tuple(args)), mapped_kwargs


def meta_results(func, args, kwargs):
    """Return the shapes and types of an operation's results, as meta tensors, without running it.

    torch works them out in Python, which takes far longer than a launch, so they are cached.
    """
    key = func, _signature(args), _signature([*kwargs.items()])
    if key not in _known_results:
        meta_args, meta_kwargs = map_arguments(lambda tensor: unwrapped(tensor).to("meta"), args, kwargs)
        _known_results[key] = func(*meta_args, **meta_kwargs)
    return _known_results[key]


def _signature(value):
    """Return all that the shapes of an operation's results can depend on in an argument, as a hashable."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
