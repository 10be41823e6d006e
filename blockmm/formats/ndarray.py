"""Open a NumPy array. One that maps a file is read from that file, so that resident memory does not grow."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.formats.memory import MemorySource
from blockmm.formats.request import Request
from blockmm.formats.sliced import open_sliced
from blockmm.formats.stored_array import stored_array
from blockmm.formats.strided import open_strided, order_of, span_of
from blockmm.matrix.array_labels import remembered_labels
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, native_numeric

_PROCESS_MAPPINGS = Path("/proc/self/maps")


def open_object(array: Array, request: Request, name: str = "the array") -> Matrix:
    """Open an array of any shape and strides without copying it. Messages call it `name`."""
    request.require_no_key(name)
    if isinstance(array, np.ma.MaskedArray):
        raise InputError(f"{name} is masked, and a product has no mask: pass .filled(0) or .filled(np.nan)")
    array = np.asarray(array)
    dtype = request.type_of(array.dtype)
    if dtype is not array.dtype:
        array = array.view(dtype)
    native_numeric(dtype, name)
    if array.ndim > 2:
        if not array.flags.c_contiguous:
            return open_sliced(array, name)  # Reshaping it would copy all of it.
        flat = array.reshape(len(array), math.prod(array.shape[1:]))
        # `axes` records the shape before flattening, which `open_matrix` requires the user to ask for.
        return replace(open_object(flat, request, name), axes=array.shape)
    if mapped := _find_mapped_file(array):
        path, offset = mapped
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return open_strided(path, quoted(path), array.shape, strides, dtype, offset)
    order = order_of(array.shape, array.strides)
    rows = np.atleast_2d(array.T if order == "F" else array)
    matrix = stored_array(name, array.shape, order, lambda _: MemorySource(rows))
    labels = remembered_labels(array)
    return matrix.labelled(*labels) if labels else matrix


def _find_mapped_file(array: Array) -> tuple[Path, int] | None:
    """Return the file that holds exactly what the array does, if any, and the offset of the first entry.

    The operating system is asked, because a memmap's own attributes go stale: views keep their parent's
    offset, and the name may since have been given to another file.
    """
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.owndata or not array.size or any(stride % array.itemsize for stride in array.strides):
        return None
    first_address = array.ctypes.data
    span = span_of(array.shape, array.strides)
    lowest_address = first_address + span.start
    end_address = first_address + span[-1] + array.itemsize
    with suppress(OSError):
        # Each line describes one mapping. Find the one that contains all of the array's addresses.
        for line in _PROCESS_MAPPINGS.read_bytes().splitlines():
            addresses, permissions, file_offset, _device, inode, *file_name = line.split(maxsplit=5)
            start, stop = (int(number, 16) for number in addresses.split(b"-"))
            if lowest_address < start or stop < end_address:
                continue
            # A private mapping may differ from its file, and what is under /dev is memory anyway.
            is_shared = permissions.endswith(b"s")
            if not is_shared or not file_name or file_name[0].startswith(b"/dev/"):
                return None
            path = Path(os.fsdecode(file_name[0]))
            # Another inode means that the name now belongs to another file.
            if path.stat().st_ino != int(inode):
                return None
            _check_and_flush(path, is_writable=b"w" in permissions)
            return path, int(file_offset, 16) + first_address - start
    return None


def _check_and_flush(path: Path, *, is_writable: bool) -> None:
    """Check that a mapped file opens, and flush it if it is writable.

    A write to a page that is already dirty leaves the modification time alone, and so would go unseen.
    """
    with path.open("rb") as file:
        if is_writable:
            os.fsync(file.fileno())
