"""The form that keeps the entries which reach a minimum, sorted by row and column.

The product C is computed in rectangles called *tiles*, and filtered on the device in *strips* of rows. The
entries that pass wait in *segments*, which are unsorted scratch files, until all are sorted at the end. To
*rescore* an entry is to compute it again, more precisely, from its row of A and its column of B.
"""

import math
import numbers
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from blockmm.errors import InputError, StorageError, log
from blockmm.forms.base import SearchForm, Strip, Sums, TileScan, TileSearch, Writer, WriterSetup
from blockmm.forms.diagonal import Diagonal
from blockmm.forms.filter import Capacity, Filter, above_diagonal
from blockmm.forms.order import Order
from blockmm.forms.segments import SegmentSorter, segment_key
from blockmm.forms.selection import SelectionNeeds, anomalies_among, require_selectable
from blockmm.forms.tile_search import ShortlistSearch
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import as_array
from blockmm.metrics.base import Rescoring
from blockmm.planning.coverage import Coverage
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.results.selections import Entries
from blockmm.store.destination import ArraySpec, Destination
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.util.dtypes import INT64, Array, DType, is_exact
from blockmm.util.geometry import Box, ResultShape, cut
from blockmm.util.units import format_bytes, format_shape
from blockmm.verification.claim import Claim
from blockmm.verification.entries import LEAST_MEMORY, check_selection, sample_around, sample_rows

_FIELDS = "rows", "columns", "values"  # of a record, and so the names of the result's arrays


@dataclass(frozen=True, eq=False)
class ThresholdForm(SearchForm):
    """Keeps the entries whose score reaches a minimum."""

    minimum: float  # of the score, which for a distance is its negative
    absolute: bool  # whether only magnitudes count
    upper: Diagonal | None  # if only the entries above this diagonal are wanted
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
        """Make the form that the user's arguments ask for, or refuse them."""
        require_selectable(sums, destination, absolute)
        bounds = {"minimum": minimum, "maximum": maximum}
        name = "maximum" if sums.metric.lower_is_better else "minimum"
        bound = bounds.pop(name)
        if any(other is not None for other in bounds.values()):
            raise InputError("metric 'euclidean' takes a maximum, and the others a minimum")
        if bound is None:
            raise InputError(f"threshold needs a {name} (--{name}): give a number")
        if not isinstance(bound, numbers.Real) or bound != bound:
            raise InputError(f"{name} is {bound!r}: give a number")
        diagonal = _diagonal_for_upper(sums) if upper else None
        number = int(bound) if isinstance(bound, numbers.Integral) else float(bound)
        least_score = -number if sums.metric.lower_is_better else number
        rescoring = sums.metric.rescoring_for_minimum(sums.dtype, sums.error, least_score)
        # Rescoring needs a bound on each entry's error to find its candidates, and Strassen gives none.
        if rescoring and rescoring.is_optional and sums.error == math.inf:
            log.warning("with strassen, rounding may keep duplicates under a minimum so near to 1")
            rescoring = None
        return cls(sums, destination, least_score, bool(absolute), diagonal, rescoring)

    @cached_property
    def order(self) -> Order:
        return Order(self.sums, self.absolute, self.rescoring)

    @property
    def is_upper_triangle(self) -> bool:
        """Whether only entries above C's own main diagonal are wanted."""
        return self.upper is not None and self.upper.offset == 0

    def needs(self, coverage: Coverage) -> "ThresholdNeeds":
        return ThresholdNeeds(self)

    def writer(self, setup: WriterSetup) -> Writer:
        return ThresholdWriter(self, setup)

    @property
    def record(self) -> DType:
        """The type in which one kept entry waits to be sorted."""
        return np.dtype([("rows", INT64), ("columns", INT64), ("values", self.sums.dtype)])

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Yield the entries that may reach the minimum, which the side input gives for each row."""
        assert strip.side_input is not None
        capacity = Capacity.of(*strip.box.shape)
        order = replace(self.order, tally=strip.tally)
        cutoffs = order.entry_cutoffs(strip.side_input, strip.sums.dtype)
        reaches_below_diagonal = strip.box.rows.stop > strip.box.columns.start
        if (self.is_upper_triangle or strip.coverage.is_triangular) and reaches_below_diagonal:
            strip = above_diagonal(strip, order.blank, capacity)
        # All passes are queued on the device before the host waits for any.
        filters = [each.launch(cutoffs) for each in Filter.over(strip, order, capacity)]
        for strip_filter in filters:
            yield from strip_filter.candidates()

    def tile_search(self, scan: TileScan) -> TileSearch:
        return ShortlistSearch(scan, self.order)

    @property
    def least_passing(self) -> float:
        """The least value of the sums' type that reaches the minimum. torch would round to the nearest."""
        # Integers are kept above the least int64, which marks the entries that must not be selected.
        if is_exact(self.sums.dtype):
            return math.ceil(max(-(2**63) + 1, min(2**63 - 1, self.minimum)))
        largest = float(np.finfo(self.sums.dtype).max)
        if self.minimum > largest:
            return math.inf
        if self.minimum < -largest:
            return -math.inf if self.minimum == -math.inf else -largest
        nearest = self.sums.dtype.type(self.minimum)
        return float(nearest if float(nearest) >= self.minimum else np.nextafter(nearest, np.inf))

    def checking_bytes(self, claim: Claim, chunks: Chunks) -> int:
        return LEAST_MEMORY

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        """Recompute a sample of C, and compare it with the entries that were kept there."""

        def read(entries: range) -> list[Array]:
            return [arrays[name].read(Box(entries, range(1)))[:, 0] for name in _FIELDS]

        def scores_of(row: int, entries: Array) -> Array:
            if self.upper:
                entries[~self.upper.is_above(row, as_array(sample.columns))] = (
                    np.nan
                )  # They are not eligible.
            return self.order.scores(entries)

        # A thorough check samples whole rows. A quick one looks around one kept entry, if there is any.
        length = arrays["rows"].sides[0]
        if is_thorough:
            sample = sample_rows(claim, memory)
        elif length:
            chosen = int(np.random.default_rng().integers(length))
            rows, columns, _ = read(range(chosen, chosen + 1))
            sample = sample_around(claim, int(rows[0]), int(columns[0]))
        else:
            sample = sample_around(claim, 0, 0)

        # The empty read gives `concatenate` something to join even if nothing was kept.
        found = [read(range(0))]
        for entries in cut(range(length), self.segment_length(memory)):
            rows, columns, values = read(entries)
            is_sampled = np.isin(rows, sample.rows)
            is_sampled &= (columns >= sample.columns.start) & (columns < sample.columns.stop)
            found.append([rows[is_sampled], columns[is_sampled], values[is_sampled]])
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        kept = ((columns[rows == row], values[rows == row], self.least_passing) for row in sample.rows)
        check_selection(claim, sample, kept, scores_of, self.destination.name, memory)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Entries:
        return Entries(**vars(outcome), shape=self.sums.shape.sides, **arrays)

    @property
    def options(self) -> dict[str, Any]:
        bound = {"maximum": -self.minimum} if self.sums.metric.lower_is_better else {"minimum": self.minimum}
        # Stored results are recognised by a hash of these, so the usual diagonal is left out.
        diagonal = {"diagonal": self.upper.description} if self.upper and not self.is_upper_triangle else {}
        return bound | {"absolute": self.absolute, "upper": self.upper is not None} | diagonal

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        rows, columns = self.sums.shape.sides
        return is_symmetric or (self.is_upper_triangle and rows == columns)

    def without_rescoring(self) -> Self | None:
        return replace(self, rescoring=None) if self.rescoring and self.rescoring.is_optional else None

    def segment_length(self, budget: int) -> int:
        """Return how many records go into a scratch file, so that it takes a 64th of the host budget."""
        return max(16, min(1 << 21, budget // 64 // self.record.itemsize))


def _diagonal_for_upper(sums: Sums) -> Diagonal:
    """Return the diagonal above which `upper` keeps entries, or refuse a product that has none."""
    sides = sums.shape.sides
    diagonal = sums.diagonal
    if sides[0] != sides[1]:
        if diagonal is None:
            raise InputError(
                f"upper is for square products, or for two subsets of one matrix, and this product is "
                f"{format_shape(sides)}: select both from one x = open_matrix(…)"
            )
        return diagonal
    if diagonal is not None and not diagonal.offset:
        return diagonal
    # Programs rely on a square product of two slices having its own diagonal, wherever the slices start.
    if diagonal is not None:
        log.warning(
            "upper keeps the entries above this square product's own diagonal, although its two slices start "
            "at different positions: leave upper out to have all their pairs"
        )
    return Diagonal.main(sides)


class ThresholdNeeds(SelectionNeeds):
    def __init__(self, form: ThresholdForm) -> None:
        super().__init__(form.order, form.destination)
        self._form = form

    def result_bytes(self, rows: int, columns: int) -> int:
        """Return 0, which says that the size depends on the data."""
        return 0

    def held_bytes(self, budget: int) -> int:
        """Allow a result in memory half of the budget, since its size is unknown, and a few segments."""
        segment_bytes = self._form.segment_length(budget) * self._form.record.itemsize
        return self.destination.held_bytes(budget // 2) + 3 * segment_bytes


@dataclass
class _TileEntries:
    """What has been found so far in the tile that one thread is putting."""

    waiting: list[Array] = field(default_factory=list)  # records that are in no segment yet
    waiting_count: int = 0
    last_seen: Box | None = None  # the rectangle whose cutoffs were asked for last
    manifest: list[ManifestEntry] = field(default_factory=list)  # of the tile's segments


class ThresholdWriter(Writer):
    """Stores each tile's entries in segments as they come, and sorts them by row and column at the end."""

    def __init__(self, form: ThresholdForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._form = form
        self._record = form.record
        self._segment_length = form.segment_length(setup.budget)
        result_store = form.destination.result_store
        self._is_on_disk = result_store is not None
        self._free_bytes = result_store.free_bytes() if result_store else setup.budget // 2
        # Where one triangle is computed and both are wanted, each entry is also stored transposed.
        self._is_mirrored = setup.coverage.is_triangular and not form.upper
        self._copies = 2 if self._is_mirrored else 1
        # Where the vectors are out of order, either an entry of the triangle or its transpose is wanted.
        self._may_transpose = setup.coverage.is_triangular and bool(form.upper) and not form.is_upper_triangle

        self._lock = threading.Lock()  # for the next three
        self._tiles_by_thread: dict[int, _TileEntries] = defaultdict(_TileEntries)
        self._seen_entries = 0
        self._found_bytes = 0
        self._create_arrays(0)

    def _create_arrays(self, length: int) -> int:
        """Make the result's three vectors anew with this length, and return the length of their chunks."""
        shape = ResultShape((length, 1), (True, False))
        chunk_length = max(1, min(self._segment_length, length))
        for name in _FIELDS:
            self.create(name, ArraySpec(shape, self._record[name], (chunk_length, 1), ("entry", "")))
        return chunk_length

    def side_input(self, box: Box) -> Array:
        """Return the cutoff of each of a strip's rows, and count the strip as seen."""
        form = self._form
        with self._lock:
            tile = self._tiles_by_thread[threading.get_ident()]
            # A scan asks about its whole tile twice, or once and then about the tile's strips after all.
            if tile.last_seen and box.rows.start == tile.last_seen.rows.start:
                self._seen_entries -= self._copies * tile.last_seen.area
            self._seen_entries += self._copies * box.area
            tile.last_seen = box
        # An entry that rounding has put below the metric's least score counts as that score.
        cutoff = -math.inf if form.minimum <= -form.sums.metric.limit else form.least_passing
        return np.full(len(box.rows), cutoff, form.sums.dtype)

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        """Keep the downloaded candidates whose final values pass and that lie in the wanted part of C."""
        form = self._form
        rows, columns, values, nan_flag = parts
        passes = form.order.scores(values) >= form.least_passing
        if self.setup.coverage.is_triangular:
            passes &= columns >= rows
        if form.upper:
            if self._may_transpose:
                stays = form.upper.is_above(rows, columns)
                rows, columns = np.where(stays, rows, columns), np.where(stays, columns, rows)
            passes &= form.upper.is_above(rows, columns)
        found = np.empty(np.count_nonzero(passes), self._record)
        found["rows"] = rows[passes]
        found["columns"] = columns[passes]
        found["values"] = values[passes]
        self.anomalies |= anomalies_among(found["values"], nan_flag, self._form.sums)

        with self._lock:
            self._found_bytes += self._copies * found.nbytes
            self._require_space()
            tile = self._tiles_by_thread[threading.get_ident()]
        tile.waiting.append(found)
        tile.waiting_count += len(found)
        # No more records may wait than one download could give, which is what each lane's budget allows for.
        if tile.waiting_count >= min(self._segment_length, Capacity.of(*box.shape).downloaded):
            self._store_waiting(tile)
        return found.nbytes

    def _require_space(self) -> None:
        """Stop a run whose entries will not fit their destination, where sorting needs as much again."""
        free, found = self._free_bytes, self._found_bytes
        if free is None:
            return
        # This extrapolates from the entries seen so far to all of C.
        expected = found * math.prod(self._form.sums.shape.sides) // self._seen_entries
        # The first strips may be unlike the rest, so a projection counts only if it exceeds the room twice
        # over, and a 50th of the room is already used. Both are heuristics.
        is_projected_too_large = expected > 2 * free and found > free // 50
        if 2 * found <= free and not is_projected_too_large:
            return
        remedy = "lower maximum" if self._form.sums.metric.lower_is_better else "raise minimum"
        remedy += ", or use topk" if self._is_on_disk else ", or use topk, or give an out path"
        raise StorageError(
            f"too many entries pass: about {format_bytes(max(expected, found))} of them are "
            f"expected, sorting needs as much again, and {self._form.destination.name} has room for "
            f"{format_bytes(free)}; {remedy}"
        )

    def _store_waiting(self, tile: _TileEntries) -> None:
        """Write a tile's waiting records, and any mirror images, as segments."""
        found = np.concatenate([np.empty(0, self._record), *tile.waiting])
        tile.waiting = []
        tile.waiting_count = 0
        for start in range(0, len(found), self._segment_length):
            segment = found[start : start + self._segment_length]
            self._store_segment(segment, tile)
            if self._is_mirrored:
                self._store_segment(_mirror_images(segment), tile)

    def _store_segment(self, entries: Array, tile: _TileEntries) -> None:
        if not len(entries):
            return
        key = segment_key(entries)
        data = entries.view(np.uint8)
        self._form.destination.scratch.write(key, data)
        if self._is_on_disk:
            tile.manifest.append(manifest_entry_for(key, data, checksum=True, is_scratch=True))

    def commit(self, box: Box) -> list[Finished]:
        with self._lock:
            tile = self._tiles_by_thread.pop(threading.get_ident(), _TileEntries())
        self._store_waiting(tile)
        return [Finished(box, tile.manifest)]

    def assemble(self, finished: list[ManifestEntry]) -> list[ManifestEntry]:
        """Sort the segments of this run, of earlier ones and of other workers into the result's arrays."""
        form = self._form
        width = form.sums.shape.sides[1]
        sorter = SegmentSorter(form.destination.scratch, self._record, width, self._segment_length)
        chunk_length = self._create_arrays(sorter.record_count)
        length = 0
        manifest = []
        for chunk in sorter.sorted_chunks(chunk_length):
            box = Box(range(length, length + len(chunk)), range(1))
            for name, array in self.arrays.items():
                manifest += array.write(box, chunk[name][:, None])
            length += len(chunk)
        # The arrays are too long by the repeats that sorting has dropped.
        for array in self.arrays.values():
            array.trim(length)
        return manifest


def _mirror_images(entries: Array) -> Array:
    """Return the records that lie off the diagonal, with their rows and columns exchanged."""
    images: Array = entries[entries["rows"] != entries["columns"]]
    rows = images["rows"].copy()
    images["rows"] = images["columns"]
    images["columns"] = rows
    return images
