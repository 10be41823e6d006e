"""Files of torch.save. torch reads the table of contents, with `weights_only`; values are read by offset.

Having torch map the file would fail for one larger than RAM, since its mapping is private and writable.
"""

import pickle
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from blockmm.errors import InputError, quoted
from blockmm.sources import archives
from blockmm.sources.matrix import Matrix
from blockmm.sources.request import Request, member_name, require_short_index
from blockmm.sources.strided import open_strided, reach

_LONGEST_TABLE = 16_000_000
_RESAVE = "load it yourself if you trust it, and save the plain tensor with torch.save"


def recognizes(path: Path, head: bytes) -> bool:
    return any(name.endswith("/data.pkl") for name in archives.member_names(path, head))


def open_file(path: Path, request: Request) -> Matrix:
    import torch

    from blockmm.sources.tensor import dense_type

    name = quoted(path)
    records = _records(path)
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            content = torch.load(file, map_location="meta", weights_only=True, mmap=False)
    except (pickle.UnpicklingError, NotImplementedError) as error:
        raise InputError(
            f"{name} holds more than plain dense tensors, so it is not loaded: {_RESAVE}"
        ) from error
    if isinstance(content, torch.Tensor):
        request.require_no_key(name)
        tensor = content
    else:
        tensors = dict(_tensors(content, "", set()))
        key = request.choose(name, {key: tuple(tensor.shape) for key, tensor in tensors.items()})
        tensor, name = tensors[key], member_name(name, key)
    dtype, shape = dense_type(tensor, name), tuple(tensor.shape)
    if tensor.is_conj() or tensor.is_neg():
        raise InputError(f"{name} is a lazy conjugate or negative: save .resolve_conj().resolve_neg() of it")
    if not tensor.numel():
        return open_strided(path, name, shape, tensor.stride(), dtype, 0)
    # torch works the offset out from its own layout, which an archive that was packed again does not have.
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None or start not in records:
        raise InputError(f"{name} does not lie in its file as torch.save lays it: {_RESAVE}")
    first = int(tensor.storage_offset())
    if (first + reach(shape, tensor.stride()).stop) * dtype.itemsize > records[start]:
        raise InputError(f"{name} is truncated: its shape needs more than its {records[start]:,} bytes")
    return open_strided(path, name, shape, tensor.stride(), dtype, start + first * dtype.itemsize)


def _records(path: Path) -> dict[int, int]:
    """The sizes of the archive's uncompressed storages, by their offsets."""
    name, records = quoted(path), {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            role = member.filename.partition("/")[2]
            if not role.startswith("data/"):
                require_short_index(name, member.file_size, _LONGEST_TABLE)
            elif member.compress_type == zipfile.ZIP_STORED:
                records[archives.data_offset(path, member)] = member.file_size
            if role == "constants.pkl":
                raise InputError(f"{name} is a TorchScript program, so it is not loaded: {_RESAVE}")
            if role == "byteorder" and archive.read(member) != sys.byteorder.encode():
                raise InputError(f"{name} was saved with another byte order: {_RESAVE}")
    return records


def _tensors(content: Any, key: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The tensors in nested dicts and lists, named as in "state_dict/layer.weight"."""
    if isinstance(content, sys.modules["torch"].Tensor):
        yield key, content
    elif isinstance(content, Mapping | list | tuple) and id(content) not in seen:
        seen.add(id(content))
        for part, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(value, f"{key}/{part}" if key else str(part), seen)
