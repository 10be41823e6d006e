"""Store a result's labels as JSON, and read them back only when they are asked for.

A result holds two things: a short outline among its metadata, and the labels themselves, which may be long
and so are written and read a piece at a time. Both are part of the stored format. The labels look like this:

    [{"dimension": "gene", "type": "|O", "values": ["CD4", "CD8A"]}, {"dimension": null}]
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import zip_longest
from typing import IO, Any

import numpy as np

from blockmm.matrix.labels import Labels, Sides
from blockmm.util.dtypes import Array, DType

# Opens the stored labels, at their first byte.
Opener = Callable[[], AbstractContextManager[IO[bytes]]]

_READ_BYTES = 1 << 16
# No label or name can match this, since a quote within a string is escaped.
_START_OF_VALUES = re.compile(r'"type": "([^"]*)", "values": \[')
_MAX_START_LENGTH = 100


def outline_labels(sides: Sides) -> list[list[Any]]:
    """Return each side's name and whether it has labels, so that a result opens without reading them."""
    return [[labels.name, labels.has_values] for labels in sides]


def describe_labels(sides: Sides) -> dict[str, Any] | None:
    """Return what `decode_labels` needs among the metadata, or None if no side has labels or a name."""
    if not any(labels.name or labels.has_values for labels in sides):
        return None
    levels = [labels.levels for labels in sides]
    return {"sides": outline_labels(sides)} | ({"levels": levels} if any(levels) else {})


def encode_labels(sides: Sides) -> Iterator[bytes]:
    """Yield the labels of both sides as pieces of one JSON document."""
    for opening, labels in zip(("[", ", "), sides, strict=True):
        yield f'{opening}{{"dimension": {json.dumps(labels.name)}'.encode()
        if labels.has_values:
            yield from _encode_values(labels)
        yield b"}"
    yield b"]"


def are_stored_alike(ours: Sides, theirs: Sides) -> bool:
    """Tell whether two sets of labels would give the same stored bytes."""
    return all(left == right for left, right in zip_longest(encode_labels(ours), encode_labels(theirs)))


def _encode_values(labels: Labels) -> Iterator[bytes]:
    dtype = _common_dtype(labels)
    yield f', "type": "{dtype.str}", "values": ['.encode()
    separator = ""
    for piece in filter(len, labels.pieces()):
        items = json.dumps(_as_plain_list(piece.astype(dtype, copy=False)), default=_as_json_value)
        yield (separator + items[1:-1]).encode()
        separator = ", "
    yield b"]"


def _common_dtype(labels: Labels) -> DType:
    """Return the type that the labels have when they are loaded whole."""
    dtypes = set()
    for piece in labels.pieces():
        if piece.dtype.kind in "OT":  # NumPy's strings of variable width are stored as objects are.
            return np.dtype(object)
        dtypes.add(piece.dtype)
    return np.result_type(*dtypes or [object])


def _as_plain_list(values: Array) -> Any:
    if values.dtype.kind in "Mfc":
        return values.astype(str).tolist()  # JSON has no dates, no complex numbers and no NaN.
    if values.dtype.kind == "m":
        return values.view(np.int64).tolist()  # A duration's unit is recorded in its type.
    return values.tolist()


def _as_json_value(label: object) -> object:
    """Convert an item of an object array that the json module does not know."""
    return label.item() if isinstance(label, np.number) else str(label)


def decode_labels(description: dict[str, Any], open_labels: Opener) -> Sides:
    """Return lazy labels, given what `describe_labels` gave and a way to read what `encode_labels` gave."""
    sides: list[Labels] = []
    for (name, has_values), levels in zip_longest(description["sides"], description.get("levels", ())):
        earlier_lists = sum(labels.has_values for labels in sides)
        load = partial(_decode_values, open_labels, earlier_lists) if has_values else None
        sides.append(Labels(load, name, levels=tuple(map(tuple, levels or ()))))
    return sides[0], sides[1]


def _decode_values(open_labels: Opener, earlier_lists: int) -> Iterator[Any]:
    """Yield one side's labels in parts. The document has `earlier_lists` lists of labels before them."""
    with open_labels() as file:
        # The json module writes only ASCII, so a block never ends within a character.
        blocks = (block.decode() for block in iter(partial(file.read, _READ_BYTES), b""))
        text = ""
        for _ in range(earlier_lists + 1):
            while not (start := _START_OF_VALUES.search(text)):
                text = text[-_MAX_START_LENGTH:] + _next_block(blocks)
            dtype = np.dtype(start[1])
            text = text[start.end() :]
        for items in _parse_list(text, blocks):
            if dtype.hasobject:
                # JSON turned the tuples of a pandas MultiIndex into lists.
                yield [tuple(item) if isinstance(item, list) else item for item in items]
            else:
                yield np.array(items).astype(dtype)


def _next_block(blocks: Iterator[str]) -> str:
    block = next(blocks, None)
    if block is None:
        raise ValueError("its labels are cut short or damaged")
    return block


def _parse_list(text: str, blocks: Iterator[str]) -> Iterator[list[Any]]:
    """Yield the items of a long JSON list in parts. `text` follows its "[", and `blocks` follow `text`.

    The text at hand is cut at its last comma or brace, closed and parsed. That fails if the cut is within a
    label, and an earlier one is then tried.
    """
    decoder = json.JSONDecoder()
    limit = len(text)
    while True:
        cut = max(text.rfind(",", 0, limit), text.rfind("}", 0, limit))
        if cut < 0:
            text += _next_block(blocks)
            limit = len(text)
            continue
        closed = f"[{text[:cut]}]"
        try:
            items, end = decoder.raw_decode(closed)
        except json.JSONDecodeError as error:
            limit = min(cut, error.pos)
            continue
        yield items
        if end < len(closed):  # The list's own bracket came before the one that was added.
            return
        text = text[cut + 1 :]
        limit = 0
