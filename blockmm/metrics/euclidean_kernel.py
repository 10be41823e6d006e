"""Euclidean distances from one product: [a, −‖a‖²/2, 1] · [b, 1, −‖b‖²/2] = −‖a − b‖²/2.

Giving each vector those two further entries is called *lifting* it. The sum cancels for near vectors, so
they are centred first. An entry that may still have lost too many digits is computed again, in the epilogue,
from the vectors' differences.

A *tile* is a rectangle of the product, and its two *panels* hold its vectors, or *lines*, of A and of B, one
in each row. A *lane* is the device, or the share of one, that computes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blockmm.errors import RangeError
from blockmm.kernels import scaling
from blockmm.kernels.base import ErrorBound, Upload
from blockmm.kernels.engine import Engine
from blockmm.kernels.panels import Panel, PanelStatistics, PanelTransform, stored_bands
from blockmm.kernels.prologue import Prologue
from blockmm.kernels.tensors import Arena, bands, reduce_rows
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.planning.problem import KernelTraits
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import FLOAT32, Array, DType, is_exact
from blockmm.util.geometry import SIDES, Side, ceil_div, round_up

# Longer vectors are summed in parts, since the bound on rounding grows with a sum's length.
_LONGEST_SUM = 2048
_SAMPLED_LINES = 8  # of each panel, from which the centre is chosen
_BYTES_MOVED = 40  # for each entry that is centred
_BOUND_MARGIN = 1.01  # The bound is a share of the squared norms, which are themselves rounded.


@dataclass(frozen=True)
class Lifting(PanelTransform):
    """Subtracts a centre from each vector, and adds a multiple of its squared norm to all of its sums."""

    centre: Array  # a vector in float64
    square_factor: float
    max_square: float  # a vector with a larger squared norm seems near to all others, and so is rescored

    @property
    def parameters(self) -> Array:
        """Every panel transform uploads two rows, an offset and a scale. The scale is 1 here."""
        return np.stack([self.centre, np.ones_like(self.centre)])

    @property
    def T(self) -> Self:
        raise TypeError("a lifted panel has no transpose")

    def of_lines(self, lines: slice) -> tuple[Self, slice]:
        """Any of the panel's vectors has the same centre, and so needs all the columns of `parameters`."""
        return self, slice(None)

    def apply(self, stored: Array, into: Array) -> None:
        with np.errstate(all="ignore"):
            np.subtract(stored.astype(np.float64), self.centre, out=into)

    def line_offsets(self, lines: Array) -> Array:
        """Give the host's self-check the term that lifting adds to all the sums of each centred vector.

        A vector that the device may have found out of range gets infinity, which excuses its sums.
        """
        squares = np.einsum("ik,ik->i", lines, lines)
        return np.where(squares < self.max_square / 2, self.square_factor * squares, np.inf)


@dataclass(frozen=True)
class DistanceKernel(Prologue):
    """Centres and lifts whole vectors, so that their product gives minus half their squared distances."""

    stored: tuple[DType, DType]  # the types of A and B
    # Whether each entry is raised by its bound on rounding, so that no pair seems farther than it is.
    is_optimistic: bool = False

    @cached_property
    def traits(self) -> KernelTraits:
        # The centre is chosen from both panels together, so neither can stay on the device for another tile.
        # The sums are too short for emulated float64 to pay.
        return replace(self.gemm.traits, inspects_pairs=True, suits_emulation=False)

    def upload(self, side: Side) -> Upload:
        """Upload vectors as they are stored, so that their differences lose nothing."""
        dtype = self.stored[SIDES.index(side)]
        if is_exact(dtype) and dtype != np.uint8:
            # torch cannot gather wide unsigned integers, so they go as a signed type that holds them.
            dtype = np.result_type(dtype, np.int8)
        return Upload(dtype, parameter_rows=2)

    def inspect(self, panels: Sequence[Tensor]) -> list[PanelStatistics]:
        """Choose the tile's centre. Any point will do, and a median is near the vectors despite outliers."""
        for panel in panels:
            if panel.dtype in (torch.int64, torch.uint64) and scaling.largest(panel) >= 2**53:
                raise RangeError(
                    "an operand has integers of 2⁵³ or more, whose distances would not be exact: "
                    "subtract an offset from them, or convert them to float64"
                )
        depth = panels[0].shape[1]
        centre = torch.empty(depth, dtype=torch.float64)
        for along in bands(depth, _LONGEST_SUM):
            samples = [panel[:: ceil_div(len(panel), _SAMPLED_LINES), along].double() for panel in panels]
            centre[along] = torch.cat(samples).nanmedian(0).values.nan_to_num_(0, 0, 0)
        square_factor = -0.5 + (_BOUND_MARGIN * self.error(depth).entrywise if self.is_optimistic else 0)
        # This leaves room for the sum of two of the huge terms, of four times as much, that `prepare` gives
        # to vectors out of range.
        max_square = float(np.finfo(self.arithmetic.accumulator_dtype).max) / 16
        return [PanelStatistics(transform=Lifting(centre.numpy(), square_factor, max_square))] * len(panels)

    def prepare(
        self, panel: Panel, side: Side, lane: Processor, scratch: Arena, partner_lines: int | None = None
    ) -> Panel:
        """Centre and lift a panel, unless that has been done."""
        lifting = panel.statistics.transform
        if not isinstance(lifting, Lifting):
            return panel
        lines, depth = panel.values.shape
        lifted = scratch.take((lines, depth + 2), torch_dtype(self.arithmetic.panel_dtype))
        space = scratch.rest()
        squares = self._centre_into(lifted, panel, lane, space)
        is_out_of_range = torch.ge(squares, lifting.max_square, out=space.flat(lines, torch.bool))
        # A vector whose sums could overflow gets a huge positive term instead, so that all its pairs seem
        # near and are rescored.
        lifted.masked_fill_(is_out_of_range[:, None], 0)
        squares.mul_(lifting.square_factor).masked_fill_(is_out_of_range, 4 * lifting.max_square)
        # A's squares meet B's ones, and the other way round.
        own = SIDES.index(side)
        lifted[:, depth + own].copy_(squares)
        lifted[:, depth + 1 - own].fill_(1)
        return Panel(lifted, None, PanelStatistics())

    def _centre_into(self, lifted: Tensor, panel: Panel, lane: Processor, scratch: Arena) -> Tensor:
        """Write the centred vectors into the first columns of `lifted`, and return their squared norms."""
        assert panel.parameters is not None
        lines, depth = panel.values.shape
        # The centre's entries are entries of the data. The difference of two float32 numbers is rounded once
        # in either type, so float32 then loses nothing.
        is_single = self.arithmetic.accumulator_dtype == FLOAT32 and all(
            np.can_cast(stored, FLOAT32) for stored in self.stored
        )
        dtype = torch.float32 if is_single else torch.float64
        squares, band_squares = (scratch.flat(lines, dtype).zero_() for _ in range(2))
        centre = scratch.flat(depth, dtype).copy_(panel.parameters[0])
        entries = _band_entries(lines * depth, lane)
        memory = scratch.flat(8 * entries, torch.uint8)
        for rows, along in stored_bands(panel.values, entries):
            values = panel.values[rows, along]
            band = Arena(memory).take_like(values, dtype)
            torch.sub(values if values.dtype == dtype else band.copy_(values), centre[along], out=band)
            lifted[rows, along].copy_(band)
            squares[rows].add_(reduce_rows(torch.sum, band.mul_(band), band_squares[rows]))
        return squares

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        a = self.prepare(a, "a", engine.lane, scratch)
        b = self.prepare(b, "b", engine.lane, scratch)
        for along in bands(a.values.shape[1], _LONGEST_SUM):
            left, right = (panel._replace(values=panel.values[:, along]) for panel in (a, b))
            self.gemm.step(tile, left, right, accumulate or along.start > 0, engine, scratch.rest())

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        width = round_up(depth + 2, lane.traits.pitch)
        # Each vector has its lifted copy, and at most 32 bytes for its two squared norms and its mask.
        lifted = (rows + columns) * (width * self.arithmetic.panel_bytes + 32)
        # Each of the two panels has a band in float64. The centre is converted too.
        centring = 2 * 8 * _band_entries(max(rows, columns) * depth, lane) + 8 * depth
        padding = 8 * ALIGNMENT  # of the eight tensors that the two panels may take
        gemm = self.gemm.workspace_bytes(rows, min(width, _LONGEST_SUM), columns, lane)
        return gemm + lifted + centring + padding

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        centring = (rows + columns) * depth * _BYTES_MOVED / lane.traits.memory_rate
        return self.gemm.step_seconds(rows, depth + 2, columns, lane) + centring

    def error(self, depth: int) -> ErrorBound:
        # A term goes through one short sum, the sum of those, and the roundings of centring and lifting.
        return self.gemm.error(min(depth, _LONGEST_SUM) + depth // _LONGEST_SUM + 8)

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        return f"distances from {self.gemm.describe(rows, depth, columns, lane)}, recomputed where in doubt"


def _band_entries(entries: int, lane: Processor) -> int:
    """Return how many of a panel's entries are centred at a time."""
    small_beside_the_panel = entries // 8
    well_within_the_cache = lane.traits.cached_entries // 16
    enough_for_full_speed = lane.traits.piece_side**2
    return max(1, min(small_beside_the_panel, well_within_the_cache, enough_for_full_speed))
