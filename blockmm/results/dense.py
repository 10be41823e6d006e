"""Define the result of `matmul` and `chain`, and its conversions to other libraries' arrays."""

import sys
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from blockmm.formats.opening import open_matrix
from blockmm.results.base import CORNER, Outcome, axis_names, coordinates, index_like_numpy, lazy_if_stored
from blockmm.util.dtypes import Array, DType
from blockmm.util.units import format_shape


@dataclass(frozen=True, repr=False, eq=False)
class Result(Outcome):
    """A product with all of its entries. It can be indexed, and passed to NumPy, like an array.

    Attributes
    ----------
    array
        A lazy zarr array or memmap if the product is stored, and otherwise the array or tensor in memory.
    plan, stats
        How the run was planned, and how it went. Both are None for a result from `open_result`.

    Examples
    --------
    >>> import blockmm
    >>> c = blockmm.matmul(np.eye(2), np.array([[1.0, 2.0], [3.0, 4.0]]), "c.zarr")
    >>> np.asarray(c).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """

    array: Any
    kept: tuple[bool, bool]  # whether it has a row axis and a column axis; a vector operand drops one

    @property
    def shape(self) -> tuple[int, ...]:
        """The product's shape. As in NumPy, an operand that is a vector adds no axis to it.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.matmul(np.ones((3, 2)), np.ones((2, 4))).shape
        (3, 4)
        """
        return tuple(self.array.shape)

    @property
    def dtype(self) -> Any:
        """The type of the entries. It is torch's if the result was written into a tensor, and else NumPy's.

        Examples
        --------
        >>> import blockmm
        >>> blockmm.matmul(np.eye(2), np.eye(2), dtype="float32").dtype
        dtype('float32')
        """
        return self.array.dtype

    @property
    def _is_tensor(self) -> bool:
        # There can be no tensor unless torch has been imported, and importing it takes seconds.
        tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
        return isinstance(self.array, tensor_class)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, key: Any) -> Array:
        """Load a part of the product.

        Parameters
        ----------
        key
            Any index that a NumPy array takes.

        Returns
        -------
        numpy.ndarray
            The entries, or a scalar for a single one.

        Examples
        --------
        >>> import blockmm
        >>> c = blockmm.matmul(np.eye(2), np.array([[1.0, 2.0], [3.0, 4.0]]), "c.zarr")
        >>> c[::-1, 0]
        array([3., 1.])
        """
        return index_like_numpy(np.asarray(self) if self._is_tensor else self.array, key)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        values = self.array.cpu().numpy() if self._is_tensor else self.array[...]
        return np.array(values, dtype, copy=copy)

    def to_torch(self) -> Any:
        """Return the product as a tensor, loading it if it is stored.

        Returns
        -------
        torch.Tensor
            The tensor that was given as `out`, or else one on the CPU.

        Examples
        --------
        >>> import blockmm
        >>> c = blockmm.matmul(np.eye(2), np.array([[1.0, 2.0], [3.0, 4.0]]))
        >>> c.to_torch()[0]
        tensor([1., 2.], dtype=torch.float64)
        """
        import torch

        if self._is_tensor:
            return self.array
        writable = np.require(np.asarray(self), requirements="W")
        return torch.from_numpy(writable)

    def to_dask(self) -> Any:
        """Return the product as a dask array, without loading it.

        Returns
        -------
        dask.array.Array
            An array that reads a stored product a chunk at a time.

        Examples
        --------
        >>> import blockmm
        >>> c = blockmm.matmul(np.eye(2), np.array([[1.0, 2.0], [3.0, 4.0]]), "c.zarr")
        >>> c.to_dask().sum(axis=0).compute()
        array([4., 6.])
        """
        import dask.array

        if self.location is None:
            return dask.array.from_array(np.asarray(self), name=False)
        return lazy_if_stored(self.array)

    def to_xarray(self) -> Any:
        """Return the product as a DataArray, without loading it.

        Returns
        -------
        xarray.DataArray
            Its coordinates are the labels. Its dimensions are named as in the inputs, or "row" and "column".

        Examples
        --------
        >>> import blockmm
        >>> people = blockmm.open_matrix(np.eye(2), row_labels=["ann", "bob"])
        >>> c = blockmm.matmul(people, np.array([[1.0, 2.0], [3.0, 4.0]]))
        >>> c.to_xarray().sel(row="bob").values
        array([3., 4.])
        """
        import xarray

        sides = tuple(compress((0, 1), self.kept))
        dimensions = list(compress(axis_names(self.labels), self.kept))
        values = np.asarray(self) if self.location is None else lazy_if_stored(self.array)
        return xarray.DataArray(
            values, coordinates(self.labels, sides, other_names=()), dimensions, name="values"
        )

    def to_pandas(self) -> Any:
        """Load the product into pandas, with its labels.

        Returns
        -------
        pandas.DataFrame or pandas.Series
            A Series if the product is a vector.

        Examples
        --------
        >>> import blockmm
        >>> people = blockmm.open_matrix(np.array([[1.0, 2.0], [3.0, 4.0]]), row_labels=["ann", "bob"])
        >>> blockmm.matmul(people, people.T).to_pandas()
              ann   bob
        ann   5.0  11.0
        bob  11.0  25.0
        """
        return self._frame(slice(None))

    def corner(self) -> Any:
        import pandas

        return pandas.DataFrame(self._frame(slice(CORNER)))

    def _frame(self, part: slice) -> Any:
        """Return a DataFrame or a Series of the entries that `part` selects along each axis."""
        import pandas

        axis_labels = [labels[part].values for labels in compress(self.labels, self.kept)]
        values = self[(part,) * len(axis_labels)]
        if len(axis_labels) == 2:
            return pandas.DataFrame(values, *axis_labels)
        return pandas.Series(values, *axis_labels)

    def as_operand(self) -> object:
        """Return what `open_matrix` should open in place of this result, so that its labels carry over."""
        if self.location is not None:
            return self.location
        if not self.shape:
            return self.array
        return open_matrix(self.array).labelled(*compress(self.labels, self.kept))

    def __repr__(self) -> str:
        return self._describe(f"{format_shape(self.shape) or 'scalar'} {self.dtype}")
