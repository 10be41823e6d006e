"""The libraries that multiply in full precision. No one of them is fastest on every processor."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from blockmm.kernels.tensors import is_row_major

# (out, a, b, accumulate): out = a @ b, or out += a @ b. The rows of `out` are dense.
Gemm = Callable[[Tensor, Tensor, Tensor, bool], None]

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
_TINY_TILE = 4096
_FEW_CORES = 4
_SERIAL_ENTRIES, _SMALL_ENTRIES = 1024, 1 << 22
_BLAS_PREFIX = {torch.float32: "s", torch.float64: "d", torch.complex64: "c", torch.complex128: "z"}


@cache
def thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def threads_for(tensor: Tensor) -> AbstractContextManager[object]:
    """Keeps torch's work on a small tensor on the calling thread.

    Its other threads would wait for the cores on which OpenBLAS's still spin, and then spin in their turn.
    """
    is_small = tensor.is_cpu and _SERIAL_ENTRIES < tensor.numel() <= _SMALL_ENTRIES
    return _serially() if is_small and torch.get_num_threads() > 1 else nullcontext()


def threads_between_products(library: str) -> AbstractContextManager[object]:
    """The same for any passes that take turns with OpenBLAS, where the cores are too few to gain more."""
    return _serially() if library != "torch" and 1 < torch.get_num_threads() <= _FEW_CORES else nullcontext()


def _serially() -> AbstractContextManager[object]:
    limit: AbstractContextManager[object] = thread_pools().limit(limits=1, user_api="openmp")
    return limit


def torch_gemm(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    if accumulate and out.is_cpu and out.numel() <= _TINY_TILE:
        # MKL adds a tiny tile's terms to it one by one, so that rounding errors would grow with all of k.
        out.add_(torch.mm(a, b))
    else:
        torch.addmm(out, a, b, beta=int(accumulate), out=out)


@cache
def _cblas(prefix: str) -> Any:
    """A gemm of the OpenBLAS in NumPy's wheels. Only names that promise 64-bit integers are trusted."""
    for pool in thread_pools().select(internal_api="openblas").lib_controllers:
        for name in (f"scipy_cblas_{prefix}gemm64_", f"cblas_{prefix}gemm64_"):
            if function := getattr(pool.dynlib, name, None):
                scalar = {"s": ctypes.c_float, "d": ctypes.c_double}.get(prefix, ctypes.c_void_p)
                matrix = [ctypes.c_void_p, ctypes.c_int64]
                sizes = [*[ctypes.c_int] * 3, *[ctypes.c_int64] * 3]
                return ctypes.CFUNCTYPE(None, *sizes, scalar, *matrix, *matrix, scalar, *matrix)(
                    ctypes.cast(function, ctypes.c_void_p).value or 0
                )
    return None


def _blas_layout(matrix: Tensor) -> tuple[int, int, int]:
    """The transposition flag, address and leading dimension."""
    if is_row_major(matrix):
        return _AS_IS, matrix.data_ptr(), max(matrix.stride(0), matrix.shape[1])
    assert matrix.stride(0) == 1 or matrix.shape[0] == 1
    return _TRANSPOSED, matrix.data_ptr(), max(matrix.stride(1), matrix.shape[0])


def openblas_gemm(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """Called directly, because `np.matmul` cannot add to its output."""
    (a_flag, *a_data), (b_flag, *b_data), (_, *out_data) = map(_blas_layout, (a, b, out))
    alpha: Any = 1.0
    beta: Any = float(accumulate)
    if out.is_complex():
        pair = (ctypes.c_float if out.dtype == torch.complex64 else ctypes.c_double) * 2
        alpha, beta = pair(alpha, 0), pair(beta, 0)
    gemm = _cblas(_BLAS_PREFIX[out.dtype])
    gemm(_ROW_MAJOR, a_flag, b_flag, *out.shape, a.shape[1], alpha, *a_data, *b_data, beta, *out_data)


def numpy_gemv(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """For a single row or column, where a gemm spends most of its time on packing the matrix."""
    with np.errstate(all="ignore"):
        product, result = a.numpy() @ b.numpy(), out.numpy()
        result[...] = result + product if accumulate else product


LIBRARIES: dict[str, Gemm] = {"torch": torch_gemm, "openblas": openblas_gemm}


def available_libraries() -> list[str]:
    return [*LIBRARIES] if all(map(_cblas, _BLAS_PREFIX.values())) else ["torch"]
