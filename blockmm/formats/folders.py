"""Which of a folder's files are a matrix's shards: those of one family of names, or of its own index."""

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

# A count, perhaps in hexadecimal.
_COUNTER = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")
_ONE_OF = re.compile(r"(.*?)\d+[-_]of[-_](\d+)")  # as in train-00000-of-00004
_FEW_ROWS = 4  # as a mean and a deviation have
PICK = "pick the shards with a glob or a list"


def _stem(path: Path) -> str:
    """Without its endings, unless one of them is what counts the shards."""
    stem = path.name
    while (ending := Path(stem).suffix.lower()) and (
        ending[1:].isalpha() or ending in (".h5", ".hdf5", ".bz2", ".nc4") or ending.endswith("bin")
    ):
        stem = stem[: -len(ending)]
    return stem


def families(paths: list[Path]) -> list[list[Path]]:
    """The largest first."""
    found = defaultdict(list)
    for path in sorted(paths):
        found[_COUNTER.sub("\0", _stem(path))].append(path)
    pattern = max(found, key=lambda pattern: len(found[pattern]))
    # A hexadecimal count may have no digit.
    alike, length = (
        re.compile("[0-9a-f]+".join(map(re.escape, pattern.split("\0")))),
        len(_stem(found[pattern][0])),
    )
    for other in [other for other in found if other != pattern]:
        if all(len(_stem(path)) == length and alike.fullmatch(_stem(path)) for path in found[other]):
            found[pattern] += found.pop(other)
    return sorted(found.values(), key=len, reverse=True)


def one_family(folder: Path, paths: list[Path], open_one: Callable[[Path], Matrix]) -> list[Path]:
    """Statistics and a merged copy are left out, with a notice. What else might be rows is refused."""
    name, (family, *others) = quoted(folder), families(paths)
    strays = [path for other in others for path in other]
    stems = [*map(_stem, family)]
    if len({*stems}) < len(stems) or (len(family) == 1 and len({path.suffix for path in paths}) > 1):
        raise InputError(f"{name} may hold the same matrix in several formats ({_some(paths)}): {PICK}")
    if not strays:
        _require_one_count(name, family)
        return family
    if len(family) == 1:
        # No name is numbered, so only their shapes tell them apart.
        shapes = {path: open_one(path).shape for path in paths}
        family = [path for path in paths if len(shapes[path]) == 2 and shapes[path][0] != 1] or paths
        _require_one_count(name, family)
        if len(family) > 1:
            log.warning(
                "the files of %s are not named as shards, and are stacked in order: %s", name, _some(family)
            )
    else:
        _require_one_count(name, family)
        heights, widths = zip(*(_sides(path, open_one) for path in family), strict=True)
        for other in others:
            rows, columns = zip(*(_sides(path, open_one) for path in other), strict=True)
            is_copy = len(other) == 1 and rows[0] == sum(heights)
            if (len(other) > 1 and any(rows)) or (
                columns[0] in widths and rows[0] > _FEW_ROWS and not is_copy
            ):
                raise InputError(
                    f"{name} holds several families of names ({_some([family[0], other[0]])}): {PICK}"
                )
    if left := [*({*paths} - {*family})]:
        log.warning("not taken as shards of %s: %s", name, _some(left))
    return family


def _require_one_count(name: str, paths: list[Path]) -> None:
    """Shards that say how many they are must agree on that, and on what they are shards of."""
    counted = {match.groups(): path for path in paths if (match := _ONE_OF.match(path.name))}
    prefixes = {prefix for prefix, _ in counted}
    if len(prefixes) < len(counted) or len({_COUNTER.sub("", prefix) for prefix in prefixes}) > 1:
        raise InputError(f"{name} holds several families of names ({_some([*counted.values()])}): {PICK}")


def are_statistics(arrays: list[Path], tables: list[Path], open_one: Callable[[Path], Matrix]) -> bool:
    """Whether the arrays are a few rows beside numbered tables that are as wide, and longer."""
    if len(arrays) > _FEW_ROWS or len(shards := families(tables)[0]) == 1:
        return False
    heights, widths = zip(*(_sides(path, open_one) for path in arrays), strict=True)
    if not 0 < sum(heights) <= _FEW_ROWS:
        return False
    rows, columns = _sides(shards[0], open_one)
    return rows > _FEW_ROWS and {*widths} == {columns}


def _sides(path: Path, open_one: Callable[[Path], Matrix]) -> tuple[int, int]:
    with suppress(RefusalError):
        return open_one(path).sides
    return 0, 0


def _some(paths: list[Path]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(quoted(path.name) for path in sorted(paths)[:3]) + more


def _json_in(path: Path) -> Any:
    require_short_index(quoted(path), path.stat().st_size)
    return json.loads(path.read_bytes())


def checkpoint_index(path: Path) -> dict[str, Path] | None:
    """The file of each tensor, if this is a sharded checkpoint's folder or index."""
    # safetensors before torch's own.
    indexes = (
        sorted(path.glob("*.index.json"), key=lambda index: "safetensors" not in index.name)
        if path.is_dir()
        else [path]
    )
    if (
        not indexes
        or not indexes[0].name.endswith(".index.json")
        or "weight_map" not in (index := _json_in(indexes[0]))
    ):
        return None
    return {key: indexes[0].parent / Path(file).name for key, file in index["weight_map"].items()}


def dataset_files(folder: Path) -> list[Path] | None:
    """In order, if Hugging Face's `save_to_disk` wrote this folder."""
    if (splits := folder / "dataset_dict.json").is_file():
        if len(names := _json_in(splits)["splits"]) != 1:
            raise InputError(
                f"{quoted(folder)} has the splits {', '.join(map(quoted, names))}: give the folder of one"
            )
        folder /= Path(names[0]).name
    if not (state := folder / "state.json").is_file() or "_data_files" not in (content := _json_in(state)):
        return None
    return [folder / Path(file["filename"]).name for file in content["_data_files"]]


def stacking_axis(folder: Path) -> int:
    """That of dask's `to_npy_stack`. Its note is a pickle, which is only looked through."""
    with suppress(OSError, ValueError), (folder / "info").open("rb") as file:
        words = [
            word
            for code, word, _ in pickletools.genops(file.read(1 << 20))
            if word is not None and "PUT" not in code.name
        ]
        return int(words[words.index("axis") + 1])
    return 0
