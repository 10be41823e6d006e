"""NumPy's .npy format."""

import io
import json
import math
import struct
import tokenize
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from blockmm.errors import InputError, log, quoted, storage_errors
from blockmm.formats.files import open_stretch
from blockmm.formats.request import Request, require_short_index
from blockmm.matrix.labels import decoded
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import DType
from blockmm.util.quiet import ignoring_warnings

MAGIC = b"\x93NUMPY"
# A result's labels follow its values, where NumPy does not look: this and an outline, and then JSON.
LABELS_MARK = b"blockmm labels "
_LONGEST_HEADER = 10_000


class Header(NamedTuple):
    shape: tuple[int, ...]
    order: str
    dtype: DType
    length: int

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith(MAGIC)


def read_header(file: IO[bytes], name: str) -> Header:
    head = file.read(12 + _LONGEST_HEADER)
    prefix = head[:12].ljust(12, b"\0")
    version = prefix[6]
    if not prefix.startswith(MAGIC) or version not in (1, 2, 3):
        raise InputError(f"{name} is not a .npy file of version 1, 2 or 3")
    (length,) = struct.unpack_from("<H" if version == 1 else "<I", prefix, 8)
    require_short_index(name, length, _LONGEST_HEADER)
    text = io.BytesIO(head[8:])
    # Version 3 differs from 2 only in the encoding of field names, which a matrix does not have.
    parse = npy_format.read_array_header_1_0 if version == 1 else npy_format.read_array_header_2_0
    try:
        with ignoring_warnings():
            shape, fortran_order, dtype = parse(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise InputError(f"{name} has a damaged or truncated .npy header; write it again") from error
    if any(side < 0 or isinstance(side, bool) for side in shape):
        raise InputError(f"{name} has a damaged .npy header: its shape is {shape}")
    return Header(shape, "F" if fortran_order else "C", dtype, 8 + text.tell())


def open_file(path: Path, request: Request) -> Matrix:
    name = quoted(path)
    request.require_no_key(name)
    with path.open("rb") as file:
        header = read_header(file, name)
        dtype = request.type_of(header.dtype)
        matrix = open_stretch(path, name, header.shape, dtype, header.length, header.order)
        file.seek(header.length + header.data_bytes)
        after = file.readline(_LONGEST_HEADER)
        start = file.tell()
    if after.startswith(MAGIC):
        log.warning(
            "%s holds further arrays after its first, which alone is read: save each to a file of its own",
            name,
        )
    if not after.startswith(LABELS_MARK):
        return matrix
    note = json.loads(after.removeprefix(LABELS_MARK))
    sides = decoded(note["sides"], partial(_rest_of, path.absolute(), start))
    return matrix.labelled(*(labels for labels, is_kept in zip(sides, note["kept"], strict=True) if is_kept))


def _rest_of(path: Path, start: int) -> bytes:
    with storage_errors(f"read {quoted(path)}"):
        return np.fromfile(path, np.uint8, offset=start).tobytes()
