"""Start a run's threads, watch them, and leave nothing behind."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from blockmm.planning.plan import LocalPlan
from blockmm.product import Product
from blockmm.runtime.base import Heartbeat
from blockmm.runtime.monitor import Monitor, Stopped, forget_locals
from blockmm.runtime.tiles.cache import HostCache
from blockmm.runtime.tiles.lane import Admission, Lane
from blockmm.runtime.tiles.scheduler import Scheduler
from blockmm.runtime.tiles.split_k import Receiver
from blockmm.runtime.timeline import Timeline
from blockmm.util.geometry import SIDES, Tile

HEARTBEAT_SECONDS = 0.2
_SUSPENDED_SECONDS = 1.5  # a heartbeat that is this late means that the process was stopped


def run_tiles(
    product: Product,
    plan: LocalPlan,
    tiles: Iterable[Tile],
    receiver: Receiver,
    timeline: Timeline,
    heartbeat: Heartbeat = lambda: None,
    admit: Admission = lambda processor: processor,
) -> None:
    """Compute `tiles`, which are the plan's or parts of them, under the caller's `switches.arithmetic`."""
    monitor = Monitor()
    scheduler = Scheduler(plan, tiles, lane_names(plan.devices), monitor)
    if scheduler.is_finished:
        return
    cache = HostCache(product, plan, scheduler, monitor, timeline)
    for source in {product.streamed(side) for side in SIDES}:
        if source.layout.is_zero_copy:
            timeline.count("bytes_read", source.nbytes)
    tasks: dict[str, Callable[[], None]] = {}
    for index in range(plan.readers.threads):
        tasks[f"reader {index}"] = partial(cache.serve, f"reader {index}")
    for state, processor in zip(scheduler.lanes, plan.machine.lanes, strict=True):
        lane = Lane(state, processor, product.kernel, plan, scheduler, cache, receiver, monitor, timeline)
        tasks[state.name] = partial(lane.work, admit)

    ended = threading.Event()

    def guarded(task: Callable[[], None]) -> None:
        try:
            task()
        except Stopped:
            ended.set()
        except BaseException as error:
            monitor.stop(error)
            ended.set()

    threads: list[threading.Thread] = []
    try:
        for name, task in tasks.items():
            threads.append(threading.Thread(target=guarded, args=(task,), name=f"blockmm {name}"))
            threads[-1].start()
        while True:
            start, has_ended = time.perf_counter(), ended.wait(HEARTBEAT_SECONDS)
            if time.perf_counter() - start > _SUSPENDED_SECONDS:
                timeline.count("suspensions")
            if has_ended:
                break
            heartbeat()
    finally:
        monitor.stop()
        _join(threads)
        cache.clear()
        forget_locals(monitor.error)
    if monitor.error:
        raise monitor.error
    if not scheduler.is_finished:
        raise RuntimeError("the lanes stopped with tiles left, which is a bug in blockmm")


def _join(threads: list[threading.Thread]) -> None:
    """A second Ctrl-C must not return to the caller while threads still write."""
    interrupt = None
    while alive := [thread for thread in threads if thread.is_alive()]:
        try:
            alive[0].join()
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt


def lane_names(devices: Sequence[str]) -> list[str]:
    """Devices' names, numbered where a device has several lanes."""
    totals, seen = Counter(devices), Counter[str]()
    names = []
    for device in devices:
        seen[device] += 1
        names.append(device if totals[device] == 1 else f"{device}#{seen[device]}")
    return names
