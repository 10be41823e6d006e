"""One pipeline on one device: a thread that feeds tiles, and another that drains them meanwhile."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from blockmm.devices.base import Buffer
from blockmm.devices.opening import open_device
from blockmm.errors import LaneFault, LaneOutOfMemory, log
from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Hooks
from blockmm.planning.machine import Processor
from blockmm.planning.memory import (
    ALIGNMENT,
    Buffers,
    LaneMemory,
    headroom,
    lane_memory,
    smaller_shapes,
    usable,
)
from blockmm.planning.plan import LocalPlan
from blockmm.runtime.link import open_link
from blockmm.runtime.monitor import Monitor, Stopped, forget_locals
from blockmm.runtime.tiles.cache import HostCache
from blockmm.runtime.tiles.drain import Drain
from blockmm.runtime.tiles.loader import Loader, Uploader
from blockmm.runtime.tiles.scheduler import LaneState, Scheduler
from blockmm.runtime.tiles.split_k import Receiver
from blockmm.runtime.tiles.sums import Accumulated, Fused, Multiplier, TileSums
from blockmm.runtime.timeline import Timeline
from blockmm.util.geometry import SIDES

# Tries a device that has started. Gives it as it is to be used, or raises a `LaneFault`.
Admission = Callable[[Processor], Processor]

_LEAST_USEFUL_SHARE = 1 / 256  # of the planned tile; a lane with less would only hold the others up


@dataclass
class Lane:
    state: LaneState
    processor: Processor
    kernel: Kernel
    plan: LocalPlan
    scheduler: Scheduler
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
            self._feed(*self._equip())
        except BaseException as error:
            forget_locals(error)
            if not isinstance(error, LaneFault):
                raise
            self.scheduler.retire(self.state, str(error))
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
            memory = lane_memory(plan.problem, shape, self.processor, plan.is_split_k)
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
        device.reserve(memory.scratch, headroom(memory.device_bytes))
        uploader = Uploader(state.name, self.kernel, self.processor, link, self.timeline)
        loader = Loader(uploader, {**slots}, state.shape.stationary, self.cache)
        # Fused tiles take turns at one buffer.
        return loader, accumulators * (state.shape.accumulators // len(accumulators)), workspace

    def _feed(self, loader: Loader, free_accumulators: list[Buffer], workspace: Buffer) -> None:
        state, kernel, shape = self.state, self.kernel, self.state.shape
        hooks = Hooks(self.monitor.check, self.timeline.count)
        engine = kernel.engine(self.processor, hooks)
        multiplier = Multiplier(
            state.name, kernel, self.plan.problem, engine, self._device.compute, workspace, self.timeline
        )
        drain = Drain(state, loader.uploader.link, self.scheduler, self.receiver, self.monitor, self.timeline)
        draining: deque[Future[Buffer]] = deque()

        def drained(sums: TileSums) -> Buffer:
            self._device.attach()
            drain.run(sums)
            return sums.buffer

        threads = shape.accumulators if shape.is_fused else 1
        with ThreadPoolExecutor(threads, f"blockmm {state.name} drain") as drainers:
            while True:
                tile = self.scheduler.take_now(state) if free_accumulators else None
                if tile is None and draining:
                    free_accumulators.append(draining.popleft().result())
                    continue
                tile = tile or self.scheduler.take(state)
                log.info("%s takes %s", state.name, tile)
                self.cache.moved()
                sums = (Fused if shape.is_fused else Accumulated)(tile, multiplier, free_accumulators.pop())
                with self._stepping(sums, loader):
                    if shape.accumulators > 1:
                        draining.append(drainers.submit(drained, sums))
                        draining[-1].add_done_callback(self._stop_on_error)
                    else:
                        free_accumulators.append(drained(sums))
                    del sums

    def _stop_on_error(self, drained: Future[Buffer]) -> None:
        """Stop the run at once on a drain's error. A `LaneFault` waits for the feeder."""
        forget_locals(error := drained.exception())
        if error and not isinstance(error, LaneFault | Stopped):
            self.monitor.stop(error)

    @contextmanager
    def _stepping(self, sums: TileSums, loader: Loader) -> Iterator[None]:
        """Load and queue a tile's steps. A fused tile's panels are held until this ends."""
        tile, demand = sums.tile, self.state.demand
        assert demand
        with ExitStack() as holding:
            for step in self.plan.schedule.steps(tile, self.state.shape.depth):
                sums.add_step(step, *holding.enter_context(loader.panels(demand, step)))
                if not self.state.shape.is_fused:
                    holding.close()
                self.state.demand = demand._replace(start=step.stop)
                if step.stop < tile.depth.stop:
                    self.cache.moved()
            self.state.demand = None
            self.cache.moved()
            sums.end_steps()
            del sums
            yield
