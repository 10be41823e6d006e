"""The entries that reach a minimum, sorted by row and column."""

import math
import numbers
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from torch import Tensor

from blockmm.dtypes import INT64, Array, DType
from blockmm.errors import InputError, StorageError, optional_package
from blockmm.forms.base import Form, Outcome, Sums, Writer
from blockmm.geometry import Box, ResultShape, ceil_div
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.storage.destination import ArraySpec, Destination
from blockmm.units import format_bytes, format_shape
from blockmm.verification.freivalds import Claim
from blockmm.verification.sampled_rows import check_sampled_rows


@dataclass(frozen=True, repr=False, eq=False)
class Entries(Outcome):
    shape: tuple[int, int]
    rows: Any
    columns: Any
    values: Any

    def to_scipy(self) -> Any:
        sparse = optional_package("scipy.sparse", purpose="to_scipy", install="scipy")
        return sparse.csr_array((self.values[...], (self.rows[...], self.columns[...])), shape=self.shape)

    def __repr__(self) -> str:
        return self._describe(f"{self.values.shape[0]:,} of {format_shape(self.shape)} {self.values.dtype}")


@dataclass(frozen=True)
class AtLeast(Form):
    minimum: float
    absolute: bool
    upper: bool
    mirrors: bool = False  # only the upper triangle is computed, but both are wanted

    @classmethod
    def of(cls, sums: Sums, destination: Destination, minimum: Any, absolute: bool, upper: bool) -> Self:
        sums.require_selectable()
        destination.require_group()
        if not isinstance(minimum, numbers.Real) or math.isnan(minimum):
            raise InputError(f"minimum is {minimum!r}: give a number")
        if upper and sums.shape.sides[0] != sums.shape.sides[1]:
            raise InputError(
                f"upper is for square products, and this one is {format_shape(sums.shape.sides)}"
            )
        minimum = int(minimum) if isinstance(minimum, numbers.Integral) else float(minimum)
        return cls(sums, destination, minimum, bool(absolute), bool(upper))

    @property
    def writer(self) -> type[Writer]:
        return AtLeastWriter

    @property
    def record(self) -> DType:
        return np.dtype([("rows", INT64), ("columns", INT64), ("values", self.sums.dtype)])

    def select(self, strip: Tensor, box: Box) -> tuple[Tensor, ...]:
        """Flat positions within the strip, and values."""
        minimum = self.minimum
        if not strip.is_floating_point():
            # Against a float, torch would compare in float32.
            minimum = math.ceil(max(-(2**63) + 1, min(2**63 - 1, minimum)))
        passes = strip >= minimum
        if self.absolute:
            passes |= strip <= -minimum
        if self.upper or self.mirrors:
            passes.triu_((1 if self.upper else 0) + box.rows.start - box.columns.start)
        positions = passes.view(-1).nonzero().view(-1)
        return positions, strip.take(positions)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Entries:
        return Entries(**vars(outcome), shape=self.sums.shape.sides, **arrays)

    @property
    def options(self) -> dict[str, Any]:
        return {"minimum": self.minimum, "absolute": self.absolute, "upper": self.upper}

    def on_triangle(self, is_symmetric: bool) -> Self | None:
        return replace(self, mirrors=not self.upper) if self.upper or is_symmetric else None

    def selected_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * (8 + self.sums.dtype.itemsize)

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return 2 * rows * columns + self.selected_bytes(rows, columns) + 4096

    def select_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return 2 * rows * columns / lane.traits.scan_rate

    def result_bytes(self, rows: int, columns: int) -> int:
        return 0

    def segment_length(self, budget: int) -> int:
        return max(16, min(1 << 21, budget // 64 // self.record.itemsize))

    def held_bytes(self, budget: int) -> int:
        return (
            self.destination.held_bytes(budget // 2) + 3 * self.segment_length(budget) * self.record.itemsize
        )


class AtLeastWriter(Writer):
    """Stores entries in segments as they come, and sorts them by row and column at the end."""

    def __init__(self, form: AtLeast, chunks: Chunks, budget: int) -> None:
        super().__init__(form, chunks, budget)
        self._form, self._sides, self._scratch = form, form.sums.shape.sides, form.destination.scratch
        self._record, self._segment_length = form.record, form.segment_length(budget)
        self._room = form.destination.place.free_bytes() if form.destination.place else budget // 2
        self._waiting: list[Array] = []
        self._seen = self._found = self._waiting_length = 0
        self._create(0)

    def _create(self, length: int) -> int:
        shape, chunk = ResultShape((length, 1), (True, False)), max(1, min(self._segment_length, length))
        for name in self._record.names or ():
            spec = ArraySpec(shape, self._record[name], (chunk, 1), ("entry", ""))
            self.arrays[name] = self._form.destination.create(name, spec)
        return chunk

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        positions, values = parts
        found = np.empty(len(values), self._record)
        found["rows"] = box.rows.start + positions // len(box.columns)
        found["columns"] = box.columns.start + positions % len(box.columns)
        found["values"] = values
        copies = 2 if self._form.mirrors else 1
        with self.lock:
            self._seen += copies * box.area
            self._found += copies * found.nbytes
            self._require_room()
            self._waiting.append(found)
            self._waiting_length += len(found)
            if self._waiting_length >= self._segment_length:
                self._store_waiting()
        return positions.nbytes + values.nbytes

    def _require_room(self) -> None:
        """Sorting needs as much room again. A projection is trusted only if it is far out, and not early."""
        expected = self._found * self._sides[0] * self._sides[1] // self._seen
        room = self._room
        if room is not None and (
            2 * self._found > room or (expected > 2 * room and self._found > room // 50)
        ):
            remedy = "raise minimum, or use topk" + ("" if self._form.on_disk else ", or give an out path")
            raise StorageError(
                f"too many entries pass: about {format_bytes(max(expected, self._found))} of them are "
                f"expected, sorting needs as much again, and {self._form.destination.name} has room for "
                f"{format_bytes(room)}; {remedy}"
            )

    def _store_waiting(self) -> None:
        found, self._waiting = np.concatenate([np.empty(0, self._record), *self._waiting]), []
        self._waiting_length = 0
        for start in range(0, len(found), self._segment_length):
            segments = [found[start : start + self._segment_length]]
            if self._form.mirrors:
                mirrored = segments[0][segments[0]["rows"] != segments[0]["columns"]]
                mirrored["rows"], mirrored["columns"] = mirrored["columns"].copy(), mirrored["rows"].copy()
                segments.append(mirrored)
            for segment in filter(len, segments):
                key = f"found-{segment['rows'].min()}-{segment['rows'].max()}-{uuid.uuid4().hex}"
                self._scratch.write(key, segment.view(np.uint8))

    def commit(self, box: Box) -> list[Box]:
        with self.lock:
            self._store_waiting()
        return [box]

    def _segments(self, rows: range) -> Iterator[Array]:
        for key in self._scratch.names():
            kind, *bounds = key.split("-")
            if kind == "found" and int(bounds[0]) < rows.stop and int(bounds[1]) >= rows.start:
                segment = self._scratch.read(key).view(self._record)
                yield segment[(segment["rows"] >= rows.start) & (segment["rows"] < rows.stop)]

    def _sorted(self, rows: range) -> Array:
        found = np.concatenate([np.empty(0, self._record), *self._segments(rows)])
        found = found[np.lexsort((found["columns"], found["rows"]))]
        # A tile that a killed run or a lost worker left unfinished has its entries here twice.
        is_new = np.ones(len(found), bool)
        is_new[1:] = (np.diff(found["rows"]) != 0) | (np.diff(found["columns"]) != 0)
        return found[is_new]

    def assemble(self) -> None:
        height = ceil_div(self._sides[0], 1 << 16) or 1
        counts = np.zeros(ceil_div(self._sides[0], height), np.int64)
        for segment in self._segments(range(self._sides[0])):
            counts += np.bincount(segment["rows"] // height, minlength=len(counts))
        batches = counts.cumsum() // (8 * self._segment_length)
        chunk_length = self._create(int(counts.sum()))
        ready, length = np.empty(0, self._record), 0
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(batches)) + 1), len(counts)]):
            ready = np.concatenate([ready, self._sorted(range(start * height, stop * height))])
            while len(ready) >= chunk_length or (len(ready) and stop == len(counts)):
                chunk, ready = ready[:chunk_length], ready[chunk_length:]
                for name, array in self.arrays.items():
                    array.write(Box(range(length, length + len(chunk)), range(1)), chunk[name][:, None])
                length += len(chunk)
        for array in self.arrays.values():
            array.trim(length)

    def verify(self, claim: Claim, memory: int) -> None:
        def selected(row: int, entries: Array) -> tuple[Array, Array, Array, float]:
            found, scores = (
                self._sorted(range(row, row + 1)),
                np.abs(entries) if self._form.absolute else entries,
            )
            if self._form.upper:
                scores[: row + 1] = -np.inf
            return found["columns"], found["values"], scores, self._form.minimum

        check_sampled_rows(claim, selected, self._form.destination.name, memory)
