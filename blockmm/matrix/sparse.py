"""Work on the entries that a sparse matrix stores, for as long as its zeros stay zeros.

A source opts in by inheriting from `Sparse`, and a transform from `SparseTransform`. A view of such a source
takes its subset and applies its first transforms to the stored entries, and only then makes them dense.
"""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockmm.matrix.capabilities import Selective
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.transforms import Transform
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div

# So many stored entries are worked on at once: enough to hide the cost of the calls, yet few enough to stay
# in the processor's cache.
MAX_STORED_AT_ONCE = 1 << 18


class SparseBlock(NamedTuple):
    """Some rows in compressed form (CSR). Their indices are in range, and none repeats within a row."""

    values: Array
    indices: Array  # the column of each value
    indptr: Array  # where each row's values start, and where the last row's end
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.width

    def as_scipy(self) -> Any:
        """Return the block as a `scipy.sparse.csr_array`, which shares its values."""
        from scipy.sparse import csr_array

        # With wide pointers, scipy would widen all the indices to match.
        is_short = len(self.values) <= np.iinfo(np.int32).max
        indptr = self.indptr.astype(np.int32) if is_short else self.indptr
        return csr_array((self.values, self.indices, indptr), shape=self.shape)

    def spread(self, array: Array) -> Array:
        """Return what goes with each value, from a 2-D array that broadcasts over the block."""
        height, width = array.shape
        if height == 1:
            by_column: Array = array[0] if width == 1 else array[0].take(self.indices)
            return by_column
        counts = np.diff(self.indptr)
        if width == 1:
            return np.repeat(array[:, 0], counts)
        picked: Array = array[np.repeat(np.arange(height), counts), self.indices]
        return picked

    def make_dense(self, into: Array) -> None:
        """Fill `into` with the values, and with zeros wherever there is none."""
        # scipy adds each value to 0. Doing that to the bits serves types that it lacks, and keeps -0.0.
        bits = np.dtype(f"u{into.itemsize}") if into.itemsize <= 8 else into.dtype
        array = self._replace(values=self.values.view(bits)).as_scipy()
        if into.flags.c_contiguous:
            array.toarray(out=into.view(bits))
        else:
            into.view(bits)[...] = array.toarray()


class Sparse(Selective):
    """A source that can give its stored entries, without the zeros between them."""

    stored_per_row: int  # on average, and at least 1
    bytes_per_row: int  # that `sparse_blocks` holds, for each row that it is asked for
    min_rows: int  # A request for fewer rows takes as much memory as one for so many.

    @abstractmethod
    def sparse_blocks(self, selection: Selection) -> Iterator[tuple[range, SparseBlock]]:
        """Yield the rows of a selection in order, a few at a time, with their positions within it."""

    def read(self, box: Box, into: Array) -> None:
        self.read_selection(Selection(*box), into)

    def read_selection(self, selection: Selection, into: Array) -> None:
        if selection.area:
            for rows, block in self.sparse_blocks(selection):
                block.make_dense(into[rows.start : rows.stop])

    def _layout_of_whole_rows(self) -> StorageLayout:
        """Describe the matrix as chunks of whole rows, since a part of a row costs as much as all of it."""
        width = max(self.shape[1], 1)
        # The dense rows are made apart if those of the destination are not adjacent.
        scratch = self.dtype.itemsize + ceil_div(self.bytes_per_row, width)
        return StorageLayout("chunks", (self.min_rows, width), scratch)


class SparseTransform(Transform):
    """A transform that may leave zeros as they are, and then needs to see only the other entries."""

    @abstractmethod
    def keeps_zeros(self, part: Selection) -> bool:
        """Tell whether every entry of 0 in a part of the domain is known to give 0."""

    @abstractmethod
    def apply_to_stored(self, block: SparseBlock, part: Selection) -> Array:
        """Return the results for the values of a block, which is that `part` of the domain."""

    @property
    @abstractmethod
    def bytes_per_stored(self) -> int:
        """The memory that `apply_to_stored` holds for each value, counting its result."""


class SparseView(Sparse):
    """A selection of a sparse source, after steps that keep zeros.

    Each step is a transform, with where this view lies in its domain. This is only how a `View` reads, and
    that `View` answers for what the entries are.
    """

    def __init__(
        self, source: Sparse, selection: Selection, steps: Sequence[tuple[SparseTransform, Selection]]
    ) -> None:
        self._source = source
        self._selection = selection
        self._steps = steps
        self.name = source.name
        self.shape = selection.shape
        self.dtype = steps[-1][0].dtype if steps else source.dtype
        # Whichever columns are selected may be the fullest ones, and may repeat.
        repeats = ceil_div(self.shape[1], max(source.shape[1], 1))
        self.stored_per_row = source.stored_per_row * max(repeats, 1)
        step_bytes = max((transform.bytes_per_stored for transform, _ in steps), default=0)
        self.min_rows = source.min_rows
        self.bytes_per_row = source.bytes_per_row * max(repeats, 1) + self.stored_per_row * step_bytes
        self.layout = self._layout_of_whole_rows()

    def sparse_blocks(self, selection: Selection) -> Iterator[tuple[range, SparseBlock]]:
        for rows, block in self._source.sparse_blocks(self._selection.pick(selection)):
            part = selection.pick(Box(rows, range(block.width)))
            for transform, in_domain in self._steps:
                block = block._replace(values=transform.apply_to_stored(block, in_domain.pick(part)))
            yield rows, block

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fingerprint(self) -> Fingerprint | None:
        return None


def split_off_sparse_steps(
    source: Source, selection: Selection, steps: Sequence[tuple[Transform, Selection]]
) -> tuple[Source, Selection, int]:
    """Return what a view should read, which part of it, and how many of its steps that has already had.

    Each step is a transform, with where the view lies in its domain. A dense source has had none.
    """
    if not isinstance(source, Sparse):
        return source, selection, 0
    sparse_steps = []
    for transform, part in steps:
        if not isinstance(transform, SparseTransform) or not transform.keeps_zeros(part):
            break
        sparse_steps.append((transform, part))
    return SparseView(source, selection, sparse_steps), Selection.of(selection.shape), len(sparse_steps)
