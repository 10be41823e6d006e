"""Round vectors to the narrow types in which a scan multiplies them: int8, bf16 or tf32.

A *line* is a row of A or a column of B, and its *code* is its rounded copy, followed by a few further
columns. Beside its code, each line has a `scale`, an `offset` and an error `factor`. Every `Coding`
multiplies lines i and j into

    scale_i · scale_j · (code_i · code_j + factor_i · factor_j) + offset_i + offset_j,

and puts as much of that as it can into the further columns, since a pass over the sums costs about as much as
the product itself. `scan.py` chooses the offsets and the factors.

A *panel* holds a tile's lines of A or of B, one in each row, and their length is the *depth*. A *lane* is the
device that multiplies them, and a *unit* is its hardware for one arithmetic.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.kernels import int8
from blockmm.kernels.base import Arithmetic
from blockmm.kernels.engine import Engine, product_seconds
from blockmm.kernels.gemm import FloatGemm, arithmetic_in
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import FLOAT32
from blockmm.util.geometry import Side, ceil_div, cut, round_up

ROUNDOFF = 2.0**-24  # of float32
# A scan takes magnitudes from the inverse of this up to this, so that nothing leaves float32's range.
MAX_MAGNITUDE = 2.0**40

_LARGEST_BYTE = 127
_DEPTH_PER_FACTOR_COLUMN = 100  # which leaves room for four times the squared factor of uniform data
_OFFSET_TERMS = 3  # So many bf16 numbers hold all the 24 bits of a float32.


class Codes(NamedTuple):
    """The lines of a panel, as a scan multiplies them. The vectors are in float32."""

    values: Tensor  # which may have further lines, as padding
    scales: Tensor
    offsets: Tensor

    def of_lines(self, lines: range) -> "Codes":
        """Return a view of some lines. Its values go on past them, since `multiply` may need padding."""
        own = slice(lines.start, lines.stop)
        return Codes(self.values[lines.start :], self.scales[own], self.offsets[own])


class Coding(ABC):
    """One narrow arithmetic: how lines are rounded for it, and how they are then multiplied."""

    unit: str  # as in a processor's `rates`
    max_balance: float  # the largest useful ratio of a line's norm to that of its rounding error

    @property
    def product_kernel(self) -> FloatGemm:
        """The kernel whose engine and switches `multiply` needs."""
        return FloatGemm(Arithmetic(FLOAT32, FLOAT32))

    @abstractmethod
    def take(self, lines: int, depth: int, lane: Processor, scratch: Arena) -> Tensor:
        """Return room for the codes of so many lines, with zeros in the further columns."""

    @abstractmethod
    def encode(self, lines: Tensor, codes: Tensor, scales: Tensor, rounded: Tensor) -> None:
        """Choose `scales`, divide `lines` by them, and round those into both `codes` and `rounded`."""

    def max_factor(self, depth: int) -> float:
        """Return the largest error factor that the further columns can hold."""
        return MAX_MAGNITUDE

    @abstractmethod
    def complete(self, codes: Codes, factors: Tensor, side: Side, depth: int, scratch: Arena) -> None:
        """Fill the further columns, and make the offsets ready for `multiply`. `factors` is overwritten."""

    @abstractmethod
    def multiply(self, out: Tensor, a: Codes, b: Codes, engine: Engine, scratch: Arena) -> None:
        """Fill a float32 matrix, which has a row for each line of `a` and a column for each line of `b`."""

    @abstractmethod
    def sum_error(self, depth: int, lane: Processor) -> float:
        """Bound the rounding in `multiply`, as a share of the sum of its terms' magnitudes."""

    @abstractmethod
    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        """Return the size of the codes of two panels, and of the temporaries of their product."""

    @abstractmethod
    def seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        """Predict the time of `multiply`."""


class Int8Coding(Coding):
    """Scales each line to fill a byte. The int32 sums are exact, and take two passes to scale and offset."""

    unit = "int8"
    max_balance = 256

    def _factor_columns(self, depth: int) -> int:
        """Return over how many columns a factor is spread, since it grows with the root of the depth."""
        return ceil_div(depth, _DEPTH_PER_FACTOR_COLUMN)

    def _width(self, depth: int, lane: Processor) -> int:
        # A CPU's instructions take four bytes at a time.
        return int8.padded(round_up(depth + self._factor_columns(depth), 4), lane)

    def take(self, lines: int, depth: int, lane: Processor, scratch: Arena) -> Tensor:
        # A piece may start at any line, and must still find the padding that `_int_mm` needs.
        codes = scratch.dense((lines + lane.traits.int8_granule, self._width(depth, lane)), torch.int8)
        codes[:, depth:].zero_()
        return codes

    def encode(self, lines: Tensor, codes: Tensor, scales: Tensor, rounded: Tensor) -> None:
        torch.amax(torch.abs(lines, out=rounded), 1, out=scales)
        # The least scale keeps a line of zeros from being divided by zero.
        scales.div_(_LARGEST_BYTE).clamp_(min=1 / MAX_MAGNITUDE)
        codes.copy_(torch.round(lines.div_(scales[:, None]), out=rounded))

    def max_factor(self, depth: int) -> float:
        # Each column holds factor / √count, which must still fit a byte once it is rounded up.
        return (_LARGEST_BYTE - 1) * math.sqrt(self._factor_columns(depth))

    def complete(self, codes: Codes, factors: Tensor, side: Side, depth: int, scratch: Arena) -> None:
        # So many columns of factor / √count multiply to factor_i · factor_j. Rounding up keeps that a bound.
        count = self._factor_columns(depth)
        codes.values[: len(factors), depth : depth + count].copy_(
            factors.div_(math.sqrt(count)).ceil_()[:, None]
        )
        if side == "a":
            # `multiply` adds the rows' offsets before it applies the rows' scales.
            codes.offsets.div_(codes.scales)

    def multiply(self, out: Tensor, a: Codes, b: Codes, engine: Engine, scratch: Arena) -> None:
        """Write the int32 sums straight into the memory of `out`, unless their sides need padding."""
        lane = engine.lane
        height, width = out.shape
        granule = lane.traits.int8_granule
        if out.is_contiguous() and not height % granule and not width % granule and out.numel() < 2**31:
            self._multiply_through(out.view(torch.int32), out, a, b, engine)
            return
        for rows, columns in product(*(cut(range(lines), self._padded_side(lane)) for lines in out.shape)):
            sides = int8.padded(len(rows), lane), int8.padded(len(columns), lane)
            part = out[rows.start : rows.stop, columns.start : columns.stop]
            sums = scratch.rest().dense(sides, torch.int32)
            self._multiply_through(sums, part, a.of_lines(rows), b.of_lines(columns), engine)

    def _padded_side(self, lane: Processor) -> int:
        """Return the longest side of sums that need memory of their own. It is long, for few launches."""
        return 2 * lane.traits.piece_side

    def _multiply_through(self, sums: Tensor, out: Tensor, a: Codes, b: Codes, engine: Engine) -> None:
        """Multiply into `sums`, whose further rows and columns are padding, and scale those into `out`."""
        engine.hooks.before_product()
        int8.multiply(a.values[: sums.shape[0]], b.values[: sums.shape[1]].T, sums)
        if sums.shape != out.shape:
            sums = sums[: out.shape[0], : out.shape[1]]
        # A GPU converts as it reads. On a CPU, torch would allocate a converted copy.
        if out.is_cpu:
            sums = out.copy_(sums)
        # These give (sum · column scale + row offset) · row scale + column offset.
        torch.addcmul(a.offsets[:, None], sums, b.scales, out=out)
        torch.addcmul(b.offsets, out, a.scales[:, None], out=out)

    def sum_error(self, depth: int, lane: Processor) -> float:
        # There are the conversion, four operations, the roundings of the scales and the offsets, and the
        # addition of the bound to a magnitude.
        return 16 * ROUNDOFF

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        codes = (rows + columns + 2 * lane.traits.int8_granule) * self._width(depth, lane)
        sides = (int8.padded(min(lines, self._padded_side(lane)), lane) for lines in (rows, columns))
        needs_padding = lane.traits.int8_granule > 1
        return codes + (4 * math.prod(sides) if needs_padding else 0) + 3 * ALIGNMENT

    def seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        # Each of the two passes reads and writes four bytes an entry.
        passes = 16 * rows * columns / lane.traits.memory_rate
        return product_seconds(rows, self._width(depth, lane), columns, lane.rate(self.unit), lane) + passes


@dataclass(frozen=True)
class FloatCoding(Coding):
    """Rounds lines to bf16 or tf32. They need no scales, and the product adds the offsets, with no pass."""

    unit: str

    max_balance = 2.0**14

    @cached_property
    def product_kernel(self) -> FloatGemm:
        return FloatGemm(arithmetic_in(self.unit))

    def _width(self, depth: int) -> int:
        # There are the factor, the terms of the line's own offset, and the ones that meet its partner's.
        return round_up(depth + 1 + 2 * _OFFSET_TERMS, 8)

    def take(self, lines: int, depth: int, lane: Processor, scratch: Arena) -> Tensor:
        dtype = torch_dtype(self.product_kernel.arithmetic.panel_dtype)
        codes = scratch.dense((lines, self._width(depth)), dtype)
        codes[:, depth:].zero_()
        return codes

    def _round(self, values: Tensor, into: Tensor) -> Tensor:
        """Round values as they are copied. Tensor cores might truncate to tf32, so that is done here."""
        into.copy_(values)
        if self.unit == "tf32":
            # tf32 drops a float32's last 13 bits. Adding half of their range first rounds to the nearest.
            into.view(torch.int32).add_(0x1000).bitwise_and_(-0x2000)
        return into

    def encode(self, lines: Tensor, codes: Tensor, scales: Tensor, rounded: Tensor) -> None:
        scales.fill_(1)
        rounded.copy_(self._round(lines, codes))

    def complete(self, codes: Codes, factors: Tensor, side: Side, depth: int, scratch: Arena) -> None:
        # The factors are raised by more than their rounding can lower them.
        self._round(factors.mul_(1 + 2**-7), codes.values[:, depth])
        # A's terms meet B's ones, and the other way round.
        starts = depth + 1, depth + 1 + _OFFSET_TERMS
        terms_start, ones_start = starts if side == "a" else starts[::-1]
        codes.values[:, ones_start : ones_start + _OFFSET_TERMS].fill_(1)
        term = scratch.flat(len(factors), torch.float32)
        # One narrow number would lose digits of the offset, so each column holds what those before it missed.
        for column in range(terms_start, terms_start + _OFFSET_TERMS):
            codes.offsets.sub_(term.copy_(self._round(codes.offsets, codes.values[:, column])))

    def multiply(self, out: Tensor, a: Codes, b: Codes, engine: Engine, scratch: Arena) -> None:
        engine.multiply(out, a.values[: len(out)], b.values[: out.shape[1]].T, False, scratch)

    def sum_error(self, depth: int, lane: Processor) -> float:
        # Tensor cores truncate, so each addition is allowed two roundoffs. A CPU's bf16 units also round the
        # finished sum to bf16, whose roundoff is 2⁻⁸. The 16 and the 1.02 are margins.
        is_rounded = self.unit == "bf16" and self.unit in lane.rates and not lane.traits.sums_16bit_in_float32
        return 2 * (self._width(depth) + 16) * ROUNDOFF + (1.02 * 2.0**-8 if is_rounded else 0)

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        width = self._width(depth)
        codes = (rows + columns) * width * self.product_kernel.arithmetic.panel_bytes
        return codes + self.product_kernel.workspace_bytes(rows, width, columns, lane) + 2 * ALIGNMENT

    def seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        return self.product_kernel.step_seconds(rows, self._width(depth), columns, lane)


CODINGS: dict[str, Coding] = {"int8": Int8Coding(), "bf16": FloatCoding("bf16"), "tf32": FloatCoding("tf32")}
