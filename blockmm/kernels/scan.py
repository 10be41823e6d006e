"""Scan a product in a narrow arithmetic, for entries that are provably no lower than the exact ones.

A search needs few of its entries. It can drop a pair whose *optimistic* entry is under the cutoff, and
*rescore* the others in full precision. Here is how those entries come about.

Real vectors share a large mean, so each panel's own, c or d, is taken out. With x = c + u and y = d + v,

    x·y = u·v + u·d + c·v + c·d,

where all but the first term make up an *offset* for each *line*, a row of A or a column of B. Then u is
rounded to û. If r is the measured norm of u − û, and n bounds the norms of both, then for any *balance* λ

    |u·v − û·v̂| ≤ r_x n_y + n_x r_y ≤ g_x g_y,  where g² = λr² + n²/λ,

by the Cauchy–Schwarz inequality, twice. The second step loses nothing where λ = n/r. It turns the bound into
the product of one *error factor* g for each line, which the narrow product can add by itself.

A *panel* holds a tile's lines of A or of B, one in each row, and their length is the *depth*. A *lane* is the
device that multiplies them, and a *unit* is its hardware for one arithmetic, such as int8.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from blockmm.devices.base import read_back
from blockmm.kernels import int8
from blockmm.kernels.base import ErrorBound, Kernel, Upload
from blockmm.kernels.codes import MAX_MAGNITUDE, ROUNDOFF, Codes, Coding
from blockmm.kernels.engine import Engine
from blockmm.kernels.gemm import FloatGemm
from blockmm.kernels.panels import Panel
from blockmm.kernels.prologue import Prologue
from blockmm.kernels.tensors import Arena, bands, is_row_major
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT, SAMPLES
from blockmm.planning.problem import KernelTraits
from blockmm.util.arrays import torch_dtype
from blockmm.util.geometry import SIDES, Side, ceil_div, round_up
from blockmm.util.tuning import TUNING

_CENTRE_LINES = 256  # A panel's centre is the mean of about so many lines.
_VECTORS_PER_PANEL = 10  # with one number for each line
_BYTES_MOVED = 60  # for each entry that is centred, rounded and measured
_UNDERFLOW = 2.0**-100  # more than all the terms of an offset can lose by underflow


class Scan(NamedTuple):
    """Two panels that are ready to be scanned."""

    a: Codes
    b: Codes
    slack: float  # how far a rescored value and a sum in full precision may differ by their rounding
    # How far an entry's magnitude may be under the exact one, if magnitudes count. Such a bound has to hold
    # on both sides, so it cannot be part of the product, and must be added to the magnitudes.
    magnitude_error: float


class _Measured(NamedTuple):
    """A rounded panel, with a number for each line in each vector."""

    codes: Tensor
    scales: Tensor
    norms: Tensor  # n, over the line's scale
    residuals: Tensor  # r, over the line's scale
    offsets: Tensor
    margins: Tensor  # bounds on the rounding of the offsets, both here and in the product


def can_scan(kernel: Kernel, depth: int) -> bool:
    """Tell whether a kernel is a plain real product in full precision, at a depth that suits int32 sums."""
    arithmetic = kernel.arithmetic
    is_plain = arithmetic.precision == "full" and not arithmetic.strassen_levels
    return is_plain and arithmetic.accumulator_dtype.kind == "f" and 0 < depth <= int8.MAX_DEPTH


@dataclass(frozen=True)
class Scanning(Prologue):
    """Adds a scan to the kernel `gemm`, whose `step` still multiplies whatever the scan cannot decide.

    The scan takes the panels as `gemm` has prepared them, so it serves every metric and transform. Since the
    answer is the same, this has the `arithmetic` and the `error` of `gemm`, and only its cost differs.
    """

    coding: Coding
    absolute: bool = False  # whether only the entries' magnitudes count

    @cached_property
    def traits(self) -> KernelTraits:
        """Those of `gemm`, but a scan's time shows neither that one's rate nor what emulation would save."""
        return replace(self.gemm.traits, shows_rate=False, suits_emulation=False)

    def scans_on(self, lane: Processor) -> bool:
        """Tell whether a lane has the unit, or is forced to scan. Any other multiplies in full precision."""
        return self.coding.unit in lane.rates or TUNING.forced_scan is not None

    def unit(self, lane: Processor) -> str:
        """Name the unit that sets the lane's pace, which is that of `gemm` if it lacks the narrow one."""
        return self.coding.unit if self.coding.unit in lane.rates else self.gemm.unit(lane)

    def upload(self, side: Side) -> Upload:
        return self.gemm.upload(side)

    def prepare(
        self, panel: Panel, side: Side, lane: Processor, scratch: Arena, partner_lines: int | None = None
    ) -> Panel:
        """Apply all of a panel's transforms, however thin its partner is, since the scan needs the result."""
        return self.gemm.prepare(panel, side, lane, scratch)

    def step(
        self, tile: Tensor, a: Panel, b: Panel, accumulate: bool, engine: Engine, scratch: Arena
    ) -> None:
        self.gemm.step(tile, a, b, accumulate, engine, scratch)

    def error(self, depth: int) -> ErrorBound:
        return self.gemm.error(depth)

    def vectors(self, prepared: Panel, scratch: Arena) -> Tensor:
        """Return a prepared panel in the type of the sums, and stored by lines, which are quick to gather."""
        values = prepared.values
        dtype = torch_dtype(self.arithmetic.accumulator_dtype)
        # A CPU rescores pairs where they lie, which allows no padding between the lines.
        if values.dtype == dtype and (values.is_contiguous() if values.is_cpu else is_row_major(values)):
            return values
        return scratch.dense(tuple(values.shape), dtype).copy_(values)

    def slack_of_step(self, a: Tensor, b: Tensor, scratch: Arena) -> float | None:
        """Bound how far `step` and rescoring may differ for panels from `vectors`. This waits for the device.

        Returns None for the values that `encode` cannot take either.
        """
        norms = (
            torch.linalg.vector_norm(each, dim=1, out=scratch.flat(len(each), each.dtype)) for each in (a, b)
        )
        # The constant covers squares that underflowed. A NaN fails the comparison below.
        a_norm, b_norm = (norm + 1 / MAX_MAGNITUDE for norm in read_back(*(each.amax() for each in norms)))
        if not a_norm + b_norm <= MAX_MAGNITUDE:
            return None
        # The bound for `step` holds for any order of summation, and so for rescoring too.
        return float(2 * self.error(a.shape[1]).entrywise * a_norm * b_norm)

    def encode(self, a: Tensor, b: Tensor, depth: int, lane: Processor, scratch: Arena) -> Scan | None:
        """Round two panels from `vectors`, and bound the error. This waits for the device.

        Returns None if there is a NaN, an infinity or a huge value, which only `step` handles rightly.
        """
        # Cutoffs are rescored values, which rounding may put above the exact ones that the scan bounds.
        # Lifted panels allow for that themselves.
        step_slack = 0.0 if a.shape[1] > depth else self.slack_of_step(a, b, scratch.rest())
        if step_slack is None:
            return None
        centres = [_centre(vectors[:, :depth], scratch) for vectors in (a, b)]
        panels = [
            self._measure(vectors, side, centres, lane, scratch)
            for vectors, side in zip((a, b), SIDES, strict=True)
        ]
        first, second = panels
        # Both panels must share one λ, so it is the n/r of a typical line.
        balance = (first.norms.sum() + second.norms.sum()) / (first.residuals.sum() + second.residuals.sum())
        balance.clamp_(1, self.coding.max_balance)
        sum_error = self.coding.sum_error(depth, lane)

        codes = []
        extremes = []
        for side, panel in zip(SIDES, panels, strict=True):
            factors = error_factors(panel.norms, panel.residuals, balance, sum_error, depth)
            largest_factor = factors.amax()
            # The norms are no longer needed, so their memory holds the temporaries.
            largest_error = torch.mul(factors, panel.scales, out=panel.norms).amax()
            largest_offset = torch.abs(panel.offsets, out=panel.norms).amax()
            extremes += [largest_factor, largest_error, largest_offset, panel.margins.amax()]
            # Unless magnitudes count, the bound goes into the product itself.
            if self.absolute:
                factors.zero_()
            else:
                panel.offsets.add_(panel.margins)
            in_float32 = (_in_float32(vector, scratch) for vector in (panel.scales, panel.offsets))
            codes.append(Codes(panel.codes, *in_float32))
            self.coding.complete(codes[-1], factors, side, depth, scratch.rest())

        # Beyond these limits, a factor would not fit its columns, or a float32 entry might overflow.
        found = read_back(*extremes)
        limits = 2 * [self.coding.max_factor(depth), MAX_MAGNITUDE, MAX_MAGNITUDE**2, MAX_MAGNITUDE**2]
        # A NaN fails this comparison too.
        if not all(value <= limit for value, limit in zip(found, limits, strict=True)):
            return None
        _, a_error, _, a_margin, _, b_error, _, b_margin = found
        # The last factor covers the rounding of the errors to float32, and that of the bound itself.
        bound = (a_error * b_error + a_margin + b_margin) * (1 + 8 * ROUNDOFF)
        return Scan(codes[0], codes[1], step_slack, bound if self.absolute else 0.0)

    def _measure(
        self, vectors: Tensor, side: Side, centres: list[Tensor], lane: Processor, scratch: Arena
    ) -> _Measured:
        """Centre and round a panel a band at a time, and measure what the bound needs of each line."""
        own = SIDES.index(side)
        centre, partner_centre = centres[own], centres[1 - own]
        lines, depth = len(vectors), len(centre)
        codes = self.coding.take(lines, depth, lane, scratch)
        scales, norms, residuals, offsets, margins = (scratch.flat(lines, vectors.dtype) for _ in range(5))
        temporaries = scratch.rest()
        height = _band_lines(lines, depth, lane)
        centred_band, rounded_band = (temporaries.dense((height, depth), vectors.dtype) for _ in range(2))
        for band in bands(lines, height):
            count = band.stop - band.start
            centred = torch.sub(vectors[band, :depth], centre, out=centred_band[:count])
            rounded = rounded_band[:count]
            torch.sum(torch.mul(centred, partner_centre, out=rounded), 1, out=offsets[band])
            self.coding.encode(centred, codes[band, :depth], scales[band], rounded)
            torch.linalg.vector_norm(rounded, dim=1, out=norms[band])
            torch.linalg.vector_norm(centred.sub_(rounded), dim=1, out=residuals[band])
        # The constant covers squares that underflowed.
        residuals.add_(1 / MAX_MAGNITUDE)
        # Since ‖u‖ ≤ ‖û‖ + r, this n bounds both norms.
        norms.add_(residuals)
        # Centring and scaling have each rounded u once before r was measured.
        residuals.add_(norms, alpha=4 * ROUNDOFF)

        # Each side takes half of c·d. It may dwarf the rest, so it is summed in float64.
        wide, wide_partner = (temporaries.flat(depth, torch.float64).copy_(each) for each in centres)
        centre_norms = [torch.linalg.vector_norm(each) for each in (wide, wide_partner)]
        # The margins first add up the magnitudes of an offset's terms, to which its rounding is proportional.
        torch.abs(offsets, out=margins).add_(centre_norms[0] * centre_norms[1] / 2)
        offsets.add_(wide.mul_(wide_partner).sum() / 2)
        spare = temporaries.flat(lines, vectors.dtype)
        if vectors.shape[1] > depth:
            # For distances, the panels are *lifted* to [x, s, 1] and [y, 1, t]. That adds s + t to x·y, so
            # those two can join the offsets without being rounded to the narrow type.
            offsets.add_(vectors[:, depth + own])
            margins.add_(torch.abs(vectors[:, depth + own], out=spare))
        margins.mul_(self.coding.sum_error(depth, lane)).add_(_UNDERFLOW)
        # The sum u·d was rounded too, by a share of ‖u‖ ‖d‖.
        torch.mul(norms, scales, out=spare).mul_(centre_norms[1 - own])
        margins.add_(spare, alpha=_dot_error(depth))
        return _Measured(codes, scales, norms, residuals, offsets, margins)

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int:
        item_bytes = self.arithmetic.accumulator_bytes
        width = round_up(depth + 2, lane.traits.pitch)  # with the two columns of a lifted panel
        # `gemm` plans no copy of a panel whose partner is very thin, but `prepare` always makes it. So `gemm`
        # is asked about a partner with at least an eighth as many lines.
        total = self.gemm.workspace_bytes(max(rows, columns // 8), depth, max(columns, rows // 8), lane)
        # `vectors` may copy both panels, and `encode` keeps some numbers for each line.
        total += (rows + columns) * (width + _VECTORS_PER_PANEL) * item_bytes
        # There are two bands, the centres and their copies, and the terms of the self-check's entries.
        total += (2 * _band_lines(max(rows, columns), depth, lane) + 6 + SAMPLES**2) * width * item_bytes
        return total + self.coding.workspace_bytes(rows, depth, columns, lane) + 32 * ALIGNMENT

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float:
        if not self.scans_on(lane):
            return self.gemm.step_seconds(rows, depth, columns, lane)
        # What `gemm` takes beyond a bare product is the time to prepare the panels.
        bare_seconds = FloatGemm(self.arithmetic).step_seconds(rows, depth, columns, lane)
        preparing = self.gemm.step_seconds(rows, depth, columns, lane) - bare_seconds
        encoding = (rows + columns) * depth * _BYTES_MOVED / lane.traits.memory_rate
        return preparing + encoding + self.coding.seconds(rows, depth, columns, lane)

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str:
        exact = self.gemm.describe(rows, depth, columns, lane)
        return f"a scan in {self.coding.unit} with a bound on its error, and then {exact}"


def error_factors(norms: Tensor, residuals: Tensor, balance: Tensor, sum_error: float, depth: int) -> Tensor:
    """Return each line's g in the memory of `residuals`, and overwrite `norms`.

    The rounding of the product's sums adds `sum_error` · n_x n_y to the bound, and so a third term to g².
    """
    squares = residuals.square_().mul_(balance).add_(norms.square_().mul_(1 / balance + sum_error))
    # The norms were rounded as well, and g_x g_y is itself one of the terms that are summed.
    return squares.sqrt_().mul_(1 + _dot_error(depth) + sum_error)


def _dot_error(depth: int) -> float:
    """Bound the rounding of a sum of products in float32, and of a few operations around it."""
    return 1.01 * (depth + 16) * ROUNDOFF


def _centre(vectors: Tensor, scratch: Arena) -> Tensor:
    """Return the mean of some of the vectors. Any point would give a true bound, and this a tight one."""
    sample = vectors[:: ceil_div(len(vectors), _CENTRE_LINES)]
    return torch.sum(sample, 0, out=scratch.flat(vectors.shape[1], vectors.dtype)).div_(len(sample))


def _in_float32(vector: Tensor, scratch: Arena) -> Tensor:
    return vector if vector.dtype == torch.float32 else scratch.flat(len(vector), torch.float32).copy_(vector)


def _band_lines(lines: int, depth: int, lane: Processor) -> int:
    """Return how many lines are encoded at a time: few enough for the cache, but enough for full speed."""
    # Both limits are heuristics. Several copies of a band share the cache, and all of them take workspace.
    entries = min(lane.traits.cached_entries // 16, 2 * lane.traits.piece_side**2)
    return max(1, min(lines, entries // depth))
