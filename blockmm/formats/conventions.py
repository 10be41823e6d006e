"""Decode packed and missing values by the CF (Climate and Forecast) conventions.

NetCDF files, and the zarr arrays that xarray writes, declare these in attributes: a stored value `x` means
`x * scale_factor + add_offset`, unless it is a fill value. xarray does the arithmetic, so that the values
are exactly those that its users see.
"""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from blockmm.errors import InputError, log
from blockmm.formats.files import digest
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.mean_and_scale import is_missing
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Fingerprint
from blockmm.matrix.transforms import Transform
from blockmm.util.dtypes import Array, DType

FILLS = ("_FillValue", "missing_value")  # the attributes that declare missing values
_SCALING = ("scale_factor", "add_offset")
PACKING = (*_SCALING, *FILLS, "_Unsigned")  # all the attributes that change what stored values mean


def is_scaled(attributes: Mapping[str, Any]) -> bool:
    """Tell whether the attributes declare a scale other than 1, or an offset other than 0."""
    has_scale = np.any(attributes.get("scale_factor", 1) != 1)
    has_offset = np.any(attributes.get("add_offset", 0) != 0)
    return bool(has_scale or has_offset)


def _coding_of(name: str, dtype: DType, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Check and return the attributes that change values of this type, in the form that xarray takes.

    `_Unsigned` is how a format with only signed integers says that they are meant as unsigned, or the
    reverse.
    """
    coding: dict[str, Any] = {}
    for key in (*_SCALING, *FILLS):
        if key not in attributes:
            continue
        values = np.ravel(attributes[key])
        if values.dtype.kind not in "iuf" or (values.size != 1 and key != "missing_value"):
            raise InputError(
                f"{name} has a {key} that is not one number: pass the h5py or zarr array "
                "to use the values as stored"
            )
        values = values[~np.isnan(values)]  # A fill value of NaN needs no decoding.
        if len(values):
            coding[key] = values[0] if len(values) == 1 else values
    unsigned = attributes.get("_Unsigned", "")
    unsigned = (unsigned.decode("latin-1") if isinstance(unsigned, bytes) else str(unsigned)).lower()
    contradicts_stored_type = (dtype.kind, unsigned) in (("i", "true"), ("u", "false"))
    if contradicts_stored_type:
        coding["_Unsigned"] = unsigned
    return coding


def _decode_with_xarray(stored: Array, coding: dict[str, Any]) -> Array:
    """Decode one array. `xarray.decode_cf` would do the same, but adds to the user's filters of warnings."""
    from xarray import Variable
    from xarray.conventions import decode_cf_variable

    dimensions = ("i", "j")[: stored.ndim]
    return np.asarray(decode_cf_variable("x", Variable(dimensions, stored, coding)))


def decode_matrix(matrix: Matrix, attributes: Mapping[str, Any], default_fill: Any = None) -> Matrix:
    """Return the matrix with the values that xarray would show, given the array's attributes.

    `default_fill` is what NetCDF leaves in entries that were never written. It counts as missing unless the
    attributes declare a `_FillValue` of their own.
    """
    coding = _coding_of(matrix.name, matrix.dtype, attributes)
    if "_FillValue" in attributes:
        default_fill = None
    if not coding and default_fill is None:
        # Any fill value that is left without needing to be decoded is NaN, which is xarray's default.
        declares_nan = matrix.dtype.kind == "f" and any(key in attributes for key in FILLS)
        return count_nan_as_missing(matrix) if declares_nan else matrix
    return matrix.with_transform(DecodeConventions(matrix, coding, default_fill))


def decode_coordinate(values: Array, attributes: Mapping[str, Any]) -> Array:
    """Return a coordinate's values unpacked, and with times as dates. If xarray fails, leave them be."""
    is_packed = is_scaled(attributes) or "_Unsigned" in attributes
    is_time = " since " in str(attributes.get("units"))
    if not is_packed and not is_time:
        return values
    coding = {key: attributes[key] for key in ("units", "calendar") if attributes.get(key)}
    with suppress(ValueError, ImportError):
        if is_packed:
            coding |= _coding_of("a coordinate", values.dtype, attributes)
        return _decode_with_xarray(values, coding)
    return values


def count_nan_as_missing(matrix: Matrix) -> Matrix:
    """Note that NaN stands for a matrix's missing values, so that `standardize` skips it."""
    return replace(matrix, nan_is_missing=True)


class DecodeConventions(Transform):
    """Unpack a matrix's values as its attributes say, and put NaN for its declared fill values."""

    def __init__(self, matrix: Matrix, coding: dict[str, Any], default_fill: Any = None) -> None:
        self._name = matrix.name
        self._stored_dtype = matrix.dtype
        self._coding = coding
        self._default_fill = default_fill
        self._also_missing: float | None = None  # a further marker, which the user gave to `standardize`
        self.domain = matrix.selection
        self.description = repr((coding, default_fill))  # The fingerprints of slices contain this text.
        self.dtype = self._decode(np.zeros((1, 1), matrix.dtype)).dtype
        # Decoding holds the stored values, two masks, and up to three copies of the decoded values.
        self.scratch_per_entry = matrix.dtype.itemsize + 2 + 3 * self.dtype.itemsize

    def _decode(self, stored: Array) -> Array:
        """Return the unpacked values, with NaN for the declared fill values."""
        if not self._coding:
            return stored
        # A marker is often a double beside float32 data, and must be rounded as the data was.
        is_float = stored.dtype.kind == "f"
        coding = {
            key: value.astype(stored.dtype) if is_float and key in FILLS else value
            for key, value in self._coding.items()
        }
        # xarray warns if it is given several markers, and a reader thread must not touch the filters of
        # warnings. So xarray gets one marker, and the others are applied here.
        other_markers = list(np.ravel(coding.pop("missing_value", ())))
        if other_markers and "_FillValue" not in coding:
            coding["missing_value"] = other_markers.pop()
        values = _decode_with_xarray(stored, coding)
        for marker in other_markers:
            values[stored.view(self._intended_dtype) == marker] = np.nan
        return values

    @property
    def _intended_dtype(self) -> DType:
        """The type of the stored values, made signed or unsigned as `_Unsigned` says."""
        kind = {"true": "u", "false": "i"}.get(self._coding.get("_Unsigned", ""))
        return np.dtype(f"{kind}{self._stored_dtype.itemsize}") if kind else self._stored_dtype

    def apply(self, values: Array, part: Selection, into: Array) -> None:
        """Decode `values`, and put NaN for the user's marker and for entries that were never written.

        The user's marker matches either a stored value or a decoded one.
        """
        into[...] = self._decode(values)
        if self._also_missing is not None:
            into[is_missing(values, self._also_missing) | is_missing(into, self._also_missing)] = np.nan
        if self._default_fill is not None:
            self._mark_unwritten(values, into)

    def _mark_unwritten(self, stored: Array, into: Array) -> None:
        """Put NaN for the entries that NetCDF never wrote. Integers have no NaN, so they get one notice."""
        is_unwritten = stored == self._default_fill
        if not is_unwritten.any():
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
        """Have the user's marker become NaN as the declared ones do, so that only NaN is then missing.

        Return the step to use in place of this one, and the value that marks a missing entry in its results.
        Integer results cannot hold NaN, so for those nothing changes.
        """
        if self.dtype.kind != "f":
            return self, missing
        if missing is None or math.isnan(missing):
            return self, math.nan
        marking = copy.copy(self)
        marking._also_missing = missing
        marking.description = f"{self.description} {missing}"
        return marking, math.nan

    def extend_fingerprint(self, content: Fingerprint, earlier_steps: str) -> Fingerprint:
        """Add the decoding to `content`, the record by which a resumed run knows that its input is the same.

        Unlike most transforms, this adds entries of its own and ignores the description of `earlier_steps`.
        """
        if self._also_missing is not None:
            content = content | {"missing": str(self._also_missing)}
        if not self._coding:
            return content
        # The form of this digest is fixed by version 1 of the stored format.
        scaling = [self._coding.get(key) for key in _SCALING]
        fills = [value for key in FILLS for value in np.ravel(self._coding.get(key, ()))]
        dtype = self._intended_dtype if self._coding.get("_Unsigned") == "true" else self._stored_dtype
        return content | {"packing": digest([*scaling, fills, dtype])}
