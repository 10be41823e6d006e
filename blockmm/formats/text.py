"""CSV and other delimited text, compressed too. pandas parses the numbers once, when they are needed."""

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
from blockmm.formats.text_layout import ADVICE, Layout, counts_up, find_layout, layout_of_header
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
_LONGEST_LINE = 500_000_000
_START_BYTES = 1 << 25  # enough to see past a header of a million names
_CELLS_AT_ONCE, _BYTES_PER_CELL = 1 << 16, 160
_OTHER_FORMATS = re.compile(rb"%%MatrixMarket|version https|cnumpy|\s*[{\[<(]")
_BLANK = re.compile(r'[\s,;|"]*')
_EXACT_WHOLE_NUMBERS = 2**53  # in the float64 that text is parsed to


def _opened(path: Path, held: ExitStack) -> IO[bytes]:
    file = held.enter_context(path.open("rb"))
    compression = next(
        (name for magic, name in _COMPRESSIONS.items() if file.peek(8).startswith(magic)), None
    )
    if compression is None:
        return file
    from fsspec.compression import compr

    unpacked: IO[bytes] = held.enter_context(compr[compression](file, mode="rb"))
    return unpacked


def _lines(path: Path, grid: tuple[str, int] | None = None) -> Generator[Line, None, None]:
    """Given the separator and the cells in a row, those that a quoted cell spans come as one."""
    with ExitStack() as held:
        text = held.enter_context(io.TextIOWrapper(_opened(path, held), "utf-8-sig", "backslashreplace"))
        lines = enumerate((line.rstrip("\n") for line in iter(partial(text.readline, _LONGEST_LINE), "")), 1)
        yield from join_quoted(lines, *grid) if grid else lines


def _head(path: Path, grid: tuple[str, int] | None = None) -> list[Line]:
    """The first lines that are not blank."""
    head, size = [], 0
    with closing(_lines(path, grid)) as lines:
        for number, line in lines:
            if not _BLANK.fullmatch(line):
                head.append((number, line))
                size += len(line)
            if len(head) >= HEAD_LINES or (size > TUNING.text_head_characters and len(head) > 8):
                break
    return head


def _body(path: Path, layout: Layout) -> Iterator[Line]:
    lines = _lines(path, (layout.separator, layout.cell_count))
    return (row for row in lines if row[0] >= layout.first_line and not layout.is_comment(row[1]))


def _rows(path: Path, layout: Layout) -> Generator[Line, None, None]:
    return (row for row in _body(path, layout) if not _BLANK.fullmatch(row[1]))


def _height(name: str, path: Path, layout: Layout, most: int | None) -> int:
    """A line of empty cells is a spreadsheet's spacer, but also what pandas writes for a row of NaN."""
    height = first_empty = 0
    for number, line in _body(path, layout):
        if not _BLANK.fullmatch(line):
            height += 1
        elif layout.separator in line or layout.width == 1:
            first_empty = first_empty or number
        if height == most:
            break
    if first_empty and not layout.has_labels:
        log.warning(
            "%s: lines of empty cells, such as line %d, are left out; write NaN in those that are rows",
            name,
            first_empty,
        )
    return height


def _row_labels(path: Path, layout: Layout, height: int) -> list[str]:
    with storage_errors(f"read {quoted(path)}"):
        # Only the start of a line is split, unless it is quoted.
        starts = (
            line if '"' in line else line[:SAMPLED_CHARACTERS]
            for _, line in islice(_rows(path, layout), height)
        )
        return [layout.cells(start)[0].strip() for start in starts]


class TextSource(LoadedSource, Sequential):
    remedy = "give an out path, or store it once with `blockmm convert`"

    def __init__(self, path: Path, layout: Layout, rows: int, dtype: DType) -> None:
        super().__init__(path, f"text as {dtype}", quoted(path), (rows, layout.width), dtype)
        self._layout = layout._replace(names=None)

    def _decode(self, into: Array) -> None:
        for box, values in self._parsed(min(_CELLS_AT_ONCE, max(1024, self.nbytes // _BYTES_PER_CELL))):
            into.reshape(self.shape)[box.slices] = values

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        if self._array is not None or box not in (None, Box.of(self.shape)):
            yield from scan_by_reading(self, entries, box)
            return
        with storage_errors(f"read {self.name}"):
            yield from self._parsed(
                min(_CELLS_AT_ONCE, max(1024, entries * self.dtype.itemsize // _BYTES_PER_CELL))
            )
            self._require_unchanged()

    def _parsed(self, cells: int) -> Iterator[tuple[Box, Array]]:
        (height, width), missing = self.shape, 0
        with closing(_rows(self._path, self._layout)) as rows:
            for band in cut(range(height), max(1, cells // width)):
                values = self._numbers(list(islice(rows, len(band))))
                missing += int(np.isnan(values).sum())
                yield Box(band, range(width)), values.astype(self.dtype, copy=False).reshape(len(band), width)
        if missing:
            log.warning("%s has %s empty or missing cells, which are read as NaN", self.name, f"{missing:,}")

    def _numbers(self, rows: list[Line]) -> Array:
        """Not by read_csv, which is slow on wide tables, and drops digits in pandas before 3.1."""
        import pandas

        layout, skip = self._layout, 1 if self._layout.has_labels else 0
        cells: list[str] = []
        for number, line in rows:
            if len(own := layout.cells(line)) != layout.cell_count:
                raise InputError(
                    f"{self.name} has {len(own):,} cells in line {number:,}, "
                    f"where the others have {layout.cell_count:,}"
                )
            cells += own[skip:]
        text = "\n".join(map(str.strip, cells))
        with suppress(ValueError):
            if text.isascii() and "_" not in text and ("," if layout.decimal == "." else ".") not in text:
                column = pandas.Series(text.replace(",", ".").split("\n"), dtype=object)
                values: Array = column.mask(column.isin(MISSING)).to_numpy(FLOAT64)
                if len(values) == len(cells) and self._fits(values).all():
                    return values
        raise self._first_fault(rows, cells)

    def _fits(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            stored = values.astype(self.dtype)
        fits: Array = (
            (stored == values) & (abs(values) < _EXACT_WHOLE_NUMBERS)
            if is_exact(self.dtype)
            else np.isfinite(stored) == np.isfinite(values)
        )
        return fits

    def _first_fault(self, rows: list[Line], cells: list[str]) -> InputError:
        layout = self._layout
        for index, cell in enumerate(map(str.strip, cells)):
            is_fine = cell in MISSING or (
                is_number(cell) and ("," if layout.decimal == "." else ".") not in cell
            )
            value = float(cell.replace(",", ".")) if is_fine and cell not in MISSING else np.nan
            if not is_fine or not self._fits(np.array([value]))[0]:
                row, column = divmod(index, layout.width)
                fault = f"is no {self.dtype if is_fine else 'number'}: correct or remove it"
                if is_exact(self.dtype) and self.dtype.itemsize == 8 and abs(value) >= _EXACT_WHOLE_NUMBERS:
                    fault = f"is past the 2**53 up to which text is read exactly: {ADVICE}"
                return InputError(
                    f"{self.name} has {quoted(cell[:40])} in row {rows[row][0]:,}, column "
                    f"{column + (2 if layout.has_labels else 1):,}, which {fault}"
                )
        return InputError(f"{self.name} cannot be read as numbers from line {rows[0][0]:,} on")


def _is_named_as_table(path: Path) -> bool:
    return re.search(r"(?i)\.[ct]sv(\.(gz|bz2|xz|zst|zip))?$", path.name) is not None


def holds_table(path: Path) -> bool:
    with ExitStack() as held:
        return is_table(_opened(path, held).read(_START_BYTES))


def recognizes(path: Path, head: bytes) -> bool:
    if head.startswith(tuple(_COMPRESSIONS)):
        if len(archives.member_names(path, head)) > 1:
            return False
        try:
            with ExitStack() as held:
                head = _opened(path, held).read(len(head) + 8192)
        except Exception:
            return False
    if _is_named_as_table(path):
        is_text = b"\0" not in head and bool(head.strip())
    else:
        is_text = not re.search(rb"[\x00-\x08\x0e-\x1f]", head) and re.search(rb"[0-9]", head) is not None
    return is_text and not _OTHER_FORMATS.match(head)


def open_file(path: Path, request: Request) -> Matrix:
    name, path = quoted(path), path.absolute()
    request.require_no_key(name)
    if not (head := _head(path)):
        raise InputError(f"{name} is text, but holds no numbers")
    if any(line.count('"') % 2 for _, line in head):
        head = _head(path, find_grid([line for _, line in head]))
    if len(head) == 1 and _is_named_as_table(path) and (layout := layout_of_header(head[0])):
        log.warning("%s has a header and no rows", name)
    else:
        layout = find_layout(name, head)
    is_glance = request.listing is not None and path.stat().st_size > TUNING.text_head_characters
    height = _height(name, path, layout, 8 if is_glance else None)
    source = TextSource(path, layout, height, native_numeric(request.dtype or FLOAT64, name))
    source.name = name
    source.row_count_is_partial = is_glance
    rows = (
        Labels(partial(_row_labels, path, layout._replace(names=None), height))
        if layout.has_labels
        else Labels()
    )
    columns = Labels.of(layout.names) if layout.names else Labels()
    if layout.names and counts_up(layout.names):
        columns = Labels(partial(np.arange, layout.width), are_positions=True)
    return Matrix(source).labelled(rows, columns)
