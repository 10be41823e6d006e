"""Apply a recorded elementwise function to a matrix as it is read.

With scalars and arrays as its other operands, that is one more transform, `Map`. A function of several lazy
matrices is a source of its own, `Combined`, whose children they are. So their files and their memory are
seen by everything that looks through `children`.
"""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from blockmm.errors import log
from blockmm.expressions import host
from blockmm.expressions.graph import Expression
from blockmm.expressions.properties import keeps_zeros
from blockmm.matrix.capabilities import Preparable
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.sparse import SparseBlock, SparseTransform
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box


class Map(SparseTransform):
    """An expression of each entry and of `operands`, which are arrays that broadcast over the domain.

    The operands are keyed by their numbers as inputs of the expression. They have two dimensions, lie as the
    source does, and are the transform's own copies, so their digests stay true.
    """

    def __init__(
        self,
        domain: Selection,
        input_dtype: DType,
        expression: Expression,
        operands: Mapping[int, Array],
        name: str,
    ) -> None:
        self.domain = domain
        self.expression = expression
        self.operands = operands
        self.dtype = expression.dtype
        self.works_in_place = input_dtype == self.dtype
        self.resident_bytes = sum(operand.nbytes for operand in operands.values())
        self.scratch_per_entry = host.scratch_per_entry(expression)
        if not self.works_in_place:
            self.scratch_per_entry += input_dtype.itemsize
        # A subset copies its part of an operand, which for a vector is next to nothing.
        self.scratch_per_entry += sum(each.itemsize for each in operands.values() if 1 not in each.shape)
        digest = hashlib.sha256(expression.text.encode())
        for operand in operands.values():
            digest.update(operand.reshape(-1).view(np.uint8).data)
        self.description = f"map {digest.hexdigest()}"
        self._name = name
        self._has_given_notice = False

    def operands_for(self, part: Selection) -> dict[int, Array]:
        """Return the operands that go with a part of the domain."""
        return {number: part.take_broadcast(operand) for number, operand in self.operands.items()}

    def apply(self, values: Array, part: Selection, into: Array) -> None:
        self.evaluate({0: values} | self.operands_for(part), into)

    def keeps_zeros(self, part: Selection) -> bool:
        return keeps_zeros(self.expression, self.operands_for(part))

    def apply_to_stored(self, block: SparseBlock, part: Selection) -> Array:
        operands = {
            number: block.spread(operand)[None] for number, operand in self.operands_for(part).items()
        }
        results = np.empty(len(block.values), self.dtype)
        self.evaluate({0: block.values[None]} | operands, results[None])
        return results

    @property
    def bytes_per_stored(self) -> int:
        # An operand is spread over the values, which may take an index for each.
        spread_bytes = sum(operand.itemsize + 8 for operand in self.operands.values())
        return self.dtype.itemsize + self.scratch_per_entry + spread_bytes

    def evaluate(self, inputs: Mapping[int, Array], into: Array) -> None:
        """Fill `into` with the results, and say so the first time that NumPy would have warned."""
        errors = host.evaluate(self.expression, inputs, into)
        if errors and not self._has_given_notice:
            self._has_given_notice = True
            log.warning(
                "the function mapped over %s met floating-point errors (%s), and gives NumPy's values there, "
                "such as Inf or NaN: check it and its operands",
                self._name,
                ", ".join(sorted(errors)),
            )


class Part(NamedTuple):
    """One of the matrices that are combined."""

    view: Source
    is_transposed: bool  # whether it lies the other way than the first of them

    def read(self, box: Box, into: Array | None = None) -> Array:
        """Read a box of the combined matrix from this one, into a new array unless one is given."""
        stored = box.T if self.is_transposed else box
        values = np.empty(stored.shape, self.view.dtype) if into is None else into
        # Its chunks need not be those that the caller has cut along.
        for piece in self.view.layout.pieces(stored, stored.area):
            self.view.read(piece, values[piece.within(stored)])
        return values.T if self.is_transposed else values


class Combined(Preparable):
    """A function of several matrices of one shape, which are keyed by their numbers as its inputs."""

    preparing_bytes = 0

    def __init__(self, function: Map, parts: Mapping[int, Part]) -> None:
        first = parts[0].view
        self.name = first.name
        self.shape = first.shape
        self.dtype = function.dtype
        self.function = function
        self.parts = parts
        scratch = function.scratch_per_entry + max(view.layout.scratch_per_entry for view in self.children)
        scratch += sum(view.dtype.itemsize for view in self.children[1:])
        # Reads are planned for the first matrix that lies the same way and is not in memory, if any does.
        layouts = [part.view.layout for part in parts.values() if not part.is_transposed]
        layout = next((each for each in layouts if each.medium != "memory"), first.layout)
        self.layout = replace(layout, scratch_per_entry=scratch, is_zero_copy=False)

    @property
    def children(self) -> tuple[Source, ...]:
        return tuple(part.view for part in self.parts.values())

    @property
    def resident_bytes(self) -> int:
        return self.function.resident_bytes

    def prepare(self, memory: int) -> int:
        """Do nothing. This class is `Preparable` only so that the budget counts its `resident_bytes`."""
        return 0

    def read(self, box: Box, into: Array) -> None:
        # The first matrix is read straight into the result if it has the same type, which saves a buffer.
        buffers = {0: into} if self.function.works_in_place else {}
        inputs = {number: part.read(box, buffers.get(number)) for number, part in self.parts.items()}
        self.function.evaluate(inputs | self.function.operands_for(Selection(*box)), into)

    @property
    def identity(self) -> Hashable:
        parts = tuple((part.view.identity, part.is_transposed) for part in self.parts.values())
        return self.function.description, parts

    def fingerprint(self) -> Fingerprint | None:
        content: Fingerprint = {"map": self.function.description}
        for number, part in self.parts.items():
            of_part = part.view.fingerprint()
            if of_part is None:
                return None
            content[f"matrix {number} of the map"] = of_part | {"orientation": int(part.is_transposed)}
        return content
