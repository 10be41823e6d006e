"""Define the result of `svd`."""

from dataclasses import dataclass
from typing import Any

from blockmm.matrix.array_labels import remember_labels
from blockmm.results.base import CORNER, Outcome, axis_names, coordinates, lazy_if_stored
from blockmm.util.dtypes import Array
from blockmm.util.units import format_shape


@dataclass(frozen=True, repr=False, eq=False)
class Factors(Outcome):
    """The largest singular values of a matrix x and their vectors, so that `x ≈ u * s @ vt`."""

    u: Any  # this and `vt` are lazy zarr arrays if they are stored
    s: Array
    vt: Any
    residuals: Array  # for each value, how far it and its vectors are from being exact
    passes: int  # how many times the solver went through the matrix

    def __post_init__(self) -> None:
        # New data is projected with these arrays, and must then have the same labels in the same order.
        remember_labels(self.u, 0, self.labels[0])
        remember_labels(self.vt, 1, self.labels[1])

    def to_xarray(self) -> Any:
        """Return a Dataset of `u`, `vt`, `s` and `residuals`, without loading the vectors."""
        import xarray

        rows, columns = axis_names(self.labels)
        vectors = {
            "u": ((rows, "component"), lazy_if_stored(self.u)),
            "vt": (("component", columns), lazy_if_stored(self.vt)),
        }
        values = {"s": ("component", self.s), "residuals": ("component", self.residuals)}
        other_names = (*vectors, *values, "component")
        return xarray.Dataset(vectors | values, coordinates(self.labels, other_names=other_names))

    def to_pandas(self) -> Any:
        """Return a DataFrame of each row's scores, `u * s`."""
        return self._scores(slice(None))

    def corner(self) -> Any:
        return self._scores(slice(CORNER))

    def _scores(self, part: slice) -> Any:
        """Return the scores of the rows and the components that `part` selects."""
        import pandas

        return pandas.DataFrame(self.u[part, part] * self.s[part], self.labels[0][part].values)

    def __repr__(self) -> str:
        shape = format_shape((self.u.shape[0], self.vt.shape[1]))
        return self._describe(f"{len(self.s):,} of {shape} {self.u.dtype}, from {self.passes:,} passes")
