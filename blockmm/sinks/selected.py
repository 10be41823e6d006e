"""Results that keep only some entries, as a zarr group of parallel arrays."""

import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from blockmm.dtypes import INT64, Array, DType
from blockmm.errors import StorageError
from blockmm.geometry import Box, ceil_div, cut_on_grid, round_up, within
from blockmm.planning.problem import Output
from blockmm.sinks.base import SelectionSink
from blockmm.sinks.place import Place, Provenance
from blockmm.sinks.zarr_array import Encoding, ZarrArray, write_group_metadata
from blockmm.units import format_bytes

# Not one for each sink, so that sinks can be pickled.
_lock = threading.RLock()
_NO_COLUMN = np.iinfo(np.int64).max


class _GroupSink(SelectionSink):
    _members: dict[str, ZarrArray]

    def __init__(self, place: Place, sides: tuple[int, int], dtype: DType, encoding: Encoding) -> None:
        self.place, self.dtype = place, dtype
        self._sides, self._encoding = sides, encoding

    @property
    def output(self) -> Output:
        return Output(self.dtype.itemsize, self.place.location is not None)

    @property
    def form(self) -> dict[str, Any]:
        return {"format": "zarr", **self._encoding.form}

    def _create(self, index_names: tuple[str, ...], chunks: tuple[int, ...]) -> None:
        dtypes = dict.fromkeys(index_names, INT64) | {"values": self.dtype}
        self._members = {
            name: ZarrArray(self.place, f"{name}/", dtype, chunks, self._encoding)
            for name, dtype in dtypes.items()
        }
        self.place.create_folders(dtypes)

    def _seal(self, shape: tuple[int, ...], dimensions: tuple[str, ...], provenance: Provenance) -> None:
        for member in self._members.values():
            member.write_metadata(shape, dimensions, {})
        write_group_metadata(self.place, self._encoding, {"blockmm": provenance})

    def open(self) -> dict[str, Any]:
        import zarr

        arrays = dict(zarr.open_group(self.place.store(), mode="r").arrays())
        return arrays if self.place.location else {name: array[...] for name, array in arrays.items()}


@dataclass
class _Band:
    """The best entries so far of one chunk of rows."""

    columns: Array
    values: Array
    entries_left: int


class LargestSink(_GroupSink):
    """Merges each row's best entries over its tiles."""

    def __init__(
        self,
        place: Place,
        sides: tuple[int, int],
        dtype: DType,
        encoding: Encoding,
        count: int,
        exclude_self: bool,
    ) -> None:
        super().__init__(place, sides, dtype, encoding)
        self._count, self._exclude_self = count, exclude_self
        self._bands: dict[range, _Band] = {}

    @property
    def reserved_bytes(self) -> int:
        return 0 if self.place.location else 3 * self.stored_bytes((1, 1))

    def stored_bytes(self, chunks: tuple[int, int]) -> int:
        return round_up(self._sides[0], chunks[0]) * self._count * (8 + self.dtype.itemsize)

    def start(self, chunks: tuple[int, int]) -> None:
        super().start(chunks)
        self._create(("indices",), (chunks[0], self._count))

    def _band(self, row: int) -> tuple[range, _Band]:
        top = row - row % self.chunks[0]
        rows = range(top, min(top + self.chunks[0], self._sides[0]))
        if rows not in self._bands:
            shape = len(rows), self._count
            self._bands[rows] = _Band(
                np.full(shape, _NO_COLUMN), np.zeros(shape, self.dtype), len(rows) * self._sides[1]
            )
        return rows, self._bands[rows]

    def put(self, box: Box, parts: tuple[Array, ...]) -> None:
        for rows in cut_on_grid(box.rows, self.chunks[0]):
            new_columns, new_values = (part[within(rows, box.rows)] for part in parts)
            if self._exclude_self:
                new_columns = np.where(new_columns == np.array(rows)[:, None], _NO_COLUMN, new_columns)
            with _lock:
                band_rows, band = self._band(rows.start)
                old_columns, old_values = (
                    part[within(rows, band_rows)] for part in (band.columns, band.values)
                )
                # A strip that is put again replaces what it gave before.
                old_columns[(old_columns >= box.columns.start) & (old_columns < box.columns.stop)] = (
                    _NO_COLUMN
                )
                columns, values = np.hstack([old_columns, new_columns]), np.hstack([old_values, new_values])
                # NumPy sorts NaN last.
                order = np.lexsort((columns, -values, columns == _NO_COLUMN))[:, : self._count]
                old_columns[...] = np.take_along_axis(columns, order, 1)
                old_values[...] = np.take_along_axis(values, order, 1)

    def commit(self, box: Box) -> list[Box]:
        finished = []
        for rows in cut_on_grid(box.rows, self.chunks[0]):
            with _lock:
                band_rows, band = self._band(rows.start)
                band.entries_left -= len(rows) * len(box.columns)
                if band.entries_left:
                    continue
                del self._bands[band_rows]
            index = band_rows.start // self.chunks[0], 0
            self._members["indices"].write_chunk(index, band.columns)
            self._members["values"].write_chunk(index, band.values)
            finished.append(Box(band_rows, range(self._sides[1])))
        return finished

    def row(self, index: int) -> tuple[Array, Array]:
        chunk, row = divmod(index, self.chunks[0])
        columns, values = (member.read_chunk((chunk, 0))[row] for member in self._members.values())
        return columns, values

    def seal(self, provenance: Provenance) -> None:
        self._seal((self._sides[0], self._count), ("row", "rank"), provenance)


class AtLeastSink(_GroupSink):
    """Sets entries aside in segments as they come, and sorts them by row and column at the end."""

    def __init__(
        self,
        place: Place,
        sides: tuple[int, int],
        dtype: DType,
        encoding: Encoding,
        mirrors: bool,
        memory: int,
    ) -> None:
        """`mirrors`: only the upper triangle is computed, but both are wanted."""
        super().__init__(place, sides, dtype, encoding)
        self._mirrors = mirrors
        self._record = np.dtype([("rows", INT64), ("columns", INT64), ("values", dtype)])
        self._segment_length = max(16, min(1 << 21, memory // 64 // self._record.itemsize))
        self._waiting: list[Array] = []
        self._seen = self._found = self._length = 0

    @property
    def reserved_bytes(self) -> int:
        held = 0 if self.place.location else self.place.free_bytes() or 0
        return held + 3 * self._segment_length * self._record.itemsize

    def stored_bytes(self, chunks: tuple[int, int]) -> int:
        return 0

    def start(self, chunks: tuple[int, int]) -> None:
        super().start(chunks)
        self._room = self.place.free_bytes()
        self._create(("rows", "columns"), (self._segment_length,))

    def put(self, box: Box, parts: tuple[Array, ...]) -> None:
        positions, values = parts
        found = np.empty(len(values), self._record)
        found["rows"] = box.rows.start + positions // len(box.columns)
        found["columns"] = box.columns.start + positions % len(box.columns)
        found["values"] = values
        with _lock:
            self._seen += box.area * (1 + self._mirrors)
            self._found += found.nbytes * (1 + self._mirrors)
            self._require_room()
            self._waiting.append(found)
            if sum(map(len, self._waiting)) >= self._segment_length:
                self._set_aside()

    def _require_room(self) -> None:
        """Sorting needs as much room again. A projection is trusted only if it is far out, and not early."""
        expected = self._found * self._sides[0] * self._sides[1] // self._seen
        room = self._room
        if room is not None and (
            2 * self._found > room or (expected > 2 * room and self._found > room // 50)
        ):
            remedy = "raise minimum, or use topk" + ("" if self.place.location else ", or give an out path")
            raise StorageError(
                f"too many entries pass: about {format_bytes(max(expected, self._found))} of them are "
                f"expected, sorting needs as much again, and {self.place.name} has room for "
                f"{format_bytes(room)}; {remedy}"
            )

    def _set_aside(self) -> None:
        found, self._waiting = np.concatenate([np.empty(0, self._record), *self._waiting]), []
        for start in range(0, len(found), self._segment_length):
            segments = [found[start : start + self._segment_length]]
            if self._mirrors:
                mirrored = segments[0][segments[0]["rows"] != segments[0]["columns"]]
                mirrored["rows"], mirrored["columns"] = mirrored["columns"].copy(), mirrored["rows"].copy()
                segments.append(mirrored)
            for segment in filter(len, segments):
                key = f"found-{segment['rows'].min()}-{segment['rows'].max()}-{uuid.uuid4().hex}"
                self.place.write(key, segment.view(np.uint8), aside=True)

    def commit(self, box: Box) -> list[Box]:
        with _lock:
            self._set_aside()
        return [box]

    def _segments(self, rows: range) -> Iterator[Array]:
        for key in self.place.asides():
            kind, *bounds = key.split("-")
            if kind == "found" and int(bounds[0]) < rows.stop and int(bounds[1]) >= rows.start:
                segment = self.place.read(key, aside=True).view(self._record)
                yield segment[(segment["rows"] >= rows.start) & (segment["rows"] < rows.stop)]

    def _sorted(self, rows: range) -> Array:
        found = np.concatenate([np.empty(0, self._record), *self._segments(rows)])
        found = found[np.lexsort((found["columns"], found["rows"]))]
        # A tile that was cut short and done again has left its entries twice.
        is_new = np.ones(len(found), bool)
        is_new[1:] = (np.diff(found["rows"]) != 0) | (np.diff(found["columns"]) != 0)
        return found[is_new]

    def assemble(self) -> None:
        height = ceil_div(self._sides[0], 1 << 16) or 1
        counts = np.zeros(ceil_div(self._sides[0], height), np.int64)
        for segment in self._segments(range(self._sides[0])):
            counts += np.bincount(segment["rows"] // height, minlength=len(counts))
        edges = [
            0,
            *(np.flatnonzero(np.diff(counts.cumsum() // (8 * self._segment_length))) + 1),
            len(counts),
        ]
        chunk_length = max(1, min(self._segment_length, int(counts.sum())))
        self._create(("rows", "columns"), (chunk_length,))
        ready, self._length = np.empty(0, self._record), 0
        for start, stop in pairwise(edges):
            ready = np.concatenate([ready, self._sorted(range(start * height, stop * height))])
            while len(ready) >= chunk_length or (len(ready) and stop == len(counts)):
                chunk, ready = ready[:chunk_length], ready[chunk_length:]
                for name, member in self._members.items():
                    member.write_chunk((self._length // chunk_length,), chunk[name])
                self._length += len(chunk)

    def row(self, index: int) -> tuple[Array, Array]:
        found = self._sorted(range(index, index + 1))
        return found["columns"], found["values"]

    def seal(self, provenance: Provenance) -> None:
        self._seal((self._length,), ("entry",), provenance)
