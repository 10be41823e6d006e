"""Stores a result as a zarr array, or as a zarr group if it has several arrays.

The zarr library only encodes the metadata and compresses chunks, both in memory. The bytes go to the result
store from here, since letting zarr write through a store of ours took a fifth longer.

A *manifest* lists the files that were written, each with up to three facts: its size, a checksum of a sample,
and one of all its bytes. Its *detail* is how many of those it has. *Provenance* is the record of how a result
was made, which goes into its attributes. `WHOLE` names an array that is the result by itself.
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
from blockmm.matrix.labels import Sides
from blockmm.matrix.stored_labels import describe_labels, encode_labels
from blockmm.store.destination import WHOLE, ArraySpec, Destination, StoredArray
from blockmm.store.folder import Folder
from blockmm.store.manifest import ManifestEntry, current_entries, manifest_digest, manifest_entry_for
from blockmm.store.result_store import LABELS_FILE, ZARR_DOCUMENTS, Provenance, ResultStore, is_chunk
from blockmm.util import system
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box
from blockmm.util.units import format_bytes

_MAX_COMPRESSED_CHUNK_BYTES = 2**31 - 64  # Blosc's sizes are int32, and its header needs some room.
# NumPy transposes several times faster in squares that stay in the cache.
_TRANSPOSED_SQUARE = (256, 256)
# The fields of an array's metadata that decide how its chunks are read.
_LAYOUT_FIELDS = (
    "zarr_format node_type shape chunks chunk_grid chunk_key_encoding dimension_separator "
    "dtype data_type order codecs compressor filters"
)
# These settings are the fast ones, since measured matrices barely shrink at any level.
_COMPRESSORS: dict[str, dict[str, Any]] = {
    "zstd": {"level": 1},
    "gzip": {"level": 1},
    "blosc": {"cname": "lz4", "clevel": 5},
}

# Metadata files, such as "zarr.json", by their keys.
_Documents = dict[str, bytes]


class ZarrDestination(Destination):
    """Lays a result's arrays out as zarr chunks, in a folder or a bucket."""

    result_store: ResultStore
    is_chunked = True

    def __init__(self, result_store: ResultStore, compressor: Any, zarr_format: int) -> None:
        self.name = result_store.name
        self.result_store = result_store
        self.scratch = result_store.scratch
        self.compressor = None if compressor == "none" else compressor
        self.zarr_format = zarr_format
        # The copies of a chunk that are in memory while it is written, which the budget must allow for.
        self.scratch_copies = 1  # to pad a chunk
        if not isinstance(result_store, Folder):
            self.scratch_copies += 1  # in the object store's client
        if self.compressor is not None:
            self.scratch_copies += 3  # in zarr, to compress it
            self._require_working_compressor()

    def _require_working_compressor(self) -> None:
        """Compress one entry, so that a codec which zarr cannot use is refused before any work is done."""
        try:
            self.array_in_memory({}, (1,), (1,), np.dtype(np.float32))[...] = 1
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise InputError(
                f"compressor is {self.compressor!r}: give 'zstd', 'blosc', 'gzip' or a codec for zarr "
                f"format {self.zarr_format}"
            ) from error

    @property
    def options(self) -> dict[str, Any]:
        compressor = self.compressor and str(self.compressor)
        return {"format": "zarr", "zarr_format": self.zarr_format, "compressor": compressor}

    def require_group(self) -> None:
        """Accept, since a zarr group holds any number of arrays."""

    def require_fits(self, spec: ArraySpec) -> None:
        nbytes = math.prod(spec.chunks) * spec.dtype.itemsize
        if self.compressor is not None and nbytes > _MAX_COMPRESSED_CHUNK_BYTES:
            raise InputError(
                f"a chunk of {format_bytes(nbytes)} cannot be compressed: keep chunks under 2 GiB"
            )

    def begin(self) -> None:
        """Create the unpublished result's folder, without which a journal beside it would be ignored."""
        self._create_folder_for(WHOLE)

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        self._create_folder_for(name)
        return ZarrArray(spec, self, name)

    def _create_folder_for(self, name: str) -> None:
        """Create an array's folder durably. A bucket has no folders, and needs nothing."""
        if isinstance(self.result_store, Folder):
            with storage_errors(f"write to {self.name}"):
                folder = self.result_store.unpublished_path / name
                if not folder.exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    # A chunk is durable only if the name of its folder is.
                    system.sync_folder(folder.parent)

    def finalize(
        self,
        arrays: dict[str, StoredArray],
        provenance: Provenance,
        manifest: list[ManifestEntry],
        labels: Sides,
    ) -> None:
        """Remove stray chunks, and write the labels and metadata, with a digest for `is_intact`."""
        files = self.result_store.unpublished
        chunks = {entry.name: entry for entry in manifest if not entry.is_scratch}
        # An earlier run may have written chunks that lie outside the final arrays.
        for key in files.names():
            if is_chunk(key) and key not in chunks:
                files.remove(key)

        documents: _Documents = {}
        for name, array in arrays.items():
            documents |= self._array_documents(name, array.spec, {})
        # A later check needs no manifest: it describes every chunk in this much detail, and compares digests.
        detail = min((entry.detail for entry in chunks.values()), default=0)
        digest = _digest([entry.reduced_to(detail) for entry in chunks.values()], documents)
        provenance = provenance | {"stored": {"detail": detail, "digest": digest}}

        if description := describe_labels(labels):
            # They go into an array's folder, since zarr warns of an unknown file in a group's.
            key = posixpath.join(min(arrays), LABELS_FILE)
            files.write_pieces(key, encode_labels(labels))
            provenance["labels"] = {"file": key} | description

        # The root's documents come last, since the result opens as soon as they exist.
        if WHOLE in arrays:
            documents |= self._array_documents(WHOLE, arrays[WHOLE].spec, {"blockmm": provenance})
        else:
            documents |= self._group_documents({"blockmm": provenance | {"arrays": list(arrays)}})
        for key, content in documents.items():
            files.write(key, np.frombuffer(content, np.uint8))

    def _array_documents(self, name: str, spec: ArraySpec, attributes: dict[str, Any]) -> _Documents:
        """Return an array's metadata files, in the order in which they are to be written."""
        # Results are 2-D internally. `squeeze` drops the axes that a vector or a scalar does not have.
        dimensions = spec.shape.squeeze(spec.dimensions)
        # xarray needs the dimensions named, and each zarr format has its own way to do that.
        if self.zarr_format == 3:
            metadata = {"attributes": attributes, "dimension_names": dimensions}
        else:
            metadata = {"attributes": attributes | {"_ARRAY_DIMENSIONS": dimensions}}
        store: dict[str, Any] = {}
        self.array_in_memory(store, spec.shape.shape, spec.shape.squeeze(spec.chunks), spec.dtype, **metadata)
        return _documents_in(store, name)

    def _group_documents(self, attributes: dict[str, Any]) -> _Documents:
        import zarr

        store: dict[str, Any] = {}
        zarr.create_group(store, zarr_format=self.zarr_format, attributes=attributes)  # type: ignore[arg-type]
        return _documents_in(store, WHOLE)

    def expected_files(self, name: str, spec: ArraySpec, box: Box) -> list[ManifestEntry]:
        """List the chunk files that hold a rectangle, with their sizes unless they are compressed."""
        array = ZarrArray(spec, self, name)
        size = None if self.compressor else math.prod(spec.chunks) * spec.dtype.itemsize
        keys = map(array.key, box.cut_on_grid(spec.chunks))
        return [ManifestEntry(key, is_scratch=False, size=size) for key in keys]

    def is_intact(self, provenance: Provenance) -> bool:
        """Tell whether the published chunks and metadata still give the digest that `finalize` recorded."""
        files = self.result_store.published
        keys = files.names()
        if "labels" in provenance and provenance["labels"]["file"] not in keys:
            return False
        recorded = provenance["stored"]
        # These entries only say which facts to look up. Their values are placeholders.
        wanted = [
            ManifestEntry(key, is_scratch=False, size=1, sample=1, checksum=1).reduced_to(recorded["detail"])
            for key in keys
            if is_chunk(key)
        ]
        documents = {key: bytes(files.read(key)) for key in keys if posixpath.basename(key) in ZARR_DOCUMENTS}
        digest = _digest(current_entries(files, wanted, is_thorough=True), documents)
        return bool(digest == recorded["digest"])

    def require_repairable(self) -> None:
        """Allow it in a folder, where the damaged result stays until the new one is whole."""
        if not isinstance(self.result_store, Folder):
            raise ResultExistsError(
                f"{self.name} has lost or changed chunks since it was written: delete it, and run again"
            )

    def open(self, arrays: dict[str, StoredArray]) -> dict[str, Any]:
        import zarr

        node = zarr.open(self.result_store.location, mode="r", zarr_format=self.zarr_format)  # type: ignore[arg-type]
        return members_of(node)

    def array_in_memory(
        self,
        store: dict[str, Any],
        shape: tuple[int, ...],
        chunks: tuple[int, ...],
        dtype: DType,
        **metadata: Any,
    ) -> Any:
        """Create a zarr array in the dict `store`, which encodes chunks and metadata as the result does."""
        import zarr

        return zarr.create_array(
            store,
            shape=shape,
            chunks=chunks,
            dtype=dtype,
            order="C" if self.zarr_format == 2 else None,
            fill_value=0 if self.zarr_format == 3 else None,
            compressors=self._codec(),
            zarr_format=self.zarr_format,  # type: ignore[arg-type]
            chunk_key_encoding={"name": "default" if self.zarr_format == 3 else "v2", "separator": "."},
            config={"write_empty_chunks": True, "order": "C"},
            **metadata,
        )

    def _codec(self) -> Any:
        """Return the compressor as this zarr format spells it."""
        if not isinstance(self.compressor, str):
            return self.compressor
        settings = _COMPRESSORS[self.compressor]
        if self.zarr_format == 2:
            return {"id": self.compressor, **settings}
        return {"name": self.compressor, "configuration": settings}


def _documents_in(store: dict[str, Any], name: str) -> _Documents:
    """Return the metadata that zarr wrote into a dict, under the keys of the array or group `name`."""
    # In format 2 the attributes are a file of their own, which must precede the one that makes it open.
    keys = sorted(store, key=lambda key: key != ".zattrs")
    return {posixpath.join(name, key): store[key].to_bytes() for key in keys}


def _digest(chunks: Iterable[ManifestEntry | None], documents: _Documents) -> str:
    """Hash the chunks' manifest, and what the metadata says about reading them. Attributes may change."""
    layouts = []
    for key, document in sorted(documents.items()):
        # A document that is not valid is left out, which changes the digest.
        with suppress(ValueError, TypeError):
            fields = json.loads(document)
            if "shape" in fields and not key.endswith(".zattrs"):
                layouts.append(
                    [key, {name: fields[name] for name in _LAYOUT_FIELDS.split() if name in fields}]
                )
    return hashlib.sha256(json.dumps([manifest_digest(chunks), layouts], sort_keys=True).encode()).hexdigest()


def members_of(node: Any) -> dict[str, Any]:
    """Return the arrays of an opened zarr array or group by name, each with a length."""
    from blockmm.store.sized import with_length

    arrays = dict(node.arrays()) if hasattr(node, "arrays") else {WHOLE: node}
    return {name: with_length(array) for name, array in arrays.items()}


class ZarrArray(StoredArray):
    """One array of a zarr result, as a file for each chunk."""

    def __init__(self, spec: ArraySpec, destination: ZarrDestination, name: str) -> None:
        super().__init__(spec)
        self._destination = destination
        self._name = name
        self._files = destination.result_store.unpublished
        self._this_thread = threading.local()

    def key(self, chunk: Box) -> str:
        """Return the key, within the result, of the chunk in which a rectangle starts."""
        return posixpath.join(self._name, self._key_within_array(chunk))

    def _key_within_array(self, chunk: Box) -> str:
        """Name a chunk's file: "c.1.2" in zarr format 3, and "1.2" in 2. A scalar has "c" or "0"."""
        height, width = self.spec.chunks
        index = self.spec.shape.squeeze((chunk.rows.start // height, chunk.columns.start // width))
        parts = [str(position) for position in index]
        if self._destination.zarr_format == 3:
            return ".".join(["c", *parts])
        return ".".join(parts) or "0"

    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        """Store a rectangle of whole chunks, of which those at the array's edges are padded with zeros."""
        manifest = []
        for chunk in box.cut_on_grid(self.spec.chunks):
            data = values[chunk.within(box)]
            if data.shape != self.spec.chunks or data.dtype != self.spec.dtype or not data.flags.c_contiguous:
                data = self._padded(data)
            if self._destination.compressor is not None:
                data = self._compressed(data)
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
        is_transposed = values.strides[1] != values.itemsize and columns > 1
        for part in Box.of(values.shape).cut_on_grid(
            _TRANSPOSED_SQUARE if is_transposed else (rows, columns)
        ):
            chunk[part.slices] = values[part.slices]
        chunk[:rows, columns:] = 0
        chunk[rows:] = 0
        return chunk

    def read(self, box: Box) -> Array:
        """Read back any rectangle of the unpublished array, by decoding each chunk that it touches."""
        height, width = self.spec.chunks
        values = np.empty(box.shape, self.spec.dtype)
        for part in box.cut_on_grid(self.spec.chunks):
            data = self._files.read(self.key(part))
            with storage_errors(f"decode a chunk of {self._destination.name}"):
                if self._destination.compressor is not None:
                    data = self._decompressed(data)
                chunk = data.view(self.spec.dtype).reshape(height, width)
            top = part.rows.start % height
            left = part.columns.start % width
            values[part.within(box)] = chunk[top : top + len(part.rows), left : left + len(part.columns)]
        return values

    def _compressed(self, chunk: Array) -> Array:
        """Return a chunk's compressed bytes, by having zarr write it into a dict."""
        store: dict[str, Any] = {}
        with storage_errors(f"compress a chunk of {self._destination.name}"):
            array, key = self._array_of_one_chunk(store)
            array[...] = chunk.reshape(array.shape)
        data: Array = store[key].as_numpy_array()
        return data

    def _decompressed(self, data: Array) -> Array:
        from zarr.core.buffer.cpu import Buffer

        store: dict[str, Any] = {}
        array, key = self._array_of_one_chunk(store)
        store[key] = Buffer.from_array_like(data)
        return np.asarray(array[...]).reshape(-1)

    def _array_of_one_chunk(self, store: dict[str, Any]) -> tuple[Any, str]:
        """Create in `store` an array that is a single chunk of this one. Return it, and that chunk's key."""
        sides = self.spec.shape.squeeze(self.spec.chunks)
        array = self._destination.array_in_memory(store, sides, sides, self.spec.dtype)
        return array, self._key_within_array(Box.of(self.spec.chunks))
