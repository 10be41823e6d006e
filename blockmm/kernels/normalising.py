"""A prologue for operands that are uploaded as they are stored, and centred and scaled on the device."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blockmm.kernels.base import Arithmetic, ErrorBound, Kernel, Upload
from blockmm.kernels.engine import Engine
from blockmm.kernels.gemm import FloatGemm
from blockmm.kernels.libraries import threads_for, torch_gemm
from blockmm.kernels.panels import Panel, PanelTransform, Part, stored_bands
from blockmm.kernels.prologue import Prologue
from blockmm.kernels.tensors import Arena, bands
from blockmm.matrix.matrix import Matrix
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
class Standardization(PanelTransform):
    """Subtracts a mean from each entry of a panel and divides it by a scale, which go by line or by depth."""

    terms: MeanAndScale

    @property
    def parameters(self) -> Array:
        return np.stack([self.terms.mean.ravel(), self.terms.scale.ravel()])

    @property
    def T(self) -> Self:
        return type(self)(self.terms.T)

    def of_lines(self, lines: slice) -> tuple[Self, slice]:
        if len(self.terms.mean) == 1:
            return self, slice(None)  # All lines have the same terms.
        return type(self)(self.terms.within((lines, slice(None)))), lines

    def apply(self, stored: Array, into: Array) -> None:
        self.terms.apply(stored, into)

    @property
    def hidden_magnitude(self) -> float:
        return 2 * LARGEST_DEFERRED_MEAN * self.terms.typical


def deferred_magnitude(matrix: Matrix) -> float:
    """Bound the means that a kernel may take out of a matrix only after multiplying by it."""
    return LARGEST_DEFERRED_MEAN * matrix.normalization.typical if matrix.normalization else 0.0


def with_normalising(gemm: Kernel, a: Matrix, b: Matrix) -> Kernel:
    """Give a kernel the prologue that centres and scales its operands, for those that it suits."""
    # Other kernels inspect the normalised values, and so need them on the host.
    if type(gemm) is not FloatGemm:
        return gemm
    stored = _stored_dtype(a, gemm.arithmetic), _stored_dtype(b, gemm.arithmetic)
    return gemm if all(dtype is None for dtype in stored) else Normalising(gemm, stored)


def _stored_dtype(matrix: Matrix, arithmetic: Arithmetic) -> DType | None:
    """Return the type of a matrix before it is normalised, if the device can do that without loss."""
    normalization = matrix.normalization
    if normalization is None or normalization.dtype != arithmetic.accumulator_dtype:
        return None
    stored: DType = normalization.input.dtype
    holds_every_value = stored.itemsize <= (4 if is_exact(stored) else normalization.dtype.itemsize)
    return stored if holds_every_value else None


@dataclass(frozen=True)
class Normalising(Prologue):
    """Applies each panel's `Standardization`: before the product, or after it where that is much cheaper."""

    stored: tuple[
        DType | None, DType | None
    ]  # the types of A and B; None for one that is not normalised here

    def upload(self, side: Side) -> Upload:
        stored = self.stored[SIDES.index(side)]
        if stored is None:
            return self.gemm.upload(side)
        return Upload(stored, has_parameters=True, is_untransformed=True)

    def _is_lopsided(self, lines: int, partner: int, lane: Processor) -> bool:
        """A card's memory is too fast for that to matter."""
        is_thin = partner <= min(_THIN_LINES, lines // _THIN_RATIO)
        is_plain = self.arithmetic.precision == "full" and not self.arithmetic.strassen_levels
        return is_thin and is_plain and lane.traits.shares_host_memory

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        longest = max(rows, columns)
        total = self.gemm.workspace_bytes(rows, depth, columns, lane) + 8 * ALIGNMENT
        total += (8 + 1 + self.arithmetic.panel_bytes) * _band_entries(longest * depth, lane)
        total += _BYTES_PER_TERM * max(longest, depth)
        for side, lines, partner in zip(SIDES, (rows, columns), (columns, rows), strict=True):
            if self.upload(side).is_untransformed:
                # A tile at an edge may be lopsided, or not, whatever this one is.
                whole = _THIN_RATIO * partner if self._is_lopsided(lines, partner, lane) else lines
                total += whole * depth * self.arithmetic.panel_bytes
                if self._is_lopsided(lines, 1, lane):
                    thin = min(partner, _THIN_LINES, lines // _THIN_RATIO)
                    total += thin * (
                        lines * self.arithmetic.accumulator_bytes + 8 * _DEFERRING_COPIES * depth
                    )
        return total

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        lines = sum(
            lines
            for side, lines, partner in zip(SIDES, (rows, columns), (columns, rows), strict=True)
            if self.upload(side).is_untransformed and not self._is_lopsided(lines, partner, lane)
        )
        normalising = lines * depth * _BYTES_MOVED / lane.traits.memory_rate
        return self.gemm.step_seconds(rows, depth, columns, lane) + normalising

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        return f"{self.gemm.describe(rows, depth, columns, lane)}, normalised on the device"

    def error(self, depth: int) -> ErrorBound:
        # Each operand is rounded four times on its way.
        return self.gemm.error(depth)._replace(entrywise=self.gemm.error(depth + 4).entrywise)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        for out, wide, thin in ((tile, a, b), (tile.T, b, a)):
            if wide.statistics.transform and self._is_lopsided(out.shape[0], out.shape[1], engine.lane):
                with threads_for(thin.values):
                    partner = self._normalised(thin, engine.lane, scratch).values
                if wide.values.dtype == tile.dtype and _may_defer(_terms_of(wide), partner.numpy()):
                    multiply_then_normalise(out, wide, partner, accumulate, engine, scratch)
                else:
                    normalise_then_multiply(out, wide, partner, accumulate, engine.lane, scratch)
                return
        a, b = (self._normalised(panel, engine.lane, scratch) for panel in (a, b))
        self.gemm.step(tile, a, b, accumulate, engine, scratch)

    def prepare(
        self, panel: Panel, side: Side, lane: Processor, scratch: Arena, partner_lines: int | None = None
    ) -> Panel:
        """Normalise a panel, unless steps with it or its transpose can do that after their product."""
        if partner_lines is not None and any(
            self._is_lopsided(lines, partner_lines, lane) for lines in panel.values.shape
        ):
            return panel
        return self._normalised(panel, lane, scratch)

    def _normalised(self, panel: Panel, lane: Processor, scratch: Arena) -> Panel:
        if panel.statistics.transform is None:
            return panel
        values = scratch.take_like(panel.values, torch_dtype(self.arithmetic.panel_dtype))
        normaliser = _Normaliser(panel, torch_dtype(self.arithmetic.accumulator_dtype), scratch.rest())
        for part in stored_bands(panel.values, _band_entries(values.numel(), lane)):
            normaliser.fill(part, values[part])
        return Panel(values, None, panel.statistics._replace(transform=None))


def _terms_of(panel: Panel) -> MeanAndScale:
    """Return the means and scales that have yet to be applied to a panel."""
    transform = panel.statistics.transform
    assert isinstance(transform, Standardization)
    return transform.terms


def _band_entries(entries: int, lane: Processor) -> int:
    return max(1, min(entries // 4, lane.traits.cached_entries // 2, lane.traits.piece**2 // 4))


def _is_tame(terms: MeanAndScale) -> bool:
    sizes = np.abs(terms.scale)
    has_room = (sizes >= 1 / _TAME) & ((sizes <= _TAME) | np.isinf(sizes)) & (np.abs(terms.mean) <= _TAME)
    return bool(has_room.all())


class _Normaliser:
    """In float32 a mean is subtracted in two parts, which loses nothing however far it is from zero."""

    def __init__(self, panel: Panel, summed: torch.dtype, scratch: Arena) -> None:
        terms = _terms_of(panel)
        assert panel.parameters is not None
        stored = as_dtype(panel.values.dtype)
        is_single = summed == torch.float32 and np.can_cast(stored, FLOAT32) and _is_tame(terms)
        self._dtype = torch.float32 if is_single else torch.float64
        self._values, self._mark, self._scratch = panel.values, terms.mark(stored), scratch
        self._filler = terms.filler
        mean, self._scale = (panel.parameters[row].view(terms.mean.shape) for row in range(2))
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


def normalise_then_multiply(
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


def multiply_then_normalise(
    out: Tensor, wide: Panel, thin: Tensor, accumulate: bool, engine: Engine, scratch: Arena
) -> None:
    """One pass over the wide panel, as in a plain product. NumPy does the rest, and wakes no threads."""
    terms, factors = _terms_of(wide), thin.numpy()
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
