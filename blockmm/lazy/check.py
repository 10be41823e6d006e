"""Verify the entries of a mapped product, by computing a sample of them again through the map."""

from typing import NoReturn

import numpy as np

from blockmm.expressions.errors import propagate_errors
from blockmm.lazy.entry_map import EntryMap
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, double_of
from blockmm.util.geometry import Box
from blockmm.verification.claim import Claim, Sample, ScoreCheck
from blockmm.verification.entries import recompute


class MappedCheck(ScoreCheck):
    """Recomputes scores as `scores` does, or as plain products, and carries their errors through a map."""

    has_product_form = False

    def __init__(self, entry_map: EntryMap, scores: ScoreCheck | None) -> None:
        self._entry_map = entry_map
        self._scores = scores

    def recompute(self, claim: Claim, sample: Sample, memory: int) -> tuple[Array, Array]:
        # Unlike a selection's, these scores were not all rescored, so the worst rounding is allowed for.
        cautious = sample._replace(is_spot_check=True)
        scores, errors = recompute(claim._replace(score_check=self._scores), cautious, memory)
        entries = np.empty(scores.shape, double_of(self._entry_map.expression.dtype))
        tolerances = np.empty(scores.shape)
        # A row at a time, since every step of the expression holds its values and their errors.
        for number, row in enumerate(sample.rows):
            own = slice(number, number + 1)
            operands = self._entry_map.operands_for(Box(range(row, row + 1), sample.columns))
            entries[own], tolerances[own] = propagate_errors(
                self._entry_map.expression, scores[own], errors[own], operands
            )
        return entries, tolerances

    def as_product(self, claim: Claim, result: Matrix, memory: int) -> NoReturn:
        raise NotImplementedError("a mapped product is no product")

    def held_bytes(self, claim: Claim) -> int:
        return 0
