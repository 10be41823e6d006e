"""Tell the user what a check found."""

from dataclasses import dataclass, field

import numpy as np

_MAX_RUNS_NAMED = 6


@dataclass(frozen=True, repr=False)
class Verification:
    """A check that passed, as `verify` returns it. Print it for a summary.

    Attributes
    ----------
    sensitivity
        In a typical row, one entry that was off by this much would have failed the check.
    masked_rows, masked_columns
        The positions of those that were not checked, because their inputs or sums are not finite.

    Examples
    --------
    >>> import blockmm
    >>> a = np.array([[1.0, 2.0], [np.nan, 4.0]])
    >>> blockmm.verify(a, np.eye(2), a @ np.eye(2)).masked_rows
    (1,)
    """

    sensitivity: float
    masked_rows: tuple[int, ...] = ()
    masked_columns: tuple[int, ...] = ()
    typical_entry: float = field(default=0.0, compare=False)
    is_conclusive: bool = field(default=True, compare=False)  # whether a row of zeros would have failed it
    _sampled_lines: int = field(default=0, compare=False)  # how many were checked, if not all could be

    def __repr__(self) -> str:
        sensitivity = (
            f"an entry off by {self.sensitivity:.2g} would have been seen, "
            f"where a typical entry is {self.typical_entry:.2g}."
        )
        if self.is_conclusive:
            text = f"The result is right within rounding: {sensitivity}"
        else:
            text = f"Inconclusive: no damage was found, but rounding could hide lost rows. Only {sensitivity}"
        if self._sampled_lines:
            text += f"\nOf this lazy operand's product, {self._sampled_lines} rows or columns were checked."
        if self.masked_rows or self.masked_columns:
            text += (
                "\nNot checked, since their inputs or sums are not finite: "
                f"rows {name_lines(self.masked_rows)}; columns {name_lines(self.masked_columns)}."
            )
        return text


def name_lines(lines: tuple[int, ...]) -> str:
    """Name rows or columns, given in rising order, by their first few runs: "3, 128–255 and 7 more"."""
    if not lines:
        return "none"
    run_starts = np.flatnonzero(np.diff(lines) > 1) + 1
    runs = np.split(np.array(lines), run_starts)
    names = [str(run[0]) if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs[:_MAX_RUNS_NAMED]]
    unnamed = sum(map(len, runs[_MAX_RUNS_NAMED:]))
    return ", ".join(names) + (f" and {unnamed:,} more" if unnamed else "")
