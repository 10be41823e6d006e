"""Take thin float32 products with the oneDNN inside torch, which can have twice the speed of a BLAS.

A BLAS first copies A into a packed layout, and with few columns in B that copy is most of its work. oneDNN
multiplies A where it lies. torch offers it only through a private operator, so it must pass a self-test.
"""

from functools import cache

import torch
from torch import Tensor

from blockmm.kernels.libraries import Gemm, torch_gemm

# The heights of the bands of A that oneDNN is given. torch allocates each band's result, so none is larger.
# oneDNN keeps about 0.65 MB of code for each shape that it has seen, so there are only two. A lower band
# would lose more by rearranging B than it saves on A.
_BAND_ROWS = 4096, 1024
_MIN_ROWS = min(_BAND_ROWS)
_MAX_DEPTH = 1 << 15  # its rounding error grows faster with k than that of a BLAS
# At multiples of this depth the rows of A lie whole pages apart, and evict each other from the cache.
_ALIASING_DEPTH = 1024


def is_thin(rows: int, depth: int, columns: int, max_columns: int) -> bool:
    """Tell whether oneDNN suits a product, on a processor where it is faster up to `max_columns`."""
    has_good_depth = depth <= _MAX_DEPTH and depth % _ALIASING_DEPTH != 0
    return rows >= _MIN_ROWS and has_good_depth and 1 < columns <= max_columns


def temporary_bytes(rows: int, depth: int, columns: int) -> int:
    """Return what `multiply` allocates: two rearranged copies of B, and one band of the result."""
    if rows < _MIN_ROWS or columns == 1:
        return 0
    return 4 * columns * (2 * min(depth, _MAX_DEPTH) + min(rows, max(_BAND_ROWS)))


def multiply(out: Tensor, a: Tensor, b: Tensor, accumulate: bool, gemm: Gemm = torch_gemm) -> None:
    """Set `out` to `a @ b`, or add that to it. `gemm` takes the last rows, which fill no band.

    `a` must be contiguous, or torch copies it.
    """
    # The operator is a neural network's linear layer, with B as its weights, no bias and no activation.
    weights = b.T.contiguous()
    top = 0
    for height in _BAND_ROWS:
        while top + height <= len(a):
            rows = slice(top, top + height)
            product = torch.ops.mkldnn._linear_pointwise(a[rows], weights, None, "none", [], "")
            if accumulate:
                out[rows].add_(product)
            else:
                out[rows].copy_(product)
            del product  # Otherwise the next band's result would be allocated beside this one.
            top += height
    if top < len(a):
        gemm(out[top:], a[top:], b, accumulate)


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
