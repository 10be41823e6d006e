"""Move matrices between the host and a lane's device, so that lanes need not know which device that is.

A *lane* is one pipeline of uploads, products and downloads on one device. Work that is queued in a stream's
`using(buffers)` runs after all earlier work on those buffers, and a buffer's `for_host()` waits until the
host may touch it.
"""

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
# Waits for a download and returns its arrays. They are valid until the next but one download is queued, or
# the next one is waited for.
Arrival = Callable[[], tuple[Array, ...]]

_WHOLE = slice(None), slice(None)


def nothing() -> tuple[Array, ...]:
    """Stand for the arrival of a download that had nothing to transfer, and so does not count as one."""
    return ()


class Link(ABC):
    """The way between the host and one lane's device. Transfers are queued, and may finish later."""

    is_zero_copy: bool  # whether the device can work on host memory where it lies

    @abstractmethod
    def upload(self, fill: Fill, matrix: Tensor, slot: Buffer) -> None:
        """Have `fill` write each part of `matrix`, which lies on the device in `slot`."""

    @abstractmethod
    def download(self, select: Callable[[], Sequence[Tensor]], source: Buffer) -> Arrival:
        """Queue `select`, which works on `source`, and the transfer of the tensors that it returns.

        `select` is a function, so that any work that it does on the device is queued on the download stream.
        """

    @abstractmethod
    def send(self, vector: Array) -> Tensor:
        """Upload a side input of at most `LaneMemory.side_input` bytes, for the next `select`.

        A *side input* is a small vector that the selection needs, such as a cutoff for each row.
        """


class SharedMemory(Link):
    """The link to a device whose memory is the host's, so that nothing has to be transferred."""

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
    """The link to a GPU: a few pinned buffers each way, used in turn, so that little memory is pinned.

    A matrix has the same strides at both ends of a transfer, and what is copied is its *footprint*: all the
    memory from its first entry to its last, padding included. That makes each transfer dense, without which
    it would be neither asynchronous nor free of hidden temporaries.
    """

    is_zero_copy = False

    def __init__(self, device: Device, memory: LaneMemory) -> None:
        self._device = device
        self._memory = memory
        self._upload_buffers = self._ring(memory.upload_buffers)
        self._download_buffers = self._ring(memory.download_buffers)
        self._next_download_buffer = next(self._download_buffers)
        self._side_input_buffers: tuple[Buffer, Buffer] | None = None
        if memory.side_input:
            pinned = device.allocate_on_host(memory.side_input)
            self._side_input_buffers = pinned, device.allocate(memory.side_input)
        # Every call into torch gives up Python's lock and waits to get it back, so views are kept.
        self._views = lru_cache(64)(_views)
        # Ordinary host memory, in which a download that is too large for a pinned buffer is put together.
        self._assembly = torch.from_numpy(system.allocate(memory.assembly))

    def _ring(self, buffers: Buffers) -> Iterator[Buffer]:
        return cycle([self._device.allocate_on_host(buffers.nbytes) for _ in range(buffers.number)])

    def upload(self, fill: Fill, matrix: Tensor, slot: Buffer) -> None:
        """Fill one pinned buffer after another with a piece of the matrix, and queue the copy of each."""
        on_device = footprint(matrix)
        strides = matrix.stride()
        for rows, columns in _pieces(matrix, self._memory.upload_buffers.nbytes // matrix.itemsize):
            pinned = next(self._upload_buffers)
            shape = rows.stop - rows.start, columns.stop - columns.start
            (staged,) = self._views(pinned.for_host(), _StridedShape(shape, strides, matrix.dtype))
            fill((rows, columns), staged.tensor)
            start = rows.start * strides[0] + columns.start * strides[1]
            stop = start + staged.footprint.shape[0]
            with self._device.upload.using(pinned, slot):
                on_device[start:stop].copy_(staged.footprint, non_blocking=True)

    def download(self, select: Callable[[], Sequence[Tensor]], source: Buffer) -> Arrival:
        """Use the next pinned buffer. What is too large for it travels only once it is waited for."""
        pinned = self._next_download_buffer
        with self._device.download.using(source, pinned):
            tensors = select()
            if not tensors:
                return nothing
            self._next_download_buffer = next(self._download_buffers)
            footprints = [footprint(tensor) for tensor in tensors]
            nbytes = sum(round_up(flat.nbytes, ALIGNMENT) for flat in footprints)
            if nbytes > self._memory.download_buffers.nbytes:
                return lambda: self._download_in_pieces(tensors, source)
            copies = self._views(pinned.memory, *map(_strided_shape, tensors))
            for copy, flat in zip(copies, footprints, strict=True):
                copy.footprint.copy_(flat, non_blocking=True)

        def arrival() -> tuple[Array, ...]:
            pinned.for_host()
            return _arrays([copy.tensor for copy in copies])

        return arrival

    def send(self, vector: Array) -> Tensor:
        """Copy it on the download stream, since that is where the `select` that needs it will run."""
        assert self._side_input_buffers
        pinned, on_device = self._side_input_buffers
        values = torch.from_numpy(vector)
        staged = Arena(pinned.for_host()).flat(len(vector), values.dtype).copy_(values)
        with self._device.download.using(pinned, on_device):
            return Arena(on_device.memory).flat(len(vector), values.dtype).copy_(staged, non_blocking=True)

    def _download_in_pieces(self, tensors: Sequence[Tensor], source: Buffer) -> tuple[Array, ...]:
        """Download what no pinned buffer holds. Each piece travels while the one before it is copied out."""
        copies = _views(self._assembly, *map(_strided_shape, tensors))
        for copy, tensor in zip(copies, tensors, strict=True):
            flat = footprint(tensor)
            # `bands` cuts a length into slices. Each leaves room in the buffer for rounding up to the
            # alignment.
            parts = list(
                bands(len(flat), (self._memory.download_buffers.nbytes - ALIGNMENT) // flat.itemsize)
            )
            # This is lazy: a piece's download is queued when `next` asks for it.
            arrivals = (self.download(_selecting(flat[part]), source) for part in parts)
            arrival = next(arrivals, None)
            for part in parts:
                assert arrival
                (piece,) = arrival()
                arrival = next(arrivals, None)
                copy.footprint[part].copy_(torch.from_numpy(piece))
        return _arrays([copy.tensor for copy in copies])


def open_link(device: Device, processor: Processor, memory: LaneMemory) -> Link:
    return SharedMemory(device) if processor.traits.shares_host_memory else PinnedRings(device, memory)


class _StridedShape(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _View(NamedTuple):
    tensor: Tensor
    footprint: Tensor


def _strided_shape(tensor: Tensor) -> _StridedShape:
    return _StridedShape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _views(memory: Tensor, *wanted: _StridedShape) -> list[_View]:
    """Lay out a tensor of each shape in `memory`, one after another.

    Each comes with its footprint: a flat view of all the memory from its first entry to its last.
    """
    space = Arena(memory)
    views = []
    for shape, strides, dtype in wanted:
        flat = space.flat(reach(shape, strides), dtype)
        views.append(_View(flat.as_strided(shape, strides), flat))
    return views


def _selecting(tensor: Tensor) -> Callable[[], Sequence[Tensor]]:
    """Return a `select` that gives just this tensor."""
    return lambda: (tensor,)


def _arrays(tensors: Sequence[Tensor]) -> tuple[Array, ...]:
    return tuple(tensor.numpy() for tensor in tensors)


def _pieces(matrix: Tensor, entries: int) -> Iterator[Part]:
    """Cut a matrix into bands of stored rows, or stretches of one, with footprints of at most `entries`."""
    height, width = matrix.shape
    if not is_row_major(matrix):
        return product(bands(height, entries), bands(width, max(1, entries // matrix.stride(1))))
    return product(bands(height, max(1, entries // matrix.stride(0))), bands(width, entries))
