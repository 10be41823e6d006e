"""Record what a function does to its arguments, by calling it once on symbols in place of arrays.

Types are promoted by NumPy's own rules as each operation is recorded. Whatever a symbol cannot record raises
an error, so that a function is never silently taken for another.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from blockmm.errors import InputError
from blockmm.expressions.graph import CONSTANT, INPUT, Expression, Node, Varies
from blockmm.expressions.operations import OPERATIONS
from blockmm.util.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    as_dtype,
    is_bfloat16,
    is_exact,
    native_numeric,
)

_BOOL: DType = np.dtype(bool)
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
# These are recorded as comparisons, since torch's own versions cannot write to a tensor that they are given.
_CLASSIFIERS: dict[np.ufunc, Callable[[Any], "Symbol"]] = {
    np.isnan: lambda value: np.not_equal(value, value),
    np.isinf: lambda value: abs(value) == np.inf,
    np.isfinite: lambda value: abs(value) < np.inf,
}
_ALLOWED = "use operators, NumPy's ufuncs, np.where, np.clip and astype"
_PASS_STATISTICS = "compute it beforehand, as with describe(), and pass it to map"


class NotElementwiseError(InputError, AttributeError):
    """A symbol was asked for an array's method. It is an `AttributeError` so that `hasattr` still works."""


def is_scalar(value: object) -> bool:
    """Tell whether a value is a Python or NumPy number, or an array of no dimensions."""
    return isinstance(value, int | float | complex | np.generic) or (
        type(value) is np.ndarray and value.ndim == 0
    )


def _refuse(what: str, remedy: str = _ALLOWED) -> NoReturn:
    raise InputError(f"map's function is called once, on symbols, and cannot {what}: {remedy}")


class Symbol(NDArrayOperatorsMixin):
    """What the function is given in place of an array. Each operation on it adds a node to its recorder."""

    __pandas_priority__ = 10_000  # so that `series * symbol` is left to the symbol

    def __init__(self, recorder: "Recorder", position: int) -> None:
        self.recorder = recorder
        self.position = position

    @property
    def dtype(self) -> DType:
        return self.recorder.nodes[self.position].dtype

    def __repr__(self) -> str:
        return f"<symbol for {self.dtype} entries>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> "Symbol":
        name = ufunc.__name__
        if method != "__call__":
            _refuse(f"use np.{name}.{method}, which combines entries", _PASS_STATISTICS)
        if name not in OPERATIONS or OPERATIONS[name].numpy is not ufunc:
            _refuse(f"use {name}, which is not one of NumPy's elementwise functions with one result")
        (out,) = options.pop("out", (None,))
        dtype = options.pop("dtype", None)
        if options or not isinstance(out, Symbol | None):
            _refuse(f"give np.{name} {next(iter(options), 'out')}=", "leave it out, or use np.where")
        result = self.recorder.ufunc(ufunc, arguments, None if dtype is None else _numeric(dtype))
        if out is None:
            return result
        # This is `v += 1` or the like, which changes `v` under all its names, and keeps its type.
        if not np.can_cast(result.dtype, out.dtype, "same_kind"):
            _refuse(f"store the {result.dtype} result of {name} in {out.dtype}", "assign it to a new name")
        out.position = result.astype(out.dtype).position
        return out

    def __array_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any], options: dict[str, Any]
    ) -> "Symbol":
        if function is np.where and len(arguments) == 3:
            return self.recorder.where(*arguments)
        if function is np.clip:
            bounds = {name.removeprefix("a_"): bound for name, bound in options.items()}
            if 1 <= len(arguments) <= 3 and bounds.keys() <= {"min", "max"}:
                return self.recorder.clip(*arguments, **bounds)
        if function is np.astype:
            return self.astype(arguments[1], copy=options.get("copy", True))
        _refuse(f"use np.{function.__name__} in this way")

    def __pow__(self, exponent: Any) -> "Symbol":
        """Take the short cuts that NumPy's operator takes, which are quicker and can differ in type."""
        if type(exponent) is int and exponent == 2:
            return self.recorder.ufunc(np.square, [self])
        if type(exponent) is float and exponent == 0.5 and self.dtype.kind in "fc":
            return self.recorder.ufunc(np.sqrt, [self])
        return self.recorder.ufunc(np.power, [self, exponent])

    def astype(self, dtype: object, *, copy: bool = True) -> "Symbol":
        position = self.recorder.converted(self, _numeric(dtype))
        if not copy and position == self.position:
            return self  # As in NumPy, a later `+=` then changes the value under both its names.
        return Symbol(self.recorder, position)

    def clip(self, min: Any = None, max: Any = None) -> "Symbol":
        return self.recorder.clip(self, min, max)

    def __bool__(self) -> NoReturn:
        _refuse("branch on an entry with if, and, or, min or max", "use np.where, &, | or np.maximum")

    def __float__(self) -> NoReturn:
        _refuse("turn an entry into a Python number", "use NumPy's functions, such as np.exp for math.exp")

    __int__ = __index__ = __complex__ = __trunc__ = __float__

    def __round__(self, digits: int | None = None) -> NoReturn:
        _refuse("use round", "use np.rint")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        _refuse("turn its argument into an array")

    def __getitem__(self, key: object) -> NoReturn:
        _refuse("index its argument", "index the matrix or the array before map, as in totals[:, None]")

    def __setitem__(self, key: object, value: object) -> NoReturn:
        _refuse("assign to some entries", "use np.where")

    def __len__(self) -> NoReturn:
        _refuse("count or go through the entries", _PASS_STATISTICS)

    __iter__ = __len__

    def __getattr__(self, name: str) -> NoReturn:
        raise NotElementwiseError(
            f"map's function is called once, on symbols, which have no .{name}: {_ALLOWED}, and compute any "
            "statistic beforehand"
        )


class Recorder:
    """Builds an `Expression` from the operations on its symbols.

    `adopt` is given any array that an operation meets, as when the function uses one from outside itself. It
    returns a symbol for a new `input`, or raises.
    """

    def __init__(self, adopt: Callable[[Any], Any] | None = None) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}
        self._adopt = adopt

    def input(self, number: int, dtype: DType, varies: Varies) -> Symbol:
        return Symbol(self, self._add(Node(INPUT, dtype, varies, number=number)))

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Expression:
        """Call a function on symbols and scalars, and return what it computes."""
        result = function(*arguments)
        if not isinstance(result, Symbol):
            raise InputError(
                f"map's function returned {type(result).__name__}: return one value, computed from its "
                "arguments"
            )
        return self.finish(result)

    def finish(self, result: Symbol) -> Expression:
        """Return the expression for a symbol, without the nodes that it does not need."""
        last = self._operand(result).position
        node = self.nodes[last]
        if not node.is_computed or node.varies != Varies.BY_ENTRY:
            last = self._add(Node("astype", node.dtype, Varies.BY_ENTRY, (last,)))  # a copy to every entry
        needed = {last}
        for position in range(last, -1, -1):
            if position in needed:
                needed.update(self.nodes[position].arguments)
        renumbered = {position: new for new, position in enumerate(sorted(needed))}
        nodes = (self.nodes[position] for position in renumbered)
        return Expression(
            tuple(
                node._replace(arguments=tuple(renumbered[each] for each in node.arguments)) for node in nodes
            )
        )

    def replay(self, expression: Expression, inputs: Mapping[int, Symbol]) -> Symbol:
        """Record an earlier expression again, on other inputs of the same types. This composes two maps."""
        positions: list[int] = []
        for node in expression.nodes:
            arguments = [positions[each] for each in node.arguments]
            if node.operation == INPUT:
                positions.append(inputs[node.number].position)
            elif node.operation == CONSTANT:
                positions.append(self._add(node))
            else:
                positions.append(self._apply(node.operation, arguments, node.dtype).position)
        return Symbol(self, positions[-1])

    def ufunc(self, ufunc: np.ufunc, arguments: Sequence[Any], dtype: DType | None = None) -> Symbol:
        """Record a ufunc, with its arguments converted to the types of the loop that NumPy would choose."""
        operands = [self._operand(argument) for argument in arguments]
        if ufunc in _CLASSIFIERS and isinstance(operands[0], Symbol) and operands[0].dtype.kind == "f":
            return _CLASSIFIERS[ufunc](operands[0])
        if ufunc in _COMPARISONS:
            operands = _with_comparable_integers(operands)
        types = [_type_of(operand) for operand in operands]
        try:
            *taken, given = ufunc.resolve_dtypes((*types, None), signature=(*[None] * ufunc.nin, dtype))
        except TypeError as error:
            names = " and ".join(np.dtype(each).name for each in types)
            raise InputError(
                f"NumPy has no {ufunc.__name__} of {names}: convert with astype first"
            ) from error
        if ufunc is np.power and is_exact(given) and is_scalar(operands[1]) and operands[1] < 0:
            raise InputError("NumPy has no negative powers of integers: convert with astype first")
        return self._apply(ufunc.__name__, list(map(self.converted, operands, taken)), given)

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Symbol:
        choices = [self._operand(if_true), self._operand(if_false)]
        dtype = _common_dtype(choices)
        mask = self.converted(self._operand(condition), _BOOL)
        return self._apply("where", [mask, *(self.converted(each, dtype) for each in choices)], dtype)

    def clip(self, values: Any, min: Any = None, max: Any = None) -> Symbol:
        values = self._operand(values)
        # As in NumPy, a Python integer beyond the type's range is no bound at all.
        if isinstance(values, Symbol) and values.dtype.kind in "iu":
            limits = np.iinfo(values.dtype)
            min = None if type(min) is int and min <= limits.min else min
            max = None if type(max) is int and max >= limits.max else max
        if min is None and max is None:
            return Symbol(self, values.position)
        if min is None or max is None:
            return (
                self.ufunc(np.minimum, [values, max])
                if min is None
                else self.ufunc(np.maximum, [values, min])
            )
        operands = [values, self._operand(min), self._operand(max)]
        dtype = _common_dtype(operands)
        if is_bfloat16(dtype):
            dtype = FLOAT32  # NumPy has no clip of its own for that type.
        return self._apply("clip", [self.converted(each, dtype) for each in operands], dtype)

    def converted(self, operand: Any, dtype: DType) -> int:
        """Return the position of a node that holds a symbol or a scalar in the given type."""
        dtype = _numeric(dtype)
        if isinstance(operand, Symbol):
            is_unchanged = operand.dtype == dtype
            return (
                operand.position
                if is_unchanged
                else self._apply("astype", [operand.position], dtype).position
            )
        try:
            constant = np.array(operand, dtype)
        except OverflowError as error:
            raise InputError(
                f"{operand} does not fit {dtype}, in which NumPy would work: convert with astype first"
            ) from error
        return self._add(Node(CONSTANT, dtype, Varies.NEVER, bits=constant.tobytes()))

    def _operand(self, value: Any) -> Any:
        """Return an operation's argument as a symbol or a scalar."""
        if isinstance(value, Symbol):
            if value.recorder is not self:
                _refuse("use a symbol from another call of map", "pass that matrix to map")
            return value
        if is_scalar(value):
            return value
        if self._adopt is None:
            _refuse(f"use a {type(value).__name__}")
        return self._adopt(value)

    def _apply(self, operation: str, arguments: Sequence[int], dtype: DType) -> Symbol:
        varies = reduce(or_, (self.nodes[position].varies for position in arguments))
        return Symbol(self, self._add(Node(operation, _numeric(dtype), varies, tuple(arguments))))

    def _add(self, node: Node) -> int:
        """Return a node's position, adding it unless an equal one has been recorded."""
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]


def _numeric(dtype: object) -> DType:
    return native_numeric(as_dtype(dtype), "a value in map's function")


def _type_of(operand: Any) -> Any:
    """Return an operand's dtype, or a Python number's class, which NumPy adapts to the other operand."""
    if type(operand) in (int, float, complex):
        return type(operand)
    return operand.dtype if isinstance(operand, Symbol) else _numeric(np.asarray(operand).dtype)


def _common_dtype(operands: Sequence[Any]) -> DType:
    return np.result_type(*(each.dtype if isinstance(each, Symbol) else each for each in operands))


def _with_comparable_integers(operands: Sequence[Any]) -> list[Any]:
    """Widen a Python integer that the other side's type cannot hold, since NumPy compares those exactly."""
    (dtype, *_) = [each.dtype for each in operands if isinstance(each, Symbol)] or [FLOAT64]
    if not is_exact(dtype):
        return list(operands)

    def comparable(number: int) -> Any:
        if _fits(number, INT64 if dtype == _BOOL else dtype):
            return number
        return np.int64(number) if _fits(number, INT64) else np.float64(np.inf if number > 0 else -np.inf)

    return [comparable(each) if type(each) is int else each for each in operands]


def _fits(number: int, dtype: DType) -> bool:
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
