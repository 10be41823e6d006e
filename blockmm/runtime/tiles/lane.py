"""One lane's work on tiles: its thread feeds the device, while other threads drain the finished tiles.

A *lane* is one pipeline of work on one device, and a *tile* is a rectangle of C. A tile is summed in an
*accumulator*, in *steps* along the inner dimension k, each of which multiplies a *panel* of A by one of B. A
*fused* tile has only one step, and is multiplied a few rows at a time as it is drained.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from blockmm.devices.base import Buffer
from blockmm.errors import LaneFault, log
from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Hooks
from blockmm.kernels.scan import Scanning
from blockmm.planning.memory import LaneMemory, lane_memory, smaller_shapes
from blockmm.planning.plan import LocalPlan
from blockmm.planning.schedules import LaneShape
from blockmm.runtime.device_lane import MIN_SHARE_OF_PLANNED, DeviceLane, LaneBuffers
from blockmm.runtime.monitor import Monitor, Stopped, forget_locals
from blockmm.runtime.tiles.cache import HostCache
from blockmm.runtime.tiles.delivery import Receiver
from blockmm.runtime.tiles.drain import Drain
from blockmm.runtime.tiles.loader import Loader
from blockmm.runtime.tiles.scanned import Scanner
from blockmm.runtime.tiles.scheduler import LaneState, Scheduler
from blockmm.runtime.tiles.sums import Accumulated, Fused, Multiplier, TileSums
from blockmm.util.geometry import Tile


@dataclass
class TileLane:
    """Takes tiles from the scheduler, multiplies each step by step along k, and has it drained.

    To *drain* a tile is to check it, download it and store it. A lane with several accumulators starts on the
    next tile while the last one drains.
    """

    lane: DeviceLane
    state: LaneState
    kernel: Kernel
    plan: LocalPlan
    scheduler: Scheduler
    cache: HostCache
    receiver: Receiver
    monitor: Monitor

    def run(self) -> None:
        """Compute tiles until the run stops or the device fails. Either ends this with an exception."""
        self.lane.start(self.kernel)
        shape, buffers = self.lane.allocate(self._shapes_to_try())
        if shape != self.state.shape:
            log.warning("%s has less free memory than planned, and uses smaller tiles", self.lane.name)
            self.state.shape = shape
        self._feed(buffers)

    def _shapes_to_try(self) -> Iterator[tuple[LaneShape, LaneMemory]]:
        """Yield this lane's planned shape of tiles and then smaller ones, each with its buffers' sizes."""
        plan = self.plan
        planned = self.state.shape
        for shape in smaller_shapes(plan.problem, planned, plan.chunks):
            if shape.rows * shape.columns < MIN_SHARE_OF_PLANNED * planned.rows * planned.columns:
                return
            yield shape, lane_memory(plan.problem, shape, self.lane.processor, plan.is_split_k)

    def _feed(self, buffers: LaneBuffers) -> None:
        """Start a tile whenever an accumulator is free, and otherwise wait for the oldest drain."""
        lane = self.lane
        state = self.state
        shape = state.shape
        hooks = Hooks(self.monitor.check, lane.timeline.count)
        engine = self.kernel.engine(lane.processor, hooks)
        multiplier = Multiplier(lane, self.kernel, self.plan.problem, engine, buffers.workspace)
        # An overflow is looked for where that costs less: in the sums, or in two passes over their panels.
        panel_entries = (shape.rows + shape.columns) * len(self.plan.problem.region.depth)
        finds_peaks = not self.receiver.is_selective and 2 * panel_entries < shape.rows * shape.columns
        loader = Loader(lane, self.kernel, buffers.slots, shape.stationary, self.cache, finds_peaks)
        drain = Drain(state, lane.link, self.scheduler, self.receiver, self.monitor, lane.timeline)
        new_sums = _maker_of_sums(multiplier, shape, hooks)
        # Fused tiles take turns at one buffer, so it stands for all of their accumulators.
        free_accumulators = buffers.accumulators * (shape.accumulators // len(buffers.accumulators))
        draining: deque[Future[Buffer]] = deque()

        def drain_and_free(sums: TileSums) -> Buffer:
            # This may run on a drain thread, which must be prepared to use the device.
            lane.device.attach()
            drain.run(sums)
            return sums.buffer

        # Fused tiles take turns at the device, so one can be multiplied while another's last rows are stored.
        drain_threads = shape.accumulators if shape.is_fused else 1
        with ThreadPoolExecutor(drain_threads, f"blockmm {lane.name} drain") as drainers:
            while True:
                tile = self.scheduler.take_now(state) if free_accumulators else None
                if tile is None and draining:
                    free_accumulators.append(draining.popleft().result())
                    continue
                tile = tile or self.scheduler.take(state)
                log.info("%s takes %s", lane.name, tile)
                self.cache.note_progress()
                sums = new_sums(tile, multiplier, free_accumulators.pop())
                with self._steps_queued(sums, loader):
                    if shape.accumulators > 1:
                        draining.append(drainers.submit(drain_and_free, sums))
                        draining[-1].add_done_callback(self._stop_on_error)
                    else:
                        free_accumulators.append(drain_and_free(sums))
                    del sums  # Its views must not outlive the blocks that they point into.

    def _stop_on_error(self, drained: Future[Buffer]) -> None:
        """Stop the run at once on a drain's error. A `LaneFault` waits until the lane's thread meets it."""
        error = drained.exception()
        forget_locals(error)
        if error and not isinstance(error, LaneFault | Stopped):
            self.monitor.stop(error)

    @contextmanager
    def _steps_queued(self, sums: TileSums, loader: Loader) -> Iterator[None]:
        """Load and queue all of a tile's steps. A fused tile's panels are held until the context ends.

        After each step the lane's `demand` says from which k on it still needs panels, so that the cache can
        free what lies behind and read further ahead.
        """
        tile = sums.tile
        demand = self.state.demand
        assert demand
        with ExitStack() as holding:
            for step in self.plan.schedule.steps(tile, self.state.shape.depth):
                sums.add_step(step, *holding.enter_context(loader.panels(demand, step)))
                if not self.state.shape.is_fused:
                    holding.close()
                self.state.demand = demand._replace(start=step.stop)
                if step.stop < tile.depth.stop:
                    self.cache.note_progress()
            self.state.demand = None
            self.cache.note_progress()
            sums.end_steps()
            del sums
            yield


def _maker_of_sums(
    multiplier: Multiplier, shape: LaneShape, hooks: Hooks
) -> Callable[[Tile, Multiplier, Buffer], TileSums]:
    """Choose the way in which a lane computes its tiles."""
    kernel = multiplier.kernel
    if not shape.is_fused:
        return Accumulated
    if isinstance(kernel, Scanning) and kernel.scans_on(multiplier.lane.processor):
        return Scanner(kernel, multiplier, shape, hooks).tile
    return Fused
