"""Describe a product C = A B as the planner sees it: extents, sizes, and what its kernel and form need.

The planner knows no particular kernel or form of result. Each states its own memory and time, through the
two protocols here.

A *line* is a row of A or a column of B, and *depth* is a length along the inner dimension k. A *tile* is a
rectangle of C that one lane computes, in *steps* along k. Each step multiplies two *panels*, which are the
tile's lines over that part of k. A finished tile leaves its device in *strips* of rows. A *lane* is a
pipeline on one device. A *form* is a kind of result, such as all of C or only some entries of each row.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from blockmm.planning.coverage import ALL_OF_C, Coverage
from blockmm.planning.layout import Access, StorageLayout
from blockmm.planning.machine import Processor
from blockmm.util.geometry import Side, Tile

Chunks = tuple[int, int]

MAX_STEP_DEPTH = 1 << 16  # Rounding errors grow with the depth of a step.
WINDOW_EDGE_BYTES = 2 * (2 << 20)  # Each end of a mapped window may bring in a huge page.
_MIN_SHARE_OF_MAPPED_ROWS = 1 / 8  # A panel that uses less of each stored row is quicker to copy than to map.


@dataclass(frozen=True)
class Operand:
    """A or B: the sizes of its entries, and how it is stored."""

    item_bytes: int  # of an entry as it is read
    panel_bytes: int  # of an entry as it is staged (made ready for the device) and uploaded
    layout: StorageLayout
    row_length: int  # the entries in a stored row
    rows_follow_depth: bool  # whether stored rows run along k, as those of a C-order A do
    is_usable_in_place: bool  # whether a lane in host memory can multiply its blocks without a copy
    parameter_rows: int  # of the float64 parameters by which the device transforms each panel, if it does
    access: Access

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.layout.chunk) * self.item_bytes

    def stored(self, lines: int, depth: int) -> tuple[int, int]:
        """Convert (lines, depth) to the stored (rows, columns), or those back again."""
        return (lines, depth) if self.rows_follow_depth else (depth, lines)

    def window_bytes(self, lines: int, depth: int) -> int:
        """Return the bytes that are mapped from the file for such a panel, or 0 if it is read instead.

        This *window* always holds whole stored rows, since mapping parts of them would bring in the rest.
        """
        if not self.access.can_be_mapped:
            return 0
        rows, columns = self.stored(lines, depth)
        nbytes = rows * self.row_length * self.item_bytes
        if columns < self.row_length:
            is_mostly_wasted = columns < _MIN_SHARE_OF_MAPPED_ROWS * self.row_length
            if is_mostly_wasted or nbytes > self.access.max_partial_window:
                return 0
        return nbytes + WINDOW_EDGE_BYTES


@dataclass(frozen=True)
class KernelTraits:
    """The facts about a kernel that shape a plan, beside its memory and its time."""

    # A step that is shallower than this runs below the kernel's full rate.
    preferred_depth: int
    # A tile on the diagonal of a triangle is cut into so many bands. With 12 it does 1/2 + 1/24 of the work.
    diagonal_bands: int = 12
    # A step consists of so many products, between which a CPU can stop.
    products_per_step: int = 1
    # Inspecting a panel before it is staged costs the host as much as so many copies of it.
    inspection_passes: int = 0
    # Whether a staged panel depends on its partner, and so cannot stay on a GPU for the next tile.
    inspects_pairs: bool = False
    # Whether staging may scale a panel's lines, and so must copy it.
    scales_lines: bool = False
    # Whether its time is that of plain products, from which a device's rate can be learnt.
    shows_rate: bool = False
    # Whether emulated float64 could be worth suggesting in its place.
    suits_emulation: bool = True
    # The units on which it often stops between products for work that one core does best.
    units_with_serial_passes: tuple[str, ...] = ()


class KernelNeeds(Protocol):
    """What the planner asks of the kernel, which multiplies panels: the memory and time of one step.

    `kernels.base.Kernel` describes each member.
    """

    @property
    def traits(self) -> KernelTraits: ...
    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int: ...
    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float: ...
    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str: ...


class ScanBytes(NamedTuple):
    """What a form needs to select from a scanned tile, whose rows it takes all together."""

    held: int = 0  # on the device, beside the scratch memory of a strip
    download: int = 0  # the largest part that it yields
    side_input: int = 0


class FormNeeds(Protocol):
    """What the planner asks of the form, whose *epilogue* turns each strip of sums into what is stored.

    Sizes and times are those for one strip. `forms.needs.Needs` describes each method.
    """

    on_disk: bool  # whether the result is stored, and not returned in memory
    needs_whole_rows: bool  # whether a row is final only when all of its tiles are
    needs_vectors: bool  # whether the epilogue looks at the whole lines from which a strip was multiplied
    is_selective: bool  # whether it keeps so few entries that little leaves the device
    is_scanned: bool  # whether it goes through tiles in pieces, and in strips only where that fails

    def download_bytes(self, rows: int, columns: int) -> int: ...
    def side_input_bytes(self, rows: int, columns: int) -> int: ...
    def scratch_bytes(self, rows: int, columns: int) -> int: ...
    def scan_bytes(self, tile_rows: int, strip_rows: int, columns: int) -> ScanBytes: ...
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
    """The work that is left to do on a product.

    Together with a `Machine`, this is all that a plan depends on. It holds no data and no open file, so
    products of matrices that do not exist yet can be planned too.
    """

    region: Tile  # the part of C, and the range of k, that are to be computed
    a: Operand
    b: Operand
    kernel: KernelNeeds
    accumulator_bytes: int  # of one sum
    form: FormNeeds
    same_source: bool = False  # whether B is A's transpose, so that the two can share blocks
    coverage: Coverage = ALL_OF_C
    chunks: Chunks | None = None  # of the result, if the user or a journal has fixed them
    forced_tile: tuple[int, int, int] | None = None  # rows, depth and columns, if the user has fixed them
    has_saved_sums: bool = False  # whether an earlier run has summed the part of k before the region
    preparing_bytes: int = 0  # that are read before the product, for statistics or to decode an operand

    @cached_property
    def extents(self) -> tuple[int, int, int]:
        """Rows, depth and columns, none below 1, so that an empty product is planned like a tiny one."""
        region = self.region
        return len(region.rows) or 1, len(region.depth) or 1, len(region.columns) or 1

    @cached_property
    def result_bytes(self) -> int:
        """The size of what is stored, or 0 if that depends on the data."""
        return self.form.result_bytes(*self.region.box.shape)

    @cached_property
    def sums_bytes(self) -> int:
        """The size of all the region's sums, before the form is applied to them."""
        return self.region.box.area * self.accumulator_bytes

    @cached_property
    def reads_from_disk(self) -> bool:
        """Whether an operand is read from storage, which then has less time for writing the result."""
        return not all(
            operand.access.is_cached or operand.layout.is_zero_copy for operand in (self.a, self.b)
        )

    @property
    def tile_grid(self) -> tuple[int, int]:
        """The numbers of which a tile's sides must be multiples, to suit chunks that are already fixed."""
        return self.form.tile_grid(self.chunks) if self.chunks else (1, 1)

    @property
    def may_be_fused(self) -> bool:
        """Whether a tile could be one step over k, with each strip multiplied just before its epilogue.

        A form that needs whole vectors allows nothing else. One that keeps few entries gains by it, since the
        tile's sums are then never held all at once.
        """
        if self.form.needs_vectors:
            return True
        max_depth = min(MAX_STEP_DEPTH, self.forced_tile[1]) if self.forced_tile else MAX_STEP_DEPTH
        # Sums saved by an earlier run cover a part of k, so one step can no longer cover all of it.
        return self.form.is_selective and 0 < len(self.region.depth) <= max_depth and not self.has_saved_sums

    def operand(self, side: Side) -> Operand:
        return self.a if side == "a" else self.b

    def lines(self, side: Side) -> int:
        """Return the number of A's rows or of B's columns, which is at least 1."""
        return self.extents[0 if side == "a" else 2]

    def without_partial_windows(self) -> "Problem":
        """Return the same problem with parts of rows read and not mapped, which may need less memory."""
        a, b = (
            replace(operand, access=operand.access._replace(max_partial_window=0))
            for operand in (self.a, self.b)
        )
        return replace(self, a=a, b=b)

    def work(self, tile: Tile) -> int:
        """Count the multiply-adds that are wanted of a tile. An empty range of k counts as length 1."""
        return self.coverage.entry_count(tile.box) * max(1, len(tile.depth))
