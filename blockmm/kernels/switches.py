"""Set the process-wide switches of torch and the BLAS for a run, and restore the user's settings afterwards.

Without this, a user who has switched on TF32 or fp16 sums in torch would silently get a less precise product.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from blockmm.util.thread_pools import thread_pools
from blockmm.util.turns import turn


class _SharedSwitches:
    """Switches that several threads may need at once. The first sets them, and the last restores them."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            # The threads that hold the switches do not exist in a forked child, and would never let go.
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._restore = ExitStack()
        self._holders = 0
        self._setting: object = None

    @contextmanager
    def hold(self, setting: object, switches: AbstractContextManager[None]) -> Iterator[None]:
        """Keep the switches at `setting` within the context, after waiting for those who need another one.

        `switches` is the context that sets and restores them. Only the first holder's is entered.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._holders or self._setting == setting)
            if not self._holders:
                self._restore.enter_context(switches)
            self._holders += 1
            self._setting = setting
        try:
            yield
        finally:
            with self._changed:
                self._holders -= 1
                if not self._holders:
                    self._restore.close()
                    self._changed.notify_all()


_RUN_SWITCHES = _SharedSwitches()
_TF32_SWITCH = _SharedSwitches()


@contextmanager
def run_settings(threads: int) -> Iterator[None]:
    """Wait for this run's turn, and give it IEEE float32 on the CPU and `threads` threads for each call.

    Autocast needs no switch: it belongs to a thread, and products run on blockmm's own threads.
    """
    # Runs in one process take turns. One that starts within another keeps the outer run's settings.
    with turn(), _RUN_SWITCHES.hold(None, _apply_run_settings(threads)):
        yield


def tf32_setting(tf32: bool) -> AbstractContextManager[None]:
    """Allow or forbid TF32 around the calls that queue one step on a GPU.

    It is set for each step and not for the run, since a run started within another may need the opposite.
    """
    return _TF32_SWITCH.hold(tf32, _float32_mode(torch.backends.cuda.matmul, "tf32" if tf32 else "ieee"))


def without_tf32(operand: torch.Tensor) -> AbstractContextManager[None]:
    """Have products on a tensor's device use full float32, whatever precision the run's own steps have.

    A CPU leaves the switch alone, since it would hold up every GPU that wants TF32 while it multiplies.
    """
    return nullcontext() if operand.is_cpu else tf32_setting(False)


@contextmanager
def _apply_run_settings(threads: int) -> Iterator[None]:
    """Set the precision and the thread counts of a run, and restore each of them on leaving."""
    with ExitStack() as restore:
        onednn = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        restore.enter_context(_float32_mode(onednn, "ieee"))

        cublas = torch.backends.cuda.matmul
        restore.callback(setattr, cublas, "allow_fp16_accumulation", cublas.allow_fp16_accumulation)
        cublas.allow_fp16_accumulation = False

        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        for pool in thread_pools().lib_controllers:
            if pool.user_api == "blas" and (threads_before := pool.num_threads) != threads:
                restore.callback(pool.set_num_threads, threads_before)
                pool.set_num_threads(threads)
        yield


@contextmanager
def _float32_mode(backend: Any, mode: str) -> Iterator[None]:
    """Make one of torch's back ends multiply float32 in `mode`, which is "ieee" or "tf32".

    Only `fp32_precision` is touched, because torch's older getters raise while the two APIs disagree.
    """
    before = backend.fp32_precision
    backend.fp32_precision = mode
    try:
        yield
    finally:
        # "none" inherits the value of torch's wider switch. If that gives the value from before, leave it
        # so, and the back end goes on following that switch.
        backend.fp32_precision = "none"
        if backend.fp32_precision != before:
            backend.fp32_precision = before
