"""Where a run's time and bytes went."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    track: str
    stage: str
    start: float  # seconds since the epoch, so that machines can be laid side by side
    seconds: float


@dataclass
class Tally:
    """Figures that add up across lanes, runs and machines."""

    # Bytes, tiles and steps.
    counts: Counter[str] = field(default_factory=Counter)
    # The time for which each stage had anything in progress, by lane; "" is the host.
    busy: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    tiles_by_lane: Counter[str] = field(default_factory=Counter)
    sampled_error: float = 0.0
    spans: list[Span] = field(default_factory=list)

    def add_busy(self, lane: str, stage: str, seconds: float) -> None:
        self.busy[lane][stage] = self.busy[lane].get(stage, 0.0) + seconds

    def absorb(self, other: "Tally", prefix: str = "") -> None:
        self.counts.update(other.counts)
        self.tiles_by_lane.update({prefix + lane: count for lane, count in other.tiles_by_lane.items()})
        for lane, stages in other.busy.items():
            for stage, seconds in stages.items():
                self.add_busy(prefix + lane, stage, seconds)
        self.sampled_error = max(self.sampled_error, other.sampled_error)
        self.spans += [span._replace(track=prefix + span.track) for span in other.spans]


class Timeline:
    """Fills a `Tally` from many threads."""

    def __init__(self, keep_spans: bool = False) -> None:
        self.tally = Tally()
        self.keeps_spans = keep_spans
        self._lock = threading.Lock()
        self._epoch = time.time() - time.perf_counter()
        self._active: Counter[str] = Counter()
        self._active_since: dict[str, float] = {}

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

    @contextmanager
    def host_span(self, stage: str, track: str) -> Iterator[None]:
        """For stages that several threads are in at once: overlapping time counts once."""
        start = time.perf_counter()
        with self._lock:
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
                self._keep(track, stage, start, end)

    def _keep(self, track: str, stage: str, start: float, end: float) -> None:
        if self.keeps_spans:
            self.tally.spans.append(Span(track, stage, self._epoch + start, end - start))
