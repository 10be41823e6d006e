"""The form that keeps the whole product: `alpha * sums + beta * addend`, in the result's type.

The product C is computed in rectangles called *tiles*, which leave their device in *strips* of rows, and it
is stored in rectangular *chunks*. Where a metric's sums only estimate its values, the doubtful ones are
*rescored*: computed again from their row of A and column of B.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from blockmm.errors import InputError, RangeError, log
from blockmm.forms.anomalies import Anomaly
from blockmm.forms.base import Form, Strip, Sums, Writer, WriterSetup
from blockmm.forms.filter import Capacity
from blockmm.forms.needs import Needs
from blockmm.forms.order import Order
from blockmm.forms.rescored import rescored_values
from blockmm.matrix.matrix import Matrix
from blockmm.metrics.base import DenseRescoring
from blockmm.options import Options
from blockmm.planning.coverage import Coverage
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.results.dense import Result
from blockmm.store.destination import WHOLE, ArraySpec, Destination, UnpublishedSource
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry
from blockmm.util.arrays import largest_magnitude, require_int64
from blockmm.util.dtypes import Array, DType, is_exact
from blockmm.util.geometry import Box, ResultShape, ceil_div, cut, nearest_divisor, round_up
from blockmm.util.ranges import all_finite, scaled
from blockmm.util.units import format_bytes, format_shape
from blockmm.verification.claim import Claim
from blockmm.verification.entries import LEAST_MEMORY, check_rows, spot_check
from blockmm.verification.freivalds import check_product, least_memory

_RESCORING_PASSES = 8  # over a strip, to estimate its values and find those in doubt
_MIRROR_ROWS = 256  # transposed at a time, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class DenseForm(Form):
    """Keeps every entry."""

    alpha: complex = 1
    beta: complex = 1
    asked_chunks: Chunks | None = None

    @classmethod
    def of(cls, sums: Sums, destination: Destination, options: Options) -> Self:
        """Make the form that the user's options ask for, or refuse them."""
        addend = addend_of(options, sums.shape)
        chunks = None if options.chunks is None else chunks_of(options.chunks, sums.shape)
        if addend:
            form = cls(sums, destination, options.alpha, options.beta, chunks, operands={"addend": addend})
        else:
            form = cls(sums, destination, options.alpha, 1, chunks)
        destination.require_fits(form.spec(chunks or (1, 1)))
        return form

    @property
    def addend(self) -> Matrix | None:
        return self.operands.get("addend")

    @cached_property
    def rescoring(self) -> DenseRescoring | None:
        return self.sums.metric.rescoring(self.sums.dtype, self.sums.error)

    def needs(self, coverage: Coverage) -> "DenseNeeds":
        return DenseNeeds(self, coverage)

    def writer(self, setup: WriterSetup) -> Writer:
        return DenseWriter(self, setup)

    def spec(self, chunks: Chunks) -> ArraySpec:
        """Describe the result's one array."""
        return ArraySpec(self.sums.shape, self.sums.result_dtype, chunks)

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Yield the whole strip, as rescored values or as sums clamped to the metric's range."""
        limit = self.sums.metric.limit
        if self.rescoring:
            yield (rescored_values(strip, self.sums, self.rescoring),)
        elif limit < math.inf:
            yield (strip.sums.clamp_(-limit, limit),)
        else:
            yield (strip.sums,)

    def final_values(self, box: Box, sums: Array, anomalies: set[Anomaly]) -> Array:
        """Turn downloaded sums into the result's entries, and refuse any that its type cannot hold.

        If a nonzero number becomes 0 on the way, that is added to `anomalies`.
        """
        dtype = self.sums.result_dtype

        def times(values: Array, factor: complex, dtype: DType) -> Array:
            product, has_vanished = scaled(values, factor, dtype)
            if has_vanished:
                anomalies.add(Anomaly.VANISHED)
            return product

        values = sums
        if self.alpha != 1 or self.addend:
            addend = self.addend.read(box) if self.addend else None
            # Exact sums are int64, which NumPy would promote to float64 with uint64.
            working_dtype = sums.dtype if is_exact(dtype) else np.result_type(sums.dtype, dtype)
            if is_exact(dtype):
                self._require_exact_fit(sums, addend)
            values = times(sums, self.alpha, working_dtype)
            if addend is not None:
                with np.errstate(all="ignore"):
                    values = values + times(addend, self.beta, working_dtype)
        result = times(values, 1, dtype)
        if result is not values and _overflowed(values, result):
            raise RangeError(f"C{box} has entries that do not fit {dtype}: ask for a wider dtype")
        return result

    def _require_exact_fit(self, sums: Array, addend: Array | None) -> None:
        """Refuse integers for which `alpha * sums + beta * addend` might wrap around."""
        largest = abs(int(self.alpha.real)) * largest_magnitude(sums)
        if addend is not None:
            largest += abs(int(self.beta.real)) * largest_magnitude(addend)
        require_int64(largest)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Result:
        return Result(**vars(outcome), array=arrays[WHOLE], kept=self.sums.shape.kept)

    @property
    def options(self) -> dict[str, Any]:
        # The chunks count only for a zarr result, whose stored files they decide.
        options = {"alpha": repr(self.alpha), "beta": repr(self.beta), "addend": self.addend is not None}
        return options | ({"chunks": self.asked_chunks} if "zarr_format" in self.destination.options else {})

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        return is_symmetric

    def checking_bytes(self, claim: Claim, chunks: Chunks) -> int:
        """Return the least memory for `check`, from a stand-in with the layout of the unwritten result."""
        result = Matrix(UnpublishedSource(self.destination, self.spec(chunks)))
        if not claim.has_product_form:
            chunk_bytes = math.prod(chunks) * result.dtype.itemsize
            return LEAST_MEMORY + (1 + self.destination.scratch_copies) * chunk_bytes
        return least_memory(self._with_scaling(claim), result)

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        if not is_thorough:
            spot_check(self._with_scaling(claim), arrays[WHOLE], memory)
            return
        if not claim.has_product_form:
            check_rows(self._with_scaling(claim), arrays[WHOLE], memory)
            return
        verification = check_product(self._with_scaling(claim), arrays[WHOLE], memory)
        log.log(logging.INFO if verification.is_conclusive else logging.WARNING, "%r", verification)

    def _with_scaling(self, claim: Claim) -> Claim:
        """Extend a claim about the bare product by this form's factors and addend."""
        return claim._replace(alpha=self.alpha, beta=self.beta, addend=self.addend)


class DenseNeeds(Needs):
    """Every strip leaves the device whole, and is stored at once as chunks of the result."""

    needs_whole_rows = False

    def __init__(self, form: DenseForm, coverage: Coverage) -> None:
        super().__init__(form.sums.shape.sides, form.sums.dtype, form.destination)
        self.needs_vectors = form.rescoring is not None
        self.chunks = form.asked_chunks
        self._form = form
        self._coverage = coverage

    def download_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.item_bytes

    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        passes = _RESCORING_PASSES if self.needs_vectors else 0
        return passes * rows * columns / lane.traits.scan_rate

    def scratch_bytes(self, rows: int, columns: int) -> int:
        if not self.needs_vectors:
            return 0
        order = Order(self._form.sums, rescoring=self._form.rescoring)
        filtering = Capacity.of(rows, columns).scratch_bytes(rows, columns, order)
        # One strip's values are stored while those of the next are made.
        return filtering + 2 * self.download_bytes(rows, columns)

    def writer_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> int:
        form = self._form
        summed_bytes = form.sums.dtype.itemsize
        stored_bytes = form.sums.result_dtype.itemsize
        # The destination copies a chunk so many times while it writes it.
        per_entry = self.destination.scratch_copies * stored_bytes
        if form.alpha != 1 or form.addend:
            per_entry += 3 * max(summed_bytes, stored_bytes)  # two scaled terms, and their converted sum
        elif form.sums.dtype != form.sums.result_dtype:
            per_entry += stored_bytes + 2  # a converted copy, and two masks to find an overflow
        if form.addend:
            # The addend's entries are held too, with the temporaries of reading them.
            per_entry += form.addend.dtype.itemsize + form.addend.view.layout.scratch_per_entry
        return strip_rows * columns * per_entry

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self._form.sums.result_dtype.itemsize

    def stored_bytes(self, chunks: Chunks) -> int:
        rows, columns = map(round_up, self.sides, chunks)
        return self.result_bytes(rows, columns)

    def chunks_and_strip_rows(
        self, tile_rows: int, tile_columns: int, chunks: Chunks | None, strip_bytes: int
    ) -> tuple[Chunks, int]:
        """Make a strip one chunk, to be stored as it arrives, or in a triangle a row of square chunks."""
        if chunks:
            return chunks, min(tile_rows, self.tile_grid(chunks)[0])
        entries = max(1, strip_bytes // self._form.sums.result_dtype.itemsize)
        wanted = math.isqrt(entries) if self._coverage.is_triangular else max(1, entries // tile_columns)
        # Chunks must divide a tile, unless no other tile lies beyond it.
        if tile_rows >= self.sides[0] or wanted >= tile_rows:
            height = ceil_div(tile_rows, max(1, round(tile_rows / wanted)))
        else:
            height = nearest_divisor(tile_rows, wanted)
        return (height, height if self._coverage.is_triangular else tile_columns), height

    def tile_grid(self, chunks: Chunks) -> Chunks:
        # No two writers may share a chunk, and a strip's mirror image must be whole chunks too.
        return (math.lcm(*chunks), math.lcm(*chunks)) if self._coverage.is_triangular else chunks

    def chunk_count(self, rows: int, columns: int, chunks: Chunks) -> int:
        return ceil_div(rows, chunks[0]) * ceil_div(columns, chunks[1]) if self.on_disk else 0

    def describe(self, chunks: Chunks) -> str:
        where = f"in chunks of {format_shape(chunks)}" if self.on_disk else "in memory"
        sides = self.sides
        return f"{format_shape(sides)}, {format_bytes(self.result_bytes(*sides))}, {where}"


class DenseWriter(Writer):
    """Stores each strip as it arrives. Where one triangle is computed, it stores the mirror image too."""

    def __init__(self, form: DenseForm, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._form = form
        # In a triangle, these are the sides of the squares that are mirrored, each of whole chunks.
        self._square = form.needs(setup.coverage).tile_grid(setup.chunks)
        self._array = self.create(WHOLE, form.spec(setup.chunks))
        self._manifest: dict[int, list[ManifestEntry]] = defaultdict(list)  # of each thread's tile

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        form = self._form
        is_unbounded = not is_exact(form.sums.result_dtype) and form.sums.metric.limit == math.inf
        may_overflow = form.alpha != 1 or form.addend or (self.expects_overflow and is_unbounded)
        nbytes = 0
        pieces = (
            self._both_triangles(box, parts[0]) if self.setup.coverage.is_triangular else [(box, parts[0])]
        )
        for piece, sums in pieces:
            values = form.final_values(piece, sums, self.anomalies)
            if may_overflow and (np.isinf(values).any() if form.sums.nan_is_mask else not all_finite(values)):
                self.anomalies.add(Anomaly.NOT_FINITE)
            self._manifest[threading.get_ident()] += self._array.write(piece, values)
            nbytes += values.nbytes
        return nbytes

    def _both_triangles(self, box: Box, sums: Array) -> Iterator[tuple[Box, Array]]:
        """Yield the squares of a strip that lie on or above the diagonal, and their mirror images."""
        for square in box.cut_on_grid(self._square):
            values = sums[square.within(box)]
            if square.rows == square.columns:
                _mirror_upper(values)
                yield square, values
            elif square.rows.start < square.columns.start:
                yield from ((square, values), (square.T, values.T))

    def commit(self, box: Box) -> list[Finished]:
        return [Finished(box, self._manifest.pop(threading.get_ident(), []))]


def addend_of(options: Options, shape: ResultShape) -> Matrix | None:
    """Return the addend as a matrix with the product's sides, or None if it adds nothing."""
    addend = options.addend
    if addend is None and options.beta not in (0, 1):
        raise InputError("beta scales the addend, and there is none: give one, or leave beta out")
    addend = addend and as_result(addend, shape, "the addend")
    return addend if options.beta else None


def as_result(matrix: Matrix, shape: ResultShape, name: str) -> Matrix:
    """Require a matrix or vector to have the product's shape, and return it with two dimensions."""
    if matrix.shape != shape.shape:
        raise InputError(
            f"{name} is {format_shape(matrix.shape)}, and the product {format_shape(shape.shape)}"
        )
    # `kept` says which of C's two axes the result has. A vector that has the rows' axis is a column.
    return matrix.two_dimensional(as_column=shape.kept[0])


def chunks_of(asked: int | tuple[int, ...], shape: ResultShape) -> Chunks:
    """Turn the user's `chunks` into two sides, of which one is 1 if the result is a vector."""
    sides = (asked,) * len(shape.shape) if isinstance(asked, int) else asked
    if len(sides) != len(shape.shape):
        raise InputError(f"chunks is {asked!r}: give {len(shape.shape)} positive ints, one for each side")
    # An axis that the result lacks gets 1. The others get what was asked for, up to their length.
    given = iter(sides)
    rows, columns = (min(next(given), side or 1) if kept else 1 for side, kept in zip(*shape, strict=True))
    return rows, columns


def _overflowed(sums: Array, result: Array) -> bool:
    """Tell whether converting `sums` to `result` has wrapped an integer or made a number infinite."""
    if is_exact(result.dtype):
        limits = np.iinfo(result.dtype)
        return int(sums.min()) < limits.min or int(sums.max()) > limits.max
    return bool((np.isinf(result) & np.isfinite(sums)).any())


def _mirror_upper(square: Array) -> None:
    """Overwrite the lower triangle of a square with the transpose of its upper one."""
    for band in cut(range(len(square)), _MIRROR_ROWS):
        rows = slice(band.start, band.stop)
        below = slice(band.stop, None)
        corner = square[rows, rows]
        corner[...] = np.where(np.tri(len(band), dtype=bool), corner.T, corner)
        square[below, rows] = square[rows, below].T
