"""Sort a table's columns into labels, data and ignored, by one rule for every container.

CSV, Parquet, Arrow, pandas and polars each describe their columns as `Column`s, and `sort_columns` does the
rest. The rule has three parts:

1. Columns of numbers are data, except those that plainly identify the rows: an index, or integers with a name
   such as "id" or "user_id". Text is never data.
2. One of the other columns may label the rows.
3. Whatever is doubtful gets a notice, which names the `row_labels=` that would do the other thing.

Names, types and places decide what is data, and values never do. So shards of one table agree on it, whatever
rows each has. Values only decide between candidates for the labels, and whether a notice is needed.

A table may instead hold its matrix in one column of vectors, which `pick_column` finds.
"""

import math
import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from blockmm.errors import InputError, quoted
from blockmm.formats.request import Request
from blockmm.util.dtypes import DType

# Integers under such a name are taken for identifiers.
IDENTIFIER = re.compile(r"(?i)(.*[_ .])?id|index|unnamed: 0|__index_level_0__")
# Such a name only hints at identifiers, as GeneID does. It may also be a measurement's, as "lipid" is.
_HINTS_AT_IDENTIFIER = re.compile(r"(?i)ids?$|(^|[\W_])(id|idx|index|key|code|no|nr|unnamed)($|[\W_])")
UNNAMED_INDEX = "__index_level_0__"  # the column in which pandas stores an index that has no name

SAMPLED_ROWS = 4096  # a longer sample is of no use
_SAMPLED_TEXTS = 64
_MAX_LABEL_LENGTH = 256  # longer text is taken for content, such as a caption
_MIN_ROWS_TO_DOUBT_BY_PLACE = 4  # fewer integers are distinct or in order too often by chance
_NEIGHBOURS_COMPARED = 5
_MAX_COLUMNS_LISTED = 10
_MAX_COLUMNS_SAMPLED = 100  # for each purpose, since a sample of a wide file takes a while


class Kind(Enum):
    """What a column holds, apart from missing values."""

    INTEGER = auto()
    BOOLEAN = auto()  # These are data under any name, such as "has_id", since two values identify nothing.
    FLOAT = auto()  # any other numbers
    VECTOR = auto()  # a list of numbers in each row
    TEXT = auto()
    DATE = auto()  # dates, times and durations
    OTHER = auto()  # any other single values, such as bytes
    NESTED = auto()  # records, and lists of anything but numbers

    @classmethod
    def of(cls, dtype: DType) -> "Kind":
        """Return the kind of a column whose numbers have this NumPy type."""
        return {"b": cls.BOOLEAN, "i": cls.INTEGER, "u": cls.INTEGER}.get(dtype.kind, cls.FLOAT)


_KINDS_OF_LABELS = (Kind.TEXT, Kind.DATE, Kind.OTHER)


class Column(NamedTuple):
    """One column of a table, described in the same way whatever holds the table."""

    name: str | None  # None if the table has no header, and "" if its header leaves this column unnamed
    kind: Kind
    # Returns the first values, with None for a missing one. Numbers may still be text, such as "12". It is
    # called for only a few columns, so a wide table need not be read.
    sample: Callable[[], Sequence[Any]]
    is_quoted: bool = False  # whether a text file has each of its cells in quotes
    # Whether the container itself marks it as labels: pandas's index, or a column below a CSV's empty corner.
    is_index: bool = False
    is_typed: bool = False  # whether the container states its type, as all but text files do

    @property
    def holds_numbers(self) -> bool:
        return self.kind in (Kind.INTEGER, Kind.BOOLEAN, Kind.FLOAT)


class Roles(NamedTuple):
    """The positions of a table's columns, by what is done with them.

    `data` depends on the user's options, so a source must have it in its identity and its fingerprint.
    """

    label: int | None
    data: list[int]
    ignored: list[int]


def sort_columns(name: str, columns: Sequence[Column], request: Request) -> Roles:
    """Give each column of the table `name` its role, with notices, and record the roles for `blockmm info`.

    `data` is empty if the table has no column of numbers. The caller may then raise `no_data_refusal`.
    """
    identifiers = _identifiers(columns, request)
    label = _choose_label(name, columns, identifiers, request)
    not_data = {label, *identifiers}
    data = [position for position in _numeric(columns) if position not in not_data]
    roles = _record_roles(columns, label, data, request)
    if data:
        _notify_of_label(name, columns, label, request)
        _notify_of_ignored(name, columns, roles.ignored, request)
        _notify_of_possible_identifiers(name, columns, data, request)
    return roles


def no_data_refusal(name: str, columns: Sequence[Column]) -> InputError:
    """Return the error for a table that has columns, but none to multiply."""
    remedy = "convert those that are meant to a type of numbers"
    if any(column.holds_numbers and not column.is_index for column in columns):
        remedy += ", or give row_labels=False to multiply those that were taken for identifiers"
    listed = _listed(columns, range(len(columns)))
    return InputError(f"{name} holds no numeric array among its columns {listed}: {remedy}")


def means_one_column(columns: Sequence[Column], request: Request) -> bool:
    """Tell whether `pick_column` applies, because the user names a column or the table has vectors."""
    return request.key is not None or any(column.kind is Kind.VECTOR for column in columns)


def pick_column(
    name: str, columns: Sequence[Column], request: Request, shape_of: Callable[[int], tuple[int, ...]]
) -> Roles:
    """Take as data the column that the user names, or else the only one of vectors, and find its labels.

    `shape_of` gives the shape of the matrix or vector in the column at a position. The other columns are
    plainly not meant, so they get no notice.
    """
    identifiers = {position for position in _numeric(columns) if _is_identifier(columns, position)}
    choices = {
        column.name or str(position): position
        for position, column in enumerate(columns)
        if (column.holds_numbers or column.kind is Kind.VECTOR) and not column.is_index
        if position not in identifiers or column.name == request.key
    }
    if request.key in choices and request.listing is None:
        chosen = choices[request.key]  # The other columns' shapes may take a while to find.
    else:
        chosen = choices[request.choose(name, {key: shape_of(position) for key, position in choices.items()})]
    if columns[chosen].name and [column.name for column in columns].count(columns[chosen].name) > 1:
        request.reading.notify(
            "%s has several columns %s, of which number %s (from 0) is taken; to take another, rename them",
            name,
            _shown(columns, chosen),
            str(chosen),
        )
    label = _choose_label(name, columns, identifiers - {chosen}, request)
    return _record_roles(columns, label, [chosen], request)


def _numeric(columns: Sequence[Column]) -> list[int]:
    return [position for position, column in enumerate(columns) if column.holds_numbers]


def _identifiers(columns: Sequence[Column], request: Request) -> set[int]:
    """Return the positions of the columns of numbers that are not data."""
    numeric = _numeric(columns)
    indexes = {position for position in numeric if columns[position].is_index}
    guessed = {position for position in numeric if _is_identifier(columns, position)}
    # The guess is dropped for row_labels=False, or if the user's shape counts the guessed columns as data.
    has_room_for_all = request.shape is not None and request.shape[1:] == (len(numeric) - len(indexes),)
    # It is also dropped if no data would be left, unless a later column, of text or vectors, may be the data.
    leaves_nothing = len(guessed) == len(numeric) and all(
        column.holds_numbers or column.is_index for column in columns[1:]
    )
    if request.label_column is False or has_room_for_all or leaves_nothing:
        return indexes
    return guessed


def _is_identifier(columns: Sequence[Column], position: int) -> bool:
    """Tell whether a column of numbers plainly identifies the rows."""
    column = columns[position]
    if column.is_index:
        return True
    if column.kind is Kind.BOOLEAN:
        return False
    # Only integers can be identifiers, except in a text file's first column, where "1.10" may be a label.
    if position > 0 or (column.is_typed and column.kind is Kind.FLOAT):
        return column.kind is Kind.INTEGER and _is_named_as_identifier(column)
    # R quotes the names of the rows, even if they are numbers, and leaves the data unquoted.
    is_alone_in_quotes = column.is_quoted and not any(
        other.is_quoted for other in columns[1:] if other.holds_numbers
    )
    return (
        column.name == ""
        or _is_named_as_identifier(column)
        or (column.kind is Kind.INTEGER and is_alone_in_quotes)
    )


def _is_named_as_identifier(column: Column) -> bool:
    return IDENTIFIER.fullmatch(column.name or "") is not None


def _choose_label(
    name: str, columns: Sequence[Column], identifiers: set[int], request: Request
) -> int | None:
    """Return the position of the labels: as the user says, or else by a guess."""
    if request.row_labels is not None:  # a sequence, or False
        return None
    if request.label_column is None:
        return _guess_label(columns, identifiers, request)
    position = _find_column(name, columns, request.label_column)
    if columns[position].kind in (Kind.VECTOR, Kind.NESTED):
        raise InputError(
            f"{name} has lists or records in column {_shown(columns, position)}, which cannot be labels: "
            "give row_labels= another column"
        )
    return position


def _find_column(name: str, columns: Sequence[Column], wanted: str | int) -> int:
    """Return the position of the column that the user gave as `row_labels`, by its name or its number."""
    if isinstance(wanted, int):
        if wanted >= len(columns):
            raise InputError(
                f"{name} has {len(columns):,} columns, so row_labels={wanted} is none of them: count from 0"
            )
        return wanted
    names = [column.name for column in columns]
    if names.count(wanted) == 1:
        return names.index(wanted)
    if wanted in names:
        raise InputError(f"{name} has two columns {quoted(wanted)}: give row_labels= as a number, from 0")
    if not any(names):
        raise InputError(
            f"{name} has no header to find {quoted(wanted)} in: give row_labels= as a number, from 0, "
            "or the line with the names as header="
        )
    raise InputError(
        f"{name} has no column {quoted(wanted)}: give row_labels= one of "
        f"{_listed(columns, range(len(columns)))}"
    )


def _guess_label(columns: Sequence[Column], identifiers: set[int], request: Request) -> int | None:
    """Choose the column that labels the rows. `identifiers` are the columns of numbers that are not data."""
    guessed = [
        position
        for position, column in enumerate(columns)
        if (position in identifiers or column.kind in _KINDS_OF_LABELS) and not column.is_index
    ]
    indexes = [position for position, column in enumerate(columns) if column.is_index]
    candidates = sorted(indexes + guessed[:_MAX_COLUMNS_SAMPLED])
    # Beside a column of vectors, the first is as likely to be a caption or a class as a label.
    first = None if not columns or means_one_column(columns, request) else columns[0]
    # From the surest sign to the least sure.
    signs: list[Callable[[Column], bool]] = [
        lambda column: column.is_index and column.name != UNNAMED_INDEX,
        lambda column: (column.name or "").lower() == "id",
        # A stored index of unnamed integers comes last, as it is mostly what a filter left of row numbers.
        lambda column: column.is_index and column.kind is not Kind.INTEGER,
        lambda column: _is_named_as_identifier(column) and not column.is_index and _is_distinct(column),
        _holds_distinct_short_texts,
        lambda column: _is_named_as_identifier(column) and not column.is_index,
        lambda column: column is first and column.kind is not Kind.OTHER,
        lambda column: column.is_index,
    ]
    matches = (position for sign in signs for position in candidates if sign(columns[position]))
    return next(matches, None)


def _is_distinct(column: Column) -> bool:
    values = column.sample()
    return len(set(values)) == len(values)


def _holds_distinct_short_texts(column: Column) -> bool:
    if column.kind is not Kind.TEXT:
        return False
    texts = column.sample()[:_SAMPLED_TEXTS]
    return len(set(texts)) == len(texts) and all(
        text and len(str(text)) <= _MAX_LABEL_LENGTH for text in texts
    )


def _record_roles(columns: Sequence[Column], label: int | None, data: list[int], request: Request) -> Roles:
    """Return the roles, with all other columns as ignored, and note them for `blockmm info`."""
    used = {label, *data}
    ignored = [position for position in range(len(columns)) if position not in used]
    request.reading.is_table = True
    request.reading.label_column = None if label is None else _name_or_number(columns, label)
    request.reading.ignored_columns = [_name_or_number(columns, position) for position in ignored]
    return Roles(label, data, ignored)


def _name_or_number(columns: Sequence[Column], position: int) -> str | int:
    """Return what the user would give as `row_labels` to mean this column."""
    return columns[position].name or position


def _shown(columns: Sequence[Column], position: int) -> str:
    name = columns[position].name
    return quoted(name) if name else str(position)


def _listed(columns: Sequence[Column], positions: Sequence[int]) -> str:
    text = ", ".join(_shown(columns, position) for position in positions[:_MAX_COLUMNS_LISTED])
    unlisted = len(positions) - _MAX_COLUMNS_LISTED
    return f"{text} and {unlisted:,} more" if unlisted > 0 else text


def _notify_of_label(name: str, columns: Sequence[Column], label: int | None, request: Request) -> None:
    """Give a notice if the labels were guessed, and are numbers or repeat."""
    if label is None or request.label_column is not None or columns[label].is_index:
        return
    column = columns[label]
    # Quoted numbers without a name are R's row names, which leave no doubt.
    if column.holds_numbers and (column.name != "" or not column.is_quoted):
        remedy = "to multiply it, give row_labels=False"
    elif not column.holds_numbers and not _is_distinct(column):
        remedy = "it has repeats, so you may want to give another as row_labels=, or False"
    else:
        return
    request.reading.notify(
        "%s: column %s is taken as the labels of the rows; %s", name, _shown(columns, label), remedy
    )


def _notify_of_ignored(name: str, columns: Sequence[Column], ignored: list[int], request: Request) -> None:
    """Name the columns that are left out."""
    identifiers, others = [], []
    for position in ignored:
        column = columns[position]
        if column.is_index:
            # Only a named level is worth a word, and only if the user has not chosen the labels.
            if column.name and column.name != UNNAMED_INDEX and request.label_column is None:
                others.append(position)
        elif column.holds_numbers:
            identifiers.append(position)
        else:
            others.append(position)
    if identifiers:
        request.reading.notify(
            "%s is read without the columns %s, which are taken for identifiers; "
            "to multiply them, give row_labels=False",
            name,
            _listed(columns, identifiers),
        )
    if others:
        request.reading.notify(
            "%s is read without the columns %s, which are not data", name, _listed(columns, others)
        )


def _notify_of_possible_identifiers(
    name: str, columns: Sequence[Column], data: list[int], request: Request
) -> None:
    """Name the data columns that may be identifiers, by their names or their place."""
    if request.label_column is False:
        return
    hinted = [position for position in data if _HINTS_AT_IDENTIFIER.search(columns[position].name or "")]
    doubtful = [position for position in hinted[:_MAX_COLUMNS_SAMPLED] if _may_identify(columns[position])]
    if request.label_column is None and data[0] not in doubtful and _stands_apart(columns, data):
        doubtful.insert(0, data[0])
    for position in doubtful[:_MAX_COLUMNS_LISTED]:
        request.reading.notify(
            "%s: column %s is multiplied, though its values may identify the rows; "
            "if they do, give row_labels=%s, and if not, row_labels=False",
            name,
            _shown(columns, position),
            _shown(columns, position),
        )


def _may_identify(column: Column) -> bool:
    """Tell whether a column whose name hints at identifiers could hold them."""
    if column.kind is not Kind.FLOAT:
        return _identifier_score(column) > 0
    if _is_named_as_identifier(column):
        return True
    # pandas turns integers into floats if one of them is missing.
    try:
        values = [float(value) for value in column.sample() if value is not None]
    except (TypeError, ValueError):
        return False
    present = [value for value in values if not math.isnan(value)]
    return len(set(present)) == len(present) > 1 and all(value.is_integer() for value in present)


def _identifier_score(column: Column) -> int:
    """Rate how like identifiers a column is: 2 for rising integers, 1 for distinct ones, and otherwise 0."""
    if column.kind is not Kind.INTEGER:
        return 0
    try:
        integers = [int(value) for value in column.sample() if value is not None]
    except (TypeError, ValueError, OverflowError):
        return 0  # The kind was judged by fewer values than the sample has.
    if len(integers) < 2 or len(set(integers)) < len(integers):
        return 0
    return 2 if integers == sorted(integers) else 1


def _stands_apart(columns: Sequence[Column], data: list[int]) -> bool:
    """Tell whether the first data column is more like identifiers than most of the next few are."""
    first = columns[data[0]]
    score = _identifier_score(first)
    if not score or len(first.sample()) < _MIN_ROWS_TO_DOUBT_BY_PLACE:
        return False
    neighbours = data[1 : 1 + _NEIGHBOURS_COMPARED]
    return 2 * sum(_identifier_score(columns[position]) < score for position in neighbours) > len(neighbours)
