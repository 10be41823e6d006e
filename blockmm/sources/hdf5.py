"""HDF5, and the formats built on it: NetCDF-4 and MATLAB v7.3."""

import os
import sys
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.dtypes import Array, DType, native_numeric
from blockmm.errors import InputError, log, optional_package, quoted, storage_errors
from blockmm.geometry import Box
from blockmm.planning.storage import Storage
from blockmm.sources import packed
from blockmm.sources.base import Fingerprint
from blockmm.sources.files import MemberSource, open_stretch
from blockmm.sources.matrix import Matrix
from blockmm.sources.request import Request, member_name, sparse_refusal
from blockmm.sources.sliced import open_sliced

_MAGIC = b"\x89HDF\r\n\x1a\n"
# The signature may follow a user block, as it does in MATLAB's files.
_MAGIC_OFFSETS = (0, 512, 1024, 2048, 4096, 8192)
_MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical")


class DatasetSource(MemberSource):
    """A dataset that takes the HDF5 library to read: chunked, compact, virtual or of an unusual type."""

    def __init__(self, dataset: Any, name: str, shape: tuple[int, int], dtype: DType) -> None:
        super().__init__(Path(dataset.file.filename), dataset.name)
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(dtype, name)
        self.storage = _storage(dataset)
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
        dense = into if into.flags.c_contiguous else np.empty(box.shape, self.dtype)
        # Seen with the dataset's own field names, which is how HDF5 matches the parts of a complex number.
        target = dense.view(dataset.dtype.newbyteorder("="))
        dataset.read_direct(target if dataset.ndim == 2 else target[0], box.slices[-dataset.ndim :])
        if dense is not into:
            into[...] = dense

    def fingerprint(self) -> Fingerprint | None:
        return None if self._parts else super().fingerprint()

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return (self._path, *self._parts)


def recognizes(path: Path, head: bytes) -> bool:
    return any(head.startswith(_MAGIC, offset) for offset in _MAGIC_OFFSETS)


def open_file(path: Path, request: Request) -> Matrix:
    with _open(path) as file:
        dataset, name = _choose(file, quoted(path), request)
        matrix = _open_stored(dataset, name, request)
        if "MATLAB_class" in dataset.attrs:
            return matrix.T
        return packed.unpacked(matrix, dataset.attrs)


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
    if packed.is_scaled(dataset.attrs):
        log.warning("%s is packed, and is used as stored: give 'path:name' to have it unpacked", name)
    if _can_reopen(dataset):
        return _open_stored(dataset, name, request)
    _require_filters(dataset, name)
    identity: Hashable = (dataset.id.fileno, hash(dataset))
    return open_sliced(dataset, name, _storage(dataset), identity)


def _open(path: Path) -> Any:
    h5py = optional_package("h5py", purpose=f"reading {quoted(path)}", install="'blockmm[hdf5]'")
    try:
        # Network file systems often have no locks. A chunk cache would only add to the memory held.
        return h5py.File(path, "r", locking=False, rdcc_nbytes=1 << 20)
    except OSError:
        # HDF5 insists on the setting with which this process may have the file open already.
        return h5py.File(path, "r")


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
    if not _is_dataset(node) or node.shape is None or node.dtype.kind in "OSU":
        return None
    if kind := _text(node, "MATLAB_class"):
        is_numeric = kind.startswith(_MATLAB_NUMBERS) and "MATLAB_empty" not in node.attrs
        return tuple(node.shape[::-1]) if is_numeric else None
    return tuple(node.shape)


def _choose(group: Any, container: str, request: Request) -> tuple[Any, str]:
    shapes: dict[str, tuple[int, ...]] = {}

    def note(key: str, node: Any) -> None:
        if not key.startswith(("#refs#", "#subsystem#")) and (shape := _shape(node)) is not None:
            shapes[key] = shape

    # Asking by name follows links, which a walk does not, and spares a walk through a large file.
    if request.key and (node := group.get(request.key)) is not None:
        note(request.key, node)
    if not shapes:
        group.visititems(note)
    key = request.choose(container, shapes)
    if _is_sparse(group[key]):
        raise sparse_refusal(member_name(container, key))
    return group[key], member_name(container, key)


def _open_stored(dataset: Any, name: str, request: Request) -> Matrix:
    stored, shape = request.type_of(dataset.dtype), tuple(dataset.shape or ())
    if stored.names == ("real", "imag") and stored[0].kind == "f" and stored[0].itemsize in (4, 8):
        as_complex = np.dtype(f"{stored[0].byteorder}c{2 * stored[0].itemsize}")
        if stored == np.dtype([("real", stored[0]), ("imag", stored[0])]):
            stored = as_complex
    native_numeric(stored, name)
    # h5py marks enumerations and the like on the type, which would otherwise travel on into results.
    stored = stored if stored.metadata is None else np.dtype(stored.str)
    if (offset := _plain_offset(dataset)) is not None:
        return open_stretch(Path(dataset.file.filename), name, shape, stored, offset)
    _require_filters(dataset, name)
    return Matrix.stored(name, shape, "C", lambda sides: DatasetSource(dataset, name, sides, stored))


def _plain_offset(dataset: Any) -> int | None:
    """Where the dataset lies in its file, if it lies there exactly as NumPy would hold it."""
    if dataset.chunks or dataset.is_virtual or dataset.external or not dataset.size:
        return None
    as_numpy_has_it = sys.modules["h5py"].h5t.py_create(dataset.dtype, logical=True)
    if dataset.id.get_storage_size() != dataset.nbytes or dataset.id.get_type() != as_numpy_has_it:
        return None
    offset: int | None = dataset.id.get_offset()
    return offset


def _storage(dataset: Any) -> Storage:
    size = dataset.dtype.itemsize
    if not dataset.chunks:
        return Storage("file", scratch_per_entry=size)
    # A dense copy of the box, and a chunk before and after a filter, whose buffer grows by doubling.
    rows, columns = (1, *dataset.chunks)[-2:]
    return Storage("chunks", (rows, columns), 4 * size)


def _require_filters(dataset: Any, name: str) -> None:
    settings = dataset.id.get_create_plist()
    is_available = sys.modules["h5py"].h5z.filter_avail
    for code in (settings.get_filter(index)[0] for index in range(settings.get_nfilters())):
        if not is_available(code):
            optional_package("hdf5plugin", purpose=f"{name}, with HDF5 filter {code},", install="hdf5plugin")
        if not is_available(code):
            raise InputError(f"{name} needs HDF5 filter {code}: put its plugin on HDF5_PLUGIN_PATH")


def _other_files(dataset: Any, name: str) -> tuple[Path, ...]:
    """The files that a virtual or external dataset draws on. HDF5 reads a missing one as fill values."""
    own = Path(dataset.file.filename).absolute()
    if not dataset.is_virtual:
        return tuple(Path(part).absolute() for part, _, _ in dataset.external or ())
    found = []
    for part in sorted({source.file_name for source in dataset.virtual_sources()}):
        places = [own] if part == "." else [own.parent / part, Path(part), own.parent / Path(part).name]
        if (place := next((place for place in places if place.exists()), None)) is None:
            raise InputError(f"{name} is a virtual dataset, and its part {quoted(part)} is missing")
        found.append(place.absolute())
    return tuple(found)
