"""Several matrices that are the consecutive rows of one."""

import bisect
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, log
from blockmm.formats.files import digest
from blockmm.matrix.capabilities import Sequential, Stacked
from blockmm.matrix.labels import Labels, joined, require_aligned
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import is_sequential, scan_by_reading
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import FLOAT32, Array, is_bfloat16
from blockmm.util.geometry import Box, cut, overlap

_NUMBER = re.compile(r"([0-9]+)")
_LISTED_GAPS = 5


class ShardedSource(Stacked, Sequential):
    def __init__(self, name: str, shards: Sequence[Matrix], labels: Sequence[str], by_column: bool) -> None:
        """`by_column`: this is the source of the transpose, in which the shards lie side by side."""
        self.name = name
        self._shards = list(shards)
        self._labels = list(labels)
        self._by_column = by_column
        *self._offsets, height = accumulate((shard.sides[0] for shard in shards), initial=0)
        width = shards[0].sides[1]
        self.shape = (width, height) if by_column else (height, width)
        dtypes = {shard.dtype for shard in shards}
        self.dtype = (
            shards[0].dtype
            if len(dtypes) == 1
            else np.result_type(*(FLOAT32 if is_bfloat16(each) else each for each in dtypes))
        )
        self.is_sequential = not by_column and any(is_sequential(shard.view) for shard in shards)
        self.layout = self._combined_storage()

    @property
    def children(self) -> tuple[Source, ...]:
        return tuple(shard.view for shard in self._shards)

    def _combined_storage(self) -> StorageLayout:
        chunks, scratch = [], 0
        for shard in self._shards:
            storage, is_turned = shard.view.layout, shard.transposed != self._by_column
            chunks.append(storage.chunk[::-1] if is_turned else storage.chunk)
            is_copied = is_turned or shard.dtype != self.dtype
            scratch = max(scratch, storage.scratch_per_entry + (shard.dtype.itemsize if is_copied else 0))
        media = {shard.view.layout.medium for shard in self._shards}
        rows, columns = max(chunks, key=lambda chunk: chunk[0] * chunk[1])
        medium = max(media, key=("memory", "file", "chunks").index)
        return StorageLayout(medium, (rows, columns), scratch)

    def read(self, box: Box, into: Array) -> None:
        if self._by_column:
            box, into = box.T, into.T
        first = bisect.bisect_right(self._offsets, box.rows.start) - 1
        for index in range(first, bisect.bisect_left(self._offsets, box.rows.stop)):
            shard, offset = self._shards[index], self._offsets[index]
            rows = overlap(box.rows, range(offset, offset + shard.sides[0]))
            part = Box(range(rows.start - offset, rows.stop - offset), box.columns)
            target = into[Box(rows, box.columns).within(box)]
            self._read_shard(shard, *((part.T, target.T) if shard.transposed else (part, target)))

    def _read_shard(self, shard: Matrix, box: Box, into: Array) -> None:
        # Each shard's chunks start at its own first row, so the caller's cut does not bound what is touched.
        is_chunked = shard.view.layout.medium == "chunks"
        for piece in shard.view.layout.pieces(box, box.area) if is_chunked else [box]:
            if shard.transposed == self._by_column and shard.dtype == self.dtype:
                shard.view.read(piece, into[piece.within(box)])
            else:
                turned = np.empty(piece.shape, shard.dtype)
                shard.view.read(piece, turned)
                into[piece.within(box)] = turned

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        if not self.is_sequential or box not in (None, Box.of(self.shape)):
            yield from scan_by_reading(self, entries, box)
            return
        for shard, offset in zip(self._shards, self._offsets, strict=True):
            height, width = shard.sides
            bands = (Box(rows, range(width)) for rows in cut(range(height), max(1, entries // max(1, width))))
            is_in_order = is_sequential(shard.view) and not shard.transposed
            for (rows, columns), values in (
                shard.scan(entries) if is_in_order else ((each, shard.read(each)) for each in bands)
            ):
                yield (
                    Box(range(rows.start + offset, rows.stop + offset), columns),
                    np.ascontiguousarray(values, self.dtype),
                )

    def for_standardizing(self, missing: float | None) -> tuple[Source, float | None]:
        shards, markers = zip(*(shard.for_standardizing(missing) for shard in self._shards), strict=True)
        if len({*map(str, markers)}) > 1:
            raise InputError(f"only some shards of {self.name} declare missing values: give missing=np.nan")
        if list(shards) == self._shards:
            return self, markers[0]
        marked = ShardedSource(self.name, shards, self._labels, self._by_column)
        marked.patterns = self.patterns
        return marked, markers[0]

    @property
    def identity(self) -> Hashable:
        return tuple((shard.view.identity, shard.transposed) for shard in self._shards)

    def fingerprint(self) -> Fingerprint | None:
        prints = [content for shard in self._shards if (content := shard.fingerprint()) is not None]
        if len(prints) < len(self._shards):
            return None
        keys = sorted({key for content in prints for key in content})
        # Shape, type and orientation are the whole matrix's keys as well.
        names = {key: f"shards' {key}" if key in ("shape", "type", "orientation") else key for key in keys}
        return {"shards": len(prints)} | {names[key]: digest([p.get(key) for p in prints]) for key in keys}

    @property
    def notes(self) -> dict[str, Any]:
        return {"shards": self._labels, "row_offsets": self._offsets}


def stack(name: str, shards: Sequence[Matrix], labels: Sequence[str]) -> Matrix:
    """As `np.vstack`: a vector is one row."""
    # np.array([]) has neither the width nor the type of the others.
    kept = [index for index, shard in enumerate(shards) if not (shard.is_vector and not shard.sides[1])] or [
        0
    ]
    first = max((shards[index] for index in kept), key=lambda shard: bool(shard.sides[0]))
    kept = [
        index
        for index in kept
        if shards[index].sides[0]
        or (shards[index].sides[1], shards[index].dtype) == (first.sides[1], first.dtype)
    ]
    shards, labels = [shards[index] for index in kept], [labels[index] for index in kept]
    for shard in shards:
        if shard.sides[1] != first.sides[1]:
            raise InputError(
                f"the shards of {name} differ in width: {first.name} has {first.sides[1]:,} columns "
                f"and {shard.name} has {shard.sides[1]:,}; pick one matrix's with a glob or a list"
            )
        ours, theirs = first.labels[1], shard.labels[1]
        if ours.load and theirs.load:
            require_aligned(
                (Labels(), ours),
                (theirs, Labels()),
                (f"the columns of {first.name}", f"those of {shard.name}"),
            )
    by_column = sum(shard.sides[0] * (1 if shard.transposed else -1) for shard in shards) > 0
    matrix = Matrix(ShardedSource(name, shards, labels, by_column), by_column)
    rows = [shard.labels[0] for shard in shards if shard.sides[0] or shard is first]
    matrix = matrix.labelled(joined(name, rows), first.labels[1])
    return replace(matrix, axes=(matrix.sides[0], *first.axes[1:])) if first.axes else matrix


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """With 2 before 10. Names of one length, perhaps padded in hexadecimal, keep their plain order."""
    paths = list(paths)
    if len({len(str(path)) for path in paths}) == 1:
        return sorted(paths, key=str)

    def key(path: Path) -> tuple[list[str | int], str]:
        parts = _NUMBER.split(str(path))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)

    return sorted(paths, key=key)


def warn_of_numbering(name: str, labels: Sequence[str]) -> None:
    """Where names differ only in one number, it should count up in steps of one."""
    families: defaultdict[tuple[str, ...], list[list[int]]] = defaultdict(list)
    for label in labels:
        parts = _NUMBER.split(label)
        families[tuple(parts[::2])].append([int(number) for number in parts[1::2]])
    for words, members in families.items():
        places = list(zip(*members, strict=True))
        varying = [index for index, numbers in enumerate(places) if len(set(numbers)) > 1]
        if len(varying) != 1:
            continue
        place = varying[0]
        numbers = places[place]
        if list(numbers) != sorted(numbers):
            log.warning("the shards of %s are not in numeric order; they are stacked as listed", name)
        gaps = [range(low + 1, high) for low, high in pairwise(sorted(numbers)) if high > low + 1]
        if gaps:
            listed = [str(gap[0]) if gap[0] == gap[-1] else f"{gap[0]}–{gap[-1]}" for gap in gaps]
            more = ", …" if len(gaps) > _LISTED_GAPS else ""
            log.warning(
                "the shards of %s skip %s%s: are rows missing?", name, ", ".join(listed[:_LISTED_GAPS]), more
            )
        is_counted = words[place + 1] in ("-of-", "_of_") and place + 1 < len(places)
        if is_counted and len(numbers) < (total := places[place + 1][0]):
            log.warning("%s has %d of %d shards: are rows missing?", name, len(numbers), total)
