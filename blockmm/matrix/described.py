"""Let a job be planned before its files exist, from descriptions such as "70711x70711:float32"."""

import re
from collections.abc import Hashable
from pathlib import Path

from blockmm.errors import InputError, quoted
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, as_dtype, native_numeric
from blockmm.util.geometry import Box

_DESCRIPTION = re.compile(r"(?P<rows>\d{1,99})[x×](?P<columns>\d{1,99})(?::(?P<dtype>\w+))?")
_MAX_SIDE = 10**15  # an arbitrary limit, far beyond any real matrix


class DescribedSource(Source):
    """A shape and a type with no entries. The planner takes it for a plain file, and reading it fails."""

    layout = StorageLayout("file")

    def __init__(self, name: str, shape: tuple[int, int], dtype: DType) -> None:
        self.name = name
        self.shape = shape
        self.dtype = native_numeric(dtype, name)

    def read(self, box: Box, into: Array) -> None:
        raise InputError(f"{self.name} only describes a matrix: it can be planned with, but not read")

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fingerprint(self) -> None:
        return None


def described(operand: object) -> object:
    """Return a matrix if the operand is a description that names no file, and the operand itself if not."""
    if not isinstance(operand, str):
        return operand
    match = _DESCRIPTION.fullmatch(operand)
    if match is None or Path(operand).exists():
        return operand
    name = quoted(operand)
    shape = int(match["rows"]), int(match["columns"])
    if max(shape) > _MAX_SIDE:
        raise InputError(f"{name} is too large to plan for: a side may be {_MAX_SIDE:,} at most")
    return Matrix(DescribedSource(name, shape, as_dtype(match["dtype"] or "float32")))
