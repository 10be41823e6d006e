"""Open a tensor in a safetensors file: an 8-byte length, a JSON table of contents, then little-endian arrays.

The safetensors library maps the whole file and does not reveal offsets, so the table is read here.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import DamagedFileError, InputError, quoted
from blockmm.formats.files import open_raw
from blockmm.formats.request import Request, member_name, require_short_index
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import as_dtype

# The start of a JSON object whose first value is an object, or null, as the metadata may be.
_START_OF_TABLE = re.compile(rb'\{\s*"[^"\x00-\x1f]*"\s*:\s*(\{|null)')
_PRINTABLE_START = re.compile(rb"[\s -~]{8}")
_TYPES = {
    "BOOL": np.dtype(bool),
    "BF16": "bfloat16",
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


def recognizes(path: Path, head: bytes) -> bool:
    """Tell whether a JSON table follows 8 bytes that are not all printable, as they would be in text."""
    return _START_OF_TABLE.match(head, 8) is not None and not _PRINTABLE_START.match(head)


def open_file(path: Path, request: Request) -> Matrix:
    table, data_start = _read_table(path)
    key = request.choose(quoted(path), {key: tuple(entry["shape"]) for key, entry in table.items()})
    name = member_name(quoted(path), key)
    entry = table[key]
    if entry["dtype"] not in _TYPES:
        raise InputError(f"{name} has type {quoted(entry['dtype'])}: convert it to bfloat16 or a wider type")
    dtype = as_dtype(_TYPES[entry["dtype"]])
    shape = tuple(entry["shape"])
    start, stop = entry["data_offsets"]
    needed = math.prod(shape) * dtype.itemsize
    if needed != stop - start:
        raise InputError(
            f"{name} is damaged: its shape needs {needed:,} bytes, not {stop - start:,}; write it again"
        )
    return open_raw(path, name, shape, dtype, data_start + start)


def _read_table(path: Path) -> tuple[dict[str, Any], int]:
    """Return the table's entry for each tensor, and the file position from which their offsets count."""
    name = quoted(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        require_short_index(name, length)
        if 8 + length > path.stat().st_size:
            raise DamagedFileError(
                f"{name} is truncated within its header of {length:,} bytes; copy it again"
            )
        text = file.read(length)
    damaged = InputError(f"{name} has a damaged safetensors header; write it again")
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged from error
    table.pop("__metadata__", None)
    if not all(map(_is_valid_entry, table.values())):
        raise damaged
    return table, 8 + length


def _is_valid_entry(entry: object) -> bool:
    """Tell whether a tensor's entry has a type, and a shape and two offsets that are integers from 0 up."""
    match entry:
        case {"dtype": str(), "shape": [*sides], "data_offsets": [start, stop]}:
            return all(type(number) is int and number >= 0 for number in (*sides, start, stop))
    return False
