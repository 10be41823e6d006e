"""Decide which of a folder's arrays, or which of its tables, are the shards of its matrix.

Dropping a shard or stacking a stray file would change the product. So every file that could be rows is
stacked, a file that cannot be is left out with a notice, and one that could be either is refused by name.

A shard is a file that holds some consecutive rows. A family is a set of files whose names differ only in
their numbers. The core is the set of files that are surely shards, by which the others are judged: the
largest family, or if no names are numbered, all the matrices of more than one row.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from blockmm.errors import DamagedFileError, InputError, RefusalError, log, quoted
from blockmm.formats import detection, plink
from blockmm.formats.shard_names import common_prefix, families, list_some, stem
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box

Opener = Callable[[Path], Matrix]

_MAX_STATISTICS_ROWS = 4  # a file with so few rows may be statistics, such as a mean and a deviation
_STATISTICS_NAME = re.compile(
    r"(?<![a-z])(mean|mu|avg|average|median|cent(er|re)|std(dev)?|sigma|var(iance)?|scaler?|norm|min|max"
    r"|stat(istic)?)s?(?![a-z])",
    re.IGNORECASE,
)
_ONE_OF = re.compile(r"(.*?)\d+[-_]of[-_](\d+)")  # as in train-00000-of-00004
_PICK_ADVICE = "pick the shards with a glob or a list"


def choose(name: str, paths: list[Path], open_one: Opener) -> list[Path]:
    """Return those of the files in the folder `name` that are its shards.

    If all are named alike, none is opened. Otherwise `open_one` opens each, so that its shape can be seen.
    """
    groups = families(paths)
    chosen = paths if len(groups) == 1 else _choose_by_shape(name, groups, open_one)
    _require_one_format_each(name, chosen)
    _require_one_total(name, chosen)
    if left_out := sorted(set(paths) - set(chosen)):
        log.warning("not taken as shards of %s: %s", name, list_some(left_out))
    return chosen


def _choose_by_shape(name: str, groups: list[list[Path]], open_one: Opener) -> list[Path]:
    """Return the core, and each other file that could be further rows of it."""
    matrices, failures = _open_all([path for group in groups for path in group], open_one)
    if not matrices:
        raise next(iter(failures.values()))
    family = next(group for group in groups if any(path in matrices for path in group))
    is_numbered = len(family) > 1
    tall = [path for path, matrix in matrices.items() if matrix.sides[0] != 1]
    core = family if is_numbered else tall or list(matrices)
    _require_no_damaged_shard(failures, core)
    # Such shards are joined side by side, so they are judged by their transposes.
    if plink.are_split_by_variant([matrices[path] for path in core]):
        matrices = {path: matrix.T for path, matrix in matrices.items()}

    further = _further_shards(name, groups, core, matrices)
    if merged := _merged_copy(name, core, further, matrices):
        further.remove(merged)
    _require_no_backup(name, {path: matrices[path] for path in core + further})

    if not is_numbered and len(core + further) > 1:
        listed = list_some(sorted(core + further))
        log.warning("the files of %s are not named as shards, and are stacked in order: %s", name, listed)
    elif further:
        log.warning(
            "%s holds files that are named unlike %s, and are stacked with it (%s): if they are not rows of "
            "the same matrix, %s",
            *(name, quoted(core[0].name), list_some(further), _PICK_ADVICE),
        )
    return core + further


def _further_shards(
    name: str, groups: list[list[Path]], core: list[Path], matrices: dict[Path, Matrix]
) -> list[Path]:
    """Return the files outside the core that are as wide as it is, except for statistics."""
    outside = matrices.keys() - set(core)
    widths = {matrices[path].sides[1] for path in core}
    prefix = common_prefix(core)
    further = []
    for group in groups:
        for path in filter(outside.__contains__, group):
            rows, width = matrices[path].sides
            is_numbered = len(group) > 1
            if width not in widths:
                if is_numbered and rows:
                    raise InputError(
                        f"{name} holds several families of names, which differ in width "
                        f"({list_some([core[0], path])}): {_PICK_ADVICE}"
                    )
                continue
            is_short = 0 < rows <= _MAX_STATISTICS_ROWS
            if is_short and _STATISTICS_NAME.search(stem(path)):
                continue
            if not is_short or is_numbered or _is_short_shard(name, path, matrices, core[0], prefix):
                further.append(path)
    return further


def _is_short_shard(name: str, path: Path, matrices: dict[Path, Matrix], model: Path, prefix: str) -> bool:
    """Tell whether an unnumbered file of a few rows is a shard. Its name and its dimensions must agree.

    `model` is one of the core, all of whose names begin with `prefix`.
    """
    is_named_alike = bool(prefix) and path.name.startswith(prefix)
    is_shaped_alike = matrices[path].is_vector == matrices[model].is_vector
    if is_named_alike != is_shaped_alike:
        raise InputError(
            f"{quoted(path.name)} in {name} is as wide as {quoted(model.name)} but has few rows, so it may "
            f"be one more shard, or statistics: {_PICK_ADVICE}"
        )
    return is_named_alike


def _open_all(paths: list[Path], open_one: Opener) -> tuple[dict[Path, Matrix], dict[Path, RefusalError]]:
    """Return the matrices of the files that open, and the errors of the others."""
    matrices = {}
    failures = {}
    for path in paths:
        try:
            matrices[path] = open_one(path)
        except RefusalError as error:
            failures[path] = error
    return matrices, failures


def _require_no_damaged_shard(failures: dict[Path, RefusalError], core: list[Path]) -> None:
    """Raise the error of a file that may have been a shard. One that holds something else does no harm."""
    prefix = common_prefix(core)
    in_core = set(core)
    endings = {path.suffix for path in core} - {""}
    for path, error in failures.items():
        if path in in_core:
            raise error
        if path.suffix not in endings or not path.is_file():
            continue
        # An error with a cause comes from the system or from a format's library, which could not read it.
        is_damaged = isinstance(error, DamagedFileError) or error.__cause__ is not None
        # A file without a signature cannot show that it holds something else, so its name must.
        if is_damaged or (prefix and path.name.startswith(prefix) and detection.format_of(path) is None):
            raise error


def _merged_copy(
    name: str, core: list[Path], further: list[Path], matrices: dict[Path, Matrix]
) -> Path | None:
    """Return the file among `further` that holds all the shards' rows again, if there is one."""
    heights = {path: matrices[path].sides[0] for path in core + further}
    core_height = sum(heights[path] for path in core)
    further_height = sum(heights[path] for path in further)
    tallest = max(further, key=heights.__getitem__, default=None)
    if tallest is None or not heights[tallest]:
        return None
    # A copy is as tall as the core, or as all the other files together.
    if heights[tallest] not in (core_height, core_height + further_height - heights[tallest]):
        return None
    # The copy may be in another order, or in a narrower type.
    first_row = _first_row(matrices[tallest])
    others = (_first_row(matrices[path]) for path in heights if path != tallest and heights[path])
    if any(np.allclose(first_row, row, rtol=1e-2, atol=1e-6, equal_nan=True) for row in others):
        return tallest
    raise InputError(
        f"{quoted(tallest.name)} in {name} has as many rows as the other shards together, but other values, "
        f"so it may be one more shard, or made from them: {_PICK_ADVICE}"
    )


def _first_row(matrix: Matrix) -> Array:
    return matrix.read(Box.of((1, matrix.sides[1]))).astype(np.complex128)


def _require_no_backup(name: str, matrices: dict[Path, Matrix]) -> None:
    """Refuse a file such as "part-3 (1).npy" or "x.npy.bak": another's name and more, with the same shape."""
    by_name = {path.name: path for path in matrices}
    # A numbered stem counts as a name too, since "part-3 (1).npy" does not begin with "part-3.npy".
    by_name |= {stem(path): path for path in matrices if stem(path)[-1:].isdigit()}
    for path, matrix in matrices.items():
        for separator in re.finditer(r"[\W_]", stem(path)):
            original = by_name.get(path.name[: separator.start()])
            if original and matrices[original].sides == matrix.sides:
                raise InputError(
                    f"{quoted(path.name)} in {name} may be a copy of {quoted(original.name)}: {_PICK_ADVICE}"
                )


def _require_one_format_each(name: str, paths: list[Path]) -> None:
    """Refuse files whose names differ only in their format's ending, since their rows would be doubled."""
    by_stem = defaultdict(list)
    for path in sorted(paths):
        by_stem[stem(path)].append(path)
    for alike in by_stem.values():
        if len(alike) > 1:
            raise InputError(
                f"{name} may hold the same matrix in several formats ({list_some(alike)}): {_PICK_ADVICE}"
            )


def _require_one_total(name: str, paths: list[Path]) -> None:
    """Refuse names such as part-0-of-1 and part-0-of-2, which are left from writing a matrix twice."""
    first_by_prefix: dict[str, tuple[str, Path]] = {}
    for path in sorted(paths):
        if match := _ONE_OF.match(path.name):
            prefix, total = match.groups()
            first_total, first = first_by_prefix.setdefault(prefix, (total, path))
            if total != first_total:
                raise InputError(
                    f"{name} holds several families of names ({list_some([first, path])}): {_PICK_ADVICE}"
                )


def are_statistics(arrays: list[Path], tables: list[Path], open_one: Opener) -> bool:
    """Tell whether the arrays may be statistics: a few rows beside longer numbered tables of their width."""
    family = families(tables)[0]
    if len(arrays) > _MAX_STATISTICS_ROWS or len(family) == 1:
        return False
    matrices, _ = _open_all(arrays, open_one)
    height = sum(matrix.sides[0] for matrix in matrices.values())
    if len(matrices) < len(arrays) or not 0 < height <= _MAX_STATISTICS_ROWS:
        return False
    widths = {matrix.sides[1] for matrix in matrices.values()}
    first_table, _ = _open_all(family[:1], open_one)
    return any(
        table.sides[0] > _MAX_STATISTICS_ROWS and widths == {table.sides[1]} for table in first_table.values()
    )
