"""Let the threads that drive GPUs take turns at queueing a burst: a long run of short calls into torch.

Each call into torch releases Python's global lock. Threads that all make short calls hand that lock round
at every call, which costs as much again as the calls themselves.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from blockmm.util.tuning import TUNING

_burst_ended = threading.Condition()
_bursting_thread: int | None = None
_lease_ends = 0.0  # on the clock of `time.monotonic`


@contextmanager
def burst() -> Iterator[None]:
    """Make the enclosed calls to a GPU while other threads' bursts wait. Within a burst this does nothing.

    A call that waits for the GPU belongs in `out_of_turn`. If another blocks anyway, the thread loses its
    turn after a fixed time, its lease, so that a GPU that hangs cannot stop the others.
    """
    if is_in_burst():
        yield
        return
    _take_turn()
    try:
        yield
    finally:
        _end_turn()


@contextmanager
def out_of_turn() -> Iterator[None]:
    """Let other threads have their bursts during the enclosed wait, and then go on with this thread's."""
    was_in_burst = is_in_burst()
    _end_turn()
    yield
    if was_in_burst:
        _take_turn()


def _take_turn() -> None:
    global _bursting_thread, _lease_ends
    with _burst_ended:
        while _bursting_thread is not None and (seconds_left := _lease_ends - time.monotonic()) > 0:
            _burst_ended.wait(seconds_left)
        _bursting_thread = threading.get_ident()
        _lease_ends = time.monotonic() + TUNING.burst_lease_seconds


def _end_turn() -> None:
    global _bursting_thread
    with _burst_ended:
        if is_in_burst():
            _bursting_thread = None
            _burst_ended.notify()


def is_in_burst() -> bool:
    """Tell whether this thread is in a burst, and has not lost its turn."""
    return _bursting_thread == threading.get_ident()
