"""The CF conventions for packed and missing values, as NetCDF and xarray's zarr have them. xarray decodes."""

import copy
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from blockmm.errors import InputError, log
from blockmm.formats.files import digest
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.mean_and_scale import is_missing
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.view import View
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box

FILLS = ("_FillValue", "missing_value")
_SCALING = ("scale_factor", "add_offset")
PACKING = (*_SCALING, *FILLS, "_Unsigned")


def is_scaled(attributes: Mapping[str, Any]) -> bool:
    return bool(
        np.any(attributes.get("scale_factor", 1) != 1) or np.any(attributes.get("add_offset", 0) != 0)
    )


def _coding(name: str, kind: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that change values of this kind, as xarray takes them."""
    coding: dict[str, Any] = {}
    for key in filter(attributes.__contains__, (*_SCALING, *FILLS)):
        values = np.ravel(attributes[key])
        if values.dtype.kind not in "iuf" or (values.size != 1 and key != "missing_value"):
            raise InputError(
                f"{name} has a {key} that is not one number: pass the h5py or zarr array "
                "to use the values as stored"
            )
        if len(values := values[~np.isnan(values)]):
            coding[key] = values[0] if len(values) == 1 else values
    word = attributes.get("_Unsigned", "")
    word = (word.decode("latin-1") if isinstance(word, bytes) else str(word)).lower()
    if (kind, word) in (("i", "true"), ("u", "false")):
        coding["_Unsigned"] = word
    return coding


def decoded(matrix: Matrix, attributes: Mapping[str, Any], default_fill: Any = None) -> Matrix:
    """The values that xarray would show. `default_fill` marks what NetCDF masks where nothing is declared."""
    coding = _coding(matrix.view.name, matrix.dtype.kind, attributes)
    default_fill = None if "_FillValue" in attributes else default_fill
    if not coding and default_fill is None:
        return matrix
    return replace(matrix, view=ConventionalSource(matrix.view, coding, default_fill))


def coordinate(values: Array, attributes: Mapping[str, Any]) -> Array:
    """Unpacked, and with times as dates, where xarray can tell them."""
    is_packed = is_scaled(attributes) or "_Unsigned" in attributes
    if not is_packed and " since " not in str(attributes.get("units")):
        return values
    import xarray

    coding = {key: attributes[key] for key in ("units", "calendar") if attributes.get(key)}
    with suppress(ValueError, ImportError):
        coding |= _coding("a coordinate", values.dtype.kind, attributes) if is_packed else {}
        return np.asarray(xarray.decode_cf(xarray.Dataset({"x": ("i", values, coding)}))["x"])
    return values


def decoded_already(matrix: Matrix) -> Matrix:
    """One whose library has put NaN for its declared fill values."""
    return replace(matrix, view=ConventionalSource(matrix.view, {}))


class ConventionalSource(View):
    def __init__(self, inner: Source, coding: dict[str, Any], default_fill: Any = None) -> None:
        super().__init__(inner, inner.shape)
        self._coding, self._default_fill = coding, default_fill
        self._also_missing: float | None = None
        self.dtype = self._decode(np.zeros((1, 1), inner.dtype)).dtype
        self.recipe, self.layout = repr((coding, default_fill)), self._storage()

    def _storage(self) -> StorageLayout:
        # The stored values, a mask, and two copies of the decoded ones.
        scratch = (
            self.inner.layout.scratch_per_entry + self.inner.dtype.itemsize + 2 + 3 * self.dtype.itemsize
        )
        return replace(self.inner.layout, scratch_per_entry=scratch, is_zero_copy=False)

    def _decode(self, stored: Array) -> Array:
        if not self._coding:
            return stored
        import xarray

        # A marker is often a double beside float32 data, and must be rounded as the data was.
        is_rounded = stored.dtype.kind == "f"
        coding = {
            key: value.astype(stored.dtype) if is_rounded and key in FILLS else value
            for key, value in self._coding.items()
        }
        with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
            return np.asarray(xarray.decode_cf(xarray.Dataset({"x": (("i", "j"), stored, coding)}))["x"])

    def read(self, box: Box, into: Array) -> None:
        stored = np.empty(box.shape, self.inner.dtype)
        self.inner.read(box, stored)
        into[...] = self._decode(stored)
        if self._also_missing is not None:
            into[is_missing(stored, self._also_missing) | is_missing(into, self._also_missing)] = np.nan
        if self._default_fill is None or not (is_unwritten := stored == self._default_fill).any():
            return
        if self.dtype.kind == "f":
            into[is_unwritten] = np.nan
        else:
            log.warning(
                "%s holds %s, which NetCDF writes for a missing integer, and it is read as that number: "
                "give it as missing to standardize",
                self.name,
                self._default_fill,
            )
            self._default_fill = None

    def marking(self, missing: float | None) -> tuple[Source, float | None]:
        if self.dtype.kind != "f":
            return self, missing
        view = copy.copy(self)
        if missing is not None and not math.isnan(missing):
            view._also_missing, view.recipe = missing, f"{self.recipe} {missing}"
        return view, math.nan

    def fingerprint(self) -> Fingerprint | None:
        if (content := self.inner.fingerprint()) is None:
            return None
        if self._also_missing is not None:
            content["missing"] = str(self._also_missing)
        if not self._coding:
            return content
        # As format version 1 has it.
        fills = [value for key in FILLS for value in np.ravel(self._coding.get(key, ()))]
        meant = (
            np.dtype(f"u{self.inner.dtype.itemsize}")
            if self._coding.get("_Unsigned") == "true"
            else self.inner.dtype
        )
        return content | {"packing": digest([*map(self._coding.get, _SCALING), fills, meant])}
