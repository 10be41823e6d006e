"""Write one matrix in each format that blockmm reads.

Each function takes a folder and the values, and returns what to open. A format with parts, such as chunks,
row groups or shards, gets parts of a fixed size, so that their number grows with the matrix. A format with
labels gets one for each row.
"""

from pathlib import Path

import numpy as np

_ROWS_PER_PART = 1000


def _ids(x: np.ndarray) -> list[str]:
    return [f"row-{row}" for row in range(len(x))]


def _frame(x: np.ndarray):
    import pandas

    frame = pandas.DataFrame(x, columns=[f"x{column}" for column in range(x.shape[1])])
    frame.insert(0, "id", _ids(x))
    return frame


def npy(folder: Path, x: np.ndarray) -> Path:
    np.save(folder / "x.npy", x)
    return folder / "x.npy"


def npz(folder: Path, x: np.ndarray) -> Path:
    np.savez(folder / "x.npz", x=x)
    return folder / "x.npz"


def shards(folder: Path, x: np.ndarray) -> Path:
    (folder / "shards").mkdir()
    for number, top in enumerate(range(0, len(x), _ROWS_PER_PART)):
        np.save(folder / "shards" / f"part-{number}.npy", x[top : top + _ROWS_PER_PART])
    return folder / "shards"


def zarr(folder: Path, x: np.ndarray) -> Path:
    from zarr import create_array

    create_array(folder / "x.zarr", data=x, chunks=(_ROWS_PER_PART, x.shape[1]))
    return folder / "x.zarr"


def hdf5(folder: Path, x: np.ndarray) -> Path:
    import h5py

    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(min(len(x), _ROWS_PER_PART), x.shape[1]), compression="lzf")
    return folder / "x.h5"


def netcdf(folder: Path, x: np.ndarray) -> Path:
    import xarray

    field = xarray.DataArray(x, {"time": np.arange(len(x))}, ("time", "cell"), "x")
    field.to_netcdf(
        folder / "x.nc", encoding={"x": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -999}}
    )
    return folder / "x.nc"


def h5ad(folder: Path, x: np.ndarray) -> Path:
    import anndata
    import pandas

    cells = anndata.AnnData(x)
    # anndata 0.12.6 cannot write the string type that pandas 3 gives an index by default.
    cells.obs.index = pandas.Index(_ids(x), dtype=object)
    cells.var.index = cells.var.index.astype(object)
    cells.write_h5ad(folder / "x.h5ad")
    return folder / "x.h5ad"


def matlab(folder: Path, x: np.ndarray) -> Path:
    from scipy.io import savemat

    savemat(folder / "x.mat", {"x": x})
    return folder / "x.mat"


def safetensors(folder: Path, x: np.ndarray) -> Path:
    from safetensors.numpy import save_file

    save_file({"x": x}, folder / "x.safetensors")
    return folder / "x.safetensors"


def pytorch(folder: Path, x: np.ndarray) -> Path:
    import torch

    torch.save(torch.from_numpy(x), folder / "x.pt")
    return folder / "x.pt"


def fvecs(folder: Path, x: np.ndarray) -> Path:
    lengths = np.full((len(x), 1), x.shape[1], np.int32)
    np.hstack([lengths, x.view(np.int32)]).tofile(folder / "x.fvecs")
    return folder / "x.fvecs"


def parquet(folder: Path, x: np.ndarray) -> Path:
    _frame(x).to_parquet(folder / "x.parquet", row_group_size=_ROWS_PER_PART)
    return folder / "x.parquet"


def arrow(folder: Path, x: np.ndarray) -> Path:
    """Write all the rows as one batch, as polars does."""
    _frame(x).to_feather(folder / "x.arrow", compression="uncompressed", chunksize=len(x))
    return folder / "x.arrow"


def csv(folder: Path, x: np.ndarray) -> Path:
    import pyarrow.csv

    pyarrow.csv.write_csv(pyarrow.table(_frame(x.round(2))), folder / "x.csv")
    return folder / "x.csv"


def plink(folder: Path, x: np.ndarray) -> Path:
    from bed_reader import to_bed

    to_bed(folder / "x.bed", np.digitize(x, [-0.5, 0.5]).astype(np.int8), {"iid": _ids(x)})
    return folder / "x.bed"


WRITERS = (
    npy,
    npz,
    shards,
    zarr,
    hdf5,
    netcdf,
    h5ad,
    matlab,
    safetensors,
    pytorch,
    fvecs,
    parquet,
    arrow,
    csv,
    plink,
)
