"""Packed and missing values are decoded as xarray decodes them, and the user's warnings are left alone."""

import warnings

import numpy as np
import pytest
import xarray

from blockmm import open_matrix
from blockmm.util.quiet import ignoring_warnings
from tests.support.inputs import write_hdf5, write_zarr
from tests.support.reading import assert_opens_as

STORED = np.arange(-6, 6).reshape(4, 3)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {"missing_value": [1.0, 2.0, -3.0]}),
        ("f4", {"_FillValue": np.float32(1), "missing_value": np.float32(2)}),
        ("i2", {"_FillValue": np.int16(1), "missing_value": np.int16([2, -3]), "scale_factor": 0.5}),
        ("i2", {"missing_value": np.int16([2, -3]), "add_offset": np.float32(2)}),
        ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-1), "missing_value": np.int8(2)}),
        ("i1", {"_Unsigned": "true", "missing_value": np.int8([-2, 3, -4])}),
        ("i1", {"_Unsigned": "true", "missing_value": np.uint8([254, 3, 252])}),
    ],
)
def test_several_markers_are_decoded_as_by_xarray_with_no_warning(tmp_path, dtype, attributes):
    stored = STORED.astype(dtype)
    with warnings.catch_warnings(action="ignore"):
        expected = xarray.decode_cf(xarray.Dataset({"x": (("i", "j"), stored, attributes)}))["x"].values
    write_hdf5(tmp_path / "x.nc", stored, attributes)
    with warnings.catch_warnings(action="error"):
        assert_opens_as(expected, "x.nc:group/x")


def test_opening_and_reading_never_replace_the_filters_of_warnings(monkeypatch):
    """Two threads that each save and restore the filters can leave either's change in place for good."""
    np.save("x.npy", STORED)
    write_zarr("x.zarr", STORED.astype("f4"), attributes={"missing_value": [1.0, 2.0]})
    entered, enter = [], warnings.catch_warnings.__enter__
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", lambda self: entered.append(1) or enter(self))
    before = list(warnings.filters)
    for path in ("x.npy", "x.zarr"):
        np.asarray(open_matrix(path))
    assert not entered
    assert warnings.filters == before


def test_overlapping_silences_leave_the_filters_as_the_user_set_them():
    with warnings.catch_warnings(action="error"):
        before = list(warnings.filters)
        first, second = ignoring_warnings(), ignoring_warnings()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        warnings.warn("still silenced", stacklevel=1)
        warnings.filterwarnings("always", "the user's own")
        second.__exit__(None, None, None)
        assert warnings.filters[0][1].pattern == "the user's own"
        assert warnings.filters[1:] == before
