"""A writer for forms in which a row's result depends on all of that row's tiles.

A *form* is a kind of result, and a *tile* is a rectangle of the product that is computed as a unit.
"""

import threading
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from blockmm.forms.base import Form, Writer, WriterSetup
from blockmm.store.destination import ArraySpec
from blockmm.store.journal import Finished
from blockmm.store.manifest import ManifestEntry
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box, ResultShape, cut_on_grid, within

State = TypeVar("State")


@dataclass
class _Band(Generic[State]):
    rows: range
    state: State
    committed_entries: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class RowBandWriter(Writer, Generic[State]):
    """Keeps a state for each band of rows, and stores the band when the last of its tiles is committed.

    A band is one chunk of each of the result's arrays. A subclass makes a band's state, updates it in `put`
    through `states`, and gives its final arrays. All locking is done here.
    """

    def __init__(self, form: Form, setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self.row_count, self.column_count = form.sums.shape.sides
        self._bands: dict[int, _Band[State]] = {}
        self._bands_lock = threading.Lock()

    @abstractmethod
    def new_state(self, rows: range) -> State:
        """Return the state of a band that has seen no entry."""

    @abstractmethod
    def final_arrays(self, state: State) -> dict[str, Array]:
        """Return a complete band's rows of each of the result's arrays, as matrices."""

    def create_by_row(self, name: str, dtype: DType, width: int | None = None, axis_name: str = "") -> None:
        """Add an array that has `width` values for each row, or a vector with one value for each."""
        # The two flags say which axes the array has: always that of the rows, and the other only with a
        # width.
        shape = ResultShape((self.row_count, width or 1), (True, width is not None))
        self.create(name, ArraySpec(shape, dtype, (self.setup.chunks[0], width or 1), ("row", axis_name)))

    def write(self, name: str, box: Box, values: Array) -> list[ManifestEntry]:
        """Store a complete band's rows of one array, and return the record of the files written."""
        return self.arrays[name].write(box, values)

    def states(self, rows: range) -> Iterator[tuple[State, slice, slice]]:
        """Yield the state of each band that `rows` touch, locked until the next is asked for.

        With it come the positions of the rows that the two share: within the band, and within `rows`.
        """
        for band, shared in self._bands_over(rows):
            with band.lock:
                yield band.state, within(shared, band.rows), within(shared, rows)

    def commit(self, box: Box) -> list[Finished]:
        """Count a tile's entries towards its bands, and store and return those that are thereby complete."""
        finished = []
        for band, shared in self._bands_over(box.rows):
            with band.lock:
                band.committed_entries += len(shared) * len(box.columns)
                is_complete = band.committed_entries == len(band.rows) * self.column_count
            if is_complete:
                finished.append(Finished(Box(band.rows, range(self.column_count)), self._store(band)))
        return finished

    def store_all(self) -> list[ManifestEntry]:
        """Store every band as it stands, for a subclass whose own `commit` stores none."""
        return [entry for band, _ in self._bands_over(range(self.row_count)) for entry in self._store(band)]

    def _bands_over(self, rows: range) -> Iterator[tuple[_Band[State], range]]:
        """Yield each band that `rows` touch, making it if need be, and the rows that it has of them."""
        height = self.setup.chunks[0]
        for shared in cut_on_grid(rows, height):
            top = shared.start - shared.start % height
            with self._bands_lock:
                if top not in self._bands:
                    own = range(top, min(top + height, self.row_count))
                    self._bands[top] = _Band(own, self.new_state(own))
                band = self._bands[top]
            yield band, shared

    def _store(self, band: _Band[State]) -> list[ManifestEntry]:
        """Forget a band, write its rows of each array, and return the record of the files written."""
        with self._bands_lock:
            del self._bands[band.rows.start]
        manifest = []
        for name, values in self.final_arrays(band.state).items():
            manifest += self.write(name, Box(band.rows, range(values.shape[1])), values)
        return manifest
