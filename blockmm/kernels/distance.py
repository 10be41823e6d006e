"""Euclidean distances from one product: [a, −‖a‖²/2, 1] · [b, 1, −‖b‖²/2] = −‖a − b‖²/2.

That cancels for near vectors, so they are centred first, and forms recompute what is in doubt from `Pairs`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blockmm.errors import RangeError
from blockmm.kernels import scaling
from blockmm.kernels.base import Panel, Survey, stored_bands
from blockmm.kernels.engine import Engine
from blockmm.kernels.gemm import FloatGemm
from blockmm.kernels.tensors import Arena, bands, reduce_rows
from blockmm.matrix.mean_and_scale import MeanAndScale
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, DType, is_exact
from blockmm.util.geometry import SIDES, Side, ceil_div, round_up

_LONGEST_SUM = 2048  # the bound on rounding grows with it, and with that the entries in doubt
_SAMPLED_LINES = 8  # of each panel, for the centre
_BYTES_MOVED = 40  # for each entry that is centred


@dataclass(frozen=True)
class Distance(FloatGemm):
    stored: tuple[DType, DType] = (FLOAT32, FLOAT32)  # of A and B
    # Whether each entry is moved by its bound on rounding, so that no pair seems farther than it is.
    is_optimistic: bool = False

    stages_in_pairs = True

    def has_terms(self, side: Side) -> bool:
        return True

    def upload_dtype(self, side: Side) -> DType:
        """As stored, so that differences lose nothing. torch gathers no wide unsigned integers."""
        dtype = self.stored[SIDES.index(side)]
        return np.result_type(dtype, np.int8) if is_exact(dtype) and dtype != np.uint8 else dtype

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        width = round_up(depth + 2, lane.traits.pitch)
        lifted = (rows + columns) * (width * self.panel_bytes + 32)
        centring = 16 * _band_entries(max(rows, columns) * depth, lane) + 8 * depth + 8 * ALIGNMENT
        return super().workspace_bytes(rows, min(width, _LONGEST_SUM), columns, lane) + lifted + centring

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        centring = (rows + columns) * depth * _BYTES_MOVED / lane.traits.memory_rate
        return super().step_seconds(rows, depth + 2, columns, lane) + centring

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        return f"distances from {super().describe(rows, depth, columns, lane)}, recomputed where in doubt"

    def emulated(self) -> None:
        """Its sums are too short for that to pay."""

    def entrywise_error(self, depth: int) -> float:
        return super().entrywise_error(min(depth, _LONGEST_SUM) + depth // _LONGEST_SUM + 8)

    def survey_pair(self, a: Tensor, b: Tensor) -> tuple[Survey, Survey]:
        """Any point will do as a tile's centre. A median is near its vectors, whatever outliers they have."""
        if any(
            panel.dtype in (torch.int64, torch.uint64) and scaling.largest(panel) >= 2**53 for panel in (a, b)
        ):
            raise RangeError(
                "an operand has integers of 2⁵³ or more, whose distances would not be exact: "
                "subtract an offset from them, or convert them to float64"
            )
        centre = torch.empty(1, a.shape[1], dtype=torch.float64)
        for along in bands(a.shape[1], _LONGEST_SUM):
            lines = (panel[:: ceil_div(len(panel), _SAMPLED_LINES), along].double() for panel in (a, b))
            centre[0, along] = torch.cat([*lines]).nanmedian(0).values.nan_to_num_(0, 0, 0)
        survey = Survey(terms=MeanAndScale(centre.numpy(), np.ones(centre.shape), None, 0.0), is_centred=True)
        return survey, survey

    def _share(self, depth: int) -> float:
        """Of a squared norm, that is added to its line's entries."""
        return -0.5 + (1.01 * self.entrywise_error(depth) if self.is_optimistic else 0)

    @property
    def _largest_square(self) -> float:
        return float(np.finfo(self.accumulator_dtype).max) / 16

    def line_offsets(self, lines: Array) -> Array:
        squares = np.einsum("ik,ik->i", lines, lines)
        return np.where(squares < self._largest_square / 2, self._share(lines.shape[1]) * squares, np.inf)

    def prepared(self, a: Panel, b: Panel, lane: Processor, scratch: Arena) -> tuple[Panel, Panel]:
        return self._lifted(a, 0, lane, scratch), self._lifted(b, 1, lane, scratch)

    def _lifted(self, panel: Panel, side: int, lane: Processor, scratch: Arena) -> Panel:
        assert panel.terms is not None
        (lines, depth), centre = panel.values.shape, panel.terms[0]
        lifted = scratch.take((lines, depth + 2), torch_dtype(self.panel_dtype))
        space = scratch.rest()
        # A difference of two float32 numbers is rounded once either way.
        is_single = self.accumulator_dtype == FLOAT32 and all(
            np.can_cast(each, FLOAT32) for each in self.stored
        )
        dtype = torch.float32 if is_single else torch.float64
        squares, part_squares = (space.flat(lines, dtype).zero_() for _ in range(2))
        centre = space.flat(depth, dtype).copy_(centre)
        memory = space.flat(8 * (entries := _band_entries(lines * depth, lane)), torch.uint8)
        for rows, along in stored_bands(panel.values, entries):
            values = panel.values[rows, along]
            band = Arena(memory).take_like(values, dtype)
            torch.sub(values if values.dtype == dtype else band.copy_(values), centre[along], out=band)
            lifted[rows, along].copy_(band)
            squares[rows].add_(reduce_rows(torch.sum, band.mul_(band), part_squares[rows]))
        # A vector whose square is out of range seems near to all, so that its distances are recomputed.
        is_wild = torch.ge(squares, self._largest_square, out=space.flat(lines, torch.bool))
        lifted.masked_fill_(is_wild[:, None], 0)
        squares.mul_(self._share(depth)).masked_fill_(is_wild, 4 * self._largest_square)
        lifted[:, depth + side].copy_(squares)
        lifted[:, depth + 1 - side].fill_(1)
        return Panel(lifted, None, Survey())

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        for along in bands(a.values.shape[1], _LONGEST_SUM):
            left, right = a.values[:, along], b.values[:, along]
            engine.multiply(tile, left, right.T, accumulate or along.start > 0, scratch.rest())


def _band_entries(entries: int, lane: Processor) -> int:
    return max(1, min(entries // 8, lane.traits.cached_entries // 16, lane.traits.piece**2))


def summed_type(stored: tuple[DType, DType], result: DType, only_ranks: bool) -> DType:
    """Sums that only pick the pairs to recompute need be no finer than the data."""
    is_narrow = all(dtype.itemsize <= (2 if is_exact(dtype) else 4) for dtype in stored)
    return FLOAT32 if result == FLOAT32 or (only_ranks and is_narrow) else FLOAT64
