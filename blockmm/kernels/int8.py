"""Products on int8 units, within the rules of `torch._int_mm`.

On a card it needs over 16 rows, the other sides in multiples of 8 and a dense result, and it is several times
slower unless both operands are dense along k. So operands are packed: (lines × depth), row by row, padded.
"""

import torch
from torch import Tensor

from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor
from blockmm.util.geometry import round_up

DEEPEST = 1 << 15  # so that int32 holds any sum of products of bytes, unsigned ones too


def padded(length: int, lane: Processor) -> int:
    return round_up(length, lane.traits.int8_granule)


def take_packed(count: int, lines: int, depth: int, lane: Processor, scratch: Arena) -> Tensor:
    """Room for `count` operands. The added depth is zeros; what the added lines yield is to be ignored."""
    shape = count, padded(lines, lane), padded(depth, lane)
    operands = scratch.dense(shape, torch.int8)
    if shape[2] > depth:
        operands[:, :, depth:].zero_()
    return operands


def packed(panel: Tensor, lane: Processor, scratch: Arena) -> Tensor:
    """An unsigned byte becomes its value less 128. A CPU takes either order, and needs no padding."""
    lines, depth = panel.shape
    if lane.traits.int8_granule > 1:
        operand = take_packed(1, lines, depth, lane, scratch)[0]
    elif panel.dtype == torch.int8:
        return panel
    else:
        operand = scratch.take_like(panel, torch.int8)
    operand[:lines, :depth].copy_(panel.view(torch.int8))
    if panel.dtype == torch.uint8:
        operand[:lines, :depth].bitwise_xor_(-128)
    return operand


def dense(operand: Tensor, scratch: Arena) -> Tensor:
    """Of some lines of a packed operand, which on a card are so already."""
    is_dense = operand.is_contiguous() or operand.T.is_contiguous()
    return operand if is_dense else scratch.take_like(operand).copy_(operand)


def take_sums(a: Tensor, b: Tensor, dtype: torch.dtype, scratch: Arena) -> Tensor:
    return scratch.dense((len(a), len(b)), dtype)


def multiply(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """Of a dense operand and the transpose of another."""
    return torch._int_mm(_plain_strides(a), _plain_strides(b), out=out)


def _plain_strides(matrix: Tensor) -> Tensor:
    """`_int_mm` is silently wrong for a single row or column whose strides are those of a transpose."""
    return matrix.reshape(-1).view(matrix.shape) if 1 in matrix.shape else matrix
