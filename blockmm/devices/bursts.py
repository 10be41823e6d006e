"""Lanes on cards queue long runs of calls one lane at a time.

Each call into torch gives up Python's lock. Threads that all make short calls hand it round at every one,
which costs as much again as the calls.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from blockmm.util.tuning import TUNING

_freed = threading.Condition()
_holder: int | None = None
_lease_ends = 0.0


@contextmanager
def burst() -> Iterator[None]:
    """Around many calls to a card, none of which waits for it. Bursts do not nest."""
    global _holder, _lease_ends
    with _freed:
        while _holder is not None and (left := _lease_ends - time.monotonic()) > 0:
            _freed.wait(left)
        _holder, _lease_ends = threading.get_ident(), time.monotonic() + TUNING.burst_lease_seconds
    try:
        yield
    finally:
        with _freed:
            if is_in_burst():
                _holder = None
                _freed.notify()


def is_in_burst() -> bool:
    """Whether this thread has the turn."""
    return _holder == threading.get_ident()
