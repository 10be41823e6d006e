"""The command line."""

from blockmm.cli.commands import app


def main() -> None:
    app(prog_name="blockmm")
