"""Exact integer products on floating-point or int8 units."""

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
_FLOAT32_LIMIT, _INT32_LIMIT = 2**24, 2**31 - 1
_PREFERRED_DEPTH = 16384  # so that sums are seldom widened
_THINNEST_SLICE = 256
_BANDS_IN_CACHE = 32
# Bytes moved for each entry: to convert a slice's product and add it in int32; and a step's, in int64.
_SLICE_TRAFFIC, _STEP_TRAFFIC = 20, 36
_PACKING_TRAFFIC = 18  # for each entry of both panels, if one of them must be transposed


class _Method(NamedTuple):
    unit: str
    slice_depth: int  # of one product


@dataclass(frozen=True)
class ExactProduct(Kernel):
    """A panel's `peaks` bounds the norms of its lines, so no partial sum of a step exceeds their product.

    Floats hold whole numbers exactly up to 2²⁴ or 2⁵³; beyond that, operands are cut into limbs of fewer
    bits. int64 sums may wrap on the way, and are right because the total is shown to fit.
    """

    panel_dtype: DType
    largest_term: int  # that the operands' types allow
    byte_types: tuple[DType, DType] | None = None  # of A and B, if both have one byte an entry

    @classmethod
    def of(cls, a: DType, b: DType) -> "ExactProduct":
        if a.itemsize == b.itemsize == 1:
            types = np.dtype("u1" if a.kind == "u" else "i1"), np.dtype("u1" if b.kind == "u" else "i1")
            return cls(types[0], _largest(a) * _largest(b), types)
        holds_both = np.result_type(a, b, np.int8)
        return cls(holds_both if holds_both.kind == "i" else INT64, _largest(a) * _largest(b))

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.panel_dtype, INT64)

    @cached_property
    def traits(self) -> KernelTraits:
        item_bytes = self.panel_dtype.itemsize
        # Sums that outgrow float32 are taken in slices, which are added up between the products.
        is_sliced = self.largest_term * _PREFERRED_DEPTH > _FLOAT32_LIMIT
        return KernelTraits(
            _PREFERRED_DEPTH,
            inspection_passes=0 if item_bytes == 1 else 3 * 8 // item_bytes,
            units_with_serial_passes=("float32",) if is_sliced else (),
        )

    def upload(self, side: Side) -> Upload:
        return Upload(self.byte_types[SIDES.index(side)] if self.byte_types else self.panel_dtype)

    def unit(self, lane: Processor) -> str:
        return self._method(lane.traits.piece, _PREFERRED_DEPTH, lane.traits.piece, lane).unit

    def _method(
        self, rows: int, depth: int, columns: int, lane: Processor, bound: float = math.inf
    ) -> _Method:
        """The fastest exact way to take a step. `bound` is one on its sums, where a survey has given one."""
        bound = min(bound, self.largest_term * depth)
        if self.byte_types and "int8" in lane.rates:
            return _Method("int8", depth)
        if bound <= _FLOAT32_LIMIT:
            return _Method("float32", depth)
        methods = [_Method("float64", depth)]
        if (exact_depth := _FLOAT32_LIMIT // self.largest_term) >= _THINNEST_SLICE and bound <= _INT32_LIMIT:
            methods.append(_Method("float32", exact_depth // _THINNEST_SLICE * _THINNEST_SLICE))
        return min(methods, key=lambda method: _seconds(rows, depth, columns, lane, method))

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        height, width = (int8.padded(min(side, lane.traits.piece), lane) for side in (rows, columns))
        if self._method(height, depth, width, lane).unit == "int8":
            # Packed panels and a line of ones; and dense copies of their pieces, with their lines' sums.
            lines = sum(int8.padded(side, lane) for side in (rows, columns, 1)) + height + width
            operands = lines * (int8.padded(min(depth, int8.DEEPEST), lane) + 4 * int8.padded(1, lane))
        else:
            # In float64, and the copy in int64 from which limbs are cut.
            operands = (height + width) * depth * (16 if self.panel_dtype.itemsize > 1 else 8)
        return operands + 20 * height * width + 12 * ALIGNMENT

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        return _seconds(rows, depth, columns, lane, self._method(rows, depth, columns, lane))

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        unit = self._method(rows, depth, columns, lane).unit
        types = " and ".join(dict.fromkeys(self.upload(side).dtype.name for side in SIDES))
        return f"exact int64 sums of {types} operands, on {unit} units"

    def error(self, depth: int) -> ErrorBound:
        # The product is exact, so the error is that of the float64 reference with which it is compared.
        return ErrorBound((depth + 4) * 2.0**-52, largest_sum=2.0**63)

    def inspect(self, panels: Sequence[Tensor]) -> list[PanelStatistics]:
        return [self._bound_norms(panel) for panel in panels]

    def _bound_norms(self, panel: Tensor) -> PanelStatistics:
        if self.panel_dtype.itemsize == 1:
            return PanelStatistics(
                peaks=(255 if panel.dtype == torch.uint8 else 128) * math.sqrt(panel.shape[1])
            )
        squares = torch.zeros(panel.shape[0], dtype=torch.float64)
        for lines, depth in host_bands(panel):
            squares[lines] += as_double(panel[lines, depth]).square_().sum(1)
        norm = math.sqrt(squares.max()) * _NORM_SLACK
        if panel.dtype == torch.uint64 and norm >= 2.0**63:
            raise RangeError("a uint64 operand is too large for an exact int64 product: pass dtype='float64'")
        return PanelStatistics(peaks=norm)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        if not accumulate:
            tile.zero_()
        (height, width), depth = tile.shape, a.values.shape[1]
        method = self._method(
            height, depth, width, engine.lane, float(a.statistics.peaks) * float(b.statistics.peaks)
        )
        if method.unit == "int8":
            for along in bands(depth, int8.DEEPEST):
                _add_product_of_bytes(tile, a.values[:, along], b.values[:, along], engine, scratch.rest())
        else:
            with engine.interleaving():
                _add_product_in_floats(tile, a, b, method, engine, scratch)


def _largest(dtype: DType) -> int:
    return 1 if dtype.kind == "b" else max(-np.iinfo(dtype).min, np.iinfo(dtype).max)


def _seconds(rows: int, depth: int, columns: int, lane: Processor, method: _Method) -> float:
    """Limbs are not priced: how many are needed depends on the data."""
    slices = ceil_div(depth, method.slice_depth)
    traffic = rows * columns * (_STEP_TRAFFIC + (_SLICE_TRAFFIC * slices if slices > 1 else 0))
    if method.unit == "int8" and lane.traits.int8_granule > 1:
        traffic += (rows + columns) * depth * _PACKING_TRAFFIC
    return (
        product_seconds(rows, depth, columns, lane.rate(method.unit), lane)
        + traffic / lane.traits.memory_rate
    )


def _add_product_in_floats(
    tile: Tensor, a: Panel, b: Panel, method: _Method, engine: Engine, scratch: Arena
) -> None:
    a_norm, b_norm, operand = (
        float(a.statistics.peaks),
        float(b.statistics.peaks),
        getattr(torch, method.unit),
    )
    a_limb, b_limb = _limb_bits(a_norm, b_norm, a.values.shape[1])
    granule = engine.lane.traits.pitch
    for columns in even_bands(tile.shape[1], engine.piece, granule):
        for b_shift, right, after_b in _limbs(b.values[columns], b_norm, b_limb, operand, scratch):
            for rows in even_bands(tile.shape[0], engine.piece, granule):
                for a_shift, left, space in _limbs(a.values[rows], a_norm, a_limb, operand, after_b):
                    if (shift := a_shift + b_shift) < 64:
                        product = _exact_product(left, right.T, method, engine, space)
                        factor = 1 << shift if shift < 63 else -(1 << 63)
                        _add_converted(tile[rows, columns], product, factor, engine.lane, space)


def _add_converted(total: Tensor, term: Tensor, factor: int, lane: Processor, scratch: Arena) -> None:
    """A band at a time, so that on a CPU the converted values never leave the cache."""
    height = min(len(term), ceil_div(lane.traits.cached_entries // _BANDS_IN_CACHE + 1, term.shape[1]))
    converted = scratch.rest().take((height, term.shape[1]), total.dtype)
    for rows in bands(len(term), height):
        total[rows].add_(converted[: rows.stop - rows.start].copy_(term[rows]), alpha=factor)


def _exact_product(a: Tensor, b: Tensor, method: _Method, engine: Engine, scratch: Arena) -> Tensor:
    shape, depth = (a.shape[0], b.shape[1]), a.shape[1]
    product = scratch.take(shape, a.dtype)
    if depth <= method.slice_depth:
        engine.multiply(product, a, b, False, scratch)
        return product
    total = scratch.take(shape, torch.int32)
    for part in bands(depth, method.slice_depth):
        engine.multiply(product, a[:, part], b[part], False, scratch)
        if part.start:
            _add_converted(total, product, 1, engine.lane, scratch)
        else:
            total.copy_(product)
    return total


def _add_product_of_bytes(tile: Tensor, a: Tensor, b: Tensor, engine: Engine, scratch: Arena) -> None:
    """Unsigned bytes are packed less 128, and (x + 128)·y = x·y + 128 Σy."""
    lane, depth = engine.lane, a.shape[1]
    a_offset, b_offset = (128 if panel.dtype == torch.uint8 else 0 for panel in (a, b))
    left, right = int8.packed(a, lane, scratch), int8.packed(b, lane, scratch)
    ones = int8.take_packed(1, 1, depth, lane, scratch)[0].fill_(1)

    def product(first: Tensor, second: Tensor, space: Arena) -> Tensor:
        engine.hooks.before_product()
        return int8.multiply(first, second.T, int8.take_sums(first, second, torch.int32, space))

    for columns in bands(len(right), engine.piece):
        after_b = scratch.rest()
        theirs = int8.dense(right[columns], after_b)
        if a_offset:
            column_sums = product(ones, theirs, after_b)[0].add_(b_offset * depth)
        for rows in bands(len(left), engine.piece):
            space, part = after_b.rest(), tile[rows, columns]
            sums = product(ours := int8.dense(left[rows], space), theirs, space)
            if a_offset:
                sums.add_(column_sums, alpha=a_offset)
            if b_offset:
                sums.add_(product(ours, ones, space)[:, :1], alpha=b_offset)
            _add_converted(part, sums[: part.shape[0], : part.shape[1]], 1, lane, space)


def _bits(norm: float) -> int:
    return min(63, int(norm).bit_length())


def _limb_bits(a_norm: float, b_norm: float, depth: int) -> tuple[int, int]:
    """The widths with the fewest products of limbs, none of whose sums can pass 2⁵³."""
    if a_norm * b_norm <= 2**53:
        return 64, 64
    room = 53 - depth.bit_length()
    widths = ((width, room - width) for width in range(1, room))
    return min(
        widths, key=lambda pair: math.ceil(_bits(a_norm) / pair[0]) * math.ceil(_bits(b_norm) / pair[1])
    )


def _limbs(
    panel: Tensor, norm: float, width: int, dtype: torch.dtype, scratch: Arena
) -> Iterator[tuple[int, Tensor, Arena]]:
    """Each limb's shift and values, and the space beyond them. Only the top limb is signed."""
    shifts = range(0, max(1, _bits(norm)), width)
    for shift in shifts:
        space = scratch.rest()
        limb = space.take_like(panel, dtype)
        if len(shifts) == 1:
            yield 0, limb.copy_(panel), space
            continue
        bits = space.rest().take_like(panel, torch.int64).copy_(panel).bitwise_right_shift_(shift)
        if shift != shifts[-1]:
            bits.bitwise_and_((1 << width) - 1)
        yield shift, limb.copy_(bits), space
