"""Make the runs of one process take turns, since each plans for all of the cores and most of the memory.

A run also calls back into its caller's code: a progress function, or an operand's `__getitem__`. Such a
callback may call blockmm itself, and that nested run must not wait for the run that is waiting for it.

- On the callback's own thread, a nested run goes ahead at once.
- The callback may instead hand the call to another thread and wait for it. Nothing tells that thread from an
  unrelated one, except that the callback does not return. So a stalled callback admits one run at a time.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from blockmm.util.tuning import TUNING


@dataclass(eq=False)
class _Callback:
    """One call into the caller's code that has not returned yet."""

    thread: int
    stalls_at: float  # on the clock of `time.monotonic`
    nested_runs: int = 0


class _Turns:
    """The runs and the callbacks that are in progress in this process."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running_threads: list[int] = []  # one entry for each turn that a thread holds
        self._callbacks: list[_Callback] = []

    def is_held_by_this_thread(self) -> bool:
        return threading.get_ident() in self._running_threads

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold a turn for the enclosed run."""
        thread = threading.get_ident()
        with self._changed:
            enclosing = self._wait_for_turn(thread)
            self._running_threads.append(thread)
            if enclosing:
                enclosing.nested_runs += 1
        try:
            yield
        finally:
            with self._changed:
                self._running_threads.remove(thread)
                if enclosing:
                    enclosing.nested_runs -= 1
                    if enclosing.thread == thread:
                        # The time that a callback spent in its own run is no sign that it has stalled.
                        enclosing.stalls_at = time.monotonic() + TUNING.callback_stall_seconds
                self._changed.notify_all()

    def _wait_for_turn(self, thread: int) -> _Callback | None:
        """Wait until `thread` may start a run, and return the callback in which that run nests, if any."""
        for callback in reversed(self._callbacks):
            if callback.thread == thread:
                return callback
        while self._running_threads and thread not in self._running_threads:
            candidates = [callback for callback in self._callbacks if not callback.nested_runs]
            if not candidates:
                self._changed.wait()
                continue
            first_to_stall = min(candidates, key=lambda callback: callback.stalls_at)
            seconds_left = first_to_stall.stalls_at - time.monotonic()
            if seconds_left <= 0:
                return first_to_stall
            self._changed.wait(seconds_left)
        return None

    @contextmanager
    def callback(self) -> Iterator[None]:
        """Register the enclosed code as a callback, so that runs can nest in it."""
        callback = _Callback(
            threading.get_ident(), stalls_at=time.monotonic() + TUNING.callback_stall_seconds
        )
        with self._changed:
            self._callbacks.append(callback)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._callbacks.remove(callback)


_turns = _Turns()


def _forget_parents_runs() -> None:
    """Start afresh in a forked child, which has none of the threads that could end its parent's turns."""
    global _turns
    _turns = _Turns()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_runs)


def turn() -> AbstractContextManager[None]:
    """Wait for other threads' runs to end, and hold back new ones. A thread may nest its own turns."""
    return _turns.turn()


def callers_code() -> AbstractContextManager[None]:
    """Mark the enclosed code as an operand's, which a run may be waiting for and which may call blockmm."""
    return _turns.callback()


def progress_callback() -> AbstractContextManager[None]:
    """Mark the enclosed code as a progress function, which runs on the thread that started the run.

    Before and after the run's turn it holds up nobody, so it admits nobody, and its own runs wait as usual.
    """
    return _turns.callback() if _turns.is_held_by_this_thread() else nullcontext()
