"""Declare each keyword option once: its default, its parser, its help and the functions that take it.

The public functions in api/ name these options in their signatures, and call `Options.parse` to check
them. The command line's flags and the functions' docstrings are generated from the same declarations.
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

_MIN_STORAGE_RATE = 1000  # bytes a second

# A parser is given an option's value and its name. It returns the value in its one internal form, or raises
# `InputError`.
Parser = Callable[[Any, str], Any]


class Declaration(NamedTuple):
    """What the public functions and the command line must know of one option."""

    heading: str  # the section of --help that lists it
    placeholder: str  # stands for its value in --help; "" for a switch, which takes no value
    help: str
    parse: Parser
    from_text: Callable[[str], object]  # turns a flag's text into a value for `parse`
    functions: tuple[str, ...]  # the public functions that take it
    python_help: str = ""  # follows `help` in a docstring, for values that a command line cannot give


def accept_as_given(value: Any, name: str) -> Any:
    """Return the value unchecked, for an option that is checked where it is used."""
    return value


def _one_of(*choices: object) -> Parser:
    """Return a parser that accepts only these values."""

    def parse(value: Any, name: str) -> object:
        if not isinstance(value, str | numbers.Real) or value not in choices:
            *others, last = map(repr, choices)
            raise InputError(f"{name} is {value!r}: give {', '.join(others)} or {last}")
        return choices[choices.index(value)]  # so that 2.0 or np.int64(2) becomes 2

    return parse


def _parse_switch(value: Any, name: str) -> bool:
    return bool(value)


def _parse_devices(value: Any, name: str) -> tuple[str, ...]:
    """Split the option into single names. Whether those devices exist is checked when the run starts."""
    if isinstance(value, int):
        raise InputError(
            f"devices={value} could be a count or one GPU: write '{value}' for that GPU, or '0-3' for four"
        )
    parts = value if isinstance(value, list | tuple | range) else [value]
    if not parts:
        raise InputError("devices is empty: name some, or leave it out")
    return tuple(device.strip() for part in parts for device in str(part).split(","))


def _parse_rate(value: Any, name: str) -> float:
    """Return the bytes a second in a number, or in text such as "200MB" or "200MB/s"."""
    with suppress(InputError, OverflowError, ValueError):
        size = value.removesuffix("/s") if isinstance(value, str) else value
        if isinstance(size, float):
            size = round(size)  # `parse_budget` would take a float for a share
        rate = parse_budget(size, name)
        if rate >= _MIN_STORAGE_RATE:
            return float(rate)
    raise InputError(
        f"{name} is {value!r:.40}: give the bytes in a second, such as '200MB', and 1 kB or more"
    )


def _parse_sides(value: Any, name: str) -> tuple[int, ...]:
    """Return the positive lengths of a tile's or a chunk's sides."""
    try:
        sides = tuple(map(operator.index, value))
    except TypeError:
        sides = (0,)  # which is refused below
    if any(side < 1 for side in sides) or (name == "tile" and len(sides) != 3):
        meaning = "(rows, depth, columns)" if name == "tile" else "one for each side"
        raise InputError(f"{name} is {value!r}: give positive ints, {meaning}")
    return sides


def _parse_chunks(value: Any, name: str) -> int | tuple[int, ...]:
    """Return one length for all sides, or a length for each."""
    if isinstance(value, numbers.Integral):
        return _parse_sides([value], name)[0]
    return _parse_sides(value, name)


def parse_dtype(value: Any, name: str = "dtype") -> DType:
    """Return the NumPy type that `value` names, if a result can have it."""
    dtype = native_numeric(as_dtype(value), name)
    if is_bfloat16(dtype) or dtype.kind == "b":
        raise InputError(
            f"a result cannot be {dtype}: ask for an integer, float or complex type that NumPy has"
        )
    return dtype


def _parse_factor(value: Any, name: str) -> complex:
    """Return `alpha` or `beta` as the simplest Python number that equals it: an int, a float or a complex.

    An int is kept within int64, in which exact products are summed.
    """
    number = complex(np.nan)
    if isinstance(value, numbers.Number | np.bool_):
        with suppress(OverflowError):
            number = complex(value)  # type: ignore[arg-type]
    if not np.isfinite(number):
        raise InputError(f"{name} is {value!r:.40}: give a finite number")
    if number.imag:
        return number
    if number.real.is_integer() and abs(number.real) < 2**63:
        return int(value.real)  # from `value`, since a float cannot hold every large integer
    return number.real


def _parse_addend(value: Any, name: str) -> Matrix:
    return open_matrix(value)


def _parse_trace(value: Any, name: str) -> Path | None:
    """Return the trace's absolute path, if it can be written without replacing anything but a trace."""
    if not value:
        return None
    with path_errors(value, "trace"):
        trace = Path(value).expanduser().resolve()
        if trace.is_dir() or not trace.parent.is_dir():
            raise InputError(
                f"the trace cannot be written to {quoted(trace)}: name a file in a folder that exists"
            )
        if trace.is_file() and trace.stat().st_size and not _is_trace(trace):
            raise InputError(
                f"the trace would replace {quoted(trace)}, which is not a trace: choose another name"
            )
    return trace


def _is_trace(path: Path) -> bool:
    """Tell whether a file begins as the traces that blockmm writes do."""
    with path.open("rb") as file:
        return file.read(16).startswith(b'{"traceEvents"')


def ints_from_text(text: str) -> tuple[int, ...]:
    """Return the numbers in text such as "3,4", "3x4" or "(3, 4)"."""
    return tuple(int(part) for part in re.split(r"[,x×]", text.strip("() ,")))


def _chunks_from_text(text: str) -> int | tuple[int, ...]:
    sides = ints_from_text(text)
    return sides[0] if len(sides) == 1 else sides


def _number_from_text(text: str) -> complex:
    """Parse `alpha` or `beta`. Digits alone become an int, since a float would round a large one."""
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else complex(text)


# The groups of public functions that take an option.
_DENSE = ("matmul", "plan", "chain")
_SELECTING = ("topk", "threshold")
_PRODUCTS = (*_DENSE, *_SELECTING)
_STORING = (*_PRODUCTS, "svd")
_COMPUTING = (*_STORING, "operator")
_TWO_OPERANDS = ("matmul", "plan", "verify", *_SELECTING)
_SCALED = (*_DENSE, "verify")


def _option(
    heading: str,
    help: str,
    *,
    functions: tuple[str, ...],
    default: object = None,
    placeholder: str = "",
    parse: Parser = accept_as_given,
    from_text: Callable[[str], object] = str,
    python_help: str = "",
) -> Any:
    """Return a field of `Options` that carries its `Declaration`."""
    declaration = Declaration(heading, placeholder, help, parse, from_text, functions, python_help)
    return field(default=default, metadata={"declaration": declaration})


@dataclass(frozen=True)
class Options:
    """The checked keyword options of one call. Those that its function does not take have their defaults."""

    devices: tuple[str, ...] | None = _option(
        "Resources",
        "Where to run: cpu, all, or GPUs as 0,3 or 0-9 or UUIDs. Default: the idle GPUs, or else the CPU.",
        functions=_COMPUTING,
        placeholder="LIST",
        parse=_parse_devices,
        python_help="Give a string, or a list of names or numbers.",
    )
    device_memory: int | float | None = _option(
        "Resources",
        "The most memory to use on each GPU: 8GB, 512MiB, or a share such as 0.3.",
        functions=_COMPUTING,
        placeholder="SIZE",
        parse=parse_budget,
        python_help="An int is a number of bytes.",
    )
    host_memory: int | float | None = _option(
        "Resources",
        "The most RAM to use for data, such as 32GB. Default: 60% of what is free.",
        functions=(*_COMPUTING, "verify"),
        placeholder="SIZE",
        parse=parse_budget,
        python_help="An int is a number of bytes.",
    )
    storage_rate: float | None = _option(
        "Resources",
        "How much the disk reads or writes in a second, such as 200MB. Default: measured.",
        functions=_COMPUTING,
        placeholder="SIZE",
        parse=_parse_rate,
    )
    tile: tuple[int, int, int] | None = _option(
        "Resources",
        "Compute ROWS × COLUMNS of the result at a time, in sums of DEPTH terms. Default: planned.",
        functions=_PRODUCTS,
        placeholder="ROWS,DEPTH,COLUMNS",
        parse=_parse_sides,
        from_text=ints_from_text,
        python_help="Give a tuple, (rows, depth, columns).",
    )
    client: Any = _option(
        "Resources",
        "Run on the Dask cluster whose scheduler has this address.",
        functions=_STORING,
        placeholder="ADDRESS",
        python_help="A `distributed.Client` is accepted too.",
    )

    transpose_a: bool = _option(
        "Numbers",
        "Use A's transpose.",
        functions=_TWO_OPERANDS,
        default=False,
        parse=_parse_switch,
    )
    transpose_b: bool = _option(
        "Numbers",
        "Use B's transpose.",
        functions=_TWO_OPERANDS,
        default=False,
        parse=_parse_switch,
    )
    precision: str = _option(
        "Numbers",
        "full (the default); tf32, bf16 or fp16, which trade digits for speed; or fp64-emulated.",
        functions=(*_COMPUTING, "verify"),
        default="full",
        placeholder="MODE",
        parse=_one_of("full", "tf32", "bf16", "fp16", "fp64-emulated"),
    )
    strassen: int = _option(
        "Numbers",
        "0 (the default), 1 or 2 levels of Strassen's method, which trades digits for speed.",
        functions=(*_PRODUCTS, "verify"),
        default=0,
        placeholder="LEVELS",
        parse=_one_of(0, 1, 2),
        from_text=int,
    )
    dtype: DType | None = _option(
        "Numbers",
        "The result's type, such as float32. Default: chosen from the inputs' types.",
        functions=_STORING,
        placeholder="TYPE",
        parse=parse_dtype,
    )
    metric: str = _option(
        "Numbers",
        "How rows of A and columns of B are compared: dot (the default), cosine, correlation or euclidean.",
        functions=_TWO_OPERANDS,
        default="dot",
        placeholder="NAME",
        parse=_one_of("dot", "cosine", "correlation", "euclidean"),
    )
    alpha: complex = _option(
        "Numbers",
        "Multiply the product by this number.",
        functions=_SCALED,
        default=1,
        placeholder="NUMBER",
        parse=_parse_factor,
        from_text=_number_from_text,
    )
    beta: complex = _option(
        "Numbers",
        "Multiply the addend by this number.",
        functions=_SCALED,
        default=1,
        placeholder="NUMBER",
        parse=_parse_factor,
        from_text=_number_from_text,
    )
    addend: Matrix | None = _option(
        "Numbers",
        "Add this matrix to the product.",
        functions=_SCALED,
        placeholder="MATRIX",
        parse=_parse_addend,
    )

    chunks: int | tuple[int, ...] | None = _option(
        "Result",
        "The shape of a zarr result's chunks. Default: planned.",
        functions=_DENSE,
        placeholder="ROWS,COLUMNS",
        parse=_parse_chunks,
        from_text=_chunks_from_text,
        python_help="Give an int, or a tuple with one for each side.",
    )
    compressor: Any = _option(
        "Result",
        "Compress a zarr result with zstd, blosc or gzip. Default: none.",
        functions=_STORING,
        placeholder="NAME",
        python_help="A zarr codec is accepted too.",
    )
    zarr_format: int = _option(
        "Result",
        "The version of the zarr format to write. Default: 3.",
        functions=_STORING,
        default=3,
        placeholder="2|3",
        parse=_one_of(2, 3),
        from_text=int,
    )
    overwrite: bool = _option(
        "Result",
        "Replace an existing result, once the new one is complete.",
        functions=_STORING,
        default=False,
        parse=_parse_switch,
    )
    verify: bool = _option(
        "Result",
        "Check the result against the inputs before giving it its final name.",
        functions=_PRODUCTS,
        default=False,
        parse=_parse_switch,
    )
    trace: Path | None = _option(
        "Result",
        "Write a timeline of the run, for the Perfetto trace viewer.",
        functions=_COMPUTING,
        placeholder="FILE",
        parse=_parse_trace,
        python_help="Give the file's path.",
    )
    progress: bool | Callable[[Any], object] | None = _option(
        "Output",
        "Show progress on stderr.",
        functions=_STORING,
        python_help="Give a bool, or a function that is called with an object that has `done` and `total`.",
    )

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Options":
        """Check those of a call's arguments that are options, and ignore the rest. None means the default."""
        given = {name: value for name in DECLARATIONS if (value := arguments.get(name)) is not None}
        return cls(**{name: DECLARATIONS[name].parse(value, name) for name, value in given.items()})


DECLARATIONS: dict[str, Declaration] = {
    option.name: option.metadata["declaration"] for option in fields(Options)
}


def options_of(function: str) -> dict[str, Declaration]:
    """Return the options that the public function of this name takes."""
    return {name: declared for name, declared in DECLARATIONS.items() if function in declared.functions}
