"""Carry the user's options to each format, and word the refusals that all the formats share."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from blockmm.errors import InputError, MissingFileError, RefusalError, log, quoted
from blockmm.matrix.labels import Labels
from blockmm.util.dtypes import DType
from blockmm.util.units import format_shape

# The most bytes that a file's header or table of contents may take, since it is parsed whole in memory.
MAX_INDEX_BYTES = 100_000_000
_MAX_ARRAYS_LISTED = 20
_MAX_CAUSE_CHARACTERS = 300
# By the CF conventions, an array with such a name holds the bounds of a coordinate's cells, and not data.
_COORDINATE_BOUNDS = re.compile(r"_(bnds|bounds)$")


@dataclass
class Reading:
    """How a table was read. Formats fill it in, and of several shards, the last one counts.

    `blockmm info` shows it. It also tells whether any format had a use for the options that are for tables.
    """

    # `sort_columns` sets these three. A column without a name is given by its number.
    is_table: bool = False
    label_column: str | int | None = None
    ignored_columns: list[str | int] = field(default_factory=list)
    # Only text sets this: to the header's line, counted from 0 as in `header=`, or to False if it has none.
    header: int | Literal[False] | None = None
    _notices: set[tuple[str, ...]] = field(default_factory=set, repr=False)

    def notify(self, template: str, name: str, *details: str) -> None:
        """Give a notice about the table `name`, unless an earlier shard had the same one."""
        if (template, *details) not in self._notices:
            self._notices.add((template, *details))
            log.warning(template, name, *details)


@dataclass(frozen=True)
class Request:
    """The options of `open_matrix`, already checked, and the ways in which every format applies them."""

    key: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    offset: int = 0
    order: str = "C"
    # None leaves each of the next five to the format. Test for False with `is`, since 0 equals it.
    header: int | Literal[False] | None = None  # the line of a text with the columns' names, counted from 0
    encoding: str | None = None  # of a text
    label_column: str | int | Literal[False] | None = None  # the name or number that `row_labels=` gave
    # These replace the labels of the whole matrix once it is open, so no format needs to look at them.
    row_labels: Labels | None = None
    column_labels: Labels | None = None
    reading: Reading = field(default_factory=Reading, compare=False)  # shared by copies of the request
    # `blockmm info` gives a dictionary, which is filled with the name and shape of each array in the file.
    # Its presence also means that a long text need not be read to its end.
    listing: dict[str, tuple[int, ...]] | None = field(default=None, compare=False)

    def choose(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> str:
        """Return the key of the array that is meant: the named one, or else the container's only matrix.

        `name` is the container's, for messages, and `shapes` has the shape of each array in it.
        """
        if self.listing is not None:
            self.listing.update(shapes)
        if self.key is not None and self.key in shapes:
            return self.key
        if not shapes:
            raise InputError(f"{name} holds no numeric array")
        # MATLAB stores every scalar as 1 × 1.
        matrices = [key for key, shape in shapes.items() if len(shape) >= 2 and set(shape) != {1}]
        candidates = matrices or list(shapes)
        if self.key is None and len(candidates) == 1:
            only = candidates[0]
            # A lone matrix of bounds, beside vectors, is not picked: the data is then one of the vectors.
            if len(shapes) == 1 or not _COORDINATE_BOUNDS.search(only):
                return only
        raise self.refusal_with_choices(name, shapes)

    def refusal_with_choices(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> InputError:
        """Return the refusal that lists a container's arrays, matrices first, for the user to pick one."""
        keys = sorted(shapes, key=lambda key: len(shapes[key]) < 2)
        shown = keys[:_MAX_ARRAYS_LISTED]
        listed = [f"{quoted(key)} ({format_shape(shapes[key]) or 'scalar'})" for key in shown]
        if len(keys) > _MAX_ARRAYS_LISTED:
            listed.append(f"and {len(keys) - _MAX_ARRAYS_LISTED:,} more")
        cause = "holds several arrays" if self.key is None else f"has no numeric array {quoted(self.key)}"
        return InputError(f"{name} {cause}; pick one with 'path:name' or key=, from {', '.join(listed)}")

    def require_no_key(self, name: str) -> None:
        """Refuse a key for the operand `name`, which is one array and not a container of several."""
        if self.key is not None:
            raise InputError(
                f"{name} is a single array, with no {quoted(self.key)} in it: leave the name out"
            )

    def type_of(self, stored: DType) -> DType:
        """Return the type in which to read values that are stored as `stored`.

        That is `stored` itself, unless it is plain bytes and the user names a type of the same size. NumPy
        saves bfloat16 as plain bytes.
        """
        if self.dtype is not None and stored.name == f"void{8 * self.dtype.itemsize}" and not stored.names:
            return self.dtype
        return stored


def member_name(container: str, key: str) -> str:
    """Return the name, for messages, of one array in a container whose own name is already quoted."""
    return f"{quoted(key)} in {container}"


def sparse_refusal(name: str) -> InputError:
    """Return the error for a sparse matrix of a kind that is not read."""
    return InputError(
        f"{name} is a sparse matrix of a kind that is not read: convert it to a scipy.sparse.csr_array, and "
        "give that, or a file of it from scipy.sparse.save_npz"
    )


def require_short_index(name: str, length: int, limit: int = MAX_INDEX_BYTES) -> None:
    """Refuse a header that claims more than `limit` bytes, before any memory is spent on parsing it."""
    if length > limit:
        raise InputError(f"{name} claims a header of {length:,} bytes; the limit is {limit:,}")


@contextmanager
def opening_errors(name: str, remedy: str = "check that it is complete and undamaged") -> Iterator[None]:
    """Turn whatever the system or a format's library raises into a refusal, since no work has begun."""
    try:
        yield
    except RefusalError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{name} does not exist") from error
    except PermissionError as error:
        raise InputError(f"cannot open {name}: permission denied; check who may read it") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"cannot open {name}: {quoted(cause[:_MAX_CAUSE_CHARACTERS])}; {remedy}") from error
