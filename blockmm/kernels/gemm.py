"""The floating-point product, in any precision and on any engine."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from blockmm.errors import RangeError
from blockmm.kernels import scaling
from blockmm.kernels.base import Kernel, Panel, Survey
from blockmm.kernels.emulation import Emulation
from blockmm.kernels.engine import NO_HOOKS, REDUCED_UNITS, Engine, Hooks
from blockmm.kernels.strassen import ERROR_GROWTH, SPREAD, Strassen
from blockmm.kernels.tensors import Arena, bands, piece_entries, reduce_rows
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.dtypes import FLOAT32, FLOAT64, DType, is_bfloat16, is_half, unit_roundoff
from blockmm.util.geometry import Side, ceil_div

EMULATED = "fp64-emulated"
# How far one operand may be moved. Tensor cores may truncate to tf32 instead of rounding.
OPERAND_ERROR = {"full": 0.0, EMULATED: 0.0, "tf32": 2.0**-10, "bf16": 2.0**-8, "fp16": 2.0**-11}
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
_WORTHWHILE = 1.01


def summed_in(precision: str) -> DType:
    """Of any precision but the full one, which follows the operands."""
    return FLOAT64 if precision == EMULATED else FLOAT32


@dataclass(frozen=True)
class FloatGemm(Kernel):
    panel_dtype: DType
    accumulator_dtype: DType
    precision: str = "full"
    strassen_levels: int = field(default=0, kw_only=True)

    @property
    def preferred_depth(self) -> int:  # type: ignore[override]
        if self.precision == EMULATED or self.strassen_levels:
            return 16384  # their passes over the tile come once a step
        return 2048 if self.panel_bytes == 2 else 1024

    @property
    def diagonal_bands(self) -> int:  # type: ignore[override]
        """Each band costs the fast engines their passes over a whole panel."""
        return 4 if self.precision == EMULATED or self.strassen_levels else Kernel.diagonal_bands

    def unit(self, lane: Processor) -> str:
        if self.precision in REDUCED_UNITS:
            return self.precision
        if self.precision == EMULATED and "int8" in lane.rates:
            return "int8"
        if is_half(self.panel_dtype):
            # A CPU's own bf16 units would round the products, so halves are widened there.
            return "bf16" if is_bfloat16(self.panel_dtype) and lane.traits.sums_halves else "fp16"
        return "float32" if self.accumulator_dtype.char in "fF" else "float64"

    def engine(self, lane: Processor, hooks: Hooks = NO_HOOKS) -> Engine:
        engine = super().engine(lane, hooks)
        if self.precision == EMULATED:
            engine = Emulation(lane, "float64", hooks)
        if self.strassen_levels:
            return Strassen(engine, self.strassen_levels, self.panel_bytes, self.accumulator_bytes)
        return engine

    def emulated(self) -> Kernel | None:
        is_native = (self.precision, self.accumulator_dtype) == ("full", FLOAT64)
        return replace(self, precision=EMULATED) if is_native else None

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        return self.engine(lane).scratch_bytes(rows, depth, columns)

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        return self.engine(lane).seconds(rows, depth, columns)

    def _gain(self, rows: int, depth: int, columns: int, lane: Processor, **without: Any) -> float:
        sides = rows, depth, columns, lane
        return replace(self, **without).step_seconds(*sides) / self.step_seconds(*sides)

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        def judged(name: str, other: str, **without: Any) -> str:
            gain = self._gain(rows, depth, columns, lane, **without)
            verdict = "should pay" if gain > _WORTHWHILE else "should not pay"
            return f", {name}, which {verdict} ({gain:.2f}× the {other} rate)"

        text = f"{self.accumulator_dtype}"
        if self.precision in REDUCED_UNITS:
            text += f" sums of {self.precision} operands"
        if self.precision == EMULATED:
            text += (
                judged("emulated on int8 units", "native", precision="full")
                if "int8" in lane.rates
                else ", native"
            )
        if self.strassen_levels:
            text += judged(f"Strassen level {self.strassen_levels}", "classical", strassen_levels=0)
        return text

    def verdict(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        if self.precision in REDUCED_UNITS and self.precision not in lane.rates:
            return f"has no {self.precision} units: its operands are rounded so, for no gain in speed"
        if self.precision != EMULATED:
            return ""
        if "int8" not in lane.rates:
            return "has no int8 units, and multiplies float64 natively"
        if self._gain(rows, depth, columns, lane, precision="full") < 1:
            return f"is faster at this in native float64: leave precision {EMULATED!r} out"
        return ""

    def survey(self, panel: Tensor) -> Survey:
        if panel.dtype in (torch.float64, torch.complex128) and self.accumulator_dtype.char in "fF":
            # The quick pass settles nearly every panel. It cannot tell a finite value from Inf or NaN.
            may_overflow = not scaling.largest(panel) <= _LARGEST_FLOAT32
            if may_overflow and scaling.finite_peaks(panel).max() > _LARGEST_FLOAT32:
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
        return self._classical_error(depth) * (4 if self.strassen_levels else 1)

    def normwise_error(self, depth: int) -> float:
        if not (levels := self.strassen_levels):
            return self._underflow_error(depth)
        leaf = ceil_div(depth, 2**levels)
        sums = 6 * levels * max(unit_roundoff(self.panel_dtype), OPERAND_ERROR[self.precision])
        error = leaf * (self._classical_error(leaf + 6) + sums) + self._underflow_error(leaf)
        return float(ERROR_GROWTH**levels * SPREAD**2 * error)

    def _underflow_error(self, depth: int) -> float:
        return 0.0

    def _classical_error(self, depth: int) -> float:
        # Tensor cores truncate their sums, and a complex product is four real ones.
        per_sum = (6 if self.accumulator_dtype.kind == "c" else 2) * unit_roundoff(self.accumulator_dtype)
        # Two operands, and the product that a CPU's bf16 units round.
        return math.expm1(min(700, (depth + 4) * per_sum + 3 * OPERAND_ERROR[self.precision]))


class ScaledFp16(FloatGemm):
    """fp16, whose narrow range needs each line scaled where the values are large or small."""

    # With room below for precision in the subnormal range.
    safe_peaks = 2.0**-8, 2.0**13
    survey_passes = scaling.LARGEST_PASSES

    def borrows(self, side: Side, dtype: DType) -> bool:
        return False

    def survey(self, panel: Tensor) -> Survey:
        low, high = self.safe_peaks
        if (peak := scaling.largest(panel)) <= high and scaling.weakest_line(panel) >= low:
            return Survey(peaks=peak)
        super().survey(panel)
        scales = scaling.power_above(scaling.finite_peaks(panel)).clamp_(2.0**-126, 2.0**127)
        return Survey(peaks=scales, line_scales=scales)

    def block_panel(self, block: Tensor, scratch: Arena) -> Panel:
        scaled, scales = scratch.take_like(block), scratch.flat(block.shape[1], block.dtype)
        reduce_rows(torch.amax, torch.abs(block, out=scaled).T, scales).clamp_(min=2.0**-126)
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
                scaling.add_scaled(part, term, a.lines(rows), b.lines(columns), space)

    def _underflow_error(self, depth: int) -> float:
        # A subnormal is off by up to 2⁻²⁵, in a line whose peak is 2⁻⁸ or more.
        return depth * 2.0**-15
