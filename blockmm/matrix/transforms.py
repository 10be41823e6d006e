"""Define the elementwise steps that a matrix applies to its entries as they are read.

A fingerprint is a few JSON values that describe a matrix's content and the steps applied to it. A resumed run
compares them with those that it stored, to know that its input is the same.
"""

from abc import ABC, abstractmethod

import numpy as np

from blockmm.matrix.mean_and_scale import is_missing
from blockmm.matrix.selection import Selection
from blockmm.matrix.source import Fingerprint, Source
from blockmm.util.dtypes import Array, DType


class Transform(ABC):
    """An elementwise step, such as conjugating, decoding packed values, or centring and scaling.

    A matrix holds its transforms in a flat tuple. Taking a subset leaves them as they are, because a
    transform is told which positions of its domain it is given. A transform does not refer to its source, so
    it serves a copy of that source as well.
    """

    # The rows and columns of the source that the matrix had when the transform was added. Statistics are
    # taken over them.
    domain: Selection
    dtype: DType  # the type of the results
    # The bytes that `apply` holds for each entry, counting its input unless it works in place.
    scratch_per_entry: int = 0
    works_in_place: bool = False  # whether the input may be read into the memory of the results
    resident_bytes: int = 0  # the memory that the transform keeps, such as for its statistics
    # The text that tells this step from any other of the same input. Stored fingerprints contain it.
    description: str

    @abstractmethod
    def apply(self, values: Array, part: Selection, into: Array) -> None:
        """Fill `into` with the results for `values`, which are that `part` of the domain.

        `part` counts from the domain's own first row and column, and not from the source's.
        """

    def extend_fingerprint(self, content: Fingerprint, earlier_steps: str) -> Fingerprint:
        """Return the fingerprint of the results, given that of the input.

        `earlier_steps` joins the descriptions of the slices and transforms before this one, the latest first.
        """
        return with_view_step(content, self.description + earlier_steps)

    def for_standardizing(self, missing: float | None) -> tuple["Transform | None", float | None]:
        """Return what takes this step's place beneath `standardize`, and the value that is then missing.

        A step that knows of missing values uses this to have them count as missing there too.

        `missing` is the marker that the user gave, if any. Returning None for the step removes it.
        """
        return self, missing


class MeasuredTransform(Transform):
    """A transform that must see all of its domain before it can be applied to any part.

    Its methods are given `input_view`: the entries of the domain as they are before this step.
    """

    @property
    @abstractmethod
    def is_measured(self) -> bool:
        """Whether the transform can be applied."""

    @abstractmethod
    def measuring_bytes(self, input_view: Source) -> int:
        """Return the bytes that `measure` would read now."""

    @abstractmethod
    def measure(self, input_view: Source, memory: int) -> int:
        """Bring the measurements up to date within `memory` bytes, and return the bytes that were read."""

    @abstractmethod
    def measure_on_demand(self, input_view: Source) -> None:
        """Measure for a caller who reads outside any run, and so has no budget."""


class Conjugate(Transform):
    """The complex conjugate."""

    description = "conjugate"
    works_in_place = True

    def __init__(self, domain: Selection, dtype: DType) -> None:
        self.domain = domain
        self.dtype = dtype

    def apply(self, values: Array, part: Selection, into: Array) -> None:
        np.conjugate(values, out=into)


class Reinterpret(Transform):
    """The same bits as another type of the same size, such as bfloat16 in a format that has only uint16."""

    works_in_place = True

    def __init__(self, domain: Selection, dtype: DType) -> None:
        self.domain = domain
        self.dtype = dtype
        self.description = f"bits of {dtype}"

    def apply(self, values: Array, part: Selection, into: Array) -> None:
        """Do nothing: the bits were read into their place."""


class MarkerToNan(Transform):
    """NaN in place of a marker of missing values, for a matrix in which NaN is missing as well."""

    def __init__(self, domain: Selection, dtype: DType, marker: float) -> None:
        self.domain = domain
        self.dtype = dtype
        self.description = f"{marker} becomes NaN"
        self.scratch_per_entry = dtype.itemsize + 1  # the input, and a mask
        self._marker = marker

    def apply(self, values: Array, part: Selection, into: Array) -> None:
        into[...] = values
        into[is_missing(values, self._marker)] = np.nan

    def extend_fingerprint(self, content: Fingerprint, earlier_steps: str) -> Fingerprint:
        return content | {"missing": str(self._marker)}


def with_view_step(content: Fingerprint, steps: str) -> Fingerprint:
    """Add a step to a fingerprint's "view" entry. `steps` describes it and then all before it, last first."""
    return content | {"view": content.get("view", "") + steps}
