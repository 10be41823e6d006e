"""Write and read a selection as a .csv, .tsv or .parquet file, with a line for each entry.

A spreadsheet that opens a text table runs some labels as formulas, and turns others into dates or numbers.
Such labels are written after an apostrophe, which is removed again on reading.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import log, optional_package, quoted
from blockmm.matrix.labels import Labels
from blockmm.results.selections import Entries, Selected, TopK
from blockmm.store.result_store import Provenance
from blockmm.util.dtypes import Array

_SIDES = "row", "column"
_ESCAPE = "'"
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
        optional_package("pyarrow.parquet", purpose=f"writing {name}", install="'blockmm[arrow]'")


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
        _write_parquet(frames, path)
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
            "%s labels such as %s are written after an apostrophe, so that a spreadsheet keeps them as text; "
            "a .parquet file has them as they are",
            f"{len(escaped):,}",
            quoted(min(escaped)),
        )
    return written[0], written[1]


def _write_parquet(frames: Iterator[Any], path: Path) -> None:
    import pyarrow.parquet

    first = pyarrow.Table.from_pandas(next(frames), preserve_index=False)
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(pyarrow.Table.from_pandas(frame, first.schema, preserve_index=False))


def read_table(path: Path, provenance: Provenance) -> Selected:
    """Load a table that `write_table` wrote. A row or a column that is in no entry gets the label None."""
    import pandas

    ending = path.suffix.lower()
    if ending == ".parquet":
        frame = pandas.read_parquet(path)
    else:
        # Numbers are read as text, since read_csv's own parser loses digits in pandas before 3.1.
        frame = pandas.read_csv(path, sep=_separator(ending), dtype=str, na_filter=False)
    rows, columns = (frame.get(f"{side}_number", frame[side]).to_numpy().astype(np.int64) for side in _SIDES)
    values = frame["value"].to_numpy().astype(provenance["dtype"])

    def read_labels(axis: int, positions: Array) -> Labels:
        """Rebuild the labels of the rows (axis 0) or columns (1) from the lines that mention them."""
        name, is_labelled = provenance["labels"]["sides"][axis]
        if not is_labelled:
            return Labels(None, name)
        written = frame[_SIDES[axis]]
        labels = np.full(provenance["sides"][axis], None, object)
        labels[positions] = written if ending == ".parquet" else written.str.removeprefix(_ESCAPE)
        return Labels.of(labels, name)

    common: dict[str, Any] = {
        "plan": None,
        "stats": None,
        "location": path,
        "provenance": provenance,
        "labels": (read_labels(0, rows), read_labels(1, columns)),
        "shape": tuple(provenance["sides"]),
    }
    if k := provenance.get("k"):
        return TopK(**common, values=values.reshape(-1, k), indices=columns.reshape(-1, k))
    return Entries(**common, values=values, rows=rows, columns=columns)
