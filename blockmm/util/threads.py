"""Spread independent pieces of work over threads, with bounded memory and results in a fixed order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# With a second task waiting for each thread, none is idle while the caller takes a result.
TASKS_PER_THREAD = 2


def map_in_order(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Yield `function(item)` for each item in turn, computed ahead on `threads` threads.

    Unlike `Executor.map`, this keeps at most `TASKS_PER_THREAD` results for each thread, and takes the items
    lazily. Closing the generator drops the tasks that have not begun, and waits for the others.
    """
    if threads <= 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, "blockmm-scan")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == TASKS_PER_THREAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
