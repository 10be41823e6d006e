"""Cut one matrix product into calls that libraries handle safely and at full speed."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor

from blockmm.kernels.tensors import is_row_major, reach
from blockmm.util.geometry import round_up
from blockmm.util.tuning import TUNING

Dimension = Literal["rows", "depth", "columns"]


class Call(NamedTuple):
    """A product `out = a @ b`, or `out += a @ b` if it accumulates."""

    out: Tensor
    a: Tensor
    b: Tensor
    accumulate: bool

    @property
    def matrices(self) -> list[tuple[Tensor, tuple[Dimension, Dimension]]]:
        """Each of the three matrices, with the product's dimensions along its two axes."""
        return [(self.out, ("rows", "columns")), (self.a, ("rows", "depth")), (self.b, ("depth", "columns"))]

    def length(self, dimension: Dimension) -> int:
        return {"rows": self.a.shape[0], "depth": self.a.shape[1], "columns": self.b.shape[1]}[dimension]

    def split(self, dimension: Dimension, position: int) -> tuple["Call", "Call"]:
        """Return two calls that do the same as this one if they are made in order."""
        out, a, b, accumulate = self
        head, tail = slice(position), slice(position, None)
        if dimension == "rows":
            return Call(out[head], a[head], b, accumulate), Call(out[tail], a[tail], b, accumulate)
        if dimension == "columns":
            return Call(out[:, head], a, b[:, head], accumulate), Call(
                out[:, tail], a, b[:, tail], accumulate
            )
        return Call(out, a[:, head], b[head], accumulate), Call(out, a[:, tail], b[tail], True)


def within_32_bit_offsets(call: Call, granule: int) -> Iterator[Call]:
    """Halve a product until no matrix spans too many entries, from its first to its last.

    Cuts fall on multiples of `granule` where they can, which keeps the parts' rows aligned.
    """
    reaches = [reach(matrix.shape, matrix.stride()) for matrix in (call.out, call.a, call.b)]
    if max(reaches) <= TUNING.max_operand_entries:
        yield call
        return
    matrix, dimensions = call.matrices[reaches.index(max(reaches))]
    axis = max(range(2), key=lambda axis: (matrix.shape[axis] - 1) * matrix.stride(axis))
    length = matrix.shape[axis]
    middle = round_up(length // 2, granule) if length > 2 * granule else length // 2
    for half in call.split(dimensions[axis], middle):
        yield from within_32_bit_offsets(half, granule)


def with_aligned_rows(call: Call, row_bytes: int) -> list[Call]:
    """Cut the ragged edges off a large product, so that the stored rows of its bulk are whole `row_bytes`.

    cuBLAS has its fast tensor-core kernels only for such rows. Padding the rows is not enough for them.
    The edges go to slower kernels, but they are only a few entries wide.
    """
    if min(*call.a.shape, *call.b.shape) < TUNING.min_side_to_align:
        return [call]
    granule = row_bytes // call.a.itemsize
    # These are the dimensions along which some matrix has its entries adjacent in memory.
    along_stored_rows = {across if is_row_major(matrix) else down for matrix, (down, across) in call.matrices}
    bulk = call
    edges: list[Call] = []
    for dimension in sorted(along_stored_rows):
        length = bulk.length(dimension)
        if length % granule:
            bulk, edge = bulk.split(dimension, length - length % granule)
            edges.append(edge)
    # An edge along the depth adds to the parts that were cut after it, so it must run after them.
    return [bulk, *reversed(edges)]
