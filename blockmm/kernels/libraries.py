"""Call the libraries that multiply in full precision, and keep their threads from hindering each other.

There are two, since neither is fastest on every processor: torch, which uses MKL or cuBLAS, and the OpenBLAS
that comes with NumPy. `calibration.py` chooses between them.
"""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blockmm.kernels.tensors import is_row_major
from blockmm.util.thread_pools import one_torch_thread, thread_pools

# A function of (out, a, b, accumulate) that sets `out` to `a @ b`, or adds that to it. `out` is row-major.
Gemm = Callable[[Tensor, Tensor, Tensor, bool], None]

_CBLAS_ROW_MAJOR = 101
_CBLAS_NO_TRANSPOSE = 111
_CBLAS_TRANSPOSE = 112
_BLAS_PREFIX = {torch.float32: "s", torch.float64: "d", torch.complex64: "c", torch.complex128: "z"}

_MAX_TINY_TILE_ENTRIES = 4096
# torch works on a tensor of up to this many entries on the calling thread anyway.
_MAX_ALWAYS_SERIAL_ENTRIES = 1024
# A pass over more entries, or on more cores, gains more from torch's threads than their spinning costs.
_MAX_SERIAL_ENTRIES = 1 << 22
_MAX_SERIAL_CORES = 4


def threads_for(tensor: Tensor) -> AbstractContextManager[object]:
    """Keep torch's work on the calling thread within the context, if the tensor is small.

    OpenBLAS's threads spin for a while after a product. torch's other threads would wait for those cores,
    and then spin in their turn.
    """
    is_small = tensor.is_cpu and _MAX_ALWAYS_SERIAL_ENTRIES < tensor.numel() <= _MAX_SERIAL_ENTRIES
    return one_torch_thread() if is_small and torch.get_num_threads() > 1 else nullcontext()


def threads_between_products(library: str) -> AbstractContextManager[object]:
    """Keep torch's passes on the calling thread while they alternate with OpenBLAS's products.

    The reason is that of `threads_for`. With many cores, torch's threads gain more than they lose.
    """
    if library != "torch" and 1 < torch.get_num_threads() <= _MAX_SERIAL_CORES:
        return one_torch_thread()
    return nullcontext()


def torch_gemm(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """Multiply with torch, on any device."""
    if accumulate and out.is_cpu and out.numel() <= _MAX_TINY_TILE_ENTRIES:
        # MKL adds a tiny tile's terms to it one by one, so that rounding errors would grow with all of k.
        out.add_(torch.mm(a, b))
    else:
        torch.addmm(out, a, b, beta=int(accumulate), out=out)


def openblas_gemm(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """Multiply with NumPy's OpenBLAS, which is called directly because `np.matmul` cannot add to `out`."""
    a_flag, *a_memory = _blas_layout(a)
    b_flag, *b_memory = _blas_layout(b)
    _, *out_memory = _blas_layout(out)
    alpha: Any = 1.0
    beta: Any = float(accumulate)
    if out.is_complex():
        # CBLAS takes a complex scalar as a pointer to its two parts.
        complex_scalar = (ctypes.c_float if out.dtype == torch.complex64 else ctypes.c_double) * 2
        alpha = complex_scalar(alpha, 0)
        beta = complex_scalar(beta, 0)
    sides = *out.shape, a.shape[1]
    gemm = _find_cblas_gemm(_BLAS_PREFIX[out.dtype])
    gemm(_CBLAS_ROW_MAJOR, a_flag, b_flag, *sides, alpha, *a_memory, *b_memory, beta, *out_memory)


@cache
def _find_cblas_gemm(prefix: str) -> Any:
    """Return `sgemm`, `dgemm`, `cgemm` or `zgemm` of the OpenBLAS in NumPy's wheels, or None.

    Only names that promise 64-bit integers are trusted, since the wrong width would corrupt the arguments.
    """
    scalar = {"s": ctypes.c_float, "d": ctypes.c_double}.get(prefix, ctypes.c_void_p)
    flags = [ctypes.c_int] * 3
    sides = [ctypes.c_int64] * 3
    matrix = [ctypes.c_void_p, ctypes.c_int64]  # its address and leading dimension
    prototype = ctypes.CFUNCTYPE(None, *flags, *sides, scalar, *matrix, *matrix, scalar, *matrix)
    for library in openblas_libraries():
        for name in (f"scipy_cblas_{prefix}gemm64_", f"cblas_{prefix}gemm64_"):
            if function := getattr(library, name, None):
                return prototype(ctypes.cast(function, ctypes.c_void_p).value or 0)
    return None


def openblas_libraries() -> list[ctypes.CDLL]:
    """Return each OpenBLAS in this process. NumPy's wheels and SciPy's bring their own."""
    return [pool.dynlib for pool in thread_pools().select(internal_api="openblas").lib_controllers]


def reserve_openblas_buffers(library: ctypes.CDLL, callers: int) -> None:
    """Have an OpenBLAS map now the buffers for so many concurrent calls, which it keeps for later ones."""
    if not hasattr(library, "blas_memory_alloc"):
        return
    take = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("blas_memory_alloc", library))
    give_back = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("blas_memory_free", library))
    buffers = [take(0) for _ in range(callers)]
    for buffer in buffers:
        give_back(buffer)


def _blas_layout(matrix: Tensor) -> tuple[int, int, int]:
    """Return a matrix's transposition flag, address and leading dimension, as CBLAS takes them."""
    if is_row_major(matrix):
        return _CBLAS_NO_TRANSPOSE, matrix.data_ptr(), max(matrix.stride(0), matrix.shape[1])
    assert matrix.stride(0) == 1 or matrix.shape[0] == 1
    return _CBLAS_TRANSPOSE, matrix.data_ptr(), max(matrix.stride(1), matrix.shape[0])


def numpy_gemv(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """Multiply by a single row or column, for which a gemm would spend most of its time on packing."""
    result = out.numpy()
    with np.errstate(all="ignore"):
        product = a.numpy() @ b.numpy()
        result[...] = result + product if accumulate else product


LIBRARIES: dict[str, Gemm] = {"torch": torch_gemm, "openblas": openblas_gemm}


def available_libraries() -> list[str]:
    """Return the keys of `LIBRARIES` that work in this process. OpenBLAS must have all four types."""
    has_openblas = all(_find_cblas_gemm(prefix) for prefix in _BLAS_PREFIX.values())
    return list(LIBRARIES) if has_openblas else ["torch"]
