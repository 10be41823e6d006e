"""One matrix in every form that `open_matrix` takes.

A builder is given a float32 matrix and an empty folder. What it returns opens with the same values and type.
"""

import json
from collections.abc import Callable
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import safetensors.numpy
import scipy.io
import scipy.sparse
import tensorstore
import torch
import xarray
import zarr
from xarray.core.indexing import LazilyIndexedArray

from blockmm.formats.opening import open_matrix

Builder = Callable[[np.ndarray, Path], object]
FORMS: dict[str, Builder] = {}
# The forms that other processes can reach, and that have a fingerprint.
STORED: list[str] = []


def form(name: str, *, stored: bool = True) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        FORMS[name] = builder
        if stored:
            STORED.append(name)
        return builder

    return register


def file_form(name: str, file: str, write: Callable[[Path, np.ndarray], object], key: str = "") -> None:
    @form(name)
    def build(x: np.ndarray, folder: Path) -> object:
        write(folder / file, x)
        return f"{folder / file}:{key}" if key else folder / file


def chunks_for(x: np.ndarray, down: int = 3, across: int = 2) -> tuple[int, int]:
    """A few chunks each way whatever the size, which do not divide it."""
    return max(1, min(x.shape[0], x.shape[0] // down + 1)), max(1, min(x.shape[1], x.shape[1] // across + 1))


def write_zarr(path: Path | str, x: np.ndarray, **options: object) -> zarr.Array:
    options.setdefault("chunks", chunks_for(x) if x.ndim == 2 else "auto")
    array = zarr.create_array(path, shape=x.shape, dtype=x.dtype, **options)
    array[...] = x
    return array


def write_zarr_group(path: Path, x: np.ndarray) -> None:
    group = zarr.create_group(path)
    group.create_array("other", data=np.ones((2, 2)))
    group.create_group("layers").create_array("x", data=x, chunks=chunks_for(x))


def write_hdf5(path: Path, x: np.ndarray, attributes: dict | None = None, **options: object) -> Path:
    with h5py.File(path, "w") as file:
        file["labels"] = np.arange(3)
        file.create_dataset("group/x", data=x, **options).attrs.update(attributes or {})
    return path


def write_sparse_hdf5(path: Path, x: object, kind: str = "csr", **options: object) -> Path:
    """As AnnData does. A sparse `x` of that kind is stored as it is, however odd its vectors are."""
    sparse = x if scipy.sparse.issparse(x) else scipy.sparse.coo_array(x).asformat(kind)
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": f"{kind}_matrix", "shape": sparse.shape})
        for key in ("data", "indices", "indptr"):
            group.create_dataset(key, data=getattr(sparse, key), **options)
    return path


def write_sparse_zarr(path: Path, x: object) -> Path:
    sparse = x if scipy.sparse.issparse(x) else scipy.sparse.csr_array(x)
    attributes = {"encoding-type": "csr_matrix", "shape": sparse.shape}
    group = zarr.create_group(path).create_group("X", attributes=attributes)
    for key in ("data", "indices", "indptr"):
        vector = getattr(sparse, key)
        group.create_array(key, data=vector, chunks=(len(vector) // 3 + 1,))
    return path


def write_matlab_73(path: Path, x: np.ndarray, **options: object) -> Path:
    """As MATLAB does: a text block before the HDF5 data, reversed axes, and complex numbers as pairs."""
    stored = np.ascontiguousarray(x.T)
    if x.dtype.kind == "c":
        stored = stored.view([("real", x.real.dtype), ("imag", x.real.dtype)])
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values, kind in [
            ("x", stored, "single" if x.real.dtype == np.float32 else "double"),
            ("title", np.full((5, 1), 97, np.uint16), "char"),
            ("#refs#/a", np.ones((2, 2)), "double"),
        ]:
            dataset = file.create_dataset(name, data=values, **(options if name == "x" else {}))
            dataset.attrs["MATLAB_class"] = np.bytes_(kind)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def write_shards(folder: Path, x: np.ndarray, write: Callable[[Path, np.ndarray, int], object]) -> None:
    """Twelve, of unequal heights, some perhaps empty."""
    folder.mkdir()
    for index, shard in enumerate(np.split(x, [len(x) * step**2 // 144 for step in range(1, 12)])):
        write(folder / f"part_{index}", shard, index)


def write_npy_shards(folder: Path, x: np.ndarray, orders: str = "C") -> None:
    write_shards(folder, x, lambda path, rows, i: np.save(path, rows.copy(orders[i % len(orders)])))


def write_mixed_shards(folder: Path, x: np.ndarray) -> None:
    writers = [
        lambda path, rows: write_zarr(path.with_suffix(".zarr"), rows),
        np.savez_compressed,
        np.save,
    ]
    write_shards(folder, x, lambda path, rows, i: writers[i % 3](path, rows))


def write_vecs(path: Path, x: np.ndarray) -> None:
    path.write_bytes(b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in x))


def vector_table(x: np.ndarray) -> pyarrow.Table:
    return pyarrow.table({"id": [f"doc{row}" for row in range(len(x))], "x": list(x)})


def write_dataset(folder: Path, x: np.ndarray) -> None:
    """As Hugging Face's `save_to_disk` does, beside a cache that is no part of it."""
    folder.mkdir()
    table, names = vector_table(x), ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    for name, part in zip([*names, "cache-0.arrow"], [table[:1], table[1:], table], strict=True):
        with pyarrow.ipc.new_stream(str(folder / name), table.schema) as writer:
            writer.write_table(part, len(x) // 4 + 1)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))


def padded(x: np.ndarray) -> np.ndarray:
    """An array of which `x` is `[1::2, 2::3]`."""
    whole = np.full((2 * x.shape[0] + 1, 3 * x.shape[1] + 2), np.nan, x.dtype)
    whole[1::2, 2::3] = x
    return whole


def mapped(x: np.ndarray, folder: Path, mode: str = "r") -> np.memmap:
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode=mode)


class Sliceable:
    """The least that an array can be."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.array = array
        self.entries_read = 0

    def __getitem__(self, slices):
        self.entries_read += self.array[slices].size
        return self.array[slices].copy()


class BackendArray(Sliceable, xarray.backends.BackendArray):
    def __getitem__(self, key):
        return super().__getitem__(key.tuple)


def lazy_data_array(backend: BackendArray) -> xarray.DataArray:
    return xarray.DataArray(xarray.Variable(("row", "column"), LazilyIndexedArray(backend)))


file_form("npy", "x.npy", np.save)
file_form("npy, Fortran order", "x.npy", lambda path, x: np.save(path, np.asfortranarray(x)))
file_form("npy, big-endian", "x.npy", lambda path, x: np.save(path, x.astype(">f4")))
file_form("npz", "x.npz", lambda path, x: np.savez(path, w=np.ones((2, 2)), x=x), key="x")
file_form("npz, compressed", "x.npz", lambda path, x: np.savez_compressed(path, x=x.astype(">f4", order="F")))
file_form("zarr 3", "x.zarr", write_zarr)
file_form("zarr 2, Fortran order", "x.zarr", lambda path, x: write_zarr(path, x, zarr_format=2, order="F"))
file_form("zarr 2, big-endian", "x.zarr", lambda path, x: write_zarr(path, x.astype(">f4"), zarr_format=2))
file_form("zarr, whole rows", "x.zarr", lambda path, x: write_zarr(path, x, chunks=chunks_for(x, 8, 1)))
file_form("zarr, whole columns", "x.zarr", lambda path, x: write_zarr(path, x, chunks=chunks_for(x, 1, 8)))
file_form(
    "zarr, sharded",
    "x.zarr",
    lambda path, x: write_zarr(path, x, shards=tuple(2 * side for side in chunks_for(x))),
)
file_form("zarr, in a group", "x.zarr", write_zarr_group, key="layers/x")
file_form("hdf5", "x.h5", write_hdf5, key="group/x")
file_form(
    "hdf5, compressed",
    "x.h5",
    lambda path, x: write_hdf5(path, x.astype(">f4"), chunks=chunks_for(x), compression="gzip"),
)
file_form(
    "netcdf, packed",
    "x.nc",
    lambda path, x: write_hdf5(
        path, 2 * x, {"scale_factor": np.float32(0.5), "_FillValue": np.float32(-9e33)}
    ),
)
file_form("h5ad, CSR", "x.h5ad", write_sparse_hdf5)
file_form("h5ad, CSC in chunks", "x.h5ad", lambda path, x: write_sparse_hdf5(path, x, "csc", chunks=True))
file_form("h5ad, compressed", "x.h5ad", lambda path, x: write_sparse_hdf5(path, x, compression="gzip"))
file_form("zarr, CSR", "x.zarr", write_sparse_zarr)
file_form(
    "npz, CSR",
    "x.npz",
    lambda path, x: scipy.sparse.save_npz(path, scipy.sparse.csr_array(x), compressed=False),
)
form("scipy CSC", stored=False)(lambda x, folder: scipy.sparse.csc_array(x))
file_form("matlab 7.3", "x.mat", write_matlab_73)
file_form("matlab 7.3, compressed", "x.mat", lambda path, x: write_matlab_73(path, x, compression="gzip"))
file_form("matlab 6", "x.mat", lambda path, x: scipy.io.savemat(path, {"title": "text", "x": x}))
file_form("matlab 7", "x.mat", lambda path, x: scipy.io.savemat(path, {"x": x}, do_compression=True))
file_form(
    "safetensors",
    "x.safetensors",
    lambda path, x: safetensors.numpy.save_file({"bias": np.ones(3), "x": x.copy()}, path, {"made": "here"}),
)
file_form("pt", "x.pt", lambda path, x: torch.save(torch.tensor(x), path))
file_form(
    "pt, a view in a checkpoint",
    "x.pt",
    lambda path, x: torch.save(
        {"first": torch.ones(9), "model": {"x": torch.tensor(padded(x.T))[1::2, 2::3].T}}, path
    ),
    key="model/x",
)
file_form("fvecs", "x.fvecs", write_vecs)
file_form("fbin", "x.fbin", lambda path, x: path.write_bytes(np.uint32(x.shape).tobytes() + x.tobytes()))
file_form(
    "parquet, vectors",
    "x.parquet",
    lambda path, x: pyarrow.parquet.write_table(vector_table(x), path, len(x) // 3 + 1),
)
file_form(
    "parquet, columns",
    "x.parquet",
    lambda path, x: pandas.DataFrame(x).to_parquet(path, row_group_size=len(x) // 2 + 1),
)
file_form(
    "feather",
    "x.feather",
    lambda path, x: pyarrow.feather.write_feather(vector_table(x), path, chunksize=len(x) // 3 + 1),
    key="x",
)
file_form("dataset folder", "x", write_dataset)
file_form(
    "matlab 7, in a struct",
    "x.mat",
    lambda path, x: scipy.io.savemat(
        path, {"s": {"t": "a", "v": np.ones(9), "in": {"x": x, "n": 1}}}, do_compression=True
    ),
    key="s/in/x",
)
file_form("shards", "parts", write_npy_shards)
file_form("shards, mixed orders", "parts", lambda path, x: write_npy_shards(path, x, "FFC"))
file_form("shards, mixed formats", "parts", write_mixed_shards)


@form("shards, by glob")
def _glob(x, folder):
    write_npy_shards(folder / "parts", x)
    return str(folder / "parts" / "part_*.npy")


@form("headerless")
def _headerless(x, folder):
    (folder / "x.bin").write_bytes(b"offset" + x.tobytes("F"))
    return open_matrix(folder / "x.bin", shape=x.shape, dtype=x.dtype, offset=6, order="F")


@form("csv")
def _csv(x, folder):
    pandas.DataFrame(x, index=[f"g{row}" for row in range(len(x))]).add_prefix("s").to_csv(
        folder / "x.csv.gz"
    )
    return open_matrix(folder / "x.csv.gz", dtype=x.dtype)


@form("zarr, flattened")
def _flattened(x, folder):
    write_zarr(folder / "x.zarr", x[:, :, None], chunks=(*chunks_for(x), 1))
    return open_matrix(folder / "x.zarr", shape=x.shape)


@form("h5py dataset")
def _h5py_dataset(x, folder):
    return h5py.File(write_hdf5(folder / "x.h5", x, chunks=chunks_for(x)))["group/x"]


@form("h5py dataset, being written", stored=False)
def _h5py_writable(x, folder):
    return h5py.File(folder / "x.h5", "w").create_dataset("x", data=x, chunks=chunks_for(x))


form("zarr array")(lambda x, folder: write_zarr(folder / "x.zarr", x))
form("memmap")(mapped)
form("memmap, writable")(lambda x, folder: mapped(np.asfortranarray(x), folder, "r+"))
form("memmap, strided")(lambda x, folder: mapped(padded(x[::-1]), folder)[1::2, 2::3][::-1])
form("memmap, copy on write", stored=False)(lambda x, folder: mapped(x, folder, "c"))

for _name, _wrap in {
    "ndarray": np.array,
    "ndarray, Fortran order": np.asfortranarray,
    "ndarray, strided": lambda x: padded(x[:, ::-1])[1::2, 2::3][:, ::-1],
    "list of rows": list,
    "list of shards": lambda x: np.array_split(x, 3),
    "tensor": torch.tensor,
    "tensor, lazily negated": lambda x: torch.tensor(1j * -x).conj().imag,
    "zarr array in memory": lambda x: write_zarr(zarr.storage.MemoryStore(), x),
    "dask": lambda x: dask.array.from_array(-x, chunks=chunks_for(x)) * np.float32(-1),
    "xarray": xarray.DataArray,
    "xarray, lazy": lambda x: lazy_data_array(BackendArray(x)),
    "xarray, dask": lambda x: xarray.DataArray(x).chunk({"dim_0": chunks_for(x)[0]}),
    "tensorstore": tensorstore.array,
    "sliceable": Sliceable,
    "pandas": pandas.DataFrame,
    "a slice": lambda x: open_matrix(np.pad(x, 2))[2:-2, 2:-2],
}.items():
    form(_name, stored=False)(lambda x, folder, wrap=_wrap: wrap(x))
