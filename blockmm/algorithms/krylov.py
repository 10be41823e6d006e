"""The leading eigenpairs of Aᴴ A by block Lanczos, fully orthogonalised and with thick restarts."""

from typing import NamedTuple

import numpy as np

from blockmm.util.dtypes import Array

_NUDGE = 1e-10  # of a residual, so that a block has full rank even where the matrix has not


class Eigenpairs(NamedTuple):
    values: Array  # descending
    vectors: Array
    images: Array  # Aᴴ A times the vectors

    @property
    def residuals(self) -> Array:
        residuals: Array = self.images - self.vectors * self.values
        return residuals

    def leading(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[:count], self.vectors[:, :count], self.images[:, :count])


class Subspace:
    """An orthonormal basis and its images, in double precision. `state` is all that a resumed run needs."""

    def __init__(self, state: Array, block: int, largest: int) -> None:
        """`state` is 2 × length × dimension."""
        self.state, self._block, self._largest = state, block, largest

    @property
    def is_everything(self) -> bool:
        return bool(self.state.shape[2] == self.state.shape[1])

    def _rotation(self, count: int) -> tuple[Array, Array]:
        basis, images = self.state
        projected = basis.conj().T @ images
        values, vectors = np.linalg.eigh(projected / 2 + projected.conj().T / 2)
        return values[::-1][:count], np.ascontiguousarray(vectors[:, ::-1][:, :count])

    def ritz_pairs(self) -> Eigenpairs:
        values, rotation = self._rotation(self._block)
        return Eigenpairs(values, *(self.state @ rotation))

    def next_block(self, pairs: Eigenpairs | None, random: np.random.Generator) -> Array:
        """The residuals span the next Lanczos block."""
        _, length, dimension = self.state.shape
        if min(length, dimension + self._block) > self._largest:
            self.state = self.state @ self._rotation(self._largest - 2 * self._block)[1]
        basis = self.state[0]
        block = random.standard_normal((length, min(self._block, length - basis.shape[1]))).astype(
            basis.dtype
        )
        if pairs:
            residuals = pairs.residuals[:, : block.shape[1]]
            peaks = np.abs(residuals).max(0)
            block[:, : len(peaks)] = _NUDGE * block[:, : len(peaks)] + residuals / np.where(peaks, peaks, 1)
        for _ in range(2):
            block = np.linalg.qr(block - basis @ (basis.conj().T @ block)).Q
        return block

    def extend(self, block: Array, images: Array) -> None:
        self.state = np.concatenate([self.state, np.stack([block, images])], axis=2)
