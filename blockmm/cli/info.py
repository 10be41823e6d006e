"""What is at a path: an input, a result or an unfinished run. torch is not imported to tell."""

import csv
import os
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.formats.opening import open_as_asked
from blockmm.formats.request import Request
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import is_sequential, notes_of, resident_bytes, row_count_is_partial
from blockmm.results.base import CORNER
from blockmm.store.journal import parse_journal
from blockmm.store.opening import is_table, result_store_at
from blockmm.store.result_store import ResultStore
from blockmm.util.geometry import Box
from blockmm.util.units import format_bytes, format_shape

Facts = dict[str, Any]

_LISTED = 40
_QUICK_BYTES = 64_000_000  # that may be decoded, for a corner or for labels
_LONGEST_CELL = 16
_UNSHOWN = {
    "recipe",
    "stored",
    "inputs",
    "arrays",
    "labels",
    "longest_sum",
    "version",
    "sides",
    "triangle",
    "made_by",
}
_USUAL = {"precision": "full", "strassen": 0, "metric": "dot", "alpha": "1", "beta": "1"}


def gather(path: str, request: Request) -> Facts:
    facts: Facts = {"path": path}
    result_store = None
    with suppress(InputError):
        result_store = result_store_at(path.rstrip("/").removesuffix(".partial"))
    if result_store and (progress := _unfinished(result_store)):
        facts["unfinished"] = progress
        if path.rstrip("/").endswith(".partial") or not (
            result_store.provenance() or os.path.exists(result_store.location)
        ):
            return facts
    if made := result_store and result_store.provenance():
        facts["made_by"], facts["options"] = made.get("made_by"), _options(made)
        if is_table(path):
            return facts | _table(Path(path), made)
    listing: dict[str, tuple[int, ...]] = {}
    try:
        matrix = open_as_asked(path, replace(request, listing=listing))
    except InputError:
        if not listing or request.key or not (os.path.exists(path) or made):
            raise
        # Of a result, the array that says most.
        member = next((name for name in ("indices", "values", "u") if made and name in listing), None)
        shown = {"shown": member} | _matrix(open_as_asked(path, Request(member))) if member else {}
        return facts | {"arrays": listing} | shown
    return facts | ({"arrays": listing} if listing else {}) | _matrix(matrix)


def _options(made: Facts) -> Facts:
    return {
        name: value
        for name, value in made.items()
        if name not in _UNSHOWN and value not in (None, False) and value != _USUAL.get(name)
    }


def _unfinished(result_store: ResultStore) -> Facts | None:
    history = parse_journal(result_store.journal.read(), result_store.name)
    if not history.job_key:
        steps = result_store.inner("", is_lasting=True)
        inner = sorted(steps.iterdir()) if isinstance(steps, Path) and steps.is_dir() else []
        runs = (_unfinished(result_store_at(str(each).removesuffix(".partial"))) for each in inner)
        return next(filter(None, runs), {"steps_begun": len(inner)} if inner else None)
    job_key, options = history.job_key, history.job_key["options"]
    inputs = {name: job_key[name].get("shape") for name in ("A", "B") if job_key.get(name)}
    facts: Facts = {"options": _options(options), "inputs": inputs}
    if history.tiling is None:
        return facts | {"passes": history.summed_depth}
    if all(inputs.get(name) for name in "AB"):
        whole = Box.of(
            (inputs["A"][0] if len(inputs["A"]) == 2 else 1, inputs["B"][-1] if len(inputs["B"]) == 2 else 1)
        )
        done, total = (
            sum(box.upper_area if history.triangle else box.area for box in boxes)
            for boxes in (history.finished, [whole])
        )
        facts["share"] = (done + (total - done) * history.summed_depth / max(1, inputs["A"][-1])) / max(
            1, total
        )
    return facts | {"tiles": len(history.finished) + history.summed_tiles}


def _table(path: Path, made: Facts) -> Facts:
    facts = {"layout": f"a table of entries of a {format_shape(made['sides'])} product"}
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path) as file:
            rows: list[Facts] = next((batch.to_pylist() for batch in file.iter_batches(CORNER)), [])
            return facts | {"corner": [file.schema.names, *([*map(_cell, row.values())] for row in rows)]}
    with path.open(encoding="utf-8", errors="backslashreplace", newline="") as file:
        lines = csv.reader(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        return facts | {"corner": [[*map(_cell, line)] for line in islice(lines, CORNER + 1)]}


def _matrix(matrix: Matrix) -> Facts:
    source, storage = matrix.source, matrix.view.layout
    is_start = row_count_is_partial(source)
    layout = f"in chunks of {format_shape(storage.chunk[:: -1 if matrix.transposed else 1])}"
    if storage.medium != "chunks":
        layout = ("by column" if matrix.transposed else "by row") + (
            ", loaded whole" if resident_bytes(source) else ""
        )
    facts: Facts = {
        "shape": [None, matrix.shape[1]] if is_start else list(matrix.axes or matrix.shape),
        "dtype": matrix.dtype.name,
        "bytes": None if is_start else matrix.view.nbytes,
        "layout": layout
        + (f", {len(shards):,} shards" if (shards := notes_of(source).get("shards")) else ""),
    }
    decoded = resident_bytes(source) or storage.chunk[0] * storage.chunk[1] * matrix.dtype.itemsize
    if decoded > _QUICK_BYTES and not (is_sequential(source) and storage.medium == "chunks"):
        return facts
    box = Box.of(matrix.sides).overlap(Box.of((CORNER, CORNER)))
    grid = [[*map(_cell, row)] for row in matrix.read(box)]
    rows, columns = (
        labels[:CORNER].values if side < 300_000 else None
        for labels, side in zip(matrix.labels, matrix.sides, strict=True)
    )
    grid = grid if columns is None else [[*map(_cell, columns)], *grid]
    if rows is not None:
        names = [*([] if columns is None else [""]), *map(_cell, rows)]
        grid = [[name, *row] for name, row in zip(names, grid, strict=True)]
    return facts | {"corner": grid}


def _cell(value: Any) -> str:
    if isinstance(value, float | complex | np.inexact) or type(value).__name__ == "bfloat16":
        return f"{value if isinstance(value, complex | np.complexfloating) else float(value):.5g}"
    text = str(value) if str(value).isprintable() else quoted(str(value))
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"


def describe(facts: Facts) -> str:
    def spelt(options: Facts) -> str:
        return ", ".join(f"{_cell(name)} {_cell(value)}" for name, value in options.items())

    lines = {"path": quoted(facts["path"])}
    if progress := facts.get("unfinished"):
        how_far = [
            f"{progress[name]:,} {name.replace('_', ' ')}"
            for name in ("tiles", "passes", "steps_begun")
            if name in progress
        ]
        share = f"{progress['share']:.0%} done, " if "share" in progress else ""
        lines["unfinished"] = f"{share}{', '.join(how_far)}: run the same command again to go on"
        lines["inputs"] = " and ".join(
            format_shape(shape) for shape in progress.get("inputs", {}).values() if shape
        )
        lines["asked"] = spelt(progress.get("options", {}))
    if "made_by" in facts:
        lines["made"] = f"by {_cell(facts['made_by'])}: {spelt(facts['options'])}"
    arrays = [
        f"{quoted(key)}  {format_shape(shape) or 'scalar'}" for key, shape in facts.get("arrays", {}).items()
    ]
    more = [f"and {len(arrays) - _LISTED:,} more"] if len(arrays) > _LISTED else []
    lines |= {"arrays": "\n".join(arrays[:_LISTED] + more), "shown": facts.get("shown", "")}
    if shape := facts.get("shape"):
        lines["shape"] = (
            format_shape(shape) if shape[0] is not None else f"{shape[1]:,} columns; the rows are not counted"
        )
        lines["type"] = facts["dtype"] + (f", {format_bytes(facts['bytes'])}" if facts["bytes"] else "")
    grid = facts.get("corner", [])
    widths = [max(map(len, column)) for column in zip(*grid, strict=False)]
    lines["layout"] = facts.get("layout", "")
    lines["corner"] = "\n".join("  ".join(map(str.rjust, row, widths)) for row in grid)
    return "\n".join(
        f"{label:<11}" + text.replace("\n", "\n" + " " * 11) for label, text in lines.items() if text
    )
