"""Carry the names of a matrix's rows and columns, and check that two operands agree on them.

There may be many millions, and each takes about 60 bytes as a Python string. So blockmm itself goes through
them a piece at a time, and they are loaded whole only when a user asks for them.
"""

import pickle
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from blockmm.errors import InputError, log, quoted
from blockmm.matrix.selection import Indices
from blockmm.util.dtypes import Array
from blockmm.util.geometry import ceil_div

PIECE_LENGTH = 4096  # so many labels are handled at once

# The names that blockmm, xarray and NetCDF give to a dimension that the user did not name.
_GENERIC_DIMENSION = re.compile(r"row|column|(phony_)?dim_\d+")


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of one side of a matrix: of its rows, or of its columns.

    `Labels()` stands for a side that has none. A format gives a function that loads them, which can be
    pickled and may be called several times. It returns a list, a range, an array or a pandas index. If the
    labels are in a file it should yield such parts in turn, since only then do they stay within the budget.
    """

    load: Callable[[], Any] | None = None
    dimension: str | None = None  # the name of the side itself, as xarray has it
    # Whether they are only the numbers that pandas gives to a side without labels. These are never shown,
    # but they are checked for alignment, because pandas would match by them.
    are_positions: bool = False
    column: str | None = None  # the table's column from which the labels were taken
    length: int | None = None  # the length of the side, which is set once the labels belong to a matrix
    # The name and the type of each item, if the labels are the tuples of a stacked xarray index.
    levels: tuple[tuple[str, str], ...] = ()
    _loaded: list[Array] = field(default_factory=list, init=False, repr=False)  # empty, or the one array
    _packed: list[bytes] = field(default_factory=list, init=False, repr=False)  # empty, or all the pieces

    @classmethod
    def of(cls, values: Any, dimension: str | None = None) -> "Labels":
        """Return labels that are in memory already."""
        return cls(_InMemory(np.asarray(values) if isinstance(values, list | tuple) else values), dimension)

    @property
    def has_values(self) -> bool:
        """Whether users see labels on this side. Asking loads nothing."""
        return self.load is not None and not self.are_positions

    @property
    def values(self) -> Array | None:
        """The labels as users see them, loaded whole, or None if the side has none."""
        return self._array() if self.has_values else None

    def _array(self) -> Array:
        """Load the labels whole and once, even if they are only positions."""
        if not self._loaded:
            if isinstance(self.load, _Slice) and not self._packed:
                self._loaded.append(self.load.whole._array()[self.load.part])
            else:
                self._loaded.append(np.concatenate(list(self.pieces()) or [np.empty(0, object)]))
        return self._loaded[0]

    def pieces(self, first: int = 0) -> Iterator[Array]:
        """Yield the labels `PIECE_LENGTH` at a time, from the piece numbered `first` on."""
        assert self.load
        if self._packed:
            return (pickle.loads(zlib.decompress(piece)) for piece in self._packed[first:])
        loaded = self._loaded[0] if self._loaded else self.load()
        if isinstance(loaded, Iterator):
            return islice(_as_pieces(loaded), first, None)
        return _as_pieces([loaded[first * PIECE_LENGTH :]])

    def pack(self, max_bytes: int) -> bool:
        """Keep a compressed copy of labels that are in a file, so that the file is not needed again.

        Return False, and keep nothing, if the copy would exceed `max_bytes`.
        """
        if not self.has_values or self._loaded or self._packed or isinstance(self.load, _InMemory):
            return True
        # Prefer the whole side, or a loop over a matrix's slices would read its file once for each.
        if isinstance(self.load, _Slice) and self.load.whole.pack(max_bytes):
            return True
        packed = []
        for piece in self.packed_pieces():
            packed.append(piece)
            max_bytes -= len(piece)
            if max_bytes < 0:
                return False
        self._packed[:] = packed
        return True

    @property
    def packed_bytes(self) -> int:
        """The memory that `pack` has taken for these labels."""
        if isinstance(self.load, _Slice) and not self._packed:
            return self.load.whole.packed_bytes
        return sum(map(len, self._packed))

    def packed_pieces(self) -> Iterator[bytes]:
        """Yield the pieces as `pack` keeps them. They never leave the program, and pickle keeps any type."""
        return (zlib.compress(pickle.dumps(piece), level=1) for piece in self.pieces())

    @property
    def name(self) -> str | None:
        """The side's dimension, unless that is a library's default, which says nothing about the side."""
        if self.dimension is None or _GENERIC_DIMENSION.fullmatch(self.dimension):
            return None
        return self.dimension

    def __getitem__(self, part: slice | Array) -> "Labels":
        """Return the labels of a slice with a step of 1, or at an array of positions, without loading any."""
        load = None if self.load is None else _Slice(self, part)
        if not isinstance(part, slice):
            return replace(self, load=load, length=len(part))
        length = None if self.length is None else len(range(self.length)[part])
        return replace(self, load=load, length=length)


Sides = tuple[Labels, Labels]  # the labels of the rows, and those of the columns
UNLABELLED: Sides = Labels(), Labels()


@dataclass(frozen=True, eq=False)
class _InMemory:
    """The `load` of labels that the user holds anyway, and which therefore cost nothing to keep."""

    values: Any

    def __call__(self) -> Any:
        return self.values


@dataclass(frozen=True, eq=False)
class _Slice:
    """The `load` of a part of other labels."""

    whole: Labels
    part: slice | Array

    def __call__(self) -> Iterator[Array]:
        if not isinstance(self.part, slice):
            yield from self._gather(self.part)
            return
        length = len(self.whole._array()) if self.whole.length is None else self.whole.length
        positions = range(length)[self.part]
        first, offset = divmod(positions.start, PIECE_LENGTH)
        remaining = len(positions)
        for piece in self.whole.pieces(first):
            selected = piece[offset : offset + remaining]
            yield selected
            offset = 0
            remaining -= len(selected)
            if not remaining:
                return

    def _gather(self, positions: Array) -> Iterator[Array]:
        """Yield the labels at some positions, in one pass. They are held at once only if out of order."""
        if not Indices(positions).is_sorted:
            distinct, order = np.unique(positions, return_inverse=True)
            yield np.concatenate(list(self._gather(distinct)))[order]
            return
        for number, piece in enumerate(self.whole.pieces()):
            first = number * PIECE_LENGTH
            start, stop = np.searchsorted(positions, [first, first + PIECE_LENGTH])
            yield piece[positions[start:stop] - first]
            if stop == len(positions):
                return


def cut_into_parts(array: Any) -> Iterator[slice]:
    """Return slices in which to read the labels in an HDF5 or zarr array, decoding each chunk once."""
    chunk_length = array.chunks[0] if array.chunks else 1
    step = ceil_div(PIECE_LENGTH, chunk_length) * chunk_length
    return (slice(start, start + step) for start in range(0, max(1, array.shape[0]), step))


def _as_pieces(parts: Iterable[Any]) -> Iterator[Array]:
    """Regroup parts of any lengths as arrays of `PIECE_LENGTH` labels, of which the last may be shorter."""
    waiting: list[Array] = []
    count = 0
    for part in parts:
        start = 0
        # An empty part is passed on too, since it has the type of the labels.
        while start < max(1, len(part)):
            stop = start + PIECE_LENGTH - count
            waiting.append(_as_array(part[start:stop]))
            count += len(waiting[-1])
            start = stop
            if count == PIECE_LENGTH:
                yield np.concatenate(waiting)
                waiting = []
                count = 0
    if waiting:
        yield np.concatenate(waiting)


def _as_array(part: Any) -> Array:
    """Convert some labels to an array. Bytes are decoded as UTF-8."""
    if isinstance(part, range):
        return np.arange(part.start, part.stop, part.step)
    # The items of a list stay as they are, even if they are tuples or of mixed types.
    array = np.fromiter(part, object, len(part)) if isinstance(part, list) else np.asarray(part)
    # h5py gives text as an array of objects, all of which are bytes.
    if array.dtype == object and len(array) and all(isinstance(label, bytes) for label in array):
        return np.array([label.decode("utf-8", "replace") for label in array], object)
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def concatenate_labels(name: str, parts: list[Labels]) -> Labels:
    """Return the row labels of the stacked matrix `name`, given those of each shard.

    It has labels only if all the shards have them, and all from a column of the same name.
    """
    are_labelled = [part.has_values for part in parts]
    columns = dict.fromkeys(part.column for part in parts)
    if len(columns) > 1 and any(are_labelled):
        listed = ", ".join("none" if column is None else quoted(column) for column in columns)
        log.warning(
            "the shards of %s have their labels in different columns (%s), so its rows are numbered instead: "
            "name the one that is meant 'id'",
            name,
            listed,
        )
    is_labelled = all(are_labelled) and len(columns) == 1
    load = partial(_load_concatenated, parts) if is_labelled else None
    return Labels(load, parts[0].dimension, column=parts[0].column, levels=parts[0].levels)


def _load_concatenated(parts: list[Labels]) -> Iterator[Array]:
    for part in parts:
        yield from part.pieces()


def require_aligned(a: Sides, b: Sides, what: tuple[str, str] = ("A's columns", "B's rows")) -> None:
    """Check the labels of the side that `a @ b` sums over. Messages call the two sets of labels `what`."""
    advice = "transpose the one that has the other's name on its other side"
    check_alignment(a[1], b[0], what, advice=advice if _one_needs_transposing(a, b) else None)


def check_alignment(
    ours: Labels, theirs: Labels, what: tuple[str, str], *, refuses: bool = True, advice: str | None = None
) -> None:
    """Check two sides of one length that are about to be matched by position. Messages call them `what`.

    pandas and xarray match by label instead. They would give another answer if the same labels come in
    another order, so that is an error, unless `refuses` is false. Any other difference gets a notice.
    `advice` is added to the notice about sides of different names.
    """
    have_other_names = bool(ours.name and theirs.name and ours.name != theirs.name)
    if have_other_names:
        log.warning(
            "%s are %s and %s are %s; they are matched by position%s",
            *(what[0], quoted(str(ours.name)), what[1], quoted(str(theirs.name))),
            f". If that is not meant, {advice}" if advice else "",
        )
    if ours is theirs or not ours.load or not theirs.load:
        return
    example, is_permutation = _compare(ours, theirs)
    if is_permutation:
        problem = f"{what[0]} and {what[1]} have the same labels in another order ({example})"
        # Sides of different names need not be the same thing, so their order is only doubtful.
        if refuses and not have_other_names:
            raise InputError(
                f"{problem}: reindex one by the other, or give a plain copy (np.array) to match by position"
            )
        log.warning("%s, and are matched by position", problem)
    elif example and ours.has_values and theirs.has_values and not have_other_names:
        log.warning("%s and %s have different labels (%s), and are matched by position", *what, example)


def _one_needs_transposing(a: Sides, b: Sides) -> bool:
    """Tell whether exactly one operand has, as its outer side, the dimension that the other sums over."""
    (a_outer, a_inner), (b_inner, b_outer) = a, b
    pairs = (a_inner, b_outer), (b_inner, a_outer)
    same_named = [outer for inner, outer in pairs if inner.name and outer.name == inner.name]
    # Two sides of one name but different lengths cannot be the same dimension.
    return len(same_named) == 1 and same_named[0].length == a_inner.length


def _compare(ours: Labels, theirs: Labels) -> tuple[str | None, bool]:
    """Describe the first place where two sides differ, if any, and tell whether only their order differs."""
    example = None
    # A sum of 64-bit hashes does not depend on the order, so nothing has to be held for sorting.
    hash_difference = 0
    for number, (our_piece, their_piece) in enumerate(zip(ours.pieces(), theirs.pieces(), strict=False)):
        with suppress(TypeError):  # pandas's NA is neither equal nor unequal, so it is compared as text.
            if np.array_equal(our_piece, their_piece):
                continue
        left, right = as_text(our_piece), as_text(their_piece)
        hash_difference += sum(map(hash, left)) - sum(map(hash, right))
        differing = (index for index, pair in enumerate(zip(left, right, strict=False)) if pair[0] != pair[1])
        if example is None and (index := next(differing, None)) is not None:
            position = number * PIECE_LENGTH + index
            example = f"at position {position:,}, {quoted(left[index])} meets {quoted(right[index])}"
    return example, example is not None and hash_difference == 0


def as_text(values: Array) -> list[str]:
    """Convert labels to strings, so that those of any two types can be compared."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[ns]")  # Equal dates must be spelt alike, whatever their unit.
    items = values.tolist() if values.dtype.kind == "O" else values
    return [str(item) for item in items]
