"""What a path or URL means: a file, a zarr array, an array within either, or row shards."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockmm.errors import InputError, MissingFileError, log, quoted
from blockmm.formats import arrow, detection, folders, plink, shards, vectors
from blockmm.formats.request import Request, opening_errors
from blockmm.matrix.capabilities import Stacked
from blockmm.matrix.matrix import Matrix
from blockmm.util import remote, system

_PARTIAL = ".partial"
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_SELDOM_SHARDS = (arrow, plink, vectors)  # where the folder also holds arrays
_WILDCARD = re.compile(r"[*?\[]")


def open_text(text: str, request: Request) -> Matrix:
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
    """`parts` are paths or arrays, in the order of their rows. A shape in `request` is that of the whole."""
    request, labels = _for_a_shard(request), _labels(parts)
    matrix = shards.stack(name, [open_part(part, request) for part in parts], labels)
    if all(isinstance(part, str | os.PathLike) for part in parts):
        shards.warn_of_numbering(name, labels)
    return matrix


def _labels(parts: Sequence[object]) -> list[str]:
    """File names, with as many of their folders as it takes to tell them apart."""
    paths = [
        Path(part).parts if isinstance(part, str | os.PathLike) else (f"array {index}",)
        for index, part in enumerate(parts)
    ]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def _readings(text: str, request: Request, start: int = 0) -> Iterator[tuple[str, Request]]:
    """The text as a whole, then each way to read it as "path:name", the longest path first."""
    yield text, request
    if request.key is None:
        for colon in range(len(text) - 2, start, -1):
            if text[colon] == ":":
                yield text[:colon], replace(request, key=text[colon + 1 :])


def _unfinished(location: Path | str) -> InputError:
    return InputError(
        f"{quoted(location)} is an unfinished blockmm result: rerun the command that was writing it, "
        "which resumes where it stopped"
    )


def _is_work_folder(path: Path) -> bool:
    return path.name.endswith(_PARTIAL) and os.path.exists(path / "journal")


def _refuse_if_awaited(path: Path) -> None:
    """For a path that holds no array."""
    if os.path.isdir(f"{path}{_PARTIAL}"):
        raise _unfinished(path)


def _exists(text: str) -> bool:
    """Unlike `os.path.exists`, does not take a folder that may not be entered for an empty one."""
    try:
        os.stat(text)
    except PermissionError:
        raise
    except (OSError, ValueError):
        return False
    return True


def _open_local(text: str, request: Request) -> Matrix:
    readings = list(_readings(text, request))
    for path, reading in readings:
        if _exists(path):
            return _open_path(Path(path), reading)
    for pattern, reading in readings:
        _refuse_if_awaited(Path(pattern))
        if _WILDCARD.search(pattern):
            for work in glob.glob(pattern + _PARTIAL, recursive=True):
                if _is_work_folder(Path(work)) and not _exists(work.removesuffix(_PARTIAL)):
                    raise _unfinished(work.removesuffix(_PARTIAL))
            if matches := list(map(Path, glob.glob(pattern, recursive=True))):
                first, *others = folders.families(matches)
                if others and len(first) > 1:
                    log.warning(
                        "%s also matches %s, which is named unlike the other shards",
                        quoted(pattern),
                        quoted(others[0][0]),
                    )
                return _open_files(quoted(pattern), shards.natural_order(matches), reading, pattern)
    if os.path.islink(text):
        raise MissingFileError(
            f"{quoted(text)} is a link to {quoted(os.readlink(text))}, which does not exist"
        )
    raise MissingFileError(
        f"{quoted(text)} " + ("matches no file" if _WILDCARD.search(text) else "does not exist")
    )


def _is_zarr(path: Path) -> bool:
    return any(_exists(str(path / marker)) for marker in _ZARR_MARKERS)


def _open_path(path: Path, request: Request) -> Matrix:
    with opening_errors(quoted(path)):
        real = path.resolve()
        if any(map(_is_work_folder, (real, *real.parents))):
            raise _unfinished(path)
        if path.is_dir() and _is_zarr(path):
            from blockmm.formats import zarr

            _require_no_layout(quoted(path), request)
            return zarr.open_location(path, request)
        if (index := folders.checkpoint_index(path)) is not None:
            return _open_checkpoint(quoted(path), index, request)
        if path.is_dir():
            return _open_folder(path, request)
        if path.is_file() and not path.stat().st_size:
            _refuse_if_awaited(path)
        return detection.open_file(path, request)


def _open_checkpoint(name: str, files: dict[str, Path], request: Request) -> Matrix:
    if (key := request.key) not in files:
        shapes: dict[str, tuple[int, ...]] = {}
        for file in sorted({*files.values()}):
            with suppress(InputError):
                _open_path(file, Request(listing=shapes))
        key = request.choose(name, {key: shape for key, shape in shapes.items() if key in files})
    return _open_path(files[key], replace(request, key=key))


def _open_folder(folder: Path, request: Request) -> Matrix:
    name, pattern = quoted(folder), f"{glob.escape(str(folder))}/[!_]*"
    if (files := folders.dataset_files(folder)) is not None:
        return open_shards(name, files, request, _open_shard)
    each = _for_a_shard(request)
    files = shards.natural_order(
        folders.one_family(folder, _shards_in(folder, request), lambda path: _open_path(path, each))
    )
    if folders.stacking_axis(folder):
        columns = [_open_path(file, replace(request, shape=None)) for file in files]
        if any(part.axes for part in columns):
            raise InputError(
                f"{name} is not stacked along its first axis: pass dask.array.from_npy_stack(path)"
            )
        return shards.stack(name, [part.T for part in columns], _labels(files)).T
    return _open_files(name, files, request, pattern)


def _open_shard(path: object, request: Request) -> Matrix:
    return _open_path(Path(str(path)), request)


def _for_a_shard(request: Request) -> Request:
    return request if request.shape is None else replace(request, shape=(-1, *request.shape[1:]))


def _require_no_layout(name: str, request: Request) -> None:
    if request.offset or request.order != "C":
        raise InputError(f"{name} is a zarr array; an offset and an order are for headerless files")


def _open_files(name: str, paths: list[Path], request: Request, pattern: str) -> Matrix:
    matrix = open_shards(name, paths, request, _open_shard)
    assert isinstance(matrix.source, Stacked)
    matrix.source.patterns = (os.path.join(glob.escape(os.getcwd()), pattern),)
    return matrix


def _shards_in(folder: Path, request: Request) -> list[Path]:
    """Its arrays and whatever is named like them, so that a damaged shard is not taken for a stray file."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "_"))]
    entries = [entry for entry in entries if not system.is_litter(entry.name)]
    for entry in entries:
        if _is_work_folder(entry) and not _exists(str(entry).removesuffix(_PARTIAL)):
            raise _unfinished(str(entry).removesuffix(_PARTIAL))
    known = {entry: kind for entry in entries if (kind := _format_of(entry))}
    arrays = [entry for entry, kind in known.items() if kind not in _SELDOM_SHARDS]
    tables = [entry for entry, kind in known.items() if kind in _SELDOM_SHARDS] or [
        entry for entry in entries if {*map(str.lower, entry.suffixes)} & {".csv", ".tsv"}
    ]
    # Tables beside arrays are notes on them, such as the captions of embeddings.
    if (
        arrays
        and tables
        and folders.are_statistics(arrays, tables, lambda path: _open_path(path, _for_a_shard(request)))
    ):
        arrays = []
    endings = {*map(_ending, arrays or tables)}
    if not endings and request.shape is not None:
        endings = {_ending(entry) for entry in entries if entry.is_file()}
        if len(endings) > 1:
            raise InputError(f"{quoted(folder)} holds several kinds of file: pick the shards with a glob")
    if not endings:
        _refuse_if_awaited(folder)
        raise InputError(
            f"{quoted(folder)} holds neither zarr metadata nor files of a known array format: "
            "give a file or folder within it, or for headerless shards their shape and type"
        )
    if strays := sorted(entry.name for entry in entries if _ending(entry) not in endings):
        more = f" and {len(strays) - 1:,} more" if len(strays) > 1 else ""
        log.warning("not taken as shards of %s: %s%s", quoted(folder), quoted(strays[0]), more)
    return [entry for entry in entries if _ending(entry) in endings]


def _ending(path: Path) -> str:
    return path.suffix.lower().rstrip("0123456789")


def _format_of(path: Path) -> object:
    """None for what has no signature."""
    with opening_errors(quoted(path)):
        if path.is_dir():
            return "zarr" if _is_zarr(path) else None
        return detection.format_of(path) if path.is_file() else None


def _open_url(url: str, request: Request) -> Matrix:
    from blockmm.formats import zarr

    _require_no_layout(quoted(url), request)
    # A colon before the path is that of the scheme or of a port.
    readings = list(_readings(url, request, start=(url + "/").index("/", url.index("://") + 3)))
    for location, reading in readings:
        files, path = remote.filesystem(location)
        if any(_is_object(files, f"{path}/{marker}") for marker in _ZARR_MARKERS):
            return zarr.open_location(location, reading)
    for location, _ in readings:
        files, path = remote.filesystem(location)
        if files.exists(path + _PARTIAL) or (path.endswith(_PARTIAL) and files.exists(path)):
            raise _unfinished(location)
        if files.exists(path):
            raise InputError(
                f"{quoted(location)} is not a zarr array, and only zarr is read by URL: download it first"
            )
    raise MissingFileError(f"{quoted(url)} does not exist")


def _is_object(files: Any, path: str) -> bool:
    """Unlike `exists`, does not take a refused or failed request for an absent object."""
    try:
        files.info(path)
    except FileNotFoundError:
        return False
    return True
