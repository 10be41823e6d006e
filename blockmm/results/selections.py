"""Neighbours and edges. Both are lists of entries, which is how they become tables."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from blockmm.matrix.labels import Labels
from blockmm.results.base import CORNER, Outcome, axis_names, coordinates, lazily, named, taken
from blockmm.util.dtypes import Array
from blockmm.util.geometry import cut
from blockmm.util.units import format_shape

_ENTRIES_AT_ONCE = 1 << 20


@dataclass(frozen=True, repr=False, eq=False)
class Selected(Outcome, ABC):
    shape: tuple[int, int]  # of the whole product
    values: Any

    @abstractmethod
    def listed(self, part: slice) -> dict[str, Array]:
        """Some of its `len`: "row", "column" and "value" for each entry, and perhaps more."""

    def __len__(self) -> int:
        return len(self.values)

    def parts(self, entries: int = _ENTRIES_AT_ONCE) -> Iterator[dict[str, Array]]:
        """All that is `listed`, in at least one part."""
        step = max(1, entries // int(np.prod(self.values.shape[1:])))
        return (self.listed(slice(part.start, part.stop)) for part in cut(range(max(1, len(self))), step))

    def with_labels(self, listed: dict[str, Array]) -> dict[str, Array]:
        return listed | {
            side: named(labels, listed[side])
            for side, labels in zip(("row", "column"), self.labels, strict=True)
        }

    def to_pandas(self) -> Any:
        return self._frame(slice(None))

    def _frame(self, part: slice) -> Any:
        import pandas

        return pandas.DataFrame(self.with_labels(self.listed(part)))

    def corner(self) -> Any:
        return self._frame(slice(CORNER))[: 2 * CORNER]


def _part_of(labels: Labels, length: int, key: Any) -> Labels:
    """Lines that had no labels keep their old numbers as labels."""
    return Labels.of(named(labels, np.arange(length)[key]), labels.dimension)


@dataclass(frozen=True, repr=False, eq=False)
class TopK(Selected):
    indices: Any

    def listed(self, part: slice) -> dict[str, Array]:
        indices, values = self.indices[part], self.values[part]
        rows, ranks = np.indices(indices.shape).reshape(2, -1)
        first = range(len(self))[part].start
        return {"row": rows + first, "column": indices.ravel(), "value": values.ravel(), "rank": ranks}

    def __getitem__(self, key: Any) -> Self:
        """Some rows, and perhaps some ranks, in memory."""
        rows, ranks = (
            [part] if isinstance(part, int | np.integer) else part
            for part in (key if isinstance(key, tuple) else (key, slice(None)))
        )
        indices, values = (
            taken(taken(array, rows), np.s_[:, ranks]) for array in (self.indices, self.values)
        )
        labels = _part_of(self.labels[0], len(self), rows), self.labels[1]
        return replace(
            self,
            location=None,
            labels=labels,
            shape=(len(values), self.shape[1]),
            indices=indices,
            values=values,
        )

    def to_scipy(self) -> Any:
        """The graph of neighbours, nearest first. A cosine or a correlation becomes a distance, 1 − value."""
        from scipy import sparse

        indices, values = self.indices[...], self.values[...]
        if self.provenance["metric"] in ("cosine", "correlation"):
            values = 1 - (np.abs(values) if self.provenance.get("absolute") else values)
        index = np.int32 if max(indices.size, *self.shape) < 2**31 else np.int64
        starts = np.arange(len(indices) + 1, dtype=index) * indices.shape[1]
        return sparse.csr_array((values.flatten(), indices.astype(index).ravel(), starts), shape=self.shape)

    def to_xarray(self) -> Any:
        import xarray

        axes = axis_names(self.labels)[0], "rank"
        members = {"indices": (axes, lazily(self.indices)), "values": (axes, lazily(self.values))}
        return xarray.Dataset(members, coordinates(self.labels))

    def __repr__(self) -> str:
        return self._describe(f"{format_shape(self.values.shape)} {self.values.dtype}")


@dataclass(frozen=True, repr=False, eq=False)
class Entries(Selected):
    rows: Any
    columns: Any

    def listed(self, part: slice) -> dict[str, Array]:
        return {"row": self.rows[part], "column": self.columns[part], "value": self.values[part]}

    def __getitem__(self, key: Any) -> Self:
        """Some of the entries; or, by two slices, those within a rectangle. They are in memory."""
        if not isinstance(key, tuple):
            key = [key] if isinstance(key, int | np.integer) else key
            rows, columns, values = (taken(array, key) for array in (self.rows, self.columns, self.values))
            return replace(self, location=None, rows=rows, columns=columns, values=values)
        key = [slice(part, part + 1 or None) if isinstance(part, int | np.integer) else part for part in key]
        down, across = (range(side)[part] for side, part in zip(self.shape, key, strict=True))
        if (down.step, across.step) != (1, 1):
            raise IndexError("a rectangle of entries takes slices with a step of 1")
        found = []
        for part in self.parts():
            rows, columns = part["row"] - down.start, part["column"] - across.start
            is_within = (rows >= 0) & (rows < len(down)) & (columns >= 0) & (columns < len(across))
            found.append((rows[is_within], columns[is_within], part["value"][is_within]))
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        labels = (
            _part_of(self.labels[0], self.shape[0], key[0]),
            _part_of(self.labels[1], self.shape[1], key[1]),
        )
        return replace(
            self,
            location=None,
            labels=labels,
            shape=(len(down), len(across)),
            rows=rows,
            columns=columns,
            values=values,
        )

    def to_scipy(self) -> Any:
        from scipy import sparse

        return sparse.csr_array((self.values[...], (self.rows[...], self.columns[...])), shape=self.shape)

    def to_xarray(self) -> Any:
        import xarray

        members = {name: ("entry", lazily(getattr(self, name))) for name in ("rows", "columns", "values")}
        return xarray.Dataset(members, coordinates(self.labels))

    def __repr__(self) -> str:
        return self._describe(f"{len(self):,} of {format_shape(self.shape)} {self.values.dtype}")
