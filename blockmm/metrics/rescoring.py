"""Recompute single entries of a strip from their vectors: as products, or from their differences.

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
from blockmm.util.quiet import ignoring_warnings

# Vectors of these types are summed in float32. Integers are summed in float64, which is exact.
_SINGLE_PRECISION = {torch.float32, torch.float16, torch.bfloat16}
# Beyond these, a sum of squares in each type may have left its range.
_SAFE_SQUARES = {torch.float32: (2.0**-80, 2.0**120), torch.float64: (2.0**-900, 2.0**1000)}
# Differences whose squares are too small for float64 are multiplied by this, and too large ones divided.
_RANGE_SHIFT = 2.0**600
# These three follow from torch's `Reduce.cuh`.
_MIN_ROWS_SUMMED = 16
_TERMS_LOADED_AT_ONCE = 4
_MIN_DEPTH_FOR_ORDER_TO_VARY = 64
_MAX_DEPTH_IN_NUMPY = 2048  # The rounding of its sums grows faster with their length than that of torch's.


def pair_products(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor, max_entries: int) -> Tensor:
    """Return a[row] · b[column] for each pair, working on `max_entries` numbers or one pair at a time."""
    if a.is_cpu:
        return _sampled_product(a, b, rows, columns)
    sums = torch.empty(len(rows), dtype=a.dtype, device=a.device)
    # Distances take three float64 copies of `max_entries` numbers, so more fit in the two copies made here.
    max_entries = max_entries * 3 * 8 // (2 * a.itemsize)
    for batch in bands(len(rows), max(1, max_entries // a.shape[1])):
        terms = a.index_select(0, rows[batch]).mul_(b.index_select(0, columns[batch]))
        _sum_rows(terms, sums[batch])
        del terms
    return sums


def _sum_rows(terms: Tensor, out: Tensor | None = None) -> Tensor:
    """Sum each row in an order that does not depend on the other rows, so that duplicates tie.

    On a GPU, torch's order depends on a row's alignment, and on the number of rows if they are few.
    """
    rows, depth = terms.shape
    further_rows, further_terms = max(0, _MIN_ROWS_SUMMED - rows), -depth % _TERMS_LOADED_AT_ONCE
    if terms.is_cpu or depth < _MIN_DEPTH_FOR_ORDER_TO_VARY or not (further_rows or further_terms):
        return terms.sum(1) if out is None else torch.sum(terms, 1, out=out)
    sums = torch.constant_pad_nd(terms, (0, further_terms, 0, further_rows)).sum(1)[:rows]
    return sums if out is None else out.copy_(sums)


def _sampled_product(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Multiply the pairs where they lie in contiguous matrices, four times as fast as from copies."""
    if (np.diff(rows.numpy()) < 0).any():
        sorted_rows, order = rows.sort()
        sums = _sampled_product(a, b, sorted_rows, columns[order])
        return torch.empty_like(sums).index_copy_(0, order, sums)
    row_starts = torch.searchsorted(rows.contiguous(), torch.arange(len(a) + 1))
    zeros = torch.zeros(len(rows), dtype=a.dtype)
    with ignoring_warnings():  # torch says that its sparse tensors are in beta.
        pattern = torch.sparse_csr_tensor(
            row_starts, columns, zeros, (len(a), len(b)), check_invariants=False
        )
        products: Tensor = torch.sparse.sampled_addmm(pattern, a, b.T)
    return products.values()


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
    dtype = torch.float32 if signs is None and types <= _SINGLE_PRECISION else torch.float64
    squares = _squares(vectors, rows, columns, max_entries, dtype, signs)
    stored = vectors.rows.values.dtype, vectors.columns.values.dtype
    # Unit vectors are in range, and so are the squares of narrower types once they are in float64.
    if signs is not None or (dtype == torch.float64 and torch.float64 not in stored):
        return _roots(squares)

    # Sums that may have overflowed or underflowed, and NaNs, are taken again in float64, and rescaled.
    unsafe = true_positions(squares.clamp(*_SAFE_SQUARES[dtype]) != squares)[:, 0]
    if not len(unsafe):
        return _roots(squares)
    factors = torch.ones(len(unsafe), dtype=torch.float64, device=squares.device)
    if dtype == torch.float64:
        factors.mul_(_RANGE_SHIFT).masked_fill_(squares[unsafe] > 1, 1 / _RANGE_SHIFT)
    rescaled = _squares(vectors, rows[unsafe], columns[unsafe], max_entries, torch.float64, factors=factors)
    return _roots(squares).index_copy_(0, unsafe, _roots(rescaled).div_(factors))


def _squares(
    vectors: PanelPair,
    rows: Tensor,
    columns: Tensor,
    max_entries: int,
    dtype: torch.dtype,
    signs: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Return the squared distances, from differences in `dtype` that are multiplied by any `factors`."""
    is_plain = signs is None and factors is None and vectors.rows.values.shape[1] <= _MAX_DEPTH_IN_NUMPY
    if is_plain and all(_is_plain_on_cpu(panel, dtype) for panel in vectors):
        return _squares_in_numpy(vectors, rows, columns, max_entries)
    squares = torch.zeros(len(rows), dtype=torch.float64, device=rows.device)
    depth = vectors.rows.values.shape[1]
    for along in bands(depth, max_entries):
        for batch in bands(len(rows), max(1, max_entries // depth)):
            left = _gather(vectors.rows, rows[batch], along, dtype)
            right = _gather(vectors.columns, columns[batch], along, dtype)
            if signs is not None:
                right.mul_(signs[batch, None])
            differences = left.sub_(right)
            if factors is not None:
                differences.mul_(factors[batch, None])
            squares[batch].add_(_sum_rows(differences.mul_(differences)))
    return squares


def _is_plain_on_cpu(panel: Panel, dtype: torch.dtype) -> bool:
    """Tell whether a panel's vectors lie in host memory just as `_gather` would return them."""
    values = panel.values
    is_transformed = panel.line_scales is not None or isinstance(panel.statistics.transform, Standardization)
    return values.is_cpu and values.dtype == dtype and values.is_contiguous() and not is_transformed


def _squares_in_numpy(vectors: PanelPair, rows: Tensor, columns: Tensor, max_entries: int) -> Tensor:
    """Return the squared distances of plain vectors, in two thirds of the time that torch takes."""
    a, b = (panel.values.numpy() for panel in vectors)
    squares = np.zeros(len(rows))
    with np.errstate(all="ignore"):
        for batch in bands(len(rows), max(1, max_entries // a.shape[1])):
            differences = a.take(rows.numpy()[batch], 0)
            differences -= b.take(columns.numpy()[batch], 0)
            squares[batch] = np.vecdot(differences, differences)
    return torch.from_numpy(squares)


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
