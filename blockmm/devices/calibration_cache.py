"""Keep what has been measured of the hardware in one file, so that later processes need not measure it again.

The file maps the name of each part (a processor, a GPU or a disk) to its facts. It is only a cache, so one
that is damaged or cannot be written never fails a run.
"""

import json
import os
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from blockmm.errors import log, quoted

Facts = dict[str, Any]  # numbers by name, except that a name that ends in "library" has a string

_MAX_PARTS = 256  # beyond this, those that were measured longest ago are dropped
_MAX_FIGURE = 1e20  # far above any rate, and any date in seconds
_write_lock = threading.Lock()


@cache
def _path_in(folder: str | None) -> Path:
    """Return the cache's file in `folder`, or in the user's cache folder if that is None."""
    return Path(folder or platformdirs.user_cache_dir("blockmm"), "hardware.json")


def _path() -> Path:
    return _path_in(os.environ.get("BLOCKMM_CACHE_DIR"))


def _read(path: Path) -> dict[str, Facts]:
    """Return the file's facts by part, or none if it cannot be read. Raises `ValueError` if it is damaged."""
    try:
        parts = json.loads(path.read_bytes())
    except OSError:
        return {}
    if not isinstance(parts, dict) or not all(isinstance(facts, dict) for facts in parts.values()):
        raise ValueError("it is not a table of facts")
    for facts in parts.values():
        for name, fact in facts.items():
            if not _is_plausible(name, fact):
                raise ValueError(f"{quoted(name)} is {fact!r:.40}")
    return parts


def _is_plausible(name: str, fact: object) -> bool:
    """Tell whether a fact is a library's name, or a number in the range of real rates, sizes and dates."""
    if name.endswith("library"):
        return isinstance(fact, str)
    return isinstance(fact, int | float) and 1 <= fact <= _MAX_FIGURE


@cache
def _known(path: Path) -> dict[str, Facts]:
    """Return this process's own copy of the cache, which serves it even where the file cannot be written."""
    try:
        return _read(path)
    except ValueError as error:
        log.warning("%s is damaged (%s), so the machine is measured again", quoted(path), error)
        return {}


def recall(part: str) -> Facts:
    """Return what is known of a part, which may be nothing."""
    return _known(_path()).get(part, {})


def remember(part: str, facts: Facts) -> None:
    """Add to what is known of a part. A fact that is None is forgotten."""
    path = _path()
    with _write_lock:
        facts = {name: fact for name, fact in (recall(part) | facts).items() if fact is not None}
        _known(path)[part] = facts
        # Other processes may have written since we read the file. If two write at once, the facts of one
        # are lost, and will be measured again.
        other_parts = []
        with suppress(ValueError):
            other_parts = [(name, known) for name, known in _read(path).items() if name != part]
        # The file lists the parts from the oldest measurement to the newest.
        newest_parts = [*other_parts, (part, facts)][-_MAX_PARTS:]
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                json.dump(dict(newest_parts), file, indent=1)
            os.replace(file.name, path)
