"""Present the CPU as a device. Its work runs as it is queued, so nothing ever has to wait."""

import time

import torch

from blockmm.devices.base import Buffer, Device, Event, SpanListener, Stream
from blockmm.util import system


class _CompletedEvent:
    def synchronize(self) -> None:
        pass


class _SynchronousStream(Stream):
    """A stream that only times its work, which the calling thread does at once."""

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
        return _CompletedEvent()


class CpuDevice(Device):
    def __init__(self, listener: SpanListener) -> None:
        self.upload = _SynchronousStream("upload", listener)
        self.compute = _SynchronousStream("multiply", listener)
        self.download = _SynchronousStream("download", listener)
        self._buffers: list[Buffer] = []

    def attach(self) -> None:
        # This query makes torch apply the run's thread count to this thread. Otherwise MKL takes every core.
        torch.get_num_threads()

    def allocate(self, nbytes: int) -> Buffer:
        buffer = Buffer(torch.from_numpy(system.allocate(nbytes)))
        self._buffers.append(buffer)
        return buffer

    allocate_on_host = allocate

    def reserve(self, scratch_bytes: int, headroom_bytes: int) -> None:
        """Do nothing, since the system hands out a page only when it is first written."""

    def release(self) -> None:
        """Take the memory from each buffer, so that it is freed even if something still holds the buffer."""
        while self._buffers:
            del self._buffers.pop().memory
