"""List every operation that an expression may hold, with what NumPy and torch call it and what it costs.

NumPy defines the results. torch's function is given only for the kinds of arguments on which it agrees with
NumPy, at NaN and infinity too.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blockmm.util.dtypes import Array

# The costs of an operation, as multiples of the time of an addition within the processor's cache.
_CHEAP = 1
_DIVISION = 2
_CHOICE = 4  # torch does not vectorise what makes or reads a mask
_TRANSCENDENTAL = 8

# Two libraries' values of a transcendental function may differ by so many units in the last place. CUDA
# promises at most 4 for those below, and NumPy's vectorised versions promise the same.
_LIBRARY_ULPS = 8


class Operation(NamedTuple):
    """One elementwise function, all of whose arguments have already been converted to the types it takes."""

    numpy: Callable[..., Any]  # takes the arguments, and `out`
    torch: str | None = None  # the name of torch's function, which likewise takes `out`
    torch_kinds: str = ""  # the kinds of type, as NumPy's letters, for which that function agrees with NumPy
    cost: int = _CHEAP
    ulps: int = 0  # by how many units in the last place the two may differ on equal arguments
    is_commutative: bool = False
    # A bound on its relative condition number: the factor by which it magnifies an argument's relative error.
    condition: float = math.inf


def _astype(values: Array, out: Array) -> None:
    # NumPy would drop an imaginary part too, but with a warning for every piece.
    np.copyto(out, values if out.dtype.kind in "bc" else values.real, casting="unsafe")


def _where(condition: Array, if_true: Array, if_false: Array, out: Array) -> None:
    """Choose by arithmetic on the bits, since `np.where` stalls on every branch that it mispredicts."""
    if out.itemsize > 8:
        out[...] = np.where(condition, if_true, if_false)
        return
    bits = np.dtype(f"u{out.itemsize}")
    changes = np.bitwise_xor(if_true.view(bits), if_false.view(bits), out=np.empty(out.shape, bits))
    changes *= condition
    np.bitwise_xor(if_false.view(bits), changes, out=out.view(bits))


def _clip(values: Array, low: Array, high: Array, out: Array) -> None:
    np.clip(values, low, high, out=out)


def _transcendental(ufunc: np.ufunc, torch: str, condition: float = math.inf) -> Operation:
    return Operation(ufunc, torch, "f", _TRANSCENDENTAL, _LIBRARY_ULPS, condition=condition)


_UFUNCS = [
    # Arithmetic. Complex products are rounded differently by each library, so those are left to NumPy.
    Operation(np.add, "add", "biuf", is_commutative=True),
    Operation(np.subtract, "sub", "iuf"),
    Operation(np.multiply, "mul", "biuf", is_commutative=True, condition=1),
    Operation(np.divide, "div", "f", _DIVISION, condition=1),
    Operation(np.negative, "neg", "iuf", condition=1),
    Operation(np.absolute, "abs", "iuf", condition=1),
    Operation(np.fabs, "abs", "f", condition=1),
    Operation(np.square, "square", "iuf", condition=2),
    Operation(np.reciprocal, "reciprocal", "f", _DIVISION, condition=1),
    Operation(np.sqrt, "sqrt", "f", _DIVISION, ulps=1, condition=0.5),  # torch's is not always nearest.
    Operation(np.maximum, "maximum", "biuf", is_commutative=True, condition=1),
    Operation(np.minimum, "minimum", "biuf", is_commutative=True, condition=1),
    Operation(np.fmax, "fmax", "biuf", is_commutative=True, condition=1),
    Operation(np.fmin, "fmin", "biuf", is_commutative=True, condition=1),
    Operation(np.sign, "sign", "iu"),  # torch gives 0 for NaN.
    Operation(np.floor, "floor", "f"),
    Operation(np.ceil, "ceil", "f"),
    Operation(np.trunc, "trunc", "f"),
    Operation(np.rint, "round", "f"),
    # Comparisons and logic
    Operation(np.equal, "eq", "biuf", _CHOICE, is_commutative=True),
    Operation(np.not_equal, "ne", "biuf", _CHOICE, is_commutative=True),
    Operation(np.less, "lt", "biuf", _CHOICE),
    Operation(np.less_equal, "le", "biuf", _CHOICE),
    Operation(np.greater, "gt", "biuf", _CHOICE),
    Operation(np.greater_equal, "ge", "biuf", _CHOICE),
    Operation(np.logical_and, "logical_and", "biuf", _CHOICE, is_commutative=True),
    Operation(np.logical_or, "logical_or", "biuf", _CHOICE, is_commutative=True),
    Operation(np.logical_xor, "logical_xor", "biuf", _CHOICE, is_commutative=True),
    Operation(np.logical_not, "logical_not", "biuf", _CHOICE),
    Operation(np.bitwise_and, "bitwise_and", "biu", is_commutative=True),
    Operation(np.bitwise_or, "bitwise_or", "biu", is_commutative=True),
    Operation(np.bitwise_xor, "bitwise_xor", "biu", is_commutative=True),
    Operation(np.invert, "bitwise_not", "biu"),
    # Transcendental functions
    _transcendental(np.exp, "exp"),
    _transcendental(np.exp2, "exp2"),
    _transcendental(np.expm1, "expm1"),
    _transcendental(np.log, "log"),
    _transcendental(np.log2, "log2"),
    _transcendental(np.log10, "log10"),
    _transcendental(np.log1p, "log1p"),
    _transcendental(np.sin, "sin"),
    _transcendental(np.cos, "cos"),
    _transcendental(np.tan, "tan"),
    _transcendental(np.arcsin, "asin"),
    _transcendental(np.arccos, "acos"),
    _transcendental(np.arctan, "atan", condition=1),
    _transcendental(np.tanh, "tanh", condition=1),
    _transcendental(np.arcsinh, "asinh", condition=1),
    _transcendental(np.arccosh, "acosh"),
    _transcendental(np.arctanh, "atanh"),
    _transcendental(np.power, "pow"),
    _transcendental(np.float_power, "pow"),
    _transcendental(np.hypot, "hypot")._replace(is_commutative=True),
    # These see the sign of a zero or a NaN, which the libraries' other functions do not always give alike.
    *map(Operation, (np.signbit, np.copysign)),
    Operation(np.arctan2, cost=_TRANSCENDENTAL),
    # torch lacks these, or treats zeros, overflow or cancellation in its own way.
    *map(Operation, (np.isnan, np.isinf, np.isfinite, np.positive, np.conjugate, np.heaviside)),
    *map(Operation, (np.left_shift, np.right_shift, np.bitwise_count)),
    *map(Operation, (np.degrees, np.radians, np.deg2rad, np.rad2deg)),
    *(
        Operation(ufunc, cost=_TRANSCENDENTAL)
        for ufunc in (np.floor_divide, np.remainder, np.fmod, np.gcd, np.lcm, np.ldexp, np.nextafter)
    ),
    *(
        Operation(ufunc, cost=_TRANSCENDENTAL)
        for ufunc in (np.spacing, np.cbrt, np.sinh, np.cosh, np.logaddexp, np.logaddexp2)
    ),
]

OPERATIONS: dict[str, Operation] = {operation.numpy.__name__: operation for operation in _UFUNCS} | {
    "astype": Operation(_astype, "copy", "biuf", condition=1),
    "where": Operation(_where, "where", "biuf", _CHOICE, condition=1),
    "clip": Operation(_clip, "clamp", "iuf", condition=1),
}
