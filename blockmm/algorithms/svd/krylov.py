"""Finds the leading eigenpairs of Aᴴ A by block Lanczos, with full reorthogonalisation and thick restarts.

This is only the small dense algebra. The caller multiplies each block by Aᴴ A, and decides when to stop.

The basis grows by a block of vectors at a time, each made orthogonal to all before it. Ritz pairs are the
best approximate eigenpairs within its span. A thick restart shrinks a full basis to its leading Ritz vectors.
"""

from typing import NamedTuple

import numpy as np

from blockmm.util.dtypes import Array

# Noise of this relative size is added to residuals, so that a block has full rank even if the matrix has not.
_NOISE = 1e-10


class Eigenpairs(NamedTuple):
    """Approximate eigenvalues and eigenvectors of Aᴴ A."""

    values: Array  # descending
    vectors: Array  # one in each column
    images: Array  # Aᴴ A times the vectors

    @property
    def residuals(self) -> Array:
        """Aᴴ A v − λ v for each pair, which is zero for an exact one."""
        residuals: Array = self.images - self.vectors * self.values
        return residuals

    def leading(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[:count], self.vectors[:, :count], self.images[:, :count])


class Subspace:
    """An orthonormal basis of the Krylov space so far, and its images under Aᴴ A, in double precision.

    Each iteration takes `next_block`, multiplies it by Aᴴ A, and hands both to `extend`. `ritz_pairs` then
    gives the best approximations within the space. `state` stacks the basis on its images, so that its shape
    is 2 × vector length × number of vectors. It is all that a resumed run needs.
    """

    def __init__(self, state: Array, block_size: int, max_vectors: int) -> None:
        self.state = state
        self._block_size = block_size
        self._max_vectors = max_vectors

    @property
    def spans_everything(self) -> bool:
        """Whether the basis is complete, so that the Ritz pairs are exact."""
        _, length, vector_count = self.state.shape
        return bool(vector_count == length)

    def ritz_pairs(self) -> tuple[Eigenpairs, float]:
        """Return a block of the leading Ritz pairs, and the least of all the Ritz values."""
        values, rotation = self._projected_pairs(self._block_size)
        vectors, images = self.state @ rotation
        return Eigenpairs(values[: self._block_size], vectors, images), float(values[-1])

    def _projected_pairs(self, count: int) -> tuple[Array, Array]:
        """Return all eigenvalues of Aᴴ A projected on the basis, descending, and `count` leading vectors."""
        basis, images = self.state
        projected = basis.conj().T @ images
        # Rounding leaves it slightly unsymmetric. Halving before adding cannot overflow.
        values, vectors = np.linalg.eigh(projected / 2 + projected.conj().T / 2)
        return values[::-1], np.ascontiguousarray(vectors[:, ::-1][:, :count])

    def next_block(self, pairs: Eigenpairs | None, random: np.random.Generator) -> Array:
        """Return new orthonormal vectors: random ones at first, and then those of the residuals of `pairs`.

        The residuals span the next Lanczos block.
        """
        self._restart_if_full()
        basis = self.state[0]
        length, vector_count = basis.shape
        width = min(self._block_size, length - vector_count)
        block = random.standard_normal((length, width)).astype(basis.dtype)
        if pairs:
            residuals = pairs.residuals[:, :width]
            peaks = np.abs(residuals).max(0)
            count = len(peaks)
            # Each residual is scaled to a largest entry of 1. One that is zero leaves only the noise.
            block[:, :count] = _NOISE * block[:, :count] + residuals / np.where(peaks, peaks, 1)
        # Orthogonalising twice removes what rounding leaves of the first time.
        for _ in range(2):
            block = np.linalg.qr(block - basis @ (basis.conj().T @ block)).Q
        return block

    def _restart_if_full(self) -> None:
        """If another block would not fit, keep only the leading Ritz vectors, with room for two blocks."""
        _, length, vector_count = self.state.shape
        if min(length, vector_count + self._block_size) > self._max_vectors:
            _, rotation = self._projected_pairs(self._max_vectors - 2 * self._block_size)
            self.state = self.state @ rotation

    def extend(self, block: Array, images: Array) -> None:
        """Add the vectors from `next_block` to the basis, with their images under Aᴴ A."""
        self.state = np.concatenate([self.state, np.stack([block, images])], axis=2)
