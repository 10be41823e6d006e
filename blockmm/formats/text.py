"""Open CSV and other delimited text, which may be compressed.

Opening a file guesses its layout from the first lines and counts its rows. The numbers are parsed only when
they are needed: either once into memory, or as a stream for a caller that scans the whole file.

A band is a run of whole rows that are parsed together.
"""

import io
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from blockmm.errors import InputError, log, quoted, storage_errors
from blockmm.formats import archives
from blockmm.formats.loaded import LoadedSource
from blockmm.formats.request import Request
from blockmm.formats.text_cells import (
    HEAD_LINES,
    MISSING,
    SAMPLED_CHARACTERS,
    Line,
    find_grid,
    is_number,
    is_table,
    join_quoted,
)
from blockmm.formats.text_layout import PANDAS_ADVICE, TableLayout, counts_up, find_layout, layout_of_header
from blockmm.matrix.capabilities import Sequential
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import scan_by_reading
from blockmm.util.dtypes import FLOAT64, Array, DType, is_exact, native_numeric
from blockmm.util.geometry import Box, cut
from blockmm.util.tuning import TUNING

_COMPRESSIONS = {
    b"\x1f\x8b\x08": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}
_MAX_LINE_LENGTH = 500_000_000
_START_BYTES = 1 << 25  # enough to see past a header of a million names
_MIN_CELLS_AT_ONCE = 1024
_MAX_CELLS_AT_ONCE = 1 << 16
_BYTES_PER_CELL = 160  # of Python objects, while a cell is being parsed
_ROWS_FOR_PREVIEW = 8
# Text that begins so is no table: Matrix Market, a Git LFS pointer, a pickle, JSON or XML.
_OTHER_FORMATS = re.compile(rb"%%MatrixMarket|version https|cnumpy|\s*[{\[<(]")
_BLANK = re.compile(r'[\s,;|"]*')  # a line with nothing in any cell
_EXACT_INTEGER_LIMIT = 2**53  # text is parsed to float64, which holds every integer below this


def _open_decompressed(path: Path, stack: ExitStack) -> IO[bytes]:
    """Open a file, through a decompressor if it needs one. It stays open until `stack` is closed."""
    file = stack.enter_context(path.open("rb"))
    compression = next(
        (name for magic, name in _COMPRESSIONS.items() if file.peek(8).startswith(magic)), None
    )
    if compression is None:
        return file
    from fsspec.compression import compr

    unpacked: IO[bytes] = stack.enter_context(compr[compression](file, mode="rb"))
    return unpacked


def _lines(path: Path, grid: tuple[str, int] | None = None) -> Generator[Line, None, None]:
    """Yield the file's numbered lines.

    `grid` is the separator and the number of cells in a row. If it is given, the lines over which a quoted
    cell runs are joined.
    """
    with ExitStack() as stack:
        binary = _open_decompressed(path, stack)
        text = stack.enter_context(io.TextIOWrapper(binary, "utf-8-sig", "backslashreplace"))
        raw_lines = iter(partial(text.readline, _MAX_LINE_LENGTH), "")
        lines = enumerate((line.rstrip("\n") for line in raw_lines), start=1)
        yield from join_quoted(lines, *grid) if grid else lines


def _first_lines(path: Path, grid: tuple[str, int] | None = None) -> list[Line]:
    """Return the first lines that are not blank, from which the layout is guessed.

    Reading stops at `HEAD_LINES` lines, or earlier in a file of long lines, but not before there are nine, so
    that the guess has some rows to go by. `grid` is as for `_lines`.
    """
    head = []
    size = 0
    with closing(_lines(path, grid)) as lines:
        for number, line in lines:
            if not _BLANK.fullmatch(line):
                head.append((number, line))
                size += len(line)
            if len(head) >= HEAD_LINES or (size > TUNING.text_head_characters and len(head) > 8):
                break
    return head


def _lines_after_header(path: Path, layout: TableLayout) -> Iterator[Line]:
    """Yield the lines of the table's body, including blank ones but not comments."""
    lines = _lines(path, (layout.separator, layout.cell_count))
    return (
        (number, line)
        for number, line in lines
        if number >= layout.first_line and not layout.is_comment(line)
    )


def _data_rows(path: Path, layout: TableLayout) -> Generator[Line, None, None]:
    return (
        (number, line) for number, line in _lines_after_header(path, layout) if not _BLANK.fullmatch(line)
    )


def _count_rows(name: str, path: Path, layout: TableLayout, limit: int | None) -> int:
    """Count the data rows, up to `limit`.

    A line of empty cells is not counted, as it is a spreadsheet's spacer. Without labels that gets a notice,
    since pandas writes the same for a row of NaN.
    """
    height = 0
    first_empty = 0  # the number of the first line of empty cells
    for number, line in _lines_after_header(path, layout):
        if not _BLANK.fullmatch(line):
            height += 1
        elif layout.separator in line or layout.width == 1:
            first_empty = first_empty or number
        if height == limit:
            break
    if first_empty and not layout.has_labels:
        log.warning(
            "%s: lines of empty cells, such as line %d, are left out; write NaN in those that are rows",
            name,
            first_empty,
        )
    return height


def _row_labels(path: Path, layout: TableLayout, height: int) -> list[str]:
    with storage_errors(f"read {quoted(path)}"):
        # Only the start of a line is split, unless it is quoted.
        starts = (
            line if '"' in line else line[:SAMPLED_CHARACTERS]
            for _, line in islice(_data_rows(path, layout), height)
        )
        return [layout.cells(start)[0].strip() for start in starts]


class TextSource(LoadedSource, Sequential):
    """The numbers of a text table.

    Reading any part loads them all, whereas a scan streams through the file.
    """

    remedy = "give an out path, or store it once with `blockmm convert`"

    def __init__(self, path: Path, layout: TableLayout, rows: int, dtype: DType) -> None:
        super().__init__(path, f"text as {dtype}", quoted(path), (rows, layout.width), dtype)
        # The columns' names may be many, and parsing does not need them.
        self._layout = layout._replace(names=None)

    def _decode(self, into: Array) -> None:
        for box, values in self._parse_bands(self.nbytes):
            into.reshape(self.shape)[box.slices] = values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield a box in parts. All of a file that is not loaded is streamed, and anything else is loaded."""
        is_loaded = self._array is not None
        if is_loaded or box not in (None, Box.of(self.shape)):
            yield from scan_by_reading(self, entries, box)
            return
        with storage_errors(f"read {self.name}"):
            yield from self._parse_bands(entries * self.dtype.itemsize)
            self._require_unchanged()

    def _parse_bands(self, scratch_bytes: int) -> Iterator[tuple[Box, Array]]:
        """Parse the whole file in bands of rows, each of which takes about `scratch_bytes` to parse."""
        height, width = self.shape
        cells_at_once = min(_MAX_CELLS_AT_ONCE, max(_MIN_CELLS_AT_ONCE, scratch_bytes // _BYTES_PER_CELL))
        missing = 0
        with closing(_data_rows(self._path, self._layout)) as rows:
            for band in cut(range(height), max(1, cells_at_once // width)):
                values = self._parse_rows(list(islice(rows, len(band))))
                missing += int(np.isnan(values).sum())
                yield Box(band, range(width)), values.astype(self.dtype, copy=False).reshape(len(band), width)
        if missing:
            log.warning("%s has %s empty or missing cells, which are read as NaN", self.name, f"{missing:,}")

    def _parse_rows(self, rows: list[Line]) -> Array:
        """Return the numbers in `rows` as one float64 vector, or raise `InputError` for the first bad cell.

        `pandas.read_csv` is not used, since it is slow on wide tables, and drops digits before pandas 3.1.
        """
        import pandas

        cells = self._value_cells(rows)
        # The cells are joined so that each check and replacement below is a single call.
        text = "\n".join(map(str.strip, cells))
        # Python's float() would also accept other scripts' digits, and underscores.
        if text.isascii() and "_" not in text and self._wrong_decimal_mark not in text:
            with suppress(ValueError):
                column = pandas.Series(text.replace(",", ".").split("\n"), dtype=object)
                values: Array = column.mask(column.isin(MISSING)).to_numpy(FLOAT64)
                # The lengths differ if a quoted cell holds a line break.
                if len(values) == len(cells) and self._fits(values).all():
                    return values
        raise self._first_bad_cell_error(rows, cells)

    def _value_cells(self, rows: list[Line]) -> list[str]:
        """Return the cells of all `rows` except their labels, after checking each row's length."""
        layout = self._layout
        label_cells = 1 if layout.has_labels else 0
        cells: list[str] = []
        for number, line in rows:
            row = layout.cells(line)
            if len(row) != layout.cell_count:
                raise InputError(
                    f"{self.name} has {len(row):,} cells in line {number:,}, "
                    f"where the others have {layout.cell_count:,}"
                )
            cells += row[label_cells:]
        return cells

    @property
    def _wrong_decimal_mark(self) -> str:
        return "," if self._layout.decimal == "." else "."

    def _fits(self, values: Array) -> Array:
        """Tell which values this source's type holds: exactly, or if it is a float, without overflow."""
        with np.errstate(all="ignore"):
            stored = values.astype(self.dtype)
        if is_exact(self.dtype):
            return np.asarray((stored == values) & (abs(values) < _EXACT_INTEGER_LIMIT))
        return np.asarray(np.isfinite(stored) == np.isfinite(values))

    def _first_bad_cell_error(self, rows: list[Line], cells: list[str]) -> InputError:
        """Go through cells that could not be parsed together, to say which one is at fault and why."""
        layout = self._layout
        for index, cell in enumerate(map(str.strip, cells)):
            if fault := self._fault_of(cell):
                row, column = divmod(index, layout.width)
                line_number = rows[row][0]
                column_number = column + (2 if layout.has_labels else 1)
                return InputError(
                    f"{self.name} has {quoted(cell[:40])} in row {line_number:,}, column "
                    f"{column_number:,}, which {fault}"
                )
        return InputError(f"{self.name} cannot be read as numbers from line {rows[0][0]:,} on")

    def _fault_of(self, cell: str) -> str | None:
        """Return what is wrong with a cell, and the remedy, or None if it can be read."""
        if cell in MISSING:
            value = np.nan
        elif is_number(cell) and self._wrong_decimal_mark not in cell:
            value = float(cell.replace(",", "."))
        else:
            return "is no number: correct or remove it"
        if self._fits(np.array([value]))[0]:
            return None
        if is_exact(self.dtype) and self.dtype.itemsize == 8 and abs(value) >= _EXACT_INTEGER_LIMIT:
            return f"is past the 2**53 up to which text is read exactly: {PANDAS_ADVICE}"
        return f"is no {self.dtype}: correct or remove it"


def _is_named_as_table(path: Path) -> bool:
    return re.search(r"(?i)\.[ct]sv(\.(gz|bz2|xz|zst|zip))?$", path.name) is not None


def holds_table(path: Path) -> bool:
    """Look more closely than `recognizes` does, for a file that might also be headerless binary."""
    with ExitStack() as stack:
        return is_table(_open_decompressed(path, stack).read(_START_BYTES))


def is_text_with_digits(head: bytes) -> bool:
    """Tell whether bytes include a digit, and no control character other than white space."""
    return not re.search(rb"[\x00-\x08\x0e-\x1f]", head) and re.search(rb"[0-9]", head) is not None


def recognizes(path: Path, head: bytes) -> bool:
    """Tell whether the file, once decompressed, begins like a text table."""
    if head.startswith(tuple(_COMPRESSIONS)):
        if len(archives.member_names(path, head)) > 1:
            return False
        try:
            with ExitStack() as stack:
                # The extra bytes are a margin, so that a small compressed file still shows enough text.
                head = _open_decompressed(path, stack).read(len(head) + 8192)
        except Exception:
            return False
    if _is_named_as_table(path):
        is_text = b"\0" not in head and bool(head.strip())
    else:
        is_text = is_text_with_digits(head)
    return is_text and not _OTHER_FORMATS.match(head)


def open_file(path: Path, request: Request) -> Matrix:
    """Guess the table's layout and count its rows, without parsing its numbers yet."""
    name = quoted(path)
    path = path.absolute()
    request.require_no_key(name)
    layout = _read_layout(path, name)
    # `blockmm info` asks for a listing, and must not take the time to count the rows of a long file.
    is_preview = request.listing is not None and path.stat().st_size > TUNING.text_head_characters
    height = _count_rows(name, path, layout, _ROWS_FOR_PREVIEW if is_preview else None)
    source = TextSource(path, layout, height, native_numeric(request.dtype or FLOAT64, name))
    source.name = name
    source.row_count_is_partial = is_preview
    row_labels = Labels()
    if layout.has_labels:
        row_labels = Labels(partial(_row_labels, path, layout._replace(names=None), height))
    return Matrix(source).labelled(row_labels, _column_labels(layout))


def _read_layout(path: Path, name: str) -> TableLayout:
    """Guess the separator, the header and the labels from the file's first lines."""
    head = _first_lines(path)
    if not head:
        raise InputError(f"{name} is text, but holds no numbers")
    if any(line.count('"') % 2 for _, line in head):
        # A quoted cell may run over several lines, so read them again and join those.
        head = _first_lines(path, find_grid([line for _, line in head]))
    if len(head) == 1 and _is_named_as_table(path) and (layout := layout_of_header(head[0])):
        log.warning("%s has a header and no rows", name)
        return layout
    return find_layout(name, head)


def _column_labels(layout: TableLayout) -> Labels:
    """Return the header's names. Names that are just 0, 1, 2 and so on count as positions, not labels."""
    if not layout.names:
        return Labels()
    if counts_up(layout.names):
        return Labels(partial(np.arange, layout.width), are_positions=True)
    return Labels.of(layout.names)
