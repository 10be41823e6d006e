"""Put together the scheduler, the host cache and the lanes that compute a plan's tiles, and run them.

A *tile* is a rectangle of C, and a *lane* is the pipeline that computes tiles on one device. Reader threads
fill the host cache with the operands, and the `receiver` takes the finished sums.
"""

from collections.abc import Iterable
from functools import partial

from blockmm.planning.plan import LocalPlan
from blockmm.product import Product
from blockmm.runtime.base import Heartbeat
from blockmm.runtime.device_lane import DeviceLane, SelfTest, lane_names
from blockmm.runtime.lane_group import LaneGroup
from blockmm.runtime.monitor import Monitor
from blockmm.runtime.tiles.cache import HostCache
from blockmm.runtime.tiles.delivery import Receiver
from blockmm.runtime.tiles.lane import TileLane
from blockmm.runtime.tiles.scheduler import Scheduler
from blockmm.runtime.timeline import Timeline
from blockmm.util.geometry import SIDES, Tile


def run_tiles(
    product: Product,
    plan: LocalPlan,
    tiles: Iterable[Tile],
    receiver: Receiver,
    timeline: Timeline,
    heartbeat: Heartbeat = lambda: None,
    self_test: SelfTest = lambda kernel, processor: processor,
) -> None:
    """Compute `tiles`, which are the plan's or parts of them, under the caller's `switches.run_settings`."""
    monitor = Monitor()
    scheduler = Scheduler(plan, tiles, lane_names(plan.devices), monitor)
    if scheduler.is_finished:
        return
    states = {state.name: state for state in scheduler.lanes}
    cache = HostCache(product, plan, scheduler, monitor, timeline)
    # No reader counts an operand that is used where it lies.
    for source in {product.streamed(side) for side in SIDES}:
        if source.layout.is_zero_copy:
            timeline.count("bytes_read", source.nbytes)

    def work(lane: DeviceLane) -> None:
        TileLane(lane, states[lane.name], product.kernel, plan, scheduler, cache, receiver, monitor).run()

    def hand_tiles_back(lane: DeviceLane) -> None:
        scheduler.retire(states[lane.name])
        cache.note_progress()

    reader_names = [f"reader {index}" for index in range(plan.readers.threads)]
    readers = {name: partial(cache.serve, name) for name in reader_names}
    try:
        with LaneGroup(plan.machine, timeline, self_test, "its tiles") as group:
            group.run(work, hand_tiles_back, monitor, heartbeat, readers)
    finally:
        cache.clear()
    if not scheduler.is_finished:
        raise RuntimeError("the run stopped with tiles left, which is a bug in blockmm")
