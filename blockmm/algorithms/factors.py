"""From eigenvectors V of Aᴴ A to stored singular triplets, with a long side that need not fit in memory.

A V is factored as Q R stretch by stretch, and R by a small SVD. So the values are measured without squaring,
and the long vectors are orthonormal whatever the rank.
"""

from collections.abc import Callable, Iterator

import numpy as np

from blockmm.algorithms.krylov import Eigenpairs
from blockmm.store.destination import ArraySpec, Destination, StoredArray
from blockmm.store.manifest import ManifestEntry
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, ResultShape, cut


class FactorWriter:
    """Of the matrix that the passes ran over, or with `is_transposed` of its transpose."""

    def __init__(
        self, destination: Destination, height: int, stretch: int, dtype: DType, is_transposed: bool
    ) -> None:
        self._destination, self._dtype, self._is_transposed = destination, dtype, is_transposed
        self._stretches = list(cut(range(height), stretch))
        self.arrays: dict[str, StoredArray] = {}
        self.manifest: list[ManifestEntry] = []

    def write(self, pairs: Eigenpairs, times: Callable[[Array, range], Array], noise: float) -> Array:
        """Returns the singular values. `noise` is a pass's error, as a share of s₁²."""
        left, values, right = np.linalg.svd(self._triangle(pairs.vectors, times))
        vectors, images = pairs.vectors @ right.conj().T, pairs.images @ right.conj().T
        # In units of the largest value, so that no square of a square is formed.
        unit = values[0] or 1.0
        errors = np.linalg.norm(images / unit / unit - vectors * (values / unit) ** 2, axis=0)
        errors = np.maximum(errors, noise if values[0] else 0.0)
        # A true value is within both r / s and √r of s.
        residuals = unit * errors / np.maximum(values / unit, np.sqrt(errors)).clip(np.finfo(float).tiny)

        if self._is_transposed:
            phases = _phases(np.stack([_peaks(rows) for _, rows in self._long_rows(left)]))
        else:
            phases = _phases(vectors)
        short_name, long_name = ("u", "vt") if self._is_transposed else ("vt", "u")
        self._create(short_name, len(vectors), len(vectors), len(values))
        self._put(short_name, range(len(vectors)), (vectors * phases).conj())
        self._create(long_name, self._stretches[-1].stop, len(self._stretches[0]), len(values))
        for rows, part in self._long_rows(left * phases):
            self._put(long_name, rows, part)
            self._destination.scratch.remove(_key(rows))
        for name, numbers in (("s", values), ("residuals", residuals)):
            shape, real = ResultShape((len(values), 1), (True, False)), np.finfo(self._dtype).dtype
            spec = ArraySpec(shape, real, shape.sides, ("component", ""), checksums=True)
            self.arrays[name] = self._destination.create(name, spec)
            self.manifest += self.arrays[name].write(Box.of(shape.sides), numbers.astype(real)[:, None])
        return values

    def _triangle(self, vectors: Array, times: Callable[[Array, range], Array]) -> Array:
        block, triangle = vectors.astype(self._dtype), vectors[:0]
        for rows in self._stretches:
            orthonormal, triangle = np.linalg.qr(np.vstack([triangle, times(block, rows)]))
            data = np.ascontiguousarray(orthonormal, self._dtype).reshape(-1).view(np.uint8)
            self._destination.scratch.write(_key(rows), data)
        return triangle

    def _long_rows(self, mixture: Array) -> Iterator[tuple[range, Array]]:
        """Q times `mixture`, from the last stretch to the first."""
        for rows in reversed(self._stretches):
            stored = self._destination.scratch.read(_key(rows)).view(self._dtype).reshape(-1, len(mixture))
            mixed = stored @ mixture
            mixture = mixed[: -len(rows)].copy()
            yield rows, mixed[-len(rows) :]

    def _create(self, name: str, length: int, chunk: int, k: int) -> None:
        if name == "u":
            spec = ArraySpec(ResultShape((length, k)), self._dtype, (chunk, k), ("row", "component"))
        else:
            spec = ArraySpec(ResultShape((k, length)), self._dtype, (k, chunk), ("component", "column"))
        self.arrays[name] = self._destination.create(name, spec._replace(checksums=True))

    def _put(self, name: str, lines: range, vectors: Array) -> None:
        box, values = Box(lines, range(vectors.shape[1])), vectors.astype(self._dtype)
        self.manifest += self.arrays[name].write(*((box, values) if name == "u" else (box.T, values.T)))


def _key(rows: range) -> str:
    return f"rows-{rows.start}"


def _peaks(vectors: Array) -> Array:
    peaks: Array = vectors[np.abs(vectors).argmax(0), np.arange(vectors.shape[1])]
    return peaks


def _phases(vectors: Array) -> Array:
    """The factors that make each column's largest entry real and positive."""
    peaks = _peaks(vectors)
    phases: Array = np.abs(peaks) / peaks
    return phases
