"""Hold what the planner has decided, for the run to follow and for users to read.

A *lane* is a pipeline on one device. It computes *tiles* of C = A B, each in *steps* along the summed
dimension k. A *patch* is a group of tiles that share the *blocks* in which A and B are read. A *fused* tile
is one step, multiplied a *strip* of rows at a time. A *kernel* is the method by which a step is multiplied.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from blockmm.planning.cost import STAGE_WORDS, checksum_seconds, disk_seconds
from blockmm.planning.estimate import Estimate
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.memory import Readers
from blockmm.planning.problem import Chunks, KernelNeeds, Problem
from blockmm.planning.reading import Reading
from blockmm.planning.schedules import LaneShape, Schedule, Tiling
from blockmm.util.geometry import Tile
from blockmm.util.units import format_bytes, format_count, format_seconds, format_shape

_MAX_SHARE_FOR_CHECKSUMS = 0.02  # of a run's time


@dataclass(frozen=True, repr=False)
class Figures:
    """The public part of a plan, which `docs/reference.md` describes."""

    shape: tuple[int, int]
    tile: tuple[int, int, int]  # the rows, depth and columns of a step
    tile_count: int
    chunks: Chunks
    devices: tuple[str, ...]  # one name for each lane
    host_bytes: int
    device_bytes: int  # of the lane that needs the most
    bytes_read: int
    bytes_uploaded: int
    bytes_written: int
    seconds: float
    limited_by: str  # the busiest stage

    def as_dict(self) -> dict[str, Any]:
        return {figure.name: getattr(self, figure.name) for figure in fields(Figures)}


@dataclass(frozen=True, repr=False)
class Plan(Figures, ABC):
    """What a run will do and what it should cost, on one machine or on a cluster. Print it for a summary.

    Attributes
    ----------
    shape, chunks
        Those of the result.
    tile, tile_count
        The result is computed in rectangles called tiles. These are the (rows, depth, columns) that are
        multiplied at once, and the number of tiles.
    devices
        The names of the devices that will compute.
    host_bytes, device_bytes
        The memory needed in RAM, and on the device that needs the most.
    bytes_read, bytes_uploaded, bytes_written
        The predicted traffic from storage, to the GPUs, and to storage.
    seconds, limited_by
        The predicted time, and the kind of work that takes the longest.

    Examples
    --------
    >>> import blockmm
    >>> blockmm.plan("20000x5000:float32", "5000x10000:float32", machine="2xA100").shape
    (20000, 10000)
    """

    problem: Problem
    tiling: Tiling
    host_budget: int
    is_split_k: bool  # whether ranges of k are added up on the host
    decoded_bytes: int = field(default=0, kw_only=True)  # of inputs that are copied beside the result
    advice: str = field(default="", kw_only=True)  # on an option that would make the run much quicker
    # How the operands come about, if they are lazy products.
    remarks: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def step_depth(self) -> int:
        return self.tiling.shape.depth

    @property
    def affords_checksums(self) -> bool:
        """Whether checksums of all that is written cost under 2% of the time. Each lane makes its own."""
        seconds = checksum_seconds(self.bytes_written, threads=len(self.devices))
        return seconds < _MAX_SHARE_FOR_CHECKSUMS * self.seconds

    def describe_traffic(self) -> str:
        """Return the bytes that are moved, as a printed plan gives them."""
        moves = [f"reads {format_bytes(self.bytes_read)}"]
        if self.bytes_uploaded:
            moves.append(f"sends {format_bytes(self.bytes_uploaded)} to GPU memory")
        if self.bytes_written:
            moves.append(f"writes {format_bytes(self.bytes_written)}")
        return ", ".join(moves)

    @abstractmethod
    def tiles(self) -> Iterator[Tile]:
        """Yield every part of the work once, in order."""


@dataclass(frozen=True, repr=False)
class LocalPlan(Plan):
    """A plan for one machine.

    It fixes all that a run needs before it starts: the tiles and their order, each lane's buffers, and the
    blocks of the host cache. Only which lane takes which tile is left to the run.
    """

    machine: Machine
    schedule: Schedule
    lanes: tuple[LaneShape, ...]  # A lane with little memory has a smaller shape than the tiling's.
    reading: Reading
    readers: Readers
    estimate: Estimate

    def tiles(self) -> Iterator[Tile]:
        return self.schedule.tiles()

    def seconds_saved_by(self, kernel: KernelNeeds) -> float:
        """Return how much sooner the busiest stage would be done if these tiles had another kernel."""
        stages = self.estimate.stage_seconds
        step = (*self.tile, self.machine.fastest)
        ratio = kernel.step_seconds(*step) / self.problem.kernel.step_seconds(*step)
        other_stages = stages | {"multiply": stages["multiply"] * ratio}
        # Only the time to multiply changes. The run is taken to last as long as its busiest stage or disk.
        disk = disk_seconds(self.problem, stages["read"], stages["write"])
        return max(disk, *stages.values()) - max(disk, *other_stages.values())

    @property
    def _gpus(self) -> list[Processor]:
        return [lane for lane in self.machine.lanes if not lane.traits.shares_host_memory]

    def describe_tiles(self) -> str:
        """Return the line of a printed plan that gives the tiles and their schedule."""
        rows, depth, columns = self.tile
        sizes = f"{format_count(self.tile_count, 'piece')} of {format_shape((rows, columns))}"
        if math.prod(self.schedule.patch) > 1:
            sizes += f", in groups of {format_shape(self.schedule.patch)}"
        clauses = [f"{sizes}, summed {format_count(depth, 'term')} at a time"]
        if self.schedule.is_split_k:
            clauses.append("the long sums are computed in parts")
        elif side := self.tiling.shape.stationary:
            clauses.append(f"{side.upper()} is kept in {'GPU memory' if self._gpus else 'RAM'}")
        if self.tiling.shape.is_fused and not self.problem.form.is_scanned:
            clauses.append(f"searched {format_count(self.tiling.shape.strip_rows, 'row')} at a time")
        if self.problem.coverage.remark:
            clauses.append(self.problem.coverage.remark)
        return "; ".join(clauses)

    def _describe_hardware(self) -> str:
        # A GPU that was named twice has two lanes, but counts once.
        models = Counter({gpu.name: gpu.model for gpu in self._gpus}.values())
        parts = [f"{count} × {model}" for model, count in models.items()]
        if not self._gpus:
            parts.append(f"the CPU, with {format_count(self.machine.cores, 'core')}")
        elif len(self._gpus) < len(self.machine.lanes):
            parts.append("the CPU")
        return ", ".join(parts)

    def _describe_memory(self) -> str:
        text = f"{format_bytes(self.host_bytes)} of RAM, out of {format_bytes(self.host_budget)} allowed"
        return f"{text}, and up to {format_bytes(self.device_bytes)} on each GPU" if self._gpus else text

    def _describe_time(self) -> str:
        stages = ", ".join(
            f"{STAGE_WORDS[stage]} {format_seconds(seconds)}"
            for stage, seconds in self.estimate.stage_seconds.items()
            if seconds
        )
        return f"about {format_seconds(self.seconds)}, limited by {STAGE_WORDS[self.limited_by]} ({stages})"

    def __repr__(self) -> str:
        problem = self.problem
        rows, columns = self.shape
        depth = len(problem.region.depth)
        a, b = self.reading.blocks["a"].shape, self.reading.blocks["b"].shape
        lines = {
            "product": f"({format_shape((rows, depth))}) @ ({format_shape((depth, columns))})",
            "method": problem.kernel.describe(*self.tile, self.machine.fastest),
            "result": problem.form.describe(self.chunks),
            "runs on": self._describe_hardware(),
            "tiles": self.describe_tiles(),
            "reading": f"A in blocks of {format_shape((a.lines, a.depth))}, "
            f"B in blocks of {format_shape((b.depth, b.lines))}",
            "memory": self._describe_memory(),
            "traffic": self.describe_traffic(),
            "time": self._describe_time(),
        }
        if self.decoded_bytes:
            lines["scratch"] = (
                f"{format_bytes(self.decoded_bytes)} of input are decoded once, beside the result"
            )
        if self.advice:
            lines["advice"] = self.advice
        labelled = [*(("operands", remark) for remark in self.remarks), *lines.items()]
        return "\n".join(f"{label:<8} {text}" for label, text in labelled)
