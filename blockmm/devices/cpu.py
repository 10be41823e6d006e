"""The CPU as a device: work is done by the time that it has been queued."""

import time

import torch

from blockmm.devices.base import Buffer, Device, Event, SpanListener, Stream
from blockmm.util import system


class _Past:
    def synchronize(self) -> None:
        pass


class _Immediate(Stream):
    def __init__(self, stage: str, listener: SpanListener) -> None:
        self._stage = stage
        self._listener = listener
        self._start = 0.0

    def _wait_for(self, event: Event) -> None:
        pass

    def _begin(self) -> None:
        self._start = time.perf_counter()

    def _end(self) -> Event:
        self._listener(self._stage, self._start, time.perf_counter())
        return _Past()


class CpuDevice(Device):
    def __init__(self, listener: SpanListener) -> None:
        self.upload, self.compute, self.download = (
            _Immediate(stage, listener) for stage in ("upload", "multiply", "download")
        )
        self._buffers: list[Buffer] = []

    def attach(self) -> None:
        # Asking applies the run's thread count to this thread. Until then MKL would take every core.
        torch.get_num_threads()

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers.append(Buffer(torch.from_numpy(system.allocate(nbytes))))
        return self._buffers[-1]

    allocate_on_host = allocate

    def reserve(self, scratch_bytes: int, headroom_bytes: int) -> None:
        """Do nothing, since the system hands out a page only when it is first written."""

    def release(self) -> None:
        while self._buffers:
            del self._buffers.pop().memory
