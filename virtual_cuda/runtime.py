"""What both modes share: cards, their memory, current streams, and the patches that put them in place."""

import itertools
import math
import threading
import uuid
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

aten = torch.ops.aten
# What torch's wheels are built for, by their version of CUDA.
_ARCHITECTURES = {
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
}
ROLES = ("upload", "multiply", "download")  # in the order in which a lane makes its streams


@dataclass(eq=False)
class Block:
    """Memory that torch took from a card in one piece. It stays cached when its tensors are dropped."""

    stream: object
    size: int
    used: int = 0

    @property
    def free(self):
        return self.size - self.used


@dataclass(eq=False)
class VirtualCard:
    capacity: int = 10**10
    model: str = "NVIDIA GeForce RTX 3080"
    capability: tuple[int, int] = (8, 6)
    taken: int = 0  # by neighbours, as NVML shows
    taken_unseen: int = 0  # by neighbours, after NVML was asked
    load: int = 0
    exclusive: bool = False
    speed: float = 1.0
    forces_tf32: bool = False
    sums_halves_in_place: bool = True
    saturates_int8: bool = False
    failure: str | None = None  # what every call raises
    # blockmm remembers trials and streams by this, so a card that has run must not join another runtime.
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))
    allocated: int = 0
    peak: int = 0
    has_context: bool = False
    blocks: list = field(default_factory=list)  # that torch's allocator holds

    @property
    def reserved(self):
        return sum(block.size for block in list(self.blocks))

    def empty_cache(self):
        self.blocks[:] = [block for block in self.blocks if block.used]

    def block_for(self, nbytes, stream):
        """Choose as torch's allocator does: the cached block of that stream that fits best, or a new one."""
        fitting = [block for block in self.blocks if block.stream is stream and block.free >= nbytes]
        if fitting:
            return min(fitting, key=lambda block: block.free)
        room = self.capacity - self.taken - self.taken_unseen
        if self.reserved + nbytes > room:
            self.empty_cache()
        if self.reserved + nbytes > room:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        self.blocks.append(block := Block(stream, nbytes))
        return block

    def check(self):
        if self.failure:
            raise RuntimeError(f"CUDA error: {self.failure}\nCompile with TORCH_USE_CUDA_DSA for more.")


class Allocation:
    """Counts against its card until the last tensor on it is dropped."""

    def __init__(self, runtime, card, nbytes):
        self.runtime, self.card, self.nbytes, self.token = runtime, card, 0, object()
        self.stream = runtime.stream_on(card)
        nbytes = -(-nbytes // 512) * 512
        with runtime.lock:
            runtime.before_allocation(card)
            if not nbytes:
                return
            self.block = card.block_for(nbytes, self.stream)
            self.block.used += nbytes
            self.nbytes = nbytes
            card.allocated += nbytes
            card.peak = max(card.peak, card.allocated)

    def resize_(self, nbytes):
        assert nbytes == 0
        with self.runtime.lock:
            if self.nbytes:
                self.runtime.on_free(self)
                self.card.allocated -= self.nbytes
                self.block.used -= self.nbytes
                self.nbytes = 0

    def __del__(self):
        self.resize_(0)


class VirtualTensor(torch.Tensor):
    """Wraps `inner`. A CPU build cannot make a tensor that is on "cuda", so only Python is told so."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, runtime, inner, allocation):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device="cpu", **layout)
        tensor.runtime, tensor.inner, tensor.allocation = runtime, inner, allocation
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
        return self.runtime.dispatch(torch.ops.aten.copy_.default, args, {})

    def __repr__(self):
        return f"VirtualTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        first = next(tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, cls))
        if func.is_view:
            return first._view(func(first.inner, *args[1:], **kwargs))
        return first.runtime.dispatch(func, args, kwargs)


def tensors_in(args, kwargs):
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, torch.Tensor):
                yield item


def mapped(function, args, kwargs):
    """The arguments, with `function` applied to each tensor."""

    def change(value):
        if isinstance(value, list | tuple):
            return type(value)(map(change, value))
        return function(value) if isinstance(value, torch.Tensor) else value

    return change(tuple(args)), {name: change(value) for name, value in kwargs.items()}


_known_results = {}


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def results_like(func, args, kwargs):
    """As meta tensors. torch works them out in Python, far more slowly than it launches, so they are kept."""
    key = func, _signature(args), _signature([*kwargs.items()])
    if key not in _known_results:
        meta_args, meta_kwargs = mapped(
            lambda tensor: vars(tensor).get("inner", tensor).to("meta"), args, kwargs
        )
        _known_results[key] = func(*meta_args, **meta_kwargs)
    return _known_results[key]


def card_of(tensor):
    return tensor.allocation.card if isinstance(tensor, VirtualTensor) and tensor.allocation else None


def has_odd_pitch(matrix):
    """Whether any row, or column of a column-major matrix, starts off a multiple of 16 bytes."""
    offsets = matrix.storage_offset(), max(matrix.stride())
    return any(offset * matrix.itemsize % 16 for offset in offsets)


def require_32_bit_offsets(*matrices):
    """Refuse a product whose matrix spans 2³¹ entries or more, from its first to its last."""
    for matrix in matrices:
        last = sum((side - 1) * stride for side, stride in zip(matrix.shape, matrix.stride(), strict=True))
        assert last + 1 < 2**31, f"a product of {tuple(matrix.shape)} needs 64-bit offsets"


def hides_a_temporary(func, args):
    """Tell whether this reduces across so many stored rows that torch allocates memory of its own."""
    if func.overloadpacket not in (aten.amax, aten.amin, aten.sum) or len(args) < 2 or not args[1]:
        return False
    values, axes = args[0], [axis % args[0].dim() for axis in args[1]]
    long_axes = [axis for axis in range(values.dim()) if values.shape[axis] > 1]
    is_across_rows = bool(long_axes) and min(long_axes, key=values.stride) not in axes
    return is_across_rows and math.prod(values.shape[axis] for axis in axes) >= 1024


def require_int8_rules(card, a, b, out):
    """torch's checks on CUDA, and the one layout that cuBLAS takes on every card at full speed."""
    require_32_bit_offsets(a, b, out)
    rules = {
        "int8 tensor cores": card.capability >= (7, 5),
        "int8 operands and an int32 result": (a.dtype, b.dtype, out.dtype)
        == (torch.int8, torch.int8, torch.int32),
        "more than 16 rows": len(a) > 16,
        "k and n in multiples of 8": all(side > 0 and side % 8 == 0 for side in b.shape),
        "a contiguous result of the right shape": out.is_contiguous() and out.shape == (len(a), b.shape[1]),
        "operands that are dense along k": a.stride(1) == b.stride(0) == 1,
        "a pitch of 16 bytes": not any(map(has_odd_pitch, (a, b, out))),
        "a depth at which int32 cannot overflow": len(b) < 1 << 17,
    }
    # Not a RuntimeError, which would pass for the card's fault and be worked around.
    assert all(rules.values()), f"_int_mm needs {[rule for rule, holds in rules.items() if not holds]}"


def multiply_int8(card, a, b, out):
    """Through float64, which is exact, since not every processor has instructions for it."""
    sums = a.double() @ b.double()
    return out.copy_(sums.clamp(-(2**15), 2**15 - 1) if card.saturates_int8 else sums)


def uses_tf32(card, dtype):
    is_asked = card.forces_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return dtype == torch.float32 and card.capability >= (8, 0) and is_asked


class Runtime:
    """A mode supplies `new_stream`, `new_event`, `new_tensor` and `dispatch`."""

    def __init__(self, cards, torch_cuda="13.0", driver_cuda=(13, 0), has_nvml=True):
        """`torch_cuda` is the version that torch was built for, or None for a CPU build.

        `driver_cuda` is the newest version that the driver supports.
        """
        self.cards = list(cards)
        self.lock = threading.RLock()
        self.pinned = {}
        self.most_pinned = 0
        self.streams = []
        self.contexts_made_under_pythons_lock = 0
        self.can_pin = True
        self.torch_cuda = torch_cuda
        self.driver_cuda = driver_cuda
        self.has_nvml = has_nvml
        self.before_allocation = lambda card: None
        self._thread = threading.local()
        self._default_streams = {}

    def on_free(self, allocation):
        pass

    def make_context(self, card, holds_python):
        self.contexts_made_under_pythons_lock += holds_python
        card.has_context = True

    def use(self, card, holds_python=False):
        """torch's operations release Python's lock; its calls about devices and streams do not."""
        if not card.has_context:
            self.make_context(card, holds_python)
        card.check()

    def is_pinned(self, address):
        """The start of the pinned range that holds an address, in a list."""
        return [start for start, size in list(self.pinned.items()) if start <= address < start + size]

    def card(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        return self.cards[getattr(self._thread, "index", 0) if index is None else index]

    def stream_on(self, card):
        """This thread's current stream there."""
        self.use(card)
        if stream := vars(self._thread).setdefault("streams", {}).get(card):
            return stream
        return self.default_stream(card)

    def default_stream(self, card):
        self.use(card)
        with self.lock:
            if card not in self._default_streams:
                self._default_streams[card] = self.new_stream(card, "default")
            return self._default_streams[card]

    def _make_stream(self, device, priority=0):
        self.use(self.card(device), holds_python=True)
        role = next(vars(self._thread).setdefault("roles", itertools.cycle(ROLES)))
        stream = self.new_stream(self.card(device), role)
        stream.priority = priority
        self.streams.append(stream)
        return stream

    def _set_device(self, device):
        self.use(self.card(device), holds_python=True)
        self._thread.index = self.cards.index(self.card(device))

    def _synchronize(self, device="cuda"):
        card = self.card(device)
        for stream in (self.stream_on(card), *self.streams):
            if stream.card is card:
                stream.finish()

    def _set_stream(self, stream):
        self._thread.index = self.cards.index(stream.card)
        vars(self._thread).setdefault("streams", {})[stream.card] = stream

    def _properties(self, index):
        card = self.cards[index]
        major, minor = card.capability
        sizes = {"total_memory": card.capacity, "multi_processor_count": 68}
        return SimpleNamespace(name=card.model, uuid=card.uuid, major=major, minor=minor, **sizes)

    def _register(self, address, nbytes, flags):
        self.use(self.card("cuda"))
        # Some kernels refuse over 2 GB in one call.
        if not self.can_pin or nbytes > 2 * 10**9 or self.is_pinned(address):
            return 2
        with self.lock:
            self.pinned[address] = nbytes
            self.most_pinned = max(self.most_pinned, sum(self.pinned.values()))
        return 0

    def _unregister(self, address):
        if self.card("cuda").failure:
            return 214
        with self.lock:
            del self.pinned[address]
        return 0

    def _initialise(self):
        if self.driver_cuda[0] < int(self.torch_cuda.partition(".")[0]):
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
        if not self.cards:
            raise RuntimeError("No CUDA GPUs are available")

    def _is_available(self):
        if self.torch_cuda is None:
            return False
        try:
            self._initialise()
        except RuntimeError as error:
            if self.cards:
                warnings.warn(f"CUDA initialization: {error}", stacklevel=2)
            return False
        return True

    def _memory_info(self, device="cuda"):
        card = self.card(device)
        self.use(card)
        return card.capacity - card.taken - card.taken_unseen - card.reserved, card.capacity

    def _empty_cache(self):
        with self.lock:
            for card in self.cards:
                card.empty_cache()

    def _factory(self, real):
        def make(*args, device=None, **kwargs):
            if device is None or torch.device(device).type != "cuda":
                return real(*args, device=device, **kwargs)
            return self.new_tensor(self.card(device), real, args, kwargs)

        return make

    def _mover(self, real):
        def to(tensor, *args, **kwargs):
            if args and isinstance(args[0], torch.device) and args[0].type == "cuda":
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=args[0]).copy_(tensor)
            return real(tensor, *args, **kwargs)

        return to

    def _nvml(self):
        def by_uuid(name):
            for card in self.cards:
                if name == f"GPU-{card.uuid}":
                    return card
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

        def initialise():
            if not self.has_nvml:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        return {
            "nvmlInit": initialise,
            "nvmlDeviceGetCount": lambda: len(self.cards),
            "nvmlSystemGetCudaDriverVersion": lambda: 1000 * self.driver_cuda[0] + 10 * self.driver_cuda[1],
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetHandleByUUID": by_uuid,
            # NVML's order is not CUDA's.
            "nvmlDeviceGetIndex": lambda card: self.cards[::-1].index(card),
            "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(
                free=card.capacity - card.taken - card.reserved
            ),
            "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.load),
            "nvmlDeviceGetComputeMode": lambda card: (
                pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS * card.exclusive
            ),
            "nvmlDeviceGetComputeRunningProcesses": lambda card: [
                # As in a container: not even our own process has the number that we know it by.
                SimpleNamespace(pid=pid)
                for pid, is_there in ((5_000_001, card.taken), (5_000_002, card.has_context))
                if is_there
            ],
        }

    def patches(self):
        cudart = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        cuda = {
            "is_available": self._is_available,
            "init": self._initialise,
            "get_arch_list": lambda: _ARCHITECTURES[self.torch_cuda].split(),
            "default_stream": lambda device: self.default_stream(self.card(device)),
            "device_count": lambda: len(self.cards),
            "get_device_properties": self._properties,
            "set_device": self._set_device,
            "set_stream": self._set_stream,
            "current_stream": lambda device: self.stream_on(self.card(device)),
            "Stream": self._make_stream,
            "Event": self.new_event,
            "cudart": lambda: cudart,
            "synchronize": self._synchronize,
            "memory_reserved": lambda device="cuda": self.card(device).reserved,
            "memory_allocated": lambda device="cuda": self.card(device).allocated,
            "mem_get_info": self._memory_info,
            "set_per_process_memory_fraction": lambda share: None,
            "empty_cache": self._empty_cache,
        }
        factories = {
            name: self._factory(getattr(torch, name)) for name in ("empty", "arange", "zeros", "ones", "full")
        }
        return {
            torch.cuda: cuda,
            torch: factories,
            torch.version: {"cuda": self.torch_cuda},
            torch._C: {"_cuda_hasPrimaryContext": lambda index: self.cards[index].has_context},
            torch.Tensor: {"to": self._mover(torch.Tensor.to)},
            pynvml: self._nvml(),
        }

    @contextmanager
    def installed(self):
        # The first meta operation imports much of torch, which must not see the patches.
        torch.ones(2, 2, device="meta").amax(1).sort()
        with ExitStack() as stack:
            for module, replacements in self.patches().items():
                stack.enter_context(mock.patch.multiple(module, create=True, **replacements))
            yield self
