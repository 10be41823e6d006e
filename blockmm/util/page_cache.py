"""Find out whether a file is in the operating system's page cache, and map it safely to avoid a copy."""

import mmap
import os
import random
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm.util import system
from blockmm.util.dtypes import Array

# A heuristic: a file counts as cached if, of so many random pages, at most so many are not.
_SAMPLES = 24
_MISSES_ALLOWED = 1
_MADV_POPULATE_READ = 22  # Linux's number for it, which the mmap module lacks


def is_mostly_cached(path: Path) -> bool:
    """Tell whether nearly all of a file is cached.

    The sampled pages differ from call to call, since asking about a page brings it into the cache.
    """
    generator = random.Random()
    misses = 0
    with suppress(OSError), FileIO(path) as file:
        size = path.stat().st_size
        for _ in range(_SAMPLES):
            if not system.is_cached(file, generator.randrange(max(1, size))):
                misses += 1
            if misses > _MISSES_ALLOWED:
                return False
        return True
    return False


def has_reliable_mtime(path: Path) -> bool:
    """Tell whether every change to the file from now on will update its modification time.

    Writing to a mapped page that is already dirty does not update it. A read lease proves that nobody has
    the file open for writing. Where there are no leases, flushing the file makes its pages clean.
    """
    with suppress(OSError), FileIO(path) as file, ExitStack() as undo:
        try:
            _take_lease(file, undo)
        except BlockingIOError:
            return False  # someone has it open for writing
        except (ImportError, AttributeError, OSError):
            os.fsync(file.fileno())
        return True
    return False


@contextmanager
def window(file: FileIO, offset: int, nbytes: int) -> Iterator[Array | None]:
    """Map part of a file as bytes, which are valid only in the `with` block. Yield None if that is unsafe.

    Touching a mapped page after the file was truncated kills the process. So the file is mapped only under a
    read lease, which holds back anyone who would write or truncate it. Only the file's owner gets a lease,
    only on Linux, and only while nobody has the file open for writing.
    """
    with ExitStack() as undo:
        values = None
        with suppress(ImportError, AttributeError, OSError, ValueError):
            _take_lease(file, undo)
            padding = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                file.fileno(), padding + nbytes, offset=offset - padding, access=mmap.ACCESS_READ
            )
            # The pages are dropped on leaving. The mapping itself is closed when its last view is freed.
            undo.callback(pages.madvise, mmap.MADV_DONTNEED)
            # Uncached parts are then read into huge pages, which are quicker to read and to map again.
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            # An unreadable page makes this call raise, whereas touching that page would crash the process.
            pages.madvise(_MADV_POPULATE_READ)
            values = np.frombuffer(pages, np.uint8, nbytes, padding)
        yield values


def _take_lease(file: FileIO, undo: ExitStack) -> None:
    """Take a read lease on the file, and hold it until `undo` is closed."""
    import fcntl

    def release() -> None:
        # Closing the file would not release the lease if a forked child has inherited it.
        # The call fails if the kernel has already ended the lease.
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    # The kernel signals us when a writer is waiting. Its default signal is fatal, whereas SIGURG is ignored.
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    undo.callback(release)
