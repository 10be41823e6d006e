"""torch's and BLAS's process-wide switches, set for a run and then put back."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from blockmm.kernels.libraries import thread_pools

# The switches are global, so runs in one process take turns.
_turn = threading.RLock()


@contextmanager
def arithmetic(*, tf32: bool, threads: int) -> Iterator[None]:
    """IEEE float32 unless `tf32`, and `threads` threads for each library call.

    Autocast needs no switch: it belongs to a thread, and products run on threads of our own.
    """
    with _turn, ExitStack() as undo:
        cublas = torch.backends.cuda.matmul
        undo.enter_context(_float32_mode(cublas, "tf32" if tf32 else "ieee"))
        undo.enter_context(_float32_mode(torch.backends.mkldnn.matmul, "ieee"))  # type: ignore[attr-defined]
        undo.callback(setattr, cublas, "allow_fp16_accumulation", cublas.allow_fp16_accumulation)
        cublas.allow_fp16_accumulation = False
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.enter_context(thread_pools().limit(limits=threads, user_api="blas"))
        yield


@contextmanager
def _float32_mode(backend: Any, mode: str) -> Iterator[None]:
    """Only `fp32_precision` is touched: torch's older getters raise while the two APIs disagree."""
    before = backend.fp32_precision
    backend.fp32_precision = mode
    try:
        yield
    finally:
        # A value that was inherited from a wider switch goes on following it.
        backend.fp32_precision = "none"
        if backend.fp32_precision != before:
            backend.fp32_precision = before
