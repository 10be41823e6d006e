"""Run jobs of full size in real time: each start, copy, product, read and write takes what hardware would.

Large matrices must be all zeros. Work on them is *charged*, which books its time on the resources that it
needs, and then skipped, so their pages are never touched. Work on small tensors, such as a GPU's self-test,
is charged and also done. A GPU's work is only booked ahead: the host sleeps when it waits for that work.
"""

import bisect
import ctypes
import functools
import math
import mmap
import os
import threading
import time
from types import SimpleNamespace

import psutil
import torch

from blockmm.forms.filter import GROUP_WIDTH
from blockmm.util import system
from virtual_cuda import traffic
from virtual_cuda.card import Allocation
from virtual_cuda.hardware import Hardware
from virtual_cuda.rules import (
    has_odd_pitch,
    has_ragged_rows,
    multiply_int8,
    require_32_bit_offsets,
    require_int8_rules,
    uses_tf32,
)
from virtual_cuda.runtime import Runtime
from virtual_cuda.shapes import invent_results
from virtual_cuda.tensors import (
    VirtualTensor,
    card_of,
    is_transfer,
    map_arguments,
    map_tensors,
    tensors_in,
    unwrapped,
)

aten = torch.ops.aten
_MAX_REAL_ENTRIES = 1 << 16  # Work on larger tensors, and a write of more bytes, is skipped.
_PEAK_REDUCTIONS = (aten.amax, aten.amin, aten.aminmax)
_FILLS = (aten.fill_, aten.masked_fill_)
_MIN_SLEEP_SECONDS = 2e-3  # Shorter reads and writes are added up, since a sleep overshoots.
_MAP_NORESERVE = 0x4000


class Resource:
    """Something that does one piece of work at a time, such as a disk, whose time is booked ahead."""

    def __init__(self):
        self._busy = []  # the (start, end) of each booked interval, in order
        self._lock = threading.Lock()

    def book(self, start, seconds):
        """Fill the first free gaps from `start` on with `seconds` of work, and return when it ends."""
        with self._lock:
            now = time.perf_counter()
            self._busy = [interval for interval in self._busy if interval[1] > now]
            index = bisect.bisect(self._busy, start, key=lambda interval: interval[1])
            # Each booking that the work runs into is merged with it, and the rest of the work goes after.
            resumes_at = start
            while index < len(self._busy) and self._busy[index][0] < resumes_at + seconds:
                booked_start, booked_end = self._busy.pop(index)
                seconds -= max(0, booked_start - resumes_at)
                start = min(start, booked_start)
                resumes_at = booked_end
            end = resumes_at + seconds
            self._busy.insert(index, (start, end))
            return end


def sleep_until(moment):
    time.sleep(max(0, moment - time.perf_counter()))


class _Stream:
    """A stream, which is only the moment at which the work queued so far will be done."""

    def __init__(self, card):
        self.card = card
        self._free_at = 0.0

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
    """An event, which is only the moment at which its stream will reach it."""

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
    """A tensor on the host, which is wrapped so that its copies are charged and skipped too."""

    def numpy(self):
        return self.inner.numpy()


class PacedCuda(Runtime):
    """The virtual CUDA of the simulations. It also stands in for the host's disk, cores and memory."""

    def __init__(self, cards, hardware=None, candidate_share=0.0):
        """Simulate these GPUs in a machine with the rates of `hardware`.

        There is no data to search, so a search finds that `candidate_share` of each strip's entries reach
        their cutoffs, each in a group of its own.
        """
        super().__init__(cards)
        self.hardware = hardware or Hardware()
        self._candidate_share = candidate_share
        self.bytes_uploaded = 0
        self.odd_products = 0  # those with a matrix whose rows are not aligned
        self.started_at = 0.0  # when the last context was made and the last page pinned

        self._links = Resource()
        self._host_memory = Resource()
        self._disk = Resource()
        self._pinning = Resource()
        self._processors = {card: Resource() for card in self.cards}
        self._context_lock = threading.Lock()  # A process makes one context at a time.
        self._touched_bytes = {}  # of host buffers that were zeroed and not yet pinned, by their address
        self._disk_rate = functools.cache(self.hardware.disk_rate)

    def make_context(self, card, holds_python):
        with self._context_lock:
            if not card.has_context:
                # A call through PyDLL keeps Python's lock, and so stops every other thread, as torch's would.
                library = ctypes.PyDLL(None) if holds_python else ctypes.CDLL(None)
                library.usleep(round(self.hardware.context_seconds * 1e6))
                super().make_context(card, holds_python)
                self.started_at = time.perf_counter()

    def pin(self, address, nbytes, flags):
        is_touched = self._touched_bytes.pop(address, 0) >= nbytes
        rate = self.hardware.pin_touched if is_touched else self.hardware.pin_untouched
        sleep_until(self._pinning.book(time.perf_counter(), nbytes / rate))
        self.started_at = time.perf_counter()
        return super().pin(address, nbytes, flags)

    def use_disk(self, run_bytes):
        """Sleep for a read or a write of this many consecutive bytes, in turn with other threads."""
        owed = getattr(self._thread, "disk_seconds", 0.0) + run_bytes / self._disk_rate(run_bytes)
        if owed >= _MIN_SLEEP_SECONDS:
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
        inner = factory(*args, **kwargs) if like.numel() <= _MAX_REAL_ENTRIES else _untouched_zeros(like)
        return VirtualTensor(self, inner, allocation)

    def patches(self):
        real_from_numpy = torch.from_numpy
        real_write_at = system.write_at

        def write_at(file, offset, data):
            """Write small data, such as metadata. For large data, only extend the file with a hole."""
            if len(data) <= _MAX_REAL_ENTRIES:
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
        card = next(filter(None, map(card_of, tensors)), None)
        if card is None:
            self._charge_host(func, tensors)
        if func._schema.is_mutable:
            return self._run_in_place(card, func, args, kwargs, tensors)
        if card is not None:
            return self._run_on_gpu(card, func, args, kwargs, tensors)
        return self._run_on_host(func, args, kwargs, tensors)

    def _run_in_place(self, card, func, args, kwargs, tensors):
        """Charge an operation that writes into one of its arguments, and do it if it is small."""
        if card is not None:
            self._charge_in_place(card, func, args, tensors)
        is_skipped = card and (_fills_part_of_large_buffer(func, args) or any(map(_is_long_column, tensors)))
        if _are_small(tensors) and not is_skipped:
            _perform(card, func, args, kwargs)
        return kwargs.get("out", args[0])

    def _run_on_gpu(self, card, func, args, kwargs, tensors):
        """Charge an operation that returns new tensors on a GPU, and do it if it is small."""
        if func.overloadpacket is aten.count_nonzero:
            results = torch.tensor(self.invent_count(args[0]))
        # A gather's indices come from data that does not exist, so they mean nothing.
        elif _are_small(tensors) and func.overloadpacket not in traffic.GATHERS:
            results = _perform(card, func, args, kwargs)
        else:
            results = _invented_results(func, args, kwargs)
        results = map_tensors(
            lambda inner: VirtualTensor(self, inner, Allocation(self, card, inner.nbytes)), results
        )
        moved = traffic.bytes_moved(func, tensors, list(tensors_in([results], {})))
        self._occupy(card, moved / self.hardware.card_memory)
        return results

    def _run_on_host(self, func, args, kwargs, tensors):
        """Do an operation that returns new tensors on the host, if it is small."""
        if func.overloadpacket in _PEAK_REDUCTIONS:
            # A kernel that inspects its panels must find ordinary magnitudes, and not the zeros.
            return _invented_results(func, args, kwargs)
        if _are_small(tensors):
            results = _perform(None, func, args, kwargs)
        else:
            results = _invented_results(func, args, kwargs)
        return map_tensors(lambda inner: _HostTensor(self, inner, None), results)

    def invent_count(self, mask):
        """Answer a search's count of a mask with the number of candidates that its strip is to have.

        The search first counts the groups that hold a candidate, and then the candidates within those groups.
        Each candidate has a group of its own, so the second count repeats the first. A vector has a mark for
        each candidate that was rescored, and all of those are kept.
        """
        if mask.dim() == 1:
            return len(mask)
        if mask.shape[-1] != GROUP_WIDTH:
            self._thread.candidate_count = round(mask.numel() * GROUP_WIDTH * self._candidate_share)
        return self._thread.candidate_count

    def _charge_host(self, func, tensors):
        """Sleep for a pass over host memory, at the rate of torch's threads or of the memory they share."""
        hardware = self.hardware
        now = time.perf_counter()
        nbytes = max(tensor.nbytes for tensor in tensors)
        thread_rate = hardware.host_copy
        if func is aten.zero_.default:
            # This is how blockmm touches a buffer's pages before it pins them.
            self._touched_bytes[tensors[0].data_ptr()] = nbytes
            thread_rate = hardware.touch_rate
        threads_end = now + nbytes / (thread_rate * min(hardware.cores, torch.get_num_threads()))
        sleep_until(max(threads_end, self._host_memory.book(now, nbytes / hardware.all_host_copies)))

    def _charge_in_place(self, card, func, args, tensors):
        """Book the time of a transfer, a product, or another operation that writes into an argument."""
        if is_transfer(func, tensors):
            self._charge_transfer(card, *args)
            return
        if func.overloadpacket is aten.addmm:
            seconds = self._product_seconds(card, *args[:3])
        elif func.overloadpacket is aten._int_mm:
            a, b, out = tensors
            require_int8_rules(card, a, b, out)
            seconds = self._product_seconds(card, out, a, b)
        else:
            seconds = traffic.bytes_moved_in_place(func, args, tensors) / self.hardware.card_memory
        self._occupy(card, seconds)

    def _charge_transfer(self, card, into, source, non_blocking=False):
        """Book a copy on the GPU's own link and on the bandwidth that all the links share."""
        hardware = self.hardware
        stream = self.stream_on(card)
        start = stream.free_at + hardware.launch_seconds
        nbytes = into.nbytes
        is_upload = card_of(into) is not None
        if is_upload:
            with self.lock:
                self.bytes_uploaded += nbytes
        end = max(self._links.book(start, nbytes / hardware.all_links), start + nbytes / hardware.link)
        stream.occupy_until(end)
        on_host = source if is_upload else into
        if not non_blocking or not self.pinned_range_at(on_host.data_ptr()):
            # The host waits, and the driver makes a further copy through a pinned buffer of its own.
            sleep_until(end + nbytes / hardware.host_copy)

    def _occupy(self, card, seconds):
        """Book a kernel on a GPU, after the work that this thread's stream has already."""
        stream = self.stream_on(card)
        start = stream.free_at + self.hardware.launch_seconds
        # All of a GPU's kernels share one resource, so that none overtakes a running product.
        stream.occupy_until(self._processors[card].book(start, seconds / card.speed))

    def _product_seconds(self, card, out, a, b):
        """Return the time of a product: that of its arithmetic, or of its traffic if that is longer."""
        require_32_bit_offsets(a, b, out)
        hardware = self.hardware
        unit = _unit_for(card, a.dtype)
        operations = (8 if a.is_complex() else 2) * a.numel() * b.shape[1]
        seconds = operations / hardware.product_rate(unit)
        is_odd = any(map(has_odd_pitch, (a, b, out)))
        self.odd_products += is_odd
        if unit in ("half", "tf32") and (is_odd or any(map(has_ragged_rows, (a, b, out)))):
            seconds *= hardware.odd_pitch_slowdown
        return max(seconds, (2 * out.nbytes + a.nbytes + b.nbytes) / hardware.card_memory)


def _unit_for(card, dtype):
    """Return the field of `Hardware` that has the rate of products in this type."""
    if dtype.itemsize == 2:
        return "half"
    if uses_tf32(card, dtype):
        return "tf32"
    return str(dtype.to_real()).removeprefix("torch.")


def _are_small(tensors):
    return all(tensor.numel() <= _MAX_REAL_ENTRIES for tensor in tensors)


def _is_long_column(tensor):
    """Tell whether a tensor's few entries lie far apart, so that writing them would touch a large matrix."""
    return tensor.dim() == 1 and len(tensor) > 1024 and len(tensor) * tensor.stride(0) > 8 * _MAX_REAL_ENTRIES


def _fills_part_of_large_buffer(func, args):
    """Tell whether an operation writes a constant, such as -inf, among the floats of a large buffer.

    It must be skipped even if it is small, since the products that would overwrite the constant are.
    """
    if func.overloadpacket not in _FILLS:
        return False
    return args[0].allocation.nbytes > 8 * _MAX_REAL_ENTRIES and args[0].is_floating_point()


def _perform(card, func, args, kwargs):
    """Compute an operation on the host, with stand-ins for the two products that only a GPU has."""
    args, kwargs = map_arguments(unwrapped, args, kwargs)
    if func.overloadpacket is aten._int_mm:
        return multiply_int8(card, *args, **kwargs)
    if func is aten.addmm.dtype_out:
        total, a, b, dtype = args
        return torch.addmm(total, a.to(dtype), b.to(dtype), **kwargs)
    return func(*args, **kwargs)


def _invented_results(func, args, kwargs):
    """Return results of the right shapes for an operation that is skipped.

    Small ones hold ones, as ordinary magnitudes, since the host may read them. Large ones take no memory.
    """

    def invent(shape, dtype):
        if math.prod(shape) <= _MAX_REAL_ENTRIES:
            return torch.ones(shape, dtype=dtype)
        return _shared_zeros(shape, dtype)

    return invent_results(func, args, kwargs, invent)


@functools.lru_cache(256)
def _shared_zeros(shape, dtype):
    """Return a large tensor of zeros. Nothing is ever written to it, so callers can share it."""
    return _untouched_zeros(torch.empty(shape, dtype=dtype, device="meta"))


def _untouched_zeros(like):
    """Return zeros with the shape and the type of `like`, in pages that take no memory until written."""
    memory = mmap.mmap(-1, max(1, like.nbytes), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)
