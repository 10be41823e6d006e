"""What the rest of blockmm asks of a source or a view, beyond the members of `Source`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from blockmm.matrix.source import Source
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box


def stored_source(view: Source) -> Source:
    """Return what lies beneath a view's slicing and transforms."""
    return view.stored


def locations_of(source: Source) -> tuple[Path | str, ...]:
    """Return the files, folders and URLs that hold a source. One that is in this process has none."""
    return source.locations


def patterns_of(source: Source) -> tuple[str, ...]:
    """Return the absolute glob patterns under which a new file would become part of a source."""
    return source.patterns


def notes_of(source: Source) -> dict[str, Any]:
    """Return the JSON values about a source that are worth recording with a result."""
    return source.notes


def resident_bytes(source: Source) -> int:
    """Return the host memory that a source keeps once it is prepared."""
    return source.resident_bytes


def preparing_bytes(source: Source) -> int:
    """Return the bytes that preparing a source would read now."""
    return source.preparing_bytes


def prepare_sources(sources: Iterable[Source], memory: int) -> int:
    """Do what must precede the first reads, within `memory` bytes, and return the bytes that were read."""
    bytes_read = 0
    for source in sources:
        bytes_read += source.prepare(memory)
        memory -= source.resident_bytes
    return bytes_read


def is_sequential(source: Source) -> bool:
    """Tell whether scanning all of a source needs little memory, however much reading a part does."""
    return source.streams


def row_count_is_partial(source: Source) -> bool:
    """Tell whether only the head of a long text was opened, as `info` does."""
    return source.is_only_a_start


def foreign_objects(source: Source) -> list[object]:
    """Return the caller's objects whose code a source runs to read, and whose memory it cannot tell."""
    return source.foreign_objects


def overlaps(source: Source, other: Source) -> bool:
    """Tell whether writing to `other` could change `source`."""
    return source.overlaps(other)


def check_unchanged_quickly(source: Source) -> bool:
    """Raise if a source has plainly changed. Return False if only its fingerprint could tell."""
    return source.glance()


def can_be_mapped(source: Source) -> bool:
    """Tell whether stretches of a source's rows could be mapped from a file now."""
    return source.can_be_mapped()


def zero_copy_view(source: Source, box: Box) -> AbstractContextManager[Array]:
    """Give a box where it lies, for a source that is in memory or can be mapped. It must not be kept."""
    return source.zero_copy_view(box)


def array_for_reading(source: Source, memory: Array, box: Box) -> Array:
    """Return an array within `memory` that is aligned so that the box can be read past the page cache."""
    return source.array_in(memory, box)
