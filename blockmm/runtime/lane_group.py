"""Run lanes on threads of their own, and never return to the caller while one of them still works.

Ctrl-C may interrupt the calling thread anywhere, even while it starts a thread or waits for one. So a task
starts only if its run has not been stopped, and holds a lock while it works. To be sure that nothing works
any more, the caller stops the run and takes each of those locks once.

A *lane* is one pipeline of uploads, products and downloads on one device. The `Monitor` is a run's shared
lock and its signal to stop. The *heartbeat* is the caller's function that is called a few times a second
during the wait, and may raise to stop the run.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Self

from blockmm.errors import LaneFault, NoDeviceLeftError, OutOfMemoryError, log
from blockmm.planning.machine import Machine
from blockmm.runtime.base import Heartbeat
from blockmm.runtime.device_lane import DeviceLane, SelfTest, lane_names
from blockmm.runtime.monitor import Monitor, Stopped, forget_locals
from blockmm.runtime.timeline import Timeline

Task = Callable[[], object]

_HEARTBEAT_SECONDS = 0.2
_SUSPENDED_SECONDS = 1.5  # a heartbeat that is this late means that the process was stopped


class LaneGroup:
    """A machine's lanes and their threads.

    The first error in any thread stops the others, and is raised to the caller. A `LaneFault` is different:
    it costs only its own lane, whose work the scheduler gives to the others. Threads last from one `run` to
    the next, because libraries keep thread pools and handles for each. `close` ends them, and frees the
    devices.
    """

    def __init__(self, machine: Machine, timeline: Timeline, self_test: SelfTest, share_name: str) -> None:
        """`share_name` is what the notice of a lost lane calls its work, such as "its tiles"."""
        names = lane_names([processor.name for processor in machine.lanes])
        self.lanes = [  # those that are not lost
            DeviceLane(name, processor, timeline, self_test)
            for name, processor in zip(names, machine.lanes, strict=True)
        ]
        self.faults: dict[str, str] = {}  # why each of the others was lost
        self._timeline = timeline
        self._share_name = share_name
        self._threads: dict[str, _TaskThread] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(
        self,
        work: Callable[[DeviceLane], object],
        on_loss: Callable[[DeviceLane], object],
        monitor: Monitor,
        heartbeat: Heartbeat,
        other_tasks: Mapping[str, Task] | None = None,
    ) -> None:
        """Call `work` for every lane at once, beside any other tasks, and wait until all have ended.

        `on_loss` is called under the monitor's lock for a lane whose device fails. The loss of the last lane
        raises `NoDeviceLeftError`.
        """

        def work_unless_lost(lane: DeviceLane) -> None:
            try:
                work(lane)
            except LaneFault as fault:
                forget_locals(fault)
                self._lose(lane, str(fault), on_loss, monitor)

        tasks = {lane.name: partial(work_unless_lost, lane) for lane in self.lanes}
        self.run_tasks({**(other_tasks or {}), **tasks}, monitor, heartbeat)

    def _lose(
        self, lane: DeviceLane, reason: str, on_loss: Callable[[DeviceLane], object], monitor: Monitor
    ) -> None:
        """Drop a lane whose device has failed, and free its buffers. Raise if it was the last."""
        with monitor.lock:
            self.lanes.remove(lane)
            self.faults[lane.name] = reason
            on_loss(lane)
            was_last = not self.lanes
        lane.release()
        if was_last:
            raise NoDeviceLeftError(self.faults)
        log.warning("%s is left out, and the others take %s: %s", lane.name, self._share_name, reason)

    def run_tasks(self, tasks: Mapping[str, Task], monitor: Monitor, heartbeat: Heartbeat) -> None:
        """Run each task on the thread of its name, wait until all have ended, and raise the first error."""
        ended: SimpleQueue[None] = SimpleQueue()
        working = {name: threading.Lock() for name in tasks}

        def run_unless_stopped(name: str) -> None:
            with working[name]:
                try:
                    monitor.check()
                    tasks[name]()
                except Stopped:
                    monitor.stop()
                except BaseException as error:
                    monitor.stop(error)
                    forget_locals(error)
            ended.put(None)

        def stop_and_wait() -> None:
            monitor.stop()
            for lock in working.values():
                with lock:
                    pass

        try:
            for name in tasks:
                self._thread(name).submit(partial(run_unless_stopped, name))
            for _ in tasks:
                while not self._has_one_ended(ended):
                    if not monitor.is_stopped:
                        heartbeat()
        finally:
            _despite_interrupts(stop_and_wait)
        if monitor.error:
            raise monitor.error

    def _has_one_ended(self, ended: SimpleQueue[None]) -> bool:
        """Wait until a task ends, or the next heartbeat is due."""
        start = time.perf_counter()
        try:
            ended.get(timeout=_HEARTBEAT_SECONDS)
        except Empty:
            return False
        finally:
            if time.perf_counter() - start > _SUSPENDED_SECONDS:
                # This keeps the run's times from being taken for the machine's speed.
                self._timeline.count("suspensions")
        return True

    def _thread(self, name: str) -> "_TaskThread":
        """Return the thread of this name, and start it if it is new."""
        if name not in self._threads:
            thread = _TaskThread(name)
            try:
                thread.start()
                self._threads[name] = thread
            except RuntimeError as error:
                raise OutOfMemoryError(
                    "the system refused a new thread: lower host_memory, or raise ulimit -v or -u"
                ) from error
            except BaseException:
                # It may or may not have started, so it can neither be given a task nor be waited for.
                thread.submit(None)
                raise
        return self._threads[name]

    def close(self, *, wait: bool = True) -> None:
        """Release each device, on its lane's thread if it has one, and end the threads."""
        for lane in self.lanes:
            if lane.name in self._threads:
                self._threads[lane.name].submit(lane.release)
            elif lane.is_allocated:
                lane.release()
        threads = list(self._threads.values())
        for thread in threads:
            thread.submit(None)
        if wait:
            _despite_interrupts(partial(_wait_for_all, threads))


class _TaskThread(threading.Thread):
    """Runs tasks one after another, until it is given None.

    It is a daemon, so that an operator that was never closed does not keep Python from exiting.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=f"blockmm {name}", daemon=True)
        self.has_finished = threading.Event()
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()

    def submit(self, task: Task | None) -> None:
        self._tasks.put(task)

    def run(self) -> None:
        try:
            while task := self._tasks.get():
                task()
                del task  # An idle thread must not keep its last task's owner alive.
        finally:
            self.has_finished.set()


def _wait_for_all(threads: Sequence[_TaskThread]) -> None:
    for thread in threads:
        # `join` alone will not do: once Ctrl-C has interrupted it, Python takes the thread to have ended.
        thread.has_finished.wait()
        thread.join()


def _despite_interrupts(wait: Callable[[], None]) -> None:
    """Call `wait` until it returns, and only then pass on any Ctrl-C that interrupted it."""
    interrupt = None
    while True:
        try:
            wait()
            break
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt
