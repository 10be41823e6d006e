"""From the host cache to the device: stage a step's panels and upload them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from blockmm.devices.base import Buffer
from blockmm.dtypes import Array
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

        staging = {side: next(lane.buffers.staging[side]) for side in sides}
        spaces = {side: Arena(buffer.for_host()) for side, buffer in staging.items()}
        with ExitStack() as holding:
            staged = self._stage(tile, step, blocks, holding.enter_context(run.cache.hold(blocks)), spaces)
            if not lane.processor.on_host:
                # A card that stalls must not keep the other lanes from the cache.
                holding.close()
            for side, (panel, sample) in staged.items():
                slot = next(lane.buffers.slots[side])
                loaded[side] = Loaded(self._upload(panel, staging[side], slot), slot, sample)
            if resident in sides:
                if step.start == tile.depth.start:
                    self._resident.clear()
                self._resident[_lines(tile, resident), step] = loaded[resident]
            yield loaded["a"], loaded["b"]

    def _stage(
        self, tile: Tile, step: range, blocks: list[Block], values: list[Array], spaces: dict[Side, Arena]
    ) -> dict[Side, tuple[Panel, Sample]]:
        run, lane, kernel = self._run, self._lane, self._run.job.kernel
        start = time.perf_counter()
        views = [
            run.blocks.panel(side, tile, step, block, held)
            for side, block, held in zip(spaces, blocks, values, strict=True)
        ]
        tensors = [as_tensor(view) for view in views]
        surveys = kernel.survey_pair(*tensors) if len(tensors) == 2 else (kernel.survey(*tensors),)
        staged = {
            side: (
                kernel.stage(tensor, survey, spaces[side], may_borrow=lane.processor.on_host),
                Sample.of(view, _lines(tile, side), survey),
            )
            for side, view, tensor, survey in zip(spaces, views, tensors, surveys, strict=True)
        }
        run.timeline.lane_span(lane.seat.name, "stage", start, time.perf_counter())
        return staged

    def _upload(self, panel: Panel, staging: Buffer, slot: Buffer) -> Panel:
        if self._lane.processor.on_host:
            return panel
        tensors = [panel.values] if panel.line_scales is None else [panel.values, panel.line_scales]
        with self._lane.device.upload.using(staging, slot):
            values, *scales = transfer(tensors, slot)
        self._run.timeline.count("bytes_uploaded", values.nbytes)
        return Panel(values, scales[0] if scales else None, panel.survey)


def _lines(tile: Tile, side: Side) -> range:
    return tile.rows if side == "a" else tile.columns
