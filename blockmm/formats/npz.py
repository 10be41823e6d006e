"""Open one array of a NumPy .npz archive: where it lies if it is uncompressed, and by loading it if not."""

import zipfile
from pathlib import Path

import numpy as np

from blockmm.errors import DamagedFileError, InputError, quoted
from blockmm.formats import archives
from blockmm.formats.files import open_raw
from blockmm.formats.loaded import MAX_DEFLATE_RATIO, LoadedSource, fill_from_stream
from blockmm.formats.npy import Header, read_header
from blockmm.formats.request import Request, member_name
from blockmm.formats.sparse import missing_vector, open_sparse
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, native_numeric

# scipy.sparse.save_npz writes these members, and others that depend on the sparse format.
_SCIPY_SPARSE_KEYS = {"format", "shape", "data"}
_MAX_DESCRIPTION_BYTES = 1024  # of the members that hold a sparse matrix's format and its shape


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
        request.require_no_key(quoted(path))
        return _open_sparse(path, members, headers)
    key = request.choose(quoted(path), {key: header.shape for key, header in headers.items()})
    header = headers[key]._replace(dtype=request.type_of(headers[key].dtype))
    return _open_member(path, key, members[key], header)


def _open_sparse(path: Path, members: dict[str, zipfile.ZipInfo], headers: dict[str, Header]) -> Matrix:
    """Open what `scipy.sparse.save_npz` wrote."""
    name = quoted(path)
    if max(headers[key].data_bytes for key in ("format", "shape")) > _MAX_DESCRIPTION_BYTES:
        raise DamagedFileError(f"{name} is a sparse matrix with no valid format or shape: write it again")
    with np.load(path) as archive:
        kind = str(archive["format"].astype(str))
        shape = archive["shape"].tolist()
    if kind not in ("csr", "csc"):
        raise InputError(
            f"{name} is a sparse matrix in the format {quoted(kind)}, whose rows cannot be read in parts: "
            "give scipy.sparse.load_npz(path), or save that again after .tocsr()"
        )

    def open_vector(key: str) -> Matrix:
        if key not in members:
            raise missing_vector(name, key)
        vector = _open_member(path, key, members[key], headers[key])
        if isinstance(vector.source, CompressedMember):
            vector.source.remedy = "save it with scipy.sparse.save_npz(..., compressed=False)"
        return vector

    return open_sparse(name, kind, shape, open_vector)


def _open_member(path: Path, key: str, member: zipfile.ZipInfo, header: Header) -> Matrix:
    name = member_name(quoted(path), key)
    native_numeric(header.dtype, name)
    _require_complete(path, name, member, header)
    if member.compress_type == zipfile.ZIP_STORED:
        offset = archives.data_offset(path, member) + header.length
        return open_raw(path, name, header.shape, header.dtype, offset, header.order)
    return stored_array(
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
