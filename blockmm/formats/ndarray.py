"""NumPy arrays. One that maps a file is read from that file, so that resident memory does not grow."""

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
from blockmm.formats.strided import open_strided, order_of, reach
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, native_numeric

_MAPPINGS = Path("/proc/self/maps")


def open_object(array: Array, request: Request, name: str = "the array") -> Matrix:
    request.require_no_key(name)
    if isinstance(array, np.ma.MaskedArray):
        raise InputError(f"{name} is masked, and a product has no mask: pass .filled(0) or .filled(np.nan)")
    array = np.asarray(array)
    if (dtype := request.type_of(array.dtype)) is not array.dtype:
        array = array.view(dtype)
    native_numeric(dtype, name)
    if array.ndim > 2:
        if not array.flags.c_contiguous:
            return open_sliced(array, name)
        flat = array.reshape(len(array), math.prod(array.shape[1:]))
        return replace(open_object(flat, request, name), axes=array.shape)
    if place := _place_in_file(array):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return open_strided(place[0], quoted(place[0]), array.shape, strides, dtype, place[1])
    order = order_of(array.shape, array.strides)
    rows = np.atleast_2d(array.T if order == "F" else array)
    return Matrix.stored(name, array.shape, order, lambda _: MemorySource(rows))


def _place_in_file(array: Array) -> tuple[Path, int] | None:
    """The file that holds exactly what the array does, and the offset of its first entry.

    The kernel is asked because a memmap's own attributes go stale: views keep their parent's offset, and
    the name may since have been given to another file.
    """
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.owndata or not array.size or any(stride % array.itemsize for stride in array.strides):
        return None
    address, span = array.ctypes.data, reach(array.shape, array.strides)
    with suppress(OSError):
        for line in _MAPPINGS.read_bytes().splitlines():
            addresses, permissions, offset, _, inode, *name = line.split(maxsplit=5)
            start, stop = (int(number, 16) for number in addresses.split(b"-"))
            if start <= address + span.start and address + span[-1] + array.itemsize <= stop:
                # A private mapping may differ from its file, and what is under /dev is memory anyway.
                if not permissions.endswith(b"s") or not name or name[0].startswith(b"/dev/"):
                    return None
                path = Path(os.fsdecode(name[0]))
                if path.stat().st_ino != int(inode):
                    return None
                _settle(path, is_writable=b"w" in permissions)
                return path, int(offset, 16) + address - start
    return None


def _settle(path: Path, *, is_writable: bool) -> None:
    """Check that the file opens, and flush it: a write to a dirty page leaves the modification time alone."""
    with path.open("rb") as file:
        if is_writable:
            os.fsync(file.fileno())
