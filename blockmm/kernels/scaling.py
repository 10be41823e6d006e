"""Magnitudes of panels, found on the host, and scaling by powers of two, which loses nothing."""

import torch
from torch import Tensor

from blockmm.kernels.base import Panel, as_double, host_bands
from blockmm.kernels.tensors import Arena, bands

_GLANCE = 128
LARGEST_PASSES = 2  # over a panel that is a part of its block


def largest(panel: Tensor) -> float:
    """A bound on every magnitude, from one quick pass; NaN if the panel holds one."""
    if not panel.is_floating_point():
        return float(peaks(panel)[0].max())
    # aminmax is quicker than two passes, but copies a tensor that is not dense.
    stored = panel if panel.stride(1) == 1 else panel.T
    low, high = torch.aminmax(stored) if stored.is_contiguous() else (stored.amin(), stored.amax())
    return float(torch.maximum(-low, high))


def weakest_line(panel: Tensor) -> float:
    """A value that every line reaches, from a glance at its first entries."""
    glance = panel[:, :_GLANCE]
    return float((glance if glance.is_floating_point() else as_double(glance)).abs().amax(1).min())


def peaks(
    panel: Tensor,
    line_weights: Tensor | None = None,
    depth_weights: Tensor | None = None,
    finite: bool = False,
) -> tuple[Tensor, Tensor]:
    """The largest weighted magnitude in each line, and at each depth."""
    by_line, by_depth = (torch.zeros(size, dtype=torch.float64) for size in panel.shape)
    for lines, depth in host_bands(panel):
        magnitudes = as_double(panel[lines, depth]).abs()
        if finite:
            magnitudes.nan_to_num_(nan=0.0, posinf=0.0)
        if line_weights is not None:
            magnitudes.mul_(line_weights[lines, None])
        if depth_weights is not None:
            magnitudes.mul_(depth_weights[depth])
        by_line[lines] = torch.maximum(by_line[lines], magnitudes.amax(1))
        by_depth[depth] = torch.maximum(by_depth[depth], magnitudes.amax(0))
    return by_line, by_depth


def power_above(magnitudes: Tensor) -> Tensor:
    """The next power of two; 0 for 0, so that a line of zeros gives exact zeros."""
    return torch.exp2(torch.log2(magnitudes).ceil_())


def add_scaled(out: Tensor, term: Tensor, a: Panel, b: Panel, sign: int, piece: int, scratch: Arena) -> None:
    """Add `sign * term` to `out`, undoing the scaling of the lines of `a` and `b` that it came from."""
    if a.line_scales is None and b.line_scales is None:
        out.add_(term, alpha=sign)
        return
    for rows in bands(out.shape[0], piece):
        for columns in bands(out.shape[1], piece):
            part = out[rows, columns]
            # The scales meet first: a huge one and a tiny one must not overflow the term between them.
            factors = scratch.rest().take(part.shape, out.dtype.to_real()).fill_(sign)
            if a.line_scales is not None:
                factors.mul_(a.line_scales[rows, None])
            if b.line_scales is not None:
                factors.mul_(b.line_scales[columns])
            part.addcmul_(term[rows, columns], factors)
