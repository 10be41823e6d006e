"""One product of two panels, on whatever units a lane's device has."""

from collections.abc import Callable

import torch
from torch import Tensor

from blockmm.kernels.libraries import LIBRARIES, numpy_gemv
from blockmm.kernels.tensors import Arena, bands, piece_entries
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT

REDUCED_UNITS = ("tf32", "bf16", "fp16")


class Engine:
    """`unit` is "float32" or "float64" for IEEE arithmetic, or one of `REDUCED_UNITS`."""

    def __init__(self, lane: Processor, unit: str, before_product: Callable[[], None] = lambda: None) -> None:
        self.lane = lane
        self.piece = lane.traits.piece
        self._unit = unit
        self._gemm = LIBRARIES[lane.library]
        self._before_product = before_product

    @staticmethod
    def scratch_bytes(rows: int, depth: int, columns: int, lane: Processor, unit: str) -> int:
        if unit not in REDUCED_UNITS or (unit in lane.rates and lane.traits.sums_halves):
            return 0
        panels = 4 * depth * (min(rows, lane.traits.piece) + min(columns, lane.traits.piece))
        return 2 * panels + 6 * piece_entries(rows, columns, lane) + 4 * ALIGNMENT

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        """Set `out` to `a @ b`, or add that to it."""
        self._before_product()
        if self._unit not in REDUCED_UNITS:
            is_vector = self.lane.traits.shares_host_memory and 1 in out.shape
            (numpy_gemv if is_vector else self._gemm)(out, a, b, accumulate)
        elif self._unit not in self.lane.rates:
            self._emulate(out, a, b, accumulate, scratch)
        elif self._unit == "tf32":
            self._gemm(out, a, b, accumulate)
        elif not self.lane.traits.sums_halves:
            self._round_each_product(out, a, b, accumulate, scratch)
        else:
            # Without out_dtype, each panel's product would be rounded to 16 bits.
            torch.addmm(out, a, b, out_dtype=torch.float32, beta=int(accumulate), out=out)

    def _emulate(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        for columns in bands(out.shape[1], self.piece):
            space = scratch.rest()
            wide_b = self._widen(b[:, columns], space)
            for rows in bands(out.shape[0], self.piece):
                self._before_product()
                self._gemm(out[rows, columns], self._widen(a[rows], space.rest()), wide_b, accumulate)

    def _widen(self, panel: Tensor, scratch: Arena) -> Tensor:
        wide = scratch.take_like(panel, torch.float32).copy_(panel)
        if self._unit == "tf32":
            # Round to ten bits. The carry could turn a NaN into a number, so NaNs are put back.
            wide.view(torch.int32).add_(0x1000).bitwise_and_(-0x2000)
            is_nan = torch.ne(panel, panel, out=scratch.rest().take_like(panel, torch.bool))
            wide.masked_fill_(is_nan, torch.nan)
        return wide

    def _round_each_product(
        self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena
    ) -> None:
        """A CPU's bf16 instructions, which torch offers only with a bf16 result."""
        for columns in bands(out.shape[1], self.piece):
            space = scratch.rest()
            dense_b = space.take_like(b[:, columns]).copy_(b[:, columns])
            for rows in bands(out.shape[0], self.piece):
                self._before_product()
                part, temporaries = out[rows, columns], space.rest()
                product = torch.mm(a[rows], dense_b, out=temporaries.take(part.shape, a.dtype))
                if accumulate:
                    part.add_(temporaries.take(part.shape, out.dtype).copy_(product))
                else:
                    part.copy_(product)
