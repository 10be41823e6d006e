"""Run a function in a fork of a process that has not started CUDA, for a fresh CUDA with no new imports."""

import multiprocessing
import multiprocessing.process
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

GRACE_SECONDS = 4


class ForkError(Exception):
    """The forked function raised an error, or ran out of time."""


def in_fork(function: Callable[[], Any], seconds: float | None = None) -> Any:
    """Call a function in a fork, and return its value.

    With a time limit of `seconds`, the fork leads a process group, so that its children end with it.
    """
    processes = multiprocessing.get_context("fork")
    receiver, sender = processes.Pipe(duplex=False)

    def child() -> None:
        if seconds:
            os.setpgrp()
            signal.signal(signal.SIGINT, signal.default_int_handler)
        sender.send(function())

    process = processes.Process(target=child)
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise ForkError(f"it took over {seconds} s")
        value = receiver.recv()
        process.join(GRACE_SECONDS)
        return value
    except EOFError:
        raise ForkError("it ended with an error") from None
    finally:
        if seconds:
            _end_process_group(process)
        process.join()


def _end_process_group(leader: multiprocessing.process.BaseProcess) -> None:
    """Interrupt a fork and its children, which lets a benchmark delete its files, and then kill them."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, number)
        leader.join(GRACE_SECONDS)
