"""A result in memory: the caller's array or tensor, or else new arrays."""

from typing import Any

import numpy as np
import torch

from blockmm.devices.cuda import wait_for_current_stream
from blockmm.errors import InputError, storage_errors
from blockmm.matrix.labels import Sides
from blockmm.store.destination import ArraySpec, Destination, StoredArray
from blockmm.store.manifest import ManifestEntry
from blockmm.store.result_store import Files, Provenance
from blockmm.util.arrays import copy_into
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box
from blockmm.util.units import format_shape


class _MemoryFiles(Files):
    def __init__(self) -> None:
        self._files: dict[str, Array] = {}

    def write(self, key: str, data: Array) -> None:
        self._files[key] = data.copy()

    def read(self, key: str, part: slice = slice(None)) -> Array:
        return self._files[key][part]

    def sizes(self, keys: list[str]) -> dict[str, int]:
        return {key: len(self._files[key]) for key in keys if key in self._files}

    def names(self) -> list[str]:
        return list(self._files)

    def remove(self, key: str) -> None:
        del self._files[key]


class MemoryArray(StoredArray):
    def __init__(self, spec: ArraySpec, values: Any) -> None:
        super().__init__(spec)
        self.values = values

    def _part(self, box: Box) -> Any:
        return self.values[(*self.spec.shape.squeeze(box.slices), ...)]

    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        values = values.reshape(self.spec.shape.squeeze(box.shape))
        if isinstance(self.values, np.ndarray):
            copy_into(self._part(box), values)
            return []
        # A caller in inference mode may have made the tensor, and this is another thread.
        with torch.inference_mode(self.values.is_inference()), storage_errors("write to out"):
            self._part(box).copy_(torch.from_numpy(values))
        return []

    def read(self, box: Box) -> Array:
        part = self._part(box)
        return np.asarray(part if isinstance(part, np.ndarray) else part.cpu()).reshape(box.shape)

    def trim(self, rows: int) -> None:
        super().trim(rows)
        self.values = self.values[:rows]


class MemoryDestination(Destination):
    name = "the result in memory"
    result_store = None

    def __init__(self, target: Any = None, dtype: DType | None = None) -> None:
        self.target, self.dtype, self.scratch = target, dtype, _MemoryFiles()
        self.is_deferred = False  # whether the target is filled only at the end, from a new array
        self.scratch_copies = 1 if isinstance(target, torch.Tensor) else 0

    def require_group(self) -> None:
        if self.target is not None:
            super().require_group()

    def require_fits(self, spec: ArraySpec) -> None:
        if self.target is not None and (shape := tuple(self.target.shape)) != spec.shape.shape:
            raise InputError(
                f"out is {format_shape(shape)}, and the product {format_shape(spec.shape.shape)}"
            )

    def held_bytes(self, nbytes: int) -> int:
        return nbytes if self.target is None or self.is_deferred else 0

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        if isinstance(self.target, torch.Tensor):
            wait_for_current_stream(self.target)
        is_new = self.target is None or self.is_deferred
        return MemoryArray(spec, np.empty(spec.shape.shape, spec.dtype) if is_new else self.target)

    def finalize(
        self,
        arrays: dict[str, StoredArray],
        provenance: Provenance,
        manifest: list[ManifestEntry],
        labels: Sides,
    ) -> None:
        self.scratch = _MemoryFiles()
        for name, array in arrays.items() if self.is_deferred else ():
            arrays[name], whole = MemoryArray(array.spec, self.target), Box.of(array.spec.shape.sides)
            arrays[name].write(whole, array.read(whole))

    def open(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: array.values for name, array in arrays.items()}
