"""Bring the two panels of each step from the host cache to a lane's device.

A *lane* is one pipeline of work on one device. It sums a *tile* of C in *steps* along the inner dimension k.
A *panel* is the part of an operand that one step multiplies, and a *slot* is a device's buffer for one. The
cache holds *blocks* of whole panels, and a *route* finds those of one tile and operand.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from blockmm.devices.base import Buffer
from blockmm.kernels.base import Kernel
from blockmm.kernels.panels import Panel, PanelStatistics, PanelTransform
from blockmm.runtime.device_lane import DeviceLane
from blockmm.runtime.tile_check import Sample
from blockmm.runtime.tiles.cache import HostCache
from blockmm.runtime.tiles.scheduler import Demand
from blockmm.util.arrays import as_tensor
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array
from blockmm.util.geometry import Side, Tile


class Loaded(NamedTuple):
    """A panel that is on the device, or on its way there."""

    panel: Panel
    slot: Buffer  # the device's buffer that holds it
    sample: Sample  # a few of its lines, by which the host checks the product
    peak: float  # its largest magnitude, or infinity if that was not looked for


@dataclass
class Loader:
    """Loads one lane's panels. Those of the `stationary` operand stay on the device from tile to tile."""

    lane: DeviceLane
    kernel: Kernel
    slots: dict[Side, Iterator[Buffer]]
    stationary: Side | None
    cache: HostCache
    finds_peaks: bool  # whether it does so to rule out an overflow, which spares a search of the sums
    _stationary_panels: dict[range, Loaded] = field(default_factory=dict)  # by step

    @contextmanager
    def panels(self, demand: Demand, step: range) -> Iterator[tuple[Loaded, Loaded]]:
        """Give the panels of A and B for a step, which is a range of k.

        A lane in host memory multiplies them where they lie, so it holds their blocks until the context ends.
        """
        slots = {side: next(self.slots[side]) for side in demand.sides}
        for slot in slots.values():
            # Block this thread until the GPU has finished with the slot's last panel. Waiting here, before
            # any block is taken from the cache, keeps a slow GPU from holding blocks that other lanes need.
            slot.for_host()
        routes = [self.cache.route(side, demand.tile) for side in demand.sides]
        request = [(route, route.index(step.start)) for route in routes]
        with ExitStack() as holding:
            blocks = holding.enter_context(self.cache.hold(request))
            views = [
                holding.enter_context(route.panel(step, block))
                for route, block in zip(routes, blocks, strict=True)
            ]
            for route, view in zip(routes, views, strict=True):
                # No reader thread copies a mapped panel, so its bytes are counted here.
                if route.is_mapped:
                    self.lane.timeline.count("bytes_read", view.nbytes)
            loaded = self._upload(demand.tile, views, [route.transform(step) for route in routes], slots)
            del views, view, blocks  # They must not keep memory alive once it has been given back.
            if not self.lane.link.is_zero_copy:
                holding.close()
            if self.stationary in demand.sides:
                self._stationary_panels[step] = loaded[self.stationary]
            yield (
                # `demand.sides` leaves out an operand whose panel is on the device from an earlier tile.
                loaded.get("a") or self._stationary_panels[step],
                loaded.get("b") or self._stationary_panels[step],
            )

    def _upload(
        self,
        tile: Tile,
        views: list[Array],
        transforms: list[PanelTransform | None],
        slots: dict[Side, Buffer],
    ) -> dict[Side, Loaded]:
        """Inspect, upload and sample the panels in `views`, which are in the order of `slots`."""
        kernel = self.kernel
        tensors = [as_tensor(view) for view in views]
        inspected = self.lane.inspect(kernel, tensors, transforms)
        loaded = {}
        for side, view, tensor, statistics in zip(slots, views, tensors, inspected, strict=True):
            panel = self.lane.upload_panel(kernel, tensor, statistics, kernel.upload(side).dtype, slots[side])
            sample = Sample.of(view, tile.lines(side), statistics)
            loaded[side] = Loaded(panel, slots[side], sample, self._peak(view, statistics))
        return loaded

    def _peak(self, panel: Array, statistics: PanelStatistics) -> float:
        """Return the largest magnitude that the kernel will multiply, if that is wanted and quickly found."""
        if not self.finds_peaks or statistics.transform or panel.dtype not in (FLOAT32, FLOAT64):
            return math.inf
        # This is NumPy's work, since torch's threads would hold up those of the BLAS.
        return float(np.maximum(panel.max(), -panel.min()))
