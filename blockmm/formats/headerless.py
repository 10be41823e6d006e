"""Open a file of plain values with no header, as `np.memmap` and `tofile` write it."""

import math
from pathlib import Path

from blockmm.errors import InputError, quoted
from blockmm.formats.files import open_raw
from blockmm.formats.request import Request
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import native_numeric
from blockmm.util.units import format_shape


def fits(path: Path, request: Request) -> bool:
    """Tell whether the requested shape and type account for all the bytes of a file."""
    if request.shape is None or request.dtype is None:
        return False
    size = path.stat().st_size
    needed = abs(math.prod(request.shape)) * request.dtype.itemsize
    return size == needed or (-1 in request.shape and needed > 0 and size % needed == 0)


def open_file(path: Path, request: Request) -> Matrix:
    """Open the file with the requested shape and type, which must account for all bytes after the offset."""
    name = quoted(path)
    size = path.stat().st_size
    shape = request.shape
    dtype = request.dtype
    if shape is None or dtype is None:
        raise InputError(
            f"{name} has no header of a known format. If its {size:,} bytes are plain values, as np.memmap "
            "and tofile write them, give their shape and type: open_matrix(path, shape=(rows, columns), "
            "dtype='float32'), or --a-shape and --a-dtype (--b-shape and --b-dtype)"
        )
    request.require_no_key(name)
    native_numeric(dtype, name)
    data_bytes = size - request.offset
    if data_bytes < 0:
        raise InputError(f"{name} has {size:,} bytes, fewer than the offset of {request.offset:,}")
    size_text = f"{name} has {data_bytes:,} bytes" + (
        f" after offset {request.offset:,}" if request.offset else ""
    )
    # If one side is -1, this is the size of one step along that side.
    needed = abs(math.prod(shape)) * dtype.itemsize
    if -1 in shape:
        if not needed or data_bytes % needed:
            raise InputError(
                f"{size_text}, which is not a multiple of {needed:,}: check the shape, type and offset"
            )
        shape = tuple(data_bytes // needed if side == -1 else side for side in shape)
    elif needed != data_bytes:
        raise InputError(
            f"{size_text}, but {format_shape(shape)} {dtype.name} takes {needed:,}: "
            "check the shape, type and offset"
        )
    return open_raw(path, name, shape, dtype, request.offset, request.order)
