"""torch's and BLAS's process-wide switches, set for a run and then put back."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from blockmm.kernels.libraries import thread_pools
from blockmm.util.turns import turn


class _Shared:
    """Switches that several threads may want at once. The first sets them, and the last puts them back."""

    def __init__(self) -> None:
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._changed, self._undo, self._users = threading.Condition(), ExitStack(), 0
        self._setting: object = None

    @contextmanager
    def set_to(self, setting: object, switches: AbstractContextManager[None]) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._setting == setting)
            if not self._users:
                self._undo.enter_context(switches)
            self._users, self._setting = self._users + 1, setting
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._undo.close()
                    self._changed.notify_all()


_for_runs, _for_launches = _Shared(), _Shared()


@contextmanager
def arithmetic(threads: int) -> Iterator[None]:
    """A run's turn, with IEEE float32 on the CPU and `threads` threads for each library call.

    Autocast needs no switch: it belongs to a thread, and products run on threads of our own.
    """
    with turn(), _for_runs.set_to(None, _run_switches(threads)):
        yield


def launching(tf32: bool) -> AbstractContextManager[None]:
    """Around the calls that queue a step on a card. A run within another may want the other precision."""
    return _for_launches.set_to(tf32, _float32_mode(torch.backends.cuda.matmul, "tf32" if tf32 else "ieee"))


@contextmanager
def _run_switches(threads: int) -> Iterator[None]:
    with ExitStack() as undo:
        cublas = torch.backends.cuda.matmul
        undo.enter_context(_float32_mode(torch.backends.mkldnn.matmul, "ieee"))  # type: ignore[attr-defined]
        undo.callback(setattr, cublas, "allow_fp16_accumulation", cublas.allow_fp16_accumulation)
        cublas.allow_fp16_accumulation = False
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        for pool in thread_pools().lib_controllers:
            if pool.user_api == "blas" and (before := pool.num_threads) != threads:
                undo.callback(pool.set_num_threads, before)
                pool.set_num_threads(threads)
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
