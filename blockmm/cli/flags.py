"""Every flag, declared once, and the decorator that gives a command its share of them."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from blockmm.cli.conduct import conducting
from blockmm.errors import InputError, quoted


def _ints(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.split(r"[,x×]", text.strip("() ,")))


def _number(text: str) -> complex:
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else complex(text)


def _chunks(text: str) -> int | tuple[int, ...]:
    sides = _ints(text)
    return sides[0] if len(sides) == 1 else sides


def _operand_flags(side: str) -> dict[str, tuple[type, str, str]]:
    return {
        f"{side}_shape": (str, "ROWS,COLUMNS", f"Shape of a headerless {side.upper()}; one side may be -1."),
        f"{side}_dtype": (
            str,
            "TYPE",
            f"Type of a headerless {side.upper()}, or bfloat16 for one saved as bytes.",
        ),
        f"{side}_offset": (int, "BYTES", "Where its data begins."),
        f"{side}_order": (str, "C|F", "Whether it is stored by row or by column."),
    }


# By heading and then by option: the type, the placeholder and the help.
_FLAGS: dict[str, dict[str, tuple[type, str, str]]] = {
    "Resources": {
        "devices": (str, "LIST", "cpu, all, 0,3, 0-9 or UUIDs. Default: the idle GPUs, or else the CPU."),
        "device_memory": (str, "SIZE", "For each lane: 8GB, 512MiB, or a share of the card such as 0.3."),
        "host_memory": (str, "SIZE", "For all of blockmm's buffers in RAM. Default: 60% of what is free."),
        "tile": (str, "ROWS,DEPTH,COLUMNS", "Force a tiling."),
        "client": (str, "ADDRESS", "Run on the Dask cluster with this scheduler."),
    },
    "Numbers": {
        "transpose_a": (bool, "", "Use A's transpose."),
        "transpose_b": (bool, "", "Use B's transpose."),
        "precision": (str, "MODE", "full (the default), tf32, bf16 or fp16."),
        "strassen": (int, "LEVELS", "0 (the default), 1 or 2 levels of Strassen's algorithm."),
        "dtype": (str, "TYPE", "The result's type."),
        "metric": (str, "NAME", "dot (the default), cosine or correlation."),
        "alpha": (str, "NUMBER", "Scale the product."),
        "beta": (str, "NUMBER", "Scale the addend."),
        "addend": (str, "MATRIX", "Add this matrix to the product."),
    },
    "Result": {
        "chunks": (str, "ROWS,COLUMNS", "Chunks of a zarr result."),
        "compressor": (str, "NAME", "zstd, blosc or gzip. Default: none."),
        "zarr_format": (int, "2|3", "Default: 3."),
        "overwrite": (bool, "", "Replace an existing array, once the new one is complete."),
        "verify": (bool, "", "Check the result against the inputs before publishing it."),
        "trace": (str, "FILE", "Write a timeline that Perfetto opens."),
    },
    "Headerless inputs": _operand_flags("a") | _operand_flags("b"),
    "Output": {
        "json": (bool, "", "Print figures as JSON on stdout."),
        "progress": (bool, "", "Show progress on stderr."),
        "verbose": (bool, "", "Log which device takes each tile."),
        "debug": (bool, "", "Show the traceback of an error."),
    },
}
_PARSERS: dict[str, Callable[[str], object]] = {
    "tile": _ints,
    "chunks": _chunks,
    "alpha": _number,
    "beta": _number,
    "a_shape": _ints,
    "b_shape": _ints,
}
HEADERLESS = tuple(_FLAGS["Headerless inputs"])


def _parameter(heading: str, name: str, kind: type, placeholder: str, help: str) -> inspect.Parameter:
    flag = "--" + name.replace("_", "-")
    declaration = f"{flag}/--no-progress" if name == "progress" else flag
    option = typer.Option(
        declaration, help=help, metavar=placeholder or None, rich_help_panel=heading, show_default=False
    )
    annotation = Annotated[bool if kind is bool else kind | None, option]  # type: ignore[valid-type]
    default = name == "progress" if kind is bool else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parsed(name: str, value: Any) -> object:
    try:
        return _PARSERS[name](value) if name in _PARSERS else value
    except ValueError as error:
        raise InputError(f"--{name.replace('_', '-')} cannot be {quoted(value)}: see --help") from error


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add flags to a command, whose `**options` then receives those that were given."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = [
            _parameter(heading, name, *declaration)
            for heading, group in _FLAGS.items()
            for name, declaration in group.items()
            if name in (*names, "json", "verbose", "debug")
        ]
        own = [
            p
            for p in inspect.signature(command).parameters.values()
            if p.kind != p.VAR_KEYWORD and p.name != "json"
        ]

        @wraps(command)
        def run(*, verbose: bool, debug: bool, json: bool, **values: Any) -> None:
            with conducting(verbose, debug):
                positional = {parameter.name: values.pop(parameter.name) for parameter in own}
                given = {name: _parsed(name, value) for name, value in values.items() if value is not None}
                command(**positional, json=json, **given)

        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
        return run

    return decorate
