"""One lane's share of a product that is never stored: the tiles that it computes again in every pass.

A *lane* is one pipeline of work on one device. A *pass* multiplies the product by a thin *block* of vectors.
A *band* is a row of square *tiles*. A tile comes from two *panels* of whole vectors, each of which lies in a
*slot* on the device, and is computed a *strip* of rows at a time.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.errors import log
from blockmm.forms.anomalies import Anomaly
from blockmm.forms.base import Strip, Writer
from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Hooks
from blockmm.kernels.libraries import threads_for
from blockmm.kernels.switches import without_tf32
from blockmm.planning.fused_passes import FusedPassPlan, slot_bytes
from blockmm.product import Product
from blockmm.runtime.device_lane import DeviceLane, LaneBuffers
from blockmm.runtime.link import nothing
from blockmm.runtime.passes.band_pass import Pass
from blockmm.runtime.passes.panel_store import PanelKey, PanelStore
from blockmm.runtime.passes.thin_product import ThinProduct
from blockmm.runtime.tile_check import Sample
from blockmm.runtime.tiles.loader import Loaded
from blockmm.runtime.tiles.sums import Fused, Multiplier
from blockmm.util.arrays import as_tensor, torch_dtype
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Side, Tile, cut, overlap, within


class _Buffers(NamedTuple):
    tiles: LaneBuffers
    block: Buffer
    sums: Buffer
    workspace: Buffer


class _Running(NamedTuple):
    """A pass under way on one lane."""

    job: Pass
    block: Tensor
    sums: Tensor
    thin: ThinProduct
    multiplier: Multiplier


class FusedLane:
    """Computes a lane's tiles and multiplies them by the block, so that only thin matrices cross the link.

    The panels that it meets first stay on its device for good, as many as fit.
    """

    has_room = True  # Any lane needs all the panels of B, so none is better placed to take a band.

    def __init__(
        self,
        lane: DeviceLane,
        product: Product,
        plan: FusedPassPlan,
        index: int,
        store: PanelStore,
        writer: Writer,
    ) -> None:
        """It is the plan's lane number `index`. The `writer` only supplies the strips' side inputs."""
        self.lane = lane
        self.bands: list[range] = []  # in order
        self._product = product
        self._plan = plan
        self._memory = plan.lanes[index]
        self._store = store
        self._writer = writer
        self._max_resident = plan.resident_bands[index]
        self._kept: dict[PanelKey, Loaded] = {}
        self._latest: dict[Side, tuple[PanelKey, Loaded]] = {}  # in the slots that take turns
        self._buffers: _Buffers | None = None

    def assign(self, band: range) -> None:
        self.bands.append(band)

    def max_columns(self, kernel: Kernel) -> int:
        return self._plan.block_bytes // kernel.arithmetic.accumulator_bytes

    def drop_bands(self) -> None:
        """Let go of all the host memory that it holds or points into."""
        self._kept.clear()
        self._latest.clear()

    def run(self, job: Pass) -> Array | None:
        """Multiply this lane's tiles of a forward or backward pass, and return their sums if it has any."""
        tiles = list(self._tiles(job.rows))
        if not tiles:
            return None
        lane = self.lane
        lane.start(self._product.kernel)
        buffers = self._buffers = self._buffers or self._allocate()
        hooks = Hooks(job.monitor.check, lane.timeline.count)
        block = lane.upload_matrix(as_tensor(job.block), lane.arena(buffers.block), buffers.block)
        with lane.device.download.using(buffers.sums, buffers.workspace):
            dtype = torch_dtype(job.kernel.arithmetic.accumulator_dtype)
            sums = lane.arena(buffers.sums).take(job.out.shape, dtype).zero_()
            engine = job.kernel.engine(lane.processor, hooks)
            thin = ThinProduct(engine, lane.arena(buffers.workspace), job.squares is not None)
        kernel = self._product.kernel
        engine = kernel.engine(lane.processor, hooks)
        multiplier = Multiplier(lane, kernel, self._plan.problem, engine, buffers.tiles.workspace)

        running = _Running(job, block, sums, thin, multiplier)
        for box, is_mirrored in tiles:
            self._add_tile(running, box, is_mirrored, buffers)
        if job.squares is not None and (squares := thin.squares) is not None:
            (total,) = lane.link.download(lambda: (squares,), buffers.workspace)()
            job.squares.append(float(total[0]))
        return lane.link.download(lambda: (sums,), buffers.sums)()[0]

    def _allocate(self) -> _Buffers:
        _, for_tiles = self.lane.allocate([(None, self._memory)])
        thin = self._plan.thin
        return _Buffers(for_tiles, *map(self.lane.device.allocate, (thin.block, thin.sums, thin.workspace)))

    def _tiles(self, rows: range) -> Iterator[tuple[Box, bool]]:
        """Yield this lane's tiles within some rows, each with whether it also stands for its mirror image.

        Of a symmetric product, each band takes the half of its tiles that follows the diagonal, and goes on
        from the first column after the last. So all bands have about the same work.
        """
        region = self._product.region
        across = list(cut(region.columns, self._plan.band_rows))
        for band in self.bands:
            if self._plan.is_symmetric and rows == region.rows:
                own = across.index(band)
                for offset in range(len(across) // 2 + 1):
                    other = (own + offset) % len(across)
                    # Two bands that are opposite each other would both reach their common tile.
                    if 2 * offset < len(across) or own < other:
                        yield Box(band, across[other]), offset > 0
            elif wanted := overlap(band, rows):
                yield from ((Box(wanted, columns), False) for columns in across)

    def _add_tile(self, running: _Running, box: Box, is_mirrored: bool, buffers: _Buffers) -> None:
        """Compute a tile strip by strip, check a few of its sums, and add its product with the block."""
        lane = self.lane
        depth = self._product.region.depth
        a = self._panel("a", box.rows, buffers.tiles)
        b = self._panel("b", box.columns, buffers.tiles)
        tile = Fused(Tile(*box, depth), running.multiplier, buffers.tiles.accumulators[0])
        tile.add_step(depth, a, b)
        used = tile.buffer, a.slot, b.slot, buffers.block, buffers.sums, buffers.workspace
        for rows in cut(box.rows, self._plan.shape.strip_rows):
            running.job.monitor.check()
            strip = tile.strip(Box(rows, box.columns))
            sampled = tile.samples(strip)
            arrival = (
                lane.link.download(partial(tuple, [sampled.entries]), tile.buffer) if sampled else nothing
            )
            if (side_input := self._writer.side_input(strip.box)) is not None:
                strip = strip._replace(side_input=lane.link.send(side_input))
            with lane.device.download.using(*used), threads_for(strip.sums):
                for (values,) in self._product.form.epilogue(strip):
                    self._add_strip(running, Strip(values, strip.box), is_mirrored)
            if sampled:
                tile.check.compare(arrival()[0], lane.name, sampled.rows)
        if tile.check.has_underflow:
            lane.timeline.count(Anomaly.TINY_SUMS)
        lane.timeline.tile_done(lane.name, tile.check.largest_error)

    def _add_strip(self, running: _Running, strip: Strip, is_mirrored: bool) -> None:
        """Multiply a strip by the block in the pass's direction, and both ways if it is mirrored."""
        job, block, sums = running.job, running.block, running.sums
        rows = within(strip.box.rows, job.rows)
        columns = within(strip.box.columns, self._product.region.columns)
        forward = (sums[rows], block[columns]) if is_mirrored or job.direction == "forward" else None
        backward = (sums[columns], block[rows]) if is_mirrored or job.direction == "backward" else None
        with without_tf32(strip.sums):
            running.thin.add(strip.sums, forward, backward)

    def _panel(self, side: Side, lines: range, buffers: LaneBuffers) -> Loaded:
        """Return a panel on the device, and upload it unless it is there."""
        key = self._store.key(side, lines)
        if key in self._kept:
            return self._kept[key]
        if side in self._latest and self._latest[side][0] == key:
            return self._latest[side][1]
        lane, kernel = self.lane, self._product.kernel
        values = self._store.values(key)
        tensor = as_tensor(values)
        (statistics,) = lane.inspect(kernel, [tensor], [self._store.transform(key)])
        own_slot = self._slot_to_keep()
        slot = own_slot or next(buffers.slots[side])
        panel = lane.upload_panel(kernel, tensor, statistics, kernel.upload(side).dtype, slot)
        loaded = Loaded(panel, slot, Sample.of(values, lines, statistics), np.inf)
        # A panel that is multiplied where the store keeps it needs no slot, so keeping it here is free.
        if own_slot or (panel.values is tensor and panel.parameters is None and self._store.holds(key)):
            self._kept[key] = loaded
        else:
            self._latest[side] = key, loaded
        return loaded

    def _slot_to_keep(self) -> Buffer | None:
        """Return a new buffer for a panel to stay in, if the device has room for one more."""
        if len(self._kept) >= self._max_resident:
            return None
        slot = self.lane.allocate_if_free(slot_bytes(self._memory))
        if not slot:
            log.warning(
                "%s has less free memory than planned, and keeps less of the operands", self.lane.name
            )
            self._max_resident = len(self._kept)
        return slot
