"""Operating-system calls that not every platform or file system has, each with a fallback."""

import errno
import mmap
import os
import sys
from contextlib import suppress
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm.dtypes import Array, DType

PAGE = 4096
_LEAST_DIRECT_BYTES = 1 << 20
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_NOTE = "user.blockmm"


def allocate(nbytes: int) -> Array:
    """Zeroed, page-aligned bytes that return to the system when dropped, which malloc does not promise."""
    if hasattr(mmap, "MAP_PRIVATE"):
        pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    else:
        pages = mmap.mmap(-1, max(nbytes, 1))
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, nbytes)


def shaped(memory: Array, shape: tuple[int, int], dtype: DType) -> Array:
    """The first bytes of `memory` as a matrix."""
    return memory[: shape[0] * shape[1] * dtype.itemsize].view(dtype).reshape(shape)


def allocate_matrix(shape: tuple[int, int], dtype: DType) -> Array:
    return shaped(allocate(shape[0] * shape[1] * dtype.itemsize), shape, dtype)


def read_at(file: FileIO, offset: int, into: Array) -> None:
    """Fill the bytes `into`. One call may return fewer than asked, and never returns over 2 GiB."""
    while len(into):
        if hasattr(os, "preadv"):
            count = os.preadv(file.fileno(), [into.data], offset)
        else:
            file.seek(offset)
            count = file.readinto(into.data) or 0
        if not count:
            raise OSError(errno.EIO, "the file ends early")
        offset, into = offset + count, into[count:]


def write_at(file: FileIO, offset: int, data: Array) -> None:
    file.seek(offset)
    while len(data):
        data = data[file.write(data.data) :]


def open_direct(path: Path, mode: str) -> FileIO:
    """Open for transfers that bypass the page cache. Addresses, offsets and lengths must be whole pages."""
    if not hasattr(os, "O_DIRECT"):
        raise OSError(errno.EINVAL, "no direct I/O on this platform")
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT, 0o666))


def write_durably(path: Path, data: Array) -> None:
    """Create a file of the bytes `data` and flush it.

    Whole pages go straight to the disk where that is allowed: a copy into the page cache takes cores
    from the product, and must be flushed anyway.
    """
    direct = 0
    with FileIO(path, "w") as file:
        if len(data) >= _LEAST_DIRECT_BYTES and data.ctypes.data % PAGE == 0:
            try:
                with open_direct(path, "r+") as uncached:
                    write_at(uncached, 0, data[: len(data) // PAGE * PAGE])
                direct = len(data) // PAGE * PAGE
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        write_at(file, direct, data[direct:])
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable, where the platform can."""
    if not hasattr(os, "O_DIRECTORY"):
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def try_lock(file: FileIO) -> bool:
    """False if another holder has the lock, which dies with its process. True where there are no locks."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        pass
    return True


def attach_note(path: Path, note: bytes) -> None:
    """Keep a few bytes beside a file's content, where the file system has extended attributes."""
    with suppress(AttributeError, OSError):
        os.setxattr(path, _NOTE, note)


def attached_note(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _NOTE)
    except (AttributeError, OSError):
        return None


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
