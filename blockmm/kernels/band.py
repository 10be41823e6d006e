"""A band of whole rows times a thin block: forwards, backwards, or both while the band is at hand."""

from typing import Literal

import torch
from torch import Tensor

from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import Hooks
from blockmm.kernels.panels import Panel, PanelStatistics
from blockmm.kernels.tensors import Arena, bands, reduce_rows
from blockmm.planning.machine import Processor
from blockmm.planning.pass_plan import workspace_bytes
from blockmm.util.arrays import torch_dtype
from blockmm.util.geometry import round_up

# A V; Aᵀ W; and Aᵀ conj(A V), whose conjugate is Aᴴ A V.
Direction = Literal["forward", "backward", "gram"]


class BandProduct:
    def __init__(self, kernel: Kernel, lane: Processor, direction: Direction, hooks: Hooks) -> None:
        self._kernel, self._lane, self._direction = kernel, lane, direction
        self._engine = kernel.engine(lane, hooks)

    def step(
        self,
        band: Panel,
        block: Tensor | None,
        own: Tensor,
        sums: Tensor | None,
        accumulate: bool,
        workspace: Tensor,
    ) -> None:
        """`own` is the band's product with `block`, or else is given. The transpose's goes into `sums`."""
        kernel, engine, space = self._kernel, self._engine, Arena(workspace, self._lane.traits.pitch)
        right = None if block is None else self._block_panel(block, space)
        for rows in bands(len(own), self._rows_at_once(band, own.shape[1], workspace.shape[0])):
            scratch, values = space.rest(), own[rows]
            part = kernel.prepare(band.lines(rows), "a", self._lane, scratch, partner_lines=own.shape[1])
            if right:
                kernel.step(values, part, right, False, engine, scratch.rest())
            if sums is None:
                continue
            if self._direction == "gram" and values.is_complex():
                values = scratch.take_like(values).copy_(values).conj_physical_()
            if part.line_scales is not None:
                values = scratch.take_like(values).copy_(values).mul_(part.line_scales[:, None])
            left = self._block_panel(values, scratch)
            kernel.step(sums, part.T, left, accumulate or rows.start > 0, engine, scratch.rest())

    def _block_panel(self, block: Tensor, scratch: Arena) -> Panel:
        """Stage the columns of a block, which is on the device already in the type of the sums."""
        scales = None
        if self._kernel.traits.scales_lines:
            scaled = scratch.take_like(block)
            scales = scratch.flat(block.shape[1], block.dtype)
            reduce_rows(torch.amax, torch.abs(block, out=scaled).T, scales).clamp_(min=2.0**-126)
            block = torch.div(block, scales, out=scaled)
        dtype = torch_dtype(self._kernel.arithmetic.panel_dtype)
        if block.dtype != dtype:
            block = scratch.take_like(block, dtype).copy_(block)
        return Panel(block.T, scales, PanelStatistics())

    def _rows_at_once(self, band: Panel, columns: int, room: int) -> int:
        kernel, lane, (rows, length) = self._kernel, self._lane, band.values.shape
        widens = not band.statistics.transform and band.values.dtype != torch_dtype(
            kernel.arithmetic.panel_dtype
        )
        while (
            rows > lane.traits.pitch
            and workspace_bytes(
                kernel, kernel.arithmetic.accumulator_bytes, widens, rows, length, columns, lane
            )
            > room
        ):
            rows = round_up(rows * 2 // 3 if rows > 4 * lane.traits.pitch else rows // 2, lane.traits.pitch)
        return rows
