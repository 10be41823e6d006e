"""Scale two panels on their device so that their entries are alike in size, without changing the product.

Strassen's sums and the emulation's integers both lose what lies far below the rest of a line, and such an
entry matters if it meets a large one in the other operand. So two scalings are found, both by powers of two,
which round nothing:

- Each line is divided by its *scale*, which brings its largest magnitude, its *peak*, between 1 and 2. The
  caller multiplies the product by those scales again.
- Each position along k is multiplied by a *weight* in one panel, and divided by it in the other, so that
  both have about the same peak there. The weights cancel in the product.

A *panel* is a part of an operand, held as (lines × depth). A *line* is a row of A or a column of B, and the
depth runs along k, the dimension that is summed over.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.kernels.tensors import Arena, bands, reduce_rows
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT

# For each type, the integers of the same width and the mask of the exponent's bits.
_EXPONENT_MASKS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}
# The float64 values that `balance` and its caller may hold for each line and each position along k.
_MAX_VECTORS = 12
_BANDS_IN_CACHE = 8  # The lines in work at once get this fraction of the cache, as a heuristic.


class BalancedPanel(NamedTuple):
    """A (lines × depth) panel with the factors that balance it, which have not been applied yet."""

    values: Tensor
    line_peaks: Tensor
    line_scales: Tensor  # the power of two at or below each peak, and never subnormal
    # The inverses of the other panel's weights. Both are 0 at a position where either panel has only zeros.
    depth_weights: Tensor

    def lines(self, part: slice) -> "BalancedPanel":
        """Return the panel of some of these lines."""
        return BalancedPanel(
            self.values[part], self.line_peaks[part], self.line_scales[part], self.depth_weights
        )

    def along(self, part: slice) -> "BalancedPanel":
        """Return the panel of a part of the depth."""
        return self._replace(values=self.values[:, part], depth_weights=self.depth_weights[part])

    def write_balanced(self, into: Tensor) -> Tensor:
        """Set `into` to `values / line_scales * depth_weights`, whose magnitudes are under 4."""
        return _divide_lines(self.values, self.line_scales, into).mul_(self.depth_weights)


def balance(
    a: Tensor, b: Tensor, work_dtype: torch.dtype, max_weight: float, lane: Processor, scratch: Arena
) -> tuple[BalancedPanel, BalancedPanel]:
    """Find the scales and weights of two panels. No weight, and no inverse of one, exceeds `max_weight`.

    This takes up to `vector_bytes` from `scratch`, and for a while `lines_per_band` lines in `work_dtype`.
    """
    real = work_dtype.to_real()
    a_peaks = row_peaks(a, real, scratch)
    b_peaks = row_peaks(b, real, scratch)
    a_scales = round_down_to_powers_of_two(scratch.take_like(a_peaks).copy_(a_peaks))
    b_scales = round_down_to_powers_of_two(scratch.take_like(b_peaks).copy_(b_peaks))
    a_depth_peaks = _depth_peaks(a, a_scales, work_dtype, lane, scratch)
    b_depth_peaks = _depth_peaks(b, b_scales, work_dtype, lane, scratch)

    # With the root of the peaks' ratio as the weight, both peaks become their geometric mean.
    a_weights = torch.div(b_depth_peaks, a_depth_peaks, out=scratch.flat(a.shape[1], real))
    a_weights.sqrt_().nan_to_num_(1.0).clamp_(1 / max_weight, max_weight)
    round_down_to_powers_of_two(a_weights)

    # A position at which either panel has only zeros adds nothing to the product, so both weights become 0.
    # The peaks are no longer needed, and their memory is used again.
    contributes = torch.minimum(a_depth_peaks, b_depth_peaks, out=a_depth_peaks).sign_()
    b_weights = torch.div(contributes, a_weights, out=b_depth_peaks)
    a_weights.mul_(contributes)
    return BalancedPanel(a, a_peaks, a_scales, a_weights), BalancedPanel(b, b_peaks, b_scales, b_weights)


def lines_per_band(lines: int, depth: int, lane: Processor) -> int:
    """Return how many lines should pass through temporaries at once, so that those stay in the cache."""
    # The second limit, of a few squares that run at full speed, is the one that applies on a GPU.
    entries = min(lane.traits.cached_entries // _BANDS_IN_CACHE, 4 * lane.traits.piece_side**2)
    return max(1, min(lines, entries // depth))


def vector_bytes(rows: int, depth: int, columns: int) -> int:
    """Return the memory for the peaks, scales and weights of a step, with the caller's vectors like them."""
    return _MAX_VECTORS * (8 * (rows + depth + columns) + 3 * ALIGNMENT)


def row_peaks(values: Tensor, real: torch.dtype, scratch: Arena) -> Tensor:
    """Return each row's largest magnitude in the type `real`, or NaN for a row that holds one.

    Real and imaginary parts count separately. The peak comes from the row's minimum and maximum, since
    taking magnitudes first would need a temporary as large as `values`.
    """
    peaks = scratch.flat(len(values), real)
    temporaries = scratch.rest()
    part_dtype = values.dtype.to_real()
    maxima = peaks if part_dtype == real else temporaries.flat(len(values), part_dtype)
    minima = temporaries.flat(len(values), part_dtype)
    for reduction, out in ((torch.amin, minima), (torch.amax, maxima)):
        if values.is_complex():
            reduction(torch.view_as_real(values), (1, 2), out=out)
        else:
            reduce_rows(reduction, values, out)
    torch.maximum(maxima, minima.neg_(), out=maxima)
    return peaks if maxima is peaks else peaks.copy_(maxima)


def round_down_to_powers_of_two(magnitudes: Tensor) -> Tensor:
    """Round in place, by clearing the mantissas, to no less than the least normal number. NaN becomes Inf."""
    integer_dtype, mask = _EXPONENT_MASKS[magnitudes.dtype]
    magnitudes.view(integer_dtype).bitwise_and_(mask)
    return magnitudes.clamp_(min=torch.finfo(magnitudes.dtype).tiny)


def _divide_lines(values: Tensor, line_scales: Tensor, into: Tensor) -> Tensor:
    """Set `into` to each line divided by its scale, computed in the type of `into`."""
    if values.dtype != into.dtype:
        values = into.copy_(values)
    return torch.div(values, line_scales[:, None], out=into)


def _depth_peaks(
    values: Tensor, line_scales: Tensor, work_dtype: torch.dtype, lane: Processor, scratch: Arena
) -> Tensor:
    """Return the largest magnitude at each position along k, once each line is divided by its scale."""
    line_count, depth = values.shape
    peaks = scratch.flat(depth, line_scales.dtype).zero_()
    for lines in bands(line_count, lines_per_band(line_count, depth, lane)):
        temporaries = scratch.rest()
        band = temporaries.take_like(values[lines], work_dtype)
        _divide_lines(values[lines], line_scales[lines], band)
        torch.maximum(peaks, row_peaks(band.T, line_scales.dtype, temporaries), out=peaks)
    # A line that is not finite must not spoil the weights, which all the other lines share.
    return peaks.nan_to_num_(1.0)
