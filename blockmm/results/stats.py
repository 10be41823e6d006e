"""Report what a run did: as figures, as a summary in words, and as a timeline.

A run collects raw figures in a `Tally`. When it ends, they become the `Stats` that the user sees.

A lane is one pipeline of work on one device, and a tile is a rectangle of the result that a lane computes.
The stages are the kinds of work in `_REMEDIES`. The one called "stage" copies operands on the host, ready for
upload.
"""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from blockmm.errors import StorageError, log, quoted, storage_errors
from blockmm.planning.cost import STAGE_WORDS, limiting_stage
from blockmm.util.units import format_bytes, format_count, format_seconds, format_speed

_MIN_SECONDS_FOR_ADVICE = 10
_MIN_WORK_FOR_SPEED = 10**9  # multiply-adds. A smaller product's time is mostly that of starting.
# What would speed up a run, by the stage that limited it.
_REMEDIES = {
    "read": "a faster disk would help, and so would more host_memory if the inputs were read more than once",
    "write": "a faster disk would help, and so would keeping less with topk or threshold",
    "stage": "more cores for each GPU would help, and so would more device_memory",
    "upload": "more device_memory would help, and so would precision='bf16' or 'fp16'",
    "download": "keeping less with topk or threshold would help",
    "multiply": "more or faster GPUs or cores would help, and so might a lower precision",
}


class Span(NamedTuple):
    """One piece of work in the timeline."""

    track: str  # the row of the timeline on which it is drawn
    stage: str
    start: float  # seconds since the epoch, so that machines can be laid side by side
    seconds: float


@dataclass
class Tally:
    """Figures that add up across lanes, runs and machines."""

    # Numbers of bytes, tiles and steps, named as in `Stats`, and "work", the number of multiply-adds.
    counts: Counter[str] = field(default_factory=Counter)
    sum_of_squares: float = 0.0  # of a matrix's entries, from the passes that were asked for it
    # The time for which each stage had anything in progress, by lane; "" is the host.
    busy: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    # The time that the same work would have taken at the plan's rates. The runtime compares this with `busy`
    # to correct those rates.
    modelled: dict[str, dict[str, float]] = field(
        default_factory=lambda: defaultdict(partial(defaultdict, float))
    )
    disk_seconds: float = 0.0  # the time for which anything was being read or written
    tiles_by_lane: Counter[str] = field(default_factory=Counter)
    sampled_error: float = 0.0  # as in `Stats`
    spans: list[Span] = field(default_factory=list)

    def add_busy(self, lane: str, stage: str, seconds: float) -> None:
        self.busy[lane][stage] = self.busy[lane].get(stage, 0.0) + seconds

    def host_figures(self) -> Counter[str]:
        """Return the counts along with the host's seconds in "read", in "write", and in either ("disk")."""
        return self.counts + Counter(self.busy.get("", {}) | {"disk": self.disk_seconds})

    def absorb(self, other: "Tally", prefix: str = "") -> None:
        """Add another tally's figures to this one.

        `prefix` goes before its lanes' names, to tell machines apart. `modelled` and `disk_seconds` are not
        added.
        """
        self.counts.update(other.counts)
        self.sum_of_squares += other.sum_of_squares
        self.tiles_by_lane.update({prefix + lane: count for lane, count in other.tiles_by_lane.items()})
        for lane, stages in other.busy.items():
            for stage, seconds in stages.items():
                self.add_busy(prefix + lane, stage, seconds)
        self.sampled_error = max(self.sampled_error, other.sampled_error)
        self.spans += [span._replace(track=prefix + span.track) for span in other.spans]


@dataclass(frozen=True, repr=False)
class Stats:
    """The measured figures of a finished run, which are a result's `stats`. Print them for a summary.

    Attributes
    ----------
    seconds, bytes_read, bytes_uploaded, bytes_written
        The run's time, and its traffic from storage, to the GPUs, and to storage.
    tiles_computed, tiles_resumed
        How many rectangles of the result this run computed, and how many an earlier run had finished.
    strassen_steps, classical_steps
        With `strassen`, the multiplications that used it, and those that fell back to the classical method.
    emulated_pieces, native_pieces
        With "fp64-emulated", the parts of the product made from int8, and those that fell back to float64.
    pairs_rescored, strips_redone
        In a search, the pairs that were computed again from their two vectors, and the slices of the
        product that were multiplied again in full precision because a quick scan ruled out too little.
    sampled_error
        The largest error among the entries that were recomputed as a check, relative to ‖row‖·‖column‖.
    limited_by
        The kind of work that held the run back, such as "read", "multiply" or "write".
    devices
        For each device, its "tiles" and the seconds that it spent on each kind of work.

    Examples
    --------
    >>> import blockmm
    >>> stats = blockmm.matmul(np.eye(2), np.eye(2)).stats
    >>> stats.tiles_computed, stats.tiles_resumed
    (1, 0)
    """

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
    pairs_rescored: int
    strips_redone: int
    sampled_error: float
    limited_by: str
    devices: dict[str, dict[str, float]]
    _tally: Tally = field(compare=False)
    _advice: str = ""  # the plan's, which is more to the point than the general remedy

    @classmethod
    def of(cls, tally: Tally, seconds: float, tiles_resumed: int, advice: str = "") -> "Stats":
        """Summarise the tally of a run that took `seconds`."""
        stages = {stage for busy in tally.busy.values() for stage in busy}
        # Lanes work side by side, so a stage's time is the mean over those that have it.
        mean_busy = {
            stage: fmean(busy[stage] for busy in tally.busy.values() if stage in busy) for stage in stages
        }
        devices = {
            lane: {"tiles": tiles, **{f"{stage}_seconds": time for stage, time in tally.busy[lane].items()}}
            for lane, tiles in sorted(tally.tiles_by_lane.items())
        }
        counts = tally.counts
        return cls(
            seconds=seconds,
            bytes_read=counts["bytes_read"],
            bytes_uploaded=counts["bytes_uploaded"],
            bytes_written=counts["bytes_written"],
            tiles_computed=counts["tiles_computed"],
            tiles_resumed=tiles_resumed,
            strassen_steps=counts["strassen_steps"],
            classical_steps=counts["classical_steps"],
            emulated_pieces=counts["emulated_pieces"],
            native_pieces=counts["native_pieces"],
            pairs_rescored=counts["pairs_rescored"],
            strips_redone=counts["strips_redone"],
            sampled_error=tally.sampled_error,
            limited_by=limiting_stage({"read": 0, "write": 0} | mean_busy),
            devices=devices,
            _tally=tally,
            _advice=advice,
        )

    @classmethod
    def total(cls, parts: list["Stats"]) -> "Stats":
        """Add up the figures of consecutive runs, such as the products of a chain."""
        tally = Tally()
        for part in parts:
            tally.absorb(part._tally)
        seconds = sum(part.seconds for part in parts)
        tiles_resumed = sum(part.tiles_resumed for part in parts)
        first_advice = next((part._advice for part in parts if part._advice), "")
        return cls.of(tally, seconds, tiles_resumed, first_advice)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        if not self.tiles_computed:
            return "Nothing was left to compute."
        lines = [self._describe_work(), self._describe_traffic()]
        if self._advice or self.seconds >= _MIN_SECONDS_FOR_ADVICE:
            remedy = self._advice or _REMEDIES[self.limited_by]
            lines.append(f"Limited by {STAGE_WORDS[self.limited_by]}: {remedy}.")
        return "\n".join(lines)

    def _describe_work(self) -> str:
        tiles = format_count(self.tiles_computed, "tile")
        if self.tiles_resumed:
            tiles += f" (an earlier run had finished {self.tiles_resumed:,} more)"
        text = f"Computed {tiles} on {self._describe_hardware()} in {format_seconds(self.seconds)}"
        work = self._tally.counts["work"]
        text += f", at {format_speed(work, self.seconds)}." if work >= _MIN_WORK_FOR_SPEED else "."
        if self.strassen_steps:
            steps = format_count(self.strassen_steps + self.classical_steps, "block product")
            text += f" Strassen's method was used for {self.strassen_steps:,} of {steps}."
        if pieces := self.emulated_pieces + self.native_pieces:
            products = format_count(pieces, "block product")
            text += f" Float64 was emulated for {self.emulated_pieces:,} of {products}."
        if self.pairs_rescored:
            text += f" Recomputed {format_count(self.pairs_rescored, 'candidate pair')} in full precision."
        if self.strips_redone:
            text += f" Searched {format_count(self.strips_redone, 'block')} again in full precision."
        return text

    def _describe_hardware(self) -> str:
        """Count the GPUs that took part. One device may have had several lanes, whose names begin alike."""
        gpus = {match[0] for lane in self.devices if (match := re.match(r".*cuda:\d+", lane))}
        parts = [format_count(len(gpus), "GPU")] if gpus else []
        if any("cuda:" not in lane for lane in self.devices):
            parts.append("the CPU")
        return " and ".join(parts)

    def _describe_traffic(self) -> str:
        sent = f", sent {format_bytes(self.bytes_uploaded)} to GPU memory" if self.bytes_uploaded else ""
        return (
            f"Read {format_bytes(self.bytes_read)}{sent}, wrote {format_bytes(self.bytes_written)}. "
            f"Largest relative error in spot checks: {self.sampled_error:.2g}."
        )


def write_trace(path: Path, tally: Tally) -> None:
    """Write the timeline in Chrome's trace format, which Perfetto opens. A failure is only a warning."""
    tracks = {name: number for number, name in enumerate(sorted({span.track for span in tally.spans}), 1)}
    origin = min((span.start for span in tally.spans), default=0.0)
    # An "M" event names a track, and an "X" event is a span, with its times in microseconds.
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
