"""A file that does not exist yet, such as "70711x70711:float32", to plan with."""

import re
from collections.abc import Hashable
from pathlib import Path

from blockmm.errors import InputError, quoted
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType, as_dtype, native_numeric
from blockmm.util.geometry import Box

_LONGEST_SIDE = 10**15


class DescribedSource(Source):
    layout = StorageLayout("file")

    def __init__(self, name: str, shape: tuple[int, int], dtype: DType) -> None:
        self.name, self.shape, self.dtype = name, shape, native_numeric(dtype, name)

    def read(self, box: Box, into: Array) -> None:
        raise InputError(f"{self.name} only describes a matrix: it can be planned with, but not read")

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fingerprint(self) -> None:
        return None


def described(operand: object) -> object:
    """A matrix for a description that names no file; anything else as it is."""
    match = (
        re.fullmatch(r"(\d{1,99})[x×](\d{1,99})(?::(\w+))?", operand) if isinstance(operand, str) else None
    )
    if match is None or Path(match[0]).exists():
        return operand
    if max(int(match[1]), int(match[2])) > _LONGEST_SIDE:
        raise InputError(
            f"{quoted(match[0])} is too large to plan for: a side may be {_LONGEST_SIDE:,} at most"
        )
    return Matrix(
        DescribedSource(quoted(match[0]), (int(match[1]), int(match[2])), as_dtype(match[3] or "float32"))
    )
