"""No data, full size. Each copy and product takes the time that the machine gives it, on the real clock."""

import bisect
import threading
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from tests.virtual_cuda.runtime import Allocation, Runtime, VirtualTensor, card_of, tensors_in

aten = torch.ops.aten
_REDUCTIONS = (aten.amax, aten.amin, aten.aminmax)


class Resource:
    """Something that does one piece of work at a time, and is booked ahead into its first free gaps."""

    def __init__(self):
        self._busy = []
        self._lock = threading.Lock()

    def book(self, start, seconds):
        """When the work ends."""
        with self._lock:
            now = time.perf_counter()
            self._busy = [interval for interval in self._busy if interval[1] > now]
            end, index = start, bisect.bisect(self._busy, start, key=lambda interval: interval[1])
            while index < len(self._busy) and self._busy[index][0] < end + seconds:
                begins, ends = self._busy.pop(index)
                seconds -= max(0, begins - end)
                start, end = min(start, begins), ends
            self._busy.insert(index, (start, end + seconds))
            return end + seconds


def sleep_until(moment):
    time.sleep(max(0, moment - time.perf_counter()))


@dataclass
class Hardware:
    """RTX 3080s in a PCIe server. Rates are in bytes or operations a second."""

    link: float = 12e9
    all_links: float = 48e9  # both directions together
    host_copy: float = 10e9
    all_host_copies: float = 30e9
    disk: float = 3e9
    card_memory: float = 760e9
    flops: dict = field(
        default_factory=lambda: {
            torch.float32: 29.8e12,
            torch.float64: 0.47e12,
            torch.bfloat16: 59.5e12,
            torch.float16: 59.5e12,
        }
    )

    def disk_rate(self, run_bytes):
        lengths, rates = (
            np.log([4096, 16 << 10, 64 << 10, 256 << 10, 1 << 20]),
            [0.4e9, 0.9e9, 1.1e9, 2.7e9, 3.5e9],
        )
        return min(self.disk, np.interp(np.log(run_bytes), lengths, rates) * min(1, run_bytes / 4096))


class _Stream:
    def __init__(self, card):
        self.card, self._free_at = card, 0.0

    @property
    def free_at(self):
        return max(self._free_at, time.perf_counter())

    def occupy_until(self, moment):
        self._free_at = max(self._free_at, moment)

    def wait_event(self, event):
        self.occupy_until(event.time)

    def synchronize(self):
        sleep_until(self._free_at)


class _Event:
    time = 0.0

    def record(self, stream):
        self.time = stream.free_at

    def query(self):
        return self.time <= time.perf_counter()

    def synchronize(self):
        sleep_until(self.time)

    def elapsed_time(self, later):
        return (later.time - self.time) * 1000


class _HostTensor(VirtualTensor):
    def numpy(self):
        return np.broadcast_to(torch.zeros((), dtype=self.dtype).numpy(), self.shape)

    def data_ptr(self):
        return self.address


class PacedCuda(Runtime):
    def __init__(self, cards, hardware=None):
        super().__init__(cards)
        self.hardware = hardware or Hardware()
        self.bytes_uploaded = 0
        self._links, self._host_memory, self._disk = Resource(), Resource(), Resource()
        self._processors = {card: Resource() for card in self.cards}

    def use_disk(self, nbytes, run_bytes):
        sleep_until(self._disk.book(time.perf_counter(), nbytes / self.hardware.disk_rate(run_bytes)))

    def copy_on_host(self, nbytes):
        now = time.perf_counter()
        shared = self._host_memory.book(now, nbytes / self.hardware.all_host_copies)
        sleep_until(max(shared, now + nbytes / self.hardware.host_copy))

    def new_stream(self, card, role):
        return _Stream(card)

    def new_event(self, **options):
        return _Event()

    def new_tensor(self, card, factory, args, kwargs):
        inner = factory(*args, device="meta", **kwargs)
        return VirtualTensor(self, inner, Allocation(self, card, inner.nbytes))

    def patches(self):
        real = torch.from_numpy

        def from_numpy(array):
            strides = [stride // array.itemsize for stride in array.strides]
            inner = torch.empty_strided(array.shape, strides, dtype=real(array[:0]).dtype, device="meta")
            tensor = _HostTensor(self, inner, None)
            tensor.address = array.ctypes.data
            return tensor

        patches = super().patches()
        patches[torch]["from_numpy"] = from_numpy
        return patches

    def dispatch(self, func, args, kwargs):
        tensors = list(tensors_in(args, kwargs))
        if card := next(filter(None, map(card_of, tensors)), None):
            self._on_card(card, func, args, tensors)
        else:
            self.copy_on_host(max(tensor.nbytes for tensor in tensors))
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if func.overloadpacket in _REDUCTIONS:
            # As if every entry were 1.
            kept = [side for axis, side in enumerate(args[0].shape) if args[1:] and axis not in args[1]]
            ones = torch.ones(kept, dtype=args[0].dtype)
            return (ones, ones) if func.overloadpacket is aten.aminmax else ones
        assert func.overloadpacket in (aten.clone, aten.abs), f"{func} is not modelled"
        inner = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
        return (
            VirtualTensor(self, inner, Allocation(self, card, inner.nbytes))
            if card
            else _HostTensor(self, inner, None)
        )

    def _on_card(self, card, func, args, tensors):
        stream, hardware = self.stream_on(card), self.hardware
        start = stream.free_at
        if None in map(card_of, tensors):
            nbytes = args[0].nbytes
            with self.lock:
                self.bytes_uploaded += nbytes * bool(card_of(args[0]))
            stream.occupy_until(
                max(self._links.book(start, nbytes / hardware.all_links), start + nbytes / hardware.link)
            )
            return
        seconds = sum(tensor.nbytes for tensor in tensors) / hardware.card_memory
        if func.overloadpacket is aten.addmm:
            a, b = args[1:3]
            seconds = max(seconds, 2 * a.numel() * b.shape[1] / hardware.flops[a.dtype])
        else:
            # An operand that is updated in place is both read and written.
            seconds += args[0].nbytes / hardware.card_memory * (len(tensors) == 2)
        if func.overloadpacket is aten.clone:
            # A copy of a few entries slips in between a product's thread blocks.
            stream.occupy_until(start + seconds)
        else:
            stream.occupy_until(self._processors[card].book(start, seconds / card.speed))
