"""Present a matrix's entries, selected and transformed, as one `Source`.

A transform is an elementwise step, and its domain is the rows and columns that the matrix had when it was
added. A measured transform, such as standardising, needs statistics of all its domain before it can be
applied.
"""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from blockmm.matrix.capabilities import Copy, FileAligned, Preparable, Selective, ZeroCopy
from blockmm.matrix.gather import layout_of_selection, read_selection
from blockmm.matrix.reordered import ReorderedSource
from blockmm.matrix.selection import Indices, Positions, Selection
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.sparse import Sparse, split_off_sparse_steps
from blockmm.matrix.transforms import MeasuredTransform, Transform, with_view_step
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box

Subsets = tuple[Selection, ...]  # for each transform, the part of its results that is passed on


def view_of(
    source: Source, selection: Selection, transforms: tuple[Transform, ...] = (), subsets: Subsets = ()
) -> Source:
    """Return a selection of a source after some transforms, or the source itself if that changes nothing."""
    if not transforms and selection.is_all_of(source.shape):
        return source
    return View(source, selection, transforms, subsets)


def narrowed(subsets: Subsets, part: Selection) -> Subsets:
    """Return the subsets once only a part of the last one is kept."""
    return (*subsets[:-1], subsets[-1].pick(part)) if subsets else ()


def without_last_transform(subsets: Subsets) -> Subsets:
    """Return the subsets once the last transform is taken away, which joins those on its two sides."""
    return narrowed(subsets[:-1], subsets[-1])


class View(FileAligned, ZeroCopy, Selective, Preparable):
    """Some rows and columns of a stored source with transforms applied to them, in the source's orientation.

    This is the only kind of view, and its source is never another view: however a matrix was selected and
    transformed, a read is one read of the source, followed by each transform in turn.
    """

    def __init__(
        self, source: Source, selection: Selection, transforms: tuple[Transform, ...], subsets: Subsets
    ) -> None:
        assert len(transforms) == len(subsets)
        self.source = source
        self.selection = selection
        self.transforms = transforms
        self.subsets = subsets
        self.name = source.name
        self.shape = selection.shape
        self.dtype = transforms[-1].dtype if transforms else source.dtype
        # Reads start from a base, which has had the first few transforms already if the source is sparse.
        steps = list(zip(transforms, self.parts_of_domains(Selection.of(self.shape)), strict=True))
        self._base, self._in_base, self._steps_in_base = split_off_sparse_steps(source, selection, steps)
        self.layout = layout_of_selection(self._base, self._in_base)
        self._measured_transforms = [each for each in transforms if isinstance(each, MeasuredTransform)]
        # What is read by a device that applies the last transform itself. It is made once, because
        # operands share their cached blocks only if they read the very same object.
        self.before_last_transform: Source | None = None
        if transforms:
            earlier = transforms[:-1], without_last_transform(subsets)
            self.before_last_transform = view_of(source, selection, *earlier)
            dense_transforms = transforms[self._steps_in_base :]
            scratch = self.layout.scratch_per_entry + sum(each.scratch_per_entry for each in dense_transforms)
            self.layout = replace(self.layout, scratch_per_entry=scratch, is_zero_copy=False)

    @property
    def children(self) -> tuple[Source, ...]:
        return (self.source,)

    @property
    def as_sparse(self) -> Sparse | None:
        """The same entries as a sparse source, if the source is one and every transform keeps its zeros."""
        is_all_in_base = self._steps_in_base == len(self.transforms)
        return self._base if is_all_in_base and isinstance(self._base, Sparse) else None

    def parts_of_domains(self, part: Selection) -> list[Selection]:
        """Return where a part of this view lies in the domain of each transform."""
        parts: list[Selection] = []
        for subset in reversed(self.subsets):
            part = subset.pick(part)
            parts.insert(0, part)
        return parts

    def read(self, box: Box, into: Array) -> None:
        stored = self._in_base.pick(box).box
        if self.layout.medium != "chunks" or self.shape == self._base.shape or not stored:
            self.read_selection(Selection(*box), into)
            return
        # The chunks do not start where the slice does, so the caller's cut does not bound what is touched.
        for piece in self.layout.pieces(stored, stored.area):
            rows, columns = piece.within(stored)
            self.read_selection(Selection(box.rows[rows], box.columns[columns]), into[rows, columns])

    def read_selection(self, selection: Selection, into: Array) -> None:
        self.measure_if_needed()
        steps = list(zip(self.transforms, self.parts_of_domains(selection), strict=True))
        self._read_through(steps[self._steps_in_base :], self._in_base.pick(selection), into)

    def _read_through(self, steps: list[tuple[Transform, Selection]], stored: Selection, into: Array) -> None:
        """Read a selection of the base, and apply each transform to it as that part of its domain."""
        if not steps:
            read_selection(self._base, stored, into)
            return
        *earlier, (last, part) = steps
        input_dtype = earlier[-1][0].dtype if earlier else self._base.dtype
        values = into.view(input_dtype) if last.works_in_place else np.empty(stored.shape, input_dtype)
        self._read_through(earlier, stored, values)
        last.apply(values, part, into)

    def _as_stored(self, box: Box) -> Box | None:
        """Return where a box lies in the source, or None unless this view is a plain rectangle of it."""
        return None if self.transforms or not self.selection.box else self.selection.pick(box).box

    def file_offset(self, box: Box) -> int:
        """Return where a box begins in its file, or 0 if it is not read as stored and needs no alignment."""
        stored = self._as_stored(box)
        return self.source.file_offset(stored) if stored and isinstance(self.source, FileAligned) else 0

    def can_be_mapped(self) -> bool:
        # Whole stored rows are mapped, which for a slice of the columns is more than the caller expects.
        if self.transforms or not self.selection.box or self.shape[1] != self.source.shape[1]:
            return False
        return isinstance(self.source, ZeroCopy) and self.source.can_be_mapped()

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        stored = self._as_stored(box)
        assert stored
        assert isinstance(self.source, ZeroCopy)
        return self.source.zero_copy_view(stored)

    @property
    def resident_bytes(self) -> int:
        return self._index_bytes + sum(transform.resident_bytes for transform in self.transforms)

    @property
    def _index_bytes(self) -> int:
        """The memory of the index arrays, of which one may serve in several selections."""
        selections = [self.selection, *self.subsets, *(transform.domain for transform in self.transforms)]
        arrays = {id(side): side.array for each in selections for side in each if isinstance(side, Indices)}
        return sum(array.nbytes for array in arrays.values())

    @property
    def preparing_bytes(self) -> int:
        return sum(each.measuring_bytes(self._input_of(each)) for each in self._measured_transforms)

    def prepare(self, memory: int) -> int:
        """Take each measured transform's statistics in turn, within `memory`, and return the bytes read."""
        bytes_read = 0
        memory -= self._index_bytes
        for transform in self._measured_transforms:
            bytes_read += transform.measure(self._input_of(transform), memory)
            memory -= transform.resident_bytes
        return bytes_read

    def measure_if_needed(self) -> None:
        """Take any statistics that are lacking, for a caller who reads without having prepared the view."""
        for transform in self._measured_transforms:
            if not transform.is_measured:
                transform.measure_on_demand(self._input_of(transform))

    def _input_of(self, transform: Transform) -> Source:
        """Return the entries of a transform's whole domain, as they are before that transform."""
        count = self.transforms.index(transform)
        return view_of(self.source, transform.domain, self.transforms[:count], self.subsets[:count])

    @property
    def identity(self) -> Hashable:
        return self.source.identity, self.step_descriptions, self.dtype

    @property
    def step_descriptions(self) -> tuple[str, ...]:
        """The texts that tell this view from any other of the same source."""
        return tuple(description for description, _ in self._steps())

    def fingerprint(self) -> Fingerprint | None:
        """Extend the source's fingerprint by each slice and transform in turn.

        Each step's text is followed by those of all earlier steps, the latest first. That repeats what
        `content` holds, but it is the format of stored fingerprints, which must keep matching.
        """
        content = self.source.fingerprint()
        if content is None:
            return None
        earlier_steps = _reordering_of(self.source)
        for description, transform in self._steps():
            if transform is None:
                content = with_view_step(content, description + earlier_steps)
            else:
                content = transform.extend_fingerprint(content, earlier_steps)
            earlier_steps = description + earlier_steps
        return content

    def _steps(self) -> Iterator[tuple[str, Transform | None]]:
        """Describe the subsets and transforms in the order in which they were made. A subset comes with None.

        Subsets with no transform between them count as one.
        """
        whole = self.source.shape
        first = self.transforms[0].domain if self.transforms else self.selection
        for subset, transform in zip((first, *self.subsets), (*self.transforms, None), strict=True):
            if not subset.is_all_of(whole):
                yield f"[{_describe(subset.rows)}, {_describe(subset.columns)}] of {whole}", None
            if transform is not None:
                yield transform.description, transform
            whole = subset.shape


def _describe(positions: Positions) -> str:
    """Describe one side of a subset as stored fingerprints do, such as "1:4"."""
    if isinstance(positions, range):
        return f"{positions.start}:{positions.stop}"
    return f"{len(positions)} at {positions.digest}"


def _reordering_of(source: Source) -> str:
    """Describe the reordering of a source's rows, if any, which stored fingerprints count as a first step."""
    while isinstance(source, Copy):
        source = source.original
    return source.description if isinstance(source, ReorderedSource) else ""
