"""Tell a file's format by its content, and open it or say what to do with it instead.

The formats in `FORMATS` are tried first, then delimited text, and last plain values without a header. To add
a format, write a module like `npy` and list it in `FORMATS`.

A signature proves a file's format, but an ending or printable bytes only suggest one. Such a guess gives way
to a `shape` and a `dtype` that account for all the file's bytes.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from blockmm.errors import InputError, log, quoted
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

_HEAD_BYTES = 8200  # so much of a file's start is shown to each format; the exact number does not matter


class Format(Protocol):
    """A module that reads one file format."""

    def recognizes(self, path: Path, head: bytes) -> bool:
        """Tell whether the file has this format, mostly from `head`, its first bytes."""

    def open_file(self, path: Path, request: Request) -> Matrix:
        """Open the matrix that `request` asks for, reading only headers."""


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

_SAVE_ADVICE = "and save it with np.save, in row shards if it is large"
_PICKLE_REFUSAL = (
    "a pickle, which is never loaded because it can run code: load it yourself if you trust it, "
    "and save the array with np.save or a current torch.save"
)
# A headerless file may begin like a refused format by chance. So a file whose shape the user has given is
# refused only if it has one of these endings, or a signature that is too specific for chance.
_TELLING_ENDINGS = (".mat", ".pkl", ".pickle", ".pt", ".pth", ".csv", ".tsv", ".gz")
# In order: Matrix Market, NetCDF-3, zip, bzip2, xz, zstd, gzip, Git LFS, two kinds of pickle, and UTF-16.
_SURE_SIGNATURE = re.compile(
    rb"%%Matrix|CDF|PK|BZh|\xfd7z|\x28\xb5|\x1f\x8b\x08[\0\x08]|version |\x80[\x04\x05]\x95|cnumpy"
    rb"|\xff\xfe([\t-~]\0){8}"
)
# Formats that are recognised but not read: a pattern for the file's start, and what to tell the user.
_REFUSED_FORMATS = (
    (
        rb"%%MatrixMarket",
        f"a Matrix Market file, which is text and often sparse: use scipy.io.mmread, {_SAVE_ADVICE}",
    ),
    (rb"\0\0\0\0.{8}[\0\x01]\0\0\0.\0\0\0[A-Za-z]\w*\0", "a MATLAB v4 file: save it again with '-v7.3'"),
    (rb"CDF[\x01\x02\x05]", "a NetCDF-3 file: convert it with `nccopy -k nc4`, or pass an xarray DataArray"),
    (rb"\x80[\x04\x05]\x95....\0\0\0\0|\x80[\x02\x03](c[a-z_]{2}|[\]}]q\0|\x8a\x0a)", _PICKLE_REFUSAL),
    (rb"(\([dl]p[01]\n)|cnumpy[a-z_.]*\n", _PICKLE_REFUSAL),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive of neither NumPy nor torch: unzip it, and give what it holds"),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh[1-9]1AY|\xfd7zXZ", "compressed as a whole: decompress it first"),
    (rb"\xff\xfe.\0|\xfe\xff\0", "text in UTF-16: give encoding='utf-16'"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the data: fetch that with `git lfs pull`"),
)


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def format_of(path: Path) -> Format | None:
    """Return the first of `FORMATS` that recognises the file, if any does."""
    head = _read_head(path)
    return next((each for each in FORMATS if each.recognizes(path, head)), None)


def open_file(path: Path, request: Request) -> Matrix:
    """Open a single file of any format."""
    name = quoted(path)
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device, which cannot be read in parts: save it to a file")
    if (request.encoding is not None or request.header is not None) and not format_of(path):
        return text.open_file(path, request)
    # An offset says that the user knows better than whatever header there is.
    if request.offset:
        return headerless.open_file(path, request)
    file_format = format_of(path)
    if file_format is vectors and _is_described_as_plain(path, request):
        return _open_unless_plain(vectors, path, request)
    if file_format:
        if request.order != "C":
            raise InputError(f"{name} has a header that gives its order: leave the order out")
        return file_format.open_file(path, request)

    head = _read_head(path)
    is_described = _is_described_as_plain(path, request)
    could_be_headerless = request.shape is not None and path.suffix.lower() not in _TELLING_ENDINGS
    # The bytes of a headerless file may all be printable by chance, so that case needs a closer look.
    if text.recognizes(path, head) and (not could_be_headerless or text.holds_table(path)):
        return _open_unless_plain(text, path, request) if is_described else text.open_file(path, request)
    if not is_described and (not could_be_headerless or _SURE_SIGNATURE.match(head)):
        cause = _why_refused(path, head)
        if cause:
            raise InputError(f"{name} is {cause}")
    return headerless.open_file(path, request)


def _is_described_as_plain(path: Path, request: Request) -> bool:
    """Tell whether the user's shape and type fit the file's size, in a way that is unlikely to be chance.

    A side of -1 fits many sizes, so it does not outweigh a telling ending, a signature or a vectors' header.
    """
    if request.shape is None or not headerless.fits(path, request):
        return False
    if -1 not in request.shape:
        return True
    head = _read_head(path)
    if vectors.recognizes(path, head):
        return vectors.stated_width(path, head) != request.shape[-1]
    return path.suffix.lower() not in _TELLING_ENDINGS and not _SURE_SIGNATURE.match(head)


def _open_unless_plain(guessed: Format, path: Path, request: Request) -> Matrix:
    """Open a file in the format that it seems to have if that gives the user's shape, and else as plain."""
    assert request.shape is not None
    with suppress(InputError):
        matrix = guessed.open_file(path, request)
        if len(matrix.shape) == len(request.shape) and all(
            side in (-1, actual) for side, actual in zip(request.shape, matrix.shape, strict=True)
        ):
            return matrix
    matrix = headerless.open_file(path, request)
    log.warning(
        "%s looks like %s, but is read as plain %s values, as shape and dtype say: if that is not meant, "
        "leave them out",
        *(quoted(path), "text" if guessed is text else "vectors with a header", matrix.dtype),
    )
    return matrix


def _why_refused(path: Path, head: bytes) -> str | None:
    """Say what a file that begins with `head` is and what to do about it, if that is known."""
    if not head:
        return "empty: write it again"
    for pattern, cause in _REFUSED_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return cause
    if line := text.line_with_stray_nul(path, head):
        return f"text with a NUL character in line {line:,}: remove that, as with `tr -d '\\000'`"
    if text.is_text_with_digits(head):
        return f"text that is not a table, such as JSON: parse it, {_SAVE_ADVICE}"
    return None
