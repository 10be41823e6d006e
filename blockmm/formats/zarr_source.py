"""Read rectangles of a zarr array within a known amount of memory, and take its fingerprint.

A fingerprint is a few JSON values that change with the content, by which a resumed run knows that its input
is the same.
"""

import hashlib
import json
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import zarr
from zarr.buffer import cpu
from zarr.storage import FsspecStore, LocalStore

from blockmm.errors import StorageError, storage_errors
from blockmm.formats.files import digest
from blockmm.formats.flattening import flat_chunk, read_flat
from blockmm.matrix.capabilities import Located
from blockmm.matrix.source import Fingerprint
from blockmm.planning.layout import StorageLayout
from blockmm.util import remote, system
from blockmm.util.dtypes import Array, native_numeric
from blockmm.util.geometry import Box, ceil_div

Location = Path | str  # a local folder, or a URL

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
# A fingerprint digests this many bytes at each end of this many chunks. Both are part of the stored format.
_SAMPLE_BYTES = 4096
_SAMPLED_CHUNKS = 16
_OVERHEAD_BYTES_PER_CHUNK = 4000  # the Python objects with which zarr fetches one chunk


def open_store(location: Location, read_only: bool = True) -> Any:
    """Return zarr's store for a folder or a URL."""
    if isinstance(location, Path):
        return LocalStore(location, read_only=read_only)
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    # An asynchronous client would be tied to zarr's event loop, and nothing would ever close it.
    files, path = remote.filesystem(location)
    return FsspecStore(AsyncFileSystemWrapper(files, asynchronous=True), read_only=read_only, path=path)


def is_http(location: Location) -> bool:
    """Tell whether a location is on a plain web server, whose files cannot be listed."""
    return str(location).lower().startswith(("http://", "https://"))


class ZarrSource(Located):
    """A zarr array of format 2 or 3, with any axes after the first flattened.

    If `by_column`, this is the source of the array's transpose. `location` is where the array can be opened
    anew, as by another process. It is None for a store that only this process can reach, and such an array
    has no fingerprint.
    """

    def __init__(
        self, array: Any, name: str, shape: tuple[int, int], by_column: bool, location: Location | None
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(array.dtype, name)
        rows, columns = flat_chunk(array.chunks, array.shape)
        copies_to_flatten = 2 if array.ndim > 2 else 0
        copies = _copies_while_decoding(array) + copies_to_flatten
        # The bytes that a read holds beside its destination, for each entry of the chunks that it touches.
        scratch = copies * self.dtype.itemsize + ceil_div(_OVERHEAD_BYTES_PER_CHUNK, rows * columns)
        self.layout = StorageLayout("chunks", (columns, rows) if by_column else (rows, columns), scratch)
        self._array = array
        self._by_column = by_column
        self._location = location
        self._metadata_digest = _digest_metadata(array)
        self._zarr_format = array.metadata.zarr_format
        self._identity: Hashable = location or (id(array.store), array.path)
        if isinstance(location, Path):
            self._identity = system.file_identity(location), self._metadata_digest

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
            elif self._array.ndim == 2:
                self._array.get_basic_selection(box.slices, out=cpu.NDBuffer.from_numpy_array(into))
            else:
                self._array.get_basic_selection(box.slices[1:], out=cpu.NDBuffer.from_numpy_array(into[0]))
            self._require_present()

    def _require_present(self) -> None:
        """Raise if a local array is gone, since zarr reads chunks that it cannot find as fill values."""
        metadata_file = "zarr.json" if self._zarr_format == 3 else ".zarray"
        if isinstance(self._location, Path) and not (self._location / metadata_file).exists():
            raise StorageError(f"{self.name} was moved or deleted while it was being read")

    def _reopen(self) -> Any:
        """Open the array anew, and raise if its metadata has changed since it was first opened."""
        assert self._location is not None
        array = zarr.open_array(open_store(self._location), mode="r", zarr_format=self._zarr_format)
        if _digest_metadata(array) != self._metadata_digest:
            raise StorageError(f"{self.name} was changed since it was opened: open it again")
        return array

    @property
    def identity(self) -> Hashable:
        return self._identity

    def fingerprint(self) -> Fingerprint | None:
        """Digest the metadata and the chunks' sizes, times and content, or return None if they are unknown.

        The content is sampled in a folder. On an object store, the store's own digests stand for it.
        """
        if self._location is None:
            return None
        with storage_errors(f"read {self.name}"):
            if isinstance(self._location, Path):
                chunks = sorted(_list_local_chunks(self._location))
                content = _digest_samples(self._location, [chunk.key for chunk in chunks])
            else:
                chunks = _list_remote_chunks(self._location)
                if not chunks:
                    return None
                content = digest([chunk.etag for chunk in chunks])
            return {
                "metadata": _digest_metadata(self._reopen()),
                "size": sum(chunk.size for chunk in chunks),
                "chunk sizes": digest([(chunk.key, chunk.size) for chunk in chunks]),
                "modification time": digest([chunk.modified for chunk in chunks]),
                "content": content,
            }

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return () if self._location is None else (self._location,)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out an array that can be opened anew. The first read does that."""
        return self.__dict__ if self._location is None else self.__dict__ | {"_array": None}


def _plain_metadata(array: Any) -> dict[str, Any]:
    """Return an array's metadata, apart from its attributes, as plain JSON values."""
    metadata = {key: value for key, value in array.metadata.to_dict().items() if key != "attributes"}
    plain: dict[str, Any] = json.loads(json.dumps(metadata, default=str))
    return plain


def _digest_metadata(array: Any) -> str:
    return digest(_plain_metadata(array))


def codec_names(array: Any) -> list[str]:
    """Return the names of all an array's codecs, including those that its sharding codec holds."""

    def with_nested(codecs: list[Any]) -> Iterator[str]:
        for codec in filter(None, codecs):
            yield codec.get("name") or codec["id"]
            settings = codec.get("configuration", {})
            yield from with_nested([*settings.get("codecs", ()), *settings.get("index_codecs", ())])

    metadata = _plain_metadata(array)
    # Format 3 has one list of codecs, where format 2 has filters and a compressor.
    codecs = metadata.get("codecs") or [*(metadata["filters"] or ()), metadata["compressor"]]
    return list(with_nested(codecs))


def _copies_while_decoding(array: Any) -> int:
    """Return how many copies of a chunk zarr holds: one as fetched, and one for each codec that copies."""
    names = [name.removeprefix("numcodecs.") for name in codec_names(array)]
    copying = sum(name not in ("bytes", "transpose", "crc32c") for name in names)
    # Python's own decompressors join their output from parts, which takes one copy more.
    joining = sum(name in ("gzip", "zlib", "bz2", "lzma") for name in names)
    return 1 + copying + joining


class _ChunkFile(NamedTuple):
    """What a listing tells of one stored chunk."""

    key: str  # the path within the array
    size: int
    modified: Any  # the modification time, in whatever form the store gives it
    etag: Any = None  # an object store's own digest of the content


def _list_local_chunks(folder: Path, prefix: str = "") -> Iterator[_ChunkFile]:
    """Yield the chunks under `prefix` in an array's folder, in no particular order."""
    with os.scandir(folder / prefix) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _list_local_chunks(folder, f"{prefix}{entry.name}/")
            elif _is_chunk_name(entry.name):
                status = entry.stat()
                yield _ChunkFile(prefix + entry.name, status.st_size, status.st_mtime_ns)


def _is_chunk_name(name: str) -> bool:
    return name != "zarr.json" and not name.startswith(".") and not system.is_litter(name)


def _digest_samples(folder: Path, keys: list[str]) -> str:
    """Digest the start and the end of a few chunks, which are spread evenly over `keys`."""
    content = hashlib.sha256()
    positions = [(len(keys) - 1) * index // (_SAMPLED_CHUNKS - 1) for index in range(_SAMPLED_CHUNKS)]
    sampled = {keys[position] for position in positions} if keys else set()
    for key in sorted(sampled):
        with (folder / key).open("rb") as file:
            content.update(file.read(_SAMPLE_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _SAMPLE_BYTES))
            content.update(file.read())
    return content.hexdigest()


def _list_remote_chunks(url: str) -> list[_ChunkFile]:
    """Return the chunks at a URL in the order of their keys, or none if a change to one could go unseen."""
    if is_http(url):
        return []
    files, path = remote.filesystem(url)
    chunks = []
    for key, details in sorted(files.find(path, detail=True).items()):
        if key.rpartition("/")[2] in METADATA_FILES:
            continue
        # Each kind of object store has its own names for these.
        modified = details.get("LastModified") or details.get("last_modified") or details.get("mtime") or None
        etag = details.get("ETag") or details.get("etag")
        if modified is None and etag is None:
            return []
        chunks.append(_ChunkFile(key.removeprefix(path), details["size"], modified, etag))
    return chunks
