"""Parse and format sizes, counts and durations as people write them."""

import math
import re
from numbers import Integral

from blockmm.errors import InputError

Budget = int | float | str  # bytes, a share of the whole, or text such as "8GB"

_PREFIXES = ("", "k", "m", "g", "t", "p")
# Each unit's name, its length in seconds, and the duration at which the next unit takes over.
_TIME_UNITS = (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800))
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?(b?)")


def parse_budget(value: Budget, option: str) -> int | float:
    """Return a number of bytes as an int, or a share of the whole as a float. `option` is for the message."""
    amount = _parse_size(value) if isinstance(value, str) else value
    if isinstance(amount, float) and 0 < amount <= 1:
        return amount
    if isinstance(amount, Integral) and not isinstance(amount, bool) and int(amount) > 0:
        return int(amount)
    raise InputError(
        f"{option} is {value!r}: give a size such as '8GB' or '512MiB', a count of bytes, or a share like 0.5"
    )


def _parse_size(text: str) -> int | float | None:
    """Return the bytes in "8GB" or "4096" as an int, a bare "0.3" as a float, and otherwise None."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        return None
    number, prefix, is_binary, suffix = match.groups()
    is_bare_decimal = "." in number and not prefix and not suffix
    # A very long number could overflow on its way to an int. As a float it is refused by the caller.
    if is_bare_decimal or len(number) >= 30:
        return float(number)
    base = 1024 if is_binary else 1000
    unit: int = base ** _PREFIXES.index(prefix or "")
    return round(float(number) * unit)


def budget_bytes(budget: int | float | None, whole: int) -> int:
    """Return the bytes that a parsed budget allows, where a share is of `whole` and None means all of it."""
    if budget is None:
        return whole
    return int(budget * whole) if isinstance(budget, float) else budget


def round_up_bytes(count: float) -> int:
    """Round a number of bytes up to three significant digits."""
    unit: int = 10 ** max(0, int(math.log10(max(1, count))) - 2)
    return math.ceil(count / unit) * unit


def format_bytes(count: float, *, at_least: bool = False) -> str:
    """Show a size to three digits. `at_least` rounds up, so that the text can be passed back as a budget."""
    if at_least:
        count = round_up_bytes(count)
    for name in ("B", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.5:  # More would round to 1000, and be shown as "1e+03".
            return f"{count:.3g} {name}"
        count /= 1000
    return f"{count:,.0f} EB"


def format_seconds(seconds: float) -> str:
    """Show a duration to three digits, in the unit that suits it."""
    for name, unit_seconds, used_below in _TIME_UNITS:
        # The margin keeps a value that rounds up to the limit from being shown as "1e+03 ms".
        if seconds < used_below * 0.9995:
            return f"{seconds / unit_seconds:.3g} {name}"
    return f"{seconds / 86_400:,.1f} days"


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Show a count with its noun, as in "1 tile" or "2,048 tiles"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_speed(multiply_adds: float, seconds: float) -> str:
    """Show a rate of arithmetic to three digits, in the unit that suits it."""
    rate = 2 * multiply_adds / seconds  # A multiply-add is two operations.
    for prefix in ("", "k", "M", "G"):
        if rate < 999.5:
            return f"{rate:.3g} {prefix}FLOP/s"
        rate /= 1000
    return f"{rate:.3g} TFLOP/s" if rate < 999.5 else f"{rate:,.0f} TFLOP/s"


def format_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{side:,}" for side in shape)
