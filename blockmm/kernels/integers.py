"""Exact integer products on floating-point or int8 units."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blockmm.dtypes import INT64, DType
from blockmm.errors import RangeError
from blockmm.kernels.base import Kernel, Panel, Survey, as_double, host_bands
from blockmm.kernels.engine import Engine
from blockmm.kernels.product import product_seconds
from blockmm.kernels.tensors import PIECE, Arena, bands, piece_entries
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT

_NORM_SLACK = 1 + 1e-9  # covers the rounding of a norm


@dataclass(frozen=True)
class ExactProduct(Kernel):
    """A panel's `peaks` bounds the norms of its lines, so no partial sum of a step exceeds their product.

    Floats hold whole numbers exactly up to 2²⁴ or 2⁵³; beyond that, operands are cut into limbs of fewer
    bits. int64 sums may wrap on the way, and are right because the total is shown to fit.
    """

    panel_dtype: DType
    accumulator_dtype = INT64
    largest_sum = 2.0**63

    @classmethod
    def of(cls, a: DType, b: DType) -> "ExactProduct":
        holds_both = np.result_type(a, b, np.int8)
        return cls(holds_both if holds_both.kind == "i" else INT64)

    @property
    def survey_passes(self) -> int:  # type: ignore[override]
        return 0 if self.panel_bytes == 1 else 3 * 8 // self.panel_bytes

    def unit(self, lane: Processor) -> str:
        return "float64"

    def _on_int8_units(self, depth: int, lane: Processor) -> bool:
        return self.panel_bytes == 1 and "int8" in lane.rates and depth < 1 << 17

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        lines = min(rows, PIECE) + min(columns, PIECE)
        panels = lines * depth * (1 if self._on_int8_units(depth, lane) else 16)
        library = Engine.scratch_bytes(rows, depth, columns, lane, "float32")
        return panels + 16 * piece_entries(rows, columns) + 6 * ALIGNMENT + library

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        unit = (
            "int8" if self._on_int8_units(depth, lane) else "float32" if self.panel_bytes == 1 else "float64"
        )
        return product_seconds(rows, depth + 128, columns, lane.rate(unit), lane)

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        return f"exact int64 sums of {self.panel_dtype} operands"

    def entrywise_error(self, depth: int) -> float:
        # The error is that of the float64 reference.
        return (depth + 4) * 2.0**-52

    def survey(self, panel: Tensor) -> Survey:
        if self.panel_bytes == 1:
            return Survey(peaks=128 * math.sqrt(panel.shape[1]))
        squares = torch.zeros(panel.shape[0], dtype=torch.float64)
        for lines, depth in host_bands(panel):
            squares[lines] += as_double(panel[lines, depth]).square_().sum(1)
        norm = math.sqrt(squares.max()) * _NORM_SLACK
        if panel.dtype == torch.uint64 and norm >= 2.0**63:
            raise RangeError("a uint64 operand is too large for an exact int64 product: pass dtype='float64'")
        return Survey(peaks=norm)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        if not accumulate:
            tile.zero_()
        depth = a.values.shape[1]
        a_norm, b_norm = float(a.survey.peaks), float(b.survey.peaks)
        if on_int8_units := self._on_int8_units(depth, engine.lane):
            operand, summed, a_limb, b_limb = torch.int8, torch.int32, 64, 64
        elif a_norm * b_norm <= 2**24:
            operand, summed, a_limb, b_limb = torch.float32, torch.float32, 64, 64
        else:
            operand = summed = torch.float64
            a_limb, b_limb = _limb_bits(a_norm, b_norm, depth)

        for columns in bands(tile.shape[1]):
            for b_shift, right, after_b in _limbs(b.values[columns], b_norm, b_limb, operand, scratch):
                for rows in bands(tile.shape[0]):
                    for a_shift, left, space in _limbs(a.values[rows], a_norm, a_limb, operand, after_b):
                        part = tile[rows, columns]
                        product = space.take(part.shape, summed)
                        wide = space.take(part.shape, torch.int64)
                        if on_int8_units:
                            torch._int_mm(_plain_strides(left), _plain_strides(right.T), out=product)
                        else:
                            engine.multiply(product, left, right.T, False, space)
                        if (shift := a_shift + b_shift) < 64:
                            part.add_(wide.copy_(product), alpha=1 << shift if shift < 63 else -(1 << 63))


def _plain_strides(matrix: Tensor) -> Tensor:
    """`_int_mm` is silently wrong for a single row or column whose strides are those of a transpose."""
    return matrix.reshape(-1).view(matrix.shape) if 1 in matrix.shape else matrix


def _bits(norm: float) -> int:
    return min(63, int(norm).bit_length())


def _limb_bits(a_norm: float, b_norm: float, depth: int) -> tuple[int, int]:
    """The widths with the fewest products of limbs, none of whose sums can pass 2⁵³."""
    if a_norm * b_norm <= 2**53:
        return 64, 64
    room = 53 - depth.bit_length()
    widths = ((width, room - width) for width in range(1, room))
    return min(
        widths, key=lambda pair: math.ceil(_bits(a_norm) / pair[0]) * math.ceil(_bits(b_norm) / pair[1])
    )


def _limbs(
    panel: Tensor, norm: float, width: int, dtype: torch.dtype, scratch: Arena
) -> Iterator[tuple[int, Tensor, Arena]]:
    """Each limb's shift and values, and the space beyond them. Only the top limb is signed."""
    shifts = range(0, max(1, _bits(norm)), width)
    for shift in shifts:
        space = scratch.rest()
        limb = space.take_like(panel, dtype)
        if len(shifts) == 1:
            yield 0, limb.copy_(panel), space
            continue
        bits = space.rest().take_like(panel, torch.int64).copy_(panel).bitwise_right_shift_(shift)
        if shift != shifts[-1]:
            bits.bitwise_and_((1 << width) - 1)
        yield shift, limb.copy_(bits), space
