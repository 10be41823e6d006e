"""What is particular to each file format."""

import logging
import os
import shutil
import struct
import time
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.torch
import scipy.io
import torch
import zarr

from blockmm.errors import BudgetError, InputError, StorageError
from blockmm.formats.opening import open_matrix
from blockmm.formats.raw import RawSource
from blockmm.matrix.queries import locations_of, prepare_sources, resident_bytes
from blockmm.util.dtypes import bfloat16
from blockmm.util.geometry import Box
from tests.support.inputs import FORMS, write_hdf5, write_matlab_73, write_zarr
from tests.support.reading import assert_opens_as, contents, sample

X = sample()
SQUARE = sample((4, 4), "float64")
WRITERS = {
    "npy": lambda file, x: np.save(file, x),
    "npz": lambda file, x: np.savez(file, x),
    "compressed npz": lambda file, x: np.savez_compressed(file, x),
    "hdf5": lambda file, x: write_hdf5(file, x),
    "chunked hdf5": lambda file, x: write_hdf5(file, x, compression="lzf"),
    "pt": lambda file, x: torch.save(torch.from_numpy(x), file),
    "safetensors": lambda file, x: file.write(safetensors.torch.save({"x": torch.from_numpy(x)})),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "complex64"])
def test_types_and_vectors_under_a_misleading_name(tmp_path, kind, dtype):
    for x in (sample(dtype=dtype), sample((6,), dtype)):
        with (tmp_path / "x.CSV").open("w+b") as file:
            WRITERS[kind](file, x)
        assert_opens_as(x, tmp_path / "x.CSV", key="group/x" if "hdf5" in kind else None)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize(
    "form", ["npy", "npz, compressed", "zarr 3", "hdf5", "pt", "matlab 7", "memmap", "tensor"]
)
def test_empty_matrices(tmp_path, form, shape):
    assert_opens_as(sample(shape), FORMS[form](sample(shape), tmp_path))


@pytest.mark.parametrize("form", ["npz", "hdf5", "matlab 7.3", "matlab 6", "safetensors", "pt", "memmap"])
def test_uncompressed_data_is_read_straight_from_its_file(tmp_path, form):
    assert type(open_matrix(FORMS[form](X, tmp_path)).view) is RawSource


def test_bfloat16(tmp_path):
    x, tensor = X.astype(bfloat16()), torch.tensor(X).bfloat16()
    safetensors.torch.save_file({"x": tensor}, tmp_path / "x.safetensors")
    torch.save(tensor[:, ::2], tmp_path / "x.pt")
    assert_opens_as(x, tmp_path / "x.safetensors")
    assert_opens_as(x[:, ::2], tmp_path / "x.pt")
    assert_opens_as(x, tensor)


@pytest.mark.parametrize("kind", ["npy", "npz", "compressed npz", "hdf5", "chunked hdf5"])
def test_bfloat16_saved_as_plain_bytes_needs_its_type(tmp_path, kind):
    with (tmp_path / "x").open("w+b") as file:
        WRITERS[kind](file, X.astype(bfloat16()).view("V2"))
    with pytest.raises(InputError, match="dtype='bfloat16'"):
        open_matrix(tmp_path / "x")
    assert_opens_as(X.astype(bfloat16()), tmp_path / "x", dtype=torch.bfloat16)


def test_a_terabyte_opens_at_once_and_its_far_entries_are_found(tmp_path):
    side, path = 500_000, tmp_path / "x.npy"
    marks = [divmod(2**31 - 1, side), divmod(2**31, side), (side - 1, side - 1)]
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (side, side)}
        )
        start = file.tell()
        for row, column in marks:
            file.seek(start + 4 * (row * side + column))
            file.write(np.float32(column).tobytes())
    began = time.process_time()
    matrix = open_matrix(path)
    assert matrix.fingerprint()["size"] > 1e12
    assert time.process_time() - began < 1
    for row, column in marks:
        assert matrix.read(Box(range(row, row + 1), range(column, column + 1))) == column
    path.unlink()


def test_headerless_files(tmp_path):
    path = tmp_path / "x.npy"
    X.astype(">f4").tofile(path)
    with pytest.raises(InputError, match=r"no header.*140 bytes.*--a-shape and --a-dtype") as refusal:
        open_matrix(path)
    assert "pickle" not in str(refusal.value)
    assert_opens_as(X, path, shape=(7, 5), dtype=">f4")
    assert_opens_as(X[1:], path, shape=(-1, 5), dtype=">f4", offset=20)
    assert_opens_as(X.T, path, shape=(5, 7), dtype=">f4", order="F")
    assert_opens_as(X.ravel(), path, shape=35, dtype=">f4")
    for shape, message in [((7, 6), "takes 168"), ((7, 4), "takes 112"), ((-1, 4), "not a multiple of 16")]:
        with pytest.raises(InputError, match=f"has 140 bytes.*{message}"):
            open_matrix(path, shape=shape, dtype="float32")


def test_a_header_is_never_read_as_values(tmp_path):
    np.save(tmp_path / "x.npy", SQUARE)
    assert_opens_as(SQUARE, tmp_path / "x.npy", shape=(-1, 4), dtype="float64")


@pytest.mark.parametrize(("form", "remedy"), [("npz, compressed", "zipfile -e"), ("matlab 7", "-v7.3")])
def test_what_cannot_stream_is_loaded_within_the_budget_or_refused(tmp_path, form, remedy):
    x = sample((1000, 1000))
    path = FORMS[form](x, tmp_path)
    tracemalloc.start()
    try:
        source = open_matrix(path).view
        with pytest.raises(BudgetError, match=f"takes 4 MB.*leaves 1 MB.*{remedy}"):
            prepare_sources([source], 1_000_000)
        assert prepare_sources([source], x.nbytes) == resident_bytes(source) == x.nbytes
        # The array itself is mapped, and so not traced.
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()
    assert_opens_as(x, path)


@pytest.mark.parametrize(
    "form", ["npy", "npz, compressed", "hdf5, compressed", "matlab 7", "pt, a view in a checkpoint"]
)
def test_a_file_that_changes_after_opening_is_an_error(tmp_path, form):
    matrix = open_matrix(FORMS[form](X, tmp_path))
    os.truncate(locations_of(matrix.view)[0], 140)
    with pytest.raises(StorageError, match="changed or shortened"):
        contents(matrix)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_matlab_73_keeps_matlabs_orientation(tmp_path, dtype, options):
    x = sample((4, 4), dtype)
    assert_opens_as(x, write_matlab_73(tmp_path / "x.mat", x, **options))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "float64", "complex64", "complex128"])
def test_older_matlab_files(tmp_path, dtype, compress):
    x = sample((3, 3), dtype)
    scipy.io.savemat(tmp_path / "x.mat", {"n": 3, "s": {"a": 1}, "a_long_name": x}, do_compression=compress)
    assert_opens_as(x, tmp_path / "x.mat")


def test_big_endian_matlab_doubles_stored_as_bytes(tmp_path):
    fields = (
        struct.pack(">4I", 6, 8, 6, 0) + struct.pack(">4I", 5, 8, 2, 3) + struct.pack(">HH4s", 1, 1, b"x")
    )
    fields += struct.pack(">II8s", 2, 6, bytes(range(6)))
    header = b"MATLAB 5.0 MAT-file".ljust(124) + b"\x01\x00MI"
    (tmp_path / "x.mat").write_bytes(header + struct.pack(">II", 14, len(fields)) + fields)
    assert_opens_as(np.arange(6.0).reshape(3, 2).T, tmp_path / "x.mat")


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (
            np.int16([2, -9]),
            {"scale_factor": [0.5], "add_offset": 1.0, "_FillValue": -9},
            np.float64([2, np.nan]),
        ),
        (np.int16([2, 4]), {"scale_factor": np.float32(0.5)}, np.float32([1, 2])),
        (np.int8([1, 2, 3]), {"missing_value": [1, 3]}, np.float32([np.nan, 2, np.nan])),
        (np.float32([1, 1e20]), {"missing_value": 1e20}, np.float32([1, np.nan])),
        (np.int8([1, -1]), {"_Unsigned": np.bytes_("true")}, np.uint8([1, 255])),
        (np.float32([1, np.nan]), {"_FillValue": np.nan}, np.float32([1, np.nan])),
    ],
)
def test_netcdf_packing(tmp_path, stored, attributes, expected):
    assert_opens_as(expected[None], write_hdf5(tmp_path / "x.nc", stored[None], attributes))


def test_an_h5py_dataset_is_what_slicing_it_gives(tmp_path, caplog):
    with h5py.File(write_hdf5(tmp_path / "x.nc", X, {"scale_factor": 2.0})) as file:
        assert_opens_as(X, file["group/x"])
    assert caplog.record_tuples[0][:2] == ("blockmm", logging.WARNING)
    assert "used as stored" in caplog.text
    with h5py.File(write_matlab_73(tmp_path / "x.mat", X)) as file:
        assert_opens_as(X.T, file)


def test_hdf5_datasets_that_are_not_where_they_seem(tmp_path):
    write_hdf5(tmp_path / "part.h5", X)
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
        file.create_dataset("unwritten", (7, 5), "f4", fillvalue=3)
        file["linked"] = h5py.ExternalLink("part.h5", "group/x")
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[...] = h5py.VirtualSource("part.h5", "group/x", X.shape)
        file.create_virtual_dataset("virtual", layout)
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        twelve_bits.set_offset(2)
        h5py.Dataset(h5py.h5d.create(file.id, b"bits", twelve_bits, h5py.h5s.create_simple(X.shape)))[...] = X
    expected = {"unwritten": np.full_like(X, 3), "linked": X, "virtual": X, "bits": X.astype("int16")}
    for key, values in expected.items():
        assert_opens_as(values, tmp_path / "x.h5", key=key)
    assert open_matrix(tmp_path / "x.h5", key="virtual").fingerprint() is None
    (tmp_path / "part.h5").unlink()
    with pytest.raises(InputError, match=r"'part\.h5' is missing"):
        open_matrix(tmp_path / "x.h5", key="virtual")


def test_a_torch_file_that_was_packed_again_is_read(tmp_path):
    torch.save({"first": torch.ones(3), "x": torch.tensor(X)}, tmp_path / "x.pt")
    with zipfile.ZipFile(tmp_path / "x.pt") as old, zipfile.ZipFile(tmp_path / "y.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_opens_as(X, tmp_path / "y.pt")


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": None},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]},
        {"filters": [zarr.codecs.TransposeCodec(order=(1, 0))]},
        {"serializer": zarr.codecs.BytesCodec(endian="big")},
        {"fill_value": 7},
    ],
)
def test_zarr_codecs(tmp_path, options):
    x = np.vstack([X, np.full_like(X, 7)])
    write_zarr(tmp_path / "x", x, **options)
    assert_opens_as(x, tmp_path / "x")


def test_a_zarr_vector(tmp_path):
    write_zarr(tmp_path / "x", X[0], chunks=(2,))
    assert_opens_as(X[0], tmp_path / "x")


@pytest.mark.parametrize(
    ("chunks", "stored_chunk"), [((200, 7), (7, 200)), ((7, 200), (7, 200)), ((70, 90), (70, 90))]
)
def test_a_pass_fetches_each_zarr_chunk_once(chunks, stored_chunk):
    fetched = []

    class Counting(zarr.storage.MemoryStore):
        async def get(self, key, *arguments, **options):
            fetched.append(key)
            return await super().get(key, *arguments, **options)

    x = sample((200, 200))
    array = write_zarr(Counting(), x, chunks=chunks)
    matrix = open_matrix(array)
    fetched.clear()
    assert all(np.array_equal(values, x[box.slices]) for box, values in matrix.scan(5000))
    assert len(fetched) == len(set(fetched)) == array.nchunks
    assert matrix.view.layout.chunk == stored_chunk


def test_the_chunk_of_a_sharded_zarr_array_is_the_inner_one(tmp_path):
    array = write_zarr(tmp_path / "x", X, chunks=(2, 3), shards=(4, 6))
    assert open_matrix(array).view.layout.chunk == (2, 3)


def test_a_damaged_or_deleted_zarr_array_is_an_error_not_zeros(tmp_path):
    write_zarr(tmp_path / "x", X)
    matrix = open_matrix(tmp_path / "x")
    (tmp_path / "x/c/0/0").write_bytes(b"damaged")
    with pytest.raises(StorageError, match="cannot read"):
        contents(matrix)
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(StorageError, match="moved or deleted"):
        contents(matrix)
