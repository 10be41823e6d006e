"""How matrices cross between the host and a lane's device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import cycle, product
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import Buffer, Device
from blockmm.kernels.panels import Part
from blockmm.kernels.tensors import Arena, bands, footprint, is_row_major, reach
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT, Buffers, LaneMemory
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import round_up

# Writes a part of a matrix into host memory of that part's shape.
Fill = Callable[[Part, Tensor], object]
# Waits for a download. Its arrays are valid until the next but one download is queued, or the next arrives.
Arrival = Callable[[], tuple[Array, ...]]

_WHOLE = slice(None), slice(None)


def nothing() -> tuple[Array, ...]:
    """The arrival of a download that had nothing to transfer, and counts as none."""
    return ()


class Link(ABC):
    is_zero_copy: bool  # whether the device can work on host memory where it lies

    @abstractmethod
    def upload(self, fill: Fill, matrix: Tensor, slot: Buffer) -> None:
        """Fill `matrix`, which lies in `slot`."""

    @abstractmethod
    def download(self, select: Callable[[], Sequence[Tensor]], source: Buffer) -> Arrival:
        """Queue `select`, which works on `source`, and the transfer of what it returns."""

    @abstractmethod
    def send(self, vector: Array) -> Tensor:
        """A few values for a `select`, which have the size of `LaneMemory.side_input` at most."""


class SharedMemory(Link):
    """For a device whose memory is the host's."""

    is_zero_copy = True

    def __init__(self, device: Device) -> None:
        self._device = device

    def upload(self, fill: Fill, matrix: Tensor, slot: Buffer) -> None:
        fill(_WHOLE, matrix)

    def download(self, select: Callable[[], Sequence[Tensor]], source: Buffer) -> Arrival:
        with self._device.download.using(source):
            tensors = select()
        return (lambda: _arrays(tensors)) if tensors else nothing

    def send(self, vector: Array) -> Tensor:
        return torch.from_numpy(vector)


class PinnedRings(Link):
    """A few pinned buffers each way, used in turn, so that what is pinned does not grow with the panels.

    Both ends of a transfer have the same pitch, and their footprints are copied. That makes each transfer
    dense, without which it would be neither asynchronous nor free of hidden temporaries.
    """

    is_zero_copy = False

    def __init__(self, device: Device, memory: LaneMemory) -> None:
        self._device, self._memory = device, memory
        self._upload_buffers, self._download_buffers = (
            self._ring(memory.upload_buffers),
            self._ring(memory.download_buffers),
        )
        self._next_download_buffer = next(self._download_buffers)
        self._side_input = (
            (device.allocate_on_host(memory.side_input), device.allocate(memory.side_input))
            if memory.side_input
            else None
        )
        # Every call into torch gives up Python's lock and waits to get it back, so views are kept.
        self._views = lru_cache(64)(_views)
        self._assembly = torch.from_numpy(system.allocate(memory.assembly))

    def _ring(self, buffers: Buffers) -> Iterator[Buffer]:
        return cycle([self._device.allocate_on_host(buffers.nbytes) for _ in range(buffers.number)])

    def upload(self, fill: Fill, matrix: Tensor, slot: Buffer) -> None:
        whole, strides = footprint(matrix), matrix.stride()
        for part in _pieces(matrix, self._memory.upload_buffers.nbytes // matrix.itemsize):
            upload_buffer, shape = (
                next(self._upload_buffers),
                tuple(lines.stop - lines.start for lines in part),
            )
            ((staged, flat),) = self._views(upload_buffer.for_host(), _Layout(shape, strides, matrix.dtype))
            fill(part, staged)
            start = part[0].start * strides[0] + part[1].start * strides[1]
            with self._device.upload.using(upload_buffer, slot):
                whole[start : start + flat.shape[0]].copy_(flat, non_blocking=True)

    def download(self, select: Callable[[], Sequence[Tensor]], source: Buffer) -> Arrival:
        download_buffer = self._next_download_buffer
        with self._device.download.using(source, download_buffer):
            if not (tensors := select()):
                return nothing
            self._next_download_buffer = next(self._download_buffers)
            footprints = [footprint(tensor) for tensor in tensors]
            if (
                sum(round_up(flat.nbytes, ALIGNMENT) for flat in footprints)
                > self._memory.download_buffers.nbytes
            ):
                return lambda: self._assemble(tensors, source)
            copies, flats = zip(*self._views(download_buffer.memory, *map(_layout, tensors)), strict=True)
            for into, flat in zip(flats, footprints, strict=True):
                into.copy_(flat, non_blocking=True)

        def arrival() -> tuple[Array, ...]:
            download_buffer.for_host()
            return _arrays(copies)

        return arrival

    def send(self, vector: Array) -> Tensor:
        assert self._side_input
        (pinned, target), values = self._side_input, torch.from_numpy(vector)
        staged = Arena(pinned.for_host()).flat(len(vector), values.dtype).copy_(values)
        with self._device.download.using(pinned, target):
            return Arena(target.memory).flat(len(vector), values.dtype).copy_(staged, non_blocking=True)

    def _assemble(self, tensors: Sequence[Tensor], source: Buffer) -> tuple[Array, ...]:
        """Download what no outbox holds, each piece while the one before it is copied out."""
        copies, flats = zip(*_views(self._assembly, *map(_layout, tensors)), strict=True)
        for into, flat in zip(flats, map(footprint, tensors), strict=True):
            parts = list(
                bands(len(flat), (self._memory.download_buffers.nbytes - ALIGNMENT) // flat.itemsize)
            )
            arrivals = (self.download(_constant(flat[part]), source) for part in parts)
            arrival = next(arrivals, None)
            for part in parts:
                assert arrival
                (piece,), arrival = arrival(), next(arrivals, None)
                into[part].copy_(torch.from_numpy(piece))
        return _arrays(copies)


def open_link(device: Device, processor: Processor, memory: LaneMemory) -> Link:
    return SharedMemory(device) if processor.traits.shares_host_memory else PinnedRings(device, memory)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _views(memory: Tensor, *layouts: _Layout) -> list[tuple[Tensor, Tensor]]:
    """A tensor of each layout within `memory`, and its footprint."""
    space = Arena(memory)
    flats = [space.flat(reach(layout.shape, layout.strides), layout.dtype) for layout in layouts]
    return [
        (flat.as_strided(shape, strides), flat)
        for flat, (shape, strides, _) in zip(flats, layouts, strict=True)
    ]


def _constant(tensor: Tensor) -> Callable[[], Sequence[Tensor]]:
    return lambda: (tensor,)


def _arrays(tensors: Sequence[Tensor]) -> tuple[Array, ...]:
    return tuple(tensor.numpy() for tensor in tensors)


def _pieces(matrix: Tensor, entries: int) -> Iterator[Part]:
    """Parts whose footprints have at most `entries`: bands of stored rows, or stretches of one long row."""
    height, width = matrix.shape
    if not is_row_major(matrix):
        return product(bands(height, entries), bands(width, max(1, entries // matrix.stride(1))))
    return product(bands(height, max(1, entries // matrix.stride(0))), bands(width, entries))
