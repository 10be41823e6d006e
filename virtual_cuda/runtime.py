"""Replace `torch.cuda` by virtual GPUs, with the contexts, streams and pinning that both modes share."""

import itertools
import threading
import warnings
from abc import ABC, abstractmethod
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

from virtual_cuda.nvml import nvml_functions

# What torch's wheels are built for, by their version of CUDA.
_ARCHITECTURES = {
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
}
ROLES = ("upload", "multiply", "download")  # in the order in which a lane makes its streams
_MAX_PINNED_AT_ONCE = 2 * 10**9  # Some Linux kernels refuse more bytes in one call.
_CUDA_SUCCESS = 0
_CUDA_ERROR_MEMORY_ALLOCATION = 2
_CUDA_ERROR_ECC_UNCORRECTABLE = 214


class Runtime(ABC):
    """A virtual CUDA runtime, which replaces torch's functions for CUDA while it is `installed()`.

    As in CUDA, each thread has a current GPU, and a current stream on each GPU. A mode is a subclass, which
    decides what streams, events and operations do.
    """

    def __init__(self, cards, torch_cuda="13.0", driver_cuda=(13, 0), has_nvml=True):
        """Make a runtime with these GPUs, and this installation of CUDA.

        `torch_cuda` is the version that torch was built for, or None for a CPU build. `driver_cuda` is the
        newest version that the driver supports.
        """
        self.cards = list(cards)
        self.lock = threading.RLock()
        self.pinned = {}  # the size of each pinned range, by its address
        self.most_pinned = 0
        self.streams = []  # all but the default ones
        self.contexts_made_under_pythons_lock = 0
        self.can_pin = True
        self.torch_cuda = torch_cuda
        self.driver_cuda = driver_cuda
        self.has_nvml = has_nvml
        self.before_allocation = lambda card: None  # a test's hook, which may raise
        self._thread = threading.local()
        self._default_streams = {}

    @abstractmethod
    def new_stream(self, card, role):
        """Return a stand-in for `torch.cuda.Stream`. `role` is one of `ROLES`, or "default"."""

    @abstractmethod
    def new_event(self, **options):
        """Return a stand-in for `torch.cuda.Event`."""

    @abstractmethod
    def new_tensor(self, card, factory, args, kwargs):
        """Return the `VirtualTensor` that a factory such as `torch.zeros` would make on a GPU."""

    @abstractmethod
    def dispatch(self, func, args, kwargs):
        """Queue the aten operation `func`, which involves a `VirtualTensor`, and return its results."""

    def on_free(self, allocation):  # noqa: B027
        """React to memory on a GPU being freed. By default nothing happens."""

    def make_context(self, card, holds_python):
        """Make a GPU's context, which takes long on a real one, during a call that may hold Python's lock."""
        self.contexts_made_under_pythons_lock += holds_python
        card.has_context = True

    def use(self, card, holds_python=False):
        """Begin a call on a GPU: make its context if this is the first, and raise if it has failed.

        torch's operations release Python's lock, but its calls about devices and streams hold it.
        """
        if not card.has_context:
            self.make_context(card, holds_python)
        card.raise_if_failed()

    def pinned_range_at(self, address):
        """Return the start of the pinned range that holds an address, or None if it is not pinned."""
        for start, size in list(self.pinned.items()):
            if start <= address < start + size:
                return start
        return None

    def card(self, device):
        """Return the GPU that a device or an index names. Plain "cuda" names this thread's current one."""
        index = device if isinstance(device, int) else torch.device(device).index
        return self.cards[getattr(self._thread, "index", 0) if index is None else index]

    def stream_on(self, card):
        """Return this thread's current stream on a GPU."""
        self.use(card)
        return self._current_streams().get(card) or self.default_stream(card)

    def _current_streams(self):
        """Return the streams that this thread has made current, by their GPU."""
        return vars(self._thread).setdefault("streams", {})

    def default_stream(self, card):
        self.use(card)
        with self.lock:
            if card not in self._default_streams:
                self._default_streams[card] = self.new_stream(card, "default")
            return self._default_streams[card]

    def _make_stream(self, device, priority=0):
        """Make a stream, whose role is told from the order in which this thread makes them."""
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
        self._current_streams()[stream.card] = stream

    def _properties(self, index):
        card = self.cards[index]
        major, minor = card.capability
        sizes = {"total_memory": card.capacity, "multi_processor_count": 68}
        return SimpleNamespace(name=card.model, uuid=card.uuid, major=major, minor=minor, **sizes)

    def pin(self, address, nbytes, flags):
        """Imitate `cudaHostRegister`, which returns an error code."""
        self.use(self.card("cuda"))
        if not self.can_pin or nbytes > _MAX_PINNED_AT_ONCE or self.pinned_range_at(address):
            return _CUDA_ERROR_MEMORY_ALLOCATION
        with self.lock:
            self.pinned[address] = nbytes
            self.most_pinned = max(self.most_pinned, sum(self.pinned.values()))
        return _CUDA_SUCCESS

    def unpin(self, address):
        """Imitate `cudaHostUnregister`, which fails once the current GPU is lost."""
        if self.card("cuda").failure:
            return _CUDA_ERROR_ECC_UNCORRECTABLE
        with self.lock:
            del self.pinned[address]
        return _CUDA_SUCCESS

    def _initialise(self):
        if self.driver_cuda[0] < int(self.torch_cuda.partition(".")[0]):
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
        if not self.cards:
            raise RuntimeError("No CUDA GPUs are available")

    def _is_available(self):
        """Imitate `torch.cuda.is_available`, which only warns of a driver that is too old."""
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

    def _factory_with_gpus(self, real):
        """Wrap a factory such as `torch.zeros`, so that it makes virtual tensors for a CUDA device."""

        def make(*args, device=None, **kwargs):
            if device is None or torch.device(device).type != "cuda":
                return real(*args, device=device, **kwargs)
            return self.new_tensor(self.card(device), real, args, kwargs)

        return make

    def _to_with_gpus(self, real):
        """Wrap `Tensor.to`, so that it can upload to a virtual GPU."""

        def to(tensor, *args, **kwargs):
            if args and isinstance(args[0], torch.device) and args[0].type == "cuda":
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=args[0]).copy_(tensor)
            return real(tensor, *args, **kwargs)

        return to

    def patches(self):
        """Return what `installed` replaces: for each module or class, the new attributes by name."""
        cudart = SimpleNamespace(cudaHostRegister=self.pin, cudaHostUnregister=self.unpin)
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
            name: self._factory_with_gpus(getattr(torch, name))
            for name in ("empty", "arange", "zeros", "ones", "full")
        }
        return {
            torch.cuda: cuda,
            torch: factories,
            torch.version: {"cuda": self.torch_cuda},
            torch._C: {"_cuda_hasPrimaryContext": lambda index: self.cards[index].has_context},
            torch.Tensor: {"to": self._to_with_gpus(torch.Tensor.to)},
            pynvml: nvml_functions(self),
        }

    @contextmanager
    def installed(self):
        """Replace CUDA by this runtime within the context, for every thread."""
        # The first meta operation imports much of torch, which must not see the patches.
        torch.ones(2, 2, device="meta").amax(1).sort()
        with ExitStack() as stack:
            for module, replacements in self.patches().items():
                stack.enter_context(mock.patch.multiple(module, create=True, **replacements))
            yield self
