"""A source in the orientation that the user means."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from blockmm import system
from blockmm.dtypes import Array, DType
from blockmm.errors import InputError
from blockmm.geometry import Box
from blockmm.sources.base import Fingerprint, Source
from blockmm.units import format_shape


@dataclass(frozen=True, repr=False)
class Matrix:
    """A lazy matrix or vector. `shape`, `dtype`, `T` and `standardize` are public."""

    source: Source
    transposed: bool = False
    # A vector is stored as one row.
    is_vector: bool = False
    # For a product within a chain: the digest of what it was made from, or "" if that cannot be told.
    origin: str | None = None

    @classmethod
    def stored(
        cls, name: str, shape: tuple[int, ...], order: str, make: Callable[[tuple[int, int]], Source]
    ) -> "Matrix":
        """An array of `shape` in "C" or "F" order. `make` is given the shape of the row-major source."""
        if len(shape) == 1:
            return cls(make((1, shape[0])), is_vector=True)
        if len(shape) != 2:
            raise InputError(
                f"{name} has {len(shape)} dimensions (shape {shape}), and only matrices and vectors are "
                "multiplied: reshape it to two dimensions, or multiply its matrices one by one"
            )
        return cls(make((shape[1], shape[0])), True) if order == "F" else cls(make((shape[0], shape[1])))

    @property
    def sides(self) -> tuple[int, int]:
        rows, columns = self.source.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[1:] if self.is_vector else self.sides

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def T(self) -> "Matrix":
        return self if self.is_vector else replace(self, transposed=not self.transposed)

    def standardize(
        self,
        axis: int = 0,
        *,
        missing: float | None = None,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> "Matrix":
        """A lazy view of `(x - mean) / scale`, with statistics taken along `axis` as in NumPy.

        Entries equal to `missing`, which may be NaN, count as the mean.
        """
        from blockmm.sources.standardized import standardized

        return standardized(self, axis, missing, mean, scale)

    def read(self, box: Box) -> Array:
        """A rectangle in a new array."""
        stored = box.T if self.transposed else box
        values = np.empty(stored.shape, self.dtype)
        for piece in self.source.storage.pieces(stored, max(stored.area // 4, 1 << 16)):
            self.source.read(piece, values[piece.within(stored)])
        return values.T if self.transposed else values

    def scan(self, entries: int) -> Iterator[tuple[Box, Array]]:
        """The whole matrix in stored order, about `entries` at a time. Each array overwrites the last."""
        storage = self.source.storage
        memory = system.allocate(max(entries, storage.chunk[0] * storage.chunk[1]) * self.dtype.itemsize)
        for piece in storage.pieces(Box.of(self.source.shape), entries):
            values = system.shaped(memory, piece.shape, self.dtype)
            self.source.read(piece, values)
            yield (piece.T, values.T) if self.transposed else (piece, values)

    def fingerprint(self) -> Fingerprint | None:
        if self.origin is not None:
            return {"the inputs of an earlier product": self.origin} if self.origin else None
        content = self.source.fingerprint()
        form = {"shape": list(self.shape), "type": self.dtype.name, "orientation": int(self.transposed)}
        return None if content is None else form | content

    def __repr__(self) -> str:
        return f"<Matrix {format_shape(self.shape)} {self.dtype}, {self.source.name}>"
