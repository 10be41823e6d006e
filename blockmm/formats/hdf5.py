"""HDF5, and the formats built on it: NetCDF-4 and MATLAB v7.3."""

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
from blockmm.formats.files import MemberSource, open_stretch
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
_DEEPEST_NESTING = 16  # of virtual datasets, which may form a loop
_MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical")


class DatasetSource(MemberSource):
    """A dataset that takes the HDF5 library to read: chunked, compact, virtual or of an unusual type."""

    def __init__(
        self,
        dataset: Any,
        name: str,
        shape: tuple[int, int],
        dtype: DType,
        axes: tuple[int, ...],
        is_reversed: bool,
    ) -> None:
        """`axes` are those of the array that is meant, of which MATLAB's dataset `is_reversed`."""
        super().__init__(Path(dataset.file.filename), _own_name(dataset))
        self._axes, self._is_reversed = axes, is_reversed
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(dtype, name)
        self.layout = _storage(dataset, is_reversed)
        self._parts = _other_files(dataset, name)

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        with storage_errors(f"read {self.name}"):
            try:
                with _open(self._path) as file:
                    self._read_from(file[self._key], box, into)
            finally:
                self._require_unchanged()

    def _read_from(self, dataset: Any, box: Box, into: Array) -> None:
        _require_filters(dataset, self.name)
        if dataset.ndim > 2 or dataset.shape != self._axes:
            into[...] = read_flat(partial(self._take, dataset), self._axes, box).view(self.dtype)
            return
        dense = into if into.flags.c_contiguous else np.empty(box.shape, self.dtype)
        # Seen with the dataset's own field names, which is how HDF5 matches the parts of a complex number.
        target = dense.view(dataset.dtype.newbyteorder("="))
        dataset.read_direct(target if dataset.ndim == 2 else target[0], box.slices[-dataset.ndim :])
        if dense is not into:
            into[...] = dense

    def _take(self, dataset: Any, slices: tuple[slice, ...]) -> Array:
        slices = (*slices, *[slice(None)] * (dataset.ndim - len(slices)))
        values = dataset[slices[::-1]].T if self._is_reversed else dataset[slices]
        shape = [len(range(side)[part]) for side, part in zip(self._axes, slices, strict=True)]
        padded = np.full(shape, dataset.fillvalue, dataset.dtype.newbyteorder("="))
        padded[tuple(map(slice, values.shape))] = values
        return padded

    def fingerprint(self) -> Fingerprint | None:
        return None if self._parts else super().fingerprint()

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return (self._path, *self._parts)


def recognizes(path: Path, head: bytes) -> bool:
    """The signature may follow a user block, as in MATLAB's files, of any power of two from 512 bytes."""
    with path.open("rb", buffering=0) as file:
        for offset in (0, *(1 << bits for bits in range(9, path.stat().st_size.bit_length()))):
            file.seek(offset)
            if file.read(len(_MAGIC)) == _MAGIC:
                return True
    return False


def open_file(path: Path, request: Request) -> Matrix:
    with _open(path) as file:
        dataset, name = _choose(file, quoted(path), request)
        if "MATLAB_class" in dataset.attrs:
            is_matrix = dataset.ndim < 3
            matrix = _open_stored(
                dataset, name, request, dataset.shape[:: 1 if is_matrix else -1], not is_matrix
            )
            return matrix.T if is_matrix else matrix
        matrix = _open_stored(dataset, name, request, shape := netcdf.full_shape(dataset))
        matrix = matrix.labelled(
            *(_labels(netcdf.scale_of(dataset, axis), side) for axis, side in enumerate(shape))
        )
        return conventions.decoded(matrix, dataset.attrs, netcdf.default_fill(dataset))


def _labels(scale: Any, side: int) -> Labels:
    """A scale may also be the edges of bins, or a grid, and then it names no line."""
    if scale is None:
        return Labels()
    dimension = scale.name.rpartition("/")[2]
    if netcdf.is_only_a_dimension(scale):
        return Labels(None, dimension)
    is_plain = scale.dtype.kind in "biuf" or sys.modules["h5py"].check_string_dtype(scale.dtype)
    if not is_plain or (scale.shape[:1] if _is_characters(scale) else scale.shape) != (side,):
        return Labels()
    return Labels(partial(_coordinate, Path(scale.file.filename).absolute(), scale.name), dimension)


def _is_characters(dataset: Any) -> bool:
    """Classic NetCDF has no strings, and stores each as a row of characters."""
    return bool(dataset.ndim == 2 and dataset.dtype == "S1")


def _coordinate(path: Path, key: str) -> Array:
    with storage_errors(f"read {member_name(quoted(path), key)}"), _open(path) as file:
        dataset = file[key]
        if _is_characters(dataset):
            return np.array([b"".join(row) for row in dataset[...].tolist()], bytes)
        values = (dataset.asstr(errors="replace") if dataset.dtype.kind in "OS" else dataset)[...]
        packing = {name: dataset.attrs[name] for name in conventions.PACKING if name in dataset.attrs}
        return conventions.coordinate(
            values, packing | {name: _text(dataset, name) for name in ("units", "calendar")}
        )


def open_object(node: Any, request: Request) -> Matrix:
    """An h5py dataset, or one of a group. It has the shape and values that slicing it gives."""
    if not node.id.valid:
        raise InputError("the h5py object's file is closed: keep it open, or give 'path:name' instead")
    name = quoted(node.file.filename)
    if _is_dataset(node):
        dataset, name = node, member_name(name, node.name or "")
        request.require_no_key(name)
    else:
        dataset, name = _choose(node, name, request)
    if conventions.is_scaled(dataset.attrs):
        log.warning("%s is packed, and is used as stored: give 'path:name' to have it unpacked", name)
    if _can_reopen(dataset):
        return _open_stored(dataset, name, request, tuple(dataset.shape or ()))
    _require_filters(dataset, name)
    identity: Hashable = (dataset.id.fileno, hash(dataset))
    return open_sliced(dataset, name, _storage(dataset), identity)


def _open(path: Path) -> Any:
    h5py = optional_package("h5py", purpose=f"reading {quoted(path)}", install="'blockmm[hdf5]'")
    # What this process has written may still be in HDF5's buffers.
    for other in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(OSError, ValueError):
            if other.get_intent() & h5py.h5f.ACC_RDWR and os.path.samefile(other.name, path):
                h5py.h5f.flush(other)
    try:
        # A larger chunk cache would only add to the memory held.
        return h5py.File(path, "r", rdcc_nbytes=1 << 20)
    except BlockingIOError as error:
        raise InputError(
            f"{quoted(path)} is being written by another process: wait until that closes it"
        ) from error
    except OSError:
        # Network file systems often have no locks, or this process has the file open without one.
        return h5py.File(path, "r", locking=False, rdcc_nbytes=1 << 20)


def _own_name(dataset: Any) -> str:
    """Within its own file. Its `name` is the way by which it was reached, which may lead through others."""
    file = dataset.file
    if file.get(dataset.name) == dataset:
        return str(dataset.name)
    return "/" + str(file.visititems(lambda key, node: key if node == dataset else None))


def _can_reopen(dataset: Any) -> bool:
    """Whether its file's name leads to the same content, and will go on doing so."""
    file = dataset.file
    with suppress(OSError):
        if file.driver == "sec2" and file.mode == "r" and dataset.name:
            return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))
    return False


def _is_dataset(node: Any) -> bool:
    return isinstance(node, sys.modules["h5py"].Dataset)


def _text(node: Any, attribute: str) -> str:
    value = node.attrs.get(attribute, "")
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _is_sparse(node: Any) -> bool:
    return "MATLAB_sparse" in node.attrs or _text(node, "encoding-type") in ("csr_matrix", "csc_matrix")


def _shape(node: Any) -> tuple[int, ...] | None:
    """As a list of the file's arrays gives it. None for what is not an array of numbers."""
    if _is_sparse(node):
        if "jc" in node:
            return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        return tuple(int(side) for side in node.attrs["shape"])
    if (
        not _is_dataset(node)
        or node.shape is None
        or node.dtype.kind in "OSU"
        or netcdf.is_only_a_dimension(node)
    ):
        return None
    if kind := _text(node, "MATLAB_class"):
        is_numeric = kind.startswith(_MATLAB_NUMBERS) and "MATLAB_empty" not in node.attrs
        return tuple(node.shape[::-1]) if is_numeric else None
    return tuple(node.shape)


def _choose(group: Any, container: str, request: Request) -> tuple[Any, str]:
    shapes: dict[str, tuple[int, ...]] = {}
    nodes: dict[str, str] = {}

    def note(key: str, node: Any) -> None:
        if not key.startswith(("#refs#", "#subsystem#")) and (shape := _shape(node)) is not None:
            shapes[netcdf.plain_name(key)], nodes[netcdf.plain_name(key)] = shape, key

    # Asking by name follows links, which a walk does not, and spares a walk through a large file.
    for key in (request.key, netcdf.stored_name(request.key)) if request.key else ():
        if (node := group.get(key)) is not None:
            note(key, node)
    if not shapes:
        group.visititems(note)
    key = replace(request, key=request.key and netcdf.plain_name(request.key)).choose(container, shapes)
    node = group[nodes[key]]
    if _is_sparse(node):
        raise sparse_refusal(member_name(container, key))
    if (
        request.key is None
        and "pandas_type" in node.parent.attrs
        and node.parent.attrs.get("nblocks", 1) != 1
    ):
        raise InputError(
            f"{container} holds a pandas frame whose columns are stored apart, by type: "
            "pass pandas.read_hdf(path), or store that with to_parquet"
        )
    return node, member_name(container, key)


def _open_stored(
    dataset: Any, name: str, request: Request, shape: tuple[int, ...], is_reversed: bool = False
) -> Matrix:
    stored = request.type_of(dataset.dtype)
    if stored.names == ("real", "imag") and stored[0].kind == "f" and stored[0].itemsize in (4, 8):
        as_complex = np.dtype(f"{stored[0].byteorder}c{2 * stored[0].itemsize}")
        if stored == np.dtype([("real", stored[0]), ("imag", stored[0])]):
            stored = as_complex
    native_numeric(stored, name)
    # h5py marks enumerations and the like on the type, which would otherwise travel on into results.
    stored = stored if stored.metadata is None else np.dtype(stored.str)
    if (offset := _plain_offset(dataset)) is not None:
        return open_stretch(
            Path(dataset.file.filename), name, shape, stored, offset, "F" if is_reversed else "C"
        )
    _require_filters(dataset, name)
    return Matrix.stored(
        name, shape, "C", lambda sides: DatasetSource(dataset, name, sides, stored, shape, is_reversed)
    )


def _plain_offset(dataset: Any) -> int | None:
    """Where the dataset lies in its file, if it lies there exactly as NumPy would hold it."""
    if dataset.chunks or dataset.is_virtual or dataset.external or not dataset.size:
        return None
    as_numpy_has_it = sys.modules["h5py"].h5t.py_create(dataset.dtype, logical=True)
    if dataset.id.get_storage_size() != dataset.nbytes or dataset.id.get_type() != as_numpy_has_it:
        return None
    offset: int | None = dataset.id.get_offset()
    return offset


def _storage(dataset: Any, is_reversed: bool = False) -> StorageLayout:
    size, step = dataset.dtype.itemsize, -1 if is_reversed else 1
    if not dataset.chunks and dataset.ndim < 3:
        return StorageLayout("file", scratch_per_entry=size)
    # A dense copy of the box, and a chunk before and after a filter, whose buffer grows by doubling.
    chunks = dataset.chunks or (1,) * dataset.ndim
    return StorageLayout("chunks", flat_chunk(chunks[::step], dataset.shape[::step]), 4 * size)


def _require_filters(dataset: Any, name: str) -> None:
    settings = dataset.id.get_create_plist()
    is_available = sys.modules["h5py"].h5z.filter_avail
    for code in (settings.get_filter(index)[0] for index in range(settings.get_nfilters())):
        if not is_available(code):
            optional_package("hdf5plugin", purpose=f"{name}, with HDF5 filter {code},", install="hdf5plugin")
        if not is_available(code):
            raise InputError(f"{name} needs HDF5 filter {code}: put its plugin on HDF5_PLUGIN_PATH")


def _other_files(dataset: Any, name: str, depth: int = 0) -> tuple[Path, ...]:
    """The files that a virtual or external dataset draws on. HDF5 reads what they lack as fill values."""
    own, left = Path(dataset.file.filename).absolute(), dataset.nbytes
    found = []
    for part, offset, size in dataset.external or ():
        needed, left = min(size, left), left - min(size, left)
        if needed and (not Path(part).is_file() or Path(part).stat().st_size < offset + needed):
            raise InputError(f"{name} is stored in {quoted(part)}, which is missing or too short")
        found.append(Path(part).absolute())
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        part, fault = (
            source.file_name,
            f"{name} is a virtual dataset, and its part {quoted(source.file_name)}",
        )
        places = [own] if part == "." else [own.parent / part, Path(part), own.parent / Path(part).name]
        if (place := next((place for place in places if place.exists()), None)) is None:
            raise InputError(f"{fault} is missing")
        with _open(place) as file:
            inner = file.get(source.dset_name)
            if depth > _DEEPEST_NESTING or not _is_dataset(inner) or not _covers(inner, source):
                raise InputError(f"{fault} lacks all or some of {quoted(source.dset_name)}")
            _require_filters(inner, name)
            found += [place.absolute(), *_other_files(inner, name, depth + 1)]
    return tuple(dict.fromkeys(found))


def _covers(dataset: Any, source: Any) -> bool:
    try:
        bounds = source.src_space.get_select_bounds() if source.src_space.shape else None
        has_room = not bounds or all(
            last < side for last, side in zip(bounds[1], dataset.shape, strict=False)
        )
        return has_room and bool(dataset.size >= source.vspace.get_select_npoints())
    except (RuntimeError, ValueError):
        return True  # An unlimited selection is as long as its source.
