"""The keyword options of the public functions. docs/reference.md describes each."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from blockmm.units import Budget

Location = str | os.PathLike[str]


class RunOptions(TypedDict, total=False):
    """For every operation."""

    devices: str | Sequence[object] | None
    device_memory: Budget | None
    host_memory: Budget | None
    tile: tuple[int, int, int] | None
    precision: str
    strassen: int
    dtype: Any
    compressor: Any
    zarr_format: int
    overwrite: bool
    verify: bool
    progress: bool | Callable[[Any], object] | None
    trace: Location | None
    client: Any


class PairOptions(RunOptions, total=False):
    """For operations on two matrices."""

    transpose_a: bool
    transpose_b: bool
    metric: str


class DenseOptions(RunOptions, total=False):
    """For operations that store the whole product."""

    alpha: complex
    beta: complex
    addend: Any
    chunks: int | tuple[int, ...] | None


class MatmulOptions(PairOptions, DenseOptions, total=False):
    pass


class VerifyOptions(TypedDict, total=False):
    host_memory: Budget | None
    transpose_a: bool
    transpose_b: bool
    metric: str
    alpha: complex
    beta: complex
    addend: Any
    precision: str
    strassen: int


def require_known(options: Any, accepted: type, function: str) -> None:
    for name in options.keys() - accepted.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
