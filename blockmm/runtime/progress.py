"""Tell the user how far a run is: by a callback, a bar, or a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from blockmm.util.turns import progress_callback
from blockmm.util.units import format_seconds

_FIRST_LINE_SECONDS, _LONGEST_SILENCE_SECONDS = 10, 300


class Progress(NamedTuple):
    """In multiply-adds."""

    done: int
    total: int


ProgressOption = bool | Callable[[Progress], object] | None


@contextmanager
def reporting(option: ProgressOption, total: int, resumed: int) -> Iterator[Callable[..., None]]:
    """Gives a function to be told the work that this run has done, and any new estimate of the total."""
    with ExitStack() as stack:
        show: Callable[[Progress], object] = lambda progress: None  # noqa: E731
        if callable(option):
            show = option
        elif option is not False and (_is_terminal() or "ipykernel" in sys.modules):
            show = stack.enter_context(_bar(_Pace(resumed)))
        elif option:
            show = _Lines(_Pace(resumed))

        def report(work: int, new_total: int = 0) -> None:
            nonlocal total
            total = new_total or total
            with progress_callback():
                show(Progress(min(total, resumed + work), total))

        report(0)
        yield report
        report(total)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class _Pace:
    def __init__(self, resumed: int) -> None:
        self._resumed = resumed
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def describe(self, progress: Progress) -> str:
        if (done := progress.done - self._resumed) <= 0:
            return "starting"
        rate = done / self.seconds
        left = (progress.total - progress.done) / rate
        return f"{2 * rate / 1e9:,.0f} GFLOP/s, " + (
            f"{format_seconds(max(1, round(left)))} left" if left else "writing"
        )


class _Lines:
    def __init__(self, pace: _Pace) -> None:
        self._pace = pace
        self._due: float = _FIRST_LINE_SECONDS

    def __call__(self, progress: Progress) -> None:
        if self._pace.seconds >= self._due and progress.done < progress.total:
            self._due = min(2 * self._pace.seconds, self._pace.seconds + _LONGEST_SILENCE_SECONDS)
            print(
                f"blockmm: {progress.done / progress.total:.0%}, {self._pace.describe(progress)}",
                file=sys.stderr,
                flush=True,
            )


@contextmanager
def _bar(pace: _Pace) -> Iterator[Callable[[Progress], None]]:
    from rich import progress as rich
    from rich.console import Console

    columns = rich.BarColumn(), rich.TaskProgressColumn(), rich.TextColumn("{task.description}")
    with rich.Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("")
        yield lambda now: bar.update(
            task, completed=now.done, total=now.total, description=pace.describe(now), refresh=True
        )
