"""NetCDF's packing: stored values are scaled, shifted, and mark what is missing."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.dtypes import Array
from blockmm.errors import InputError
from blockmm.geometry import Box
from blockmm.sources.base import Fingerprint, Source
from blockmm.sources.files import digest
from blockmm.sources.matrix import Matrix

_NUMBERS = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def is_scaled(attributes: Mapping[str, Any]) -> bool:
    return bool(
        np.any(attributes.get("scale_factor", 1) != 1) or np.any(attributes.get("add_offset", 0) != 0)
    )


def unpacked(matrix: Matrix, attributes: Mapping[str, Any]) -> Matrix:
    """The values that xarray would show: `stored * scale_factor + add_offset`, and NaN where missing."""
    numbers = {key: np.ravel(attributes[key]) for key in _NUMBERS if key in attributes}
    for key, values in numbers.items():
        if values.dtype.kind not in "iuf" or (values.size != 1 and key != "missing_value"):
            raise InputError(
                f"{matrix.source.name} has a {key} that is not one number: pass the h5py dataset to use the "
                "values as stored, or an xarray DataArray that decodes them"
            )
    scale, shift = (numbers[key][0] if key in numbers else None for key in _NUMBERS[:2])
    missing = [value for key in _NUMBERS[2:] for value in numbers.get(key, ()) if not np.isnan(value)]
    unsigned = matrix.dtype.kind == "i" and attributes.get("_Unsigned") in ("true", b"true")
    if scale is None and shift is None and not missing and not unsigned:
        return matrix
    return replace(matrix, source=PackedSource(matrix.source, scale, shift, missing, unsigned))


class PackedSource(Source):
    def __init__(self, packed: Source, scale: Any, shift: Any, missing: list[Any], unsigned: bool) -> None:
        self.name = packed.name
        self.shape = packed.shape
        self._packed = packed
        self._scale, self._shift, self._missing = scale, shift, missing
        self._meant = np.dtype(f"u{packed.dtype.itemsize}") if unsigned else packed.dtype
        factors = [factor.dtype for factor in (scale, shift) if factor is not None]
        self.dtype = np.result_type(self._meant, np.float32, *factors) if factors or missing else self._meant
        scratch = packed.storage.scratch_per_entry + packed.dtype.itemsize + 1
        self.storage = replace(packed.storage, scratch_per_entry=scratch, is_lent=False)

    def read(self, box: Box, into: Array) -> None:
        stored = np.empty(box.shape, self._packed.dtype)
        self._packed.read(box, stored)
        into[...] = stored.view(self._meant)
        for value in self._missing:
            # The mark is often a double beside float32 data, and must be rounded as the data was.
            mark = stored.dtype.type(value) if stored.dtype.kind == "f" else value
            np.copyto(into, np.nan, where=stored == mark)
        if self._scale is not None:
            into *= self._scale
        if self._shift is not None:
            into += self._shift

    @property
    def _packing(self) -> str:
        return digest([self._scale, self._shift, self._missing, self._meant])

    @property
    def identity(self) -> Hashable:
        return self._packed.identity, self._packing

    def fingerprint(self) -> Fingerprint | None:
        content = self._packed.fingerprint()
        return None if content is None else content | {"packing": self._packing}

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return self._packed.locations
