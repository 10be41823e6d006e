"""Read the notes in which other tools say what a folder holds.

Such a note has a common name, like state.json. A file of that name with any other content is somebody
else's, and is passed over.
"""

import json
import pickletools
from contextlib import suppress
from pathlib import Path
from typing import Any

from blockmm.errors import InputError, quoted
from blockmm.formats.request import MAX_INDEX_BYTES

# Tables that keep the files of old versions, and a glob for what marks the folder of each.
_VERSIONED_TABLES = {
    "a Delta table": "_delta_log",
    "a Hudi table": ".hoodie",
    "an Iceberg table": "metadata/*.metadata.json",
}
# What using a foreign JSON value as an index raises.
_WRONG_STRUCTURE = AttributeError, KeyError, TypeError


def _read_json(path: Path) -> Any:
    """Return the value in a JSON file, or None if there is no such file or it is not JSON."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= MAX_INDEX_BYTES:
            return json.loads(path.read_bytes())
    return None


def checkpoint_index(path: Path) -> dict[str, Path] | None:
    """Return the file that holds each tensor, if `path` is a sharded checkpoint's folder or its index."""
    is_folder = path.is_dir()
    if is_folder:
        # A folder may have the checkpoint in both formats, of which safetensors is preferred.
        indexes = sorted(path.glob("*.index.json"), key=lambda index: "safetensors" not in index.name)
    else:
        indexes = [path] if path.name.endswith(".index.json") else []
    for index in indexes:
        with suppress(*_WRONG_STRUCTURE):
            files = {
                key: index.parent / Path(file).name for key, file in _read_json(index)["weight_map"].items()
            }
            # An index with none of its files was copied here, and says nothing about the folder.
            if not is_folder or any(file.exists() for file in files.values()):
                return files
    return None


def dataset_files(folder: Path) -> list[Path] | None:
    """Return the shards in order, if Hugging Face's `save_to_disk` wrote this folder."""
    with suppress(*_WRONG_STRUCTURE):
        listed = _read_json(folder / "dataset_dict.json")["splits"]
        splits = [folder / Path(split).name for split in listed]
        if any(split.is_dir() for split in splits):
            if len(splits) > 1:
                names = ", ".join(map(quoted, listed))
                raise InputError(f"{quoted(folder)} has the splits {names}: give the folder of one")
            folder = splits[0]
    with suppress(*_WRONG_STRUCTURE):
        entries = _read_json(folder / "state.json")["_data_files"]
        files = [folder / Path(entry["filename"]).name for entry in entries]
        if any(file.exists() for file in files):
            return files
    return None


def stacking_axis(folder: Path) -> int:
    """Return the axis along which dask's `to_npy_stack` cut the shards in this folder, or else 0.

    dask records it in a pickled dict. That is never loaded: only the constants in it are looked through.
    """
    note = folder / "info"
    if not note.is_file():
        return 0
    with suppress(OSError, ValueError, IndexError), note.open("rb") as file:
        constants = [
            argument
            for opcode, argument, _ in pickletools.genops(file.read(1 << 20))
            # The argument of a PUT is a slot in the unpickler's memo, and no part of the data.
            if argument is not None and "PUT" not in opcode.name
        ]
        return int(constants[constants.index("axis") + 1])
    return 0


def is_partition(folder: Path) -> bool:
    """Tell whether a folder is named as a Hive partition is, such as year=2020."""
    return "=" in folder.name[1:] and not folder.name.startswith(".")


def versioned_table_around(folder: Path) -> str | None:
    """Describe the Delta, Hudi or Iceberg table whose data files are in `folder`, if there is one."""
    root = folder.resolve()
    while is_partition(root):
        root = root.parent
    # Iceberg keeps its files in "data", beside "metadata".
    for candidate in [root, root.parent] if root.name == "data" else [root]:
        for kind, marker in _VERSIONED_TABLES.items():
            if any(candidate.glob(marker)):
                return f"{kind}, whose files may hold rows that were since changed or deleted"
    return None
