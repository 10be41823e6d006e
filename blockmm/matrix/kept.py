"""A stored matrix of which an operator holds some, or all, in memory."""

import os
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockmm.errors import InputError
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box


def require_same_process(process: int) -> None:
    if os.getpid() != process:
        raise InputError("an operator does not survive a fork: make one in each process")


class KeptSource(Source):
    """`owner` names the operator, for whose life the matrix is taken not to change."""

    def __init__(self, inner: Source, box: Box, values: Array, owner: str) -> None:
        self.name, self.shape, self.dtype, self.patterns = (
            inner.name,
            inner.shape,
            inner.dtype,
            inner.patterns,
        )
        self._inner, self._box, self._values, self._owner = inner, box, values, owner
        self._process = os.getpid()
        # Storage that is not plain gets a rate of its own, and is not taken to show its disk's.
        in_part = replace(inner.layout, scratch_per_entry=max(1, inner.layout.scratch_per_entry))
        self.layout = StorageLayout("memory", is_zero_copy=True) if box.shape == self.shape else in_part

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker reads the matrix itself."""
        return _as_it_is, (self._inner,)

    def read(self, box: Box, into: Array) -> None:
        if (held := box.overlap(self._box)).area:
            into[held.within(box)] = self._values[held.within(self._box)]
        for rest in box.without(self._box):
            self._inner.read(rest, into[rest.within(box)])

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        return nullcontext(self._values[box.slices])

    @property
    def original(self) -> Source:
        return self._inner.original

    @property
    def identity(self) -> Hashable:
        return self._inner.identity

    def fingerprint(self) -> Fingerprint | None:
        require_same_process(self._process)
        return self._inner.fingerprint()

    def version(self) -> object:
        return super().version() or self._owner

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return self._inner.locations

    @property
    def notes(self) -> dict[str, Any]:
        return self._inner.notes

    @property
    def recorded_dtype(self) -> DType:
        return self._inner.recorded_dtype

    def overlaps(self, other: Source) -> bool:
        return self._inner.overlaps(other)

    @property
    def foreign_objects(self) -> list[object]:
        return self._inner.foreign_objects


def _as_it_is(source: Source) -> Source:
    return source
