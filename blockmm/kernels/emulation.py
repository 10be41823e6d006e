"""Compute a float64 product from int8 ones, by the Chinese remainder theorem.

This is Ozaki scheme II (arXiv 2504.08009). It pays on GPUs whose float64 units are slow.

1. Each line is scaled to a norm under 2⁵⁸, and rounded to integers. By the Cauchy–Schwarz inequality, the
   product X of two such lines is under half of P, the product of the moduli. So its residues determine it.
2. For each modulus p, the lines' residues fit int8. Their product on int8 units is congruent to X modulo p.
3. Each of those products is multiplied by the weight 2⁶⁴ · ((P/p)⁻¹ mod p) / p. By the theorem, the sum of
   them all is X · 2⁶⁴/P, modulo 2⁶⁴. An int64 that wraps around adds up the weights' whole parts, which takes
   the modulus for free, and a float32 adds up their fractions.

Step 1 loses what lies far below a line's norm. So one more int8 product, of the lines' coarse magnitudes,
bounds |A|·|B| from below. This *guard* shows whether every entry will be within float64's usual bound of
depth · u · |A|·|B|, where u is the unit roundoff. If not, the piece is multiplied in native float64.

A *line* is a row of A or a column of B, and a *panel* holds some lines over a stretch of the summed
dimension, whose length is the *depth*. The *tile* is the output, and a *piece* is a rectangle of it that is
computed at once. In a *burst*, one thread queues many calls to its GPU without interruption.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import read_back
from blockmm.kernels import int8
from blockmm.kernels.balance import (
    BalancedPanel,
    balance,
    lines_per_band,
    round_down_to_powers_of_two,
    vector_bytes,
)
from blockmm.kernels.engine import Engine, product_seconds
from blockmm.kernels.tensors import Arena, even_bands
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.geometry import ceil_div

# No two have a common factor, and each one's residues fit a byte.
MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197
_MODULI_PRODUCT = math.prod(MODULI)
_INT8_PRODUCTS = len(MODULI) + 1  # one for each modulus, and the guard's
_WEIGHTED_SUM_UNIT = _MODULI_PRODUCT / 2**64  # what 1 in the weighted sum stands for in X
_MAX_INTEGER_NORM = 2.0**58

_UNIT_ROUNDOFF = 2.0**-53
# Turning the weighted sum into float64 and adding it to the tile rounds up to this many times.
_FINAL_ROUNDINGS = 8
# The bound allows one rounding for each term, so a shallower step leaves too little after the final ones.
_MIN_DEPTH = 2 * _FINAL_ROUNDINGS
# Within these limits no square, and no product of two scales, leaves the range of float64.
_MIN_BALANCED_NORM = 2.0**-250
_MAX_LINE_NORM = 2.0**450
# The guard counts magnitudes in steps. The root mean square of a line with the largest norm is 64 of them.
_MAGNITUDE_STEPS_IN_RMS = 64
_MAX_MAGNITUDE = 127

# The bytes of temporaries for each entry of a band of lines, and for each entry of a piece of the tile.
_BYTES_PER_BAND_ENTRY = 20
_BYTES_PER_SUM = 24
_CPU_CONVERSION_BYTES = 8  # for each value that a CPU must convert in a pass of its own
# The bytes moved for each entry of a panel, to balance it and to take its residues; and of the tile.
_BALANCE_TRAFFIC = 48
_RESIDUE_TRAFFIC = 160 + 11 * len(MODULI)
_SUM_TRAFFIC = 90 + 36 * len(MODULI)


class _Weight(NamedTuple):
    """The weight of one modulus in the sum that recovers X."""

    whole: int  # the nearest integer, wrapped into the range of int64
    fraction: float  # the rest, between -1/2 and 1/2


def _weight_of(modulus: int) -> _Weight:
    inverse = pow(_MODULI_PRODUCT // modulus, -1, modulus)
    weight = Fraction(2**64 * inverse, modulus)
    nearest = round(weight)
    return _Weight((nearest + 2**63) % 2**64 - 2**63, float(weight - nearest))


_WEIGHTS = [_weight_of(modulus) for modulus in MODULI]


class _IntegerLines(NamedTuple):
    """Some lines of a panel, rounded to integers and packed for int8 units."""

    residues: Tensor  # one operand for each modulus
    magnitudes: Tensor  # the guard's operand: the integers' magnitudes in whole steps, rounded down
    scales: Tensor  # what the integer 1 stands for in each line. This alone has no padding


def _magnitude_step(depth: int) -> float:
    """Return the size of the steps in which the guard counts the magnitudes of a line's integers."""
    return _MAX_INTEGER_NORM / math.sqrt(depth) / _MAGNITUDE_STEPS_IN_RMS


def min_magnitude_product(depth: int) -> int:
    """Return the least product of two lines' magnitudes that keeps their entry within float64's bound.

    The error of X has a fixed limit, whereas the error allowed grows with |a|·|b|. The magnitudes were
    rounded down, so their product times the square of the step is at most |a|·|b|.
    """
    # Each integer is off by up to 1/2. That meets the other line, whose 1-norm is at most √depth times its
    # norm, and the other line's own error.
    rounding_error = math.sqrt(depth) * _MAX_INTEGER_NORM + depth / 4
    # A term of the fractions' sum is allowed 18 roundings in float32: one for each modulus as the sum grows,
    # and three for making the term. The sum has a term for each modulus, which is a
    # product of residues, of at most depth · 128², times a fraction of at most 1/2.
    fractions_error = 18 * 2.0**-24 * len(MODULI) * depth * 128**2 / 2 * _WEIGHTED_SUM_UNIT
    allowed_per_unit = (depth - _FINAL_ROUNDINGS) * _UNIT_ROUNDOFF * _magnitude_step(depth) ** 2
    # The extra hundredth is a margin.
    return math.ceil(1.01 * (rounding_error + fractions_error) / allowed_per_unit)


class Emulation(Engine):
    """An engine that multiplies float64 panels on int8 units, one piece of the tile at a time.

    The native product, which it inherits, takes over on a device that has no int8 units, for a very shallow
    step, and for any piece that the guard rejects. The host waits for the guard's verdict once a piece.
    """

    @property
    def _has_int8_units(self) -> bool:
        return "int8" in self.lane.rates

    @property
    def _max_piece_shape(self) -> tuple[int, int]:
        """The rows and columns of a piece. It is wide, since A's residues are taken anew for each piece."""
        return 2 * self.piece_side, 4 * self.piece_side

    def scratch_bytes(self, rows: int, depth: int, columns: int) -> int:
        """Return the memory for one piece's int8 operands, the balancing factors, and their temporaries."""
        if not self._has_int8_units:
            return 0
        lane = self.lane
        depth = int8.padded(min(depth, int8.MAX_DEPTH), lane)
        max_height, max_width = self._max_piece_shape
        height = int8.padded(min(rows, max_height), lane)
        width = int8.padded(min(columns, max_width), lane)
        held_bytes = _INT8_PRODUCTS * (height + width) * depth + vector_bytes(rows, depth, columns)

        # Taking residues and adding up products never overlap, so they share their temporaries.
        conversion_bytes = _CPU_CONVERSION_BYTES if lane.traits.shares_host_memory else 0
        band_entries = (lines_per_band(max(rows, columns), depth, lane) + lane.traits.pitch) * depth
        band_bytes = (_BYTES_PER_BAND_ENTRY + len(MODULI) * conversion_bytes) * band_entries
        sum_bytes = (_BYTES_PER_SUM + conversion_bytes) * height * width
        # The last term allows for the padding that aligns each tensor.
        return held_bytes + max(band_bytes, sum_bytes) + 11 * ALIGNMENT

    def seconds(self, rows: int, depth: int, columns: int) -> float:
        """Predict the time of the int8 products and the passes over memory, if the guard rejects no piece."""
        if not self._has_int8_units:
            return super().seconds(rows, depth, columns)
        pieces_across = ceil_div(columns, self._max_piece_shape[1])
        balance_traffic = _BALANCE_TRAFFIC * (rows + columns) * depth
        residue_traffic = _RESIDUE_TRAFFIC * (rows * pieces_across + columns) * depth
        sum_traffic = _SUM_TRAFFIC * rows * columns * ceil_div(depth, int8.MAX_DEPTH)
        memory_seconds = (balance_traffic + residue_traffic + sum_traffic) / self.lane.traits.memory_rate
        one_product_seconds = product_seconds(rows, depth, columns, self.lane.rate("int8"), self.lane)
        return _INT8_PRODUCTS * one_product_seconds + memory_seconds

    def interleaving(self) -> AbstractContextManager[object]:
        """Give Strassen's method no special setting for a whole step, in which it mixes products and sums.

        On a GPU `multiply` takes its own bursts. On a CPU the products use torch's own threads, and need no
        limit.
        """
        return nullcontext() if self._has_int8_units else super().interleaving()

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        depth = a.shape[1]
        if depth < _MIN_DEPTH or not self._has_int8_units:
            self._multiply_natively(out, a, b, accumulate, scratch)
            return
        for along in even_bands(depth, int8.MAX_DEPTH):
            adds = accumulate or along.start > 0
            self._multiply_in_pieces(out, a[:, along], b[along], adds, scratch.rest())

    def _multiply_natively(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        self.hooks.tally("native_pieces")
        super().multiply(out, a, b, accumulate, scratch)

    def _multiply_in_pieces(
        self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena
    ) -> None:
        """Emulate each piece of a product that passes the guard, and multiply the others natively."""
        with self.burst():
            # Balancing scales A and B inversely along k, within a limit that keeps their norms in range.
            # Fewer entries then lie far below the rest of their line, so more pieces pass the guard.
            a_panel, b_panel = balance(a, b.T, torch.float64, 1 / _MIN_BALANCED_NORM, self.lane, scratch)
            moduli = _moduli_on_device(scratch)
        max_height, max_width = self._max_piece_shape
        granule = self.lane.traits.int8_granule
        for columns in even_bands(out.shape[1], max_width, granule):
            column_scratch = scratch.rest()
            with self.burst():
                b_integers = self._round_to_integers(b_panel.lines(columns), moduli, column_scratch)
            for rows in even_bands(out.shape[0], max_height, granule):
                piece_scratch = column_scratch.rest()
                piece = out[rows, columns]
                with self.burst():
                    a_integers = self._round_to_integers(a_panel.lines(rows), moduli, piece_scratch)
                    verdict = _passes_guard(a_integers, b_integers, a.shape[1], piece_scratch.rest())
                (is_safe,) = read_back(verdict)
                if is_safe:
                    with self.burst():
                        self._multiply_integers(piece, a_integers, b_integers, accumulate, piece_scratch)
                else:
                    self._multiply_natively(piece, a[rows], b[:, columns], accumulate, piece_scratch)

    def _round_to_integers(self, panel: BalancedPanel, moduli: Tensor, scratch: Arena) -> _IntegerLines:
        """Round each line to 58 bits of its norm, and take the integers' residues and magnitudes."""
        lines, depth = panel.values.shape
        operands = int8.take_packed(_INT8_PRODUCTS, lines, depth, self.lane, scratch)
        residues = operands[:-1, :lines, :depth]
        magnitudes = operands[-1, :lines, :depth]
        scales = scratch.flat(lines, torch.float64)
        step = _magnitude_step(depth)
        for band in even_bands(lines, lines_per_band(lines, depth, self.lane)):
            self.hooks.before_product()
            band_scales = scales[band]
            shape = len(band_scales), depth
            temporaries = scratch.rest()
            values = temporaries.take(shape, torch.float64)
            integers = temporaries.take(shape, torch.int64)
            singles = temporaries.take(shape, torch.float32)

            # Each line's scale is the power of two that brings its norm between 2⁵⁷ and 2⁵⁸.
            panel.lines(band).write_balanced(values)
            torch.linalg.vector_norm(values, dim=1, out=band_scales)
            band_scales.clamp_(min=_MIN_BALANCED_NORM)
            round_down_to_powers_of_two(band_scales).mul_(2 / _MAX_INTEGER_NORM)
            values.div_(band_scales[:, None]).round_()

            # A remainder lies between 0 and 255. To get a residue that fits int8 instead, 128 is added
            # here, and subtracted from the remainder below.
            integers.copy_(values).add_(128)
            _take_remainders(integers, moduli, residues[:, band].view(torch.uint8), temporaries)
            magnitudes[band].copy_(singles.copy_(values).div_(step).abs_().clamp_(max=_MAX_MAGNITUDE))
        int8.subtract_128(residues)
        scales.mul_(panel.line_scales)
        _mark_special_lines(magnitudes, scales, panel.line_peaks, scratch.rest())
        return _IntegerLines(operands[:-1], operands[-1], scales)

    def _multiply_integers(
        self, out: Tensor, a: _IntegerLines, b: _IntegerLines, accumulate: bool, scratch: Arena
    ) -> None:
        """Multiply the residues for each modulus, recover the product from them, and scale it into `out`."""
        self.hooks.tally("emulated_pieces")
        product, wholes, fractions, total = (
            int8.take_sums(a.magnitudes, b.magnitudes, dtype, scratch)
            for dtype in (torch.int32, torch.int64, torch.float32, torch.float64)
        )
        wholes.zero_()
        fractions.zero_()
        for a_residues, b_residues, weight in zip(
            a.residues.unbind(), b.residues.mT.unbind(), _WEIGHTS, strict=True
        ):
            self.hooks.before_product()
            int8.multiply(a_residues, b_residues, product)
            _add_multiple(wholes, product, weight.whole, scratch)
            _add_multiple(fractions, product, weight.fraction, scratch)
        total.copy_(wholes)
        _add_multiple(total, fractions, 1, scratch)
        unpadded = total[: len(a.scales), : len(b.scales)]
        if not accumulate:
            out.zero_()
        out.addcmul_(unpadded.mul_(a.scales[:, None]), b.scales, value=_WEIGHTED_SUM_UNIT)


def _moduli_on_device(scratch: Arena) -> Tensor:
    """Return the moduli in int64, shaped to broadcast over a matrix.

    A transfer would make the host wait for the GPU. So two calls of `fill_` write them, eight at a time, as
    the bytes of an int64. Each is written less one, so that 256 fits.
    """
    words = scratch.flat(2, torch.int64)
    for index in range(2):
        eight_bytes = bytes(modulus - 1 for modulus in MODULI[8 * index : 8 * (index + 1)])
        words[index].fill_(int.from_bytes(eight_bytes, "little", signed=True))
    moduli = scratch.flat(len(MODULI), torch.int64).copy_(words.view(torch.uint8)[: len(MODULI)])
    return moduli.add_(1)[:, None, None]


def _passes_guard(a: _IntegerLines, b: _IntegerLines, depth: int, scratch: Arena) -> Tensor:
    """Return one bool on the device: whether every entry of the product will be within float64's bound."""
    lower_bounds = int8.take_sums(a.magnitudes, b.magnitudes, torch.int32, scratch)
    int8.multiply(a.magnitudes, b.magnitudes.T, lower_bounds)
    unpadded = lower_bounds[: len(a.scales), : len(b.scales)]
    is_safe = scratch.take_like(unpadded, torch.bool)
    return torch.ge(unpadded, min_magnitude_product(depth), out=is_safe).all()


def _mark_special_lines(magnitudes: Tensor, scales: Tensor, peaks: Tensor, scratch: Arena) -> None:
    """Make the guard reject lines that are out of range or not finite, and pass lines of zeros.

    The first get magnitudes of 0. The others, whose products are exact, get the largest.
    """
    is_out_of_range = scratch.flat(len(scales), torch.bool)
    is_all_zeros = scratch.flat(len(scales), torch.bool)
    min_scale = 1 / _MAX_LINE_NORM / _MAX_INTEGER_NORM
    max_scale = _MAX_LINE_NORM / _MAX_INTEGER_NORM
    clamped = torch.clamp(scales, min_scale, max_scale, out=scratch.take_like(scales))
    torch.ne(clamped, scales, out=is_out_of_range)  # NaN is unequal to itself, so it is marked too.
    magnitudes.masked_fill_(is_out_of_range[:, None], 0)
    torch.eq(peaks, 0, out=is_all_zeros)
    magnitudes.masked_fill_(is_all_zeros[:, None], _MAX_MAGNITUDE)


def _add_multiple(total: Tensor, term: Tensor, factor: float, scratch: Arena) -> None:
    """Add `factor * term` to `total`, which has another type.

    A GPU converts as it adds. On a CPU torch would take a temporary from malloc, which does not give it back
    to the system, so the term is converted in `scratch` first.
    """
    if total.is_cpu:
        term = scratch.rest().dense(total.shape, total.dtype).copy_(term)
    total.add_(term, alpha=factor)


def _take_remainders(integers: Tensor, moduli: Tensor, out: Tensor, scratch: Arena) -> None:
    """Set the bytes `out` to the integers modulo each modulus. A CPU converts in `scratch`, as above."""
    if out.is_cpu:
        remainders = scratch.rest().dense(out.shape, integers.dtype)
        out.copy_(torch.remainder(integers, moduli, out=remainders))
    else:
        torch.remainder(integers, moduli, out=out)
