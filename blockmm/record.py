"""What has been measured of processors, cards and storage, kept between processes in one file."""

import json
import math
import os
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

Facts = dict[str, Any]  # rates by their names, and a few words

_MOST_PARTS = 256  # those that were measured longest ago are dropped
_writing = threading.Lock()


@cache
def _path_in(folder: str | None) -> Path:
    return Path(folder or platformdirs.user_cache_dir("blockmm"), "hardware.json")


def _path() -> Path:
    return _path_in(os.environ.get("BLOCKMM_CACHE_DIR"))


def _read(path: Path) -> dict[str, Facts]:
    try:
        return {
            part: {name: fact for name, fact in facts.items() if isinstance(fact, str) or 0 < fact < math.inf}
            for part, facts in json.loads(path.read_text()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


# This process's own copy, which serves it even where the file cannot be written.
_known = cache(_read)


def recall(part: str) -> Facts:
    return _known(_path()).get(part, {})


def remember(part: str, facts: Facts) -> None:
    """Add to what is known of a part. A fact that is None is forgotten."""
    path = _path()
    with _writing:
        facts = {name: fact for name, fact in (recall(part) | facts).items() if fact is not None}
        _known(path)[part] = facts
        # Other processes may have written since. If two write at once, one's news is lost, and found again.
        others = [(name, known) for name, known in _read(path).items() if name != part]
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                json.dump(dict([*others[1 - _MOST_PARTS :], (part, facts)]), file, indent=1)
            os.replace(file.name, path)
