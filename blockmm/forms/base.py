"""What a form of result provides: its step on the device, its needs, its writer, its check and its type."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from blockmm.errors import InputError
from blockmm.kernels.pairs import Pairs
from blockmm.matrix.matrix import Matrix
from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks
from blockmm.results.base import Outcome
from blockmm.store.destination import ArraySpec, Destination, StoredArray
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, ResultShape
from blockmm.util.units import format_bytes
from blockmm.verification.claim import Claim

_WRITER_COPIES = 6  # of what was selected, while a writer sorts and merges it


class Sums(NamedTuple):
    """What a form is made from."""

    shape: ResultShape
    dtype: DType  # in which lanes deliver them
    result_dtype: DType  # that the user expects
    depth: int = 0
    metric: str = "dot"
    error: float = math.inf  # a bound on an entry's, for vectors of length 1; if the kernel has one
    # Where the rows and the columns are vectors of one matrix: the column of row 0's own vector.
    self_column: int | None = None

    @property
    def is_distance(self) -> bool:
        """Then a strip holds minus half of the squares, and the form takes the roots."""
        return self.metric == "euclidean"

    @property
    def is_bounded(self) -> bool:
        """By ±1, which rounding may overstep."""
        return self.metric in ("cosine", "correlation")

    def require_selectable(self, absolute: bool) -> None:
        if absolute and self.is_distance:
            raise InputError("a distance has no sign: leave absolute out")
        if self.dtype.kind == "c":
            raise InputError("complex entries have no order, so none can be selected")
        if self.result_dtype != self.dtype:
            raise InputError(f"entries are selected in {self.dtype}, so dtype cannot be {self.result_dtype}")


class Strip(NamedTuple):
    """Finished sums on a device, which a form may overwrite as long as a second look finds the same."""

    sums: Tensor
    box: Box
    bars: Tensor | None = None  # what `Writer.begin` gave for it
    pairs: Pairs | None = None  # if the form `needs_vectors`

    @property
    def T(self) -> "Strip":
        return Strip(self.sums.T, self.box.T, self.bars, self.pairs and self.pairs.T)

    def part(self, rows: slice, columns: slice) -> "Strip":
        box = Box(self.box.rows[rows], self.box.columns[columns])
        if box == self.box:
            return self
        return Strip(
            self.sums[rows, columns], box, self.bars, self.pairs and self.pairs.within(rows, columns)
        )

    def from_diagonal(self) -> "Strip":
        """Without the columns that lie wholly below the diagonal."""
        return self.part(slice(None), slice(max(0, self.box.rows.start - self.box.columns.start), None))


class WriterSetup(NamedTuple):
    """What a writer takes from the plan."""

    chunks: Chunks
    budget: int  # of host memory
    checksums: bool = False  # whether receipts cover every byte
    is_shared: bool = False  # whether several hosts write


class Writer(ABC):
    """Stores what its form selected. Threads call it at once; one puts all of a tile, and then commits it.

    A strip that leaves its device in one part is put once. Of one in several, a lost lane may have put some.
    """

    def __init__(self, form: "Form", layout: WriterSetup) -> None:
        self._made_from, self.layout = form, layout
        self.lock = threading.RLock()
        self.arrays: dict[str, StoredArray] = {}
        self.saw_nan = False  # among entries that it therefore left out

    def __reduce__(self) -> tuple[Any, ...]:
        """On a worker, it is a new writer to the same destination."""
        return type(self), (self._made_from, self.layout)

    def create(self, name: str, spec: ArraySpec) -> StoredArray:
        spec = spec._replace(checksums=self.layout.checksums, is_shared=self.layout.is_shared)
        self.arrays[name] = self._made_from.destination.create(name, spec)
        return self.arrays[name]

    def begin(self, box: Box) -> Array | None:
        """Before a strip is selected from. May give `Strip.bars`: a value a row, and one a column."""
        return None

    @abstractmethod
    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        """Take a part, whose arrays are valid only during the call. Returns the bytes that it stores."""

    @abstractmethod
    def commit(self, box: Box) -> list[Finished]:
        """All of `box` has been put. Returns what has thereby become final and durable."""

    def assemble(self) -> list[ManifestEntry]:
        """Bring the finished work into its final form. Returns the receipts for whatever that wrote."""
        return []


@dataclass(frozen=True)
class Form(ABC):
    """The defaults suit a form that keeps little of each strip."""

    sums: Sums
    destination: Destination

    needs_whole_rows = False  # whether a row is final only when all its tiles are
    sieves = False  # whether so little leaves the device that strips may be as large as its memory allows

    @property
    def needs_vectors(self) -> bool:
        """Whether it recomputes entries, for which a tile must be one step over all of k."""
        return False

    @property
    @abstractmethod
    def writer(self) -> type[Writer]: ...

    @abstractmethod
    def select(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """What leaves the device, in parts. If it sieves or needs vectors, none is a view of the sums."""

    @abstractmethod
    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Outcome: ...

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Those that change the numbers, as JSON."""

    @property
    def operands(self) -> dict[str, Matrix]:
        """The matrices that it reads itself."""
        return {}

    def with_operands(self, change: Callable[[Matrix], Matrix]) -> Self:
        return self

    def on_triangle(self, is_symmetric: bool) -> Self | None:
        """A form that needs only the tiles on and above the diagonal, if there is one."""
        return None

    def without_vectors(self) -> Self | None:
        """If it `needs_vectors` only for its last digits."""
        return None

    def verifying_bytes(self, claim: Claim, chunks: Chunks) -> int:
        """The least memory in which it can be verified. A form that has no `check` refuses."""
        raise InputError("this form of result cannot be verified: leave verify out")

    def check(self, arrays: dict[str, Matrix], claim: Claim, memory: int, is_thorough: bool) -> None:  # noqa: B027
        """Raise a `VerificationError` if the result is wrong. Unless thorough, look at a few entries only."""

    # The rest is for the planner. Sizes are those of a strip unless they say otherwise.

    @property
    def on_disk(self) -> bool:
        return self.destination.result_store is not None

    @property
    def chunks(self) -> Chunks | None:
        """If the user has fixed them."""
        return None

    @abstractmethod
    def selected_bytes(self, rows: int, columns: int) -> int:
        """The most in one part."""

    def scratch_bytes(self, rows: int, columns: int) -> int:
        """The most that `select` allocates."""
        return 0

    def select_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return rows * columns / lane.traits.scan_rate

    def writer_bytes(self, rows: int, strip_rows: int, columns: int) -> int:
        """Host memory for each lane, whose tiles have `rows`."""
        return _WRITER_COPIES * self.selected_bytes(rows if self.needs_whole_rows else strip_rows, columns)

    def result_bytes(self, rows: int, columns: int) -> int:
        """For this much of C; 0 if that depends on the data."""
        return self.selected_bytes(rows, columns)

    def stored_bytes(self, chunks: Chunks) -> int:
        """The room that the whole result is known to need."""
        return self.result_bytes(*self.sums.shape.sides)

    def held_bytes(self, budget: int) -> int:
        """Host memory that the writer holds throughout."""
        return self.destination.held_bytes(self.result_bytes(*self.sums.shape.sides))

    def layout(self, rows: int, columns: int, chunks: Chunks | None, nbytes: int) -> tuple[Chunks, int]:
        """For tiles of these sides: the chunks, unless given, and the height of strips of `nbytes`."""
        per_row = (
            columns * self.sums.dtype.itemsize
            + 2 * self.selected_bytes(1, columns)
            + self.writer_bytes(1, 1, columns)
        )
        return chunks or (rows, columns), max(1, min(rows, nbytes // per_row))

    def grain(self, chunks: Chunks) -> Chunks:
        """The grid on which tiles may be cut."""
        return 1, 1

    def chunk_count(self, rows: int, columns: int, chunks: Chunks) -> int:
        """The files for this much of C, where they are many enough to matter."""
        return 0

    def describe(self, chunks: Chunks) -> str:
        nbytes = self.result_bytes(*self.sums.shape.sides)
        return format_bytes(nbytes) if nbytes else "size depends on the data"
