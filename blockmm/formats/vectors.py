"""Open the vector files of nearest-neighbour benchmarks. They have no signature, so their endings decide.

In `.fvecs` and similar files, each row begins with its length. `.fbin` and similar files begin with the
numbers of rows and columns. All of these numbers are 32-bit little-endian integers.
"""

import struct
from pathlib import Path

import numpy as np

from blockmm.errors import DamagedFileError, InputError, quoted
from blockmm.formats.files import open_raw
from blockmm.formats.request import Request
from blockmm.formats.strided import open_strided
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import DType
from blockmm.util.units import format_shape

_VECS_DTYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_BIN_DTYPES = {
    ".fbin": "<f4",
    ".ibin": "<i4",
    ".u8bin": "u1",
    ".i8bin": "i1",
    ".f16bin": "<f2",
    ".hbin": "<f2",
}
_BIN_HEADER_BYTES = 8
_LENGTH_BYTES = 4
_CHECKED_ROWS = 16


def recognizes(path: Path, head: bytes) -> bool:
    return path.suffix.lower() in _VECS_DTYPES | _BIN_DTYPES and bool(head)


def stated_width(path: Path, head: bytes) -> int:
    """Return the number of columns that a file's first bytes give, if they are a header."""
    start = _LENGTH_BYTES if path.suffix.lower() in _BIN_DTYPES else 0
    return int.from_bytes(head[start : start + _LENGTH_BYTES], "little")


def open_file(path: Path, request: Request) -> Matrix:
    request.require_no_key(quoted(path))
    ending = path.suffix.lower()
    if ending in _BIN_DTYPES:
        return _open_bin(path, np.dtype(_BIN_DTYPES[ending]))
    return _open_vecs(path, np.dtype(_VECS_DTYPES[ending]))


def _open_bin(path: Path, dtype: DType) -> Matrix:
    """Open a file that begins with its shape."""
    name = quoted(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        rows, columns = struct.unpack("<II", file.read(_BIN_HEADER_BYTES).ljust(_BIN_HEADER_BYTES, b"\0"))
    if size == _BIN_HEADER_BYTES + rows * columns * dtype.itemsize:
        return open_raw(path, name, (rows, columns), dtype, _BIN_HEADER_BYTES)
    raise InputError(
        f"{name} has {size:,} bytes, but its header says {format_shape((rows, columns))} {dtype}: "
        "copy it again, or if it was cut on purpose, give its shape and type with an offset of 8"
    )


def _open_vecs(path: Path, dtype: DType) -> Matrix:
    """Open a file in which each row begins with its length, after checking the lengths of a few rows."""
    name = quoted(path)
    with path.open("rb") as file:

        def length_at(offset: int) -> int:
            file.seek(offset)
            return int.from_bytes(file.read(_LENGTH_BYTES), "little")

        columns = length_at(0)
        row_bytes = _LENGTH_BYTES + columns * dtype.itemsize
        rows, bytes_left_over = divmod(path.stat().st_size, row_bytes)
        sampled_rows = np.linspace(0, rows - 1, min(rows, _CHECKED_ROWS)).astype(int).tolist()
        if bytes_left_over or any(length_at(row * row_bytes) != columns for row in sampled_rows):
            raise DamagedFileError(
                f"{name} is truncated, or its rows are not all {columns:,} long: copy or write it again"
            )
    # Starting after the first length, a stride of one whole record steps over each of the others.
    strides = (row_bytes // dtype.itemsize, 1)
    return open_strided(path, name, (rows, columns), strides, dtype, _LENGTH_BYTES)
