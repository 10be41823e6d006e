"""Implement `Device` for NVIDIA GPUs.

No other module calls `torch.cuda`, names a CUDA device or pins memory. A lane is one pipeline of uploads,
products and downloads on one GPU. Each of those three stages has its own stream.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import Buffer, Device, Event, SpanListener, Stream
from blockmm.devices.bursts import out_of_turn
from blockmm.errors import BlockmmError, DeviceError, LaneFault, LaneOutOfMemory, log
from blockmm.util import system
from blockmm.util.quiet import ignoring_warnings

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every GPU
# A lower number is a higher priority. topk and threshold select their entries on the download stream, and
# with equal priority they would wait for the next tile's product.
_PRIORITIES = {"upload": 0, "multiply": 0, "download": -1}
# After one of these, no GPU works in this process.
_FATAL_ERRORS = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "launch failure",
    "device-side assert",
)
NO_KERNELS = (
    "this torch has no code for it; install a build that has "
    "(cu126 for Pascal and Volta, or the latest for a new GPU)"
)
_READ_BACK_BYTES = 64  # room for the few numbers that `read_back` is given, up to eight of 64 bits
# torch's allocator serves requests of over 1 MiB from its large blocks, and the others from a separate pool.
# The anchor (see `CudaDevice.reserve`) must come from a large block, so it is just over that size.
_ANCHOR_BYTES = (1 << 20) + 512

# Host memory that a lost GPU could not unpin. The driver still counts its addresses as pinned, so if it were
# unmapped, no other GPU could pin a buffer that the system later puts there.
_pinned_for_good: list[Tensor] = []


class CardProperties(NamedTuple):
    """What torch can tell of a GPU without creating a context on it."""

    name: str  # as torch calls it, such as "cuda:0"
    model: str
    uuid: str
    total_memory: int
    capability: tuple[int, int]
    multiprocessors: int
    has_context: bool  # whether this process has a CUDA context on it
    has_kernels: bool  # whether this build of torch has code that runs on it


def visible_cards() -> list[CardProperties]:
    """Return the GPUs that torch sees, without leaving a context on any."""
    # torch warns once of an old driver or an unsupported GPU. We report both ourselves, with the remedy.
    with ignoring_warnings():
        if not torch.cuda.is_available():
            return []
        try:
            found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        except RuntimeError as error:
            is_forked = torch.cuda._is_in_bad_fork()
            remedy = "; start processes with 'spawn', since CUDA does not survive a fork" if is_forked else ""
            raise DeviceError(f"CUDA cannot start: {_first_line(error)}{remedy}") from error
    return [
        CardProperties(
            card_name(index),
            card.name,
            str(card.uuid),
            card.total_memory,
            (card.major, card.minor),
            card.multi_processor_count,
            torch._C._cuda_hasPrimaryContext(index),  # type: ignore[attr-defined]
            _has_kernels_for(card.major, card.minor),
        )
        for index, card in enumerate(found)
    ]


def _has_kernels_for(major: int, minor: int) -> bool:
    """Tell whether torch was built for a compute capability. In doubt, the GPU's self-test decides."""
    # torch lists targets such as "sm_86" or "compute_120", whose last digit is the minor version.
    targets = re.findall(r"\b(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, built_major, built_minor in targets:
        is_new_enough = (major, minor) >= (int(built_major), int(built_minor))
        # Machine code ("sm") runs only within its own generation. The driver compiles PTX for later ones.
        if is_new_enough and (kind == "compute" or major == int(built_major)):
            return True
    return not targets


def startup_failure() -> str | None:
    """Return the error with which CUDA refuses to start, which `is_available` reports only as False."""
    if torch.version.cuda is None:
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return _first_line(error)
    return None


def cached_bytes(name: str) -> int:
    """Return the memory that torch keeps on a GPU for future tensors. NVML counts it as taken."""
    return torch.cuda.memory_reserved(name) - torch.cuda.memory_allocated(name)


def card_name(index: int) -> str:
    return f"cuda:{index}"


def card_index(name: str) -> int | None:
    """Return the index in "3" or "cuda:3", 0 for "cuda" alone, and None for any other name."""
    digits = "0" if name == "cuda" else name.removeprefix("cuda:")
    # A longer run of digits is the start of a UUID.
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) <= 4 else None


def wait_for_current_stream(tensor: Tensor) -> None:
    """Wait for the work that this thread has queued on a tensor's device, since lanes use other streams."""
    if tensor.device.type == "cuda":
        _record_event(torch.cuda.current_stream(tensor.device)).synchronize()
    else:
        # On any other kind of device, copying one entry to the host waits for the queued work.
        tensor[(slice(1),) * tensor.ndim].cpu()


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _faults_of(device: torch.device) -> Iterator[None]:
    """Turn torch's errors into a `LaneFault`, or into a `DeviceError` if no GPU can work after them."""
    try:
        yield
    except BlockmmError:
        raise
    except RuntimeError as error:
        cause = _first_line(error)
        if any(sign in cause for sign in _FATAL_ERRORS):
            raise DeviceError(
                f"{device} failed ({cause}), and CUDA is dead until this process ends"
            ) from error
        if "no kernel image" in cause:
            cause = NO_KERNELS
        if isinstance(error, torch.OutOfMemoryError):
            raise LaneOutOfMemory(cause) from error
        raise LaneFault(cause) from error


@cache
def _persistent_stream(device: torch.device, lane: Hashable, stage: str) -> Any:
    """Reuse a lane's streams in every run, since cuBLAS never frees the workspace that it keeps for each."""
    return torch.cuda.Stream(device, priority=_PRIORITIES[stage])


def _record_event(stream: Any) -> Any:
    # A blocking event sleeps where the default would spin a core.
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record(stream)
    return event


class CudaStream(Stream):
    """A CUDA stream that times each piece of its work by events, and reports it once it has ended."""

    def __init__(
        self,
        device: torch.device,
        lane: Hashable,
        stage: str,
        listener: SpanListener,
        allocate_on_host: Callable[[int], Buffer],
    ) -> None:
        self._device = device
        self._allocate_on_host = allocate_on_host
        self._read_back_buffer: Buffer | None = None
        self._stream = _persistent_stream(device, lane, stage)
        self._stage = stage
        self._listener = listener
        # Events tell only the time between them. This pair ties them to the host's clock.
        self._origin = _record_event(self._stream)
        self._origin_time = time.perf_counter()
        self._started = self._origin
        self._unreported: deque[tuple[Any, Any]] = deque()  # the events before and after each piece of work

    def read_back(self, values: Tensor) -> list[Any]:
        """Copy the numbers to pinned memory, and sleep until they are there. `tolist` would spin a core."""
        if self._read_back_buffer is None:
            self._read_back_buffer = self._allocate_on_host(_READ_BACK_BYTES)
        on_host = self._read_back_buffer.memory[: values.nbytes].view(values.dtype)
        on_host.copy_(values, non_blocking=True)
        copied = _record_event(self._stream)
        with out_of_turn():
            copied.synchronize()
        return list(on_host.numpy().tolist())

    def own_faults(self) -> AbstractContextManager[None]:
        return _faults_of(self._device)

    def _wait_for(self, event: Event) -> None:
        self._stream.wait_event(event)

    def _begin(self) -> None:
        # Not `with torch.cuda.stream`: leaving that would switch this thread back to GPU 0.
        torch.cuda.set_stream(self._stream)
        self._started = _record_event(self._stream)

    def _end(self) -> Event:
        ended: Event = _record_event(self._stream)
        self._unreported.append((self._started, ended))
        self._report_spans()
        return ended

    def _report_spans(self) -> None:
        """Tell the listener the times of the work that has ended, without waiting for the rest."""
        while self._unreported and self._unreported[0][1].query():
            started, ended = self._unreported.popleft()
            # `elapsed_time` gives milliseconds.
            start = self._origin_time + self._origin.elapsed_time(started) / 1000
            self._listener(self._stage, start, start + started.elapsed_time(ended) / 1000)

    def drain(self) -> None:
        """Wait for all queued work, before the device frees its buffers."""
        self._read_back_buffer = None
        _record_event(self._stream).synchronize()
        self._report_spans()


class CudaDevice(Device):
    """One lane's three streams on a GPU, with the device memory and pinned host memory that it has taken."""

    def __init__(self, name: str, lane: Hashable, listener: SpanListener) -> None:
        self._device = torch.device(name)
        self._lane = lane
        self._listener = listener
        self._streams: list[CudaStream] = []
        self._buffers: list[Buffer] = []
        self._pinned: list[Tensor] = []
        self._can_pin = True

    def start(self) -> None:
        with _faults_of(self._device):
            if cached_bytes(str(self._device)):
                # The plan counts on this memory, but cuBLAS and CUDA cannot take it from torch's cache.
                torch.cuda.empty_cache()
            # An operation creates the context without holding Python's global lock. `set_device` would
            # hold it meanwhile, and so stop every reader thread.
            torch.empty(1, device=self._device)
            self.attach()
            self._streams = [
                CudaStream(self._device, self._lane, stage, self._listener, self.allocate_on_host)
                for stage in _PRIORITIES
            ]
        self.upload, self.compute, self.download = self._streams

    def attach(self) -> None:
        with _faults_of(self._device):
            torch.cuda.set_device(self._device)

    def allocate(self, nbytes: int) -> Buffer:
        with _faults_of(self._device):
            # torch reuses a cached block only on the stream that freed it, which for most users is this one.
            stream = torch.cuda.default_stream(self._device)
            torch.cuda.set_stream(stream)
            buffer = Buffer(torch.empty(nbytes, dtype=torch.uint8, device=self._device))
            self._buffers.append(buffer)
            # The allocator may hand over memory on which that stream still has work queued.
            _record_event(stream).synchronize()
        return buffer

    def reserve(self, scratch_bytes: int, headroom_bytes: int) -> None:
        """Put a block for the download stream's temporaries into torch's cache, and keep it there.

        Emptying the cache, as any lane does when it ends, frees only blocks that are wholly unused. So a
        small tensor, the anchor, is cut from the block and held until `release`.
        """
        anchor_bytes = min(_ANCHOR_BYTES, headroom_bytes) if scratch_bytes else 0
        if scratch_bytes:
            with self.download.using():
                # This tensor is freed at once, which leaves its block in the cache for the anchor.
                torch.empty(scratch_bytes + anchor_bytes, dtype=torch.uint8, device=self._device)
                anchor = torch.empty(anchor_bytes, dtype=torch.uint8, device=self._device)
                self._buffers.append(Buffer(anchor))
        with _faults_of(self._device):
            free_bytes, _ = torch.cuda.mem_get_info(self._device)
        # The anchor counts as part of the headroom.
        if free_bytes + anchor_bytes < headroom_bytes:
            raise LaneOutOfMemory("it has no memory left for the workspace of cuBLAS")

    def allocate_on_host(self, nbytes: int) -> Buffer:
        """Pin exactly `nbytes`. torch's `pin_memory` would round up to a power of two, and never unpin."""
        # Zeroing touches the pages. The driver would otherwise fault them in under a lock that all GPUs
        # share.
        buffer = Buffer(torch.from_numpy(system.allocate(nbytes)).zero_())
        self._buffers.append(buffer)
        if self._can_pin:
            # CUDA reports a failure to pin again in the thread's next call, so pin on a throw-away thread.
            with ThreadPoolExecutor(1) as pool:
                self._can_pin = pool.submit(self._pin, buffer.memory).result()
            if not self._can_pin:
                log.warning("%s: RAM cannot be pinned, so transfers to the GPU will be slower", self._device)
        return buffer

    def _pin(self, memory: Tensor) -> bool:
        """Pin host memory, and tell whether that succeeded."""
        self.attach()
        error_code = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE))
        if error_code:
            return False
        self._pinned.append(memory)
        return True

    def release(self) -> None:
        # A GPU that has failed raises at every call, and still must give up what it holds.
        for stream in self._streams:
            with suppress(RuntimeError):
                stream.drain()
        while self._pinned:
            memory = self._pinned.pop()
            error_code = int(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))
            if error_code:
                _pinned_for_good.append(memory)
        while self._buffers:
            buffer = self._buffers.pop()
            if buffer.memory.device == self._device:
                # Free the storage itself, since views of it may live on in the traceback of an error.
                buffer.memory.untyped_storage().resize_(0)
            del buffer.memory
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
