"""How a table is laid out in delimited text, from its first lines. What could be read two ways is refused."""

import csv
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from blockmm.errors import InputError, log, quoted
from blockmm.labels import IDENTIFIER

_SEPARATORS = ("\t", ";", ",", "|", " ")  # the first wins a tie; a space stands for any run of blanks
MISSING = frozenset(
    ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "nan", "NaN", "-nan", "NAN")
)
_NUMBER = re.compile(r"(?i)[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf(inity)?)", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
_SAMPLED_CELLS = 200  # of a line
ADVICE = "read it with pandas.read_csv, and pass the frame"


def split(line: str, separator: str) -> list[str]:
    if '"' in line:
        text = line.strip() if separator == " " else line
        return next(csv.reader([text], delimiter=separator, skipinitialspace=separator != "\t"))
    return line.split(None if separator == " " else separator)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _counts(cells: list[str]) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells))


class Layout(NamedTuple):
    separator: str
    decimal: str
    first_line: int  # of numbers, counted from 1
    has_labels: bool
    width: int  # in numbers
    names: list[str] | None

    def cells(self, line: str) -> list[str]:
        """Without the empty ones that follow a separator at the end of the line."""
        cells, count = split(line, self.separator), self.width + (1 if self.has_labels else 0)
        return cells[:count] if len(cells) > count and not "".join(cells[count:]).strip() else cells

    def is_comment(self, line: str) -> bool:
        return (
            line.startswith("#")
            and not line.startswith("#N/A")
            and not (self.has_labels and len(self.cells(line)) == self.width + 1)
        )


def _share_of_numbers(rows: list[list[str]]) -> float:
    cells = [cell for row in rows for cell in row[1:_SAMPLED_CELLS] or [row[0] + "?"] if cell.strip()]
    return sum(is_number(cell) or cell.strip() in MISSING for cell in cells) / max(1, len(cells))


def _separator(lines: list[str]) -> str:
    shares = {each: _share_of_numbers([split(line, each) for line in lines]) for each in _SEPARATORS}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] else next((each for each in _SEPARATORS[:3] if each in lines[-1]), "\t")


def _is_data(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row[:_SAMPLED_CELLS]]
    numbers = sum(is_number(cell) or (cell in MISSING and cell != "") for cell in cells)
    return numbers > 0 and 2 * numbers >= sum(map(bool, cells))


def find_layout(name: str, head: list[tuple[int, str]]) -> Layout:
    """`head` has the first lines that are not blank, with their numbers."""
    plain = [line for _, line in head if not line.startswith("#")]
    separator = _separator(plain[len(plain) // 2 :][-20:] or [head[-1][1]])
    rows = [
        (
            number,
            split(line.lstrip("# "), separator) if line[0] == "#" else split(line, separator),
            line[0] == "#",
        )
        for number, line in head
    ]
    data = [row for _, row, is_comment in rows if _is_data(row) and not is_comment]
    if not data:
        raise InputError(f"{name} is text, but no table of numbers is in its first {len(head):,} lines")
    count = Counter(map(len, reversed(data))).most_common(1)[0][0]
    start = next(index for index, (_, row, is_comment) in enumerate(rows) if _is_data(row) and not is_comment)
    # word2vec's format begins with its two sides.
    first = rows[start][1]
    if len(first) == 2 < count and first[1].strip() == str(count - 1) and not is_number(data[-1][0]):
        start, data = start + 1, data[1:]
    below = data[1:] or data
    has_labels = count > 1 and 2 * sum(
        not is_number(row[0]) and row[0].strip() not in MISSING for row in below
    ) > len(below)

    headers = [index for index in range(start) if _could_be_header(rows[index][1], count)]
    header = headers[-1] if headers else None
    if header is None and len(data) > 1 and _is_header_of_numbers(name, rows[start][0], data, has_labels):
        header, data = start, data[1:]
    names = None if header is None else [cell.strip() for cell in rows[header][1]]
    start = start if header is None else header + 1
    if titles := [
        number for number, _, is_comment in rows[: start if header is None else header] if not is_comment
    ]:
        log.warning(
            "%s: the %d lines of text before line %d are passed over", name, len(titles), titles[-1] + 1
        )
    while count > 1 and not any("".join(row[count - 1 :]).strip() for row in [*data, names or []]):
        count -= 1
    if names:
        if (len(names), count, separator) == (1, 2, ",") and not has_labels:
            raise InputError(f"{name} could be two columns, or one with decimal commas: {ADVICE}")
        # R writes no name for the labels.
        names = names[:count] if len(names) >= count else ["", *names]
        if not has_labels and count > 1 and (not names[0] or IDENTIFIER.fullmatch(names[0])):
            has_labels = True
            if names[0]:
                log.warning("%s: the column %s is taken as the labels of the rows", name, quoted(names[0]))
    skip = 1 if has_labels else 0
    decimal = _decimal(name, separator, [cell.strip() for row in data for cell in row[skip:_SAMPLED_CELLS]])
    names = names and names[skip:]
    is_numbered = names is not None and _counts(names)
    return Layout(
        separator, decimal, rows[start][0], has_labels, count - skip, None if is_numbered else names
    )


def _could_be_header(row: list[str], count: int) -> bool:
    """As opposed to a title, which a spreadsheet pads with empty cells."""
    return (
        len(row) in (count - 1, count)
        and 2 * sum(bool(cell.strip()) for cell in row[1:] or row) >= len(row) - 1
    )


def _is_header_of_numbers(name: str, line: int, data: list[list[str]], has_labels: bool) -> bool:
    """Whether a first row of numbers names the columns, as years or pandas's 0, 1, 2 do."""
    (corner, *others), below = [cell.strip() for cell in data[0]], data[1:]
    firsts = [row[0].strip() for row in below]
    if has_labels and (not corner or len(data[0]) == len(below[0]) - 1 or IDENTIFIER.fullmatch(corner)):
        return True
    # Blanks as separators hide the empty corner that pandas writes.
    if _counts(firsts) and (not corner or (len(data[0]) == len(below[0]) - 1 and _counts([corner, *others]))):
        return True
    is_named = bool(corner) and not is_number(corner) and corner not in MISSING
    cells = others if is_named or has_labels or not corner else [corner, *others]
    if (
        len(cells) < 2
        or not all(map(_INTEGER.fullmatch, cells))
        or any(int(a) >= int(b) for a, b in pairwise(cells))
    ):
        return False
    if not has_labels and (is_named or (not corner and all(firsts))):
        return True
    values = [cell.strip() for row in below for cell in row[1:_SAMPLED_CELLS] if is_number(cell)]
    fractions = sum(not _INTEGER.fullmatch(cell) for cell in values)
    is_counting = _counts(cells)
    is_even = len({int(b) - int(a) for a, b in pairwise(cells)}) == 1
    if (is_counting and fractions) or (len(below) > 2 and len(cells) > 2 and 2 * fractions > len(values)):
        log.warning("%s: line %d, of rising whole numbers, is taken as the names of the columns", name, line)
        return True
    if is_counting and len(cells) > 3:
        raise InputError(
            f"{name} begins with 0, 1, 2, …, which could be numbers or the columns' names: {ADVICE}"
        )
    if is_counting or (is_even and len(cells) > 2):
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
