"""What the tiler has decided."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from blockmm.planning.cost import Estimate
from blockmm.planning.machine import Machine
from blockmm.planning.memory import Readers
from blockmm.planning.problem import Chunks, Problem
from blockmm.planning.reading import Reading
from blockmm.planning.schedules import LaneShape, Schedule, Tiling
from blockmm.util.geometry import Tile
from blockmm.util.units import format_bytes, format_seconds, format_shape

_CHECKSUM_RATE = 1.5e9  # bytes a second on one core


@dataclass(frozen=True, repr=False)
class Figures:
    """The public part of a plan."""

    shape: tuple[int, int]
    tile: tuple[int, int, int]
    tile_count: int
    chunks: Chunks
    devices: tuple[str, ...]
    host_bytes: int
    device_bytes: int
    bytes_read: int
    bytes_uploaded: int
    bytes_written: int
    seconds: float
    limited_by: str

    def as_dict(self) -> dict[str, Any]:
        return {figure.name: getattr(self, figure.name) for figure in fields(Figures)}


@dataclass(frozen=True, repr=False)
class Plan(Figures, ABC):
    """What the driver needs of a plan, for one machine or for a cluster."""

    problem: Problem
    tiling: Tiling
    host_budget: int
    is_split_k: bool  # whether ranges of k are added up on the host
    decoded_bytes: int = field(default=0, kw_only=True)  # of inputs that are copied beside the result
    advice: str = field(default="", kw_only=True)

    @property
    def step_depth(self) -> int:
        return self.tiling.shape.depth

    @property
    def affords_checksums(self) -> bool:
        """Whether those of all that is written cost under 2% of the time. Each lane makes its own."""
        return self.bytes_written / _CHECKSUM_RATE / len(self.devices) < 0.02 * self.seconds

    @abstractmethod
    def tiles(self) -> Iterator[Tile]:
        """Every part of the work once, in order."""


@dataclass(frozen=True, repr=False)
class LocalPlan(Plan):
    machine: Machine
    schedule: Schedule
    lanes: tuple[LaneShape, ...]
    reading: Reading
    readers: Readers
    estimate: Estimate

    def tiles(self) -> Iterator[Tile]:
        return self.schedule.tiles()

    def describe_tiles(self) -> str:
        text = f"{self.tile_count:,} of {format_shape(self.tile[::2])}, in steps of {self.tile[1]:,} along k"
        if len(self.lanes) > 1:
            text += f", in patches of {format_shape(self.schedule.patch)}"
        text += f"; {self.schedule.name}"
        if self.tiling.shape.is_fused:
            text += f"; multiplied and selected from in strips of {self.tiling.shape.strip_rows:,} rows"
        return text + ("; one triangle only" if self.problem.coverage.is_triangular else "")

    def __repr__(self) -> str:
        problem, (rows, columns) = self.problem, self.shape
        depth = len(problem.region.depth)
        models = Counter(lane.model for lane in self.machine.lanes)
        a, b = self.reading.blocks["a"].cut, self.reading.blocks["b"].cut
        stages = ", ".join(
            f"{stage} {format_seconds(time)}" for stage, time in self.estimate.stage_seconds.items()
        )
        lines = {
            "product": f"({format_shape((rows, depth))}) @ ({format_shape((depth, columns))})",
            "kernel": problem.kernel.describe(*self.tile, self.machine.fastest),
            "result": problem.form.describe(self.chunks),
            "lanes": ", ".join(f"{count} × {model}" for model, count in models.items()),
            "tiles": self.describe_tiles(),
            "blocks": f"A {format_shape((a.lines, a.depth))}, B {format_shape((b.depth, b.lines))}",
            "memory": f"{format_bytes(self.host_bytes)} of {format_bytes(self.host_budget)} on the host, "
            f"{format_bytes(self.device_bytes)} a lane",
            "moves": f"reads {format_bytes(self.bytes_read)}, uploads {format_bytes(self.bytes_uploaded)}",
            "time": f"about {format_seconds(self.seconds)}, limited by {self.limited_by} ({stages})",
            "scratch": self.decoded_bytes
            and f"{format_bytes(self.decoded_bytes)} of chunks are decoded once, beside the result",
            "advice": self.advice,
        }
        return "\n".join(f"{label:<8} {text}" for label, text in lines.items() if text)
