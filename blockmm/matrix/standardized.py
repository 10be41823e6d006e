"""Centre and scale a matrix's rows or columns lazily, in a form that a device can apply by itself.

An operand whose last transform is of this kind is uploaded as it is stored, which for int8 or PLINK is a
quarter of the bytes, and its means and scales travel beside it.

A line is a row or a column: whichever has its own mean and scale. A transform's domain is the part of
the source over which it was defined. A fingerprint is the record of an operand's content by which a resumed
run knows it again. The `kind` says what a line is divided by: its standard deviation ("standard"), its norm
("cosine"), or its norm once it is centred ("correlation").
"""

import copy
import hashlib
import math
from abc import abstractmethod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from blockmm.errors import InputError, log
from blockmm.matrix.capabilities import Copy, Stacked
from blockmm.matrix.mean_and_scale import MeanAndScale
from blockmm.matrix.moments import bytes_per_line
from blockmm.matrix.queries import prepare_sources, resident_bytes, stored_source
from blockmm.matrix.selection import Selection, as_index
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.statistics import Kind, Measured, measure, wanted_for
from blockmm.matrix.statistics_cache import CacheSlot, MomentsCache
from blockmm.matrix.transforms import MeasuredTransform, Transform
from blockmm.matrix.view import View
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, DType, is_exact, product_dtype
from blockmm.util.geometry import Box, cut
from blockmm.util.units import format_count

_LINES_AT_ONCE = 1 << 18
_LINES_TO_SUM_AT_ONCE = 1 << 12  # so few that their temporaries need no budget
_MEMORY_TO_MEASURE_ON_DEMAND = 64 << 20


class AffineTransform(Transform):
    """A transform that a `MeanAndScale` describes completely, so that a device can apply it."""

    missing: float | None  # the input value that marks a missing entry
    typical: float  # the usual magnitude of an entry once it is scaled, or 0 if that is unknown

    def __init__(
        self, domain: Selection, input_dtype: DType, least_dtype: DType, missing: float | None
    ) -> None:
        self.domain = domain
        self.missing = missing
        self.dtype = product_dtype(input_dtype, least_dtype)
        self.recorded_dtype = self.dtype  # the type that fingerprints name, which `in_float64` leaves alone
        # The input, its copy in float64, and a mask.
        self.scratch_per_entry = input_dtype.itemsize + 8 + 1
        self._has_warned_of_range = False

    @abstractmethod
    def mean_and_scale(self, part: Selection) -> MeanAndScale:
        """Return the means and scales for a part of the domain."""

    def apply(self, values: Array, part: Selection, into: Array) -> None:
        has_left_range = self.mean_and_scale(part).apply(values, into)
        if has_left_range and not self._has_warned_of_range:
            self._has_warned_of_range = True
            log.warning(
                "once centred and scaled, some values do not fit %s, and have become Inf or 0: "
                "check the mean and the scale",
                into.dtype,
            )

    def extend_fingerprint(self, content: Fingerprint, earlier_steps: str) -> Fingerprint:
        """Append this step to the fingerprint's own entry for normalisations, ignoring `earlier_steps`."""
        return content | {"normalisation": content.get("normalisation", "") + self.description}

    def in_float64(self) -> Self:
        """Return the same step with float64 results, for a product that is summed in float64.

        The fingerprint stays as it was, since the product's options already record that precision.
        """
        widened = copy.copy(self)
        widened.dtype = FLOAT64
        return widened


class MarkMissing(AffineTransform):
    """Small integers as floats, with NaN for the one that is the `marker`, as PLINK's genotypes are."""

    typical = 0.0

    def __init__(self, source: Source, marker: int, valid_values: range) -> None:
        super().__init__(Selection.of(source.shape), source.dtype, FLOAT32, marker)
        self.description = f"{marker} is NaN"
        self._name = source.name
        self._valid_values = valid_values

    def mean_and_scale(self, part: Selection) -> MeanAndScale:
        shape = len(part.rows), 1
        return MeanAndScale(np.zeros(shape), np.ones(shape), self.missing, self.typical, filler=math.nan)

    def for_standardizing(self, missing: float | None) -> tuple[None, float | None]:
        """Step aside, so that the integers are standardised directly and can be uploaded as they are.

        Return None in place of this step, and the marker. A `missing` that is a valid value is refused.
        """
        if missing is not None and missing in self._valid_values:
            raise InputError(
                f"{self._name} marks its own missing values, and {missing} is none: leave missing out"
            )
        return None, self.missing


class _Statistics(NamedTuple):
    """The means and scales of a matrix, and how many of its lines call for a notice."""

    mean_and_scale: MeanAndScale
    constant_lines: int
    lines_out_of_range: int
    sum_of_squares: float | None


class CentreAndScale(AffineTransform, MeasuredTransform):
    """`(x - mean) / scale`, with a mean and a scale in float64 for each line: each row, or each column.

    Whichever of the two is not given is measured along `axis` of the domain, when the matrix is prepared or
    first read. The transform keeps what it measured, so statistics taken on one Dask worker travel to the
    others with the pickled matrix, and a slice of the matrix shares them.
    """

    def __init__(
        self,
        domain: Selection,
        input_dtype: DType,
        least_dtype: DType,
        *,
        axis: int,
        kind: Kind,
        missing: float | None,
        mean: Array | None,
        scale: Array | None,
    ) -> None:
        super().__init__(domain, input_dtype, least_dtype, missing)
        self._axis = axis
        self._kind = kind
        self._given_mean = mean
        self._given_scale = scale
        self._measured: MeanAndScale | None = None
        # Of all the results. It is known once they are measured, if it `yields_sum_of_squares`.
        self.sum_of_squares: float | None = None
        self.yields_sum_of_squares = kind == "standard" and mean is None
        self._given_bytes = sum(map(_own_bytes, (mean, scale)))
        self._wanted = wanted_for(kind, axis, missing)
        line_bytes = bytes_per_line(input_dtype, self._wanted)
        self.resident_bytes = self._given_bytes + line_bytes * domain.shape[1 - axis]
        _warn_of_marker_out_of_range(missing, input_dtype)
        if scale is not None:
            self.typical = 0.0
        elif kind == "standard":
            self.typical = 1.0
        else:
            # A line of n entries with a norm of 1 has entries of about 1 / sqrt(n).
            self.typical = 1 / math.sqrt(max(1, domain.shape[axis]))
        digests = [_digest(each) for each in (mean, scale) if each is not None]
        # Stored fingerprints contain this text. Its form, and the names of the kinds, must not change.
        self.description = repr(
            (kind, axis, str(missing), mean is None, scale is None, digests, self.dtype.name)
        )

    @property
    def axis(self) -> int:
        """The axis of the source along which the statistics are taken."""
        return self._axis

    @property
    def is_measured(self) -> bool:
        return self._measured is not None

    def mean_and_scale(self, part: Selection) -> MeanAndScale:
        assert self._measured
        lines = as_index(part[1 - self._axis])
        index = (slice(None), lines) if self._axis == 0 else (lines, slice(None))
        return self._measured._replace(mean=self._measured.mean[index], scale=self._measured.scale[index])

    def measuring_bytes(self, input_view: Source) -> int:
        return 0 if CacheSlot(input_view, self.description).recall() else self._bytes_to_scan(input_view)

    def measure_on_demand(self, input_view: Source) -> None:
        """Load the source if it must be, and measure within a small fixed memory, as no run sets a budget."""
        source = stored_source(input_view)
        prepare_sources([source], resident_bytes(source) + _MEMORY_TO_MEASURE_ON_DEMAND)
        self.measure(input_view, self.resident_bytes + _MEMORY_TO_MEASURE_ON_DEMAND)

    def measure(self, input_view: Source, memory: int) -> int:
        """Take the statistics from the cache, or else measure and cache them. Return the bytes read."""
        # Earlier statistics stay until they are replaced, since another thread may be reading with them.
        slot = CacheSlot(input_view, self.description)
        statistics = slot.recall()
        bytes_read = 0
        if statistics is None:
            slot.note_content()
            bytes_read = self._bytes_to_scan(input_view)
            statistics = self._compute_statistics(input_view, memory)
            slot.keep(statistics)
        if statistics.constant_lines:
            what = "zero" if self._kind == "cosine" else "constant"
            count = format_count(statistics.constant_lines, f"{what} vector")
            log.warning("%s has %s, which will count as all zeros", input_view.name, count)
        if statistics.lines_out_of_range:
            log.warning(
                "%s has %s vectors whose norms do not fit float64, so they are NaN or lose digits: scale it",
                input_view.name,
                f"{statistics.lines_out_of_range:,}",
            )
        self._measured = statistics.mean_and_scale
        self.sum_of_squares = statistics.sum_of_squares
        return bytes_read

    def _bytes_to_scan(self, input_view: Source) -> int:
        """Return the bytes to read for the moments: none if they are not needed, or `describe` left them."""
        is_given = self._given_mean is not None and self._given_scale is not None
        return 0 if is_given or MomentsCache(input_view, self._wanted).recall() else input_view.nbytes

    def _compute_statistics(self, input_view: Source, memory: int) -> _Statistics:
        """Measure whichever of the mean and the scale was not given, within `memory` bytes."""
        mean, scale = self._given_mean, self._given_scale
        lines_out_of_range = 0
        sum_of_squares = None
        if mean is None or scale is None:
            measured = measure(input_view, self._axis, self.missing, self._kind, memory - self._given_bytes)
            mean = measured.mean if mean is None else mean
            if scale is None:
                scale = measured.scale
                lines_out_of_range = measured.lines_out_of_range
            if self.yields_sum_of_squares:
                sum_of_squares = _sum_of_squares(measured, scale)
            del measured  # Whatever was given in its place must be freed before the scale is copied.
        scale = np.require(scale, requirements="W")
        constant_lines = _replace_zeros_with_infinity(scale)
        mean_and_scale = MeanAndScale(
            np.expand_dims(mean, self._axis), np.expand_dims(scale, self._axis), self.missing, self.typical
        )
        return _Statistics(mean_and_scale, constant_lines, lines_out_of_range, sum_of_squares)


@np.errstate(all="ignore")
def _sum_of_squares(measured: Measured, scale: Array) -> float:
    """Return the sum of the squares of all entries, once they are centred and divided by `scale`."""
    total = 0.0
    for part in cut(range(len(scale)), _LINES_TO_SUM_AT_ONCE):
        lines = slice(part.start, part.stop)
        # A line whose scale is 0 counts as all zeros.
        deviations = np.where(scale[lines] == 0, 0, measured.scale[lines] / scale[lines])
        total += float((measured.count[lines] * deviations**2).sum())
    return total


def _own_bytes(given: Array | None) -> int:
    """Return the memory of given means or scales, which is none if one number is broadcast over the lines."""
    return given.nbytes if given is not None and given.strides[0] else 0


def _digest(values: Array) -> str:
    """Return the SHA-256 of a vector's bytes, without a copy of all of them."""
    digest = hashlib.sha256()
    for start in range(0, len(values), _LINES_AT_ONCE):
        digest.update(values[start : start + _LINES_AT_ONCE].tobytes())
    return digest.hexdigest()


def _warn_of_marker_out_of_range(missing: float | None, dtype: DType) -> None:
    """Say so if the marker of missing entries becomes 0 or Inf when it is rounded to the entries' type."""
    if missing is None or is_exact(dtype):
        return
    with np.errstate(all="ignore"):
        marker = float(dtype.type(missing))
    if marker != missing and (marker == 0 or math.isinf(marker)):
        log.warning(
            "missing is %s, which does not fit %s, so entries of %s are missing", missing, dtype, marker
        )


def _replace_zeros_with_infinity(scale: Array) -> int:
    """Change zero scales so that dividing by them gives zeros, and return how many there were."""
    zeros = len(scale) - int(np.count_nonzero(scale))
    if zeros:
        # A mask of all the lines at once would not be within the budget.
        for part in cut(range(len(scale)), _LINES_AT_ONCE):
            values = scale[part.start : part.stop]
            values[values == 0] = np.inf
    return zeros


class Normalization:
    """A matrix split into its last transform and that transform's input, for a device to put together.

    Boxes are those of the matrix's own view, so a caller need not know whether the matrix was sliced.
    """

    def __init__(self, view: View, transform: AffineTransform) -> None:
        assert view.before_last_transform
        self.input = view.before_last_transform  # the entries before they are centred and scaled
        self.dtype = transform.dtype
        self.missing = transform.missing
        self.typical = transform.typical
        self._view = view
        self._transform = transform

    def mean_and_scale(self, box: Box) -> MeanAndScale:
        """Return the means and scales for a box of `input`. This may have to measure them."""
        self._view.measure_if_needed()
        return self._transform.mean_and_scale(self._view.subsets[-1].pick(box))


def one_for_each_line(values: ArrayLike | None, option: str, lines: int) -> Array | None:
    """Check the means or scales that a user gave, and broadcast them over the lines."""
    if values is None:
        return None
    try:
        flat = np.array(values, np.float64).reshape(-1)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{option} must be a number, or one for each row or column") from error
    if len(flat) not in (1, lines):
        raise InputError(
            f"{option} has {len(flat):,} values: give one, or one for each of the {lines:,} rows or columns"
        )
    return np.broadcast_to(flat, lines)


def source_for_standardizing(source: Source, missing: float | None) -> tuple[Source, float | None]:
    """Ask any shards beneath a source for their declared missing values, for `Matrix.for_standardizing`."""
    if isinstance(source, Stacked):
        return source.for_standardizing(missing)
    if isinstance(source, Copy):
        original, marker = source_for_standardizing(source.original, missing)
        # A copy is of no use if the entries to standardise are not those that were copied.
        return (source if original is source.original else original), marker
    return source, missing
