"""Holds a result in memory: in the caller's array or tensor, or else in new arrays."""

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
    """The scratch files of a result in memory."""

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
    """A result's array as a NumPy array or a torch tensor. It writes no files, and so has no manifest."""

    def __init__(self, spec: ArraySpec, values: Any) -> None:
        super().__init__(spec)
        self.values = values

    def _view_of(self, box: Box) -> Any:
        """Return the view of a rectangle, without the axes that a vector or a scalar result lacks."""
        # The ellipsis makes even a scalar result's one entry a view.
        return self.values[(*self.spec.shape.squeeze(box.slices), ...)]

    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        values = values.reshape(self.spec.shape.squeeze(box.shape))
        if isinstance(self.values, np.ndarray):
            copy_into(self._view_of(box), values)
            return []
        # A tensor that was made in inference mode can be written only in that mode, which is set per thread.
        with torch.inference_mode(self.values.is_inference()), storage_errors("write to out"):
            self._view_of(box).copy_(torch.from_numpy(values))
        return []

    def read(self, box: Box) -> Array:
        view = self._view_of(box)
        return np.asarray(view if isinstance(view, np.ndarray) else view.cpu()).reshape(box.shape)

    def trim(self, rows: int) -> None:
        super().trim(rows)
        self.values = self.values[:rows]


class MemoryDestination(Destination):
    """Fills `target`, which is the caller's array or tensor, or makes new arrays if there is none."""

    name = "the result in memory"
    result_store = None

    def __init__(self, target: Any = None, dtype: DType | None = None) -> None:
        self.target = target
        self.dtype = dtype
        self.scratch = _MemoryFiles()
        # Set if an operand may read from the target. The result is then built in a new array, and copied
        # into the target at the end.
        self.is_deferred = False
        # The copies of a chunk that the budget allows for. A tensor may be on a GPU, and is read through one.
        self.scratch_copies = 1 if isinstance(target, torch.Tensor) else 0

    @property
    def _makes_new_arrays(self) -> bool:
        return self.target is None or self.is_deferred

    def require_group(self) -> None:
        """Refuse a result of several arrays if there is a target, which can hold only one."""
        if self.target is not None:
            super().require_group()

    def require_fits(self, spec: ArraySpec) -> None:
        if self.target is None:
            return
        shape = tuple(self.target.shape)
        if shape != spec.shape.shape:
            raise InputError(
                f"out is {format_shape(shape)}, and the product {format_shape(spec.shape.shape)}"
            )

    def held_bytes(self, nbytes: int) -> int:
        """Count only new arrays against the host budget, since the target is the caller's own memory."""
        return nbytes if self._makes_new_arrays else 0

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        if isinstance(self.target, torch.Tensor):
            # The caller may have queued work on the tensor, and the writers use other streams.
            wait_for_current_stream(self.target)
        values = np.empty(spec.shape.shape, spec.dtype) if self._makes_new_arrays else self.target
        return MemoryArray(spec, values)

    def finalize(
        self,
        arrays: dict[str, StoredArray],
        provenance: Provenance,
        manifest: list[ManifestEntry],
        labels: Sides,
    ) -> None:
        """Free the scratch files. If the target is filled only now, it takes its place in `arrays`."""
        self.scratch = _MemoryFiles()
        if not self.is_deferred:
            return
        for name, built in arrays.items():
            whole = Box.of(built.spec.shape.sides)
            arrays[name] = MemoryArray(built.spec, self.target)
            arrays[name].write(whole, built.read(whole))

    def open(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: array.values for name, array in arrays.items()}
