"""The classical product of operands that travel as stored, and are centred and scaled on the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blockmm.kernels.base import Kernel, Panel, Part, stored_bands
from blockmm.kernels.engine import Engine
from blockmm.kernels.gemm import FloatGemm
from blockmm.kernels.libraries import threads_for, torch_gemm
from blockmm.kernels.tensors import Arena, bands
from blockmm.matrix.mean_and_scale import LARGEST_DEFERRED_MEAN, MeanAndScale, broadcast_part
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.arrays import as_tensor, torch_dtype
from blockmm.util.dtypes import FLOAT32, Array, DType, as_dtype, is_exact
from blockmm.util.geometry import SIDES, Side

# Normalising a panel outweighs multiplying it by a partner with so few lines, and so many times fewer.
_THIN_LINES, _THIN_RATIO = 256, 16
_TAME = 2.0**30  # with terms within this factor of 1, and factors within its square, float32 has room
_LARGEST_DRIFT = 8  # of the partial sums of means, in typical results
_DEFERRING_COPIES = 4  # of the thin panel, in float64
_BYTES_PER_TERM = 48  # the parts of a mean, a scale, and their temporaries
_FINISHED_ENTRIES = 1 << 14
_BYTES_MOVED = 16  # for each entry that is normalised


@dataclass(frozen=True)
class Normalising(FloatGemm):
    stored: tuple[DType | None, DType | None] = (None, None)  # of A and B; None for one that has no terms

    @staticmethod
    def suits(kernel: Kernel, stored: DType, normalised: DType) -> bool:
        """Other kernels survey the normalised values, and so need them on the host."""
        holds_every_value = stored.itemsize <= (4 if is_exact(stored) else normalised.itemsize)
        return type(kernel) is FloatGemm and normalised == kernel.accumulator_dtype and holds_every_value

    def normalises(self, side: Side) -> bool:
        return self.stored[SIDES.index(side)] is not None

    def upload_dtype(self, side: Side) -> DType:
        return self.stored[SIDES.index(side)] or self.panel_dtype

    def _is_lopsided(self, lines: int, partner: int, lane: Processor) -> bool:
        """A card's memory is too fast for that to matter."""
        is_thin = partner <= min(_THIN_LINES, lines // _THIN_RATIO)
        is_plain = self.precision == "full" and not self.strassen_levels
        return is_thin and is_plain and lane.traits.shares_host_memory

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        longest = max(rows, columns)
        total = super().workspace_bytes(rows, depth, columns, lane) + 8 * ALIGNMENT
        total += (8 + 1 + self.panel_bytes) * _band_entries(longest * depth, lane)
        total += _BYTES_PER_TERM * max(longest, depth)
        for side, lines, partner in zip(SIDES, (rows, columns), (columns, rows), strict=True):
            if self.normalises(side):
                # A tile at an edge may be lopsided, or not, whatever this one is.
                whole = _THIN_RATIO * partner if self._is_lopsided(lines, partner, lane) else lines
                total += whole * depth * self.panel_bytes
                if self._is_lopsided(lines, 1, lane):
                    thin = min(partner, _THIN_LINES, lines // _THIN_RATIO)
                    total += thin * (lines * self.accumulator_bytes + 8 * _DEFERRING_COPIES * depth)
        return total

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        lines = sum(
            lines
            for side, lines, partner in zip(SIDES, (rows, columns), (columns, rows), strict=True)
            if self.normalises(side) and not self._is_lopsided(lines, partner, lane)
        )
        normalising = lines * depth * _BYTES_MOVED / lane.traits.memory_rate
        return super().step_seconds(rows, depth, columns, lane) + normalising

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        return f"{super().describe(rows, depth, columns, lane)}, normalised on the device"

    def entrywise_error(self, depth: int) -> float:
        # Each operand is rounded four times on its way.
        return super().entrywise_error(depth + 4)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        for out, wide, thin in ((tile, a, b), (tile.T, b, a)):
            if wide.survey.terms and self._is_lopsided(out.shape[0], out.shape[1], engine.lane):
                with threads_for(thin.values):
                    partner = self._normalised(thin, engine.lane, scratch).values
                if wide.values.dtype == tile.dtype and _may_defer(wide.survey.terms, partner.numpy()):
                    _multiply_then_normalise(out, wide, partner, accumulate, engine, scratch)
                else:
                    _multiply_band_by_band(out, wide, partner, accumulate, engine.lane, scratch)
                return
        a, b = (self._normalised(panel, engine.lane, scratch) for panel in (a, b))
        super().step(tile, a, b, accumulate, engine, scratch)

    def step_in_parts(
        self, tile: Tensor, a: Panel, b: Panel, parts: Sequence[Part], engine: Engine, scratch: Arena
    ) -> None:
        a, b = (self._normalised(panel, engine.lane, scratch) for panel in (a, b))
        super().step_in_parts(tile, a, b, parts, engine, scratch)

    def converted(self, panel: Panel, partner_lines: int, lane: Processor, scratch: Arena) -> Panel:
        if any(self._is_lopsided(lines, partner_lines, lane) for lines in panel.values.shape):
            return panel
        return self._normalised(panel, lane, scratch)

    def _normalised(self, panel: Panel, lane: Processor, scratch: Arena) -> Panel:
        if panel.survey.terms is None:
            return panel
        values = scratch.take_like(panel.values, torch_dtype(self.panel_dtype))
        normaliser = _Normaliser(panel, torch_dtype(self.accumulator_dtype), scratch.rest())
        for part in stored_bands(panel.values, _band_entries(values.numel(), lane)):
            normaliser.fill(part, values[part])
        return Panel(values, None, panel.survey._replace(terms=None))


def _band_entries(entries: int, lane: Processor) -> int:
    return max(1, min(entries // 4, lane.traits.cached_entries // 2, lane.traits.piece**2 // 4))


def _is_tame(terms: MeanAndScale) -> bool:
    sizes = np.abs(terms.scale)
    has_room = (sizes >= 1 / _TAME) & ((sizes <= _TAME) | np.isinf(sizes)) & (np.abs(terms.mean) <= _TAME)
    return bool(has_room.all())


class _Normaliser:
    """In float32 a mean is subtracted in two parts, which loses nothing however far it is from zero."""

    def __init__(self, panel: Panel, summed: torch.dtype, scratch: Arena) -> None:
        terms = panel.survey.terms
        assert terms
        assert panel.terms is not None
        stored = as_dtype(panel.values.dtype)
        is_single = summed == torch.float32 and np.can_cast(stored, FLOAT32) and _is_tame(terms)
        self._dtype = torch.float32 if is_single else torch.float64
        self._values, self._mark, self._scratch = panel.values, terms.mark(stored), scratch
        self._filler = terms.filler
        mean, self._scale = (panel.terms[row].view(terms.mean.shape) for row in range(2))
        self._means = [mean] if terms.mean.any() else []
        if is_single:
            self._scale = scratch.flat(mean.numel(), self._dtype).view(mean.shape).copy_(self._scale)
        if is_single and self._means:
            high, low = (scratch.flat(mean.numel(), self._dtype).view(mean.shape) for _ in range(2))
            rest = scratch.rest().flat(mean.numel(), mean.dtype).view(mean.shape)
            self._means = [high.copy_(mean), low.copy_(rest.copy_(high).neg_().add_(mean))]

    def fill(self, part: Part, into: Tensor) -> None:
        values, terms, space = (
            self._values[part],
            broadcast_part(self._scale.shape, part),
            self._scratch.rest(),
        )
        work = into if into.dtype == self._dtype else _dense_like(values, self._dtype, space)
        if values.dtype != work.dtype:
            values = work.copy_(values)
        if (mark := self._mark) is not None:
            absent = _dense_like(values, torch.bool, space)
            torch.ne(values, values, out=absent) if math.isnan(mark) else torch.eq(values, mark, out=absent)
        for mean in self._means:
            values = torch.sub(values, mean[terms], out=work)
        torch.div(values, self._scale[terms], out=work)
        if mark is not None:
            work.masked_fill_(absent, self._filler)
        if work is not into:
            into.copy_(work)


def _dense_like(model: Tensor, dtype: torch.dtype, scratch: Arena) -> Tensor:
    return Arena(scratch.flat(model.numel() * dtype.itemsize, torch.uint8)).take_like(model, dtype)


def _multiply_band_by_band(
    out: Tensor, wide: Panel, thin: Tensor, accumulate: bool, lane: Processor, scratch: Arena
) -> None:
    """Each band is multiplied while it is in the cache: by torch, whose threads have just made it."""
    sums = scratch.take(tuple(out.shape), out.dtype)
    entries = _band_entries(wide.values.numel(), lane)
    memory = scratch.flat(entries * out.itemsize, torch.uint8)
    normaliser = _Normaliser(wide, out.dtype, scratch)
    for lines, depth in stored_bands(wide.values, entries):
        band = Arena(memory).take_like(wide.values[lines, depth], out.dtype)
        normaliser.fill((lines, depth), band)
        torch_gemm(sums[lines], band, thin[:, depth].T, depth.start > 0)
    out.add_(sums) if accumulate else out.copy_(sums)


def _may_defer(terms: MeanAndScale, thin: Array) -> bool:
    """Whether the means would cancel only a few bits of the product of the stored values."""
    if terms.missing is not None or not terms.typical or not _is_tame(terms):
        return False
    sizes, offsets = np.abs(thin), terms.mean / terms.scale / terms.typical
    is_in_range = (sizes == 0) | ((sizes >= _TAME**-2) & (sizes <= _TAME**2))
    if not is_in_range.all() or np.abs(offsets).max() > LARGEST_DEFERRED_MEAN:
        return False
    # A partner whose entries have one sign adds the means up, where the normalised entries would cancel.
    along_depth = offsets if len(offsets) == 1 else np.abs(offsets).max(keepdims=True)
    drift = np.abs(np.cumsum(thin * along_depth, axis=1)).max(1)
    return bool((drift <= _LARGEST_DRIFT * np.sqrt(np.square(thin, dtype=np.float64).sum(1))).all())


def _multiply_then_normalise(
    out: Tensor, wide: Panel, thin: Tensor, accumulate: bool, engine: Engine, scratch: Arena
) -> None:
    """One pass over the wide panel, as in a plain product. NumPy does the rest, and wakes no threads."""
    terms, factors = wide.survey.terms, thin.numpy()
    assert terms
    sums = scratch.take(tuple(out.shape), out.dtype)
    values, result = sums.numpy(), out.numpy()
    if len(terms.mean) == 1:
        factors = (factors / terms.scale).astype(factors.dtype)
        engine.multiply(sums, wide.values, as_tensor(factors).T, False, scratch)
        values -= (factors * terms.mean).sum(1)
    else:
        engine.multiply(sums, wide.values, thin.T, False, scratch)
        totals, inverses = factors.sum(1, dtype=np.float64), (1 / terms.scale).astype(values.dtype)
        for lines in bands(len(values), max(1, _FINISHED_ENTRIES // len(totals))):
            if terms.mean[lines].any():
                values[lines] -= terms.mean[lines] * totals
            values[lines] *= inverses[lines]
    # In pieces that stay in the cache, since this may transpose.
    for lines in bands(len(values), max(1, _FINISHED_ENTRIES // len(factors))):
        result[lines] = result[lines] + values[lines] if accumulate else values[lines]
