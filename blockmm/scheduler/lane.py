"""One pipeline on one device: a thread that feeds tiles, and a thread that drains them."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from blockmm.devices.base import Buffer
from blockmm.devices.opening import open_device
from blockmm.errors import log
from blockmm.geometry import Tile, ceil_div
from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, bands
from blockmm.planning.machine import Processor
from blockmm.planning.memory import lane_memory, smaller_shapes
from blockmm.scheduler.buffers import LaneBuffers
from blockmm.scheduler.dealer import Seat
from blockmm.scheduler.drain import drain
from blockmm.scheduler.loader import Loader
from blockmm.scheduler.monitor import forget_locals
from blockmm.scheduler.selfcheck import TileCheck
from blockmm.scheduler.shared import Equipment, Shared

_DIAGONAL_BANDS = 12  # a tile on the diagonal does 1/2 + 1/24 of a full tile's arithmetic
_LEAST_USEFUL_SHARE = 1 / 256  # of the planned tile; a lane with less would only hold the others up


class Lane:
    def __init__(self, run: Shared, seat: Seat, processor: Processor) -> None:
        self._run, self._seat, self._processor = run, seat, processor
        self._engine = Engine(processor, run.job.kernel.unit(processor), run.monitor.check)
        self._device = open_device(processor, partial(run.timeline.lane_span, seat.name))

    def work(self) -> None:
        """Take tiles until the run ends. If the device fails, hand them back for other lanes."""
        try:
            self._device.attach()
            with ThreadPoolExecutor(1, f"blockmm {self._seat.name} drain") as drainer:
                self._feed(self._equip(), drainer)
        except BaseException as error:
            forget_locals(error)
            if not self._device.is_own(error):
                raise
            self._run.dealer.retire(self._seat, self._device.explain(error))
        finally:
            self._device.release()

    def _equip(self) -> Equipment:
        """Settle for smaller buffers if a neighbour has taken the memory since the plan was made."""
        plan, planned = self._run.plan, self._seat.shape
        shapes = smaller_shapes(plan.problem, planned, plan.chunks)
        shape = next(shapes)
        while True:
            try:
                buffers = LaneBuffers.allocate(
                    self._device, lane_memory(plan.problem, shape, self._processor)
                )
                break
            except Exception as error:
                smaller = next(shapes, None) if self._device.is_out_of_memory(error) else None
                if (
                    not smaller
                    or smaller.rows * smaller.columns < _LEAST_USEFUL_SHARE * planned.rows * planned.columns
                ):
                    raise
                forget_locals(error)
                self._device.release()
                shape = smaller
        if shape != planned:
            log.warning("%s has less free memory than planned, and uses smaller tiles", self._seat.name)
        self._seat.shape = shape
        return Equipment(self._seat, self._processor, self._device, buffers)

    def _feed(self, lane: Equipment, drainer: ThreadPoolExecutor) -> None:
        dealer, loader = self._run.dealer, Loader(self._run, lane)
        idle = list(lane.buffers.accumulators)
        draining: deque[Future[Buffer]] = deque()
        while True:
            tile = dealer.take_now(self._seat) if idle else None
            if tile is None and draining:
                idle.append(draining.popleft().result())
                continue
            tile, accumulator = tile or dealer.take(self._seat), idle.pop()
            log.info("%s takes %s", self._seat.name, tile)
            check = self._multiply(tile, loader, accumulator, lane.buffers.workspace)
            draining.append(drainer.submit(drain, self._run, lane, tile, accumulator, check))
            draining[-1].add_done_callback(self._stop_on_error)

    def _stop_on_error(self, drained: Future[Buffer]) -> None:
        """The feeder would learn of it only a tile later. A device's own fault can wait until then."""
        forget_locals(error := drained.exception())
        if error and not self._device.is_own(error):
            self._run.monitor.stop(error)

    def _multiply(self, tile: Tile, loader: Loader, accumulator: Buffer, workspace: Buffer) -> TileCheck:
        run, kernel, compute = self._run, self._run.job.kernel, self._device.compute
        sums = kernel.sums_in(accumulator.memory, tile.box.shape)
        check = TileCheck(kernel, tile, run.job.triangle)
        diagonal_bands = _diagonal_bands(tile) if run.job.triangle else []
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
                        kernel.step(*part, accumulate, self._engine, Arena(workspace.memory))
            run.timeline.count("strassen_steps" if a.panel.survey.suits_strassen else "classical_steps")
            run.timeline.count("work", run.plan.problem.work(tile._replace(depth=step)))

        for step in run.plan.steps(tile, self._seat.shape.depth):
            take_step(step, is_zeroed or step.start > tile.depth.start)
        self._seat.demand = None
        run.cache.look_again()
        return check


def _diagonal_bands(tile: Tile) -> list[tuple[slice, slice]]:
    """Bands of rows that each start at the diagonal. There are none if the tile lies wholly above it."""
    height, offset = len(tile.rows), tile.rows.start - tile.columns.start
    if offset + height <= 1:
        return []
    rows = bands(height, max(ceil_div(height, _DIAGONAL_BANDS), min(256, height // 2)))
    return [
        (band, slice(max(0, offset + band.start), None))
        for band in rows
        if offset + band.start < len(tile.columns)
    ]
