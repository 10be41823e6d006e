"""Multiply strips of a product by a thin block of vectors, on the device where they were computed.

A *strip* is a rectangle of the product. A *pass* multiplies all of it by the *block*, "forward", or its
transpose, "backward". A *lane* is one pipeline of work on one device.

The sums stay on the device for a whole pass. `forms/contraction.py` serves a single product that must be able
to resume, and so downloads what each strip contributes.
"""

import torch
from torch import Tensor

from blockmm.kernels.engine import Engine
from blockmm.kernels.tensors import Arena, bands
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.geometry import round_up

_NORM_BYTES = 8 + 8  # for a row's norm, and for its square in float64
_ALIGNMENT_SLACK = 8 * ALIGNMENT  # since each temporary starts at an aligned address


class ThinProduct:
    """Adds the products of strips and the block to one lane's sums."""

    def __init__(self, engine: Engine, workspace: Arena, sums_squares: bool) -> None:
        """Call this where work may be queued on the workspace."""
        self._engine = engine
        self._workspace = workspace
        # The sum of the squared magnitudes of the entries so far, if that is wanted.
        self.squares = workspace.flat(1, torch.float64).zero_() if sums_squares else None

    def add(
        self, values: Tensor, forward: tuple[Tensor, Tensor] | None, backward: tuple[Tensor, Tensor] | None
    ) -> None:
        """Add `values @ block` to the sums in `forward`, and `values.T @ block` to those in `backward`.

        Each is a pair of the sums and the block, cut to the strip's rows or columns. With both, the strip
        also stands for its mirror image.
        """
        pair = forward or backward
        assert pair
        dtype = pair[0].dtype
        for rows in bands(len(values), self._rows_at_once(values, dtype)):
            scratch = self._workspace.rest()
            piece = values[rows]
            if piece.dtype != dtype:
                piece = scratch.take_like(piece, dtype).copy_(piece)
            if forward:
                sums, block = forward
                self._engine.multiply(sums[rows], piece, block, True, scratch.rest())
            if backward:
                sums, block = backward
                self._engine.multiply(sums, piece.T, block[rows], True, scratch.rest())
            if self.squares is not None:
                norms = scratch.flat(len(piece), dtype.to_real())
                torch.linalg.vector_norm(piece, dim=1, out=norms)
                wide = scratch.flat(len(piece), torch.float64).copy_(norms).square_()
                total = torch.sum(wide, 0, keepdim=True, out=scratch.flat(1, torch.float64))
                self.squares.add_(total, alpha=2 if forward and backward else 1)

    def _rows_at_once(self, values: Tensor, dtype: torch.dtype) -> int:
        """Return how many of a strip's rows the workspace holds, with their norms and any converted copy."""
        pitch = self._engine.lane.traits.pitch
        row_bytes = 0 if self.squares is None else _NORM_BYTES
        if values.dtype != dtype:
            row_bytes += round_up(values.shape[1], pitch) * dtype.itemsize
        rows = (self._workspace.free_bytes - _ALIGNMENT_SLACK) // max(1, row_bytes)
        return max(1, rows - rows % pitch)
