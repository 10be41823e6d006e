"""Files of torch.save. Values are read by offset, and the table of contents without torch.

That table is a pickle. Every class and function that it names is given an inert stand-in, so no code runs.
"""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from blockmm.errors import InputError, quoted
from blockmm.formats import archives
from blockmm.formats.request import Request, member_name, require_short_index
from blockmm.formats.strided import open_strided, reach
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import as_dtype, native_numeric

_LONGEST_TABLE = 16_000_000
_RESAVE = "load it yourself if you trust it, and save the plain tensor with torch.save"
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}


class _Tensor(NamedTuple):
    record: str
    dtype: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_lazy: bool  # a conjugate or a negative


class _StandIn:
    name = ""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        match cls.name, arguments:
            case "_rebuild_tensor_v2" | "_rebuild_tensor_v3", (
                (record, kind),
                first,
                shape,
                strides,
                _,
                _,
                *rest,
            ):
                dtype = (
                    rest.pop(0).name
                    if cls.name.endswith("3")
                    else _STORAGES.get(kind.removesuffix("Storage"), kind)
                )
                return _Tensor(record, dtype, first, tuple(shape), tuple(strides), any(rest))
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (tensor, *_):
                return tensor
            case "_rebuild_from_type_v2", (rebuild, _, inner, _):
                return rebuild(*inner)
            case "Size", (sides,):
                return sides
        return super().__new__(cls)

    def _ignore(self, *given: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


class _Table(pickle._Unpickler):
    """The unpickler in Python, since the other allocates as much as a damaged file asks it to."""

    def find_class(self, module: str, name: str) -> Any:
        return (
            OrderedDict
            if (module, name) == ("collections", "OrderedDict")
            else type(name, (_StandIn,), {"name": name})
        )

    def persistent_load(self, storage: Any) -> tuple[str, str]:
        return storage[2], storage[1].name


def recognizes(path: Path, head: bytes) -> bool:
    return any(name.endswith("/data.pkl") for name in archives.member_names(path, head))


def open_file(path: Path, request: Request) -> Matrix:
    name = quoted(path)
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "constants.pkl" in members:
            raise InputError(f"{name} is a TorchScript program, so it is not loaded: {_RESAVE}")
        for role in members.keys() & {"data.pkl", "byteorder"}:
            require_short_index(name, members[role].file_size, _LONGEST_TABLE)
        if "byteorder" in members and archive.read(members["byteorder"]) != sys.byteorder.encode():
            raise InputError(f"{name} was saved with another byte order: {_RESAVE}")
        content = _Table(io.BytesIO(archive.read(members["data.pkl"]))).load()
    if isinstance(content, _Tensor):
        request.require_no_key(name)
        tensor = content
    else:
        found = dict(_leaves(content, "", set()))
        tensors = {key: leaf for key, leaf in found.items() if isinstance(leaf, _Tensor)}
        # What stands in for a module or a sparse tensor may be the matrix that is meant.
        if (
            request.key not in tensors
            and len(tensors) < len(found)
            and (request.key in found or not tensors or any(map(_may_hold_tensors, found.values())))
        ):
            raise InputError(
                f"{name} holds more than plain dense tensors, which are not loaded: name one, or {_RESAVE}"
            )
        key = request.choose(name, {key: tensor.shape for key, tensor in tensors.items()})
        tensor, name = tensors[key], member_name(name, key)
    if tensor.is_lazy:
        raise InputError(f"{name} is a lazy conjugate or negative: save .resolve_conj().resolve_neg() of it")
    dtype, member = native_numeric(as_dtype(tensor.dtype), name), members[f"data/{tensor.record}"]
    if not all(
        type(number) is int and number >= 0 for number in (tensor.first, *tensor.shape, *tensor.strides)
    ):
        raise InputError(f"{name} is damaged: its shape is {tensor.shape!r:.60}")
    if not all(tensor.shape):
        return open_strided(path, name, tensor.shape, tensor.strides, dtype, 0)
    if member.compress_type != zipfile.ZIP_STORED:
        raise InputError(f"{name} does not lie in its file as torch.save lays it: {_RESAVE}")
    if (tensor.first + reach(tensor.shape, tensor.strides).stop) * dtype.itemsize > member.file_size:
        raise InputError(f"{name} is truncated: its shape needs more than its {member.file_size:,} bytes")
    start = archives.data_offset(path, member) + tensor.first * dtype.itemsize
    return open_strided(path, name, tensor.shape, tensor.strides, dtype, start)


def _may_hold_tensors(leaf: Any) -> bool:
    return isinstance(leaf, _StandIn) and leaf.name.startswith(("_rebuild", "_reconstruct"))


def _leaves(content: Any, key: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The tensors and other objects in nested dicts and lists, named as in "state_dict/layer.weight"."""
    if isinstance(content, _Tensor | _StandIn):
        yield key, content
    elif isinstance(content, Mapping | list | tuple) and id(content) not in seen:
        seen.add(id(content))
        for part, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _leaves(value, f"{key}/{part}" if key else str(part), seen)
