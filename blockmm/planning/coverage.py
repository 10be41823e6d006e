"""Say which part of C a schedule computes: all of it, or one triangle of a symmetric product, as SYRK does.

A product's `Coverage` is the only record of that choice. Schedules, lanes and forms ask it what follows for
them, such as how many tiles there are and how often each row of A or column of B (a *line*) is needed. A
*tile* is a rectangle of C that is computed as a unit, and a *patch* is a group of tiles computed together.
"""

from dataclasses import dataclass

from blockmm.util.geometry import Box, Side


@dataclass(frozen=True)
class Coverage:
    """Every entry of C is computed. `UpperTriangle` overrides what differs for a symmetric product."""

    # A triangle has square tiles and patches, so that the diagonal crosses them from corner to corner.
    is_triangular = False
    share = 1.0  # of a large product's arithmetic and traffic
    remark = ""  # for a printed plan

    def entry_count(self, box: Box) -> int:
        """Count the entries of a rectangle of C that are computed."""
        return box.area

    def cell_count(self, down: int, across: int) -> int:
        """Count the cells of a grid over C, such as tiles or patches, that hold computed entries."""
        return down * across

    def line_uses(self, side: Side, lines: int, cell_lines: int, partner_cells: int) -> int:
        """Count an operand's first `lines`, each once for every cell of a grid over C that needs it.

        A cell has `cell_lines` of them, and the other operand is cut into `partner_cells`.
        """
        return lines * partner_cells

    def mean_tile_share(self, down: int, diagonal_share: float) -> float:
        """Return the share of a whole tile's arithmetic that an average tile does, if C is `down` tiles high.

        `diagonal_share` is that of a tile which a triangle's diagonal crosses. Here there is no such tile.
        """
        return 1.0

    def first_column(self, row: int) -> int:
        """Return the first column of C that is computed in a row."""
        return 0

    def mirror_images(self, box: Box) -> list[Box]:
        """Return the rectangles of C that computing `box` gives: itself, and in a triangle its transpose."""
        return [box]


@dataclass(frozen=True)
class UpperTriangle(Coverage):
    """Only the entries on and above the diagonal are computed. Grids are square, so `across` is `down`."""

    is_triangular = True
    share = 0.5
    remark = "one triangle only"

    def entry_count(self, box: Box) -> int:
        return box.upper_area

    def cell_count(self, down: int, across: int) -> int:
        return down * (down + 1) // 2

    def line_uses(self, side: Side, lines: int, cell_lines: int, partner_cells: int) -> int:
        # B's lines in the nth column of cells are needed by n cells. A's lines in the nth row are needed
        # by the cells from the diagonal on, which are partner_cells + 1 - n.
        # So B's whole cells add up to cell_lines × (1 + 2 + …), and A's count is the complement of B's.
        whole_cells, last_lines = divmod(lines, cell_lines)
        uses_of_b = cell_lines * whole_cells * (whole_cells + 1) // 2 + last_lines * (whole_cells + 1)
        return uses_of_b if side == "b" else (partner_cells + 1) * lines - uses_of_b

    def mean_tile_share(self, down: int, diagonal_share: float) -> float:
        on_diagonal = down / self.cell_count(down, down)
        return 1 - on_diagonal * (1 - diagonal_share)

    def first_column(self, row: int) -> int:
        return row

    def mirror_images(self, box: Box) -> list[Box]:
        return [box, box.T]


ALL_OF_C = Coverage()
UPPER_TRIANGLE = UpperTriangle()
