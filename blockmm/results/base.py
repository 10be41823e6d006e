"""Define what all kinds of result have in common, and the helpers with which they convert themselves."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from blockmm.errors import quoted
from blockmm.matrix.labels import Labels, Sides
from blockmm.results.stats import Stats
from blockmm.store.result_store import Provenance
from blockmm.util.dtypes import Array

CORNER = 6  # a preview shows this many rows and columns
# The names that `to_xarray` gives to a selection's variables and further dimensions.
_NAMES_IN_SELECTIONS = ("values", "indices", "rank", "rows", "columns", "entry")


@dataclass(frozen=True, repr=False, eq=False)
class Outcome:
    """The base of every result: a dense product, a selection or an SVD.

    A result may be far larger than memory, so its arrays stay on disk until they are indexed or converted.
    Printing a result loads nothing.
    """

    plan: Any  # this and `stats` are None for a result that `open_result` reopened
    stats: Stats
    location: Path | str | None  # a path or a URL, or None for a result in memory
    provenance: Provenance  # how it was made, as it is stored with the result
    labels: Sides  # of the rows and of the columns

    @property
    def row_labels(self) -> Array | None:
        """An array of the labels of the rows, which come from the inputs. It is None if there are none.

        Examples
        --------
        >>> import blockmm
        >>> people = blockmm.open_matrix(np.eye(2), row_labels=["ann", "bob"])
        >>> blockmm.matmul(people, np.ones((2, 3))).row_labels.tolist()
        ['ann', 'bob']
        """
        return self.labels[0].values

    @property
    def column_labels(self) -> Array | None:
        """An array of the labels of the columns, which come from the inputs. It is None if there are none.

        For `topk` and `threshold` they label all columns of the product, so that `indices` or `columns` can
        index them.

        Examples
        --------
        >>> import blockmm
        >>> people = blockmm.open_matrix(np.eye(2), row_labels=["ann", "bob"])
        >>> best = blockmm.topk(np.array([[0.1, 0.9]]), people.T, k=1)
        >>> best.column_labels[best.indices].tolist()
        [['bob']]
        """
        return self.labels[1].values

    def __bool__(self) -> bool:
        """Count as true even if the result has a length of 0, or no length at all."""
        return True

    def corner(self) -> Any:
        """Return the first few entries as a pandas frame."""
        raise NotImplementedError

    def _describe(self, content: str) -> str:
        """Return a repr that has the class, `content` and the location."""
        return f"<{type(self).__name__} {content}, {quoted(self.location) if self.location else 'in memory'}>"

    def _repr_html_(self) -> str:
        # The CSS classes keep a notebook from rendering labels as formulas.
        table = self.corner().to_html(classes=["tex2jax_ignore", "mathjax_ignore"])
        return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(repr(self))}</p>{table}'


def labels_at(labels: Labels, positions: Array) -> Array:
    """Return the labels at `positions`, or the positions themselves if there are no labels."""
    return positions if labels.values is None else labels.values[positions]


def axis_names(labels: Sides) -> tuple[str, str]:
    """Return names for the row axis and the column axis, which xarray needs to be distinct."""
    rows = labels[0].name or "row"
    columns = labels[1].name or "column"
    return rows, f"{columns}_2" if rows == columns else columns


def coordinates(
    labels: Sides, sides: tuple[int, ...] = (0, 1), other_names: tuple[str, ...] = _NAMES_IN_SELECTIONS
) -> Any:
    """Return the labels of the rows (side 0) and the columns (side 1) as xarray's coordinates.

    `other_names` are those of the result's variables and further dimensions, which no coordinate may have.
    """
    import xarray

    dimensions = axis_names(labels)
    taken_names = {*dimensions, *other_names}
    found = xarray.Coordinates()
    for side in sides:
        values = labels[side].values
        if values is not None and labels[side].levels:
            index = _stacked_index(values, labels[side].levels, taken_names | set(found))
            found = found.assign(xarray.Coordinates.from_pandas_multiindex(index, dimensions[side]))
        elif values is not None:
            found = found.assign({dimensions[side]: values})
    return found


def _stacked_index(tuples: Array, levels: tuple[tuple[str, str], ...], taken_names: set[Any]) -> Any:
    """Rebuild the index of a stacked dimension. A level whose name is taken gets a suffix."""
    import pandas

    codes = []
    level_values = []
    for number, (_, dtype) in enumerate(levels):
        # This keeps the order in which values first appear, so that `unstack` does not sort them.
        level_codes, distinct = pandas.Index([label[number] for label in tuples]).factorize()
        codes.append(level_codes)
        level_values.append(distinct.astype(dtype))  # A stored result has its dates as text.
    names = [f"{name}_2" if name in taken_names else name for name, _ in levels]
    return pandas.MultiIndex(level_values, codes, names=names)


def lazy_if_stored(array: Any) -> Any:
    """Wrap a zarr array or a memmap in a dask array. An array that is in memory is returned as it is."""
    import dask.array

    if isinstance(array, np.memmap):
        empty = np.empty((0,) * array.ndim, array.dtype)
        # `name=False` keeps dask from hashing the array, and `meta` from slicing it to learn its type.
        return dask.array.from_array(_NpySlicer(array), name=False, meta=empty)
    return array if isinstance(array, np.ndarray) else dask.array.from_zarr(array)


class _NpySlicer:
    """Stands in for the memmap of a .npy file, which dask would copy whole.

    It maps the file anew for each slice. So it can be sent to a worker, and no pages stay resident.
    """

    def __init__(self, mapped: np.memmap[Any, Any]) -> None:
        self.shape = mapped.shape
        self.dtype = mapped.dtype
        self.ndim = mapped.ndim
        self._path_or_memmap = mapped.filename or mapped

    def __getitem__(self, key: Any) -> Array:
        if isinstance(self._path_or_memmap, np.memmap):
            return np.array(self._path_or_memmap[key])
        return np.array(np.load(self._path_or_memmap, mmap_mode="r")[key])


def is_integer(index: object) -> TypeGuard[int]:
    return isinstance(index, int | np.integer)


def index_like_numpy(array: Any, key: Any) -> Array:
    """Index a NumPy or zarr array as NumPy does, even where zarr cannot: backwards, or by a list of rows."""
    if isinstance(array, np.ndarray):
        values: Array = array[key]
        return values
    indices = key if isinstance(key, tuple) else (key,)
    if not array.ndim or not indices or not _selects_rows(indices[0]):
        return index_like_numpy(np.asarray(array[...]), key)
    if all(_is_basic_for_zarr(index) for index in indices):
        # Indexing with () turns a single entry into a scalar, as NumPy would give.
        return index_like_numpy(np.asarray(array[key]), ())

    # Read each wanted row once, in ascending order, and let NumPy do the rest in memory.
    row_index, *other_indices = indices
    wanted_rows = np.arange(array.shape[0])[row_index]
    distinct_rows, places = np.unique(wanted_rows, return_inverse=True)
    loaded = np.asarray(array.oindex[distinct_rows])
    if isinstance(row_index, slice):
        # A slice must stay one, since NumPy would pair an array of rows with an array of columns.
        direction = -1 if (row_index.step or 1) < 0 else 1
        return index_like_numpy(loaded, (slice(None, None, direction), *other_indices))
    return index_like_numpy(loaded, (places, *other_indices))


def _selects_rows(first_index: Any) -> bool:
    """Tell whether the first index in a key simply selects rows, so that the others need not be loaded."""
    return first_index is not None and first_index is not ... and np.ndim(first_index) <= 1


def _is_basic_for_zarr(index: Any) -> bool:
    """Tell whether an index is an integer or a forward slice, which zarr treats as NumPy does."""
    return is_integer(index) or (isinstance(index, slice) and (index.step or 1) > 0)
