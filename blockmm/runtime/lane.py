"""One pipeline on one device: a thread that feeds tiles, and another that drains them meanwhile."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

from torch import Tensor

from blockmm.arrays import torch_dtype
from blockmm.devices.base import Buffer
from blockmm.devices.opening import open_device
from blockmm.errors import LaneFault, LaneOutOfMemory, log
from blockmm.geometry import SIDES, Box, Tile, ceil_div, cut, round_up, within
from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Engine
from blockmm.kernels.switches import launching
from blockmm.kernels.tensors import Arena, bands
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT, Buffers, LaneMemory, lane_memory, smaller_shapes, usable
from blockmm.planning.plan import LocalPlan
from blockmm.runtime.cache import HostCache
from blockmm.runtime.dealer import Dealer, Demand, LaneState
from blockmm.runtime.fold import Receiver
from blockmm.runtime.link import Arrival, open_link
from blockmm.runtime.loader import Loader, Uploader
from blockmm.runtime.monitor import Monitor, Stopped, forget_locals
from blockmm.runtime.selfcheck import TileCheck
from blockmm.runtime.timeline import Timeline

# Tries a device that has started. Gives it as it is to be used, or raises a `LaneFault`.
Admission = Callable[[Processor], Processor]

_DIAGONAL_BANDS = 12  # a tile on the diagonal does 1/2 + 1/24 of a full tile's arithmetic
_LEAST_USEFUL_SHARE = 1 / 256  # of the planned tile; a lane with less would only hold the others up


class _Multiplied(NamedTuple):
    """A tile whose products are all queued. Its tensors lie in `accumulator`."""

    tile: Tile
    accumulator: Buffer
    sums: Tensor
    samples: Tensor
    check: TileCheck


@dataclass
class Lane:
    state: LaneState
    processor: Processor
    kernel: Kernel
    plan: LocalPlan
    dealer: Dealer
    cache: HostCache
    receiver: Receiver
    monitor: Monitor
    timeline: Timeline

    def work(self, admit: Admission) -> None:
        """Take tiles until the run ends. If the device fails, hand them back for other lanes."""
        name = self.state.name
        self._device = open_device(self.processor, name, partial(self.timeline.lane_span, name))
        try:
            # Here, and not before the run, so that the readers and the cards that are ready need not wait.
            self._device.start()
            self.processor = admit(self.processor)
            with ThreadPoolExecutor(1, f"blockmm {name} drain") as drainer:
                self._feed(*self._equip(), drainer)
        except BaseException as error:
            forget_locals(error)
            if not isinstance(error, LaneFault):
                raise
            self.dealer.retire(self.state, str(error))
            self.cache.moved()
        finally:
            self._device.release()

    def _equip(self) -> tuple[Loader, list[Buffer], Buffer]:
        """Settle for smaller buffers if a neighbour has taken the memory since the plan was made."""
        plan, planned = self.plan, self.state.shape
        reason = "its budget is too small"
        for shape in smaller_shapes(plan.problem, planned, plan.chunks):
            if shape.rows * shape.columns < _LEAST_USEFUL_SHARE * planned.rows * planned.columns:
                break
            memory = lane_memory(plan.problem, shape, self.processor, plan.is_folded)
            # A card that its trial found to lack some units needs more workspace than was planned.
            if memory.device_bytes > usable(self.processor.memory):
                continue
            try:
                self.state.shape = shape
                buffers = self._allocate(memory)
            except LaneOutOfMemory as error:
                reason = str(error)
                forget_locals(error)
                self._device.release()
                continue
            if shape != planned:
                log.warning("%s has less free memory than planned, and uses smaller tiles", self.state.name)
            return buffers
        raise LaneOutOfMemory(reason)

    def _allocate(self, memory: LaneMemory) -> tuple[Loader, list[Buffer], Buffer]:
        device, state = self._device, self.state

        def allocate(buffers: Buffers) -> list[Buffer]:
            return [device.allocate(buffers.nbytes) for _ in range(buffers.number)]

        accumulators, workspace = allocate(memory.accumulators), device.allocate(memory.workspace + ALIGNMENT)
        slots = {side: cycle(allocate(memory.slots[side])) for side in SIDES}
        link = open_link(device, self.processor, memory)
        uploader = Uploader(state.name, self.kernel, self.processor, link, self.timeline)
        loader = Loader(uploader, {**slots}, state.shape.stationary, self.cache)
        return loader, accumulators, workspace

    def _feed(
        self, loader: Loader, free_accumulators: list[Buffer], workspace: Buffer, drainer: ThreadPoolExecutor
    ) -> None:
        draining: deque[Future[Buffer]] = deque()
        can_overlap = len(free_accumulators) > 1
        while True:
            tile = self.dealer.take_now(self.state) if free_accumulators else None
            if tile is None and draining:
                free_accumulators.append(draining.popleft().result())
                continue
            tile = tile or self.dealer.take(self.state)
            log.info("%s takes %s", self.state.name, tile)
            self.cache.moved()
            multiplied = self._multiply(tile, loader, free_accumulators.pop(), workspace)
            if can_overlap:
                draining.append(drainer.submit(self._drain, loader, multiplied))
                draining[-1].add_done_callback(self._stop_on_error)
            else:
                free_accumulators.append(self._drain(loader, multiplied))

    def _stop_on_error(self, drained: Future[Buffer]) -> None:
        """Stop the run at once on a drain's error. A `LaneFault` waits for the feeder."""
        forget_locals(error := drained.exception())
        if error and not isinstance(error, LaneFault | Stopped):
            self.monitor.stop(error)

    def _multiply(self, tile: Tile, loader: Loader, accumulator: Buffer, workspace: Buffer) -> _Multiplied:
        kernel, problem, compute = self.kernel, self.plan.problem, self._device.compute
        engine, pitch = (
            Engine(self.processor, kernel.unit(self.processor), self.monitor.check),
            self.processor.traits.pitch,
        )
        space = Arena(accumulator.memory, pitch)
        sums = space.take(tile.box.shape, torch_dtype(kernel.accumulator_dtype))
        check = TileCheck(kernel, tile, problem.triangle)
        diagonal_bands = _diagonal_bands(tile, pitch) if problem.triangle else []
        if diagonal_bands or not tile.depth:
            with compute.using(accumulator):
                sums.zero_()

        shapes = [(len(tile.rows[rows]), len(tile.columns[columns])) for rows, columns in diagonal_bands]
        shapes = shapes or [tile.box.shape]

        def take_step(demand: Demand, step: range) -> None:
            # A function, so that no borrowed panel outlives the hold on its block.
            with loader.panels(demand, step) as (a, b):
                check.add_step(a.sample, b.sample)
                switches = (
                    nullcontext()
                    if self.processor.traits.is_synchronous
                    else launching(kernel.precision == "tf32")
                )
                with switches, compute.using(a.slot, b.slot, accumulator):
                    scratch = Arena(workspace.memory, pitch)
                    if diagonal_bands:
                        kernel.step_in_parts(sums, a.panel, b.panel, diagonal_bands, engine, scratch)
                    else:
                        kernel.step(sums, a.panel, b.panel, step.start > tile.depth.start, engine, scratch)
            self.timeline.count("strassen_steps" if a.panel.survey.suits_strassen else "classical_steps")
            self.timeline.count("work", problem.work(tile._replace(depth=step)))
            for rows, columns in shapes:
                seconds = kernel.step_seconds(rows, len(step), columns, self.processor)
                self.timeline.model(self.state.name, "multiply", seconds)

        demand = self.state.demand
        assert demand
        for step in self.plan.schedule.steps(tile, self.state.shape.depth):
            take_step(demand, step)
            self.state.demand = demand._replace(start=step.stop)
            if step.stop < tile.depth.stop:
                self.cache.moved()
        self.state.demand = None
        self.cache.moved()
        sampled = sums[check.positions]
        # Gathered here: on the drain's stream, this kernel would wait for the next tile's product.
        with compute.using(accumulator):
            samples = space.take(sampled.shape, sums.dtype).copy_(sampled)
        return _Multiplied(tile, accumulator, sums, samples, check)

    def _drain(self, loader: Loader, multiplied: _Multiplied) -> Buffer:
        """Returns the accumulator, free again. Each strip downloads while the one before it is stored."""
        (tile, accumulator, sums, samples, check), name = multiplied, self.state.name
        self._device.attach()
        link = loader.uploader.link
        (found,) = link.download(lambda: (samples,), accumulator)()
        error = check.compare(found, name)

        def download(strip: Box) -> Arrival:
            rows = sums[within(strip.rows, tile.rows)]
            return link.download(lambda: self.receiver.select(rows, strip), accumulator)

        strips = [Box(rows, tile.columns) for rows in cut(tile.rows, self.state.shape.strip_rows)]
        arrival = download(strips[0])
        for strip, following in zip(strips, [*strips[1:], None], strict=True):
            self.monitor.check()
            try:
                parts = arrival()
                if following:
                    del arrival  # it may hold a selection on the device
                    arrival = download(following)
            except LaneFault:
                # Only the rows that were not delivered go back, so that no receiver sees an entry twice.
                if delivered := range(tile.rows.start, strip.rows.start):
                    self.receiver.commit(tile._replace(rows=delivered))
                    self.dealer.finish(
                        self.state, tile, tile._replace(rows=range(delivered.stop, tile.rows.stop))
                    )
                raise
            with self.timeline.host_span("write", f"{name} write"):
                self.receiver.put(strip, tile.depth, parts)
                if not following:
                    self.receiver.commit(tile)
        self.timeline.tile_done(name, error)
        self.dealer.finish(self.state, tile)
        return accumulator


def _diagonal_bands(tile: Tile, granule: int) -> list[tuple[slice, slice]]:
    """Bands of rows that each start at the diagonal. There are none if the tile lies wholly above it."""
    height, offset = len(tile.rows), tile.rows.start - tile.columns.start
    if offset + height <= 1:
        return []
    rows = bands(height, round_up(max(ceil_div(height, _DIAGONAL_BANDS), min(256, height // 2)), granule))
    return [
        (band, slice(max(0, offset + band.start) // granule * granule, None))
        for band in rows
        if offset + band.start < len(tile.columns)
    ]
