"""Which part of C a schedule computes: all of it, or one triangle of a symmetric product (as SYRK does).

This is the one place that knows of the triangle. Schedules, lanes and forms ask a `Coverage` what it means
for them.
"""

from dataclasses import dataclass

from blockmm.util.geometry import Box, Side


@dataclass(frozen=True)
class Coverage:
    """Every entry of C is computed."""

    is_triangular = False  # and so needs square tiles and patches
    share = 1.0  # of a large product's arithmetic and traffic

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

    def first_column(self, row: int) -> int:
        """Return the first column of C that is computed in a row."""
        return 0

    def mirror_images(self, box: Box) -> list[Box]:
        """Return the rectangles of C whose entries follow from those that are computed in `box`."""
        return [box]


@dataclass(frozen=True)
class UpperTriangle(Coverage):
    """Only the entries on and above the diagonal are computed."""

    is_triangular = True
    share = 0.5

    def entry_count(self, box: Box) -> int:
        return box.upper_area

    def cell_count(self, down: int, across: int) -> int:
        return down * (down + 1) // 2

    def line_uses(self, side: Side, lines: int, cell_lines: int, partner_cells: int) -> int:
        # B's lines in the nth column of cells are needed by n cells. A's lines are needed by the others of
        # their row, and by the one on the diagonal.
        whole, rest = divmod(lines, cell_lines)
        uses_of_b = cell_lines * whole * (whole + 1) // 2 + rest * (whole + 1)
        return uses_of_b if side == "b" else (partner_cells + 1) * lines - uses_of_b

    def first_column(self, row: int) -> int:
        return row

    def mirror_images(self, box: Box) -> list[Box]:
        return [box, box.T]


ALL_OF_C = Coverage()
UPPER_TRIANGLE = UpperTriangle()
