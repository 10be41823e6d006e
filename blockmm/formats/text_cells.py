"""How delimited text falls into rows and cells, and which of them are numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

_SEPARATORS = ("\t", ";", ",", "|", " ")  # the first wins a tie; a space stands for any run of blanks
MISSING = frozenset(
    ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "nan", "NaN", "-nan", "NAN")
)
# The largest float64 has 309 digits.
_NUMBER = re.compile(r"(?i)[+-]?((\d{1,309}([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf(inity)?)", re.ASCII)
_RUN_OF_DIGITS = re.compile(r"\d{21,}")  # longer than any integer type's
SAMPLED_CELLS, SAMPLED_CHARACTERS = 200, 4096  # of a line
HEAD_LINES = 100

Line = tuple[int, str]  # with its number, from 1


def _split_quoted(line: str, separator: str) -> list[str] | None:
    """None if a quote is left open."""
    text = line.strip() if separator == " " else line
    reader = csv.reader([text, ""], delimiter=separator, skipinitialspace=separator != "\t")
    with suppress(csv.Error):
        cells = next(reader)
        if reader.line_num == 1:
            return cells
    return None


def split(line: str, separator: str) -> list[str]:
    """A quote that is never closed is a character like any other."""
    cells = _split_quoted(line, separator) if '"' in line else None
    return cells or line.split(None if separator == " " else separator)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_value(cell: str) -> bool:
    return is_number(cell) or cell.strip() in MISSING


def is_data(row: list[str]) -> bool:
    cells = [cell for cell in row[:SAMPLED_CELLS] if cell.strip()]
    return 2 * sum(map(is_value, cells)) >= len(cells) > 0


def is_marked(line: str) -> bool:
    """As a comment. It may yet be a row whose label begins so."""
    return line.startswith("#") and not line.startswith("#N/A")


def _share_of_numbers(rows: list[list[str]]) -> float:
    cells = [cell for row in rows for cell in row[1:SAMPLED_CELLS] or [row[0] + "?"] if cell.strip()]
    return sum(map(is_value, cells)) / max(1, len(cells))


def find_grid(head: list[str]) -> tuple[str, int]:
    """The separator, and the usual number of cells in a row of numbers: 0 if there is no such row."""
    plain = [line for line in head if not is_marked(line)]
    lines = plain[len(plain) // 2 :][-20:] or head[-1:]
    shares = {each: _share_of_numbers([split(line, each) for line in lines]) for each in _SEPARATORS}
    separator = max(shares, key=shares.__getitem__)
    if not shares[separator]:
        separator = next((each for each in _SEPARATORS[:3] if each in lines[-1]), "\t")
    counts = Counter(len(row) for line in reversed(plain) if is_data(row := split(line, separator)))
    return separator, max(counts, key=counts.__getitem__, default=0)


def join_quoted(lines: Iterable[Line], separator: str, count: int) -> Iterator[Line]:
    """A quoted cell may hold line breaks, but a stray quote must not swallow rows of `count` cells."""

    def is_row(line: str) -> bool:
        cells = line.split(None if separator == " " else separator)
        return len(cells) >= max(count, 1) and is_value(cells[-1]) and bool(line.strip())

    held: list[Line] = []  # since a quote was opened
    for number, line in lines:
        is_odd = line.count('"') % 2 == 1
        if held and is_odd:
            yield held[0][0], "\n".join([*(text for _, text in held), line])
            held = []
        elif held or (is_odd and _split_quoted(line, separator) is None):
            held.append((number, line))
            if is_row(line):
                yield from held
                held = []
        else:
            yield number, line
    yield from held


def is_table(start: bytes) -> bool:
    """Whether a file that begins so is delimited text, as opposed to values that happen to be printable."""
    lines = [line[0] for line in islice(re.finditer(rb"\S[^\r\n]*", start), HEAD_LINES)]
    for mark in (b"\t", b";", b","):
        counts = Counter(line.count(mark) for line in lines)
        if any(count > 0 and 2 * often > len(lines) > 1 for count, often in counts.items()):
            return True
    texts = [line[:SAMPLED_CHARACTERS].decode("latin-1") for line in lines]
    if not (texts := [text for text in texts if not _RUN_OF_DIGITS.fullmatch(text)]):
        return False
    separator, count = find_grid(texts)
    if not re.search(rb"[\r\n]", start):
        # A lone line is little to go by, so it may hold nothing but a label and numbers.
        return count > 1 and all(map(is_value, split(texts[0], separator)[1:100]))
    rows = [split(text, separator) for text in texts if not is_marked(text)]
    return 2 * sum(map(is_data, rows[len(rows) // 2 :])) >= len(rows) - len(rows) // 2
