"""The largest entries of each row, sorted. Ties go to the lower column, and NaN comes last."""

import math
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from torch import Tensor

from blockmm.errors import InputError, log
from blockmm.forms.base import Strip, Sums, Writer, WriterSetup
from blockmm.forms.candidates import contenders
from blockmm.forms.filter import Room, Selection, above_diagonal, has_nan
from blockmm.forms.order import Order
from blockmm.forms.ranking import MERGING_BYTES, Ranking
from blockmm.matrix.matrix import Matrix
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.results.selections import TopK
from blockmm.store.destination import ArraySpec, Destination
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.util.dtypes import INT64, Array, DType
from blockmm.util.geometry import Box, ResultShape, cut, cut_on_grid, within
from blockmm.util.units import format_shape
from blockmm.verification.claim import Claim
from blockmm.verification.entries import LEAST_MEMORY, Sample, check_selection

_NOT_ELIGIBLE = -1  # in place of a column
_FIRST_LOOK = 4  # times k: the contenders that cost as much as a row's first strip
_RECOMPUTING = 2.5  # times the cost of a contender that is only ranked
_SHORT_RANKING = 16  # entries, whose sorting is part of a contender's cost
_SORTING_SECONDS = 25e-9  # for each further one


@dataclass(frozen=True)
class TopKForm(Selection):
    k: int
    self_column: int | None  # if row i may not choose its own column, which is i plus this
    absolute: bool = False
    mirrors: bool = False  # only the upper triangle is computed, and its columns choose as its rows do

    @classmethod
    def of(
        cls, sums: Sums, destination: Destination, k: Any, exclude_self: bool, absolute: bool = False
    ) -> Self:
        sums.require_selectable(absolute)
        destination.require_group()
        most = sums.shape.sides[1] - (1 if exclude_self else 0)
        if not isinstance(k, int | np.integer) or isinstance(k, bool) or not 1 <= k <= most:
            raise InputError(
                f"k is {k!r}, and each row has {most:,} entries to choose from: give an int from 1 to that"
            )
        if exclude_self and sums.self_column is None and len({*sums.shape.sides}) > 1:
            log.warning(
                "exclude_self drops column i from row i of this %s product. If the queries are part of the "
                "corpus, slice them from it, as in x = open_matrix(…); topk(x[100:200], x.T, …)",
                format_shape(sums.shape.sides),
            )
        return cls(
            sums, destination, int(k), (sums.self_column or 0) if exclude_self else None, bool(absolute)
        )

    @property
    def needs_whole_rows(self) -> bool:  # type: ignore[override]
        return not self.mirrors

    @property
    def order(self) -> Order:
        return Order(self.sums, self.absolute, recomputed=self.sums.is_distance)

    @property
    def writer(self) -> type[Writer]:
        return MirroredWriter if self.mirrors else TopKWriter

    def on_triangle(self, is_symmetric: bool) -> Self | None:
        return replace(self, mirrors=True) if is_symmetric else None

    def select(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        assert strip.bars is not None
        order, room, (rows, columns) = self.order, Room.of(*strip.box.shape), strip.box
        if self.self_column is not None:
            offset = rows.start + self.self_column - columns.start
            if -len(rows) < offset < len(columns):
                strip.sums.diagonal(offset).fill_(order.blank)
        if not self.mirrors:
            yield from contenders(strip, strip.bars, self.k, order, room)
            return
        row_bars, column_bars = strip.bars[: len(rows)], strip.bars[len(rows) :]
        if rows.stop <= columns.start:
            sides = [
                contenders(side, bars, self.k, order, room)
                for side, bars in ((strip, row_bars), (strip.T, column_bars))
            ]
            yield from chain(*sides)
        elif (strip := above_diagonal(strip, order.blank, room)).box.area:
            for found in contenders(strip, row_bars, self.k, order, room):
                found.columns.masked_fill_(found.columns < found.rows, _NOT_ELIGIBLE)
                yield found
            # The diagonal is found again, and kept once. To blank it would spoil sums that may yet be saved.
            for found in contenders(
                strip.T, column_bars[within(strip.box.columns, columns)], self.k, order, room
            ):
                found.columns.masked_fill_(found.columns > found.rows, _NOT_ELIGIBLE)
                yield found

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> TopK:
        return TopK(**vars(outcome), **arrays, shape=self.sums.shape.sides)

    @property
    def options(self) -> dict[str, Any]:
        # Stored digests cover these. The triangle is the planner's choice, and the rest appear only if set.
        unusual = {"absolute": self.absolute, "self_column": self.self_column}
        options = {"k": self.k, "exclude_self": self.self_column is not None, "triangle": False}
        return options | {name: value for name, value in unusual.items() if value}

    def verifying_bytes(self, claim: Claim, chunks: Chunks) -> int:
        return LEAST_MEMORY + (1 + self.destination.scratch_copies) * self.result_bytes(chunks[0], self.k)

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        def kept(row: int) -> tuple[Array, Array, float]:
            columns, values = (
                arrays[name].read(Box(range(row, row + 1), range(self.k)))[0]
                for name in ("indices", "values")
            )
            return columns, values, self.order.scores(values)[-1]

        def scores_of(row: int, entries: Array) -> Array:
            scores = self.order.scores(entries)
            if self.self_column is not None and (own := row + self.self_column) in sample.columns:
                scores[own - sample.columns.start] = -np.inf
            return scores

        sample = Sample.of_rows(claim, memory)
        if not is_thorough and len(sample.rows):
            sample = Sample.around(claim, int(sample.rows[0]), int(kept(sample.rows[0])[0][0]))
        check_selection(claim, sample, map(kept, sample.rows), scores_of, self.destination.name, memory)

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * self.k * (8 + self.sums.dtype.itemsize)

    def _ranking_bytes(self, rows: int) -> int:
        return self.result_bytes(rows, self.k) + rows * self.sums.dtype.itemsize

    def held_bytes(self, budget: int) -> int:
        return super().held_bytes(budget) + (
            self._ranking_bytes(self.sums.shape.sides[0]) if self.mirrors else 0
        )

    def writer_bytes(self, rows: int, strip_rows: int, columns: int) -> int:
        # A lane may have begun its next band of rows while the last is being stored. A mirrored tile's
        # entries are logged instead, with their rows.
        bands = (4 if self.mirrors else 2) + self.destination.scratch_copies
        merging = (Room.of(strip_rows, columns).part + 2 * self.k) * MERGING_BYTES
        return super().writer_bytes(rows, strip_rows, columns) + bands * self._ranking_bytes(rows) + merging

    def select_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        # In no particular order, a row that has seen m entries meets a better one k times in m.
        width, first_look = max(1, self.sums.shape.sides[1]), rows if self.mirrors else columns
        share = min(1, self.k * (_FIRST_LOOK + math.log(max(1, width / max(1, first_look)))) / width)
        found = rows * columns * share * (2 if self.mirrors else 1)
        each = lane.traits.contender_seconds * (_RECOMPUTING if self.order.recomputed else 1)
        # A line's best are sorted again for each part that has contenders. A column's come in many.
        visits = min(found, rows)
        if self.mirrors:
            visits += min(found / 2, columns * math.ceil(found / 2 / Room.of(rows, columns).part))
        sorting = visits * max(0, self.k - _SHORT_RANKING) * _SORTING_SECONDS
        return super().select_seconds(rows, columns, lane) + found * each + sorting

    @property
    def passes(self) -> int:
        return super().passes * (2 if self.mirrors else 1)


class TopKWriter(Writer):
    """Ranks a band of rows over its tiles, and stores it after the last."""

    def __init__(self, form: TopKForm, layout: WriterSetup) -> None:
        super().__init__(form, layout)
        self._form, self._band_rows, self._sides = form, layout.chunks[0], form.sums.shape.sides
        self._rankings: dict[int, Ranking] = {}
        self._seen: Counter[int] = Counter()
        shape = ResultShape((self._sides[0], form.k))
        for name, dtype in (("indices", INT64), ("values", form.sums.dtype)):
            self.create(name, ArraySpec(shape, dtype, (self._band_rows, form.k), ("row", "rank")))

    def _ranking(self, row: int) -> Ranking:
        top = row - row % self._band_rows
        with self.lock:
            if top not in self._rankings:
                rows = range(top, min(top + self._band_rows, self._sides[0]))
                self._rankings[top] = Ranking(rows, self._form.k, self._form.order)
            return self._rankings[top]

    def _bands(self, rows: range) -> Iterator[tuple[Ranking, slice]]:
        for part in cut_on_grid(rows, self._band_rows):
            ranking = self._ranking(part.start)
            yield ranking, within(part, ranking.rows)

    def _sides_of(self, box: Box) -> list[Box]:
        return [box, box.T] if self._form.mirrors else [box]

    def begin(self, box: Box) -> Array:
        return np.concatenate(
            [
                ranking.bars(rows, side.columns.start)
                for side in self._sides_of(box)
                for ranking, rows in self._bands(side.rows)
            ]
        )

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        rows, columns, values, witness = parts
        self.saw_nan |= has_nan(witness)
        is_eligible = columns != _NOT_ELIGIBLE
        if self._form.self_column is not None:
            is_eligible &= columns != rows + self._form.self_column
        if not is_eligible.all():
            rows, columns, values = rows[is_eligible], columns[is_eligible], values[is_eligible]
        self._merge(rows, columns, values, Room.of(*box.shape).part)
        return rows.nbytes + columns.nbytes + values.nbytes

    def _merge(self, rows: Array, columns: Array, values: Array, room: int) -> None:
        if len(rows):
            parts = list(cut_on_grid(range(rows[0], rows[-1] + 1), self._band_rows))
            bounds = np.searchsorted(rows, [*(part.start for part in parts), parts[-1].stop])
            for part, (start, stop) in zip(parts, pairwise(bounds), strict=True):
                self._ranking(part.start).merge(
                    rows[start:stop], columns[start:stop], values[start:stop], room
                )

    def commit(self, box: Box) -> list[Finished]:
        finished = []
        for ranking, rows in self._bands(box.rows):
            with self.lock:
                self._seen[ranking.rows.start] += len(ranking.rows[rows]) * len(box.columns)
                is_complete = self._seen[ranking.rows.start] == len(ranking.rows) * self._sides[1]
            if is_complete:
                finished.append(Finished(Box(ranking.rows, range(self._sides[1])), self._store(ranking)))
        return finished

    def _store(self, ranking: Ranking) -> list[ManifestEntry]:
        ranking.complete(self._form.self_column)
        with self.lock:
            del self._rankings[ranking.rows.start]
        ranks, (indices, values) = Box(ranking.rows, range(self._form.k)), self.arrays.values()
        return indices.write(ranks, ranking.columns) + values.write(ranks, ranking.values)


class MirroredWriter(TopKWriter):
    """Ranks all the rows at once, since every tile adds to those of its columns too.

    A tile is made durable by logging those of its entries that are among the best so far. Whatever an
    earlier run or another worker has logged is merged in at the end.
    """

    def __init__(self, form: TopKForm, layout: WriterSetup) -> None:
        super().__init__(form, layout)
        self._scratch, self._own_logs = form.destination.scratch, set[str]()
        self._record: DType = np.dtype([("rows", INT64), ("columns", INT64), ("values", form.sums.dtype)])

    def commit(self, box: Box) -> list[Finished]:
        manifest = []
        for side in dict.fromkeys(self._sides_of(box)) if self._form.on_disk else ():
            for ranking, rows in self._bands(side.rows):
                entries = np.rec.fromarrays(ranking.entries_in(rows, side.columns), self._record)
                if len(entries):
                    key, data = f"best-{uuid.uuid4().hex}", np.asarray(entries).view(np.uint8)
                    self._scratch.write(key, data)
                    self._own_logs.add(key)
                    manifest.append(manifest_entry_for(key, data, checksum=True, is_scratch=True))
        return [Finished(box, manifest)]

    def assemble(self) -> list[ManifestEntry]:
        keys = [key for key in self._scratch.names() if key.startswith("best-") and key not in self._own_logs]
        room, item = max(16, min(1 << 20, self.layout.budget // 1024)), self._record.itemsize
        for key, size in sorted(self._scratch.sizes(keys).items()):
            for part in cut(range(size), room * item):
                entries = self._scratch.read(key, slice(part.start, part.stop)).view(self._record)
                self._merge(entries["rows"], entries["columns"], entries["values"], room)
        return [
            manifest_entry
            for ranking, _ in self._bands(range(self._sides[0]))
            for manifest_entry in self._store(ranking)
        ]
