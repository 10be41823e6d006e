"""Describe an operand without reading it: what is stored, which part of it, and what is done to that part.

A line is a row or a column: whichever has its own mean and scale when the matrix is standardised. A transform
is an elementwise step, and its domain is the rows and columns that the matrix had when it was added.
"""

import importlib
import math
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from blockmm.errors import BudgetError, InputError
from blockmm.matrix import queries
from blockmm.matrix.array_labels import labels_of_statistic, remember_labels
from blockmm.matrix.keys import keys_for_sides, positions_for
from blockmm.matrix.labels import UNLABELLED, Labels, Sides, check_alignment
from blockmm.matrix.map_operands import record_map
from blockmm.matrix.mapped import Combined
from blockmm.matrix.mean_and_scale import MeanAndScale
from blockmm.matrix.selection import Positions, Selection, as_index
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.standardized import (
    AffineTransform,
    CentreAndScale,
    Normalization,
    one_for_each_line,
    source_for_standardizing,
)
from blockmm.matrix.statistics import Kind
from blockmm.matrix.transforms import Conjugate, MarkerToNan, Transform
from blockmm.matrix.view import Subsets, View, narrowed, view_of, without_last_transform
from blockmm.util.dtypes import FLOAT32, Array, DType
from blockmm.util.geometry import Box
from blockmm.util.host import usable_memory
from blockmm.util.units import Budget, format_bytes, format_shape

_ALL = range(-1)  # the default for `rows` and `columns`, which stands for all that the source has


@dataclass(frozen=True, repr=False)
class Matrix:
    """A lazy matrix or vector, as `open_matrix` returns it.

    Brackets, `T`, `conj`, `map`, `standardize` and `pairwise` each give another lazy matrix, and read
    nothing. The entries are read by `describe`, `save`, `@` with an array, `np.asarray`, and blockmm's
    functions. Those, and `shape`, `dtype`, `row_labels`, `column_labels`, `mean` and `scale`, are all that is
    public.

    Notes
    -----
    It is a flat record. Its entries are the `rows` and `columns` of `source`, after each of the `transforms`
    in turn, and then `transposed` or not. Every operation returns a new record over the same source: a subset
    narrows the rows and columns, `T` flips a flag, and `standardize` appends a transform. Nothing is read
    until the entries are needed, which happens through `view`.

    Examples
    --------
    >>> import blockmm
    >>> counts = blockmm.open_matrix(np.array([[0, 3], [0, 0], [8, 15]]))
    >>> not_empty = counts[counts.describe(axis=1)["sum"] > 0]
    >>> np.asarray(not_empty.map(lambda v: np.sqrt(v + 1))).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """

    source: Source  # what is stored, before any slicing or transform
    transposed: bool = False
    # The selected rows and columns of the source, whether or not the matrix is transposed.
    rows: Positions = _ALL
    columns: Positions = _ALL
    transforms: tuple[Transform, ...] = ()
    # For each transform, the part of its results that the next one is given, or that the matrix has. `rows`
    # and `columns` cannot tell that, since a row of the source may lie at several positions of a domain.
    subsets: Subsets = ()
    source_labels: Sides = field(default=UNLABELLED, compare=False)  # the labels of `rows` and `columns`
    is_vector: bool = False  # whether it has one dimension, in which case it is stored as one row
    # Whether the file declares that NaN marks a missing entry. NaN needs no decoding, so it is no transform.
    nan_is_missing: bool = False
    # For an intermediate result in a chain of products: the digest of its inputs, or "" if that is unknown.
    origin: str | None = None
    # The original shape of an array of three or more axes that was flattened to this matrix. `open_matrix`
    # clears it if the user gave the flat shape, and refuses the array if not.
    axes: tuple[int, ...] | None = None
    # The object behind `view`. As a field it survives `replace` and pickling, for as long as it is valid.
    _view: Source | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        """Fill in the default ranges, unwrap a source that is a view, and make this matrix's own view."""

        def assign(**fields: object) -> None:
            """Set fields, which a frozen dataclass does not allow in the usual way."""
            vars(self).update(fields)

        if self.rows is _ALL:
            assign(rows=range(self.source.shape[0]))
        if self.columns is _ALL:
            assign(columns=range(self.source.shape[1]))
        if isinstance(self.source, View):
            # Views never nest, so a matrix of a view is a matrix of that view's source.
            view = self.source
            assert not self.transforms, "their domains would not be those of the view's source"
            rows, columns = view.selection.pick(self.selection)
            assign(transforms=view.transforms, subsets=narrowed(view.subsets, self.selection))
            assign(source=view.source, rows=rows, columns=columns, _view=view)
        if not self._has_valid_view():
            assign(_view=view_of(self.source, self.selection, self.transforms, self.subsets))

    def _has_valid_view(self) -> bool:
        """Tell whether `_view`, which `replace` copies, still agrees with the other fields."""
        view = self._view
        if not isinstance(view, View):
            return False
        ours = self.selection, self.transforms, self.subsets
        return view.source is self.source and (view.selection, view.transforms, view.subsets) == ours

    @property
    def view(self) -> Source:
        """The entries, sliced and transformed but not transposed. It is `source` if they are the same."""
        assert self._view is not None
        return self._view

    @property
    def selection(self) -> Selection:
        """The rows and columns of the source that the matrix has."""
        return Selection(self.rows, self.columns)

    @property
    def name(self) -> str:
        """The matrix's name for messages, already quoted."""
        return self.source.name

    @property
    def sides(self) -> tuple[int, int]:
        """The shape in two dimensions, in which a vector is one row."""
        rows, columns = self.view.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and columns, or a tuple of just the length for a vector.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.ones((3, 2))).shape
        (3, 2)
        """
        return self.view.shape[1:] if self.is_vector else self.sides

    @property
    def dtype(self) -> DType:
        """The NumPy type of the entries, after any `map` or `standardize`.

        Examples
        --------
        >>> import blockmm
        >>> x = blockmm.open_matrix(np.eye(2, dtype=np.int8))
        >>> x.dtype, x.standardize().dtype
        (dtype('int8'), dtype('float32'))
        """
        return self.view.dtype

    def __repr__(self) -> str:
        return f"<Matrix {format_shape(self.shape)} {self.dtype}, {self.name}>"

    # Labels

    @property
    def labels(self) -> Sides:
        """The labels of each of the `sides`."""
        return self.source_labels[::-1] if self.transposed else self.source_labels

    @property
    def row_labels(self) -> Array | None:
        """An array of the labels of the rows, or of a vector's entries. It is None if there are none.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.eye(2), row_labels=["ann", "bob"]).row_labels.tolist()
        ['ann', 'bob']
        """
        return self.labels[1 if self.is_vector else 0].values

    @property
    def column_labels(self) -> Array | None:
        """An array of the labels of the columns. It is None if there are none, as for any vector.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.eye(2), column_labels=["age", "pay"]).column_labels.tolist()
        ['age', 'pay']
        """
        return None if self.is_vector else self.labels[1].values

    def labelled(self, *axes: Labels) -> "Matrix":
        """Return the matrix with the labels of each axis of the array from which it was opened."""
        if self.is_vector:
            given = Labels(), axes[0]
        elif self.axes:
            given = axes[0], Labels()  # Columns that run over several axes have no labels.
        else:
            given = axes[0], axes[1]
        rows, columns = (
            labels if labels.length == side else replace(labels, length=side)
            for labels, side in zip(given, self.sides, strict=True)
        )
        return replace(self, source_labels=(columns, rows) if self.transposed else (rows, columns))

    # Orientation and slicing

    @property
    def T(self) -> "Matrix":
        """The transpose, as a lazy matrix. Nothing is read or copied.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.ones((3, 2))).T.shape
        (2, 3)
        """
        return self if self.is_vector else replace(self, transposed=not self.transposed)

    def two_dimensional(self, as_column: bool = False) -> "Matrix":
        """Return a vector as a matrix of one row or one column, and a matrix as it is."""
        return replace(self, is_vector=False, transposed=as_column) if self.is_vector else self

    def __getitem__(self, key: Any) -> "Matrix":
        """Select rows and columns lazily, with their labels.

        Parameters
        ----------
        key
            One key for the rows, or one for the rows and one for the columns. Each is a slice with any step,
            a boolean mask, or a list or array of positions or of labels, in any order and with repeats.
            Integers are positions, and strings are labels. Two arrays select a rectangle, as `np.ix_` does.

        Returns
        -------
        Matrix
            The lazy subset, which keeps both sides: one row is `x[[3]]`.

        Examples
        --------
        >>> import blockmm
        >>> x = blockmm.open_matrix(np.arange(12).reshape(3, 4))
        >>> np.asarray(x[[True, False, True], [3, 0]]).tolist()
        [[3, 0], [11, 8]]
        """
        keys = keys_for_sides(key, len(self.shape))
        if self.is_vector:
            keys = (slice(None), *keys)
        sides = [
            f"the {side} of {self.name}" for side in ("rows", "entries" if self.is_vector else "columns")
        ]
        part = Selection(*map(positions_for, keys, self.sides, self.labels, sides))
        return self.subset(part.T if self.transposed else part)

    def subset(self, part: Selection) -> "Matrix":
        """Return a part of the matrix, given by positions in its `view`, which is not transposed."""
        if part.is_all_of(self.view.shape):
            return self
        rows, columns = self.selection.pick(part)
        row_labels, column_labels = self.source_labels
        return replace(
            self,
            rows=rows,
            columns=columns,
            subsets=narrowed(self.subsets, part),
            source_labels=(row_labels[as_index(part.rows)], column_labels[as_index(part.columns)]),
        )

    def _oriented(self, box: Box) -> Box:
        """Convert a box from the source's orientation to the matrix's, or back."""
        return box.T if self.transposed else box

    # Transforms

    def with_transform(self, transform: Transform) -> "Matrix":
        """Return the matrix with one more step, whose domain must be the matrix's `selection`."""
        everything = Selection.of(self.view.shape)
        return replace(self, transforms=(*self.transforms, transform), subsets=(*self.subsets, everything))

    @property
    def _last_transform(self) -> Transform | None:
        return self.transforms[-1] if self.transforms else None

    @property
    def _last_step(self) -> Transform | None:
        """The last transform, unless a subset was taken after it."""
        last = self._last_transform
        return last if last and self.subsets[-1].is_all_of(last.domain.shape) else None

    def _replacing_last_transform(self, transform: Transform | None) -> "Matrix":
        """Return the matrix with another last transform, or without its last one if None is given."""
        earlier = self.transforms[:-1]
        if transform is None:
            return replace(self, transforms=earlier, subsets=without_last_transform(self.subsets))
        return replace(self, transforms=(*earlier, transform))

    def conj(self) -> "Matrix":
        """Return the complex conjugate, lazily.

        Returns
        -------
        Matrix
            The conjugate, or this very matrix if it is real.

        Examples
        --------
        >>> import blockmm
        >>> np.asarray(blockmm.open_matrix(np.array([[1 + 2j, 3 - 4j]])).conj())
        array([[1.-2.j, 3.+4.j]])
        """
        if self.dtype.kind != "c":
            return self
        if isinstance(self._last_step, Conjugate):
            return self._replacing_last_transform(None)
        return self.with_transform(Conjugate(self.selection, self.dtype))

    def map(self, f: Callable[..., Any], *others: Any) -> "Matrix":
        """Apply an elementwise function lazily, keeping the labels.

        Parameters
        ----------
        f : callable
            Is called once, on symbols for an entry and for each of `others`. It may use operators, NumPy's
            ufuncs, `np.where`, `np.clip` and `astype`. Types are promoted as in NumPy.
        *others : scalar, array or Matrix
            Further arguments of `f`, which broadcast to this matrix's shape as in NumPy. Arrays are copied.

        Returns
        -------
        Matrix
            The lazy matrix of the function's values.

        Examples
        --------
        >>> import blockmm
        >>> counts = blockmm.open_matrix(np.array([[1, 3], [2, 2]]))
        >>> np.asarray(counts.map(lambda v, total: 100 * v / total, np.array([[4], [4]]))).tolist()
        [[25.0, 75.0], [50.0, 50.0]]
        """
        transform, parts, nan_is_missing = record_map(self, f, others)
        if len(parts) == 1:
            return replace(self.with_transform(transform), nan_is_missing=nan_is_missing)
        source = Combined(transform, parts)
        return Matrix(
            source,
            self.transposed,
            source_labels=self.source_labels,
            is_vector=self.is_vector,
            nan_is_missing=nan_is_missing,
        )

    def standardize(
        self,
        axis: int = 0,
        *,
        missing: float | None = None,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> "Matrix":
        """Return `(x - mean) / scale` as a lazy matrix. The statistics are measured when it is first used.

        Parameters
        ----------
        axis : int, default 0
            0 standardises each column, and 1 each row.
        missing : float, optional
            The value that marks a missing entry, which may be NaN. Those entries, and any that the file
            declares missing, count as the mean.
        mean : array_like or False, optional
            What to subtract from each column or row, or False for nothing. By default it is their mean.
        scale : array_like or False, optional
            What to divide each column or row by, or False for nothing. By default it is their standard
            deviation.

        Returns
        -------
        Matrix
            The standardised matrix. Its `mean` and `scale` are the statistics that it uses.

        Examples
        --------
        >>> import blockmm
        >>> z = blockmm.open_matrix(np.array([[1.0, 10.0], [3.0, 30.0]])).standardize()
        >>> np.asarray(z).tolist()
        [[-1.0, -1.0], [1.0, 1.0]]

        New rows can be standardised with the same statistics:

        >>> new = blockmm.open_matrix(np.array([[4.0, 20.0]]))
        >>> np.asarray(new.standardize(mean=z.mean, scale=z.scale)).tolist()
        [[2.0, 0.0]]
        """
        if isinstance(mean, bool | np.bool_):
            mean = None if mean else 0.0
        if isinstance(scale, bool | np.bool_):
            scale = None if scale else 1.0
        return self.normalised(axis, "standard", FLOAT32, missing, mean, scale)

    def normalised(
        self,
        axis: int,
        kind: Kind,
        least_dtype: DType,
        missing: float | None = None,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> "Matrix":
        """Return the matrix normalised for `standardize` or for a metric, in `least_dtype` or a wider one.

        `kind` chooses the divisor of each line: "standard" is its standard deviation, "correlation" its norm
        once it is centred, and "cosine" its norm, without centring. The other options are those of
        `standardize`.
        """
        if not isinstance(missing, numbers.Real | np.bool_ | None):
            raise InputError(f"missing is {missing!r}: give a number, or np.nan")
        stored_axis = self.stored_axis(axis, "normalised")
        lines = self.view.shape[1 - stored_axis]
        means = one_for_each_line(mean, "mean", lines)
        scales = one_for_each_line(scale, "scale", lines)
        for option, given in (("mean", mean), ("scale", scale)):
            what = f"the {'columns' if axis % 2 == 0 else 'rows'} of {self.name}", f"the values of {option}"
            check_alignment(self.source_labels[1 - stored_axis], labels_of_statistic(given, lines), what)
        matrix = self
        if kind == "standard":
            matrix, missing = self.for_standardizing(missing)
        transform = CentreAndScale(
            matrix.selection,
            matrix.dtype,
            least_dtype,
            axis=stored_axis,
            kind=kind,
            missing=missing,
            mean=means,
            scale=scales,
        )
        # Once standardised, no entry is missing any more.
        return replace(matrix.with_transform(transform), nan_is_missing=False)

    def stored_axis(self, axis: int, purpose: str) -> int:
        """Convert the axis of some statistics, which may be negative, to 0 or 1 of the source.

        A vector is stored as one row. `purpose` completes the refusal of a complex matrix.
        """
        if not isinstance(axis, numbers.Integral) or not -len(self.shape) <= axis < len(self.shape):
            raise InputError(f"axis is {axis!r}, but {self.name} has {len(self.shape)} dimensions")
        if self.dtype.kind == "c":
            raise InputError(f"{self.name} is complex, and only real matrices can be {purpose}")
        return 1 if self.is_vector else int(1 - axis if self.transposed else axis) % 2

    def for_standardizing(self, missing: float | None) -> tuple["Matrix", float | None]:
        """Return what to standardise, and the one value that marks both `missing` and declared fills.

        Declared fills are the values that a file itself names as missing. The last transform knows of them,
        or if there is none, the shards that the source stacks may.
        """
        if self.nan_is_missing:
            if missing is None or math.isnan(missing):
                return self, math.nan
            return self.with_transform(MarkerToNan(self.selection, self.dtype, missing)), math.nan
        last = self._last_transform
        if last is None:
            source, marker = source_for_standardizing(self.source, missing)
            return self.with_source(source), marker
        replacement, marker = last.for_standardizing(missing)
        return self._replacing_last_transform(replacement), marker

    @property
    def declares_missing(self) -> bool:
        """Whether the matrix's NaN entries stand for values that its file declares missing."""
        try:
            return self.for_standardizing(None)[1] is not None
        except InputError:
            return False  # Its shards disagree on what is missing.

    @property
    def mean(self) -> Array:
        """An array of what `standardize` subtracts from each column or row. Asking may read the matrix.

        Only a standardised matrix has it. For any other, `describe` gives the means.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.array([[1.0, 10.0], [3.0, 30.0]])).standardize().mean
        array([ 2., 20.])
        """
        return self._labelled_by_line(self._statistics("mean").mean)

    @property
    def scale(self) -> Array:
        """An array of what `standardize` divides each column or row by. Asking may read the matrix.

        Only a standardised matrix has it. It is infinite for a constant column or row, which so becomes
        zeros.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.array([[1.0, 7.0], [5.0, 7.0]])).standardize().scale
        array([ 2., inf])
        """
        return self._labelled_by_line(self._statistics("scale").scale)

    def _labelled_by_line(self, statistic: Array) -> Array:
        """Copy a statistic, and remember its labels, which are checked if it is given to another matrix."""
        # The statistic is a row if it has a value for each stored column, and otherwise a column.
        labels = self.source_labels[1 if statistic.shape[0] == 1 else 0]
        values = statistic.flatten()
        # Packed labels outlive this matrix's file, as the statistic does.
        if len(values) > 1 and labels.load and labels.pack(usable_memory()):
            remember_labels(values, 0, labels)
        return values

    def _statistics(self, asked: str) -> MeanAndScale:
        """Return what `standardize` uses. `asked` is the attribute to name if it was not the last step."""
        normalization = self.normalization
        if normalization is None or not isinstance(self._last_step, CentreAndScale):
            raise AttributeError(f"only a standardised matrix has a {asked}: call standardize() first")
        return normalization.mean_and_scale(Box.of(self.view.shape))

    @property
    def normalization(self) -> Normalization | None:
        """The centring and scaling that is the last transform, which a device could apply instead."""
        last = self._last_transform
        if not isinstance(last, AffineTransform):
            return None
        assert isinstance(self.view, View)
        return Normalization(self.view, last)

    def in_float64(self) -> "Matrix":
        """Return a matrix whose `normalization`, if it has one, is not rounded to float32."""
        last = self._last_transform
        return (
            self._replacing_last_transform(last.in_float64()) if isinstance(last, AffineTransform) else self
        )

    def before_standardizing(self) -> "Matrix":
        """Return the matrix on which `standardize` was called, if that was the last transform.

        Later slices are undone as well, since an entry outside a slice still enters its statistics.
        """
        last = self._last_transform
        if not isinstance(last, CentreAndScale):
            return self
        rows, columns = last.domain
        labels = self.source_labels if last is self._last_step else UNLABELLED
        return replace(
            self,
            rows=rows,
            columns=columns,
            transforms=self.transforms[:-1],
            subsets=self.subsets[:-1],
            source_labels=labels,
        )

    # Methods that run something

    def describe(
        self,
        axis: int = 0,
        *,
        devices: str | Sequence[object] | None = None,
        device_memory: Budget | None = None,
        host_memory: Budget | None = None,
        progress: Any = None,
    ) -> Any:
        """Read the matrix once, and return the statistics of each column or each row, taken in float64.

        NaN and entries that the file declares missing are left out. Afterwards `standardize` need not read
        a file for these columns or rows, nor for any subset of them.

        Parameters
        ----------
        axis : int, default 0
            0 gives a row of statistics for each column, and 1 for each row.
        devices, device_memory, host_memory, progress
            As in `matmul`. Stored entries are summed on the CPU, which is quicker than sending them to a GPU.
            Those of a lazy product are summed on the devices that compute them.

        Returns
        -------
        pandas.DataFrame
            It is indexed by label, and has the columns count, nonzero, sum, mean, var (ddof=0), min and max.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.array([[1, 0], [3, np.nan]])).describe()
           count  nonzero  sum  mean  var  min  max
        0      2        2  4.0   2.0  1.0  1.0  3.0
        1      1        0  0.0   0.0  0.0  0.0  0.0
        """
        return _methods().describe(self, axis, locals())

    def save(
        self,
        out: str | os.PathLike[str],
        *,
        devices: str | Sequence[object] | None = None,
        device_memory: Budget | None = None,
        host_memory: Budget | None = None,
        chunks: int | tuple[int, ...] | None = None,
        compressor: Any = None,
        zarr_format: int = 3,
        overwrite: bool = False,
        progress: Any = None,
    ) -> Any:
        """Store the matrix with its labels, as `blockmm convert` does. It appears only once it is whole.

        Parameters
        ----------
        out : path
            The path or URL of a zarr array, or a path that ends in .npy.
        devices, device_memory, host_memory, chunks, compressor, zarr_format, overwrite, progress
            As in `matmul`. Stored entries are copied by the CPU, and a lazy product is computed on `devices`.

        Returns
        -------
        Result
            What `open_result(out)` gives.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.open_matrix(np.eye(3))[::2].save("rows.npy").shape
        (2, 3)
        """
        return _methods().save(self, out, locals())

    def pairwise(self, other: object = None, metric: str = "euclidean") -> "Matrix":
        """Return the lazy matrix of the scores of each row against each row of `other`.

        Nothing is computed or stored until it is used, as by `topk`, `matmul` or `save`.

        Parameters
        ----------
        other : path, array or Matrix, optional
            Whatever `open_matrix` takes, with the same columns. By default it is this matrix.
        metric : str, default "euclidean"
            "euclidean" gives distances, and "dot", "cosine" and "correlation" give similarities.

        Returns
        -------
        Matrix
            The lazy scores, with a row for each row of this matrix and a column for each row of `other`.

        Examples
        --------
        >>> import blockmm
        >>> np.asarray(blockmm.open_matrix(np.array([[0, 0], [3, 4]])).pairwise()).tolist()
        [[0.0, 5.0], [5.0, 0.0]]
        """
        scores: Matrix = _methods().pairwise(self, other, metric)
        return scores

    def __matmul__(self, other: Any) -> Any:
        """Return `self @ other`, streaming this matrix within the default budgets.

        Use `matmul` to set budgets, keep labels or store the result.

        Parameters
        ----------
        other : array, tensor, pandas object or Matrix
            The right operand, which is a vector or a matrix.

        Returns
        -------
        array, tensor, pandas object or Matrix
            What a NumPy array would give in this matrix's place. The product with another `Matrix` is a lazy
            matrix, of the type that `matmul` would give.

        Examples
        --------
        >>> import blockmm
        >>> x = blockmm.open_matrix(np.array([[1.0, 2.0], [3.0, 4.0]]))
        >>> x @ np.ones(2)
        array([3., 7.])
        >>> gram = x.T @ x  # Nothing is computed yet.
        >>> np.asarray(gram).tolist()
        [[10.0, 14.0], [14.0, 20.0]]
        """
        if isinstance(other, Matrix):
            return _methods().product(self, other)
        return _methods().matmul(self, other, matrix_is_left=True)

    def __rmatmul__(self, other: Any) -> Any:
        """Return `other @ self`, streaming this matrix within the default budgets.

        Parameters
        ----------
        other : array or tensor
            The left operand, which is a vector or a matrix.

        Returns
        -------
        array or tensor
            What a NumPy array would give in this matrix's place.

        Examples
        --------
        >>> import blockmm
        >>> np.ones(2) @ blockmm.open_matrix(np.array([[1.0, 2.0], [3.0, 4.0]]))
        array([4., 6.])
        """
        return _methods().matmul(self, other, matrix_is_left=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Stream `array @ matrix`, which NumPy hands over here. Any other ufunc loads the matrix."""
        if ufunc is np.matmul and method == "__call__" and not keywords:
            left, right = inputs
            if right is self and type(left) in (np.ndarray, np.memmap):
                return self.__rmatmul__(left)
        if any(isinstance(each, Matrix) for each in keywords.get("out", ())):
            return NotImplemented

        def loaded(value: Any) -> Any:
            return np.asarray(value) if isinstance(value, Matrix) else value

        keywords = {name: loaded(value) for name, value in keywords.items()}
        return getattr(ufunc, method)(*map(loaded, inputs), **keywords)

    # Copies and sharing

    def with_source(self, source: Source) -> "Matrix":
        """Return the same matrix, read from another copy of what is stored."""
        return self if source is self.source else replace(self, source=source)

    def sharing_view_of(self, other: "Matrix") -> "Matrix":
        """Return this matrix with the very `view` object of `other`, if the two views are equal.

        Operands that share their view are prepared, cached and counted once.
        """
        if self.view.identity != other.view.identity:
            return self
        return replace(
            self,
            source=other.source,
            rows=other.rows,
            columns=other.columns,
            transforms=other.transforms,
            subsets=other.subsets,
            _view=other.view,
        )

    # Reading

    def read(self, box: Box) -> Array:
        """Read a rectangle of the matrix into a new array."""
        stored = self._oriented(box)
        values = np.empty(stored.shape, self.dtype)
        # A read holds scratch memory in proportion to its size, so a large one is made in a few pieces.
        # Each is about a quarter of the box, but not so small that the calls would dominate.
        for piece in self.view.layout.pieces(stored, max(stored.area // 4, 1 << 16)):
            self.view.read(piece, values[piece.within(stored)])
        return values.T if self.transposed else values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield the matrix, or a box of it, in stored order and about `entries` entries at a time."""
        stored = None if box is None else self._oriented(box)
        for piece, values in queries.scan(self.view, entries, stored):
            yield (piece.T, values.T) if self.transposed else (piece, values)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy matrix cannot be an array without a copy")
        needed = self.view.nbytes + queries.resident_bytes(self.view)
        free_bytes = usable_memory()
        if needed > free_bytes:
            raise BudgetError(
                f"{self.name} takes {format_bytes(needed)}, and {format_bytes(free_bytes)} of memory are "
                "free: load a slice of it"
            )
        return np.asarray(self.read(Box.of(self.sides)).reshape(self.shape), dtype)

    def fingerprint(self) -> Fingerprint | None:
        """Look up the JSON values by which a stored run knows this operand, or None if it cannot.

        A resumed run compares them to know that its input is the same. An intermediate result is known by its
        `origin`. The type is the one from before any `in_float64`, which does not make it another input.
        """
        if self.origin is not None:
            return {"the inputs of an earlier product": self.origin} if self.origin else None
        content = self.view.fingerprint()
        if content is None:
            return None
        last = self._last_transform
        dtype = last.recorded_dtype if isinstance(last, AffineTransform) else self.dtype
        return {"shape": list(self.shape), "type": dtype.name, "orientation": int(self.transposed)} | content


def _methods() -> Any:
    """Return blockmm/methods.py, which carries out the methods that run something.

    This is the one reference in the package that points up its layers. Everything that runs depends on
    `Matrix`, so the module is looked up by name when a method is called. That also keeps torch from being
    imported until then.
    """
    return importlib.import_module("blockmm.methods")
