"""Tell the user if a table's integers lose digits, as they may when its columns are given one type."""

from blockmm.errors import log, quoted
from blockmm.util.dtypes import Array

_EXACT_INTEGER_LIMIT = 2**53  # float64 holds every integer below this


def would_be_rounded(integers: Array) -> bool:
    """Tell whether float64 may not hold all these integers, which may be floats already."""
    return bool(((integers >= _EXACT_INTEGER_LIMIT) | (integers <= -_EXACT_INTEGER_LIMIT)).any())


def notify_of_rounding(name: str, column: str) -> None:
    log.warning(
        "%s: column %s has integers past 2**53, which are rounded since the table is read as floats; "
        "if they identify the rows, give row_labels=%s",
        name,
        quoted(column),
        quoted(column),
    )
