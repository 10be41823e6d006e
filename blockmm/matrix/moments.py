"""Take the moments of a block's lines (its rows, or its columns), and merge the moments of blocks.

The two steps are separate. `moments_of` works on a dense array on the host, but `Accumulator` merges
`Moments` wherever they were taken. All sums are in float64, and squares are of deviations from the mean, so
a large mean cannot cancel them.
"""

import math
from typing import NamedTuple

import numpy as np

from blockmm.matrix.mean_and_scale import is_missing
from blockmm.util.dtypes import FLOAT64, Array, DType
from blockmm.util.geometry import Box

SMALLEST_UNIT = np.finfo(FLOAT64).tiny
# A piece in float64 is passed over several times, so it should stay in a core's cache.
PIECE_ENTRIES = 1 << 17
# For each entry of a piece: its float64 copy, two masks and, if it is absent, its position and its line.
PIECE_BYTES_PER_ENTRY = 8 + 2 + 16
# A piece has this many rows if it can, since merging costs as much for a line as several entries do.
_PIECE_HEIGHT = 128
_MIN_CONTIGUOUS_ENTRIES = 32  # NumPy's loops are slow over shorter runs
_MIN_UNBUFFERED_ROW = 256


class Wanted(NamedTuple):
    """Which moments are to be taken."""

    axis: int  # the axis that is summed over, as in NumPy
    missing: float | None = None  # the value that marks an entry to leave out, which may be NaN
    is_centred: bool = True  # If not, the means stay 0, and the squares add up to the squared norm.
    # Whether to take `Tallies` as well. NaN is then left out and counted, and otherwise it spoils its line.
    has_tallies: bool = False

    @property
    def skips_entries(self) -> bool:
        return self.has_tallies or self.missing is not None


class Tallies(NamedTuple):
    """What `describe` needs of each line beside its mean and variance. These are never in units."""

    nonzero: Array
    nans: Array  # the number of NaN entries, unless NaN is the marker of missing ones
    total: Array  # exact for counts, which the mean times their number is not
    minimum: Array  # NaN if the line has no entry
    maximum: Array


class Moments(NamedTuple):
    """The moments of some entries of each of several lines. Every array has a float64 for each line."""

    # The entries that were not left out. The name hides a tuple's method, which is never used.
    count: Array  # type: ignore[assignment]
    mean: Array  # 0 if there are none
    squares: Array  # the sum of the squared deviations from the mean
    # For float64 entries, whose squares could overflow or vanish: the power of two by which each line was
    # divided before `mean` and `squares` were taken. See `unit_for`. It is None for other types.
    unit: Array | None = None
    tallies: Tallies | None = None

    def take(self, lines: slice | Array) -> "Moments":
        """Return the moments of some of the lines. A slice gives views."""
        unit = None if self.unit is None else self.unit[lines]
        tallies = self.tallies and Tallies(*(each[lines] for each in self.tallies))
        return Moments(self.count[lines], self.mean[lines], self.squares[lines], unit, tallies)


def bytes_per_line(dtype: DType, wanted: Wanted) -> int:
    """Return the memory that an `Accumulator` takes for each line."""
    # The means and the squares are always kept. The counts, the units and the tallies are optional.
    arrays = 2 + wanted.skips_entries + (dtype == FLOAT64) + wanted.has_tallies * len(Tallies._fields)
    return int(arrays) * FLOAT64.itemsize


class Accumulator:
    """The running moments of all the lines of a matrix.

    Blocks are merged by Chan's update. Within a line they must come in order, which makes the sums
    reproducible, and saves a count for each line where no entry is left out.
    """

    def __init__(self, shape: tuple[int, int], dtype: DType, wanted: Wanted) -> None:
        lines = shape[1 - wanted.axis]
        self._wanted = wanted
        whole_count = np.broadcast_to(float(shape[wanted.axis]), lines)
        count = np.zeros(lines) if wanted.skips_entries else whole_count
        unit = np.full(lines, SMALLEST_UNIT) if dtype == FLOAT64 else None
        tallies = None
        if wanted.has_tallies:
            tallies = Tallies(*np.zeros((3, lines)), *np.full((2, lines), np.nan))
        self.moments = Moments(count, np.zeros(lines), np.zeros(lines), unit, tallies)

    @np.errstate(all="ignore")
    def add(self, box: Box, block: Moments) -> None:
        """Merge in the moments of one box of the matrix."""
        axis = self._wanted.axis
        ours = self.moments.take(box.slices[1 - axis])
        earlier_count = ours.count if self._wanted.skips_entries else box[axis].start
        block_mean, block_squares = block.mean, block.squares
        if ours.unit is not None:
            assert block.unit is not None
            unit = np.maximum(ours.unit, block.unit)
            ours.mean[:], ours.squares[:] = _in_unit(ours, ours.unit / unit)
            block_mean, block_squares = _in_unit(block, block.unit / unit)
            ours.unit[:] = unit
        # Merging m new entries into n, whose means differ by `shift`, moves the mean by shift * m / (n + m),
        # and adds shift**2 * n * m / (n + m) to the two sums of squared deviations.
        shift = block_mean - ours.mean
        step = shift * (block.count / np.maximum(earlier_count + block.count, 1))
        ours.squares[:] += block_squares + step * earlier_count * shift
        ours.mean[:] += step
        if self._wanted.skips_entries:
            ours.count[:] += block.count
        if ours.tallies:
            assert block.tallies
            merges = np.add, np.add, np.add, np.fmin, np.fmax
            for merge, running, new in zip(merges, ours.tallies, block.tallies, strict=True):
                merge(running, new, out=running)


def _in_unit(moments: Moments, ratio: Array) -> tuple[Array, Array]:
    """Return the means and the squares in a new unit. `ratio` is the old unit divided by the new one."""
    return moments.mean * ratio, moments.squares * (ratio * ratio)


def unit_for(minimum: Array, maximum: Array) -> Array:
    """Return the largest power of two that is at most each line's largest magnitude, or the smallest unit."""
    # `fmax` passes over the NaN of a line without entries. `frexp` gives a fraction from 0.5 to 1.
    _, exponents = np.frexp(np.fmax(np.fmax(-minimum, maximum), SMALLEST_UNIT))
    unit: Array = np.ldexp(0.5, exponents)
    return unit


def moments_of(block: Array, wanted: Wanted) -> Moments:
    """Return the moments of a dense array's lines, which are taken a cache-sized piece at a time."""
    if block.size <= PIECE_ENTRIES:
        return _moments_of_piece(block, wanted)
    rows, columns = block.shape
    height = min(rows, _PIECE_HEIGHT) if wanted.axis == 0 else 1
    width = min(columns, PIECE_ENTRIES // height)
    accumulator = Accumulator((rows, columns), block.dtype, wanted)
    for piece in Box.of((rows, columns)).cut_on_grid((PIECE_ENTRIES // width, width)):
        accumulator.add(piece, _moments_of_piece(block[piece.slices], wanted))
    return accumulator.moments


@np.errstate(all="ignore")
def _moments_of_piece(stored: Array, wanted: Wanted) -> Moments:
    """Return the moments of a small array's lines: first the means, and then the deviations from them."""
    axis = wanted.axis
    if stored.shape[1] < min(stored.shape[0], _MIN_CONTIGUOUS_ENTRIES):
        stored = stored.T
        axis = 1 - axis
    values = stored.astype(FLOAT64, order="C")
    entries = values.reshape(-1)
    count = np.full(values.shape[1 - axis], float(values.shape[axis]))

    # Entries that are left out are NaN while the extremes are taken, and 0 in every sum.
    absent = np.empty(0, np.intp)
    nans = np.zeros_like(count)
    if wanted.missing is not None:
        absent = np.flatnonzero(is_missing(stored, wanted.missing))
    if wanted.has_tallies and _may_hold_unmarked_nan(stored.dtype, wanted.missing):
        nan_positions = np.flatnonzero(np.isnan(stored))
        nans += _count_by_line(nan_positions, values.shape, axis)
        absent = np.concatenate([absent, nan_positions])
    count -= _count_by_line(absent, values.shape, axis)
    if wanted.has_tallies or stored.dtype == FLOAT64:
        entries[absent] = np.nan
        minimum = np.fmin.reduce(values, axis)
        maximum = np.fmax.reduce(values, axis)
    entries[absent] = 0

    if wanted.has_tallies:
        nonzero = np.add.reduce((values != 0).view(np.uint8), axis, np.uint32).astype(FLOAT64)
    unit = None
    if stored.dtype == FLOAT64:
        unit = unit_for(minimum, maximum)
        values *= np.expand_dims(1 / unit, axis)
    total = values.sum(axis)
    mean = np.zeros_like(count)
    if wanted.is_centred:
        mean += _centre(values, axis, total, count, absent)
        # Sums of narrower types are all but exact in float64. Those of 8 bytes leave the mean an error,
        # which would pass for spread in a constant line, so a second round removes it.
        if stored.itemsize == FLOAT64.itemsize:
            mean += _centre(values, axis, values.sum(axis), count, absent)
    squares = np.einsum("ij,ij->j" if axis == 0 else "ij,ij->i", values, values)
    if not wanted.has_tallies:
        return Moments(count, mean, squares, unit)
    total = total if unit is None else total * unit
    return Moments(count, mean, squares, unit, Tallies(nonzero, nans, total, minimum, maximum))


def _centre(values: Array, axis: int, total: Array, count: Array, absent: Array) -> Array:
    """Subtract each line's mean in place, leave 0 at the `absent` positions, and return the means."""
    mean: Array = total / np.maximum(count, 1)
    with np.errstate():  # This restores the size of NumPy's buffers too.
        # NumPy copies a broadcast row into a buffer if it fits. That is ten times as slow, on AMD's Zen 3,
        # where the row's length is a power of two.
        if values.shape[1] >= _MIN_UNBUFFERED_ROW:
            np.setbufsize(_MIN_UNBUFFERED_ROW)
        values -= np.expand_dims(mean, axis)
    values.reshape(-1)[absent] = 0
    return mean


def _may_hold_unmarked_nan(dtype: DType, missing: float | None) -> bool:
    return dtype.kind not in "biu" and (missing is None or not math.isnan(missing))


def _count_by_line(positions: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Count how many of these positions in a flattened array lie in each of its lines."""
    lines = positions % shape[1] if axis == 0 else positions // shape[1]
    return np.bincount(lines, minlength=shape[1 - axis])
