"""Recompute single entries of a strip from the differences of their vectors, which cannot cancel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockmm.devices.base import true_positions
from blockmm.kernels.base import Panel, stored_bands
from blockmm.kernels.tensors import bands, reduce_rows

_SINGLE = {torch.float32, torch.float16, torch.bfloat16}  # integers are summed in float64, which is exact
_SAFE_SQUARES = 2.0**-80, 2.0**120  # beyond these, a sum in float32 may have left its range


class Pairs(NamedTuple):
    """The whole vectors of a strip's rows and columns, as they were uploaded."""

    rows: Panel
    columns: Panel

    @property
    def T(self) -> "Pairs":
        return Pairs(self.columns, self.rows)

    def within(self, rows: slice, columns: slice) -> "Pairs":
        return Pairs(self.rows.lines(rows), self.columns.lines(columns))

    def distances(
        self, rows: Tensor, columns: Tensor, entries: int, digits: torch.dtype, signs: Tensor | None = None
    ) -> Tensor:
        """‖row − sign · column‖ for each pair of positions, `entries` at a time, in float64.

        They are right to the `digits` of that type at least.
        """
        if signs is not None or not {digits, self.rows.values.dtype, self.columns.values.dtype} <= _SINGLE:
            return _roots(self._squares(rows, columns, entries, torch.float64, signs))
        squares = self._squares(rows, columns, entries, torch.float32)
        if len(unsafe := true_positions(squares.clamp(*_SAFE_SQUARES) != squares)[:, 0]):
            squares.index_copy_(
                0, unsafe, self._squares(rows[unsafe], columns[unsafe], entries, torch.float64)
            )
        return _roots(squares)

    def _squares(
        self, rows: Tensor, columns: Tensor, entries: int, dtype: torch.dtype, signs: Tensor | None = None
    ) -> Tensor:
        squares = torch.zeros(len(rows), dtype=torch.float64, device=rows.device)
        depth = self.rows.values.shape[1]
        for along in bands(depth, entries):
            for batch in bands(len(rows), max(1, entries // depth)):
                left = _vectors(self.rows, rows[batch], along, dtype)
                right = _vectors(self.columns, columns[batch], along, dtype)
                if signs is not None:
                    right.mul_(signs[batch, None])
                squares[batch].add_(left.sub_(right).mul_(left).sum(1))
        return squares

    def squares_about_centre(self, entries: int) -> Tensor:
        """Of the rows' distances from it, in float64."""
        values, terms = self.rows.values, self.rows.terms
        assert terms is not None
        squares = torch.zeros(len(values), dtype=torch.float64, device=values.device)
        for rows, along in stored_bands(values, entries):
            squares[rows].add_(reduce_rows(torch.sum, (values[rows, along] - terms[0, along]).square_()))
        return squares


def _roots(squares: Tensor) -> Tensor:
    """Correctly rounded, unlike those of torch on a CPU, so that a maximum of sqrt(n) includes it."""
    return torch.from_numpy(np.sqrt(squares.numpy())) if squares.is_cpu else squares.sqrt_()


def _vectors(panel: Panel, lines: Tensor, along: slice, dtype: torch.dtype) -> Tensor:
    values = panel.values[:, along].index_select(0, lines).to(dtype)
    # A centre that both panels share cancels. A metric's terms are each line's own.
    if panel.terms is not None and not panel.survey.is_centred:
        mean, scale = (panel.terms[row].index_select(0, lines)[:, None] for row in range(2))
        return values.sub_(mean).div_(scale)
    if panel.line_scales is not None:
        values.mul_(panel.line_scales.index_select(0, lines)[:, None])
    return values
