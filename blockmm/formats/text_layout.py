"""Work out from a text file's first lines how its table is laid out.

From the top, a file may have titles and comments, a header that names the columns, and the data rows, whose
first column may hold labels. All but the data may be missing, and names and labels may be numbers. So
these are guesses. A doubtful guess gets a notice, and a file that could as well be read two ways is refused.

The "corner" is a header's first cell, above the row labels. pandas leaves it empty, and R leaves it out.

A "value" is a cell that holds a number or marks a missing one, and a data row is mostly values. A "notice" is
a logged warning. `cell_count` is the number of cells in a usual data row, including any label.
"""

import re
from typing import NamedTuple

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.formats.text_cells import (
    SAMPLED_CELLS,
    Line,
    find_grid,
    has_comment_mark,
    is_data,
    is_number,
    is_value,
    split,
)
from blockmm.matrix.labels import IDENTIFIER
from blockmm.util.dtypes import Array

_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
# Values as a spreadsheet shows them, which are no labels: TRUE, 5%, $52,300.50, (12), <0.01.
_FORMATTED = re.compile(
    r"(?i)true|false|[-+\u2212(<>$€£¥\s]*(\d{1,3}([,.'\u2019\s]\d{3})+|\d+|(?=[.,]\d))([.,]\d+)?(e[+-]?\d+)?[%‰$€£¥)\s]*"
)
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*[^\d.,]+")  # such as 12kg
_MIN_CELLS_TO_TRUST_ORDER = 6  # so many values are in order by chance once in 360 times
PANDAS_ADVICE = "read it with pandas.read_csv, and pass the frame"


class TableLayout(NamedTuple):
    """All that is needed to read a text table's rows."""

    separator: str
    decimal: str  # "." or ","
    first_line: int  # the first after the titles and the header, counted from 1
    has_labels: bool  # whether the first cell of each row is its label
    width: int  # the numbers in a row
    names: list[str] | None  # of the columns of numbers

    @property
    def cell_count(self) -> int:
        return self.width + (1 if self.has_labels else 0)

    def cells(self, line: str) -> list[str]:
        """Split a line, dropping the empty cells that separators at its end would add."""
        cells = split(line, self.separator)
        count = self.cell_count
        if len(cells) > count and not "".join(cells[count:]).strip():
            return cells[:count]
        return cells

    def is_comment(self, line: str) -> bool:
        """Tell a comment from a row whose label begins with #."""
        return has_comment_mark(line) and not (self.has_labels and len(self.cells(line)) == self.cell_count)


class _Row(NamedTuple):
    """One of the file's first lines, split into stripped cells."""

    number: int  # of the line
    line: str
    cells: list[str]
    is_comment: bool


def _split_row(number: int, line: str, separator: str, is_comment: bool) -> _Row:
    """Split a line. A comment is split too, without its mark, since NumPy writes its header as one."""
    cells = split(line.lstrip("# ") if is_comment else line, separator)
    return _Row(number, line.strip(" "), [cell.strip() for cell in cells] or [""], is_comment)


def counts_up(cells: list[str]) -> bool:
    """Tell whether the cells are 0, 1, 2 and so on, as pandas numbers an axis that has no labels."""
    return all(cell == str(number) for number, cell in enumerate(cells))


def _are_distinct(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)


def _are_integers(cells: list[str]) -> bool:
    return all(map(_INTEGER.fullmatch, cells))


def _is_text(cell: str) -> bool:
    """Tell whether a cell is neither a value nor a spreadsheet's rendering of one."""
    return not is_value(cell) and not _FORMATTED.fullmatch(cell)


def _first_column(rows: list[_Row]) -> list[str]:
    return [row.cells[0] for row in rows]


def _is_only_first_column_quoted(rows: list[_Row]) -> bool:
    """Tell whether each row begins with a quote and does not end with one, as R writes named rows."""
    return all(row.line.startswith('"') and not row.line.endswith('"') for row in rows)


def layout_of_header(only_line: Line) -> TableLayout | None:
    """Return the layout of a table that has no rows, or None if its only line holds numbers and not names."""
    number, line = only_line
    separator, _ = find_grid([line])
    cells = _split_row(number, line, separator, has_comment_mark(line)).cells
    has_empty_corner = not cells[0]
    names = cells[1:] if has_empty_corner else cells
    is_numbered_by_pandas = has_empty_corner and counts_up(names)
    if any(is_value(cell) for cell in cells if cell) and not is_numbered_by_pandas:
        return None
    return TableLayout(separator, ".", number + 1, has_empty_corner, len(names), names)


def find_layout(name: str, head: list[Line]) -> TableLayout:
    """Guess the layout from `head`, the file's first lines that are not blank. `name` is for messages."""
    separator, cell_count = find_grid([line for _, line in head])
    if not cell_count:
        raise InputError(f"{name} is text, but no table of numbers is in its first {len(head):,} lines")
    rows = [_split_row(number, line, separator, has_comment_mark(line)) for number, line in head]

    # Find the data rows. The first few may yet turn out to be a header of numbers.
    data = [row for row in rows if is_data(row.cells) and not row.is_comment]
    if _begins_with_word2vec_shape(data, cell_count):
        data = data[1:]
    first_column = _first_column(data[1:] or data)
    has_text_labels = cell_count > 1 and 2 * sum(map(_is_text, first_column)) > len(first_column)
    if has_text_labels:
        rows, data = _reclaim_comments(rows, data, separator, cell_count)
    # Separators at the end of every line give empty cells that are no part of the table.
    used_cells = cell_count
    while used_cells > 1 and not any(any(row.cells[used_cells - 1 :]) for row in data):
        used_cells -= 1

    # Find the header: the last line above the data that could be one, and a comment only if no other could.
    above = rows[: rows.index(data[0])]
    if (separator, cell_count) == (",", 2):
        _refuse_possible_decimal_commas(name, above, data)
    header_lengths = range(used_cells, cell_count + 1)
    candidates = [row for row in above if _could_be_header(row, data, header_lengths, has_text_labels)]
    header = max(candidates, key=lambda row: (not row.is_comment, row.number), default=None)
    while len(data) > 1 and _is_header_of_numbers(name, header, data, has_text_labels):
        header, *data = data
    table_start = (header or data[0]).number
    if titles := [row.number for row in rows if row.number < table_start and not row.is_comment]:
        log.warning(
            "%s: the %d lines of text before line %d are passed over", name, len(titles), titles[-1] + 1
        )

    names = None
    if header:
        # R leaves out the corner.
        names = header.cells if len(header.cells) >= used_cells else ["", *header.cells]
        # A column that has a name is part of the table, even if it is empty in these rows.
        named_columns = [index + 1 for index, cell in enumerate(names[:cell_count]) if cell]
        used_cells = max([used_cells, *named_columns])
    has_labels = used_cells > 1 and _has_row_labels(name, header, names, data, has_text_labels)
    label_cells = 1 if has_labels else 0
    values = [cell for row in data for cell in row.cells[label_cells:SAMPLED_CELLS]]
    return TableLayout(
        separator=separator,
        decimal=_decimal_mark(name, separator, values),
        first_line=_first_line_to_read(rows, header, data),
        has_labels=has_labels,
        width=used_cells - label_cells,
        names=names and names[label_cells:used_cells],
    )


def _begins_with_word2vec_shape(data: list[_Row], cell_count: int) -> bool:
    """Tell whether the first row is only the numbers of words and of dimensions, as in word2vec's format."""
    first = data[0].cells
    has_words = not is_number(data[-1].cells[0])
    return len(first) == 2 < cell_count and first[1] == str(cell_count - 1) and has_words


def _reclaim_comments(
    rows: list[_Row], data: list[_Row], separator: str, cell_count: int
) -> tuple[list[_Row], list[_Row]]:
    """Return `rows` and `data` with those comments above the data that are rows whose label begins with #."""
    reclaimed = {}
    for row in rows[: rows.index(data[0])]:
        if row.is_comment:
            as_data = _split_row(row.number, row.line, separator, is_comment=False)
            # It is a row if it has a row's length, and at least half of the cells after its label are values.
            if len(as_data.cells) == cell_count and 2 * sum(map(is_value, as_data.cells)) >= cell_count - 1:
                reclaimed[row.number] = as_data
    return [reclaimed.get(row.number, row) for row in rows], [*reclaimed.values(), *data]


def _refuse_possible_decimal_commas(name: str, above: list[_Row], data: list[_Row]) -> None:
    """Refuse rows such as "3,14" below a single name, since that name could be a title or a header."""
    uncommented = [row for row in above if not row.is_comment]
    has_one_name = bool(uncommented) and len(uncommented[-1].cells) == 1
    if has_one_name and all(_are_integers(row.cells) for row in data):
        raise InputError(f"{name} could be two columns, or one with decimal commas: {PANDAS_ADVICE}")


def _first_line_to_read(rows: list[_Row], header: _Row | None, data: list[_Row]) -> int:
    """Return the number of the line after the last title, comment or header that precedes the data."""
    first_row = data[0].number
    if header:
        # A row that has too few numbers to be known as data is still read, or refused, if it follows a
        # header.
        first_row = next(row.number for row in rows if row.number > header.number and not row.is_comment)
    return 1 + max((row.number for row in rows if row.number < first_row), default=0)


def _could_be_header(row: _Row, data: list[_Row], lengths: range, has_text_labels: bool) -> bool:
    """Tell whether a line above the data could name its columns. A header has one of `lengths` cells.

    It may also be one cell short, if it leaves out the corner above a column that could hold labels. A
    comment with an empty corner likewise counts only above such a column.
    """
    cells = row.cells
    # A spreadsheet pads a title with empty cells.
    if 2 * sum(map(bool, cells[1:] or cells)) < len(cells) - 1:
        return False
    first_column = _first_column(data)
    could_have_labels = (
        has_text_labels
        or _is_only_first_column_quoted(data)
        or (_are_integers(first_column) and _are_distinct(first_column))
    )
    lacks_corner = len(cells) == lengths.start - 1
    if lacks_corner:
        # A comment may have that many words by chance, and would cost the table its first column.
        return could_have_labels and not row.is_comment
    return len(cells) in lengths and (could_have_labels or bool(cells[0]) or not row.is_comment)


def _has_row_labels(
    name: str, header: _Row | None, names: list[str] | None, data: list[_Row], has_text_labels: bool
) -> bool:
    """Decide whether the first column labels the rows, with a notice if it could be values instead.

    `names` are the header's cells, with an empty corner added if it had none. `has_text_labels` says that
    most of the first column is text.
    """
    if has_text_labels:
        first_column = _first_column(data)
        is_sure = _are_distinct(first_column) and not all(map(_WITH_UNIT.fullmatch, first_column))
    elif header and names and (not names[0] or IDENTIFIER.fullmatch(names[0])):
        # The column holds numbers, but it has no name, or one such as "id".
        has_empty_corner = not header.cells[0] and not header.is_comment
        is_sure = not names[0] and (has_empty_corner or _is_only_first_column_quoted(data))
    else:
        return False
    if not is_sure:
        column = f"column {quoted(names[0])}" if names and names[0] else "first column"
        log.warning("%s: the %s is taken as the labels of the rows", name, column)
    return True


def _is_header_of_numbers(name: str, header: _Row | None, data: list[_Row], has_text_labels: bool) -> bool:
    """Decide whether the first of the `data` rows really names the columns, as years or 0, 1, 2 may.

    `header` is the line that has been taken for the header so far, if any has.
    """
    row, *below = data
    corner = row.cells[0]
    first_column = _first_column(below)
    is_only_corner_empty = not corner and all(first_column)
    if header:
        # pandas writes a header row for each level of the columns.
        if is_only_corner_empty and (has_text_labels or not header.cells[0]):
            return True
        # Repeated names suggest a further level, which no empty corner gives away here.
        if header.cells[0] and not _are_distinct(header.cells):
            log.warning("%s: line %d could name the columns, and is read as numbers", name, row.number)
        return False

    # Quoted numbers above unquoted ones are names, unless they are quoted because of a decimal comma.
    is_quoted = row.line.endswith('"') and is_number(row.cells[-1]) and "," not in row.cells[-1]
    if is_quoted and not any(each.line.endswith('"') for each in below):
        return True
    lacks_corner = len(row.cells) == len(below[0].cells) - 1
    if has_text_labels and (not corner or lacks_corner or IDENTIFIER.fullmatch(corner.lstrip("#"))):
        return True
    # Both axes are numbered by pandas. With blanks as separators, its empty corner cannot be seen.
    if counts_up(first_column) and (not corner or (lacks_corner and counts_up(row.cells))):
        return True
    if is_only_corner_empty:
        log.warning("%s: line %d, which begins with an empty cell, is taken as a header", name, row.number)
        return True

    # The row's form gives nothing away, so its numbers must decide.
    is_corner_text = _is_text(corner)
    cells = row.cells[1:] if is_corner_text or has_text_labels or not corner else row.cells
    if not cells or not all(map(is_number, cells)) or not _are_distinct(cells):
        return False
    if is_corner_text and not has_text_labels:
        # A word above a column of numbers begins a header if rising integers, such as years, follow it.
        return len(cells) > 1 and _are_integers(cells) and sorted(cells, key=float) == cells
    cells_below = [cell for each in below for cell in each.cells[-len(cells) :][:SAMPLED_CELLS]]
    numbers_below = [cell for cell in cells_below if is_number(cell)]
    return _stands_out(name, row.number, cells, numbers_below, len(below), has_text_labels)


def _to_floats(numbers: list[str]) -> Array:
    return np.array([float(number.replace(",", ".")) for number in numbers])


@np.errstate(all="ignore")
def _stands_out(
    name: str, line: int, cells: list[str], numbers_below: list[str], rows_below: int, has_text_labels: bool
) -> bool:
    """Decide whether a row's distinct numbers, `cells`, are so unlike those below that they must be names.

    Either decision gets a notice if there is any sign of names.

    The rules are heuristics. The row is a header if it counts 0, 1, 2 above fractions, or if two signs of
    names agree and there are at least three rows below and three cells. Otherwise a row of four or more cells
    that counts 0, 1, 2 is refused as ambiguous. `line` is the row's number, and `numbers_below` are sampled
    from the `rows_below` rows under it.
    """
    own = _to_floats(cells)
    others = _to_floats(numbers_below)
    are_whole = _are_integers(cells)
    is_counting = counts_up(cells)
    fractions_below = sum(not _INTEGER.fullmatch(number) for number in numbers_below)

    # Names such as years or wavelengths form a scale: they are evenly spaced, or at least in order.
    steps = np.diff(own)
    is_rising = all(steps > 0)
    is_evenly_spaced = len(cells) > 2 and np.allclose(steps, steps[0], atol=0)
    is_sorted = len(cells) >= _MIN_CELLS_TO_TRUST_ORDER and (is_rising or all(steps < 0))
    is_scale = is_evenly_spaced or is_sorted
    # They may also be integers above fractions, or lie far outside the range of the data.
    is_other_type = are_whole and 2 * fractions_below > len(numbers_below)
    is_far_off = (
        rows_below > 2 and bool(numbers_below) and all(abs(own - np.median(others)) > 2 * np.ptp(others))
    )

    has_two_signs = (is_other_type and (is_rising or has_text_labels)) or (
        has_text_labels and is_scale and is_far_off
    )
    counts_above_fractions = is_counting and len(cells) > 1 and fractions_below > 0
    if counts_above_fractions or (has_two_signs and rows_below > 2 and len(cells) > 2):
        log.warning("%s: line %d, unlike those below it, is taken as the names of the columns", name, line)
        return True
    if is_counting and len(cells) > 3:
        raise InputError(
            f"{name} begins with 0, 1, 2, …, which could be numbers or the columns' names: {PANDAS_ADVICE}"
        )
    if is_counting or is_scale or is_other_type or is_far_off or (has_text_labels and are_whole):
        log.warning("%s: line %d could name the columns, and is read as numbers", name, line)
    return False


def _decimal_mark(name: str, separator: str, cells: list[str]) -> str:
    """Return "." or ",". Refuse the file if that mark could as well separate thousands, as in 1,234."""
    mark = "," if any("," in cell and is_number(cell) for cell in cells) else "."
    marked = [cell for cell in cells if mark in cell]
    # Decimal commas are usual between semicolons, and decimal points between any other separators.
    is_usual = (mark == ",") == (separator == ";")
    could_be_thousands = marked and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", cell) for cell in marked)
    # If every cell has a point and three digits, that is taken for a fixed number of decimals.
    if could_be_thousands and not is_usual and (mark == "," or len(marked) < len(cells)):
        raise InputError(
            f"{name} has numbers such as {quoted(marked[0])}, "
            f"whose mark could be decimal or for thousands: {PANDAS_ADVICE}"
        )
    return mark
