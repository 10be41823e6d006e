"""The contract of a kernel, which multiplies two panels on a device and states what that costs.

A *tile* is a rectangle of the product's sums on a device. A *panel* holds the tile's rows of A, or its
columns of B, over a stretch of the summed dimension, whose length is the *depth*. Each such row or column is
a *line*, and its *peak* is its largest magnitude. A *lane* is one pipeline on one device. To *stage* a panel
is to convert and copy it for its upload.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from blockmm.kernels.engine import NO_HOOKS, Engine, Hooks
from blockmm.kernels.panels import Panel, PanelStatistics, Part
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor
from blockmm.planning.problem import KernelTraits
from blockmm.util.dtypes import DType
from blockmm.util.geometry import Side


@dataclass(frozen=True)
class Arithmetic:
    """The types and the algorithm in which a kernel multiplies, which decide how its sums are rounded."""

    panel_dtype: DType  # of the entries that are multiplied
    accumulator_dtype: DType  # of the sums
    precision: str = "full"  # or "tf32", "bf16", "fp16" or "fp64-emulated"
    strassen_levels: int = 0

    @property
    def panel_bytes(self) -> int:
        return self.panel_dtype.itemsize

    @property
    def accumulator_bytes(self) -> int:
        return self.accumulator_dtype.itemsize


class Upload(NamedTuple):
    """The way in which one operand's panels go to the device."""

    dtype: DType
    parameter_rows: int = 0  # of the parameters of a `PanelTransform`, which go with each panel
    # Whether the kernel takes the operand without its last transforms, and applies those on the device.
    is_untransformed: bool = False


class ErrorBound(NamedTuple):
    """Rigorous bounds on the rounding error of sums over some depth."""

    entrywise: float  # as a share of the entry of |A| @ |B|
    normwise: float = 0.0  # a further error of one step, as a share of the product of two lines' peaks
    largest_sum: float = math.inf  # that the products of the panels' peaks may reach over a tile's steps


class Kernel(ABC):
    """The arithmetic of one step: a tile of sums gains the product of a panel of A and a panel of B.

    A lane has the kernel `inspect` both panels on the host, uploads them as `upload` says, and calls `step`.
    The planner asks only for its memory and time, and the self-check only for its `error`. So a new kernel
    needs no change to any of them. A kernel that transforms its panels first wraps another: see `Prologue`.
    """

    @property
    @abstractmethod
    def arithmetic(self) -> Arithmetic: ...

    @property
    @abstractmethod
    def traits(self) -> KernelTraits: ...

    @abstractmethod
    def unit(self, lane: Processor) -> str:
        """Name the lane's arithmetic units that do the multiplying, such as "float32" or "int8"."""

    def engine(self, lane: Processor, hooks: Hooks = NO_HOOKS) -> Engine:
        """Make the engine, which makes the library calls, that a lane must pass to `step`."""
        return Engine(lane, self.unit(lane), hooks, self.arithmetic.accumulator_dtype.kind == "c")

    def upload(self, side: Side) -> Upload:
        """Say how the panels of A or B go to the device."""
        return Upload(self.arithmetic.panel_dtype)

    @abstractmethod
    def inspect(self, panels: Sequence[Tensor]) -> list[PanelStatistics]:
        """Look at a step's panels on the host, before they are staged, and refuse values out of range.

        There is only one panel where the other has stayed on the device.
        """

    def prepare(
        self, panel: Panel, side: Side, lane: Processor, scratch: Arena, partner_lines: int | None = None
    ) -> Panel:
        """Do once the work on a panel that each of several steps with it would otherwise repeat.

        `partner_lines` is the number of lines in those steps' other panel. Given that, a kernel may leave to
        them what they can do more cheaply.
        """
        return panel

    @abstractmethod
    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        """Set `tile` to the product of two panels on its device, or add the product to it."""

    @abstractmethod
    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        """Return the most that `prepare` and `step` take from their scratch memory."""

    @abstractmethod
    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        """Predict the time of one step."""

    @abstractmethod
    def error(self, depth: int) -> ErrorBound:
        """Bound the rounding error of sums of `depth` products."""

    @abstractmethod
    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        """Return the kernel's line in a printed plan."""


def add_to_parts(
    kernel: Kernel, tile: Tensor, a: Panel, b: Panel, parts: Sequence[Part], engine: Engine, scratch: Arena
) -> None:
    """Add the product of two panels to some parts of a tile only."""
    a = kernel.prepare(a, "a", engine.lane, scratch)
    b = kernel.prepare(b, "b", engine.lane, scratch)
    for rows, columns in parts:
        kernel.step(tile[rows, columns], a.lines(rows), b.lines(columns), True, engine, scratch.rest())
