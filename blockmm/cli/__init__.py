"""Provide the `blockmm` command."""

import atexit
import gc
import io
import sys

from blockmm.cli.commands import app


def main() -> None:
    # Collecting garbage at exit would walk all of torch, for most of a second. Our files are closed by then.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal's encoding has "×".
    app(prog_name="blockmm")
