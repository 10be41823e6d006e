"""Carry the error of an expression's input through it, to tell a wrong result from a rounded one.

Each step is tried at the ends of its arguments' ranges. Where a range holds a jump, as at the edge of a
comparison, the error grows to cover both sides, and is infinite if one of them is NaN.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from blockmm.expressions.graph import CONSTANT, INPUT, Expression, Node
from blockmm.expressions.operations import OPERATIONS
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, DType, is_bfloat16, is_exact, unit_roundoff

_EQUALITIES = "equal", "not_equal"
# Between two arguments, these may give values far beyond those at both.
_ERRATIC = "bitwise_and", "bitwise_or", "bitwise_xor", "sin", "cos", "tan"
_MAX_SMOOTH_ERROR = 0.1  # of such a function's argument


class _Estimate(NamedTuple):
    values: Array
    errors: Array  # in float64: how far each true value may be from these


def propagate_errors(
    expression: Expression, values: Array, errors: Array, operands: Mapping[int, Array]
) -> tuple[Array, Array]:
    """Evaluate an expression whose input 0 is `values` give or take `errors`, and bound its results' errors.

    The `operands` are exact. The bounds also allow for another library's rounding of each step.
    """
    found: list[_Estimate] = []
    with np.errstate(all="ignore"):
        for node in expression.nodes:
            if node.operation == CONSTANT:
                found.append(_Estimate(node.constant, np.zeros(())))
            elif node.operation != INPUT:
                found.append(_step(node, [found[each] for each in node.arguments]))
            elif node.number:
                found.append(_Estimate(operands[node.number], np.zeros(())))
            elif is_exact(node.dtype):
                found.append(_Estimate(np.rint(values).astype(node.dtype), np.rint(errors)))
            else:
                found.append(_Estimate(values.astype(node.dtype), errors + _spacing(values, node.dtype)))
    return found[-1]


def _step(node: Node, arguments: list[_Estimate]) -> _Estimate:
    """Apply one operation, and bound its error by how far its results move within the arguments' ranges."""
    operation = OPERATIONS[node.operation]
    shape = np.broadcast_shapes(*(each.values.shape for each in arguments))

    def evaluate(*values: Array) -> Array:
        results = np.empty(shape, node.dtype)
        operation.numpy(*values, out=results)
        return results

    results = evaluate(*(each.values for each in arguments))
    errors = np.zeros(shape)
    for trial in itertools.product(*map(_trial_values, arguments)):
        errors = np.maximum(errors, _distance(evaluate(*trial), results))
    inherited = sum((each.errors for each in arguments), np.zeros(shape))
    # The trials miss what happens strictly inside a range, so those cases follow.
    if node.operation in _EQUALITIES:
        gap = _distance(arguments[0].values, arguments[1].values)
        errors[(inherited > 0) & (gap <= inherited)] = 1
    if node.operation in _ERRATIC:
        errors[inherited > _MAX_SMOOTH_ERROR] = np.inf
    if node.operation == "tan":
        errors[_distance(np.cos(arguments[0].values), np.zeros(())) <= 2 * inherited] = np.inf  # a pole
    if node.operation != "where":
        errors[np.isinf(inherited)] = np.inf  # Such an argument may even be NaN.
    if not is_exact(node.dtype):
        # Two libraries may differ by `ulps`, and results of unequal arguments by one more rounding.
        errors += (operation.ulps + (errors > 0)) * _spacing(results, node.dtype)
    return _Estimate(results, errors)


def _trial_values(estimate: _Estimate) -> list[Array]:
    """Return the values themselves, the ends of their ranges, and 0 where that lies within a range."""
    values, errors = estimate
    if not errors.any():
        return [values]
    if values.dtype.kind == "b":
        return [values, values ^ (errors > 0)]
    low, high = values - errors, values + errors
    trials = low, high, np.where((low <= 0) & (high >= 0), 0, values)
    return [values, *(np.where(errors > 0, each.astype(values.dtype), values) for each in trials)]


def _distance(first: Array, second: Array) -> Array:
    """Return the magnitudes of differences. NaN equals NaN, and is infinitely far from a number."""
    gaps = np.abs(first.astype(FLOAT64) - second.astype(FLOAT64))
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(is_same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def _spacing(values: Array, dtype: DType) -> Array:
    """Return a unit in the last place of finite values, plus what a device may flush to zero."""
    tiny = float(np.finfo(FLOAT32 if is_bfloat16(dtype) else dtype).tiny)
    spacing = 2 * unit_roundoff(dtype) * np.abs(values.astype(FLOAT64)) + tiny
    return np.where(np.isfinite(spacing), spacing, 0)
