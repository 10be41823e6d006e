"""Start a run's threads, watch them, and leave nothing behind."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from blockmm.geometry import Tile
from blockmm.planning.machine import Processor
from blockmm.planning.plan import Plan
from blockmm.scheduler.blocks import BlockMap
from blockmm.scheduler.cache import HostCache
from blockmm.scheduler.dealer import Dealer
from blockmm.scheduler.job import Job, Receiver
from blockmm.scheduler.lane import Lane
from blockmm.scheduler.monitor import Monitor, Stopped, forget_locals
from blockmm.scheduler.shared import Shared
from blockmm.scheduler.timeline import Timeline

_HEARTBEAT_SECONDS = 0.2


def run_tiles(
    job: Job,
    plan: Plan,
    tiles: Iterable[Tile],
    receiver: Receiver,
    timeline: Timeline,
    heartbeat: Callable[[], None] = lambda: None,
    admit: Callable[[Processor], Processor] = lambda processor: processor,
) -> None:
    """Compute `tiles`, which are the plan's or parts of them, under the caller's `switches.arithmetic`.

    `heartbeat` is called on this thread a few times a second, and may raise to stop the run.
    """
    monitor = Monitor()
    dealer = Dealer(plan, tiles, lane_names(plan), monitor)
    if dealer.is_finished:
        return
    blocks = BlockMap(job, plan)
    cache = HostCache(plan, lambda: blocks.forecast(dealer.outlook()), monitor, timeline)
    shared = Shared(job, plan, receiver, dealer, blocks, cache, monitor, timeline, admit)
    tasks: dict[str, Callable[[], None]] = {}
    for index in range(plan.readers.threads):
        tasks[f"reader {index}"] = partial(cache.serve, f"reader {index}")
    for seat, processor in zip(dealer.seats, plan.machine.lanes, strict=True):
        tasks[seat.name] = Lane(shared, seat, processor).work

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
        while not ended.wait(_HEARTBEAT_SECONDS):
            heartbeat()
    finally:
        monitor.stop()
        _join(threads)
        cache.clear()
        forget_locals(monitor.error)
    if monitor.error:
        raise monitor.error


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


def lane_names(plan: Plan) -> list[str]:
    """Devices' names, numbered where a device has several lanes."""
    totals, seen = Counter(plan.devices), Counter[str]()
    names = []
    for device in plan.devices:
        seen[device] += 1
        names.append(device if totals[device] == 1 else f"{device}#{seen[device]}")
    return names
