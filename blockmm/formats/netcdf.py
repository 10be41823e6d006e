"""What NetCDF-4 adds to an HDF5 dataset: dimensions, which may be longer than it is, and default fills."""

import posixpath
from contextlib import suppress
from typing import Any

import numpy as np

# A variable that has a dimension's name, and is not its coordinate, is stored with this before it.
PREFIX = "_nc4_non_coord_"
_DEFAULT_FILLS = {"f": 9.969209968386869e36, "i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295}


def is_only_a_dimension(dataset: Any) -> bool:
    return "is a netCDF dimension but not a netCDF variable" in str(dataset.attrs.get("NAME", ""))


def plain_name(key: str) -> str:
    return key.replace(PREFIX, "")


def stored_name(key: str) -> str:
    group, name = posixpath.split(key)
    return posixpath.join(group, PREFIX + name)


def _is_netcdf(dataset: Any) -> bool:
    return "_NCProperties" in dataset.file.attrs or "_Netcdf4Coordinates" in dataset.attrs


def scale_of(dataset: Any, axis: int) -> Any:
    """The dataset that stands for an axis's dimension, or None."""
    # A dataset that was copied from another file refers to scales that stayed behind.
    with suppress(RuntimeError, OSError, KeyError, IndexError):
        if "DIMENSION_LIST" in dataset.attrs and (scale := dataset.dims[axis][0]).name:
            return scale
    return None


def full_shape(dataset: Any) -> tuple[int, ...]:
    """An unlimited dimension is as long as its longest variable, and the others end in fill values."""
    shape = list(dataset.shape or ())
    for axis in range(len(shape)) if _is_netcdf(dataset) else ():
        if dataset.maxshape[axis] is None and (scale := scale_of(dataset, axis)) is not None:
            users = scale.attrs.get("REFERENCE_LIST", ())
            shape[axis] = max(
                shape[axis], len(scale), *(dataset.file[user].shape[along] for user, along in users)
            )
    return tuple(shape)


def default_fill(dataset: Any) -> Any:
    dtype = dataset.dtype
    fill = _DEFAULT_FILLS.get("f" if dtype.kind == "f" and dtype.itemsize >= 4 else dtype.str[1:])
    return np.dtype(dtype.name).type(fill) if fill and _is_netcdf(dataset) else None
