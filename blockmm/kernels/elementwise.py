"""Evaluate an expression with torch, on any device, in memory that was planned beforehand.

Every operation writes to a tensor that it is given, so torch allocates nothing. The expression's buffers say
which: most chains of operations need only the output. The work goes in pieces, so that the temporaries stay
small, and on a CPU so that each piece is still in the cache for the next operation.

A *lane* is one pipeline on one device.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from blockmm.expressions.graph import CONSTANT, INPUT, Expression, Node, Varies
from blockmm.expressions.host import broadcast_part
from blockmm.expressions.operations import OPERATIONS
from blockmm.kernels.panels import stored_bands
from blockmm.kernels.tensors import Arena, is_row_major
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import FLOAT32, DType, is_exact, is_half
from blockmm.util.geometry import ceil_div

# An addition within a CPU's cache takes as long as so many operations of a matrix product.
_PRODUCT_OPERATIONS_PER_ADDITION = 16
# A GPU gains nothing from small pieces, and the host would not launch them as fast as GPUs finish them.
_MAX_PIECES_ON_A_GPU = 4


def torch_agrees(expression: Expression) -> bool:
    """Tell whether torch gives NumPy's values for an expression, but for the last digits of its functions."""
    return all(
        _agrees_on(node, [argument.dtype for argument in expression.arguments_of(node)])
        for node in expression.nodes
        if node.is_computed
    )


def _agrees_on(node: Node, taken: list[DType]) -> bool:
    """Tell whether torch computes one node as NumPy does, for arguments of the types `taken`."""
    if node.operation == "astype":
        return _converts_alike(taken[0], node.dtype)
    # The arguments have one type, but for the condition of `where`, which comes first.
    dtype = taken[-1]
    if any(each.kind == "u" and each.itemsize > 1 for each in taken):
        return False  # torch can convert these, but has almost no arithmetic for them.
    return ("f" if is_half(dtype) else dtype.kind) in OPERATIONS[node.operation].torch_kinds


def _converts_alike(source: DType, target: DType) -> bool:
    """Tell whether torch, on any device, converts every value between two types as NumPy does."""
    if "c" in (source.kind, target.kind):
        return False
    if target.kind in "iu":
        return is_exact(source)  # Each processor converts NaN, and floats out of range, in its own way.
    # torch converts to 16 bits by way of float32, and so may round twice.
    return not is_half(target) or source == FLOAT32 or source.itemsize <= 2


def scratch_bytes(expression: Expression, rows: int, columns: int, lane: Processor) -> int:
    """Return the most that `evaluate` takes from its scratch memory for an output of this shape."""
    per_entry = max(expression.buffers(in_place).temporary_bytes for in_place in (False, True))
    total = per_entry * _piece_entries(rows * columns, lane)
    for node in expression.nodes:
        total += ALIGNMENT
        if node.operation != INPUT and node.varies != Varies.BY_ENTRY:
            total += node.dtype.itemsize * (max(rows, columns) if node.varies else 1)
    return total


def seconds(expression: Expression, entries: int, lane: Processor) -> float:
    """Predict the time to evaluate an expression for so many entries, with every pass charged."""
    traits = lane.traits
    if traits.shares_host_memory:
        # Only the inputs and the output cross the memory bus, and the passes run within the cache.
        moved_bytes = _entry_bytes([*expression.inputs.values(), expression.nodes[-1]])
        computing = expression.cost * _PRODUCT_OPERATIONS_PER_ADDITION / lane.rate("float32")
        return entries * (moved_bytes / traits.memory_rate + computing)
    # On a GPU each pass is a launch of its own, whose arithmetic is hidden by its traffic.
    passes = [expression.nodes[position] for position in expression.passes]
    moved_bytes = sum(_entry_bytes([*expression.arguments_of(node), node]) for node in passes)
    return entries * moved_bytes / traits.memory_rate


def _entry_bytes(nodes: list[Node]) -> int:
    return sum(node.dtype.itemsize for node in nodes if node.varies == Varies.BY_ENTRY)


def _piece_entries(entries: int, lane: Processor) -> int:
    """Return how many of an output's entries are worked on at a time."""
    traits = lane.traits
    # A piece leaves half of the cache to its temporaries.
    piece = min(traits.cached_entries // 2, traits.piece_side**2 // 4)
    if not traits.shares_host_memory:
        piece = max(piece, ceil_div(entries, _MAX_PIECES_ON_A_GPU))
    return min(entries, piece)


def evaluate(
    expression: Expression, inputs: Mapping[int, Tensor], out: Tensor, lane: Processor, scratch: Arena
) -> None:
    """Fill the matrix `out` with the results for `inputs`, which are matrices that broadcast to it.

    Each tensor has the type of its node. To work in place, give the very same tensor as input 0 and as `out`.
    """
    buffers = expression.buffers(in_place=inputs.get(0) is out)
    if not is_row_major(out):
        # The temporaries are row-major, and an operation is quick only if all its tensors lie alike.
        inputs = {number: tensor.T for number, tensor in inputs.items()}
        out = out.T
    known = _known_before_passes(expression, inputs, scratch)
    entries = _piece_entries(out.numel(), lane)
    temporaries = [scratch.flat(entries, torch_dtype(dtype)) for dtype in buffers.dtypes[1:]]
    steps = [(position, expression.nodes[position]) for position in expression.passes]
    read = {each for _, node in steps for each in node.arguments} & known.keys()

    for part in stored_bands(out, entries):
        results = out[part]
        height, width = results.shape
        targets = [results, *(each.as_strided((height, width), (width, 1)) for each in temporaries)]
        values = {position: broadcast_part(known[position], part) for position in read}
        for position, node in steps:
            values[position] = targets[buffers.of_node[position]]
            _function(node)(*[values[each] for each in node.arguments], out=values[position])


def _known_before_passes(
    expression: Expression, inputs: Mapping[int, Tensor], scratch: Arena
) -> dict[int, Tensor]:
    """Return the inputs, the constants, and what is computed from vectors alone, by position."""
    known: dict[int, Tensor] = {}
    for position, node in enumerate(expression.nodes):
        dtype = torch_dtype(node.dtype)
        if node.operation == INPUT:
            known[position] = inputs[node.number]
        elif node.operation == CONSTANT:
            # It lies on the device, since CUDA would divide by a Python number by way of its reciprocal.
            known[position] = scratch.dense((1, 1), dtype).fill_(node.constant.item())
        elif node.varies != Varies.BY_ENTRY:
            arguments = [known[each] for each in node.arguments]
            shape = tuple(max(argument.shape[axis] for argument in arguments) for axis in (0, 1))
            known[position] = scratch.dense(shape, dtype)
            _function(node)(*arguments, out=known[position])
    return known


def _copy(values: Tensor, out: Tensor) -> None:
    out.copy_(values)


def _function(node: Node) -> Callable[..., Any]:
    """Return torch's function for a node, which takes the node's arguments and `out`."""
    name = OPERATIONS[node.operation].torch
    assert name
    return _copy if name == "copy" else getattr(torch, name)
