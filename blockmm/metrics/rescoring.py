"""Recompute single entries of a strip from the differences of their vectors, which cannot cancel.

A *strip* is a rectangle of the product on a device. Its rows of A and its columns of B are there too, as two
*panels*, which hold one vector, or *line*, in each row.
"""

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import true_positions
from blockmm.kernels.normalising import Standardization
from blockmm.kernels.panels import Panel, PanelPair
from blockmm.kernels.tensors import bands

# Vectors of these types are summed in float32. Integers are summed in float64, which is exact.
_SINGLE_PRECISION = {torch.float32, torch.float16, torch.bfloat16}
_SAFE_SQUARES = 2.0**-80, 2.0**120  # beyond these, a sum in float32 may have left its range


def pair_distances(
    vectors: PanelPair,
    rows: Tensor,
    columns: Tensor,
    max_entries: int,
    digits: torch.dtype,
    signs: Tensor | None = None,
) -> Tensor:
    """Return ‖row − sign · column‖ in float64 for each pair of positions in a strip.

    The distances are at least as precise as the type `digits`. `max_entries` numbers are worked on at a time.
    """
    types = {digits, vectors.rows.values.dtype, vectors.columns.values.dtype}
    if signs is not None or not types <= _SINGLE_PRECISION:
        return _roots(_squares(vectors, rows, columns, max_entries, torch.float64, signs))
    squares = _squares(vectors, rows, columns, max_entries, torch.float32)
    # Sums that may have overflowed or underflowed in float32, and NaNs, are taken again in float64.
    unsafe = true_positions(squares.clamp(*_SAFE_SQUARES) != squares)[:, 0]
    if len(unsafe):
        in_float64 = _squares(vectors, rows[unsafe], columns[unsafe], max_entries, torch.float64)
        squares.index_copy_(0, unsafe, in_float64)
    return _roots(squares)


def _squares(
    vectors: PanelPair,
    rows: Tensor,
    columns: Tensor,
    max_entries: int,
    dtype: torch.dtype,
    signs: Tensor | None = None,
) -> Tensor:
    """Return the squared distances, from differences that are taken in `dtype`."""
    squares = torch.zeros(len(rows), dtype=torch.float64, device=rows.device)
    depth = vectors.rows.values.shape[1]
    for along in bands(depth, max_entries):
        for batch in bands(len(rows), max(1, max_entries // depth)):
            left = _gather(vectors.rows, rows[batch], along, dtype)
            right = _gather(vectors.columns, columns[batch], along, dtype)
            if signs is not None:
                right.mul_(signs[batch, None])
            differences = left.sub_(right)
            squares[batch].add_(differences.mul_(differences).sum(1))
    return squares


def _roots(squares: Tensor) -> Tensor:
    """Take correctly rounded roots, which torch's are not on a CPU, so that a maximum of √n includes √n."""
    return torch.from_numpy(np.sqrt(squares.numpy())) if squares.is_cpu else squares.sqrt_()


def _gather(panel: Panel, lines: Tensor, along: slice, dtype: torch.dtype) -> Tensor:
    """Copy a stretch of some of a panel's vectors, with each line's own mean and scale applied.

    A centre that both panels share is left in, since it cancels in the difference.
    """
    values = panel.values[:, along].index_select(0, lines).to(dtype)
    if panel.parameters is not None and isinstance(panel.statistics.transform, Standardization):
        mean, scale = (panel.parameters[row].index_select(0, lines)[:, None] for row in range(2))
        return values.sub_(mean).div_(scale)
    # These vectors were divided by their scales before the upload, to fit a narrow type.
    if panel.line_scales is not None:
        values.mul_(panel.line_scales.index_select(0, lines)[:, None])
    return values
