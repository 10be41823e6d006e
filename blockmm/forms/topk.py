"""The largest entries of each row, sorted. Ties go to the lower column, and NaN comes last."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from blockmm.dtypes import INT64, Array
from blockmm.errors import InputError
from blockmm.forms.base import Form, Layout, Outcome, Sums, Writer
from blockmm.geometry import Box, ResultShape, cut_on_grid, within
from blockmm.kernels.tensors import bands
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.sources.matrix import Matrix
from blockmm.storage.destination import ArraySpec, Destination
from blockmm.storage.journal import Finished
from blockmm.units import format_shape
from blockmm.verification.claim import Claim
from blockmm.verification.entries import LEAST_MEMORY, Sample, check_selection

_GROUP = 64
_RANKING_SCANS = 20  # ranking a candidate takes as long as looking at this many entries
_MERGING_BYTES = (
    64  # for each entry of a strip's rows and their best so far, while the two are sorted together
)
_NO_COLUMN = np.iinfo(np.int64).max


@dataclass(frozen=True, repr=False, eq=False)
class TopK(Outcome):
    indices: Any
    values: Any

    def __repr__(self) -> str:
        return self._describe(f"{format_shape(self.values.shape)} {self.values.dtype}")


@dataclass(frozen=True)
class Largest(Form):
    k: int
    exclude_self: bool

    needs_whole_rows = True

    @classmethod
    def of(cls, sums: Sums, destination: Destination, k: Any, exclude_self: bool) -> Self:
        sums.require_selectable()
        destination.require_group()
        most = sums.shape.sides[1] - (1 if exclude_self else 0)
        if not isinstance(k, int | np.integer) or isinstance(k, bool) or not 1 <= k <= most:
            raise InputError(
                f"k is {k!r}, and each row has {most:,} entries to choose from: give an int from 1 to that"
            )
        return cls(sums, destination, int(k), bool(exclude_self))

    @property
    def count(self) -> int:
        """Of entries selected from a strip's row: one more, if the diagonal may be among them."""
        return self.k + 1 if self.exclude_self else self.k

    @property
    def writer(self) -> type[Writer]:
        return LargestWriter

    def select(self, strip: Tensor, box: Box) -> tuple[Tensor, ...]:
        candidates = self._candidates(strip)
        if candidates is None:
            positions = _best(strip, self.count)
        else:
            positions = candidates.gather(1, _best(strip.gather(1, candidates), self.count))
        return positions + box.columns.start, strip.gather(1, positions)

    def _candidates(self, strip: Tensor) -> Tensor | None:
        """The best entries lie in the groups with the best maxima, which are far quicker to find."""
        rows, width = strip.shape
        grouped = width // _GROUP * _GROUP
        if grouped < 4 * _GROUP * (self.count + 1):
            return None
        maxima = strip[:, :grouped].unflatten(1, (-1, _GROUP)).amax(2)
        if maxima.isnan().any():
            return None
        members = _best(maxima, self.count)[:, :, None] * _GROUP + torch.arange(_GROUP, device=strip.device)
        ungrouped = torch.arange(grouped, width, device=strip.device).expand(rows, -1)
        return torch.cat([members.flatten(1), ungrouped], dim=1)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> TopK:
        return TopK(**vars(outcome), **arrays)

    @property
    def options(self) -> dict[str, Any]:
        return {"k": self.k, "exclude_self": self.exclude_self}

    def verifying_bytes(self, claim: Claim, chunks: Chunks) -> int:
        return LEAST_MEMORY + (1 + self.destination.scratch_copies) * self.result_bytes(chunks[0], self.k)

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        def kept(row: int) -> tuple[Array, Array, float]:
            columns, values = (
                arrays[name].read(Box(range(row, row + 1), range(self.k)))[0]
                for name in ("indices", "values")
            )
            return columns, values, values[-1]

        def scores_of(row: int, entries: Array) -> Array:
            if self.exclude_self and row in sample.columns:
                entries[row - sample.columns.start] = -np.inf
            return entries

        sample = Sample.of_rows(claim, memory)
        if not is_thorough and len(sample.rows):
            sample = Sample.around(claim, int(sample.rows[0]), int(kept(sample.rows[0])[0][0]))
        check_selection(claim, sample, map(kept, sample.rows), scores_of, self.destination.name, memory)

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * self.k * (8 + self.sums.dtype.itemsize)

    def writer_bytes(self, rows: int, strip_rows: int, columns: int) -> int:
        # A lane may have begun its next band of rows while the last is being stored.
        bands = (2 + self.destination.scratch_copies) * self.result_bytes(rows, columns)
        return bands + strip_rows * (self.k + min(self.count, columns)) * _MERGING_BYTES

    def selected_bytes(self, rows: int, columns: int) -> int:
        return rows * min(self.count, columns) * (8 + self.sums.dtype.itemsize)

    def scratch_bytes(self, rows: int, columns: int) -> int:
        sorting = (rows + 8) * columns * (4 + self.sums.dtype.itemsize)
        return sorting + 6 * self.selected_bytes(rows + 1, columns) + 16_384

    def select_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return rows * (columns + _RANKING_SCANS * min(columns, _GROUP * self.count)) / lane.traits.scan_rate


def _best(scores: Tensor, count: int) -> Tensor:
    """Ascending positions of each row's `count` best scores: ties go to the first, and NaN comes last."""
    rows, width = scores.shape
    if count >= width:
        return torch.arange(width, device=scores.device).repeat(rows, 1)
    values, positions = scores.topk(count + 1)
    positions = positions[:, :count]
    # topk ranks NaN first and breaks ties at will. Only rows where that could matter are sorted in full.
    in_doubt = ((values[:, count - 1] == values[:, count]) | values[:, 0].isnan()).nonzero()[:, 0]
    for batch in bands(len(in_doubt), max(1, rows // 8)):
        order = _descending_order(scores.index_select(0, in_doubt[batch]))
        positions.index_copy_(0, in_doubt[batch], order[:, :count])
    return positions.sort(dim=1).values


def _descending_order(scores: Tensor) -> Tensor:
    """Overwrites `scores`. CUDA sorts a NaN whose sign bit is set first, so every NaN is made positive."""
    scores.neg_()
    if scores.is_floating_point():
        scores.masked_fill_(scores.isnan(), math.nan)
    return scores.argsort(dim=1, stable=True)


@dataclass
class _Band:
    """The best entries so far of one chunk of rows."""

    columns: Array
    values: Array
    entries_left: int


class LargestWriter(Writer):
    """Merges each row's best entries over its tiles."""

    def __init__(self, form: Largest, layout: Layout) -> None:
        super().__init__(form, layout)
        self._form, self._band_rows, self._sides = form, layout.chunks[0], form.sums.shape.sides
        self._bands: dict[range, _Band] = {}
        shape = ResultShape((self._sides[0], form.k))
        for name, dtype in (("indices", INT64), ("values", form.sums.dtype)):
            self.create(name, ArraySpec(shape, dtype, (self._band_rows, form.k), ("row", "rank")))

    def _band(self, row: int) -> tuple[range, _Band]:
        top = row - row % self._band_rows
        rows = range(top, min(top + self._band_rows, self._sides[0]))
        if rows not in self._bands:
            shape = len(rows), self._form.k
            values = np.zeros(shape, self._form.sums.dtype)
            self._bands[rows] = _Band(np.full(shape, _NO_COLUMN), values, len(rows) * self._sides[1])
        return rows, self._bands[rows]

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        for rows in cut_on_grid(box.rows, self._band_rows):
            new_columns, new_values = (part[within(rows, box.rows)] for part in parts)
            if self._form.exclude_self:
                new_columns = np.where(new_columns == np.array(rows)[:, None], _NO_COLUMN, new_columns)
            with self.lock:
                band_rows, band = self._band(rows.start)
                old_columns, old_values = (
                    part[within(rows, band_rows)] for part in (band.columns, band.values)
                )
                columns, values = np.hstack([old_columns, new_columns]), np.hstack([old_values, new_values])
                # NumPy sorts NaN last.
                order = np.lexsort((columns, -values, columns == _NO_COLUMN))[:, : self._form.k]
                old_columns[...] = np.take_along_axis(columns, order, 1)
                old_values[...] = np.take_along_axis(values, order, 1)
        return sum(part.nbytes for part in parts)

    def commit(self, box: Box) -> list[Finished]:
        finished = []
        for rows in cut_on_grid(box.rows, self._band_rows):
            with self.lock:
                band_rows, band = self._band(rows.start)
                band.entries_left -= len(rows) * len(box.columns)
                if band.entries_left:
                    continue
                del self._bands[band_rows]
            ranks, (indices, values) = Box(band_rows, range(self._form.k)), self.arrays.values()
            receipts = indices.write(ranks, band.columns) + values.write(ranks, band.values)
            finished.append(Finished(Box(band_rows, range(self._sides[1])), receipts))
        return finished
