"""From the host cache to the device: stage a step's panels and upload them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from blockmm.devices.base import Buffer
from blockmm.geometry import Tile
from blockmm.kernels.base import Panel
from blockmm.kernels.tensors import Arena, as_tensor
from blockmm.planning.plan import SIDES, Side
from blockmm.scheduler.blocks import Block
from blockmm.scheduler.buffers import transfer
from blockmm.scheduler.dealer import Demand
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
        """Both panels of a step. Their blocks are held meanwhile, since a CPU lane borrows them."""
        run, lane, kernel = self._run, self._lane, self._run.job.kernel
        lines: dict[Side, range] = {"a": tile.rows, "b": tile.columns}
        loaded: dict[Side, Loaded] = {}
        resident = lane.seat.shape.resident
        if resident and (kept := self._resident.get((lines[resident], step))):
            loaded[resident] = kept
        sides = [side for side in SIDES if side not in loaded]
        blocks = [run.blocks.block(side, tile, step) for side in sides]
        lane.seat.demand = Demand(tile, range(step.start, tile.depth.stop), bool(loaded))
        if blocks != self._last_blocks:
            self._last_blocks = blocks
            run.cache.look_again()

        staging = {side: next(lane.buffers.staging[side]) for side in sides}
        spaces = {side: Arena(buffer.for_host()) for side, buffer in staging.items()}
        with run.cache.hold(blocks) as values:
            start = time.perf_counter()
            views = [
                run.blocks.panel(side, tile, step, block, held)
                for side, block, held in zip(sides, blocks, values, strict=True)
            ]
            tensors = [as_tensor(view) for view in views]
            surveys = kernel.survey_pair(*tensors) if len(sides) == 2 else (kernel.survey(*tensors),)
            for side, view, tensor, survey in zip(sides, views, tensors, surveys, strict=True):
                panel = kernel.stage(tensor, survey, spaces[side], may_borrow=lane.processor.on_host)
                slot = next(lane.buffers.slots[side])
                sample = Sample.of(view, lines[side], survey)
                loaded[side] = Loaded(self._upload(panel, staging[side], slot), slot, sample)
            run.timeline.lane_span(lane.seat.name, "stage", start, time.perf_counter())
            if resident in sides:
                if step.start == tile.depth.start:
                    self._resident.clear()
                self._resident[lines[resident], step] = loaded[resident]
            yield loaded["a"], loaded["b"]

    def _upload(self, panel: Panel, staging: Buffer, slot: Buffer) -> Panel:
        if self._lane.processor.on_host:
            return panel
        tensors = [panel.values] if panel.line_scales is None else [panel.values, panel.line_scales]
        with self._lane.device.upload.using(staging, slot):
            values, *scales = transfer(tensors, slot)
        self._run.timeline.count("bytes_uploaded", values.nbytes)
        return Panel(values, scales[0] if scales else None, panel.survey)
