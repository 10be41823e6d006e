"""Provide the `blockmm` command."""

import atexit
import gc

from blockmm.cli.commands import app


def main() -> None:
    # Collecting garbage at exit would walk all of torch, for most of a second. Our files are closed by then.
    atexit.register(gc.freeze)
    app(prog_name="blockmm")
