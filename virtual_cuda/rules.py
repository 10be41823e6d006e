"""State how operations on a real GPU differ from torch's on a CPU, for both modes to enforce."""

import math

import torch

aten = torch.ops.aten


def has_odd_pitch(matrix):
    """Tell whether any row, or column of a column-major matrix, starts off a multiple of 16 bytes."""
    offsets = matrix.storage_offset(), max(matrix.stride())
    return any(offset * matrix.itemsize % 16 for offset in offsets)


def has_ragged_rows(matrix):
    """Tell whether the rows, or the columns of a column-major matrix, end off a multiple of 16 bytes."""
    length = matrix.shape[1 if matrix.stride(1) == 1 else 0]
    return bool(length * matrix.itemsize % 16)


def require_32_bit_offsets(*matrices):
    """Refuse a product whose matrix spans 2³¹ entries or more, from its first to its last."""
    for matrix in matrices:
        last = sum((side - 1) * stride for side, stride in zip(matrix.shape, matrix.stride(), strict=True))
        assert last + 1 < 2**31, f"a product of {tuple(matrix.shape)} needs 64-bit offsets"


def hides_a_temporary(func, args):
    """Tell whether this reduces across so many stored rows that torch allocates memory of its own."""
    if func.overloadpacket not in (aten.amax, aten.amin, aten.sum) or len(args) < 2 or not args[1]:
        return False
    values = args[0]
    axes = [axis % values.dim() for axis in args[1]]
    long_axes = [axis for axis in range(values.dim()) if values.shape[axis] > 1]
    # A reduction is across stored rows if it leaves the axis along which entries are adjacent.
    is_across_rows = bool(long_axes) and min(long_axes, key=values.stride) not in axes
    return is_across_rows and math.prod(values.shape[axis] for axis in axes) >= 1024


def require_int8_rules(card, a, b, out):
    """Make torch's checks of `_int_mm` on CUDA, and require the layout that is fast on every GPU."""
    require_32_bit_offsets(a, b, out)
    rules = {
        "int8 tensor cores": card.capability >= (7, 5),
        "int8 operands and an int32 result": a.dtype == b.dtype == torch.int8 and out.dtype == torch.int32,
        "more than 16 rows": len(a) > 16,
        "k and n in multiples of 8": all(side > 0 and side % 8 == 0 for side in b.shape),
        "a contiguous result of the right shape": out.is_contiguous() and out.shape == (len(a), b.shape[1]),
        "operands that are dense along k": a.stride(1) == b.stride(0) == 1,
        "a pitch of 16 bytes": not any(map(has_odd_pitch, (a, b, out))),
        "a depth at which int32 cannot overflow": len(b) < 1 << 17,
    }
    # blockmm would take a RuntimeError for a fault of the GPU and work around it, so this is an assertion.
    assert all(rules.values()), f"_int_mm needs {[rule for rule, holds in rules.items() if not holds]}"


def multiply_int8(card, a, b, out):
    """Compute an int8 product in float64, which is exact. Not every processor has int8 instructions."""
    sums = a.double() @ b.double()
    return out.copy_(sums.clamp(-(2**15), 2**15 - 1) if card.saturates_int8 else sums)


def uses_tf32(card, dtype):
    """Tell whether a product in this type would be rounded to TF32, with torch's switch as it is now."""
    is_asked = card.forces_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return dtype == torch.float32 and card.capability >= (8, 0) and is_asked
