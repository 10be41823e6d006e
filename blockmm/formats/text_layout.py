"""How a table is laid out in delimited text, from its first lines. What could be read two ways is refused."""

import re
from typing import NamedTuple

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.formats.text_cells import (
    SAMPLED_CELLS,
    Line,
    find_grid,
    is_data,
    is_marked,
    is_number,
    is_value,
    split,
)
from blockmm.matrix.labels import IDENTIFIER

_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
# Values as a spreadsheet shows them, which are no labels: TRUE, 5%, $52,300.50, (12), <0.01.
_FORMATTED = re.compile(
    r"(?i)true|false|[-+\u2212(<>$€£¥\s]*(\d{1,3}([,.'\u2019\s]\d{3})+|\d+|(?=[.,]\d))([.,]\d+)?(e[+-]?\d+)?[%‰$€£¥)\s]*"
)
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*[^\d.,]+")
_RARELY_SORTED = 6  # so many values are in order by chance once in 360 times
ADVICE = "read it with pandas.read_csv, and pass the frame"


class Layout(NamedTuple):
    separator: str
    decimal: str
    first_line: int  # after the titles and the header, counted from 1
    has_labels: bool
    width: int  # in numbers
    names: list[str] | None

    @property
    def cell_count(self) -> int:
        return self.width + (1 if self.has_labels else 0)

    def cells(self, line: str) -> list[str]:
        """Without the empty ones that follow a separator at the end of the line."""
        cells, count = split(line, self.separator), self.cell_count
        return cells[:count] if len(cells) > count and not "".join(cells[count:]).strip() else cells

    def is_comment(self, line: str) -> bool:
        return is_marked(line) and not (self.has_labels and len(self.cells(line)) == self.cell_count)


class _Row(NamedTuple):
    number: int
    line: str
    cells: list[str]
    is_comment: bool


def counts_up(cells: list[str]) -> bool:
    """As pandas numbers a side that has no labels."""
    return all(cell == str(number) for number, cell in enumerate(cells))


def _are_distinct(cells: list[str]) -> bool:
    return len({*cells}) == len(cells)


def _are_integers(cells: list[str]) -> bool:
    return all(map(_INTEGER.fullmatch, cells))


def _firsts(rows: list[_Row]) -> list[str]:
    return [row.cells[0] for row in rows]


def _are_firsts_quoted(rows: list[_Row]) -> bool:
    """And the numbers not, as R writes the names of rows."""
    return all(row.line.startswith('"') and not row.line.endswith('"') for row in rows)


def _row(number: int, line: str, separator: str, is_comment: bool) -> _Row:
    cells = split(line.lstrip("# ") if is_comment else line, separator)
    return _Row(number, line.strip(" "), [*map(str.strip, cells)] or [""], is_comment)


def layout_of_header(line: Line) -> Layout | None:
    """Of a table with no rows, if its only line holds names."""
    separator, _ = find_grid([line[1]])
    corner, *others = names = _row(*line, separator, is_marked(line[1])).cells
    if any(map(is_value, filter(None, names))) and (corner or not counts_up(others)):
        return None
    names = names if corner else others
    return Layout(separator, ".", line[0] + 1, not corner, len(names), names)


def find_layout(name: str, head: list[Line]) -> Layout:
    """`head` has the first lines that are not blank."""
    separator, count = find_grid([line for _, line in head])
    if not count:
        raise InputError(f"{name} is text, but no table of numbers is in its first {len(head):,} lines")
    rows = [_row(number, line, separator, is_marked(line)) for number, line in head]
    data = [row for row in rows if is_data(row.cells) and not row.is_comment]
    # word2vec's format begins with its two sides.
    first = data[0].cells
    if len(first) == 2 < count and first[1] == str(count - 1) and not is_number(data[-1].cells[0]):
        data = data[1:]
    firsts = _firsts(data[1:] or data)
    texts = sum(not is_value(cell) and not _FORMATTED.fullmatch(cell) for cell in firsts)
    has_labels = count > 1 and 2 * texts > len(firsts)
    if has_labels:
        # A label may begin with #.
        for index, row in enumerate(rows[: rows.index(data[0])]):
            whole = _row(row.number, row.line, separator, False)
            if (
                row.is_comment
                and len(whole.cells) == count
                and 2 * sum(map(is_value, whole.cells)) >= count - 1
            ):
                rows[index] = whole
                data = sorted([whole, *data])
    filled = count  # without the empty cells after a separator that ends each line
    while filled > 1 and not any(any(row.cells[filled - 1 :]) for row in data):
        filled -= 1

    above = rows[: rows.index(data[0])]
    has_one_name = [len(row.cells) for row in above if not row.is_comment][-1:] == [1]
    if has_one_name and (separator, count) == (",", 2) and all(_are_integers(row.cells) for row in data):
        raise InputError(f"{name} could be two columns, or one with decimal commas: {ADVICE}")
    headers = [row for row in above if _could_be_header(row, data, range(filled, count + 1), has_labels)]
    header = max(headers, key=lambda row: (not row.is_comment, row.number), default=None)
    while len(data) > 1 and _is_header_of_numbers(name, header, data, has_labels):
        header, *data = data
    end = (header or data[0]).number
    if titles := [row.number for row in rows if row.number < end and not row.is_comment]:
        log.warning(
            "%s: the %d lines of text before line %d are passed over", name, len(titles), titles[-1] + 1
        )

    names = None
    if header:
        # R writes no name for the labels.
        names = header.cells if len(header.cells) >= filled else ["", *header.cells]
        filled = max([filled, *(index + 1 for index, cell in enumerate(names[:count]) if cell)])
    has_labels = filled > 1 and _takes_labels(name, header, names, data, has_labels)
    skip = 1 if has_labels else 0
    decimal = _decimal(name, separator, [cell for row in data for cell in row.cells[skip:SAMPLED_CELLS]])
    # A row that has too few numbers to be known as one is still read, or refused, if it follows a header.
    start = next(row.number for row in rows if row.number > end and not row.is_comment) if header else end
    before = max((row.number for row in rows if row.number < start), default=0)
    return Layout(separator, decimal, before + 1, has_labels, filled - skip, names and names[skip:filled])


def _could_be_header(row: _Row, data: list[_Row], lengths: range, has_labels: bool) -> bool:
    """As opposed to a title, which a spreadsheet pads with empty cells."""
    cells, firsts = row.cells, _firsts(data)
    if 2 * sum(map(bool, cells[1:] or cells)) < len(cells) - 1:
        return False
    could_be_labels = (
        has_labels or _are_firsts_quoted(data) or (_are_integers(firsts) and _are_distinct(firsts))
    )
    if len(cells) == lengths.start - 1:
        # A remark may have as many words by chance, and would cost the table its first column.
        return could_be_labels and not row.is_comment
    return len(cells) in lengths and (could_be_labels or bool(cells[0]) or not row.is_comment)


def _takes_labels(
    name: str, header: _Row | None, names: list[str] | None, data: list[_Row], is_text: bool
) -> bool:
    """Whether the first column names the rows. There is a notice wherever it could be values instead."""
    firsts = _firsts(data)
    if is_text:
        is_sure = _are_distinct(firsts) and not all(map(_WITH_UNIT.fullmatch, firsts))
    elif header and names and (not names[0] or IDENTIFIER.fullmatch(names[0])):
        has_corner = not header.cells[0] and not header.is_comment
        is_sure = not names[0] and (has_corner or _are_firsts_quoted(data))
    else:
        return False
    if not is_sure:
        column = f"column {quoted(names[0])}" if names and names[0] else "first column"
        log.warning("%s: the %s is taken as the labels of the rows", name, column)
    return True


def _is_header_of_numbers(name: str, header: _Row | None, data: list[_Row], has_labels: bool) -> bool:
    """Whether the first row of numbers names the columns, as years or pandas's 0, 1, 2 do."""
    row, *below = data
    (corner, *others), firsts = row.cells, _firsts(below)
    has_corner = not corner and all(firsts)
    if header:
        # pandas writes a row for each level of the columns.
        if has_corner and (has_labels or not header.cells[0]):
            return True
        # Repeated names suggest a further level, which no empty corner gives away here.
        if header.cells[0] and not _are_distinct(header.cells):
            log.warning("%s: line %d could name the columns, and is read as numbers", name, row.number)
        return False
    # A decimal comma is quoted for its own sake.
    is_quoted = row.line.endswith('"') and is_number(row.cells[-1]) and "," not in row.cells[-1]
    if is_quoted and not any(each.line.endswith('"') for each in below):
        return True
    is_short = len(row.cells) == len(below[0].cells) - 1
    if has_labels and (not corner or is_short or IDENTIFIER.fullmatch(corner.lstrip("#"))):
        return True
    # Blanks as separators hide the empty corner that pandas writes.
    if counts_up(firsts) and (not corner or (is_short and counts_up(row.cells))):
        return True
    if has_corner:
        log.warning("%s: line %d, which begins with an empty cell, is taken as a header", name, row.number)
        return True
    is_named = not is_value(corner) and not _FORMATTED.fullmatch(corner)
    cells = others if is_named or has_labels or not corner else row.cells
    if not cells or not all(map(is_number, cells)) or not _are_distinct(cells):
        return False
    if is_named and not has_labels:
        return len(cells) > 1 and _are_integers(cells) and sorted(cells, key=float) == cells
    values = [cell for each in below for cell in each.cells[-len(cells) :][:SAMPLED_CELLS] if is_number(cell)]
    return _stands_out(name, row.number, cells, values, len(below), has_labels)


@np.errstate(all="ignore")
def _stands_out(
    name: str, line: int, cells: list[str], values: list[str], height: int, has_labels: bool
) -> bool:
    """Whether distinct numbers are so unlike the `values` below that they are names. Doubt gets a notice."""
    own, others = (np.array([float(cell.replace(",", ".")) for cell in each]) for each in (cells, values))
    steps, are_whole, is_counting = np.diff(own), _are_integers(cells), counts_up(cells)
    fractions = sum(not _INTEGER.fullmatch(cell) for cell in values)
    is_rising = all(steps > 0)
    is_scale = (len(cells) > 2 and np.allclose(steps, steps[0], atol=0)) or (
        len(cells) >= _RARELY_SORTED and (is_rising or all(steps < 0))
    )
    is_other_type = are_whole and 2 * fractions > len(values)
    is_apart = height > 2 and bool(values) and all(abs(own - np.median(others)) > 2 * np.ptp(others))
    is_unlike = (is_other_type and (is_rising or has_labels)) or (has_labels and is_scale and is_apart)
    if (is_counting and len(cells) > 1 and fractions) or (is_unlike and height > 2 and len(cells) > 2):
        log.warning("%s: line %d, unlike those below it, is taken as the names of the columns", name, line)
        return True
    if is_counting and len(cells) > 3:
        raise InputError(
            f"{name} begins with 0, 1, 2, …, which could be numbers or the columns' names: {ADVICE}"
        )
    if is_counting or is_scale or is_other_type or is_apart or (has_labels and are_whole):
        log.warning("%s: line %d could name the columns, and is read as numbers", name, line)
    return False


def _decimal(name: str, separator: str, cells: list[str]) -> str:
    mark = "," if any("," in cell and is_number(cell) for cell in cells) else "."
    marked = [cell for cell in cells if mark in cell]
    is_usual = (mark == ",") == (separator == ";")
    could_group = marked and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", cell) for cell in marked)
    if could_group and not is_usual and (mark == "," or len(marked) < len(cells)):
        raise InputError(
            f"{name} has numbers such as {quoted(marked[0])}, "
            f"whose mark could be decimal or for thousands: {ADVICE}"
        )
    return mark
