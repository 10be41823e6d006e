"""Full size, in real time: each start, copy, product, read and write takes what the hardware would.

Large matrices must be all zeros. Work on them is then charged and skipped, so that their pages are never
touched. Work on small tensors, such as a card's trial, is charged and done.
"""

import bisect
import ctypes
import functools
import mmap
import os
import threading
import time
from types import SimpleNamespace

import psutil
import torch

from blockmm.forms.filter import GROUP_WIDTH
from blockmm.util import system
from virtual_cuda.hardware import Hardware
from virtual_cuda.runtime import (
    Allocation,
    Runtime,
    VirtualTensor,
    card_of,
    has_odd_pitch,
    mapped,
    multiply_int8,
    require_32_bit_offsets,
    require_int8_rules,
    results_like,
    tensors_in,
    uses_tf32,
)

aten = torch.ops.aten
_SMALL = 1 << 16  # entries
_REDUCTIONS = (aten.amax, aten.amin, aten.aminmax)
_GATHERS = (aten.index, aten.index_select, aten.gather)
_FILLS = (aten.fill_, aten.masked_fill_)
_SECTOR = 32  # bytes
_LEAST_SLEEP = 2e-3  # shorter reads and writes are added up, since a sleep overshoots
_MAP_NORESERVE = 0x4000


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


def _untouched(like):
    memory = mmap.mmap(-1, max(1, like.nbytes), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)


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

    def finish(self):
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
        return self.inner.numpy()


class PacedCuda(Runtime):
    def __init__(self, cards, hardware=None, hit_share=0.0):
        """There is no data to search, so `hit_share` of a strip's entries count as reaching their bars.

        Each of them is in a group of its own.
        """
        super().__init__(cards)
        self._hit_share = hit_share
        self.hardware = hardware or Hardware()
        self.bytes_uploaded = self.odd_products = 0
        self.started_at = 0.0  # when the last context was made and the last page pinned
        self._links, self._host_memory, self._disk = Resource(), Resource(), Resource()
        self._processors = {card: Resource() for card in self.cards}
        self._context_lock, self._pinning = threading.Lock(), Resource()
        self._touched = {}
        self._disk_rate = functools.cache(self.hardware.disk_rate)

    def make_context(self, card, holds_python):
        with self._context_lock:
            if not card.has_context:
                library = ctypes.PyDLL(None) if holds_python else ctypes.CDLL(None)
                library.usleep(round(self.hardware.context_seconds * 1e6))
                super().make_context(card, holds_python)
                self.started_at = time.perf_counter()

    def _register(self, address, nbytes, flags):
        is_touched = self._touched.pop(address, 0) >= nbytes
        rate = self.hardware.pin_touched if is_touched else self.hardware.pin_untouched
        sleep_until(self._pinning.book(time.perf_counter(), nbytes / rate))
        self.started_at = time.perf_counter()
        return super()._register(address, nbytes, flags)

    def use_disk(self, run_bytes):
        owed = getattr(self._thread, "disk_seconds", 0.0) + run_bytes / self._disk_rate(run_bytes)
        if owed >= _LEAST_SLEEP:
            sleep_until(self._disk.book(time.perf_counter(), owed))
            owed = 0.0
        self._thread.disk_seconds = owed

    def new_stream(self, card, role):
        return _Stream(card)

    def new_event(self, **options):
        return _Event()

    def new_tensor(self, card, factory, args, kwargs):
        like = factory(*args, device="meta", **kwargs)
        allocation = Allocation(self, card, like.nbytes)
        inner = factory(*args, **kwargs) if like.numel() <= _SMALL else _untouched(like)
        return VirtualTensor(self, inner, allocation)

    def patches(self):
        real_from_numpy, real_write_at = torch.from_numpy, system.write_at

        def write_at(file, offset, data):
            if len(data) <= _SMALL:
                real_write_at(file, offset, data)
            elif os.fstat(file.fileno()).st_size < offset + len(data):
                file.truncate(offset + len(data))
            if len(data):
                self.use_disk(len(data))

        patches = super().patches()
        patches[torch]["from_numpy"] = lambda array: _HostTensor(self, real_from_numpy(array), None)
        return patches | {
            system: {
                "read_run": lambda path, file, offset, into: self.use_disk(len(into)),
                "write_at": write_at,
                "is_cached": lambda file, offset: False,
            },
            os: {
                "fsync": lambda descriptor: time.sleep(self.hardware.fsync_seconds),
                "sched_getaffinity": lambda process: range(self.hardware.cores),
            },
            psutil: {"virtual_memory": lambda: SimpleNamespace(available=self.hardware.ram_bytes)},
        }

    def dispatch(self, func, args, kwargs):
        tensors = list(tensors_in(args, kwargs))
        if not (card := next(filter(None, map(card_of, tensors)), None)):
            self._charge_host(func, tensors)
        elif func._schema.is_mutable:
            self._charge_card(card, func, args, tensors)

        is_survey = not card and func.overloadpacket in _REDUCTIONS
        # What is gathered from data that does not exist means nothing.
        is_void = card and func.overloadpacket in _GATHERS
        is_real = not is_survey and not is_void and all(tensor.numel() <= _SMALL for tensor in tensors)
        if func._schema.is_mutable:
            # A product that was skipped would never overwrite a blank in its buffer.
            is_blank = card and func.overloadpacket in _FILLS and args[0].allocation.nbytes > 8 * _SMALL
            is_blank = is_blank and args[0].is_floating_point()
            if is_real and not is_blank:
                _perform(card, func, args, kwargs)
            return kwargs.get("out", args[0])
        if func.overloadpacket is aten.count_nonzero and card:
            results = self._count(args[0])
        elif is_real:
            results = _perform(card, func, args, kwargs)
        else:
            (results,), _ = mapped(_stand_in, [results_like(func, args, kwargs)], {})
        if not is_survey:
            (results,), _ = mapped(lambda inner: self._wrapped(card, inner), [results], {})
        if card:
            self._occupy(
                card, _moved(func, tensors, [*tensors_in([results], {})]) / self.hardware.card_memory
            )
        return results

    def _count(self, mask):
        if mask.shape[-1] != GROUP_WIDTH:
            self._thread.hit_count = round(mask.numel() * GROUP_WIDTH * self._hit_share)
        return torch.tensor(self._thread.hit_count)

    def _wrapped(self, card, inner):
        if card:
            return VirtualTensor(self, inner, Allocation(self, card, inner.nbytes))
        return _HostTensor(self, inner, None)

    def _charge_host(self, func, tensors):
        hardware, now = self.hardware, time.perf_counter()
        nbytes, rate = max(tensor.nbytes for tensor in tensors), hardware.host_copy
        if func is aten.zero_.default:
            self._touched[tensors[0].data_ptr()], rate = nbytes, hardware.touch
        alone = now + nbytes / (rate * min(hardware.cores, torch.get_num_threads()))
        sleep_until(max(alone, self._host_memory.book(now, nbytes / hardware.all_host_copies)))

    def _charge_card(self, card, func, args, tensors):
        stream, hardware = self.stream_on(card), self.hardware
        start = stream.free_at + hardware.launch_seconds
        if func is aten.copy_.default and None in map(card_of, tensors):
            nbytes, is_upload = args[0].nbytes, bool(card_of(args[0]))
            with self.lock:
                self.bytes_uploaded += nbytes * is_upload
            end = max(self._links.book(start, nbytes / hardware.all_links), start + nbytes / hardware.link)
            stream.occupy_until(end)
            if args[2:] != (True,) or not self.is_pinned(args[is_upload].data_ptr()):
                sleep_until(end + nbytes / hardware.host_copy)
            return
        if func.overloadpacket is aten.addmm:
            seconds = self._product_seconds(card, *args[:3])
        elif func.overloadpacket is aten._int_mm:
            require_int8_rules(card, *tensors)
            seconds = self._product_seconds(card, tensors[2], *args)
        else:
            is_updated = func._schema.name.endswith("_") and func not in (
                aten.copy_.default,
                aten.zero_.default,
            )
            moved = sum(tensor.nbytes for tensor in tensors) + (args[0].nbytes if is_updated else 0)
            moved += _transposing_bytes(tensors) + _rereading_bytes(tensors)
            seconds = moved / hardware.card_memory
        self._occupy(card, seconds)

    def _occupy(self, card, seconds):
        stream = self.stream_on(card)
        start = stream.free_at + self.hardware.launch_seconds
        # One queue for all of a card's kernels, so that none overtakes a running product.
        stream.occupy_until(self._processors[card].book(start, seconds / card.speed))

    def _product_seconds(self, card, out, a, b):
        require_32_bit_offsets(a, b, out)
        hardware = self.hardware
        unit = (
            "half"
            if a.itemsize == 2
            else "tf32"
            if uses_tf32(card, a.dtype)
            else str(a.dtype.to_real() if a.is_complex() else a.dtype)[6:]
        )
        seconds = (8 if a.is_complex() else 2) * a.numel() * b.shape[1] / hardware.product_rate(unit)
        if any(map(has_odd_pitch, (a, b, out))):
            self.odd_products += 1
            if unit in ("half", "tf32"):
                seconds *= hardware.odd_pitch_slowdown
        return max(seconds, (2 * out.nbytes + a.nbytes + b.nbytes) / hardware.card_memory)


def _inner(tensor):
    return tensor.inner if isinstance(tensor, VirtualTensor) else tensor


def _perform(card, func, args, kwargs):
    args, kwargs = mapped(_inner, args, kwargs)
    if func.overloadpacket is aten._int_mm:
        return multiply_int8(card, *args, **kwargs)
    if func is aten.addmm.dtype_out:
        total, a, b, dtype = args
        return torch.addmm(total, a.to(dtype), b.to(dtype), **kwargs)
    return func(*args, **kwargs)


def _transposing_bytes(tensors):
    """Where the matrices of one pass differ in their order, each entry of one costs a sector."""
    matrices = [tensor for tensor in tensors if tensor.dim() == 2 and min(tensor.shape) > 1]
    return _SECTOR * matrices[0].numel() if len({each.stride(1) == 1 for each in matrices}) > 1 else 0


def _rereading_bytes(tensors):
    """A matrix that is broadcast along a further axis is read again for each place on it."""
    deepest = max(tensors, key=torch.Tensor.dim)
    return sum(each.nbytes * (len(deepest) - 1) for each in tensors if (each.dim(), deepest.dim()) == (2, 3))


def _moved(func, given, results):
    """A gather reads only what it takes, but a sector of 32 bytes for each entry that has no neighbour."""
    written = sum(tensor.nbytes for tensor in results)
    if func.overloadpacket not in _GATHERS:
        return written + sum(tensor.nbytes for tensor in given)
    has_runs = results[0].dim() > 1 and given[0].stride(-1) == 1
    return (
        written
        + sum(tensor.nbytes for tensor in given[1:])
        + (written if has_runs else _SECTOR * results[0].numel())
    )


@functools.lru_cache(256)
def _blank(shape, dtype):
    """Nothing is ever written to it, so it can be shared."""
    return _untouched(torch.empty(shape, dtype=dtype, device="meta"))


def _stand_in(like):
    """A survey finds ones, as it would find ordinary numbers in real data."""
    return (
        torch.ones(like.shape, dtype=like.dtype) if like.numel() <= _SMALL else _blank(like.shape, like.dtype)
    )
