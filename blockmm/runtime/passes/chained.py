"""Passes over a plain product A B, which are those over its two factors: (A B) v is A (B v).

A *pass* multiplies a matrix by a thin *block* of vectors: "forward" by the matrix, "backward" by its
transpose, and "gram" by the matrix and then by its adjoint.
"""

from typing import NamedTuple

import numpy as np

from blockmm.kernels.band import Direction
from blockmm.matrix.matrix import Matrix
from blockmm.planning.fused_passes import ChainedPassPlan
from blockmm.runtime.base import Heartbeat, Passes
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import Array, double_of
from blockmm.util.geometry import cut


class Factor(NamedTuple):
    """One factor, with passes over it or over its transpose, whichever way it is stored."""

    passes: Passes
    is_transposed: bool

    @property
    def T(self) -> "Factor":
        return Factor(self.passes, not self.is_transposed)

    def times(self, block: Array, heartbeat: Heartbeat) -> Array:
        """Return the factor times a block."""
        return self.passes.run("backward" if self.is_transposed else "forward", block, heartbeat=heartbeat)

    def adjoint_times(self, block: Array, heartbeat: Heartbeat) -> Array:
        """Return Aᴴ V as conj(Aᵀ conj(V)), so that only thin matrices are conjugated."""
        return self.T.times(block.conj(), heartbeat).conj()

    def gram(self, block: Array, heartbeat: Heartbeat) -> Array:
        """Return the adjoint times the factor times a block, in one read if its storage allows."""
        if self.is_transposed:
            return self.adjoint_times(self.times(block, heartbeat), heartbeat)
        return self.passes.run("gram", block, heartbeat=heartbeat)


class ChainedPasses(Passes):
    """Multiplies by one factor and then by the other, so that no entry of their product is ever computed."""

    def __init__(self, matrix: Matrix, left: Factor, right: Factor, timeline: Timeline) -> None:
        """Where one factor is the other's transpose, both may have the same passes."""
        self._matrix = matrix
        self._left = left
        self._right = right
        self._timeline = timeline
        # The block of the last pass over only some rows, and the part of the work that all rows share.
        self._shared: tuple[Array, Array] | None = None
        self.plan = ChainedPassPlan.of(left.passes.plan, right.passes.plan)

    @property
    def matrix(self) -> Matrix:
        return self._matrix

    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
        sums_squares: bool = False,
    ) -> Array:
        """Multiply as `Passes.run` says. Only a forward pass may be limited to some `rows`."""
        # The squares of all the rows are counted with the last of them, since a part would cost as much.
        if sums_squares and (rows is None or rows.stop == self._matrix.sides[0]):
            self._timeline.tally.sum_of_squares += self._sum_of_squares(block, heartbeat)
        left, right = self._left, self._right
        if rows is not None:
            assert direction == "forward"
            return self._rows_of_product(block, rows, heartbeat)
        if direction == "forward":
            return left.times(right.times(block, heartbeat), heartbeat)
        if direction == "backward":
            return right.T.times(left.T.times(block, heartbeat), heartbeat)
        return right.adjoint_times(left.gram(right.times(block, heartbeat), heartbeat), heartbeat)

    def _rows_of_product(self, block: Array, rows: range, heartbeat: Heartbeat) -> Array:
        """Return some rows of a forward pass. The next rows, for the same block, do not read B again."""
        left = self._left
        if not self._shared or not np.array_equal(self._shared[0], block):
            shared = self._right.times(block, heartbeat)
            # Passes over A's transpose give all the rows at once.
            self._shared = block.copy(), left.times(shared, heartbeat) if left.is_transposed else shared
        shared = self._shared[1]
        if left.is_transposed:
            return shared[rows.start : rows.stop].copy()
        return left.passes.run("forward", shared, rows, heartbeat)

    def _sum_of_squares(self, model: Array, heartbeat: Heartbeat) -> float:
        """Return the product's squared norm, from passes over unit vectors, in blocks as wide as `model`.

        It is the trace of Aᴴ A B Bᴴ, which takes a unit vector for each column of A. Where the product has
        fewer columns than that, their own squares are summed instead. The vectors are in double precision,
        since Aᴴ A and B Bᴴ square both the factors' range and any cancellation between their terms.
        """
        left, right = self._left, self._right
        depth = left.passes.matrix.sides[0 if left.is_transposed else 1]
        width = self._matrix.sides[1]
        length = min(depth, width)
        total = 0.0
        for lines in cut(range(length), model.shape[1]):
            units = np.eye(length, len(lines), -lines.start, double_of(model.dtype))
            if depth > width:
                first = second = self.run("forward", units, None, heartbeat)
            else:
                first = left.gram(units, heartbeat)
                second = right.T.gram(units, heartbeat).conj()
            total += float(np.vdot(first.astype(double_of(first.dtype), copy=False), second).real)
        return total

    def close(self) -> None:
        self._left.passes.close()
        self._right.passes.close()
