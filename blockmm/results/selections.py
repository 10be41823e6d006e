"""Define the results of `topk` and `threshold`, which keep only selected entries of a product.

Both can list their entries as (row, column, value), which is how they become DataFrames and table files.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from blockmm.errors import InputError
from blockmm.matrix.labels import Labels
from blockmm.results.base import (
    CORNER,
    Outcome,
    axis_names,
    coordinates,
    index_like_numpy,
    is_integer,
    labels_at,
    lazy_if_stored,
)
from blockmm.util.dtypes import Array
from blockmm.util.geometry import cut
from blockmm.util.units import format_shape

_ENTRIES_AT_ONCE = 1 << 20
_SIMILARITIES = "cosine", "correlation"


@dataclass(frozen=True, repr=False, eq=False)
class Selected(Outcome, ABC):
    """The base of both selections. Its length is that of `values`: rows for `TopK`, entries for `Entries`."""

    shape: tuple[int, int]  # of the whole product
    values: Any

    @abstractmethod
    def list_entries(self, part: slice) -> dict[str, Array]:
        """Return the entries in `values[part]` as the arrays "row", "column", "value" and perhaps more."""

    def __len__(self) -> int:
        return len(self.values)

    def parts(self, entries: int = _ENTRIES_AT_ONCE) -> Iterator[dict[str, Array]]:
        """List all entries in parts of about `entries`. An empty result gives one empty part."""
        # An item of `values` is a row of k entries in a `TopK`, and a single entry in `Entries`.
        entries_per_item = int(np.prod(self.values.shape[1:]))
        items_per_part = max(1, entries // entries_per_item)
        for part in cut(range(max(1, len(self))), items_per_part):
            yield self.list_entries(slice(part.start, part.stop))

    def with_labels(self, entries: dict[str, Array]) -> dict[str, Array]:
        """Replace the row and column numbers in listed entries with their labels, where there are any."""
        row_labels, column_labels = self.labels
        return entries | {
            "row": labels_at(row_labels, entries["row"]),
            "column": labels_at(column_labels, entries["column"]),
        }

    def _graph(self, row_starts: Array, columns: Array, values: Array) -> Any:
        """Return a CSR array that keeps the given order within each row, and any values that are zero."""
        from scipy import sparse

        index_dtype = np.int32 if max(len(columns), *self.shape) < 2**31 else np.int64
        indices = columns.astype(index_dtype)
        return sparse.csr_array((values, indices, row_starts.astype(index_dtype)), shape=self.shape)

    @property
    def _metric(self) -> str:
        """The metric's name, which a table that was copied as plain text no longer knows."""
        if "metric" not in self.provenance:
            raise InputError(
                "this table does not record its metric, so its values cannot be made distances: "
                "pass distances=False, or store the result as .parquet or zarr"
            )
        return str(self.provenance["metric"])

    def _as_distances(self, values: Array) -> Array:
        """Turn a cosine or a correlation into 1 − value, and leave a distance as it is."""
        if self._metric in _SIMILARITIES:
            return 1 - (np.abs(values) if self.provenance.get("absolute") else values)
        if self._metric == "dot":
            raise InputError("dot products are not distances: pass distances=False, or search with a metric")
        return values

    def to_pandas(self) -> Any:
        """Load the entries into a table, which is a list of neighbours or of edges.

        Returns
        -------
        pandas.DataFrame
            One row for each entry, with the columns row, column and value, and for `topk` also rank. Rows and
            columns are given by label if they have labels, and otherwise by position.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.topk(np.array([[1.0, 5.0, 3.0]]), k=2).to_pandas()
           row  column  value  rank
        0    0       1    5.0     0
        1    0       2    3.0     1
        """
        return self._frame(slice(None))

    def _frame(self, part: slice) -> Any:
        import pandas

        return pandas.DataFrame(self.with_labels(self.list_entries(part)))

    def corner(self) -> Any:
        # The first rows of a `TopK` give k lines each, so the lines are limited too.
        return self._frame(slice(CORNER))[: 2 * CORNER]


def _select_labels(labels: Labels, length: int, key: Any) -> Labels:
    """Return the labels that `key` selects from an axis. If it has none, the old positions become labels."""
    return Labels.of(labels_at(labels, np.arange(length)[key]), labels.dimension)


@dataclass(frozen=True, repr=False, eq=False)
class TopK(Selected):
    """The best k entries of each row, best first, as `topk` returns them.

    Attributes
    ----------
    indices, values
        Each entry's column in the product, and its value. Both have k columns, one for each rank. They are
        lazy zarr arrays if they are stored as zarr, and `indices[:]` loads one.
    shape
        The shape of the whole product.
    plan, stats
        How the run was planned, and how it went. Both are None for a result from `open_result`.

    Examples
    --------
    >>> import blockmm
    >>> best = blockmm.topk(np.array([[1.0, 5.0, 3.0], [9.0, 2.0, 4.0]]), k=2)
    >>> best.indices.tolist(), best.values.tolist()
    ([[1, 2], [0, 2]], [[5.0, 3.0], [9.0, 4.0]])
    """

    indices: Any

    def list_entries(self, part: slice) -> dict[str, Array]:
        indices = self.indices[part]
        values = self.values[part]
        rows, ranks = np.indices(indices.shape).reshape(2, -1)
        first_row = range(len(self))[part].start
        return {"row": rows + first_row, "column": indices.ravel(), "value": values.ravel(), "rank": ranks}

    def __getitem__(self, key: Any) -> Self:
        """Load some rows, or some ranks of them, into a new result.

        Parameters
        ----------
        key
            `[rows]` or `[rows, ranks]`, each as an integer, a slice, a mask or a list of positions. An
            integer keeps its axis, as a list of one would.

        Returns
        -------
        TopK
            A result in memory. If the rows had no labels, their old positions become their labels.

        Examples
        --------
        >>> import blockmm
        >>> best = blockmm.topk(np.array([[1.0, 5.0, 3.0], [9.0, 2.0, 4.0]]), k=2)
        >>> best[1, :1].values.tolist()
        [[9.0]]
        """
        if not isinstance(key, tuple):
            key = (key, slice(None))
        rows, ranks = ([index] if is_integer(index) else index for index in key)
        indices = index_like_numpy(self.indices, rows)[:, ranks]
        values = index_like_numpy(self.values, rows)[:, ranks]
        labels = _select_labels(self.labels[0], len(self), rows), self.labels[1]
        return replace(
            self,
            location=None,
            labels=labels,
            shape=(len(values), self.shape[1]),
            indices=indices,
            values=values,
        )

    def to_scipy(self, distances: bool | None = None) -> Any:
        """Load the graph of neighbours as a sparse array, with each row's nearest first.

        Parameters
        ----------
        distances : bool, optional
            Whether a cosine or a correlation becomes 1 − value. That is the default for every metric but the
            dot product.

        Returns
        -------
        scipy.sparse.csr_array
            It has the shape of the whole product, and k stored entries in each row.

        Examples
        --------
        >>> import blockmm
        >>> points = np.array([[0.0], [1.0], [3.0]])
        >>> nearest = blockmm.topk(points, points.T, k=1, metric="euclidean", exclude_self=True)
        >>> nearest.to_scipy().toarray().round(3)
        array([[0., 1., 0.],
               [1., 0., 0.],
               [0., 2., 0.]])
        """
        if distances is None:
            distances = self._metric != "dot"
        indices = self.indices[...]
        values = self.values[...].flatten()
        row_starts = np.arange(len(indices) + 1) * indices.shape[1]
        return self._graph(row_starts, indices.ravel(), self._as_distances(values) if distances else values)

    def to_xarray(self) -> Any:
        """Return `indices` and `values` as a Dataset, without loading them.

        Returns
        -------
        xarray.Dataset
            Its coordinates are the labels, and its second dimension is "rank".

        Examples
        --------
        >>> import blockmm
        >>> best = blockmm.topk(np.array([[1.0, 5.0, 3.0], [9.0, 2.0, 4.0]]), k=2)
        >>> best.to_xarray()["values"].isel(rank=0).values
        array([5., 9.])
        """
        import xarray

        axes = axis_names(self.labels)[0], "rank"
        members = {
            "indices": (axes, lazy_if_stored(self.indices)),
            "values": (axes, lazy_if_stored(self.values)),
        }
        return xarray.Dataset(members, coordinates(self.labels))

    def __repr__(self) -> str:
        return self._describe(f"{format_shape(self.values.shape)} {self.values.dtype}")


@dataclass(frozen=True, repr=False, eq=False)
class Entries(Selected):
    """The entries that passed a threshold, as `threshold` returns them.

    Attributes
    ----------
    rows, columns, values
        Each entry's position in the product, and its value, as three vectors of equal length. They are lazy
        zarr arrays if they are stored as zarr, and `rows[:]` loads one.
    shape
        The shape of the whole product.
    plan, stats
        How the run was planned, and how it went. Both are None for a result from `open_result`.

    Examples
    --------
    >>> import blockmm
    >>> found = blockmm.threshold(np.array([[1.0, 5.0, 3.0], [9.0, 2.0, 4.0]]), minimum=5)
    >>> found.rows.tolist(), found.columns.tolist(), found.values.tolist()
    ([0, 1], [1, 0], [5.0, 9.0])
    """

    rows: Any
    columns: Any

    def list_entries(self, part: slice) -> dict[str, Array]:
        return {"row": self.rows[part], "column": self.columns[part], "value": self.values[part]}

    def __getitem__(self, key: Any) -> Self:
        """Load some entries into a new result.

        Parameters
        ----------
        key
            One integer, slice, mask or list chooses entries by their places in `values`. Two slices choose
            those within a rectangle of the product, which are then numbered from that rectangle's corner.

        Returns
        -------
        Entries
            A result in memory.

        Examples
        --------
        >>> import blockmm
        >>> found = blockmm.threshold(np.array([[1.0, 5.0, 3.0], [9.0, 2.0, 4.0]]), minimum=5)
        >>> found[:1].values
        array([5.])
        >>> found[1:, :].values
        array([9.])
        """
        if isinstance(key, tuple):
            # `or None` makes the index -1 into the slice [-1:], where [-1:0] would be empty.
            slices = [slice(index, index + 1 or None) if is_integer(index) else index for index in key]
            return self._within(slices)
        if is_integer(key):
            key = [key]
        return replace(
            self,
            location=None,
            rows=index_like_numpy(self.rows, key),
            columns=index_like_numpy(self.columns, key),
            values=index_like_numpy(self.values, key),
        )

    def _within(self, slices: list[slice]) -> Self:
        """Return the entries within a rectangle of the product, numbered from that rectangle's corner."""
        row_range, column_range = (range(side)[part] for side, part in zip(self.shape, slices, strict=True))
        if row_range.step != 1 or column_range.step != 1:
            raise IndexError("a rectangle of entries takes slices with a step of 1")
        found = []
        for part in self.parts():
            rows = part["row"] - row_range.start
            columns = part["column"] - column_range.start
            is_within = (rows >= 0) & (rows < len(row_range)) & (columns >= 0) & (columns < len(column_range))
            found.append((rows[is_within], columns[is_within], part["value"][is_within]))
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        labels = (
            _select_labels(self.labels[0], self.shape[0], slices[0]),
            _select_labels(self.labels[1], self.shape[1], slices[1]),
        )
        return replace(
            self,
            location=None,
            labels=labels,
            shape=(len(row_range), len(column_range)),
            rows=rows,
            columns=columns,
            values=values,
        )

    def to_scipy(self, distances: bool = False) -> Any:
        """Load the entries into a sparse array.

        Parameters
        ----------
        distances : bool, default False
            Whether a cosine or a correlation becomes 1 − value, and each row's nearest come first.

        Returns
        -------
        scipy.sparse.csr_array
            It has the shape of the whole product.

        Examples
        --------
        >>> import blockmm
        >>> found = blockmm.threshold(np.array([[1.0, 5.0, 3.0], [9.0, 2.0, 4.0]]), minimum=5)
        >>> found.to_scipy().toarray()
        array([[0., 5., 0.],
               [9., 0., 0.]])
        """
        from scipy import sparse

        rows = self.rows[...]
        columns = self.columns[...]
        values = self.values[...]
        if not distances:
            return sparse.csr_array((values, (rows, columns)), shape=self.shape)
        values = self._as_distances(values)
        order = np.lexsort((values, rows))
        row_starts = np.searchsorted(rows[order], np.arange(self.shape[0] + 1))
        return self._graph(row_starts, columns[order], values[order])

    def to_xarray(self) -> Any:
        """Return `rows`, `columns` and `values` as a Dataset, without loading them.

        Returns
        -------
        xarray.Dataset
            Its variables run along the dimension "entry", and its coordinates are the labels.

        Examples
        --------
        >>> import blockmm
        >>> found = blockmm.threshold(np.array([[1.0, 5.0, 3.0], [9.0, 2.0, 4.0]]), minimum=5)
        >>> found.to_xarray()["values"].values
        array([5., 9.])
        """
        import xarray

        members = {
            name: ("entry", lazy_if_stored(getattr(self, name))) for name in ("rows", "columns", "values")
        }
        return xarray.Dataset(members, coordinates(self.labels))

    def __repr__(self) -> str:
        return self._describe(f"{len(self):,} of {format_shape(self.shape)} {self.values.dtype}")
