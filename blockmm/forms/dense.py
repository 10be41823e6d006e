"""The whole product: `alpha * sums + beta * addend`, in the result's type."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from blockmm.errors import InputError, RangeError, log
from blockmm.forms.base import Form, Strip, Sums, Writer, WriterSetup
from blockmm.forms.distances import distances
from blockmm.forms.filter import Room
from blockmm.forms.order import Order
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.results.dense import Result
from blockmm.store.destination import WHOLE, ArraySpec, Destination, Written
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry
from blockmm.util.arrays import largest_magnitude, require_int64
from blockmm.util.dtypes import Array, is_exact
from blockmm.util.geometry import Box, ResultShape, ceil_div, cut, nearest_divisor, round_up
from blockmm.util.units import format_bytes, format_shape
from blockmm.verification.claim import Claim
from blockmm.verification.entries import glance_at
from blockmm.verification.freivalds import check_product, least_memory

_MIRROR_ROWS = 256  # transposed at a time, so that they stay in the cache


@dataclass(frozen=True)
class DenseForm(Form):
    alpha: complex = 1
    beta: complex = 1
    addend: Matrix | None = None
    asked_chunks: Chunks | None = None
    mirrors: bool = False  # each strip is also stored transposed

    @classmethod
    def of(cls, sums: Sums, destination: Destination, options: Options) -> Self:
        addend = addend_of(options, sums.shape)
        chunks = None if options.chunks is None else chunks_of(options.chunks, sums.shape)
        form = cls(sums, destination, options.alpha, options.beta if addend else 1, addend, chunks)
        destination.require_fits(form.spec(chunks or (1, 1)))
        return form

    @property
    def writer(self) -> type[Writer]:
        return DenseWriter

    def spec(self, chunks: Chunks) -> ArraySpec:
        return ArraySpec(self.sums.shape, self.sums.result_dtype, chunks)

    @property
    def needs_vectors(self) -> bool:
        return self.sums.is_distance

    def select(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        if self.sums.is_distance:
            yield (distances(strip, self.sums, self.mirrors),)
        else:
            yield (strip.sums.clamp_(-1, 1) if self.sums.is_bounded else strip.sums,)

    def finish(self, box: Box, sums: Array) -> Array:
        """The result's entries."""
        dtype, values = self.sums.result_dtype, sums
        with np.errstate(all="ignore"):
            if self.alpha != 1 or self.addend:
                terms = [(self.alpha, sums), *([(self.beta, self.addend.read(box))] if self.addend else [])]
                if is_exact(dtype):
                    require_int64(
                        sum(abs(int(factor.real)) * largest_magnitude(term) for factor, term in terms)
                    )
                # Integers stay int64: with uint64, NumPy would promote them to float64.
                working = sums.dtype if is_exact(dtype) else np.result_type(sums.dtype, dtype)
                values = np.multiply(sums, self.alpha, dtype=working)
                for factor, term in terms[1:]:
                    values += np.multiply(term, factor, dtype=working, casting="unsafe")
            result = values.astype(dtype, copy=False)
        if result is not values and _overflowed(values, result):
            raise RangeError(f"C{box} has entries that do not fit {dtype}: ask for a wider dtype")
        return result

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Result:
        return Result(**vars(outcome), array=arrays[WHOLE], kept=self.sums.shape.kept)

    @property
    def options(self) -> dict[str, Any]:
        options = {"alpha": repr(self.alpha), "beta": repr(self.beta), "addend": self.addend is not None}
        return options | ({"chunks": self.chunks} if "zarr_format" in self.destination.options else {})

    @property
    def operands(self) -> dict[str, Matrix]:
        return {"addend": self.addend} if self.addend else {}

    def with_operands(self, change: Callable[[Matrix], Matrix]) -> Self:
        return replace(self, addend=self.addend and change(self.addend))

    def on_triangle(self, is_symmetric: bool) -> Self | None:
        return replace(self, mirrors=True) if is_symmetric else None

    def verifying_bytes(self, claim: Claim, chunks: Chunks) -> int:
        return least_memory(self._with_terms(claim), Matrix(Written(self.destination, self.spec(chunks))))

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:
        if not is_thorough:
            glance_at(self._with_terms(claim), arrays[WHOLE], memory)
            return
        verification = check_product(self._with_terms(claim), arrays[WHOLE], memory)
        log.log(logging.INFO if verification.is_conclusive else logging.WARNING, "%r", verification)

    def _with_terms(self, claim: Claim) -> Claim:
        return claim._replace(alpha=self.alpha, beta=self.beta, addend=self.addend)

    @property
    def chunks(self) -> Chunks | None:
        return self.asked_chunks

    def selected_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.sums.dtype.itemsize

    def select_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        passes = 8 if self.sums.is_distance else 0
        return passes * rows * columns / lane.traits.scan_rate

    def scratch_bytes(self, rows: int, columns: int) -> int:
        if not self.sums.is_distance:
            return 0
        # One strip's distances are stored while the next one's are made.
        sieving = Room.of(rows, columns).scratch_bytes(rows, columns, Order(self.sums, recomputed=True))
        return sieving + 2 * self.selected_bytes(rows, columns)

    def writer_bytes(self, rows: int, strip_rows: int, columns: int) -> int:
        summed, stored = self.sums.dtype.itemsize, self.sums.result_dtype.itemsize
        per_entry = self.destination.scratch_copies * stored
        if self.alpha != 1 or self.addend:
            per_entry += 3 * max(summed, stored)
        elif self.sums.dtype != self.sums.result_dtype:
            per_entry += stored + 2  # and two masks, to find an overflow
        if self.addend:
            per_entry += self.addend.dtype.itemsize + self.addend.view.layout.scratch_per_entry
        return strip_rows * columns * per_entry

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.sums.result_dtype.itemsize

    def stored_bytes(self, chunks: Chunks) -> int:
        rows, columns = map(round_up, self.sums.shape.sides, chunks)
        return self.result_bytes(rows, columns)

    def layout(self, rows: int, columns: int, chunks: Chunks | None, nbytes: int) -> tuple[Chunks, int]:
        """A strip is one chunk, so that it is stored as it arrives; or, if mirrored, a row of square ones."""
        if chunks:
            return chunks, min(rows, self.grain(chunks)[0])
        entries = max(1, nbytes // self.sums.result_dtype.itemsize)
        wanted = math.isqrt(entries) if self.mirrors else max(1, entries // columns)
        # Chunks must divide a tile, unless no other tile lies beyond it.
        if rows >= self.sums.shape.sides[0] or wanted >= rows:
            height = ceil_div(rows, max(1, round(rows / wanted)))
        else:
            height = nearest_divisor(rows, wanted)
        return (height, height if self.mirrors else columns), height

    def grain(self, chunks: Chunks) -> Chunks:
        # No two writers may share a chunk, and a strip's mirror image must be whole chunks too.
        return (math.lcm(*chunks), math.lcm(*chunks)) if self.mirrors else chunks

    def chunk_count(self, rows: int, columns: int, chunks: Chunks) -> int:
        return ceil_div(rows, chunks[0]) * ceil_div(columns, chunks[1]) if self.on_disk else 0

    def describe(self, chunks: Chunks) -> str:
        where = f"in chunks of {format_shape(chunks)}" if self.on_disk else "in memory"
        sides = self.sums.shape.sides
        return f"{format_shape(sides)}, {format_bytes(self.result_bytes(*sides))}, {where}"


class DenseWriter(Writer):
    def __init__(self, form: DenseForm, layout: WriterSetup) -> None:
        super().__init__(form, layout)
        self._form, self._square = form, form.grain(layout.chunks)
        self._array = self.create(WHOLE, form.spec(layout.chunks))
        self._manifest: dict[int, list[ManifestEntry]] = defaultdict(list)  # of each thread's tile

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        nbytes = 0
        for piece, sums in self._both_triangles(box, parts[0]) if self._form.mirrors else [(box, parts[0])]:
            values = self._form.finish(piece, sums)
            self._manifest[threading.get_ident()] += self._array.write(piece, values)
            nbytes += values.nbytes
        return nbytes

    def _both_triangles(self, box: Box, sums: Array) -> Iterator[tuple[Box, Array]]:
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
    """As a matrix of the product's sides; None where it adds nothing."""
    addend = options.addend
    if addend is None and options.beta not in (0, 1):
        raise InputError("beta scales the addend, and there is none: give one, or leave beta out")
    addend = addend and as_result(addend, shape, "the addend")
    return addend if options.beta else None


def as_result(matrix: Matrix, shape: ResultShape, name: str) -> Matrix:
    """A matrix or vector that has the product's shape, with both its sides."""
    if matrix.shape != shape.shape:
        raise InputError(
            f"{name} is {format_shape(matrix.shape)}, and the product {format_shape(shape.shape)}"
        )
    return matrix.two_dimensional(as_column=shape.kept[0])


def chunks_of(asked: int | tuple[int, ...], shape: ResultShape) -> Chunks:
    sides = (asked,) * len(shape.shape) if isinstance(asked, int) else asked
    if len(sides) != len(shape.shape):
        raise InputError(f"chunks is {asked!r}: give {len(shape.shape)} positive ints, one for each side")
    given = iter(sides)
    rows, columns = (min(next(given), side or 1) if kept else 1 for side, kept in zip(*shape, strict=True))
    return rows, columns


def _overflowed(sums: Array, result: Array) -> bool:
    if is_exact(result.dtype):
        limits = np.iinfo(result.dtype)
        return int(sums.min()) < limits.min or int(sums.max()) > limits.max
    return bool((np.isinf(result) & np.isfinite(sums)).any())


def _mirror_upper(square: Array) -> None:
    for band in cut(range(len(square)), _MIRROR_ROWS):
        rows, below = slice(band.start, band.stop), slice(band.stop, None)
        corner = square[rows, rows]
        corner[...] = np.where(np.tri(len(band), dtype=bool), corner.T, corner)
        square[below, rows] = square[rows, below].T
