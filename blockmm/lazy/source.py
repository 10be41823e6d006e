"""Present the product of two matrices as a source, whose entries are computed when they are read.

Reading is done by the host, so every function, view and transform is right on such a matrix. Those that can
do better take it apart with `factored.py`, and compute it on the devices.
"""

import math
from collections.abc import Hashable

from blockmm.errors import InputError
from blockmm.matrix.capabilities import Selective
from blockmm.matrix.labels import require_aligned
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import Positions, Selection
from blockmm.matrix.source import Fingerprint, Source
from blockmm.metrics.base import Metric
from blockmm.metrics.naming import METRICS
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import FLOAT32, Array
from blockmm.util.geometry import Box, cut
from blockmm.util.units import format_shape

_CHUNK_SIDE = 64  # Thinner reads would spend their time on fetching the operands.
_MIN_OPERAND_ENTRIES = 1 << 14  # that are read at once, however small the rectangle is
_WORKING_COPIES = 8  # of an entry, in double precision: both operands converted, and the sums' temporaries


def lazy_product(a: Matrix, b: Matrix, metric: Metric = METRICS["dot"]) -> Matrix:
    """Return the scores of A's rows against B's columns. As in NumPy, a vector loses the axis on its side."""
    if a.shape[-1] != b.shape[0]:
        raise InputError(
            f"A is {format_shape(a.shape)} ({a.name}) and B is {format_shape(b.shape)} ({b.name}): "
            "A's columns must match B's rows"
        )
    left, right = a.two_dimensional(), b.two_dimensional(as_column=True)
    require_aligned(left.labels, right.labels)
    if b.is_vector:
        left, right = right.T, left.T  # A vector is stored as one row.
    return Matrix(
        ProductSource(left, right, metric),
        source_labels=(left.labels[0], right.labels[1]),
        is_vector=a.is_vector or b.is_vector,
    )


def rows_of(matrix: Matrix, rows: Positions) -> Matrix:
    """Return some rows of a matrix of two dimensions."""
    part = Selection(rows, range(matrix.sides[1]))
    return matrix.subset(part.T if matrix.transposed else part)


class ProductSource(Selective):
    """The scores of the rows of `a` against the columns of `b`, in the type that `matmul` would give."""

    def __init__(self, a: Matrix, b: Matrix, metric: Metric) -> None:
        self.a = a
        self.b = b
        self.metric = metric
        left, right = metric.transformed(a, b, FLOAT32)
        self._left = left
        self._right = right.sharing_view_of(left)
        self.name = f"the product of {a.name} and {b.name}"
        self.shape = a.sides[0], b.sides[1]
        self.dtype = metric.score_dtype(left, right)
        reading = sum(each.dtype.itemsize + each.view.layout.scratch_per_entry for each in (left, right))
        height, width = (max(1, min(side, _CHUNK_SIDE)) for side in self.shape)
        working = _WORKING_COPIES * max(8, self.dtype.itemsize)
        self.layout = StorageLayout("chunks", (height, width), reading + working)

    @property
    def children(self) -> tuple[Source, ...]:
        left, right = self._left.view, self._right.view
        return (left,) if left is right else (left, right)

    def read(self, box: Box, into: Array) -> None:
        self.read_selection(Selection(*box), into)

    def read_selection(self, selection: Selection, into: Array) -> None:
        """Multiply pieces of the operands that are no larger than the selection, or than a small minimum."""
        left = rows_of(self._left, selection.rows)
        right = rows_of(self._right.T, selection.columns).T
        depth = range(left.sides[1])
        entries = max(selection.area, _MIN_OPERAND_ENTRIES)
        # A piece of an operand has `side` lines of `step` entries, and a piece of the product is square.
        step = max(1, min(len(depth), 2 * math.isqrt(entries)))
        side = entries // step
        for box in Box.of(selection.shape).cut_on_grid((side, side)):
            pieces = (
                (left.read(Box(box.rows, along)), right.read(Box(along, box.columns)))
                for along in cut(depth, step)
            )
            self.metric.score_on_host(pieces, into[box.slices])

    @property
    def identity(self) -> Hashable:
        return self.metric.name, *((each.view.identity, each.transposed) for each in (self.a, self.b))

    def fingerprint(self) -> Fingerprint | None:
        operands = {"A of the product": self.a.fingerprint(), "B of the product": self.b.fingerprint()}
        return None if None in operands.values() else {"metric": self.metric.name, **operands}
