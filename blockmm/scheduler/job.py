"""What is to be computed, in a form that can be pickled."""

from dataclasses import dataclass
from typing import Protocol

from blockmm.dtypes import Array
from blockmm.geometry import Box, Tile
from blockmm.kernels.base import Kernel
from blockmm.kernels.selection import Selection
from blockmm.planning.plan import Side
from blockmm.planning.problem import Operand, Output, Problem
from blockmm.sources.matrix import Matrix


@dataclass(frozen=True)
class Job:
    a: Matrix
    b: Matrix
    kernel: Kernel
    selection: Selection
    triangle: bool = False  # only entries on or above the diagonal are wanted

    @property
    def whole(self) -> Tile:
        return Tile(range(self.a.sides[0]), range(self.b.sides[1]), range(self.a.sides[1]))

    @property
    def is_gram(self) -> bool:
        return self.a.source.identity == self.b.source.identity and self.a.transposed != self.b.transposed

    def rows_follow_depth(self, side: Side) -> bool:
        return not self.a.transposed if side == "a" else self.b.transposed

    def problem(
        self, output: Output, region: Tile, forced_tile: tuple[int, int, int] | None = None
    ) -> Problem:
        def operand(side: Side, matrix: Matrix) -> Operand:
            source = matrix.source
            return Operand(
                item_bytes=source.dtype.itemsize,
                storage=source.storage,
                row_length=source.shape[1],
                rows_follow_depth=self.rows_follow_depth(side),
                borrowable=self.kernel.borrows(source.dtype),
            )

        on_diagonal = region.rows == region.columns
        return Problem(
            region=region,
            a=operand("a", self.a),
            b=operand("b", self.b),
            kernel=self.kernel,
            selection=self.selection,
            output=output,
            same_source=self.is_gram and on_diagonal,
            triangle=self.triangle and on_diagonal,
            mirrors=self.triangle,
            forced_tile=forced_tile,
        )


class Receiver(Protocol):
    """Takes what lanes finish, from several threads. A tile whose lane fails is sent again."""

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        """One strip of a tile, as its selection left it. The arrays are valid only during the call."""

    def commit(self, tile: Tile) -> None:
        """All of a tile's strips have been put."""
