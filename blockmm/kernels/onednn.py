"""Thin float32 products through the oneDNN inside torch, which can have twice the speed of a BLAS.

A BLAS first copies A into a packed layout, and with few columns in B that copy is most of its work. oneDNN
multiplies A where it lies. torch offers it only through a private operator, so it must pass a self-test.
"""

from functools import cache

import torch
from torch import Tensor

from blockmm.kernels.tensors import bands

_MIN_ROWS = 256  # with fewer, rearranging B costs more than is saved on A
_MAX_DEPTH = 1 << 15  # its rounding error grows faster with k than that of a BLAS
_ALIASING_DEPTH = 1024  # rows that lie whole pages apart evict each other from the cache, unless packed
_ROWS_AT_ONCE = 4096  # torch allocates each call's result, so that is kept small


def is_thin(rows: int, depth: int, columns: int, max_columns: int) -> bool:
    """Tell whether a product is one for oneDNN, on a processor where it is faster up to `max_columns`."""
    has_good_depth = depth <= _MAX_DEPTH and depth % _ALIASING_DEPTH != 0
    return rows >= _MIN_ROWS and has_good_depth and 1 < columns <= max_columns


def temporary_bytes(rows: int, depth: int, columns: int) -> int:
    """Return what `multiply` allocates: two rearranged copies of B, and one band of the result."""
    if rows < _MIN_ROWS or columns == 1:
        return 0
    return 4 * columns * (2 * min(depth, _MAX_DEPTH) + min(rows, _ROWS_AT_ONCE))


def multiply(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """Set `out` to `a @ b`, or add that to it. `a` must be contiguous, or torch copies it."""
    weights = b.T.contiguous()
    for rows in bands(len(a), _ROWS_AT_ONCE):
        product = torch.ops.mkldnn._linear_pointwise(a[rows], weights, None, "none", [], "")
        if accumulate:
            out[rows].add_(product)
        else:
            out[rows].copy_(product)


@cache
def passes_self_test() -> bool:
    """Tell whether the operator exists in this torch, and multiplies in full float32.

    The answer is not stored between processes, since `ONEDNN_DEFAULT_FPMATH_MODE` can lower the precision.
    """
    rows, depth, columns = _MIN_ROWS + 1, 67, 19
    # These sums are exact in float32, whereas bf16 and TF32 would round the 2⁻¹² away.
    a = (torch.arange(rows * depth, device="cpu").view(rows, depth) % 7 - 3).float() * (1 + 2**-12)
    b = (torch.arange(depth * columns, device="cpu").view(depth, columns) % 5 - 2).float()
    found = a.new_zeros(rows, columns)
    try:
        multiply(found, a, b, accumulate=False)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(found.double(), a.double() @ b.double())
