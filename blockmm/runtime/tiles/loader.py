"""From the host cache to the device: stage a step's panels and upload them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.kernels.base import Kernel
from blockmm.kernels.panels import Panel, PanelStatistics, PanelTransform, Part, stage_part
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor
from blockmm.runtime.link import Link
from blockmm.runtime.tile_check import Sample
from blockmm.runtime.tiles.cache import HostCache
from blockmm.runtime.tiles.scheduler import Demand
from blockmm.runtime.timeline import Timeline
from blockmm.util.arrays import as_tensor, torch_dtype
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Side, Tile


class Loaded(NamedTuple):
    """A panel that is on the device, or on its way there."""

    panel: Panel
    slot: Buffer
    sample: Sample


@dataclass
class Uploader:
    name: str
    kernel: Kernel
    processor: Processor
    link: Link
    timeline: Timeline

    def inspect(self, panels: list[Tensor], transforms: list[PanelTransform | None]) -> list[PanelStatistics]:
        """Have the kernel inspect a step's panels, and add the transforms that their operands bring."""
        with self.staging():
            found = self.kernel.inspect(panels)
        return [
            statistics._replace(transform=transform) if transform else statistics
            for statistics, transform in zip(found, transforms, strict=True)
        ]

    def upload(self, panel: Tensor, statistics: PanelStatistics, upload_dtype: DType, slot: Buffer) -> Panel:
        """Queue a panel's transfer into `slot`. A lane in host memory uses it where it lies, if it can."""
        kernel, traits = self.kernel, self.processor.traits
        dtype, line_scales = torch_dtype(upload_dtype), statistics.line_scales
        space = Arena(slot.memory, traits.pitch)
        parameters = None
        if statistics.transform:
            on_host = torch.from_numpy(statistics.transform.parameters)
            parameters = space.take(on_host.shape, on_host.dtype)
            self.link.upload(lambda part, into: into.copy_(on_host[part]), parameters, slot)
        if traits.shares_host_memory and panel.dtype == dtype and line_scales is None:
            return Panel(panel, None, statistics, parameters)

        def stage(part: Part, into: Tensor) -> None:
            with self.staging():
                stage_part(panel, statistics, part, into)

        values = space.take_like(panel, dtype)
        self.link.upload(stage, values, slot)
        if not traits.shares_host_memory:
            self.timeline.count("bytes_uploaded", values.nbytes)
            self.timeline.model(self.name, "upload", values.nbytes / self.processor.link_rate)
        if line_scales is None:
            return Panel(values, None, statistics, parameters)
        scales = space.take((1, len(line_scales)), torch_dtype(kernel.arithmetic.accumulator_dtype).to_real())
        self.link.upload(lambda part, into: into.copy_(line_scales[part[1]]), scales, slot)
        return Panel(values, scales[0], statistics)

    @contextmanager
    def staging(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timeline.lane_span(self.name, "stage", start, time.perf_counter())


@dataclass
class Loader:
    uploader: Uploader
    slots: dict[Side, Iterator[Buffer]]  # each gives the buffer whose last use is the oldest
    stationary: Side | None
    cache: HostCache
    _stationary_panels: dict[range, Loaded] = field(default_factory=dict)  # by step

    @contextmanager
    def panels(self, demand: Demand, step: range) -> Iterator[tuple[Loaded, Loaded]]:
        """Both panels of a step. A lane in host memory borrows their blocks, and so holds them meanwhile."""
        tile, sides, _ = demand
        slots = {side: next(self.slots[side]) for side in sides}
        for slot in slots.values():
            # A card that is behind waits for its products here, where it holds no block.
            slot.for_host()
        routes = [self.cache.route(side, tile) for side in sides]
        with ExitStack() as holding:
            blocks = holding.enter_context(
                self.cache.hold([(route, route.index(step.start)) for route in routes])
            )
            views = [
                holding.enter_context(route.panel(step, block))
                for route, block in zip(routes, blocks, strict=True)
            ]
            for route, view in zip(routes, views, strict=True):
                if route.is_mapped:
                    self.uploader.timeline.count("bytes_read", view.nbytes)
            loaded = self._load(tile, views, [route.transform(step) for route in routes], slots)
            del views, view, blocks
            if not self.uploader.processor.traits.shares_host_memory:
                holding.close()
            if self.stationary in sides:
                self._stationary_panels[step] = loaded[self.stationary]
            yield (
                loaded.get("a") or self._stationary_panels[step],
                loaded.get("b") or self._stationary_panels[step],
            )

    def _load(
        self,
        tile: Tile,
        views: list[Array],
        transforms: list[PanelTransform | None],
        slots: dict[Side, Buffer],
    ) -> dict[Side, Loaded]:
        kernel = self.uploader.kernel
        tensors = [as_tensor(view) for view in views]
        inspected = self.uploader.inspect(tensors, transforms)
        return {
            side: Loaded(
                self.uploader.upload(tensor, statistics, kernel.upload(side).dtype, slot),
                slot,
                Sample.of(view, tile.lines(side), statistics),
            )
            for (side, slot), view, tensor, statistics in zip(
                slots.items(), views, tensors, inspected, strict=True
            )
        }
