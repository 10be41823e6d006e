"""Tell what `out` is."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.options import Options, parse_dtype
from blockmm.store.bucket import Bucket
from blockmm.store.destination import Destination
from blockmm.store.folder import Folder
from blockmm.store.npy import NpyDestination
from blockmm.store.result_store import TABLE_ENDINGS, ResultStore
from blockmm.store.zarr import ZarrDestination
from blockmm.util.remote import is_url, without_file_scheme

_UNWRITTEN_SUFFIXES = ".h5 .hdf5 .nc .npz .mat .pt .safetensors .csv .txt .parquet .zip"
_FILE_SUFFIXES = ".bin .dat .raw .tsv .gz .json .pkl .pth .arrow .feather .xlsx .fvecs .ivecs .fbin .f32"


def result_store_at(location: str | os.PathLike[str]) -> ResultStore:
    text = without_file_scheme(os.fsdecode(location))
    return Bucket(text) if is_url(text) else Folder(Path(text))


def is_table(out: object) -> bool:
    return isinstance(out, str | os.PathLike) and Path(os.fsdecode(out)).suffix.lower() in TABLE_ENDINGS


def open_destination(out: Any, options: Options) -> Destination:
    if isinstance(out, Destination):
        return out
    if not isinstance(out, str | os.PathLike):
        refuse_zarr_options(options, "in memory")
        return _in_memory(out, options)
    text = os.fsdecode(out)
    if not text or "\0" in text:
        raise InputError(f"out is {quoted(text)}: name a new file or folder")
    if Path(text).suffix.lower() in _UNWRITTEN_SUFFIXES.split():
        tables = ", which only topk and threshold write" if is_table(out) else ""
        raise InputError(f"{quoted(text)} names a format that is not written here{tables}: use .zarr or .npy")
    result_store = result_store_at(text)
    if not text.lower().endswith(".npy"):
        if Path(text).suffix.lower() in _FILE_SUFFIXES.split():
            log.warning(
                "%s is a zarr folder, whatever its ending says: end it in .npy for one file",
                result_store.name,
            )
        return ZarrDestination(result_store, options.compressor, options.zarr_format)
    refuse_zarr_options(options, "a .npy file")
    if not isinstance(result_store, Folder):
        raise InputError(f"{result_store.name} is on an object store, where only zarr is written")
    return NpyDestination(result_store)


def refuse_zarr_options(options: Options, result: str) -> None:
    for name in ("chunks", "compressor", "zarr_format"):
        if getattr(options, name) != getattr(Options, name):
            raise InputError(f"{name} is for a zarr result, and this one is {result}: leave it out")


def _in_memory(out: Any, options: Options) -> Destination:
    import torch

    from blockmm.store.memory import MemoryDestination

    if out is None:
        return MemoryDestination()
    if not isinstance(out, np.ndarray | torch.Tensor):
        raise InputError(
            f"out is a {type(out).__name__}: give a path, a URL, a NumPy array or a torch tensor"
        )
    if out.requires_grad if isinstance(out, torch.Tensor) else not out.flags.writeable:
        raise InputError("out is read-only, or requires gradients: give one that may be written")
    dtype = parse_dtype(out.dtype)
    if options.dtype and options.dtype != dtype:
        raise InputError(f"out holds {dtype}, and dtype is {options.dtype}: leave dtype out")
    return MemoryDestination(out, dtype)
