"""Verify a result of Euclidean distances.

Sampled distances are computed again from differences. To check all of them, their squares are restated as a
plain product, D² = [a, ‖a‖², 1] · [−2b, 1, ‖b‖²], which Freivalds' method can check. The vectors are centred
first, so that little cancels.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Source
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array
from blockmm.util.geometry import Box, cut, overlap, within
from blockmm.verification.claim import Claim, Sample, ScoreCheck
from blockmm.verification.reader import Reader

# A distance that was not rescored may have lost five bits. That is as bad as so many more additions.
_LOSS_WITHOUT_RESCORING = 2**5
_EQUIVALENT_ADDITIONS = 512
_CENTRE_LINES = 15  # The centre is the median of this many rows of A.
_LEAST_SAFE_NORM = 2.0**-450
# A lazy product is computed in float64 as it is read, so two reads of a vector may differ by this share.
_REREADING_ERROR = 2.0**-44


class _InFloat64(Source):
    """Entries that are computed from those of a matrix, and stored in the same orientation."""

    def __init__(self, matrix: Matrix, sides: tuple[int, int]) -> None:
        layout = matrix.view.layout
        # Reading an entry also holds the stored one, and a temporary in float64.
        scratch = layout.scratch_per_entry + matrix.dtype.itemsize + 8
        self.name = matrix.name
        self.shape = sides[::-1] if matrix.transposed else sides
        self.dtype = FLOAT64
        self.layout = replace(layout, scratch_per_entry=scratch, is_zero_copy=False)
        self._matrix = matrix

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fingerprint(self) -> None:
        # These matrices exist only during a check, so no stored result needs to recognise them.
        return None


class _Squared(_InFloat64):
    """The squares of a result's distances."""

    def read(self, box: Box, into: Array) -> None:
        into[...] = Matrix(self._matrix.view).read(box)
        into *= np.abs(into)  # a negative distance must stay wrong


class _Lifted(_InFloat64):
    """The rows of `vectors`, less the centre and times `factor`, followed by the two `added_columns`."""

    def __init__(self, vectors: Matrix, centre: Array, added_columns: Array, factor: int) -> None:
        super().__init__(vectors, (vectors.sides[0], vectors.sides[1] + 2))
        self._centre = centre
        self._added_columns = added_columns
        self._factor = factor

    def read(self, box: Box, into: Array) -> None:
        if self._matrix.transposed:
            box = box.T
            into = into.T
        rows, columns = box
        depth = len(self._centre)
        if own := overlap(columns, range(depth)):
            centred = self._matrix.read(Box(rows, own)) - self._centre[own.start : own.stop]
            np.multiply(centred, self._factor, out=into[:, within(own, columns)])
        if added := overlap(columns, range(depth, depth + 2)):
            wanted = slice(added.start - depth, added.stop - depth)
            into[:, within(added, columns)] = self._added_columns[rows.start : rows.stop, wanted]


class DistanceCheck(ScoreCheck):
    """Tells the verifier what a result of distances should hold."""

    def recompute(self, claim: Claim, sample: Sample, memory: int) -> tuple[Array, Array]:
        """Return the sampled distances, and how far the stored ones may be from them."""
        distances, row_norms = _sampled_distances(claim, sample, memory)
        # A rescored distance is allowed the relative error of a value that is stored in float32.
        relative_error = claim.stored_error(FLOAT32)[0]
        # A thorough check samples only selections, whose distances were all rescored. A spot check may be
        # looking at a dense result.
        if sample.is_spot_check:
            relative_error += _LOSS_WITHOUT_RESCORING * claim.rounding.relative_error
        # Distances under `tiny` may be flushed to zero. Those over `largest` may overflow, and so are
        # excused.
        tiny, largest = claim.rounding.limits
        tolerances = relative_error * distances + tiny
        if FLOAT64 in (claim.a.dtype, claim.b.dtype):
            tolerances += _REREADING_ERROR * row_norms[:, None]
        return distances, np.where(distances <= largest, tolerances, np.inf)

    def held_bytes(self, claim: Claim) -> int:
        """Return the size of both operands' added columns, and of the rows that give the centre."""
        return 16 * (claim.a.sides[0] + claim.b.sides[1]) + 16 * _CENTRE_LINES * claim.a.sides[1]

    def as_product(self, claim: Claim, result: Matrix, memory: int) -> tuple[Claim, Matrix]:
        """Return the claim that the squared distances are a plain product, and those squares."""
        reader = Reader(claim, memory)
        centre = _centre_of(claim.a)

        def lifted(vectors: Matrix, norm_column: int, factor: int) -> Matrix:
            # One added column has the squared norms, and the other has ones.
            added = np.ones((vectors.sides[0], 2))
            added[:, norm_column] = 0
            for box, values in reader.blocks(vectors):
                rows, along = box.slices
                added[rows, norm_column] += np.square(values - centre[along]).sum(1)
            return Matrix(_Lifted(vectors, centre, added, factor), vectors.transposed)

        a = lifted(claim.a, norm_column=0, factor=1)
        b = lifted(claim.b.T, norm_column=1, factor=-2).T
        rounding = claim.rounding._replace(longest_sum=claim.rounding.longest_sum + _EQUIVALENT_ADDITIONS)
        return Claim(a, b, rounding), Matrix(_Squared(result, result.sides), result.transposed)


def _sampled_distances(claim: Claim, sample: Sample, memory: int) -> tuple[Array, Array]:
    """Compute the sampled pairs' distances from their differences, and the norms of the sampled rows."""
    distances = np.zeros((len(sample.rows), len(sample.columns)))
    row_norms = np.zeros(len(sample.rows))
    if not distances.size:
        return distances, row_norms
    reader = Reader(claim, memory)
    for stretch in cut(range(claim.a.sides[1]), max(1, reader.entries // len(sample.rows))):
        rows = [
            claim.a.read(Box(range(row, row + 1), stretch))[0].astype(reader.dtype) for row in sample.rows
        ]
        row_norms = np.hypot(row_norms, [column_norms(row[:, None])[0] for row in rows])
        part_of_b = Box(stretch, sample.columns)
        for box, values in reader.blocks(claim.b, part_of_b):
            along, columns = box.within(part_of_b)
            for row, totals in zip(rows, distances, strict=True):
                totals[columns] = np.hypot(totals[columns], column_norms(values - row[along, None]))
    return distances, row_norms


def column_norms(values: Array) -> Array:
    """Return each column's norm. Those whose squares may leave the range take a slower way without any."""
    norms: Array = np.sqrt(np.einsum("ij,ij->j", values, values))
    is_unsafe = (norms < _LEAST_SAFE_NORM) | np.isinf(norms)
    norms[is_unsafe] = np.hypot.reduce(values[:, is_unsafe], initial=0)
    return norms


def _centre_of(vectors: Matrix) -> Array:
    """Return the median of a few evenly spaced rows, in which anything that is not finite counts as 0."""
    height, depth = vectors.sides
    if not height:
        return np.zeros(depth)
    chosen = np.linspace(0, height - 1, min(height, _CENTRE_LINES)).astype(int)
    rows = np.vstack([vectors.read(Box(range(row, row + 1), range(depth))).astype(FLOAT64) for row in chosen])
    centre: Array = np.median(np.nan_to_num(rows, copy=False, posinf=0, neginf=0), 0)
    return centre
