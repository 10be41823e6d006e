"""CUDA cards. Nothing else calls `torch.cuda`, names a CUDA device or pins memory."""

import time
import warnings
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from blockmm import system
from blockmm.devices.base import Buffer, Device, Event, SpanListener, Stream
from blockmm.errors import BlockmmError, DeviceError, LaneFault, LaneOutOfMemory, log

_PORTABLE = 1
# A selection runs on the download stream. With equal priority it would wait for the next tile's product.
_PRIORITIES = {"upload": 0, "multiply": 0, "download": -1}
# After one of these, no card works in this process.
_FATAL = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "launch failure",
    "device-side assert",
)


class CardProperties(NamedTuple):
    name: str  # torch's
    model: str
    uuid: str
    total_memory: int
    capability: tuple[int, int]
    multiprocessors: int
    has_context: bool  # of this process


def visible_cards() -> list[CardProperties]:
    """Asks nothing that would leave a context on a card."""
    with warnings.catch_warnings(action="ignore"):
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
        )
        for index, card in enumerate(found)
    ]


def card_name(index: int) -> str:
    return f"cuda:{index}"


def card_index(name: str) -> int | None:
    """The number in "3" or "cuda:3"; "cuda" alone is the first card."""
    digits = "0" if name == "cuda" else name.removeprefix("cuda:")
    # A longer run of digits is the start of a UUID.
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) <= 4 else None


def why_no_cards() -> str:
    if torch.version.cuda is None:
        return "this torch is a CPU build; install one with CUDA"
    return "torch sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _faults_of(device: torch.device) -> Iterator[None]:
    try:
        yield
    except BlockmmError:
        raise
    except RuntimeError as error:
        cause = _first_line(error)
        if any(sign in cause for sign in _FATAL):
            raise DeviceError(
                f"{device} failed ({cause}), and CUDA is dead until this process ends"
            ) from error
        if "no kernel image" in cause:
            cause = "this torch has no code for it; install a build that has (cu126 for Pascal and Volta)"
        raise (LaneOutOfMemory if isinstance(error, torch.OutOfMemoryError) else LaneFault)(cause) from error


@cache
def _lasting_stream(device: torch.device, lane: Hashable, stage: str) -> Any:
    """One for the life of the process, since cuBLAS never frees the workspace that it keeps for a stream."""
    return torch.cuda.Stream(device, priority=_PRIORITIES[stage])


def _new_event(stream: Any) -> Any:
    # A blocking event sleeps where the default would spin a core.
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record(stream)
    return event


class _CudaStream(Stream):
    def __init__(self, device: torch.device, lane: Hashable, stage: str, listener: SpanListener) -> None:
        self._device = device
        self._stream = _lasting_stream(device, lane, stage)
        self._stage = stage
        self._listener = listener
        self._origin = _new_event(self._stream)
        self._origin_time = time.perf_counter()
        self._started = self._origin
        self._unreported: deque[tuple[Any, Any]] = deque()

    def catch_up(self) -> None:
        _new_event(self._stream).synchronize()

    def own_faults(self) -> AbstractContextManager[None]:
        return _faults_of(self._device)

    def _wait_for(self, event: Event) -> None:
        self._stream.wait_event(event)

    def _begin(self) -> None:
        # Not `with torch.cuda.stream`: leaving that would switch this thread back to card 0.
        torch.cuda.set_stream(self._stream)
        self._started = _new_event(self._stream)

    def _end(self) -> Event:
        ended: Event = _new_event(self._stream)
        self._unreported.append((self._started, ended))
        self._report_spans()
        return ended

    def _report_spans(self) -> None:
        while self._unreported and self._unreported[0][1].query():
            started, ended = self._unreported.popleft()
            start = self._origin_time + self._origin.elapsed_time(started) / 1000
            self._listener(self._stage, start, start + started.elapsed_time(ended) / 1000)

    def drain(self) -> None:
        self._stream.synchronize()
        self._report_spans()


class CudaDevice(Device):
    def __init__(self, name: str, lane: Hashable, listener: SpanListener) -> None:
        self._device = torch.device(name)
        self._lane = lane
        self._listener = listener
        self._streams: list[_CudaStream] = []
        self._buffers: list[Buffer] = []
        self._pinned: list[int] = []
        self._can_pin = True

    def start(self) -> None:
        with _faults_of(self._device):
            # An operation makes the context without Python's lock. set_device would stop every reader.
            torch.empty(1, device=self._device)
            self.attach()
            self._streams = [
                _CudaStream(self._device, self._lane, stage, self._listener) for stage in _PRIORITIES
            ]
        self.upload, self.compute, self.download = self._streams

    def attach(self) -> None:
        with _faults_of(self._device):
            torch.cuda.set_device(self._device)

    def allocate(self, nbytes: int) -> Buffer:
        with _faults_of(self._device):
            buffer = Buffer(torch.empty(nbytes, dtype=torch.uint8, device=self._device))
            self._buffers.append(buffer)
            # The allocator may hand over memory on which this thread's stream still has work queued.
            torch.cuda.current_stream(self._device).synchronize()
        return buffer

    def allocate_on_host(self, nbytes: int) -> Buffer:
        """Pinned at its exact size: `pin_memory` would round up to a power of two, and keep it for good."""
        # Touched first, since the driver would fault the pages in under a lock that all cards share.
        buffer = Buffer(torch.from_numpy(system.allocate(nbytes)).zero_())
        self._buffers.append(buffer)
        if self._can_pin:
            # A failure would surface again in the next call on the same thread, so a spare one takes it.
            with ThreadPoolExecutor(1) as spare:
                self._can_pin = spare.submit(self._pin, buffer.memory.data_ptr(), nbytes).result()
            if not self._can_pin:
                log.warning("%s: host memory cannot be pinned, so transfers will be slower", self._device)
        return buffer

    def _pin(self, address: int, nbytes: int) -> bool:
        self.attach()
        if int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE)):
            return False
        self._pinned.append(address)
        return True

    def release(self) -> None:
        # A card that has failed raises at every call, and still must give up what it holds.
        for stream in self._streams:
            with suppress(RuntimeError):
                stream.drain()
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop())
        while self._buffers:
            buffer = self._buffers.pop()
            if buffer.memory.device == self._device:
                # Views may live on in the traceback of an error that the caller keeps.
                buffer.memory.untyped_storage().resize_(0)
            del buffer.memory
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
