"""A product as the planner sees it: extents and item sizes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from blockmm.geometry import Tile
from blockmm.planning.machine import Processor
from blockmm.planning.storage import Storage


@dataclass(frozen=True)
class Operand:
    """A or B. Its *outer* side is the one that it shares with C."""

    item_bytes: int
    storage: Storage
    row_length: int  # entries in a stored row
    rows_follow_depth: bool  # whether stored rows run along k, as those of a C-order A do
    borrowable: bool = True  # whether a CPU lane can multiply its blocks where they lie

    def stored(self, outer: int, depth: int) -> tuple[int, int]:
        """Swap between (outer, depth) and the stored (rows, columns)."""
        return (outer, depth) if self.rows_follow_depth else (depth, outer)


class KernelNeeds(Protocol):
    """What a kernel tells the planner."""

    @property
    def panel_bytes(self) -> int: ...

    @property
    def accumulator_bytes(self) -> int: ...

    @property
    def preferred_depth(self) -> int: ...

    @property
    def strassen_levels(self) -> int: ...

    @property
    def survey_passes(self) -> int:
        """What surveying a panel costs the host, in copies of it."""

    @property
    def stages_in_pairs(self) -> bool:
        """Whether a staged panel depends on its partner, so that it cannot stay on a device."""

    def workspace_bytes(self, rows: int, depth: int, columns: int, lane: Processor) -> int: ...

    def step_seconds(self, rows: int, depth: int, columns: int, lane: Processor) -> float: ...

    def describe(self, rows: int, depth: int, columns: int, lane: Processor) -> str: ...


class SelectionNeeds(Protocol):
    """What the planner is told about the part of each strip of a tile that leaves the device."""

    @property
    def is_dense(self) -> bool: ...

    @property
    def merges_rows(self) -> bool:
        """Whether a row is unfinished until all its tiles are."""

    def selected_bytes(self, rows: int, columns: int) -> int:
        """The most that can be selected from a strip."""

    def scratch_bytes(self, rows: int, columns: int) -> int: ...

    def seconds(self, rows: int, columns: int, lane: Processor) -> float: ...


@dataclass(frozen=True)
class Output:
    item_bytes: int
    on_disk: bool
    scratch_per_entry: int = 0  # host bytes for each entry of a strip while it is being stored
    chunks: tuple[int, int] | None = None  # fixed by the user or a journal


@dataclass(frozen=True)
class Problem:
    region: Tile
    a: Operand
    b: Operand
    kernel: KernelNeeds
    selection: SelectionNeeds
    output: Output
    same_source: bool = False  # B is A's transpose
    triangle: bool = False  # only entries on or above the diagonal are wanted
    mirrors: bool = False  # each tile is also stored transposed
    forced_tile: tuple[int, int, int] | None = None

    @cached_property
    def extents(self) -> tuple[int, int, int]:
        """Rows, depth and columns, none below 1, so that an empty product plans like a tiny one."""
        region = self.region
        return len(region.rows) or 1, len(region.depth) or 1, len(region.columns) or 1

    @cached_property
    def result_bytes(self) -> int:
        rows, columns = self.region.box.shape
        if self.selection.is_dense:
            return rows * columns * self.output.item_bytes
        return self.selection.selected_bytes(rows, columns) if self.selection.merges_rows else 0

    def work(self, tile: Tile) -> int:
        """Multiply-adds that are wanted of a tile."""
        return (tile.box.upper_area if self.triangle else tile.box.area) * max(1, len(tile.depth))
