"""One pipeline on one device: a thread that feeds tiles, and a thread that drains them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.devices.opening import open_device
from blockmm.dtypes import Array
from blockmm.errors import log
from blockmm.geometry import Box, Tile, ceil_div, cut, within
from blockmm.kernels.base import Panel
from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, as_tensor, bands, torch_dtype
from blockmm.planning.machine import Processor
from blockmm.planning.memory import lane_memory, smaller_shapes
from blockmm.planning.plan import SIDES, Plan, Side
from blockmm.scheduler.blocks import Block, BlockMap
from blockmm.scheduler.buffers import LaneBuffers, transfer
from blockmm.scheduler.cache import HostCache
from blockmm.scheduler.dealer import Dealer, Demand, Seat
from blockmm.scheduler.job import Job, Receiver
from blockmm.scheduler.monitor import Monitor, forget_locals
from blockmm.scheduler.selfcheck import Sample, TileCheck
from blockmm.scheduler.timeline import Timeline

_WHOLE = slice(None), slice(None)
_DIAGONAL_BANDS = 12  # a tile on the diagonal does 1/2 + 1/24 of a full tile's arithmetic


@dataclass(frozen=True)
class Shared:
    """What all the lanes of a run have in common."""

    job: Job
    plan: Plan
    receiver: Receiver
    dealer: Dealer
    blocks: BlockMap
    cache: HostCache
    monitor: Monitor
    timeline: Timeline


class _Loaded(NamedTuple):
    """A panel that is on the device, or on its way there."""

    panel: Panel
    slot: Buffer
    sample: Sample


class Lane:
    def __init__(self, run: Shared, seat: Seat, processor: Processor) -> None:
        self._run = run
        self._seat = seat
        self._processor = processor
        self._kernel = run.job.kernel
        self._engine = Engine(processor, self._kernel.unit(processor), run.monitor.check)
        self._span = partial(run.timeline.lane_span, seat.name)
        self._device = open_device(processor, self._span)
        self._resident: dict[tuple[range, range], _Loaded] = {}
        self._last_blocks: list[Block] = []

    def work(self) -> None:
        """Take tiles until the run ends. If the device fails, hand them back for other lanes."""
        try:
            self._device.attach()
            self._allocate()
            with ThreadPoolExecutor(1, f"blockmm {self._seat.name} drain") as drainer:
                self._feed(drainer)
        except Exception as error:
            forget_locals(error)
            if not self._device.is_own(error):
                raise
            self._run.dealer.retire(self._seat, self._device.explain(error))
        finally:
            self._resident.clear()
            self._device.release()

    def _allocate(self) -> None:
        """Settle for smaller buffers if a neighbour has taken the memory since the plan was made."""
        plan, planned = self._run.plan, self._seat.shape
        shapes = list(smaller_shapes(plan.problem, planned, plan.chunks))
        for shape in shapes:
            try:
                self._buffers = LaneBuffers.allocate(
                    self._device, lane_memory(plan.problem, shape, self._processor)
                )
                break
            except Exception as error:
                # A lane with far smaller tiles would only hold the others up.
                is_last = (
                    shape == shapes[-1] or 256 * shape.rows * shape.columns < planned.rows * planned.columns
                )
                if is_last or not self._device.is_out_of_memory(error):
                    raise
                forget_locals(error)
                self._device.release()
        if shape != planned:
            log.warning("%s has less free memory than planned, and uses smaller tiles", self._seat.name)
        self._seat.shape = shape

    def _feed(self, drainer: ThreadPoolExecutor) -> None:
        dealer = self._run.dealer
        idle = list(self._buffers.accumulators)
        draining: deque[Future[Buffer]] = deque()
        while True:
            tile = dealer.take_now(self._seat) if idle else None
            if tile is None and draining:
                idle.append(draining.popleft().result())
                continue
            tile, accumulator = tile or dealer.take(self._seat), idle.pop()
            log.info("%s takes %s", self._seat.name, tile)
            check = self._multiply(tile, accumulator)
            draining.append(drainer.submit(self._drain, tile, accumulator, check))
            draining[-1].add_done_callback(self._stop_on_error)

    def _stop_on_error(self, drained: Future[Buffer]) -> None:
        """The feeder would learn of it only a tile later. A device's own fault can wait until then."""
        if (error := drained.exception()) and not self._device.is_own(error):
            self._run.monitor.stop(error)

    def _values(self, tile: Tile, accumulator: Buffer) -> Tensor:
        return Arena(accumulator.memory).take(tile.box.shape, torch_dtype(self._kernel.accumulator_dtype))

    def _multiply(self, tile: Tile, accumulator: Buffer) -> TileCheck:
        run, workspace = self._run, self._buffers.workspace
        values = self._values(tile, accumulator)
        check = TileCheck(self._kernel, tile, run.job.triangle)
        parts = self._wanted_parts(tile)
        starts_from_zero = parts != [_WHOLE] or not tile.depth
        if starts_from_zero:
            with self._device.compute.using(accumulator):
                values.zero_()
        for step in run.plan.steps(tile, self._seat.shape.depth):
            with self._panels(tile, step) as (a, b):
                check.add_step(a.sample, b.sample)
                accumulate = starts_from_zero or step.start > tile.depth.start
                with self._device.compute.using(a.slot, b.slot, accumulator):
                    for rows, columns in parts:
                        panels = a.panel.lines(rows), b.panel.lines(columns)
                        scratch = Arena(workspace.memory)
                        self._kernel.step(values[rows, columns], *panels, accumulate, self._engine, scratch)
                run.timeline.count("strassen_steps" if a.panel.survey.suits_strassen else "classical_steps")
                run.timeline.count("work", run.plan.problem.work(tile._replace(depth=step)))
        self._seat.demand = None
        run.cache.look_again()
        return check

    def _wanted_parts(self, tile: Tile) -> list[tuple[slice, slice]]:
        """The whole tile; or, across the diagonal of a triangle, bands that each start at the diagonal."""
        offset = tile.rows.start - tile.columns.start
        if not self._run.job.triangle or offset + len(tile.rows) <= 1:
            return [_WHOLE]
        rows = bands(
            len(tile.rows), max(ceil_div(len(tile.rows), _DIAGONAL_BANDS), min(256, len(tile.rows) // 2))
        )
        return [
            (band, slice(max(0, offset + band.start), None))
            for band in rows
            if offset + band.start < len(tile.columns)
        ]

    @contextmanager
    def _panels(self, tile: Tile, step: range) -> Iterator[tuple[_Loaded, _Loaded]]:
        """Both panels of a step. Their blocks are held meanwhile, since a CPU lane borrows them."""
        run, resident = self._run, self._seat.shape.resident
        lines: dict[Side, range] = {"a": tile.rows, "b": tile.columns}
        loaded: dict[Side, _Loaded] = {}
        if resident and (kept := self._resident.get((lines[resident], step))):
            loaded[resident] = kept
        sides = [side for side in SIDES if side not in loaded]
        blocks = [run.blocks.block(side, tile, step) for side in sides]
        self._seat.demand = Demand(tile, range(step.start, tile.depth.stop), bool(loaded))
        if blocks != self._last_blocks:
            self._last_blocks = blocks
            run.cache.look_again()

        staging = {side: next(self._buffers.staging[side]) for side in sides}
        for buffer in staging.values():
            buffer.for_host()
        with run.cache.hold(blocks) as values:
            views = [
                run.blocks.panel(side, tile, step, block, held)
                for side, block, held in zip(sides, blocks, values, strict=True)
            ]
            start = time.perf_counter()
            tensors = [as_tensor(view) for view in views]
            surveys = (
                self._kernel.survey_pair(*tensors) if len(sides) == 2 else (self._kernel.survey(*tensors),)
            )
            for side, view, tensor, survey in zip(sides, views, tensors, surveys, strict=True):
                panel = self._kernel.stage(
                    tensor, survey, Arena(staging[side].memory), self._processor.on_host
                )
                slot = next(self._buffers.slots[side])
                loaded[side] = _Loaded(
                    self._upload(panel, staging[side], slot), slot, Sample.of(view, lines[side], survey)
                )
            self._span("stage", start, time.perf_counter())
            if resident in sides:
                if step.start == tile.depth.start:
                    self._resident.clear()
                self._resident[lines[resident], step] = loaded[resident]
            yield loaded["a"], loaded["b"]

    def _upload(self, panel: Panel, staging: Buffer, slot: Buffer) -> Panel:
        if self._processor.on_host:
            return panel
        tensors = [panel.values] if panel.line_scales is None else [panel.values, panel.line_scales]
        with self._device.upload.using(staging, slot):
            values, *scales = transfer(tensors, slot)
        self._run.timeline.count("bytes_uploaded", values.nbytes)
        return Panel(values, scales[0] if scales else None, panel.survey)

    def _drain(self, tile: Tile, accumulator: Buffer, check: TileCheck) -> Buffer:
        """Check a finished tile, and pass it on strip by strip. Returns the accumulator, free again."""
        run, name = self._run, self._seat.name
        self._device.attach()
        values = self._values(tile, accumulator)
        (samples,) = self._download(accumulator, lambda: (values[check.positions].contiguous(),))()
        error = check.compare(samples, name)

        def start_download(rows: range) -> Callable[[], tuple[Array, ...]]:
            strip = values[within(rows, tile.rows)]
            return self._download(
                accumulator, lambda: run.job.selection.select(strip, Box(rows, tile.columns))
            )

        strips = list(cut(tile.rows, self._seat.shape.strip_rows))
        arrival = start_download(strips[0])
        for rows, following in zip(strips, [*strips[1:], None], strict=True):
            run.monitor.check()
            parts = arrival()
            if following:
                arrival = start_download(following)
            with run.timeline.host_span("write", f"{name} write"):
                run.receiver.put(Box(rows, tile.columns), tile.depth, parts)
        with run.timeline.host_span("write", f"{name} write"):
            run.receiver.commit(tile)
        run.timeline.tile_done(name, error)
        run.dealer.finish(self._seat, tile)
        return accumulator

    def _download(
        self, accumulator: Buffer, select: Callable[[], Sequence[Tensor]]
    ) -> Callable[[], tuple[Array, ...]]:
        """Queue a selection and its transfer. The function returned waits for them."""
        outbox = next(self._buffers.outboxes)
        with self._device.download.using(accumulator, outbox):
            tensors = select() if self._processor.on_host else transfer(select(), outbox)

        def arrival() -> tuple[Array, ...]:
            outbox.for_host()
            return tuple(tensor.numpy() for tensor in tensors)

        return arrival
