"""The floating-point product, in any precision and on any engine.

A *step* adds the product of two *panels* to a *tile* of sums. A panel holds rows of A or columns of B, its
*lines*, over a stretch of the summed dimension, whose length is the *depth*. A line's *peak* is its largest
magnitude. A *lane* is one pipeline on one device, whose `rates` name the arithmetic for which it has fast
units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from blockmm.errors import RangeError
from blockmm.kernels import scaling
from blockmm.kernels.base import Arithmetic, ErrorBound, Kernel
from blockmm.kernels.emulation import Emulation
from blockmm.kernels.engine import NO_HOOKS, REDUCED_UNITS, Engine, Hooks
from blockmm.kernels.panels import Panel, PanelStatistics
from blockmm.kernels.strassen import ERROR_GROWTH_PER_LEVEL, MAX_PEAK_RATIO, Strassen
from blockmm.kernels.tensors import Arena, bands, piece_entries
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.planning.problem import KernelTraits
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    bfloat16,
    is_bfloat16,
    is_half,
    unit_roundoff,
)
from blockmm.util.geometry import Side, ceil_div

EMULATED = "fp64-emulated"
# The relative error with which each precision takes an operand. Tensor cores may truncate to tf32.
OPERAND_ERROR = {"full": 0.0, EMULATED: 0.0, "tf32": 2.0**-10, "bf16": 2.0**-8, "fp16": 2.0**-11}

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
_MIN_WORTHWHILE_SPEEDUP = 1.01
# fp16 takes lines unscaled if their peaks lie in this range, which leaves room above its subnormals.
_MIN_SAFE_FP16_PEAK = 2.0**-8
_MAX_SAFE_FP16_PEAK = 2.0**13


def summed_in(precision: str) -> DType:
    """Return the type of the sums in any precision but the full one, where it follows the operands."""
    return FLOAT64 if precision == EMULATED else FLOAT32


def arithmetic_in(precision: str) -> Arithmetic:
    """Return the arithmetic of any precision but the full one."""
    if precision == "bf16":
        return Arithmetic(bfloat16(), FLOAT32, precision)
    if precision == "fp16":
        return Arithmetic(FLOAT16, FLOAT32, precision)
    return Arithmetic(summed_in(precision), summed_in(precision), precision)


def float_gemm(arithmetic: Arithmetic) -> "FloatGemm":
    """Return the kernel that multiplies in a floating-point arithmetic."""
    return ScaledFp16(arithmetic) if arithmetic.precision == "fp16" else FloatGemm(arithmetic)


@dataclass(frozen=True)
class FloatGemm(Kernel):
    """The product of two floating-point panels. Its engine is a library, or Strassen or emulation on one."""

    _arithmetic: Arithmetic

    @property
    def arithmetic(self) -> Arithmetic:
        return self._arithmetic

    @cached_property
    def traits(self) -> KernelTraits:
        arithmetic = self.arithmetic
        if arithmetic.precision == EMULATED or arithmetic.strassen_levels:
            # These engines pass over the tile once a step, so they prefer deep steps. They also pass over a
            # whole panel for each band into which a tile on a symmetric product's diagonal is cut, so they
            # prefer few bands.
            products = 7**arithmetic.strassen_levels
            return KernelTraits(preferred_depth=16384, diagonal_bands=4, products_per_step=products)
        # The depths are heuristics. `shows_rate` lets a run's time correct the device's measured rate.
        return KernelTraits(preferred_depth=2048 if arithmetic.panel_bytes == 2 else 1024, shows_rate=True)

    def unit(self, lane: Processor) -> str:
        arithmetic = self.arithmetic
        if arithmetic.precision in REDUCED_UNITS:
            return arithmetic.precision
        if arithmetic.precision == EMULATED and "int8" in lane.rates:
            return "int8"
        if is_half(arithmetic.panel_dtype):
            # A CPU's own bf16 units would round the products, so halves are widened there.
            # Naming "fp16", a unit that no CPU is credited with, makes the engine do that.
            return (
                "bf16"
                if is_bfloat16(arithmetic.panel_dtype) and lane.traits.sums_16bit_in_float32
                else "fp16"
            )
        return "float32" if self._sums_in_single_precision else "float64"

    @property
    def _sums_in_single_precision(self) -> bool:
        return self.arithmetic.accumulator_dtype.char in "fF"  # float32 or complex64

    def engine(self, lane: Processor, hooks: Hooks = NO_HOOKS) -> Engine:
        arithmetic = self.arithmetic
        if arithmetic.precision == EMULATED:
            engine: Engine = Emulation(lane, "float64", hooks)
        else:
            engine = super().engine(lane, hooks)
        if levels := arithmetic.strassen_levels:
            return Strassen(engine, levels, arithmetic.panel_bytes, arithmetic.accumulator_bytes)
        return engine

    def inspect(self, panels: Sequence[Tensor]) -> list[PanelStatistics]:
        return [self._inspect_panel(panel) for panel in panels]

    def _inspect_panel(self, panel: Tensor) -> PanelStatistics:
        self._require_in_range(panel)
        return PanelStatistics()

    def _require_in_range(self, panel: Tensor) -> None:
        """Refuse finite float64 values that would become infinite in float32."""
        if panel.dtype not in (torch.float64, torch.complex128) or not self._sums_in_single_precision:
            return
        # The quick pass settles nearly every panel. It cannot tell a finite value from Inf or NaN.
        may_overflow = not scaling.largest(panel) <= _LARGEST_FLOAT32
        if may_overflow and scaling.finite_peaks(panel).max() > _LARGEST_FLOAT32:
            raise RangeError(
                "an operand has values beyond the range of float32, in which this product is summed: "
                "leave precision and dtype out"
            )

    def prepare(
        self, panel: Panel, side: Side, lane: Processor, scratch: Arena, partner_lines: int | None = None
    ) -> Panel:
        """Convert a panel that was kept on the device in its stored type to the type that is multiplied."""
        dtype = torch_dtype(self.arithmetic.panel_dtype)
        if panel.values.dtype == dtype:
            return panel
        return panel._replace(values=scratch.take_like(panel.values, dtype).copy_(panel.values))

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        engine.multiply(tile, a.values, b.values.T, accumulate, scratch)

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        return self.engine(lane).scratch_bytes(rows, depth, columns)

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        return self.engine(lane).seconds(rows, depth, columns)

    def error(self, depth: int) -> ErrorBound:
        arithmetic = self.arithmetic
        levels = arithmetic.strassen_levels
        if not levels:
            return ErrorBound(self._classical_error(depth), self._underflow_error(depth))
        # Strassen's error is that of its smallest products, and of the sums of panels that feed them. It is
        # normwise, since a line is mixed with others, whose peaks may be `MAX_PEAK_RATIO` times its own.
        # The sixes and the four below are allowances for Strassen's additions of operands and of results.
        leaf_depth = ceil_div(depth, 2**levels)
        operand_error = max(unit_roundoff(arithmetic.panel_dtype), OPERAND_ERROR[arithmetic.precision])
        term_error = self._classical_error(leaf_depth + 6) + 6 * levels * operand_error
        leaf_error = leaf_depth * term_error + self._underflow_error(leaf_depth)
        normwise = float(ERROR_GROWTH_PER_LEVEL**levels * MAX_PEAK_RATIO**2 * leaf_error)
        return ErrorBound(4 * self._classical_error(depth), normwise)

    def _classical_error(self, depth: int) -> float:
        """Return the entrywise bound of an ordinary dot product."""
        summed = self.arithmetic.accumulator_dtype
        # Tensor cores truncate their sums, and a complex product is four real ones.
        # So each addition is allowed two roundoffs, or six if it is complex. The four further terms below are
        # a margin.
        per_sum = (6 if summed.kind == "c" else 2) * unit_roundoff(summed)
        # Both operands are rounded, and a CPU's bf16 units round the product too.
        rounding = 3 * OPERAND_ERROR[self.arithmetic.precision]
        # n roundings of at most u each give (1 + u)ⁿ − 1 ≤ exp(n u) − 1. The limit keeps that finite.
        return math.expm1(min(700, (depth + 4) * per_sum + rounding))

    def _underflow_error(self, depth: int) -> float:
        """Return the normwise bound on what is lost because operands are too small for their type."""
        return 0.0

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        arithmetic = self.arithmetic

        def compared(method: str, baseline_name: str, baseline: Arithmetic) -> str:
            """Say whether a method is predicted to beat the same product without it."""
            sides = rows, depth, columns, lane
            speedup = float_gemm(baseline).step_seconds(*sides) / self.step_seconds(*sides)
            verdict = "should pay" if speedup > _MIN_WORTHWHILE_SPEEDUP else "should not pay"
            return f", {method}, which {verdict} ({speedup:.2f}× the {baseline_name} rate)"

        text = f"{arithmetic.accumulator_dtype}"
        if arithmetic.precision in REDUCED_UNITS:
            text += f" sums of {arithmetic.precision} operands"
        elif arithmetic.precision == EMULATED and "int8" in lane.rates:
            text += compared("emulated on int8 units", "native", replace(arithmetic, precision="full"))
        elif arithmetic.precision == EMULATED:
            text += ", native"
        if levels := arithmetic.strassen_levels:
            text += compared(f"Strassen level {levels}", "classical", replace(arithmetic, strassen_levels=0))
        return text


class ScaledFp16(FloatGemm):
    """The product in fp16, whose narrow range needs each line scaled where its values are large or small."""

    @cached_property
    def traits(self) -> KernelTraits:
        plain = FloatGemm(self.arithmetic).traits
        return replace(plain, inspection_passes=scaling.LARGEST_PASSES, scales_lines=True)

    def _inspect_panel(self, panel: Tensor) -> PanelStatistics:
        """Give every line a scale, unless a quick look shows that all of them suit fp16 as they are."""
        peak = scaling.largest(panel)
        if peak <= _MAX_SAFE_FP16_PEAK and scaling.lower_bound_on_peaks(panel) >= _MIN_SAFE_FP16_PEAK:
            return PanelStatistics(peaks=peak)
        self._require_in_range(panel)
        # The scales are kept within the normal numbers of float32, in which they are multiplied back.
        scales = scaling.round_up_to_powers_of_two(scaling.finite_peaks(panel)).clamp_(2.0**-126, 2.0**127)
        return PanelStatistics(peaks=scales, line_scales=scales)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        if a.line_scales is None and b.line_scales is None:
            super().step(tile, a, b, accumulate, engine, scratch)
            return
        if not accumulate:
            tile.zero_()
        # Each step has its own scales, so its product is scaled back before it joins the tile's sums.
        for rows in bands(tile.shape[0], engine.piece_side):
            for columns in bands(tile.shape[1], engine.piece_side):
                temporaries = scratch.rest()
                part = tile[rows, columns]
                term = temporaries.take(part.shape, tile.dtype)
                super().step(term, a.lines(rows), b.lines(columns), False, engine, temporaries)
                scaling.add_scaled(part, term, a.lines(rows), b.lines(columns), temporaries)

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        # A piece of the unscaled product, and the factors that scale it back.
        scaling_bytes = 8 * piece_entries(rows, columns, lane) + 2 * ALIGNMENT
        return super().workspace_bytes(rows, depth, columns, lane) + scaling_bytes

    def _underflow_error(self, depth: int) -> float:
        # A subnormal is off by up to 2⁻²⁵, in a line whose peak is 2⁻⁸ or more. That is 2⁻¹⁷ of the peak in
        # each of the two operands, and twice their sum is allowed for each term.
        return depth * 2.0**-15
