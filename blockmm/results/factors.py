"""Define the result of `svd`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockmm.matrix.array_labels import remember_labels
from blockmm.results.base import CORNER, Outcome, axis_names, coordinates, lazy_if_stored
from blockmm.util.dtypes import Array
from blockmm.util.units import format_shape

_LOADED = ("s", "residuals", "explained_variance_ratio", "mean", "scale")


@dataclass(frozen=True, repr=False, eq=False)
class Factors(Outcome):
    """The largest singular values of a matrix x and their vectors, so that `x ≈ u * s @ vt`.

    Attributes
    ----------
    u, vt
        The left singular vectors as columns, and the right ones as rows. They are lazy zarr arrays if they
        are stored, and `u[:]` loads one.
    s
        The singular values, largest first.
    residuals
        For each value, how far it and its vectors are from being exact.
    passes
        How many times the solver went through the matrix.
    explained_variance_ratio
        Each component's share of the sum of the squares of x, which is its variance if x is centred. It is
        None for factors that were stored without it.
    mean, scale
        Those of a standardised x, and otherwise None.
    plan, stats
        How the run was planned, and how it went. Both are None for a result from `open_result`.

    Examples
    --------
    >>> import blockmm
    >>> factors = blockmm.svd(np.array([[3.0, 4.0], [6.0, 8.0]]), k=1)
    >>> (factors.u * factors.s @ factors.vt).round(3).tolist()
    [[3.0, 4.0], [6.0, 8.0]]
    """

    u: Any
    s: Array
    vt: Any
    residuals: Array
    passes: int
    explained_variance_ratio: Array | None = None
    mean: Array | None = None
    scale: Array | None = None

    @classmethod
    def of(cls, outcome: Outcome, arrays: dict[str, Any]) -> "Factors":
        """Make the result from its arrays by name. All but `u` and `vt` are loaded."""
        loaded: dict[str, Any] = {name: np.array(arrays[name]) for name in _LOADED if name in arrays}
        passes = outcome.provenance["passes"]
        return cls(**vars(outcome), u=arrays["u"], vt=arrays["vt"], passes=passes, **loaded)

    def __post_init__(self) -> None:
        # New data is projected with these arrays, and must then have the same labels in the same order.
        remember_labels(self.u, 0, self.labels[0])
        remember_labels(self.vt, 1, self.labels[1])
        for statistic in self._statistics.values():
            remember_labels(statistic, 0, self.labels[self._side_of_statistics])

    @property
    def _statistics(self) -> dict[str, Array]:
        return {} if self.mean is None or self.scale is None else {"mean": self.mean, "scale": self.scale}

    @property
    def _side_of_statistics(self) -> int:
        """0 if there is a mean for each row, and 1 if there is one for each column."""
        return 1 - int(self.provenance["standardized_axis"])

    def to_xarray(self) -> Any:
        """Return all the arrays as a Dataset, without loading the vectors.

        Returns
        -------
        xarray.Dataset
            Its coordinates are the labels, and the singular values run along the dimension "component".

        Examples
        --------
        >>> import blockmm
        >>> factors = blockmm.svd(np.array([[3.0, 4.0], [6.0, 8.0]]), k=1)
        >>> factors.to_xarray()["vt"].isel(component=0).values.round(3)
        array([0.6, 0.8])
        """
        import xarray

        rows, columns = names = axis_names(self.labels)
        variables: dict[str, Any] = {
            "u": ((rows, "component"), lazy_if_stored(self.u)),
            "vt": (("component", columns), lazy_if_stored(self.vt)),
            "s": ("component", self.s),
            "residuals": ("component", self.residuals),
        }
        if self.explained_variance_ratio is not None:
            variables["explained_variance_ratio"] = "component", self.explained_variance_ratio
        for name, statistic in self._statistics.items():
            variables[name] = names[self._side_of_statistics], statistic
        return xarray.Dataset(variables, coordinates(self.labels, other_names=(*variables, "component")))

    def to_pandas(self) -> Any:
        """Load each row's scores, `u * s`, which are its principal components if x is centred.

        Returns
        -------
        pandas.DataFrame
            It is indexed by the rows' labels, and has a column for each component.

        Examples
        --------
        >>> import blockmm
        >>> factors = blockmm.svd(np.array([[3.0, 4.0], [6.0, 8.0]]), k=1)
        >>> factors.to_pandas().round(3)
              0
        0   5.0
        1  10.0
        """
        return self._scores(slice(None))

    def corner(self) -> Any:
        return self._scores(slice(CORNER))

    def _scores(self, part: slice) -> Any:
        """Return the scores of the rows and the components that `part` selects."""
        import pandas

        return pandas.DataFrame(self.u[part, part] * self.s[part], self.labels[0][part].values)

    def __repr__(self) -> str:
        shape = format_shape((self.u.shape[0], self.vt.shape[1]))
        return self._describe(f"k={len(self.s)} of {shape} {self.u.dtype}, from {self.passes:,} passes")
