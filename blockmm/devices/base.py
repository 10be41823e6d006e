"""What a lane needs of a device. Every wait follows from who used a buffer last, and is decided here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

# Told a stage's name, and its start and end on the clock of `time.perf_counter`.
SpanListener = Callable[[str, float, float], None]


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
            try:
                yield
            finally:
                # What was queued before an error still runs, and the buffers may outlive that error.
                this_use = Use(self, self._end())
                for buffer in buffers:
                    buffer.last_use = this_use

    def catch_up(self) -> None:  # noqa: B027
        """Within `using`: have the host wait for what has been queued so far."""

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
    def allocate_on_host(self, nbytes: int) -> Buffer:
        """Memory that transfers can use without holding up the host."""

    @abstractmethod
    def release(self) -> None:
        """Wait for all queued work, and free every buffer."""
