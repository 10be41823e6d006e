"""Check a sample of a result's entries, by computing them again in float64.

This serves the quick spot check of any result, and the thorough check of one that keeps only some entries,
to which Freivalds' method does not apply.

A `Claim` says what the result should be, and how it was rounded. A *line* is a row of A or a column of B, and
its *peak* is its largest magnitude.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from blockmm.errors import VerificationError
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, cut
from blockmm.verification.claim import SAFETY_FACTOR, Claim, Sample
from blockmm.verification.reader import LineSizes, Reader, RowMagnitudes
from blockmm.verification.report import name_lines

LEAST_MEMORY = 1 << 16
_MIN_SAMPLED_ROWS = 4
_MAX_SAMPLED_ROWS = 32
_BYTES_PER_ENTRY = 320  # of a sample, so that its dozen arrays take half of the memory at most
_SPOT_CHECK_SIDE = 3


def sample_rows(claim: Claim, memory: int) -> Sample:
    """Pick whole rows at random; or, where even a few do not fit in `memory`, a stretch of each."""
    height = claim.a.sides[0]
    width = claim.b.sides[1]
    max_entries = memory // _BYTES_PER_ENTRY
    row_count = min(height, _MAX_SAMPLED_ROWS, max(_MIN_SAMPLED_ROWS, max_entries // max(1, width)))
    column_count = min(width, max(1, max_entries // max(1, row_count)))
    random = np.random.default_rng()
    first_column = int(random.integers(width - column_count + 1))
    rows = np.sort(random.choice(height, row_count, replace=False))
    return Sample(rows, range(first_column, first_column + column_count), is_spot_check=False)


def sample_around(claim: Claim, row: int, column: int) -> Sample:
    """Pick the few entries of a spot check, starting at a given one."""
    rows = range(claim.a.sides[0])[row:][:_SPOT_CHECK_SIDE]
    columns = range(claim.b.sides[1])[column:][:_SPOT_CHECK_SIDE]
    return Sample(np.array(rows, int), columns, is_spot_check=True)


def spot_check(claim: Claim, c: Matrix, memory: int) -> None:
    """Check a few neighbouring entries of a result that holds all of them, at a random place."""
    if 0 in c.sides:
        return
    row, column = map(int, np.random.default_rng().integers(c.sides))
    _check_sample(claim, sample_around(claim, row, column), c, memory)


def check_rows(claim: Claim, c: Matrix, memory: int) -> None:
    """Check some whole rows of a result that holds all of its entries, where Freivalds' method cannot."""
    if 0 not in c.sides:
        _check_sample(claim, sample_rows(claim, memory), c, memory)


def _check_sample(claim: Claim, sample: Sample, c: Matrix, memory: int) -> None:
    def read(matrix: Matrix) -> Array:
        return np.vstack([matrix.read(Box(range(row, row + 1), sample.columns)) for row in sample.rows])

    with np.errstate(all="ignore"):
        sums, sum_tolerances = recompute(claim, sample, memory)
        scaled = claim.alpha * sums
        added = 0 if claim.addend is None else claim.beta * read(claim.addend).astype(claim.dtype)
        relative, absolute = claim.stored_error(c.dtype)
        tolerances = (
            abs(claim.alpha) * sum_tolerances + relative * (np.abs(scaled) + np.abs(added)) + absolute
        )
        is_wrong = _is_wrong(read(c), scaled + added, tolerances)
    _raise_if_any(sample.rows[is_wrong.any(1)], c.name)


def check_selection(
    claim: Claim,
    sample: Sample,
    kept: Iterable[tuple[Array, Array, float]],
    scores_of: Callable[[int, Array], Array],
    name: str,
    memory: int,
) -> None:
    """Check a result that keeps only some entries: those must be right, and no better one may be missing.

    For each sampled row, `kept` gives the columns and values that were kept, and the cutoff: the score that
    no other entry may beat. `scores_of` turns a row's number and its sampled entries into scores, with -inf
    for an entry that is not eligible. It may change the entries in place.
    """
    wrong_rows = []
    with np.errstate(all="ignore"):
        all_entries, all_tolerances = recompute(claim, sample, memory)
        for row, entries, tolerances, (columns, values, cutoff) in zip(
            sample.rows, all_entries, all_tolerances, kept, strict=True
        ):
            is_sampled = (columns >= sample.columns.start) & (columns < sample.columns.stop)
            positions = columns[is_sampled] - sample.columns.start
            has_wrong_value = _is_wrong(values[is_sampled], entries[positions], tolerances[positions]).any()

            other_scores = scores_of(int(row), entries.copy())
            other_scores[positions] = -np.inf
            misses_better_entry = (other_scores - tolerances > cutoff).any()
            if has_wrong_value or misses_better_entry:
                wrong_rows.append(row)
    _raise_if_any(wrong_rows, name)


def _is_wrong(found: Array, expected: Array, tolerances: Array) -> Array:
    """Mark the entries that are out of tolerance or wrongly NaN, unless their tolerance is not finite."""
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    is_close = is_same | (np.abs(found - expected) <= tolerances)
    is_wrong: Array = ~is_close & np.isfinite(tolerances)
    return is_wrong


def _raise_if_any(wrong_rows: Iterable[int], name: str) -> None:
    if rows := tuple(map(int, wrong_rows)):
        raise VerificationError(f"{name} is wrong in the sampled rows {name_lines(rows)}")


def recompute(claim: Claim, sample: Sample, memory: int) -> tuple[Array, Array]:
    """Return the sample's entries of `a @ b`, or its scores, and how far rounding may have moved each.

    The tolerance is infinite for an entry that may rightly have overflowed.
    """
    if claim.score_check:
        return claim.score_check.recompute(claim, sample, memory)
    product = _multiply_sample(claim, sample, Reader(claim, memory))
    return product.sums, _tolerances(claim, product, sample.is_spot_check)


class _SampledProduct(NamedTuple):
    """A sample's entries of `a @ b`, with the sizes of what was rounded on the way to them."""

    sums: Array
    term_norms: Array  # for each entry, the norm of the terms that it is the sum of
    part_sizes: Array  # and the magnitudes of its sums over a few stretches of the depth, added up
    a_rows: LineSizes
    b_columns: LineSizes


def _multiply_sample(claim: Claim, sample: Sample, reader: Reader) -> _SampledProduct:
    """Multiply the sampled rows of A by the sampled columns of B, and read each of them once."""
    height = len(sample.rows)
    width = len(sample.columns)
    sums = np.zeros((height, width), reader.dtype)
    term_norms = np.zeros((height, width))
    part_sizes = np.zeros((height, width))
    product = _SampledProduct(sums, term_norms, part_sizes, LineSizes(height), LineSizes(width))
    if not sums.size:
        return product
    for part in claim.parts_of_k:
        part_sums = np.zeros_like(sums)
        for depth in cut(part, max(1, reader.entries // height)):
            stored_rows = [claim.a.read(Box(range(row, row + 1), depth)) for row in sample.rows]
            a_values = np.vstack(stored_rows).astype(reader.dtype)
            a_magnitudes = RowMagnitudes.of(a_values)
            product.a_rows.add(a_magnitudes)
            b_box = Box(depth, sample.columns)
            for block, b_values in reader.blocks(claim.b, b_box):
                along, columns = block.within(b_box)
                b_magnitudes = RowMagnitudes.of(b_values.T)
                product.b_columns.add(b_magnitudes, columns)
                part_sums[:, columns] += a_values[:, along] @ b_values
                # This gives √Σ(a·b)² for each entry, with the peaks taken out so that no square overflows.
                squares = a_magnitudes.relative_squares[:, along] @ b_magnitudes.relative_squares.T
                block_norms = np.sqrt(squares) * a_magnitudes.peaks[:, None] * b_magnitudes.peaks
                term_norms[:, columns] = np.hypot(term_norms[:, columns], block_norms)
        sums += part_sums
        part_sizes += np.abs(part_sums)
    return product


def _tolerances(claim: Claim, product: _SampledProduct, allows_worst_case: bool) -> Array:
    """Return how far the claim's rounding may have moved each entry of a sample."""
    rounding = claim.rounding
    depth = claim.a.sides[1]
    a, b = product.a_rows, product.b_columns
    tiny, largest = rounding.limits
    # By the Cauchy–Schwarz inequality, no partial sum is larger than this.
    max_sums = np.outer(a.norms, b.norms)

    # Find the size of the values that were rounded, of which the error is a share.
    if rounding.strassen_levels:
        # The lines that a line was added to may be denser than it is, and their peaks some times as high.
        sizes = np.outer(a.peaks, b.peaks) * depth * 4**rounding.strassen_levels
    elif allows_worst_case:
        sizes = max_sums
    else:
        # Typically, only the terms themselves and a few partial sums set the size.
        sizes = np.minimum(max_sums, SAFETY_FACTOR * (product.term_norms + product.part_sizes))
    a_offset, b_offset = claim.deferred_offsets
    # Means of up to these sizes may have been subtracted only after the product, and were rounded in it.
    if a_offset or b_offset:
        sizes = sizes + np.add.outer(b_offset * a.norms, a_offset * b.norms)

    # Each term may be flushed to zero, and so may each entry of an operand, which meets the other's line.
    underflow = SAFETY_FACTOR * tiny * (depth + math.sqrt(depth) * np.add.outer(a.norms, b.norms))
    tolerances = rounding.relative_error * sizes + underflow
    tolerances += rounding.subnormal_error(depth) * (np.outer(a.peaks, b.norms) + np.outer(a.norms, b.peaks))
    # An entry whose sums or operands may have overflowed cannot be judged.
    max_values = np.maximum(max_sums * max(1, abs(claim.alpha)), np.maximum.outer(a.peaks, b.peaks))
    return np.where(max_values <= largest, tolerances, np.inf)
