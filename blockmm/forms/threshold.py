"""The entries that reach a minimum, sorted by row and column."""

import math
import numbers
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from torch import Tensor

from blockmm.errors import InputError, StorageError, log
from blockmm.forms.base import Form, Strip, Sums, Writer, WriterSetup
from blockmm.forms.filter import Capacity, Filter, above_diagonal, has_nan
from blockmm.forms.order import Order
from blockmm.forms.selection import SelectionNeeds, require_selectable
from blockmm.matrix.matrix import Matrix
from blockmm.metrics.base import Rescoring
from blockmm.planning.coverage import Coverage
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.results.selections import Entries
from blockmm.store.destination import ArraySpec, Destination
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.util.dtypes import INT64, Array, DType, is_exact
from blockmm.util.geometry import Box, ResultShape, ceil_div, cut
from blockmm.util.units import format_bytes, format_shape
from blockmm.verification.claim import Claim
from blockmm.verification.entries import LEAST_MEMORY, check_selection, sample_around, sample_rows

_SEGMENTS_PER_BATCH = 6  # a segment is a 64th of the memory, and sorting a batch takes five times its size
_BINS = 4096


@dataclass(frozen=True, eq=False)
class ThresholdForm(Form):
    """Keeps the entries whose score reaches a minimum."""

    minimum: float  # of the score, which for a distance is its negative
    absolute: bool
    upper: bool
    rescoring: Rescoring | None

    @classmethod
    def of(
        cls,
        sums: Sums,
        destination: Destination,
        minimum: Any,
        absolute: bool,
        upper: bool,
        maximum: Any = None,
    ) -> Self:
        require_selectable(sums, destination, absolute)
        name, bound = ("maximum", maximum) if sums.metric.lower_is_better else ("minimum", minimum)
        if (minimum if sums.metric.lower_is_better else maximum) is not None:
            raise InputError("metric 'euclidean' takes a maximum, and the others a minimum")
        if not isinstance(bound, numbers.Real) or bound != bound:
            raise InputError(f"{name} is {bound!r}: give a number")
        if upper and sums.shape.sides[0] != sums.shape.sides[1]:
            raise InputError(
                f"upper is for square products, and this one is {format_shape(sums.shape.sides)}"
            )
        number = int(bound) if isinstance(bound, numbers.Integral) else float(bound)
        least_score = -number if sums.metric.lower_is_better else number
        rescoring = sums.metric.rescoring_for_minimum(sums.dtype, sums.error, least_score)
        if rescoring and rescoring.is_optional and sums.error == math.inf:
            log.warning("with strassen, rounding may keep duplicates under a minimum so near to 1")
            rescoring = None
        return cls(sums, destination, least_score, bool(absolute), bool(upper), rescoring)

    @cached_property
    def order(self) -> Order:
        return Order(self.sums, self.absolute, self.rescoring)

    def needs(self, coverage: Coverage) -> "ThresholdNeeds":
        return ThresholdNeeds(self)

    def writer(self, setup: WriterSetup) -> Writer:
        return ThresholdWriter(self, setup)

    @property
    def record(self) -> DType:
        return np.dtype([("rows", INT64), ("columns", INT64), ("values", self.sums.dtype)])

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        assert strip.side_input is not None
        order, room = self.order, Capacity.of(*strip.box.shape)
        cutoffs = order.entry_cutoffs(strip.side_input, strip.sums.dtype)
        if (self.upper or strip.coverage.is_triangular) and strip.box.rows.stop > strip.box.columns.start:
            strip = above_diagonal(strip, order.blank, room)
        for strip_filter in [
            strip_filter.launch(cutoffs) for strip_filter in Filter.over(strip, order, room)
        ]:
            yield from strip_filter.candidates()

    @property
    def least_passing(self) -> float:
        """The least value of the sums' type that reaches the minimum. torch would round to the nearest."""
        if is_exact(self.sums.dtype):
            return math.ceil(max(-(2**63) + 1, min(2**63 - 1, self.minimum)))
        largest = float(np.finfo(self.sums.dtype).max)
        if abs(self.minimum) > largest:
            return math.inf if self.minimum > 0 else -math.inf if self.minimum == -math.inf else -largest
        nearest = self.sums.dtype.type(self.minimum)
        return float(nearest if float(nearest) >= self.minimum else np.nextafter(nearest, np.inf))

    def checking_bytes(self, claim: Claim, chunks: Chunks) -> int:
        return LEAST_MEMORY

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        def stretch(entries: range) -> list[Array]:
            return [arrays[name].read(Box(entries, range(1)))[:, 0] for name in ("rows", "columns", "values")]

        def scores_of(row: int, entries: Array) -> Array:
            if self.upper:
                entries[: max(0, row + 1 - sample.columns.start)] = np.nan
            return self.order.scores(entries)

        length, sample = arrays["rows"].sides[0], sample_rows(claim, memory)
        if not is_thorough:
            start = int(np.random.default_rng().integers(max(1, length)))
            sample = sample_around(
                claim,
                *([int(part[0]) for part in stretch(range(start, start + 1))[:2]] if length else (0, 0)),
            )
        found = [stretch(range(0))]
        for entries in cut(range(length), self.segment_length(memory)):
            rows, columns, values = stretch(entries)
            is_sampled = (
                np.isin(rows, sample.rows)
                & (columns >= sample.columns.start)
                & (columns < sample.columns.stop)
            )
            found.append([rows[is_sampled], columns[is_sampled], values[is_sampled]])
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        kept = ((columns[rows == row], values[rows == row], self.least_passing) for row in sample.rows)
        check_selection(claim, sample, kept, scores_of, self.destination.name, memory)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Entries:
        return Entries(**vars(outcome), shape=self.sums.shape.sides, **arrays)

    @property
    def options(self) -> dict[str, Any]:
        bound = {"maximum": -self.minimum} if self.sums.metric.lower_is_better else {"minimum": self.minimum}
        return bound | {"absolute": self.absolute, "upper": self.upper}

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        return self.upper or is_symmetric

    def without_rescoring(self) -> Self | None:
        return replace(self, rescoring=None) if self.rescoring and self.rescoring.is_optional else None

    def segment_length(self, budget: int) -> int:
        return max(16, min(1 << 21, budget // 64 // self.record.itemsize))


class ThresholdNeeds(SelectionNeeds):
    def __init__(self, form: ThresholdForm) -> None:
        super().__init__(form.order, form.destination)
        self._form = form

    def result_bytes(self, rows: int, columns: int) -> int:
        return 0

    def held_bytes(self, budget: int) -> int:
        """Allow a result in memory half of the budget, since its size is unknown, and a few segments."""
        segment_bytes = self._form.segment_length(budget) * self._form.record.itemsize
        return self.destination.held_bytes(budget // 2) + 3 * segment_bytes


@dataclass
class _TileEntries:
    waiting: list[Array] = field(default_factory=list)
    length: int = 0
    manifest: list[ManifestEntry] = field(default_factory=list)


class ThresholdWriter(Writer):
    """Stores each tile's entries in segments as they come, and sorts them by row and column at the end."""

    def __init__(self, form: ThresholdForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._form, self._sides, self._scratch = form, form.sums.shape.sides, form.destination.scratch
        self._record, self._segment_length = form.record, form.segment_length(setup.budget)
        self._room = (
            form.destination.result_store.free_bytes() if form.destination.result_store else setup.budget // 2
        )
        self._tiles: dict[int, _TileEntries] = defaultdict(_TileEntries)  # by thread
        self._seen = self._found = 0
        self._lock = threading.Lock()
        self._is_on_disk = form.destination.result_store is not None
        # Where one triangle is computed and both are wanted, each entry is also stored transposed.
        self._is_mirrored = setup.coverage.is_triangular and not form.upper
        self._copies = 2 if self._is_mirrored else 1
        self._create(0)

    def _create(self, length: int) -> int:
        shape, chunk = ResultShape((length, 1), (True, False)), max(1, min(self._segment_length, length))
        for name in self._record.names or ():
            self.create(name, ArraySpec(shape, self._record[name], (chunk, 1), ("entry", "")))
        return chunk

    def side_input(self, box: Box) -> Array:
        form = self._form
        with self._lock:
            self._seen += self._copies * box.area
        # An entry that rounding has put below the metric's least score counts as that score.
        cutoff = -math.inf if form.minimum <= -form.sums.metric.limit else form.least_passing
        return np.full(len(box.rows), cutoff, form.sums.dtype)

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        form, (rows, columns, values, nan_flag) = self._form, parts
        self.saw_nan |= has_nan(nan_flag)
        passes = form.order.scores(values) >= form.least_passing
        if form.upper or self._is_mirrored:
            passes &= columns > rows if form.upper else columns >= rows
        found = np.empty(np.count_nonzero(passes), self._record)
        found["rows"], found["columns"], found["values"] = rows[passes], columns[passes], values[passes]
        with self._lock:
            self._found += self._copies * found.nbytes
            self._require_room()
            tile = self._tiles[threading.get_ident()]
        tile.waiting.append(found)
        tile.length += len(found)
        # No more wait than one part could give, which is what each lane's budget allows for.
        if tile.length >= min(self._segment_length, Capacity.of(*box.shape).downloaded):
            self._store_waiting(tile)
        return found.nbytes

    def _require_room(self) -> None:
        """Sorting needs as much room again. A projection is trusted only if it is far out, and not early."""
        expected = self._found * self._sides[0] * self._sides[1] // self._seen
        room = self._room
        if room is not None and (
            2 * self._found > room or (expected > 2 * room and self._found > room // 50)
        ):
            remedy = (
                "lower maximum" if self._form.sums.metric.lower_is_better else "raise minimum"
            ) + ", or use topk"
            remedy += "" if self._is_on_disk else ", or give an out path"
            raise StorageError(
                f"too many entries pass: about {format_bytes(max(expected, self._found))} of them are "
                f"expected, sorting needs as much again, and {self._form.destination.name} has room for "
                f"{format_bytes(room)}; {remedy}"
            )

    def _store_waiting(self, tile: _TileEntries) -> None:
        found, tile.waiting, tile.length = np.concatenate([np.empty(0, self._record), *tile.waiting]), [], 0
        for start in range(0, len(found), self._segment_length):
            segments = [found[start : start + self._segment_length]]
            if self._is_mirrored:
                mirrored = segments[0][segments[0]["rows"] != segments[0]["columns"]]
                mirrored["rows"], mirrored["columns"] = mirrored["columns"].copy(), mirrored["rows"].copy()
                segments.append(mirrored)
            for segment in filter(len, segments):
                key = f"found-{segment['rows'].min()}-{segment['rows'].max()}-{uuid.uuid4().hex}"
                self._scratch.write(key, segment.view(np.uint8))
                if self._is_on_disk:
                    tile.manifest.append(
                        manifest_entry_for(key, segment.view(np.uint8), checksum=True, is_scratch=True)
                    )

    def commit(self, box: Box) -> list[Finished]:
        with self._lock:
            tile = self._tiles.pop(threading.get_ident(), _TileEntries())
        self._store_waiting(tile)
        return [Finished(box, tile.manifest)]

    def _segments(self, positions: range) -> Iterator[tuple[Array, Array]]:
        """The entries at these positions of the flattened product, and their offsets from the first."""
        width, stretch = self._sides[1], self._segment_length * self._record.itemsize
        for key, size in self._sizes.items():
            first, last = map(int, key.split("-")[1:3])
            if first * width < positions.stop and (last + 1) * width > positions.start:
                # An earlier run may have had more memory, and longer segments.
                for start in range(0, size, stretch):
                    entries = self._scratch.read(key, slice(start, start + stretch)).view(self._record)
                    offsets = entries["rows"] * width + entries["columns"] - positions.start
                    is_within = (offsets >= 0) & (offsets < len(positions))
                    yield entries[is_within], offsets[is_within]

    def _in_order(self, positions: range, most: int) -> Iterator[Array]:
        """The entries at these positions, of which there are `most` or fewer, in batches that fit memory."""
        limit = _SEGMENTS_PER_BATCH * self._segment_length
        if most <= limit or len(positions) == 1:
            if most:
                entries, offsets = map(np.concatenate, zip(*self._segments(positions), strict=True))
                # A tile that a killed run or a lost worker left unfinished has its entries here twice.
                yield entries[np.unique(offsets, return_index=True)[1]]
            return
        bins = list(cut(positions, ceil_div(len(positions), _BINS)))
        counts = sum(
            np.bincount(offsets // len(bins[0]), minlength=len(bins))
            for _, offsets in self._segments(positions)
        )
        start, total = positions.start, 0
        for part, count in zip(bins, np.asarray(counts).tolist(), strict=True):
            if total + count > limit:
                yield from self._in_order(range(start, part.start), total)
                start, total = part.start, 0
            total += count
        yield from self._in_order(range(start, positions.stop), total)

    def assemble(self) -> list[ManifestEntry]:
        self._sizes = self._scratch.sizes([key for key in self._scratch.names() if key.startswith("found-")])
        most = sum(self._sizes.values()) // self._record.itemsize
        chunk_length = self._create(most)
        ready, length, manifest = np.empty(0, self._record), 0, []
        for batch in chain(self._in_order(range(self._sides[0] * self._sides[1]), most), [None]):
            ready = ready if batch is None else np.concatenate([ready, batch])
            while len(ready) >= (1 if batch is None else chunk_length):
                chunk, ready = ready[:chunk_length], ready[chunk_length:]
                for name, array in self.arrays.items():
                    manifest += array.write(
                        Box(range(length, length + len(chunk)), range(1)), chunk[name][:, None]
                    )
                length += len(chunk)
        for array in self.arrays.values():
            array.trim(length)
        return manifest
