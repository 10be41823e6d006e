"""Join the last few transforms of a view into one expression, for a device to apply to what lies beneath.

So a map of PLINK's genotypes, or of standardised int8, still travels to a GPU as one byte for each entry.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from blockmm.expressions.graph import Expression, Varies
from blockmm.expressions.tracing import Recorder, Symbol
from blockmm.matrix.mapped import Map
from blockmm.matrix.mean_and_scale import missing_marker
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Source
from blockmm.matrix.standardized import CentreAndScale, MarkMissing
from blockmm.matrix.transforms import Transform
from blockmm.matrix.view import View
from blockmm.util.dtypes import FLOAT64, Array, DType
from blockmm.util.geometry import Box


class Fused(NamedTuple):
    """The last few transforms of some view, as an expression of the entries before them.

    It does not refer to the view, and so serves a view of a copy as well. Its other inputs are the vectors of
    those transforms, numbered from 1 in their order.
    """

    expression: Expression
    steps: int  # how many transforms there are
    input_dtype: DType

    def input_of(self, view: Source) -> Source:
        """Return the entries of a view as they are before the fused transforms."""
        for _ in range(self.steps):
            assert isinstance(view, View)
            assert view.before_last_transform
            view = view.before_last_transform
        return view

    def operands_for(self, view: Source, box: Box) -> dict[int, Array]:
        """Return the expression's other inputs for a box of a view. This may have to measure them."""
        assert isinstance(view, View)
        view.measure_if_needed()
        steps = list(zip(view.transforms, view.parts_of_domains(Selection(*box)), strict=True))
        vectors = [vector for transform, part in steps[-self.steps :] for vector in _vectors(transform, part)]
        return {number: vectors[number - 1] for number in self.expression.inputs if number}


def fusions_of(view: Source) -> Iterator[Fused]:
    """Yield the ways to fuse a view that ends in a map: that map alone, and then ever more before it."""
    if not isinstance(view, View) or not view.transforms or not isinstance(view.transforms[-1], Map):
        return
    input_dtypes = [view.source.dtype, *(transform.dtype for transform in view.transforms)]
    for first in reversed(range(len(view.transforms))):
        if not _can_be_fused(view.transforms[first]):
            return
        recorder = Recorder()
        value = recorder.input(0, input_dtypes[first], Varies.BY_ENTRY)
        numbers = itertools.count(1)
        for transform in view.transforms[first:]:
            value = _record(transform, value, numbers)
        yield Fused(recorder.finish(value), len(view.transforms) - first, input_dtypes[first])


def _can_be_fused(transform: Transform) -> bool:
    """Tell whether a transform is an expression whose operands are vectors that float64 holds exactly."""
    if isinstance(transform, Map):
        return all(1 in operand.shape and _fits_float64(operand) for operand in transform.operands.values())
    return isinstance(transform, CentreAndScale | MarkMissing)


def _fits_float64(values: Array) -> bool:
    if values.dtype.kind in "iu" and values.size:
        return int(values.min()) >= -(2**53) and int(values.max()) <= 2**53
    return values.dtype.kind != "c"


def _vectors(transform: Transform, part: Selection) -> list[Array]:
    """Return the operands of a transform for a part of its domain, in the order that `_record` gives them."""
    if isinstance(transform, Map):
        return list(transform.operands_for(part).values())
    if isinstance(transform, CentreAndScale):
        mean_and_scale = transform.mean_and_scale(part)
        return [mean_and_scale.mean, mean_and_scale.scale]
    return []


def _record(transform: Transform, value: Symbol, numbers: Iterator[int]) -> Symbol:
    """Record what a transform does on the host, with the next of `numbers` for each of its operands."""
    recorder = value.recorder
    if isinstance(transform, Map):
        inputs = {0: value}
        for number in transform.operands:
            node = transform.expression.inputs[number]
            inputs[number] = recorder.input(next(numbers), node.dtype, node.varies)
        return recorder.replay(transform.expression, inputs)

    assert isinstance(transform, CentreAndScale | MarkMissing)
    if isinstance(transform, MarkMissing):
        result = value.astype(transform.dtype)
        filler = math.nan
    else:
        # `BY_ROW` may be the wrong side. That is harmless, since each step with them varies by entry anyway.
        mean, scale = (recorder.input(next(numbers), FLOAT64, Varies.BY_ROW) for _ in range(2))
        result = ((value.astype(FLOAT64) - mean) / scale).astype(transform.dtype)
        filler = 0.0
    marker = missing_marker(transform.missing, value.dtype)
    if marker is None:
        return result
    is_missing = value != value if math.isnan(marker) else value == value.dtype.type(marker)
    return recorder.where(is_missing, transform.dtype.type(filler), result)
