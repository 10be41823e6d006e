"""Take a lazy product apart into two operands and one elementwise function, which a device can fuse.

Transposes and subsets are pushed down into the operands and into the function's own inputs, and all the maps
that follow the product are joined into one expression.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from blockmm.expressions.graph import Varies
from blockmm.expressions.tracing import Recorder, Symbol
from blockmm.kernels.elementwise import torch_agrees
from blockmm.lazy.entry_map import EntryMap
from blockmm.lazy.source import ProductSource, rows_of
from blockmm.matrix.labels import Labels
from blockmm.matrix.mapped import Combined, Map
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import Positions, Selection
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.view import View
from blockmm.metrics.base import Metric
from blockmm.metrics.naming import METRICS
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import FLOAT32, Array
from blockmm.util.geometry import Box


class Factored(NamedTuple):
    """A matrix as `entry_map` of the `metric`'s scores of the rows of `a` against the columns of `b`.

    The operands have two dimensions, and have not had the metric's transforms.
    """

    a: Matrix
    b: Matrix
    metric: Metric
    entry_map: EntryMap | None  # None if the entries are the scores themselves

    @property
    def is_plain(self) -> bool:
        """Whether the matrix is just `a @ b`, so that products with it can be reassociated."""
        return self.entry_map is None and self.metric.name == "dot"


def factored(matrix: Matrix) -> Factored | None:
    """Take a lazy product apart. A vector counts as one row.

    Return None for any other matrix, for one with a transform that is no map, and for a map that torch would
    not evaluate as NumPy does. Such a matrix is still right when it is read.
    """
    recording = _Recording()
    taken = recording.take_apart(matrix.two_dimensional())
    if taken is None:
        return None
    product, value = taken
    rows, columns = matrix.labels
    product = product._replace(a=_with_rows(product.a, rows), b=_with_rows(product.b.T, columns).T)
    entry_map = recording.finish(value)
    if entry_map.is_identity:
        return product
    return product._replace(entry_map=entry_map) if torch_agrees(entry_map.expression) else None


def as_side_input(matrix: Matrix) -> Factored:
    """Present any matrix as a map over a product of zeros, which ignores them and gives the matrix's entries.

    So it can be given any form of result, with the budgets, the journal and the cluster of a product.
    """
    matrix = matrix.two_dimensional()

    def zeros(length: int, positions: Positions, labels: Labels) -> Matrix:
        return _with_rows(rows_of(Matrix(Zeros(length, matrix.name)), positions), labels)

    # Both are subsets of one vector if what is stored is square, so that a subset keeps its diagonal.
    a, b = map(zeros, matrix.source.shape, matrix.selection, matrix.source_labels)
    if matrix.transposed:
        a, b = b, a
    recording = _Recording()
    return Factored(a, b.T, METRICS["dot"], recording.finish(recording.add_matrix(matrix)))


def _with_rows(matrix: Matrix, labels: Labels) -> Matrix:
    """Return a matrix with other labels for its rows."""
    sides = labels, matrix.labels[1]
    return replace(matrix, source_labels=sides[::-1] if matrix.transposed else sides)


class _Recording:
    """The one expression that is being recorded, and the inputs that it has been given."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._arrays: dict[int, Array] = {}
        self._matrices: dict[int, Matrix] = {}

    def take_apart(self, matrix: Matrix) -> tuple[Factored, Symbol] | None:
        """Return the product beneath a matrix, and the symbol for the matrix's entries."""
        taken = self._take_apart_source(matrix)
        if taken is None or not isinstance(matrix.view, View):
            return taken
        product, value = taken
        parts = matrix.view.parts_of_domains(Selection.of(matrix.view.shape))
        for transform, part in zip(matrix.transforms, parts, strict=True):
            if not isinstance(transform, Map):
                return None
            value = self._replay(transform, part, matrix.transposed, {0: value})
        return product, value

    def _take_apart_source(self, matrix: Matrix) -> tuple[Factored, Symbol] | None:
        """Do as `take_apart` does, for the entries as they are before the matrix's transforms."""
        source = matrix.source
        if isinstance(source, ProductSource):
            a, b = rows_of(source.a, matrix.rows), rows_of(source.b.T, matrix.columns)
            if matrix.transposed:
                a, b = b, a
            return Factored(a, b.T, source.metric, None), self._recorder.input(
                0, source.dtype, Varies.BY_ENTRY
            )
        if not isinstance(source, Combined):
            return None
        # Of several matrices, the first may be fused. The others are read by the host.
        matrices = {
            number: Matrix(part.view, part.is_transposed != matrix.transposed).subset(
                matrix.selection.T if part.is_transposed else matrix.selection
            )
            for number, part in source.parts.items()
        }
        taken = self.take_apart(matrices.pop(0))
        if taken is None:
            return None
        product, value = taken
        inputs = {0: value} | {number: self.add_matrix(other) for number, other in matrices.items()}
        return product, self._replay(source.function, matrix.selection, matrix.transposed, inputs)

    def _replay(self, function: Map, part: Selection, transposed: bool, inputs: dict[int, Symbol]) -> Symbol:
        """Record a map for a part of its domain. `inputs` stand for the matrices that it reads."""
        for number, array in function.operands_for(part).items():
            inputs[number] = self._add_array(array.T if transposed else array)
        return self._recorder.replay(function.expression, inputs)

    @property
    def _next_number(self) -> int:
        return 1 + len(self._arrays) + len(self._matrices)

    def _add_array(self, array: Array) -> Symbol:
        number = self._next_number
        self._arrays[number] = array
        by_row = Varies.BY_ROW if array.shape[0] != 1 else Varies.NEVER
        by_column = Varies.BY_COLUMN if array.shape[1] != 1 else Varies.NEVER
        return self._recorder.input(number, array.dtype, by_row | by_column)

    def add_matrix(self, matrix: Matrix) -> Symbol:
        number = self._next_number
        self._matrices[number] = matrix
        return self._recorder.input(number, matrix.dtype, Varies.BY_ENTRY)

    def finish(self, value: Symbol) -> EntryMap:
        """Return the map that gives a symbol's value, with only the inputs that it needs."""
        expression = self._recorder.finish(value)
        return EntryMap(
            expression,
            {number: array for number, array in self._arrays.items() if number in expression.inputs},
            {number: matrix for number, matrix in self._matrices.items() if number in expression.inputs},
        )


class Zeros(Source):
    """One column of zeros, which takes no memory and has a fingerprint."""

    def __init__(self, length: int, name: str) -> None:
        self.name = name
        self.shape = length, 1
        self.dtype = FLOAT32
        self.layout = StorageLayout("memory")

    def read(self, box: Box, into: Array) -> None:
        into[...] = 0

    @property
    def identity(self) -> Hashable:
        return "zeros", self.shape

    def fingerprint(self) -> Fingerprint:
        return {"content": "zeros"}
