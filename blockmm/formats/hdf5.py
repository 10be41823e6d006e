"""Open datasets in HDF5 files, including NetCDF-4 and MATLAB v7.3, which are built on HDF5.

A dataset that lies in its file as NumPy would hold it is read by offset, without the HDF5 library. Any other
is read through h5py, which opens the file anew for each read.

A dimension scale is a dataset that is attached to an axis of another, and holds its coordinates. A virtual
dataset is assembled from parts of other datasets, and an external one keeps its bytes in raw files.
"""

import os
import sys
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, log, optional_package, quoted, storage_errors
from blockmm.formats import conventions, netcdf
from blockmm.formats.files import MemberSource, open_raw
from blockmm.formats.flattening import flat_chunk, read_flat
from blockmm.formats.request import Request, member_name, sparse_refusal
from blockmm.formats.sliced import open_sliced
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, native_numeric
from blockmm.util.geometry import Box

_MAGIC = b"\x89HDF\r\n\x1a\n"
_MAX_VIRTUAL_DEPTH = 16  # virtual datasets may draw on each other, and even form a loop
_CHUNK_CACHE_BYTES = 1 << 20  # a larger cache would only add to the memory held
_MATLAB_NUMERIC_CLASSES = ("double", "single", "int", "uint", "logical")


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
        super().__init__(Path(dataset.file.filename), _key_in_own_file(dataset))
        self._array_shape = array_shape
        self._is_reversed = is_reversed
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(dtype, name)
        self.layout = _storage_layout(dataset, is_reversed)
        self._other_files = _other_files(dataset, name)

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        with storage_errors(f"read {self.name}"):
            try:
                with _open_hdf5(self._path) as file:
                    self._read_from(file[self._key], box, into)
            finally:
                self._require_unchanged()

    def _read_from(self, dataset: Any, box: Box, into: Array) -> None:
        """Read a box from the open dataset, straight into `into` where that is possible."""
        _require_filters(dataset, self.name)
        if dataset.ndim > 2 or dataset.shape != self._array_shape:
            into[...] = read_flat(partial(self._read_padded, dataset), self._array_shape, box).view(
                self.dtype
            )
            return
        dense = into if into.flags.c_contiguous else np.empty(box.shape, self.dtype)
        # HDF5 matches the parts of a complex number by their field names, so use the dataset's own type.
        target = dense.view(dataset.dtype.newbyteorder("="))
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


def recognizes(path: Path, head: bytes) -> bool:
    """Look for the signature at 0, 512, 1024, 2048 and so on. It may follow a user block, as in MATLAB."""
    with path.open("rb", buffering=0) as file:
        for offset in (0, *(1 << bits for bits in range(9, path.stat().st_size.bit_length()))):
            file.seek(offset)
            if file.read(len(_MAGIC)) == _MAGIC:
                return True
    return False


def open_file(path: Path, request: Request) -> Matrix:
    """Open the dataset that `request` means, as MATLAB or NetCDF would show it: labelled and unpacked."""
    with _open_hdf5(path) as file:
        dataset, name = _choose_dataset(file, quoted(path), request)
        if "MATLAB_class" in dataset.attrs:
            # MATLAB stores arrays by column, so the dataset has the axes in the opposite order.
            if dataset.ndim < 3:
                return _open_stored(dataset, name, request, dataset.shape).T
            return _open_stored(dataset, name, request, dataset.shape[::-1], is_reversed=True)
        shape = netcdf.full_shape(dataset)
        matrix = _open_stored(dataset, name, request, shape)
        axis_labels = [_scale_labels(netcdf.scale_of(dataset, axis), side) for axis, side in enumerate(shape)]
        return conventions.decode_matrix(
            matrix.labelled(*axis_labels), dataset.attrs, netcdf.default_fill(dataset)
        )


def _scale_labels(scale: Any, side: int) -> Labels:
    """Return the labels that a dimension scale gives to an axis of length `side`.

    A scale of another shape, such as the edges of bins or a grid, gives none.
    """
    if scale is None:
        return Labels()
    dimension = scale.name.rpartition("/")[2]
    if netcdf.is_only_a_dimension(scale):
        return Labels(None, dimension)
    # Only numbers and strings can be labels.
    is_plain = scale.dtype.kind in "biuf" or sys.modules["h5py"].check_string_dtype(scale.dtype)
    shape = scale.shape[:1] if _is_characters(scale) else scale.shape
    if not is_plain or shape != (side,):
        return Labels()
    return Labels(partial(_read_coordinate, Path(scale.file.filename).absolute(), scale.name), dimension)


def _is_characters(dataset: Any) -> bool:
    """Tell whether a dataset has each string as a row of characters, as classic NetCDF must."""
    return bool(dataset.ndim == 2 and dataset.dtype == "S1")


def _read_coordinate(path: Path, key: str) -> Array:
    """Read a dimension scale's values, with text decoded, packed numbers unpacked and times as dates."""
    with storage_errors(f"read {member_name(quoted(path), key)}"), _open_hdf5(path) as file:
        dataset = file[key]
        if _is_characters(dataset):
            return np.array([b"".join(row) for row in dataset[...].tolist()], bytes)
        values = dataset.asstr(errors="replace")[...] if dataset.dtype.kind in "OS" else dataset[...]
        packing = {name: dataset.attrs[name] for name in conventions.PACKING if name in dataset.attrs}
        time_units = {name: _text_attribute(dataset, name) for name in ("units", "calendar")}
        return conventions.decode_coordinate(values, packing | time_units)


def open_object(node: Any, request: Request) -> Matrix:
    """Open an h5py dataset, or one from a group, with the shape and the values that slicing it would give."""
    if not node.id.valid:
        raise InputError("the h5py object's file is closed: keep it open, or give 'path:name' instead")
    name = quoted(node.file.filename)
    if _is_dataset(node):
        dataset = node
        name = member_name(name, node.name or "")
        request.require_no_key(name)
    else:
        dataset, name = _choose_dataset(node, name, request)
    if conventions.is_scaled(dataset.attrs):
        log.warning("%s is packed, and is used as stored: give 'path:name' to have it unpacked", name)
    # Reading by path needs no open handle. Failing that, the caller's own object is sliced.
    if _can_reopen(dataset):
        return _open_stored(dataset, name, request, tuple(dataset.shape or ()))
    _require_filters(dataset, name)
    identity: Hashable = (dataset.id.fileno, hash(dataset))
    return open_sliced(dataset, name, _storage_layout(dataset), identity)


def _open_hdf5(path: Path) -> Any:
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


def _key_in_own_file(dataset: Any) -> str:
    """Return a dataset's path within the file that holds it.

    Its `name` is the path by which it was reached, which may have led through a link from another file.
    """
    file = dataset.file
    if file.get(dataset.name) == dataset:
        return str(dataset.name)
    return "/" + str(file.visititems(lambda key, node: key if node == dataset else None))


def _can_reopen(dataset: Any) -> bool:
    """Tell whether opening the dataset's file by name would give the same content, now and later."""
    file = dataset.file
    with suppress(OSError):
        # "sec2" is HDF5's driver for an ordinary file on disk.
        if file.driver == "sec2" and file.mode == "r" and dataset.name:
            return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))
    return False


def _is_dataset(node: Any) -> bool:
    return isinstance(node, sys.modules["h5py"].Dataset)


def _text_attribute(node: Any, attribute: str) -> str:
    value = node.attrs.get(attribute, "")
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _is_sparse(node: Any) -> bool:
    """Tell whether a group is a sparse matrix of MATLAB's or of AnnData's."""
    return "MATLAB_sparse" in node.attrs or _text_attribute(node, "encoding-type") in (
        "csr_matrix",
        "csc_matrix",
    )


def _listed_shape(node: Any) -> tuple[int, ...] | None:
    """Return the shape to show in a list of the file's arrays, or None if the node is no array of numbers."""
    if _is_sparse(node):
        if "jc" in node:  # MATLAB's pointers to the start of each column
            return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        return tuple(int(side) for side in node.attrs["shape"])
    if (
        not _is_dataset(node)
        or node.shape is None
        or node.dtype.kind in "OSU"
        or netcdf.is_only_a_dimension(node)
    ):
        return None
    if matlab_class := _text_attribute(node, "MATLAB_class"):
        is_numeric = matlab_class.startswith(_MATLAB_NUMERIC_CLASSES) and "MATLAB_empty" not in node.attrs
        return tuple(node.shape[::-1]) if is_numeric else None
    return tuple(node.shape)


def _choose_dataset(group: Any, container: str, request: Request) -> tuple[Any, str]:
    """Return the dataset that `request` means within a file or a group, and its name for messages."""
    shapes: dict[str, tuple[int, ...]] = {}
    stored_keys: dict[str, str] = {}  # NetCDF stores some variables under another name than the user's

    def add_candidate(stored_key: str, node: Any) -> None:
        # MATLAB keeps the contents of cell arrays and objects in these groups.
        is_internal_to_matlab = stored_key.startswith(("#refs#", "#subsystem#"))
        if not is_internal_to_matlab and (shape := _listed_shape(node)) is not None:
            key = netcdf.plain_name(stored_key)
            shapes[key] = shape
            stored_keys[key] = stored_key

    if request.key:
        # Asking by name follows links, which a walk does not, and spares a walk through a large file.
        for stored_key in (request.key, netcdf.stored_name(request.key)):
            if (node := group.get(stored_key)) is not None:
                add_candidate(stored_key, node)
    if not shapes:
        group.visititems(add_candidate)
    key = replace(request, key=request.key and netcdf.plain_name(request.key)).choose(container, shapes)
    node = group[stored_keys[key]]
    if _is_sparse(node):
        raise sparse_refusal(member_name(container, key))
    if request.key is None and _is_part_of_frame(node):
        raise InputError(
            f"{container} holds a pandas frame whose columns are stored apart, by type: "
            "pass pandas.read_hdf(path), or store that with to_parquet"
        )
    return node, member_name(container, key)


def _is_part_of_frame(dataset: Any) -> bool:
    """Tell whether a dataset has only some columns of a pandas frame, which stores a block for each type."""
    attributes = dataset.parent.attrs
    return bool("pandas_type" in attributes and attributes.get("nblocks", 1) != 1)


def _open_stored(
    dataset: Any, name: str, request: Request, shape: tuple[int, ...], is_reversed: bool = False
) -> Matrix:
    """Open a dataset as an array of `shape`, in a way that does not need its file to stay open.

    `is_reversed` says that `shape` has the dataset's axes in the opposite order, as for MATLAB.
    """
    dtype = _as_complex_if_pairs(request.type_of(dataset.dtype))
    native_numeric(dtype, name)  # refuses a type that cannot be multiplied
    if dtype.metadata is not None:
        # h5py marks enumerations and the like on the type, which would otherwise travel on into results.
        dtype = np.dtype(dtype.str)
    if (offset := _plain_offset(dataset)) is not None:
        order = "F" if is_reversed else "C"
        return open_raw(Path(dataset.file.filename), name, shape, dtype, offset, order)
    _require_filters(dataset, name)
    return Matrix.stored(
        name, shape, "C", lambda sides: DatasetSource(dataset, name, sides, dtype, shape, is_reversed)
    )


def _as_complex_if_pairs(dtype: DType) -> DType:
    """Return the complex type for records of "real" and "imag", as MATLAB writes, and any other as it is."""
    if dtype.names != ("real", "imag"):
        return dtype
    part = dtype[0]
    if part.kind == "f" and part.itemsize in (4, 8) and dtype == np.dtype([("real", part), ("imag", part)]):
        return np.dtype(f"{part.byteorder}c{2 * part.itemsize}")
    return dtype


def _plain_offset(dataset: Any) -> int | None:
    """Return the dataset's offset in its file, if it lies there exactly as NumPy would hold it."""
    if dataset.chunks or dataset.is_virtual or dataset.external or not dataset.size:
        return None
    as_numpy_has_it = sys.modules["h5py"].h5t.py_create(dataset.dtype, logical=True)
    if dataset.id.get_storage_size() != dataset.nbytes or dataset.id.get_type() != as_numpy_has_it:
        return None
    offset: int | None = dataset.id.get_offset()
    return offset


def _storage_layout(dataset: Any, is_reversed: bool = False) -> StorageLayout:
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


def _require_filters(dataset: Any, name: str) -> None:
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
        with _open_hdf5(path) as file:
            inner = file.get(part.dset_name)
            if depth > _MAX_VIRTUAL_DEPTH or not _is_dataset(inner) or not _covers(inner, part):
                raise InputError(f"{subject} lacks all or some of {quoted(part.dset_name)}")
            _require_filters(inner, name)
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
