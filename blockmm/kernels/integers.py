"""Multiply integers exactly, on the fastest units that can: int8, float32 or float64.

No device has a fast product of wide integers. But a float32 holds every whole number up to 2²⁴, and a float64
up to 2⁵³, so a floating-point product is exact as long as no partial sum passes that limit. There are two
ways to stay under it: cut k into *slices* whose products are added as integers, or cut each entry into
*limbs* of fewer bits, whose products are shifted and added.

A *step* adds the product of two *panels* to a *tile* of sums, in square *pieces* that bound its temporaries.
A panel holds rows of A or columns of B, its *lines*, over a stretch of k, the summed dimension, whose length
is the *depth*. A *lane* is one pipeline on one device, whose `rates` name the arithmetic for which it has
fast units.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockmm.errors import RangeError
from blockmm.kernels import int8
from blockmm.kernels.base import Arithmetic, ErrorBound, Kernel, Upload
from blockmm.kernels.engine import Engine, product_seconds
from blockmm.kernels.panels import Panel, PanelStatistics, as_double, host_bands
from blockmm.kernels.tensors import Arena, bands, even_bands
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.planning.problem import KernelTraits
from blockmm.util.dtypes import INT64, DType
from blockmm.util.geometry import SIDES, Side, ceil_div

_NORM_SLACK = 1 + 1e-9  # covers the rounding of a norm
_MAX_EXACT_FLOAT32 = 2**24
_FLOAT64_BITS = 53
_MAX_INT32 = 2**31 - 1
_PREFERRED_DEPTH = 16384  # so that a step's sums seldom need converting to int64
_MIN_SLICE_DEPTH = 256
_BANDS_IN_CACHE = 32
# The bytes moved for each entry of the tile, to convert a product and add it.
_SLICE_TRAFFIC = 20  # a slice's, in int32
_STEP_TRAFFIC = 36  # a step's, in int64
# The bytes moved for each entry of both panels to pack them, if one of them must be transposed.
_PACKING_TRAFFIC = 18


class _Method(NamedTuple):
    """An exact way to take a step."""

    unit: str  # "int8", "float32" or "float64"
    slice_depth: int  # the depth of each product on those units


class _Limb(NamedTuple):
    """Some of the bits of each entry of a panel."""

    shift: int  # the position of the lowest of those bits
    values: Tensor
    scratch: Arena  # the memory that is free while `values` is in use


@dataclass(frozen=True)
class ExactProduct(Kernel):
    """The exact product of two integer panels, summed in int64.

    `inspect` gives as a panel's `peaks` a bound on the norms of its lines. By the Cauchy–Schwarz inequality,
    no partial sum of a step exceeds the product of the two panels' bounds, which shows what units are exact.
    The int64 sums may wrap around on the way. They end up right, because the lane checks against
    `ErrorBound.largest_sum` that the total fits.
    """

    panel_dtype: DType
    largest_term: int  # the largest product of two entries that the operands' types allow
    byte_types: tuple[DType, DType] | None = None  # of A and B, if both have one byte an entry

    @classmethod
    def of(cls, a: DType, b: DType) -> "ExactProduct":
        """Return the kernel for operands of two integer or bool types."""
        largest_term = _largest_magnitude(a) * _largest_magnitude(b)
        if a.itemsize == b.itemsize == 1:
            byte_types = _byte_type(a), _byte_type(b)
            return cls(byte_types[0], largest_term, byte_types)
        # NumPy promotes uint64 with a signed type to float64. `inspect` checks that its values fit int64.
        holds_both = np.result_type(a, b, np.int8)
        return cls(holds_both if holds_both.kind == "i" else INT64, largest_term)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.panel_dtype, INT64)

    @cached_property
    def traits(self) -> KernelTraits:
        item_bytes = self.panel_dtype.itemsize
        # Sums that outgrow float32 are taken in slices, which are added up between the products.
        is_sliced = self.largest_term * _PREFERRED_DEPTH > _MAX_EXACT_FLOAT32
        return KernelTraits(
            _PREFERRED_DEPTH,
            # Finding the norms takes three passes in float64, which count as more over narrower entries.
            inspection_passes=0 if item_bytes == 1 else 3 * 8 // item_bytes,
            units_with_serial_passes=("float32",) if is_sliced else (),
        )

    def upload(self, side: Side) -> Upload:
        return Upload(self.byte_types[SIDES.index(side)] if self.byte_types else self.panel_dtype)

    def unit(self, lane: Processor) -> str:
        """Name the units that a typical step uses. A step of another shape or with other data may differ."""
        return self._fastest_method(
            lane.traits.piece_side, _PREFERRED_DEPTH, lane.traits.piece_side, lane
        ).unit

    def _fastest_method(
        self, rows: int, depth: int, columns: int, lane: Processor, largest_sum: float = math.inf
    ) -> _Method:
        """Return the fastest exact way to take a step.

        `largest_sum` bounds its partial sums, once the panels have been inspected. Until then only the
        operands' types do.
        """
        if self.byte_types and "int8" in lane.rates:
            return _Method("int8", depth)
        largest_sum = min(largest_sum, self.largest_term * depth)
        if largest_sum <= _MAX_EXACT_FLOAT32:
            return _Method("float32", depth)
        methods = [_Method("float64", depth)]
        # Slices must be thin enough for float32, and their total must fit the int32 in which they are added.
        max_slice_depth = _MAX_EXACT_FLOAT32 // self.largest_term
        if max_slice_depth >= _MIN_SLICE_DEPTH and largest_sum <= _MAX_INT32:
            methods.append(_Method("float32", max_slice_depth // _MIN_SLICE_DEPTH * _MIN_SLICE_DEPTH))
        return min(methods, key=lambda method: _method_seconds(rows, depth, columns, lane, method))

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        height = int8.padded(min(rows, lane.traits.piece_side), lane)
        width = int8.padded(min(columns, lane.traits.piece_side), lane)
        if self._fastest_method(height, depth, width, lane).unit == "int8":
            # Both packed panels, a line of ones, and copies of one piece's lines, each with its int32 sum.
            lines = sum(int8.padded(side, lane) for side in (rows, columns, 1)) + height + width
            line_bytes = int8.padded(min(depth, int8.MAX_DEPTH), lane) + 4 * int8.padded(1, lane)
            operand_bytes = lines * line_bytes
        else:
            # A piece's lines in float64, and for wide types the copy in int64 from which limbs are cut.
            operand_bytes = (height + width) * depth * (16 if self.panel_dtype.itemsize > 1 else 8)
        # A piece's product in float64, the int32 total of its slices, and its conversion to int64.
        sum_bytes = (8 + 4 + 8) * height * width
        # The last term allows for the padding that aligns each tensor.
        return operand_bytes + sum_bytes + 12 * ALIGNMENT

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        return _method_seconds(rows, depth, columns, lane, self._fastest_method(rows, depth, columns, lane))

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        unit = self._fastest_method(rows, depth, columns, lane).unit
        types = " and ".join(dict.fromkeys(self.upload(side).dtype.name for side in SIDES))
        return f"exact int64 sums of {types} operands, on {unit} units"

    def error(self, depth: int) -> ErrorBound:
        # The product is exact, so the error is that of the float64 reference with which it is compared.
        return ErrorBound((depth + 4) * 2.0**-52, largest_sum=2.0**63)

    def inspect(self, panels: Sequence[Tensor]) -> list[PanelStatistics]:
        return [PanelStatistics(peaks=self._bound_norms(panel)) for panel in panels]

    def _bound_norms(self, panel: Tensor) -> float:
        """Return a bound on the norm of every line. For bytes, their type gives one without a pass."""
        if self.panel_dtype.itemsize == 1:
            largest_entry = 255 if panel.dtype == torch.uint8 else 128
            return largest_entry * math.sqrt(panel.shape[1])
        squares = torch.zeros(panel.shape[0], dtype=torch.float64)
        for lines, depth in host_bands(panel):
            squares[lines] += as_double(panel[lines, depth]).square_().sum(1)
        norm = math.sqrt(squares.max()) * _NORM_SLACK
        if panel.dtype == torch.uint64 and norm >= 2.0**63:
            raise RangeError("a uint64 operand is too large for an exact int64 product: pass dtype='float64'")
        return norm

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        if not accumulate:
            tile.zero_()
        rows, columns = tile.shape
        depth = a.values.shape[1]
        method = self._fastest_method(rows, depth, columns, engine.lane, _norm_bound(a) * _norm_bound(b))
        if method.unit == "int8":
            for along in bands(depth, int8.MAX_DEPTH):
                _add_product_of_bytes(tile, a.values[:, along], b.values[:, along], engine, scratch.rest())
        else:
            with engine.interleaving():
                _add_product_in_floats(tile, a, b, method, engine, scratch)


def _byte_type(dtype: DType) -> DType:
    """Return the type in which a one-byte operand is multiplied. bool counts as int8."""
    return np.dtype("u1" if dtype.kind == "u" else "i1")


def _largest_magnitude(dtype: DType) -> int:
    return 1 if dtype.kind == "b" else max(-np.iinfo(dtype).min, np.iinfo(dtype).max)


def _norm_bound(panel: Panel) -> float:
    """Return the bound on the norms of a panel's lines that `ExactProduct.inspect` found."""
    return float(panel.statistics.peaks)


def _method_seconds(rows: int, depth: int, columns: int, lane: Processor, method: _Method) -> float:
    """Predict the time of a step. Limbs are left out, since their number depends on the data."""
    traffic = rows * columns * _STEP_TRAFFIC
    if depth > method.slice_depth:
        traffic += rows * columns * _SLICE_TRAFFIC * ceil_div(depth, method.slice_depth)
    # A device that needs padded sides, as a GPU does, copies the panels into that layout.
    if method.unit == "int8" and lane.traits.int8_granule > 1:
        traffic += (rows + columns) * depth * _PACKING_TRAFFIC
    multiply_seconds = product_seconds(rows, depth, columns, lane.rate(method.unit), lane)
    return multiply_seconds + traffic / lane.traits.memory_rate


def _add_product_of_bytes(tile: Tensor, a: Tensor, b: Tensor, engine: Engine, scratch: Arena) -> None:
    """Add the product of two panels of bytes to a tile, on int8 units.

    Those take only signed bytes, so 128 is subtracted from unsigned ones as they are packed. With offsets
    p and q of 0 or 128, (x + p)·(y + q) = x·y + p (Σy + q depth) + q Σx. The sums of lines are products with
    a line of ones.
    """
    lane = engine.lane
    depth = a.shape[1]
    a_offset = 128 if a.dtype == torch.uint8 else 0
    b_offset = 128 if b.dtype == torch.uint8 else 0
    a_packed = int8.pack(a, lane, scratch)
    b_packed = int8.pack(b, lane, scratch)
    ones = int8.take_packed(1, 1, depth, lane, scratch)[0].fill_(1)

    def product(first: Tensor, second: Tensor, arena: Arena) -> Tensor:
        engine.hooks.before_product()
        return int8.multiply(first, second.T, int8.take_sums(first, second, torch.int32, arena))

    for columns in bands(len(b_packed), engine.piece_side):
        column_scratch = scratch.rest()
        b_lines = int8.without_gaps(b_packed[columns], column_scratch)
        if a_offset:
            column_sums = product(ones, b_lines, column_scratch)[0].add_(b_offset * depth)
        for rows in bands(len(a_packed), engine.piece_side):
            temporaries = column_scratch.rest()
            a_lines = int8.without_gaps(a_packed[rows], temporaries)
            sums = product(a_lines, b_lines, temporaries)
            if a_offset:
                sums.add_(column_sums, alpha=a_offset)
            if b_offset:
                sums.add_(product(a_lines, ones, temporaries)[:, :1], alpha=b_offset)
            piece = tile[rows, columns]
            unpadded = sums[: piece.shape[0], : piece.shape[1]]
            _add_converted(piece, unpadded, 1, lane, temporaries)


def _add_product_in_floats(
    tile: Tensor, a: Panel, b: Panel, method: _Method, engine: Engine, scratch: Arena
) -> None:
    """Add the product of two panels to a tile on floating-point units, by pieces and pairs of limbs."""
    a_norm = _norm_bound(a)
    b_norm = _norm_bound(b)
    a_limb_bits, b_limb_bits = _limb_widths(a_norm, b_norm, a.values.shape[1])
    float_dtype = getattr(torch, method.unit)
    granule = engine.lane.traits.pitch
    for columns in even_bands(tile.shape[1], engine.piece_side, granule):
        for b_limb in _limbs(b.values[columns], b_norm, b_limb_bits, float_dtype, scratch):
            for rows in even_bands(tile.shape[0], engine.piece_side, granule):
                for a_limb in _limbs(a.values[rows], a_norm, a_limb_bits, float_dtype, b_limb.scratch):
                    _add_product_of_limbs(tile[rows, columns], a_limb, b_limb, method, engine, a_limb.scratch)


def _add_product_of_limbs(
    piece: Tensor, a: _Limb, b: _Limb, method: _Method, engine: Engine, scratch: Arena
) -> None:
    """Add the product of two limbs to a piece of the tile, shifted into its place, modulo 2⁶⁴."""
    shift = a.shift + b.shift
    if shift >= 64:
        return
    factor = 1 << shift if shift < 63 else -(1 << 63)  # 2⁶³ wraps around in int64.
    product = _multiply_in_slices(a.values, b.values.T, method.slice_depth, engine, scratch)
    _add_converted(piece, product, factor, engine.lane, scratch)


def _multiply_in_slices(a: Tensor, b: Tensor, slice_depth: int, engine: Engine, scratch: Arena) -> Tensor:
    """Return `a @ b` for whole numbers held as floats. If there are several slices, it is their int32 sum."""
    shape = a.shape[0], b.shape[1]
    depth = a.shape[1]
    product = scratch.take(shape, a.dtype)
    if depth <= slice_depth:
        engine.multiply(product, a, b, False, scratch)
        return product
    total = scratch.take(shape, torch.int32)
    for along in bands(depth, slice_depth):
        engine.multiply(product, a[:, along], b[along], False, scratch)
        if along.start == 0:
            total.copy_(product)
        else:
            _add_converted(total, product, 1, engine.lane, scratch)
    return total


def _add_converted(total: Tensor, term: Tensor, factor: int, lane: Processor, scratch: Arena) -> None:
    """Convert `term` to the integer type of `total`, and add `factor` times that to it.

    It goes a band at a time, so that on a CPU the converted values never leave the cache.
    """
    band_entries = lane.traits.cached_entries // _BANDS_IN_CACHE + 1
    height = min(len(term), ceil_div(band_entries, term.shape[1]))
    converted = scratch.rest().take((height, term.shape[1]), total.dtype)
    for rows in bands(len(term), height):
        total[rows].add_(converted[: rows.stop - rows.start].copy_(term[rows]), alpha=factor)


def _entry_bits(norm: float) -> int:
    """Return the bits, beside the sign, that any entry of a line with this norm needs."""
    return min(63, int(norm).bit_length())


def _limb_widths(a_norm: float, b_norm: float, depth: int) -> tuple[int, int]:
    """Return the bits in a limb of A and of B that need the fewest products, with no sum beyond 2⁵³."""
    if a_norm * b_norm <= 2**_FLOAT64_BITS:
        return 64, 64  # Each entry is one limb, since no sum can lose a bit.

    def product_count(widths: tuple[int, int]) -> int:
        return math.ceil(_entry_bits(a_norm) / widths[0]) * math.ceil(_entry_bits(b_norm) / widths[1])

    # A sum of `depth` terms has that number's bits more than a term, which has those of both limbs.
    term_bits = _FLOAT64_BITS - depth.bit_length()
    return min(((a_bits, term_bits - a_bits) for a_bits in range(1, term_bits)), key=product_count)


def _limbs(panel: Tensor, norm: float, width: int, dtype: torch.dtype, scratch: Arena) -> Iterator[_Limb]:
    """Cut a panel's entries into limbs of `width` bits, and yield each as floats, in the same memory.

    As in two's complement, only the top limb is signed.
    """
    shifts = range(0, max(1, _entry_bits(norm)), width)
    for shift in shifts:
        limb_scratch = scratch.rest()
        values = limb_scratch.take_like(panel, dtype)
        if len(shifts) == 1:
            values.copy_(panel)
        else:
            bits = limb_scratch.rest().take_like(panel, torch.int64).copy_(panel).bitwise_right_shift_(shift)
            if shift != shifts[-1]:
                bits.bitwise_and_((1 << width) - 1)
            values.copy_(bits)
        yield _Limb(shift, values, limb_scratch)
