"""A source in the orientation that the user means."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from blockmm.errors import BudgetError, InputError
from blockmm.matrix.labels import UNLABELLED, Labels, Sides
from blockmm.matrix.mean_and_scale import MeanAndScale
from blockmm.matrix.recast import ConjugateSource, ReorderedSource
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.standardized import Normalization
from blockmm.matrix.statistics import Kind
from blockmm.matrix.view import View
from blockmm.matrix.window import WindowSource
from blockmm.util.dtypes import FLOAT32, Array, DType
from blockmm.util.geometry import Box
from blockmm.util.host import usable_memory
from blockmm.util.units import format_bytes, format_shape


@dataclass(frozen=True, repr=False)
class Matrix:
    """A lazy matrix or vector. docs/reference.md lists what is public."""

    view: Source  # the entries, in the orientation in which they are stored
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
            source = ReorderedSource(flat.view, shape[1:]) if is_out_of_order else flat.view
            return replace(flat, view=source, axes=shape)
        return cls(make((shape[1], shape[0])), True) if order == "F" else cls(make((shape[0], shape[1])))

    @property
    def source(self) -> Source:
        """What is stored, before any slicing or transform."""
        return self.view.stored

    @property
    def name(self) -> str:
        """The matrix's name for messages, already quoted."""
        return self.view.name

    def with_source(self, source: Source) -> "Matrix":
        """Return the same matrix, read from another copy of what is stored."""
        return (
            self if source is self.source else replace(self, view=self.view.beneath_views(lambda _: source))
        )

    def sharing_view_of(self, other: "Matrix") -> "Matrix":
        """Return this matrix with the very `view` object of `other`, if the two views are equal.

        Operands that share their view are prepared, cached and counted once.
        """
        return replace(self, view=other.view) if self.view.identity == other.view.identity else self

    def two_dimensional(self, as_column: bool = False) -> "Matrix":
        """Return a vector as a matrix of one row or one column, and a matrix as it is."""
        return replace(self, is_vector=False, transposed=as_column) if self.is_vector else self

    @property
    def normalization(self) -> Normalization | None:
        """The centring and scaling that is this matrix's last step, which a device could apply instead."""
        return self.view if isinstance(self.view, Normalization) else None

    def in_float64(self) -> "Matrix":
        """Return a matrix whose `normalization`, if it has one, is not rounded to float32."""
        return replace(self, view=self.normalization.in_float64()) if self.normalization else self

    def before_standardizing(self) -> "Matrix":
        """Return the matrix on which `standardize` was called, if that was the last step."""
        return replace(self, view=self.view.inner) if type(self.view) is Normalization else self

    @property
    def sides(self) -> tuple[int, int]:
        rows, columns = self.view.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape[1:] if self.is_vector else self.sides

    @property
    def dtype(self) -> DType:
        return self.view.dtype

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
        if isinstance(self.view, ConjugateSource):
            return replace(self, view=self.view.inner)
        is_complex = self.dtype.kind == "c"
        return replace(self, view=ConjugateSource(self.view, self.view.shape)) if is_complex else self

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy matrix cannot be an array without a copy")
        needed = self.view.nbytes + self.view.resident_bytes
        if needed > (room := usable_memory()):
            raise BudgetError(
                f"{self.view.name} takes {format_bytes(needed)}, and {format_bytes(room)} of memory are "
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
        return replace(self, view=WindowSource(self.view, box), source_labels=labels)

    def first_row_in(self, other: "Matrix") -> int | None:
        """If both are rows of one matrix: which of `other`'s rows the first of these is, or would be."""
        (ours, box), (theirs, other_box) = self._place(), other._place()
        is_related = ours == theirs and box.columns == other_box.columns
        return box.rows.start - other_box.rows.start if is_related else None

    def _place(self) -> tuple[Hashable, Box]:
        source, box = self.view, Box.of(self.view.shape)
        while isinstance(source, View):
            if isinstance(source, WindowSource):
                box = source.moved(box)
            source = source.inner
        return (source.identity, self.transposed), box.T if self.transposed else box

    def count_nan_rows(self, memory: int) -> int:
        holds_nan = np.zeros(self.sides[0], bool)
        per_entry = self.dtype.itemsize + 1 + self.view.layout.scratch_per_entry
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

    def _terms(self, name: str) -> MeanAndScale:
        if type(self.view) is not Normalization:
            raise AttributeError(f"only a standardised matrix has a {name}: call standardize() first")
        return self.view.terms(Box.of(self.view.shape))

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
            raise InputError(f"axis is {axis!r}, but {self.view.name} has {len(self.shape)} dimensions")
        if self.dtype.kind == "c":
            raise InputError(f"{self.view.name} is complex, and only real matrices can be normalised")
        stored_axis = 1 if self.is_vector else (1 - axis if self.transposed else axis) % 2
        lines = self.view.shape[1 - stored_axis]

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
        source, missing = self.view.marking(missing) if kind == "standard" else (self.view, missing)
        return replace(self, view=Normalization(source, stored_axis, missing, *statistics, kind, least_dtype))

    def read(self, box: Box) -> Array:
        """A rectangle in a new array."""
        stored = box.T if self.transposed else box
        values = np.empty(stored.shape, self.dtype)
        for piece in self.view.layout.pieces(stored, max(stored.area // 4, 1 << 16)):
            self.view.read(piece, values[piece.within(stored)])
        return values.T if self.transposed else values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        for piece, values in self.view.scan(entries, box.T if box and self.transposed else box):
            yield (piece.T, values.T) if self.transposed else (piece, values)

    def fingerprint(self) -> Fingerprint | None:
        if self.origin is not None:
            return {"the inputs of an earlier product": self.origin} if self.origin else None
        content = self.view.fingerprint()
        form = {
            "shape": list(self.shape),
            "type": self.view.recorded_dtype.name,
            "orientation": int(self.transposed),
        }
        return None if content is None else form | content

    def __repr__(self) -> str:
        return f"<Matrix {format_shape(self.shape)} {self.dtype}, {self.view.name}>"


def _is_plain_slice(part: object) -> bool:
    if not isinstance(part, slice) or part.step not in (None, 1):
        return False
    return all(isinstance(end, numbers.Integral | None) for end in (part.start, part.stop))
