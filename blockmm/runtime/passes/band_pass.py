"""One lane's arithmetic in one pass: multiply band after band by the block, and check each product.

A *lane* is one pipeline of work on one device. A *pass* multiplies a matrix A by a thin *block* of vectors,
one *band* of whole rows at a time: "forward" is A @ block, "backward" is Aᵀ @ block, and "gram" is Aᴴ @ A @
block. The host checks each product by recomputing a few entries from *sampled* rows and columns.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.forms.anomalies import Anomaly
from blockmm.kernels.band import BandProduct, Direction
from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Hooks
from blockmm.kernels.panels import Panel, PanelStatistics
from blockmm.runtime.device_lane import DeviceLane, LaneBuffers
from blockmm.runtime.link import Arrival
from blockmm.runtime.monitor import Monitor
from blockmm.runtime.tile_check import Sample, TileCheck
from blockmm.util.arrays import as_tensor, torch_dtype
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Tile, within


class Pass(NamedTuple):
    """One product of some rows of the matrix with a thin block."""

    direction: Direction
    kernel: Kernel
    block: Array
    rows: range  # of the matrix
    row_length: int
    out: Array  # Lanes fill their own rows of it in a forward pass. Otherwise their sums are added to it.
    monitor: Monitor
    # If this is a list, lanes append the sum of the squares of each band's entries to it.
    squares: list[float] | None = None


class LoadedBand(NamedTuple):
    """Some whole rows of the matrix on a device, and a few lines by which the host checks their products."""

    rows: range
    panel: Panel  # the values on the device
    slot: Buffer  # that holds them
    sampled_rows: Sample
    sampled_columns: Sample


class _QueuedBand(NamedTuple):
    """What the host needs to check and store a band's product, once that has arrived."""

    rows: range
    sampled_rows: Sample
    sampled_columns: Sample
    arrival: Arrival


class BandPass:
    """Multiplies the bands that it is given. It finishes each on the host while the device is at the next.

    Every band has a thin matrix with as many rows. In a forward pass that is the band times the block. In a
    backward pass it is the band's rows of the block, and the band's transpose times it is added to the lane's
    *sums*. A Gram pass computes the first, and then uses it as the second.
    """

    def __init__(self, job: Pass, lane: DeviceLane, buffers: LaneBuffers, row_count: int) -> None:
        """`row_count` is the number of rows in all the bands that it will be given."""
        self._job = job
        self._lane = lane
        self._buffers = buffers
        self._block_buffer, self._sums_buffer = buffers.accumulators
        self._depth = range(job.row_length)
        self._columns = range(job.block.shape[1])
        hooks = Hooks(job.monitor.check, lane.timeline.count)
        self._product = BandProduct(job.kernel, lane.processor, job.direction, hooks)
        self._queued: _QueuedBand | None = None
        self._block: Tensor | None = None
        self._sums: Tensor | None = None
        if job.direction != "backward":
            self._block = self._upload(job.block, self._block_buffer)
            self._block_sample = _sample_columns(job.block)
        if job.direction != "forward":
            self._sums = self._thin_matrix(job.row_length, self._sums_buffer)
            # The sums are (row length × vectors), and add up over the lane's rows.
            self._sums_check = TileCheck(job.kernel, Tile(self._depth, self._columns, range(row_count)))

    def add(self, band: LoadedBand) -> None:
        """Queue a band's products, and then finish the band before it."""
        job = self._job
        job.monitor.check()
        buffer = next(self._buffers.slots["b"])
        if job.direction == "backward":
            block_rows = job.block[within(band.rows, job.rows)]
            self._multiply(band, self._upload(block_rows, buffer), buffer)
            # The host has this thin matrix already, so nothing is downloaded.
            arrival: Arrival = lambda: (block_rows,)  # noqa: E731
        else:
            thin = self._thin_matrix(len(band.rows), buffer)
            self._multiply(band, thin, buffer)
            arrival = self._lane.link.download(lambda: (thin,), buffer)
        previous = self._queued
        self._queued = _QueuedBand(band.rows, band.sampled_rows, band.sampled_columns, arrival)
        if previous:
            self._finish_band(previous)

    def finish(self) -> Array | None:
        """Finish the last band, and return the lane's sums, if the pass has any. They last until the next."""
        if self._queued:
            self._finish_band(self._queued)
        sums = self._sums
        if sums is None:
            return None
        (on_host,) = self._lane.link.download(lambda: (sums,), self._sums_buffer)()
        self._compare(self._sums_check, on_host)
        return on_host

    def _compare(self, check: TileCheck, product: Array) -> float:
        """Check a product's sampled entries, note any underflow among them, and return the largest error."""
        if check.has_underflow:
            self._lane.timeline.count(Anomaly.TINY_SUMS)
        return check.compare(product[check.positions], self._lane.name)

    def _thin_matrix(self, rows: int, buffer: Buffer) -> Tensor:
        dtype = torch_dtype(self._job.kernel.arithmetic.accumulator_dtype)
        return self._lane.arena(buffer).take((rows, len(self._columns)), dtype)

    def _upload(self, values: Array, buffer: Buffer) -> Tensor:
        return self._lane.upload_matrix(as_tensor(values), self._lane.arena(buffer), buffer)

    def _multiply(self, band: LoadedBand, thin: Tensor, thin_buffer: Buffer) -> None:
        """Queue a band's products. The first band overwrites the lane's sums, and later ones add to them."""
        accumulate = self._queued is not None
        workspace = self._buffers.workspace.memory
        used = band.slot, thin_buffer, self._block_buffer, self._sums_buffer
        with self._lane.multiplying(self._job.kernel, *used):
            self._product.step(band.panel, self._block, thin, self._sums, accumulate, workspace)

    def _finish_band(self, band: _QueuedBand) -> None:
        """Check a band's thin matrix in float64. Then store it, or add it to what the sums are checked by."""
        job = self._job
        (thin,) = band.arrival()
        error = 0.0
        if job.direction != "backward":
            check = TileCheck(job.kernel, Tile(band.rows, self._columns, self._depth))
            check.add_step(band.sampled_rows, self._block_sample)
            error = self._compare(check, thin)
        if job.direction == "forward":
            job.out[within(band.rows, job.rows)] = thin
        else:
            sample = _sample_columns(thin)
            # The device computes Aᵀ conj(A @ block), and the caller conjugates the total.
            if job.direction == "gram":
                sample = sample._replace(values=sample.values.conj())
            self._sums_check.add_step(band.sampled_columns, sample)
        products = 2 if job.direction == "gram" else 1
        timeline = self._lane.timeline
        timeline.count("work", products * thin.size * job.row_length)
        # The statistics count a band as a tile of one step, which does not use Strassen's method.
        timeline.count("classical_steps")
        timeline.tile_done(self._lane.name, error)


def _sample_columns(block: Array) -> Sample:
    """Sample a thin matrix. No kernel has inspected it, so the peaks of its columns are found here."""
    sample = Sample.of(block.T, range(block.shape[1]), PanelStatistics())
    return sample._replace(peaks=np.abs(sample.values).max(1))
