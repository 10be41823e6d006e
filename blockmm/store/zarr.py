"""A result as a zarr array or group.

zarr makes the metadata and compresses. Chunks go to the place directly, since a store beneath zarr's own
writing took a fifth longer.
"""

import hashlib
import json
import math
import posixpath
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from blockmm.errors import InputError, ResultExistsError, storage_errors
from blockmm.matrix.labels import Sides, encoded, outline
from blockmm.store.destination import WHOLE, ArraySpec, Destination, StoredArray
from blockmm.store.folder import Folder
from blockmm.store.manifest import ManifestEntry, current_entries, manifest_digest, manifest_entry_for
from blockmm.store.result_store import LABELS_FILE, ZARR_DOCUMENTS, Provenance, ResultStore, is_chunk
from blockmm.util import system
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box
from blockmm.util.units import format_bytes

_LARGEST_COMPRESSED_CHUNK = 2**31 - 64
_SQUARE = 256
# Of an array's metadata: those that decide how its chunks are read.
_LAYOUT_FIELDS = (
    "zarr_format node_type shape chunks chunk_grid chunk_key_encoding dimension_separator "
    "dtype data_type order codecs compressor filters"
)
# Fast settings: measured matrices barely shrink at any level.
_COMPRESSORS: dict[str, dict[str, Any]] = {
    "zstd": {"level": 1},
    "gzip": {"level": 1},
    "blosc": {"cname": "lz4", "clevel": 5},
}


class ZarrDestination(Destination):
    result_store: ResultStore
    is_chunked = True

    def __init__(self, result_store: ResultStore, compressor: Any, zarr_format: int) -> None:
        self.name, self.result_store, self.scratch = result_store.name, result_store, result_store.scratch
        self.compressor, self.zarr_format = None if compressor == "none" else compressor, zarr_format
        # One copy pads a chunk, zarr makes three to compress it, and an object store's client one more.
        self.scratch_copies = (1 if self.compressor is None else 4) + (
            0 if isinstance(result_store, Folder) else 1
        )
        if self.compressor is not None:
            try:
                self.in_memory({}, (1,), (1,), np.dtype(np.float32))[...] = 1
            except (TypeError, ValueError, AttributeError, KeyError) as error:
                raise InputError(
                    f"compressor is {compressor!r}: give 'zstd', 'blosc', 'gzip' or a codec for zarr "
                    f"format {zarr_format}"
                ) from error

    @property
    def options(self) -> dict[str, Any]:
        compressor = self.compressor and str(self.compressor)
        return {"format": "zarr", "zarr_format": self.zarr_format, "compressor": compressor}

    def require_group(self) -> None:
        pass

    def require_fits(self, spec: ArraySpec) -> None:
        nbytes = math.prod(spec.chunks) * spec.dtype.itemsize
        if self.compressor is not None and nbytes > _LARGEST_COMPRESSED_CHUNK:
            raise InputError(
                f"a chunk of {format_bytes(nbytes)} cannot be compressed: keep chunks under 2 GiB"
            )

    def begin(self, name: str = WHOLE) -> None:
        if isinstance(self.result_store, Folder):
            with storage_errors(f"write to {self.name}"):
                (self.result_store.work / name).mkdir(parents=True, exist_ok=True)

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        self.begin(name)
        return ZarrArray(spec, self, name)

    def finalize(
        self,
        arrays: dict[str, StoredArray],
        provenance: Provenance,
        manifest: list[ManifestEntry],
        labels: Sides,
    ) -> None:
        import zarr

        files, chunks = self.result_store.result, {r.name: r for r in manifest if not r.is_scratch}
        for leftover in {*filter(is_chunk, files.names())} - chunks.keys():
            files.remove(leftover)
        detail = min((manifest_entry.detail for manifest_entry in chunks.values()), default=0)
        documents = {name: self._documents(array.spec, {}) for name, array in arrays.items()}
        layouts = {
            posixpath.join(name, key): value for name, own in documents.items() for key, value in own.items()
        }
        digest = _digest([manifest_entry.reduced_to(detail) for manifest_entry in chunks.values()], layouts)
        provenance = provenance | {"stored": {"detail": detail, "digest": digest}}
        if content := encoded(labels):
            # Within an array's folder, since zarr warns of a stranger in a group's.
            key = posixpath.join(min(arrays), LABELS_FILE)
            files.write(key, np.frombuffer(content, np.uint8))
            provenance["labels"] = {"file": key, "sides": outline(labels)}
        if WHOLE in arrays:
            documents[WHOLE] = self._documents(arrays[WHOLE].spec, {"blockmm": provenance})
        else:
            store: dict[str, Any] = {}
            attributes = {"blockmm": provenance | {"arrays": list(arrays)}}
            zarr.create_group(store, zarr_format=self.zarr_format, attributes=attributes)  # type: ignore[arg-type]
            documents[WHOLE] = {key: value.to_bytes() for key, value in store.items()}
        for name, own in documents.items():
            # The document that makes it open comes last.
            for key in sorted(own, key=lambda key: key != ".zattrs"):
                files.write(posixpath.join(name, key), np.frombuffer(own[key], np.uint8))

    def _documents(self, spec: ArraySpec, attributes: dict[str, Any]) -> dict[str, bytes]:
        shape, dimensions = spec.shape, spec.shape.squeeze(spec.dimensions)
        # xarray needs the dimensions named, and each format has its own way.
        if self.zarr_format == 3:
            more = {"attributes": attributes, "dimension_names": dimensions}
        else:
            more = {"attributes": attributes | {"_ARRAY_DIMENSIONS": dimensions}}
        store: dict[str, Any] = {}
        self.in_memory(store, shape.shape, shape.squeeze(spec.chunks), spec.dtype, **more)
        return {key: value.to_bytes() for key, value in store.items()}

    def expected(self, name: str, spec: ArraySpec, box: Box) -> list[ManifestEntry]:
        array, size = ZarrArray(spec, self, name), math.prod(spec.chunks) * spec.dtype.itemsize
        return [
            ManifestEntry(array.key(chunk), False, None if self.compressor else size)
            for chunk in box.cut_on_grid(spec.chunks)
        ]

    def is_intact(self, provenance: Provenance) -> bool:
        files = self.result_store.published
        names = files.names()
        if "labels" in provenance and provenance["labels"]["file"] not in names:
            return False
        detail = provenance["stored"]["detail"]
        asked = [ManifestEntry(name, False, 1, 1, 1).reduced_to(detail) for name in filter(is_chunk, names)]
        layouts = {
            name: bytes(files.read(name)) for name in names if posixpath.basename(name) in ZARR_DOCUMENTS
        }
        return bool(
            _digest(current_entries(files, asked, is_thorough=True), layouts)
            == provenance["stored"]["digest"]
        )

    def require_repairable(self) -> None:
        if not isinstance(self.result_store, Folder):
            raise ResultExistsError(
                f"{self.name} has lost or changed chunks since it was written: delete it, and run again"
            )

    def open(self, arrays: dict[str, StoredArray]) -> dict[str, Any]:
        import zarr

        node = zarr.open(self.result_store.location, mode="r", zarr_format=self.zarr_format)  # type: ignore[arg-type]
        return members_of(node)

    def in_memory(
        self,
        store: dict[str, Any],
        shape: tuple[int, ...],
        chunks: tuple[int, ...],
        dtype: DType,
        **more: Any,
    ) -> Any:
        """An array like ours, through which zarr encodes chunks and metadata."""
        import zarr

        codec = self.compressor
        if isinstance(codec, str):
            settings = _COMPRESSORS[codec]
            codec = (
                {"id": codec, **settings}
                if self.zarr_format == 2
                else {"name": codec, "configuration": settings}
            )
        return zarr.create_array(
            store,
            shape=shape,
            chunks=chunks,
            dtype=dtype,
            order="C" if self.zarr_format == 2 else None,
            fill_value=0 if self.zarr_format == 3 else None,
            compressors=codec,
            zarr_format=self.zarr_format,  # type: ignore[arg-type]
            chunk_key_encoding={"name": "default" if self.zarr_format == 3 else "v2", "separator": "."},
            config={"write_empty_chunks": True, "order": "C"},
            **more,
        )


def members_of(node: Any) -> dict[str, Any]:
    """The arrays of a stored result."""
    from blockmm.store.sized import with_length

    arrays = dict(node.arrays()) if hasattr(node, "arrays") else {WHOLE: node}
    return {name: with_length(array) for name, array in arrays.items()}


class ZarrArray(StoredArray):
    def __init__(self, spec: ArraySpec, destination: ZarrDestination, name: str) -> None:
        super().__init__(spec)
        self._destination, self._name, self._files = destination, name, destination.result_store.result
        self._this_thread = threading.local()

    def key(self, chunk: Box) -> str:
        return posixpath.join(self._name, self._key(chunk))

    def _key(self, chunk: Box) -> str:
        index = (lines.start // side for lines, side in zip(chunk, self.spec.chunks, strict=True))
        parts = [str(position) for position in self.spec.shape.squeeze((next(index), next(index)))]
        return ".".join(["c", *parts] if self._destination.zarr_format == 3 else parts) or "0"

    def _one_chunk(self, store: dict[str, Any]) -> Any:
        sides = self.spec.shape.squeeze(self.spec.chunks)
        return self._destination.in_memory(store, sides, sides, self.spec.dtype)

    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        dtype, chunks, manifest = self.spec.dtype, self.spec.chunks, []
        for chunk in box.cut_on_grid(chunks):
            data = values[chunk.within(box)]
            if data.shape != chunks or data.dtype != dtype or not data.flags.c_contiguous:
                data = self._padded(data)
            if self._destination.compressor is not None:
                store: dict[str, Any] = {}
                with storage_errors(f"compress a chunk of {self._destination.name}"):
                    self._one_chunk(store)[...] = data.reshape(self.spec.shape.squeeze(chunks))
                data = store[self._key(Box.of(chunks))].as_numpy_array()
            data = data.reshape(-1).view(np.uint8)
            self._files.write(self.key(chunk), data)
            manifest.append(manifest_entry_for(self.key(chunk), data, self.spec.checksums))
        return manifest

    def _padded(self, values: Array) -> Array:
        """Copy values into a whole, contiguous chunk, which is valid until this thread's next call.

        Each thread keeps its chunk, since touching new memory takes several times as long as the copy.
        """
        if not hasattr(self._this_thread, "chunk"):
            self._this_thread.chunk = system.allocate_matrix(self.spec.chunks, self.spec.dtype)
        chunk: Array = self._this_thread.chunk
        rows, columns = values.shape
        # NumPy transposes several times faster in squares that stay in the cache.
        is_transposed = values.strides[1] != values.itemsize and columns > 1
        for part in Box.of(values.shape).cut_on_grid(
            (_SQUARE, _SQUARE) if is_transposed else (rows, columns)
        ):
            chunk[part.slices] = values[part.slices]
        chunk[:rows, columns:] = 0
        chunk[rows:] = 0
        return chunk

    def read(self, box: Box) -> Array:
        dtype, chunks = self.spec.dtype, self.spec.chunks
        values = np.empty(box.shape, dtype)
        for part in box.cut_on_grid(chunks):
            data = self._files.read(self.key(part))
            with storage_errors(f"decode a chunk of {self._destination.name}"):
                if self._destination.compressor is not None:
                    from zarr.core.buffer.cpu import Buffer

                    store: dict[str, Any] = {}
                    array = self._one_chunk(store)
                    store[self._key(Box.of(chunks))] = Buffer.from_array_like(data)
                    data = np.asarray(array[...]).reshape(-1)
                whole = data.view(dtype).reshape(chunks)
            top, left = part.rows.start % chunks[0], part.columns.start % chunks[1]
            values[part.within(box)] = whole[top : top + len(part.rows), left : left + len(part.columns)]
        return values


def _digest(chunks: Iterable[ManifestEntry | None], documents: dict[str, bytes]) -> str:
    """Of the chunks, and of what the arrays' metadata says about reading them. Attributes may change."""
    layouts = []
    for name, document in sorted(documents.items()):
        with suppress(ValueError, TypeError):
            if "shape" in (fields := json.loads(document)) and not name.endswith(".zattrs"):
                layouts.append([name, {key: fields[key] for key in _LAYOUT_FIELDS.split() if key in fields}])
    return hashlib.sha256(json.dumps([manifest_digest(chunks), layouts], sort_keys=True).encode()).hexdigest()
