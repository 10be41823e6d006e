"""Runs block Lanczos over a matrix A: one pass for each block, until the leading eigenpairs of Aᴴ A converge.

`krylov.py` has the algebra. This module decides when to stop, and saves the subspace after each pass.
"""

import math

import numpy as np

from blockmm.algorithms.svd.krylov import Eigenpairs, Subspace
from blockmm.algorithms.svd.oriented import OrientedMatrix
from blockmm.algorithms.svd.progress import SvdProgress
from blockmm.planning.svd import SvdPlan
from blockmm.store.journal import Checkpoint
from blockmm.util.dtypes import double_of
from blockmm.util.tuning import TUNING

# The first block is random. Its residuals can be small merely because it has missed what stands out.
_MIN_PASSES = 2
# Lanczos gives up if the worst residual has not fallen to this share of its best within so many passes.
_IMPROVEMENT = 0.9
_MAX_PASSES_WITHOUT_IMPROVEMENT = 20
# It yields to the Gram product once its passes have cost as much as that would, and it has also taken this
# many times the passes that were expected. These three figures are heuristics.
_OVERRUN_BEFORE_GRAM = 1.5


class Lanczos:
    """The iteration, from a random block or from the subspace that an earlier run saved.

    The journal keeps the subspace as its sums, and the number of passes as their depth.
    """

    def __init__(
        self,
        oriented: OrientedMatrix,
        plan: SvdPlan,
        seed: int,
        checkpoint: Checkpoint,
        progress: SvdProgress,
    ) -> None:
        self._oriented = oriented
        self._plan = plan
        self._accuracy = oriented.accuracy
        self._seed = seed
        self._checkpoint = checkpoint
        self._progress = progress
        double = double_of(oriented.accuracy.dtype)
        _, width = oriented.matrix.sides
        saved = checkpoint.saved_sums()
        state = np.empty((2, width, 0), double) if saved is None else saved.view(double).reshape(2, width, -1)
        self._space = Subspace(state, plan.block, plan.basis)

    def leading_pairs(self) -> Eigenpairs | None:
        """Iterate until the pairs converge or stall. Return None once the Gram product is the cheaper."""
        if not self._oriented.passes_made:
            self._extend(None)
        best_ratio = math.inf
        passes_at_best = self._oriented.passes_made
        plan = self._plan
        max_passes_before_gram = max(plan.passes_before_gram, _OVERRUN_BEFORE_GRAM * plan.krylov_passes)
        while True:
            passes = self._oriented.passes_made
            pairs, least_value = self._space.ritz_pairs()
            wanted = pairs.leading(self._oriented.k)
            ratio = self._accuracy.worst_residual_ratio(wanted, least_value)
            if ratio < _IMPROVEMENT * best_ratio:
                best_ratio = ratio
                passes_at_best = passes
            has_converged = ratio <= 1 and passes >= _MIN_PASSES
            if has_converged or self._space.spans_everything:
                return wanted
            if passes >= max_passes_before_gram:
                return None
            has_stalled = passes >= passes_at_best + _MAX_PASSES_WITHOUT_IMPROVEMENT
            if has_stalled or passes >= TUNING.svd_max_passes:
                return wanted
            self._extend(pairs)

    def _extend(self, pairs: Eigenpairs | None) -> None:
        """Add one block to the subspace, with one pass over the matrix, and save it."""
        oriented = self._oriented
        # Each pass has a generator of its own, so that a resumed run draws the same numbers.
        random = np.random.default_rng([self._seed, oriented.passes_made])
        block = self._space.next_block(pairs, random)
        images = oriented.multiply("gram", block, None, self._progress.for_lanczos_pass(oriented.passes_made))
        self._space.extend(block, images)
        oriented.passes_made += 1
        # The journal counts this pass as 1 tile.
        self._checkpoint.save_sums(self._space.state, oriented.passes_made, 1)
