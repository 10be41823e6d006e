"""Read a Dask array by computing one slice at a time, or have a cluster store it for its workers to read."""

import math
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, storage_errors
from blockmm.formats.request import Request, sparse_refusal
from blockmm.formats.sliced import copy_slice
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.capabilities import Foreign
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, native_numeric
from blockmm.util.geometry import Box
from blockmm.util.turns import callers_code

_NAME = "the dask array"


class DaskSource(Foreign):
    """A two-dimensional Dask array. Each read computes the chunks that it touches, and keeps none."""

    def __init__(self, array: Any) -> None:
        self.name = _NAME
        self.array = array
        self.shape = (int(array.shape[0]), int(array.shape[1]))
        self.dtype = native_numeric(array.dtype, _NAME)
        rows, columns = (max(1, int(side)) for side in array.chunksize)
        # A read holds a chunk, what that was computed from, and the joined slice. A deeper graph takes more.
        self.layout = StorageLayout("chunks", (rows, columns), 3 * self.dtype.itemsize)
        distributed = sys.modules.get("distributed")
        self._is_on_cluster = bool(distributed and distributed.futures_of(array))

    def header(self) -> Source:
        """Return a stand-in with this shape, type and layout but no graph, which is cheap to send."""
        header = DescribedSource(self.name, self.shape, self.dtype)
        header.layout = self.layout
        return header

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        # blockmm's reader threads already work in parallel, so Dask computes on the calling thread. Only
        # chunks that a cluster holds need that cluster's scheduler.
        options = {} if self._is_on_cluster else {"scheduler": "synchronous"}
        # The graph may itself call blockmm, and `callers_code` keeps that call from waiting for this run.
        with storage_errors(f"compute {self.name}"), callers_code():
            copy_slice(self.array[box.slices].compute(**options), into, self.name)

    @property
    def identity(self) -> Hashable:
        return "dask", self.array.name

    @property
    def foreign_objects(self) -> list[object]:
        return [self.array.dask]

    def fingerprint(self) -> Fingerprint | None:
        return None


def open_object(array: Any, request: Request) -> Matrix:
    """Open a dense Dask array of known shape, without computing any of it."""
    request.require_no_key(_NAME)
    if any(math.isnan(side) for side in array.shape):
        raise InputError(f"{_NAME} has chunks of unknown size: call .compute_chunk_sizes() on it first")
    # `_meta` is an empty array of the chunks' class, and only sparse arrays count their nonzeros in `nnz`.
    if hasattr(array._meta, "nnz"):
        raise sparse_refusal(_NAME)
    if isinstance(array._meta, np.ma.MaskedArray):
        raise InputError(f"{_NAME} is masked: fill it first with dask.array.ma.filled")
    return stored_array(_NAME, array.shape, "C", lambda sides: DaskSource(array.reshape(sides)))


def store_dask(source: DaskSource, location: Path | str, client: Any) -> Source:
    """Have a cluster write the array as zarr, and return the source that reads it back."""
    import dask.array
    import zarr

    from blockmm.formats.zarr_source import ZarrSource, open_store

    chunks = source.layout.chunk
    with storage_errors(f"store {source.name} beside the result"):
        store = open_store(location, read_only=False)
        array: Any = zarr.create_array(
            store, shape=source.shape, chunks=chunks, dtype=source.dtype, compressors=None, overwrite=True
        )
        dask.array.store(source.array.rechunk(chunks), array, lock=False, scheduler=client.get)
    return ZarrSource(array, source.name, source.shape, by_column=False, location=location)
