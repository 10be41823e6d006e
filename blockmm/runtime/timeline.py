"""Record where a run's time and bytes go, for its statistics, its trace and the calibration.

A *lane* is one pipeline of work on one device, a *stage* is a kind of work such as "read" or "multiply", and
a *span* is one interval that was spent in a stage.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blockmm.results.stats import Span, Tally, write_trace


class Timeline:
    """Fills a `Tally` from many threads. Only for a trace does it keep each span of time as well."""

    def __init__(self, keep_spans: bool = False) -> None:
        self.tally = Tally()
        self.keeps_spans = keep_spans
        self._lock = threading.Lock()
        # This turns a reading of `perf_counter` into the time of day, which workers' traces have in common.
        self._clock_offset = time.time() - time.perf_counter()
        self._threads_in: Counter[str] = Counter()  # by stage of the host
        self._active_since: dict[str, float] = {}  # by stage, while any thread is in it
        self._disk_active_since = 0.0

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.tally.counts[name] += amount

    def tile_done(self, lane: str, sampled_error: float) -> None:
        """Count a tile of C that a lane has finished, with the largest error among its checked entries."""
        with self._lock:
            self.tally.counts["tiles_computed"] += 1
            self.tally.tiles_by_lane[lane] += 1
            self.tally.sampled_error = max(self.tally.sampled_error, sampled_error)

    def lane_span(self, lane: str, stage: str, start: float, end: float) -> None:
        """Record that a lane was busy with a stage between two readings of `time.perf_counter`."""
        with self._lock:
            self.tally.add_busy(lane, stage, end - start)
            self._keep_span(f"{lane} {stage}", stage, start, end)

    def model(self, lane: str, stage: str, seconds: float) -> None:
        """Record what some work should take at the plan's rates, to be compared with what it did take."""
        with self._lock:
            self.tally.modelled[lane][stage] += seconds

    @contextmanager
    def host_span(self, stage: str, track: str) -> Iterator[None]:
        """Time the enclosed reading or writing. Time in which several threads do so counts only once.

        `track` names the line of the trace on which it is shown.
        """
        start = time.perf_counter()
        with self._lock:
            if not self._threads_in.total():
                self._disk_active_since = start
            self._threads_in[stage] += 1
            self._active_since.setdefault(stage, start)
        try:
            yield
        finally:
            end = time.perf_counter()
            with self._lock:
                self._threads_in[stage] -= 1
                if not self._threads_in[stage]:
                    # The host's own time is filed under the empty name of a lane.
                    self.tally.add_busy("", stage, end - self._active_since.pop(stage))
                if not self._threads_in.total():
                    self.tally.disk_seconds += end - self._disk_active_since
                self._keep_span(track, stage, start, end)

    @contextmanager
    def traced_to(self, path: Path | None) -> Iterator[None]:
        """Write a trace of the enclosed work, if there is a path. A failure before any work leaves none."""
        try:
            yield
        except BaseException:
            if path and self.tally.counts["work"]:
                write_trace(path, self.tally)
            raise
        if path:
            write_trace(path, self.tally)

    def _keep_span(self, track: str, stage: str, start: float, end: float) -> None:
        if self.keeps_spans:
            self.tally.spans.append(Span(track, stage, self._clock_offset + start, end - start))
