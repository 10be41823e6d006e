"""The formats of nearest-neighbour benchmarks. They have no signature, so their endings tell them.

In `.fvecs` and its kin each row begins with its length. `.fbin` and its kin begin with the two sides.
"""

import struct
from pathlib import Path

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.formats import headerless
from blockmm.formats.files import open_stretch
from blockmm.formats.request import Request
from blockmm.formats.strided import open_strided
from blockmm.matrix.matrix import Matrix
from blockmm.util.units import format_shape

_PREFIXED = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_HEADED = {".fbin": "<f4", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1", ".f16bin": "<f2", ".hbin": "<f2"}
_CHECKED_ROWS = 16


def recognizes(path: Path, head: bytes) -> bool:
    return path.suffix.lower() in _PREFIXED | _HEADED and bool(head)


def open_file(path: Path, request: Request) -> Matrix:
    name, ending, size = quoted(path), path.suffix.lower(), path.stat().st_size
    request.require_no_key(name)
    dtype = np.dtype((_PREFIXED | _HEADED)[ending])
    with path.open("rb") as file:
        first, second = struct.unpack("<II", file.read(8).ljust(8, b"\0"))
        if ending in _HEADED:
            if size == 8 + first * second * dtype.itemsize:
                return open_stretch(path, name, (first, second), dtype, 8)
            if request.shape and -1 not in request.shape:
                return headerless.open_file(path, request)
            raise InputError(
                f"{name} has {size:,} bytes, but its header says {format_shape((first, second))} {dtype}: "
                "copy it again, or if it was cut on purpose, give its shape and type with an offset of 8"
            )
        row_bytes = 4 + first * dtype.itemsize
        rows, rest = divmod(size, row_bytes)
        for row in np.linspace(0, rows - 1, min(rows, _CHECKED_ROWS)).astype(int).tolist():
            file.seek(row * row_bytes)
            rest = rest or int.from_bytes(file.read(4), "little") - first
    if rest:
        raise InputError(
            f"{name} is truncated, or its rows are not all {first:,} long: copy or write it again"
        )
    return open_strided(path, name, (rows, first), (row_bytes // dtype.itemsize, 1), dtype, 4)
