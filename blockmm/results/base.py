"""What every result has. Printing one loads nothing."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import quoted
from blockmm.matrix.labels import Labels, Sides
from blockmm.results.stats import Stats
from blockmm.store.result_store import Provenance
from blockmm.util.dtypes import Array

CORNER = 6  # rows and columns that are shown


@dataclass(frozen=True, repr=False, eq=False)
class Outcome:
    plan: Any  # this and `stats` are None for one that was reopened
    stats: Stats
    location: Path | str | None
    provenance: Provenance
    labels: Sides

    def __post_init__(self) -> None:
        # A new result's labels are read from its inputs, which may be rewritten or removed after the call.
        if self.stats is not None:
            _ = self.row_labels, self.column_labels

    @property
    def row_labels(self) -> Array | None:
        return self.labels[0].values

    @property
    def column_labels(self) -> Array | None:
        return self.labels[1].values

    def __bool__(self) -> bool:
        return True

    def corner(self) -> Any:
        """Its first few entries, as a pandas frame."""
        raise NotImplementedError

    def _describe(self, content: str) -> str:
        return f"<{type(self).__name__} {content}, {quoted(self.location) if self.location else 'in memory'}>"

    def _repr_html_(self) -> str:
        # The classes keep a notebook from reading labels as formulas.
        table = self.corner().to_html(classes=["tex2jax_ignore", "mathjax_ignore"])
        return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(repr(self))}</p>{table}'


def named(labels: Labels, positions: Array) -> Array:
    """Their labels, or the positions themselves where there are none."""
    return positions if labels.values is None else labels.values[positions]


def axis_names(labels: Sides) -> tuple[str, str]:
    rows, columns = labels[0].name or "row", labels[1].name or "column"
    return rows, f"{columns}_2" if rows == columns else columns


def coordinates(labels: Sides, sides: tuple[int, ...] = (0, 1)) -> dict[str, Array]:
    """As xarray takes them."""
    found = {axis_names(labels)[side]: labels[side].values for side in sides}
    return {name: values for name, values in found.items() if values is not None}


def lazily(array: Any) -> Any:
    """A dask array, if it is stored."""
    import dask.array

    if isinstance(array, np.memmap):
        # dask would copy a memmap whole.
        return dask.array.from_array(
            _Uncopied(array), name=False, meta=np.empty((0,) * array.ndim, array.dtype)
        )
    return array if isinstance(array, np.ndarray) else dask.array.from_zarr(array)


class _Uncopied:
    """A .npy file is mapped for each slice, so that it can go to a worker and does not stay resident."""

    def __init__(self, mapped: np.memmap[Any, Any]) -> None:
        self.shape, self.dtype, self.ndim = mapped.shape, mapped.dtype, mapped.ndim
        self._file = mapped.filename or mapped

    def __getitem__(self, key: Any) -> Array:
        return np.array(
            (self._file if isinstance(self._file, np.memmap) else np.load(self._file, mmap_mode="r"))[key]
        )


def taken(array: Any, key: Any) -> Array:
    """As NumPy indexes, also where zarr would not: backwards, or by a list of rows."""
    if isinstance(array, np.ndarray):
        values: Array = array[key]
        return values
    parts = key if isinstance(key, tuple) else (key,)
    if not array.ndim or not parts or parts[0] is None or parts[0] is ... or np.ndim(parts[0]) > 1:
        return taken(np.asarray(array[...]), key)
    if all(
        (isinstance(part, slice) and (part.step or 1) > 0) or isinstance(part, int | np.integer)
        for part in parts
    ):
        return taken(np.asarray(array[key]), ())
    rows, places = np.unique(np.arange(array.shape[0])[parts[0]], return_inverse=True)
    first = (
        slice(None, None, -1 if (parts[0].step or 1) < 0 else 1) if isinstance(parts[0], slice) else places
    )
    return taken(np.asarray(array.oindex[rows]), (first, *parts[1:]))
