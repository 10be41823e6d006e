"""Sort a table's columns into labels, data and ignored, by one rule for every container.

CSV, Parquet, Arrow, pandas and polars each describe their columns as `Column`s, and `sort_columns` does the
rest. The rule has three parts:

1. Columns of numbers are data, except those that plainly identify the rows: an index, or integers with a name
   such as "id" or "user_id". Text is never data.
2. One of the other columns may label the rows.
3. Whatever is doubtful gets a notice, which names the `row_labels=` that would do the other thing.

Names, types and places decide what is data, and values never do. So shards of one table agree on it, whatever
rows each has. Values only decide between candidates for the labels, and whether a notice is needed.
"""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from blockmm.errors import InputError, log, quoted
from blockmm.formats.request import Request

# Integers under such a name are taken for identifiers.
IDENTIFIER = re.compile(r"(?i)(.*[_ .])?id|index|unnamed: 0|__index_level_0__")
# Such a name only hints at identifiers, as GeneID does. It may also be a measurement's, as "lipid" is.
_HINTS_AT_IDENTIFIER = re.compile(r"(?i)ids?$|(^|[\W_])(id|idx|index|key|code|no|nr)($|[\W_])")
UNNAMED_INDEX = "__index_level_0__"  # the column in which pandas stores an index that has no name

SAMPLED_ROWS = 4096  # a longer sample is of no use
_SAMPLED_TEXTS = 64
_MAX_LABEL_LENGTH = 256  # longer text is taken for content, such as a caption
_MIN_ROWS_TO_DOUBT_BY_PLACE = 4  # fewer integers are distinct or in order too often by chance
_NEIGHBOURS_COMPARED = 5
_MAX_COLUMNS_LISTED = 10


class Kind(Enum):
    """What a column holds, apart from missing values."""

    INTEGER = auto()  # Booleans count as integers.
    FLOAT = auto()  # any other numbers
    VECTOR = auto()  # a list of numbers in each row
    TEXT = auto()
    DATE = auto()  # dates, times and durations
    OTHER = auto()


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

    @property
    def holds_numbers(self) -> bool:
        return self.kind in (Kind.INTEGER, Kind.FLOAT)


class Roles(NamedTuple):
    """The positions of a table's columns, by what is done with them.

    `data` depends on the user's options, so a source must have it in its identity and its fingerprint.
    """

    label: int | None
    data: list[int]
    ignored: list[int]


def sort_columns(name: str, columns: Sequence[Column], request: Request) -> Roles:
    """Give each column of the table `name` its role, with notices, and record the roles for `blockmm info`.

    `data` is empty if the table has no column of numbers, which the caller refuses in its own words.
    """
    label, data = _label_and_data(name, columns, request)
    roles = _record(columns, label, data, request)
    if data:
        _notify_of_label(name, columns, label, request)
        _notify_of_ignored(name, columns, roles.ignored)
        _notify_of_possible_identifiers(name, columns, data, request)
    return roles


def _label_and_data(name: str, columns: Sequence[Column], request: Request) -> tuple[int | None, list[int]]:
    """Return the position of the labels, if any, and those of the columns of numbers that are data."""
    numeric = [position for position, column in enumerate(columns) if column.holds_numbers]
    if request.label_column is False:
        return None, numeric
    identifiers = {position for position in numeric if _is_identifier(columns, position)}
    if request.label_column is not None:
        label: int | None = _find_column(name, columns, request.label_column)
    else:
        if request.shape is not None and request.shape[1:] == (len(numeric),):
            identifiers = set()  # The user's shape has room for them, and wins over a guess.
        label = _guess_label(columns, identifiers)
    return label, [position for position in numeric if position != label and position not in identifiers]


def _is_identifier(columns: Sequence[Column], position: int) -> bool:
    """Tell whether a column of numbers plainly identifies the rows, and so is not data."""
    column = columns[position]
    if column.is_index:
        return True
    if position > 0 or len(columns) == 1:
        return column.kind is Kind.INTEGER and _is_named_as_identifier(column) and len(columns) > 1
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


def _guess_label(columns: Sequence[Column], identifiers: set[int]) -> int | None:
    """Choose the column that labels the rows. `identifiers` are the columns of numbers that are not data."""
    candidates = {
        position: column
        for position, column in enumerate(columns)
        if position in identifiers or column.is_index or column.kind in (Kind.TEXT, Kind.DATE)
    }
    # From the surest sign to the least sure.
    signs: list[Callable[[Column], bool]] = [
        lambda column: column.is_index and column.name != UNNAMED_INDEX,
        lambda column: (column.name or "").lower() == "id",
        # A stored index of unnamed integers comes last, as it is mostly what a filter left of row numbers.
        lambda column: column.is_index and column.kind is not Kind.INTEGER,
        lambda column: _is_named_as_identifier(column) and not column.is_index and _is_distinct(column),
        _holds_distinct_short_texts,
        lambda column: _is_named_as_identifier(column) and not column.is_index,
        lambda column: column is columns[0],
        lambda column: column.is_index,
    ]
    matches = (position for sign in signs for position, column in candidates.items() if sign(column))
    return next(matches, None)


def _is_distinct(column: Column) -> bool:
    values = column.sample()
    return len(set(values)) == len(values)


def _holds_distinct_short_texts(column: Column) -> bool:
    if column.kind is not Kind.TEXT:
        return False
    texts = column.sample()[:_SAMPLED_TEXTS]
    return len(set(texts)) == len(texts) and all(0 < len(text or "") <= _MAX_LABEL_LENGTH for text in texts)


def _record(columns: Sequence[Column], label: int | None, data: list[int], request: Request) -> Roles:
    """Complete the roles, and note them in the request."""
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
    taken = f"{name}: column {_shown(columns, label)} is taken as the labels of the rows"
    if column.holds_numbers:
        if column.name != "" or not column.is_quoted:
            log.warning("%s; to multiply it, give row_labels=False", taken)
    elif request.row_labels is None and not _is_distinct(column):
        log.warning("%s, though it has repeats; row_labels= takes another column, or False", taken)


def _notify_of_ignored(name: str, columns: Sequence[Column], ignored: list[int]) -> None:
    """Name the columns that are left out, apart from an index, which nobody expects to be multiplied."""
    left_out = [position for position in ignored if not columns[position].is_index]
    if identifiers := [position for position in left_out if columns[position].holds_numbers]:
        log.warning(
            "not taken as numbers of %s: the columns %s, which are named as identifiers; "
            "to multiply them, give row_labels=False",
            name,
            _listed(columns, identifiers),
        )
    if others := [position for position in left_out if not columns[position].holds_numbers]:
        log.warning("not taken as numbers of %s: the columns %s", name, _listed(columns, others))


def _notify_of_possible_identifiers(
    name: str, columns: Sequence[Column], data: list[int], request: Request
) -> None:
    """Name the data columns of distinct integers that may be identifiers, by their names or their place."""
    if request.label_column is False or len(data) == 1:
        return
    hinted = [
        position
        for position in data
        if columns[position].kind is Kind.INTEGER
        and _HINTS_AT_IDENTIFIER.search(columns[position].name or "")
    ]
    doubtful = [position for position in hinted[:_MAX_COLUMNS_LISTED] if _likeness(columns[position])]
    if request.label_column is None and data[0] not in doubtful and _stands_apart(columns, data):
        doubtful.insert(0, data[0])
    for position in doubtful:
        log.warning(
            "%s: column %s is multiplied, though its distinct integers may identify the rows; "
            "if they do, give row_labels=%s, and if not, row_labels=False",
            name,
            _shown(columns, position),
            _shown(columns, position),
        )


def _likeness(column: Column) -> int:
    """Rate how like identifiers a column is: 2 for rising integers, 1 for distinct ones, and otherwise 0."""
    if column.kind is not Kind.INTEGER:
        return 0
    integers = [int(value) for value in column.sample() if value is not None]
    if len(integers) < 2 or len(set(integers)) < len(integers):
        return 0
    return 2 if integers == sorted(integers) else 1


def _stands_apart(columns: Sequence[Column], data: list[int]) -> bool:
    """Tell whether the first data column is more like identifiers than most of the next few are."""
    first = columns[data[0]]
    likeness = _likeness(first)
    if not likeness or len(first.sample()) < _MIN_ROWS_TO_DOUBT_BY_PLACE:
        return False
    neighbours = data[1 : 1 + _NEIGHBOURS_COMPARED]
    return 2 * sum(_likeness(columns[position]) < likeness for position in neighbours) > len(neighbours)
