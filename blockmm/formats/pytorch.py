"""Open a tensor in a file that torch.save wrote, without torch and without running any code from the file.

The file is a zip archive. Each tensor's storage is an uncompressed member, so its values are read by offset.
The table of contents, data.pkl, is a pickle. Every class and function that it names is replaced with an
inert stand-in while it is loaded.
"""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from blockmm.errors import DamagedFileError, InputError, quoted
from blockmm.formats import archives
from blockmm.formats.request import Request, member_name, require_short_index
from blockmm.formats.strided import open_strided, span_of
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import as_dtype, native_numeric

_MAX_PICKLE_BYTES = 16_000_000
_RESAVE_ADVICE = "load it yourself if you trust it, and save the plain tensor with torch.save"
_STORAGE_DTYPES = {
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
    """Where a tensor's values are in the archive. The offset and the strides count entries, not bytes."""

    storage_key: str  # its storage is the member "data/<storage_key>"
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_lazy: bool  # whether the stored values are still to be conjugated or negated


class _StandIn:
    """Takes the place of the class or function called `name` in a pickle.

    Calling the stand-in for one of torch's functions that rebuild a tensor gives a `_Tensor`. Calling any
    other gives an instance that ignores whatever the pickle then puts into it.
    """

    name = ""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # A tensor is rebuilt from its storage, offset, shape, strides, `requires_grad` and hooks. Version 3
        # then has the type. Any last argument holds the flags of a lazy conjugate or negative. Parameters and
        # subclasses only wrap a tensor, which is returned bare.
        match cls.name, arguments:
            case "_rebuild_tensor_v2", ((key, storage_class), offset, shape, strides, _, _, *flags):
                dtype = _STORAGE_DTYPES.get(storage_class.removesuffix("Storage"), storage_class)
                return _Tensor(key, dtype, offset, tuple(shape), tuple(strides), is_lazy=any(flags))
            case "_rebuild_tensor_v3", ((key, _), offset, shape, strides, _, _, *rest):
                dtype = rest.pop(0).name
                return _Tensor(key, dtype, offset, tuple(shape), tuple(strides), is_lazy=any(rest))
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (tensor, *_):
                return tensor
            case "_rebuild_from_type_v2", (rebuild, _, rebuild_arguments, _):
                return rebuild(*rebuild_arguments)
            case "Size", (sides,):
                return sides
        return super().__new__(cls)

    def _ignore(self, *given: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


class _InertUnpickler(pickle._Unpickler):
    """Loads a pickle with stand-ins for all that it names.

    It extends the pure-Python unpickler, since the one in C allocates as much as a damaged file asks it to.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type(name, (_StandIn,), {"name": name})

    def persistent_load(self, storage: Any) -> tuple[str, str]:
        """Turn torch's reference to a storage, ("storage", class, key, ...), into its key and class name."""
        return storage[2], storage[1].name


def recognizes(path: Path, head: bytes) -> bool:
    return any(name.endswith("/data.pkl") for name in archives.member_names(path, head))


def open_file(path: Path, request: Request) -> Matrix:
    name = quoted(path)
    with zipfile.ZipFile(path) as archive:
        # Every member's name begins with the same folder, which is dropped here.
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        content = _load_table_of_contents(archive, members, name)
    if isinstance(content, _Tensor):
        request.require_no_key(name)
        return _open_tensor(path, name, content, members)
    key, tensor = _choose_tensor(content, name, request)
    return _open_tensor(path, member_name(name, key), tensor, members)


def _load_table_of_contents(archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], name: str) -> Any:
    """Return the object that was saved, with a `_Tensor` for each plain tensor in it."""
    if "constants.pkl" in members:
        raise InputError(f"{name} is a TorchScript program, so it is not loaded: {_RESAVE_ADVICE}")
    for filename in members.keys() & {"data.pkl", "byteorder"}:
        require_short_index(name, members[filename].file_size, _MAX_PICKLE_BYTES)
    if "byteorder" in members and archive.read(members["byteorder"]) != sys.byteorder.encode():
        raise InputError(f"{name} was saved with another byte order: {_RESAVE_ADVICE}")
    return _InertUnpickler(io.BytesIO(archive.read(members["data.pkl"]))).load()


def _choose_tensor(content: Any, name: str, request: Request) -> tuple[str, _Tensor]:
    """Return the key and the tensor that `request` means, among nested dicts and lists."""
    leaves = dict(_leaves(content, "", set()))
    tensors = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, _Tensor)}
    # Here no plain tensor was named, and the file also holds objects that were replaced with stand-ins.
    if request.key not in tensors and len(tensors) < len(leaves):
        # A stand-in for a module or a sparse tensor may be the matrix that is meant, so do not pick another.
        may_mean_other = request.key in leaves or not tensors or any(map(_may_hold_tensors, leaves.values()))
        if may_mean_other:
            raise InputError(
                f"{name} holds more than plain dense tensors, which are not loaded: "
                f"name one, or {_RESAVE_ADVICE}"
            )
    key = request.choose(name, {key: tensor.shape for key, tensor in tensors.items()})
    return key, tensors[key]


def _open_tensor(path: Path, name: str, tensor: _Tensor, members: dict[str, zipfile.ZipInfo]) -> Matrix:
    """Check that a tensor lies uncompressed and whole within its storage, and open it there."""
    if tensor.is_lazy:
        raise InputError(f"{name} is a lazy conjugate or negative: save .resolve_conj().resolve_neg() of it")
    dtype = native_numeric(as_dtype(tensor.dtype), name)
    member = members[f"data/{tensor.storage_key}"]
    numbers = (tensor.offset, *tensor.shape, *tensor.strides)
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise InputError(f"{name} is damaged: its shape is {tensor.shape!r:.60}")
    # An empty tensor reads nothing, so its storage needs no checks.
    if 0 in tensor.shape:
        return open_strided(path, name, tensor.shape, tensor.strides, dtype, 0)
    if member.compress_type != zipfile.ZIP_STORED:
        raise InputError(f"{name} does not lie in its file as torch.save lays it: {_RESAVE_ADVICE}")
    entries_needed = tensor.offset + span_of(tensor.shape, tensor.strides).stop
    if entries_needed * dtype.itemsize > member.file_size:
        raise DamagedFileError(
            f"{name} is truncated: its shape needs more than its {member.file_size:,} bytes"
        )
    start = archives.data_offset(path, member) + tensor.offset * dtype.itemsize
    return open_strided(path, name, tensor.shape, tensor.strides, dtype, start)


def _may_hold_tensors(leaf: Any) -> bool:
    """Tell whether a leaf stands in for an array of a kind that is not read, such as a sparse tensor."""
    return isinstance(leaf, _StandIn) and leaf.name.startswith(("_rebuild", "_reconstruct"))


def _leaves(content: Any, key: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and stand-ins in nested dicts and lists, with keys such as "state_dict/layer.weight".

    `seen` has the ids of the containers that were already visited, since a pickle may contain cycles.
    """
    if isinstance(content, _Tensor | _StandIn):
        yield key, content
    elif isinstance(content, Mapping | list | tuple) and id(content) not in seen:
        seen.add(id(content))
        items = content.items() if isinstance(content, Mapping) else enumerate(content)
        for part, value in items:
            yield from _leaves(value, f"{key}/{part}" if key else str(part), seen)
