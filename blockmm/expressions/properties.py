"""Prove things about an expression without evaluating it for every entry of a matrix.

Each answer is cautious: True is certain, and False may only mean that no proof was found.
"""

import math
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from blockmm.expressions.graph import CONSTANT, INPUT, Expression, Node, Varies
from blockmm.expressions.operations import OPERATIONS
from blockmm.util.dtypes import Array, is_exact, unit_roundoff

_MAX_COMBINATIONS = 1 << 16  # of the values of a row vector and a column vector, that are tried


class _Possible(NamedTuple):
    """The values that a node takes where the matrix's entry is 0."""

    values: Array  # a vector
    # `BY_ROW` or `BY_COLUMN` if there is a value for each, in order. Otherwise they are just a set.
    varies: Varies


def keeps_zeros(expression: Expression, operands: Mapping[int, Array]) -> bool:
    """Tell whether an entry of 0 gives 0 wherever it lies, so that a sparse matrix stays sparse.

    `operands` holds the other inputs by number. Their values matter: `v / total` is NaN for a total of 0.
    """
    possible: list[_Possible] = []
    for node in expression.nodes:
        if node.operation == CONSTANT:
            found = _Possible(node.constant.ravel(), node.varies)
        elif node.operation == INPUT:
            values = operands[node.number].ravel() if node.number else np.zeros(1, node.dtype)
            found = _Possible(values, node.varies)
        elif (combined := _combine(node, [possible[each] for each in node.arguments])) is not None:
            found = combined
        else:
            return False
        possible.append(found)
    # The bits are compared, since a later step could tell -0.0 from the 0.0 that a sparse matrix implies.
    return not np.ascontiguousarray(possible[-1].values).view(np.uint8).any()


def _combine(node: Node, arguments: list[_Possible]) -> _Possible | None:
    """Apply an operation to all the arguments that it may meet, or return None if those are too many."""
    sides = {each.varies for each in arguments if len(each.values) != 1}
    # Vectors along one side meet entry by entry. Otherwise any value may meet any other.
    if sides in ({Varies.BY_ROW}, {Varies.BY_COLUMN}):
        (varies,) = sides
        values = [each.values for each in arguments]
    else:
        varies = Varies.BY_ENTRY
        distinct = [_distinct(each.values) for each in arguments]
        if math.prod(map(len, distinct)) > _MAX_COMBINATIONS:
            return None
        values = list(np.meshgrid(*distinct, sparse=True))
    results = np.empty(np.broadcast(*values).shape, node.dtype)
    with np.errstate(all="ignore"):
        OPERATIONS[node.operation].numpy(*values, out=results)
    return _Possible(results.ravel(), varies)


def _distinct(values: Array) -> Array:
    """Return the values that differ in their bits, so that 0.0 and -0.0 are both kept."""
    return np.unique(_bits(values)).view(values.dtype)


def _bits(values: Array) -> Array:
    """Return a view in which two values are equal only if all their bits are."""
    return values.view(f"u{values.itemsize}" if values.itemsize <= 8 else f"V{values.itemsize}")


def is_symmetric(expression: Expression, operands: Mapping[int, Array]) -> bool:
    """Tell whether the results are a symmetric matrix whenever input 0 is one.

    That is so if transposing every other input gives the same expression, up to the order of the arguments
    of commutative operations. So `v / (r * c)` is symmetric for equal vectors. `v / r / c` is not, since it
    is rounded differently on the two sides of the diagonal.
    """
    # Equal subexpressions get equal numbers, which keeps the comparison linear in the number of nodes.
    numbers: dict[Hashable, int] = {}
    arrays: list[Array] = []

    def number_of_array(array: Array) -> int:
        for number, known in enumerate(arrays):
            # The bits are compared, since a division tells -0.0 from 0.0.
            if known.dtype == array.dtype and np.array_equal(_bits(known), _bits(array)):
                return number
        arrays.append(array)
        return len(arrays) - 1

    def number_of_result(transposed: bool) -> int:
        found: list[int] = []
        for node in expression.nodes:
            key: Hashable = node
            if node.operation == INPUT and node.number:
                array = operands[node.number]
                key = number_of_array(array.T if transposed else array)
            elif node.is_computed:
                arguments = [found[each] for each in node.arguments]
                if OPERATIONS[node.operation].is_commutative:
                    arguments.sort()
                key = node.operation, node.dtype, tuple(arguments)
            found.append(numbers.setdefault(key, len(numbers)))
        return found[-1]

    return number_of_result(transposed=False) == number_of_result(transposed=True)


@lru_cache(maxsize=64)  # The check of every step asks.
def library_difference(expression: Expression) -> float:
    """Bound the relative difference between NumPy's results and torch's, to first order.

    It is 0 if every operation is rounded as IEEE 754 prescribes. It is infinite if the last digits of a
    function may be magnified without bound, as by the subtraction in `np.exp(v) - 1`, or by a comparison.
    """
    differences: list[float] = []
    for node in expression.nodes:
        difference = 0.0
        if node.is_computed:
            operation = OPERATIONS[node.operation]
            ulp = 2 * unit_roundoff(node.dtype)
            difference = operation.ulps * ulp
            if inherited := sum(differences[each] for each in node.arguments):
                # Arguments that differ may also be rounded in different directions.
                difference += math.inf if is_exact(node.dtype) else operation.condition * inherited + ulp
        differences.append(difference)
    return differences[-1]
