"""Interpret what NetCDF-4 adds to an HDF5 dataset: named dimensions, and default fill values.

NetCDF stores each dimension as a dataset of its own, which HDF5 calls a dimension scale.
"""

import posixpath
from contextlib import suppress
from typing import Any

import numpy as np

# A variable that has a dimension's name, and is not its coordinate, is stored under this prefix.
_NON_COORDINATE_PREFIX = "_nc4_non_coord_"
# What NetCDF puts where nothing was written, by type. "f" stands for both float32 and float64.
_DEFAULT_FILLS = {"f": 9.969209968386869e36, "i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295}


def is_only_a_dimension(dataset: Any) -> bool:
    """Tell whether the dataset is a placeholder for a dimension that has no coordinate values."""
    return "is a netCDF dimension but not a netCDF variable" in str(dataset.attrs.get("NAME", ""))


def plain_name(key: str) -> str:
    """Return the name by which NetCDF's users know the dataset at `key`."""
    return key.replace(_NON_COORDINATE_PREFIX, "")


def stored_name(key: str) -> str:
    """Return the key under which a variable is stored if it has the name of a dimension."""
    group, name = posixpath.split(key)
    return posixpath.join(group, _NON_COORDINATE_PREFIX + name)


def _is_netcdf(dataset: Any) -> bool:
    return "_NCProperties" in dataset.file.attrs or "_Netcdf4Coordinates" in dataset.attrs


def scale_of(dataset: Any, axis: int) -> Any:
    """Return the dimension scale that is attached to an axis, or None."""
    # A dataset that was copied from another file refers to scales that stayed behind.
    with suppress(RuntimeError, OSError, KeyError, IndexError):
        if "DIMENSION_LIST" in dataset.attrs and (scale := dataset.dims[axis][0]).name:
            return scale
    return None


def full_shape(dataset: Any) -> tuple[int, ...]:
    """Return the shape that NetCDF gives a variable, which may be larger than the stored one.

    An unlimited dimension is as long as its longest variable, and the shorter ones end in fill values.
    """
    shape = list(dataset.shape or ())
    if not shape or not _is_netcdf(dataset):
        return tuple(shape)
    for axis in range(len(shape)):
        is_unlimited = dataset.maxshape[axis] is None
        if is_unlimited and (scale := scale_of(dataset, axis)) is not None:
            # The scale lists each variable that has this dimension, and as which of its axes.
            variables = scale.attrs.get("REFERENCE_LIST", ())
            lengths = [dataset.file[variable].shape[its_axis] for variable, its_axis in variables]
            shape[axis] = max(shape[axis], len(scale), *lengths)
    return tuple(shape)


def default_fill(dataset: Any) -> Any:
    """Return the value that marks a NetCDF variable's unwritten entries by default, or None if none does."""
    dtype = dataset.dtype
    fill = _DEFAULT_FILLS.get("f" if dtype.kind == "f" and dtype.itemsize >= 4 else dtype.str[1:])
    return np.dtype(dtype.name).type(fill) if fill and _is_netcdf(dataset) else None
