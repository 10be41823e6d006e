"""Multiply a band of whole rows of a matrix A by a thin block of vectors, as an operator's passes do.

A pass may need the band's product, its transpose's, or one after the other. The band is converted or
transformed only once for both, a few rows at a time.

A *lane* is one pipeline on one device. A *panel* is an operand as a kernel takes it, with each row of the
left one, or each column of the right one, as a *line*. For fp16, each line is divided by a *scale* to fit
that type's range. The *pitch* is the number of bytes to whose multiples the device pads rows.
"""

from typing import Literal

import torch
from torch import Tensor

from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Hooks
from blockmm.kernels.panels import Panel, PanelStatistics
from blockmm.kernels.tensors import Arena, bands, reduce_rows
from blockmm.planning.machine import Processor
from blockmm.planning.pass_memory import workspace_bytes
from blockmm.util.arrays import torch_dtype
from blockmm.util.geometry import round_up

# "forward" is A V, and "backward" is Aᵀ W. "gram" is Aᵀ conj(A V), whose conjugate is Aᴴ A V.
Direction = Literal["forward", "backward", "gram"]

_MIN_NORMAL_FLOAT32 = 2.0**-126


class BandProduct:
    """One lane's products of bands in one direction, with any kernel."""

    def __init__(self, kernel: Kernel, lane: Processor, direction: Direction, hooks: Hooks) -> None:
        self._kernel = kernel
        self._lane = lane
        self._direction = direction
        self._engine = kernel.engine(lane, hooks)

    def step(
        self,
        band: Panel,
        block: Tensor | None,
        row_values: Tensor,
        sums: Tensor | None,
        accumulate: bool,
        workspace: Tensor,
    ) -> None:
        """Multiply one band forwards if `block` is given, and then backwards if `sums` is.

        `row_values` has a row for each row of the band. The forward product sets it to `band @ block`. The
        backward product reads it, and sets `sums` to `band.T @ row_values`, or with `accumulate` adds that.
        """
        kernel = self._kernel
        arena = Arena(workspace, self._lane.traits.pitch)
        block_panel = None if block is None else self._columns_as_panel(block, arena)
        band_rows, columns = row_values.shape
        for rows in bands(band_rows, self._rows_at_once(band, columns, workspace.shape[0])):
            scratch = arena.rest()
            part = kernel.prepare(band.lines(rows), "a", self._lane, scratch, partner_lines=columns)
            values = row_values[rows]
            if block_panel:
                kernel.step(values, part, block_panel, False, self._engine, scratch.rest())
            if sums is not None:
                self._multiply_backwards(sums, part, values, accumulate or rows.start > 0, scratch)

    def _multiply_backwards(
        self, sums: Tensor, rows: Panel, values: Tensor, accumulate: bool, scratch: Arena
    ) -> None:
        """Set `sums` to `rows.T @ values`, or add that to it. `values` is left as it is."""
        if self._direction == "gram" and values.is_complex():
            values = scratch.take_like(values).copy_(values).conj_physical_()
        if rows.line_scales is not None:
            # In the transpose, the rows' scales lie along k, so they are moved to the other operand.
            values = scratch.take_like(values).copy_(values).mul_(rows.line_scales[:, None])
        values_panel = self._columns_as_panel(values, scratch)
        self._kernel.step(sums, rows.T, values_panel, accumulate, self._engine, scratch.rest())

    def _columns_as_panel(self, block: Tensor, scratch: Arena) -> Panel:
        """Scale and convert a block's columns as the host would stage them, but on the device.

        The block is there already, in the type of the sums.
        """
        scales = None
        if self._kernel.traits.scales_lines:
            scaled = scratch.take_like(block)
            scales = scratch.flat(block.shape[1], block.dtype)
            magnitudes = torch.abs(block, out=scaled)
            reduce_rows(torch.amax, magnitudes.T, scales).clamp_(min=_MIN_NORMAL_FLOAT32)
            block = torch.div(block, scales, out=scaled)
        dtype = torch_dtype(self._kernel.arithmetic.panel_dtype)
        if block.dtype != dtype:
            block = scratch.take_like(block, dtype).copy_(block)
        return Panel(block.T, scales, PanelStatistics())

    def _rows_at_once(self, band: Panel, columns: int, free_bytes: int) -> int:
        """Return how many of the band's rows can be prepared and multiplied within `free_bytes`."""
        arithmetic = self._kernel.arithmetic
        pitch = self._lane.traits.pitch
        rows, length = band.values.shape
        # A transform converts the band itself, and its kernel counts that copy.
        is_converted = not band.statistics.transform and band.values.dtype != torch_dtype(
            arithmetic.panel_dtype
        )
        # Heights are multiples of the pitch, which keeps each part aligned however the band is stored.
        while rows > pitch:
            needed_bytes = workspace_bytes(
                self._kernel, arithmetic.accumulator_bytes, is_converted, rows, length, columns, self._lane
            )
            if needed_bytes <= free_bytes:
                break
            # Two thirds of a few pitches could round up to the same height again, so those are halved.
            rows = round_up(rows * 2 // 3 if rows > 4 * pitch else rows // 2, pitch)
        return rows
