"""Check a selection by recomputing some of the product's rows in full."""

from collections.abc import Callable

import numpy as np

from blockmm.dtypes import FLOAT64, Array
from blockmm.errors import VerificationError
from blockmm.geometry import Box
from blockmm.verification.freivalds import Claim, name_lines

_SAMPLED_ROWS = 32

# Given a row's number and entries: the columns and values that were kept, the scores by which the others
# were passed over (-inf where one was not eligible), and the score that none of them may beat.
Selected = Callable[[int, Array], tuple[Array, Array, Array, float]]


def check_sampled_rows(claim: Claim, selected: Selected, name: str, memory: int) -> None:
    """What was kept must be right, and nothing better may have been left."""
    (height, depth), width = claim.a.sides, claim.b.sides[1]
    count = min(height, _SAMPLED_ROWS, max(1, memory // (32 * (depth + width) + 1)))
    rows = np.sort(np.random.default_rng().choice(height, count, replace=False))
    lines = np.zeros((count, depth))
    for line, row in zip(lines, rows, strict=True):
        line[:] = claim.a.read(Box(range(row, row + 1), range(depth)))[0]
    entries, squares, wrong = np.zeros((count, width)), np.zeros(width), []
    with np.errstate(all="ignore"):
        for box, stored in claim.b.scan(max(64, min(1 << 20, memory // 128))):
            values = stored.astype(FLOAT64)
            entries[:, box.slices[1]] += lines[:, box.slices[0]] @ values
            squares[box.slices[1]] += np.einsum("ij,ij->j", values, values)

        for row, line, expected in zip(map(int, rows), lines, entries, strict=True):
            slack = claim.rounding.relative_error * np.linalg.norm(line) * np.sqrt(squares)
            slack += depth * np.finfo(np.float32).tiny
            columns, values, scores, bar = selected(row, expected.copy())
            scores[columns] = -np.inf
            is_off = ~(np.abs(values - expected[columns]) <= slack[columns]) & np.isfinite(slack[columns])
            if is_off.any() or (scores - slack > bar).any():
                wrong.append(row)
    if wrong:
        raise VerificationError(f"{name} is wrong in the sampled rows {name_lines(tuple(wrong))}")
