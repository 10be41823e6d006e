"""A source in the orientation that the user means."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from blockmm.dtypes import FLOAT32, Array, DType
from blockmm.errors import BudgetError, InputError
from blockmm.geometry import Box
from blockmm.host import usable_memory
from blockmm.labels import UNLABELLED, Labels, Sides
from blockmm.sources.base import Fingerprint, Source
from blockmm.sources.recast import ConjugateSource, ReorderedSource
from blockmm.sources.standardized import StandardizedSource
from blockmm.sources.statistics import Kind
from blockmm.sources.view import View
from blockmm.sources.window import WindowSource
from blockmm.terms import Terms
from blockmm.units import format_bytes, format_shape


@dataclass(frozen=True, repr=False)
class Matrix:
    """A lazy matrix or vector. docs/reference.md lists what is public."""

    source: Source
    transposed: bool = False
    # A vector is stored as one row.
    is_vector: bool = False
    # For a product within a chain: the digest of what it was made from, or "" if that cannot be told.
    origin: str | None = None
    # Of the source's rows and columns.
    source_labels: Sides = field(default=UNLABELLED, compare=False)
    # The shape of an array that was flattened, until the user is seen to have asked for that.
    axes: tuple[int, ...] | None = None

    @classmethod
    def stored(
        cls, name: str, shape: tuple[int, ...], order: str, make: Callable[[tuple[int, int]], Source]
    ) -> "Matrix":
        """An array of `shape` in "C" or "F" order. `make` is given the shape of the row-major source."""
        if len(shape) == 1:
            return cls(make((1, shape[0])), is_vector=True)
        if not shape:
            raise InputError(f"{name} has 0 dimensions, and only matrices and vectors are multiplied")
        if len(shape) > 2:
            flat = cls.stored(name, (shape[0], math.prod(shape[1:])), order, make)
            is_out_of_order = order == "F" and sum(side > 1 for side in shape[1:]) > 1
            source = ReorderedSource(flat.source, shape[1:]) if is_out_of_order else flat.source
            return replace(flat, source=source, axes=shape)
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

    @property
    def labels(self) -> Sides:
        """As its `sides` go."""
        return self.source_labels[::-1] if self.transposed else self.source_labels

    def labelled(self, *axes: Labels) -> "Matrix":
        """With labels for each axis of the array that it was opened from."""
        given = (Labels(), axes[0]) if self.is_vector else (axes[0], Labels() if self.axes else axes[1])
        rows, columns = (
            labels if labels.length == side else replace(labels, length=side)
            for labels, side in zip(given, self.sides, strict=True)
        )
        return replace(self, source_labels=(columns, rows) if self.transposed else (rows, columns))

    @property
    def row_labels(self) -> Array | None:
        """A vector's count as those of rows."""
        return self.labels[1 if self.is_vector else 0].values

    @property
    def column_labels(self) -> Array | None:
        return None if self.is_vector else self.labels[1].values

    def conj(self) -> "Matrix":
        if isinstance(self.source, ConjugateSource):
            return replace(self, source=self.source.inner)
        is_complex = self.dtype.kind == "c"
        return replace(self, source=ConjugateSource(self.source, self.source.shape)) if is_complex else self

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy matrix cannot be an array without a copy")
        needed = self.source.nbytes + self.source.resident_bytes
        if needed > (room := usable_memory()):
            raise BudgetError(
                f"{self.source.name} takes {format_bytes(needed)}, and {format_bytes(room)} of memory are "
                "free: load a slice of it"
            )
        return np.asarray(self.read(Box.of(self.sides)).reshape(self.shape), dtype)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> "Matrix":
        """A lazy part, by slices with a step of 1."""
        slices = key if isinstance(key, tuple) else (key,)
        if len(slices) > len(self.shape) or not all(map(_is_plain_slice, slices)):
            raise InputError(
                f"a matrix takes one slice with a step of 1 for each side, not {key!r:.60}: "
                "write x[3:4] for a row"
            )
        sides = [slice(None), *slices] if self.is_vector else [*slices, slice(None), slice(None)]
        lines = (range(side)[part] for side, part in zip(self.sides, sides, strict=False))
        box = Box(*(range(part.start, max(part.start, part.stop)) for part in lines))
        if box.shape == self.sides:
            return self
        box, (rows, columns) = box.T if self.transposed else box, self.source_labels
        labels = rows[box.slices[0]], columns[box.slices[1]]
        return replace(self, source=WindowSource(self.source, box), source_labels=labels)

    def first_row_in(self, other: "Matrix") -> int | None:
        """If both are rows of one matrix: which of `other`'s rows the first of these is, or would be."""
        (ours, box), (theirs, other_box) = self._place(), other._place()
        is_related = ours == theirs and box.columns == other_box.columns
        return box.rows.start - other_box.rows.start if is_related else None

    def _place(self) -> tuple[Hashable, Box]:
        source, box = self.source, Box.of(self.source.shape)
        while isinstance(source, View):
            if isinstance(source, WindowSource):
                box = source.moved(box)
            source = source.inner
        return (source.identity, self.transposed), box.T if self.transposed else box

    def count_nan_rows(self, memory: int) -> int:
        holds_nan = np.zeros(self.sides[0], bool)
        per_entry = self.dtype.itemsize + 1 + self.source.storage.scratch_per_entry
        for box, values in self.scan(max(1, min(1 << 20, memory // 2 // per_entry))):
            holds_nan[box.slices[0]] |= np.isnan(values).any(1)
        return int(np.count_nonzero(holds_nan))

    def standardize(
        self,
        axis: int = 0,
        *,
        missing: float | None = None,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> "Matrix":
        """A lazy view of `(x - mean) / scale`, with statistics taken along `axis` as in NumPy.

        Entries equal to `missing`, which may be NaN, and declared fill values count as the mean. `mean` and
        `scale` are measured unless they are given; False switches either off.
        """
        if isinstance(mean, bool | np.bool_):
            mean = None if mean else 0.0
        if isinstance(scale, bool | np.bool_):
            scale = None if scale else 1.0
        return self.normalised(axis, "standard", FLOAT32, missing, mean, scale)

    @property
    def mean(self) -> Array:
        """Of each line of a standardised view. Asking may read the matrix."""
        return self._terms("mean").mean.flatten()

    @property
    def scale(self) -> Array:
        """Likewise. It is infinite for a constant line, so that dividing by it gives zeros."""
        return self._terms("scale").scale.flatten()

    def _terms(self, name: str) -> Terms:
        if type(self.source) is not StandardizedSource:
            raise AttributeError(f"only a standardised matrix has a {name}: call standardize() first")
        return self.source.terms(Box.of(self.source.shape))

    def normalised(
        self,
        axis: int,
        kind: Kind,
        least_dtype: DType,
        missing: float | None = None,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> "Matrix":
        if not isinstance(missing, numbers.Real | np.bool_ | None):
            raise InputError(f"missing is {missing!r}: give a number, or np.nan")
        if not isinstance(axis, numbers.Integral) or not -len(self.shape) <= axis < len(self.shape):
            raise InputError(f"axis is {axis!r}, but {self.source.name} has {len(self.shape)} dimensions")
        if self.dtype.kind == "c":
            raise InputError(f"{self.source.name} is complex, and only real matrices can be normalised")
        stored_axis = 1 if self.is_vector else (1 - axis if self.transposed else axis) % 2
        lines = self.source.shape[1 - stored_axis]

        def given(values: ArrayLike | None, option: str) -> Array | None:
            if values is None:
                return None
            try:
                flat = np.array(values, np.float64).reshape(-1)
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{option} must be a number, or one for each line") from error
            if len(flat) not in (1, lines):
                raise InputError(
                    f"{option} has {len(flat):,} values: give one, or one for each of {lines:,} lines"
                )
            return np.broadcast_to(flat, lines)

        statistics = given(mean, "mean"), given(scale, "scale")
        source, missing = self.source.marking(missing) if kind == "standard" else (self.source, missing)
        return replace(
            self, source=StandardizedSource(source, stored_axis, missing, *statistics, kind, least_dtype)
        )

    def read(self, box: Box) -> Array:
        """A rectangle in a new array."""
        stored = box.T if self.transposed else box
        values = np.empty(stored.shape, self.dtype)
        for piece in self.source.storage.pieces(stored, max(stored.area // 4, 1 << 16)):
            self.source.read(piece, values[piece.within(stored)])
        return values.T if self.transposed else values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        for piece, values in self.source.scan(entries, box.T if box and self.transposed else box):
            yield (piece.T, values.T) if self.transposed else (piece, values)

    def fingerprint(self) -> Fingerprint | None:
        if self.origin is not None:
            return {"the inputs of an earlier product": self.origin} if self.origin else None
        content = self.source.fingerprint()
        form = {
            "shape": list(self.shape),
            "type": self.source.recorded_dtype.name,
            "orientation": int(self.transposed),
        }
        return None if content is None else form | content

    def __repr__(self) -> str:
        return f"<Matrix {format_shape(self.shape)} {self.dtype}, {self.source.name}>"


def _is_plain_slice(part: object) -> bool:
    if not isinstance(part, slice) or part.step not in (None, 1):
        return False
    return all(isinstance(end, numbers.Integral | None) for end in (part.start, part.stop))
