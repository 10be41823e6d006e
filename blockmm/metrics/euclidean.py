"""The Euclidean distance. An entry is minus half of a squared distance, so a higher entry is nearer.

An *entry* is a sum from the kernel, and a *value* is the distance in the result. The kernel first subtracts a
common *centre* from the vectors of each *tile*, a rectangle of the product. Its sums still cancel for near
pairs, so those are *rescored*: computed again from their differences.
"""

import math
from collections.abc import Iterable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from blockmm.errors import InputError
from blockmm.kernels.base import Arithmetic, Kernel
from blockmm.kernels.gemm import EMULATED, FloatGemm, arithmetic_in
from blockmm.kernels.panels import PanelPair, stored_bands
from blockmm.kernels.tensors import reduce_rows
from blockmm.matrix.matrix import Matrix
from blockmm.metrics.base import Computation, DenseRescoring, Metric, Rescoring
from blockmm.metrics.euclidean_check import DistanceCheck, column_norms
from blockmm.metrics.euclidean_kernel import DistanceKernel
from blockmm.metrics.rescoring import pair_distances
from blockmm.options import Options
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, DType, is_exact, product_dtype
from blockmm.util.geometry import cut
from blockmm.verification.claim import ScoreCheck

# A squared distance under this share of its row's squared distance from the centre has lost too many bits.
_CANCELLED_SHARE = 1 / 16
# Sums with a larger error than this, as from rounded operands, have only one bit to spare.
_COARSE_ERROR = 2**-10
_CANCELLED_SHARE_IF_COARSE = 1 / 2
# The host sums in float64, which has this much more to spare for a result in float32.
_CANCELLED_SHARE_ON_HOST = {FLOAT32: 2.0**-20, FLOAT64: _CANCELLED_SHARE}
_LEAST_SAFE_SQUARE = 2.0**-900


class Euclidean(Metric):
    lower_is_better = True

    def computation(self, a: Matrix, b: Matrix, asked_dtype: DType | None, options: Options) -> Computation:
        """Make two kernels: one for a dense result, and one for a selection such as `topk`."""
        _refuse_unsuited(asked_dtype, options)
        plain = self.score_dtype(a, b)
        dtype = asked_dtype or (FLOAT64 if options.precision == EMULATED else plain)
        stored = a.dtype, b.dtype
        kernel = _kernel(stored, dtype, options.precision, for_selection=False)
        selecting_kernel = _kernel(stored, dtype, options.precision, for_selection=True)
        return Computation(a, b, kernel, selecting_kernel, delivered_dtype=dtype, result_dtype=dtype)

    def score_dtype(self, a: Matrix, b: Matrix) -> DType:
        plain = product_dtype(a.dtype, b.dtype)
        if plain.kind == "c" or not a.sides[1]:
            raise InputError("metric 'euclidean' is for real vectors of one entry or more")
        return FLOAT64 if is_exact(plain) else plain

    def score_on_host(self, pieces: Iterable[tuple[Array, Array]], into: Array) -> None:
        share = _CANCELLED_SHARE_ON_HOST[into.dtype]
        with np.errstate(all="ignore"):
            stretches = (_distances(a.astype(FLOAT64), b.T.astype(FLOAT64), share) for a, b in pieces)
            into[...] = reduce(np.hypot, stretches)

    def rescoring(self, dtype: DType, error: float) -> DenseRescoring:
        return DistanceRescoring(dtype, error)

    def rescoring_after_scan(self, dtype: DType, error: float, usual: Rescoring | None) -> Rescoring:
        """Keep the usual one, since a search's entries are upper bounds even in full precision."""
        return self.rescoring(dtype, error)

    @property
    def check(self) -> ScoreCheck:
        return DistanceCheck()


def _distances(a: Array, b: Array, cancelled_share: float) -> Array:
    """Return the distances between two sets of rows, from a product, or by subtraction where it cancels."""
    centre = np.nan_to_num(a[0], posinf=0, neginf=0)
    left, right = a - centre, b - centre
    norms = np.add.outer(np.einsum("ij,ij->i", left, left), np.einsum("ij,ij->i", right, right))
    squares = norms - 2 * (left @ right.T)
    rows, columns = np.nonzero(~(squares > cancelled_share * norms + _LEAST_SAFE_SQUARE))
    distances: Array = np.sqrt(squares, out=squares)
    for batch in cut(range(len(rows)), max(len(a), len(b))):
        pairs = rows[batch.start : batch.stop], columns[batch.start : batch.stop]
        distances[pairs] = column_norms((a[pairs[0]] - b[pairs[1]]).T)
    return distances


def _refuse_unsuited(asked_dtype: DType | None, options: Options) -> None:
    """Raise an error for the first option given that distances do not support."""
    is_used = {
        "strassen": options.strassen,
        "precision 'fp16'": options.precision == "fp16",
        "alpha": options.alpha != 1,
        "addend": options.addend,
        f"dtype {asked_dtype}": asked_dtype is not None and asked_dtype not in (FLOAT32, FLOAT64),
    }
    unsuited = [name for name in is_used if is_used[name]]
    if unsuited:
        raise InputError(f"{unsuited[0]} cannot be used with metric 'euclidean': leave it out")


def _kernel(stored: tuple[DType, DType], result: DType, precision: str, for_selection: bool) -> Kernel:
    """Make the kernel for operands of the `stored` types.

    A selection rescores every pair that it keeps, so its sums need be no finer than the data. They are also
    *optimistic*: each is raised by its bound on rounding, so that no near pair is filtered out.
    """
    # float32 holds every integer of up to 16 bits, and every float of up to 32.
    is_narrow = all(dtype.itemsize <= (2 if is_exact(dtype) else 4) for dtype in stored)
    summed = FLOAT32 if result == FLOAT32 or (for_selection and is_narrow) else FLOAT64
    arithmetic = Arithmetic(summed, summed) if precision == "full" else arithmetic_in(precision)
    return DistanceKernel(FloatGemm(arithmetic), stored, is_optimistic=for_selection)


class DistanceRescoring(DenseRescoring):
    """Computes distances from the differences of two vectors, which cannot cancel."""

    square_factor = -2.0

    def entry_cutoffs(self, cutoffs: Tensor, entry_dtype: torch.dtype) -> Tensor:
        """Turn each cutoff, which is minus a distance d, into −d²/2, lowered a little so as to miss no pair.

        A positive cutoff, which no distance can reach, becomes infinity.
        """
        # A cutoff was rounded to the values' type, and now is to the entries'. The margins cover both
        # roundings, and squares so small that they underflow.
        coarser = max(map(torch.finfo, (entry_dtype, torch_dtype(self.dtype))), key=lambda limits: limits.eps)
        half_squares = cutoffs.double().square().mul_(0.5 + 8 * coarser.eps).add_(coarser.tiny / coarser.eps)
        return half_squares.neg_().to(entry_dtype).masked_fill_(cutoffs > 0, math.inf)

    def values(
        self, entries: Tensor, rows: Tensor, columns: Tensor, vectors: PanelPair, max_entries: int
    ) -> Tensor:
        value_dtype = torch_dtype(self.dtype)
        digits = torch.promote_types(entries.dtype, value_dtype)
        return pair_distances(vectors, rows, columns, max_entries, digits).to(value_dtype)

    def estimates(self, entries: Tensor) -> Tensor:
        """Return the distances of a whole strip, for a dense result.

        An entry that rounding has made positive gives NaN. It is also beyond its row's `doubt_cutoffs`, so
        the caller replaces it, as it does every doubtful estimate, by one from `values`.
        """
        copy = entries.to(torch_dtype(self.dtype), copy=True, memory_format=torch.contiguous_format)
        return copy.mul_(self.square_factor).sqrt_()

    def doubt_cutoffs(self, vectors: PanelPair, entry_dtype: torch.dtype, max_entries: int) -> Tensor:
        """Return minus half the squared distance within which each row's pairs must be rescored.

        The rounding of a near pair's sum is proportional to its row's squared distance from the centre. So
        the limit is a share of that, with a margin over the error bound, and another for underflow.
        """
        limits = torch.finfo(entry_dtype)
        least_share = _CANCELLED_SHARE_IF_COARSE if self.error > _COARSE_ERROR else _CANCELLED_SHARE
        share = max(least_share, 8 * self.error)
        squares = _squares_about_centre(vectors, max_entries)
        return squares.mul_(-share / 2).sub_(limits.tiny / limits.eps).to(entry_dtype)


def _squares_about_centre(vectors: PanelPair, max_entries: int) -> Tensor:
    """Return each row's squared distance from the tile's centre, in float64."""
    values = vectors.rows.values
    assert vectors.rows.parameters is not None
    # The kernel uploads the centre as the first row of the parameters.
    centre = vectors.rows.parameters[0]
    squares = torch.zeros(len(values), dtype=torch.float64, device=values.device)
    for rows, along in stored_bands(values, max_entries):
        squares[rows].add_(reduce_rows(torch.sum, (values[rows, along] - centre[along]).square_()))
    return squares
