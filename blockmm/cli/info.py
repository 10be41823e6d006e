"""Describe what is at a path, for `blockmm info`: an input, a result or an unfinished run.

`gather_facts` returns what --json prints, and `format_facts` lays that out for a person. The command must
answer at once, so it imports no torch and reads little beyond headers.

An unfinished run keeps its work in `<path>.partial`, with a journal of what is done. The journal's job key
has the inputs' shapes and the options. A finished result has a provenance, the stored record of how it was
made. A corner is a matrix's first few rows and columns, unless the user has chosen another part.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockmm.cli.preview import Part, format_cell, preview_matrix, preview_table
from blockmm.errors import InputError, quoted
from blockmm.formats.opening import open_as_asked
from blockmm.formats.request import Reading, Request
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import is_sequential, notes_of, resident_bytes, row_count_is_partial
from blockmm.store.journal import History, parse_journal
from blockmm.store.opening import is_table, result_store_at
from blockmm.store.result_store import Provenance, ResultStore
from blockmm.util.geometry import Box
from blockmm.util.units import format_bytes, format_count, format_shape

Facts = dict[str, Any]

_MAX_ARRAYS_LISTED = 40
_MAX_COLUMNS_LISTED = 20
_MAX_BYTES_TO_DECODE = 64_000_000  # in order to show a corner
_HEADING_WIDTH = 11
# These entries of a result's provenance are bookkeeping, or are shown elsewhere.
_HIDDEN_PROVENANCE = {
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
_DEFAULT_OPTIONS = {"precision": "full", "strassen": 0, "metric": "dot", "alpha": "1", "beta": "1"}


def gather_facts(path: str, request: Request, part: Part) -> Facts:
    """Return the facts about `path`. It may have both a result and an unfinished run that will replace it."""
    facts: Facts = {"path": path}
    bare_path = path.rstrip("/")
    result_store = None
    with suppress(InputError):
        result_store = result_store_at(bare_path.removesuffix(".partial"))
    provenance = None
    if result_store:
        if unfinished := _unfinished_facts(result_store):
            facts["unfinished"] = unfinished
            if bare_path.endswith(".partial"):
                return facts
        provenance = result_store.provenance()
        if unfinished and not provenance and not os.path.exists(result_store.location):
            return facts
    if provenance:
        facts["made_by"] = provenance.get("made_by")
        facts["options"] = _notable_options(provenance)
        if is_table(path):
            return facts | _table_facts(Path(path), provenance, part)
    return facts | _content_facts(path, request, part, is_result=bool(provenance))


def _content_facts(path: str, request: Request, part: Part, is_result: bool) -> Facts:
    """Describe the matrix at `path`, and list the arrays if the file holds several."""
    shapes: dict[str, tuple[int, ...]] = {}  # opening a container fills this in, even if it then fails
    try:
        matrix = open_as_asked(path, replace(request, listing=shapes))
    except InputError:
        # A container with no obvious matrix is an error as an operand, but here its listing is the answer.
        if not shapes or request.key or not (os.path.exists(path) or is_result):
            raise
        facts: Facts = {"arrays": shapes}
        # Of a result with several arrays, show the most informative one.
        member = next((name for name in ("indices", "values", "u") if name in shapes), None)
        if is_result and member:
            facts |= {"shown": member} | _matrix_facts(open_as_asked(path, Request(member)), part)
        elif part.is_chosen:
            raise
        return facts
    if part.is_chosen and row_count_is_partial(matrix.source):
        matrix = open_as_asked(path, request)  # The part may lie beyond the head of the text.
    listing = {"arrays": shapes} if shapes else {}
    return listing | _matrix_facts(matrix, part) | _reading_facts(request.reading)


def _reading_facts(reading: Reading) -> Facts:
    """Say how a table was read, in the values that `header=` and `row_labels=` take."""
    facts: Facts = {} if reading.header is None else {"header": reading.header}
    if reading.is_table:
        facts |= {"label_column": reading.label_column, "ignored_columns": reading.ignored_columns}
    return facts


def _notable_options(options: Facts) -> Facts:
    """Return those of a run's recorded options that a user set to something other than the default."""
    return {
        name: value
        for name, value in options.items()
        if name not in _HIDDEN_PROVENANCE
        and value is not None
        and value is not False  # A bound of 0 equals False, but is worth showing.
        and value != _DEFAULT_OPTIONS.get(name)
    }


def _unfinished_facts(result_store: ResultStore) -> Facts | None:
    """Describe how far an interrupted run has got, or return None if there is no such run."""
    history = parse_journal(result_store.journal.read(), result_store.name)
    job_key = history.job_key
    if not job_key:
        return _unfinished_step_facts(result_store)
    shapes = {name: job_key[name].get("shape") for name in ("A", "B") if job_key.get(name)}
    facts: Facts = {"options": _notable_options(job_key["options"]), "inputs": shapes}
    if history.tiling is None:  # an SVD, which works in passes and not in tiles
        # Its journal keeps the number of passes as the summed depth.
        return facts | {"passes": history.summed_depth}
    if shapes.get("A") and shapes.get("B"):
        facts["share"] = _share_done(history, shapes["A"], shapes["B"])
    return facts | {"tiles": len(history.finished) + history.summed_tiles}


def _unfinished_step_facts(result_store: ResultStore) -> Facts | None:
    """Describe a run that keeps each of its steps as a result of its own, as a chain does."""
    folder = result_store.step_location("")  # with no label, the folder that holds all steps
    steps = sorted(folder.iterdir()) if isinstance(folder, Path) and folder.is_dir() else []
    for step in steps:
        if facts := _unfinished_facts(result_store_at(str(step).removesuffix(".partial"))):
            return facts
    return {"steps_begun": len(steps)} if steps else None


def _share_done(history: History, a_shape: list[int], b_shape: list[int]) -> float:
    """Return the share of a product's multiply-adds that its journal records as done."""

    def entries_to_compute(box: Box) -> int:
        return box.upper_area if history.triangle else box.area

    rows = a_shape[0] if len(a_shape) == 2 else 1
    columns = b_shape[-1] if len(b_shape) == 2 else 1
    total = entries_to_compute(Box.of((rows, columns)))
    finished = sum(map(entries_to_compute, history.finished))
    # Where the inner dimension is split, the other entries have been summed over a part of it.
    partly_summed = (total - finished) * history.summed_depth / max(1, a_shape[-1])
    return (finished + partly_summed) / max(1, total)


def _table_facts(path: Path, provenance: Provenance, part: Part) -> Facts:
    """Describe a result of `topk` or `threshold` that is a table, with its header and some of its lines."""
    return {
        "layout": f"a table of entries of a {format_shape(provenance['sides'])} product",
        "corner": preview_table(path, provenance["sides"], part),
    }


def _matrix_facts(matrix: Matrix, part: Part) -> Facts:
    """Return a matrix's shape, type, size and layout, and the chosen entries or else a cheap corner."""
    # Only the head of a long text file is read, so its number of rows is unknown.
    is_partial = row_count_is_partial(matrix.source)
    facts: Facts = {
        # `axes` is the shape of an array of over two dimensions, before it was flattened to a matrix.
        "shape": [None, matrix.shape[1]] if is_partial else list(matrix.axes or matrix.shape),
        "dtype": matrix.dtype.name,
        "bytes": None if is_partial else matrix.view.nbytes,
        "layout": _describe_layout(matrix),
    }
    if part.is_chosen or _is_corner_cheap(matrix):
        facts["corner"] = preview_matrix(matrix, part)
    return facts


def _describe_layout(matrix: Matrix) -> str:
    """Say how a matrix is stored. One that is stored by column is held as the transpose of its source."""
    storage = matrix.view.layout
    if storage.medium == "chunks":
        text = f"in chunks of {format_shape(storage.chunk[::-1] if matrix.transposed else storage.chunk)}"
    else:
        text = "by column" if matrix.transposed else "by row"
        if resident_bytes(matrix.source):
            text += ", loaded whole"
    if shards := notes_of(matrix.source).get("shards"):
        text += f", {format_count(len(shards), 'shard')}"
    return text


def _is_corner_cheap(matrix: Matrix) -> bool:
    """Tell whether the first entries can be read without decoding a large chunk or the whole file."""
    storage = matrix.view.layout
    if is_sequential(matrix.source) and storage.medium == "chunks":
        return True  # a stream is decoded only as far as it is read
    chunk_bytes = storage.chunk[0] * storage.chunk[1] * matrix.dtype.itemsize
    # A source that is loaded whole costs its resident bytes. The others have none, and cost one chunk.
    return (resident_bytes(matrix.source) or chunk_bytes) <= _MAX_BYTES_TO_DECODE


def format_facts(facts: Facts) -> str:
    """Lay out what `gather_facts` found, with a heading in the margin of each fact."""
    sections = {"path": quoted(facts["path"])}
    if unfinished := facts.get("unfinished"):
        input_shapes = unfinished.get("inputs", {}).values()
        sections["unfinished"] = f"{_format_progress(unfinished)}: run the same command again to resume"
        sections["inputs"] = " and ".join(format_shape(shape) for shape in input_shapes if shape)
        sections["asked"] = _format_options(unfinished.get("options", {}))
    if "made_by" in facts:
        sections["made"] = (
            f"by {format_cell(facts['made_by'])}: {_format_options(facts['options'])}".removesuffix(": ")
        )
    sections["arrays"] = _format_listing(facts.get("arrays", {}))
    sections["shown"] = facts.get("shown", "")
    if shape := facts.get("shape"):
        if shape[0] is None:
            sections["shape"] = f"{format_count(shape[1], 'column')}; the rows are not counted"
        else:
            sections["shape"] = format_shape(shape)
        sections["type"] = facts["dtype"] + (f", {format_bytes(facts['bytes'])}" if facts["bytes"] else "")
    sections["layout"] = facts.get("layout", "")
    if "header" in facts:
        sections["header"] = "none" if facts["header"] is False else f"line {facts['header']}, counted from 0"
    if "label_column" in facts:
        label = facts["label_column"]
        sections["labels"] = "in no column" if label is None else _format_columns([label])
        sections["ignored"] = _format_columns(facts["ignored_columns"])
    sections["values"] = _format_grid(facts.get("corner", []))
    return "\n".join(
        heading.ljust(_HEADING_WIDTH) + text.replace("\n", "\n" + " " * _HEADING_WIDTH)
        for heading, text in sections.items()
        if text
    )


def _format_progress(unfinished: Facts) -> str:
    nouns = {"tiles": "tile", "passes": "pass", "steps_begun": "step begun"}
    counts = [
        format_count(unfinished[name], noun, plural=name.replace("_", " "))
        for name, noun in nouns.items()
        if name in unfinished
    ]
    share = f"{unfinished['share']:.0%} done, " if "share" in unfinished else ""
    return share + ", ".join(counts)


def _format_options(options: Facts) -> str:
    return ", ".join(f"{format_cell(name)} {format_cell(value)}" for name, value in options.items())


def _format_columns(columns: list[str | int]) -> str:
    """List columns by name, and by number those that have none."""
    shown = [quoted(column) if isinstance(column, str) else f"column {column}" for column in columns]
    if len(shown) > _MAX_COLUMNS_LISTED:
        shown[_MAX_COLUMNS_LISTED:] = [f"and {len(shown) - _MAX_COLUMNS_LISTED:,} more"]
    return ", ".join(shown)


def _format_listing(shapes: dict[str, tuple[int, ...]]) -> str:
    lines = [f"{quoted(key)}  {format_shape(shape) or 'scalar'}" for key, shape in shapes.items()]
    if len(lines) > _MAX_ARRAYS_LISTED:
        lines[_MAX_ARRAYS_LISTED:] = [f"and {len(lines) - _MAX_ARRAYS_LISTED:,} more"]
    return "\n".join(lines)


def _format_grid(grid: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*grid, strict=False)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in grid)
