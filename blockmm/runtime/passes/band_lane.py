"""One device's share of every pass. It lasts, with its thread, its buffers and the bands that it keeps."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.devices.opening import open_device
from blockmm.errors import LaneOutOfMemory, log
from blockmm.kernels.band import BandProduct, Direction
from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Hooks
from blockmm.kernels.panels import Panel, PanelStatistics
from blockmm.kernels.switches import launching
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor
from blockmm.planning.memory import LaneMemory
from blockmm.runtime.hardware import self_test
from blockmm.runtime.link import Link, open_link
from blockmm.runtime.monitor import forget_locals
from blockmm.runtime.passes.band_store import Bands, BandStore
from blockmm.runtime.tile_check import Sample, TileCheck
from blockmm.runtime.tiles.loader import Uploader
from blockmm.runtime.timeline import Timeline
from blockmm.util.arrays import as_tensor, torch_dtype
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Tile, within


class Pass(NamedTuple):
    direction: Direction
    kernel: Kernel
    block: Array
    rows: range  # of the matrix: whole bands
    length: int  # of a row
    out: Array  # which lanes fill in a forward pass
    require_going: Callable[[], None]


class _Band(NamedTuple):
    panel: Panel
    slot: Buffer
    sampled_rows: Sample
    sampled_columns: Sample


def _sample_of(block: Array) -> Sample:
    sample = Sample.of(block.T, range(block.shape[1]), PanelStatistics())
    return sample._replace(peaks=np.abs(sample.values).max(1))


class BandLane:
    def __init__(
        self,
        name: str,
        processor: Processor,
        memory: LaneMemory,
        room: int,
        dtype: DType,
        store: BandStore,
        timeline: Timeline,
    ) -> None:
        """It may keep `room` bands, in `dtype`."""
        self.name, self.processor, self.room = name, processor, room
        self.bands: list[range] = []
        self.to_keep: set[range] = set()
        self._memory, self._dtype, self._store, self._timeline = memory, dtype, store, timeline
        self._resident: dict[range, _Band] = {}
        self._read_buffers = store.new_buffers()
        self._device = open_device(processor, name, partial(timeline.lane_span, name))
        self._link: Link | None = None
        self._thread = ThreadPoolExecutor(1, f"blockmm {name}")

    def submit(self, job: Pass) -> Future[Array | None]:
        """Gives this lane's part of the sums, if the pass has any. They are valid until the next pass."""
        return self._thread.submit(self._run, job)

    def run_here(self, job: Pass) -> Array | None:
        """On the caller's thread, whose own modes must not reach the product."""
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            return self._run(job)

    def close(self) -> Future[None]:
        released = self._thread.submit(self._release)
        self._thread.shutdown(wait=False)
        return released

    def _release(self) -> None:
        self._link = None
        self._resident.clear()
        self._read_buffers.clear()
        self._device.release()

    def _start(self, kernel: Kernel) -> Link:
        device, memory = self._device, self._memory
        if not self._link:
            device.start()
        self.processor = self_test.admit(kernel, self.processor)
        if not self._link:
            self._block, self._sums = (device.allocate(memory.accumulators.nbytes) for _ in range(2))
            self._workspace = device.allocate(memory.workspace)
            self._products = cycle([device.allocate(memory.slots["b"].nbytes) for _ in range(2)])
            self._slots: Iterator[Buffer] | None = None
            self._link = open_link(device, self.processor, memory)
        return self._link

    def _run(self, job: Pass) -> Array | None:
        bands = [band for band in self.bands if band.start in job.rows]
        if not bands:
            return None
        # Reading begins before the card does.
        absent = (band for band in bands if band not in self._resident)
        with self._store.reading(absent, self._read_buffers, self.to_keep) as arriving:
            return self._multiply(job, bands, arriving, self._start(job.kernel))

    def _multiply(self, job: Pass, bands: list[range], arriving: Bands, link: Link) -> Array | None:
        kernel, compute, width = job.kernel, self._device.compute, job.block.shape[1]
        uploader = Uploader(self.name, kernel, self.processor, link, self._timeline)
        product = BandProduct(
            kernel,
            self.processor,
            job.direction,
            Hooks(job.require_going, self._timeline.count),
        )
        checks = _Checks(job, sum(map(len, bands)), self.name, self._timeline)

        def matrix_in(buffer: Buffer, rows: int) -> Tensor:
            space = Arena(buffer.memory, self.processor.traits.pitch)
            return space.take((rows, width), torch_dtype(kernel.arithmetic.accumulator_dtype))

        def uploaded(values: Array, buffer: Buffer) -> Tensor:
            on_host, matrix = as_tensor(values), matrix_in(buffer, len(values))
            link.upload(lambda part, into: into.copy_(on_host[part]), matrix, buffer)
            return matrix

        block = None if job.direction == "backward" else uploaded(job.block, self._block)
        sums = None if job.direction == "forward" else matrix_in(self._sums, job.length)

        def take(rows: range) -> Callable[[], None]:
            """Queues a band's work. Returns what finishes it, which can wait until the next is queued."""
            buffer = next(self._products)
            given = job.block[within(rows, job.rows)] if block is None else None
            own = matrix_in(buffer, len(rows)) if given is None else uploaded(given, buffer)
            with self._band(rows, arriving, uploader) as band:
                is_synchronous = self.processor.traits.is_synchronous
                switches = (
                    nullcontext() if is_synchronous else launching(kernel.arithmetic.precision == "tf32")
                )
                with switches, compute.using(band.slot, buffer, self._block, self._sums):
                    product.step(band.panel, block, own, sums, rows != bands[0], self._workspace.memory)
                samples = band.sampled_rows, band.sampled_columns
            arrival = link.download(lambda: (own,), buffer) if given is None else lambda: (given,)
            return lambda: checks.finish_band(rows, *samples, arrival()[0])

        finish = take(bands[0])
        for rows in bands[1:]:
            following = take(rows)
            finish()
            finish = following
        finish()
        if sums is None:
            return None
        (found,) = link.download(lambda: (sums,), self._sums)()
        checks.finish_sums(found)
        return found

    @contextmanager
    def _band(self, rows: range, arriving: Bands, uploader: Uploader) -> Iterator[_Band]:
        if rows in self._resident:
            yield self._resident[rows]
            return
        slot = self._slot_for(rows)
        with ExitStack() as holding:
            values = holding.enter_context(arriving.take(rows))
            tensor = as_tensor(values)
            (statistics,) = uploader.inspect([tensor], [self._store.transform(rows)])
            band = _Band(
                uploader.upload(tensor, statistics, self._dtype, slot),
                slot,
                Sample.of(values, rows, statistics),
                Sample.of(values.T, range(values.shape[1]), statistics.T),
            )
            if not self.processor.traits.shares_host_memory:
                holding.close()
            is_borrowed = band.panel.values is tensor and band.panel.parameters is None
            if rows in self.to_keep or (is_borrowed and self._store.holds(rows)):
                self._resident[rows] = band
            yield band

    def _slot_for(self, rows: range) -> Buffer:
        """Its own, if it is to be kept. The slots for passing bands come before those can take their room."""
        slots = self._memory.slots["a"]
        if not self._slots:
            self._slots = cycle([self._device.allocate(slots.nbytes) for _ in range(slots.number)])
        if rows in self.to_keep:
            try:
                return self._device.allocate(slots.nbytes)
            except LaneOutOfMemory as error:
                forget_locals(error)
                log.warning("%s has less free memory than planned, and keeps less of the matrix", self.name)
                self.to_keep, self.room = {*self._resident}, len(self._resident)
        return next(self._slots)


class _Checks:
    """Of every band's product and of the sums, against a few lines in float64."""

    def __init__(self, job: Pass, rows: int, lane: str, timeline: Timeline) -> None:
        self._job, self._lane, self._timeline = job, lane, timeline
        self._depth, self._columns = range(job.length), range(job.block.shape[1])
        if job.direction != "backward":
            self._block = _sample_of(job.block)
        if job.direction != "forward":
            self._of_sums = TileCheck(job.kernel, Tile(self._depth, self._columns, range(rows)))

    def finish_band(self, rows: range, sampled_rows: Sample, sampled_columns: Sample, own: Array) -> None:
        job, error = self._job, 0.0
        if job.direction != "backward":
            check = TileCheck(job.kernel, Tile(rows, self._columns, self._depth))
            check.add_step(sampled_rows, self._block)
            error = check.compare(own[check.positions], self._lane)
        if job.direction == "forward":
            job.out[within(rows, job.rows)] = own
        else:
            sample = _sample_of(own)
            values = sample.values.conj() if job.direction == "gram" else sample.values
            self._of_sums.add_step(sampled_columns, sample._replace(values=values))
        self._timeline.count("work", own.size * job.length * (2 if job.direction == "gram" else 1))
        self._timeline.count("classical_steps")
        self._timeline.tile_done(self._lane, error)

    def finish_sums(self, sums: Array) -> None:
        self._of_sums.compare(sums[self._of_sums.positions], self._lane)
