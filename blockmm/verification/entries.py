"""Check some of a result's entries by computing them again in float64."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from blockmm.errors import VerificationError
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut
from blockmm.verification.claim import MARGIN, Claim, Reader, Sample, name_lines, scaled_sizes

_MOST_ROWS, _FEWEST_ROWS = 32, 4
_BYTES_PER_ENTRY = 320  # of a sample, so that its dozen arrays take half of the memory at most
_SPOT_CHECK_SIDE = 3
LEAST_MEMORY = 1 << 16


def sample_rows(claim: Claim, memory: int) -> Sample:
    """Pick whole rows at random; or, where even a few do not fit in `memory`, a stretch of each."""
    height, width = claim.a.sides[0], claim.b.sides[1]
    random = np.random.default_rng()
    entries = memory // _BYTES_PER_ENTRY
    count = min(height, _MOST_ROWS, max(_FEWEST_ROWS, entries // max(1, width)))
    length = min(width, max(1, entries // max(1, count)))
    start = int(random.integers(width - length + 1))
    rows = np.sort(random.choice(height, count, replace=False))
    return Sample(rows, range(start, start + length), is_spot_check=False)


def sample_around(claim: Claim, row: int, column: int) -> Sample:
    """Pick the few entries of a spot check, starting at a given one."""
    rows = range(claim.a.sides[0])[row:][:_SPOT_CHECK_SIDE]
    columns = range(claim.b.sides[1])[column:][:_SPOT_CHECK_SIDE]
    return Sample(np.array(rows, int), columns, is_spot_check=True)


def recompute(claim: Claim, sample: Sample, memory: int) -> tuple[Array, Array]:
    """The sample's entries of `a @ b`, and how far rounding may move each: infinitely, if it may overflow."""
    if claim.score_check:
        return claim.score_check.recompute(claim, sample, memory)
    reader, rounding, depth = Reader(claim, memory), claim.rounding, claim.a.sides[1]
    shape = len(sample.rows), len(sample.columns)
    sums, (terms, parts) = np.zeros(shape, reader.dtype), np.zeros((2, *shape))
    (a_peaks, a_norms), (b_peaks, b_norms) = np.zeros((2, shape[0])), np.zeros((2, shape[1]))
    for part in claim.parts_of_k if all(shape) else ():
        partial = np.zeros_like(sums)
        for ks in cut(part, max(1, reader.entries // shape[0])):
            lines = np.vstack([claim.a.read(Box(range(row, row + 1), ks)) for row in sample.rows]).astype(
                reader.dtype
            )
            row_peaks, row_squares = scaled_sizes(lines)
            a_peaks, a_norms = (
                np.maximum(a_peaks, row_peaks),
                np.hypot(a_norms, row_peaks * np.sqrt(row_squares.sum(1))),
            )
            for box, values in reader.blocks(claim.b, Box(ks, sample.columns)):
                along, columns = box.within(Box(ks, sample.columns))
                peaks, squares = scaled_sizes(values.T)
                b_peaks[columns] = np.maximum(b_peaks[columns], peaks)
                b_norms[columns] = np.hypot(b_norms[columns], peaks * np.sqrt(squares.sum(1)))
                partial[:, columns] += lines[:, along] @ values
                sizes = np.sqrt(row_squares[:, along] @ squares.T) * row_peaks[:, None] * peaks
                terms[:, columns] = np.hypot(terms[:, columns], sizes)
        sums += partial
        parts += np.abs(partial)

    worst, (tiny, largest) = np.outer(a_norms, b_norms), rounding.limits
    if rounding.strassen:
        # Lines that it was summed with may be denser, and their peaks some times as high.
        sizes = np.outer(a_peaks, b_peaks) * depth * 4**rounding.strassen
    else:
        sizes = worst if sample.is_spot_check else np.minimum(worst, MARGIN * (terms + parts))
    if any(offsets := claim.offsets):
        sizes = sizes + np.add.outer(offsets[1] * a_norms, offsets[0] * b_norms)
    slack = rounding.relative_error * sizes + MARGIN * tiny * (
        depth + math.sqrt(depth) * np.add.outer(a_norms, b_norms)
    )
    slack += rounding.subnormal_error(depth) * (np.outer(a_peaks, b_norms) + np.outer(a_norms, b_peaks))
    reach = np.maximum(worst * max(1, abs(claim.alpha)), np.maximum.outer(a_peaks, b_peaks))
    return sums, np.where(reach <= largest, slack, np.inf)


def spot_check(claim: Claim, c: Matrix, memory: int) -> None:
    """Check a few entries of a dense result."""
    if 0 in c.sides:
        return
    row, column = map(int, np.random.default_rng().integers(c.sides))
    sample = sample_around(claim, row, column)
    box = Box(range(row, row + len(sample.rows)), sample.columns)
    with np.errstate(all="ignore"):
        sums, slack = recompute(claim, sample, memory)
        added = claim.beta * claim.addend.read(box).astype(claim.dtype) if claim.addend else 0
        relative, absolute = claim.stored_error(c.dtype)
        slack = abs(claim.alpha) * slack + relative * (np.abs(claim.alpha * sums) + np.abs(added)) + absolute
        is_off = ~(np.abs(c.read(box) - (claim.alpha * sums + added)) <= slack) & np.isfinite(slack)
    _require_none(sample.rows[is_off.any(1)], c.name)


def check_selection(
    claim: Claim,
    sample: Sample,
    kept: Iterable[tuple[Array, Array, float]],
    scores_of: Callable[[int, Array], Array],
    name: str,
    memory: int,
) -> None:
    """What was kept must be right, and nothing better may have been left.

    `kept` has each row's columns and values, and the score that no other entry may beat. `scores_of` turns
    a row's sampled entries into scores, -inf where an entry is not eligible.
    """
    wrong = []
    with np.errstate(all="ignore"):
        for row, sums, slack, (columns, values, bar) in zip(
            sample.rows, *recompute(claim, sample, memory), kept, strict=True
        ):
            is_sampled = (columns >= sample.columns.start) & (columns < sample.columns.stop)
            positions, scores = columns[is_sampled] - sample.columns.start, scores_of(int(row), sums.copy())
            scores[positions] = -np.inf
            is_off = ~(np.abs(values[is_sampled] - sums[positions]) <= slack[positions]) & np.isfinite(
                slack[positions]
            )
            if is_off.any() or (scores - slack > bar).any():
                wrong.append(row)
    _require_none(wrong, name)


def _require_none(rows: Iterable[int], name: str) -> None:
    if wrong := tuple(map(int, rows)):
        raise VerificationError(f"{name} is wrong in the sampled rows {name_lines(wrong)}")
