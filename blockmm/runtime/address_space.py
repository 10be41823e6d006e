"""Keep a run alive under `ulimit -v` or `ulimit -d`, which count addresses that are never touched.

OpenBLAS maps a buffer for each of its threads and each concurrent caller when they first multiply, and starts
its threads anew after a fork. If the system refuses, it calls `exit`, which hangs in a process with threads.
So under a limit it is made to take all that before a run's own buffers and threads, whose failures are
errors.
"""

import numpy as np

from blockmm.errors import OutOfMemoryError
from blockmm.kernels.libraries import openblas_libraries, reserve_openblas_buffers
from blockmm.planning.machine import Machine
from blockmm.util import host, system
from blockmm.util.units import format_bytes

_BYTES_PER_CALLER = 48 << 20  # OpenBLAS's buffer of 32 MiB, and the stacks of two threads
_THREADED_SIDE = 512  # A product of this size is shared among all of the BLAS's threads.


def require_address_space(callers: int = 1) -> None:
    """Refuse if the process's limits leave no room for so many threads to call the BLAS at once."""
    free_bytes = host.free_address_space()
    needed = callers * _BYTES_PER_CALLER
    if free_bytes is not None and free_bytes < needed:
        raise OutOfMemoryError(
            f"ulimit -v or -d leaves this process {format_bytes(max(0, free_bytes))}, and the BLAS alone "
            f"needs {format_bytes(needed, at_least=True)}: raise the limit"
        )


def start_libraries(machine: Machine) -> None:
    """Under a limit, have the BLAS take what this machine's lanes will need. Call it in `run_settings`."""
    if host.free_address_space() is None:
        return
    callers = max(1, sum(lane.traits.shares_host_memory for lane in machine.lanes))
    require_address_space(callers)
    system.stop_adding_malloc_arenas()
    square = np.ones((_THREADED_SIDE, _THREADED_SIDE), np.float32)
    np.matmul(square, square.copy())
    if callers > 1:
        for library in openblas_libraries():
            require_address_space(callers)
            reserve_openblas_buffers(library, callers)
