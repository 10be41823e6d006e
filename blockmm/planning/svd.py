"""Choose how a truncated SVD finds the leading eigenvectors of Aᴴ A.

There are two methods. A block Krylov solver makes many passes over A, each with a *block* of vectors, and
keeps several such blocks as its *basis*. Or the Gram matrix Aᴴ A is computed once, and factorised in memory.
A wider block needs fewer passes but makes each slower, so the choice follows from the time of a pass.
"""

import math
from dataclasses import dataclass

from blockmm.planning.cost import streaming_seconds
from blockmm.planning.pass_plan import PassPlan
from blockmm.util.geometry import round_up
from blockmm.util.tuning import TUNING

_OVERSAMPLING = 8  # A block has at least so many vectors beyond the wanted ones.
_BLOCK_GRANULE = 16  # Its width is a multiple of this.
_MIN_BLOCKS_IN_BASIS = 3
_BASIS_COPIES = 5  # the basis, its images under Aᴴ A, and the temporaries of a restart
_GRAM_COPIES = 1.5  # It is converted from float32 to float64, and then factorised in place.
_PAIRS_COPIES = 6  # the eigenvectors and their images, as found and as rotated, and two temporaries


@dataclass(frozen=True, repr=False)
class SvdPlan:
    block: int  # the vectors in each pass
    basis: int  # the most vectors that the basis holds
    krylov_passes: float  # how many the Krylov solver is expected to need
    passes_before_gram: float  # how many cost as much as the Gram method; infinite if it cannot be used
    seconds: float  # predicted, without the arithmetic of the last pass
    is_staged: bool = False  # whether the matrix is decoded once into a scratch file, and read from there

    @property
    def starts_with_gram(self) -> bool:
        return self.passes_before_gram < self.krylov_passes

    def __repr__(self) -> str:
        source = ", from a scratch file into which the input is decoded once" if self.is_staged else ""
        if self.starts_with_gram:
            # The Gram matrix gives A's right singular vectors. A pass then gives the left ones.
            return f"one Gram product, and a pass for the long vectors{source}"
        passes = math.ceil(self.krylov_passes) + 1
        return f"about {passes} passes with blocks of {self.block:,} columns{source}"


@dataclass(frozen=True)
class Eigenproblem:
    """The task of finding the `k` leading eigenvectors of Aᴴ A."""

    length: int  # of an eigenvector, which is the number of A's columns
    k: int
    tolerance: float
    item_bytes: int  # of an entry of the basis

    @property
    def gram_bytes(self) -> int:
        """The host memory that the Gram method needs."""
        return round(_GRAM_COPIES * self.item_bytes * self.length**2) + self.pairs_bytes

    @property
    def pairs_bytes(self) -> int:
        """The host memory that the eigenvectors need while the last pass turns them into factors."""
        return _PAIRS_COPIES * self.item_bytes * self.length * self.k

    def solver_bytes(self, budget: int) -> int:
        """Return the host memory that the Krylov solver takes out of `budget`."""
        return self._basis_bytes(self._basis_vectors(budget))

    def expected_passes(self, block: int) -> float:
        """Predict the Krylov solver's passes, if singular values fall as 1/√i, as those of much real data do.

        The eigenvalues then fall as 1/i, so the kth is (block + 1) / k times the first that lies outside the
        block. By Chebyshev's bound, each pass divides the error by exp(acosh(2 × that ratio − 1)).
        """
        ratio = (block + 1) / self.k
        # One pass starts the basis, and the others bring the error from 1 down to the tolerance.
        passes = 1 + math.log(1 / self.tolerance) / math.acosh(2 * ratio - 1)
        passes_to_span_everything = math.ceil(self.length / block)
        return min(passes_to_span_everything, passes)

    def plan(self, passes: PassPlan, budget: int, gram_seconds: float) -> SvdPlan:
        """Choose the quickest block, and compare with the Gram method, whose product takes `gram_seconds`."""
        max_basis = self._basis_vectors(budget)

        def seconds_per_pass(block: int) -> float:
            # After each pass the host orthogonalises the block against the basis, which on average is half
            # grown, and solves an eigenproblem of the basis's size.
            vectors = min(max_basis, block * self.expected_passes(block) / 2)
            operations = self.length * vectors * block + vectors**3
            return passes.seconds(block) + operations / TUNING.factorisation_rate

        block = min(
            self._blocks_to_try(max_basis),
            key=lambda block: self.expected_passes(block) * seconds_per_pass(block),
        )
        gram_method_seconds = gram_seconds + self.length**3 / TUNING.factorisation_rate
        lanczos_seconds = self.expected_passes(block) * seconds_per_pass(block)
        # Both methods need any statistics, and one more read: what Lanczos keeps for its last pass, it has
        # had to read for its first.
        problem = passes.problem
        shared_seconds = streaming_seconds(problem.a, problem.preparing_bytes, passes.machine)
        shared_seconds += passes.reading_seconds(problem.extents[0])
        return SvdPlan(
            block,
            basis=min(max_basis, TUNING.svd_max_blocks * block),
            krylov_passes=self.expected_passes(block),
            passes_before_gram=gram_method_seconds / seconds_per_pass(block),
            seconds=min(lanczos_seconds, gram_method_seconds) + shared_seconds,
            is_staged=passes.scratch is not None and lanczos_seconds <= gram_method_seconds,
        )

    @property
    def min_block(self) -> int:
        """The width of the narrowest block: the wanted vectors and a few more, if A has so many columns."""
        return min(self.length, round_up(self.k + _OVERSAMPLING, _BLOCK_GRANULE))

    def _blocks_to_try(self, max_basis: int) -> list[int]:
        """Return the narrowest block, and the wider ones that leave the basis a block beyond its minimum."""
        blocks = [self.min_block]
        for factor in TUNING.svd_block_factors:
            block = min(self.length, round_up(round(self.min_block * factor), _BLOCK_GRANULE))
            if min(self.length, (_MIN_BLOCKS_IN_BASIS + 1) * block) <= max_basis:
                blocks.append(block)
        return blocks

    def _basis_bytes(self, vectors: int) -> int:
        """Return the memory for a basis of so many vectors, with the square matrix of their products."""
        return _BASIS_COPIES * (self.length + vectors) * vectors * self.item_bytes

    def _basis_vectors(self, budget: int) -> int:
        """Return the size of the largest useful basis in a quarter of `budget`, or else of the smallest."""
        min_vectors = min(self.length, _MIN_BLOCKS_IN_BASIS * self.min_block)
        max_block = round(self.min_block * max(TUNING.svd_block_factors))
        vectors = min(self.length, TUNING.svd_max_blocks * max_block)
        while vectors > min_vectors and self._basis_bytes(vectors) > budget // 4:
            vectors -= 1 + vectors // 32  # Shrink by about 3% at a time.
        return max(min_vectors, vectors)
