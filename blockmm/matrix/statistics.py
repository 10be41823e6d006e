"""Measure the mean and scale of a matrix's lines, in float64 and in one pass."""

from typing import Any, Literal

import numpy as np

from blockmm.matrix.mean_and_scale import is_missing
from blockmm.matrix.source import Source
from blockmm.util.dtypes import FLOAT64, Array
from blockmm.util.geometry import cut

# What a line is divided by: its standard deviation, its norm, or its norm once centred.
Kind = Literal["standard", "cosine", "correlation"]
_ENTRIES, _BYTES_PER_ENTRY = 1 << 18, 160  # measured at a time; and their temporaries, if each is a line


def line_bytes(source: Source, missing: float | None) -> int:
    """A mean and a scale; and, while they are measured, any count and unit."""
    return 16 + (0 if missing is None else 8) + (8 if source.dtype == FLOAT64 else 0)


def measure(source: Source, axis: int, missing: float | None, kind: Kind, memory: int) -> tuple[Array, Array]:
    """Each line's mean and scale. Blocks are merged by Chan's update, which a large mean cannot spoil."""
    length = source.shape[1 - axis]
    entries = min(_ENTRIES, max(1, (memory - line_bytes(source, missing) * length) // _BYTES_PER_ENTRY))
    mean, squares = np.zeros(length), np.zeros(length)
    counts = None if missing is None else np.zeros(length)
    # float64 values are measured in units of a power of two, or their squares could overflow or vanish.
    units = np.full(length, np.finfo(FLOAT64).tiny) if source.dtype == FLOAT64 else None
    with np.errstate(all="ignore"):
        for box, stored in source.scan(entries):
            lines = box.slices[1 - axis]
            values, absent = stored.astype(FLOAT64), None if missing is None else is_missing(stored, missing)
            before: Any = box[axis].start
            present: Any = box.shape[axis]
            if counts is not None and absent is not None:
                before, present = counts[lines].copy(), present - absent.sum(axis)
                counts[lines] += present
                values[absent] = 0
            if units is not None:
                larger = np.maximum(
                    units[lines], np.ldexp(0.5, np.frexp(np.abs(values).max(axis) + units[lines] / 2)[1])
                )
                ratio, units[lines] = units[lines] / larger, larger
                mean[lines] *= ratio
                squares[lines] *= ratio * ratio
                values /= np.expand_dims(larger, axis)
            block_mean = np.zeros(box.shape[1 - axis])
            if kind != "cosine":
                block_mean = values.sum(axis) / np.maximum(present, 1)
                values -= np.expand_dims(block_mean, axis)
                if absent is not None:
                    values[absent] = 0
            shift, share = block_mean - mean[lines], present / np.maximum(before + present, 1)
            squares[lines] += np.square(values, out=values).sum(axis) + shift * share * before * shift
            mean[lines] += shift * share

        for part in cut(range(length), entries):
            lines = slice(part.start, part.stop)
            count = source.shape[axis] if counts is None else counts[lines]
            deviation, unit = (
                np.sqrt(squares[lines] / np.maximum(count, 1)),
                1 if units is None else units[lines],
            )
            # The mean of a constant line is rounded, which leaves it a trace of spread.
            is_constant = deviation <= 64 * np.finfo(FLOAT64).eps * np.abs(mean[lines])
            scale = (
                np.where(is_constant, 0, deviation if kind == "standard" else np.sqrt(squares[lines])) * unit
            )
            # A norm that overflows must not turn its line into zeros.
            squares[lines] = np.where(np.isfinite(scale), scale, np.nan)
            mean[lines] *= unit
    return mean, squares
