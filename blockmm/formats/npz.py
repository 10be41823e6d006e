"""Open one array of a NumPy .npz archive: where it lies if it is uncompressed, and by loading it if not."""

import zipfile
from pathlib import Path

from blockmm.errors import DamagedFileError, quoted
from blockmm.formats import archives
from blockmm.formats.files import open_raw
from blockmm.formats.loaded import MAX_DEFLATE_RATIO, LoadedSource, fill_from_stream
from blockmm.formats.npy import Header, read_header
from blockmm.formats.request import Request, member_name, sparse_refusal
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, native_numeric

# scipy.sparse.save_npz writes these members, and others that depend on the sparse format.
_SCIPY_SPARSE_KEYS = {"format", "shape", "data"}


class CompressedMember(LoadedSource):
    """An array that np.savez_compressed wrote."""

    remedy = "unpack it with `python -m zipfile -e FILE.npz FOLDER` and give the .npy file"

    def __init__(self, path: Path, key: str, name: str, shape: tuple[int, int], header: Header) -> None:
        super().__init__(path, key, name, shape, native_numeric(header.dtype, name))
        self._header = header

    def _decode(self, into: Array) -> None:
        with zipfile.ZipFile(self._path) as archive, archive.open(f"{self._key}.npy") as member:
            member.read(self._header.length)
            fill_from_stream(into, self._header.dtype, member.read)


def recognizes(path: Path, head: bytes) -> bool:
    """Tell whether a file that begins with `head` is a zip archive with a .npy file in it."""
    return any(name.endswith(".npy") for name in archives.member_names(path, head))


def open_file(path: Path, request: Request) -> Matrix:
    """Open the array that the request names, or else the archive's only matrix."""
    with zipfile.ZipFile(path) as archive:
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        headers = {}
        # All the headers are needed only to choose an array, or to list them in a refusal.
        keys = [request.key] if request.key is not None and request.key in members else list(members)
        for key in keys:
            with archive.open(members[key]) as file:
                headers[key] = read_header(file, member_name(quoted(path), key))
    if headers.keys() > _SCIPY_SPARSE_KEYS and headers["format"].dtype.kind in "SU":
        raise sparse_refusal(quoted(path))
    key = request.choose(quoted(path), {key: header.shape for key, header in headers.items()})
    name = member_name(quoted(path), key)
    member = members[key]
    header = headers[key]._replace(dtype=request.type_of(headers[key].dtype))
    native_numeric(header.dtype, name)
    _require_complete(path, name, member, header)
    if member.compress_type == zipfile.ZIP_STORED:
        offset = archives.data_offset(path, member) + header.length
        return open_raw(path, name, header.shape, header.dtype, offset, header.order)
    return Matrix.stored(
        name, header.shape, header.order, lambda sides: CompressedMember(path, key, name, sides, header)
    )


def _require_complete(path: Path, name: str, member: zipfile.ZipInfo, header: Header) -> None:
    """Refuse a header that promises more than the member can hold, before memory is allocated for it."""
    compressed_bytes = min(member.compress_size, path.stat().st_size)
    available = member.file_size
    if member.compress_type == zipfile.ZIP_STORED:
        available = min(available, compressed_bytes)
    elif member.compress_type == zipfile.ZIP_DEFLATED:
        available = min(available, compressed_bytes * MAX_DEFLATE_RATIO)
    needed = header.length + header.data_bytes
    if needed > available:
        raise DamagedFileError(
            f"{name} is truncated: its header needs {needed:,} bytes, but it has {available:,}; "
            "write it again"
        )
