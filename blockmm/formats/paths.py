"""Work out what a path or a URL means, and open it: a file, a zarr array, an array within either, or shards.

A run builds its result in a work folder, "<out>.partial", and moves it to `out` when it is complete. Wherever
that is found in place of an input, the user is told that the result is unfinished.

Shards are files or arrays that each hold some consecutive rows of one matrix.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from blockmm.errors import InputError, MissingFileError, log, quoted
from blockmm.formats import detection, folder_indexes, folders, plink, shard_names, shards
from blockmm.formats.request import Request, opening_errors
from blockmm.matrix.capabilities import Stacked
from blockmm.matrix.matrix import Matrix
from blockmm.util import remote

_PARTIAL = ".partial"
_WILDCARD = re.compile(r"[*?\[]")


def open_path_or_url(text: str, request: Request) -> Matrix:
    """Open a path, a glob or a URL, any of which may end in ":name" to pick one of several arrays."""
    text = remote.without_file_scheme(text)
    if remote.is_url(text):
        with opening_errors(quoted(text), "check the URL, the endpoint and the credentials"):
            return _open_url(text.rstrip("/"), request)
    with opening_errors(quoted(text)):
        return _open_local(os.path.expanduser(text), request)


def open_shards(
    name: str,
    parts: Sequence[object],
    request: Request,
    open_part: Callable[[object, Request], Matrix],
) -> Matrix:
    """Stack `parts`, which are paths or arrays, by rows. A shape in `request` is that of the whole matrix."""
    shard_request = _for_a_shard(request)
    return _join(name, parts, [open_part(part, shard_request) for part in parts])


def _join(name: str, parts: Sequence[object], matrices: Sequence[Matrix]) -> Matrix:
    """Make one matrix of those that were opened from `parts`."""
    names = _shard_names(parts)
    matrix = plink.join(name, matrices, names) or shards.stack(name, matrices, names)
    if all(isinstance(part, str | os.PathLike) for part in parts):
        shard_names.warn_of_numbering(name, names)
    return matrix


def _shard_names(parts: Sequence[object]) -> list[str]:
    """Name each shard by its file, with as many of its folders as it takes to tell the shards apart."""
    paths = [
        Path(part).parts if isinstance(part, str | os.PathLike) else (f"array {index}",)
        for index, part in enumerate(parts)
    ]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def _interpretations(text: str, request: Request, start: int = 0) -> Iterator[tuple[str, Request]]:
    """Yield the text as a plain path, and then each way to split it as "path:name", the longest path first.

    Both a path and a name may contain colons. Only those after position `start` are tried.
    """
    yield text, request
    if request.key is None:
        for colon in range(len(text) - 2, start, -1):
            if text[colon] == ":":
                yield text[:colon], replace(request, key=text[colon + 1 :])


def _unfinished_error(location: Path | str) -> InputError:
    return InputError(
        f"{quoted(location)} is an unfinished blockmm result: rerun the command that was writing it, "
        "which resumes where it stopped"
    )


def _is_work_folder(path: Path) -> bool:
    """Tell whether a path is a run's work folder, which holds the journal of what the run has finished."""
    return path.name.endswith(_PARTIAL) and os.path.exists(path / "journal")


def _refuse_if_being_written(path: Path) -> None:
    """Given a path that holds no array, refuse it as unfinished if it has a work folder beside it."""
    if os.path.isdir(f"{path}{_PARTIAL}"):
        raise _unfinished_error(path)


def _refuse_if_unpublished(candidate: str) -> None:
    """Refuse a set of shards if `candidate` is the work folder of a shard that does not exist yet."""
    result = candidate.removesuffix(_PARTIAL)
    if _is_work_folder(Path(candidate)) and not _exists(result):
        raise _unfinished_error(result)


def _exists(text: str) -> bool:
    """Tell whether a path exists. Unlike `os.path.exists`, raise if its folder may not be entered."""
    try:
        os.stat(text)
    except PermissionError:
        raise
    except (OSError, ValueError):
        return False
    return True


def _open_local(text: str, request: Request) -> Matrix:
    """Open the first interpretation of `text` that exists, or else the first that matches files as a glob."""
    interpretations = list(_interpretations(text, request))
    for path, interpreted in interpretations:
        if _exists(path):
            return _open_path(Path(path), interpreted)
    for pattern, interpreted in interpretations:
        _refuse_if_being_written(Path(pattern))
        if _WILDCARD.search(pattern) and (matches := _glob_shards(pattern)):
            matrix = open_shards(quoted(pattern), matches, interpreted, _open_shard)
            return _found_by(matrix, [pattern])
    if os.path.islink(text):
        raise MissingFileError(
            f"{quoted(text)} is a link to {quoted(os.readlink(text))}, which does not exist"
        )
    cause = "matches no file" if _WILDCARD.search(text) else "does not exist"
    raise MissingFileError(f"{quoted(text)} {cause}")


def _glob_shards(pattern: str) -> list[Path]:
    """Return a glob's matches in order, with a notice if one of them does not look like a shard."""
    for candidate in glob.glob(pattern + _PARTIAL, recursive=True):
        _refuse_if_unpublished(candidate)
    matches = [Path(match) for match in glob.glob(pattern, recursive=True)]
    if not matches:
        return []
    family, *other_families = shard_names.families(matches)
    if other_families and len(family) > 1:
        log.warning(
            "%s also matches %s, which is named unlike the other shards",
            quoted(pattern),
            quoted(other_families[0][0]),
        )
    if table := folder_indexes.versioned_table_around(family[0].parent):
        log.warning("%s matches part of %s: %s", quoted(pattern), table, folders.LIVE_ROWS_ADVICE)
    return shard_names.in_stacking_order(quoted(pattern), matches)


def _open_path(path: Path, request: Request) -> Matrix:
    """Open an existing file or folder."""
    with opening_errors(quoted(path)):
        real = path.resolve()
        if any(map(_is_work_folder, (real, *real.parents))):
            raise _unfinished_error(path)
        if path.is_dir() and folders.is_zarr(path):
            from blockmm.formats import zarr

            _require_no_offset_or_order(quoted(path), request)
            return zarr.open_location(path, request)
        if (index := folder_indexes.checkpoint_index(path)) is not None:
            return _open_checkpoint(quoted(path), index, request)
        if path.is_dir():
            return _open_folder(path, request)
        if path.is_file() and not path.stat().st_size:
            _refuse_if_being_written(path)
        return detection.open_file(path, request)


def _open_checkpoint(name: str, files: dict[str, Path], request: Request) -> Matrix:
    """Open one tensor of a sharded checkpoint. `files` has the file that holds each tensor."""
    key = request.key
    if key not in files:
        # Gather all the tensors' shapes, to find the only matrix or to list the choices.
        shapes: dict[str, tuple[int, ...]] = {}
        for file in sorted({*files.values()}):
            with suppress(InputError):
                # Opening fills `listing` with the file's shapes, even if it then refuses to pick a tensor.
                _open_path(file, Request(listing=shapes))
        key = request.choose(name, {key: shape for key, shape in shapes.items() if key in files})
    return _open_path(files[key], replace(request, key=key))


def _open_folder(folder: Path, request: Request) -> Matrix:
    """Open a folder of shards."""
    name = quoted(folder)
    if (files := folder_indexes.dataset_files(folder)) is not None:
        return open_shards(name, files, request, _open_shard)
    entries = folders.entries_of(folder)
    for entry in entries:
        _refuse_if_unpublished(str(entry))
    # A file that is opened to see its shape is not opened again, which would repeat its notices.
    open_one = cache(partial(_open_path, request=_for_a_shard(request)))
    files = shard_names.in_stacking_order(name, folders.shards_among(folder, entries, request, open_one))
    if not files:
        _refuse_if_being_written(folder)
        raise InputError(
            f"{name} holds neither zarr metadata nor files of a known array format: "
            "give a file or folder within it, or for headerless shards their shape and type"
        )
    if folder_indexes.stacking_axis(folder):
        # The shards lie side by side, so their transposes are the row shards of the matrix's transpose.
        parts = [_open_path(file, replace(request, shape=None)) for file in files]
        # `axes` is set for an array of three or more axes, whose flattening cannot be transposed so.
        if any(part.axes for part in parts):
            raise InputError(
                f"{name} is not stacked along its first axis: pass dask.array.from_npy_stack(path)"
            )
        return shards.stack(name, [part.T for part in parts], _shard_names(files)).T
    matrix = _join(name, files, [open_one(file) for file in files])
    # A pattern stands for any file in a folder, except those that begin with "_", which are no shards.
    searched = dict.fromkeys([folder, *(file.parent for file in files)])
    return _found_by(matrix, [f"{glob.escape(str(each))}/[!_]*" for each in searched])


def _open_shard(path: object, request: Request) -> Matrix:
    return _open_path(Path(str(path)), request)


def _for_a_shard(request: Request) -> Request:
    """Turn a request for a whole matrix into one for a shard, which may have any number of rows."""
    return request if request.shape is None else replace(request, shape=(-1, *request.shape[1:]))


def _require_no_offset_or_order(name: str, request: Request) -> None:
    if request.offset or request.order != "C":
        raise InputError(f"{name} is a zarr array; an offset and an order are for headerless files")


def _found_by(matrix: Matrix, patterns: list[str]) -> Matrix:
    """Note the globs that found a matrix's shards, so that a result that would match one is refused."""
    assert isinstance(matrix.source, Stacked)
    matrix.source.patterns = tuple(os.path.join(glob.escape(os.getcwd()), pattern) for pattern in patterns)
    return matrix


def _open_url(url: str, request: Request) -> Matrix:
    """Open a zarr array on an object store, or say what is at the URL instead."""
    from blockmm.formats import zarr

    _require_no_offset_or_order(quoted(url), request)
    # A colon before the path belongs to the scheme or to a port.
    host_start = url.index("://") + len("://")
    path_start = (url + "/").index("/", host_start)
    interpretations = list(_interpretations(url, request, start=path_start))
    for location, interpreted in interpretations:
        files, path = remote.filesystem(location)
        if any(_object_exists(files, f"{path}/{marker}") for marker in folders.ZARR_MARKERS):
            return zarr.open_location(location, interpreted)
    for location, _ in interpretations:
        files, path = remote.filesystem(location)
        if files.exists(path + _PARTIAL) or (path.endswith(_PARTIAL) and files.exists(path)):
            raise _unfinished_error(location)
        if files.exists(path):
            raise InputError(
                f"{quoted(location)} is not a zarr array, and only zarr is read by URL: download it first"
            )
    raise MissingFileError(f"{quoted(url)} does not exist")


def _object_exists(files: Any, path: str) -> bool:
    """Tell whether an object exists. Unlike fsspec's `exists`, raise if the request is refused or fails."""
    try:
        files.info(path)
    except FileNotFoundError:
        return False
    return True
