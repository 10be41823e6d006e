"""A product as the planner sees it: extents and item sizes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from blockmm.planning.coverage import ALL_OF_C, Coverage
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
    is_usable_in_place: bool  # whether a lane in host memory can multiply its blocks where they lie
    has_parameters: bool  # whether the parameters of a transform go up with each panel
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


@dataclass(frozen=True)
class KernelTraits:
    """The facts about a kernel that shape a plan, beside its memory and its time."""

    preferred_depth: int  # of a step; a shallower one runs below the kernel's full rate
    diagonal_bands: int = 12  # in which a tile on the diagonal is cut; it then does 1/2 + 1/24 of the work
    products_per_step: int = 1  # between which a CPU can stop
    inspection_passes: int = 0  # what inspecting a panel costs the host, in copies of that panel
    inspects_pairs: bool = False  # whether a staged panel depends on its partner, and so cannot stay on a GPU
    scales_lines: bool = False  # whether staging may scale a panel's lines, and so must copy it
    shows_rate: bool = (
        False  # whether its time is that of plain products, from which a device's rate is learnt
    )
    suits_emulation: bool = True  # whether emulated float64 could be worth suggesting
    # The units on which it often stops between products for work that one core does best.
    units_with_serial_passes: tuple[str, ...] = ()


class KernelNeeds(Protocol):
    """What the planner asks of a `Kernel`, which describes each member."""

    @property
    def traits(self) -> KernelTraits: ...
    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int: ...
    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float: ...
    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str: ...


class FormNeeds(Protocol):
    """What the planner asks of a form. `forms.needs.Needs` describes each member."""

    on_disk: bool
    needs_whole_rows: bool
    needs_vectors: bool
    is_selective: bool

    def download_bytes(self, rows: int, columns: int) -> int: ...
    def side_input_bytes(self, rows: int, columns: int) -> int: ...
    def scratch_bytes(self, rows: int, columns: int) -> int: ...
    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float: ...
    def writer_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> int: ...
    def result_bytes(self, rows: int, columns: int) -> int: ...
    def chunks_and_strip_rows(
        self, tile_rows: int, tile_columns: int, chunks: Chunks | None, strip_bytes: int
    ) -> tuple[Chunks, int]: ...
    def tile_grid(self, chunks: Chunks) -> Chunks: ...
    def chunk_count(self, rows: int, columns: int, chunks: Chunks) -> int: ...
    def describe(self, chunks: Chunks) -> str: ...


@dataclass(frozen=True)
class Problem:
    region: Tile
    a: Operand
    b: Operand
    kernel: KernelNeeds
    accumulator_bytes: int  # of one sum
    form: FormNeeds
    same_source: bool = False  # whether B is A's transpose, so that the two can share blocks
    coverage: Coverage = ALL_OF_C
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
        return self.region.box.area * self.accumulator_bytes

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
        return self.coverage.entry_count(tile.box) * max(1, len(tile.depth))
