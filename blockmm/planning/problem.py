"""A product as the planner sees it: extents and item sizes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from blockmm.planning.layout import Access, StorageLayout
from blockmm.planning.machine import Processor
from blockmm.util.geometry import Side, Tile

Chunks = tuple[int, int]

_HUGE_PAGE = 2 << 20  # each end of a window may bring one in
_MIN_SHARE_OF_MAPPED_ROWS = 1 / 8  # that a panel must use; for less, copying it is quicker than mapping them


@dataclass(frozen=True)
class Operand:
    """A or B. Its *lines* are A's rows or B's columns."""

    item_bytes: int
    panel_bytes: int  # of an entry, as it is staged and uploaded
    layout: StorageLayout
    row_length: int  # entries in a stored row
    rows_follow_depth: bool  # whether stored rows run along k, as those of a C-order A do
    borrowable: bool  # whether a lane in host memory can multiply its blocks where they lie
    has_terms: bool  # whether means and scales go up with each panel
    access: Access

    def stored(self, lines: int, depth: int) -> tuple[int, int]:
        """Swap between (lines, depth) and the stored (rows, columns)."""
        return (lines, depth) if self.rows_follow_depth else (depth, lines)

    def window_bytes(self, lines: int, depth: int) -> int:
        """Return the bytes that are mapped for such a panel, or 0 if the panel is read instead.

        A window always holds whole stored rows, since mapping parts of them would bring in the rest.
        """
        if not self.access.can_be_mapped:
            return 0
        rows, columns = self.stored(lines, depth)
        nbytes = rows * self.row_length * self.item_bytes
        if columns < self.row_length:
            is_mostly_wasted = columns < _MIN_SHARE_OF_MAPPED_ROWS * self.row_length
            if is_mostly_wasted or nbytes > self.access.max_partial_window:
                return 0
        return nbytes + 2 * _HUGE_PAGE


class KernelNeeds(Protocol):
    """What the planner asks of a `Kernel`, which describes each."""

    @property
    def accumulator_bytes(self) -> int: ...
    @property
    def preferred_depth(self) -> int: ...
    @property
    def strassen_levels(self) -> int: ...
    @property
    def survey_passes(self) -> int: ...
    @property
    def stages_in_pairs(self) -> bool: ...
    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int: ...
    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float: ...
    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str: ...


class FormNeeds(Protocol):
    """What the planner asks of a `Form`, which describes each."""

    @property
    def on_disk(self) -> bool: ...
    @property
    def needs_whole_rows(self) -> bool: ...
    @property
    def sieves(self) -> bool: ...
    @property
    def needs_vectors(self) -> bool: ...
    def layout(self, rows: int, columns: int, chunks: Chunks | None, nbytes: int) -> tuple[Chunks, int]: ...
    def grain(self, chunks: Chunks) -> Chunks: ...
    def chunk_count(self, rows: int, columns: int, chunks: Chunks) -> int: ...
    def result_bytes(self, rows: int, columns: int) -> int: ...
    def selected_bytes(self, rows: int, columns: int) -> int: ...
    def scratch_bytes(self, rows: int, columns: int) -> int: ...
    def writer_bytes(self, rows: int, strip_rows: int, columns: int) -> int: ...
    def select_seconds(self, rows: int, columns: int, lane: Processor) -> float: ...
    def describe(self, chunks: Chunks) -> str: ...


@dataclass(frozen=True)
class Problem:
    region: Tile
    a: Operand
    b: Operand
    kernel: KernelNeeds
    form: FormNeeds
    same_source: bool = False  # B is A's transpose
    triangle: bool = False  # only tiles that reach the diagonal or lie above it are computed
    chunks: Chunks | None = None  # of the result, if the user or a journal has fixed them
    forced_tile: tuple[int, int, int] | None = None
    has_saved_sums: bool = False  # over the k before the region's
    preparing_bytes: int = 0  # read before the product starts, for statistics or to decode an operand

    @cached_property
    def extents(self) -> tuple[int, int, int]:
        """Rows, depth and columns, none below 1, so that an empty product plans like a tiny one."""
        region = self.region
        return len(region.rows) or 1, len(region.depth) or 1, len(region.columns) or 1

    @cached_property
    def result_bytes(self) -> int:
        return self.form.result_bytes(*self.region.box.shape)

    @cached_property
    def sums_bytes(self) -> int:
        return self.region.box.area * self.kernel.accumulator_bytes

    def operand(self, side: Side) -> Operand:
        return self.a if side == "a" else self.b

    def without_partial_windows(self) -> "Problem":
        """Return the same problem with parts of rows read and not mapped, which may need less memory."""
        a, b = (
            replace(operand, access=operand.access._replace(max_partial_window=0))
            for operand in (self.a, self.b)
        )
        return replace(self, a=a, b=b)

    def work(self, tile: Tile) -> int:
        """Multiply-adds that are wanted of a tile."""
        return (tile.box.upper_area if self.triangle else tile.box.area) * max(1, len(tile.depth))
