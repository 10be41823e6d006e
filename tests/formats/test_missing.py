"""What a file declares missing counts as missing, whatever its marker and wherever the matrix is copied."""

import shutil

import numpy as np
import pytest
import xarray
from bed_reader import to_bed
from click.testing import CliRunner

import blockmm
from blockmm.cli.commands import app
from blockmm.matrix.queries import can_be_mapped
from tests.support.helpers import interrupt, normal, saved

CALLS = np.random.default_rng(0).integers(0, 3, (20, 6)).astype(np.float32)
CALLS[3, 4] = CALLS[7, 0] = np.nan


def standardised(x):
    return np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0))


def write(path, x, **encoding):
    """Write a file as xarray does, which by default declares NaN as the fill value."""
    if path.endswith(".bed"):
        to_bed(path, x)
    elif path.endswith(".nc"):
        xarray.Dataset({"x": (("time", "cell"), x)}).to_netcdf(path, encoding={"x": encoding})
    else:
        xarray.Dataset({"x": (("time", "cell"), x)}).to_zarr(path, consolidated=False, **encoding)
    return path


@pytest.mark.parametrize(
    ("path", "encoding"), [("x.nc", {}), ("x.zarr", {"zarr_format": 2}), ("x.zarr", {"zarr_format": 3})]
)
def test_a_fill_value_of_nan_is_missing(path, encoding):
    x = blockmm.open_matrix(write(path, CALLS, **encoding))
    assert np.allclose(x.standardize(), standardised(CALLS), atol=1e-6)
    assert np.allclose(x[2:].T.standardize(1).T, standardised(CALLS[2:]), atol=1e-6)
    assert np.allclose(x.standardize(missing=2), standardised(np.where(CALLS == 2, np.nan, CALLS)), atol=1e-6)


def test_declaring_nan_costs_a_plain_product_nothing():
    mapped = [
        can_be_mapped(blockmm.open_matrix(path).view) for path in (write("x.nc", CALLS), saved("x", CALLS))
    ]
    assert mapped[0] == mapped[1]


@pytest.mark.parametrize("out", ["y.zarr", "y.npy"])
@pytest.mark.parametrize(("path", "encoding"), [("x.bed", {}), ("x.nc", {}), ("x.nc", {"_FillValue": -9})])
def test_a_conversion_keeps_what_is_missing(path, encoding, out):
    assert CliRunner().invoke(app, ["convert", write(path, CALLS, **encoding), out]).exit_code == 0
    copy = shutil.copyfile(out, "copy.npy") if out.endswith(".npy") else out
    for converted in (copy, blockmm.open_result(out)):
        assert np.allclose(blockmm.open_matrix(converted).standardize(), standardised(CALLS), atol=1e-6)


def test_a_conversion_declares_nothing_that_its_source_did_not():
    assert CliRunner().invoke(app, ["convert", saved("x", CALLS), "y.zarr"]).exit_code == 0
    assert np.isnan(blockmm.open_matrix("y.zarr").standardize().mean[[0, 4]]).all()


def test_shards_need_not_all_declare_nan():
    x = blockmm.open_matrix([write("x.nc", CALLS[:10]), saved("x", CALLS[10:])])
    assert np.allclose(x.standardize(), standardised(CALLS), atol=1e-6)


@pytest.mark.parametrize("missing", [None, 99])
@pytest.mark.parametrize("holds_nan", [False, True])
def test_work_from_before_nan_was_missing_resumes_unless_it_is_wrong(monkeypatch, holds_nan, missing):
    values = normal((64, 8))
    values[5, 5] = np.nan if holds_nan else 0
    write("x.nc", values)

    def run(out):
        z = blockmm.open_matrix("x.nc").standardize(missing=missing)
        return blockmm.matmul(z, z.T, out, tile=(16, 8, 16))

    with monkeypatch.context() as as_released:
        as_released.setattr("blockmm.formats.conventions.count_nan_as_missing", lambda matrix: matrix)
        run("complete.zarr")
        interrupt(lambda: run("unfinished.zarr"))

    for out in ("complete.zarr", "unfinished.zarr"):
        if holds_nan:
            with pytest.raises(FileExistsError):
                run(out)
        else:
            result = run(out)
            assert result.stats.tiles_resumed
            assert np.allclose(result, standardised(values) @ standardised(values).T, atol=1e-4)
