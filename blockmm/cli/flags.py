"""A command's flags, made from the options that its function takes."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import click

from blockmm.cli.exits import reporting_errors, say
from blockmm.errors import InputError, quoted
from blockmm.options import Declaration, ints_from_text


def _flag(heading: str, placeholder: str, help: str, from_text: Any = str) -> Declaration:
    return Declaration(heading, placeholder, help, lambda value, name: value, from_text, ())


def input_flags(side: str) -> dict[str, Declaration]:
    heading, name = "Inputs", side.upper()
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
        f"{side}_offset": _flag(heading, "BYTES", "Where its data begins.", int),
        f"{side}_order": _flag(heading, "C|F", "Whether it is stored by row or by column."),
        f"{side}_standardize": _flag(
            heading, "", f"Centre and scale the columns of {name}, as it is stored."
        ),
        f"{side}_missing": _flag(
            heading, "NUMBER", "With that, count this value, or nan, as the mean.", float
        ),
    }


INPUTS = input_flags("a") | input_flags("b")
_HEADINGS = ("Options", "Resources", "Numbers", "Result", "Inputs", "Output")
_OUTPUT = {
    "json": _flag("Output", "", "Print figures as JSON on stdout."),
    "verbose": _flag("Output", "", "Log which device takes each tile, or which other plans were weighed."),
    "debug": _flag("Output", "", "Show the traceback of an error."),
}


class Command(click.Command):
    """Its function is given `options`, the flags that were set, and `as_json`."""

    def __init__(
        self, *arguments: Any, flags: Mapping[str, Declaration], is_quick: bool, **settings: Any
    ) -> None:
        super().__init__(*arguments, **settings)
        self._flags, self._is_quick = {**flags, **_OUTPUT}, is_quick
        for name, declared in self._flags.items():
            spelling = "--progress/--no-progress" if name == "progress" else _spelt(name)
            kind: Any = {"metavar": declared.placeholder}
            if not declared.placeholder:
                kind = {"is_flag": True, "default": name == "progress"}
            self.params.append(click.Option([spelling], help=declared.help, **kind))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        def heading(option: click.Parameter) -> str:
            return self._flags[option.name].heading if option.name in self._flags else "Options"

        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for title, group in groupby(
            sorted(options, key=lambda each: _HEADINGS.index(heading(each))), heading
        ):
            with formatter.section(title):
                formatter.write_dl([record for option in group if (record := option.get_help_record(ctx))])

    def invoke(self, ctx: click.Context) -> Any:
        given = {name: ctx.params.pop(name) for name in self._flags}
        with reporting_errors(given.pop("verbose"), given.pop("debug")):
            ctx.params["as_json"] = given.pop("json")
            ctx.params["options"] = {
                name: self._parsed(name, text) for name, text in given.items() if text is not None
            }
            if given.get("progress", True) and not self._is_quick:
                say(f"blockmm: starting {self.name}")  # importing torch takes seconds
            return super().invoke(ctx)

    def _parsed(self, name: str, text: Any) -> object:
        try:
            return self._flags[name].from_text(text) if isinstance(text, str) else text
        except ValueError as error:
            raise InputError(f"{_spelt(name)} cannot be {quoted(text)}: see --help") from error


def _spelt(name: str) -> str:
    return "--" + name.replace("_", "-")
