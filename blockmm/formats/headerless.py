"""Plain binary, as `np.memmap` and `tofile` write it."""

import math
from pathlib import Path

from blockmm.errors import InputError, quoted
from blockmm.formats.files import open_stretch
from blockmm.formats.request import Request
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import native_numeric
from blockmm.util.units import format_shape


def open_file(path: Path, request: Request) -> Matrix:
    name, size, shape, dtype = quoted(path), path.stat().st_size, request.shape, request.dtype
    if shape is None or dtype is None:
        raise InputError(
            f"{name} has no header of a known format. If its {size:,} bytes are plain values, as np.memmap "
            "and tofile write them, give their shape and type: open_matrix(path, shape=(rows, columns), "
            "dtype='float32'), or --a-shape and --a-dtype (--b-shape and --b-dtype)"
        )
    request.require_no_key(name)
    native_numeric(dtype, name)
    held = size - request.offset
    if held < 0:
        raise InputError(f"{name} has {size:,} bytes, fewer than the offset of {request.offset:,}")
    holds = f"{name} has {held:,} bytes" + (f" after offset {request.offset:,}" if request.offset else "")
    needed = abs(math.prod(shape)) * dtype.itemsize
    if -1 in shape:
        if not needed or held % needed:
            raise InputError(f"{holds}, which is no multiple of {needed:,}: check the shape, type and offset")
        shape = tuple(held // needed if side == -1 else side for side in shape)
    elif needed != held:
        raise InputError(
            f"{holds}, but {format_shape(shape)} {dtype.name} takes {needed:,}: "
            "check the shape, type and offset"
        )
    return open_stretch(path, name, shape, dtype, request.offset, request.order)
