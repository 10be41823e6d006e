"""Give the public functions what they share: help for their options, and a hint for a misspelt keyword."""

import difflib
import inspect
import os
import re
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from blockmm.options import options_of

Location = str | os.PathLike[str]
P = ParamSpec("P")
R = TypeVar("R")

# NumPy's style puts "Other Parameters" before these sections.
_LATER_SECTION = re.compile(r"^(?=(?:Raises|Examples)\n-+$)", re.MULTILINE)
_HELP_WIDTH = 106  # as wide as the text of a docstring in the source


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Add its options' help to a function's docstring, and suggest a keyword in place of a misspelt one."""
    name = function.__name__
    parameters = inspect.signature(function).parameters

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if unknown := [keyword for keyword in keywords if keyword not in parameters]:
            similar = difflib.get_close_matches(unknown[0], parameters, n=1)
            hint = f". Did you mean {similar[0]!r}?" if similar else ""
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}{hint}")
        return function(*arguments, **keywords)

    call.__doc__ = _with_options(inspect.getdoc(function) or "", name)
    return call


def _with_options(docstring: str, function_name: str) -> str:
    """Insert the function's options into its docstring, as the NumPy-style section "Other Parameters"."""
    lines = ["Other Parameters", "----------------"]
    for name, declared in options_of(function_name).items():
        lines.append(name)
        text = f"{declared.help} {declared.python_help}"
        lines += textwrap.wrap(text, _HELP_WIDTH, initial_indent="    ", subsequent_indent="    ")
    earlier, *later = _LATER_SECTION.split(docstring, maxsplit=1)
    return "".join([earlier, "\n".join(lines), "\n\n", *later])
