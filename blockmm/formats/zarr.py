"""zarr 2 and 3, in a folder, on an object store or in any store of zarr's."""

import base64
import hashlib
import json
import os
import struct
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.buffer import cpu
from zarr.storage import FsspecStore, LocalStore

from blockmm.errors import InputError, StorageError, log, quoted, storage_errors
from blockmm.formats import conventions
from blockmm.formats.files import digest
from blockmm.formats.flattening import flat_chunk, read_flat
from blockmm.formats.request import Request, member_name, require_short_index, sparse_refusal
from blockmm.matrix.capabilities import Located
from blockmm.matrix.labels import UNLABELLED, Labels, decoded
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint
from blockmm.planning.layout import StorageLayout
from blockmm.util import remote, system
from blockmm.util.dtypes import Array, native_numeric
from blockmm.util.geometry import Box, ceil_div
from blockmm.util.quiet import ignoring_warnings

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_BYTES_PER_TASK = 4000  # the Python objects with which zarr fetches one chunk
# NumPy copies rows shorter than this at a fraction of its speed.
_NARROW = 64

Location = Path | str


class ZarrSource(Located):
    def __init__(
        self, array: Any, name: str, shape: tuple[int, int], by_column: bool, location: Location | None
    ) -> None:
        """`by_column`: this is the source of the array's transpose. It can be opened anew at `location`."""
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(array.dtype, name)
        rows, columns = flat_chunk(array.chunks, array.shape)
        scratch = (_copies(array) + (2 if array.ndim > 2 else 0)) * self.dtype.itemsize + ceil_div(
            _BYTES_PER_TASK, rows * columns
        )
        self.layout = StorageLayout("chunks", (columns, rows) if by_column else (rows, columns), scratch)
        self._array = array
        self._by_column = by_column
        self._location = location
        self._layout = _layout(array)
        self._format = array.metadata.zarr_format
        self._identity: Hashable = location or (id(array.store), array.path)
        if isinstance(location, Path):
            self._identity = system.file_identity(location), self._layout

    def read(self, box: Box, into: Array) -> None:
        if not box.area:
            return
        if self._by_column:
            box, into = box.T, into.T
        with storage_errors(f"read {self.name}"):
            if self._array is None:
                self._array = self._reopen()
            if self._array.ndim > 2:
                into[...] = read_flat(self._array.__getitem__, self._array.shape, box)
            else:
                target = cpu.NDBuffer.from_numpy_array(into if self._array.ndim == 2 else into[0])
                self._array.get_basic_selection(box.slices[-self._array.ndim :], out=target)
            # The chunks of an array that is gone would read as fill values.
            marker = "zarr.json" if self._format == 3 else ".zarray"
            if isinstance(self._location, Path) and not (self._location / marker).exists():
                raise StorageError(f"{self.name} was moved or deleted while it was being read")

    def _reopen(self) -> Any:
        assert self._location is not None
        array = zarr.open_array(open_store(self._location), mode="r", zarr_format=self._format)
        if _layout(array) != self._layout:
            raise StorageError(f"{self.name} was changed since it was opened: open it again")
        return array

    @property
    def identity(self) -> Hashable:
        return self._identity

    def fingerprint(self) -> Fingerprint | None:
        if self._location is None:
            return None
        with storage_errors(f"read {self.name}"):
            if isinstance(self._location, Path):
                chunks = sorted(_local_chunks(self._location))
                content = _sample(self._location, [key for key, _, _ in chunks])
            elif listing := _remote_chunks(self._location):
                chunks = [(key, size, time) for key, size, time, _ in listing]
                content = digest([tag for *_, tag in listing])
            else:
                return None
            return {
                "metadata": _layout(self._reopen()),
                "size": sum(size for _, size, _ in chunks),
                "chunk sizes": digest([(key, size) for key, size, _ in chunks]),
                "modification time": digest([time for _, _, time in chunks]),
                "content": content,
            }

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return () if self._location is None else (self._location,)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ if self._location is None else self.__dict__ | {"_array": None}


def open_location(location: Location, request: Request) -> Matrix:
    """The array at a folder or URL, or one of the group there."""
    name = quoted(location)
    if isinstance(location, Path):
        location = location.absolute()
        for file in (location / metadata for metadata in _METADATA):
            require_short_index(name, file.stat().st_size if file.exists() else 0)
    # zarr warns of codecs outside its specification and of stray files, neither of which harms a reader.
    with ignoring_warnings():
        array, name = _choose(_node_at(location), name, request)
    if array.path:
        location = _within(location, array.path)
    matrix = _open_array(array, name, location).labelled(*_labels(array, location))
    coding = _coding(array)
    if _xarray_fill(array) == 0 and "_FillValue" not in coding:
        log.warning(
            "%s has the fill value 0, and its zeros are read as zeros: if they are missing values, "
            "give missing=0 to standardize, or open it with xarray",
            name,
        )
    return conventions.decoded(matrix, coding)


def _node_at(location: Location) -> Any:
    node = zarr.open(open_store(location), mode="r")
    # A group's copy of its arrays' metadata goes stale. But over HTTP it is all that lists them.
    if isinstance(node, zarr.Group) and not str(location).lower().startswith(("http://", "https://")):
        return zarr.open_group(
            node.store, mode="r", zarr_format=node.metadata.zarr_format, use_consolidated=False
        )
    return node


def _within(location: Location, key: str) -> Location:
    return location / key if isinstance(location, Path) else f"{location}/{key}"


def _coding(array: Any) -> dict[str, Any]:
    """Its attributes, with the fill value as xarray stores it in each format."""
    attributes = dict(array.attrs)
    if isinstance(fill := attributes.get("_FillValue"), str) and array.dtype.kind == "f":
        attributes["_FillValue"] = (
            struct.unpack("<d", base64.b64decode(fill))[0] if "=" in fill else float(fill)
        )
    elif array.dtype.kind == "c":
        attributes.pop("_FillValue", None)
    elif (fill := _xarray_fill(array)) is not None and (fill or conventions.is_scaled(attributes)):
        attributes["_FillValue"] = fill
    return attributes


def _xarray_fill(array: Any) -> Any:
    """In format 2. A 0 is also what other writers leave by default, so it counts only for packed values."""
    is_xarrays = "_ARRAY_DIMENSIONS" in array.attrs and array.metadata.zarr_format == 2
    return array.metadata.fill_value if is_xarrays else None


def _labels(array: Any, location: Location) -> list[Labels]:
    """Those that blockmm stored with it, or else the coordinates beside it."""
    names = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    if not names or len(names) != array.ndim:
        return [Labels()] * array.ndim
    parent = location.parent if isinstance(location, Path) else location.rpartition("/")[0]
    group = None if "blockmm" in array.attrs else _group_at(parent)
    if made := array.attrs.get("blockmm") or (group is not None and group.attrs.get("blockmm")):
        own = dict(
            zip(("row", "column"), stored_labels(made, location if group is None else parent), strict=True)
        )
        return [own.get(name, Labels()) for name in names]
    found = []
    for name, side in zip(names, array.shape, strict=True):
        is_there = name and group is not None and getattr(group.get(name), "shape", None) == (side,)
        found.append(Labels(partial(_coordinate, _within(parent, name)) if is_there else None, name))
    return found


def _group_at(location: Location) -> Any:
    try:
        with ignoring_warnings():
            return zarr.open_group(open_store(location), mode="r", use_consolidated=False)
    except (OSError, ValueError):
        return None


def _coordinate(location: Location) -> Array:
    with storage_errors(f"read {quoted(location)}"), ignoring_warnings():
        array = zarr.open_array(open_store(location), mode="r")
        values = np.asarray(array[...])
        return conventions.coordinate(
            values.astype(object) if values.dtype.kind == "T" else values, _coding(array)
        )


def stored_labels(made: dict[str, Any], location: Location) -> tuple[Labels, Labels]:
    """Of the result there, which was made so."""
    if not (note := made.get("labels")):
        return UNLABELLED
    return decoded(note["sides"], partial(_file_at, _within(location, note["file"])))


def _file_at(location: Location) -> bytes:
    with storage_errors(f"read {quoted(location)}"):
        if isinstance(location, Path):
            return location.read_bytes()
        files, path = remote.filesystem(location)
        return bytes(files.cat_file(path))


def open_object(node: Any, request: Request) -> Matrix:
    is_local = type(node.store) is LocalStore
    name = quoted(node.store.root / node.path) if is_local else "the zarr array"
    array, name = _choose(node, name, request)
    if conventions.is_scaled(array.attrs):
        log.warning("%s is packed, and is used as stored: open it with xarray to have it unpacked", name)
    if not is_local:
        # Another store may carry credentials or state that no URL would bring back.
        return _open_array(array, name, None)
    location = (array.store.root / array.path).absolute()
    array = zarr.open_array(open_store(location), mode="r", zarr_format=array.metadata.zarr_format)
    return _open_array(array, name, location).labelled(*_labels(array, location))


def open_store(location: Location, read_only: bool = True) -> Any:
    if isinstance(location, Path):
        return LocalStore(location, read_only=read_only)
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    # An asynchronous client would be tied to zarr's event loop, and nothing would ever close it.
    files, path = remote.filesystem(location)
    return FsspecStore(AsyncFileSystemWrapper(files, asynchronous=True), read_only=read_only, path=path)


def _choose(node: Any, name: str, request: Request) -> tuple[Any, str]:
    if isinstance(node, zarr.Array):
        request.require_no_key(name)
        return node, name
    named = node.get(request.key) if request.key else None
    if request.key and isinstance(named, zarr.Array):
        return named, member_name(name, request.key)
    members = dict(node.members(max_depth=None))
    sparse = {
        key: tuple(member.attrs["shape"])
        for key, member in (members | {"": node}).items()
        if member.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")
    }
    if "" in sparse:
        raise sparse_refusal(name)
    shapes = {key: member.shape for key, member in members.items() if isinstance(member, zarr.Array)}
    key = request.choose(name, dict(sorted((shapes | sparse).items())))
    if key in sparse:
        raise sparse_refusal(member_name(name, key))
    return members[key], member_name(name, key)


def _open_array(array: Any, name: str, location: Location | None) -> Matrix:
    native_numeric(array.dtype, name)
    if any("pickle" in codec for codec in _codec_names(array)):
        raise InputError(f"{name} has pickled chunks, which are never loaded: write it with another codec")
    by_column = array.ndim == 2 and _copies_faster_by_column(array)
    order = "F" if by_column else "C"
    return Matrix.stored(
        name, array.shape, order, lambda sides: ZarrSource(array, name, sides, by_column, location)
    )


def _description(array: Any) -> dict[str, Any]:
    """The metadata that decides the values, as plain JSON values."""
    metadata = {key: value for key, value in array.metadata.to_dict().items() if key != "attributes"}
    description: dict[str, Any] = json.loads(json.dumps(metadata, default=str))
    return description


def _layout(array: Any) -> str:
    return digest(_description(array))


def _codec_names(array: Any) -> list[str]:
    def nested(codecs: list[Any]) -> Iterator[str]:
        for codec in filter(None, codecs):
            yield codec.get("name") or codec["id"]
            settings = codec.get("configuration", {})
            yield from nested([*settings.get("codecs", ()), *settings.get("index_codecs", ())])

    metadata = _description(array)
    return list(nested(metadata.get("codecs") or [*(metadata["filters"] or ()), metadata["compressor"]]))


def _copies(array: Any) -> int:
    """How many times over zarr holds a chunk: as fetched, and after each codec that does not give a view."""
    names = [name.removeprefix("numcodecs.") for name in _codec_names(array)]
    # Python's own decompressors join their output from parts.
    joining = sum(name in ("gzip", "zlib", "bz2", "lzma") for name in names)
    return 1 + joining + sum(name not in ("bytes", "transpose", "crc32c") for name in names)


def _copies_faster_by_column(array: Any) -> bool:
    rows, columns = (min(pair) for pair in zip(array.chunks, array.shape, strict=True))
    if min(rows, columns) < _NARROW <= max(rows, columns):
        return bool(rows > columns)
    if array.metadata.zarr_format == 2:
        return bool(array.metadata.order == "F")
    return any(getattr(codec, "order", None) == (1, 0) for codec in array.filters)


def _local_chunks(folder: Path, prefix: str = "") -> Iterator[tuple[str, int, Any]]:
    """Key, size and modification time of each stored chunk."""
    with os.scandir(folder / prefix) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _local_chunks(folder, f"{prefix}{entry.name}/")
            elif (
                entry.name != "zarr.json"
                and not entry.name.startswith(".")
                and not system.is_litter(entry.name)
            ):
                status = entry.stat()
                yield prefix + entry.name, status.st_size, status.st_mtime_ns


def _sample(folder: Path, keys: list[str]) -> str:
    content = hashlib.sha256()
    for key in sorted({keys[(len(keys) - 1) * index // (_SAMPLES - 1)] for index in range(_SAMPLES) if keys}):
        with (folder / key).open("rb") as file:
            content.update(file.read(_SAMPLE_BYTES))
            file.seek(max(0, file.seek(0, os.SEEK_END) - _SAMPLE_BYTES))
            content.update(file.read())
    return content.hexdigest()


def _remote_chunks(url: str) -> list[tuple[str, int, Any, Any]]:
    """As `_local_chunks`, with the store's own digest of each. Empty where changes cannot be seen."""
    if url.lower().startswith(("http://", "https://")):
        return []
    files, path = remote.filesystem(url)
    chunks = []
    for key, facts in sorted(files.find(path, detail=True).items()):
        if key.rpartition("/")[2] not in _METADATA:
            time = next(filter(None, map(facts.get, ("LastModified", "last_modified", "mtime"))), None)
            tag = facts.get("ETag") or facts.get("etag")
            if time is None and tag is None:
                return []
            chunks.append((key.removeprefix(path), facts["size"], time, tag))
    return chunks
