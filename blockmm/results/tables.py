"""Write and read a selection as a .csv, .tsv or .parquet file, with a line for each entry.

A spreadsheet that opens a text table runs some labels as formulas, and turns others into dates or numbers.
Such labels are written after an apostrophe, which is removed again on reading.

A table's provenance, the record of how it was made, is kept in an extended attribute of the file, which a
plain copy loses. So a Parquet file also has it in its metadata, and a text table is read without it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, log, optional_package, quoted
from blockmm.matrix.labels import Labels
from blockmm.results.selections import Entries, Selected, TopK
from blockmm.store.result_store import Provenance
from blockmm.util.dtypes import Array
from blockmm.util.units import format_count, format_shape

_SIDES = "row", "column"
_ESCAPE = "'"
_METADATA_KEY = b"blockmm"
_ARROW_EXTRA = "'blockmm[arrow]'"
_MONTH = "|".join(
    [
        "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?",
        "aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?",
    ]
)
_FORMULA = r"\s*[=+\-@].*|[\t\r].*"
_DATE = rf"({_MONTH})[- ]?\d+|\d+[- ]?({_MONTH})|\d+[-/:]\d+([-/:]\d+)?"  # such as the gene SEPT1
# Leading or trailing zeros, numbers too long for a float, exponents and truth values.
_REFORMATTED = r"0\d+|\d{16,}|[\d.]+e[+-]?\d+|\d*\.\d*0|true|false"
# A label that begins with an apostrophe is escaped too, so that removing one on reading is always right.
_NEEDS_ESCAPE = re.compile(rf"(?is){_FORMULA}|{_DATE}|{_REFORMATTED}|{_ESCAPE}.*")


def require_writable(name: str, ending: str) -> None:
    """Raise `MissingPackageError` before any work if a table with this file ending could not be written."""
    if ending == ".parquet":
        optional_package("pyarrow.parquet", purpose=f"writing {name}", install=_ARROW_EXTRA)


def write_table(result: Selected, parts: Iterable[dict[str, Array]], path: Path, ending: str) -> None:
    """Write `parts`, which list the entries of `result`, in the format of the file ending `ending`.

    If the result has labels, "row" and "column" hold those, and "row_number" and "column_number" are added.
    """
    import pandas

    is_labelled = any(labels.values is not None for labels in result.labels)
    result = replace(result, labels=_labels_to_write(result, escape=ending != ".parquet"))

    def to_frame(part: dict[str, Array]) -> Any:
        numbers = {f"{side}_number": part[side] for side in _SIDES} if is_labelled else {}
        return pandas.DataFrame(result.with_labels(part) | numbers)

    frames = map(to_frame, parts)
    if ending == ".parquet":
        _write_parquet(frames, path, result.provenance)
        return
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for frame in frames:
            frame.to_csv(file, sep=_separator(ending), header=not file.tell(), index=False, na_rep="NaN")


def _separator(ending: str) -> str:
    return "\t" if ending == ".tsv" else ","


def _labels_to_write(result: Selected, escape: bool) -> tuple[Labels, Labels]:
    """Turn labels that are text or objects into strings. With `escape`, protect them from spreadsheets."""
    written = []
    escaped: set[str] = set()
    for labels in result.labels:
        if (
            labels.values is not None and labels.values.dtype.kind in "OUT"
        ):  # objects, or either kind of string
            texts = [str(label) for label in labels.values]
            if escape:
                escaped.update(filter(_NEEDS_ESCAPE.fullmatch, texts))
                texts = [_ESCAPE + text if text in escaped else text for text in texts]
            labels = Labels.of(np.array(texts, object))
        written.append(labels)
    if escaped:
        log.warning(
            "an apostrophe is written before %s such as %s, which a spreadsheet would not keep as text; "
            "a .parquet file has labels as they are",
            format_count(len(escaped), "label"),
            quoted(min(escaped)),
        )
    return written[0], written[1]


def _write_parquet(frames: Iterator[Any], path: Path, provenance: Provenance) -> None:
    import pyarrow.parquet

    first = pyarrow.Table.from_pandas(next(frames), preserve_index=False)
    schema = first.schema.with_metadata(first.schema.metadata | {_METADATA_KEY: json.dumps(provenance)})
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(pyarrow.Table.from_pandas(frame, schema, preserve_index=False))


def read_table(path: Path, provenance: Provenance | None) -> Selected:
    """Load a table that `write_table` wrote. A row or a column that is in no entry gets the label None.

    `provenance` is the one in the file's extended attribute, if it still has that.
    """
    is_parquet = path.suffix.lower() == ".parquet"
    if is_parquet:
        provenance = provenance or _provenance_in_metadata(path)
    frame = _read_frame(path)
    rows, columns = (frame.get(f"{side}_number", frame[side]).to_numpy().astype(np.int64) for side in _SIDES)
    provenance = provenance or _provenance_from_entries(path, frame, rows, columns)
    values = frame["value"].to_numpy().astype(provenance["dtype"])

    def read_labels(axis: int, positions: Array) -> Labels:
        """Rebuild the labels of the rows (axis 0) or columns (1) from the lines that mention them."""
        name, is_labelled = provenance["labels"]["sides"][axis]
        if not is_labelled:
            return Labels(None, name)
        written = frame[_SIDES[axis]]
        labels = np.full(provenance["sides"][axis], None, object)
        labels[positions] = written if is_parquet else written.str.removeprefix(_ESCAPE)
        return Labels.of(labels, name)

    common: dict[str, Any] = {
        "plan": None,
        "stats": None,
        "location": path,
        "provenance": provenance,
        "labels": (read_labels(0, rows), read_labels(1, columns)),
        "shape": tuple(provenance["sides"]),
    }
    if "rank" not in frame:
        return Entries(**common, values=values, rows=rows, columns=columns)
    k = provenance["k"]
    _require_every_rank(path, rows, frame["rank"].to_numpy().astype(np.int64), (provenance["sides"][0], k))
    return TopK(**common, values=values.reshape(-1, k), indices=columns.reshape(-1, k))


def _read_frame(path: Path) -> Any:
    """Load a table's columns, after checking by their names that it is a selection at all."""
    import pandas

    ending = path.suffix.lower()
    if ending == ".parquet":
        import pyarrow.parquet

        _require_selection(path, pyarrow.parquet.read_schema(path).names)
        return pandas.read_parquet(path)
    _require_selection(path, pandas.read_csv(path, sep=_separator(ending), nrows=0).columns)
    # Numbers are read as text, since read_csv's own parser loses digits in pandas before 3.1.
    return pandas.read_csv(path, sep=_separator(ending), dtype=str, na_filter=False)


def _require_selection(path: Path, column_names: Iterable[str]) -> None:
    if not {*_SIDES, "value"} <= set(column_names):
        raise InputError(
            f"{quoted(path)} is not a result as blockmm wrote it, which has the columns row, column and "
            "value: open_matrix opens any matrix"
        )


def _require_every_rank(path: Path, rows: Array, ranks: Array, shape: tuple[int, int]) -> None:
    """Refuse a table of neighbours unless its lines run through the ranks of each row in turn."""
    if not np.array_equal([rows, ranks], np.indices(shape).reshape(2, -1)):
        raise InputError(
            f"{quoted(path)} is not a result as blockmm wrote it, since lines were removed or reordered: "
            "read it with pandas"
        )


def _provenance_in_metadata(path: Path) -> Provenance | None:
    """Return the provenance within a Parquet file, unless another program or an old version wrote it."""
    parquet = optional_package("pyarrow.parquet", purpose=f"reading {quoted(path)}", install=_ARROW_EXTRA)
    metadata = parquet.read_schema(path).metadata or {}
    return json.loads(metadata[_METADATA_KEY]) if _METADATA_KEY in metadata else None


def _provenance_from_entries(path: Path, frame: Any, rows: Array, columns: Array) -> Provenance:
    """Return as much of a provenance as a table's entries show, and give a notice of the rest."""
    sides = tuple(int(positions.max(initial=-1)) + 1 for positions in (rows, columns))
    log.warning(
        "%s has lost the record of how it was made, as a copy does: its metric is unknown, and its shape is "
        "taken to be %s, the least that holds its entries",
        quoted(path),
        format_shape(sides),
    )
    # If only one side has labels, the other repeats its numbers in their place.
    are_labelled = [not frame[side].equals(frame.get(f"{side}_number", frame[side])) for side in _SIDES]
    provenance: Provenance = {
        "sides": sides,
        "dtype": _dtype_of_values(frame["value"]),
        "labels": {"sides": [[None, is_labelled] for is_labelled in are_labelled]},
    }
    if "rank" in frame:
        provenance["k"] = max(1, len(rows) // max(1, sides[0]))
    return provenance


def _dtype_of_values(values: Any) -> str:
    """Return the type of a column of values. For text, it is the widest of the kind that is written."""
    if values.dtype.kind in "biuf":
        return str(values.dtype)
    return "int64" if len(values) and values.str.fullmatch(r"-?\d+").all() else "float64"
