"""Magnitudes of panels, found on the host, and scaling by powers of two, which loses nothing."""

import torch
from torch import Tensor

from blockmm.kernels.panels import Panel, as_double, host_bands
from blockmm.kernels.tensors import Arena

_GLANCE = 128
LARGEST_PASSES = 2  # over a panel that is a part of its block


def largest(panel: Tensor) -> float:
    """A bound on every magnitude, from one quick pass; NaN if the panel holds one."""
    if not panel.is_floating_point():
        return float(torch.stack([as_double(panel[part]).abs().max() for part in host_bands(panel)]).max())
    # aminmax is quicker than two passes, but copies a tensor that is not dense.
    stored = panel if panel.stride(1) == 1 else panel.T
    low, high = torch.aminmax(stored) if stored.is_contiguous() else (stored.amin(), stored.amax())
    return float(torch.maximum(-low, high))


def weakest_line(panel: Tensor) -> float:
    """A value that every line reaches, from a glance at its first entries."""
    glance = panel[:, :_GLANCE]
    return float((glance if glance.is_floating_point() else as_double(glance)).abs().amax(1).min())


def finite_peaks(panel: Tensor) -> Tensor:
    """The largest finite magnitude in each line."""
    peaks = torch.zeros(len(panel), dtype=torch.float64)
    for lines, depth in host_bands(panel):
        magnitudes = as_double(panel[lines, depth]).abs().nan_to_num_(nan=0.0, posinf=0.0)
        peaks[lines] = torch.maximum(peaks[lines], magnitudes.amax(1))
    return peaks


def power_above(magnitudes: Tensor) -> Tensor:
    """The next power of two; 0 for 0, so that a line of zeros gives exact zeros."""
    return torch.exp2(torch.log2(magnitudes).ceil_())


def add_scaled(out: Tensor, term: Tensor, a: Panel, b: Panel, scratch: Arena) -> None:
    """Add `term` to `out`, undoing the scaling of the lines of `a` and `b` that it came from."""
    # The scales meet first: a huge one and a tiny one must not overflow the term between them.
    factors = scratch.take(out.shape, out.dtype).fill_(1)
    if a.line_scales is not None:
        factors.mul_(a.line_scales[:, None])
    if b.line_scales is not None:
        factors.mul_(b.line_scales)
    out.addcmul_(term, factors)
