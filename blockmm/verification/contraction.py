"""Check K @ W, where K is a product that was never stored, by computing some rows of K again in float64.

Freivalds' method does not apply, since a function of a product cannot be multiplied by a vector without
computing all of it. A `Claim` here describes K, but its factors and addend are those of the result.
"""

import numpy as np

from blockmm.errors import VerificationError
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, double_of, product_dtype
from blockmm.util.geometry import Box, cut
from blockmm.verification.claim import Claim, Rounding, Sample
from blockmm.verification.entries import recompute
from blockmm.verification.report import Verification, name_lines

_SAMPLED_ROWS = 32
_SPOT_CHECKED_ROWS = 2
_BYTES_PER_ENTRY = 320  # of K or of the weights, so that a stretch's arrays take half of the memory at most


def check_contraction(
    claim: Claim, weights: Matrix, weighting: Rounding, result: Matrix, memory: int, is_thorough: bool
) -> Verification:
    """Raise a `VerificationError` if any of a few random rows of `result` is wrong.

    `weighting` is the arithmetic in which K's entries were multiplied by the weights and added up.
    """
    height, width = result.sides
    row_count = min(height, _SAMPLED_ROWS if is_thorough else _SPOT_CHECKED_ROWS)
    rows = np.sort(np.random.default_rng().choice(height, row_count, replace=False))

    def sampled(matrix: Matrix) -> Array:
        return np.vstack([matrix.read(Box(range(row, row + 1), range(width))) for row in rows])

    with np.errstate(all="ignore"):
        sums, tolerances = _weighted_rows(claim, rows, weights, weighting, memory, is_thorough)
        scaled = claim.alpha * sums
        added = 0 if claim.addend is None else claim.beta * sampled(claim.addend).astype(claim.dtype)
        relative, absolute = claim._replace(rounding=weighting).stored_error(result.dtype)
        tolerances = abs(claim.alpha) * tolerances + relative * (np.abs(scaled) + np.abs(added)) + absolute
        is_wrong = ~(np.abs(sampled(result) - scaled - added) <= tolerances) & np.isfinite(tolerances)
    if wrong_rows := tuple(map(int, rows[is_wrong.any(1)])):
        raise VerificationError(
            f"{result.name} is wrong in the sampled rows or columns {name_lines(wrong_rows)}"
        )
    is_judged = np.isfinite(tolerances)
    sensitivity, typical = (
        float(np.median(each[is_judged])) if is_judged.any() else np.inf
        for each in (tolerances, np.abs(scaled + added))
    )
    return Verification(
        sensitivity, typical_entry=typical, is_conclusive=sensitivity < typical, _sampled_lines=row_count
    )


def _weighted_rows(
    claim: Claim, rows: Array, weights: Matrix, weighting: Rounding, memory: int, is_thorough: bool
) -> tuple[Array, Array]:
    """Return some rows of K @ W, and how far the rounding of K and of its weighting may have moved them."""
    depth, width = weights.sides
    dtype = double_of(product_dtype(claim.dtype, weighting.sum_dtype))
    sums = np.zeros((len(rows), width), dtype)
    inherited = np.zeros(sums.shape)
    magnitudes = np.zeros(sums.shape)
    bare = claim._replace(alpha=1, beta=1, addend=None)
    tiny, largest = weighting.limits
    for columns in cut(range(depth), max(1, memory // _BYTES_PER_ENTRY // (len(rows) + width))):
        entries, tolerances = recompute(bare, Sample(rows, columns, is_spot_check=not is_thorough), memory)
        values = weights.read(Box(columns, range(width))).astype(dtype)
        sums += entries @ values
        inherited += (tolerances + tiny) @ np.abs(values)
        magnitudes += np.abs(entries) @ np.abs(values)
    tolerances = inherited + weighting.relative_error * magnitudes + depth * tiny
    # A sum that may rightly have overflowed cannot be judged.
    return sums, np.where(magnitudes <= largest, tolerances, np.inf)
