"""What is refused on opening, with the cause and the way forward."""

import gzip
import json
import os
import pickle
import re
import sys
import time
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import dask.array
import h5py
import numcodecs
import numpy as np
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch
import zarr

from blockmm.errors import InputError, MissingFileError, MissingPackageError
from blockmm.formats.opening import open_matrix
from tests.support.inputs import FORMS, Sliceable, write_hdf5, write_zarr
from tests.support.reading import sample

X = sample()
CUBE = sample((2, 3, 4))
SPARSE = scipy.sparse.csr_array(X)


def write_anndata(file):
    with h5py.File(file, "w") as root:
        root.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": X.shape})
        root["X/data"] = SPARSE.data


def write_plain_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.bin", X.tobytes())


FILES = {
    "json": (lambda file: file.write(json.dumps(X.tolist()).encode()), "text that is not a table"),
    "utf-16 csv": (lambda file: file.write("1;2\n".encode("utf-16")), "UTF-16"),
    "matrix market": (lambda file: scipy.io.mmwrite(file, SPARSE), "Matrix Market"),
    "parquet": (lambda file: file.write(b"PAR1\x15\x04\x15\x00PAR1"), "Parquet.*undamaged"),
    "netcdf 3": (lambda file: file.write(b"CDF\x01" + bytes(28)), "nccopy"),
    "matlab 4": (lambda file: scipy.io.savemat(file, {"x": X.astype("f8")}, format="4"), "v4.*-v7.3"),
    "gzip": (lambda file: file.write(gzip.compress(X.tobytes())), "decompress"),
    "zip": (write_plain_zip, "unzip"),
    "empty": (lambda file: None, "empty"),
    **{f"pickle {n}": (lambda file, n=n: pickle.dump(X, file, n), "pickle.*never loaded") for n in (0, 2, 5)},
    "legacy pt": (
        lambda file: torch.save(torch.ones(1), file, _use_new_zipfile_serialization=False),
        "pickle",
    ),
    "pt of a module": (lambda file: torch.save(torch.nn.Linear(2, 2), file), "more than plain dense tensors"),
    "pt of a conjugate": (lambda file: torch.save(torch.tensor(X * 1j).conj(), file), "resolve_conj"),
    "pt without tensors": (lambda file: torch.save({"step": 1}, file), "no numeric array"),
    "sparse pt": (lambda file: torch.save(torch.tensor(X).to_sparse(), file), "sparse|dense"),
    "sparse npz": (lambda file: scipy.sparse.save_npz(file, SPARSE.tocoo()), "sparse.*tocsr"),
    "sparse mat": (lambda file: scipy.io.savemat(file, {"x": SPARSE}), "sparse"),
    "sparse h5ad": (write_anndata, "sparse matrix with no indices"),
    "objects": (lambda file: np.save(file, X.astype(object)), "pickled Python objects"),
    "objects in npz": (lambda file: np.savez(file, X.astype(object)), "pickled Python objects"),
    "structured": (lambda file: np.save(file, np.zeros(3, "f4,i4")), "structured_to_unstructured"),
    "three dimensions": (lambda file: np.save(file, CUBE), "3 dimensions.*reshape"),
    "three dimensions in pt": (lambda file: torch.save(torch.tensor(CUBE), file), "3 dimensions"),
    "float8": (
        lambda file: file.write(safetensors.torch.save({"x": torch.tensor(X).to(torch.float8_e5m2)})),
        "F8_E5M2.*convert",
    ),
    "packing in words": (lambda file: write_hdf5(file, X, {"scale_factor": "two"}), "scale_factor"),
}

OBJECTS = {
    "masked": (lambda: np.ma.masked_less(X, 5), "masked.*filled"),
    "masked rows": (lambda: list(np.ma.masked_less(X, 5)), "masked"),
    "masked dask": (lambda: dask.array.ma.masked_less(dask.array.from_array(X), 5), "masked"),
    "torch sparse": (lambda: torch.tensor(X).to_sparse(), "sparse"),
    "meta tensor": (lambda: torch.empty(2, 2, device="meta"), "no values"),
    "unknown chunks": (lambda: (x := dask.array.from_array(X))[x[:, 0] > 5], "compute_chunk_sizes"),
    "cube": (lambda: CUBE, "3 dimensions"),
    "sliceable cube": (lambda: Sliceable(CUBE), "3 dimensions"),
    "scalar": (lambda: np.float32(1), "0 dimensions"),
    "words": (lambda: np.array([["a"]]), "has type <U1"),
    "ragged": (lambda: [[1, 2], [3]], "equally many"),
    "none": (lambda: None, "not a matrix"),
}


@pytest.mark.parametrize("case", FILES)
def test_files(tmp_path, case):
    write, message = FILES[case]
    with (tmp_path / "x").open("w+b") as file:
        write(file)
    with pytest.raises(InputError) as refusal:
        open_matrix(tmp_path / "x")
    assert str(tmp_path) in str(refusal.value)
    # The folder is named after the case, so it must not be what matches.
    assert re.search(message, str(refusal.value).replace(str(tmp_path), ""))


@pytest.mark.parametrize("case", OBJECTS)
def test_objects(case):
    make, message = OBJECTS[case]
    with pytest.raises(InputError, match=message):
        open_matrix(make())


@pytest.mark.parametrize("form", ["npy", "zarr 3", "ndarray", "tensor"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "x"}, "single array"),
        ({"dtype": "float64"}, "holds float32, not float64"),
        ({"shape": (5, 7)}, "is 7 × 5, not 5 × 7"),
        ({"order": "F"}, "order"),
        ({"offset": 8}, "header"),
    ],
)
def test_an_option_is_never_ignored(tmp_path, form, options, message):
    with pytest.raises(InputError, match=message):
        open_matrix(FORMS[form](X, tmp_path), **options)


@pytest.mark.parametrize(
    "options",
    [{"key": 1}, {"shape": (-1, -1)}, {"shape": "7x5"}, {"shape": (7.0, 5)}, {"offset": -1}, {"order": "K"}],
    ids=str,
)
def test_malformed_options(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))} is "):
        open_matrix(X, **options)


def test_paths_that_name_nothing(tmp_path):
    (tmp_path / "link").symlink_to("gone")
    cases = {
        "x.h5:a": "does not exist",
        "*.npy": "matches no file",
        "link": "link to 'gone'",
        "\x1b[2J\0": r"\\x1b",
    }
    for name, message in cases.items():
        with pytest.raises(MissingFileError, match=message):
            open_matrix(tmp_path / name)


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "x")
    with pytest.raises(InputError, match="a pipe or a device"):
        open_matrix(tmp_path / "x")
    with pytest.raises(InputError, match="neither zarr metadata nor files"):
        open_matrix(tmp_path)


def test_a_file_that_may_not_be_read(tmp_path, monkeypatch):
    def deny(*arguments):
        raise PermissionError

    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(Path, "open", deny)
    with pytest.raises(InputError, match=r"x\.npy': permission denied"):
        open_matrix(tmp_path / "x.npy")


@pytest.mark.parametrize("form", ["npy", "npz", "hdf5", "matlab 6", "matlab 7", "safetensors", "pt"])
def test_truncated_files(tmp_path, form):
    operand = FORMS[form](X, tmp_path)
    (path,) = tmp_path.iterdir()
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(InputError, match=r"is (a )?truncated|truncated file"):
        open_matrix(operand)


def write_boastful_npz(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as member:
        write_boastful_npy(member)


def write_boastful_npy(file):
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (write_boastful_npy, "needs 8,000,000,000,128 bytes"),
        (write_boastful_npz, "needs 8,000,000,000,128 bytes"),
        (lambda file: file.write(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"), "the limit is 10,000"),
        (lambda file: file.write(b"\xff" * 8 + b'{"x":{'), "the limit is 100,000,000"),
        (lambda file: file.write((10**8).to_bytes(8, "little") + b'{"x":{'), "within its header"),
    ],
)
def test_a_header_that_claims_too_much_costs_nothing(tmp_path, write, message):
    with (tmp_path / "x").open("wb") as file:
        write(file)
    began = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            open_matrix(tmp_path / "x")
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert time.process_time() - began < 1


def test_a_torch_file_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": torch.tensor(X), "trap": Trap()}, tmp_path / "x.pt")
    assert np.array_equal(open_matrix(tmp_path / "x.pt"), X)
    assert not (tmp_path / "ran").exists()


def test_zarr_arrays_that_are_not_plain_numbers(tmp_path):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        zarr.create_array(
            tmp_path / "a", shape=(2, 2), dtype="f4", zarr_format=2, compressors=numcodecs.Pickle()
        )
    write_zarr(tmp_path / "b", X, attributes={"scale_factor": "half"})
    zarr.create_group(tmp_path / "c", attributes={"encoding-type": "csr_matrix", "shape": [2, 2]})
    write_zarr(tmp_path / "d", CUBE)
    write_zarr(tmp_path / "e", X)
    (tmp_path / "e/zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": "array"}))
    cases = {
        "a": "pickled chunks|'pickle'",
        "b": "scale_factor that is not one number",
        "c": "sparse",
        "d": "3 dimensions",
        "e": "cannot open",
    }
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            open_matrix(tmp_path / name)


def test_a_closed_h5py_dataset(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x.h5", X)) as file:
        dataset = file["group/x"]
    with pytest.raises(InputError, match="file is closed"):
        open_matrix(dataset)


def test_missing_packages_are_named(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (2, 2), "f4", compression=32999, allow_unknown_filter=True)
    for module, command in [
        ("hdf5plugin", "pip install hdf5plugin"),
        ("h5py", r"pip install 'blockmm\[hdf5\]'"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(MissingPackageError, match=command):
            open_matrix(tmp_path / "x.h5")
