"""Find a text table's header, its first row and the kinds of its columns, from the file's first lines.

From the top, a file may have titles and comments, a header that names the columns, and the rows. The
"corner" is a header's first cell, above the row labels: pandas leaves it empty, and R leaves it out.
"""

import re
from collections.abc import Iterable
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.formats import text_cells
from blockmm.formats.columns import IDENTIFIER, Column, Kind
from blockmm.formats.request import Request
from blockmm.formats.text_cells import COMMENT, MISSING, NUMBER, Line, has_value, is_text, is_value

PANDAS_ADVICE = "read it with pandas.read_csv, and pass the frame"
_INTEGER = re.compile(r"[+-]?\d{1,309}", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SAMPLED_CELLS = 200  # a guess about a row looks only at so many of its cells


class _Row(NamedTuple):
    number: int  # of the line, from 1
    line: str
    cells: list[str]


def counts_up(cells: Iterable[str | None]) -> bool:
    """Tell whether the cells are 0, 1, 2 and so on, as pandas numbers an axis that has no labels."""
    return all(cell == str(number) for number, cell in enumerate(cells))


def _are_integers(cells: Iterable[str]) -> bool:
    return all(map(_INTEGER.fullmatch, cells))


def _is_mostly_text(cells: tuple[str, ...]) -> bool:
    texts = sum(map(is_text, filterfalse(NUMBER.fullmatch, cells)))
    return texts > 0 and 2 * texts > sum(cell not in MISSING for cell in cells)


def _is_filled(row: _Row) -> bool:
    """Tell a header or a row from a title, which a spreadsheet pads with empty cells."""
    return 2 * sum(map(bool, row.cells[1:])) >= len(row.cells) - 1


def _has_empty_corner(rows: list[_Row]) -> bool:
    return len(rows) > 1 and not rows[0].cells[0] and all(row.cells[0] for row in rows[1:])


@np.errstate(all="ignore")
def _signs_of_names(cells: list[str], others: list[str], rows_below: int, has_labels: bool) -> int:
    """Rate a first row's numbers against the `others` below: 2 if they are names, 1 if they may be, or 0."""
    if not cells or len(set(cells)) < len(cells):
        return 0
    if counts_up(cells):
        return 2 if len(cells) > 3 or (len(cells) > 1 and not _are_integers(others)) else 1
    own, rest = (np.array([float(cell.replace(",", ".")) for cell in each]) for each in (cells, others))
    steps = np.diff(own)
    is_even = len(cells) > 2 and np.allclose(steps, steps[0], atol=0)
    is_scale = is_even or (len(cells) > 5 and (all(steps > 0) or all(steps < 0)))
    fractions = sum(not _INTEGER.fullmatch(cell) for cell in others)
    is_other_type = _are_integers(cells) and 2 * fractions > len(others)
    is_far = rows_below > 2 and bool(others) and all(abs(own - np.median(rest)) > 2 * np.ptp(rest))
    has_two_signs = (is_other_type and (has_labels or all(steps > 0))) or (has_labels and is_scale and is_far)
    if has_two_signs and rows_below > 2 and len(cells) > 2:
        return 2
    return int(is_scale or is_other_type or is_far or (has_labels and _are_integers(cells)))


class Layout:
    """What `head`, its first lines that are not blank, tells about a table. A given header is the first."""

    def __init__(self, name: str, head: list[Line], request: Request) -> None:
        self._name = name
        self.separator, count = text_cells.find_grid(head)
        lines = [self._split(number, line) for number, line in head]
        whole = [row for row in lines if len(row.cells) >= count and not any(row.cells[count:])]
        sample = [row.cells for row in whole if not COMMENT.match(row.line) and has_value(row.cells)]
        by_column = enumerate(zip(*(sample[1:] or sample), strict=False))  # The first may be a header.
        self._texts = {position for position, cells in by_column if _is_mostly_text(cells)}
        self.rows = [row for row in whole if self._is_data(row)]
        if not self.rows and len(lines) > 1:
            raise InputError(f"{name} is text, but has no table of numbers near its start: give header=")
        # Separators at the end of every line give empty cells that are no part of the table.
        self._cell_count = self._width = count
        while self.rows and not any(row.cells[self._width - 1] for row in self.rows):
            self._width -= 1
        # word2vec's format begins with the numbers of rows and of columns, and its labels may be numbers.
        is_word2vec = count > 2 and re.fullmatch(rf"\d+ {self._width - 1}", lines[0].line) is not None

        self.header = None if request.header is False else self._without_mark(lines[0])
        if request.header is None and self.rows:
            self.header = self._guess_header(lines[1:] if is_word2vec else lines)
        # A first row that lacks some cells is not taken for a title, but refused when it is parsed.
        possible_rows = whole if is_word2vec or request.header is False else lines
        start = (self.header or next(filter(self._is_data, possible_rows), lines[0])).number
        above = [row for row in lines if row.number < start]
        if not all(row.line.startswith("#") for row in above):
            log.warning(
                "%s: the text above line %d is skipped; if the table starts elsewhere, give header=",
                name,
                start,
            )
        self.last_line_above = start if self.header else max((row.number for row in above), default=0)
        self.rows = [row for row in self.rows if row.number > self.last_line_above]
        if not self.header and self._width < count:
            log.warning("%s: the empty cells that end each row are ignored", name)
        self.columns = self._describe_columns(is_word2vec)
        self.has_empty_corner = not self.header and _has_empty_corner(self.rows)

    def _split(self, number: int, line: str) -> _Row:
        cells = text_cells.split(line, self.separator) or [""]
        return _Row(number, line.strip(" "), list(map(str.strip, cells)))

    def _without_mark(self, row: _Row) -> _Row:
        """Drop the # from a comment's cells, since NumPy writes its header as a comment."""
        return row._replace(cells=self._split(row.number, row.line.lstrip("# ")).cells)

    def _is_data(self, row: _Row) -> bool:
        """Tell whether a line is a row: most of its cells are values, outside the columns of text."""
        if COMMENT.match(row.line) and not (0 in self._texts and row.line.startswith("#")):
            return False
        cells = [cell for at, cell in enumerate(row.cells[:_SAMPLED_CELLS]) if cell and at not in self._texts]
        values = sum(1 for cell in cells if is_value(cell) or text_cells.SPREADSHEET_ERROR.match(cell))
        return 2 * values >= len(cells) + bool(self._texts) if cells else has_value(row.cells)

    def _has_quoted_labels(self) -> bool:
        return bool(self.rows) and all(row.line[0] == '"' != row.line[-1] for row in self.rows)

    def _guess_header(self, lines: list[_Row]) -> _Row | None:
        """Return the last line above the rows that could name the columns, or else a first row that does."""
        first = next(filter(_is_filled, self.rows), self.rows[0])
        below = [row for row in self.rows if row.number > first.number]
        above = [row for row in lines if row.number < first.number]
        has_one_name = above and len(above[-1].cells) == 1 and not COMMENT.match(above[-1].line)
        if has_one_name and all(re.fullmatch(r"-?\d+,\d+", row.line) for row in self.rows):
            raise InputError(f"{self._name} may have decimal commas: {PANDAS_ADVICE}, or give header=False")
        candidates = list(filter(self._could_be_header, above))
        if not candidates:
            return first if self._is_header_of_numbers(first, below) else None
        header = max(candidates, key=lambda row: (not COMMENT.match(row.line), row.number))
        # pandas writes a header for each level of the columns.
        if _has_empty_corner([first, *below]) and (0 in self._texts or not header.cells[0]):
            return first
        if header.cells[0] and len(set(header.cells[: self._width])) < len(header.cells[: self._width]):
            self._notify_of_doubt(first, is_header=False)  # Repeated names suggest a further level.
        return self._without_mark(header)

    def _could_be_header(self, row: _Row) -> bool:
        """Tell whether a line has a name for each column, or for each but one that could hold labels."""
        cells = self._without_mark(row).cells
        if not _is_filled(row) or any(cells[self._cell_count :]) or len(cells) < self._width - 1:
            return False
        first_column = [each.cells[0] for each in self.rows]
        has_labels = 0 in self._texts or self._has_quoted_labels() or counts_up(first_column)
        has_integers = _are_integers(first_column) and len(set(first_column)) == len(first_column)
        if len(cells) < self._width:
            return not COMMENT.match(row.line) and (has_labels or (has_integers and not self._is_data(row)))
        return not self._is_data(row) and (has_labels or has_integers or not row.line.startswith("#\t"))

    def _is_header_of_numbers(self, row: _Row, below: list[_Row]) -> bool:
        """Decide whether the first row names the columns, as years or 0, 1, 2 may. Doubt gets a notice."""
        corner = row.cells[0]
        if not below:
            return not corner and counts_up(row.cells[1:])
        # Its form may give it away: it alone has numbers in quotes, or its corner is that of labels.
        has_labels = 0 in self._texts
        first_column = [each.cells[0] for each in below]
        is_quoted = re.search(r'"[-\d.]+"$', row.line) and not any(each.line.endswith('"') for each in below)
        is_above_labels = has_labels and (not corner or IDENTIFIER.fullmatch(corner.lstrip("#")))
        if is_quoted or is_above_labels or (not corner and counts_up(first_column)):
            return True

        positions = [at for at in range(min(self._width, _SAMPLED_CELLS)) if at not in self._texts]
        cells = [row.cells[at] for at in positions if NUMBER.fullmatch(row.cells[at])]
        others = [each.cells[at] for each in below for at in positions if NUMBER.fullmatch(row.cells[at])]
        signs = _signs_of_names(cells, list(filter(NUMBER.fullmatch, others)), len(below), has_labels)
        is_header = signs > 1
        if _has_empty_corner([row, *below]) or (is_text(corner) and not has_labels):
            is_header = signs > 0 or _are_integers(cells) or _are_integers(first_column)
        elif not signs:
            return False
        self._notify_of_doubt(row, is_header)
        return is_header

    def _notify_of_doubt(self, row: _Row, is_header: bool) -> None:
        taken = "is taken as the names of the columns; if it is a row, give header=False"
        kept = f"could name the columns, and is read as numbers; if it does, give header={row.number - 1}"
        log.warning("%s: line %d %s", self._name, row.number, taken if is_header else kept)

    def _names(self, cells: list[str]) -> list[str]:
        """Return a name for each column from the header's cells. One with a name may be empty at first."""
        if len(cells) < self._width - 1 or any(cells[self._cell_count :]):
            raise InputError(
                f"{self._name} does not have a name for each column in the line given as header="
            )
        names = [*cells[: self._width], *filter(None, cells[self._width :])]
        return names if len(names) >= self._width else ["", *names]

    def _describe_columns(self, is_word2vec: bool) -> list[Column]:
        columns = []
        names = self._names(self.header.cells) if self.header else [None] * self._width
        for position, name in enumerate(names):
            sample = [None if row.cells[position] in MISSING else row.cells[position] for row in self.rows]
            kind = Kind.INTEGER if _are_integers(filter(None, sample)) else Kind.FLOAT
            columns.append(Column(name, Kind.TEXT if position in self._texts else kind, sample.copy))
        is_index = is_word2vec or bool(self.header and not self.header.cells[0])
        columns[0] = columns[0]._replace(is_index=is_index, is_quoted=self._has_quoted_labels())
        return columns

    def has_decimal_commas(self, data: list[int]) -> bool:
        """Tell the decimal mark of the columns `data`. Refuse one that could as well separate thousands."""
        cells = [row.cells[position] for row in self.rows for position in data[:_SAMPLED_CELLS]]
        mark = "," if any("," in cell and NUMBER.fullmatch(cell) for cell in cells) else "."
        marked = [cell for cell in cells if mark in cell]
        # Decimal commas are usual between semicolons. Points are usual elsewhere, or if every cell has one.
        is_usual = (mark == ",") == (self.separator == ";") or (mark == "." and marked == cells)
        if marked and not is_usual and all(map(_THOUSANDS.fullmatch, marked)):
            raise InputError(f"{self._name} may mark thousands in {quoted(marked[0])}: {PANDAS_ADVICE}")
        return mark == ","
