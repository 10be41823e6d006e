"""What a form needs in memory, time and shape, which is all that the planner knows of it.

A *form* is a kind of result. The product C is computed in rectangles called *tiles*, by *lanes*, each of
which is one pipeline on one device. The form's *epilogue* runs there on each *strip* of a tile's rows, and
its *writer* stores what that yields, in rectangular *chunks*.
"""

from blockmm.planning.machine import Processor
from blockmm.planning.problem import Chunks, ScanBytes
from blockmm.store.destination import Destination
from blockmm.util.dtypes import DType
from blockmm.util.units import format_bytes

_WRITER_COPIES = 6  # of what was downloaded, while a writer sorts and merges it


class Needs:
    """The sizes are those for one strip of `rows` by `columns`, unless they say otherwise.

    The defaults describe a form that reduces each row to one value, with two temporaries of a strip's size.
    """

    needs_whole_rows = True  # whether a row is final only when all of its tiles are
    # Whether it recomputes entries from whole vectors of A and B, so that a tile must be one step over all of
    # the summed dimension.
    needs_vectors = False
    is_selective = False  # whether so little leaves the device that strips may be as large as memory allows
    accepts_scan = False  # whether it can start from estimates of the sums, as `kernels/scan.py` makes them
    is_scanned = False  # whether it is given such a scan
    absolute = False  # whether it then goes by their magnitudes
    chunks: Chunks | None = None  # of the result, if the user has fixed them

    def __init__(self, sides: tuple[int, int], dtype: DType, destination: Destination) -> None:
        """`sides` are those of C, and `dtype` is that of the values that leave the device."""
        self.sides = sides
        self.item_bytes = dtype.itemsize
        self.destination = destination
        self.on_disk = destination.result_store is not None

    def download_bytes(self, rows: int, columns: int) -> int:
        """Return the size of the largest part that the epilogue yields."""
        return rows * self.item_bytes

    def side_input_bytes(self, rows: int, columns: int) -> int:
        """Return the largest size of `Writer.side_input`, the vector that is uploaded for the epilogue."""
        return 0

    def scratch_bytes(self, rows: int, columns: int) -> int:
        """Return the most that the epilogue allocates on the device."""
        return 2 * rows * columns * self.item_bytes

    def scan_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> ScanBytes:
        """Return the memory for a scan, which is none unless the tiles are scanned."""
        return ScanBytes()

    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        """Predict the epilogue's time. By default it is that of one pass over the strip's entries."""
        return rows * columns / lane.traits.scan_rate

    def writer_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> int:
        """Return the host memory that the writer needs for each lane."""
        held_rows = tile_rows if self.needs_whole_rows else strip_rows
        return _WRITER_COPIES * self.download_bytes(held_rows, columns)

    def held_bytes(self, budget: int) -> int:
        """Return the host memory that the writer holds throughout the run."""
        return self.destination.held_bytes(self.result_bytes(*self.sides))

    def result_bytes(self, rows: int, columns: int) -> int:
        """Return the size of the result for this much of C, or 0 if that depends on the data."""
        return self.download_bytes(rows, columns)

    def stored_bytes(self, chunks: Chunks) -> int:
        """Return the disk space that the whole result is known to need."""
        return self.result_bytes(*self.sides)

    def chunks_and_strip_rows(
        self, tile_rows: int, tile_columns: int, chunks: Chunks | None, strip_bytes: int
    ) -> tuple[Chunks, int]:
        """Choose the result's chunks, unless they are given, and the height of strips of `strip_bytes`."""
        # A strip's row costs its sums, its share of two download buffers, and the writer's memory for it.
        row_bytes = tile_columns * self.item_bytes
        row_bytes += 2 * self.download_bytes(1, tile_columns) + self.writer_bytes(1, 1, tile_columns)
        return chunks or (tile_rows, tile_columns), max(1, min(tile_rows, strip_bytes // row_bytes))

    def tile_grid(self, chunks: Chunks) -> Chunks:
        """Return the spacing of the lines along which C may be cut into tiles."""
        return 1, 1

    def chunk_count(self, rows: int, columns: int, chunks: Chunks) -> int:
        """Count the files for this much of C, where they are many enough to cost time."""
        return 0

    def describe(self, chunks: Chunks) -> str:
        """Return the result's line in a printed plan."""
        nbytes = self.result_bytes(*self.sides)
        return format_bytes(nbytes) if nbytes else "size depends on the data"
