"""Split delimited text into rows and cells, guess its separator, and tell which cells are numbers.

Here a "value" is a cell that holds a number or marks a missing one, and a "data row" is mostly values.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

_SEPARATORS = ("\t", ";", ",", "|", " ")  # the first wins a tie; a space stands for any run of blanks
# The cells that are read as NaN.
MISSING = frozenset(
    ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "nan", "NaN", "-nan", "NAN")
)
# The largest float64 has 309 digits.
_NUMBER = re.compile(r"(?i)[+-]?((\d{1,309}([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf(inity)?)", re.ASCII)
_RUN_OF_DIGITS = re.compile(r"\d{21,}")  # longer than any integer type's
# Guesses look only at the start of a long line, and at the first lines of a file.
SAMPLED_CELLS = 200
SAMPLED_CHARACTERS = 4096
HEAD_LINES = 100

Line = tuple[int, str]  # a line's number, counted from 1, and its text


def _split_quoted(line: str, separator: str) -> list[str] | None:
    """Split a line by the rules of CSV, or return None if it leaves a quote open."""
    text = line.strip() if separator == " " else line
    # An open quote makes the reader go on into the empty second line.
    reader = csv.reader([text, ""], delimiter=separator, skipinitialspace=separator != "\t")
    with suppress(csv.Error):
        cells = next(reader)
        if reader.line_num == 1:
            return cells
    return None


def split(line: str, separator: str) -> list[str]:
    """Split a line into cells. A quote that is never closed counts as an ordinary character."""
    cells = _split_quoted(line, separator) if '"' in line else None
    return cells or line.split(None if separator == " " else separator)


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number, with either a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_value(cell: str) -> bool:
    """Tell whether a cell is a number or marks a missing one."""
    return is_number(cell) or cell.strip() in MISSING


def is_data(row: list[str]) -> bool:
    """Tell whether a row has cells that are not blank, and at least half of those are values."""
    cells = [cell for cell in row[:SAMPLED_CELLS] if cell.strip()]
    return 2 * sum(map(is_value, cells)) >= len(cells) > 0


def has_comment_mark(line: str) -> bool:
    """Tell whether a line begins like a comment. It may yet be a row whose label begins with #."""
    return line.startswith("#") and not line.startswith("#N/A")


def _share_of_values(rows: list[list[str]]) -> float:
    """Score a way of splitting lines by the share of cells that are values, apart from each row's label."""
    cells = []
    for row in rows:
        # A line that was not split at all counts as one cell that is no value.
        cells += [cell for cell in row[1:SAMPLED_CELLS] if cell.strip()] if len(row) > 1 else ["?"]
    return sum(map(is_value, cells)) / max(1, len(cells))


def find_grid(head: list[str]) -> tuple[str, int]:
    """Guess the separator from a file's first lines, and count the cells of a usual data row (0 if none)."""
    uncommented = [line for line in head if not has_comment_mark(line)]
    # Titles and headers come first, so the later lines are the likeliest to be data.
    # The last 20 of them are taken to be enough.
    sample = uncommented[len(uncommented) // 2 :][-20:] or head[-1:]
    shares = {each: _share_of_values([split(line, each) for line in sample]) for each in _SEPARATORS}
    separator = max(shares, key=shares.__getitem__)
    if not shares[separator]:
        # No separator gives values, as in a lone header or a single column.
        separator = next((each for each in ("\t", ";", ",") if each in sample[-1]), "\t")
    # In reverse, so that the later rows win a tie.
    rows = (split(line, separator) for line in reversed(uncommented))
    rows_by_length = Counter(len(row) for row in rows if is_data(row))
    return separator, max(rows_by_length, key=rows_by_length.__getitem__, default=0)


def join_quoted(lines: Iterable[Line], separator: str, cell_count: int) -> Iterator[Line]:
    """Join the lines over which a quoted cell runs.

    A stray quote must not swallow the rows after it. So it is given up as soon as a line looks like a whole
    row of `cell_count` cells.
    """

    def is_whole_row(line: str) -> bool:
        cells = line.split(None if separator == " " else separator)
        return len(cells) >= max(cell_count, 1) and is_value(cells[-1]) and bool(line.strip())

    pending: list[Line] = []  # the lines since a quote was opened
    for number, line in lines:
        has_odd_quotes = line.count('"') % 2 == 1
        if pending and has_odd_quotes:  # this line closes the quote
            first_number = pending[0][0]
            yield first_number, "\n".join([*(text for _, text in pending), line])
            pending = []
        elif pending or (has_odd_quotes and _split_quoted(line, separator) is None):
            pending.append((number, line))
            if is_whole_row(line):
                yield from pending
                pending = []
        else:
            yield number, line
    yield from pending


def is_table(start: bytes) -> bool:
    """Tell whether a file that begins with `start` is delimited text, and not binary that looks printable."""
    lines = [match[0] for match in islice(re.finditer(rb"\S[^\r\n]*", start), HEAD_LINES)]
    if _has_regular_separators(lines):
        return True
    texts = [line[:SAMPLED_CHARACTERS].decode("latin-1") for line in lines]
    # Bytes that all happen to be digits would pass for one huge number, so such lines are no evidence.
    texts = [text for text in texts if not _RUN_OF_DIGITS.fullmatch(text)]
    if not texts:
        return False
    separator, cell_count = find_grid(texts)
    if not re.search(rb"[\r\n]", start):
        # A lone line is little to go by, so it must hold nothing but a label and values.
        return cell_count > 1 and all(map(is_value, split(texts[0], separator)[1:100]))
    rows = [split(text, separator) for text in texts if not has_comment_mark(text)]
    later_rows = rows[len(rows) // 2 :]
    return 2 * sum(map(is_data, later_rows)) >= len(later_rows)


def _has_regular_separators(lines: list[bytes]) -> bool:
    """Tell whether there are several lines, and most have the same number of tabs, semicolons or commas."""
    for separator in (b"\t", b";", b","):
        lines_by_count = Counter(line.count(separator) for line in lines)
        for count, lines_with_count in lines_by_count.items():
            if count > 0 and 2 * lines_with_count > len(lines) > 1:
                return True
    return False
