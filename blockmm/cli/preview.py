"""Show a chosen part of a matrix or of a table of results, or else its corner, for `blockmm info`."""

import csv
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.matrix.keys import positions_for
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix
from blockmm.results.base import CORNER
from blockmm.util.geometry import Box

Key = slice | list[int] | list[str]  # a range, positions or labels
Grid = list[list[str]]

_MAX_LABELS_TO_READ = 300_000  # for a corner, which must appear at once
_MAX_ENTRIES_SHOWN = 100_000
_MAX_CELL_LENGTH = 16
_INTEGER = r"-?[0-9]{1,18}"


class Part(NamedTuple):
    """The rows and the columns that the user has chosen. None stands for the first few."""

    rows: Key | None
    columns: Key | None

    @classmethod
    def parse(cls, rows: str | None, columns: str | None) -> Self:
        return cls(_parse_key(rows, "--rows"), _parse_key(columns, "--columns"))

    @property
    def is_chosen(self) -> bool:
        return self.rows is not None or self.columns is not None


def _parse_key(text: str | None, flag: str) -> Key | None:
    """Read "100:110" as a range, "0,5,7" as positions, and anything else as labels in a line of CSV."""
    if text is None:
        return None
    if ends := re.fullmatch(f"({_INTEGER})?:({_INTEGER})?", text):
        return slice(*(None if end is None else int(end) for end in ends.groups()))
    if re.fullmatch(f"{_INTEGER}(, *{_INTEGER})*", text):
        return [int(position) for position in text.split(",")]
    labels = [label for line in csv.reader(text.splitlines(), skipinitialspace=True) for label in line]
    if not labels:
        raise InputError(f"{flag} is empty: give a range such as 100:110, positions such as 0,5,7, or labels")
    return labels


def preview_matrix(matrix: Matrix, part: Part) -> Grid:
    """Return entries as rows of text, with any column labels above and row labels to the left."""
    keys = list(part)
    is_vector = matrix.is_vector
    if is_vector:
        if None not in keys:
            raise InputError(f"{matrix.name} is a vector: choose its entries with --rows alone")
        # A vector is held as one row, so whichever key was given selects columns.
        keys = [None, part.columns if part.rows is None else part.rows]
        matrix = matrix.two_dimensional()
    positions = [
        positions_for(slice(CORNER) if key is None else key, length, labels, f"the {side} of {matrix.name}")
        for key, length, labels, side in zip(keys, matrix.sides, matrix.labels, Part._fields, strict=True)
    ]
    _check_size(len(positions[0]) * len(positions[1]), part)
    shown = matrix[tuple(map(_as_key, positions))]
    grid = [_format_cells(row) for row in shown.read(Box.of(shown.sides))]
    row_headings, column_headings = (
        _headings(labels, shown_positions, length, part)
        for labels, shown_positions, length in zip(shown.labels, positions, matrix.sides, strict=True)
    )
    if is_vector:
        row_headings = None
    if row_headings is not None:
        grid = [[heading, *row] for heading, row in zip(row_headings, grid, strict=True)]
    if column_headings is not None:
        above_row_headings = [] if row_headings is None else [""]
        grid.insert(0, above_row_headings + column_headings)
    return grid


def _as_key(positions: Any) -> Any:
    """Turn what `positions_for` gives into an index. Its ranges have a step of 1, and so become slices."""
    return slice(positions.start, positions.stop) if isinstance(positions, range) else np.asarray(positions)


def _headings(labels: Labels, positions: Any, length: int, part: Part) -> list[str] | None:
    """Return the labels of what is shown of one side. A chosen part that has none gets its positions.

    A corner goes without headings if the side has no labels, or too many to read at once.
    """
    values = labels.values if part.is_chosen or length < _MAX_LABELS_TO_READ else None
    if values is not None:
        return _format_cells(values)
    return _format_cells(np.asarray(positions)) if part.is_chosen else None


def _check_size(entries: int, part: Part) -> None:
    if entries > _MAX_ENTRIES_SHOWN:
        raise InputError(f"info shows {_MAX_ENTRIES_SHOWN:,} entries at most: choose fewer rows or columns")
    if part.is_chosen and not entries:
        raise InputError("the chosen rows and columns hold no entries: check --rows and --columns")


def preview_table(path: Path, sides: Sequence[int], part: Part) -> Grid:
    """Return the header of a `topk` or `threshold` table, and its entries that lie in the chosen part."""
    with closing(_table_lines(path)) as lines:
        header = next(lines, [])
        chosen: Iterator[Sequence[Any]] = lines
        for name, key, length in zip(("row", "column"), part, sides, strict=True):
            if key is not None:
                chosen = _lines_matching(chosen, header, name, key, length)
        # One more than the limit shows that the part is too large, without reading all of it.
        entries = list(islice(chosen, _MAX_ENTRIES_SHOWN + 1 if part.is_chosen else CORNER))
    _check_size(len(entries), part)
    return [_format_cells(line) for line in (header, *entries)]


def _table_lines(path: Path) -> Generator[Sequence[Any], None, None]:
    """Yield a table's header, and then each of its lines."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path) as file:
            yield file.schema.names
            for batch in file.iter_batches(1024):
                yield from zip(*batch.to_pydict().values(), strict=True)
    else:
        with path.open(encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield from csv.reader(file, delimiter="\t" if suffix == ".tsv" else ",")


def _lines_matching(
    lines: Iterator[Sequence[Any]], header: Sequence[str], name: str, key: Key, length: int
) -> Iterator[Sequence[Any]]:
    """Keep the lines whose `name`, "row" or "column", is among those that a key selects."""
    by_label = isinstance(key, list) and isinstance(key[0], str)
    # A table with labels has them in "row" and "column", and its positions in two further columns.
    column = f"{name}_number" if f"{name}_number" in header and not by_label else name
    if column not in header:
        raise InputError(f"this table has lost its column {quoted(column)}: leave --{name}s out")
    index = header.index(column)
    if isinstance(key, slice):
        span = range(length)[key]
        return (line for line in lines if str(line[index]).isdecimal() and int(line[index]) in span)
    wanted = {str(each + length if isinstance(each, int) and each < 0 else each) for each in key}
    # A label that a spreadsheet would change was written after an apostrophe.
    wanted |= {f"'{each}" for each in wanted}
    return (line for line in lines if str(line[index]) in wanted)


def _format_cells(values: Iterable[Any]) -> list[str]:
    return [format_cell(value) for value in values]


def format_cell(value: Any) -> str:
    """Show a number to five digits, or text that is shortened and safe to print on a terminal."""
    if isinstance(value, complex | np.complexfloating):
        return f"{value:.5g}"
    if isinstance(value, float | np.floating) or type(value).__name__ == "bfloat16":
        return f"{float(value):.5g}"
    text = str(value)
    if not text.isprintable():
        text = quoted(text)
    return text if len(text) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 1] + "…"
