"""The one lock that a run's threads share, and the signal that stops them all."""

import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Stopped(Exception):
    """Unwinds a thread after the run has ended, or has failed on another thread."""


class Monitor:
    """A lock with conditions, all of which wake when the run stops.

    Threads wait for each other only through `wait_for`, so no wait can outlast an error elsewhere.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.error: BaseException | None = None
        self.is_stopped = False
        self._conditions: list[threading.Condition] = []

    def condition(self) -> threading.Condition:
        """Make a further condition on the lock, for `wait_for`."""
        self._conditions.append(threading.Condition(self.lock))
        return self._conditions[-1]

    def wait_for(
        self, condition: threading.Condition, attempt: Callable[[], T | None], period: float | None = None
    ) -> T:
        """Call `attempt` under the lock, and after each notification or `period`, until it gives a value."""
        with self.lock:
            while True:
                self.check()
                if (outcome := attempt()) is not None:
                    return outcome
                condition.wait(period)

    def check(self) -> None:
        """Raise `Stopped` if the run has stopped."""
        if self.is_stopped:
            raise Stopped

    def stop(self, error: BaseException | None = None) -> None:
        """Stop the run. Only the first call's error is kept, since later ones are its consequences."""
        with self.lock:
            if not self.is_stopped:
                self.error = error
                self.is_stopped = True
            for condition in self._conditions:
                condition.notify_all()


def forget_locals(error: BaseException | None) -> None:
    """Clear the variables in an error's tracebacks, which would keep buffers alive as long as the error."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
