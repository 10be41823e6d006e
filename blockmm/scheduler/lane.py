"""One pipeline on one device: a thread that feeds tiles, and a thread that drains them."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle

from blockmm.arrays import torch_dtype
from blockmm.devices.base import Buffer
from blockmm.devices.opening import open_device
from blockmm.errors import LaneFault, LaneOutOfMemory, log
from blockmm.geometry import Tile, ceil_div, round_up
from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, bands
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT, Buffers, LaneMemory, lane_memory, smaller_shapes, usable
from blockmm.planning.plan import SIDES
from blockmm.scheduler.dealer import Seat
from blockmm.scheduler.drain import Multiplied, drain
from blockmm.scheduler.link import PinnedRings, SharedMemory
from blockmm.scheduler.loader import Loader
from blockmm.scheduler.monitor import forget_locals
from blockmm.scheduler.selfcheck import TileCheck
from blockmm.scheduler.shared import Equipment, Shared

_DIAGONAL_BANDS = 12  # a tile on the diagonal does 1/2 + 1/24 of a full tile's arithmetic
_LEAST_USEFUL_SHARE = 1 / 256  # of the planned tile; a lane with less would only hold the others up


class Lane:
    def __init__(self, run: Shared, seat: Seat, processor: Processor) -> None:
        self._run, self._seat, self._processor = run, seat, processor
        self._device = open_device(processor, seat.name, partial(run.timeline.lane_span, seat.name))

    def work(self) -> None:
        """Take tiles until the run ends. If the device fails, hand them back for other lanes."""
        try:
            # Here, and not before the run, so that the readers and the cards that are ready need not wait.
            self._device.start()
            self._processor = self._run.admit(self._processor)
            with ThreadPoolExecutor(1, f"blockmm {self._seat.name} drain") as drainer:
                self._feed(self._equip(), drainer)
        except BaseException as error:
            forget_locals(error)
            if not isinstance(error, LaneFault):
                raise
            self._run.dealer.retire(self._seat, str(error))
        finally:
            self._device.release()

    def _equip(self) -> Equipment:
        """Settle for smaller buffers if a neighbour has taken the memory since the plan was made."""
        plan, planned = self._run.plan, self._seat.shape
        reason = "its budget is too small"
        for shape in smaller_shapes(plan.problem, planned, plan.chunks):
            if shape.rows * shape.columns < _LEAST_USEFUL_SHARE * planned.rows * planned.columns:
                break
            memory = lane_memory(plan.problem, shape, self._processor)
            # A card that its trial found to lack some units needs more workspace than was planned.
            if memory.device_bytes > usable(self._processor.memory):
                continue
            try:
                equipment = self._allocate(memory)
            except LaneOutOfMemory as error:
                reason = str(error)
                forget_locals(error)
                self._device.release()
                continue
            if shape != planned:
                log.warning("%s has less free memory than planned, and uses smaller tiles", self._seat.name)
            self._seat.shape = shape
            return equipment
        raise LaneOutOfMemory(reason)

    def _allocate(self, memory: LaneMemory) -> Equipment:
        device = self._device

        def allocate(buffers: Buffers) -> list[Buffer]:
            return [device.allocate(buffers.nbytes) for _ in range(buffers.number)]

        accumulators = allocate(memory.accumulators)
        workspace = device.allocate(memory.workspace + ALIGNMENT)
        slots = {side: cycle(allocate(memory.slots[side])) for side in SIDES}
        link = SharedMemory(device) if self._processor.on_host else PinnedRings(device, memory)
        return Equipment(self._seat, self._processor, device, link, accumulators, workspace, {**slots})

    def _feed(self, lane: Equipment, drainer: ThreadPoolExecutor) -> None:
        dealer, loader = self._run.dealer, Loader(self._run, lane)
        idle = list(lane.accumulators)
        draining: deque[Future[Buffer]] = deque()
        dealer.start(self._seat)
        while True:
            tile = dealer.take_now(self._seat) if idle else None
            if tile is None and draining:
                idle.append(draining.popleft().result())
                continue
            tile, accumulator = tile or dealer.take(self._seat), idle.pop()
            log.info("%s takes %s", self._seat.name, tile)
            multiplied = self._multiply(tile, loader, accumulator, lane.workspace)
            draining.append(drainer.submit(drain, self._run, lane, multiplied))
            draining[-1].add_done_callback(self._stop_on_error)

    def _stop_on_error(self, drained: Future[Buffer]) -> None:
        """The feeder would learn of it only a tile later. A device's own fault can wait until then."""
        forget_locals(error := drained.exception())
        if error and not isinstance(error, LaneFault):
            self._run.monitor.stop(error)

    def _multiply(self, tile: Tile, loader: Loader, accumulator: Buffer, workspace: Buffer) -> Multiplied:
        run, kernel, compute = self._run, self._run.job.kernel, self._device.compute
        engine, pitch = (
            Engine(self._processor, kernel.unit(self._processor), run.monitor.check),
            self._processor.pitch,
        )
        space = Arena(accumulator.memory, pitch)
        sums = space.take(tile.box.shape, torch_dtype(kernel.accumulator_dtype))
        check = TileCheck(kernel, tile, run.job.triangle)
        diagonal_bands = _diagonal_bands(tile, pitch) if run.job.triangle else []
        if is_zeroed := bool(diagonal_bands) or not tile.depth:
            with compute.using(accumulator):
                sums.zero_()

        def take_step(step: range, accumulate: bool) -> None:
            # A function, so that no borrowed panel outlives the hold on its block.
            with loader.panels(tile, step) as (a, b):
                check.add_step(a.sample, b.sample)
                parts = [
                    (sums[rows, columns], a.panel.lines(rows), b.panel.lines(columns))
                    for rows, columns in diagonal_bands
                ]
                with compute.using(a.slot, b.slot, accumulator):
                    for part in parts or [(sums, a.panel, b.panel)]:
                        kernel.step(*part, accumulate, engine, Arena(workspace.memory, pitch))
            run.timeline.count("strassen_steps" if a.panel.survey.suits_strassen else "classical_steps")
            run.timeline.count("work", run.plan.problem.work(tile._replace(depth=step)))

        for step in run.plan.steps(tile, self._seat.shape.depth):
            take_step(step, is_zeroed or step.start > tile.depth.start)
        self._seat.demand = None
        run.cache.look_again()
        sampled = sums[check.positions]
        # Gathered here: on the drain's stream, this kernel would wait for the next tile's product.
        with compute.using(accumulator):
            samples = space.take(sampled.shape, sums.dtype).copy_(sampled)
        return Multiplied(tile, accumulator, sums, samples, check)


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
