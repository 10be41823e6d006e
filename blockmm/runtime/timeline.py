"""Records where a run's time and bytes go."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from blockmm.results.stats import Span, Tally


class Timeline:
    """Fills a `Tally` from many threads."""

    def __init__(self, keep_spans: bool = False) -> None:
        self.tally = Tally()
        self.keeps_spans = keep_spans
        self._lock = threading.Lock()
        self._epoch = time.time() - time.perf_counter()
        self._active: Counter[str] = Counter()
        self._active_since: dict[str, float] = {}
        self._disk_since = 0.0

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.tally.counts[name] += amount

    def tile_done(self, lane: str, sampled_error: float) -> None:
        with self._lock:
            self.tally.counts["tiles_computed"] += 1
            self.tally.tiles_by_lane[lane] += 1
            self.tally.sampled_error = max(self.tally.sampled_error, sampled_error)

    def lane_span(self, lane: str, stage: str, start: float, end: float) -> None:
        with self._lock:
            self.tally.add_busy(lane, stage, end - start)
            self._keep(f"{lane} {stage}", stage, start, end)

    def model(self, lane: str, stage: str, seconds: float) -> None:
        with self._lock:
            self.tally.modelled[lane][stage] += seconds

    @contextmanager
    def host_span(self, stage: str, track: str) -> Iterator[None]:
        """For stages that several threads are in at once: overlapping time counts once."""
        start = time.perf_counter()
        with self._lock:
            if not self._active.total():
                self._disk_since = start
            self._active[stage] += 1
            self._active_since.setdefault(stage, start)
        try:
            yield
        finally:
            end = time.perf_counter()
            with self._lock:
                self._active[stage] -= 1
                if not self._active[stage]:
                    self.tally.add_busy("", stage, end - self._active_since.pop(stage))
                if not self._active.total():
                    self.tally.disk_seconds += end - self._disk_since
                self._keep(track, stage, start, end)

    def _keep(self, track: str, stage: str, start: float, end: float) -> None:
        if self.keeps_spans:
            self.tally.spans.append(Span(track, stage, self._epoch + start, end - start))
