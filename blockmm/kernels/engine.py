"""The engine that multiplies two matrices on a device, with whatever units and libraries that has.

Strassen's method and emulated float64 are engines too, which wrap this one.

A *lane* is one pipeline on one device, and its `rates` name the kinds of arithmetic for which it has fast
units. The operands are *panels* and the output is a *tile*. Work that needs temporaries goes in square
*pieces* of the tile. The *pitch* is the number of bytes to whose multiples the device pads rows, which is 1
on a CPU.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.bursts import burst
from blockmm.kernels import onednn
from blockmm.kernels.cutting import Call, with_aligned_rows, within_32_bit_offsets
from blockmm.kernels.libraries import LIBRARIES, Gemm, numpy_gemv, threads_between_products
from blockmm.kernels.tensors import Arena, bands, piece_entries
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT

REDUCED_UNITS = ("tf32", "bf16", "fp16")
_DEPTH_EDGE = 8  # reading and writing a tile costs as much as this much more depth


def product_seconds(rows: int, depth: int, columns: int, rate: float, lane: Processor) -> float:
    """Predict the time of one product at a peak `rate`, of which thin products fall short."""
    # The shortfall is modelled by making each side a little longer than it is.
    edge = lane.traits.extra_side
    return 2 * (rows + edge) * (depth + _DEPTH_EDGE) * (columns + edge) / rate


class Hooks(NamedTuple):
    """The calls by which an engine reports to its lane."""

    before_product: Callable[[], None] = lambda: None  # raises if the run has stopped
    tally: Callable[[str], None] = lambda figure: None  # adds one to a count in the run's statistics


NO_HOOKS = Hooks()  # for an engine that is only asked what it needs


class Engine:
    """Multiplies by library calls on one kind of arithmetic unit.

    `unit` is "float32" or "float64" for IEEE arithmetic, or one of `REDUCED_UNITS`. A device that lacks a
    reduced unit multiplies the rounded operands in float32, so that it gives the same answers.
    """

    def __init__(self, lane: Processor, unit: str, hooks: Hooks = NO_HOOKS, is_complex: bool = False) -> None:
        self.lane = lane
        self.unit = unit
        self.hooks = hooks
        self.piece_side = lane.traits.piece_side
        self._real_products = 4 if is_complex else 1
        self._gemm = LIBRARIES[lane.library]

    def scratch_bytes(self, rows: int, depth: int, columns: int) -> int:
        """Return the most that `multiply` takes from its scratch memory."""
        lane = self.lane
        if self.unit == "float32" and columns <= lane.max_thin_columns:
            return onednn.temporary_bytes(rows, depth, columns)
        if self.unit not in REDUCED_UNITS or (self.unit in lane.rates and lane.traits.sums_16bit_in_float32):
            return 0
        # Pieces of both panels are widened to float32, or a piece's product is held in 16 and in 32 bits.
        widened_bytes = 4 * depth * (min(rows, self.piece_side) + min(columns, self.piece_side))
        # Twice the widened size leaves room for padding and for a mask of NaNs.
        return 2 * widened_bytes + 6 * piece_entries(rows, columns, lane) + 4 * ALIGNMENT

    def seconds(self, rows: int, depth: int, columns: int) -> float:
        """Predict the time of `multiply`."""
        rate = self.lane.rate(self.unit)
        return self._real_products * product_seconds(rows, depth, columns, rate, self.lane)

    def burst(self) -> AbstractContextManager[None]:
        """Let a GPU's lane queue many calls undisturbed. A CPU's calls do the work, so they must overlap."""
        return nullcontext() if self.lane.traits.is_synchronous else burst()

    def interleaving(self) -> AbstractContextManager[object]:
        """Enclose work that alternates between products and passes over memory, and reads nothing back.

        On a CPU, this keeps torch's threads from competing with those of the library that multiplies.
        """
        if not self.lane.traits.is_synchronous:
            return burst()
        torch_multiplies = self.unit == "bf16" and self.unit in self.lane.rates
        return threads_between_products("torch" if torch_multiplies else self.lane.library)

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        """Set `out` to `a @ b`, or add that to it."""
        pitch = self.lane.traits.pitch
        uses_tensor_cores = self.unit in REDUCED_UNITS and self.unit in self.lane.rates and pitch > 1
        for part in within_32_bit_offsets(Call(out, a, b, accumulate), pitch):
            for call in with_aligned_rows(part, pitch) if uses_tensor_cores else [part]:
                self._multiply_once(*call, scratch.rest())

    def _multiply_once(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        """Multiply matrices that are small enough for a single call into a library."""
        self.hooks.before_product()
        if self.unit not in REDUCED_UNITS:
            self._library_for(a, b, scratch)(out, a, b, accumulate)
        elif self.unit not in self.lane.rates:
            self._widen_each_piece(out, a, b, accumulate, scratch)
        elif self.unit == "tf32":
            self._gemm(out, a, b, accumulate)
        elif not self.lane.traits.sums_16bit_in_float32:
            self._round_each_product(out, a, b, accumulate, scratch)
        else:
            # Without out_dtype, each panel's product would be rounded to 16 bits.
            torch.addmm(out, a, b, out_dtype=torch.float32, beta=int(accumulate), out=out)

    def _library_for(self, a: Tensor, b: Tensor, scratch: Arena) -> Gemm:
        """Choose the fastest call for a product in full precision."""
        rows, depth = a.shape
        columns = b.shape[1]
        # Only a CPU's tensors are in host memory, where NumPy can multiply them.
        if self.lane.traits.shares_host_memory and 1 in (rows, columns):
            return numpy_gemv
        if a.dtype == torch.float32 and onednn.is_thin(rows, depth, columns, self.lane.max_thin_columns):
            # With several threads, oneDNN's would compete with those of OpenBLAS, which spin between calls.
            is_suited = a.is_contiguous() and torch.get_num_threads() == 1
            # A thin tile at the edge of wide ones has no memory planned for it.
            has_room = onednn.temporary_bytes(rows, depth, columns) <= scratch.free_bytes
            if is_suited and has_room and onednn.passes_self_test():
                return partial(onednn.multiply, gemm=self._gemm)
        return self._gemm

    def _widen_each_piece(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena) -> None:
        """Stand in for a reduced unit that the device lacks, by multiplying in float32."""
        for columns in bands(out.shape[1], self.piece_side):
            space = scratch.rest()
            wide_b = self._widen(b[:, columns], space)
            for rows in bands(out.shape[0], self.piece_side):
                self.hooks.before_product()
                self._gemm(out[rows, columns], self._widen(a[rows], space.rest()), wide_b, accumulate)

    def _widen(self, panel: Tensor, scratch: Arena) -> Tensor:
        """Copy a panel into float32. For tf32, round it as tensor cores would."""
        wide = scratch.take_like(panel, torch.float32).copy_(panel)
        if self.unit == "tf32":
            # Round the mantissa to ten bits, by adding half of the last kept bit and clearing the 13 below
            # it. The carry could turn a NaN into a number, so NaNs are put back.
            wide.view(torch.int32).add_(0x1000).bitwise_and_(-0x2000)
            is_nan = torch.ne(panel, panel, out=scratch.rest().take_like(panel, torch.bool))
            wide.masked_fill_(is_nan, torch.nan)
        return wide

    def _round_each_product(
        self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool, scratch: Arena
    ) -> None:
        """Use a CPU's bf16 instructions, which torch offers only with a bf16 result."""
        for columns in bands(out.shape[1], self.piece_side):
            space = scratch.rest()
            dense_b = space.take_like(b[:, columns]).copy_(b[:, columns])
            for rows in bands(out.shape[0], self.piece_side):
                self.hooks.before_product()
                part = out[rows, columns]
                temporaries = space.rest()
                product = torch.mm(a[rows], dense_b, out=temporaries.take(part.shape, a.dtype))
                if accumulate:
                    part.add_(temporaries.take(part.shape, out.dtype).copy_(product))
                else:
                    part.copy_(product)
