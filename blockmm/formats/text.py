"""Open CSV and other delimited text, which may be compressed.

Opening a file finds its layout from the first lines and counts its rows. The numbers are parsed only when
they are needed: either once into memory, or as a stream for a caller that scans the whole file.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, compress, islice, product, starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockmm.errors import InputError, log, quoted, storage_errors
from blockmm.formats import archives, text_cells
from blockmm.formats.columns import IDENTIFIER, Kind, sort_columns
from blockmm.formats.files import digest
from blockmm.formats.loaded import LoadedSource
from blockmm.formats.request import Request
from blockmm.formats.text_cells import BLANK, COMMENT, Line, join_quoted, open_decompressed, read_lines, split
from blockmm.formats.text_layout import PANDAS_ADVICE, Layout, counts_up
from blockmm.matrix.capabilities import Sequential
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import scan_by_reading
from blockmm.util.dtypes import FLOAT64, Array, DType, is_exact, native_numeric
from blockmm.util.geometry import Box, cut
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_count

_HEAD_LINES = 100
_BYTES_PER_CELL = 160  # of Python objects, while a cell is being parsed
_AS_NAN = dict.fromkeys(text_cells.MISSING, "nan")
_CELL_WITH_NUMBER = re.compile(rb'(^|[\s,;|"])[-+]?[\d.]{1,25}([\s,;|"eE]|$)')
_TABLE_ENDING = re.compile(r"(?i)\.[ct]sv(\.(gz|bz2|xz|zst|zip))?$")
_ESCAPED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")
# Text that begins so is no table: Matrix Market, a Git LFS pointer, a pickle, JSON or XML.
_OTHER_FORMATS = re.compile(
    rb"%%MatrixMarket|version https|cnumpy|\([dl]p[01]\n"
    rb"""|\s*(\{\s*["']|\[\s*[\[{"\r\n]|[\[(]-?[\d.]+(,|\s|\]\s*$)|<[?!]|<html)"""
)


class _Body(NamedTuple):
    """The lines of a table below its header, and all that is needed to read them."""

    path: Path
    encoding: str
    separator: str
    cell_count: int
    last_line_above: int
    has_decimal_commas: bool
    data: Sequence[int]  # the positions of the columns that make the matrix

    def cells(self, line: str) -> list[str]:
        """Split a line, dropping the empty cells that separators at its end would add."""
        cells = split(line, self.separator)
        return cells if "".join(cells[self.cell_count :]).strip() else cells[: self.cell_count]

    def is_row(self, number: int, line: str) -> bool:
        """Tell whether a line is a row. A label may begin with #, so a comment must have another length."""
        if number <= self.last_line_above or BLANK.fullmatch(line):
            return False
        return not COMMENT.match(line) or (self.data[0] > 0 and len(self.cells(line)) == self.cell_count)

    def lines(self) -> Iterator[Line]:
        return join_quoted(read_lines(self.path, self.encoding), self.separator, self.cell_count)

    def rows(self) -> Generator[Line, None, None]:
        return (line for line in self.lines() if self.is_row(*line))

    def labels(self, position: int, height: int) -> Iterator[list[str]]:
        """Yield the cells of one column a few thousand at a time, since there may be many millions."""
        with storage_errors(f"read {quoted(self.path)}"), closing(self.rows()) as rows:
            for band in cut(range(height), 4096):
                starts = (split(line, self.separator, position + 1) for _, line in islice(rows, len(band)))
                yield ["".join(cells[position : position + 1]).strip() for cells in starts]


class TextSource(LoadedSource, Sequential):
    """The numbers in some columns of a text table. Reading any part loads them all, but a scan streams."""

    remedy = "give an out path, or store it once with `blockmm convert`"

    def __init__(self, name: str, body: _Body, key: str, height: int, dtype: DType) -> None:
        super().__init__(body.path, key, name, (height, len(body.data)), dtype)
        self._body = body

    def _decode(self, into: Array) -> None:
        for box, values in self._parse_bands(self.nbytes):
            into.reshape(self.shape)[box.slices] = values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield a box in parts. All of a file that is not loaded is streamed, and anything else is loaded."""
        if self._array is not None or box not in (None, Box.of(self.shape)):
            yield from scan_by_reading(self, entries, box)
            return
        with storage_errors(f"read {self.name}"):
            yield from self._parse_bands(entries * self.dtype.itemsize)
            self._require_unchanged()

    def _parse_bands(self, scratch_bytes: int) -> Iterator[tuple[Box, Array]]:
        """Parse the whole file in bands of rows, each of which takes about `scratch_bytes` to parse."""
        height, width = self.shape
        cells_at_once = min(65_536, max(1024, scratch_bytes // _BYTES_PER_CELL))
        missing = underflows = 0
        with closing(self._body.rows()) as rows:
            for band in cut(range(height), max(1, cells_at_once // width)):
                cells = list(chain.from_iterable(starmap(self._data_cells, islice(rows, len(band)))))
                try:
                    values = self._parse(cells)
                except (ValueError, OverflowError):
                    self._refuse_bad_cell(band, cells)
                    raise
                missing += int(np.count_nonzero(values != values))
                underflows += _has_nonzero(cells, values == 0)
                yield Box(band, range(width)), values.reshape(len(band), width)
        if missing:
            count = format_count(missing, "empty or missing cell")
            log.warning("%s has %s, which will be read as NaN", self.name, count)
        if underflows:
            log.warning("%s has numbers too small for %s, which are read as 0", self.name, self.dtype)

    def _data_cells(self, number: int, line: str) -> list[str]:
        """Return a row's cells of data, after checking its length."""
        cells = self._body.cells(line)
        if len(cells) != self._body.cell_count:
            raise InputError(
                f"{self.name} has {len(cells):,} cells in line {number:,}, where the others have "
                f"{self._body.cell_count:,}: correct or remove it, or if it is a title, give header="
            )
        return [cells[position].strip() for position in self._body.data]

    def _parse(self, cells: list[str]) -> Array:
        """Convert cells to this source's type, or raise `ValueError`, or `OverflowError` with the remedy.

        `pandas.read_csv` is not used, since it is slow on wide tables, and drops digits before pandas 3.1.
        """
        text = "".join(cells)
        # Python's float() would also accept other scripts' digits, and underscores.
        if not text.isascii() or "_" in text or ("." if self._body.has_decimal_commas else ",") in text:
            raise ValueError
        if "," in text:
            cells = [cell.replace(",", ".") for cell in cells]
        values = np.fromiter(map(float, map(_AS_NAN.get, cells, cells)), FLOAT64, len(cells))
        with np.errstate(all="ignore"):
            stored = values.astype(self.dtype)
        if is_exact(self.dtype) and self.dtype.itemsize == 8 and (abs(values) >= 2**53).any():
            raise OverflowError(f"is past the 2**53 up to which text is read exactly: {PANDAS_ADVICE}")
        if (stored != values).any() if is_exact(self.dtype) else _has_nonzero(cells, ~np.isfinite(stored)):
            raise OverflowError(f"is not a valid {self.dtype}: correct it, or give a dtype= that holds it")
        return stored

    def _refuse_bad_cell(self, band: range, cells: list[str]) -> None:
        """Go through the cells of a band that could not be parsed, to say which one is at fault and why."""
        for (row, position), cell in zip(product(band, self._body.data), cells, strict=False):
            try:
                self._parse([cell])
            except (ValueError, OverflowError) as error:
                number, _ = next(islice(self._body.rows(), row, None))
                remedy = f"is not a number: correct it, or for a name give row_labels={position} or header="
                raise InputError(
                    f"{self.name} has {quoted(cell[:40])} in row {number:,}, column {position + 1:,}, "
                    f"which {error if isinstance(error, OverflowError) else remedy}"
                ) from None


def _has_nonzero(cells: list[str], mask: Array) -> bool:
    """Tell whether any of the cells under `mask` has a digit other than 0 before its exponent."""
    return any(re.match(r"[^eE]*[1-9]", cell) for cell in set(compress(cells, mask.tolist())))


def holds_table(path: Path) -> bool:
    """Look more closely than `recognizes` does, for a file that might also be headerless binary."""
    with open_decompressed(path) as file:
        start = file.read(1 << 25)  # enough to see past a header of a million names
    if not re.search(rb"[\r\n]", start):  # A lone line must hold nothing but a label and numbers.
        return re.fullmatch(rb"[^\s,;|]*[\s,;|][-+.\deE\s,;|]*", start[:1024]) is not None
    lines = re.split(rb"[\r\n]+", start.strip(), maxsplit=_HEAD_LINES)
    return 2 * sum(1 for line in lines if _CELL_WITH_NUMBER.search(line[:1024])) >= len(lines)


def is_text_with_digits(head: bytes) -> bool:
    """Tell whether bytes include a digit, and no control character other than white space."""
    return not re.search(rb"[\x00-\x08\x0e-\x1f]", head) and re.search(rb"[0-9]", head) is not None


def line_with_stray_nul(path: Path, head: bytes) -> int | None:
    """Return the number of the first line with a NUL, if the file is named as a table and is otherwise text.

    UTF-16 and small binary integers are at least half NULs, and are no such case.
    """
    nuls = head.count(b"\0")
    is_mostly_text = 4 * nuls < len(head) and is_text_with_digits(head.replace(b"\0", b""))
    if nuls and is_mostly_text and _TABLE_ENDING.search(path.name):
        return len(head[: head.index(b"\0") + 1].splitlines())
    return None


def recognizes(path: Path, head: bytes) -> bool:
    """Tell whether the file, once decompressed, begins like a text table."""
    if head.startswith(tuple(text_cells.COMPRESSIONS)):
        if len(archives.member_names(path, head)) > 1:
            return False
        try:
            with open_decompressed(path) as file:
                head = file.read(16_384)
        except Exception:
            return False
    is_text = b"\0" not in head if _TABLE_ENDING.search(path.name) else is_text_with_digits(head)
    return is_text and bool(head.strip()) and not _OTHER_FORMATS.match(head)


def _read_head(name: str, lines: Iterable[Line], header: int | None) -> list[Line]:
    """Return the first lines that are not blank, from any given header on: 100, or at least 9 long ones."""
    head = []
    count = size = 0
    for number, line in lines:
        if number > (header or 0) and not BLANK.fullmatch(line):
            head.append((number, line))
            count += not COMMENT.match(line)
            size += len(line)
        if count == _HEAD_LINES or (size > TUNING.text_head_characters and len(head) > 8):
            break
    if not head or (type(header) is int and head[0][0] != header + 1):
        raise InputError(f"{name} holds no numbers, or no names in the line that header= gives (from 0)")
    return head


def _count_rows(name: str, body: _Body, limit: int | None) -> int:
    """Count the rows, up to `limit`, with a notice of any other line that might have been one."""
    height = left_out = garbled = 0
    last_row = ""
    for number, line in body.lines():
        if not garbled and "\\" in line and _ESCAPED_BYTE.search(line):
            garbled = number
        if body.is_row(number, line):
            height += 1
            last_row = line
        elif number > body.last_line_above and line.count(body.separator) + 1 >= body.cell_count:
            left_out = left_out or number
        if height == limit:
            break
    if not height:
        log.warning("%s has a header and no rows", name)
    if re.match(r'(?i)"?(grand )?(totals?|sum)\b', last_row):
        log.warning("%s: the last row looks like totals, and is multiplied; slice it off with [:-1]", name)
    if garbled:
        log.warning("%s: line %d is not %s; give encoding=, such as 'cp1252'", name, garbled, body.encoding)
    # Without a label, a spreadsheet's spacer looks like a row of NaN as pandas writes it.
    if left_out and body.data[0] == 0:
        log.warning("%s: lines of empty cells or comments, such as line %d, are left out", name, left_out)
    return height


def _choices(layout: Layout, data: list[int], request: Request) -> str:
    """Name the lines and columns for the fingerprint, unless they are those that stored runs imply."""
    first = layout.columns[0]
    is_label = first.kind is Kind.TEXT or first.name == "" or IDENTIFIER.fullmatch(first.name or "")
    is_implied = request.header is None and not layout.has_empty_corner
    if is_implied and data == list(range(1 if is_label else 0, len(layout.columns))):
        return ""
    return f", below line {layout.last_line_above}, columns {digest(data)}"


def open_file(path: Path, request: Request) -> Matrix:
    """Find the table's layout and count its rows, without parsing its numbers yet."""
    name = quoted(path)
    path = path.absolute()
    request.require_no_key(name)
    encoding = request.encoding or "utf-8"
    grid = text_cells.find_grid(_read_head(name, read_lines(path, encoding), request.header))
    head = _read_head(name, join_quoted(read_lines(path, encoding), *grid), request.header)
    layout = Layout(name, head, request)
    request.reading.header = layout.header.number - 1 if layout.header else False
    label, data, _ = sort_columns(name, layout.columns, request)
    if not data or not (layout.rows or _TABLE_ENDING.search(path.name)):
        raise InputError(
            f"{name} is text, but has no table of numbers: if it has only ids, give row_labels=False"
        )
    grid = layout.separator, len(layout.columns)
    body = _Body(path, encoding, *grid, layout.last_line_above, layout.has_decimal_commas(data), data)
    # `blockmm info` asks for a listing, and must not take the time to count the rows of a long file.
    is_preview = request.listing is not None and path.stat().st_size > TUNING.text_head_characters
    height = _count_rows(name, body, 8 if is_preview else None)
    dtype = native_numeric(request.dtype or FLOAT64, name)
    source = TextSource(name, body, f"text as {dtype}{_choices(layout, data, request)}", height, dtype)
    source.row_count_is_partial = is_preview
    row_labels = Labels() if label is None else Labels(partial(body.labels, label, height))
    names = [layout.columns[position].name for position in data]
    if counts_up(names):
        return Matrix(source).labelled(row_labels, Labels(partial(np.arange, len(data)), are_positions=True))
    return Matrix(source).labelled(row_labels, Labels.of(names) if layout.header else Labels())
