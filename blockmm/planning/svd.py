"""The block, the basis and the method of an SVD."""

import math
from dataclasses import dataclass

from blockmm.planning.pass_plan import PassPlan
from blockmm.util.geometry import round_up
from blockmm.util.tuning import TUNING

_OVERSAMPLING, _BLOCK_GRAIN = 8, 16
_FEWEST_BLOCKS = 3  # in the basis
_BASIS_COPIES = 5  # the basis, its images, and a restart's temporaries
_GRAM_COPIES = 3  # in float64, while its eigenvectors are found


@dataclass(frozen=True, repr=False)
class SvdPlan:
    block: int
    basis: int  # the most vectors that it holds
    krylov_passes: float  # expected
    passes_before_gram: float  # that cost as much as the Gram product; infinite if there can be none

    @property
    def starts_with_gram(self) -> bool:
        return self.passes_before_gram < self.krylov_passes

    def __repr__(self) -> str:
        if self.starts_with_gram:
            return "one Gram product, and a pass for the long vectors"
        return f"about {math.ceil(self.krylov_passes) + 1} passes with blocks of {self.block:,} columns"


@dataclass(frozen=True)
class Eigenproblem:
    """The `k` leading eigenvectors of Aᴴ A."""

    length: int
    k: int
    tolerance: float
    item_bytes: int  # of the basis

    @property
    def _least_block(self) -> int:
        return min(self.length, round_up(self.k + _OVERSAMPLING, _BLOCK_GRAIN))

    @property
    def gram_bytes(self) -> int:
        return _GRAM_COPIES * self.item_bytes * self.length**2

    def _basis_bytes(self, vectors: int) -> int:
        return _BASIS_COPIES * (self.length + vectors) * vectors * self.item_bytes

    def _basis(self, budget: int) -> int:
        """In a quarter of the budget, if the least will go into that."""
        least = min(self.length, _FEWEST_BLOCKS * self._least_block)
        vectors = min(
            self.length, TUNING.svd_max_blocks * round(self._least_block * max(TUNING.svd_block_factors))
        )
        while vectors > least and self._basis_bytes(vectors) > budget // 4:
            vectors -= 1 + vectors // 32
        return max(least, vectors)

    def solver_bytes(self, budget: int) -> int:
        return self._basis_bytes(self._basis(budget))

    def expected_passes(self, block: int) -> float:
        """By Chebyshev's bound, if singular values fall as 1/√i, as those of much real data do."""
        passes = 1 + math.log(1 / self.tolerance) / math.acosh(2 * (block + 1) / self.k - 1)
        return min(math.ceil(self.length / block), passes)

    def plan(self, passes: PassPlan, budget: int, gram_seconds: float) -> SvdPlan:
        length, basis, least = self.length, self._basis(budget), self._least_block

        def seconds_a_pass(block: int) -> float:
            vectors = min(basis, block * self.expected_passes(block) / 2)
            return passes.seconds(block) + (length * vectors * block + vectors**3) / TUNING.factorisation_rate

        larger = (
            min(length, round_up(round(least * factor), _BLOCK_GRAIN)) for factor in TUNING.svd_block_factors
        )
        block = min(
            [least, *(block for block in larger if min(length, (_FEWEST_BLOCKS + 1) * block) <= basis)],
            key=lambda block: self.expected_passes(block) * seconds_a_pass(block),
        )
        gram_passes = (gram_seconds + length**3 / TUNING.factorisation_rate) / seconds_a_pass(block)
        return SvdPlan(
            block, min(basis, TUNING.svd_max_blocks * block), self.expected_passes(block), gram_passes
        )
