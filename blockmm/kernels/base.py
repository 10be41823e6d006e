"""What a kernel is. Both panels of a step are (lines × depth): rows of A, and columns of B."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.kernels.engine import NO_HOOKS, Engine, Hooks
from blockmm.kernels.tensors import Arena, bands, is_row_major
from blockmm.matrix.mean_and_scale import MeanAndScale
from blockmm.planning.machine import Processor
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Side

Part = tuple[slice, slice]

_LEAST_BAND_ENTRIES, _BAND_ENTRIES = 64, 1 << 18


class Survey(NamedTuple):
    """What the host found in a panel, and how it is to be staged."""

    # A bound on the magnitudes of each line, or of all; 0 where the kernel has no use for one.
    peaks: Tensor | float = 0.0
    # Powers of two. Lines are divided by theirs, and the product is multiplied back.
    line_scales: Tensor | None = None
    terms: MeanAndScale | None = None  # of a panel that travels as stored, and is normalised on the device
    is_centred: bool = False  # whether those are only a centre, which its partner has too

    @property
    def T(self) -> "Survey":
        peak = self.peaks if isinstance(self.peaks, float) else float(self.peaks.max())
        return Survey(peak, terms=self.terms and self.terms.T)


class Panel(NamedTuple):
    values: Tensor
    line_scales: Tensor | None
    survey: Survey  # stays on the host
    terms: Tensor | None = None  # the survey's means and scales, as two rows of float64

    def lines(self, part: slice) -> "Panel":
        scales = None if self.line_scales is None else self.line_scales[part]
        survey, terms = self.survey, self.terms
        if survey.terms and terms is not None and len(survey.terms.mean) > 1:
            survey, terms = survey._replace(terms=survey.terms.within((part, slice(None)))), terms[:, part]
        return Panel(self.values[part], scales, survey, terms)

    @property
    def T(self) -> "Panel":
        """Without the scales of its lines, which its partner must take."""
        return Panel(self.values.T, None, self.survey.T, self.terms)


class Kernel(ABC):
    """The planner's `KernelNeeds`, and the arithmetic of a step."""

    panel_dtype: DType
    accumulator_dtype: DType
    precision = "full"
    strassen_levels = 0
    preferred_depth = 1024  # of a step
    diagonal_bands = 12  # a tile on the diagonal does 1/2 + 1/24 of a full tile's arithmetic
    survey_passes = 0  # what surveying a panel costs the host, in copies of it
    stages_in_pairs = False  # whether a staged panel depends on its partner, and so cannot stay on a device
    largest_sum = math.inf  # of the products of two panels' peaks, over a tile's steps

    @property
    def panel_bytes(self) -> int:
        return self.panel_dtype.itemsize

    @property
    def accumulator_bytes(self) -> int:
        return self.accumulator_dtype.itemsize

    @abstractmethod
    def unit(self, lane: Processor) -> str:
        """The lane's units on which it multiplies."""

    def engine(self, lane: Processor, hooks: Hooks = NO_HOOKS) -> Engine:
        """The one to give to `step`."""
        return Engine(lane, self.unit(lane), hooks, self.accumulator_dtype.kind == "c")

    def has_serial_passes(self, lane: Processor) -> bool:
        """Whether it often stops between products for work that one core does best."""
        return False

    def emulated(self) -> "Kernel | None":
        """The same product from int8 units, if it is a native one in float64."""
        return None

    def verdict(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        """A notice, if what was asked for in order to be faster will not be."""
        return ""

    @abstractmethod
    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int: ...

    @abstractmethod
    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float: ...

    @abstractmethod
    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str: ...

    @abstractmethod
    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        """Set `tile` to the product of two panels on its device, or add that to it."""

    def converted(self, panel: Panel, partner_lines: int, lane: Processor, scratch: Arena) -> Panel:
        """A panel that was kept in another type, ready for steps with it or its transpose."""
        if panel.values.dtype == (dtype := torch_dtype(self.panel_dtype)):
            return panel
        return panel._replace(values=scratch.take_like(panel.values, dtype).copy_(panel.values))

    def prepared(self, a: Panel, b: Panel, lane: Processor, scratch: Arena) -> tuple[Panel, Panel]:
        """Panels over all of k, ready for steps with any of their lines."""
        return self.converted(a, len(b.values), lane, scratch), self.converted(
            b, len(a.values), lane, scratch
        )

    def block_panel(self, block: Tensor, scratch: Arena) -> Panel:
        """The panel for the columns of a block that is on the device, in the type of the sums."""
        if block.dtype != (dtype := torch_dtype(self.panel_dtype)):
            block = scratch.take_like(block, dtype).copy_(block)
        return Panel(block.T, None, Survey())

    def step_in_parts(
        self, tile: Tensor, a: Panel, b: Panel, parts: Sequence[Part], engine: Engine, scratch: Arena
    ) -> None:
        """Add the product to some parts of a tile only."""
        for rows, columns in parts:
            self.step(tile[rows, columns], a.lines(rows), b.lines(columns), True, engine, scratch.rest())

    @abstractmethod
    def entrywise_error(self, depth: int) -> float:
        """A rigorous bound on an entry's error, as a share of that entry of |A| @ |B|."""

    def normwise_error(self, depth: int) -> float:
        """A bound on the further error of one step, as a share of the product of two lines' peaks."""
        return 0.0

    def line_offsets(self, lines: Array) -> Array | None:
        """What it adds to every entry of each of these lines, beyond their product."""
        return None

    def has_terms(self, side: Side) -> bool:
        """Whether means and scales go up with that operand's panels."""
        return self.normalises(side)

    def normalises(self, side: Side) -> bool:
        """Whether it takes that operand as stored, with its terms."""
        return False

    def upload_dtype(self, side: Side) -> DType:
        """The type in which that operand's panels are staged and uploaded."""
        return self.panel_dtype

    def borrows(self, side: Side, dtype: DType) -> bool:
        """Whether a lane in host memory can always multiply blocks of this type where they lie."""
        return dtype == self.upload_dtype(side)

    def survey(self, panel: Tensor) -> Survey:
        return Survey()

    def survey_pair(self, a: Tensor, b: Tensor) -> tuple[Survey, Survey]:
        return self.survey(a), self.survey(b)

    def stage(self, panel: Tensor, survey: Survey, part: Part, into: Tensor) -> None:
        """Convert and scale a part of a panel on the host."""
        values = panel[part]
        if survey.line_scales is None:
            into.copy_(values)
            return
        inverses = survey.line_scales[part[0]].reciprocal().nan_to_num_(posinf=0.0)
        for lines, depth in host_bands(values):
            into[lines, depth].copy_(as_double(values[lines, depth]).mul_(inverses[lines, None]))


def host_bands(panel: Tensor) -> Iterator[Part]:
    """Cache-sized parts of a panel, so that temporaries stay small."""
    return stored_bands(panel, max(_LEAST_BAND_ENTRIES, min(_BAND_ENTRIES, panel.numel() // 16)))


def stored_bands(panel: Tensor, entries: int) -> Iterator[Part]:
    """Parts of at most `entries`, in stored order."""
    lines, depth = panel.shape
    if is_row_major(panel):
        return product(bands(lines, max(1, entries // depth)), bands(depth, entries))
    return product(bands(lines, entries), bands(depth, max(1, entries // lines)))


def as_double(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64, copy=True)
