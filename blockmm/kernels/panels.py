"""The panels that a kernel multiplies, and how the host stages them for a device.

A *panel* is the part of an operand that one step multiplies. Both panels of a step are (lines × depth),
where a *line* is a row of A or a column of B, and the depth runs along k.

k is the dimension that is summed over. To *stage* a panel is to convert and copy it for its upload. A
kernel's *prologue* may transform it on the device before the product, and a *lane* is the pipeline that
drives one device.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor

from blockmm.kernels.tensors import bands, is_row_major
from blockmm.util.dtypes import Array

Part = tuple[slice, slice]

_MIN_HOST_BAND_ENTRIES = 64
_MAX_HOST_BAND_ENTRIES = 1 << 18


class PanelTransform(ABC):
    """What a kernel's prologue does to one panel on the device.

    Lanes need not know what that is. They upload its `parameters`, and check the device's sums against
    `apply` and `line_offsets`, which do the same on the host.
    """

    @property
    @abstractmethod
    def parameters(self) -> Array:
        """The float64 values that the device needs, in rows no longer than the panel's longer side."""

    @property
    @abstractmethod
    def T(self) -> Self:
        """The same transform of the transposed panel."""

    @abstractmethod
    def of_lines(self, lines: slice) -> tuple[Self, slice]:
        """Return the transform of some of the panel's lines, and the columns of `parameters` for it."""

    @abstractmethod
    def apply(self, stored: Array, into: Array) -> None:
        """Transform stored entries on the host, in float64."""

    def line_offsets(self, lines: Array) -> Array | None:
        """Return what the prologue adds to every sum of each transformed line, beyond the plain product."""
        return None

    @property
    def hidden_magnitude(self) -> float:
        """By how much the entries that the device multiplies may be larger than the transformed ones."""
        return 0.0


class PanelStatistics(NamedTuple):
    """What the host found out about a panel, which decides how it is staged and multiplied."""

    # A bound on the magnitudes in each line, or in all of them. It is 0 where the kernel needs none.
    peaks: Tensor | float = 0.0
    # Powers of two. Staging divides each line by its scale, and the step multiplies the product back.
    line_scales: Tensor | None = None
    transform: PanelTransform | None = None  # that the device has yet to apply

    @property
    def T(self) -> "PanelStatistics":
        """The statistics of the transposed panel, for whose lines only the overall peak is known."""
        peak = self.peaks if isinstance(self.peaks, float) else float(self.peaks.max())
        return PanelStatistics(peak, transform=self.transform.T if self.transform else None)


class Panel(NamedTuple):
    """A panel on a device."""

    values: Tensor
    line_scales: Tensor | None
    statistics: PanelStatistics  # which stay on the host
    parameters: Tensor | None = None  # of the statistics' transform

    def lines(self, part: slice) -> "Panel":
        """Return the panel of some of these lines."""
        scales = None if self.line_scales is None else self.line_scales[part]
        statistics = self.statistics
        parameters = self.parameters
        if statistics.transform and parameters is not None:
            transform, needed = statistics.transform.of_lines(part)
            if transform is not statistics.transform:
                statistics = statistics._replace(transform=transform)
                parameters = parameters[:, needed]
        return Panel(self.values[part], scales, statistics, parameters)

    @property
    def T(self) -> "Panel":
        """The transposed panel. It has no line scales, so the caller must apply them to its partner."""
        return Panel(self.values.T, None, self.statistics.T, self.parameters)


class PanelPair(NamedTuple):
    """The rows of A and the columns of B, whole and as uploaded, that belong to a rectangle of sums."""

    rows: Panel
    columns: Panel

    @property
    def T(self) -> "PanelPair":
        return PanelPair(self.columns, self.rows)

    def within(self, rows: slice, columns: slice) -> "PanelPair":
        return PanelPair(self.rows.lines(rows), self.columns.lines(columns))


def stage_part(panel: Tensor, statistics: PanelStatistics, part: Part, into: Tensor) -> None:
    """Copy a part of a panel on the host, converting its type and dividing by any line scales."""
    values = panel[part]
    if statistics.line_scales is None:
        into.copy_(values)
        return
    # A scale of 0 has no inverse, and makes its line zeros.
    inverses = statistics.line_scales[part[0]].reciprocal().nan_to_num_(posinf=0.0)
    for lines, depth in host_bands(values):
        into[lines, depth].copy_(as_double(values[lines, depth]).mul_(inverses[lines, None]))


def host_bands(panel: Tensor) -> Iterator[Part]:
    """Cut a panel into parts that fit the processor's cache, so that temporaries stay small."""
    entries = max(_MIN_HOST_BAND_ENTRIES, min(_MAX_HOST_BAND_ENTRIES, panel.numel() // 16))
    return stored_bands(panel, entries)


def stored_bands(panel: Tensor, entries: int) -> Iterator[Part]:
    """Cut a panel into parts of at most `entries`, in the order in which it is stored."""
    lines, depth = panel.shape
    if is_row_major(panel):
        return product(bands(lines, max(1, entries // depth)), bands(depth, entries))
    return product(bands(lines, entries), bands(depth, max(1, entries // lines)))


def as_double(values: Tensor) -> Tensor:
    """Return a copy in float64, or in complex128 for complex values."""
    return values.to(torch.complex128 if values.is_complex() else torch.float64, copy=True)
