"""Seven products for eight, in Winograd's form, on top of another engine.

The products accumulate in the tile's own quadrants and one more, over all of a step's depth. So the deeper
the step that memory allows, the more seldom they are combined.
"""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from blockmm.devices.base import read_back
from blockmm.kernels.balance import (
    Balanced,
    balance,
    band_lines,
    peaks_of,
    round_down_to_powers,
    vector_bytes,
)
from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, bands, even_bands
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.geometry import ceil_div, round_up

SPREAD = 8  # lines are mixed as they are only if each reaches this share of the panel's largest value
ERROR_GROWTH = 18  # for each level, at worst (Higham, Accuracy and Stability of Numerical Algorithms, ch. 23)
_GLANCE = 128
# Passes over a quadrant: four sums of each operand; and six additions to the result.
_OPERAND_PASSES, _RESULT_PASSES = 12, 18
_SURVEY_PASSES = 2

Multiply = Callable[[Tensor, Tensor, Tensor, bool, Arena], None]


class Strassen(Engine):
    def __init__(self, leaves: Engine, levels: int, panel_bytes: int, sum_bytes: int) -> None:
        super().__init__(leaves.lane, leaves.unit, leaves.hooks)
        self._leaves, self._levels = leaves, levels
        self._panel_bytes, self._sum_bytes = panel_bytes, sum_bytes
        # Every quadrant starts on the lane's pitch.
        self._granule = ceil_div(leaves.lane.traits.pitch, panel_bytes)

    def _levels_for(self, *sides: int) -> int:
        return min(self._levels, max(1, min(sides) // self._granule).bit_length() - 1)

    def scratch_bytes(self, rows: int, depth: int, columns: int) -> int:
        """That of the balanced path, whose halves are as large as the quadrants of the plain one."""
        total, sides = self._leaves.scratch_bytes(rows, depth, columns), (rows, depth, columns)
        total += vector_bytes(*sides) + 2 * ALIGNMENT
        total += (
            (band_lines(max(rows, columns), depth, self.lane) + self.lane.traits.pitch)
            * depth
            * self._sum_bytes
        )
        for _ in range(self._levels + 1):
            rows, depth, columns = (
                round_up(ceil_div(side, 2), self.lane.traits.pitch) for side in (rows, depth, columns)
            )
            total += self._quadrant_bytes(rows, depth, columns, 1, 1) + 3 * ALIGNMENT
        return total

    def _quadrant_bytes(self, rows: int, depth: int, columns: int, of_operands: int, of_result: int) -> int:
        return (
            of_operands * (rows + columns) * depth * self._panel_bytes
            + of_result * rows * columns * self._sum_bytes
        )

    def seconds(self, rows: int, depth: int, columns: int) -> float:
        """Of data that needs no balancing."""
        moved, products = self._quadrant_bytes(rows, depth, columns, _SURVEY_PASSES, 0), 1
        for _ in range(self._levels_for(rows, depth, columns)):
            rows, depth, columns = ceil_div(rows, 2), ceil_div(depth, 2), ceil_div(columns, 2)
            moved += products * self._quadrant_bytes(rows, depth, columns, _OPERAND_PASSES, _RESULT_PASSES)
            products *= 7
        return products * self._leaves.seconds(rows, depth, columns) + moved / self.lane.traits.memory_rate

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        method = self._method((a, b.T), out.dtype.to_real(), scratch.rest())
        self.hooks.tally("strassen_steps" if method else "classical_steps")
        with self._leaves.interleaving():
            (method or self._leaves.multiply)(out, a, b, accumulate, scratch)

    def _method(self, panels: tuple[Tensor, Tensor], real: torch.dtype, scratch: Arena) -> Multiply | None:
        """Sums of quadrants mix lines, so lines must be finite and alike in size, or be made so."""
        if not (levels := self._levels_for(len(panels[1]), *panels[0].shape)):
            return None
        ranges, limit = self._ranges(panels, real, scratch.rest()), _limit(real)
        if not all(top <= limit for _, top in ranges):
            return None
        # Each level adds up four quadrants.
        largest = torch.finfo(panels[0].dtype).max / 4**levels
        if all(top <= min(largest, SPREAD * weakest) for weakest, top in ranges):
            return self._multiply_ragged
        with self._leaves.interleaving():
            least = [_least_peak(side, real, scratch.rest()) for each in panels for side in (each, each.T)]
        return self._multiply_balanced if all(peak >= 1 / limit for peak in read_back(*least)) else None

    def _ranges(
        self, panels: tuple[Tensor, ...], real: torch.dtype, scratch: Arena
    ) -> list[tuple[float, float]]:
        """For each panel, a value that every line and every depth reach, and the largest."""
        found = []
        with self._leaves.interleaving():
            for panel in panels:
                stored = panel if panel.stride(1) == 1 else panel.T
                glances = [peaks_of(side[:, :_GLANCE], real, scratch).amin() for side in (panel, panel.T)]
                found += [torch.minimum(*glances), peaks_of(stored, real, scratch).amax()]
        values = read_back(*found)
        return list(zip(values[::2], values[1::2], strict=True))

    def _multiply_balanced(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        """Half by half, since the panels are not ours to change, and whole copies would double the memory."""
        left, right = balance(a, b.T, out.dtype, _limit(out.dtype.to_real()), self.lane, scratch)
        down, deep, across = (
            [*even_bands(side, round_up(ceil_div(side, 2), self._granule), self._granule)]
            for side in (*a.shape, b.shape[1])
        )
        for along, columns in product(deep, across):
            after_b = scratch.rest()
            theirs, column_scales = self._evened(right.lines(columns).along(along), out.dtype, after_b)
            for rows in down:
                space, part = after_b.rest(), out[rows, columns]
                ours, row_scales = self._evened(left.lines(rows).along(along), out.dtype, space)
                term = space.take(part.shape, out.dtype)
                self._multiply_ragged(term, ours, theirs.T, False, space)
                if accumulate or along.start:
                    part.addcmul_(term.mul_(row_scales[:, None]), column_scales)
                else:
                    torch.mul(term.mul_(row_scales[:, None]), column_scales, out=part)

    def _evened(self, panel: Balanced, wide: torch.dtype, scratch: Arena) -> tuple[Tensor, Tensor]:
        """A copy whose lines all peak between 1 and 2, and their scales: 0 for zeros, which so stay exact."""
        copy, scales = scratch.take_like(panel.values), scratch.take_like(panel.units)
        for lines in bands(len(copy), band_lines(len(copy), copy.shape[1], self.lane)):
            space = scratch.rest()
            band = panel.lines(lines).fill(
                copy[lines] if copy.dtype == wide else space.take_like(copy[lines], wide)
            )
            peaks = peaks_of(band, scales.dtype, space)
            torch.sign(peaks, out=scales[lines]).mul_(round_down_to_powers(peaks))
            copy[lines].copy_(band.div_(peaks[:, None]))
        return copy, scales.mul_(panel.units)

    def _multiply_ragged(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        """The few lines and depths beyond sides that halve evenly are multiplied classically."""
        levels = self._levels_for(*out.shape, a.shape[1])
        m, k, n = (
            side - side % (self._granule << levels) if levels else side for side in (*a.shape, b.shape[1])
        )
        self._winograd(out[:m, :n], a[:m, :k], b[:k, :n], accumulate, levels, scratch.rest())
        for part, left, right, adds in (
            (out[:m, :n], a[:m, k:], b[k:, :n], True),
            (out[:m, n:], a[:m], b[:, n:], accumulate),
            (out[m:], a[m:], b, accumulate),
        ):
            if left.numel() and right.numel():
                self._leaves.multiply(part, left, right, adds, scratch.rest())

    def _winograd(
        self, c: Tensor, a: Tensor, b: Tensor, accumulate: bool, levels: int, scratch: Arena
    ) -> None:
        if not levels:
            self._leaves.multiply(c, a, b, accumulate, scratch)
            return
        (a11, a12, a21, a22), (b11, b12, b21, b22), (c11, c12, c21, c22) = map(_quadrants, (a, b, c))
        s, t, shared = scratch.take_like(a11), scratch.take_like(b11), scratch.take(c11.shape, c.dtype)

        def times(into: Tensor, left: Tensor, right: Tensor, adds: bool = True) -> None:
            self._winograd(into, left, right, adds, levels - 1, scratch.rest())

        def share(quadrant: Tensor, adds: bool = True) -> None:
            quadrant.add_(shared) if adds else quadrant.copy_(shared)

        times(shared, torch.add(a21, a22, out=s), torch.sub(b12, b11, out=t), False)
        share(c12, accumulate)
        share(c22, accumulate)
        times(shared, a11, b11, False)
        share(c11, accumulate)
        times(c11, a12, b21)
        times(shared, s.sub_(a11), torch.sub(b22, t, out=t))
        share(c12)
        times(c12, torch.sub(a12, s, out=s), b22)
        times(c21, a22, torch.sub(b21, t, out=t), accumulate)
        times(shared, torch.sub(a11, a21, out=s), torch.sub(b22, b12, out=t))
        share(c21)
        share(c22)


def _limit(real: torch.dtype) -> float:
    """With peaks within this factor of 1, no product of two values or two scales leaves the range."""
    return math.sqrt(torch.finfo(real).max) / 2**14


def _least_peak(values: Tensor, real: torch.dtype, scratch: Arena) -> Tensor:
    """Of the rows that are not all zeros."""
    peaks = peaks_of(values, real, scratch)
    return peaks.masked_fill_(torch.eq(peaks, 0, out=scratch.take_like(peaks, torch.bool)), 1).amin()


def _quadrants(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, columns = matrix.shape[0] // 2, matrix.shape[1] // 2
    return matrix[:rows, :columns], matrix[:rows, columns:], matrix[rows:, :columns], matrix[rows:, columns:]
