"""Restate a function of a distance as one of its square, which a matrix product gives without a root.

Most kernels use a distance d only as `gamma * d * d` or `(d / sigma) ** 2`. Taking the root, squaring it
again and scaling it are then one multiplication, which saves several passes over the matrix.
"""

from typing import NamedTuple

from blockmm.expressions.graph import CONSTANT, INPUT, Expression, Node, Varies
from blockmm.expressions.tracing import Recorder

# A factor beyond this, or below its reciprocal, may be there to keep the square itself within range.
_MAX_FACTOR = 2.0**40


class _Monomial(NamedTuple):
    """The value `factor * d ** power`, where d is input 0."""

    factor: float
    power: int


def in_terms_of_square(expression: Expression, square_factor: float) -> Expression | None:
    """Return the same function of x, where the expression's input 0 is the root of `square_factor * x`.

    Return None if it needs that root itself. The results differ by a few roundings, unless the square leaves
    the range of its type.
    """
    if 0 not in expression.inputs:
        return None
    monomials: dict[int, _Monomial] = {}
    for position, node in enumerate(expression.nodes):
        if monomial := _as_monomial(expression, node, monomials):
            monomials[position] = monomial

    # Each monomial becomes an input of its own, under a negative number. A square is given as a multiple of
    # x, and a root remains an input if the result needs it.
    recorder = Recorder()
    inputs = {
        number: recorder.input(number, node.dtype, node.varies) for number, node in expression.inputs.items()
    }
    nodes = list(expression.nodes)
    for position, (factor, power) in monomials.items():
        number = -1 - position
        dtype = nodes[position].dtype
        if power == 2:
            inputs[number] = inputs[0].astype(dtype) * (factor * square_factor)
        elif power == 1:
            inputs[number] = recorder.input(number, dtype, Varies.BY_ENTRY)
        else:
            continue
        nodes[position] = Node(INPUT, dtype, Varies.BY_ENTRY, number=number)
    restated = recorder.finish(recorder.replay(Expression(tuple(nodes)), inputs))
    return restated if all(number >= 0 for number in restated.inputs) else None


def _as_monomial(expression: Expression, node: Node, monomials: dict[int, _Monomial]) -> _Monomial | None:
    """Return a node as a monomial of at most the second power, given those among the earlier nodes."""
    if node.dtype.kind != "f" or any(each not in monomials for each in node.arguments):
        return None
    found = None
    match [monomials[each] for each in node.arguments]:
        case [] if node.operation == CONSTANT:
            found = _Monomial(float(node.constant), 0)
        case [] if node.number == 0:
            found = _Monomial(1, 1)
        case [only] if node.operation == "astype":
            # Only a widening leaves the value as it is.
            (argument,) = expression.arguments_of(node)
            found = only if node.dtype.itemsize > argument.dtype.itemsize else None
        case [only] if node.operation == "negative":
            found = _Monomial(-only.factor, only.power)
        case [only] if node.operation == "square":
            found = _Monomial(only.factor**2, 2 * only.power)
        case [left, right] if node.operation == "multiply":
            found = _Monomial(left.factor * right.factor, left.power + right.power)
        case [left, right] if node.operation == "divide" and right.power == 0:
            found = _Monomial(left.factor / right.factor, left.power)
    return (
        found if found and found.power <= 2 and 1 / _MAX_FACTOR <= abs(found.factor) <= _MAX_FACTOR else None
    )
