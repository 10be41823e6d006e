"""NumPy's .npy format."""

import struct
import tokenize
import warnings
from pathlib import Path

from numpy.lib import format as npy_format

from blockmm.dtypes import DType
from blockmm.errors import InputError, quoted
from blockmm.sources.matrix import Matrix
from blockmm.sources.raw import RawSource

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000


def open_npy(path: Path, dtype: DType | None = None, start: int = 0) -> Matrix:
    """The array whose header begins at byte `start`. `dtype` names a type that was saved as raw bytes."""
    name = quoted(path)
    with path.open("rb") as file:
        file.seek(start)
        prefix = file.read(12).ljust(12, b"\0")
        version = prefix[6]
        if not prefix.startswith(MAGIC) or version not in (1, 2, 3):
            raise InputError(f"{name} is not a .npy file of version 1, 2 or 3")
        (length,) = struct.unpack_from("<H" if version == 1 else "<I", prefix, 8)
        if length > _LONGEST_HEADER:
            raise InputError(f"{name} claims a header of {length:,} bytes; the limit is {_LONGEST_HEADER:,}")
        file.seek(start + 8)
        # Version 3 differs from 2 only in the encoding of field names, which a matrix does not have.
        read_header = npy_format.read_array_header_1_0 if version == 1 else npy_format.read_array_header_2_0
        try:
            with warnings.catch_warnings(action="ignore"):
                shape, fortran_order, stored = read_header(file)
        except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
            raise InputError(f"{name} has a damaged or truncated .npy header; write it again") from error
        offset = file.tell()
    if any(side < 0 for side in shape):
        raise InputError(f"{name} has a damaged .npy header: its shape is {shape}")
    if dtype is not None and dtype != stored:
        if stored.kind != "V" or stored.names or stored.itemsize != dtype.itemsize:
            raise InputError(f"{name} holds {stored}, not {dtype}: leave the type out")
        stored = dtype
    order = "F" if fortran_order else "C"
    return Matrix.stored(name, shape, order, lambda sides: RawSource(path, sides, stored, offset))
