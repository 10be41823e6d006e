"""The one lock beneath a run's threads, and the signal that stops them all."""

import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Stopped(Exception):
    """Unwinds a thread after the run has ended or failed elsewhere."""


class Monitor:
    """Every wait goes through `wait_for`, so none can outlast a stop."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.error: BaseException | None = None
        self.is_stopped = False
        self._conditions: list[threading.Condition] = []

    def condition(self) -> threading.Condition:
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
        if self.is_stopped:
            raise Stopped

    def stop(self, error: BaseException | None = None) -> None:
        """The first error is the run's; later ones are its consequences."""
        with self.lock:
            if not self.is_stopped:
                self.is_stopped, self.error = True, error
            for condition in self._conditions:
                condition.notify_all()


def forget_locals(error: BaseException | None) -> None:
    """A traceback keeps its frames' variables, and would keep buffers alive as long as the error."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
