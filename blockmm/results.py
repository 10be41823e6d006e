"""What the public functions return. Printing one loads nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.dtypes import Array, DType
from blockmm.errors import optional_package, quoted
from blockmm.operations.stats import Stats
from blockmm.units import format_shape


@dataclass(frozen=True, repr=False, eq=False)
class _Outcome:
    plan: Any
    stats: Stats
    location: Path | str | None

    def _describe(self, content: str) -> str:
        return f"<{type(self).__name__} {content}, {quoted(self.location) if self.location else 'in memory'}>"


@dataclass(frozen=True, repr=False, eq=False)
class Result(_Outcome):
    array: Any  # a zarr array or a memmap, both lazy; or the array or tensor in memory
    provenance: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        values = self.array[...]
        return np.array(values.cpu() if hasattr(values, "cpu") else values, dtype, copy=copy)

    def to_torch(self) -> Any:
        import torch

        if isinstance(self.array, torch.Tensor):
            return self.array
        return torch.from_numpy(np.require(np.asarray(self), requirements="W"))

    def to_dask(self) -> Any:
        import dask.array

        if self.location is None:
            return dask.array.from_array(np.asarray(self), name=False)
        if not isinstance(self.array, np.memmap):
            return dask.array.from_zarr(self.array)
        # dask would copy a memmap whole.
        return dask.array.from_array(
            _NpyFile(self.location), name=False, meta=np.empty((0,) * self.array.ndim, self.dtype)
        )

    def as_operand(self) -> object:
        return self.array if self.location is None else self.location

    def __repr__(self) -> str:
        return self._describe(f"{format_shape(self.shape) or 'scalar'} {self.dtype}")


class _NpyFile:
    def __init__(self, path: Path | str) -> None:
        self._path = path
        mapped = np.load(path, mmap_mode="r")
        self.shape, self.dtype, self.ndim = mapped.shape, mapped.dtype, mapped.ndim

    def __getitem__(self, key: Any) -> Array:
        return np.array(np.load(self._path, mmap_mode="r")[key])


@dataclass(frozen=True, repr=False, eq=False)
class TopK(_Outcome):
    indices: Any
    values: Any

    def __repr__(self) -> str:
        return self._describe(f"{format_shape(self.values.shape)} {self.values.dtype}")


@dataclass(frozen=True, repr=False, eq=False)
class Entries(_Outcome):
    shape: tuple[int, int]
    rows: Any
    columns: Any
    values: Any

    def to_scipy(self) -> Any:
        sparse = optional_package("scipy.sparse", purpose="to_scipy", install="scipy")
        return sparse.csr_array((self.values[...], (self.rows[...], self.columns[...])), shape=self.shape)

    def __repr__(self) -> str:
        return self._describe(f"{self.values.shape[0]:,} of {format_shape(self.shape)} {self.values.dtype}")
