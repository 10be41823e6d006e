"""From the host cache to the device: stage a step's panels and upload them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.kernels.base import Kernel, Panel, Part, Survey
from blockmm.kernels.tensors import Arena
from blockmm.matrix.mean_and_scale import MeanAndScale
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

    def upload(self, panel: Tensor, survey: Survey, upload_dtype: DType, slot: Buffer) -> Panel:
        kernel, traits = self.kernel, self.processor.traits
        dtype, line_scales = torch_dtype(upload_dtype), survey.line_scales
        space, terms = Arena(slot.memory, traits.pitch), None
        if survey.terms:
            on_host = torch.from_numpy(np.stack([survey.terms.mean.ravel(), survey.terms.scale.ravel()]))
            terms = space.take(on_host.shape, on_host.dtype)
            self.link.upload(lambda part, into: into.copy_(on_host[part]), terms, slot)
        if traits.shares_host_memory and panel.dtype == dtype and line_scales is None:
            return Panel(panel, None, survey, terms)

        def stage(part: Part, into: Tensor) -> None:
            with self.staging():
                kernel.stage(panel, survey, part, into)

        values = space.take_like(panel, dtype)
        self.link.upload(stage, values, slot)
        if not traits.shares_host_memory:
            self.timeline.count("bytes_uploaded", values.nbytes)
            self.timeline.model(self.name, "upload", values.nbytes / self.processor.link_rate)
        if line_scales is None:
            return Panel(values, None, survey, terms)
        scales = space.take((1, len(line_scales)), torch_dtype(kernel.accumulator_dtype).to_real())
        self.link.upload(lambda part, into: into.copy_(line_scales[part[1]]), scales, slot)
        return Panel(values, scales[0], survey)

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
            loaded = self._load(tile, views, [route.terms(step) for route in routes], slots)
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
        self, tile: Tile, views: list[Array], terms: list[MeanAndScale | None], slots: dict[Side, Buffer]
    ) -> dict[Side, Loaded]:
        kernel = self.uploader.kernel
        with self.uploader.staging():
            tensors = [as_tensor(view) for view in views]
            found = kernel.survey_pair(*tensors) if len(tensors) == 2 else (kernel.survey(*tensors),)
        surveys = tuple(
            survey._replace(terms=own or survey.terms) for survey, own in zip(found, terms, strict=True)
        )
        return {
            side: Loaded(
                self.uploader.upload(tensor, survey, kernel.upload_dtype(side), slot),
                slot,
                Sample.of(view, tile.lines(side), survey),
            )
            for (side, slot), view, tensor, survey in zip(slots.items(), views, tensors, surveys, strict=True)
        }
