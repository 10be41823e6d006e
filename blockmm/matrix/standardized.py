"""A lazy view that centres and scales the lines of a matrix, with float64 statistics."""

import copy
import hashlib
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from blockmm.errors import InputError, log
from blockmm.matrix.mean_and_scale import MeanAndScale
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.statistics import Kind, line_bytes, measure
from blockmm.matrix.view import View
from blockmm.planning.layout import StorageLayout
from blockmm.util import page_cache
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, DType, product_dtype
from blockmm.util.geometry import Box, cut

_LINES_AT_ONCE = 1 << 18


class _Measured(NamedTuple):
    version: object
    terms: MeanAndScale
    flat_lines: int


# By source and recipe, for as long as the source's `Matrix` lives.
_measured: WeakKeyDictionary[Source, dict[str, _Measured]] = WeakKeyDictionary()


class Normalization(View):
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
        super().__init__(inner, inner.shape)
        self.dtype = product_dtype(inner.dtype, dtype)
        self._recorded_dtype, self._axis, self.missing, self._kind = self.dtype, axis, missing, kind
        self._given = mean, scale
        self._terms: MeanAndScale | None = None
        digests = [
            hashlib.sha256(values.tobytes()).hexdigest() for values in self._given if values is not None
        ]
        self.recipe = repr((kind, axis, str(missing), mean is None, scale is None, digests, self.dtype.name))

    def _storage(self) -> StorageLayout:
        scratch = self.inner.layout.scratch_per_entry + self.inner.dtype.itemsize + 9
        return replace(self.inner.layout, scratch_per_entry=scratch, is_zero_copy=False)

    def marking(self, missing: float | None) -> tuple[Source, float | None]:
        return self, missing

    @property
    def input(self) -> Source:
        """The entries before they are centred and scaled."""
        return self.inner

    def in_float64(self) -> "Normalization":
        """The same view for a product that is summed in float64. Its recipe says that already."""
        view = copy.copy(self)
        view.dtype = FLOAT64
        return view

    @property
    def recorded_dtype(self) -> DType:
        return self._recorded_dtype

    @property
    def typical(self) -> float:
        """The size of a usual entry, or 0 if that is unknown."""
        if self._given[1] is not None:
            return 0.0
        return 1.0 if self._kind == "standard" else 1 / math.sqrt(max(1, self.shape[self._axis]))

    def terms(self, box: Box) -> MeanAndScale:
        if self._terms is None:
            self.prepare(self.resident_bytes + (64 << 20))
        assert self._terms
        return self._terms.within(box.slices)

    def read(self, box: Box, into: Array) -> None:
        terms, stored = self.terms(box), np.empty(box.shape, self.inner.dtype)
        self.inner.read(box, stored)
        terms.apply(stored, into)

    def _remembered(self) -> _Measured | None:
        """Not for a matrix whose changes cannot be seen."""
        known = _measured.get(self.stored.original, {}).get(self.recipes)
        return known if known and known.version == self.inner.version() else None

    @property
    def _measuring_bytes(self) -> int:
        is_given = all(given is not None for given in self._given)
        return 0 if is_given else self.inner.nbytes

    @property
    def preparing_bytes(self) -> int:
        return self.inner.preparing_bytes + (0 if self._remembered() else self._measuring_bytes)

    def prepare(self, memory: int) -> int:
        bytes_read, self._terms = self.inner.prepare(memory), None
        if (known := self._remembered()) is None:
            known = self._measure(memory - self.inner.resident_bytes)
            bytes_read += self._measuring_bytes
            if known.version:
                _measured.setdefault(self.stored.original, {})[self.recipes] = known
        if known.flat_lines:
            what = "zero" if self._kind == "cosine" else "constant"
            log.warning(
                "%s has %s %s vectors, which count as all zeros", self.name, f"{known.flat_lines:,}", what
            )
        self._terms = known.terms
        return bytes_read

    def _measure(self, memory: int) -> _Measured:
        files = (path for path in self.locations if isinstance(path, Path) and path.is_file())
        version = self.inner.version() if all(map(page_cache.is_settled, files)) else None
        mean, scale = self._given
        if mean is None or scale is None:
            own_mean, own_scale = measure(self.inner, self._axis, self.missing, self._kind, memory)
            mean, scale = own_mean if mean is None else mean, own_scale if scale is None else scale
        scale = np.require(scale, requirements="W")
        flat_lines = len(scale) - int(np.count_nonzero(scale))
        for part in cut(range(len(scale) if flat_lines else 0), _LINES_AT_ONCE):
            values = scale[part.start : part.stop]
            values[values == 0] = np.inf
        mean, scale = np.expand_dims(mean, self._axis), np.expand_dims(scale, self._axis)
        return _Measured(version, MeanAndScale(mean, scale, self.missing, self.typical), flat_lines)

    @property
    def resident_bytes(self) -> int:
        return self.inner.resident_bytes + line_bytes(self.inner, self.missing) * self.shape[1 - self._axis]

    def fingerprint(self) -> Fingerprint | None:
        inner = self.inner.fingerprint()
        return inner and inner | {"normalisation": inner.get("normalisation", "") + self.recipe}


class MarkedSource(Normalization):
    """Small integers, of which one means NaN. As with any terms, they travel to the device as they are."""

    def __init__(self, inner: Source, marker: int, values: range) -> None:
        super().__init__(inner, 1, marker, np.zeros(1), np.ones(1), "standard", FLOAT32)
        self.recipe, self._values = f"{marker} is NaN", values

    def marking(self, missing: float | None) -> tuple[Source, float | None]:
        if missing is not None and missing in self._values:
            raise InputError(
                f"{self.name} marks its own missing values, and {missing} is none: leave missing out"
            )
        return self.inner, self.missing

    def terms(self, box: Box) -> MeanAndScale:
        rows = len(box.rows), 1
        return MeanAndScale(np.zeros(rows), np.ones(rows), self.missing, 0.0, math.nan)

    def prepare(self, memory: int) -> int:
        return self.inner.prepare(memory)

    @property
    def resident_bytes(self) -> int:
        return self.inner.resident_bytes
