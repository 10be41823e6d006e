"""A selection as a .csv, .tsv or .parquet file, with a line for each entry."""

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
_GUARD = "'"
_MONTH = "|".join(
    [
        "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?",
        "aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?",
    ]
)
_FORMULA = r"\s*[=+\-@].*|[\t\r].*"
_DATE = rf"({_MONTH})[- ]?\d+|\d+[- ]?({_MONTH})|\d+[-/:]\d+([-/:]\d+)?"  # such as the gene SEPT1
_REWRITTEN = r"0\d+|\d{16,}|[\d.]+e[+-]?\d+|\d*\.\d*0|true|false"
# What a spreadsheet would not keep as it is, and what begins with the guard itself.
_NOT_KEPT = re.compile(rf"(?is){_FORMULA}|{_DATE}|{_REWRITTEN}|{_GUARD}.*")


def require_writable(name: str, ending: str) -> None:
    if ending == ".parquet":
        optional_package("pyarrow.parquet", purpose=f"writing {name}", install="'blockmm[arrow]'")


def write_table(result: Selected, parts: Iterable[dict[str, Array]], path: Path, ending: str) -> None:
    """Where there are labels, the lines' numbers follow in columns of their own."""
    import pandas

    is_labelled = any(labels.values is not None for labels in result.labels)
    result = replace(result, labels=_as_written(result, is_text=ending != ".parquet"))
    frames = (
        pandas.DataFrame(
            result.with_labels(part) | {f"{side}_number": part[side] for side in _SIDES if is_labelled}
        )
        for part in parts
    )
    if ending == ".parquet":
        _write_parquet(frames, path)
        return
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for frame in frames:
            frame.to_csv(file, sep=_separator(ending), header=not file.tell(), index=False, na_rep="NaN")


def _separator(ending: str) -> str:
    return "\t" if ending == ".tsv" else ","


def _as_written(result: Selected, is_text: bool) -> tuple[Labels, Labels]:
    written, guarded = [], set[str]()
    for labels in result.labels:
        if labels.values is not None and labels.values.dtype.kind in "OUT":
            texts = [*map(str, labels.values)]
            guarded |= {*filter(_NOT_KEPT.fullmatch, texts)} if is_text else set()
            labels = Labels.of(
                np.array([_GUARD + text if text in guarded else text for text in texts], object)
            )
        written.append(labels)
    if guarded:
        log.warning(
            "%s labels such as %s are written after an apostrophe, so that a spreadsheet keeps them as text; "
            "a .parquet file has them as they are",
            f"{len(guarded):,}",
            quoted(min(guarded)),
        )
    return written[0], written[1]


def _write_parquet(frames: Iterator[Any], path: Path) -> None:
    import pyarrow.parquet

    first = pyarrow.Table.from_pandas(next(frames), preserve_index=False)
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(pyarrow.Table.from_pandas(frame, first.schema, preserve_index=False))


def read_table(path: Path, made: Provenance) -> Selected:
    """In memory. A line that is in no entry has lost its label."""
    import pandas

    if (ending := path.suffix.lower()) == ".parquet":
        frame = pandas.read_parquet(path)
    else:
        # As text, since read_csv's own numbers lose digits in pandas before 3.1.
        frame = pandas.read_csv(path, sep=_separator(ending), dtype=str, na_filter=False)
    positions = [frame.get(f"{side}_number", frame[side]).to_numpy().astype(np.int64) for side in _SIDES]
    sides = []
    for side, own, length, (name, is_labelled) in zip(
        _SIDES, positions, made["sides"], made["labels"]["sides"], strict=True
    ):
        labels = np.full(length if is_labelled else 0, None, object)
        if is_labelled:
            labels[own] = frame[side] if ending == ".parquet" else frame[side].str.removeprefix(_GUARD)
        sides.append(Labels.of(labels, name) if is_labelled else Labels(None, name))
    common: dict[str, Any] = {"plan": None, "stats": None, "location": path, "provenance": made}
    common |= {"labels": tuple(sides), "shape": tuple(made["sides"])}
    values, (rows, columns) = frame["value"].to_numpy().astype(made["dtype"]), positions
    if k := made.get("k"):
        return TopK(**common, values=values.reshape(-1, k), indices=columns.reshape(-1, k))
    return Entries(**common, values=values, rows=rows, columns=columns)
