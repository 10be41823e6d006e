"""Hold the function that turns a product's scores into the entries of a lazy matrix."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from blockmm.expressions.graph import CONSTANT, Expression, Varies
from blockmm.expressions.properties import is_symmetric
from blockmm.expressions.tracing import Recorder
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import Selection
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box


@dataclass(frozen=True, eq=False)
class EntryMap:
    """An expression whose input 0 is the score. Its other inputs lie as the product does.

    Those are keyed by number. The `arrays` broadcast over the product, and the `matrices` have its shape.
    """

    expression: Expression
    arrays: Mapping[int, Array] = field(default_factory=dict)
    matrices: Mapping[int, Matrix] = field(default_factory=dict)

    @classmethod
    def identity(cls, dtype: DType) -> "EntryMap":
        """Return the map that leaves scores as they are."""
        recorder = Recorder()
        return cls(recorder.finish(recorder.input(0, dtype, Varies.BY_ENTRY)))

    @property
    def is_identity(self) -> bool:
        return self.expression == EntryMap.identity(self.expression.dtype).expression

    def between(self, score_dtype: DType, dtype: DType) -> "EntryMap":
        """Return the same map for scores of another type, and with its results converted to `dtype`."""
        recorder = Recorder()
        inputs = {}
        for number, node in self.expression.inputs.items():
            # Only input 0, the score, arrives in another type than the expression was recorded for.
            given_dtype = score_dtype if number == 0 else node.dtype
            inputs[number] = recorder.input(number, given_dtype, node.varies).astype(node.dtype)
        result = inputs[0] if self.is_identity else recorder.replay(self.expression, inputs)
        return replace(self, expression=recorder.finish(result.astype(dtype)))

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether symmetric scores are known to give symmetric entries."""
        return not self.matrices and is_symmetric(self.expression, self.arrays)

    @cached_property
    def digest(self) -> str:
        """A text that stands for the expression and its arrays. Stored results are recognised by it."""
        digest = hashlib.sha256(self.expression.text.encode())
        for array in self.arrays.values():
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def chooses(self, test: np.ufunc) -> bool:
        """Tell whether `np.where` may give a constant that passes a test, such as `np.isnan`, on purpose."""
        expression = self.expression
        choices = (node for node in expression.nodes if node.operation == "where")
        arguments = (argument for node in choices for argument in expression.arguments_of(node))
        return any(node.operation == CONSTANT and test(node.constant) for node in arguments)

    def shapes(self, rows: int, columns: int) -> dict[int, tuple[int, int]]:
        """Return the shapes of the other inputs for a rectangle of this size."""
        return {
            number: (
                rows if Varies.BY_ROW in node.varies else 1,
                columns if Varies.BY_COLUMN in node.varies else 1,
            )
            for number, node in self.expression.inputs.items()
            if number
        }

    def operands_for(self, box: Box) -> dict[int, Array]:
        """Return the other inputs for a rectangle of the product, which reads any matrices."""
        operands = {number: Selection(*box).take_broadcast(array) for number, array in self.arrays.items()}
        return operands | {number: matrix.read(box) for number, matrix in self.matrices.items()}
