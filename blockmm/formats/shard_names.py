"""Read what their names say about shards: their order, which are numbered alike, and whether any is missing.

A shard is a file that holds some consecutive rows of a matrix. A family is a set of files whose names differ
only in their numbers, such as part-0.npy and part-1.npy.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from blockmm.errors import log, quoted

_NUMBER = re.compile(r"([0-9]+)")
_LETTER = re.compile(r"[A-Za-z]")
_LETTER_OR_DIGIT = re.compile(r"[A-Za-z0-9]")
# A shard's number, perhaps in hexadecimal.
_COUNTER = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")
# Only these count as endings. What else follows a dot, as in emb.de.npy or part.001, tells shards apart.
_FORMAT_ENDING = re.compile(
    r"(\.(np[yz]|pth?|h5|hdf5?|nc4?|mat|zarr|safetensors|parquet|pq|arrows?|feather|ipc|bed|[ct]sv|txt|dat|raw"
    r"|[fib]vecs|([fih]|[ui]8|f16)?bin))?(\.(gz|bz2|xz|zst|zip))?$",
    re.IGNORECASE,
)
_MAX_GAPS_LISTED = 5
_MAX_FILES_LISTED = 3


def stem(path: Path) -> str:
    """Return a file's name without the endings that name its format and its compression."""
    return _FORMAT_ENDING.sub("", path.name, count=1)


def common_prefix(paths: Sequence[Path]) -> str:
    """Return what several files' names all begin with. One file alone shows no such pattern."""
    stems = [stem(path) for path in paths]
    return os.path.commonprefix(stems) if len(stems) > 1 else ""  # noqa: RUF071 (characters are meant)


def list_some(paths: Sequence[Path]) -> str:
    """Name the first few files, for a message."""
    more = f" and {len(paths) - _MAX_FILES_LISTED:,} more" if len(paths) > _MAX_FILES_LISTED else ""
    return ", ".join(quoted(path.name) for path in paths[:_MAX_FILES_LISTED]) + more


def families(paths: Iterable[Path]) -> list[list[Path]]:
    """Group files whose names differ only in their numbers. The largest group comes first."""
    by_pattern = defaultdict(list)  # a pattern is a stem with a NUL character in place of each number
    for path in sorted(paths):
        by_pattern[_COUNTER.sub("\0", stem(path))].append(path)

    # A hexadecimal number such as "ff" has no digit, and was taken for a word. So the largest family also
    # gets the names that are as long as its own, and fit its pattern if letters count as digits.
    largest = max(by_pattern, key=lambda pattern: len(by_pattern[pattern]))
    hexadecimal_name = re.compile("[0-9a-f]+".join(map(re.escape, largest.split("\0"))))
    stem_length = len(stem(by_pattern[largest][0]))
    for pattern in list(by_pattern):
        stems = map(stem, by_pattern[pattern])
        if pattern != largest and all(
            len(each) == stem_length and hexadecimal_name.fullmatch(each) for each in stems
        ):
            by_pattern[largest] += by_pattern.pop(pattern)
    return sorted(by_pattern.values(), key=len, reverse=True)


def in_stacking_order(name: str, paths: Sequence[Path]) -> list[Path]:
    """Sort the shards of `name` in natural order, with 2 before 10, or as plain text if they are hashes.

    Only names of one length can be hashes. If the two orders differ for such names, a notice says which was
    taken. Names of several lengths, such as part-9 and part-10, leave no doubt.
    """
    natural = sorted(paths, key=_natural_key)
    plain = sorted(paths, key=str)
    names = [str(path) for path in paths]
    if natural == plain or len(set(map(len, names))) > 1:
        return natural
    if _are_hashes(names):
        chosen, how = plain, "as text, since their names look like hashes"
    else:
        chosen, how = natural, "by the numbers in their names, with 2 before 10"
    log.warning(
        "the shards of %s are sorted %s (%s): for another order, give a list", name, how, list_some(chosen)
    )
    return chosen


def _natural_key(path: Path) -> tuple[list[str | int], str]:
    parts = _NUMBER.split(str(path))  # words and numbers in turn
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _are_hashes(names: list[str]) -> bool:
    """Tell whether names have fields of fixed widths, in which letters and digits mix freely.

    That holds for digests, UUIDs and hexadecimal counters. It does not for s8_n100 and s10_n37, whose fields
    differ in width, nor for s8n100 and s10n37, which have words and numbers in the same succession.
    """
    field_widths = {_LETTER_OR_DIGIT.sub("x", name) for name in names}
    successions = {_LETTER.sub("x", _NUMBER.sub("0", name)) for name in names}
    return len(field_widths) == 1 and len(successions) > 1


def warn_of_numbering(name: str, shard_names: Sequence[str]) -> None:
    """Give a notice if names that differ in just one number do not count up in steps of one."""
    numbers_by_words: defaultdict[tuple[str, ...], list[list[int]]] = defaultdict(list)
    for shard_name in shard_names:
        parts = _NUMBER.split(shard_name)  # words and numbers in turn
        numbers_by_words[tuple(parts[::2])].append([int(number) for number in parts[1::2]])
    for words, numbers_of_each in numbers_by_words.items():
        # `fields[i]` has the i-th number of every name.
        fields = list(zip(*numbers_of_each, strict=True))
        varying = [index for index, numbers in enumerate(fields) if len(set(numbers)) > 1]
        if len(varying) != 1:
            continue
        counter = varying[0]
        numbers = fields[counter]
        _warn_of_order_and_gaps(name, numbers)
        # In a name such as train-00000-of-00004, the number after the counter is the total.
        states_total = words[counter + 1] in ("-of-", "_of_") and counter + 1 < len(fields)
        if states_total and len(numbers) < (total := fields[counter + 1][0]):
            log.warning("%s has %d of %d shards: are rows missing?", name, len(numbers), total)


def _warn_of_order_and_gaps(name: str, numbers: Sequence[int]) -> None:
    if list(numbers) != sorted(numbers):
        log.warning("the shards of %s are not in numeric order; they are stacked as listed", name)
    gaps = [range(low + 1, high) for low, high in pairwise(sorted(numbers)) if high > low + 1]
    if gaps:
        listed = [
            str(gap[0]) if gap[0] == gap[-1] else f"{gap[0]}–{gap[-1]}" for gap in gaps[:_MAX_GAPS_LISTED]
        ]
        more = ", …" if len(gaps) > _MAX_GAPS_LISTED else ""
        log.warning("the shards of %s skip %s%s: are rows missing?", name, ", ".join(listed), more)
