"""What a lane needs of a device. Every wait follows from who used a buffer last, and is decided here."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

# Told a stage's name, and its start and end on the clock of `time.perf_counter`.
SpanListener = Callable[[str, float, float], None]

_this_thread = threading.local()  # its `stream` is the one that it last entered with `Stream.using`


class Event(Protocol):
    def synchronize(self) -> None: ...


@dataclass
class Use:
    """Work on a stream, which has ended once `ended` has happened."""

    stream: "Stream"
    ended: Event
    is_over: bool = False


class Buffer:
    """Bytes on a device or on the host, and the last work that was queued on them."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.last_use: Use | None = None

    def for_host(self) -> Tensor:
        """The memory, once the host may read or overwrite it."""
        if (use := self.last_use) and not use.is_over:
            with use.stream.own_faults():
                use.ended.synchronize()
            use.is_over = True
        return self.memory


class Stream(ABC):
    @contextmanager
    def using(self, *buffers: Buffer) -> Iterator[None]:
        """Queue the enclosed work on this stream, after all earlier work on `buffers`."""
        earlier = {id(use): use for buffer in buffers if (use := buffer.last_use)}
        with self.own_faults():
            for use in earlier.values():
                if use.stream is not self and not use.is_over:
                    self._wait_for(use.ended)
            self._begin()
            _this_thread.stream = self
            try:
                yield
            finally:
                # What was queued before an error still runs, and the buffers may outlive that error.
                this_use = Use(self, self._end())
                for buffer in buffers:
                    buffer.last_use = this_use

    def read_back(self, values: Tensor) -> list[Any]:
        """Return the numbers in a short vector, once this stream has computed them."""
        return values.tolist()

    def own_faults(self) -> AbstractContextManager[None]:
        """Turns the device's errors into a `LaneFault`. Nothing outside this is blamed on the device."""
        return nullcontext()

    @abstractmethod
    def _wait_for(self, event: Event) -> None: ...

    @abstractmethod
    def _begin(self) -> None:
        """Make this the calling thread's stream."""

    @abstractmethod
    def _end(self) -> Event:
        """An event, already recorded, that follows the work since `_begin`."""


def read_back(*scalars: Tensor) -> list[Any]:
    """Return the values of a few tensors of one number and one type. Call it within `Stream.using`.

    `int(tensor)`, `item` and `nonzero` would spin a core until the GPU has caught up, whereas this sleeps.
    """
    if scalars[0].is_cpu:
        return [scalar.item() for scalar in scalars]
    stream: Stream = _this_thread.stream
    return stream.read_back(torch.stack(scalars) if len(scalars) > 1 else scalars[0].view(1))


def true_positions(mask: Tensor) -> Tensor:
    """Return `mask.nonzero()`, but wait for the number of positions as `read_back` does."""
    if mask.is_cpu:
        return mask.nonzero()
    (count,) = read_back(mask.count_nonzero())
    return mask.nonzero_static(size=count)


class Device(ABC):
    """One lane's hold on a device. The lane calls `start`, and each further thread `attach`."""

    upload: Stream
    compute: Stream
    download: Stream

    def start(self) -> None:
        self.attach()

    @abstractmethod
    def attach(self) -> None: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def reserve(self, scratch_bytes: int, headroom_bytes: int) -> None:
        """Secure the memory that is allocated only as the work goes on, or raise `LaneOutOfMemory`.

        `scratch_bytes` are set aside for the temporaries of the download stream, on which forms select.
        `headroom_bytes` must be free beyond that, for libraries' workspaces and the allocator's rounding.
        """

    @abstractmethod
    def allocate_on_host(self, nbytes: int) -> Buffer:
        """Memory that transfers can use without holding up the host."""

    @abstractmethod
    def release(self) -> None:
        """Wait for all queued work, and free every buffer."""
