"""Temporary matrices go beside the result: /tmp may be small, in memory, or unseen by other nodes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blockmm.remote import filesystem


def path_beside(out: Path | str, label: str) -> Path | str:
    name = f"{out}.partial-{label}"
    return Path(name) if isinstance(out, Path) else name


def remove(location: Path | str) -> None:
    if isinstance(location, Path):
        shutil.rmtree(location, ignore_errors=True)
    else:
        files, path = filesystem(location)
        with suppress(FileNotFoundError):
            files.rm(path, recursive=True)


@contextmanager
def temporary_beside(out: Path | str, label: str) -> Iterator[Path | str]:
    location = path_beside(out, label)
    try:
        yield location
    finally:
        remove(location)
