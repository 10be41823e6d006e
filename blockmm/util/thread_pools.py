"""Find the thread pools of the libraries in this process, and keep torch to the calling thread."""

from contextlib import AbstractContextManager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController


@cache
def thread_pools() -> ThreadpoolController:
    """Return the thread pools of the BLAS and OpenMP libraries in this process, which are slow to find."""
    return ThreadpoolController()


def one_torch_thread() -> AbstractContextManager[object]:
    """Limit OpenMP, on which torch's own threads run, to one thread within the context and on this thread."""
    torch.get_num_threads()  # torch applies its own count to a new thread when it is first asked for it.
    limit: AbstractContextManager[object] = thread_pools().select(user_api="openmp").limit(limits=1)
    return limit
