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
    """A product with all of its entries. It can be indexed, and passed to NumPy, like an array."""

    array: Any  # a lazy zarr array or memmap, or the array or tensor in memory
    kept: tuple[bool, bool]  # whether it has a row axis and a column axis; a vector operand drops one

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def _is_tensor(self) -> bool:
        # There can be no tensor unless torch has been imported, and importing it takes seconds.
        tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
        return isinstance(self.array, tensor_class)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, key: Any) -> Array:
        return index_like_numpy(np.asarray(self) if self._is_tensor else self.array, key)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        values = self.array.cpu().numpy() if self._is_tensor else self.array[...]
        return np.array(values, dtype, copy=copy)

    def to_torch(self) -> Any:
        """Return the product as a tensor, loading it if it is stored."""
        import torch

        if self._is_tensor:
            return self.array
        writable = np.require(np.asarray(self), requirements="W")
        return torch.from_numpy(writable)

    def to_dask(self) -> Any:
        """Return the product as a dask array, without loading it."""
        import dask.array

        if self.location is None:
            return dask.array.from_array(np.asarray(self), name=False)
        return lazy_if_stored(self.array)

    def to_xarray(self) -> Any:
        """Return the product as a DataArray with its labels, without loading it."""
        import xarray

        sides = tuple(compress((0, 1), self.kept))
        dimensions = list(compress(axis_names(self.labels), self.kept))
        values = np.asarray(self) if self.location is None else lazy_if_stored(self.array)
        return xarray.DataArray(
            values, coordinates(self.labels, sides, other_names=()), dimensions, name="values"
        )

    def to_pandas(self) -> Any:
        """Load the product into a DataFrame with its labels, or into a Series if it is a vector."""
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
