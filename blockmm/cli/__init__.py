"""The command line."""

import atexit
import gc

from blockmm.cli.commands import app


def main() -> None:
    # Python's last collections would walk all of torch, for most of a second, when every file is closed.
    atexit.register(gc.freeze)
    app(prog_name="blockmm")
