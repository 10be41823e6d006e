"""Runs in one process take turns, since each plans for all of the cores and most of the memory."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_changed = threading.Condition()
_inside: Counter[str] = Counter()


def _start_afresh() -> None:
    """A fork has none of its parent's runs."""
    global _changed, _inside
    _changed, _inside = threading.Condition(), Counter()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


@contextmanager
def _counted(kind: str) -> Iterator[None]:
    changed, inside = _changed, _inside
    with changed:
        if kind == "run":
            changed.wait_for(lambda: not inside["run"] or inside["callers_code"])
        inside[kind] += 1
        changed.notify_all()
    try:
        yield
    finally:
        with changed:
            inside[kind] -= 1
            changed.notify_all()


def turn() -> AbstractContextManager[None]:
    return _counted("run")


def callers_code() -> AbstractContextManager[None]:
    """Around an operand's or a callback's code, which may call blockmm from any thread."""
    return _counted("callers_code")
