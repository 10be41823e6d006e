"""What a run did, in figures, in words and as a timeline."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from blockmm.errors import StorageError, log, quoted, storage_errors
from blockmm.planning.cost import limiting_stage
from blockmm.util.units import format_bytes, format_seconds

_WORTH_ADVICE_SECONDS = 10
_REMEDIES = {
    "read": "a faster disk would help, and so would more host_memory if the inputs were read more than once",
    "write": "a faster disk would help, and so would keeping less with topk or threshold",
    "stage": "more cores for each GPU would help, and so would more device_memory",
    "upload": "more device_memory would help, and so would precision='bf16' or 'fp16'",
    "download": "keeping less with topk or threshold would help",
    "multiply": "more or faster devices would help, and so might a lower precision",
}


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
    # The same for the work that each lane has done, at the rates in the plan. Only a runtime learns from it.
    modelled: dict[str, dict[str, float]] = field(
        default_factory=lambda: defaultdict(partial(defaultdict, float))
    )
    disk_seconds: float = 0.0  # for which anything was being read or written
    tiles_by_lane: Counter[str] = field(default_factory=Counter)
    sampled_error: float = 0.0
    spans: list[Span] = field(default_factory=list)

    def add_busy(self, lane: str, stage: str, seconds: float) -> None:
        self.busy[lane][stage] = self.busy[lane].get(stage, 0.0) + seconds

    def host_figures(self) -> Counter[str]:
        """The counts, and the seconds of "read", of "write" and of either, as "disk"."""
        return self.counts + Counter(self.busy.get("", {}) | {"disk": self.disk_seconds})

    def absorb(self, other: "Tally", prefix: str = "") -> None:
        self.counts.update(other.counts)
        self.tiles_by_lane.update({prefix + lane: count for lane, count in other.tiles_by_lane.items()})
        for lane, stages in other.busy.items():
            for stage, seconds in stages.items():
                self.add_busy(prefix + lane, stage, seconds)
        self.sampled_error = max(self.sampled_error, other.sampled_error)
        self.spans += [span._replace(track=prefix + span.track) for span in other.spans]


@dataclass(frozen=True, repr=False)
class Stats:
    seconds: float
    bytes_read: int
    bytes_uploaded: int
    bytes_written: int
    tiles_computed: int
    tiles_resumed: int
    strassen_steps: int
    classical_steps: int
    emulated_pieces: int
    native_pieces: int
    sampled_error: float
    limited_by: str
    # For each lane: "tiles", and the seconds that it spent in each stage.
    devices: dict[str, dict[str, float]]
    _tally: Tally = field(compare=False)
    _advice: str = ""  # the plan's, which is more to the point than the general remedy

    @classmethod
    def of(cls, tally: Tally, seconds: float, tiles_resumed: int, advice: str = "") -> "Stats":
        names = {stage for stages in tally.busy.values() for stage in stages}
        busy = {
            name: fmean(stages[name] for stages in tally.busy.values() if name in stages) for name in names
        }
        counted = "bytes_read bytes_uploaded bytes_written tiles_computed strassen_steps classical_steps"
        counted += " emulated_pieces native_pieces"
        return cls(
            seconds=seconds,
            tiles_resumed=tiles_resumed,
            sampled_error=tally.sampled_error,
            limited_by=limiting_stage({"read": 0, "write": 0} | busy),
            devices={
                lane: {
                    "tiles": tiles,
                    **{f"{stage}_seconds": time for stage, time in tally.busy[lane].items()},
                }
                for lane, tiles in sorted(tally.tiles_by_lane.items())
            },
            _tally=tally,
            _advice=advice,
            **{name: tally.counts[name] for name in counted.split()},
        )

    @classmethod
    def total(cls, parts: list["Stats"]) -> "Stats":
        tally = Tally()
        for part in parts:
            tally.absorb(part._tally)
        seconds, resumed = sum(part.seconds for part in parts), sum(part.tiles_resumed for part in parts)
        return cls.of(tally, seconds, resumed, next((part._advice for part in parts if part._advice), ""))

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        if not self.tiles_computed:
            return "Nothing was left to compute."
        resumed = f" ({self.tiles_resumed:,} more were resumed)" if self.tiles_resumed else ""
        uploaded = f", uploaded {format_bytes(self.bytes_uploaded)}" if self.bytes_uploaded else ""
        lanes = next(iter(self.devices)) if len(self.devices) == 1 else f"{len(self.devices)} lanes"
        rate = 2 * self._tally.counts["work"] / self.seconds / 1e9
        tiles = f"{self.tiles_computed:,} tile{'s' if self.tiles_computed > 1 else ''}{resumed}"
        steps = ""
        if self.strassen_steps:
            steps = f" {self.strassen_steps:,} steps were Strassen's, and {self.classical_steps:,} classical."
        if self.emulated_pieces or self.native_pieces:
            steps += f" {self.emulated_pieces:,} pieces were emulated, and {self.native_pieces:,} native."
        advice = f"\nLimited by {self.limited_by}: {self._advice or _REMEDIES[self.limited_by]}."
        return (
            f"Computed {tiles} on {lanes} in {format_seconds(self.seconds)}, at {rate:,.1f} GFLOP/s.{steps}\n"
            f"Read {format_bytes(self.bytes_read)}{uploaded}, wrote {format_bytes(self.bytes_written)}. "
            f"Largest sampled error: {self.sampled_error:.1e}."
        ) + (advice if self._advice or self.seconds >= _WORTH_ADVICE_SECONDS else "")


def write_trace(path: Path, tally: Tally) -> None:
    """In Chrome's trace format, which Perfetto opens. Failing to write it costs the run nothing."""
    tracks = {name: number for number, name in enumerate(sorted({span.track for span in tally.spans}), 1)}
    origin = min((span.start for span in tally.spans), default=0.0)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
        for name, number in tracks.items()
    ]
    for span in tally.spans:
        times = {"ts": (span.start - origin) * 1e6, "dur": span.seconds * 1e6}
        events.append({"ph": "X", "name": span.stage, "pid": 1, "tid": tracks[span.track], **times})
    try:
        with storage_errors(f"write the trace {quoted(path)}"):
            path.write_text(json.dumps({"traceEvents": events}))
    except StorageError as error:
        log.warning("%s", error)
