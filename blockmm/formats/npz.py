"""NumPy's .npz archives."""

import zipfile
from pathlib import Path

from blockmm.errors import InputError, quoted
from blockmm.formats import archives
from blockmm.formats.files import open_stretch
from blockmm.formats.loaded import GREATEST_DEFLATE_RATIO, LoadedSource, fill
from blockmm.formats.npy import Header, read_header
from blockmm.formats.request import Request, member_name, sparse_refusal
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, native_numeric

_SCIPY_SPARSE = {"format", "shape", "data"}


class CompressedMember(LoadedSource):
    remedy = "unpack it with `python -m zipfile -e FILE.npz FOLDER` and give the .npy file"

    def __init__(self, path: Path, key: str, name: str, shape: tuple[int, int], header: Header) -> None:
        super().__init__(path, key, name, shape, native_numeric(header.dtype, name))
        self._header = header

    def _decode(self, into: Array) -> None:
        with zipfile.ZipFile(self._path) as archive, archive.open(f"{self._key}.npy") as member:
            member.read(self._header.length)
            fill(into, self._header.dtype, member.read)


def recognizes(path: Path, head: bytes) -> bool:
    return any(name.endswith(".npy") for name in archives.member_names(path, head))


def open_file(path: Path, request: Request) -> Matrix:
    with zipfile.ZipFile(path) as archive:
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        headers = {}
        for key in [request.key] if request.key is not None and request.key in members else members:
            with archive.open(members[key]) as file:
                headers[key] = read_header(file, member_name(quoted(path), key))
    if headers.keys() > _SCIPY_SPARSE and headers["format"].dtype.kind in "SU":
        raise sparse_refusal(quoted(path))
    key = request.choose(quoted(path), {key: header.shape for key, header in headers.items()})
    name, member = member_name(quoted(path), key), members[key]
    header = headers[key]._replace(dtype=request.type_of(headers[key].dtype))
    native_numeric(header.dtype, name)
    _require_room(path, name, member, header)
    if member.compress_type == zipfile.ZIP_STORED:
        offset = archives.data_offset(path, member) + header.length
        return open_stretch(path, name, header.shape, header.dtype, offset, header.order)
    return Matrix.stored(
        name, header.shape, header.order, lambda sides: CompressedMember(path, key, name, sides, header)
    )


def _require_room(path: Path, name: str, member: zipfile.ZipInfo, header: Header) -> None:
    held, packed = member.file_size, min(member.compress_size, path.stat().st_size)
    if member.compress_type == zipfile.ZIP_STORED:
        held = min(held, packed)
    elif member.compress_type == zipfile.ZIP_DEFLATED:
        held = min(held, packed * GREATEST_DEFLATE_RATIO)
    if (needed := header.length + header.data_bytes) > held:
        raise InputError(
            f"{name} is truncated: its header needs {needed:,} bytes, but it has {held:,}; write it again"
        )
