"""What every form of result provides."""

from abc import ABC, abstractmethod
from typing import Any

from blockmm.dtypes import Array, DType
from blockmm.geometry import Box
from blockmm.planning.problem import Output
from blockmm.sinks.place import Place, Provenance


class Sink(ABC):
    """Its life: `start`, `put` and `commit` from many threads, `assemble`, `seal`, and `open`."""

    place: Place
    dtype: DType
    chunks: tuple[int, int]

    @property
    @abstractmethod
    def output(self) -> Output:
        """What the planner needs to know."""

    @property
    def form(self) -> dict[str, Any]:
        """The options that decide what is stored, as JSON."""
        return {}

    @property
    def reserved_bytes(self) -> int:
        """Host memory that it holds throughout, which comes out of the budget."""
        return 0

    @abstractmethod
    def stored_bytes(self, chunks: tuple[int, int]) -> int:
        """The room that it is known to need in its place."""

    def start(self, chunks: tuple[int, int]) -> None:
        """Fix the chunk grid, and create what is not there yet."""
        self.chunks = chunks

    @abstractmethod
    def put(self, box: Box, parts: tuple[Array, ...]) -> None:
        """Store one strip. A strip may be put twice."""

    def commit(self, box: Box) -> list[Box]:
        """All of `box` has been put. Returns what has thereby become final and durable."""
        return [box]

    def assemble(self) -> None:  # noqa: B027
        """Bring the finished work into its final form."""

    def seal(self, provenance: Provenance) -> None:  # noqa: B027
        """Write the metadata, without which nothing opens it."""

    @abstractmethod
    def open(self) -> Any:
        """The published result, without loading it."""


class DenseSink(Sink):
    @abstractmethod
    def read(self, box: Box) -> Array:
        """Read back one chunk's box, or part of one, before the result is published."""


class SelectionSink(Sink):
    @abstractmethod
    def row(self, index: int) -> tuple[Array, Array]:
        """Read back the columns and values that were kept of a row, before the result is published."""
