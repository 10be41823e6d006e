"""Every keyword option, declared once: its default, its parser, its help and the functions that take it.

The signatures in api.py name them, and the command line's flags are made from these declarations.
"""

import numbers
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockmm.errors import InputError, path_errors, quoted
from blockmm.formats.opening import open_matrix
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import DType, as_dtype, is_bfloat16, native_numeric
from blockmm.util.units import parse_budget

_SLOWEST_STORAGE = 1000

Parser = Callable[[Any, str], Any]  # is given a value and its option's name


class Declaration(NamedTuple):
    heading: str
    placeholder: str  # on the command line; "" for a switch
    help: str
    parse: Parser
    from_text: Callable[[str], object]
    functions: tuple[str, ...]


def _one_of(*choices: object) -> Parser:
    def parse(value: Any, name: str) -> object:
        if not isinstance(value, str | numbers.Real) or value not in choices:
            *others, last = map(repr, choices)
            raise InputError(f"{name} is {value!r}: give {', '.join(others)} or {last}")
        return choices[choices.index(value)]

    return parse


def _switch(value: Any, name: str) -> bool:
    return bool(value)


def _devices(value: Any, name: str) -> tuple[str, ...]:
    if isinstance(value, int):
        raise InputError(
            f"devices={value} could be a count or a card: write '{value}' for that card, or '0-3' for four"
        )
    parts = value if isinstance(value, list | tuple | range) else [value]
    if not parts:
        raise InputError("devices is empty: name some, or leave it out")
    return tuple(device.strip() for part in parts for device in str(part).split(","))


def _rate(value: Any, name: str) -> float:
    with suppress(InputError, OverflowError, ValueError):
        size = value.removesuffix("/s") if isinstance(value, str) else value
        rate = parse_budget(round(size) if isinstance(size, float) else size, name)
        if rate >= _SLOWEST_STORAGE:
            return float(rate)
    raise InputError(
        f"{name} is {value!r:.40}: give the bytes in a second, such as '200MB', and 1 kB or more"
    )


def _sides(value: Any, name: str) -> tuple[int, ...]:
    try:
        sides = tuple(map(operator.index, value))
    except TypeError:
        sides = (0,)
    if any(side < 1 for side in sides) or (name == "tile" and len(sides) != 3):
        meaning = "(rows, depth, columns)" if name == "tile" else "one for each side"
        raise InputError(f"{name} is {value!r}: give positive ints, {meaning}")
    return sides


def _chunks(value: Any, name: str) -> int | tuple[int, ...]:
    return _sides([value], name)[0] if isinstance(value, numbers.Integral) else _sides(value, name)


def parse_dtype(value: Any, name: str = "dtype") -> DType:
    dtype = native_numeric(as_dtype(value), name)
    if is_bfloat16(dtype) or dtype.kind == "b":
        raise InputError(
            f"a result cannot be {dtype}: ask for an integer, float or complex type that NumPy has"
        )
    return dtype


def _factor(value: Any, name: str) -> complex:
    """As the plainest Python number that equals it."""
    number = complex(np.nan)
    with suppress(OverflowError):
        number = complex(value) if isinstance(value, numbers.Number | np.bool_) else number  # type: ignore[arg-type]
    if not np.isfinite(number):
        raise InputError(f"{name} is {value!r:.40}: give a finite number")
    if number.imag:
        return number
    return int(value.real) if number.real.is_integer() and abs(number.real) < 2**63 else number.real


def _trace(value: Any, name: str) -> Path | None:
    if not value:
        return None
    with path_errors(value, "trace"):
        trace = Path(value).expanduser().resolve()
        if trace.is_dir() or not trace.parent.is_dir():
            raise InputError(
                f"the trace cannot be written to {quoted(trace)}: name a file in a folder that exists"
            )
        if trace.is_file() and trace.stat().st_size:
            with trace.open("rb") as file:
                if not file.read(16).startswith(b'{"traceEvents"'):
                    raise InputError(
                        f"the trace would replace {quoted(trace)}, which is not a trace: choose another name"
                    )
    return trace


def ints_from_text(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.split(r"[,x×]", text.strip("() ,")))


def _chunks_from_text(text: str) -> int | tuple[int, ...]:
    sides = ints_from_text(text)
    return sides[0] if len(sides) == 1 else sides


def _number_from_text(text: str) -> complex:
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else complex(text)


_DENSE, _SELECTING = ("matmul", "plan", "chain"), ("topk", "threshold")
_RUNS = (*_DENSE, *_SELECTING)
_STORING = (*_RUNS, "svd")
_COMPUTING = (*_STORING, "operator")
_PAIRS, _SCALED = ("matmul", "plan", "verify", *_SELECTING), (*_DENSE, "verify")


def _under(heading: str) -> Callable[..., Any]:
    def declare(
        default: object,
        placeholder: str,
        help: str,
        parse: Parser = lambda value, name: value,
        from_text: Callable[[str], object] = str,
        of: tuple[str, ...] = _RUNS,
    ) -> Any:
        return field(
            default=default, metadata={"": Declaration(heading, placeholder, help, parse, from_text, of)}
        )

    return declare


_resource, _number, _result, _output = map(_under, ("Resources", "Numbers", "Result", "Output"))


@dataclass(frozen=True)
class Options:
    devices: tuple[str, ...] | None = _resource(
        None,
        "LIST",
        "cpu, all, 0,3, 0-9 or UUIDs. Default: the idle GPUs, or else the CPU.",
        _devices,
        of=_COMPUTING,
    )
    device_memory: int | float | None = _resource(
        None,
        "SIZE",
        "For each lane: 8GB, 512MiB, or a share of the card such as 0.3.",
        parse_budget,
        of=_COMPUTING,
    )
    host_memory: int | float | None = _resource(
        None,
        "SIZE",
        "For all of blockmm's buffers in RAM. Default: 60% of what is free.",
        parse_budget,
        of=(*_COMPUTING, "verify"),
    )
    storage_rate: float | None = _resource(
        None,
        "SIZE",
        "What the storage reads or writes in a second, such as 200MB. Default: measured.",
        _rate,
        of=_COMPUTING,
    )
    tile: tuple[int, int, int] | None = _resource(
        None, "ROWS,DEPTH,COLUMNS", "Force a tiling.", _sides, ints_from_text
    )
    client: Any = _resource(
        None, "ADDRESS", "Run on the Dask cluster with this client or scheduler.", of=_STORING
    )

    transpose_a: bool = _number(False, "", "Use A's transpose.", _switch, of=_PAIRS)
    transpose_b: bool = _number(False, "", "Use B's transpose.", _switch, of=_PAIRS)
    precision: str = _number(
        "full",
        "MODE",
        "full (the default), tf32, bf16, fp16, or fp64-emulated for float64 from int8 units.",
        _one_of("full", "tf32", "bf16", "fp16", "fp64-emulated"),
        of=(*_COMPUTING, "verify"),
    )
    strassen: int = _number(
        0, "LEVELS", "0 (the default), 1 or 2 levels of Strassen.", _one_of(0, 1, 2), int, (*_RUNS, "verify")
    )
    dtype: DType | None = _number(None, "TYPE", "The result's type.", parse_dtype, of=_STORING)
    metric: str = _number(
        "dot",
        "NAME",
        "dot (the default), cosine, correlation or euclidean.",
        _one_of("dot", "cosine", "correlation", "euclidean"),
        of=_PAIRS,
    )
    alpha: complex = _number(1, "NUMBER", "Scale the product.", _factor, _number_from_text, _SCALED)
    beta: complex = _number(1, "NUMBER", "Scale the addend.", _factor, _number_from_text, _SCALED)
    addend: Matrix | None = _number(
        None, "MATRIX", "Add this matrix to the product.", lambda value, name: open_matrix(value), of=_SCALED
    )

    chunks: int | tuple[int, ...] | None = _result(
        None, "ROWS,COLUMNS", "Chunks of a zarr result.", _chunks, _chunks_from_text, _DENSE
    )
    compressor: Any = _result(None, "NAME", "zstd, blosc, gzip or a zarr codec. Default: none.", of=_STORING)
    zarr_format: int = _result(3, "2|3", "Default: 3.", _one_of(2, 3), int, _STORING)
    overwrite: bool = _result(
        False, "", "Replace an existing array, once the new one is complete.", _switch, of=_STORING
    )
    verify: bool = _result(False, "", "Check the result against the inputs before publishing it.", _switch)
    trace: Path | None = _result(None, "FILE", "Write a timeline that Perfetto opens.", _trace)
    progress: bool | Callable[[Any], object] | None = _output(
        None, "", "Show progress on stderr.", of=_STORING
    )

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Options":
        """From those of a call's arguments that are options. None stands for the default."""
        given = {name: value for name in DECLARATIONS if (value := arguments.get(name)) is not None}
        return cls(**{name: DECLARATIONS[name].parse(value, name) for name, value in given.items()})


DECLARATIONS: dict[str, Declaration] = {option.name: option.metadata[""] for option in fields(Options)}


def options_of(function: str) -> dict[str, Declaration]:
    return {name: declared for name, declared in DECLARATIONS.items() if function in declared.functions}
