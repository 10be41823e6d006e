"""The contract of a form, which decides what becomes of a product's sums: all are kept, or only some.

The product C is computed in rectangles called *tiles*, by *lanes*, each of which is one pipeline on one
device. A tile leaves its device in *strips* of rows. To *rescore* an entry is to compute it again, more
precisely, from the row of A and the column of B that it comes from, which are its *vectors*.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from blockmm.errors import InputError
from blockmm.forms.anomalies import Anomaly
from blockmm.forms.diagonal import Diagonal
from blockmm.forms.needs import Needs
from blockmm.kernels.panels import PanelPair
from blockmm.matrix.matrix import Matrix
from blockmm.metrics.base import Metric
from blockmm.metrics.naming import METRICS
from blockmm.planning.coverage import ALL_OF_C, Coverage
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.store.destination import ArraySpec, Destination, StoredArray
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, ResultShape
from blockmm.verification.claim import Claim


class Sums(NamedTuple):
    """A description of the product's sums, from which a form is made."""

    shape: ResultShape
    dtype: DType  # of the values that leave the device
    result_dtype: DType  # that the user expects
    depth: int = 0  # the number of terms in each sum
    metric: Metric = METRICS["dot"]
    error: float = math.inf  # the bound from `Metric.entry_error`
    diagonal: Diagonal | None = None  # if the rows and the columns are vectors of one matrix
    nan_is_mask: bool = False  # whether NaN is to be expected, and marks the entries to leave out
    is_scanned: bool = False  # whether tiles may be scanned


def no_tally(figure: str, amount: int) -> None:
    """Stand for the function that adds to a count in a run's statistics, where there is no run."""


class Strip(NamedTuple):
    """Some finished rows of a tile, on a device.

    An epilogue may overwrite the sums.
    """

    sums: Tensor
    box: Box
    side_input: Tensor | None = None  # what `Writer.side_input` gave for it
    vectors: PanelPair | None = None  # if the form's needs include them
    coverage: Coverage = ALL_OF_C  # whether all of C is computed, or only its upper triangle
    tally: Callable[[str, int], None] = no_tally

    @property
    def T(self) -> "Strip":
        return self._replace(sums=self.sums.T, box=self.box.T, vectors=self.vectors and self.vectors.T)

    def part(self, rows: slice, columns: slice) -> "Strip":
        """Return a rectangle of this strip, with the side input of all of it."""
        box = Box(self.box.rows[rows], self.box.columns[columns])
        if box == self.box:
            return self
        vectors = self.vectors and self.vectors.within(rows, columns)
        return self._replace(sums=self.sums[rows, columns], box=box, vectors=vectors)

    def from_column(self, column: int) -> "Strip":
        """Return this strip without what lies before a column of C."""
        return self.part(slice(None), slice(max(0, column - self.box.columns.start), None))


class TileScan(NamedTuple):
    """A tile whose entries will come in pieces, and only bound the scores from above. None is NaN."""

    box: Box
    vectors: PanelPair
    slack: float  # by which an entry may be too low after all
    entry_dtype: torch.dtype  # of the pieces in full precision
    strip_shape: tuple[int, int]  # for which the form's memory was planned
    piece_shape: tuple[int, int]  # of all but the last pieces
    coverage: Coverage
    tally: Callable[[str, int], None]


class Piece(NamedTuple):
    """A rectangle of a scanned tile. Its entries may be overwritten."""

    entries: Tensor
    box: Box  # within the tile
    refine: Callable[[], Tensor] | None  # multiplies it again in full precision, unless it is so already


class TileSearch(ABC):
    """What takes the place of a form's epilogue for a scanned tile. It lasts as long as the tile does."""

    has_given_up = False  # If so, the tile must go through the form's epilogue after all.

    @abstractmethod
    def take_cutoffs(self, cutoffs: Tensor) -> None:
        """Take the writer's side input for the whole tile, before the first piece and after the last."""

    @abstractmethod
    def take(self, piece: Piece) -> Iterator[tuple[Tensor, ...]]:
        """Look through a piece, and yield whatever must leave the device to make room."""

    @abstractmethod
    def finish(self) -> Iterator[tuple[Tensor, ...]]:
        """Yield the rest of what leaves the device."""


class WriterSetup(NamedTuple):
    """What a writer takes from the plan."""

    chunks: Chunks  # the rows and columns of each stored part of the result
    budget: int  # of host memory, in bytes
    checksums: bool = False  # whether the manifest has a checksum of every byte
    is_shared: bool = False  # whether several hosts write
    coverage: Coverage = ALL_OF_C


class Writer(ABC):
    """Stores, on the host, what a form's epilogue selected on the device.

    Threads call it at once. One thread puts all of a tile, and then commits it. A strip that leaves its
    device in one part is put once. If it leaves in several, a lane that was lost may have put some before.
    """

    def __init__(self, form: "Form", setup: WriterSetup) -> None:
        self.setup = setup
        self.arrays: dict[str, StoredArray] = {}
        self.anomalies: set[Anomaly] = set()  # that it has met, and the user must be told of
        # This is set before it is given any sums for which the lane could not rule an overflow out.
        self.expects_overflow = False
        self._made_from = form

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrive on a worker as a new writer to the same destination."""
        return type(self), (self._made_from, self.setup)

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        """Add an array to the result."""
        spec = spec._replace(checksums=self.setup.checksums, is_shared=self.setup.is_shared)
        self.arrays[name] = self._made_from.destination.create(name, spec)
        return self.arrays[name]

    def side_input(self, box: Box) -> Array | None:
        """Return a vector that the epilogue needs on the device for a strip, such as its rows' cutoffs."""
        return None

    @abstractmethod
    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        """Take what the epilogue yielded, and return the bytes stored. The arrays last only for this call."""

    @abstractmethod
    def commit(self, box: Box) -> list[Finished]:
        """Note that all of a tile has been put, and return what has thereby become final and durable."""

    def assemble(self, finished: list[ManifestEntry]) -> list[ManifestEntry]:
        """Bring the finished work into its final form, and return the manifest of whatever that wrote.

        A manifest lists the stored files, so that they can be checked later. `finished` is that of all the
        finished work, whichever run or worker did it.
        """
        return []


@dataclass(frozen=True, eq=False)
class Form(ABC):
    """A kind of result, such as the whole product or each row's largest entries.

    Its `epilogue` runs on the device and yields what leaves it, and its `writer` stores that on the host. It
    tells the planner what both need, and checks and presents the result. The planner and the lanes know forms
    only through this, so `tests/support/logsumexp.py` adds one without touching the package.
    """

    sums: Sums
    destination: Destination
    # The further matrices that it reads, by name. They count as inputs of the product.
    operands: Mapping[str, Matrix] = field(default_factory=dict, kw_only=True)

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The options that change the result's numbers, as JSON for the key that identifies the job."""

    @abstractmethod
    def needs(self, coverage: Coverage) -> Needs:
        """Return the memory, time and shapes that the planner must allow for it."""

    @abstractmethod
    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Yield what leaves the device, in parts.

        A part may be a view of the strip's sums only if the form is neither selective nor needs vectors.
        """

    @abstractmethod
    def writer(self, setup: WriterSetup) -> Writer: ...

    @abstractmethod
    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Outcome:
        """Wrap the published arrays as the object that the user gets."""

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        """Tell whether the entries on and above the diagonal are enough for it."""
        return False

    def without_rescoring(self) -> Self | None:
        """Return a form that needs no whole vectors, if this one needs them only for its last digits."""
        return None

    def checking_bytes(self, claim: Claim, chunks: Chunks) -> int:
        """Return the least memory in which it can be verified. A form that has no `check` refuses."""
        raise InputError("this form of result cannot be verified: leave verify out")

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:  # noqa: B027
        """Raise a `VerificationError` if the result is wrong. Unless thorough, look at a few entries only."""


class SearchForm(Form):
    """A form that keeps so few entries that it can start from a scan, as its needs tell the planner."""

    @abstractmethod
    def tile_search(self, scan: TileScan) -> TileSearch:
        """Start to select from a scanned tile."""
