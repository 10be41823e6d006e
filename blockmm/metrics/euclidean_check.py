"""A claim about distances as one about a product: D² = [a, ‖a‖², 1] · [−2b, 1, ‖b‖²], about a centre."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Source
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array
from blockmm.util.geometry import Box, cut, overlap, within
from blockmm.verification.claim import Claim, Sample, ScoreCheck
from blockmm.verification.reader import Reader

# A distance that was not recomputed may have lost five bits, which is as bad as this many more additions.
_CANCELLATION = 512
_CENTRE_LINES = 15


class _InFloat64(Source):
    """Entries that are computed from those of a matrix, and stored in the same orientation."""

    def __init__(self, matrix: Matrix, sides: tuple[int, int]) -> None:
        layout = matrix.view.layout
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
        return None


class _Squared(_InFloat64):
    def read(self, box: Box, into: Array) -> None:
        into[...] = Matrix(self._matrix.view).read(box)
        into *= np.abs(into)  # a negative distance must stay wrong


class _Lifted(_InFloat64):
    """Of a matrix whose rows are the vectors, and stored as that is."""

    def __init__(self, vectors: Matrix, centre: Array, ends: Array, factor: int) -> None:
        super().__init__(vectors, (vectors.sides[0], vectors.sides[1] + 2))
        self._centre = centre
        self._ends = ends
        self._factor = factor

    def read(self, box: Box, into: Array) -> None:
        (rows, columns), into = (box.T, into.T) if self._matrix.transposed else (box, into)
        depth = len(self._centre)
        if own := overlap(columns, range(depth)):
            centred = self._matrix.read(Box(rows, own)) - self._centre[own.start : own.stop]
            np.multiply(centred, self._factor, out=into[:, within(own, columns)])
        if added := overlap(columns, range(depth, depth + 2)):
            into[:, within(added, columns)] = self._ends[
                rows.start : rows.stop, added.start - depth : added.stop - depth
            ]


class DistanceCheck(ScoreCheck):
    def recompute(self, claim: Claim, sample: Sample, memory: int) -> tuple[Array, Array]:
        reader, squares = Reader(claim, memory), np.zeros((len(sample.rows), len(sample.columns)))
        for ks in (
            cut(range(claim.a.sides[1]), max(1, reader.entries // len(squares))) if squares.size else ()
        ):
            lines = [
                claim.a.read(Box(range(row, row + 1), ks))[0].astype(reader.dtype) for row in sample.rows
            ]
            for box, values in reader.blocks(claim.b, Box(ks, sample.columns)):
                along, columns = box.within(Box(ks, sample.columns))
                for line, total in zip(lines, squares, strict=True):
                    total[columns] += np.square(values - line[along, None]).sum(0)
        distances, (tiny, largest) = np.sqrt(squares), claim.rounding.limits
        # A selection's distances are all recomputed. Those of a dense result may have lost five bits.
        relative = (
            claim.rounding.relative_error * (32 if sample.is_spot_check else 0)
            + claim.stored_error(FLOAT32)[0]
        )
        return distances, np.where(distances <= largest, relative * distances + tiny, np.inf)

    def held_bytes(self, claim: Claim) -> int:
        return 16 * (claim.a.sides[0] + claim.b.sides[1]) + 16 * _CENTRE_LINES * claim.a.sides[1]

    def as_product(self, claim: Claim, result: Matrix, memory: int) -> tuple[Claim, Matrix]:
        (height, depth), reader = claim.a.sides, Reader(claim, memory)
        rows = np.linspace(0, height - 1, min(height, _CENTRE_LINES)).astype(int)
        lines = [
            np.nan_to_num(
                claim.a.read(Box(range(row, row + 1), range(depth))).astype(FLOAT64), posinf=0, neginf=0
            )
            for row in rows
        ]
        centre = np.median(np.vstack(lines), 0) if lines else np.zeros(depth)

        def lifted(vectors: Matrix, place: int, factor: int) -> Matrix:
            ends = np.ones((vectors.sides[0], 2))
            ends[:, place] = 0
            for box, values in reader.blocks(vectors):
                ends[box.slices[0], place] += np.square(values - centre[box.slices[1]]).sum(1)
            return Matrix(_Lifted(vectors, centre, ends, factor), vectors.transposed)

        rounding = claim.rounding._replace(longest_sum=claim.rounding.longest_sum + _CANCELLATION)
        squares = Claim(lifted(claim.a, 0, 1), lifted(claim.b.T, 1, -2).T, rounding)
        return squares, Matrix(_Squared(result, result.sides), result.transposed)
