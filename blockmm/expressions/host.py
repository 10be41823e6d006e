"""Evaluate an expression with NumPy, in pieces that stay in the processor's cache from one pass to the next.

Written out in NumPy, each operation would allocate an array as large as the block and stream it through main
memory. Here each entry is fetched once and stored once, however many operations there are.

The values are NumPy's to the last bit, but for the two functions of `_BY_TORCH`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from blockmm.expressions.graph import CONSTANT, INPUT, Expression, Node, Varies
from blockmm.expressions.operations import OPERATIONS
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, is_exact
from blockmm.util.geometry import ceil_div

# The buffers of one piece take about so much together. Smaller pieces spend their time in Python.
_PIECE_BYTES = 512 << 10
# A piece is at most this share of a block, so that the temporaries are small beside the block.
_MIN_PIECES = 8
_MIN_PIECE_ENTRIES = 1 << 12
# Without AVX-512, NumPy computes these an entry at a time, and torch is two to eight times as fast. Each
# has the reduction that finds its riskiest argument: log1p fails on the lowest, and expm1 on the highest.
_BY_TORCH: dict[str, np.ufunc] = {"log1p": np.fmin, "expm1": np.fmax}


def scratch_per_entry(expression: Expression) -> int:
    """Return the bytes that `evaluate` holds for each entry of a block, unless the block is tiny."""
    # Beside the buffers, `where` takes a temporary, and the search for lost values makes masks.
    widest = max(node.dtype.itemsize for node in expression.nodes)
    return ceil_div(expression.buffers(in_place=True).temporary_bytes + widest + 2, _MIN_PIECES)


def evaluate(expression: Expression, inputs: Mapping[int, Array], out: Array) -> set[str]:
    """Fill the matrix `out` with the results for `inputs`, which are matrices that broadcast to it.

    `out` may be the same memory as input 0, if they have one type. Return the names of NumPy's floating-point
    errors, such as "overflow", that have left a mark on the results. NumPy itself gives no warning.
    """
    # torch takes seconds to import, and opening a matrix does not need it.
    from blockmm.util.thread_pools import one_torch_thread

    raised: set[str] = set()
    if not out.size:
        return raised
    # The callers are readers, of which there is one for each core already.
    with one_torch_thread(), np.errstate(all="call", under="ignore", call=lambda error, _: raised.add(error)):
        known = _known_before_passes(expression, inputs)
        raised_by_vectors = set(raised)
        errors: set[str] = set()
        for results in _run_passes(expression, known, out, np.may_share_memory(inputs[0], out)):
            # An error is harmless if its value was dropped, as in np.where(v > 0, np.log(v), 0).
            if not raised <= errors and (is_exact(out.dtype) or not np.isfinite(results).all()):
                errors |= raised
            # Forget this piece's errors. Those of the vectors may still show in any later piece.
            raised.intersection_update(raised_by_vectors)
    return errors


def _known_before_passes(expression: Expression, inputs: Mapping[int, Array]) -> dict[int, Array]:
    """Return the inputs, the constants, and what is computed from vectors alone, by position."""
    known: dict[int, Array] = {}
    for position, node in enumerate(expression.nodes):
        if node.operation == INPUT:
            known[position] = inputs[node.number]
        elif node.operation == CONSTANT:
            known[position] = node.constant
        elif node.varies != Varies.BY_ENTRY:
            arguments = [known[each] for each in node.arguments]
            known[position] = np.empty(np.broadcast(*arguments).shape, node.dtype)
            OPERATIONS[node.operation].numpy(*arguments, out=known[position])
    return known


def _run_passes(
    expression: Expression, known: dict[int, Array], out: Array, in_place: bool
) -> Iterator[Array]:
    """Make all the passes over one piece of `out` after another, and yield each piece when it is done."""
    buffers = expression.buffers(in_place)
    entry_bytes = buffers.temporary_bytes + out.itemsize
    entries = min(_PIECE_BYTES // entry_bytes, max(_MIN_PIECE_ENTRIES, out.size // _MIN_PIECES))
    width = min(out.shape[1], entries)
    height = min(out.shape[0], entries // width)
    temporaries = [np.empty(height * width, dtype) for dtype in buffers.dtypes[1:]]
    steps = [
        (position, _function(node), node.arguments, buffers.of_node[position])
        for position, node in enumerate(expression.nodes)
        if position in buffers.of_node
    ]
    read = {each for _, _, arguments, _ in steps for each in arguments} & known.keys()

    for top in range(0, out.shape[0], height):
        for left in range(0, out.shape[1], width):
            part = slice(top, top + height), slice(left, left + width)
            results = out[part]
            targets = [results, *(each[: results.size].reshape(results.shape) for each in temporaries)]
            values = {position: broadcast_part(known[position], part) for position in read}
            for position, function, arguments, buffer in steps:
                values[position] = targets[buffer]
                function(*[values[each] for each in arguments], out=targets[buffer])
            yield results


def _function(node: Node) -> Callable[..., Any]:
    """Return the quickest function for a node, which takes the node's arguments and `out`."""
    if node.operation in _BY_TORCH and node.dtype in (FLOAT32, FLOAT64):
        return partial(_by_torch, node.operation)
    return OPERATIONS[node.operation].numpy


def _by_torch(name: str, values: Array, out: Array) -> None:
    import torch

    from blockmm.util.arrays import as_tensor

    # torch reports no floating-point errors, so NumPy is given the one argument that could raise any.
    OPERATIONS[name].numpy(_BY_TORCH[name].reduce(values, axis=None))
    # torch cannot address every array, such as one that runs backwards, but it can always address `out`.
    if values is not out:
        out[...] = values
    results = as_tensor(out)
    getattr(torch, name)(results, out=results)


def broadcast_part(values: Any, part: tuple[Any, Any]) -> Any:
    """Slice an array or a tensor to a `part` of the matrix that it broadcasts over. A side of 1 is kept."""
    if not values.ndim:
        return values
    rows, columns = values.shape
    return values[part[0] if rows > 1 else slice(None), part[1] if columns > 1 else slice(None)]
