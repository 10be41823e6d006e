"""Lets a form store its arrays by name, without knowing whether they go to zarr, a .npy file or memory.

A form is what a call keeps of a product: all entries, or a selection such as `topk`. A manifest lists written
files with their sizes and checksums, and a provenance is the stored record of how a result was made.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from blockmm.errors import InputError, ResultExistsError
from blockmm.matrix.labels import Sides
from blockmm.matrix.source import Source
from blockmm.planning.layout import StorageLayout
from blockmm.store.manifest import ManifestEntry, current_entries
from blockmm.store.result_store import Files, Provenance, ResultStore
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, ResultShape

WHOLE = ""  # the name of an array that is the result by itself, and no member of a group


class ArraySpec(NamedTuple):
    """A description of one array of a result."""

    shape: ResultShape
    dtype: DType
    chunks: tuple[int, int]
    dimensions: tuple[str, str] = ("row", "column")  # the names of its sides, for xarray
    checksums: bool = False  # whether its manifest has a checksum of every byte
    is_shared: bool = False  # whether other hosts write to it too


class StoredArray(ABC):
    """One array of a result that is being built. It is addressed as a matrix even if it is a vector."""

    def __init__(self, spec: ArraySpec) -> None:
        self.spec = spec

    @abstractmethod
    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        """Store a rectangle durably, and return the manifest of the files that hold it.

        `box` consists of whole chunks, which are cut short only at the array's edge. Threads may write
        different chunks at once.
        """

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Read a rectangle back. This works only until the result is published."""

    def trim(self, rows: int) -> None:
        """Keep only the first rows of an array whose length was not known when it was created."""
        _, columns = self.spec.shape.sides
        self.spec = self.spec._replace(shape=self.spec.shape._replace(sides=(rows, columns)))


class UnpublishedSource(Source):
    """An unpublished array as a source, so that it can be verified like any other matrix.

    Without `array` it cannot be read, and serves only to tell how much memory verifying would take.
    """

    def __init__(self, destination: "Destination", spec: ArraySpec, array: StoredArray | None = None) -> None:
        self.name = destination.name
        self.shape = spec.shape.sides
        self.dtype = spec.dtype
        self._array = array
        # Reading takes the array that `StoredArray.read` returns, and as many copies as writing does.
        scratch_per_entry = (1 + destination.scratch_copies) * self.dtype.itemsize
        chunks = spec.chunks if destination.is_chunked else (1, 1)
        self.layout = StorageLayout("chunks", chunks, scratch_per_entry)

    def read(self, box: Box, into: Array) -> None:
        assert self._array
        into[...] = self._array.read(box)

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fingerprint(self) -> None:
        # No later run has to recognise this source.
        return None


class Destination(ABC):
    """The format in which a result's arrays are kept: zarr, a .npy file or memory.

    A form's writer creates arrays here and fills them. `finalize` then adds the metadata, and `open` gives
    the arrays that the user gets. A stored format keeps its files in a `ResultStore`, and can check them
    against a manifest. Making a destination touches nothing, and a stored one can be pickled.
    """

    name: str  # for messages, already quoted
    result_store: ResultStore | None  # None in memory
    scratch: Files  # for a writer's unfinished work that is no part of the result
    scratch_copies: int  # how many copies of a chunk are in memory while it is written
    is_chunked = False  # whether a chunk can only be read whole
    dtype: DType | None = None  # set if it can hold no other type

    @property
    def options(self) -> dict[str, Any]:
        """The options that decide what is stored, as JSON values for the job key."""
        return {}

    def require_group(self) -> None:
        """Refuse if it cannot hold several arrays."""
        raise InputError(
            "this result has several arrays, and a .npy file or an array holds only one: "
            "give a path that ends in .zarr as out, or none"
        )

    def require_fits(self, spec: ArraySpec) -> None:  # noqa: B027
        """Refuse an array that it could not hold."""

    def held_bytes(self, nbytes: int) -> int:
        """Return how much of the host budget it takes to hold arrays of this size."""
        return 0

    def begin(self) -> None:  # noqa: B027
        """Create the unpublished result without any array.

        A folder ignores a journal that has no unpublished result beside it. So a job that records work before
        it creates its arrays calls this first.
        """

    @abstractmethod
    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        """Return the array of this name, ready to be written. Whatever an earlier run wrote to it stays."""

    @abstractmethod
    def finalize(
        self,
        arrays: dict[str, StoredArray],
        provenance: Provenance,
        manifest: list[ManifestEntry],
        labels: Sides,
    ) -> None:
        """Write the metadata, without which nothing opens the result."""

    @abstractmethod
    def open(self, arrays: dict[str, StoredArray]) -> dict[str, Any]:
        """Return the published arrays without loading them. Only a result in memory needs `arrays`."""

    @property
    def array_files(self) -> Files:
        """The files that its arrays' manifest entries name."""
        return self.result_store.unpublished if self.result_store else self.scratch

    def expected_files(self, name: str, spec: ArraySpec, box: Box) -> list[ManifestEntry]:
        """Return the names of the files that hold a rectangle of an array, and any sizes that are known."""
        return []

    def damaged(self, manifest: Iterable[ManifestEntry], is_thorough: bool) -> set[ManifestEntry]:
        """Return the entries whose files are missing or have changed. A thorough check reads all bytes."""
        distinct = set(manifest)
        damaged: set[ManifestEntry] = set()
        for files, is_scratch in ((self.array_files, False), (self.scratch, True)):
            recorded = [entry for entry in distinct if entry.is_scratch == is_scratch]
            current = current_entries(files, recorded, is_thorough)
            damaged |= {old for old, new in zip(recorded, current, strict=True) if old != new}
        return damaged

    def damaged_boxes(self, manifests: dict[Box, list[ManifestEntry]], is_thorough: bool) -> list[Box]:
        """Return the finished rectangles of which any file is missing or has changed."""
        damaged = self.damaged((entry for manifest in manifests.values() for entry in manifest), is_thorough)
        return [box for box, manifest in manifests.items() if damaged and not damaged.isdisjoint(manifest)]

    def is_intact(self, provenance: Provenance) -> bool:
        """Tell whether the published result is still as `finalize` recorded it in its provenance."""
        return False

    def require_repairable(self) -> None:
        """Refuse to replace a published result that has changed, since the user may have changed it."""
        raise ResultExistsError(
            f"{self.name} has been changed since blockmm wrote it: pass overwrite (--overwrite) to replace it"
        )
