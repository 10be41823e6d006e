"""Decide which of a folder's files are the shards of a matrix.

Some tools write an index that lists them. Otherwise they are the largest family: a set of files whose names
differ only in their numbers, such as part-0.npy and part-1.npy. Stacking a stray file or dropping a shard
would silently change the product, so every file that is left out gets a notice, and doubt is a refusal.

A shard is a file that holds some consecutive rows of the matrix.
"""

import json
import pickletools
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from blockmm.errors import InputError, RefusalError, log, quoted
from blockmm.formats.request import require_short_index
from blockmm.matrix.matrix import Matrix

# A shard's number, perhaps in hexadecimal.
_COUNTER = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")
_ONE_OF = re.compile(r"(.*?)\d+[-_]of[-_](\d+)")  # as in train-00000-of-00004
_MAX_STATISTICS_ROWS = 4  # a file with so few rows may be statistics, such as a mean and a deviation
_PICK_ADVICE = "pick the shards with a glob or a list"


def _stem(path: Path) -> str:
    """Return a file's name without its endings, but keep one such as ".001", which numbers a shard."""
    stem = path.name
    while _is_format_ending(ending := Path(stem).suffix.lower()):
        stem = stem[: -len(ending)]
    return stem


def _is_format_ending(ending: str) -> bool:
    """Tell whether an ending names a format, as ".npy" and ".u8bin" do, and is no part of a numbering."""
    return ending[1:].isalpha() or ending in (".h5", ".hdf5", ".bz2", ".nc4") or ending.endswith("bin")


def families(paths: list[Path]) -> list[list[Path]]:
    """Group files whose names differ only in their numbers. The largest group comes first."""
    by_pattern = defaultdict(list)  # a pattern is a stem with a NUL character in place of each number
    for path in sorted(paths):
        by_pattern[_COUNTER.sub("\0", _stem(path))].append(path)

    # A hexadecimal number such as "ff" has no digit, and was taken for a word. So the largest family also
    # gets the names that are as long as its own, and fit its pattern if letters count as digits.
    largest = max(by_pattern, key=lambda pattern: len(by_pattern[pattern]))
    hexadecimal_name = re.compile("[0-9a-f]+".join(map(re.escape, largest.split("\0"))))
    stem_length = len(_stem(by_pattern[largest][0]))
    for pattern in list(by_pattern):
        stems = map(_stem, by_pattern[pattern])
        if pattern != largest and all(
            len(stem) == stem_length and hexadecimal_name.fullmatch(stem) for stem in stems
        ):
            by_pattern[largest] += by_pattern.pop(pattern)
    return sorted(by_pattern.values(), key=len, reverse=True)


def one_family(folder: Path, paths: list[Path], open_one: Callable[[Path], Matrix]) -> list[Path]:
    """Return those of `paths` that are the shards. `open_one` opens a file, so that its shape can be seen.

    Statistics and a merged copy are left out, with a notice. If other files might be rows, the folder is
    refused.
    """
    name = quoted(folder)
    family, *other_families = families(paths)
    has_repeated_stems = len({_stem(path) for path in family}) < len(family)
    is_numbered = len(family) > 1
    if has_repeated_stems or (not is_numbered and len({path.suffix for path in paths}) > 1):
        raise InputError(
            f"{name} may hold the same matrix in several formats ({_list_some(paths)}): {_PICK_ADVICE}"
        )
    if not other_families:
        _require_one_series(name, family)
        return family
    if is_numbered:
        _require_one_series(name, family)
        _require_no_rival(name, family, other_families, open_one)
    else:
        # No name is numbered, so only their shapes tell the files apart. Single rows are left out.
        shapes = {path: open_one(path).shape for path in paths}
        family = [path for path in paths if len(shapes[path]) == 2 and shapes[path][0] != 1] or paths
        _require_one_series(name, family)
        if len(family) > 1:
            log.warning(
                "the files of %s are not named as shards, and are stacked in order: %s",
                name,
                _list_some(family),
            )
    if left_out := list(set(paths) - set(family)):
        log.warning("not taken as shards of %s: %s", name, _list_some(left_out))
    return family


def _require_no_rival(
    name: str, family: list[Path], other_families: list[list[Path]], open_one: Callable[[Path], Matrix]
) -> None:
    """Refuse the folder if it has a second numbered family, or a lone file that could be further rows."""
    heights, widths = zip(*(_sides_or_zeros(path, open_one) for path in family), strict=True)
    for other in other_families:
        sides = [_sides_or_zeros(path, open_one) for path in other]
        if len(other) > 1:
            is_rival = any(rows for rows, _ in sides)
        else:
            rows, columns = sides[0]
            is_merged_copy = rows == sum(heights)
            is_rival = columns in widths and rows > _MAX_STATISTICS_ROWS and not is_merged_copy
        if is_rival:
            examples = _list_some([family[0], other[0]])
            raise InputError(f"{name} holds several families of names ({examples}): {_PICK_ADVICE}")


def _require_one_series(name: str, paths: list[Path]) -> None:
    """Require names such as train-00000-of-00004 to agree on their total, and on the words before it."""
    by_prefix_and_total = {match.groups(): path for path in paths if (match := _ONE_OF.match(path.name))}
    prefixes = {prefix for prefix, _ in by_prefix_and_total}
    # A prefix that appears in two of the pairs comes with two different totals.
    has_several_totals = len(prefixes) < len(by_prefix_and_total)
    has_several_prefixes = len({_COUNTER.sub("", prefix) for prefix in prefixes}) > 1
    if has_several_totals or has_several_prefixes:
        examples = _list_some(list(by_prefix_and_total.values()))
        raise InputError(f"{name} holds several families of names ({examples}): {_PICK_ADVICE}")


def are_statistics(arrays: list[Path], tables: list[Path], open_one: Callable[[Path], Matrix]) -> bool:
    """Tell whether the arrays are statistics: a few rows beside longer numbered tables of their width."""
    if len(arrays) > _MAX_STATISTICS_ROWS or len(shards := families(tables)[0]) == 1:
        return False
    heights, widths = zip(*(_sides_or_zeros(path, open_one) for path in arrays), strict=True)
    if not 0 < sum(heights) <= _MAX_STATISTICS_ROWS:
        return False
    rows, columns = _sides_or_zeros(shards[0], open_one)
    return rows > _MAX_STATISTICS_ROWS and {*widths} == {columns}


def _sides_or_zeros(path: Path, open_one: Callable[[Path], Matrix]) -> tuple[int, int]:
    """Return a file's numbers of rows and columns, or zeros if it does not open as a matrix."""
    with suppress(RefusalError):
        return open_one(path).sides
    return 0, 0


def _list_some(paths: list[Path]) -> str:
    """Name up to three files, for a message."""
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(quoted(path.name) for path in sorted(paths)[:3]) + more


def _read_json(path: Path) -> Any:
    require_short_index(quoted(path), path.stat().st_size)
    return json.loads(path.read_bytes())


def checkpoint_index(path: Path) -> dict[str, Path] | None:
    """Return the file that holds each tensor, if `path` is a sharded checkpoint's folder or its index."""
    candidates = [path]
    if path.is_dir():
        # A folder may have the checkpoint in both formats, of which safetensors is preferred.
        candidates = sorted(path.glob("*.index.json"), key=lambda index: "safetensors" not in index.name)
    if not candidates or not candidates[0].name.endswith(".index.json"):
        return None
    index_path = candidates[0]
    index = _read_json(index_path)
    if "weight_map" not in index:
        return None
    return {key: index_path.parent / Path(file).name for key, file in index["weight_map"].items()}


def dataset_files(folder: Path) -> list[Path] | None:
    """Return the shards in order, if Hugging Face's `save_to_disk` wrote this folder."""
    splits_path = folder / "dataset_dict.json"
    if splits_path.is_file():
        splits = _read_json(splits_path)["splits"]
        if len(splits) != 1:
            raise InputError(
                f"{quoted(folder)} has the splits {', '.join(map(quoted, splits))}: give the folder of one"
            )
        folder /= Path(splits[0]).name
    state_path = folder / "state.json"
    if not state_path.is_file():
        return None
    state = _read_json(state_path)
    if "_data_files" not in state:
        return None
    return [folder / Path(file["filename"]).name for file in state["_data_files"]]


def stacking_axis(folder: Path) -> int:
    """Return the axis along which dask's `to_npy_stack` cut the shards in this folder, or else 0.

    dask records it in a pickled dict. That is never loaded: only the constants in it are looked through.
    """
    with suppress(OSError, ValueError), (folder / "info").open("rb") as file:
        constants = [
            argument
            for opcode, argument, _ in pickletools.genops(file.read(1 << 20))
            # The argument of a PUT is a slot in the unpickler's memo, and no part of the data.
            if argument is not None and "PUT" not in opcode.name
        ]
        return int(constants[constants.index("axis") + 1])
    return 0
