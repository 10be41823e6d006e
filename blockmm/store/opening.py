"""Turns the user's `out` into a destination, or refuses it with the reason."""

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

# These endings name formats that a user may well expect, and a zarr folder under such a name would mislead.
_REFUSED_ENDINGS = ".h5 .hdf5 .nc .npz .mat .pt .safetensors .csv .txt .parquet .zip"
# These only suggest a single file, so they get a notice.
_FILE_ENDINGS = ".bin .dat .raw .tsv .gz .json .pkl .pth .arrow .feather .xlsx .fvecs .ivecs .fbin .f32"


def result_store_at(location: str | os.PathLike[str]) -> ResultStore:
    """Return the bucket for a URL, or the folder for a path. Nothing is created."""
    text = without_file_scheme(os.fsdecode(location))
    return Bucket(text) if is_url(text) else Folder(Path(text))


def is_table(out: object) -> bool:
    """Tell whether `out` names a .csv, .tsv or .parquet file."""
    return isinstance(out, str | os.PathLike) and Path(os.fsdecode(out)).suffix.lower() in TABLE_ENDINGS


def open_destination(out: Any, options: Options) -> Destination:
    """Return the destination for a path, a URL, an array, a tensor or None. Nothing is created.

    A destination is the format in which the result's arrays are kept: zarr, a .npy file or memory.
    """
    if isinstance(out, Destination):
        return out
    if not isinstance(out, str | os.PathLike):
        refuse_zarr_options(options, "in memory")
        return _memory_destination(out, options)
    text = os.fsdecode(out)
    if not text or "\0" in text:
        raise InputError(f"out is {quoted(text)}: name a new file or folder")
    ending = Path(text).suffix.lower()
    if ending in _REFUSED_ENDINGS.split():
        who = "only topk and threshold write" if is_table(out) else "blockmm does not write"
        raise InputError(f"cannot write {quoted(text)}, since {who} {ending} files: end it in .zarr or .npy")

    result_store = result_store_at(text)
    if text.lower().endswith(".npy"):
        refuse_zarr_options(options, "a .npy file")
        return NpyDestination(require_folder(result_store))
    if ending in _FILE_ENDINGS.split():
        log.warning(
            "%s will be a zarr folder, despite its ending: for a single file, end it in .npy",
            result_store.name,
        )
    return ZarrDestination(result_store, options.compressor, options.zarr_format)


def require_folder(result_store: ResultStore) -> Folder:
    """Refuse a bucket for a result that is a single file, since that could not be published by renaming."""
    if not isinstance(result_store, Folder):
        raise InputError(f"{result_store.name} is on an object store, where only zarr is written")
    return result_store


def refuse_zarr_options(options: Options, kind_of_result: str) -> None:
    """Refuse options that only a zarr result can honour. `kind_of_result` says what this one is instead."""
    for name in ("chunks", "compressor", "zarr_format"):
        if getattr(options, name) != getattr(Options, name):
            raise InputError(f"{name} is for a zarr result, and this one is {kind_of_result}: leave it out")


def _memory_destination(out: Any, options: Options) -> Destination:
    """Return the destination that fills the caller's array or tensor, or makes new arrays for None."""
    # These are imported late, so that `info` and `open_result` need no torch.
    import torch

    from blockmm.store.memory import MemoryDestination

    if out is None:
        return MemoryDestination()
    if not isinstance(out, np.ndarray | torch.Tensor):
        raise InputError(
            f"out is a {type(out).__name__}: give a path, a URL, a NumPy array or a torch tensor"
        )
    is_writable = not out.requires_grad if isinstance(out, torch.Tensor) else out.flags.writeable
    if not is_writable:
        raise InputError("out is read-only, or requires gradients: give one that may be written")
    dtype = parse_dtype(out.dtype)
    if options.dtype and options.dtype != dtype:
        raise InputError(f"out holds {dtype}, and dtype is {options.dtype}: leave dtype out")
    return MemoryDestination(out, dtype)
