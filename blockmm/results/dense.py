"""A whole product."""

import sys
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from blockmm.formats.opening import open_matrix
from blockmm.results.base import CORNER, Outcome, axis_names, coordinates, lazily, taken
from blockmm.util.dtypes import Array, DType
from blockmm.util.units import format_shape


@dataclass(frozen=True, repr=False, eq=False)
class Result(Outcome):
    array: Any  # a zarr array or a memmap, both lazy; or the array or tensor in memory
    kept: tuple[bool, bool]  # which of the product's sides it has

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def _is_tensor(self) -> bool:
        return isinstance(self.array, getattr(sys.modules.get("torch"), "Tensor", ()))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, key: Any) -> Array:
        return taken(np.asarray(self) if self._is_tensor else self.array, key)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.array.cpu().numpy() if self._is_tensor else self.array[...], dtype, copy=copy)

    def to_torch(self) -> Any:
        import torch

        return (
            self.array
            if self._is_tensor
            else torch.from_numpy(np.require(np.asarray(self), requirements="W"))
        )

    def to_dask(self) -> Any:
        import dask.array

        return (
            dask.array.from_array(np.asarray(self), name=False)
            if self.location is None
            else lazily(self.array)
        )

    def to_xarray(self) -> Any:
        import xarray

        sides = tuple(compress((0, 1), self.kept))
        values = np.asarray(self) if self.location is None else lazily(self.array)
        return xarray.DataArray(
            values,
            coordinates(self.labels, sides),
            [*compress(axis_names(self.labels), self.kept)],
            name="values",
        )

    def to_pandas(self) -> Any:
        return self._frame(slice(None))

    def corner(self) -> Any:
        import pandas

        return pandas.DataFrame(self._frame(slice(CORNER)))

    def _frame(self, part: slice) -> Any:
        import pandas

        indexes = [labels[part].values for labels in compress(self.labels, self.kept)]
        values = self[(part,) * len(indexes)]
        return (pandas.DataFrame if len(indexes) == 2 else pandas.Series)(values, *indexes)

    def as_operand(self) -> object:
        if self.location is not None or not self.shape:
            return self.location or self.array
        return open_matrix(self.array).labelled(*compress(self.labels, self.kept))

    def __repr__(self) -> str:
        return self._describe(f"{format_shape(self.shape) or 'scalar'} {self.dtype}")
