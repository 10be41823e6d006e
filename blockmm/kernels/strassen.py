"""Strassen's seven products for eight, within one step of a resident tile."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blockmm.dtypes import DType, unit_roundoff
from blockmm.geometry import Side, ceil_div, round_up
from blockmm.kernels import scaling
from blockmm.kernels.base import Kernel, Panel, Survey
from blockmm.kernels.classical import OPERAND_ERROR, Classical, ScaledFp16
from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, bands, piece_entries
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT

Terms = tuple[tuple[int, int, int], ...]  # (sign, row half, column half)

# Each line: quadrants of A that are summed, those of B, and those of C to which their product is added.
_PRODUCTS: tuple[tuple[Terms, Terms, Terms], ...] = (
    (((1, 0, 0), (1, 1, 1)), ((1, 0, 0), (1, 1, 1)), ((1, 0, 0), (1, 1, 1))),
    (((1, 1, 0), (1, 1, 1)), ((1, 0, 0),), ((1, 1, 0), (-1, 1, 1))),
    (((1, 0, 0),), ((1, 0, 1), (-1, 1, 1)), ((1, 0, 1), (1, 1, 1))),
    (((1, 1, 1),), ((1, 1, 0), (-1, 0, 0)), ((1, 0, 0), (1, 1, 0))),
    (((1, 0, 0), (1, 0, 1)), ((1, 1, 1),), ((-1, 0, 0), (1, 0, 1))),
    (((1, 1, 0), (-1, 0, 0)), ((1, 0, 0), (1, 0, 1)), ((1, 1, 1),)),
    (((1, 0, 1), (-1, 1, 1)), ((1, 1, 0), (1, 1, 1)), ((1, 0, 0),)),
)
_EVEN_ENOUGH = 8  # lines within this factor of the largest need no scaling
_LARGEST_PADDING = 32  # that `_first_half` adds over two levels


@dataclass(frozen=True)
class Strassen(Kernel):
    classical: Classical
    strassen_levels: int
    preferred_depth = 8192
    survey_passes = scaling.LARGEST_PASSES
    stages_in_pairs = True

    def __post_init__(self) -> None:
        for shared in ("panel_dtype", "accumulator_dtype", "precision"):
            object.__setattr__(self, shared, getattr(self.classical, shared))

    def unit(self, lane: Processor) -> str:
        return self.classical.unit(lane)

    def borrows(self, side: Side, dtype: DType) -> bool:
        return False

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        total = self.classical.workspace_bytes(rows, depth, columns, lane)
        total += piece_entries(rows, columns, lane) * self.accumulator_bytes + ALIGNMENT
        for _ in range(self.strassen_levels):
            rows, depth, columns = (_first_half(side, lane) for side in (rows, depth, columns))
            total += (rows + columns) * depth * self.panel_bytes + rows * columns * self.accumulator_bytes
            total += 3 * ALIGNMENT
        return total

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        moved, products = 0, 1
        for _ in range(self.strassen_levels):
            rows, depth, columns = ceil_div(rows, 2), ceil_div(depth, 2), ceil_div(columns, 2)
            sums = (
                15 * (rows + columns) * depth * self.panel_bytes
                + 36 * rows * columns * self.accumulator_bytes
            )
            moved += products * sums
            products *= 7
        seconds = products * self.classical.step_seconds(rows, depth, columns, lane)
        return seconds + moved / lane.traits.memory_rate

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        sides = rows, depth, columns, lane
        gain = self.classical.step_seconds(*sides) / self.step_seconds(*sides)
        verdict = "should pay" if gain > 1.01 else "should not pay"
        return (
            f"{self.classical.describe(*sides)}, Strassen level {self.strassen_levels}, which {verdict} "
            f"({gain:.2f}× the classical rate)"
        )

    def survey_pair(self, a: Tensor, b: Tensor) -> tuple[Survey, Survey]:
        """Sums of quadrants mix lines, so lines must be finite and alike in size, or be made so."""
        limit = 2.0 ** (np.finfo(self.accumulator_dtype).maxexp // 2 - 14)
        low, high = (
            self.classical.safe_peaks if isinstance(self.classical, ScaledFp16) else (1 / limit, limit)
        )
        tops = scaling.largest(a), scaling.largest(b)
        if min(*a.shape, b.shape[0]) < 2 or not all(top <= limit for top in tops):
            return self.classical.survey_pair(a, b)
        if all(
            top <= high and min(map(scaling.weakest_line, (panel, panel.T))) >= max(low, top / _EVEN_ENOUGH)
            for panel, top in zip((a, b), tops, strict=True)
        ):
            return Survey(tops[0], suits_strassen=True), Survey(tops[1], suits_strassen=True)
        return _balance(a, b, limit) or self.classical.survey_pair(a, b)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        if a.survey.suits_strassen:
            _multiply(tile, a, b, accumulate, self.strassen_levels, engine, scratch)
        else:
            self.classical.step(tile, a, b, accumulate, engine, scratch)

    def entrywise_error(self, depth: int) -> float:
        return 4 * self.classical.entrywise_error(depth)

    def normwise_error(self, depth: int) -> float:
        # Errors grow twelvefold a level (Higham, Accuracy and Stability of Numerical Algorithms, ch. 23).
        inner = min(depth, ceil_div(depth, 2**self.strassen_levels) + _LARGEST_PADDING)
        sums = 2 * self.strassen_levels * max(unit_roundoff(self.panel_dtype), OPERAND_ERROR[self.precision])
        base = inner * (self.classical.entrywise_error(inner + 5) + sums) + self.classical.normwise_error(
            inner
        )
        return float(12**self.strassen_levels * base)


def _balance(a: Tensor, b: Tensor, limit: float) -> tuple[Survey, Survey] | None:
    """Scales that even out the depth between A and B, and then their lines. None if any could overflow."""
    a_depth, b_depth = (
        scaling.peaks(panel, scaling.peaks(panel)[0].reciprocal().nan_to_num_(posinf=0.0))[1]
        for panel in (a, b)
    )
    # Where either side is all zeros, both are dropped.
    matters = (a_depth > 0) & (b_depth > 0)
    ratio = scaling.power_above((b_depth / a_depth).sqrt_())
    surveys = []
    for panel, weights in ((a, ratio), (b, 1 / ratio)):
        depth_scales = torch.where(matters, weights, 0.0)
        line_scales = scaling.power_above(scaling.peaks(panel, None, depth_scales)[0])
        scales = torch.cat([depth_scales, line_scales])
        if not ((scales == 0) | ((scales >= 1 / limit) & (scales <= limit))).all():
            return None
        surveys.append(Survey(line_scales, line_scales, depth_scales, suits_strassen=True))
    return surveys[0], surveys[1]


def _first_half(length: int, lane: Processor) -> int:
    """Rounded up, so that the second half starts on the lane's pitch too."""
    return min(length, round_up(ceil_div(length, 2), lane.traits.pitch))


def _halves(length: int, lane: Processor) -> tuple[slice, slice]:
    middle = _first_half(length, lane)
    return slice(0, middle), slice(middle, length)


def _sum_of_quadrants(matrix: Tensor, terms: Terms, lane: Processor, scratch: Arena) -> Tensor:
    """Short quadrants count as padded with zeros."""
    rows, columns = _halves(matrix.shape[0], lane), _halves(matrix.shape[1], lane)
    full = matrix[rows[0], columns[0]]
    quadrants = [matrix[rows[row], columns[column]] for _, row, column in terms]
    are_full = all(quadrant.shape == full.shape for quadrant in quadrants)
    if are_full and len(terms) == 1:
        return quadrants[0]
    total = scratch.take_like(full)
    if are_full:
        return torch.add(*quadrants, alpha=terms[1][0], out=total)
    total.zero_()
    for (sign, _, _), quadrant in zip(terms, quadrants, strict=True):
        total[: quadrant.shape[0], : quadrant.shape[1]].add_(quadrant, alpha=sign)
    return total


def _multiply(
    out: Tensor, a: Panel, b: Panel, accumulate: bool, levels: int, engine: Engine, scratch: Arena
) -> None:
    if not levels:
        engine.multiply(out, a.values, b.values.T, accumulate, scratch)
        return
    if not accumulate:
        out.zero_()
    rows, columns = _halves(out.shape[0], engine.lane), _halves(out.shape[1], engine.lane)
    is_scaled = a.line_scales is not None
    for a_terms, b_terms, out_terms in _PRODUCTS:
        space = scratch.rest()
        left = Panel(_sum_of_quadrants(a.values, a_terms, engine.lane, space), None, a.survey)
        right = Panel(_sum_of_quadrants(b.values.T, b_terms, engine.lane, space).T, None, b.survey)
        shape = left.values.shape[0], right.values.shape[0]
        targets = [out[rows[row], columns[column]] for _, row, column in out_terms]
        if len(targets) == 1 and targets[0].shape == shape and not is_scaled:
            _multiply(targets[0], left, right, True, levels - 1, engine, space)
            continue
        product = space.take(shape, out.dtype)
        _multiply(product, left, right, False, levels - 1, engine, space)
        # On a CPU, a band of the product is still in the cache when its second quadrant wants it.
        for band in bands(shape[0], ceil_div(engine.lane.traits.cached_entries, shape[1])):
            for (sign, row, column), target in zip(out_terms, targets, strict=True):
                part = target[band]
                term = product[band][: part.shape[0], : part.shape[1]]
                scaling.add_scaled(
                    part,
                    term,
                    a.lines(rows[row]).lines(band),
                    b.lines(columns[column]),
                    sign,
                    engine.piece,
                    space,
                )
