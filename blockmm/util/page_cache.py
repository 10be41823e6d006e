"""Use a file's cached pages where they lie."""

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

_SAMPLES, _MISSES_ALLOWED = 24, 1
_MADV_POPULATE_READ = 22


def holds(path: Path) -> bool:
    """Whether nearly all of a file is cached. Samples are random, since asking about a page fetches it."""
    chance, misses = random.Random(), 0
    with suppress(OSError), FileIO(path) as file:
        size = path.stat().st_size
        for _ in range(_SAMPLES):
            misses += not system.is_cached(file, chance.randrange(max(1, size)))
            if misses > _MISSES_ALLOWED:
                return False
        return True
    return False


def is_settled(path: Path) -> bool:
    """Whether any change from now on will move the file's time. A store to a dirty mapped page does not."""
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
    """A stretch of a file, mapped and valid only within this. None where mapping would not be safe.

    To touch a page that was cut off its file ends the process. A read lease holds back whoever would write
    or shorten the file, and only its owner gets one, on Linux, while nobody has it open for writing.
    """
    with ExitStack() as undo:
        values = None
        with suppress(ImportError, AttributeError, OSError, ValueError):
            _take_lease(file, undo)
            lead = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(file.fileno(), lead + nbytes, offset=offset - lead, access=mmap.ACCESS_READ)
            # The mapping itself goes with the last view of it.
            undo.callback(pages.madvise, mmap.MADV_DONTNEED)
            # What is not cached yet then comes in large pages, which are quicker to read and to map again.
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            # A page that cannot be read makes this fail, where touching it would be a crash.
            pages.madvise(_MADV_POPULATE_READ)
            values = np.frombuffer(pages, np.uint8, nbytes, lead)
        yield values


def _take_lease(file: FileIO, undo: ExitStack) -> None:
    import fcntl

    def give_up() -> None:
        # Closing would not do if a fork has inherited the file. The kernel may have ended the lease itself.
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    # The kernel announces a writer that waits, by default with a signal that is fatal.
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    undo.callback(give_up)
