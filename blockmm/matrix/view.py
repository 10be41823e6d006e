"""What lazy views of another source have in common."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout


class View(Source):
    recipe: str  # tells it from other views of the same source

    def __init__(self, inner: Source, shape: tuple[int, int]) -> None:
        self.inner, self.name, self.shape, self.dtype = inner, inner.name, shape, inner.dtype
        self.patterns, self.layout = inner.patterns, self._storage()

    @abstractmethod
    def _storage(self) -> StorageLayout: ...

    def beneath_views(self, change: Callable[[Source], Source]) -> Source:
        view = copy.copy(self)
        view.inner = self.inner.beneath_views(change)
        view.layout = view._storage()
        return view

    @property
    def stored(self) -> Source:
        return self.inner.stored

    @property
    def recipes(self) -> str:
        """Its own, and those of the views beneath it."""
        return self.recipe + (self.inner.recipes if isinstance(self.inner, View) else "")

    @property
    def identity(self) -> Hashable:
        return self.inner.identity, self.recipe

    def fingerprint(self) -> Fingerprint | None:
        inner = self.inner.fingerprint()
        return inner and inner | {"view": inner.get("view", "") + self.recipes}

    def marking(self, missing: float | None) -> tuple[Source, float | None]:
        inner, missing = self.inner.marking(missing)
        view = copy.copy(self)
        view.inner, view.dtype = inner, inner.dtype if self.dtype == self.inner.dtype else self.dtype
        view.layout = view._storage()
        return view, missing

    def version(self) -> object:
        return self.inner.version()

    @property
    def foreign_objects(self) -> list[object]:
        return self.inner.foreign_objects

    def overlaps(self, other: Source) -> bool:
        return self.inner.overlaps(other)

    @property
    def locations(self) -> tuple[Path | str, ...]:
        return self.inner.locations

    @property
    def notes(self) -> dict[str, Any]:
        return self.inner.notes

    @property
    def resident_bytes(self) -> int:
        return self.inner.resident_bytes

    @property
    def preparing_bytes(self) -> int:
        return self.inner.preparing_bytes

    def prepare(self, memory: int) -> int:
        return self.inner.prepare(memory)
