"""Define what a lane needs of a device: buffers, and streams on which to queue work.

A lane is one pipeline of uploads, products and downloads on one device. No wait between those is placed by
hand. Each buffer remembers the last work that was queued on it, and later work on it waits for that.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

# Is called after each piece of work with its stage's name, and its start and end by `time.perf_counter`.
SpanListener = Callable[[str, float, float], None]

_this_thread = threading.local()  # its `stream` is the one that it last entered with `Stream.using`


class Event(Protocol):
    """A point in a stream's queue, for which the host can wait."""

    def synchronize(self) -> None: ...


@dataclass
class Use:
    """A piece of work that was queued on a stream. The event `ended` follows it in the queue."""

    stream: "Stream"
    ended: Event
    is_over: bool = False  # the host has waited for `ended`, so nobody needs to again


class Buffer:
    """Bytes on a device or on the host, and the last work that was queued on them."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.last_use: Use | None = None

    def for_host(self) -> Tensor:
        """Wait until the host may read or overwrite the memory, and return it."""
        if (use := self.last_use) and not use.is_over:
            with use.stream.own_faults():
                use.ended.synchronize()
            use.is_over = True
        return self.memory


class Stream(ABC):
    """A queue of work that a device runs in order, and perhaps at the same time as its other streams."""

    @contextmanager
    def using(self, *buffers: Buffer) -> Iterator[None]:
        """Queue the enclosed work on this stream, after all earlier work on `buffers`."""
        # Several buffers may share their last use, which needs only one wait.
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
        """Turn the device's errors in the enclosed calls into a `LaneFault`.

        No other error is blamed on it.
        """
        return nullcontext()

    @abstractmethod
    def _wait_for(self, event: Event) -> None:
        """Make this stream's later work wait for an event of another stream."""

    @abstractmethod
    def _begin(self) -> None:
        """Make this the calling thread's stream."""

    @abstractmethod
    def _end(self) -> Event:
        """Record and return an event that follows the work queued since `_begin`."""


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
        return torch.from_numpy(np.argwhere(mask.numpy()))  # which takes a third of the time
    (count,) = read_back(mask.count_nonzero())
    return mask.nonzero_static(size=count)


class Device(ABC):
    """One lane's streams and buffers on a GPU or on the CPU.

    The lane calls `start` on its own thread, allocates all of its buffers, and finally calls `release`. Any
    other thread of the lane calls `attach` first. Uploads, products and downloads each have a stream, so that
    they can overlap.
    """

    upload: Stream
    compute: Stream
    download: Stream

    def start(self) -> None:
        """Make the streams ready, and attach the calling thread."""
        self.attach()

    @abstractmethod
    def attach(self) -> None:
        """Prepare the calling thread to use this device."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Allocate device memory, which lasts until `release`."""

    @abstractmethod
    def reserve(self, scratch_bytes: int, headroom_bytes: int) -> None:
        """Secure the memory that is allocated only as the work goes on, or raise `LaneOutOfMemory`.

        `scratch_bytes` are set aside for the temporaries of the download stream, where selections run.
        `headroom_bytes` must be free beyond that, for libraries' workspaces and the allocator's rounding.
        """

    @abstractmethod
    def allocate_on_host(self, nbytes: int) -> Buffer:
        """Allocate host memory that transfers can use without blocking the host. For a GPU it is pinned."""

    @abstractmethod
    def release(self) -> None:
        """Wait for all queued work, and free every buffer."""
