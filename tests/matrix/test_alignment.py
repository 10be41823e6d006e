"""Labels are checked wherever two sides are matched by position, and stacked ones survive."""

import gc

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import blockmm
from blockmm.matrix import array_labels
from tests.support.helpers import normal

FRAME = pd.DataFrame(normal((9, 4), dtype=float), [*"rstuvwxyz"], [*"abcd"])
REVERSED = FRAME.iloc[:, ::-1]


def refused():
    return pytest.raises(ValueError, match="same labels in another order")


def test_an_operator_checks_labelled_operands():
    v = FRAME.iloc[0]
    with blockmm.operator(FRAME, devices="cpu") as operator:
        assert np.allclose(operator @ v, FRAME @ v)
        assert np.allclose(operator.T @ FRAME, FRAME.T @ FRAME)
        assert np.allclose(operator.__rmatmul__(FRAME.T), FRAME.T @ FRAME)
        assert np.allclose(operator @ v[::-1].to_numpy(), REVERSED @ v[::-1].set_axis([*"abcd"]))
        for multiply in (
            lambda: operator @ v[::-1],
            lambda: operator.gram(REVERSED.T),
            lambda: operator.rmatvec(FRAME.a[::-1].to_xarray()),
            lambda: blockmm.open_matrix(FRAME[::-1]).T @ operator,
        ):
            with refused():
                multiply()


@pytest.mark.parametrize("option", ["mean", "scale"])
def test_given_statistics_are_checked(option, tmp_path, notices):
    FRAME.to_csv("fit.csv")
    measured = getattr(blockmm.open_matrix("fit.csv").standardize(), option)
    (tmp_path / "fit.csv").unlink()
    assert type(measured) is np.ndarray
    series = pd.Series(measured, FRAME.columns)
    for given in (
        measured,
        measured[None],
        series,
        series.to_xarray(),
        series.to_frame().T,
        blockmm.open_matrix(series),
    ):
        assert np.allclose(
            getattr(blockmm.open_matrix(FRAME).standardize(**{option: given}), option), measured
        )
        with refused():
            blockmm.open_matrix(REVERSED).standardize(**{option: given})
        with refused():
            blockmm.open_matrix(REVERSED).T.standardize(axis=-1, **{option: given})
    by_row = getattr(blockmm.open_matrix(FRAME).standardize(axis=1), option)
    blockmm.open_matrix(FRAME).T.standardize(**{option: by_row})
    with refused():
        blockmm.open_matrix(FRAME[::-1]).standardize(axis=1, **{option: by_row})
    for unlabelled in (measured[::-1], measured.copy(), series.reset_index(drop=True), series[:1]):
        blockmm.open_matrix(REVERSED).standardize(**{option: unlabelled})
    assert not notices()


@pytest.mark.parametrize("where", ["memory", "folder", "bucket"])
def test_factors_keep_their_labels(where, bucket):
    out = {"memory": None, "folder": "f.zarr", "bucket": bucket / "f.zarr"}[where]
    factors = blockmm.svd(FRAME, out, k=4, devices="cpu")
    scores = blockmm.matmul(FRAME, factors.vt, transpose_b=True, devices="cpu")
    assert np.allclose(scores, factors.to_pandas())
    with refused():
        blockmm.matmul(REVERSED, factors.vt, transpose_b=True)
    with refused():
        blockmm.matmul(FRAME[::-1].T, factors.u)


def test_views_of_factors_keep_the_labels_of_a_whole_axis():
    factors = blockmm.svd(FRAME, k=4, devices="cpu")
    vt = factors.vt
    for view in (vt.T, vt[1:3].T, vt[2]):
        assert blockmm.open_matrix(view).row_labels.tolist() == [*"abcd"]
    for other in (vt, vt[:, 0], vt.T[::-1], vt.T[1:], vt.T.copy()):
        assert blockmm.open_matrix(other).row_labels is None
    key = id(vt if vt.base is None else vt.base)
    assert key in array_labels._LABELLED_AXES
    del factors, vt, view, other
    gc.collect()
    assert key not in array_labels._LABELLED_AXES


@pytest.mark.parametrize("out", [None, "c.zarr", "c.npy"])
def test_a_stacked_index_can_be_unstacked(out):
    coordinates = {
        "lat": np.array([30.1, 0, -30], "f4"),
        "time": pd.date_range("2020", periods=2),
        "s": ["b", "a"],
    }
    field = xr.DataArray(normal((5, 3, 2, 2), dtype=float), coordinates, ("sample", *coordinates))
    stacked = field.stack(point=tuple(coordinates))
    total = blockmm.matmul(np.ones(5), stacked, out, devices="cpu")
    for result in (total, blockmm.open_result(out) if out else total):
        found = result.to_xarray().unstack()
        xr.testing.assert_allclose(found, field.sum("sample"))
        assert found.lat.dtype == "f4"


@pytest.mark.parametrize("out", [None, "f.zarr"])
def test_factors_and_gram_products_can_be_unstacked(out):
    field = xr.DataArray(normal((7, 3, 2)), {"lat": [30, 0, -30], "lon": [0, 90]}, ("time", "lat", "lon"))
    stacked = field.stack(space=("lat", "lon"))
    factors = blockmm.svd(stacked, out, k=2, devices="cpu")
    vt = (blockmm.open_result(out) if out else factors).to_xarray().vt.unstack()
    assert vt.dims == ("component", "lat", "lon")
    assert np.array_equal(vt.sel(lat=0, lon=90), factors.vt[:, 3])
    gram = blockmm.matmul(stacked.T, stacked, devices="cpu").to_xarray().unstack()
    assert gram.dims == ("lat", "lon", "lat_2", "lon_2")
