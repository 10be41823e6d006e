"""A lazy view that centres and scales the lines of a matrix, with float64 statistics."""

import copy
import hashlib
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from blockmm.dtypes import FLOAT64, Array, DType, product_dtype
from blockmm.errors import log
from blockmm.geometry import Box, cut
from blockmm.sources.base import Fingerprint, Source

# What a line is divided by: its standard deviation, its norm, or its norm once centred.
Kind = Literal["standard", "cosine", "correlation"]
_ENTRIES, _BYTES_PER_ENTRY = 1 << 18, 160  # measured at a time; and their temporaries, if each is a line


class StandardizedSource(Source):
    def __init__(
        self,
        inner: Source,
        axis: int,
        missing: float | None,
        mean: Array | None,
        scale: Array | None,
        kind: Kind,
        dtype: DType,
    ) -> None:
        self.name, self.shape = inner.name, inner.shape
        self.dtype = product_dtype(inner.dtype, dtype)
        self._recorded_dtype, self.patterns = self.dtype, inner.patterns
        scratch = inner.storage.scratch_per_entry + inner.dtype.itemsize + 9
        self.storage = replace(inner.storage, scratch_per_entry=scratch, is_lent=False)
        self.inner, self._axis, self._missing, self._kind = inner, axis, missing, kind
        self._given = mean, scale
        self._statistics: tuple[Array, Array] | None = None
        digests = [
            hashlib.sha256(values.tobytes()).hexdigest() for values in self._given if values is not None
        ]
        self._recipe = repr((kind, axis, str(missing), mean is None, scale is None, digests, self.dtype.name))

    def over(self, inner: Source) -> "StandardizedSource":
        """The same view of another copy of the matrix."""
        view = copy.copy(self)
        view.inner = inner
        return view

    def in_float64(self) -> "StandardizedSource":
        """The same view for a product that is summed in float64. Its recipe says that already."""
        view = copy.copy(self)
        view.dtype = FLOAT64
        return view

    @property
    def recorded_dtype(self) -> DType:
        return self._recorded_dtype

    @property
    def foreign_objects(self) -> list[object]:
        return self.inner.foreign_objects

    def overlaps(self, other: Source) -> bool:
        return self.inner.overlaps(other)

    def _is_missing(self, values: Array) -> Array | None:
        if self._missing is None:
            return None
        found: Array = np.isnan(values) if np.isnan(self._missing) else values == self._missing
        return found

    def read(self, box: Box, into: Array) -> None:
        if self._statistics is None:
            self.prepare(self.resident_bytes + (64 << 20))
        assert self._statistics
        stored = np.empty(box.shape, self.inner.dtype)
        self.inner.read(box, stored)
        mean, scale = (
            np.expand_dims(line[box.slices[1 - self._axis]], self._axis) for line in self._statistics
        )
        with np.errstate(all="ignore"):
            values = stored.astype(np.float64)
            values -= mean
            np.divide(values, scale, out=into, casting="same_kind")
        if (is_missing := self._is_missing(stored)) is not None:
            into[is_missing] = 0

    @property
    def preparing_bytes(self) -> int:
        is_measured = any(given is None for given in self._given)
        whole = self.shape[0] * self.shape[1] * self.inner.dtype.itemsize
        return self.inner.preparing_bytes + (whole if is_measured else 0)

    def prepare(self, memory: int) -> int:
        bytes_read = self.inner.prepare(memory)
        mean, scale = self._given
        self._statistics = None
        if mean is None or scale is None:
            own_mean, own_scale = self._measure(memory - self.inner.resident_bytes)
            mean, scale = own_mean if mean is None else mean, own_scale if scale is None else scale
            bytes_read += self.shape[0] * self.shape[1] * self.inner.dtype.itemsize
        scale = np.require(scale, requirements="W")
        if flat := len(scale) - np.count_nonzero(scale):
            what = "zero" if self._kind == "cosine" else "constant"
            log.warning("%s has %s %s vectors, which count as all zeros", self.name, f"{flat:,}", what)
            for part in cut(range(len(scale)), _ENTRIES):
                values = scale[part.start : part.stop]
                values[values == 0] = np.inf
        self._statistics = mean, scale
        return bytes_read

    def _measure(self, memory: int) -> tuple[Array, Array]:
        """Each line's mean and scale. Blocks are merged by Chan's update, which a large mean cannot spoil."""
        axis, length = self._axis, self.shape[1 - self._axis]
        entries = min(_ENTRIES, max(1, (memory - self._line_bytes * length) // _BYTES_PER_ENTRY))
        mean, squares = np.zeros(length), np.zeros(length)
        counts = None if self._missing is None else np.zeros(length)
        # float64 values are measured in units of a power of two, or their squares could overflow or vanish.
        units = np.full(length, np.finfo(FLOAT64).tiny) if self.inner.dtype == FLOAT64 else None
        with np.errstate(all="ignore"):
            for box, stored in self.inner.scan(entries):
                lines = box.slices[1 - axis]
                values, is_missing = stored.astype(FLOAT64), self._is_missing(stored)
                before: Any = box[axis].start
                present: Any = box.shape[axis]
                if counts is not None and is_missing is not None:
                    before, present = counts[lines].copy(), present - is_missing.sum(axis)
                    counts[lines] += present
                    values[is_missing] = 0
                if units is not None:
                    larger = np.maximum(
                        units[lines], np.ldexp(0.5, np.frexp(np.abs(values).max(axis) + units[lines] / 2)[1])
                    )
                    ratio, units[lines] = units[lines] / larger, larger
                    mean[lines] *= ratio
                    squares[lines] *= ratio * ratio
                    values /= np.expand_dims(larger, axis)
                block_mean = np.zeros(box.shape[1 - axis])
                if self._kind != "cosine":
                    block_mean = values.sum(axis) / np.maximum(present, 1)
                    values -= np.expand_dims(block_mean, axis)
                    if is_missing is not None:
                        values[is_missing] = 0
                shift, share = block_mean - mean[lines], present / np.maximum(before + present, 1)
                squares[lines] += np.square(values, out=values).sum(axis) + shift * share * before * shift
                mean[lines] += shift * share

            for part in cut(range(length), entries):
                lines = slice(part.start, part.stop)
                count = self.shape[axis] if counts is None else counts[lines]
                deviation, unit = (
                    np.sqrt(squares[lines] / np.maximum(count, 1)),
                    1 if units is None else units[lines],
                )
                # The mean of a constant line is rounded, which leaves it a trace of spread.
                is_constant = deviation <= 64 * np.finfo(FLOAT64).eps * np.abs(mean[lines])
                scale = (
                    np.where(
                        is_constant, 0, deviation if self._kind == "standard" else np.sqrt(squares[lines])
                    )
                    * unit
                )
                # A norm that overflows must not turn its line into zeros.
                squares[lines] = np.where(np.isfinite(scale), scale, np.nan)
                mean[lines] *= unit
        return mean, squares

    @property
    def _line_bytes(self) -> int:
        """A mean and a scale; and, while they are measured, any count and unit."""
        return 16 + (0 if self._missing is None else 8) + (8 if self.inner.dtype == FLOAT64 else 0)

    @property
    def resident_bytes(self) -> int:
        return self.inner.resident_bytes + self._line_bytes * self.shape[1 - self._axis]

    @property
    def identity(self) -> Hashable:
        return self.inner.identity, self._recipe

    def fingerprint(self) -> Fingerprint | None:
        inner = self.inner.fingerprint()
        return inner and inner | {"normalisation": inner.get("normalisation", "") + self._recipe}

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return self.inner.locations

    @property
    def notes(self) -> dict[str, Any]:
        return self.inner.notes
