"""List a folder, and find the files in it that hold its matrix.

The candidates are its arrays, or if it has none, its tables. `shard_choice` decides which of those are
shards: files that each hold some consecutive rows. Any other file gets a notice, and never keeps the folder
from opening.
"""

from contextlib import suppress
from pathlib import Path

from blockmm.errors import InputError, log, quoted
from blockmm.formats import arrow, detection, folder_indexes, plink, shard_choice, vectors
from blockmm.formats.request import Request
from blockmm.formats.shard_choice import Opener
from blockmm.formats.shard_names import list_some
from blockmm.util import system

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
# In a folder that also holds arrays, files of these formats are seldom the shards.
_TABLE_FORMATS = (arrow, plink, vectors)
# Beside headerless shards, which have no signature to tell them by, these are taken for notes on them.
_NOTE_ENDINGS = {".json", ".jsonl", ".log", ".md", ".py", ".sh", ".toml", ".txt", ".xml", ".yaml", ".yml"}
LIVE_ROWS_ADVICE = "read it with its own library, and give that table, or a list of its current files"


def is_zarr(path: Path) -> bool:
    """Tell whether a folder is a zarr array or group. Raise if it may not be entered."""
    for marker in ZARR_MARKERS:
        with suppress(FileNotFoundError, NotADirectoryError):
            (path / marker).stat()
            return True
    return False


def entries_of(folder: Path) -> list[Path]:
    """List a folder without its hidden files, and with what its Hive partitions hold in their place."""
    entries = []
    for entry in sorted(folder.iterdir()):
        if _can_list_partition(entry):
            entries += entries_of(entry)
        elif not entry.name.startswith((".", "_")) and not system.is_litter(entry.name):
            entries.append(entry)
    return entries


def _can_list_partition(entry: Path) -> bool:
    """Tell whether an entry is a partition, and not a zarr array or a run's work folder with such a name."""
    if not folder_indexes.is_partition(entry) or entry.suffix == ".partial":
        return False
    return entry.is_dir() and not is_zarr(entry)


def shards_among(folder: Path, entries: list[Path], request: Request, open_one: Opener) -> list[Path]:
    """Return those of a folder's `entries` that are shards, or none if no file has a known format."""
    name = quoted(folder)
    formats = {entry: _format_of(entry) for entry in entries}
    own_entries = [entry for entry in entries if entry.parent == folder]
    # Beside arrays or text, folders such as lr=0.1 are more likely other experiments than further rows.
    has_own_arrays = any(formats[entry] not in (None, *_TABLE_FORMATS) for entry in own_entries)
    has_own_text = arrow not in formats.values() and any(map(_is_named_as_text, own_entries))
    searched = own_entries if has_own_arrays or has_own_text else entries
    recognized = _arrays_or_tables({entry: formats[entry] for entry in searched}, open_one)
    if not recognized and request.shape is not None:
        searched = own_entries or entries
        recognized = _headerless_files(name, searched)
    if not recognized:
        _require_readable(entries)
    if not has_own_arrays and (table := folder_indexes.versioned_table_around(folder)):
        raise InputError(f"{name} belongs to {table}: {LIVE_ROWS_ADVICE}")
    if not recognized:
        return []

    # Going by the ending means that a damaged shard is reported, and not left out as a stray file.
    endings = {_ending(entry) for entry in recognized}
    candidates = [entry for entry in searched if _ending(entry) in endings]
    accounted_for = set(candidates)
    for entry in candidates:
        if formats[entry] is plink:
            accounted_for.update(plink.tables_of(entry))
    if strays := [entry for entry in entries if entry not in accounted_for]:
        log.warning("not taken as shards of %s: %s", name, list_some(strays))
    if all(entry.parent == folder for entry in candidates):
        return shard_choice.choose(name, candidates, open_one)
    _tell_of_partition_keys(folder, candidates)
    return candidates


def _tell_of_partition_keys(folder: Path, files: list[Path]) -> None:
    partitions = (part for file in files for part in file.parent.relative_to(folder).parts)
    keys = dict.fromkeys(partition.partition("=")[0] for partition in partitions)
    log.warning(
        "%s is partitioned by %s: the partitions are stacked in the order of their names, and those keys are "
        "neither columns nor labels",
        quoted(folder),
        ", ".join(map(quoted, keys)),
    )


def _arrays_or_tables(formats: dict[Path, object], open_one: Opener) -> list[Path]:
    """Return those of a folder's entries that are arrays, or else those that are tables."""
    arrays = [entry for entry in formats if formats[entry] not in (None, *_TABLE_FORMATS)]
    tables = [entry for entry in formats if formats[entry] in _TABLE_FORMATS]
    if not tables:
        tables = [entry for entry in formats if _is_named_as_text(entry)]
    # Tables beside arrays are usually notes on them, such as the captions of embeddings. But the arrays may
    # instead be a few statistics of the tables, and are then judged as any other short file is.
    if arrays and tables and shard_choice.are_statistics(arrays, tables, open_one):
        return tables + arrays
    return arrays or tables


def _is_named_as_text(path: Path) -> bool:
    return any(ending.lower() in (".csv", ".tsv") for ending in path.suffixes)


def _headerless_files(name: str, entries: list[Path]) -> list[Path]:
    """Return the files that are meant if none has a known format, and the user gave a shape."""
    files = [entry for entry in entries if entry.is_file()]
    files = [file for file in files if _ending(file) not in _NOTE_ENDINGS] or files
    one_of_each_kind = list({_ending(file): file for file in files}.values())
    if len(one_of_each_kind) > 1:
        raise InputError(
            f"{name} holds several kinds of file ({list_some(one_of_each_kind)}): pick the shards with a glob"
        )
    return files


def _require_readable(entries: list[Path]) -> None:
    """Raise if a file may not be read, which would explain why no known format was found."""
    for entry in entries:
        if entry.is_file():
            entry.open("rb").close()


def _ending(path: Path) -> str:
    """Return a file's ending without trailing digits, which may number a shard."""
    return path.suffix.lower().rstrip("0123456789")


def _format_of(path: Path) -> object:
    """Return the module that reads a file, "zarr" for a zarr folder, or None if no signature can be read."""
    with suppress(PermissionError):
        if path.is_dir():
            return "zarr" if is_zarr(path) else None
        if path.is_file():
            return detection.format_of(path)
    return None
