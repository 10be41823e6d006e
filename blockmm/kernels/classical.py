"""The classical floating-point product, in full or reduced precision."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from blockmm.dtypes import DType, is_bfloat16, is_half, unit_roundoff
from blockmm.errors import RangeError
from blockmm.geometry import Side
from blockmm.kernels import scaling
from blockmm.kernels.base import Kernel, Panel, Survey
from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, bands, piece_entries
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT

# How far one operand may be moved. Tensor cores may truncate to tf32 instead of rounding.
OPERAND_ERROR = {"full": 0.0, "tf32": 2.0**-10, "bf16": 2.0**-8, "fp16": 2.0**-11}
_DEPTH_EDGE = 8  # reading and writing a tile costs as much as this much more depth
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def product_seconds(rows: int, depth: int, columns: int, rate: float, lane: Processor) -> float:
    edge = lane.traits.edge
    return 2 * (rows + edge) * (depth + _DEPTH_EDGE) * (columns + edge) / rate


@dataclass(frozen=True)
class Classical(Kernel):
    panel_dtype: DType
    accumulator_dtype: DType
    precision: str = "full"

    @property
    def preferred_depth(self) -> int:  # type: ignore[override]
        return 2048 if self.panel_bytes == 2 else 1024

    def unit(self, lane: Processor) -> str:
        if self.precision != "full":
            return self.precision
        if is_half(self.panel_dtype):
            # A CPU's own bf16 units would round the products, so halves are widened there.
            return "bf16" if is_bfloat16(self.panel_dtype) and lane.traits.sums_halves else "fp16"
        return "float32" if self.accumulator_dtype.char in "fF" else "float64"

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        return Engine.scratch_bytes(rows, depth, columns, lane, self.unit(lane))

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        real_products = 4 if self.accumulator_dtype.kind == "c" else 1
        return real_products * product_seconds(rows, depth, columns, lane.rate(self.unit(lane)), lane)

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        operands = "" if self.precision == "full" else f" sums of {self.precision} operands"
        return f"{self.accumulator_dtype}{operands}"

    def survey(self, panel: Tensor) -> Survey:
        if panel.dtype in (torch.float64, torch.complex128) and self.accumulator_dtype.char in "fF":
            # The quick pass settles nearly every panel. It cannot tell a finite value from Inf or NaN.
            may_overflow = not scaling.largest(panel) <= _LARGEST_FLOAT32
            if may_overflow and scaling.peaks(panel, finite=True)[0].max() > _LARGEST_FLOAT32:
                raise RangeError(
                    "an operand has values beyond the range of float32, in which this product is summed: "
                    "leave precision and dtype out"
                )
        return Survey()

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        engine.multiply(tile, a.values, b.values.T, accumulate, scratch)

    def entrywise_error(self, depth: int) -> float:
        # Tensor cores truncate their sums, and a complex product is four real ones.
        per_sum = (6 if self.accumulator_dtype.kind == "c" else 2) * unit_roundoff(self.accumulator_dtype)
        # Two operands, and the product that a CPU's bf16 units round.
        return math.expm1(min(700, (depth + 4) * per_sum + 3 * OPERAND_ERROR[self.precision]))


class ScaledFp16(Classical):
    """fp16, whose narrow range needs each line scaled where the values are large or small."""

    # Room above for Strassen's sums of four; below, for precision in the subnormal range.
    safe_peaks = 2.0**-8, 2.0**13
    survey_passes = scaling.LARGEST_PASSES

    def borrows(self, side: Side, dtype: DType) -> bool:
        return False

    def survey(self, panel: Tensor) -> Survey:
        low, high = self.safe_peaks
        if (peak := scaling.largest(panel)) <= high and scaling.weakest_line(panel) >= low:
            return Survey(peaks=peak)
        super().survey(panel)
        line_peaks, _ = scaling.peaks(panel, finite=True)
        scales = scaling.power_above(line_peaks).clamp_(2.0**-126, 2.0**127)
        return Survey(peaks=scales, line_scales=scales)

    def block_panel(self, block: Tensor, scratch: Arena) -> Panel:
        scaled, scales = scratch.take_like(block), scratch.flat(block.shape[1], block.dtype)
        torch.amax(torch.abs(block, out=scaled), 0, out=scales).clamp_(min=2.0**-126)
        return super().block_panel(torch.div(block, scales, out=scaled), scratch)._replace(line_scales=scales)

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        return (
            super().workspace_bytes(rows, depth, columns, lane)
            + 8 * piece_entries(rows, columns, lane)
            + 2 * ALIGNMENT
        )

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        if a.line_scales is None and b.line_scales is None:
            super().step(tile, a, b, accumulate, engine, scratch)
            return
        if not accumulate:
            tile.zero_()
        for rows in bands(tile.shape[0], engine.piece):
            for columns in bands(tile.shape[1], engine.piece):
                space, part = scratch.rest(), tile[rows, columns]
                term = space.take(part.shape, tile.dtype)
                super().step(term, a.lines(rows), b.lines(columns), False, engine, space)
                scaling.add_scaled(part, term, a.lines(rows), b.lines(columns), 1, engine.piece, space)

    def normwise_error(self, depth: int) -> float:
        # A subnormal is off by up to 2⁻²⁵, in a line whose peak is 2⁻⁸ or more.
        return depth * 2.0**-15
