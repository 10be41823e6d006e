"""Which array, which shards and which values are meant: the format's own library's answer, or a refusal."""

import array
import subprocess
import sys
from pathlib import Path

import dask.array
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
import xarray as xr
import zarr

import blockmm
from blockmm import open_matrix
from blockmm.errors import BudgetError, InputError
from blockmm.util.dtypes import bfloat16
from tests.support.inputs import Sliceable, write_hdf5, write_matlab_73, write_vecs, write_zarr
from tests.support.reading import assert_opens_as, sample, standardised

X = sample((12, 6))
GAPPY = np.where(X > 80, np.nan, X).astype(np.float32)
CUBE = sample((5, 4, 3))


def test_an_unnamed_array_must_be_the_only_candidate():
    bounds = {"time_bnds": (("time", "nb"), np.ones((5, 2)))}
    for index, field in enumerate([(("time", "lat", "lon"), CUBE), ("time", CUBE[:, 0, 0])]):
        xr.Dataset(bounds | {"sst": field}).to_netcdf(f"{index}.nc")
    scipy.io.savemat("2.mat", {"times": np.ones(12), "recording": {"data": X}})
    for name in ("0.nc", "1.nc", "2.mat"):
        with pytest.raises(InputError, match=r"several arrays.*(sst|recording/data)"):
            open_matrix(name)
    scipy.io.savemat("3.mat", {"recording": {"times": np.ones(12), "data": X, "rate": 250.0}})
    assert_opens_as(X, "3.mat")
    with h5py.File("frame.h5", "w") as file:
        file.create_group("frame").attrs.update({"pandas_type": "frame", "nblocks": 2})
        file["frame/block0_values"] = X
    with pytest.raises(InputError, match="read_hdf"):
        open_matrix("frame.h5")


def test_arrays_after_the_first_of_a_npy_file_are_told_of(notices):
    with open("x.npy", "wb") as file:
        np.save(file, X), np.save(file, X)
    assert_opens_as(X, "x.npy")
    assert "further arrays" in notices()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -9999.0},
        {"dtype": "i1", "_FillValue": -1},
        {"dtype": "i2", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -1},
    ],
    ids=str,
)
@pytest.mark.parametrize("way", ["x.nc", 2, 3, "xarray", "netCDF4"])
def test_missing_values_and_packing_mean_the_same_everywhere(way, encoding):
    dataset = xr.Dataset(
        {"v": (("t", "s"), GAPPY)}, {"t": pd.date_range("2020", periods=12), "s": [*"abcdef"]}
    )
    dataset.to_netcdf("x.nc", encoding={"v": encoding})
    with xr.open_dataset("x.nc") as opened, netCDF4.Dataset("x.nc") as file:
        if way in (2, 3):
            dataset.to_zarr("x.zarr", encoding={"v": encoding}, zarr_format=way)
        matrix = open_matrix({"x.nc": "x.nc", "xarray": opened, "netCDF4": file["v"]}.get(way, "x.zarr"))
        assert np.array_equal(matrix, GAPPY, equal_nan=True)
        for missing in [np.nan, *([None, encoding["_FillValue"]] if encoding else [])]:
            assert np.allclose(matrix.standardize(missing=missing), standardised(GAPPY), atol=1e-6)
        if way != "netCDF4":
            assert np.array_equal(matrix.row_labels, dataset.t)
            assert matrix.column_labels.tolist() == [*"abcdef"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["x.nc", 2, 3])
def test_packed_coordinates_and_a_fill_value_of_zero(way):
    dataset = xr.Dataset({"v": (("t", "s"), GAPPY)}, {"t": np.arange(12) / 4})
    packing = {"dtype": "u2", "scale_factor": 0.25, "add_offset": -1.0, "_FillValue": 0}
    encoding = {"v": packing, "t": packing}
    if way == "x.nc":
        dataset.to_netcdf(way, encoding=encoding)
    else:
        dataset.to_zarr("x.zarr", encoding=encoding, zarr_format=way)
    matrix = open_matrix(way if way == "x.nc" else "x.zarr")
    assert np.array_equal(matrix, GAPPY, equal_nan=True)
    assert np.array_equal(matrix.row_labels, dataset.t)


def test_zarrs_default_fill_value_hides_no_zeros(notices):
    attributes = {"_ARRAY_DIMENSIONS": ["t", "s"]}
    zarr.create_array("x.zarr", data=np.eye(3), zarr_format=2, fill_value=0, attributes=attributes)
    assert_opens_as(np.eye(3), "x.zarr")
    assert "zeros are read as zeros" in notices()


def test_a_scale_gives_labels_only_if_it_has_one_for_each_line():
    with h5py.File("x.h5", "w") as file, h5py.File("copy.h5", "w") as copy:
        file["x"], file["grid"], file["edges"] = X, X, np.arange(7.0)
        for axis, key in enumerate(["grid", "edges"]):
            file[key].make_scale()
            file["x"].dims[axis].attach_scale(file[key])
        file.copy("x", copy)
    for matrix in map(open_matrix, ["x.h5:x", "copy.h5:x"]):
        assert (matrix.row_labels, matrix.column_labels) == (None, None)
    stations = xr.Dataset({"v": (("station", "t"), X[:3])}, {"station": ["a", "bö", "ccc"]})
    stations.to_netcdf("x.nc", format="NETCDF4_CLASSIC")
    assert open_matrix("x.nc:v").row_labels.tolist() == ["a", "bö", "ccc"]


def test_a_missing_marker_is_rounded_as_the_data_was():
    x = np.where(np.isnan(GAPPY), -999.9, GAPPY).astype(np.float32)
    z = open_matrix(x).standardize(missing=np.float64(-999.9))
    assert np.allclose(blockmm.matmul(z, np.eye(6, dtype=np.float32)), standardised(GAPPY), atol=1e-6)


def test_netcdf_is_more_than_hdf5(notices):
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("x", 6), file.createDimension("y", 12)
        file.createVariable("long", "f4", ("t", "x"))[:] = np.ma.masked_invalid(GAPPY)
        file.createVariable("short", "f4", ("t", "x"), fill_value=-9.0)[:8] = X[:8]
        file.createVariable("x", "f4", ("y", "x"))[:] = X
        file.createVariable("counts", "i2", ("y", "x"))[:] = np.ma.masked_greater(X.astype("i2"), 80)
        for name, kind, word in (("bytes", "i1", "True"), ("signed", "u1", "false")):
            file.createVariable(name, kind, ("y", "x"), fill_value=False)[:] = np.full(
                X.shape, 200, "u1"
            ).view(kind)
            file[name]._Unsigned = word
    assert_opens_as(GAPPY, "x.nc:long")
    assert_opens_as(np.pad(X[:8], ((0, 4), (0, 0)), constant_values=np.nan), "x.nc:short")
    assert_opens_as(X, "x.nc:x")
    assert_opens_as(np.full(X.shape, -56, "i1"), "x.nc:signed")
    with netCDF4.Dataset("x.nc") as file:
        for source in ("x.nc:bytes", file["bytes"]):
            assert_opens_as(np.full(X.shape, 200, "u1"), source)
    assert np.asarray(open_matrix("x.nc:counts")).min() == -32767
    assert "missing integer" in notices()


def test_stale_consolidated_metadata_is_not_believed():
    zarr.open_group("g.zarr", zarr_format=2).create_array("x", data=X[:8], chunks=(4, 6))
    zarr.consolidate_metadata("g.zarr")
    zarr.open_array("g.zarr/x", mode="a").append(X[8:])
    assert_opens_as(X, "g.zarr:x")


def test_an_hdf5_file_that_is_being_written():
    script = (
        "import h5py, sys; f = h5py.File('x.h5', 'w'); f['x'] = [[1]]; f.flush(); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(InputError, match="being written by another process"):
            open_matrix("x.h5")
        writer.communicate(b"\n")
    with h5py.File(write_hdf5(Path("y.h5"), X), "r+") as file:
        (dataset := file["group/x"])[4] = 200
        assert_opens_as(dataset[...], "y.h5")


def test_hdf5_links_and_user_blocks():
    with h5py.File("part.h5", "w") as file:
        (
            file.create_dataset("corrected", data=X, chunks=(4, 4)),
            file.create_dataset("data", data=-X, chunks=(4, 4)),
        )
    with h5py.File("master.h5", "w", userblock_size=1 << 15) as file:
        file["detector"], file["data"] = (
            h5py.ExternalLink("part.h5", "/corrected"),
            h5py.SoftLink("/detector"),
        )
    assert_opens_as(X, "master.h5:data")


def test_what_hdf5_would_fill_in_is_refused():
    def virtual(name, part, key):
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[...] = h5py.VirtualSource(part, key, X.shape)
        with h5py.File(name, "w") as file:
            file.create_virtual_dataset("x", layout)

    write_hdf5(Path("whole.h5"), X), write_hdf5(Path("short.h5"), X[:6]), X[:6].tofile("short.bin")
    virtual("0.h5", "whole.h5", "renamed"), virtual("1.h5", "short.h5", "group/x")
    virtual("2.h5", "0.h5", "x"), virtual("3.h5", ".", "x")
    with h5py.File("4.h5", "w") as file:
        file.create_dataset("x", X.shape, "f4", external=[("short.bin", 0, X.nbytes)])
    for index in range(5):
        with pytest.raises(InputError, match=r"lacks all or some|too short"):
            open_matrix(f"{index}.h5")


CUBES = {
    "array": lambda: CUBE,
    "strided array": lambda: np.asfortranarray(CUBE),
    "npy": lambda: np.save("x.npy", CUBE) or "x.npy",
    "Fortran npy": lambda: np.save("x.npy", np.asfortranarray(CUBE)) or "x.npy",
    "compressed npz": lambda: np.savez_compressed("x.npz", CUBE) or "x.npz",
    "zarr": lambda: write_zarr("x.zarr", CUBE, chunks=(2, 3, 2)),
    "hdf5": lambda: write_hdf5(Path("x.h5"), CUBE, chunks=(2, 3, 2)),
    "matlab": lambda: scipy.io.savemat("x.mat", {"x": CUBE}) or "x.mat",
    "matlab 7.3": lambda: write_matlab_73(Path("x.mat"), CUBE),
    "matlab 7.3, compressed": lambda: write_matlab_73(Path("x.mat"), CUBE, compression="gzip"),
    "pt": lambda: torch.save(torch.tensor(CUBE), "x.pt") or "x.pt",
    "dask": lambda: dask.array.from_array(CUBE, 2),
    "xarray": lambda: xr.DataArray(CUBE),
    "sliceable": lambda: Sliceable(CUBE),
    "shards": lambda: np.save("0.npy", CUBE[:2]) or np.save("1.npy", CUBE[2:]) or ".",
}


@pytest.mark.parametrize("kind", CUBES)
def test_a_shape_flattens_as_numpy_does(kind):
    source = CUBES[kind]()
    with pytest.raises(InputError, match=r"3 dimensions.*shape=\(5, 12\)"):
        open_matrix(source)
    assert_opens_as(CUBE.reshape(5, 12)[1:, 2:10], open_matrix(source, shape=(-1, 12))[1:, 2:10])
    with pytest.raises(InputError, match="not 20 × 3"):
        open_matrix(source, shape=(20, 3))


def test_bfloat16_kept_as_uint16():
    halves = X.astype(bfloat16())
    for source in (write_hdf5(Path("x.h5"), halves.view("u2")), write_zarr("x.zarr", halves.view("u2"))):
        assert_opens_as(halves, source, dtype="bfloat16")


def test_conjugates_and_loading(monkeypatch):
    np.save("z.npy", values := sample(dtype="complex64"))
    z = open_matrix("z.npy")
    assert np.array_equal(blockmm.matmul(z.conj().T, z), values.conj().T @ values)
    assert z.conj().conj() == z
    monkeypatch.setattr("blockmm.matrix.matrix.usable_memory", lambda: 100)
    with pytest.raises(BudgetError, match="load a slice"):
        np.asarray(z)


def test_objects_that_only_share_their_memory():
    class Shared:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    class Described:
        __array_interface__ = X.__array_interface__

    for source in (Shared(), Described(), memoryview(X)):
        assert_opens_as(X, source)
    assert_opens_as(X[0], array.array("f", X[0]))


def test_a_known_format_is_never_read_as_plain_values():
    for ending, dtype in (("fvecs", "f4"), ("ivecs", "i4"), ("bvecs", "u1")):
        write_vecs(Path(f"x.{ending}"), X.astype(dtype))
        assert_opens_as(X.astype(dtype), f"x.{ending}", shape=(-1, 6), dtype=dtype)
    Path("cut.fvecs").write_bytes(Path("x.fvecs").read_bytes()[:-4])
    Path("cut.u8bin").write_bytes(np.uint32([99, 6]).tobytes() + bytes(10))
    Path("x.nc").write_bytes(b"CDF\x01" + bytes(20))
    for name, cause in (
        ("cut.fvecs", "truncated"),
        ("cut.u8bin", "header says 99 × 6"),
        ("x.nc", "NetCDF-3"),
    ):
        with pytest.raises(InputError, match=cause):
            open_matrix(name, shape=(-1, 6), dtype="u1")
