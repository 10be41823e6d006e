"""Run a function in a fork of a process that has not started CUDA: a fresh CUDA, and no new imports."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_GRACE_SECONDS = 4


class ForkError(Exception):
    pass


def in_fork(function: Callable[[], Any], seconds: float | None = None) -> Any:
    """The function's value. A fork that has a time limit leads a process group, which ends with it."""
    processes = multiprocessing.get_context("fork")
    answers, answer = processes.Pipe(duplex=False)

    def child() -> None:
        if seconds:
            os.setpgrp()
            signal.signal(signal.SIGINT, signal.default_int_handler)
        answer.send(function())

    process = processes.Process(target=child)
    process.start()
    answer.close()
    try:
        if not answers.poll(seconds):
            raise ForkError(f"it took over {seconds} s")
        value = answers.recv()
        process.join(_GRACE_SECONDS)
        return value
    except EOFError:
        raise ForkError("it ended with an error") from None
    finally:
        # An interrupt first, which lets a benchmark delete its files.
        for number in (signal.SIGINT, signal.SIGKILL) if seconds else ():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            process.join(_GRACE_SECONDS)
        process.join()
