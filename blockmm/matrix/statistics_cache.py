"""Keep the statistics of a matrix's lines for as long as its source lives and its content is unchanged.

`describe` leaves the moments of all its lines here. They also serve any subset of those lines, so choosing
columns by their statistics and then standardising them reads the matrix only once. `standardize` leaves its
means and scales, which take far less memory.
"""

import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from blockmm.matrix.capabilities import Copy
from blockmm.matrix.kept import KeptSource
from blockmm.matrix.moments import Moments, Wanted
from blockmm.matrix.queries import locations_of, stored_source
from blockmm.matrix.selection import Positions, Selection, as_array
from blockmm.matrix.source import Source
from blockmm.matrix.view import View, view_of
from blockmm.util import page_cache
from blockmm.util.dtypes import Array

_MAX_ENTRIES_PER_SOURCE = 16  # so that a loop over subsets or maps does not fill the memory


class _Entry(NamedTuple):
    content_version: object
    value: Any


_entries: WeakKeyDictionary[Source, dict[Hashable, _Entry]] = WeakKeyDictionary()


class CacheSlot:
    """The place in the cache for one `kind` of statistics of one view.

    Try `recall` first. If that gives None, call `note_content`, then read the view, and `keep` the result.
    """

    def __init__(self, view: Source, kind: Hashable) -> None:
        view = _uncopied(view)
        self._view = view
        self._owner = _cache_owner(view)
        self._key = view.step_descriptions if isinstance(view, View) else (), view.dtype, kind
        self._version: object = None

    def recall(self) -> Any:
        """Return what was kept here, or None unless the content is known to be as it was then."""
        entry = _entries.get(self._owner, {}).get(self._key)
        return entry.value if entry and entry.content_version == _content_version(self._view) else None

    def note_content(self) -> None:
        """Record the content that is about to be read, so that a change during the read is seen later."""
        # A file that is open for writing can change without any trace in its fingerprint.
        files = (path for path in locations_of(self._view) if isinstance(path, Path) and path.is_file())
        is_traceable = all(map(page_cache.has_reliable_mtime, files))
        self._version = _content_version(self._view) if is_traceable else None

    def keep(self, value: object) -> None:
        """Keep statistics of the content that `note_content` saw, unless a change of it could go unseen."""
        if self._version:
            entries = _entries.get(self._owner, {}) | {self._key: _Entry(self._version, value)}
            _entries[self._owner] = dict(list(entries.items())[-_MAX_ENTRIES_PER_SOURCE:])


def _uncopied(view: Source) -> Source:
    """Return the view of which this is a staged copy, if it is one, since they have the same statistics."""
    return view.original if isinstance(view, Copy) and not isinstance(view, KeptSource) else view


def _cache_owner(view: Source) -> Source:
    """Return the source under which a view's statistics are cached.

    A linear operator wraps its matrix in a new `KeptSource` whenever it is an operand, so those are
    unwrapped.
    """
    source = stored_source(view)
    while isinstance(source, KeptSource):
        source = source.original
    return source


def _content_version(view: Source) -> object:
    """Return a value that stays equal for as long as the content does, or None if that cannot be told.

    That is the fingerprint. Without one, it is the name of the linear operator that keeps the matrix in
    memory, if any does, since a matrix is taken not to change during its operator's life.
    """
    source = stored_source(view)
    return view.fingerprint() or (source.owner if isinstance(source, KeptSource) else None)


class Recalled(NamedTuple):
    """Moments that `describe` left, and which of their lines a view has."""

    moments: Moments
    lines: Array

    def copy_for(self, wanted: Wanted) -> Moments:
        """Return the moments that a pass over the view would give, in arrays of their own."""
        if wanted.has_tallies:
            return self.moments.take(self.lines)
        assert self.moments.tallies
        moments = self.moments._replace(tallies=None).take(self.lines)
        if wanted.missing is None or not math.isnan(wanted.missing):
            # These NaN entries were left out, but here they are not missing, so they spoil their lines.
            holds_nan = self.moments.tallies.nans[self.lines] > 0
            moments.mean[holds_nan] = moments.squares[holds_nan] = np.nan
        return moments


class MomentsCache:
    """The moments that `describe` leaves for a view, or for any other with the same entries in each line."""

    def __init__(self, view: Source, wanted: Wanted) -> None:
        whole, part = _split_off_last_subset(_uncopied(view))
        self._wanted = wanted
        self._lines = part[1 - wanted.axis]
        # `describe` leaves NaN out whether or not it is the marker.
        marker = None if wanted.missing is None or math.isnan(wanted.missing) else wanted.missing
        # The key has the entries within each line, but not the lines, so that any subset of those finds it.
        self._slot = CacheSlot(whole, (wanted.axis, part[wanted.axis], marker))

    def recall(self) -> Recalled | None:
        """Return the moments of the view's lines, if all of them were described."""
        kept = self._slot.recall() if self._wanted.is_centred else None
        if kept is None:
            return None
        described_lines, moments = kept
        lines = _find(self._lines, described_lines)
        return None if lines is None else Recalled(moments, lines)

    def note_content(self) -> None:
        self._slot.note_content()

    def keep(self, moments: Moments) -> None:
        """Keep the moments of the view's lines, which must have tallies and must not be changed later."""
        self._slot.keep((self._lines, moments))


def _split_off_last_subset(view: Source) -> tuple[Source, Selection]:
    """Return the view as it would be without its last subset of rows and columns, and that subset."""
    if not isinstance(view, View):
        return view, Selection.of(view.shape)
    if not view.transforms:
        return view.source, view.selection
    domain = view.transforms[-1].domain
    subsets = *view.subsets[:-1], Selection.of(domain.shape)
    return view_of(view.source, domain, view.transforms, subsets), view.subsets[-1]


def _find(positions: Positions, among: Positions) -> Array | None:
    """Return where each of the positions lies among some others, or None if any does not."""
    wanted, known = as_array(positions), as_array(among)
    if not len(known):
        return None
    order = np.argsort(known, kind="stable")
    found: Array = order.take(np.searchsorted(known, wanted, sorter=order), mode="clip")
    return found if np.array_equal(known[found], wanted) else None
