"""Ask NVIDIA's management library about the GPUs. Unlike CUDA, it leaves no context on any of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml


@contextmanager
def session() -> Iterator[None]:
    """Start NVML for the enclosed queries. Raises `pynvml.NVMLError` on a machine without NVIDIA's driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def ask(query: Any, *arguments: Any) -> Any:
    """Return a query's answer, or None if it has none: MIG slices and older drivers lack some queries."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
