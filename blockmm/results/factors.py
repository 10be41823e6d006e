"""Singular values and vectors."""

from dataclasses import dataclass
from typing import Any

from blockmm.results.base import CORNER, Outcome, axis_names, coordinates, lazily
from blockmm.util.dtypes import Array
from blockmm.util.units import format_shape


@dataclass(frozen=True, repr=False, eq=False)
class Factors(Outcome):
    u: Any  # this and `vt` are lazy zarr arrays if they are stored
    s: Array
    vt: Any
    residuals: Array
    passes: int

    def to_xarray(self) -> Any:
        import xarray

        rows, columns = axis_names(self.labels)
        members = {
            "u": ((rows, "component"), lazily(self.u)),
            "vt": (("component", columns), lazily(self.vt)),
        }
        numbers = {"s": ("component", self.s), "residuals": ("component", self.residuals)}
        return xarray.Dataset(members | numbers, coordinates(self.labels))

    def to_pandas(self) -> Any:
        """Each row's scores, `u * s`."""
        return self._scores(slice(None))

    def corner(self) -> Any:
        return self._scores(slice(CORNER))

    def _scores(self, part: slice) -> Any:
        import pandas

        return pandas.DataFrame(self.u[part, part] * self.s[part], self.labels[0][part].values)

    def __repr__(self) -> str:
        shape = format_shape((self.u.shape[0], self.vt.shape[1]))
        return self._describe(f"{len(self.s):,} of {shape} {self.u.dtype}, from {self.passes:,} passes")
