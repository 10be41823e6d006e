"""Tell a file's format by its content. A new format is a module like `npy`, and a line in `FORMATS`."""

import re
from pathlib import Path
from typing import Protocol

from blockmm.errors import InputError, quoted
from blockmm.formats import (
    arrow,
    hdf5,
    headerless,
    matlab,
    npy,
    npz,
    plink,
    pytorch,
    safetensors,
    text,
    vectors,
)
from blockmm.formats.request import Request
from blockmm.matrix.matrix import Matrix

_HEAD_BYTES = 8200


class Format(Protocol):
    def recognizes(self, path: Path, head: bytes) -> bool:
        """`head` is the start of the file."""

    def open_file(self, path: Path, request: Request) -> Matrix: ...


FORMATS: tuple[Format, ...] = (
    npy,
    hdf5,
    matlab,
    pytorch,
    npz,
    safetensors,
    arrow,
    plink,
    vectors,
)

_SAVE = "and save it with np.save, in row shards if it is large"
_PICKLE = (
    "a pickle, which is never loaded because it can run code: load it yourself if you trust it, "
    "and save the array with np.save or a current torch.save"
)
# Plain values may begin like some of these by chance, unless the file's ending also says otherwise.
_TELLING_ENDINGS = (".mat", ".pkl", ".pickle", ".pt", ".pth", ".csv", ".tsv", ".gz")
_SURE_SIGNATURE = re.compile(
    rb"%%Matrix|CDF|PK|BZh|\xfd7z|\x28\xb5|\x1f\x8b\x08[\0\x08]|version |\x80[\x04\x05]\x95|cnumpy"
    rb"|\xff\xfe([\t-~]\0){8}"
)
# What is known but not read: how it begins, and what to say.
_REFUSED = (
    (
        rb"%%MatrixMarket",
        f"a Matrix Market file, which is text and often sparse: use scipy.io.mmread, {_SAVE}",
    ),
    (rb"\0\0\0\0.{8}[\0\x01]\0\0\0.\0\0\0[A-Za-z]\w*\0", "a MATLAB v4 file: save it again with '-v7.3'"),
    (rb"CDF[\x01\x02\x05]", "a NetCDF-3 file: convert it with `nccopy -k nc4`, or pass an xarray DataArray"),
    (rb"\x80[\x04\x05]\x95....\0\0\0\0|\x80[\x02\x03](c[a-z_]{2}|[\]}]q\0|\x8a\x0a)", _PICKLE),
    (rb"(\([dl]p[01]\n)|cnumpy[a-z_.]*\n", _PICKLE),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive of neither NumPy nor torch: unzip it, and give what it holds"),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh[1-9]1AY|\xfd7zXZ", "compressed as a whole: decompress it first"),
    (rb"\xff\xfe.\0|\xfe\xff\0", "text in UTF-16: save it as UTF-8"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the data: fetch that with `git lfs pull`"),
)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def format_of(path: Path) -> Format | None:
    head = _head(path)
    return next((each for each in FORMATS if each.recognizes(path, head)), None)


def open_file(path: Path, request: Request) -> Matrix:
    name = quoted(path)
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device, which cannot be read in parts: save it to a file")
    # An offset says that the user knows better than whatever header there is.
    if not request.offset and (known := format_of(path)):
        if request.order != "C":
            raise InputError(f"{name} has a header that gives its order: leave the order out")
        return known.open_file(path, request)
    if not request.offset:
        head = _head(path)
        is_sure = request.shape is None or path.suffix.lower() in _TELLING_ENDINGS
        # Plain values may all be printable by chance.
        if text.recognizes(path, head) and (is_sure or text.holds_table(path)):
            return text.open_file(path, request)
        if (is_sure or _SURE_SIGNATURE.match(head)) and (cause := _why_refused(head)):
            raise InputError(f"{name} is {cause}")
    return headerless.open_file(path, request)


def _why_refused(head: bytes) -> str | None:
    if not head:
        return "empty: write it again"
    for pattern, cause in _REFUSED:
        if re.match(pattern, head, re.DOTALL):
            return cause
    is_text = re.search(rb"[0-9]", head) and not re.search(rb"[\x00-\x08\x0e-\x1f]", head)
    return f"text that is no table, such as JSON: parse it, {_SAVE}" if is_text else None
