"""Open a variable in a .mat file of versions 5 to 7. Version 7.3 is HDF5, and is opened by `hdf5`.

After its header, the file is a sequence of elements, one for each variable, and each may be compressed. An
element is itself a sequence of fields: flags, shape, name and values. A tag before each gives its type and
length. The format is parsed here because SciPy cannot tell a variable's type without loading it, and needs
several times its size to load it.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from blockmm.errors import DamagedFileError, InputError, quoted
from blockmm.formats.files import open_raw
from blockmm.formats.loaded import MAX_DEFLATE_RATIO, LoadedSource, fill_from_stream
from blockmm.formats.request import MAX_INDEX_BYTES, Request, member_name, require_short_index, sparse_refusal
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, DType

_HEADER_BYTES = 128
# The last four bytes of the header are a version and a mark of the byte order.
_BYTE_ORDERS = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}
# The format's codes for the types of elements, and for the classes of arrays.
_MATRIX_ELEMENT = 14
_COMPRESSED_ELEMENT = 15
_STRUCT_CLASS = 2
_SPARSE_CLASS = 5
_MAX_STRUCT_DEPTH = 16
_COMPLEX_FLAG = 0x800
_MAX_FIELD_BYTES = 4096
# The NumPy type for the code of each class, from double to uint64.
_NUMERIC_CLASSES = {
    6: "f8",
    7: "f4",
    8: "i1",
    9: "u1",
    10: "i2",
    11: "u2",
    12: "i4",
    13: "u4",
    14: "i8",
    15: "u8",
}
# Whatever its class, MATLAB stores a matrix in the narrowest of these that holds its values.
_STORED_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}


class _Variable(NamedTuple):
    """A numeric array in the file, at the top level or inside a struct."""

    start: int  # the file position of its top-level element
    key: str  # such as "x", or "settings/x" inside a struct
    shape: tuple[int, ...]
    dtype: DType | None  # None if it is sparse


class _Element:
    """Reads one top-level element from its start onwards, and decompresses it if need be."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        file.seek(_HEADER_BYTES - 4)
        self.order = _BYTE_ORDERS[file.read(4)]
        file.seek(start)
        self.kind, length = struct.unpack(f"{self.order}II", file.read(8))
        self.end = start + 8 + length
        self.is_compressed = self.kind == _COMPRESSED_ELEMENT
        self.max_content_bytes = length * (MAX_DEFLATE_RATIO if self.is_compressed else 1)
        self._file = file
        self._start = start
        self._inflater = zlib.decompressobj()
        self._position = 0  # within the decompressed content
        if self.is_compressed:
            # The compressed data holds an ordinary element, with a tag of its own.
            self.kind, _ = struct.unpack(f"{self.order}II", self.read(8))

    def read(self, count: int) -> bytes:
        """Return the next `count` bytes of the content, or fewer at its end."""
        self._position += count
        if not self.is_compressed:
            return self._read_stored(count)
        data = b""
        while len(data) < count and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._read_stored(1 << 16)
            inflated = self._inflater.decompress(packed, count - len(data))
            data += inflated
            if not packed and not inflated:
                break
        return data

    def _read_stored(self, count: int) -> bytes:
        """Read bytes as they are in the file, but not past the element's end."""
        return self._file.read(min(count, self.end - self._file.tell()))

    def _read_tag(self) -> tuple[int, int, int]:
        """Return the next field's type, its length, and the length of the padding after it."""
        (word,) = struct.unpack(f"{self.order}I", self.read(4))
        # A field of up to four bytes has a short tag, with its length in the upper half of the first word.
        if length := word >> 16:
            return word & 0xFFFF, length, -length % 4
        (length,) = struct.unpack(f"{self.order}I", self.read(4))
        return word, length, -length % 8

    def _read_field(self, name: str, max_bytes: int = _MAX_FIELD_BYTES) -> bytes:
        """Return the next field's bytes, unless there are implausibly many. `name` is for the message."""
        _, length, padding = self._read_tag()
        require_short_index(name, length, max_bytes)
        return self.read(length + padding)[:length]

    def _skip_to(self, position: int) -> None:
        """Move forwards to a position in the content."""
        # A compressed element's positions also count the 8 bytes of its inner tag.
        if not self._position <= position <= self.max_content_bytes + 8:
            raise EOFError("a field lies beyond its struct")
        if not self.is_compressed:
            self._file.seek(position - self._position, io.SEEK_CUR)
            self._position = position
        while self._position < position:
            if not self.read(min(position - self._position, 1 << 20)):
                raise EOFError("a struct ends early")

    def variables(self, name: str, member_path: tuple[str, ...] = ()) -> Iterator[_Variable]:
        """Yield the element's numeric array, or those within its struct.

        When a variable is yielded, the element has been read up to that variable's values. `name` is for
        messages, and `member_path` is the path of names to the member of a struct that is about to be read.
        """
        if self.kind != _MATRIX_ELEMENT:
            return
        (flags,) = struct.unpack_from(f"{self.order}I", self._read_field(name))
        array_class = flags & 0xFF
        if array_class not in (*_NUMERIC_CLASSES, _STRUCT_CLASS, _SPARSE_CLASS):
            return
        shape = tuple(np.frombuffer(self._read_field(name), f"{self.order}u4").tolist())
        own_name = self._read_field(name).decode("latin-1")  # empty for a member of a struct
        path = member_path or (own_name,)
        if array_class == _SPARSE_CLASS:
            yield _Variable(self._start, "/".join(path), shape, dtype=None)
        elif array_class in _NUMERIC_CLASSES:
            dtype = np.dtype(_NUMERIC_CLASSES[array_class])
            if flags & _COMPLEX_FLAG:
                dtype = np.result_type(dtype, np.complex64)
            yield _Variable(self._start, "/".join(path), shape, dtype)
        elif math.prod(shape) == 1 and len(path) < _MAX_STRUCT_DEPTH:  # an array of structs is passed over
            yield from self._struct_variables(name, path)

    def _struct_variables(self, name: str, path: tuple[str, ...]) -> Iterator[_Variable]:
        """Yield the variables in a struct, which lists its members' padded names and then the members."""
        (name_length,) = struct.unpack(f"{self.order}I", self._read_field(name))
        member_names = self._read_field(name, MAX_INDEX_BYTES)
        next_member = self._position
        for offset in range(0, len(member_names), max(1, name_length)):
            self._skip_to(next_member)
            _, member_bytes, _ = self._read_tag()
            next_member = self._position + member_bytes
            member = member_names[offset : offset + name_length].partition(b"\0")[0].decode("latin-1")
            if member_bytes:
                yield from self.variables(name, (*path, member))

    def seek_variable(self, key: str, name: str) -> None:
        """Read up to the values of the variable `key`."""
        next(variable for variable in self.variables(name) if variable.key == key)

    def read_values_tag(self, entries: int, name: str) -> tuple[DType, int]:
        """Read the tag of the real or the imaginary values, and return their stored type and padding."""
        kind, length, padding = self._read_tag()
        stored = np.dtype(self.order + _STORED_TYPES[kind]) if kind in _STORED_TYPES else None
        if stored is None or length != entries * stored.itemsize or length > self.max_content_bytes:
            raise InputError(f"{name} is damaged: its data does not match its shape; save it again")
        return stored, padding


class LoadedVariable(LoadedSource):
    """A variable that must be loaded whole, since it is compressed, complex or stored in a narrower type."""

    remedy = "save it again in MATLAB with save(FILE, NAME, '-v7.3')"

    def __init__(self, path: Path, name: str, shape: tuple[int, int], dtype: DType, variable: _Variable):
        super().__init__(path, variable.key, name, shape, dtype)
        self._start = variable.start

    def _decode(self, into: Array) -> None:
        with self._path.open("rb") as file:
            element = _Element(file, self._start)
            element.seek_variable(self._key, self.name)
            parts = (into.real, into.imag) if self.dtype.kind == "c" else (into,)
            for part in parts:
                stored, padding = element.read_values_tag(len(part), self.name)
                fill_from_stream(part, stored, element.read)
                element.read(padding)
            # zlib compares its checksum only on reaching the end.
            while element.is_compressed and element.read(1 << 20):
                pass


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith(b"MATLAB") and head[_HEADER_BYTES - 4 : _HEADER_BYTES] in _BYTE_ORDERS


def open_file(path: Path, request: Request) -> Matrix:
    """Open the requested variable: in place if it is stored plainly, or else to be loaded whole."""
    with path.open("rb") as file:
        variables = {variable.key: variable for variable in _variables_in_file(file, quoted(path))}
        shapes = {key: _listed_shape(variable) for key, variable in variables.items()}
        variable = variables[request.choose(quoted(path), shapes)]
        name = member_name(quoted(path), variable.key)
        dtype = variable.dtype
        if dtype is None:
            raise sparse_refusal(name)
        element = _Element(file, variable.start)
        element.seek_variable(variable.key, name)
        stored, _ = element.read_values_tag(math.prod(variable.shape), name)
        if not element.is_compressed and stored.newbyteorder("=") == dtype:
            return open_raw(path, name, variable.shape, stored, file.tell(), "F")
    return stored_array(
        name, variable.shape, "F", lambda sides: LoadedVariable(path, name, sides, dtype, variable)
    )


def _listed_shape(variable: _Variable) -> tuple[int, ...]:
    """List a struct's 1 × n members as vectors. They are mostly settings, and should not rival a matrix."""
    is_in_struct = "/" in variable.key
    is_vector = sum(side > 1 for side in variable.shape) == 1
    return (max(variable.shape),) if is_in_struct and is_vector else variable.shape


def _variables_in_file(file: IO[bytes], name: str) -> Iterator[_Variable]:
    """Yield the named numeric and sparse arrays of every element. `name` is the file's, for messages."""
    size = file.seek(0, io.SEEK_END)
    start = _HEADER_BYTES
    while start < size:
        element = _Element(file, start)
        if element.end > size or not element.max_content_bytes:
            raise DamagedFileError(f"{name} is truncated or damaged at byte {start:,}; copy or save it again")
        # The workspace of function handles is stored as a matrix without a name.
        yield from (variable for variable in element.variables(name) if variable.key.partition("/")[0])
        start = element.end
