"""The form that keeps each row's best entries, sorted. Ties go to the lower column, and NaN comes last.

The product C is computed in rectangles called *tiles*, and filtered on the device in *strips* of rows. An
entry is a *candidate* if it reaches its row's *cutoff*, the score of the k-th best so far. Of a symmetric
product only the upper *triangle* may be computed, and then entry (i, j) is a candidate for both row i and row
j.
"""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from torch import Tensor

from blockmm.errors import InputError, log
from blockmm.forms.base import SearchForm, Strip, Sums, TileScan, TileSearch, Writer, WriterSetup
from blockmm.forms.candidates import top_k_candidates
from blockmm.forms.diagonal import Diagonal
from blockmm.forms.filter import Candidates, Capacity, above_diagonal
from blockmm.forms.order import Order
from blockmm.forms.ranking import MERGING_BYTES, Ranking
from blockmm.forms.row_bands import RowBandWriter
from blockmm.forms.selection import SelectionNeeds, anomalies_among, require_selectable
from blockmm.forms.tile_search import ShortlistSearch
from blockmm.kernels.tensors import bands
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import as_array
from blockmm.planning.coverage import ALL_OF_C, Coverage
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.results.selections import TopK
from blockmm.store.destination import Destination
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.util.dtypes import INT64, Array, DType
from blockmm.util.geometry import Box, cut, within
from blockmm.util.units import format_shape
from blockmm.verification.claim import Claim
from blockmm.verification.entries import LEAST_MEMORY, check_selection, sample_around, sample_rows

_NOT_ELIGIBLE = -1  # in place of a column
_FIRST_STRIP_COST = 4  # a row's first strip costs as much as this many times k candidates
_RESCORING_COST = 2.5  # times that of a candidate that is only ranked
_RESCORED_PER_KEPT = 3  # after a scan in int8
_RESCORED_IN_FIRST_TILE = 3  # further pairs for each of k, by which a row's cutoff is raised from nothing
_SHORT_RANKING = 16  # entries, whose sorting is part of a candidate's cost
_SORTING_SECONDS = 25e-9  # for each further one
# The host's time, for which a GPU waits: for each ranking that gains entries, and each cutoff that is sent.
_MERGING_SECONDS = 150e-9
_CUTOFF_SECONDS = 15e-9
_BULK_MERGING_SECONDS = 50e-9  # for each entry that a scanned tile keeps


@dataclass(frozen=True, eq=False)
class TopKForm(SearchForm):
    """Keeps each row's `k` best entries. In a triangle, the columns choose as the rows do."""

    k: int
    excluded: Diagonal | None  # if a row may not choose its own vector
    absolute: bool = False

    @classmethod
    def of(
        cls, sums: Sums, destination: Destination, k: Any, exclude_self: bool, absolute: bool = False
    ) -> Self:
        """Make the form that the user's arguments ask for, or refuse them."""
        require_selectable(sums, destination, absolute)
        excluded = (sums.diagonal or Diagonal.main(sums.shape.sides)) if exclude_self else None
        most = sums.shape.sides[1] - (excluded.most_own_columns if excluded else 0)
        if not isinstance(k, int | np.integer) or isinstance(k, bool) or not 1 <= k <= most:
            raise InputError(
                f"k is {k!r}, and each row has {most:,} entries to choose from: give a k from 1 to {most:,}"
            )
        if exclude_self and sums.diagonal is None and len({*sums.shape.sides}) > 1:
            log.warning(
                "exclude_self drops column i from row i of this %s product. If the queries are part of the "
                "corpus, select them from it, as in x = open_matrix(…); topk(x[100:200], x.T, …)",
                format_shape(sums.shape.sides),
            )
        return cls(sums, destination, int(k), excluded, bool(absolute))

    @cached_property
    def order(self) -> Order:
        return Order(self.sums, self.absolute, self.sums.metric.rescoring(self.sums.dtype, self.sums.error))

    @property
    def filtered_count(self) -> int:
        """How many of a row's best entries the device lets through.

        A diagonal that is not straight cannot be blanked there. So its entries may take some of the places,
        and are dropped by the writer.
        """
        if self.excluded is None or self.excluded.offset is not None:
            return self.k
        return self.k + self.excluded.most_own_columns

    def needs(self, coverage: Coverage) -> "TopKNeeds":
        return TopKNeeds(self, coverage)

    def writer(self, setup: WriterSetup) -> Writer:
        return SymmetricTopKWriter(self, setup) if setup.coverage.is_triangular else TopKWriter(self, setup)

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        return is_symmetric

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Yield the entries that may be among their row's best, given each row's cutoff as the side input."""
        assert strip.side_input is not None
        rows, columns = strip.box
        capacity = Capacity.of(*strip.box.shape)
        cutoffs = strip.side_input
        order = replace(self.order, tally=strip.tally)
        if self.excluded and self.excluded.offset is not None:
            # Each row's own column lies on this diagonal of the strip, which gets the lowest score.
            offset = rows.start + self.excluded.offset - columns.start
            if -len(rows) < offset < len(columns):
                strip.sums.diagonal(offset).fill_(self.order.blank)
        if strip.coverage.is_triangular:
            yield from self._candidates_of_both_sides(strip, cutoffs, order, capacity)
        else:
            yield from top_k_candidates(strip, cutoffs, self.filtered_count, order, capacity)

    def _candidates_of_both_sides(
        self, strip: Strip, cutoffs: Tensor, order: Order, capacity: Capacity
    ) -> Iterator[Candidates]:
        """Yield the candidates of a strip's rows, and then of its columns, whose cutoffs follow the rows'."""

        def candidates(side: Strip, side_cutoffs: Tensor) -> Iterator[Candidates]:
            return top_k_candidates(side, side_cutoffs, self.filtered_count, order, capacity)

        rows, columns = strip.box
        row_cutoffs, column_cutoffs = cutoffs[: len(rows)], cutoffs[len(rows) :]
        if rows.stop <= columns.start:
            # Both passes are queued on the device before the host waits for either.
            yield from chain(candidates(strip, row_cutoffs), candidates(strip.T, column_cutoffs))
            return
        # The strip reaches below C's diagonal. What lies there gets the lowest score, and since that may
        # still pass a low cutoff, such candidates are marked for the writer to drop.
        strip = above_diagonal(strip, self.order.blank, capacity)
        if not strip.box.area:
            return
        for found in candidates(strip, row_cutoffs):
            found.columns.masked_fill_(found.columns < found.rows, _NOT_ELIGIBLE)
            yield found
        # The diagonal is found again, and kept once.
        for found in candidates(strip.T, column_cutoffs[within(strip.box.columns, columns)]):
            found.columns.masked_fill_(found.columns > found.rows, _NOT_ELIGIBLE)
            yield found

    def tile_search(self, scan: TileScan) -> TileSearch:
        excluded_offset = self.excluded.offset if self.excluded else None
        return ShortlistSearch(
            scan, self.order, self.filtered_count, excluded_offset, scan.coverage.is_triangular
        )

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> TopK:
        return TopK(**vars(outcome), **arrays, shape=self.sums.shape.sides)

    @property
    def options(self) -> dict[str, Any]:
        # Stored results are recognised by a hash of these, so their form must not change. Hence "triangle"
        # stays, as a constant, since that is the planner's choice; and the unusual ones appear only if set.
        unusual = {"absolute": self.absolute, "self_column": self.excluded and self.excluded.description}
        options = {"k": self.k, "exclude_self": self.excluded is not None, "triangle": False}
        return options | {name: value for name, value in unusual.items() if value}

    def checking_bytes(self, claim: Claim, chunks: Chunks) -> int:
        """Return the memory for a sample, and for one chunk of the result with the copies made of it."""
        chunk_bytes = self.needs(ALL_OF_C).result_bytes(chunks[0], self.k)
        return LEAST_MEMORY + (1 + self.destination.scratch_copies) * chunk_bytes

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        """Recompute a sample of C, and compare it with the entries that its rows have kept."""

        def kept(row: int) -> tuple[Array, Array, float]:
            """Return a row's stored columns and values, and the score of the last."""
            columns, values = (
                arrays[name].read(Box(range(row, row + 1), range(self.k)))[0]
                for name in ("indices", "values")
            )
            return columns, values, self.order.scores(values)[-1]

        def scores_of(row: int, entries: Array) -> Array:
            scores = self.order.scores(entries)
            if self.excluded:
                scores[self.excluded.is_on(row, as_array(sample.columns))] = -np.inf
            return scores

        sample = sample_rows(claim, memory)
        # A quick check looks only around the best entry of one of those rows.
        if not is_thorough and len(sample.rows):
            row = int(sample.rows[0])
            best_columns, _, _ = kept(row)
            sample = sample_around(claim, row, int(best_columns[0]))
        check_selection(claim, sample, map(kept, sample.rows), scores_of, self.destination.name, memory)


class TopKNeeds(SelectionNeeds):
    def __init__(self, form: TopKForm, coverage: Coverage) -> None:
        super().__init__(form.order, form.destination, form.filtered_count, coverage.is_triangular)
        self._k = form.k
        # In a triangle, every tile adds to the rankings of its columns too, so all rankings are held at once.
        self._ranks_columns = coverage.is_triangular
        self.needs_whole_rows = not self._ranks_columns
        self._passes_over_strip *= 2 if self._ranks_columns else 1

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * self._k * (8 + self.item_bytes)

    def _ranking_bytes(self, rows: int) -> int:
        """Return the size of so many rows' best entries so far, with their cutoffs."""
        return self.result_bytes(rows, self._k) + rows * self.item_bytes

    def held_bytes(self, budget: int) -> int:
        rankings = self._ranking_bytes(self.sides[0]) if self._ranks_columns else 0
        return super().held_bytes(budget) + rankings

    def writer_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> int:
        # A lane may have begun its next band of rows while the last is being stored. In a triangle, a tile's
        # entries are logged instead, with their rows.
        copies = (4 if self._ranks_columns else 2) + self.destination.scratch_copies
        merging = (Capacity.of(strip_rows, columns).downloaded + 2 * self._k) * MERGING_BYTES
        return (
            super().writer_bytes(tile_rows, strip_rows, columns)
            + copies * self._ranking_bytes(tile_rows)
            + merging
        )

    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        """Estimate the time to filter a strip, to handle its candidates, and to sort them into rankings."""
        if self.is_scanned:
            return super().epilogue_seconds(rows, columns, lane) + self._shortlist_seconds(
                rows, columns, lane
            )
        # In no particular order, a row's m-th entry is among its k best so far with the chance k/m. Summed
        # over the columns after its first strip, that is k times the logarithm below.
        width = max(1, self.sides[1])
        first_strip_width = max(1, rows if self._ranks_columns else columns)
        candidates_per_row = self._k * (_FIRST_STRIP_COST + math.log(max(1, width / first_strip_width)))
        candidates = rows * columns * min(1, candidates_per_row / width) * (2 if self._ranks_columns else 1)
        each = lane.traits.candidate_seconds * (_RESCORING_COST if self.needs_vectors else 1)

        # A ranking is sorted again for each download that has candidates for it. A CPU finds a column's
        # candidates in the order of the rows, so they may lie in many downloads.
        sorts = min(candidates, rows)
        if self._ranks_columns:
            downloads = math.ceil(candidates / 2 / Capacity.of(rows, columns).downloaded)
            downloads = downloads if lane.traits.shares_host_memory else 1
            sorts += min(candidates / 2, columns * downloads)
        sorting = sorts * max(0, self._k - _SHORT_RANKING) * _SORTING_SECONDS
        seconds = super().epilogue_seconds(rows, columns, lane) + candidates * each + sorting
        if lane.traits.shares_host_memory:
            return seconds  # A CPU's time for each candidate includes the host's.
        # This favours square strips in a triangle, where a flat one merges a few entries into many rankings.
        cutoffs = rows + columns if self._ranks_columns else rows
        return seconds + sorts * _MERGING_SECONDS + cutoffs * _CUTOFF_SECONDS

    def _shortlist_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        """Estimate a strip's share of the time for a scan's candidates, which fall with the tile's width."""
        width = max(1, self.sides[1])
        # A row keeps k entries of its first tile, and k/n of the one after its n-th.
        kept_per_row = self._k * (1 + math.log(2 * max(1, width / max(1, columns)) - 1))
        rescored_per_row = kept_per_row * _RESCORED_PER_KEPT + self._k * _RESCORED_IN_FIRST_TILE
        whole_rows = rows * columns / width * (2 if self._ranks_columns else 1)
        # Rescoring reads both of a pair's vectors, and a GPU first copies them and writes their products.
        vectors_moved = 2 if lane.traits.shares_host_memory else 8
        pair_bytes = vectors_moved * self._order.sums.depth * self.item_bytes
        pair_seconds = pair_bytes / lane.traits.memory_rate + lane.traits.candidate_seconds
        row_seconds = min(width, rescored_per_row) * pair_seconds + kept_per_row * _BULK_MERGING_SECONDS
        return whole_rows * row_seconds


class TopKWriter(RowBandWriter[Ranking]):
    """Ranks a band of rows over its tiles, and stores it after the last."""

    def __init__(self, form: TopKForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._form = form
        self.create_by_row("indices", INT64, form.k, "rank")
        self.create_by_row("values", form.sums.dtype, form.k, "rank")

    def new_state(self, rows: range) -> Ranking:
        return Ranking(rows, self._form.k, self._form.order)

    def final_arrays(self, state: Ranking) -> dict[str, Array]:
        columns, values = state.final_entries(self._form.excluded)
        return {"indices": columns, "values": values}

    def side_input(self, box: Box) -> Array:
        """Return the cutoff of each of a strip's rows; and then, in a triangle, of each of its columns."""
        cutoffs = [
            ranking.cutoffs(rows, side.columns.start)
            for side in self.setup.coverage.mirror_images(box)
            for ranking, rows, _ in self.states(side.rows)
        ]
        return np.concatenate(cutoffs)

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        *entries, nan_flag = parts
        max_entries = Capacity.of(*box.shape).downloaded
        stored_bytes = 0
        # A scanned tile's part may have more entries than there is memory to sort.
        for batch in bands(max(1, len(parts[0])), max_entries):
            rows, columns, values = self._eligible(*(each[batch] for each in entries))
            self.anomalies |= anomalies_among(values, nan_flag, self._form.sums)
            self._merge(rows, columns, values, max_entries)
            stored_bytes += rows.nbytes + columns.nbytes + values.nbytes
        return stored_bytes

    def _eligible(self, rows: Array, columns: Array, values: Array) -> tuple[Array, Array, Array]:
        """Return the entries that their rows may keep."""
        is_eligible = columns != _NOT_ELIGIBLE
        if self._form.excluded:
            is_eligible &= ~self._form.excluded.is_on(rows, columns)
        if is_eligible.all():
            return rows, columns, values
        return rows[is_eligible], columns[is_eligible], values[is_eligible]

    def _merge(self, rows: Array, columns: Array, values: Array, max_entries: int) -> None:
        """Add entries, whose rows ascend, to their bands' rankings, sorting `max_entries` at a time."""
        if not len(rows):
            return
        for ranking, _, _ in self.states(range(rows[0], rows[-1] + 1)):
            own = slice(*np.searchsorted(rows, [ranking.rows.start, ranking.rows.stop]))
            ranking.merge(rows[own], columns[own], values[own], max_entries)


class SymmetricTopKWriter(TopKWriter):
    """Ranks all the rows at once, since every tile of a triangle adds to the rankings of its columns too.

    A tile is made durable by logging those of its entries that are among the best so far. Whatever an
    earlier run or another worker has logged is merged in at the end.
    """

    def __init__(self, form: TopKForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._scratch = form.destination.scratch
        self._own_logs: set[str] = set()
        self._record: DType = np.dtype([("rows", INT64), ("columns", INT64), ("values", form.sums.dtype)])

    def commit(self, box: Box) -> list[Finished]:
        if self._form.destination.result_store is None:
            return [Finished(box, [])]
        # They are gathered first, so that no ranking is locked while a file is written.
        best = [
            ranking.entries_in(rows, side.columns)
            # A tile on the diagonal is its own mirror image, and is taken once.
            for side in dict.fromkeys(self.setup.coverage.mirror_images(box))
            for ranking, rows, _ in self.states(side.rows)
        ]
        return [Finished(box, [self._log(entries) for entries in best if len(entries[0])])]

    def _log(self, entries: tuple[Array, Array, Array]) -> ManifestEntry:
        """Write the rows, columns and values of some entries to a scratch file."""
        key = f"best-{uuid.uuid4().hex}"
        data = np.asarray(np.rec.fromarrays(entries, self._record)).view(np.uint8)
        self._scratch.write(key, data)
        self._own_logs.add(key)
        return manifest_entry_for(key, data, checksum=True, is_scratch=True)

    def assemble(self, finished: list[ManifestEntry]) -> list[ManifestEntry]:
        keys = [key for key in self._scratch.names() if key.startswith("best-") and key not in self._own_logs]
        # So many entries take a small share of the host budget while they are merged.
        max_entries = max(16, min(1 << 20, self.setup.budget // 1024))
        for key, size in sorted(self._scratch.sizes(keys).items()):
            for part in cut(range(size), max_entries * self._record.itemsize):
                entries = self._scratch.read(key, slice(part.start, part.stop)).view(self._record)
                self._merge(entries["rows"], entries["columns"], entries["values"], max_entries)
        return self.store_all()
