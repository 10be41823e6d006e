"""Tell the user how far a run is: by a callback, a bar, or a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from blockmm.util.turns import progress_callback
from blockmm.util.units import format_seconds, format_speed

_FIRST_LINE_SECONDS = 10
_LONGEST_SILENCE_SECONDS = 300


class Progress(NamedTuple):
    """The work that is done, and all the work, in multiply-adds, or in entries if none is multiplied."""

    done: int
    total: int


ProgressOption = bool | Callable[[Progress], object] | None
_Display = Callable[[Progress], object]


@contextmanager
def reporting(
    option: ProgressOption, total: int, resumed: int, counts_entries: bool = False
) -> Iterator[Callable[..., None]]:
    """Give a function that is to be told this run's work so far, and any new estimate of the total.

    `resumed` is the work that earlier runs did. Work is in multiply-adds, unless it `counts_entries`.
    """
    with _open_display(option, _Pace(resumed, counts_entries)) as show:

        def report(work: int, new_total: int = 0) -> None:
            nonlocal total
            total = new_total or total
            # `show` may be the user's code and call blockmm, which must not wait for this run's turn to end.
            with progress_callback():
                show(Progress(min(total, resumed + work), total))

        report(0)
        yield report
        report(total)


def _open_display(option: ProgressOption, pace: "_Pace") -> AbstractContextManager[_Display]:
    """Choose the user's callback, a bar where someone is watching, or lines if progress was asked for.

    Someone is watching in a terminal or a notebook. An `option` of False shows nothing even there.
    """
    if callable(option):
        return nullcontext(option)
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if option is not False and (is_terminal or "ipykernel" in sys.modules):
        return _bar(pace)
    if option:
        return nullcontext(_LogLines(pace))
    return nullcontext(lambda progress: None)


class _Pace:
    """Works out the speed of this run, and the time that is left."""

    def __init__(self, resumed: int, counts_entries: bool) -> None:
        self._counts_entries = counts_entries
        self._resumed = resumed
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def describe(self, progress: Progress) -> str:
        """Return the speed and the time left, such as "120 GFLOP/s, 3 min left".

        A multiply-add is two operations. Once all is multiplied, only the writing is left.
        """
        done = progress.done - self._resumed
        if done <= 0:
            return "starting"
        rate = done / self.seconds
        seconds_left = (progress.total - progress.done) / rate
        outlook = f"{format_seconds(max(1, round(seconds_left)))} left" if seconds_left else "writing"
        if self._counts_entries:
            return f"{rate / 1e6:,.0f} million entries a second, {outlook}"
        return f"{format_speed(done, self.seconds)}, {outlook}"


class _LogLines:
    """Prints lines at intervals that double, up to a limit, so that a long job's log stays short."""

    def __init__(self, pace: _Pace) -> None:
        self._pace = pace
        self._due: float = _FIRST_LINE_SECONDS

    def __call__(self, progress: Progress) -> None:
        seconds = self._pace.seconds
        if seconds >= self._due and progress.done < progress.total:
            self._due = seconds + min(seconds, _LONGEST_SILENCE_SECONDS)
            line = f"blockmm: {progress.done / progress.total:.0%}, {self._pace.describe(progress)}"
            print(line, file=sys.stderr, flush=True)


@contextmanager
def _bar(pace: _Pace) -> Iterator[_Display]:
    """Show a bar on stderr, which disappears when the context ends."""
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
