"""Present a matrix's entries, sliced and transformed, as one `Source`.

A transform is an elementwise step, and its domain is the rectangle of the source that the matrix covered when
it was added. A measured transform, such as standardising, needs statistics of all its domain before it can be
applied.
"""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from blockmm.matrix.capabilities import Copy, FileAligned, Preparable, ZeroCopy
from blockmm.matrix.reordered import ReorderedSource
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.transforms import MeasuredTransform, Transform, with_view_step
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box


def view_of(source: Source, box: Box, transforms: tuple[Transform, ...]) -> Source:
    """Return a box of a source after some transforms. If that changes nothing, return the source itself."""
    if not transforms and box.shape == source.shape:
        return source
    return View(source, box, transforms)


class View(FileAligned, ZeroCopy, Preparable):
    """A rectangle of a stored source with transforms applied to it, in the source's orientation.

    This is the only kind of view, and its source is never another view: however a matrix was sliced and
    transformed, a read is one read of the source, followed by each transform in turn.
    """

    def __init__(self, source: Source, box: Box, transforms: tuple[Transform, ...]) -> None:
        self.source = source
        self.box = box
        self.transforms = transforms
        self.name = source.name
        self.shape = box.shape
        self.dtype = transforms[-1].dtype if transforms else source.dtype
        self.layout = source.layout
        self._measured_transforms = [each for each in transforms if isinstance(each, MeasuredTransform)]
        # What is read by a device that applies the last transform itself. It is made once, because
        # operands share their cached blocks only if they read the very same object.
        self.before_last_transform: Source | None = None
        if transforms:
            self.before_last_transform = view_of(source, box, transforms[:-1])
            scratch = source.layout.scratch_per_entry + sum(each.scratch_per_entry for each in transforms)
            self.layout = replace(source.layout, scratch_per_entry=scratch, is_zero_copy=False)

    @property
    def children(self) -> tuple[Source, ...]:
        return (self.source,)

    def in_source(self, box: Box) -> Box:
        """Return where a box of this view lies in the source."""
        rows, columns = box.slices
        return Box(self.box.rows[rows], self.box.columns[columns])

    def read(self, box: Box, into: Array) -> None:
        self.measure_if_needed()
        box = self.in_source(box)
        if self.layout.medium != "chunks" or self.shape == self.source.shape:
            self._read_through(self.transforms, box, into)
            return
        # The chunks do not start where the slice does, so the caller's cut does not bound what is touched.
        for piece in self.layout.pieces(box, box.area):
            self._read_through(self.transforms, piece, into[piece.within(box)])

    def _read_through(self, transforms: tuple[Transform, ...], box: Box, into: Array) -> None:
        """Read a box of the source, and apply these transforms to it."""
        if not transforms:
            self.source.read(box, into)
            return
        earlier, last = transforms[:-1], transforms[-1]
        input_dtype = earlier[-1].dtype if earlier else self.source.dtype
        # A transform that declares no scratch memory works in place, so its input is read into `into`.
        values = np.empty(box.shape, input_dtype) if last.scratch_per_entry else into.view(input_dtype)
        self._read_through(earlier, box, values)
        last.apply(values, box, into)

    def file_offset(self, box: Box) -> int:
        """Return where a box begins in its file, or 0 if it is not read as stored and needs no alignment."""
        if self.transforms or not isinstance(self.source, FileAligned):
            return 0
        return self.source.file_offset(self.in_source(box))

    def can_be_mapped(self) -> bool:
        # Whole stored rows are mapped, which for a slice of the columns is more than the caller expects.
        if self.transforms or self.shape[1] != self.source.shape[1]:
            return False
        return isinstance(self.source, ZeroCopy) and self.source.can_be_mapped()

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        assert not self.transforms
        assert isinstance(self.source, ZeroCopy)
        return self.source.zero_copy_view(self.in_source(box))

    @property
    def resident_bytes(self) -> int:
        return sum(transform.resident_bytes for transform in self._measured_transforms)

    @property
    def preparing_bytes(self) -> int:
        return sum(each.measuring_bytes(self._input_of(each)) for each in self._measured_transforms)

    def prepare(self, memory: int) -> int:
        """Take each measured transform's statistics in turn, within `memory`, and return the bytes read."""
        bytes_read = 0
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
        earlier = self.transforms[: self.transforms.index(transform)]
        return view_of(self.source, transform.domain, earlier)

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
        """Describe the slices and transforms in the order in which they were made. A slice has no transform.

        Slices with no transform between them count as one.
        """
        covered = Box.of(self.source.shape)
        for transform in (*self.transforms, None):
            box = self.box if transform is None else transform.domain
            if box.shape != covered.shape:
                yield _describe_slice(box, covered), None
            if transform is not None:
                yield transform.description, transform
            covered = box


def _describe_slice(box: Box, whole: Box) -> str:
    """Describe a slice as stored fingerprints do, such as "[1:4, 0:9] of (5, 9)"."""
    rows, columns = box.within(whole)
    return f"[{rows.start}:{rows.stop}, {columns.start}:{columns.stop}] of {whole.shape}"


def _reordering_of(source: Source) -> str:
    """Describe the reordering of a source's rows, if any, which stored fingerprints count as a first step."""
    while isinstance(source, Copy):
        source = source.original
    return source.description if isinstance(source, ReorderedSource) else ""
