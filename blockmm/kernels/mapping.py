"""Apply an operand's maps on the device, so that it is read and uploaded as it is stored.

A *step* adds the product of two *panels* to a *tile* of sums. A panel holds rows of A or columns of B, its
*lines*, over a stretch of k, the summed dimension, whose length is the *depth*. A *lane* is one pipeline on
one device.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from blockmm.expressions import host
from blockmm.expressions.graph import Expression
from blockmm.expressions.properties import library_difference
from blockmm.expressions.tracing import Recorder
from blockmm.kernels import elementwise
from blockmm.kernels.base import ErrorBound, Upload
from blockmm.kernels.engine import Engine
from blockmm.kernels.panels import Panel, PanelTransform
from blockmm.kernels.prologue import Prologue
from blockmm.kernels.tensors import Arena
from blockmm.matrix.fused import Fused
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import SIDES, Side


class _Vector(NamedTuple):
    """One of an expression's operands, for one panel."""

    values: Array  # one row or one column, which broadcasts over the panel
    start: int = 0  # where the values begin in their row of the parameters that were uploaded


@dataclass(frozen=True)
class PanelMap(PanelTransform):
    """Evaluates an expression for each entry of a panel. Each of its vectors is a row of the parameters."""

    expression: Expression
    vectors: Mapping[int, _Vector]  # by their numbers as inputs

    @classmethod
    def of(cls, expression: Expression, operands: Mapping[int, Array]) -> Self:
        return cls(expression, {number: _Vector(values) for number, values in operands.items()})

    @property
    def parameters(self) -> Array:
        """The vectors as the rows of one float64 matrix, padded with zeros, which is uploaded at once."""
        longest = max((vector.values.size for vector in self.vectors.values()), default=0)
        rows = np.zeros((len(self.vectors), longest))
        for row, vector in zip(rows, self.vectors.values(), strict=True):
            row[: vector.values.size] = vector.values.ravel()
        return rows

    @property
    def T(self) -> Self:
        vectors = {number: _Vector(values.T, start) for number, (values, start) in self.vectors.items()}
        return replace(self, vectors=vectors)

    def of_lines(self, lines: slice) -> tuple[Self, slice]:
        """Return the map for some of a panel's lines, and the columns of the parameters that go with it.

        Those are all of them, since some vectors may go by depth. One that goes by line notes its new start.
        """
        vectors = {
            number: _Vector(values[lines], start + (lines.start or 0))
            if len(values) > 1
            else _Vector(values, start)
            for number, (values, start) in self.vectors.items()
        }
        return replace(self, vectors=vectors), slice(None)

    def apply(self, stored: Array, into: Array) -> None:
        results = np.empty(stored.shape, self.expression.dtype)
        operands = {number: vector.values for number, vector in self.vectors.items()}
        host.evaluate(self.expression, {0: stored} | operands, results)
        into[...] = results

    def on_device(self, parameters: Tensor | None, scratch: Arena) -> dict[int, Tensor]:
        """Return the vectors in their own types and shapes, from the parameters that were uploaded."""
        tensors = {}
        for row, (number, (values, start)) in enumerate(self.vectors.items()):
            assert parameters is not None
            uploaded = parameters[row, start : start + values.size]
            tensors[number] = (
                scratch.flat(values.size, torch_dtype(values.dtype)).copy_(uploaded).view(values.shape)
            )
        return tensors


@dataclass(frozen=True)
class Mapped(Prologue):
    """Evaluates each panel's `PanelMap` into a copy, which is then multiplied."""

    maps: tuple[Fused | None, Fused | None]  # of A and of B, or None for an operand that is not mapped here

    def upload(self, side: Side) -> Upload:
        fused = self.maps[SIDES.index(side)]
        if fused is None:
            return self.gemm.upload(side)
        return Upload(fused.input_dtype, _count_vectors(fused.expression), is_untransformed=True)

    def _mapped_sides(self, rows: int, columns: int) -> list[tuple[int, Expression]]:
        """Return the lines of each panel that is mapped here, each with its expression."""
        sides = zip((rows, columns), self.maps, strict=True)
        dtype = self.arithmetic.panel_dtype
        return [(lines, _converted(fused.expression, dtype)) for lines, fused in sides if fused]

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        total = self.gemm.workspace_bytes(rows, depth, columns, lane)
        for lines, expression in self._mapped_sides(rows, columns):
            total += lines * depth * self.arithmetic.panel_bytes + ALIGNMENT
            total += _count_vectors(expression) * (8 * max(lines, depth) + ALIGNMENT)
            total += elementwise.scratch_bytes(expression, lines, depth, lane)
        return total

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        return self.gemm.step_seconds(rows, depth, columns, lane) + sum(
            elementwise.seconds(expression, lines * depth, lane)
            for lines, expression in self._mapped_sides(rows, columns)
        )

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        return f"{self.gemm.describe(rows, depth, columns, lane)}, mapped as it is multiplied"

    def error(self, depth: int) -> ErrorBound:
        # The host's check takes its entries from NumPy, whose functions differ a little from the device's.
        difference = sum(library_difference(fused.expression) for fused in self.maps if fused)
        error = self.gemm.error(depth)
        return error._replace(entrywise=error.entrywise + difference)

    def prepare(
        self, panel: Panel, side: Side, lane: Processor, scratch: Arena, partner_lines: int | None = None
    ) -> Panel:
        return self.gemm.prepare(self._mapped(panel, lane, scratch), side, lane, scratch, partner_lines)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        a = self._mapped(a, engine.lane, scratch)
        b = self._mapped(b, engine.lane, scratch)
        self.gemm.step(tile, a, b, accumulate, engine, scratch)

    def _mapped(self, panel: Panel, lane: Processor, scratch: Arena) -> Panel:
        """Return a mapped copy of a panel in `scratch`, or the panel itself if it has no map."""
        transform = panel.statistics.transform
        if not isinstance(transform, PanelMap):
            return panel
        dtype = self.arithmetic.panel_dtype
        values = scratch.take_like(panel.values, torch_dtype(dtype))
        temporaries = scratch.rest()
        inputs = {0: panel.values} | transform.on_device(panel.parameters, temporaries)
        elementwise.evaluate(_converted(transform.expression, dtype), inputs, values, lane, temporaries)
        return Panel(values, None, panel.statistics._replace(transform=None))


def _count_vectors(expression: Expression) -> int:
    return len(expression.inputs.keys() - {0})


@lru_cache(maxsize=64)  # The planner asks for every tile size that it tries.
def _converted(expression: Expression, dtype: DType) -> Expression:
    """Return an expression whose results are converted to another type, if they do not have it."""
    recorder = Recorder()
    inputs = {
        number: recorder.input(number, node.dtype, node.varies) for number, node in expression.inputs.items()
    }
    return recorder.finish(recorder.replay(expression, inputs).astype(dtype))
