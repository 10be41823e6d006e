"""Read delimited text as lines, split those into cells, and tell what a cell holds."""

import csv
import io
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import IO

COMPRESSIONS = {
    b"\x1f\x8b\x08": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}
MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "nan", "NaN", "-nan", "NAN"}
# A number has a decimal point or a decimal comma. The largest float64 has 309 digits.
NUMBER = re.compile(r"(?i)\s*[+-]?((\d{1,309}([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf(inity)?)\s*", re.ASCII)
SPREADSHEET_ERROR = re.compile(r"#(N/?[A-Z]\b|[^\sa-z,;|]+[!?])")  # such as #DIV/0!, in any language
# Numbers in a form that is not read, such as TRUE, 5%, $52,300.50, (12), or a list or its end.
_FORMATTED = re.compile(
    r"(?i)true|false|[-+\u2212(<>$€£¥\s]*(\d{1,3}([,.'\u2019\s]\d{3})+|\d+|(?=[.,]\d))([.,]\d*)?"
    r'(e[-+\u2212]?\d+)?[-%‰$€£¥)\]"\s]*|\[\s*([-+\d.e]+[,\s]+){2}[-+\d.e,\s]*\]'
)
COMMENT = re.compile(rf"(?!{SPREADSHEET_ERROR.pattern})#|!([Ss]eries|Sample)_")  # GEO's begin with "!"
BLANK = re.compile(r'[\s,;|"]*')  # a line with nothing in any cell
_MAX_LINE_LENGTH = 500_000_000

Line = tuple[int, str]  # a line's number, counted from 1, and its text


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, through a decompressor if it needs one."""
    from fsspec.compression import compr

    with path.open("rb") as file:
        names = (name for magic, name in COMPRESSIONS.items() if file.peek(8).startswith(magic))
        with compr[next(names, None)](file, mode="rb") as binary:
            yield binary


def read_lines(path: Path, encoding: str) -> Generator[Line, None, None]:
    r"""Yield a file's lines, less any byte order mark. A byte that the encoding lacks becomes, say, \xfc."""
    with open_decompressed(path) as binary, io.TextIOWrapper(binary, encoding, "backslashreplace") as text:
        lines = iter(partial(text.readline, _MAX_LINE_LENGTH), "")
        yield from enumerate((line.strip("\ufeff\n") for line in lines), start=1)


def _split_quoted(line: str, separator: str) -> list[str] | None:
    """Split a line by the rules of CSV, or return None if it leaves a quote open."""
    text = line.strip() if separator == " " else line
    # An open quote makes the reader go on into the empty second line.
    reader = csv.reader([text, ""], delimiter=separator, skipinitialspace=separator != "\t")
    with suppress(csv.Error):
        cells = next(reader)
        return cells if reader.line_num == 1 else None
    return None


def split(line: str, separator: str, max_splits: int = -1) -> list[str]:
    """Split a line into cells. A space stands for any run of blanks, and an unclosed quote is a character."""
    cells = _split_quoted(line, separator) if '"' in line else None
    return cells or line.split(None if separator == " " else separator, max_splits)


def is_value(cell: str) -> bool:
    """Tell whether a cell is a value: a number, or the mark of a missing one."""
    return NUMBER.fullmatch(cell) is not None or cell.strip() in MISSING


def has_value(cells: list[str]) -> bool:
    return any(map(is_value, filter(str.strip, cells)))


def is_text(cell: str) -> bool:
    """Tell whether a cell is neither a value, nor what a spreadsheet shows in place of one."""
    return not (is_value(cell) or _FORMATTED.fullmatch(cell) or SPREADSHEET_ERROR.fullmatch(cell))


def _share_of_values(line: str, separator: str) -> float:
    """Return the share of values among a line's first cells, apart from blank ones and a possible label."""
    cells = [cell for cell in split(line, separator, 200)[1:200] if cell.strip()]
    return sum(map(is_value, cells)) / max(1, len(cells))


def find_grid(head: list[Line]) -> tuple[str, int]:
    """Guess the separator from a file's first lines, and count the cells of a usual row."""
    lines = [line for _, line in head if not COMMENT.match(line)] or [head[-1][1]]
    sample = lines[len(lines) // 2 :][-20:]  # Titles and headers come first.
    shares = {each: median(_share_of_values(line, each) for line in sample) for each in "\t;,| "}
    counts = {each: median(sum(map(is_value, split(line, each, 200))) for line in sample) for each in shares}
    # Tabs and semicolons are rare inside cells, so they win if they give any values. Otherwise the most do.
    separator = next(filter(shares.get, "\t;"), max(",| ", key=lambda each: (counts[each], shares[each])))
    if not shares[separator]:  # as in a lone header or a single column
        separator = next((each for each in "\t;," if each in sample[-1]), "\t")
    rows = (split(line, separator) for line in reversed(lines))  # The later rows win a tie.
    lengths = Counter(len(row) for row in rows if has_value(row))
    return separator, max(lengths, key=lengths.__getitem__, default=len(split(lines[-1], separator)))


def join_quoted(lines: Iterable[Line], separator: str, cell_count: int) -> Iterator[Line]:
    """Join the lines over which a quoted cell runs. A stray quote is given up at the next whole row."""
    pending: list[Line] = []  # the lines since a quote was opened
    for number, line in lines:
        has_odd_quotes = line.count('"') % 2 == 1
        if pending and has_odd_quotes:  # This line closes the quote.
            yield pending[0][0], "\n".join([*(text for _, text in pending), line])
            pending = []
        elif pending or (has_odd_quotes and _split_quoted(line, separator) is None):
            pending.append((number, line))
            cells = line.split(None if separator == " " else separator)
            if line.strip() and len(cells) >= cell_count and is_value(cells[-1]):
                yield from pending
                pending = []
        else:
            yield number, line
    yield from pending
