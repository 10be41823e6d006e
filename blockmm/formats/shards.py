"""Stack several matrices, the shards, as the consecutive rows of one, without copying them.

Each shard is a `Matrix`. Its `sides` are its numbers of rows and columns, with a vector as one row. Its
`view` reads its entries as they are stored, which is the transpose if the shard is `transposed`.
"""

import bisect
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from blockmm.errors import InputError, log
from blockmm.formats.files import digest
from blockmm.matrix.capabilities import Selective, Sequential, Stacked
from blockmm.matrix.gather import read_selection
from blockmm.matrix.labels import check_alignment, concatenate_labels
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import is_sequential, scan_by_reading
from blockmm.matrix.selection import Selection, as_array, positions_of
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import FLOAT32, Array, is_bfloat16
from blockmm.util.geometry import Box, cut, overlap


class ShardedSource(Stacked, Sequential, Selective):
    """Reads each rectangle from the shards that it touches. They may differ in format, type and orientation.

    A source is stored row by row. So if most rows are in shards that are stored by column, `by_column` makes
    this the source of the transpose, in which the shards lie side by side.
    """

    def __init__(
        self, name: str, shards: Sequence[Matrix], shard_names: Sequence[str], by_column: bool
    ) -> None:
        self.name = name
        self._shards = list(shards)
        self._shard_names = list(shard_names)
        self._by_column = by_column
        *self._first_rows, height = accumulate((shard.sides[0] for shard in shards), initial=0)
        width = shards[0].sides[1]
        self.shape = (width, height) if by_column else (height, width)
        dtypes = {shard.dtype for shard in shards}
        if len(dtypes) == 1:
            self.dtype = shards[0].dtype
        else:
            # NumPy cannot promote bfloat16 with every type, and float32 holds it exactly.
            self.dtype = np.result_type(*(FLOAT32 if is_bfloat16(dtype) else dtype for dtype in dtypes))
        # A scan goes shard by shard if some shard, such as a text, can be streamed but not read in parts.
        self.is_sequential = not by_column and any(is_sequential(shard.view) for shard in shards)
        self.layout = self._combined_layout()

    @property
    def children(self) -> tuple[Source, ...]:
        return tuple(shard.view for shard in self._shards)

    def _needs_copy(self, shard: Matrix) -> bool:
        """Tell whether a shard's entries must be transposed or converted after they are read."""
        return shard.transposed != self._by_column or shard.dtype != self.dtype

    def _combined_layout(self) -> StorageLayout:
        """Return the worst case over the shards: the slowest medium, largest chunk and most scratch."""
        chunks = []
        scratch = 0
        for shard in self._shards:
            layout = shard.view.layout
            chunks.append(layout.chunk if shard.transposed == self._by_column else layout.chunk[::-1])
            copy_bytes = shard.dtype.itemsize if self._needs_copy(shard) else 0
            scratch = max(scratch, layout.scratch_per_entry + copy_bytes)
        media = {shard.view.layout.medium for shard in self._shards}
        rows, columns = max(chunks, key=lambda chunk: chunk[0] * chunk[1])
        medium = max(media, key=("memory", "file", "chunks").index)
        return StorageLayout(medium, (rows, columns), scratch)

    def read(self, box: Box, into: Array) -> None:
        if self._by_column:
            box, into = box.T, into.T
        first_shard = bisect.bisect_right(self._first_rows, box.rows.start) - 1
        stop_shard = bisect.bisect_left(self._first_rows, box.rows.stop)
        for index in range(first_shard, stop_shard):
            shard = self._shards[index]
            first_row = self._first_rows[index]
            rows = overlap(box.rows, range(first_row, first_row + shard.sides[0]))
            in_shard = Box(range(rows.start - first_row, rows.stop - first_row), box.columns)
            target = into[Box(rows, box.columns).within(box)]
            if shard.transposed:
                self._read_shard(shard, in_shard.T, target.T)
            else:
                self._read_shard(shard, in_shard, target)

    def _read_shard(self, shard: Matrix, box: Box, into: Array) -> None:
        """Read a box of one shard. `box` and `into` are oriented as that shard is stored."""
        # A shard's chunks start at its own first row, so a box that the caller aligned with our chunks may
        # straddle more of the shard's. Cutting it again bounds the memory for decoding them.
        layout = shard.view.layout
        pieces = layout.pieces(box, box.area) if layout.medium == "chunks" else [box]
        for piece in pieces:
            if self._needs_copy(shard):
                stored = np.empty(piece.shape, shard.dtype)
                shard.view.read(piece, stored)
                into[piece.within(box)] = stored
            else:
                shard.view.read(piece, into[piece.within(box)])

    def read_selection(self, selection: Selection, into: Array) -> None:
        """Have each shard read its own part, since only it knows where its chunks begin."""
        if self._by_column:
            selection, into = selection.T, into.T
        rows = as_array(selection.rows)
        owners = np.searchsorted(self._first_rows, rows, "right") - 1
        for index in np.unique(owners):
            shard = self._shards[index]
            is_own = owners == index
            part = Selection(positions_of(rows[is_own] - self._first_rows[index]), selection.columns)
            part = part.T if shard.transposed else part
            stored = np.empty(part.shape, shard.dtype)
            read_selection(shard.view, part, stored)
            into[is_own] = stored.T if shard.transposed else stored

    def scan(self, entries: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """Yield a box about `entries` at a time. A scan of everything lets sequential shards stream."""
        if not self.is_sequential or box not in (None, Box.of(self.shape)):
            yield from scan_by_reading(self, entries, box)
            return
        for shard, first_row in zip(self._shards, self._first_rows, strict=True):
            for (rows, columns), values in _scan_by_rows(shard, entries):
                shifted = Box(range(rows.start + first_row, rows.stop + first_row), columns)
                yield shifted, np.ascontiguousarray(values, self.dtype)

    def for_standardizing(self, missing: float | None) -> tuple[Source, float | None]:
        """Make the shards' missing entries recognisable, so that a line's mean and scale can leave them out.

        A file may declare a fill value for missing entries, as NetCDF does, which is then read as NaN.
        `missing` is the marker that the user gave, if any. Return the source to take statistics of, and the
        one marker that all of its shards use.
        """
        declared = self._shards
        if any(shard.nan_is_missing for shard in declared):
            # xarray declares NaN by default, so a stack in which only some shards do is no contradiction.
            declared = [
                replace(shard, nan_is_missing=True) if missing is None or shard.dtype.kind == "f" else shard
                for shard in declared
            ]
        shards, markers = zip(*(shard.for_standardizing(missing) for shard in declared), strict=True)
        if len({str(marker) for marker in markers}) > 1:  # as text, since NaN does not equal itself
            raise InputError(f"only some shards of {self.name} declare missing values: give missing=np.nan")
        if list(shards) == self._shards:
            return self, markers[0]
        marked = ShardedSource(self.name, shards, self._shard_names, self._by_column)
        marked.patterns = self.patterns  # the globs that found the shards
        return marked, markers[0]

    @property
    def identity(self) -> Hashable:
        """A key that shows, within this process, that two operands are the same shards, as in A @ A.T."""
        return tuple((shard.view.identity, shard.transposed) for shard in self._shards)

    def fingerprint(self) -> Fingerprint | None:
        """Digest each entry of the shards' fingerprints, so that the size does not grow with their number."""
        fingerprints = [content for shard in self._shards if (content := shard.fingerprint()) is not None]
        if len(fingerprints) < len(self._shards):
            return None
        combined: Fingerprint = {"shards": len(fingerprints)}
        for key in sorted({key for content in fingerprints for key in content}):
            # The whole matrix's fingerprint has its own shape, type and orientation.
            name = f"shards' {key}" if key in ("shape", "type", "orientation") else key
            combined[name] = digest([content.get(key) for content in fingerprints])
        return combined

    @property
    def notes(self) -> dict[str, Any]:
        return {"shards": self._shard_names, "row_offsets": self._first_rows}


def _scan_by_rows(shard: Matrix, entries: int) -> Iterator[tuple[Box, Array]]:
    """Yield a shard's values from the top down, about `entries` at a time."""
    if is_sequential(shard.view) and not shard.transposed:
        yield from shard.scan(entries)
        return
    height, width = shard.sides
    for rows in cut(range(height), max(1, entries // max(1, width))):
        band = Box(rows, range(width))
        yield band, shard.read(band)


def stack(name: str, shards: Sequence[Matrix], shard_names: Sequence[str]) -> Matrix:
    """Stack matrices as `np.vstack` does, where a vector is one row."""
    # np.array([]) would count as a row, and has neither the width nor the type of the others.
    kept = [index for index, shard in enumerate(shards) if not (shard.is_vector and shard.sides[1] == 0)]
    kept = kept or [0]
    # The first shard that has rows sets the width. Other shards without rows are dropped if they disagree.
    model = next((shards[index] for index in kept if shards[index].sides[0]), shards[kept[0]])

    def is_like_model(shard: Matrix) -> bool:
        return shard.sides[1] == model.sides[1] and shard.dtype == model.dtype

    kept = [index for index in kept if shards[index].sides[0] or is_like_model(shards[index])]
    shards = [shards[index] for index in kept]
    shard_names = [shard_names[index] for index in kept]
    for shard in shards:
        _require_same_columns(name, model, shard)

    height = sum(shard.sides[0] for shard in shards)
    rows_stored_by_column = sum(shard.sides[0] for shard in shards if shard.transposed)
    by_column = 2 * rows_stored_by_column > height
    matrix = Matrix(ShardedSource(name, shards, shard_names, by_column), transposed=by_column)
    _warn_of_rounding(matrix, shards)
    row_labels = [shard.labels[0] for shard in shards if shard.sides[0] or shard is model]
    matrix = matrix.labelled(concatenate_labels(name, row_labels), model.labels[1])
    # `axes` is the shape of an array that was flattened to a matrix. The stack has that of its shards.
    return replace(matrix, axes=(height, *model.axes[1:])) if model.axes else matrix


def _warn_of_rounding(stacked: Matrix, shards: Sequence[Matrix]) -> None:
    """Give a notice if promotion may change values. Only 64-bit integers have no float that holds them."""
    if stacked.dtype.kind not in "fc":
        return
    wide = next((shard for shard in shards if shard.dtype in (np.int64, np.uint64)), None)
    if wide is not None:
        log.warning(
            "the shards of %s differ in type and are read as %s, which rounds any %s beyond 2**53 in %s: "
            "to keep those exact, save all the shards in one integer type",
            *(stacked.name, stacked.dtype, wide.dtype, wide.name),
        )


def _require_same_columns(name: str, model: Matrix, shard: Matrix) -> None:
    if shard.sides[1] != model.sides[1]:
        raise InputError(
            f"the shards of {name} differ in width: {model.name} has {model.sides[1]:,} columns "
            f"and {shard.name} has {shard.sides[1]:,}; pick one matrix's with a glob or a list"
        )
    what = f"the columns of {model.name}", f"those of {shard.name}"
    if model.labels[1].load and shard.labels[1].load:
        check_alignment(model.labels[1], shard.labels[1], what)
