"""Turns eigenvectors V of Aᴴ A into stored singular triplets, even if A's long side does not fit in memory.

A V is factored as Q R, a segment of rows at a time, and R by a small SVD. So the singular values are measured
without squaring, and the long vectors are orthonormal whatever the rank.

A pass reads A once, to multiply it by some vectors. An eigenvector's image is Aᴴ A times it.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import numpy as np

from blockmm.algorithms.svd.accuracy import Accuracy
from blockmm.algorithms.svd.krylov import Eigenpairs
from blockmm.store.destination import ArraySpec, Destination, StoredArray
from blockmm.store.manifest import ManifestEntry
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ResultShape, cut

# Gives some rows of A times a block of vectors.
Multiply = Callable[[Array, range], Array]

# A QR factorisation by Cholesky loses this factor of accuracy at worst, or else it is not used.
_MAX_CONDITION_FOR_CHOLESKY = 8
_MIN_NUMBERS_IN_CHUNK = 1 << 16


class FactorWriter:
    """Computes and stores the arrays of an SVD.

    Here A is the matrix that the passes ran over. Its right singular vectors are in memory, and are called
    the short ones. Its left ones are called long, and are handled in segments of rows. With `is_transposed`,
    A is the transpose of the user's matrix, so that the long vectors are stored as `vt` instead of `u`.
    """

    def __init__(
        self,
        destination: Destination,
        height: int,
        segment_rows: int,
        accuracy: Accuracy,
        is_transposed: bool,
    ) -> None:
        self._destination = destination
        self._height = height
        self._segments = list(cut(range(height), segment_rows))
        self._accuracy = accuracy
        self._dtype = accuracy.dtype
        self._is_transposed = is_transposed
        self.arrays: dict[str, StoredArray] = {}
        self.manifest: list[ManifestEntry] = []

    def write(self, pairs: Eigenpairs, multiply: Multiply) -> Array:
        """Store `u`, `s`, `vt` and `residuals`, and return the singular values."""
        # With A V = Q R and R = left · values · right, A (V rightᴴ) = (Q left) · values.
        left, values, right = np.linalg.svd(self._factor_as_qr(pairs.vectors, multiply))
        short_vectors = pairs.vectors @ right.conj().T
        images = pairs.images @ right.conj().T
        residuals = _residuals(values, short_vectors, images, self._accuracy.usual_error)

        # Signs are arbitrary, so they are fixed by making the largest entry in each row of `vt` positive.
        tie_width = self._accuracy.tie_width
        if self._is_transposed:
            phases = _phases(lambda: (part for _, part in self._q_times(left)), tie_width)
        else:
            phases = _phases(lambda: [short_vectors], tie_width)

        short_name, long_name = ("u", "vt") if self._is_transposed else ("vt", "u")
        length, k = short_vectors.shape
        self._create_vectors(short_name, length, length, k)
        # `vt` holds the conjugates of the right vectors. If A is the transpose, they are the user's `u`.
        self._write_vectors(short_name, range(length), (short_vectors * phases).conj())
        self._create_vectors(long_name, self._height, len(self._segments[0]), k)
        for rows, part in self._q_times(left * phases):
            self._write_vectors(long_name, rows, part)
            self._destination.scratch.remove(_scratch_key(rows))
        self._write_for_each_component("s", values)
        self._write_for_each_component("residuals", residuals)
        return values

    def write_explained_variance_ratio(self, values: Array, sum_of_squares: float) -> None:
        """Store each component's share of the sum of the squares of all the matrix's entries."""
        shares = values**2 / sum_of_squares if sum_of_squares else np.zeros_like(values)
        self._write_for_each_component("explained_variance_ratio", shares)

    def write_mean_and_scale(self, mean: Array, scale: Array, axis: int) -> None:
        """Store the statistics that were taken along an axis of the user's matrix."""
        dimension = "column" if axis == 0 else "row"
        self._write_numbers("mean", mean, dimension)
        self._write_numbers("scale", scale, dimension)

    def _factor_as_qr(self, vectors: Array, multiply: Multiply) -> Array:
        """Factor A times `vectors` as Q R in one pass. Return R, and leave Q in scratch files.

        Each segment is stacked under the R so far and factored again. So its file has rows for that R first,
        which say how to combine the earlier segments, and then its own rows.
        """
        r = vectors[:0]  # R starts with no rows
        for rows in self._segments:
            q, r = _qr(np.vstack([r, multiply(vectors, rows)]))
            data = np.ascontiguousarray(q, self._dtype).reshape(-1).view(np.uint8)
            self._destination.scratch.write(_scratch_key(rows), data)
        return r

    def _q_times(self, coefficients: Array) -> Iterator[tuple[range, Array]]:
        """Yield the rows of Q times `coefficients`, from the last segment to the first."""
        for rows in reversed(self._segments):
            data = self._destination.scratch.read(_scratch_key(rows))
            q = data.view(self._dtype).reshape(-1, len(coefficients))
            product = q @ coefficients
            # The first rows are the coefficients for the earlier segments.
            coefficients = product[: -len(rows)].copy()
            yield rows, product[-len(rows) :]

    def _create_vectors(self, name: str, length: int, chunk_length: int, k: int) -> None:
        """Create `u` with a vector in each column, or `vt` with one in each row."""
        if name == "u":
            spec = ArraySpec(ResultShape((length, k)), self._dtype, (chunk_length, k), ("row", "component"))
        else:
            spec = ArraySpec(
                ResultShape((k, length)), self._dtype, (k, chunk_length), ("component", "column")
            )
        self.arrays[name] = self._destination.create(name, spec._replace(checksums=True))

    def _write_vectors(self, name: str, entries: range, vectors: Array) -> None:
        """Store some entries of all the vectors, which are given as columns."""
        box = Box(entries, range(vectors.shape[1]))
        values = vectors.astype(self._dtype)
        if name == "u":
            self.manifest += self.arrays[name].write(box, values)
        else:
            self.manifest += self.arrays[name].write(box.T, values.T)

    def _write_for_each_component(self, name: str, numbers: Array) -> None:
        self._write_numbers(name, numbers.astype(np.finfo(self._dtype).dtype), "component")

    def _write_numbers(self, name: str, numbers: Array, dimension: str) -> None:
        # This is a column without its column axis, and so is stored as a vector.
        shape = ResultShape((len(numbers), 1), (True, False))
        # Statistics may be as long as the long vectors, and are then cut into chunks like those.
        chunk_length = min(len(numbers), max(_MIN_NUMBERS_IN_CHUNK, len(self._segments[0])))
        spec = ArraySpec(shape, numbers.dtype, (chunk_length, 1), (dimension, ""), checksums=True)
        self.arrays[name] = self._destination.create(name, spec)
        for part in cut(range(len(numbers)), chunk_length):
            self.manifest += self.arrays[name].write(
                Box(part, range(1)), numbers[part.start : part.stop, None]
            )


def _scratch_key(rows: range) -> str:
    return f"rows-{rows.start}"


def _qr(tall: Array) -> tuple[Array, Array]:
    """Factor a tall matrix as Q R.

    The columns of A V are nearly orthogonal, and then two matrix products and a small Cholesky factorisation
    do it as accurately as Householder reflections, and several times as fast.
    """
    with np.errstate(all="ignore"):
        products = tall.conj().T @ tall
        squared_norms = products.diagonal().real
        norms = np.sqrt(squared_norms)
        cosines = products / norms / norms[:, None]
    limits = np.finfo(tall.dtype)
    if np.isfinite(cosines).all() and squared_norms.min() > limits.tiny / limits.eps:
        spectrum = np.linalg.eigvalsh(cosines)
        if spectrum[-1] <= _MAX_CONDITION_FOR_CHOLESKY * spectrum[0]:
            unit_r = np.linalg.cholesky(cosines).conj().T
            return tall @ (np.linalg.inv(unit_r) / norms[:, None]), unit_r * norms
    return np.linalg.qr(tall)


def _residuals(values: Array, vectors: Array, images: Array, pass_error: float) -> Array:
    """Return a bound on the distance from each singular value to a true one.

    The residual of a value s and its vector v is the norm of Aᴴ A v − s² v. It is taken to be at least
    `pass_error`, since the images are no more accurate than that.
    """
    # Everything is in units of the largest value, so that no square of a square is formed.
    unit = values[0] or 1.0
    relative_values = values / unit
    errors = np.linalg.norm(images / unit / unit - vectors * relative_values**2, axis=0)
    errors = np.maximum(errors, pass_error if values[0] else 0.0)
    # If s² has the residual r, then a true singular value lies within both r / s and √r of s.
    divisors = np.maximum(relative_values, np.sqrt(errors)).clip(np.finfo(float).tiny)
    residuals: Array = unit * errors / divisors
    return residuals


def _phases(parts_from_last: Callable[[], Iterable[Array]], tie_width: float) -> Array:
    """Return the factors that make each column's largest entry real and positive.

    Of entries within `tie_width` of the largest, the first counts, or rounding would choose among equal ones.
    The columns come in parts of rows, from the last part to the first, and are gone through twice.
    """
    largest = reduce(np.maximum, (np.abs(part).max(0) for part in parts_from_last()))
    peaks = np.ones(len(largest))
    for part in parts_from_last():
        is_tied = np.abs(part) >= (1 - tie_width) * largest
        firsts = part[is_tied.argmax(0), np.arange(len(largest))]
        peaks = np.where(is_tied.any(0), firsts, peaks)
    phases: Array = np.abs(peaks) / peaks
    return phases
