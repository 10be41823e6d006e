"""Open NumPy's .npy files, together with any labels that blockmm stored after the values."""

import io
import json
import math
import struct
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from numpy.lib import format as npy_format

from blockmm.errors import DamagedFileError, InputError, log, quoted, storage_errors
from blockmm.formats.files import open_raw
from blockmm.formats.request import Request, require_short_index
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.stored_labels import decode_labels
from blockmm.util.dtypes import DType
from blockmm.util.quiet import ignoring_warnings

MAGIC = b"\x93NUMPY"
# A result's labels follow its values, where NumPy does not look. First comes one line that holds this mark
# and an outline of the labels. The labels themselves fill the rest of the file.
LABELS_MARK = b"blockmm labels "
_MAX_HEADER_BYTES = 10_000
# A file opens with the magic string, two bytes for the version, and two or four for the header's length.
_VERSION_OFFSET = 6
_LENGTH_OFFSET = 8
_MAX_PREFIX_BYTES = 12


class Header(NamedTuple):
    """What a .npy file says about its array."""

    shape: tuple[int, ...]
    order: str  # "C" or "F"
    dtype: DType
    length: int  # the bytes that precede the values

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def recognizes(path: Path, head: bytes) -> bool:
    """Tell whether a file that begins with `head` is a .npy file."""
    return head.startswith(MAGIC)


def read_header(file: IO[bytes], name: str) -> Header:
    """Parse the header at the file's position, which is left somewhere past the header's end."""
    head = file.read(_MAX_PREFIX_BYTES + _MAX_HEADER_BYTES)
    prefix = head[:_MAX_PREFIX_BYTES].ljust(_MAX_PREFIX_BYTES, b"\0")
    version = prefix[_VERSION_OFFSET]
    if not prefix.startswith(MAGIC) or version not in (1, 2, 3):
        raise InputError(f"{name} is not a .npy file of version 1, 2 or 3")
    (length,) = struct.unpack_from("<H" if version == 1 else "<I", prefix, _LENGTH_OFFSET)
    require_short_index(name, length, _MAX_HEADER_BYTES)
    text = io.BytesIO(head[_LENGTH_OFFSET:])
    # Version 3 differs from 2 only in the encoding of field names, which a matrix does not have.
    parse = npy_format.read_array_header_1_0 if version == 1 else npy_format.read_array_header_2_0
    try:
        with ignoring_warnings():  # NumPy warns of headers that Python 2 wrote.
            shape, fortran_order, dtype = parse(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DamagedFileError(f"{name} has a damaged or truncated .npy header; write it again") from error
    if any(side < 0 or isinstance(side, bool) for side in shape):
        raise InputError(f"{name} has a damaged .npy header: its shape is {shape}")
    return Header(shape, "F" if fortran_order else "C", dtype, _LENGTH_OFFSET + text.tell())


def open_file(path: Path, request: Request) -> Matrix:
    """Open the first array of a .npy file."""
    name = quoted(path)
    request.require_no_key(name)
    with path.open("rb") as file:
        header = read_header(file, name)
        dtype = request.type_of(header.dtype)
        matrix = open_raw(path, name, header.shape, dtype, header.length, header.order)
        file.seek(header.length + header.data_bytes)
        next_line = file.readline(_MAX_HEADER_BYTES)
        labels_offset = file.tell()
    if next_line.startswith(MAGIC):
        log.warning(
            "%s holds further arrays after its first, which alone is read: save each to a file of its own",
            name,
        )
    if not next_line.startswith(LABELS_MARK):
        return matrix
    outline = json.loads(next_line.removeprefix(LABELS_MARK))
    sides = decode_labels(outline, partial(_opened_at, path.absolute(), labels_offset))
    # The outline covers a product's rows and columns. "kept" says which are axes here: a vector has one.
    kept = [labels for labels, is_kept in zip(sides, outline["kept"], strict=True) if is_kept]
    return replace(matrix.labelled(*kept), nan_is_missing=outline.get("nan_is_missing", False))


@contextmanager
def _opened_at(path: Path, offset: int) -> Iterator[IO[bytes]]:
    with storage_errors(f"read {quoted(path)}"), path.open("rb") as file:
        file.seek(offset)
        yield file
