"""Hold a recorded elementwise function as a directed acyclic graph, and assign its temporaries.

Every node has one type, and each conversion is a node of its own. So NumPy's rules of promotion are applied
once, when the function is recorded, and whatever evaluates the graph needs none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag
from functools import cached_property
from typing import NamedTuple

import numpy as np

from blockmm.expressions.operations import OPERATIONS
from blockmm.util.dtypes import Array, DType

INPUT = "input"
CONSTANT = "constant"
OUTPUT_BUFFER = 0


class Varies(Flag):
    """The sides of the matrix along which a value changes. A row's total varies `BY_ROW`."""

    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2
    BY_ENTRY = 3


class Node(NamedTuple):
    """An input, a constant, or one of the `OPERATIONS` applied to earlier nodes."""

    operation: str
    dtype: DType
    varies: Varies
    arguments: tuple[int, ...] = ()  # the positions of earlier nodes
    number: int = 0  # of an input
    bits: bytes = b""  # of a constant, so that NaN equals itself and 0.0 differs from -0.0

    @property
    def constant(self) -> Array:
        """A constant's value, as an array of no dimensions."""
        return np.frombuffer(self.bits, self.dtype).reshape(())

    @property
    def is_computed(self) -> bool:
        return self.operation not in (INPUT, CONSTANT)


class Buffers(NamedTuple):
    """Where the nodes that are computed for every entry put their values. `OUTPUT_BUFFER` is the result."""

    of_node: dict[int, int]  # the buffer's number, by the node's position
    dtypes: tuple[DType, ...]  # of each buffer

    @property
    def temporary_bytes(self) -> int:
        """The bytes for each entry in all the buffers but the output."""
        return sum(dtype.itemsize for dtype in self.dtypes[1:])


@dataclass(frozen=True)
class Expression:
    """An elementwise function of numbered inputs, of which input 0 is the matrix's own entry.

    Each node comes after its arguments, equal subexpressions are one node, and the last node is the result.
    That is always computed for every entry. Make an expression with `tracing.Recorder`.
    """

    nodes: tuple[Node, ...]

    @property
    def dtype(self) -> DType:
        return self.nodes[-1].dtype

    @cached_property
    def inputs(self) -> dict[int, Node]:
        """The inputs that the result depends on, by number."""
        return {node.number: node for node in self.nodes if node.operation == INPUT}

    @cached_property
    def text(self) -> str:
        """A text that is equal only for equal expressions. Stored fingerprints contain it."""
        return "; ".join(
            f"{position}: {node.dtype.name} {_describe(node)}" for position, node in enumerate(self.nodes)
        )

    @cached_property
    def passes(self) -> tuple[int, ...]:
        """The positions of the nodes that are computed for every entry, and so each pass over the matrix."""
        return tuple(
            position
            for position, node in enumerate(self.nodes)
            if node.is_computed and node.varies == Varies.BY_ENTRY
        )

    @property
    def cost(self) -> int:
        """The time for one entry within the processor's cache, as a multiple of that of an addition."""
        return sum(OPERATIONS[self.nodes[position].operation].cost for position in self.passes)

    def arguments_of(self, node: Node) -> Sequence[Node]:
        return [self.nodes[position] for position in node.arguments]

    def buffers(self, in_place: bool) -> Buffers:
        """Assign buffers to the `passes`. With `in_place`, the output holds input 0 at the start."""
        return self._buffers_in_place if in_place else self._buffers_apart

    @cached_property
    def _buffers_in_place(self) -> Buffers:
        return _assign_buffers(self, in_place=True)

    @cached_property
    def _buffers_apart(self) -> Buffers:
        return _assign_buffers(self, in_place=False)


def _describe(node: Node) -> str:
    if node.operation == INPUT:
        return f"input {node.number} {node.varies.name}"
    if node.operation == CONSTANT:
        return f"constant {node.constant.item()!r}"
    return f"{node.operation}({', '.join(map(str, node.arguments))})"


def _assign_buffers(expression: Expression, in_place: bool) -> Buffers:
    """Give each pass a buffer whose value is no longer needed, as a compiler assigns registers.

    An elementwise operation may overwrite its own argument, so a chain of them needs only the output.
    """
    nodes = expression.nodes
    last_use = {argument: position for position, node in enumerate(nodes) for argument in node.arguments}
    dtypes = [expression.dtype]
    needed_until = [0]  # for each buffer, the position of the last node that reads its present value
    for position, node in enumerate(nodes):
        if in_place and node.operation == INPUT and node.number == 0:
            needed_until[OUTPUT_BUFFER] = last_use[position]

    of_node = {}
    for position in expression.passes[:-1]:
        dtype = nodes[position].dtype
        free = [
            each for each in range(len(dtypes)) if dtypes[each] == dtype and needed_until[each] <= position
        ]
        if not free:
            free = [len(dtypes)]
            dtypes.append(dtype)
            needed_until.append(0)
        of_node[position] = free[0]
        needed_until[free[0]] = last_use[position]
    of_node[expression.passes[-1]] = OUTPUT_BUFFER
    return Buffers(of_node, tuple(dtypes))
