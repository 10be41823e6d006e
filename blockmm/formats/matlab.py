"""MATLAB's format before v7.3, which is HDF5.

SciPy cannot tell a variable's type without loading it, and loads it at several times its size.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.formats.files import open_stretch
from blockmm.formats.loaded import GREATEST_DEFLATE_RATIO, LoadedSource, fill
from blockmm.formats.request import LONGEST_INDEX, Request, member_name, require_short_index, sparse_refusal
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, DType

_HEADER_BYTES = 128
_BYTE_ORDERS = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}
_MATRIX, _COMPRESSED = 14, 15
_STRUCT_CLASS, _SPARSE_CLASS = 2, 5
_DEEPEST_STRUCT = 16
_COMPLEX_FLAG = 0x800
_LONGEST_FIELD = 4096
_CLASSES = {6: "f8", 7: "f4", 8: "i1", 9: "u1", 10: "i2", 11: "u2", 12: "i4", 13: "u4", 14: "i8", 15: "u8"}
# Whatever its class, MATLAB stores a matrix in the narrowest of these that holds its values.
_STORED = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}


class _Variable(NamedTuple):
    start: int
    key: str
    shape: tuple[int, ...]
    dtype: DType | None  # None if it is sparse


class _Element:
    """The content of one top-level element as a stream, inflated if need be."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        file.seek(_HEADER_BYTES - 4)
        self.order = _BYTE_ORDERS[file.read(4)]
        file.seek(start)
        self.kind, length = struct.unpack(f"{self.order}II", file.read(8))
        self.end = start + 8 + length
        self.is_compressed = self.kind == _COMPRESSED
        self.room = length * (GREATEST_DEFLATE_RATIO if self.is_compressed else 1)
        self._file = file
        self._inflater, self._position = zlib.decompressobj(), 0
        if self.is_compressed:
            self.kind, _ = struct.unpack(f"{self.order}II", self.read(8))

    def read(self, count: int) -> bytes:
        self._position += count
        if not self.is_compressed:
            return self._read_stored(count)
        data = b""
        while len(data) < count and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._read_stored(1 << 16)
            data += (inflated := self._inflater.decompress(packed, count - len(data)))
            if not packed and not inflated:
                break
        return data

    def _read_stored(self, count: int) -> bytes:
        return self._file.read(min(count, self.end - self._file.tell()))

    def tag(self) -> tuple[int, int, int]:
        """The next field's type, length and padding. One of up to four bytes has a short tag."""
        (word,) = struct.unpack(f"{self.order}I", self.read(4))
        if length := word >> 16:
            return word & 0xFFFF, length, -length % 4
        (length,) = struct.unpack(f"{self.order}I", self.read(4))
        return word, length, -length % 8

    def field(self, name: str, longest: int = _LONGEST_FIELD) -> bytes:
        _, length, padding = self.tag()
        require_short_index(name, length, longest)
        return self.read(length + padding)[:length]

    def _skip_to(self, position: int) -> None:
        if not self._position <= position <= self.room + 8:
            raise EOFError("a field lies beyond its struct")
        if not self.is_compressed:
            self._file.seek(position - self._position, io.SEEK_CUR)
            self._position = position
        while self._position < position:
            if not self.read(min(position - self._position, 1 << 20)):
                raise EOFError("a struct ends early")

    def variables(self, start: int, name: str, path: tuple[str, ...] = ()) -> Iterator[_Variable]:
        """Its numeric array, or those within its struct. Each is given once it is read up to its values."""
        if self.kind != _MATRIX:
            return
        (flags,) = struct.unpack_from(f"{self.order}I", self.field(name))
        kind = flags & 0xFF
        if kind not in (*_CLASSES, _STRUCT_CLASS, _SPARSE_CLASS):
            return
        shape = tuple(np.frombuffer(self.field(name), f"{self.order}u4").tolist())
        own_name = self.field(name).decode("latin-1")
        path = path or (own_name,)
        if kind != _STRUCT_CLASS:
            dtype = np.dtype(_CLASSES[kind]) if kind in _CLASSES else None
            if dtype is not None and flags & _COMPLEX_FLAG:
                dtype = np.result_type(dtype, np.complex64)
            yield _Variable(start, "/".join(path), shape, dtype)
        elif math.prod(shape) == 1 and len(path) < _DEEPEST_STRUCT:
            (length,) = struct.unpack(f"{self.order}I", self.field(name))
            names, end = self.field(name, LONGEST_INDEX), self._position
            for offset in range(0, len(names), max(1, length)):
                self._skip_to(end)
                _, size, _ = self.tag()
                end, field = self._position + size, names[offset : offset + length].partition(b"\0")[0]
                if size:
                    yield from self.variables(start, name, (*path, field.decode("latin-1")))

    def find(self, start: int, name: str, key: str) -> None:
        """Read up to that variable's values."""
        next(variable for variable in self.variables(start, name) if variable.key == key)

    def values(self, entries: int, name: str) -> tuple[DType, int]:
        """Read up to the real or the imaginary values. Returns their stored type, and the padding after."""
        kind, length, padding = self.tag()
        stored = np.dtype(self.order + _STORED[kind]) if kind in _STORED else None
        if stored is None or length != entries * stored.itemsize or length > self.room:
            raise InputError(f"{name} is damaged: its data does not match its shape; save it again")
        return stored, padding


class LoadedVariable(LoadedSource):
    remedy = "save it again in MATLAB with save(FILE, NAME, '-v7.3')"

    def __init__(self, path: Path, name: str, shape: tuple[int, int], dtype: DType, variable: _Variable):
        super().__init__(path, variable.key, name, shape, dtype)
        self._start = variable.start

    def _decode(self, into: Array) -> None:
        with self._path.open("rb") as file:
            element = _Element(file, self._start)
            element.find(self._start, self.name, self._key)
            for part in (into.real, into.imag) if self.dtype.kind == "c" else (into,):
                stored, padding = element.values(len(part), self.name)
                fill(part, stored, element.read)
                element.read(padding)
            # zlib compares its checksum only on reaching the end.
            while element.is_compressed and element.read(1 << 20):
                pass


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith(b"MATLAB") and head[_HEADER_BYTES - 4 : _HEADER_BYTES] in _BYTE_ORDERS


def open_file(path: Path, request: Request) -> Matrix:
    with path.open("rb") as file:
        variables = {variable.key: variable for variable in _variables(file, quoted(path))}
        shapes = {key: variable.shape for key, variable in variables.items()}
        # A struct's vectors are settings, and no rivals of a matrix.
        shapes = {
            key: (max(shape),) if "/" in key and sum(side > 1 for side in shape) == 1 else shape
            for key, shape in shapes.items()
        }
        variable = variables[request.choose(quoted(path), shapes)]
        name, dtype = member_name(quoted(path), variable.key), variable.dtype
        if dtype is None:
            raise sparse_refusal(name)
        element = _Element(file, variable.start)
        element.find(variable.start, name, variable.key)
        stored, _ = element.values(math.prod(variable.shape), name)
        if not element.is_compressed and stored.newbyteorder("=") == dtype:
            return open_stretch(path, name, variable.shape, stored, file.tell(), "F")
    return Matrix.stored(
        name, variable.shape, "F", lambda sides: LoadedVariable(path, name, sides, dtype, variable)
    )


def _variables(file: IO[bytes], name: str) -> Iterator[_Variable]:
    start, size = _HEADER_BYTES, file.seek(0, io.SEEK_END)
    while start < size:
        element = _Element(file, start)
        if element.end > size or not element.room:
            raise InputError(f"{name} is truncated or damaged at byte {start:,}; copy or save it again")
        # The workspace of function handles is stored as a matrix without a name.
        yield from (variable for variable in element.variables(start, name) if variable.key.partition("/")[0])
        start = element.end
