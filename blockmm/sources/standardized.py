"""A lazy view that centres and scales the lines of a matrix, with float64 statistics."""

import copy
import hashlib
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from blockmm.dtypes import Array, DType, product_dtype
from blockmm.errors import log
from blockmm.geometry import Box
from blockmm.sources.base import Fingerprint, Source

# What a line is divided by: its standard deviation, its norm, or its norm once centred.
Kind = Literal["standard", "cosine", "correlation"]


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

    def overlaps(self, other: Source) -> bool:
        return self.inner.overlaps(other)

    def _is_missing(self, values: Array) -> Array | None:
        if self._missing is None:
            return None
        found: Array = np.isnan(values) if np.isnan(self._missing) else values == self._missing
        return found

    def read(self, box: Box, into: Array) -> None:
        if self._statistics is None:
            self.prepare(64 << 20)
        assert self._statistics
        stored = np.empty(box.shape, self.inner.dtype)
        self.inner.read(box, stored)
        mean, factor = (
            np.expand_dims(line[box.slices[1 - self._axis]], self._axis) for line in self._statistics
        )
        with np.errstate(all="ignore"):
            values = stored.astype(np.float64)
            values -= mean
            np.multiply(values, factor, out=into, casting="same_kind")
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
        if mean is None or scale is None:
            own_mean, own_scale = self._measure(min(1 << 18, max(1, memory // 64)))
            mean, scale = own_mean if mean is None else mean, own_scale if scale is None else scale
            bytes_read += self.shape[0] * self.shape[1] * self.inner.dtype.itemsize
        if flat := np.count_nonzero(scale == 0):
            what = "zero" if self._kind == "cosine" else "constant"
            log.warning("%s has %s %s vectors, which count as all zeros", self.name, f"{flat:,}", what)
        self._statistics = mean, np.divide(1, scale, out=np.zeros(len(scale)), where=scale != 0)
        return bytes_read

    def _measure(self, entries: int) -> tuple[Array, Array]:
        """Each line's mean and scale. Blocks are merged by Chan's update, which a large mean cannot spoil."""
        count, mean, squares = np.zeros((3, self.shape[1 - self._axis]))
        with np.errstate(all="ignore"):
            for box, stored in self.inner.scan(entries):
                lines = box.slices[1 - self._axis]
                values, is_missing = stored.astype(np.float64), self._is_missing(stored)
                present: Any = box.shape[self._axis]
                if is_missing is not None:
                    present = present - is_missing.sum(self._axis)
                    values[is_missing] = 0
                block_mean = np.zeros(box.shape[1 - self._axis])
                if self._kind != "cosine":
                    block_mean = values.sum(self._axis) / np.maximum(present, 1)
                    values -= np.expand_dims(block_mean, self._axis)
                    if is_missing is not None:
                        values[is_missing] = 0
                shift, share = block_mean - mean[lines], present / np.maximum(count[lines] + present, 1)
                squares[lines] += (
                    np.square(values, out=values).sum(self._axis) + shift * share * count[lines] * shift
                )
                mean[lines] += shift * share
                count[lines] += present
            deviation = np.sqrt(squares / np.maximum(count, 1))
        # The mean of a constant line is rounded, which leaves it a trace of spread.
        is_constant = deviation <= 64 * np.finfo(np.float64).eps * np.abs(mean)
        scale = np.where(is_constant, 0, deviation if self._kind == "standard" else np.sqrt(squares))
        # A norm that overflows must not turn its line into zeros.
        return mean, np.where(np.isfinite(squares), scale, np.nan)

    @property
    def resident_bytes(self) -> int:
        return self.inner.resident_bytes + 16 * self.shape[1 - self._axis]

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
