"""Centre and scale operands on the device, so that they are read and uploaded as they are stored.

Usually each panel is normalised into a copy, which is then multiplied. But on a CPU, a *wide* panel times a
*thin* one of a few vectors takes less time than that copy. Such a *lopsided* step has two cheaper ways:

- `multiply_then_normalise` multiplies the stored values, and corrects the small product afterwards. This
  *deferring* is allowed only where subtracting the means' share cancels few bits.
- `normalise_then_multiply` normalises and multiplies one small band at a time, while it is in the cache.

A *step* adds the product of two *panels* to a *tile* of sums. A panel holds rows of A or columns of B, its
*lines*, over a stretch of k, the summed dimension, whose length is the *depth*. A *lane* is one pipeline on
one device.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blockmm.kernels.base import ErrorBound, Upload
from blockmm.kernels.engine import Engine
from blockmm.kernels.libraries import threads_for, torch_gemm
from blockmm.kernels.panels import Panel, PanelTransform, Part, stored_bands
from blockmm.kernels.prologue import Prologue
from blockmm.kernels.tensors import Arena, bands
from blockmm.matrix.mean_and_scale import LARGEST_DEFERRED_MEAN, MeanAndScale, broadcast_part, missing_marker
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT
from blockmm.util.arrays import as_tensor, torch_dtype
from blockmm.util.dtypes import FLOAT32, Array, DType, as_dtype
from blockmm.util.geometry import SIDES, Side

# A step is lopsided if the thin panel has at most so many lines, and the wide one so many times as many.
_MAX_THIN_LINES = 256
_MIN_WIDE_RATIO = 16
# Nothing overflows or vanishes in float32 if the means and scales lie within this factor of 1, and the thin
# panel's entries within its square.
_FLOAT32_SAFE_FACTOR = 2.0**30
# Deferring lets the means add up along k. Their partial sums may reach this many times a typical result.
_MAX_DRIFT = 8
_DEFERRING_COPIES = 4  # of the thin panel, in float64
_BYTES_PER_MEAN = 48  # for its two float32 parts, its scale, and their temporaries
_CORRECTION_ENTRIES = 1 << 14  # of a deferred product are corrected at once, which stay in the cache
_TRAFFIC_PER_ENTRY = 16  # the bytes moved to normalise it


@dataclass(frozen=True)
class Standardization(PanelTransform):
    """Subtracts a mean from each entry of a panel and divides it by a scale, which go by line or by depth."""

    mean_and_scale: MeanAndScale

    @property
    def parameters(self) -> Array:
        return np.stack([self.mean_and_scale.mean.ravel(), self.mean_and_scale.scale.ravel()])

    @property
    def T(self) -> Self:
        return type(self)(self.mean_and_scale.T)

    def of_lines(self, lines: slice) -> tuple[Self, slice]:
        if _is_same_for_all_lines(self.mean_and_scale):
            return self, slice(None)
        return type(self)(self.mean_and_scale.within((lines, slice(None)))), lines

    def apply(self, stored: Array, into: Array) -> None:
        self.mean_and_scale.apply(stored, into)

    @property
    def hidden_magnitude(self) -> float:
        # With deferring, the device multiplies entries that still contain the means, and then the means.
        # Each of the two adds at most the largest mean that may be deferred, in typical normalised entries.
        return 2 * LARGEST_DEFERRED_MEAN * self.mean_and_scale.typical


def _is_same_for_all_lines(mean_and_scale: MeanAndScale) -> bool:
    """Tell whether a panel's means and scales go by the position along k, and not by the line."""
    return len(mean_and_scale.mean) == 1


@dataclass(frozen=True)
class Normalising(Prologue):
    """Applies each panel's `Standardization`: before the product, or after it where that is much cheaper."""

    # The stored types of A and B, or None for an operand that is not normalised here.
    stored: tuple[DType | None, DType | None]

    def upload(self, side: Side) -> Upload:
        stored = self.stored[SIDES.index(side)]
        if stored is None:
            return self.gemm.upload(side)
        return Upload(stored, parameter_rows=2, is_untransformed=True)

    def _is_lopsided(self, lines: int, partner_lines: int, lane: Processor) -> bool:
        """Tell whether a panel is so much wider than its partner that it should not be copied whole.

        That is never so on a GPU, whose memory is fast. Both ways around the copy need the plain product.
        """
        is_thin = partner_lines <= min(_MAX_THIN_LINES, lines // _MIN_WIDE_RATIO)
        is_plain = self.arithmetic.precision == "full" and not self.arithmetic.strassen_levels
        return is_thin and is_plain and lane.traits.shares_host_memory

    def _normalised_sides(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """Return the lines of each panel that is normalised here, each with the lines of its partner."""
        sides = zip(SIDES, (rows, columns), (columns, rows), strict=True)
        return [(lines, partner) for side, lines, partner in sides if self.upload(side).is_untransformed]

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        arithmetic = self.arithmetic
        most_lines = max(rows, columns)
        total = self.gemm.workspace_bytes(rows, depth, columns, lane) + 8 * ALIGNMENT
        # One band in float64, the mask of its missing entries, and the band once it is normalised.
        total += (8 + 1 + arithmetic.panel_bytes) * _band_entries(most_lines * depth, lane)
        total += _BYTES_PER_MEAN * max(most_lines, depth)
        # A smaller tile at an edge may be lopsided where this one is not, or the reverse. Both must fit.
        for lines, partner_lines in self._normalised_sides(rows, columns):
            is_lopsided = self._is_lopsided(lines, partner_lines, lane)
            # A panel with more lines than this is lopsided, and so is not copied.
            copied_lines = _MIN_WIDE_RATIO * partner_lines if is_lopsided else lines
            total += copied_lines * depth * arithmetic.panel_bytes
            # If any partner could be thin enough, there must be room for its product and for its copies.
            if self._is_lopsided(lines, 1, lane):
                thin_lines = min(partner_lines, _MAX_THIN_LINES, lines // _MIN_WIDE_RATIO)
                total += thin_lines * lines * arithmetic.accumulator_bytes
                total += thin_lines * depth * 8 * _DEFERRING_COPIES
        return total

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        copied_lines = sum(
            lines
            for lines, partner_lines in self._normalised_sides(rows, columns)
            if not self._is_lopsided(lines, partner_lines, lane)
        )
        copy_seconds = copied_lines * depth * _TRAFFIC_PER_ENTRY / lane.traits.memory_rate
        return self.gemm.step_seconds(rows, depth, columns, lane) + copy_seconds

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        return f"{self.gemm.describe(rows, depth, columns, lane)}, normalised as it is multiplied"

    def error(self, depth: int) -> ErrorBound:
        # Each operand is rounded four times on its way, which is as bad as four more terms in the sum.
        return self.gemm.error(depth)._replace(entrywise=self.gemm.error(depth + 4).entrywise)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        lane = engine.lane
        rows, columns = tile.shape
        if a.statistics.transform and self._is_lopsided(rows, columns, lane):
            self._lopsided_step(tile, a, b, accumulate, engine, scratch)
        elif b.statistics.transform and self._is_lopsided(columns, rows, lane):
            self._lopsided_step(tile.T, b, a, accumulate, engine, scratch)
        else:
            a = self._normalised(a, lane, scratch)
            b = self._normalised(b, lane, scratch)
            self.gemm.step(tile, a, b, accumulate, engine, scratch)

    def _lopsided_step(
        self, out: Tensor, wide: Panel, thin: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        """Take a step without a normalised copy of the wide panel, whose lines are the rows of `out`."""
        with threads_for(thin.values):
            thin_values = self._normalised(thin, engine.lane, scratch).values
        if wide.values.dtype == out.dtype and _may_defer(_mean_and_scale_of(wide), thin_values.numpy()):
            multiply_then_normalise(out, wide, thin_values, accumulate, engine, scratch)
        else:
            normalise_then_multiply(out, wide, thin_values, accumulate, engine.lane, scratch)

    def prepare(
        self, panel: Panel, side: Side, lane: Processor, scratch: Arena, partner_lines: int | None = None
    ) -> Panel:
        """Normalise a panel, unless the steps with it or with its transpose will be lopsided."""
        if partner_lines is not None and any(
            self._is_lopsided(lines, partner_lines, lane) for lines in panel.values.shape
        ):
            return panel
        return self._normalised(panel, lane, scratch)

    def _normalised(self, panel: Panel, lane: Processor, scratch: Arena) -> Panel:
        """Return a normalised copy of a panel in `scratch`, or the panel itself if it has no transform."""
        if panel.statistics.transform is None:
            return panel
        values = scratch.take_like(panel.values, torch_dtype(self.arithmetic.panel_dtype))
        normaliser = _Normaliser(panel, torch_dtype(self.arithmetic.accumulator_dtype), scratch.rest())
        for part in stored_bands(panel.values, _band_entries(values.numel(), lane)):
            normaliser.write(part, values[part])
        return Panel(values, None, panel.statistics._replace(transform=None))


def _mean_and_scale_of(panel: Panel) -> MeanAndScale:
    """Return the means and scales that have yet to be applied to a panel."""
    transform = panel.statistics.transform
    assert isinstance(transform, Standardization)
    return transform.mean_and_scale


def _band_entries(panel_entries: int, lane: Processor) -> int:
    """Return how many entries are normalised at once: a small share of the panel, which fits the cache."""
    return max(1, min(panel_entries // 4, lane.traits.cached_entries // 2, lane.traits.piece_side**2 // 4))


def _is_safe_in_float32(mean_and_scale: MeanAndScale) -> bool:
    """Tell whether every mean and scale is of moderate size. An infinite scale only makes a line zero."""
    scales = np.abs(mean_and_scale.scale)
    is_safe_scale = (scales >= 1 / _FLOAT32_SAFE_FACTOR) & (
        (scales <= _FLOAT32_SAFE_FACTOR) | np.isinf(scales)
    )
    is_safe_mean = np.abs(mean_and_scale.mean) <= _FLOAT32_SAFE_FACTOR
    return bool((is_safe_scale & is_safe_mean).all())


class _Normaliser:
    """Normalises parts of one panel on its device: in float32 where that loses nothing, or else in float64.

    Rounding a mean to float32 would shift every entry, by much of its spread if the mean is far from zero.
    So the mean is subtracted in two float32 parts: the rounded mean, and then what the rounding left out.
    """

    def __init__(self, panel: Panel, sum_dtype: torch.dtype, scratch: Arena) -> None:
        assert panel.parameters is not None
        mean_and_scale = _mean_and_scale_of(panel)
        stored_dtype = as_dtype(panel.values.dtype)
        works_in_float32 = (
            sum_dtype == torch.float32
            and np.can_cast(stored_dtype, FLOAT32)
            and _is_safe_in_float32(mean_and_scale)
        )
        self._work_dtype = torch.float32 if works_in_float32 else torch.float64
        self._values = panel.values
        # Entries that equal this stored value count as missing, and become the filler.
        self._missing_marker = missing_marker(mean_and_scale.missing, stored_dtype)
        self._filler = mean_and_scale.filler
        self._scratch = scratch

        mean, scale = (panel.parameters[row].view(mean_and_scale.mean.shape) for row in range(2))
        self._scale = _take_shaped(scale, torch.float32, scratch).copy_(scale) if works_in_float32 else scale
        self._mean_parts: list[Tensor] = []
        if mean_and_scale.mean.any():
            self._mean_parts = _split_into_float32(mean, scratch) if works_in_float32 else [mean]

    def write(self, part: Part, into: Tensor) -> None:
        """Set `into` to a part of the panel, normalised."""
        values = self._values[part]
        parameters_part = broadcast_part(self._scale.shape, part)
        temporaries = self._scratch.rest()
        work = (
            into if into.dtype == self._work_dtype else _unpadded_like(values, self._work_dtype, temporaries)
        )
        if values.dtype != work.dtype:
            values = work.copy_(values)
        is_missing = self._find_missing(values, temporaries)
        for mean in self._mean_parts:
            values = torch.sub(values, mean[parameters_part], out=work)
        torch.div(values, self._scale[parameters_part], out=work)
        if is_missing is not None:
            work.masked_fill_(is_missing, self._filler)
        if work is not into:
            into.copy_(work)

    def _find_missing(self, values: Tensor, scratch: Arena) -> Tensor | None:
        """Return the mask of the entries that are marked as missing, or None if there is no marker."""
        if self._missing_marker is None:
            return None
        mask = _unpadded_like(values, torch.bool, scratch)
        if math.isnan(self._missing_marker):
            return torch.ne(values, values, out=mask)
        return torch.eq(values, self._missing_marker, out=mask)


def _split_into_float32(values: Tensor, scratch: Arena) -> list[Tensor]:
    """Return float64 values as two float32 tensors: the rounded values, and the rest."""
    high = _take_shaped(values, torch.float32, scratch).copy_(values)
    low = _take_shaped(values, torch.float32, scratch)
    remainder = _take_shaped(values, values.dtype, scratch.rest()).copy_(high).neg_().add_(values)
    return [high, low.copy_(remainder)]


def _take_shaped(model: Tensor, dtype: torch.dtype, scratch: Arena) -> Tensor:
    """Return a contiguous tensor with the shape of `model`."""
    return scratch.flat(model.numel(), dtype).view(model.shape)


def _unpadded_like(model: Tensor, dtype: torch.dtype, scratch: Arena) -> Tensor:
    """Return a matrix with the shape and the order of `model`, whose rows have no padding."""
    return Arena(scratch.flat(model.numel() * dtype.itemsize, torch.uint8)).take_like(model, dtype)


def normalise_then_multiply(
    out: Tensor, wide: Panel, thin: Tensor, accumulate: bool, lane: Processor, scratch: Arena
) -> None:
    """Normalise the wide panel a band at a time, and multiply each band while it is still in the cache.

    torch multiplies, whichever library the lane has, since its threads have just written the band.
    """
    sums = scratch.take(tuple(out.shape), out.dtype)
    entries = _band_entries(wide.values.numel(), lane)
    band_memory = scratch.flat(entries * out.itemsize, torch.uint8)
    normaliser = _Normaliser(wide, out.dtype, scratch)
    for lines, depth in stored_bands(wide.values, entries):
        band = Arena(band_memory).take_like(wide.values[lines, depth], out.dtype)
        normaliser.write((lines, depth), band)
        torch_gemm(sums[lines], band, thin[:, depth].T, depth.start > 0)
    if accumulate:
        out.add_(sums)
    else:
        out.copy_(sums)


def _may_defer(mean_and_scale: MeanAndScale, thin: Array) -> bool:
    """Tell whether subtracting the means after the product with `thin` would cancel only a few bits."""
    # Missing entries must be replaced one by one, and without a typical size nothing can be judged.
    if mean_and_scale.missing is not None or not mean_and_scale.typical:
        return False
    if not _is_safe_in_float32(mean_and_scale):
        return False
    magnitudes = np.abs(thin)
    is_moderate = (magnitudes >= _FLOAT32_SAFE_FACTOR**-2) & (magnitudes <= _FLOAT32_SAFE_FACTOR**2)
    if not (is_moderate | (magnitudes == 0)).all():
        return False
    relative_means = mean_and_scale.mean / mean_and_scale.scale / mean_and_scale.typical
    if np.abs(relative_means).max() > LARGEST_DEFERRED_MEAN:
        return False

    # A thin line whose entries have one sign adds the means up, where the normalised entries would cancel.
    # So the means' partial sums are compared with a typical result, which is about that line's norm.
    if not _is_same_for_all_lines(mean_and_scale):
        relative_means = np.abs(relative_means).max(keepdims=True)
    drifts = np.abs(np.cumsum(thin * relative_means, axis=1)).max(1)
    norms = np.sqrt(np.square(thin, dtype=np.float64).sum(1))
    return bool((drifts <= _MAX_DRIFT * norms).all())


def multiply_then_normalise(
    out: Tensor, wide: Panel, thin: Tensor, accumulate: bool, engine: Engine, scratch: Arena
) -> None:
    """Multiply the wide panel as it is stored, in one pass, and apply its means and scales to the product.

    NumPy does the work on the small arrays, because it wakes no threads.
    """
    mean_and_scale = _mean_and_scale_of(wide)
    mean = mean_and_scale.mean
    scale = mean_and_scale.scale
    vectors = thin.numpy()
    sums = scratch.take(tuple(out.shape), out.dtype)
    values = sums.numpy()
    # The product is corrected and copied in bands that stay in the cache, since the copy may transpose.
    row_bands = list(bands(len(values), max(1, _CORRECTION_ENTRIES // len(vectors))))

    if _is_same_for_all_lines(mean_and_scale):
        # With a mean and a scale for each position along k, ((x − m) / s)·v = x·(v / s) − m·(v / s).
        scaled_vectors = (vectors / scale).astype(vectors.dtype)
        engine.multiply(sums, wide.values, as_tensor(scaled_vectors).T, False, scratch)
        values -= (scaled_vectors * mean).sum(1)
    else:
        # With one mean and one scale for each line, ((x − m) / s)·v = (x·v − m Σv) / s.
        engine.multiply(sums, wide.values, thin.T, False, scratch)
        vector_sums = vectors.sum(1, dtype=np.float64)
        inverse_scales = (1 / scale).astype(values.dtype)
        for lines in row_bands:
            if mean[lines].any():
                values[lines] -= mean[lines] * vector_sums
            values[lines] *= inverse_scales[lines]

    result = out.numpy()
    for lines in row_bands:
        result[lines] = result[lines] + values[lines] if accumulate else values[lines]
