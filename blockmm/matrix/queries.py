"""Answer what the rest of blockmm asks of a source or a view, beyond the members of `Source`.

Each function looks through `children` for the capabilities that it needs. That is why a slice, a set of
shards or a copy behaves as what it wraps, without forwarding anything itself.

A source is a stored matrix, and its children are the sources that it wraps. Shards are sources that are
stacked by rows. To prepare a source is to do what must precede its first read, such as loading it whole.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from blockmm.errors import BudgetError
from blockmm.matrix.capabilities import (
    Copy,
    FileAligned,
    Foreign,
    Located,
    Preparable,
    QuicklyChecked,
    Sequential,
    SharesMemory,
    Stacked,
    ZeroCopy,
)
from blockmm.matrix.source import Source
from blockmm.matrix.sparse import Sparse
from blockmm.matrix.transforms import MeasuredTransform
from blockmm.matrix.view import View
from blockmm.planning.layout import StorageLayout
from blockmm.util import system
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box
from blockmm.util.units import format_bytes

# Looking at more files than this before every pass of a solver would not be quick.
_MAX_SHARDS_TO_CHECK_QUICKLY = 64


def _walk(source: Source) -> Iterator[Source]:
    """Yield a source and all the sources beneath it."""
    yield source
    for child in source.children:
        yield from _walk(child)


def _leaves(source: Source) -> list[Source]:
    """Return the files and arrays from which a source's entries come in the end."""
    return [part for part in _walk(source) if not part.children]


def stored_source(view: Source) -> Source:
    """Return what lies beneath a view's slicing and transforms."""
    return view.source if isinstance(view, View) else view


def is_plain_file(source: Source) -> bool:
    """Tell whether a source's entries lie in its files as they are, with no chunks and nothing to decode."""
    return source.layout == StorageLayout("file")


def as_sparse(view: Source) -> Sparse | None:
    """Return a source that gives a view's stored entries without the zeros between them, if there is one."""
    if isinstance(view, View):
        return view.as_sparse
    return view if isinstance(view, Sparse) else None


def locations_of(source: Source) -> tuple[Path | str, ...]:
    """Return the files, folders and URLs that hold a source. One that is even partly in memory has none."""
    if isinstance(source, Located):
        return source.locations
    of_children = [locations_of(child) for child in source.children]
    if not all(of_children):
        return ()
    return tuple(dict.fromkeys(location for locations in of_children for location in locations))


def patterns_of(source: Source) -> tuple[str, ...]:
    """Return the absolute glob patterns under which a new file would become part of a source."""
    return tuple(pattern for part in _walk(source) if isinstance(part, Stacked) for pattern in part.patterns)


def notes_of(source: Source) -> dict[str, Any]:
    """Return the JSON values about a source that are worth recording with a result."""
    outermost_shards = next((part for part in _walk(source) if isinstance(part, Stacked)), None)
    return {} if outermost_shards is None else outermost_shards.notes


def row_count_is_partial(source: Source) -> bool:
    """Tell whether only the head of a long text was opened, as `info` does."""
    return any(part.row_count_is_partial for part in _walk(source) if isinstance(part, Sequential))


def foreign_objects(source: Source) -> list[object]:
    """Return the caller's objects whose code a source runs to read, and whose memory it cannot tell."""
    return [each for part in _walk(source) if isinstance(part, Foreign) for each in part.foreign_objects]


def overlaps(source: Source, other: Source) -> bool:
    """Tell whether writing to `other` could change `source`."""
    return any(_leaves_overlap(ours, theirs) for theirs in _leaves(other) for ours in _leaves(source))


def _leaves_overlap(source: Source, other: Source) -> bool:
    """Tell whether two sources without children share memory or a file."""
    if isinstance(source, SharesMemory):
        return source.shares_memory_with(other)
    return source.identity == other.identity or bool(_file_identities(source) & _file_identities(other))


def _file_identities(source: Source) -> set[object]:
    return {system.file_identity(path) for path in locations_of(source) if isinstance(path, Path)}


def check_unchanged_quickly(source: Source) -> bool:
    """Raise if a source has plainly changed. Return False if only its fingerprint could tell."""
    if isinstance(source, QuicklyChecked):
        source.check_unchanged()
        return True
    children = source.children
    if not 0 < len(children) <= _MAX_SHARDS_TO_CHECK_QUICKLY:
        return False
    # A list, so that every child is checked and may raise, even after one has returned False.
    were_checked = [check_unchanged_quickly(child) for child in children]
    return all(were_checked)


def _children_to_prepare(source: Source) -> tuple[Source, ...]:
    """Return the children that are prepared along with a source, which a copy's original is not."""
    return () if isinstance(source, Copy) else source.children


def resident_bytes(source: Source) -> int:
    """Return the host memory that a source keeps once it is prepared."""
    own = source.resident_bytes if isinstance(source, Preparable) else 0
    return own + sum(map(resident_bytes, _children_to_prepare(source)))


def has_statistics(source: Source) -> bool:
    """Tell whether any of a source's transforms must be measured before it can be applied."""
    views = (part for part in _walk(source) if isinstance(part, View))
    return any(isinstance(transform, MeasuredTransform) for view in views for transform in view.transforms)


def preparing_bytes(source: Source) -> int:
    """Return the bytes that preparing a source would read now."""
    own = source.preparing_bytes if isinstance(source, Preparable) else 0
    return own + sum(map(preparing_bytes, _children_to_prepare(source)))


def prepare_sources(sources: Iterable[Source], memory: int) -> int:
    """Do what must precede the first reads, within `memory` bytes, and return the bytes that were read."""
    bytes_read = 0
    for source in sources:
        bytes_read += _prepare(source, memory)
        memory -= resident_bytes(source)
    return bytes_read


def _prepare(source: Source, memory: int) -> int:
    """Prepare a source's children, and then the source itself in the memory that they leave."""
    children = _children_to_prepare(source)
    held_by_children = sum(map(resident_bytes, children))
    if isinstance(source, Stacked) and held_by_children > max(memory, 0):
        raise BudgetError(
            f"{source.name} cannot be read in parts, and loading its shards takes "
            f"{format_bytes(held_by_children, at_least=True)} where the budget leaves "
            f"{format_bytes(max(memory, 0))}: raise host_memory, or save each shard with np.save"
        )
    spare = memory - held_by_children
    # Each child may use its own share, and whatever none of the children will keep.
    bytes_read = sum(_prepare(child, spare + resident_bytes(child)) for child in children)
    if isinstance(source, Preparable):
        bytes_read += source.prepare(spare)
    return bytes_read


def is_sequential(source: Source) -> bool:
    """Tell whether scanning all of a source needs little memory, however much reading a part does."""
    return isinstance(source, Sequential) and source.is_sequential


def scan(source: Source, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
    """Yield a source, or a box of it, in stored order and about `entries` entries at a time.

    Each array is valid only until the next is asked for.
    """
    if isinstance(source, Sequential):
        return source.scan(entries, box)
    return scan_by_reading(source, entries, box)


def scan_by_reading(source: Source, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
    """Scan a source by reading one piece after another into the same buffer."""
    memory = system.allocate(max(entries, math.prod(source.layout.chunk)) * source.dtype.itemsize)
    for piece in source.layout.pieces(box or Box.of(source.shape), entries):
        values = system.shaped(memory, piece.shape, source.dtype)
        source.read(piece, values)
        yield piece, values


def can_be_mapped(source: Source) -> bool:
    """Tell whether stretches of a source's rows could be mapped from a file now."""
    return isinstance(source, ZeroCopy) and source.can_be_mapped()


def zero_copy_view(source: Source, box: Box) -> AbstractContextManager[Array]:
    """Give a box where it lies, for a source that is in memory or can be mapped. It must not be kept."""
    assert isinstance(source, ZeroCopy)
    return source.zero_copy_view(box)


def array_for_reading(source: Source, memory: Array, box: Box) -> Array:
    """Return an array within `memory` that is aligned so that the box can be read past the page cache.

    `memory` comes from `system.allocate_for_reading`, which leaves room for the alignment.

    Such a direct read needs an address that lies as far into a page as the box's offset in the file does.
    """
    offset = source.file_offset(box) if isinstance(source, FileAligned) else 0
    # Entries must stay aligned in memory, which those of a file need not be.
    start = system.aligned_with_file(memory, offset - offset % source.dtype.itemsize)
    return system.shaped(start, box.shape, source.dtype)
