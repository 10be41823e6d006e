"""safetensors: a length, a JSON table of contents, then plain little-endian arrays.

Its own library maps the whole file and does not tell offsets, so the table is read here.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, quoted
from blockmm.formats.files import open_stretch
from blockmm.formats.request import Request, member_name, require_short_index
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import as_dtype

_TABLE = re.compile(rb'\{\s*"[^"\x00-\x1f]*"\s*:\s*(\{|null)')
_TEXT = re.compile(rb"[\s -~]{8}")
_TYPES = {
    "BOOL": np.dtype(bool),
    "BF16": "bfloat16",
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


def recognizes(path: Path, head: bytes) -> bool:
    return _TABLE.match(head, 8) is not None and not _TEXT.match(head)


def open_file(path: Path, request: Request) -> Matrix:
    table, start = _read_table(path)
    key = request.choose(quoted(path), {key: tuple(entry["shape"]) for key, entry in table.items()})
    name, entry = member_name(quoted(path), key), table[key]
    if entry["dtype"] not in _TYPES:
        raise InputError(f"{name} has type {quoted(entry['dtype'])}: convert it to bfloat16 or a wider type")
    dtype, shape, (first, last) = (
        as_dtype(_TYPES[entry["dtype"]]),
        tuple(entry["shape"]),
        entry["data_offsets"],
    )
    if (needed := math.prod(shape) * dtype.itemsize) != last - first:
        raise InputError(
            f"{name} is damaged: its shape needs {needed:,} bytes, not {last - first:,}; write it again"
        )
    return open_stretch(path, name, shape, dtype, start + first)


def _read_table(path: Path) -> tuple[dict[str, Any], int]:
    """The tensors' entries, and the offset from which theirs are counted."""
    name = quoted(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        require_short_index(name, length)
        if 8 + length > path.stat().st_size:
            raise InputError(f"{name} is truncated within its header of {length:,} bytes; copy it again")
        text = file.read(length)
    damaged = InputError(f"{name} has a damaged safetensors header; write it again")
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged from error
    table.pop("__metadata__", None)
    if not all(map(_is_entry, table.values())):
        raise damaged
    return table, 8 + length


def _is_entry(entry: object) -> bool:
    match entry:
        case {"dtype": str(), "shape": [*sides], "data_offsets": [first, last]}:
            return all(type(number) is int and number >= 0 for number in (*sides, first, last))
    return False
