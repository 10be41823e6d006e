"""Build a command's flags from the declarations of its options, and parse their text."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any, Literal

import click

from blockmm.cli.exits import reporting_errors, say
from blockmm.errors import InputError, quoted
from blockmm.options import Declaration, accept_as_given, ints_from_text


def _flag(heading: str, placeholder: str, help: str, from_text: Any = str) -> Declaration:
    """Declare a flag that only the command line has."""
    return Declaration(heading, placeholder, help, accept_as_given, from_text, functions=())


def _means_none(text: str) -> bool:
    """Tell whether a flag's text stands for the keyword's False."""
    return text.lower() in ("none", "false")


def _column_from_text(text: str) -> str | int:
    if _means_none(text):
        return False
    return int(text) if text.isdecimal() else text


def _labels_from_text(text: str) -> list[str] | Literal[False]:
    return False if _means_none(text) else text.split(",")


def _line_from_text(text: str) -> int:
    return False if _means_none(text) else int(text)


def operand_flags(side: str) -> dict[str, Declaration]:
    """Declare the flags that say how to open operand "a" or "b", such as --a-shape."""
    heading = "Inputs"
    name = side.upper()
    return {
        f"{side}_shape": _flag(
            heading,
            "ROWS,COLUMNS",
            f"Shape of a headerless {name}, or of one to flatten; one side may be -1.",
            ints_from_text,
        ),
        f"{side}_dtype": _flag(
            heading, "TYPE", f"Type of a headerless or text {name}, or bfloat16 for one saved as bits."
        ),
        f"{side}_offset": _flag(
            heading, "BYTES", f"The byte at which the values of a headerless {name} begin.", int
        ),
        f"{side}_order": _flag(
            heading, "C|F", f"Whether a headerless {name} is stored by row (C) or column (F)."
        ),
        f"{side}_row_labels": _flag(
            heading,
            "COLUMN|false",
            f"The column that labels the rows of {name}, by name or by number from 0.",
            _column_from_text,
        ),
        f"{side}_column_labels": _flag(
            heading,
            "A,B,...|false",
            f"Labels for the columns of {name}, in place of its own.",
            _labels_from_text,
        ),
        f"{side}_header": _flag(
            heading,
            "LINE|false",
            f"The line of a text file {name} that names the columns, counted from 0.",
            _line_from_text,
        ),
        f"{side}_encoding": _flag(
            heading, "NAME", f"The encoding of a text file {name}, such as cp1252. Default: UTF-8."
        ),
        f"{side}_standardize": _flag(
            heading, "", f"Give each column of {name} mean 0 and variance 1, before any transposing."
        ),
        f"{side}_missing": _flag(
            heading, "NUMBER", f"With --{side}-standardize, count this value, or nan, as the mean.", float
        ),
    }


OPERAND_FLAGS = operand_flags("a") | operand_flags("b")
_HEADINGS = ("Options", "Resources", "Numbers", "Result", "Inputs", "Output")  # in the order of --help
_COMMON_FLAGS = {
    "json": _flag("Output", "", "Print figures as JSON on stdout."),
    "verbose": _flag("Output", "", "Log each piece of work, and which other plans were considered."),
    "debug": _flag("Output", "", "Show the traceback of an error."),
}


class Command(click.Command):
    """A subcommand whose flags come from declarations, and whose errors end in a message and an exit code.

    Besides its arguments, the command's function receives `options`, a dict of the declared flags that were
    given, and `as_json`. A command that `is_quick` does not announce that it is starting.
    """

    def __init__(
        self, *arguments: Any, flags: Mapping[str, Declaration], is_quick: bool, **settings: Any
    ) -> None:
        super().__init__(*arguments, **settings)
        self._flags = {**flags, **_COMMON_FLAGS}
        self._is_quick = is_quick
        self.params.extend(_click_option(name, declared) for name, declared in self._flags.items())

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the flags in --help under their headings."""

        def heading_of(option: click.Option) -> str:
            return self._flags[option.name].heading if option.name in self._flags else "Options"

        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        options.sort(key=lambda option: _HEADINGS.index(heading_of(option)))
        for heading, group in groupby(options, heading_of):
            with formatter.section(heading):
                formatter.write_dl([record for option in group if (record := option.get_help_record(ctx))])

    def invoke(self, ctx: click.Context) -> Any:
        """Gather the declared flags into `options`, and call the command's function."""
        given = {name: ctx.params.pop(name) for name in self._flags}
        verbose = given.pop("verbose")
        debug = given.pop("debug")
        with reporting_errors(verbose, debug):
            ctx.params["as_json"] = given.pop("json")
            ctx.params["options"] = {
                name: self._parse(name, value) for name, value in given.items() if value is not None
            }
            if given.get("progress", True) and not self._is_quick:
                # Importing torch takes seconds, during which the user would otherwise see nothing.
                say(f"blockmm: starting {self.name}")
            return super().invoke(ctx)

    def _parse(self, name: str, value: str | bool) -> object:
        """Convert a flag's text to the type that its keyword takes. A switch is already a bool."""
        if not isinstance(value, str):
            return value
        try:
            return self._flags[name].from_text(value)
        except ValueError as error:
            raise InputError(f"{_flag_name(name)} cannot be {quoted(value)}: see --help") from error


def _click_option(name: str, declared: Declaration) -> click.Option:
    if name == "progress":  # the only switch that is on by default
        return click.Option(["--progress/--no-progress"], help=declared.help, is_flag=True, default=True)
    if not declared.placeholder:
        return click.Option([_flag_name(name)], help=declared.help, is_flag=True, default=False)
    return click.Option([_flag_name(name)], help=declared.help, metavar=declared.placeholder)


def _flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")
