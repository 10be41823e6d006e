"""Sizes and durations, as people write and read them."""

import math
import re
from numbers import Integral

from blockmm.errors import InputError

Budget = int | float | str

_PREFIXES = ("", "k", "m", "g", "t", "p")
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?(b?)")


def parse_budget(value: Budget, option: str) -> int | float:
    """Bytes as an int, or a share of the whole as a float."""
    amount: object = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, prefix, binary, suffix = match.groups()
        if (prefix or suffix or "." not in number) and len(number) < 30:
            amount = round(float(number) * (1024 if binary else 1000) ** _PREFIXES.index(prefix or ""))
        else:
            amount = float(number)
    if isinstance(amount, float) and 0 < amount <= 1:
        return amount
    if isinstance(amount, Integral) and not isinstance(amount, bool) and int(amount) > 0:
        return int(amount)
    raise InputError(
        f"{option} is {value!r}: give an int of bytes, a size such as '8GB' or '512MiB', or a share in (0, 1]"
    )


def budget_bytes(budget: int | float | None, whole: int) -> int:
    if budget is None:
        return whole
    return int(budget * whole) if isinstance(budget, float) else budget


def round_up_bytes(count: float) -> int:
    """To three significant digits."""
    unit: int = 10 ** max(0, int(math.log10(max(1, count))) - 2)
    return math.ceil(count / unit) * unit


def format_bytes(count: float, *, at_least: bool = False) -> str:
    """Three significant digits; `at_least` rounds up, so that the text can be passed back as a budget."""
    if at_least:
        count = round_up_bytes(count)
    for name in ("B", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.5:
            return f"{count:.3g} {name}"
        count /= 1000
    return f"{count:,.0f} EB"


def format_seconds(seconds: float) -> str:
    for name, length, limit in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < limit * 0.9995:
            return f"{seconds / length:.3g} {name}"
    return f"{seconds / 86_400:,.1f} days"


def format_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{side:,}" for side in shape)
