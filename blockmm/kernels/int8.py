"""Multiply on int8 units, within the rules of `torch._int_mm`.

On a GPU that function needs over 16 rows, the other sides in multiples of 8, and a contiguous result. It is
also several times slower unless both operands are contiguous along k. So operands are first *packed*: stored
row by row as (lines × depth), with both sides padded.

A *line* is a row of A or a column of B, the depth runs along k, the summed dimension, and a *panel* is some
lines. The `lane` describes the device, whose `int8_granule` is the multiple to which sides are padded: 1 on a
CPU.
"""

import torch
from torch import Tensor

from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor
from blockmm.util.geometry import round_up

# An int32 holds the sum of this many products of bytes, even of unsigned ones: 255² · 2¹⁵ < 2³¹.
MAX_DEPTH = 1 << 15


def padded(length: int, lane: Processor) -> int:
    """Return the length that a side of an operand has once it is packed."""
    return round_up(length, lane.traits.int8_granule)


def take_packed(count: int, lines: int, depth: int, lane: Processor, scratch: Arena) -> Tensor:
    """Return room for `count` packed operands.

    The padding along k is set to zeros, so it adds nothing to a sum. The added lines hold anything, and the
    caller must ignore their sums.
    """
    padded_depth = padded(depth, lane)
    operands = scratch.dense((count, padded(lines, lane), padded_depth), torch.int8)
    if padded_depth > depth:
        operands[:, :, depth:].zero_()
    return operands


def pack(panel: Tensor, lane: Processor, scratch: Arena) -> Tensor:
    """Return a panel of bytes as an int8 operand, in which an unsigned byte becomes its value less 128.

    A CPU takes either order and needs no padding, so a panel of signed bytes is not copied there.
    """
    lines, depth = panel.shape
    if lane.traits.int8_granule > 1:
        operand = take_packed(1, lines, depth, lane, scratch)[0]
    elif panel.dtype == torch.int8:
        return panel
    else:
        operand = scratch.take_like(panel, torch.int8)
    operand[:lines, :depth].copy_(panel.view(torch.int8))
    if panel.dtype == torch.uint8:
        subtract_128(operand[:lines, :depth])
    return operand


def subtract_128(unsigned_bytes: Tensor) -> None:
    """Turn unsigned bytes, viewed as int8, into their values less 128, by flipping the top bit in place."""
    unsigned_bytes.bitwise_xor_(-128)


def without_gaps(operand: Tensor, scratch: Arena) -> Tensor:
    """Return some lines of a packed operand, copied if they are contiguous in neither order.

    `torch._int_mm` is only given dense operands. On a GPU, packed lines are contiguous already.
    """
    if operand.is_contiguous() or operand.T.is_contiguous():
        return operand
    return scratch.take_like(operand).copy_(operand)


def take_sums(a: Tensor, b: Tensor, dtype: torch.dtype, scratch: Arena) -> Tensor:
    """Return contiguous room for the product of two packed operands, with their padding."""
    return scratch.dense((len(a), len(b)), dtype)


def multiply(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """Set `out` to `a @ b` in int32, where `a` is a packed operand and `b` is the transpose of another."""
    return torch._int_mm(_with_plain_strides(a), _with_plain_strides(b), out=out)


def _with_plain_strides(matrix: Tensor) -> Tensor:
    """Give a single row or column ordinary strides. With a transpose's, `_int_mm` is silently wrong."""
    return matrix.reshape(-1).view(matrix.shape) if 1 in matrix.shape else matrix
