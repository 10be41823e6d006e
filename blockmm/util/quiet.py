"""Silence a library's warnings for a moment, without putting the user's filters at risk."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# The pattern matches any message. The comment in it tells this filter from one of the user's.
_IGNORE_ALL = ("ignore", re.compile("(?#blockmm)"), Warning, None, 0)


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Add one filter that ignores all warnings, and remove just that filter afterwards.

    `warnings.catch_warnings` instead saves and restores the whole list. When two threads overlap in it, the
    later one restores a list that still holds the earlier one's filter, which then stays for good.
    """
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with suppress(ValueError):  # Another thread may have reset the filters meanwhile.
            filters.remove(_IGNORE_ALL)
