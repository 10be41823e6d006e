"""The fingerprints of views are part of the stored format: a run resumes only if they are as they were.

`fingerprints.json` holds what release 0c20f08 gave. Cases may be added to it, but no value may ever change.
"""

import hashlib
import itertools
import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from blockmm import BlockmmError, open_matrix

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
VALUES = np.arange(12 * 10).reshape(12, 10) % 7

OPERANDS = {
    "float32": lambda: open_matrix("float32.npy"),
    "float64": lambda: open_matrix("float64.npy"),
    "int8": lambda: open_matrix("int8.npy"),
    "complex": lambda: open_matrix("complex64.npy"),
    "Fortran order": lambda: open_matrix("fortran.npy"),
    "vector": lambda: open_matrix("vector.npy"),
    "reordered": lambda: open_matrix("cube.npy", shape=(12, 10)),
    "reinterpreted": lambda: open_matrix("uint16.npy", dtype="bfloat16"),
    "reinterpreted slice": lambda: open_matrix(open_matrix("uint16.npy")[1:], dtype="bfloat16"),
    "reordered, reinterpreted": lambda: open_matrix(
        open_matrix("cube16.npy", shape=(12, 10)), dtype="bfloat16"
    ),
    "PLINK": lambda: open_matrix("calls.bed"),
    "packed": lambda: open_matrix("packed.zarr"),
    "fill values": lambda: open_matrix("filled.zarr"),
    "unsigned": lambda: open_matrix("unsigned.zarr"),
    "NetCDF's default fill": lambda: open_matrix("plain.nc"),
    "shards": lambda: open_matrix(["float32.npy", "fortran.npy"]),
    "shards of views": lambda: open_matrix(
        [open_matrix("float32.npy")[2:9], open_matrix("int8.npy").standardize()[1:]]
    ),
    "shards of PLINK": lambda: open_matrix(["calls.bed", open_matrix("calls.bed")[3:]]),
    "shards with fill values": lambda: open_matrix(["filled.zarr", "packed.zarr"]),
}

STEPS = {
    "rows": lambda x: x[1:-1],
    "columns": lambda x: x[:, 2:],
    "nothing": lambda x: x[3:3],
    "T": lambda x: x.T,
    "conj": lambda x: x.conj(),
    "standardize": lambda x: x.standardize(),
    "standardize rows": lambda x: x.standardize(-1),
    "missing -9": lambda x: x.standardize(missing=-9),
    "missing NaN": lambda x: x.standardize(missing=np.nan),
    "centre": lambda x: x.standardize(scale=False),
    "scale": lambda x: x.standardize(mean=False),
    "given": lambda x: x.standardize(mean=np.arange(x.shape[-1]), scale=2),
    "cosine": lambda x: x.normalised(1, "cosine", FLOAT32),
    "correlation": lambda x: x.normalised(0, "correlation", FLOAT64),
    "float64": lambda x: x.in_float64(),
}
# Widening is the last thing that a product does to an operand, so it only ends a chain.
INNER_STEPS = [step for step in STEPS if step != "float64"]
DEEP_STEPS = ["rows", "T", "conj", "standardize"]
# Any two steps, and any four of the steps that nest.
CHAINS = [
    *itertools.product(STEPS),
    *itertools.product(INNER_STEPS, STEPS),
    *itertools.product(DEEP_STEPS, repeat=4),
    ("standardize", "rows", "float64"),
    ("rows", "cosine", "T", "float64"),
]

SPELLED_OUT = [
    "float32",
    "float32: rows, columns, T",
    "float32: rows, standardize, columns, standardize rows, rows",
    "int8: given",
    "int8: cosine, float64",
    "int8: standardize, rows, float64",
    "complex: conj, rows, conj",
    "vector: rows, standardize",
    "reordered: rows, columns",
    "reinterpreted slice: rows",
    "PLINK: rows",
    "PLINK: rows, standardize",
    "PLINK: correlation",
    "packed: rows, missing -9",
    "NetCDF's default fill: rows",
    "shards of views: rows, standardize",
]


def write_zarr_2(path, values, attributes):
    """Write the files by hand, so that no library's version shows in their bytes."""
    path.mkdir()
    metadata = {"zarr_format": 2, "shape": values.shape, "chunks": values.shape, "dtype": values.dtype.str}
    metadata |= {"compressor": None, "fill_value": None, "filters": None, "order": "C"}
    (path / ".zarray").write_text(json.dumps(metadata))
    (path / ".zattrs").write_text(json.dumps(attributes))
    (path / "0.0").write_bytes(values.tobytes())


def write_files(folder):
    for dtype in ("float32", "float64", "int8", "uint16", "complex64"):
        np.save(folder / f"{dtype}.npy", VALUES.astype(dtype))
    np.save(folder / "fortran.npy", np.asfortranarray(VALUES, "f4"))
    np.save(folder / "vector.npy", VALUES[0].astype("f4"))
    np.save(folder / "cube.npy", np.asfortranarray(VALUES.reshape(12, 2, 5), "f4"))
    np.save(folder / "cube16.npy", np.asfortranarray(VALUES.reshape(12, 2, 5), "u2"))
    (folder / "calls.bed").write_bytes(b"\x6c\x1b\x01" + bytes(range(30)))
    (folder / "calls.fam").write_text("".join(f"f p{index}\n" for index in range(12)))
    (folder / "calls.bim").write_text("".join(f"1 v{index}\n" for index in range(10)))
    packing = {"scale_factor": 0.5, "add_offset": 1.0, "_FillValue": 6}
    write_zarr_2(folder / "packed.zarr", VALUES.astype("<i2"), packing)
    write_zarr_2(folder / "filled.zarr", VALUES.astype("<f4"), {"missing_value": [5.0, 6.0]})
    write_zarr_2(folder / "unsigned.zarr", VALUES.astype("i1"), {"_Unsigned": "true"})
    with h5py.File(folder / "plain.nc", "w") as file:
        file.attrs["_NCProperties"] = np.bytes_("version=2")
        file.create_dataset("x", data=VALUES.astype("f4"), fillvalue=9.969209968386869e36)
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


def after(matrix, steps):
    """Return the matrix after these steps, or None if one of them is refused."""
    try:
        for step in steps:
            matrix = STEPS[step](matrix)
    except BlockmmError:
        return None
    return matrix


def fingerprint_of(matrix):
    if matrix is None:
        return "refused"
    fingerprint = matrix.fingerprint()
    if "plain.nc" in repr(matrix):
        # The bytes of an HDF5 file depend on the library that wrote it.
        return {key: value for key, value in fingerprint.items() if key not in ("size", "content", "offset")}
    return fingerprint


def spelled_out(case):
    operand, _, steps = case.partition(": ")
    return fingerprint_of(after(OPERANDS[operand](), steps.split(", ") if steps else []))


def digest(values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def digest_of_fingerprints(operand):
    matrix = OPERANDS[operand]()
    return digest([fingerprint_of(after(matrix, steps)) for steps in CHAINS])


def digest_of_identities(operand):
    """Digest which chains give the same view. That decides whether a product is symmetric."""
    matrix = OPERANDS[operand]()
    views = [after(matrix, steps) for steps in CHAINS if "float64" not in steps]
    numbers = {}
    return digest([numbers.setdefault(each.view.identity, len(numbers)) for each in views if each])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    write_files(folder)
    return folder


@pytest.fixture
def pinned(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return json.loads(Path(__file__).with_name("fingerprints.json").read_text())


@pytest.mark.parametrize("case", SPELLED_OUT)
def test_a_view_has_the_fingerprint_that_was_stored(pinned, case):
    assert spelled_out(case) == pinned["spelled out"][case]


@pytest.mark.parametrize("operand", OPERANDS)
def test_every_chain_of_views_has_the_fingerprint_that_was_stored(pinned, operand):
    assert digest_of_fingerprints(operand) == pinned["digests"][operand]


@pytest.mark.parametrize("operand", OPERANDS)
def test_the_same_chains_of_views_are_identical_as_before(pinned, operand):
    assert digest_of_identities(operand) == pinned["identities"][operand]
