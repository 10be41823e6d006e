"""Even out two panels on their device, by powers of two: each one's lines, and k between the two.

Strassen's sums and the emulation's integers both lose what lies far below the rest of a line, and that may
meet something large in the other operand.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.kernels.tensors import Arena, bands, reduce_rows
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT

_EXPONENT_BITS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}
_VECTORS = 12  # of float64 for each line and each depth, here and in a caller
_BANDS_IN_CACHE = 8


class Balanced(NamedTuple):
    """(lines × depth). The weights of two partners cancel, or are both 0 where either has only zeros."""

    values: Tensor
    peaks: Tensor  # of each line
    units: Tensor  # the normal power of two at or below each peak
    weights: Tensor

    def lines(self, part: slice) -> "Balanced":
        return Balanced(self.values[part], self.peaks[part], self.units[part], self.weights)

    def along(self, part: slice) -> "Balanced":
        return self._replace(values=self.values[:, part], weights=self.weights[part])

    def fill(self, into: Tensor) -> Tensor:
        """With `values / units * weights`, which are under 4."""
        return _in_units(self.values, self.units, into).mul_(self.weights)


def band_lines(lines: int, depth: int, lane: Processor) -> int:
    """How many lines pass through temporaries at once."""
    entries = min(lane.traits.cached_entries // _BANDS_IN_CACHE, 4 * lane.traits.piece**2)
    return max(1, min(lines, entries // depth))


def vector_bytes(rows: int, depth: int, columns: int) -> int:
    return _VECTORS * (8 * (rows + depth + columns) + 3 * ALIGNMENT)


def peaks_of(values: Tensor, real: torch.dtype, scratch: Arena) -> Tensor:
    """Each row's largest magnitude, of a real or an imaginary part. NaN if it holds one."""
    peaks, space = scratch.flat(len(values), real), scratch.rest()
    part_dtype = values.dtype.to_real()
    high = peaks if part_dtype == real else space.flat(len(values), part_dtype)
    low = space.flat(len(values), part_dtype)
    for reduction, out in ((torch.amin, low), (torch.amax, high)):
        if values.is_complex():
            reduction(torch.view_as_real(values), (1, 2), out=out)
        else:
            reduce_rows(reduction, values, out)
    torch.maximum(high, low.neg_(), out=high)
    return peaks if high is peaks else peaks.copy_(high)


def round_down_to_powers(magnitudes: Tensor) -> Tensor:
    """In place, and to no less than the least normal number. NaN becomes Inf."""
    integers, mask = _EXPONENT_BITS[magnitudes.dtype]
    magnitudes.view(integers).bitwise_and_(mask)
    return magnitudes.clamp_(min=torch.finfo(magnitudes.dtype).tiny)


def balance(
    a: Tensor, b: Tensor, wide: torch.dtype, limit: float, lane: Processor, scratch: Arena
) -> tuple[Balanced, Balanced]:
    """No weight is beyond `limit` either way. It needs `vector_bytes`, and a band of lines in `wide`."""
    real, depth = wide.to_real(), a.shape[1]
    peaks = [peaks_of(panel, real, scratch) for panel in (a, b)]
    units = [round_down_to_powers(scratch.take_like(own).copy_(own)) for own in peaks]
    ours, theirs = (
        _depth_peaks(panel, own, wide, lane, scratch) for panel, own in zip((a, b), units, strict=True)
    )
    weights = torch.div(theirs, ours, out=scratch.flat(depth, real)).sqrt_().nan_to_num_(1.0)
    round_down_to_powers(weights.clamp_(1 / limit, limit))
    matters = torch.minimum(ours, theirs, out=ours).sign_()
    inverses = torch.div(matters, weights, out=theirs)
    return Balanced(a, peaks[0], units[0], weights.mul_(matters)), Balanced(b, peaks[1], units[1], inverses)


def _in_units(values: Tensor, units: Tensor, into: Tensor) -> Tensor:
    return torch.div(values if values.dtype == into.dtype else into.copy_(values), units[:, None], out=into)


def _depth_peaks(values: Tensor, units: Tensor, wide: torch.dtype, lane: Processor, scratch: Arena) -> Tensor:
    peaks = scratch.flat(values.shape[1], units.dtype).zero_()
    for lines in bands(len(values), band_lines(len(values), len(peaks), lane)):
        space = scratch.rest()
        band = _in_units(values[lines], units[lines], space.take_like(values[lines], wide))
        torch.maximum(peaks, peaks_of(band.T, units.dtype, space), out=peaks)
    # A line that is not finite must not spoil the others.
    return peaks.nan_to_num_(1.0)
