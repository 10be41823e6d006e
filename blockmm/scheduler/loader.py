"""From the host cache to the device: stage a step's panels and upload them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import Tensor

from blockmm.arrays import as_tensor, torch_dtype
from blockmm.devices.base import Buffer
from blockmm.dtypes import Array
from blockmm.geometry import Tile
from blockmm.kernels.base import Panel, Survey
from blockmm.kernels.tensors import Arena
from blockmm.planning.plan import SIDES, Side
from blockmm.scheduler.blocks import Block
from blockmm.scheduler.dealer import Demand
from blockmm.scheduler.link import Part
from blockmm.scheduler.selfcheck import Sample
from blockmm.scheduler.shared import Equipment, Shared


class Loaded(NamedTuple):
    """A panel that is on the device, or on its way there."""

    panel: Panel
    slot: Buffer
    sample: Sample


class Loader:
    def __init__(self, run: Shared, lane: Equipment) -> None:
        self._run, self._lane = run, lane
        self._resident: dict[tuple[range, range], Loaded] = {}
        self._last_blocks: list[Block] = []

    @contextmanager
    def panels(self, tile: Tile, step: range) -> Iterator[tuple[Loaded, Loaded]]:
        """Both panels of a step. A CPU lane borrows their blocks, and so holds them meanwhile."""
        run, lane = self._run, self._lane
        loaded: dict[Side, Loaded] = {}
        resident = lane.seat.shape.resident
        if resident and (kept := self._resident.get((_lines(tile, resident), step))):
            loaded[resident] = kept
        sides = [side for side in SIDES if side not in loaded]
        blocks = [run.blocks.block(side, tile, step) for side in sides]
        lane.seat.demand = Demand(tile, range(step.start, tile.depth.stop), bool(loaded))
        if blocks != self._last_blocks:
            self._last_blocks = blocks
            run.cache.look_again()

        slots = {side: next(lane.slots[side]) for side in sides}
        for slot in slots.values():
            # A card that is behind must not keep the other lanes from the cache, so it waits out here.
            slot.for_host()
        with ExitStack() as holding:
            loaded |= self._load(tile, step, blocks, holding.enter_context(run.cache.hold(blocks)), slots)
            if not lane.processor.on_host:
                holding.close()
            if resident in sides:
                if step.start == tile.depth.start:
                    self._resident.clear()
                self._resident[_lines(tile, resident), step] = loaded[resident]
            yield loaded["a"], loaded["b"]

    def _load(
        self, tile: Tile, step: range, blocks: list[Block], values: list[Array], slots: dict[Side, Buffer]
    ) -> dict[Side, Loaded]:
        run, kernel = self._run, self._run.job.kernel
        with self._staging():
            views = [
                run.blocks.panel(side, tile, step, block, held)
                for side, block, held in zip(slots, blocks, values, strict=True)
            ]
            tensors = [as_tensor(view) for view in views]
            surveys = kernel.survey_pair(*tensors) if len(tensors) == 2 else (kernel.survey(*tensors),)
        return {
            side: Loaded(
                self._upload(tensor, survey, slot), slot, Sample.of(view, _lines(tile, side), survey)
            )
            for (side, slot), view, tensor, survey in zip(slots.items(), views, tensors, surveys, strict=True)
        }

    def _upload(self, panel: Tensor, survey: Survey, slot: Buffer) -> Panel:
        lane, kernel = self._lane, self._run.job.kernel
        dtype, line_scales = torch_dtype(kernel.panel_dtype), survey.line_scales
        if lane.processor.on_host and panel.dtype == dtype and line_scales is None:
            return Panel(panel, None, survey)

        def stage(part: Part, into: Tensor) -> None:
            with self._staging():
                kernel.stage(panel, survey, part, into)

        space = Arena(slot.memory, lane.processor.pitch)
        values = space.take_like(panel, dtype)
        lane.link.upload(stage, values, slot)
        if not lane.processor.on_host:
            self._run.timeline.count("bytes_uploaded", values.nbytes)
        if line_scales is None:
            return Panel(values, None, survey)
        scales = space.take((1, len(line_scales)), torch_dtype(kernel.accumulator_dtype).to_real())
        lane.link.upload(lambda part, into: into.copy_(line_scales[part[1]]), scales, slot)
        return Panel(values, scales[0], survey)

    @contextmanager
    def _staging(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._run.timeline.lane_span(self._lane.seat.name, "stage", start, time.perf_counter())


def _lines(tile: Tile, side: Side) -> range:
    return tile.rows if side == "a" else tile.columns
