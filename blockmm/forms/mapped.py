"""The form that turns a product's sums into the entries of a lazy matrix, and hands those to another form.

The product is computed in *strips* of rows. On the device, each strip's sums become the metric's scores, and
then go through the matrix's map. The inner form sees them as if they were the sums of a plain product. The
map's operands for a strip travel in front of the inner form's own *side input*.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from blockmm.expressions.graph import Expression
from blockmm.expressions.host import broadcast_part
from blockmm.expressions.squares import in_terms_of_square
from blockmm.forms.anomalies import Anomaly
from blockmm.forms.base import Form, Strip, Sums, Writer, WriterSetup
from blockmm.forms.dense import DenseForm
from blockmm.forms.needs import Needs
from blockmm.forms.order import NAN_FREE_ENTRIES
from blockmm.forms.rescored import mend_entries
from blockmm.kernels import elementwise
from blockmm.kernels.tensors import Arena
from blockmm.lazy.check import MappedCheck
from blockmm.lazy.entry_map import EntryMap
from blockmm.matrix.matrix import Matrix
from blockmm.planning.coverage import Coverage
from blockmm.planning.machine import CPU, CUDA, Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.store.destination import Destination
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, round_up
from blockmm.util.units import format_bytes
from blockmm.verification.claim import Claim

# An epilogue does not know its lane, and only the kind of device decides the size of an expression's pieces.
_ANY_CPU = Processor("cpu", "", replace(CPU, cached_entries=1 << 19), 0, {})
_ANY_GPU = Processor("cuda", "", CUDA, 0, {})
_OPERAND_RATE = 2e9  # bytes a second, at which a map's matrices are taken to be read and uploaded


@dataclass(frozen=True, eq=False)
class MappedForm(Form):
    """Wraps the form `inner`, whose `sums` describe the mapped entries. Its own describe the product's."""

    entry_map: EntryMap
    inner: Form

    @classmethod
    def of(
        cls,
        sums: Sums,
        destination: Destination,
        entry_map: EntryMap | None,
        form: Callable[[Sums, Destination], Form],
        dtype: DType | None = None,
        masks_nan: bool = False,
    ) -> Self:
        """Wrap the form that `form` makes, which gets entries of `dtype` or else of the map's own type.

        With `masks_nan`, or if the map gives NaN on purpose, a NaN is nothing to tell the user of.
        """
        entry_map = entry_map or EntryMap.identity(sums.result_dtype)
        dtype = dtype or entry_map.expression.dtype
        nan_is_mask = masks_nan or entry_map.chooses(np.isnan)
        entries = Sums(sums.shape, dtype, dtype, sums.depth, diagonal=sums.diagonal, nan_is_mask=nan_is_mask)
        inner = form(entries, destination)
        operands = {_operand_name(number): matrix for number, matrix in entry_map.matrices.items()}
        entry_map = entry_map.between(sums.dtype, dtype)
        return cls(sums, destination, entry_map, inner, operands={**inner.operands, **operands})

    def __post_init__(self) -> None:
        """Hand `operands` down, since they may have been replaced by staged copies."""
        matrices = {number: self.operands[_operand_name(number)] for number in self.entry_map.matrices}
        if matrices:
            vars(self).update(entry_map=replace(self.entry_map, matrices=matrices))
        if inner_operands := {name: self.operands[name] for name in self.inner.operands}:
            vars(self).update(inner=replace(self.inner, operands=inner_operands))

    @cached_property
    def scoring(self) -> DenseForm:
        """The form whose epilogue turns all of a strip's sums into the metric's scores."""
        return DenseForm(self.sums, self.destination)

    @cached_property
    def map_of_sums(self) -> Expression | None:
        """The map as a function of the sums themselves, if they are squared scores and it needs no root."""
        rescoring = self.scoring.rescoring
        if rescoring is None:
            return None
        return in_terms_of_square(self.entry_map.expression, rescoring.square_factor)

    @cached_property
    def is_identity(self) -> bool:
        return self.entry_map.is_identity

    @property
    def options(self) -> dict[str, Any]:
        # The result holds the map's entries, which must not be taken for the metric's scores.
        entries = self.inner.sums
        made_by = f"{self.entry_map.digest} of {self.sums.metric.name}"
        own = {"dtype": entries.result_dtype.name, "metric": entries.metric.name, "map": made_by}
        return own | self.inner.options

    def needs(self, coverage: Coverage) -> Needs:
        return MappedNeeds(self, coverage)

    def writer(self, setup: WriterSetup) -> Writer:
        return MappedWriter(self, setup)

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        return self.inner.accepts_triangle(is_symmetric and self.entry_map.is_symmetric)

    def operand_spans(self, rows: int, columns: int) -> tuple[dict[int, slice], int]:
        """Return where each of the map's operands lies in a strip's side input, and where they all end."""
        spans = {}
        start = 0
        for number, shape in self.entry_map.shapes(rows, columns).items():
            nbytes = math.prod(shape) * self.entry_map.expression.inputs[number].dtype.itemsize
            spans[number] = slice(start, start + nbytes)
            start += round_up(nbytes, ALIGNMENT)
        return spans, start

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Score and map a strip, and yield what the inner form makes of those entries."""
        operands, side_input = self._unpack(strip)
        if self.map_of_sums and strip.sums.dtype == torch_dtype(self.sums.dtype):
            # The map takes the squared scores, so only the sums that cancelled need to be mended.
            assert self.scoring.rescoring
            mend_entries(strip, self.sums, self.scoring.rescoring)
            expression, entries = self.map_of_sums, strip.sums
        else:
            expression = self.entry_map.expression
            ((entries,),) = self.scoring.epilogue(strip)
        if not self.is_identity:
            # If only the upper triangle is computed, the columns before the diagonal hold nothing of use.
            skipped = max(0, strip.coverage.first_column(strip.box.rows.start) - strip.box.columns.start)
            entries = self._mapped(expression, entries, operands, skipped)
        yield from self.inner.epilogue(strip._replace(sums=entries, side_input=side_input))

    def _unpack(self, strip: Strip) -> tuple[dict[int, Tensor], Tensor | None]:
        """Split a strip's side input into the map's operands and the inner form's side input."""
        packed = strip.side_input
        spans, end = self.operand_spans(*strip.box.shape)
        if packed is None or not spans:
            return {}, packed
        inputs = self.entry_map.expression.inputs
        operands = {
            number: packed.view(torch.uint8)[spans[number]]
            .view(torch_dtype(inputs[number].dtype))
            .view(shape)
            for number, shape in self.entry_map.shapes(*strip.box.shape).items()
        }
        rest = packed[end // packed.itemsize :]
        return operands, rest if len(rest) else None

    def _mapped(
        self, expression: Expression, scores: Tensor, operands: dict[int, Tensor], skipped: int
    ) -> Tensor:
        """Evaluate the map for all but the first `skipped` columns, in place if it keeps the type."""
        dtype = torch_dtype(expression.dtype)
        device = scores.device
        entries = scores if scores.dtype == dtype else torch.empty(scores.shape, dtype=dtype, device=device)
        if skipped >= scores.shape[1]:
            return entries
        part = slice(None), slice(skipped, None)
        inputs = {0: scores[part]} | {number: broadcast_part(each, part) for number, each in operands.items()}
        out = inputs[0] if entries is scores else entries[part]
        lane = _ANY_CPU if scores.is_cpu else _ANY_GPU
        rows, columns = out.shape
        nbytes = round_up(elementwise.scratch_bytes(expression, rows, columns, lane), ALIGNMENT)
        scratch = Arena(torch.empty(nbytes, dtype=torch.uint8, device=device))
        elementwise.evaluate(expression, inputs, out, lane, scratch)
        return entries

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Outcome:
        return self.inner.result(outcome, arrays)

    def checking_bytes(self, claim: Claim, chunks: Chunks) -> int:
        return self.inner.checking_bytes(self.through_map(claim), chunks)

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        self.inner.check(arrays, self.through_map(claim), memory, is_thorough)

    def through_map(self, claim: Claim) -> Claim:
        """Turn a claim about the scores into one about the mapped entries."""
        if self.is_identity:
            return claim
        return claim._replace(score_check=MappedCheck(self.entry_map, claim.score_check))


def _operand_name(number: int) -> str:
    return f"matrix {number} of the map"


class MappedNeeds(Needs):
    """The inner form's needs, with the memory and the time of scoring and of the map added."""

    def __init__(self, form: MappedForm, coverage: Coverage) -> None:
        super().__init__(form.sums.shape.sides, form.inner.sums.dtype, form.destination)
        self._form = form
        self._inner = form.inner.needs(coverage)
        self._scoring = form.scoring.needs(coverage)
        self.needs_whole_rows = self._inner.needs_whole_rows
        self.needs_vectors = self._scoring.needs_vectors or self._inner.needs_vectors
        self.is_selective = self._inner.is_selective
        self.chunks = self._inner.chunks

    def _operand_bytes(self, rows: int, columns: int) -> int:
        return self._form.operand_spans(rows, columns)[1]

    def side_input_bytes(self, rows: int, columns: int) -> int:
        return self._operand_bytes(rows, columns) + self._inner.side_input_bytes(rows, columns)

    def scratch_bytes(self, rows: int, columns: int) -> int:
        form = self._form
        expression = form.entry_map.expression
        total = self._scoring.scratch_bytes(rows, columns) + self._inner.scratch_bytes(rows, columns)
        if not form.is_identity:
            choices = expression, form.map_of_sums or expression
            total += max(elementwise.scratch_bytes(each, rows, columns, _ANY_GPU) for each in choices)
            total += ALIGNMENT
        if expression.dtype != form.sums.dtype:
            total += 2 * rows * columns * self.item_bytes  # One strip is stored while the next is made.
        if form.inner.sums.nan_is_mask and self.is_selective:
            # A selection copies some rows at a time, to find their maxima without the NaNs.
            total += min(rows * columns, NAN_FREE_ENTRIES + 64 * max(rows, columns)) * self.item_bytes
        return total

    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        form = self._form
        seconds = self._inner.epilogue_seconds(rows, columns, lane)
        if form.map_of_sums:
            # One pass finds the sums that are in doubt.
            seconds += rows * columns / lane.traits.scan_rate + lane.traits.filter_overhead
        else:
            seconds += self._scoring.epilogue_seconds(rows, columns, lane)
        if not form.is_identity:
            seconds += elementwise.seconds(
                form.map_of_sums or form.entry_map.expression, rows * columns, lane
            )
        return seconds + self._decoded_bytes(rows, columns) / _OPERAND_RATE

    def _decoded_bytes(self, rows: int, columns: int) -> int:
        """Estimate what is read of the map's matrices for a strip, with all the chunks that it touches."""
        total = 0
        for matrix in self._form.entry_map.matrices.values() if rows * columns else ():
            chunk = matrix.view.layout.chunk
            height, width = chunk[::-1] if matrix.transposed else chunk
            sides = map(min, (rows + height - 1, columns + width - 1), self.sides)
            total += math.prod(sides) * matrix.dtype.itemsize
        return total

    def writer_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> int:
        # The operands are packed for a strip while the last strip's are still held.
        total = 2 * self.side_input_bytes(strip_rows, columns)
        for matrix in self._form.entry_map.matrices.values():
            layout = matrix.view.layout
            entries = max(strip_rows * columns, math.prod(layout.chunk))
            total += entries * (matrix.dtype.itemsize + layout.scratch_per_entry)
        return total + self._inner.writer_bytes(tile_rows, strip_rows, columns)

    def held_bytes(self, budget: int) -> int:
        arrays = self._form.entry_map.arrays.values()
        return self._inner.held_bytes(budget) + sum(array.nbytes for array in arrays)

    def download_bytes(self, rows: int, columns: int) -> int:
        return self._inner.download_bytes(rows, columns)

    def result_bytes(self, rows: int, columns: int) -> int:
        return self._inner.result_bytes(rows, columns)

    def stored_bytes(self, chunks: Chunks) -> int:
        return self._inner.stored_bytes(chunks)

    def chunks_and_strip_rows(
        self, tile_rows: int, tile_columns: int, chunks: Chunks | None, strip_bytes: int
    ) -> tuple[Chunks, int]:
        return self._inner.chunks_and_strip_rows(tile_rows, tile_columns, chunks, strip_bytes)

    def tile_grid(self, chunks: Chunks) -> Chunks:
        return self._inner.tile_grid(chunks)

    def chunk_count(self, rows: int, columns: int, chunks: Chunks) -> int:
        return self._inner.chunk_count(rows, columns, chunks)

    def describe(self, chunks: Chunks) -> str:
        description = self._inner.describe(chunks)
        if nbytes := sum(matrix.view.nbytes for matrix in self._form.entry_map.matrices.values()):
            description += f", from {format_bytes(nbytes)} of entries that are read besides A and B"
        return description


class MappedWriter(Writer):
    """The inner form's writer, with the map's operands added to its side input."""

    def __init__(self, form: MappedForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._form = form
        self._inner = form.inner.writer(setup)
        self._inner.expects_overflow = not form.is_identity
        self.arrays = self._inner.arrays

    def side_input(self, box: Box) -> Array | None:
        """Pack the operands' bytes and the inner side input into one vector, of the latter's type."""
        own = self._inner.side_input(box)
        spans, end = self._form.operand_spans(*box.shape)
        if not spans:
            return own
        if own is None:
            own = np.empty(0, np.uint8)
        packed = np.empty(end // own.itemsize + len(own), own.dtype)
        packed[end // own.itemsize :] = own
        for number, operand in self._form.entry_map.operands_for(box).items():
            packed.view(np.uint8)[spans[number]].view(operand.dtype).reshape(operand.shape)[...] = operand
        return packed

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        self._inner.expects_overflow |= self.expects_overflow
        return self._inner.put(box, parts)

    def commit(self, box: Box) -> list[Finished]:
        finished = self._inner.commit(box)
        self._collect_anomalies()
        return finished

    def assemble(self, finished: list[ManifestEntry]) -> list[ManifestEntry]:
        manifest = self._inner.assemble(finished)
        self._collect_anomalies()
        return manifest

    def _collect_anomalies(self) -> None:
        """Take over the inner writer's anomalies, and put any Inf or NaN down to the map if there is one."""
        anomalies = self._inner.anomalies.copy()
        if Anomaly.NOT_FINITE in anomalies and not self._form.is_identity:
            anomalies.remove(Anomaly.NOT_FINITE)
            if not self._form.entry_map.chooses(np.isinf):
                anomalies.add(Anomaly.MAP_NOT_FINITE)
        self.anomalies |= anomalies
