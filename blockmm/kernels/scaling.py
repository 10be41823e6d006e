"""Find the magnitudes in a panel on the host, and scale lines by powers of two, which rounds nothing.

A *panel* is a part of an operand, with one *line*, a row of A or a column of B, in each of its rows. A line's
*peak* is its largest magnitude.
"""

import torch
from torch import Tensor

from blockmm.kernels.panels import Panel, as_double, host_bands
from blockmm.kernels.tensors import Arena

# The passes that `largest` makes over a panel that is not contiguous, as a part of a block is not.
LARGEST_PASSES = 2
_SAMPLED_ENTRIES = 128


def largest(panel: Tensor) -> float:
    """Return the largest magnitude in a panel, or NaN if it holds one, without a large temporary."""
    if not panel.is_floating_point():
        band_peaks = [as_double(panel[part]).abs().max() for part in host_bands(panel)]
        return float(torch.stack(band_peaks).max())
    stored = panel if panel.stride(1) == 1 else panel.T
    # aminmax is quicker than two passes, but copies a tensor that is not contiguous.
    low, high = torch.aminmax(stored) if stored.is_contiguous() else (stored.amin(), stored.amax())
    return float(torch.maximum(-low, high))


def lower_bound_on_peaks(panel: Tensor) -> float:
    """Return a magnitude that every line reaches. Only the first entries of each are read, to save a pass.

    If it is large enough, no line can underflow in fp16, and so none needs to be scaled.
    """
    sample = panel[:, :_SAMPLED_ENTRIES]
    if not sample.is_floating_point():
        sample = as_double(sample)
    return float(sample.abs().amax(1).min())


def finite_peaks(panel: Tensor) -> Tensor:
    """Return the largest finite magnitude in each line, in float64."""
    peaks = torch.zeros(len(panel), dtype=torch.float64)
    for lines, depth in host_bands(panel):
        magnitudes = as_double(panel[lines, depth]).abs().nan_to_num_(nan=0.0, posinf=0.0)
        peaks[lines] = torch.maximum(peaks[lines], magnitudes.amax(1))
    return peaks


def round_up_to_powers_of_two(magnitudes: Tensor) -> Tensor:
    """Return the least power of two at or above each magnitude, and 0 for 0."""
    return torch.exp2(torch.log2(magnitudes).ceil_())


def add_scaled(out: Tensor, term: Tensor, a: Panel, b: Panel, scratch: Arena) -> None:
    """Add `term`, the product of two scaled panels, to `out`, and multiply their line scales back in."""
    # The two scales are multiplied first. If one is huge and the other tiny, the term could otherwise
    # overflow between them.
    factors = scratch.take(out.shape, out.dtype).fill_(1)
    if a.line_scales is not None:
        factors.mul_(a.line_scales[:, None])
    if b.line_scales is not None:
        factors.mul_(b.line_scales)
    out.addcmul_(term, factors)
