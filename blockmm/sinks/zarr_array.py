"""One zarr array in a place. zarr makes the metadata and compresses; the place does the writing."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockmm import system
from blockmm.dtypes import Array, DType
from blockmm.errors import InputError, storage_errors
from blockmm.sinks.place import Place
from blockmm.units import format_bytes

_LARGEST_COMPRESSED_CHUNK = 2**31 - 64
_TILE = 256
# Fast settings: measured matrices barely shrink at any level.
_COMPRESSORS: dict[str, dict[str, Any]] = {
    "zstd": {"level": 1},
    "gzip": {"level": 1},
    "blosc": {"cname": "lz4", "clevel": 5},
}


@dataclass(frozen=True)
class Encoding:
    compressor: Any = None  # a name, or a zarr codec
    zarr_format: int = 3

    def __post_init__(self) -> None:
        if self.zarr_format not in (2, 3):
            raise InputError(f"zarr_format is {self.zarr_format!r}: give 2 or 3")
        if self.compressor is not None:
            try:
                self.create({}, (1,), (1,), np.dtype(np.float32))[...] = 1
            except (TypeError, ValueError, AttributeError, KeyError) as error:
                raise InputError(
                    f"compressor is {self.compressor!r}: give 'zstd', 'blosc', 'gzip' or a codec for zarr "
                    f"format {self.zarr_format}"
                ) from error

    @property
    def form(self) -> dict[str, Any]:
        return {"zarr_format": self.zarr_format, "compressor": self.compressor and str(self.compressor)}

    @property
    def scratch_copies(self) -> int:
        """Of a chunk while it is stored: one to pad it, and zarr's own."""
        return 1 if self.compressor is None else 4

    def require_chunk_fits(self, chunk_bytes: int) -> None:
        if self.compressor is not None and chunk_bytes > _LARGEST_COMPRESSED_CHUNK:
            raise InputError(
                f"a chunk of {format_bytes(chunk_bytes)} cannot be compressed: keep chunks under 2 GiB"
            )

    def _codec(self) -> Any:
        if not isinstance(self.compressor, str):
            return self.compressor
        settings = _COMPRESSORS[self.compressor]
        if self.zarr_format == 2:
            return {"id": self.compressor, **settings}
        return {"name": self.compressor, "configuration": settings}

    def create(
        self,
        store: dict[str, Any],
        shape: tuple[int, ...],
        chunks: tuple[int, ...],
        dtype: DType,
        **more: Any,
    ) -> Any:
        import zarr

        return zarr.create_array(
            store,
            shape=shape,
            chunks=chunks,
            dtype=dtype,
            fill_value=0 if self.zarr_format == 3 else None,
            compressors=self._codec(),
            zarr_format=self.zarr_format,  # type: ignore[arg-type]
            chunk_key_encoding={"name": "default" if self.zarr_format == 3 else "v2", "separator": "."},
            config={"write_empty_chunks": True},
            **more,
        )

    def key(self, index: tuple[int, ...]) -> str:
        return ".".join(["c"] * (self.zarr_format == 3) + [*map(str, index)]) or "0"


@dataclass(frozen=True)
class ZarrArray:
    place: Place
    prefix: str  # "" or "name/"
    dtype: DType
    chunks: tuple[int, ...]
    encoding: Encoding

    def write_chunk(self, index: tuple[int, ...], values: Array) -> None:
        """`values` may fall short of a chunk at the array's edge."""
        if values.shape != self.chunks or values.dtype != self.dtype or not values.flags.c_contiguous:
            chunk = (
                system.allocate(math.prod(self.chunks) * self.dtype.itemsize)
                .view(self.dtype)
                .reshape(self.chunks)
            )
            corner: Any = (*map(slice, values.shape), ...)
            _copy(chunk[corner], values)
            values = chunk
        data = values.reshape(-1).view(np.uint8)
        if self.encoding.compressor is not None:
            store: dict[str, Any] = {}
            with storage_errors(f"compress a chunk of {self.place.name}"):
                self.encoding.create(store, self.chunks, self.chunks, self.dtype)[...] = values
            data = store[self.encoding.key((0,) * len(index))].as_numpy_array().view(np.uint8)
        self.place.write(self.prefix + self.encoding.key(index), data)

    def read_chunk(self, index: tuple[int, ...]) -> Array:
        data = self.place.read(self.prefix + self.encoding.key(index))
        with storage_errors(f"decode a chunk of {self.place.name}"):
            if self.encoding.compressor is None:
                return data.view(self.dtype).reshape(self.chunks)
            from zarr.core.buffer.cpu import Buffer

            store: dict[str, Any] = {}
            array = self.encoding.create(store, self.chunks, self.chunks, self.dtype)
            store[self.encoding.key((0,) * len(index))] = Buffer.from_array_like(data)
            return np.asarray(array[...])

    def write_metadata(
        self, shape: tuple[int, ...], dimensions: tuple[str, ...], attributes: dict[str, Any]
    ) -> None:
        # xarray needs the dimensions named, and each format has its own way.
        if self.encoding.zarr_format == 3:
            more: dict[str, Any] = {"attributes": attributes, "dimension_names": dimensions}
        else:
            more = {"attributes": attributes | {"_ARRAY_DIMENSIONS": dimensions}}
        store: dict[str, Any] = {}
        self.encoding.create(store, shape, self.chunks, self.dtype, **more)
        _write_documents(self.place, self.prefix, store)


def write_group_metadata(place: Place, encoding: Encoding, attributes: dict[str, Any]) -> None:
    import zarr

    store: dict[str, Any] = {}
    zarr.create_group(store, zarr_format=encoding.zarr_format, attributes=attributes)  # type: ignore[arg-type]
    _write_documents(place, "", store)


def _write_documents(place: Place, prefix: str, store: dict[str, Any]) -> None:
    # The document that makes it open comes last.
    for key in sorted(store, key=lambda key: key != ".zattrs"):
        place.write(prefix + key, store[key].as_numpy_array().view(np.uint8))


def _copy(into: Array, values: Array) -> None:
    """NumPy transposes several times faster in squares that stay in the cache."""
    if values.ndim < 2 or values.strides[1] == values.itemsize:
        into[...] = values
        return
    for top in range(0, values.shape[0], _TILE):
        for left in range(0, values.shape[1], _TILE):
            square = slice(top, top + _TILE), slice(left, left + _TILE)
            into[square] = values[square]
