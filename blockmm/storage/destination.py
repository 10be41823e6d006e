"""What holds a result's arrays. A form asks for arrays by name, and never learns how they are kept."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from blockmm.dtypes import Array, DType
from blockmm.errors import InputError
from blockmm.geometry import Box, ResultShape
from blockmm.storage.place import Files, Place, Provenance

WHOLE = ""  # the name of an array that is the result by itself, and no member of a group


class ArraySpec(NamedTuple):
    shape: ResultShape
    dtype: DType
    chunks: tuple[int, int]
    dimensions: tuple[str, str]


class StoredArray(ABC):
    """Always two-dimensional here, whichever sides its shape keeps."""

    def __init__(self, spec: ArraySpec) -> None:
        self.spec = spec

    @abstractmethod
    def write(self, box: Box, values: Array) -> None:
        """Durably. `box` is whole chunks, short only at the array's edge. Threads write different ones."""

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Before the result is published."""

    def trim(self, rows: int) -> None:
        """For an array whose length was not known when it was created."""
        self.spec = self.spec._replace(shape=self.spec.shape._replace(sides=(rows, self.spec.shape.sides[1])))


class Destination(ABC):
    name: str  # for messages, already quoted
    place: Place | None  # None in memory
    scratch: Files
    scratch_copies: int  # of a chunk, while it is written
    dtype: DType | None = None  # if it can hold no other

    @property
    def options(self) -> dict[str, Any]:
        """Those that decide what is stored, as JSON."""
        return {}

    def require_group(self) -> None:
        """Refuse if it cannot hold several arrays."""
        raise InputError("the result is several arrays: give the path of a zarr group as out, or none")

    def require_fits(self, spec: ArraySpec) -> None:  # noqa: B027
        """Refuse an array that it could not hold."""

    def held_bytes(self, nbytes: int) -> int:
        """Of the host budget, for arrays of this size."""
        return 0

    @abstractmethod
    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        """Whatever an earlier run wrote to that array stays."""

    @abstractmethod
    def seal(self, arrays: dict[str, StoredArray], provenance: Provenance) -> None:
        """Write the metadata, without which nothing opens the result."""

    @abstractmethod
    def open(self, arrays: dict[str, StoredArray]) -> dict[str, Any]:
        """The published arrays, without loading them. Only those in memory are found through `arrays`."""
