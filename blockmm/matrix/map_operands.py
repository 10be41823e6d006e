"""Turn a function and its operands into a `Map`, checking that they broadcast and that labels agree."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from blockmm.errors import BudgetError, InputError
from blockmm.expressions.graph import Varies
from blockmm.expressions.tracing import Recorder, Symbol, is_scalar
from blockmm.matrix.array_labels import labels_of_axis
from blockmm.matrix.labels import Sides, check_alignment
from blockmm.matrix.mapped import Map, Part
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Source
from blockmm.util.dtypes import Array, is_exact, native_numeric
from blockmm.util.host import usable_memory
from blockmm.util.units import format_bytes, format_shape


@runtime_checkable
class LazyMatrix(Protocol):
    """What is needed here of a `Matrix`, whose own module imports this one."""

    @property
    def view(self) -> Source: ...
    @property
    def selection(self) -> Selection: ...
    @property
    def transposed(self) -> bool: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def labels(self) -> Sides: ...
    @property
    def declares_missing(self) -> bool: ...


def record_map(
    matrix: LazyMatrix, function: Callable[..., Any], others: Sequence[Any]
) -> tuple[Map, dict[int, Part], bool]:
    """Call `function` on symbols for the matrix and for `others`.

    Return the transform, the lazy matrices that it reads by their numbers as inputs, and whether any of those
    declares that NaN is missing.
    """
    _require_callable(function, 1 + len(others))
    operands = _Operands(matrix)
    symbols = [operands.entry, *(other if is_scalar(other) else operands.add(other) for other in others)]
    expression = operands.recorder.call(function, symbols)
    arrays = {number: array for number, array in operands.arrays.items() if number in expression.inputs}
    matrices = {
        number: each for number, each in operands.matrices.items() if number in (0, *expression.inputs)
    }
    transform = Map(matrix.selection, matrix.view.dtype, expression, arrays, matrix.view.name)
    parts = {
        number: Part(each.view, each.transposed != matrix.transposed) for number, each in matrices.items()
    }
    declares_missing = any(each.declares_missing for each in matrices.values())
    return transform, parts, declares_missing and not is_exact(expression.dtype)


def _require_callable(function: object, count: int) -> None:
    """Refuse anything but a function of `count` arguments. A ufunc would take one more as its `out`."""
    if not callable(function):
        raise InputError(f"map takes a function, such as np.log1p, not {function!r:.60}")
    try:
        if isinstance(function, np.ufunc):
            fits = function.nin == count
        else:
            fits = bool(inspect.signature(function).bind(*range(count)))
    except TypeError:
        fits = False
    except ValueError:
        fits = True  # Some built-in functions have no signature.
    if not fits:
        raise InputError(
            f"map's function must take {count} arguments: the matrix's entry, and one for each other operand"
        )


class _Operands:
    """The inputs of one function: `arrays`, which are copied, and `matrices`, which stay lazy."""

    def __init__(self, matrix: LazyMatrix) -> None:
        self.recorder = Recorder(adopt=self.add)
        self.entry = self.recorder.input(0, matrix.view.dtype, Varies.BY_ENTRY)
        self.arrays: dict[int, Array] = {}
        self.matrices = {0: matrix}
        self._matrix = matrix

    def add(self, other: Any) -> Symbol:
        """Take one more operand, and return its symbol."""
        if isinstance(other, np.ma.MaskedArray):
            raise InputError("an operand of map is masked: pass .filled(0) or .filled(np.nan)")
        # Sparse types have `nnz`. The object is not asked, since pandas offers its labels as attributes.
        if not hasattr(other, "shape") or hasattr(type(other), "nnz"):
            other = _list_as_array(other)
        shape = tuple(other.shape)
        self._require_broadcasts(shape)
        self._check_labels(other, shape)
        number = len(self.arrays) + len(self.matrices)
        # A whole matrix stays lazy. One row or column is small, and is copied like an array.
        if isinstance(other, LazyMatrix) and len(shape) == 2 and 1 not in shape:
            self.matrices[number] = other
            return self.recorder.input(number, other.view.dtype, Varies.BY_ENTRY)
        array = self._copy_as_stored(other, shape)
        self.arrays[number] = array
        by_row = Varies.BY_ROW if array.shape[0] != 1 else Varies.NEVER
        by_column = Varies.BY_COLUMN if array.shape[1] != 1 else Varies.NEVER
        return self.recorder.input(number, array.dtype, by_row | by_column)

    def _require_broadcasts(self, shape: tuple[int, ...]) -> None:
        ours = self._matrix.shape
        sides = zip(reversed(shape), reversed(ours), strict=False)
        if len(shape) <= len(ours) and all(theirs in (1, side) for theirs, side in sides):
            return
        if len(ours) == 2 and shape == ours[:1]:
            remedy = "for one value for each row, give a column, such as np.asarray(values)[:, None]"
        else:
            remedy = "give one value for each row, for each column or for each entry"
        raise InputError(
            f"an operand of map has shape {shape}, which does not broadcast to the {format_shape(ours)} of "
            f"{self._matrix.view.name}: {remedy}"
        )

    def _check_labels(self, other: Any, shape: tuple[int, ...]) -> None:
        """Compare the labels of each of the operand's axes with those of the side that it lies along."""
        for axis in range(-len(shape), 0):
            if shape[axis] == 1:
                continue
            theirs = other.labels[axis] if isinstance(other, LazyMatrix) else labels_of_axis(other, axis)
            side = "entries" if len(self._matrix.shape) == 1 else ("rows", "columns")[axis]
            what = f"the {side} of {self._matrix.view.name}", "those of an operand of map"
            check_alignment(self._matrix.labels[axis], theirs, what)

    def _copy_as_stored(self, other: Any, shape: tuple[int, ...]) -> Array:
        """Copy an operand, so that later changes to it change nothing, in the orientation of the source."""
        needed = math.prod(shape) * getattr(getattr(other, "dtype", None), "itemsize", 8)
        if needed > usable_memory() // 2:
            raise BudgetError(
                f"map copies its arrays, and one takes {format_bytes(needed)}: "
                "give blockmm.open_matrix(array) instead, which is read a part at a time"
            )
        values = np.atleast_2d(np.asarray(other))
        dtype = native_numeric(values.dtype, "an operand of map")
        return np.array(values.T if self._matrix.transposed else values, dtype, order="C")


def _list_as_array(other: Any) -> Array:
    """Convert a list of numbers, and refuse whatever else is not a dense array."""
    try:
        values = np.asarray(other)
    except ValueError as error:
        raise InputError("an operand of map has rows of different lengths: give an array") from error
    if not values.ndim:
        raise InputError(
            f"an operand of map is a {type(other).__name__}: give a number, an array or an opened matrix"
        )
    return values
