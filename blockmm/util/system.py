"""Wrap the operating-system calls that not every platform or file system has, each with a fallback.

Direct I/O moves data between the disk and our buffers without a copy through the page cache, and so leaves
the cores to the product. It needs addresses, file offsets and lengths that are multiples of `PAGE`.
"""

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
_MIN_DIRECT_IO_BYTES = 1 << 20
# Linux's flag for mapping memory without reserving swap for it. Not every Python's mmap module names it.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_NOTE_ATTRIBUTE = "user.blockmm"
_M_ARENA_MAX = -8  # glibc's number for this option of mallopt
_RWF_NOWAIT = 8  # Linux's number for this flag of preadv2
# preadv2 is called through ctypes, since conda-forge's Python is built without it.
_preadv2 = getattr(ctypes.CDLL(None, use_errno=True), "preadv2", None) if sys.platform == "linux" else None
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.nfs[0-9a-f]+|\.fuse_hidden.*|\.directory|Thumbs\.db|desktop\.ini", re.I
)


def allocate(nbytes: int) -> Array:
    """Allocate zeroed, page-aligned bytes. Unlike malloc's, they always go back to the system when freed."""
    return _map_anonymous(nbytes, "MADV_HUGEPAGE")


def allocate_for_reading(nbytes: int) -> Array:
    """Allocate memory for direct reads. A large buffer gets a spare page for `aligned_with_file`.

    The memory is kept from forked children, since copy-on-write could otherwise divert a direct read's data.
    """
    spare_bytes = PAGE if nbytes >= _MIN_DIRECT_IO_BYTES else 0
    return _map_anonymous(nbytes + spare_bytes, "MADV_HUGEPAGE", "MADV_DONTFORK")


def _map_anonymous(nbytes: int, *advice: str) -> Array:
    """Map new memory, and apply those of the named `madvise` options that this platform has."""
    flags = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        pages = mmap.mmap(-1, max(nbytes, 1), **flags)
    except OSError as error:
        raise OutOfMemoryError(f"the system refused {nbytes:,} bytes of memory: lower host_memory") from error
    for name in advice:
        with suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, name))
    return np.frombuffer(pages, np.uint8, nbytes)


def stop_adding_malloc_arenas() -> None:
    """Have new threads share glibc's heaps, for good. Each would else reserve 64 MiB of addresses for one."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Have glibc hand back what the process has freed. It otherwise keeps tens of MB for each thread."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def reuse_freed_memory(nbytes: int) -> None:
    """Have glibc keep up to `nbytes` that a thread frees, so that a loop's temporaries need no fresh pages.

    Faulting pages in can take longer than the arithmetic on them. glibc keeps twice the largest block that
    has been freed, so one of half the size is freed here, untouched. Other allocators ignore that.
    """
    np.empty(nbytes // 2, np.uint8)


def aligned_with_file(memory: Array, file_offset: int) -> Array:
    """Skip the start of `memory` so that its pages line up with a file's, as direct reads need.

    A buffer that is too small for direct reads has no spare page, and is returned whole.
    """
    if len(memory) < _MIN_DIRECT_IO_BYTES + PAGE:
        return memory
    return memory[file_offset % PAGE :]


def shaped(memory: Array, shape: tuple[int, int], dtype: DType) -> Array:
    """View the first bytes of `memory` as a matrix."""
    return memory[: shape[0] * shape[1] * dtype.itemsize].view(dtype).reshape(shape)


def allocate_matrix(shape: tuple[int, int], dtype: DType) -> Array:
    return shaped(allocate(shape[0] * shape[1] * dtype.itemsize), shape, dtype)


def read_at(file: FileIO, offset: int, into: Array) -> None:
    """Fill the byte array `into` from the file, starting at `offset`."""
    # One system call may read fewer bytes than asked, and never reads over 2 GiB.
    while len(into):
        if hasattr(os, "preadv"):
            count = os.preadv(file.fileno(), [into.data], offset)
        else:
            file.seek(offset)
            count = file.readinto(into.data) or 0
        if not count:
            raise OSError(errno.EIO, "the file ends early")
        offset += count
        into = into[count:]


def read_run(path: Path, file: FileIO, offset: int, into: Array) -> None:
    """Read a contiguous run of bytes as `read_at` does, but by direct I/O if it is long and not cached."""
    # into[pages_start:pages_stop] receives the whole pages of the file that lie within the run.
    pages_start = -offset % PAGE
    pages_stop = pages_start + (len(into) - pages_start) // PAGE * PAGE
    is_long_and_aligned = len(into) >= _MIN_DIRECT_IO_BYTES and (into.ctypes.data + pages_start) % PAGE == 0
    if is_long_and_aligned and is_cached(file, offset + len(into) // 2) is False:
        # If anything goes wrong here, the ordinary read below either succeeds or reports it.
        with suppress(OSError), open_direct(path, "r") as direct_file:
            # The path may name another file by now.
            if os.path.sameopenfile(file.fileno(), direct_file.fileno()):
                read_at(direct_file, offset + pages_start, into[pages_start:pages_stop])
                read_at(file, offset, into[:pages_start])
                offset += pages_stop
                into = into[pages_stop:]
    read_at(file, offset, into)


def is_cached(file: FileIO, offset: int) -> bool | None:
    """Tell whether the page at `offset` is in the page cache, or return None if the system cannot say.

    Asking fetches that one page. So a run that is read a second time counts as cached, goes through the
    cache, and stays there. Only local file systems on Linux answer, and those are the ones on which direct
    reads and mapping pay.
    """
    if _preadv2 is None:
        return None
    blocks_before = _blocks_read_by_thread()
    byte = ctypes.create_string_buffer(1)
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    # With RWF_NOWAIT the read fails with EAGAIN instead of waiting for the disk.
    if _preadv2(file.fileno(), iovec, 1, ctypes.c_int64(offset), _RWF_NOWAIT) >= 0:
        # A quick disk may have delivered the page before the call gave up on it, so check for a disk read.
        return _blocks_read_by_thread() == blocks_before
    return False if ctypes.get_errno() == errno.EAGAIN else None


def _blocks_read_by_thread() -> int:
    """Return how many blocks the disk has read for this thread. Reads from the page cache do not count."""
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def write_at(file: FileIO, offset: int, data: Array) -> None:
    """Write all of the byte array `data` at `offset`, however many system calls that takes."""
    file.seek(offset)
    while len(data):
        count = file.write(data.data)
        data = data[count:]


def open_direct(path: Path, mode: str) -> FileIO:
    """Open a file for direct I/O, or raise `OSError` if the platform or the file system has none."""
    if not hasattr(os, "O_DIRECT"):
        raise OSError(errno.EINVAL, "no direct I/O on this platform")
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT, 0o666))


def flush(descriptor: int) -> None:
    """Flush a file onto the disk itself. On macOS, fsync alone leaves the data in the drive's cache."""
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined]
        return
    os.fsync(descriptor)


def write_durably(path: Path, data: Array) -> None:
    """Create a file that holds the byte array `data`, and flush it.

    Whole pages are written by direct I/O where that is allowed: a copy into the page cache takes cores
    from the product, and must be flushed anyway.
    """
    bytes_written = 0
    with FileIO(path, "w") as file:
        if len(data) >= _MIN_DIRECT_IO_BYTES and data.ctypes.data % PAGE == 0:
            whole_pages = data[: len(data) // PAGE * PAGE]
            try:
                with open_direct(path, "r+") as direct_file:
                    write_at(direct_file, 0, whole_pages)
                bytes_written = len(whole_pages)
            except OSError as error:
                if error.errno != errno.EINVAL:  # EINVAL means that there is no direct I/O here
                    raise
        write_at(file, bytes_written, data[bytes_written:])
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
    """Hold a file's lock, which dies with its process. Yield False where the file system has no locks.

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
            # Closing the file would not release the lock if a forked child has inherited it.
            fcntl.flock(file, fcntl.LOCK_UN)


def file_identity(path: Path) -> Hashable:
    """Return a key that is equal for two names of one file."""
    status = path.stat()
    # The inode is not enough, since some network drives give every file the same number.
    return status.st_dev, status.st_ino or path.resolve(), status.st_size, status.st_ctime_ns


def is_litter(name: str) -> bool:
    """Tell whether file managers or network file systems leave files of this name behind."""
    return _LITTER.fullmatch(name) is not None


def attach_note(path: Path, note: bytes) -> None:
    """Store a few bytes in an extended attribute of the file, if its file system has those."""
    with suppress(AttributeError, OSError):
        os.setxattr(path, _NOTE_ATTRIBUTE, note)


def attached_note(path: Path) -> bytes | None:
    """Return what `attach_note` stored, or None."""
    try:
        return os.getxattr(path, _NOTE_ATTRIBUTE)
    except (AttributeError, OSError):
        return None


def allowed_cores() -> int:
    """Count the cores in this process's affinity mask, or all cores on a platform that has no such mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
