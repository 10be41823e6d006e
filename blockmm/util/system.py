"""Operating-system calls that not every platform or file system has, each with a fallback."""

import ctypes
import errno
import mmap
import os
import re
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from blockmm.errors import OutOfMemoryError
from blockmm.util.dtypes import Array, DType

PAGE = 4096
_LEAST_DIRECT_BYTES = 1 << 20
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_NOTE = "user.blockmm"
_RWF_NOWAIT = 8
# Called directly, since conda-forge's Python is built without it.
_preadv2 = getattr(ctypes.CDLL(None, use_errno=True), "preadv2", None) if sys.platform == "linux" else None
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.nfs[0-9a-f]+|\.fuse_hidden.*|\.directory|Thumbs\.db|desktop\.ini", re.I
)


def allocate(nbytes: int) -> Array:
    """Zeroed, page-aligned bytes that return to the system when dropped, which malloc does not promise."""
    return _map(nbytes, "MADV_HUGEPAGE")


def allocate_for_reading(nbytes: int) -> Array:
    """As `allocate`, with room for `in_step_with`. A fork could otherwise divert a direct read's data."""
    return _map(nbytes + PAGE * (nbytes >= _LEAST_DIRECT_BYTES), "MADV_HUGEPAGE", "MADV_DONTFORK")


def _map(nbytes: int, *advice: str) -> Array:
    flags = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        pages = mmap.mmap(-1, max(nbytes, 1), **flags)
    except OSError as error:
        raise OutOfMemoryError(f"the system refused {nbytes:,} bytes of memory: lower host_memory") from error
    for name in advice:
        with suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, name))
    return np.frombuffer(pages, np.uint8, nbytes)


def in_step_with(memory: Array, file_offset: int) -> Array:
    """`memory` from where its pages line up with a file's, so that `read_run` can read directly."""
    return memory[file_offset % PAGE :] if len(memory) >= _LEAST_DIRECT_BYTES + PAGE else memory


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


def read_run(path: Path, file: FileIO, offset: int, into: Array) -> None:
    """As `read_at`. A long run that is not cached comes straight from the disk, which takes no core."""
    first = -offset % PAGE
    last = first + (len(into) - first) // PAGE * PAGE
    is_worthwhile = len(into) >= _LEAST_DIRECT_BYTES and (into.ctypes.data + first) % PAGE == 0
    if is_worthwhile and is_cached(file, offset + len(into) // 2) is False:
        # Whatever went wrong, the plain read below either mends it or reports it.
        with suppress(OSError), open_direct(path, "r") as uncached:
            if os.path.sameopenfile(file.fileno(), uncached.fileno()):
                read_at(uncached, offset + first, into[first:last])
                read_at(file, offset, into[:first])
                offset, into = offset + last, into[last:]
    read_at(file, offset, into)


def is_cached(file: FileIO, offset: int) -> bool | None:
    """Asking fetches that one page. So a run that is wanted again goes through the cache, and stays there.

    Only local file systems on Linux answer, and those are the ones on which direct reads and mapping pay.
    """
    if _preadv2 is None:
        return None
    blocks_before = _blocks_read_by_thread()
    byte = ctypes.create_string_buffer(1)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    if _preadv2(file.fileno(), vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT) >= 0:
        # A quick disk may deliver the page before the call has given up on it.
        return _blocks_read_by_thread() == blocks_before
    return False if ctypes.get_errno() == errno.EAGAIN else None


def _blocks_read_by_thread() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def write_at(file: FileIO, offset: int, data: Array) -> None:
    file.seek(offset)
    while len(data):
        data = data[file.write(data.data) :]


def open_direct(path: Path, mode: str) -> FileIO:
    """Open for transfers that bypass the page cache. Addresses, offsets and lengths must be whole pages."""
    if not hasattr(os, "O_DIRECT"):
        raise OSError(errno.EINVAL, "no direct I/O on this platform")
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT, 0o666))


def flush(descriptor: int) -> None:
    """Onto the disk itself. On macOS, fsync alone leaves the data in the drive's cache."""
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined]
        return
    os.fsync(descriptor)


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
        flush(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable, where the platform can."""
    if not hasattr(os, "O_DIRECTORY"):
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(file: FileIO, *, wait: bool) -> Iterator[bool]:
    """Hold a file's lock, which dies with its process. Gives False where the file system has no locks.

    Without `wait`, raises `BlockingIOError` if another holder has it.
    """
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except (ImportError, OSError):
        has_lock = False
    else:
        has_lock = True
    try:
        yield has_lock
    finally:
        if has_lock:
            # Closing would not release it if a fork has inherited the file.
            fcntl.flock(file, fcntl.LOCK_UN)


def file_identity(path: Path) -> Hashable:
    """Equal for two names of one file. Some network drives give every file the same number."""
    status = path.stat()
    return status.st_dev, status.st_ino or path.resolve(), status.st_size, status.st_ctime_ns


def is_litter(name: str) -> bool:
    """Whether file managers or network file systems leave files of this name behind."""
    return _LITTER.fullmatch(name) is not None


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
