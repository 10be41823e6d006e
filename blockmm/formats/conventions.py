"""The CF conventions for packed and missing values, as NetCDF and xarray's zarr have them. xarray decodes."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from blockmm.errors import InputError, log
from blockmm.formats.files import digest
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.mean_and_scale import is_missing
from blockmm.matrix.source import Fingerprint
from blockmm.matrix.transforms import Transform
from blockmm.util.dtypes import Array, DType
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


def _decode_with_xarray(stored: Array, coding: dict[str, Any]) -> Array:
    """Decode one array. `xarray.decode_cf` would do the same, but adds to the user's filters of warnings."""
    from xarray import Variable
    from xarray.conventions import decode_cf_variable

    dimensions = ("i", "j")[: stored.ndim]
    return np.asarray(decode_cf_variable("x", Variable(dimensions, stored, coding)))


def decoded(matrix: Matrix, attributes: Mapping[str, Any], default_fill: Any = None) -> Matrix:
    """The values that xarray would show. `default_fill` marks what NetCDF masks where nothing is declared."""
    coding = _coding(matrix.name, matrix.dtype.kind, attributes)
    default_fill = None if "_FillValue" in attributes else default_fill
    if not coding and default_fill is None:
        return matrix
    return matrix.with_transform(DecodeConventions(matrix, coding, default_fill))


def coordinate(values: Array, attributes: Mapping[str, Any]) -> Array:
    """Unpacked, and with times as dates, where xarray can tell them."""
    is_packed = is_scaled(attributes) or "_Unsigned" in attributes
    if not is_packed and " since " not in str(attributes.get("units")):
        return values
    coding = {key: attributes[key] for key in ("units", "calendar") if attributes.get(key)}
    with suppress(ValueError, ImportError):
        coding |= _coding("a coordinate", values.dtype.kind, attributes) if is_packed else {}
        return _decode_with_xarray(values, coding)
    return values


def decoded_already(matrix: Matrix) -> Matrix:
    """One whose library has put NaN for its declared fill values."""
    return matrix.with_transform(DecodeConventions(matrix, {}))


class DecodeConventions(Transform):
    """Unpack a matrix's values as its attributes say, and put NaN for its declared fill values."""

    def __init__(self, matrix: Matrix, coding: dict[str, Any], default_fill: Any = None) -> None:
        self._name = matrix.name
        self._stored_dtype = matrix.dtype
        self._coding = coding
        self._default_fill = default_fill
        self._also_missing: float | None = None
        self.domain = matrix.selection
        self.description = repr((coding, default_fill))
        self.dtype = self._decode(np.zeros((1, 1), matrix.dtype)).dtype
        # The stored values, a mask, and two copies of the decoded ones.
        self.scratch_per_entry = matrix.dtype.itemsize + 2 + 3 * self.dtype.itemsize

    def _decode(self, stored: Array) -> Array:
        if not self._coding:
            return stored
        # A marker is often a double beside float32 data, and must be rounded as the data was.
        is_rounded = stored.dtype.kind == "f"
        coding = {
            key: value.astype(stored.dtype) if is_rounded and key in FILLS else value
            for key, value in self._coding.items()
        }
        # xarray warns if it is given several markers, and a reader thread must not touch the filters of
        # warnings. So xarray gets one marker, and the others are applied here.
        other_markers = list(np.ravel(coding.pop("missing_value", ())))
        if other_markers and "_FillValue" not in coding:
            coding["missing_value"] = other_markers.pop()
        values = _decode_with_xarray(stored, coding)
        for marker in other_markers:
            values[stored.view(self._meant_dtype) == marker] = np.nan
        return values

    @property
    def _meant_dtype(self) -> DType:
        """The type of the stored values, once `_Unsigned` has had its say."""
        kind = {"true": "u", "false": "i"}.get(self._coding.get("_Unsigned", ""))
        return np.dtype(f"{kind}{self._stored_dtype.itemsize}") if kind else self._stored_dtype

    def apply(self, values: Array, box: Box, into: Array) -> None:
        into[...] = self._decode(values)
        if self._also_missing is not None:
            into[is_missing(values, self._also_missing) | is_missing(into, self._also_missing)] = np.nan
        if self._default_fill is None or not (is_unwritten := values == self._default_fill).any():
            return
        if self.dtype.kind == "f":
            into[is_unwritten] = np.nan
        else:
            log.warning(
                "%s holds %s, which NetCDF writes for a missing integer, and it is read as that number: "
                "give it as missing to standardize",
                self._name,
                self._default_fill,
            )
            self._default_fill = None

    def for_standardizing(self, missing: float | None) -> tuple[Transform, float | None]:
        if self.dtype.kind != "f":
            return self, missing
        if missing is None or math.isnan(missing):
            return self, math.nan
        marking = copy.copy(self)
        marking._also_missing = missing
        marking.description = f"{self.description} {missing}"
        return marking, math.nan

    def extend_fingerprint(self, content: Fingerprint, earlier_steps: str) -> Fingerprint:
        if self._also_missing is not None:
            content = content | {"missing": str(self._also_missing)}
        if not self._coding:
            return content
        # As format version 1 has it.
        fills = [value for key in FILLS for value in np.ravel(self._coding.get(key, ()))]
        meant = self._meant_dtype if self._coding.get("_Unsigned") == "true" else self._stored_dtype
        return content | {"packing": digest([*map(self._coding.get, _SCALING), fills, meant])}
