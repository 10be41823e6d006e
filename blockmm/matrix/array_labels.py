"""Know the labels of bare arrays: those that blockmm hands out, and those that users give as statistics.

An SVD's `u` and `vt`, and a standardised matrix's `mean` and `scale`, are plain arrays, which have no place
for labels. Their labels are therefore remembered here for as long as the array lives. A view such as `vt.T`
or `vt[:2]` has the labels of any axis that it keeps whole, and a copy has none.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np

from blockmm.matrix.labels import Labels
from blockmm.util.dtypes import Array


class _LabelledAxis(NamedTuple):
    """The one axis of an array that has labels."""

    labels: Labels
    number: int
    length: int
    stride: int | None  # None for a zarr array, of which there are no views


# The key is the id of the object that owns the array's memory, which all its views share.
_LABELLED_AXES: dict[int, _LabelledAxis] = {}


def remember_labels(array: Any, axis: int, labels: Labels) -> None:
    """Attach labels to one axis of a NumPy or zarr array. No other array may share its memory."""
    owner = _owner(array)
    stride = array.strides[axis] if isinstance(array, np.ndarray) else None
    _LABELLED_AXES[id(owner)] = _LabelledAxis(labels, axis, array.shape[axis], stride)
    weakref.finalize(owner, _LABELLED_AXES.pop, id(owner), None)


def remembered_labels(array: Any) -> list[Labels] | None:
    """Return the labels of each axis of an array, or None if none were attached to it."""
    known = _LABELLED_AXES.get(id(_owner(array)))
    if known is None:
        return None
    if known.stride is None:
        # A zarr array has no views, so the axis keeps its number.
        matches = [axis == known.number for axis in range(array.ndim)]
    else:
        # A view may move the axis, which is whole and in order only if it has its length and its stride.
        matches = [
            axis == (known.length, known.stride) for axis in zip(array.shape, array.strides, strict=True)
        ]
    return [known.labels if is_match else Labels() for is_match in matches]


def _owner(array: Any) -> Any:
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return array


def labels_of_statistic(values: Any, length: int) -> Labels:
    """Return the labels of `length` means or scales, which may be given as a vector, a row or a column."""
    shape = getattr(values, "shape", ())
    if length not in shape:
        return Labels()
    axis = shape.index(length)
    if hasattr(type(values), "row_labels"):  # a matrix or a result of blockmm's
        candidates: tuple[Array | None, ...] = values.row_labels, values.column_labels
        fitting = [labels for labels in candidates if labels is not None and len(labels) == length]
        return Labels.of(fitting[0]) if fitting else Labels()
    return labels_of_axis(values, axis)


def labels_of_axis(values: Any, axis: int) -> Labels:
    """Return the labels of one axis of a result of blockmm's, or of an array of xarray, pandas or NumPy."""
    # The type is asked, since pandas also offers each label as an attribute, and one may be "indexes".
    if hasattr(type(values), "row_labels"):
        labels = values.row_labels if axis % len(values.shape) == 0 else values.column_labels
        return Labels() if labels is None else Labels.of(labels)
    if hasattr(type(values), "indexes"):  # xarray
        index = values.indexes.get(values.dims[axis])
        return (
            Labels(None, str(values.dims[axis]))
            if index is None
            else Labels.of(index, str(values.dims[axis]))
        )
    if hasattr(type(values), "axes"):  # pandas
        index = values.axes[axis]
        are_positions = index.name is None and np.array_equal(index, np.arange(len(index)))
        return Labels(index.to_numpy, are_positions=are_positions)
    remembered = remembered_labels(values)
    return remembered[axis] if remembered else Labels()
