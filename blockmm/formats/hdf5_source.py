"""Read an HDF5 dataset through h5py, which opens the file anew for each read.

A virtual dataset is assembled from parts of other datasets, and an external one keeps its bytes in raw files.
"""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, optional_package, quoted, storage_errors
from blockmm.formats.files import MemberSource
from blockmm.formats.flattening import flat_chunk, read_flat
from blockmm.matrix.source import Fingerprint
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, native_numeric
from blockmm.util.geometry import Box

_MAX_VIRTUAL_DEPTH = 16  # virtual datasets may draw on each other, and even form a loop
_CHUNK_CACHE_BYTES = 1 << 20  # a larger cache would only add to the memory held


class DatasetSource(MemberSource):
    """A dataset that takes the HDF5 library to read: chunked, compact, virtual or of an unusual type."""

    def __init__(
        self,
        dataset: Any,
        name: str,
        shape: tuple[int, int],
        dtype: DType,
        array_shape: tuple[int, ...],
        is_reversed: bool,
    ) -> None:
        """Describe `dataset` as a matrix of `shape`, into which an array of `array_shape` is flattened.

        That array may differ from the stored dataset in two ways. In NetCDF it may be longer, and end in fill
        values. In MATLAB its axes are in the opposite order, which `is_reversed` says.
        """
        super().__init__(Path(dataset.file.filename), key_in_own_file(dataset))
        self._array_shape = array_shape
        self._is_reversed = is_reversed
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(dtype, name)
        self.layout = storage_layout(dataset, is_reversed)
        self._other_files = _other_files(dataset, name)

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        with storage_errors(f"read {self.name}"):
            try:
                with open_hdf5(self._path) as file:
                    self._read_from(file[self._key], box, into)
            finally:
                self._require_unchanged()

    def _read_from(self, dataset: Any, box: Box, into: Array) -> None:
        """Read a box from the open dataset, straight into `into` where that is possible."""
        require_filters(dataset, self.name)
        if dataset.ndim > 2 or dataset.shape != self._array_shape:
            into[...] = read_flat(partial(self._read_padded, dataset), self._array_shape, box).view(
                self.dtype
            )
            return
        dense = into if into.flags.c_contiguous else np.empty(box.shape, self.dtype)
        # HDF5 matches the parts of a complex number by their field names, so use the dataset's own type.
        target = dense.view(dataset.dtype.newbyteorder("="))
        # A vector is the matrix's one row, so it takes only the slice of columns.
        dataset.read_direct(target if dataset.ndim == 2 else target[0], box.slices[-dataset.ndim :])
        if dense is not into:
            into[...] = dense

    def _read_padded(self, dataset: Any, slices: tuple[slice, ...]) -> Array:
        """Slice the array that is meant, with fill values wherever the stored dataset is shorter."""
        slices += (slice(None),) * (dataset.ndim - len(slices))
        values = dataset[slices[::-1]].T if self._is_reversed else dataset[slices]
        shape = [len(range(side)[part]) for side, part in zip(self._array_shape, slices, strict=True)]
        padded = np.full(shape, dataset.fillvalue, dataset.dtype.newbyteorder("="))
        padded[tuple(map(slice, values.shape))] = values
        return padded

    def fingerprint(self) -> Fingerprint | None:
        # Changes to the other files of a virtual or external dataset would go unseen.
        return None if self._other_files else super().fingerprint()

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return (self._path, *self._other_files)


def open_hdf5(path: Path) -> Any:
    """Open a file for reading with h5py."""
    h5py = optional_package("h5py", purpose=f"reading {quoted(path)}", install="'blockmm[hdf5]'")
    # What this process has written may still be in HDF5's buffers.
    for other in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(OSError, ValueError):
            if other.get_intent() & h5py.h5f.ACC_RDWR and os.path.samefile(other.name, path):
                h5py.h5f.flush(other)
    try:
        return h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
    except BlockingIOError as error:
        raise InputError(
            f"{quoted(path)} is being written by another process: wait until that closes it"
        ) from error
    except OSError:
        # Network file systems often have no locks, or this process has the file open without one.
        return h5py.File(path, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES)


def key_in_own_file(dataset: Any) -> str:
    """Return a dataset's path within the file that holds it.

    Its `name` is the path by which it was reached, which may have led through a link from another file.
    """
    file = dataset.file
    if file.get(dataset.name) == dataset:
        return str(dataset.name)
    return "/" + str(file.visititems(lambda key, node: key if node == dataset else None))


def is_dataset(node: Any) -> bool:
    return isinstance(node, sys.modules["h5py"].Dataset)


def storage_layout(dataset: Any, is_reversed: bool = False) -> StorageLayout:
    """Tell the planner in which units the dataset is read, and how much memory reading takes."""
    itemsize = dataset.dtype.itemsize
    if not dataset.chunks and dataset.ndim < 3:
        return StorageLayout("file", scratch_per_entry=itemsize)
    chunks = dataset.chunks or (1,) * dataset.ndim
    shape = dataset.shape
    if is_reversed:
        chunks, shape = chunks[::-1], shape[::-1]
    # Reading holds a dense copy of the box, and a chunk before and after a filter, whose buffer grows by
    # doubling.
    return StorageLayout("chunks", flat_chunk(chunks, shape), scratch_per_entry=4 * itemsize)


def require_filters(dataset: Any, name: str) -> None:
    """Make sure that HDF5 can decompress the dataset. Importing hdf5plugin registers more filters with it."""
    settings = dataset.id.get_create_plist()
    is_available = sys.modules["h5py"].h5z.filter_avail
    for code in (settings.get_filter(index)[0] for index in range(settings.get_nfilters())):
        if not is_available(code):
            optional_package("hdf5plugin", purpose=f"{name}, with HDF5 filter {code},", install="hdf5plugin")
        if not is_available(code):
            raise InputError(f"{name} needs HDF5 filter {code}: put its plugin on HDF5_PLUGIN_PATH")


def _other_files(dataset: Any, name: str, depth: int = 0) -> tuple[Path, ...]:
    """Return the files that an external or a virtual dataset draws on, after checking that they are whole.

    HDF5 itself would silently read whatever they lack as fill values.
    """
    return tuple(dict.fromkeys(_external_files(dataset, name) + _virtual_files(dataset, name, depth)))


def _external_files(dataset: Any, name: str) -> list[Path]:
    """Return the raw files in which an external dataset keeps its bytes, one stretch after another."""
    files = []
    bytes_left = dataset.nbytes
    for filename, offset, size in dataset.external or ():
        path = Path(filename)
        needed = min(size, bytes_left)
        bytes_left -= needed
        if needed and (not path.is_file() or path.stat().st_size < offset + needed):
            raise InputError(f"{name} is stored in {quoted(filename)}, which is missing or too short")
        files.append(path.absolute())
    return files


def _virtual_files(dataset: Any, name: str, depth: int) -> list[Path]:
    """Return the HDF5 files of a virtual dataset's parts, and any that those draw on in turn."""
    if not dataset.is_virtual:
        return []
    own_path = Path(dataset.file.filename).absolute()
    files = []
    for part in dataset.virtual_sources():
        subject = f"{name} is a virtual dataset, and its part {quoted(part.file_name)}"
        path = _find_part(own_path, part.file_name)
        if path is None:
            raise InputError(f"{subject} is missing")
        with open_hdf5(path) as file:
            inner = file.get(part.dset_name)
            if depth > _MAX_VIRTUAL_DEPTH or not is_dataset(inner) or not _covers(inner, part):
                raise InputError(f"{subject} lacks all or some of {quoted(part.dset_name)}")
            require_filters(inner, name)
            files += [path.absolute(), *_other_files(inner, name, depth + 1)]
    return files


def _find_part(own_path: Path, filename: str) -> Path | None:
    """Look for a virtual dataset's part beside its file and in the working folder. "." is the file itself."""
    folder = own_path.parent
    places = (
        [own_path] if filename == "." else [folder / filename, Path(filename), folder / Path(filename).name]
    )
    return next((place for place in places if place.exists()), None)


def _covers(dataset: Any, part: Any) -> bool:
    """Tell whether `dataset` has all the entries that a virtual dataset's `part` takes from it.

    `part.src_space` is the selection within `dataset`, whose bounds are its first and last indices.
    `part.vspace` is where those entries go in the virtual dataset. Its count is compared too, since a part
    may record no shape for its source.
    """
    try:
        bounds = part.src_space.get_select_bounds() if part.src_space.shape else None
        is_in_bounds = not bounds or all(
            last < side for last, side in zip(bounds[1], dataset.shape, strict=False)
        )
        return is_in_bounds and bool(dataset.size >= part.vspace.get_select_npoints())
    except (RuntimeError, ValueError):
        return True  # An unlimited selection has no bounds, and is as long as its source.
