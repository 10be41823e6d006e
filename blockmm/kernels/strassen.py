"""Multiply by Strassen's algorithm, in Winograd's form: each level takes seven half-sized products for eight.

The algorithm adds quadrants of a panel together before it multiplies them, so a small line would drown in
the rounding of a large one, and one NaN would spread to other lines. Each step therefore looks at its panels
first. It multiplies them as they are if their lines are alike in size, balances them if not, and takes the
classical product if they hold values that are not finite or could overflow.

The products accumulate in the tile's own quadrants and in one more, over all of a step's depth. So the deeper
the step that memory allows, the less often they must be combined.

A *step* adds the product of two *panels* to a *tile* of sums. A panel holds rows of A or columns of B, its
*lines*, over a stretch of k, the summed dimension, whose length is the *depth*. A line's *peak* is its
largest magnitude. To *balance* panels is to scale them by powers of two until their peaks are alike. The
*pitch* is the number of bytes at whose multiples the device's rows must start.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import read_back
from blockmm.kernels.balance import (
    BalancedPanel,
    balance,
    lines_per_band,
    round_down_to_powers_of_two,
    row_peaks,
    vector_bytes,
)
from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, bands, even_bands
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.geometry import ceil_div, round_up

# Lines are mixed unbalanced only if the panel's largest magnitude is at most this many times each line's.
MAX_PEAK_RATIO = 8
# The worst case, from Higham, Accuracy and Stability of Numerical Algorithms, chapter 23.
ERROR_GROWTH_PER_LEVEL = 18

_SAMPLED_ENTRIES = 128  # at the start of each line, whose largest is a lower bound on the line's peak
# Passes over memory. An addition makes three: it reads two quadrants and writes one.
_OPERAND_PASSES = 12  # for four sums of each operand's quadrants
_RESULT_PASSES = 18  # for six additions to the tile's quadrants
_INSPECTION_PASSES = 2  # over each whole panel, for its minimum and its maximum

# The signature of `Engine.multiply`.
Multiply = Callable[[Tensor, Tensor, Tensor, bool, Arena], None]


class _PeakRange(NamedTuple):
    """Bounds on the largest magnitudes of a panel's lines, and of its positions along k."""

    lowest: float
    highest: float  # NaN if the panel holds one


class Strassen(Engine):
    """An engine that applies up to `levels` of Strassen's recursion, and leaves the rest to `leaf_engine`."""

    def __init__(self, leaf_engine: Engine, levels: int, panel_bytes: int, sum_bytes: int) -> None:
        super().__init__(leaf_engine.lane, leaf_engine.unit, leaf_engine.hooks)
        self._leaf_engine = leaf_engine
        self._levels = levels
        self._panel_bytes = panel_bytes
        self._sum_bytes = sum_bytes
        # The sides of a quadrant are multiples of this many entries, so that it starts on the lane's pitch.
        self._granule = ceil_div(leaf_engine.lane.traits.pitch, panel_bytes)

    def _levels_for(self, *sides: int) -> int:
        """Return how many levels a product can have: each halves its shortest side, down to one granule."""
        granules = max(1, min(sides) // self._granule)
        return min(self._levels, granules.bit_length() - 1)

    def scratch_bytes(self, rows: int, depth: int, columns: int) -> int:
        """Return the memory for panels that must be balanced, which need the most."""
        pitch = self.lane.traits.pitch
        # Balancing holds a few lines at a time in the type of the sums, and its vectors of factors.
        band_lines = lines_per_band(max(rows, columns), depth, self.lane) + pitch
        total = self._leaf_engine.scratch_bytes(rows, depth, columns)
        total += vector_bytes(rows, depth, columns) + 2 * ALIGNMENT
        total += band_lines * depth * self._sum_bytes
        # Each level holds one quadrant each of A, B and the tile. Balancing works on halves of every side,
        # and so adds as much as one more level.
        for _ in range(self._levels + 1):
            rows, depth, columns = (round_up(ceil_div(side, 2), pitch) for side in (rows, depth, columns))
            total += self._operand_bytes(rows, depth, columns) + self._result_bytes(rows, columns)
            total += 3 * ALIGNMENT
        return total

    def _operand_bytes(self, rows: int, depth: int, columns: int) -> int:
        return (rows + columns) * depth * self._panel_bytes

    def _result_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self._sum_bytes

    def seconds(self, rows: int, depth: int, columns: int) -> float:
        """Predict the time of a step whose panels need no balancing."""
        traffic = _INSPECTION_PASSES * self._operand_bytes(rows, depth, columns)
        products = 1
        for _ in range(self._levels_for(rows, depth, columns)):
            rows, depth, columns = ceil_div(rows, 2), ceil_div(depth, 2), ceil_div(columns, 2)
            traffic += products * _OPERAND_PASSES * self._operand_bytes(rows, depth, columns)
            traffic += products * _RESULT_PASSES * self._result_bytes(rows, columns)
            products *= 7
        leaf_seconds = self._leaf_engine.seconds(rows, depth, columns)
        return products * leaf_seconds + traffic / self.lane.traits.memory_rate

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        method = self._choose_method((a, b.T), out.dtype.to_real(), scratch.rest())
        self.hooks.tally("strassen_steps" if method else "classical_steps")
        multiply = method or self._leaf_engine.multiply
        with self._leaf_engine.interleaving():
            multiply(out, a, b, accumulate, scratch)

    def _choose_method(
        self, panels: tuple[Tensor, Tensor], real: torch.dtype, scratch: Arena
    ) -> Multiply | None:
        """Return the way to apply Strassen to two (lines × depth) panels, or None if there is no safe one."""
        a, b = panels
        levels = self._levels_for(len(a), a.shape[1], len(b))
        if not levels:
            return None
        ranges = self._peak_ranges(panels, real, scratch.rest())
        limit = _max_safe_peak(real)
        # This is false for NaN too.
        if not all(peaks.highest <= limit for peaks in ranges):
            return None
        # Each level adds up to four quadrants together, in the panels' own type.
        max_summable = torch.finfo(a.dtype).max / 4**levels
        if all(peaks.highest <= min(max_summable, MAX_PEAK_RATIO * peaks.lowest) for peaks in ranges):
            return self._multiply_any_shape

        # Balancing divides by the peaks, so none of them may be tiny.
        with self._leaf_engine.interleaving():
            smallest_peaks = [
                _smallest_nonzero_peak(matrix, real, scratch.rest()) for matrix in (a, a.T, b, b.T)
            ]
        if all(peak >= 1 / limit for peak in read_back(*smallest_peaks)):
            return self._multiply_balanced
        return None

    def _peak_ranges(self, panels: tuple[Tensor, ...], real: torch.dtype, scratch: Arena) -> list[_PeakRange]:
        """Bound the peaks of each panel, with a single wait for the device."""
        bounds = []
        with self._leaf_engine.interleaving():
            for panel in panels:
                lowest_of_lines = row_peaks(panel[:, :_SAMPLED_ENTRIES], real, scratch).amin()
                lowest_along_k = row_peaks(panel.T[:, :_SAMPLED_ENTRIES], real, scratch).amin()
                bounds.append(torch.minimum(lowest_of_lines, lowest_along_k))
                in_stored_order = panel if panel.stride(1) == 1 else panel.T
                bounds.append(row_peaks(in_stored_order, real, scratch).amax())
        values = read_back(*bounds)
        return [_PeakRange(*pair) for pair in zip(values[::2], values[1::2], strict=True)]

    def _multiply_balanced(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        """Multiply balanced copies of the panels, and scale the product back.

        The panels themselves must not be changed, and whole copies would double the memory. So every side is
        cut in two, and one quarter of each panel is copied at a time.
        """
        max_weight = _max_safe_peak(out.dtype.to_real())
        a_panel, b_panel = balance(a, b.T, out.dtype, max_weight, self.lane, scratch)
        for along, columns in product(self._halves(a.shape[1]), self._halves(b.shape[1])):
            b_scratch = scratch.rest()
            b_quarter = b_panel.lines(columns).along(along)
            b_copy, column_scales = self._balanced_copy(b_quarter, out.dtype, b_scratch)
            for rows in self._halves(a.shape[0]):
                temporaries = b_scratch.rest()
                a_quarter = a_panel.lines(rows).along(along)
                a_copy, row_scales = self._balanced_copy(a_quarter, out.dtype, temporaries)
                part = out[rows, columns]
                term = temporaries.take(part.shape, out.dtype)
                self._multiply_any_shape(term, a_copy, b_copy.T, False, temporaries)
                term.mul_(row_scales[:, None])
                if accumulate or along.start > 0:
                    part.addcmul_(term, column_scales)
                else:
                    torch.mul(term, column_scales, out=part)

    def _halves(self, side: int) -> list[slice]:
        """Cut a side in two at a multiple of the granule. A side of one granule or less stays whole."""
        return list(even_bands(side, round_up(ceil_div(side, 2), self._granule), self._granule))

    def _balanced_copy(
        self, panel: BalancedPanel, work_dtype: torch.dtype, scratch: Arena
    ) -> tuple[Tensor, Tensor]:
        """Return a copy whose lines all have peaks between 1 and 2, and the scales that restore them.

        A line of zeros gets the scale 0, so its products are exact zeros whatever it is mixed with.
        """
        copy = scratch.take_like(panel.values)
        scales = scratch.take_like(panel.line_scales)
        for lines in bands(len(copy), lines_per_band(len(copy), copy.shape[1], self.lane)):
            temporaries = scratch.rest()
            band = copy[lines] if copy.dtype == work_dtype else temporaries.take_like(copy[lines], work_dtype)
            panel.lines(lines).write_balanced(band)
            # The weights along k have changed the lines' peaks, so the lines are scaled once more.
            peaks = row_peaks(band, scales.dtype, temporaries)
            # `scales` gets 1, or 0 for a line of zeros, and is then multiplied in place by the divisors.
            is_nonzero = torch.sign(peaks, out=scales[lines])
            divisors = round_down_to_powers_of_two(peaks)
            is_nonzero.mul_(divisors)
            copy[lines].copy_(band.div_(divisors[:, None]))
        return copy, scales.mul_(panel.line_scales)

    def _multiply_any_shape(
        self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena
    ) -> None:
        """Apply Strassen to the largest part whose sides halve evenly, and multiply the edges classically."""
        sides = *a.shape, b.shape[1]
        levels = self._levels_for(*sides)
        multiple = self._granule << levels if levels else 1
        m, k, n = (side - side % multiple for side in sides)
        self._winograd(out[:m, :n], a[:m, :k], b[:k, :n], accumulate, levels, scratch.rest())
        edges = (
            (out[:m, :n], a[:m, k:], b[k:, :n], True),  # the rest of the depth
            (out[:m, n:], a[:m], b[:, n:], accumulate),  # the last columns
            (out[m:], a[m:], b, accumulate),  # the last rows
        )
        for part, left, right, adds in edges:
            if left.numel() and right.numel():
                self._leaf_engine.multiply(part, left, right, adds, scratch.rest())

    def _winograd(
        self, c: Tensor, a: Tensor, b: Tensor, accumulate: bool, levels: int, scratch: Arena
    ) -> None:
        """Set `c` to `a @ b`, or add that to it, for sides that can be halved `levels` times.

        The seven products, in the order in which they are taken, and the quadrants of C that gain them:

            P1 = (A21 + A22)(B12 − B11)                     C12, C22
            P2 = A11 B11                                    all four
            P3 = A12 B21                                    C11
            P4 = (A21 + A22 − A11)(B22 − B12 + B11)         C12, C21, C22
            P5 = (A12 − A21 − A22 + A11) B22                C12
            P6 = A22 (B21 − B22 + B12 − B11)                C21
            P7 = (A11 − A21)(B22 − B12)                     C21, C22
        """
        if not levels:
            self._leaf_engine.multiply(c, a, b, accumulate, scratch)
            return
        a11, a12, a21, a22 = _quadrants(a)
        b11, b12, b21, b22 = _quadrants(b)
        c11, c12, c21, c22 = _quadrants(c)
        a_sum = scratch.take_like(a11)
        b_sum = scratch.take_like(b11)
        shared = scratch.take(c11.shape, c.dtype)  # for the products that several quadrants gain

        def multiply(into: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
            self._winograd(into, left, right, adds, levels - 1, scratch.rest())

        def start_with_shared(quadrant: Tensor) -> None:
            """Give a quadrant its first term, which replaces what it holds unless `c` accumulates."""
            if accumulate:
                quadrant.add_(shared)
            else:
                quadrant.copy_(shared)

        torch.add(a21, a22, out=a_sum)
        torch.sub(b12, b11, out=b_sum)
        multiply(shared, a_sum, b_sum, adds=False)  # P1
        start_with_shared(c12)
        start_with_shared(c22)

        multiply(shared, a11, b11, adds=False)  # P2
        start_with_shared(c11)
        multiply(c11, a12, b21, adds=True)  # P3

        a_sum.sub_(a11)
        torch.sub(b22, b_sum, out=b_sum)
        multiply(shared, a_sum, b_sum, adds=True)  # P2 + P4
        c12.add_(shared)

        torch.sub(a12, a_sum, out=a_sum)
        multiply(c12, a_sum, b22, adds=True)  # P5
        torch.sub(b21, b_sum, out=b_sum)
        multiply(c21, a22, b_sum, adds=accumulate)  # P6

        torch.sub(a11, a21, out=a_sum)
        torch.sub(b22, b12, out=b_sum)
        multiply(shared, a_sum, b_sum, adds=True)  # P2 + P4 + P7
        c21.add_(shared)
        c22.add_(shared)


def _max_safe_peak(real: torch.dtype) -> float:
    """Return the factor from 1 within which no product of two values, or two scales, leaves the range."""
    # The root would just keep one product finite. The divisor is a margin for the sums of such products.
    return math.sqrt(torch.finfo(real).max) / 2**14


def _smallest_nonzero_peak(values: Tensor, real: torch.dtype, scratch: Arena) -> Tensor:
    """Return the smallest of the rows' peaks, where a row of zeros counts as having the harmless peak 1."""
    peaks = row_peaks(values, real, scratch)
    is_all_zeros = torch.eq(peaks, 0, out=scratch.take_like(peaks, torch.bool))
    return peaks.masked_fill_(is_all_zeros, 1).amin()


def _quadrants(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the top left, top right, bottom left and bottom right quarters."""
    rows = matrix.shape[0] // 2
    columns = matrix.shape[1] // 2
    return matrix[:rows, :columns], matrix[:rows, columns:], matrix[rows:, :columns], matrix[rows:, columns:]
