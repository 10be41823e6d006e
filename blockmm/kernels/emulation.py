"""float64 products from int8 ones, by the Chinese remainder theorem (Ozaki scheme II, arXiv 2504.08009).

Each line is scaled to a norm under 2⁵⁸ and rounded to integers. Their product X is then under half of P, the
product of the moduli, so its residues determine it, and each of those is an int8 product. With a weight
w = 2⁶⁴ · ((P/p)⁻¹ mod p) / p for each modulus p, the sum of residues times weights is X · 2⁶⁴/P, modulo 2⁶⁴.
An int64 that wraps takes the weights' whole parts, and a float32 their fractions.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import read_back
from blockmm.kernels import int8
from blockmm.kernels.balance import Balanced, balance, band_lines, round_down_to_powers, vector_bytes
from blockmm.kernels.engine import Engine, product_seconds
from blockmm.kernels.tensors import Arena, even_bands
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.geometry import ceil_div

MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197
_P = math.prod(MODULI)
_SUM_UNIT = _P / 2**64
_NORM = 2.0**58
_UNIT_ROUNDOFF = 2.0**-53
_ROUNDINGS = 8  # that it may take to turn the sums into float64 and add them to the tile
_LEAST_DEPTH = 2 * _ROUNDINGS
_LEAST_NORM, _SCALE_LIMIT = (
    2.0**-250,
    2.0**450,
)  # so that no square, and no product of scales, leaves the range
_STEPS_IN_RMS, _LARGEST_SIZE = 64, 127  # of the sizes that the guard multiplies

_OPERANDS = len(MODULI) + 1
# Bytes of temporaries for each entry of a band, and of a piece of the result. A CPU needs more, to convert.
_BAND_BYTES, _SUM_BYTES, _CONVERTING_BYTES = 20, 24, 8
# Bytes moved: for each entry of a panel, to balance it and to take its residues; and of the result.
_BALANCE_TRAFFIC, _RESIDUE_TRAFFIC, _SUM_TRAFFIC = 48, 160 + 11 * len(MODULI), 90 + 36 * len(MODULI)


def _weight(modulus: int) -> tuple[int, float]:
    """Its nearest integer, as an int64, and the rest."""
    weight = Fraction(2**64 * pow(_P // modulus, -1, modulus), modulus)
    return (round(weight) + 2**63) % 2**64 - 2**63, float(weight - round(weight))


_WEIGHTS = [_weight(modulus) for modulus in MODULI]


class _Integers(NamedTuple):
    """Some lines, packed."""

    residues: Tensor  # for each modulus
    sizes: Tensor  # magnitudes, rounded down to multiples of `_size_step`
    units: Tensor  # what 1 stands for in each line


def _moduli(scratch: Arena) -> Tensor:
    """Set eight at a time as bytes, less one, since a transfer would have the host wait for the card."""
    words = scratch.flat(2, torch.int64)
    for index in range(2):
        eight = bytes(modulus - 1 for modulus in MODULI[8 * index :][:8])
        words[index].fill_(int.from_bytes(eight, "little", signed=True))
    moduli = scratch.flat(len(MODULI), torch.int64).copy_(words.view(torch.uint8)[: len(MODULI)])
    return moduli.add_(1)[:, None, None]


def _size_step(depth: int) -> float:
    return _NORM / math.sqrt(depth) / _STEPS_IN_RMS


def least_safe_size(depth: int) -> int:
    """The product of two lines' sizes, from which on the error is within depth · u · |a|·|b|."""
    # Half a unit of each line times the other's 1-norm; and 18 roundings in float32 of the fractions' sum.
    rounding = math.sqrt(depth) * _NORM + depth / 4
    fractions = 18 * 2.0**-24 * len(MODULI) * depth * 128**2 / 2 * _SUM_UNIT
    allowed = (depth - _ROUNDINGS) * _UNIT_ROUNDOFF * _size_step(depth) ** 2
    return math.ceil(1.01 * (rounding + fractions) / allowed)


class Emulation(Engine):
    """A piece that could miss float64's entrywise bound is left to the native product."""

    @property
    def _has_units(self) -> bool:
        return "int8" in self.lane.rates

    @property
    def _largest_piece(self) -> tuple[int, int]:
        """Wide, since A's residues are taken anew for each piece."""
        return 2 * self.piece, 4 * self.piece

    def scratch_bytes(self, rows: int, depth: int, columns: int) -> int:
        if not self._has_units:
            return 0
        lane, depth = self.lane, int8.padded(min(depth, int8.DEEPEST), self.lane)
        height, width = (int8.padded(side, lane) for side in map(min, (rows, columns), self._largest_piece))
        converting = _CONVERTING_BYTES if lane.traits.shares_host_memory else 0
        band = (band_lines(max(rows, columns), depth, lane) + lane.traits.pitch) * depth
        temporaries = max(
            (_BAND_BYTES + len(MODULI) * converting) * band, (_SUM_BYTES + converting) * height * width
        )
        held = _OPERANDS * (height + width) * depth + vector_bytes(rows, depth, columns)
        return held + temporaries + 11 * ALIGNMENT

    def seconds(self, rows: int, depth: int, columns: int) -> float:
        if not self._has_units:
            return super().seconds(rows, depth, columns)
        lines = _BALANCE_TRAFFIC * (rows + columns)
        lines += _RESIDUE_TRAFFIC * (rows * ceil_div(columns, self._largest_piece[1]) + columns)
        moved = lines * depth + _SUM_TRAFFIC * rows * columns * ceil_div(depth, int8.DEEPEST)
        products = _OPERANDS * product_seconds(rows, depth, columns, self.lane.rate("int8"), self.lane)
        return products + moved / self.lane.traits.memory_rate

    def interleaving(self) -> AbstractContextManager[object]:
        """Its products read the guard's verdict back, and on a CPU they use torch's own threads."""
        return nullcontext() if self._has_units else super().interleaving()

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        if a.shape[1] < _LEAST_DEPTH or not self._has_units:
            self._multiply_natively(out, a, b, accumulate, scratch)
            return
        for along in even_bands(a.shape[1], int8.DEEPEST):
            self._multiply_in_pieces(
                out, a[:, along], b[along], accumulate or along.start > 0, scratch.rest()
            )

    def _multiply_natively(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        self.hooks.tally("native_pieces")
        super().multiply(out, a, b, accumulate, scratch)

    def _multiply_in_pieces(
        self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena
    ) -> None:
        with self.burst():
            left, right = balance(a, b.T, torch.float64, 1 / _LEAST_NORM, self.lane, scratch)
            moduli = _moduli(scratch)
        (height, width), granule = self._largest_piece, self.lane.traits.int8_granule
        for columns in even_bands(out.shape[1], width, granule):
            after_b = scratch.rest()
            with self.burst():
                theirs = self._integers(right.lines(columns), moduli, after_b)
            for rows in even_bands(out.shape[0], height, granule):
                space, piece = after_b.rest(), out[rows, columns]
                with self.burst():
                    ours = self._integers(left.lines(rows), moduli, space)
                    verdict = _guard(ours, theirs, a.shape[1], space.rest())
                (is_safe,) = read_back(verdict)
                if is_safe:
                    with self.burst():
                        self._add_product(piece, ours, theirs, accumulate, space)
                else:
                    self._multiply_natively(piece, a[rows], b[:, columns], accumulate, space)

    def _integers(self, panel: Balanced, moduli: Tensor, scratch: Arena) -> _Integers:
        lines, depth = panel.values.shape
        operands = int8.take_packed(_OPERANDS, lines, depth, self.lane, scratch)
        residues, sizes = operands[:-1, :lines, :depth], operands[-1, :lines, :depth]
        units, step = scratch.flat(lines, torch.float64), _size_step(depth)
        for band in even_bands(lines, band_lines(lines, depth, self.lane)):
            self.hooks.before_product()
            space, own = scratch.rest(), units[band]
            values, integers, rough = (
                space.take((len(own), depth), dtype) for dtype in (torch.float64, torch.int64, torch.float32)
            )
            torch.linalg.vector_norm(panel.lines(band).fill(values), dim=1, out=own)
            round_down_to_powers(own.clamp_(min=_LEAST_NORM)).mul_(2 / _NORM)
            integers.copy_(values.div_(own[:, None]).round_()).add_(128)
            _take_residues(integers, moduli, residues[:, band].view(torch.uint8), space)
            sizes[band].copy_(rough.copy_(values).div_(step).abs_().clamp_(max=_LARGEST_SIZE))
        # This takes the 128 off again.
        residues.bitwise_xor_(-128)
        _mark_extremes(sizes, units.mul_(panel.units), panel.peaks, scratch.rest())
        return _Integers(operands[:-1], operands[-1], units)

    def _add_product(self, out: Tensor, a: _Integers, b: _Integers, accumulate: bool, scratch: Arena) -> None:
        self.hooks.tally("emulated_pieces")
        product, wholes, fractions, total = (
            int8.take_sums(a.sizes, b.sizes, dtype, scratch)
            for dtype in (torch.int32, torch.int64, torch.float32, torch.float64)
        )
        wholes.zero_()
        fractions.zero_()
        for ours, theirs, (whole, fraction) in zip(
            a.residues.unbind(), b.residues.mT.unbind(), _WEIGHTS, strict=True
        ):
            self.hooks.before_product()
            int8.multiply(ours, theirs, product)
            _add(wholes, product, whole, scratch)
            _add(fractions, product, fraction, scratch)
        sums = _add(total.copy_(wholes), fractions, 1, scratch)[: len(a.units), : len(b.units)]
        if not accumulate:
            out.zero_()
        out.addcmul_(sums.mul_(a.units[:, None]), b.units, value=_SUM_UNIT)


def _guard(a: _Integers, b: _Integers, depth: int, scratch: Arena) -> Tensor:
    """Whether every entry of their product will be within the bound."""
    sizes = int8.multiply(a.sizes, b.sizes.T, int8.take_sums(a.sizes, b.sizes, torch.int32, scratch))
    sizes = sizes[: len(a.units), : len(b.units)]
    return torch.ge(sizes, least_safe_size(depth), out=scratch.take_like(sizes, torch.bool)).all()


def _add(total: Tensor, term: Tensor, factor: float, scratch: Arena) -> Tensor:
    """A card converts as it adds. On a CPU torch would take temporaries from malloc, which hoards them."""
    if total.is_cpu:
        term = scratch.rest().dense(total.shape, total.dtype).copy_(term)
    return total.add_(term, alpha=factor)


def _take_residues(integers: Tensor, moduli: Tensor, out: Tensor, scratch: Arena) -> None:
    """Converting as `_add` does."""
    if out.is_cpu:
        out.copy_(torch.remainder(integers, moduli, out=scratch.rest().dense(out.shape, integers.dtype)))
    else:
        torch.remainder(integers, moduli, out=out)


def _mark_extremes(sizes: Tensor, units: Tensor, peaks: Tensor, scratch: Arena) -> None:
    """The guard is to reject lines that are out of range or not finite, and to pass those of exact zeros."""
    is_out, is_zero = (scratch.flat(len(units), torch.bool) for _ in range(2))
    nearest = torch.clamp(units, 1 / _SCALE_LIMIT / _NORM, _SCALE_LIMIT / _NORM, out=scratch.take_like(units))
    sizes.masked_fill_(torch.ne(nearest, units, out=is_out)[:, None], 0)
    sizes.masked_fill_(torch.eq(peaks, 0, out=is_zero)[:, None], _LARGEST_SIZE)
