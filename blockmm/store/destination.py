"""What holds a result's arrays. A form asks for arrays by name, and never learns how they are kept."""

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
    shape: ResultShape
    dtype: DType
    chunks: tuple[int, int]
    dimensions: tuple[str, str] = ("row", "column")
    checksums: bool = False  # whether receipts cover every byte
    is_shared: bool = False  # whether other hosts write to it too


class StoredArray(ABC):
    """Always two-dimensional here, whichever sides its shape keeps."""

    def __init__(self, spec: ArraySpec) -> None:
        self.spec = spec

    @abstractmethod
    def write(self, box: Box, values: Array) -> list[ManifestEntry]:
        """Durably. `box` is whole chunks, short only at the array's edge. Threads write different ones."""

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Before the result is published."""

    def trim(self, rows: int) -> None:
        """For an array whose length was not known when it was created."""
        self.spec = self.spec._replace(shape=self.spec.shape._replace(sides=(rows, self.spec.shape.sides[1])))


class Written(Source):
    """An array that is not yet published, as an operand. Without `array`, it only describes one."""

    def __init__(self, destination: "Destination", spec: ArraySpec, array: StoredArray | None = None) -> None:
        self.name, self.shape, self.dtype, self._array = destination.name, spec.shape.sides, spec.dtype, array
        scratch = (1 + destination.scratch_copies) * self.dtype.itemsize
        self.layout = StorageLayout("chunks", spec.chunks if destination.is_chunked else (1, 1), scratch)

    def read(self, box: Box, into: Array) -> None:
        assert self._array
        into[...] = self._array.read(box)

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fingerprint(self) -> None:
        return None


class Destination(ABC):
    name: str  # for messages, already quoted
    result_store: ResultStore | None  # None in memory
    scratch: Files
    scratch_copies: int  # of a chunk, while it is written
    is_chunked = False  # whether a chunk can only be read whole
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

    @property
    def written(self) -> Files:
        """Where the receipts of its arrays point."""
        return self.result_store.result if self.result_store else self.scratch

    def damaged(self, manifest: Iterable[ManifestEntry], is_thorough: bool) -> set[ManifestEntry]:
        """Return the entries whose files are missing or have changed. A thorough check reads all bytes."""
        distinct = set(manifest)
        damaged: set[ManifestEntry] = set()
        for files, is_scratch in ((self.written, False), (self.scratch, True)):
            recorded = [entry for entry in distinct if entry.is_scratch == is_scratch]
            current = current_entries(files, recorded, is_thorough)
            damaged |= {old for old, new in zip(recorded, current, strict=True) if old != new}
        return damaged

    def damaged_boxes(self, manifests: dict[Box, list[ManifestEntry]], is_thorough: bool) -> list[Box]:
        """Return the finished rectangles of which any file is missing or has changed."""
        damaged = self.damaged((entry for manifest in manifests.values() for entry in manifest), is_thorough)
        return [box for box, manifest in manifests.items() if damaged and not damaged.isdisjoint(manifest)]

    def expected(self, name: str, spec: ArraySpec, box: Box) -> list[ManifestEntry]:
        """What can be said of a finished box for which no receipts were kept."""
        return []

    def is_intact(self, provenance: Provenance) -> bool:
        """Whether the published result is as it was sealed."""
        return False

    def require_repairable(self) -> None:
        """Refuse to replace a published result that is not as it was sealed, unless it is plainly ours."""
        raise ResultExistsError(
            f"{self.name} has been changed since blockmm wrote it: pass overwrite (--overwrite) to replace it"
        )

    def held_bytes(self, nbytes: int) -> int:
        """Of the host budget, for arrays of this size."""
        return 0

    def begin(self) -> None:  # noqa: B027
        """For a run that has work to record before it has arrays."""

    @abstractmethod
    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        """Whatever an earlier run wrote to that array stays."""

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
        """The published arrays, without loading them. Only those in memory are found through `arrays`."""
